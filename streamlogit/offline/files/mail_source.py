"""Adapts mailboxes to the `FileSource` interface."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamlogit.config import Settings
from streamlogit.config.files import FilesConfig
from streamlogit.offline.files.source import FileSource, RowBatch
lazy from streamlogit.offline.files.mail_store import format_skipped_counts
lazy from streamlogit.offline.files.mailboxes import read_mailboxes


class Mailboxes(NamedTuple):
    """Mailbox paths, grouped by the label of their messages."""

    spam: Sequence[Path]
    ham: Sequence[Path]
    unlabelled: Sequence[Path]


class MailSource(FileSource):
    def __init__(self, mailboxes: Mailboxes, files: FilesConfig, settings: Settings) -> None:
        super().__init__(next(path for paths in mailboxes for path in paths), files)
        self._read_batches = partial(read_mailboxes, *mailboxes, settings)
        self._skipped: Counter[str] = Counter()
        if settings.features.email is None:
            next(self._read_batches())  # raises the error that names the missing key
        events = settings.events
        self.column_names = list(
            filter(None, (events.id, events.label, events.time, settings.features.email))
        )

    def read(self, names: Sequence[str]) -> Iterator[RowBatch]:
        row_count, self._skipped = 0, Counter()
        for batch in self._read_batches(self._skipped):
            yield RowBatch(batch.select(list(names)), np.arange(len(batch)) + row_count)
            row_count += len(batch)

    def get_notes(self) -> list[str]:
        notes = [f"Skipped in the mailboxes: {format_skipped_counts(self._skipped)}."]
        return super().get_notes() + (notes if self._skipped else [])

    def format_locations(self, positions: Sequence[int]) -> list[str]:
        return [f"message {position + 1}" for position in positions]
