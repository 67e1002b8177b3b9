"""Reads mailboxes as tables of events."""

import contextlib
import email.parser
import email.utils
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC
from pathlib import Path

import pyarrow as pa

from streamlogit.config.detector import Settings
from streamlogit.errors import InputError
from streamlogit.offline.files.mail_store import (
    MAX_HEADER_BYTES,
    MessageLocation,
    format_skipped_counts,
    index_mailbox,
)

MAX_BATCH_MESSAGE_COUNT = 1000
BATCH_BYTES = 16 << 20


def read_mailboxes(
    spam: Sequence[Path],
    ham: Sequence[Path],
    unlabelled: Sequence[Path],
    settings: Settings,
    skipped: Counter[str] | None = None,
) -> Iterator[pa.RecordBatch]:
    """Yield the messages of `spam`, `ham` and `unlabelled`, in the columns that `settings` names.

    They are in order of arrival if `events.time` is set, and evenly interleaved otherwise.
    `skipped` counts the files and messages that were not read, by reason.
    """
    if settings.features.email is None:
        raise InputError('mailboxes need a config that reads mail: set email = "raw" in [features]')
    labelled = (("spam", spam), ("ham", ham), (None, unlabelled))
    skipped = Counter() if skipped is None else skipped
    mailboxes = [index_mailbox(path, label, skipped) for label, paths in labelled for path in paths]
    if not (mailboxes := list(filter(None, mailboxes))):
        raise InputError(f"the mailboxes hold no mail; skipped: {format_skipped_counts(skipped)}")
    messages: Iterable[MessageLocation] = _interleave_mailboxes(mailboxes)
    times: dict[MessageLocation, float] = {}
    if settings.events.time:
        times = {
            message: time for mailbox in mailboxes for message, time in _read_arrival_times(mailbox)
        }
        messages = sorted(messages, key=times.__getitem__)
    for batch in _group_messages(messages):
        columns = {
            settings.events.id: pa.array([message.id for message in batch], pa.string()),
            settings.events.label: pa.array([message.label for message in batch], pa.string()),
            settings.features.email: pa.array([message.read() for message in batch], pa.binary()),
        }
        if settings.events.time:
            columns[settings.events.time] = pa.array([times[message] for message in batch])
        yield pa.RecordBatch.from_pydict(columns)


def _interleave_mailboxes(mailboxes: list[list[MessageLocation]]) -> Iterator[MessageLocation]:
    """Merge `mailboxes` in proportion to their sizes, preserving the order within each."""

    def attach_progress(
        mailbox: list[MessageLocation],
    ) -> Iterator[tuple[float, MessageLocation]]:
        return (((index + 0.5) / len(mailbox), message) for index, message in enumerate(mailbox))

    merged = heapq.merge(*map(attach_progress, mailboxes), key=lambda pair: pair[0])
    return (message for _, message in merged)


def _read_arrival_times(
    mailbox: list[MessageLocation],
) -> Iterator[tuple[MessageLocation, float]]:
    """Yield each message of `mailbox` with its time, or with the previous one's if it has none."""
    times = [_parse_arrival_time(message.read()) for message in mailbox]
    latest = next((time for time in times if time is not None), None)
    if latest is None:
        raise InputError(f"events.time is set, but the mail in {mailbox[0].path} has no dates")
    for message, time in zip(mailbox, times, strict=True):
        latest = latest if time is None else time
        yield message, latest


def _parse_arrival_time(raw: bytes) -> float | None:
    """Return the time in `raw`'s last Received header, or else in its sender-controlled Date."""
    headers = email.parser.BytesHeaderParser().parsebytes(raw[:MAX_HEADER_BYTES])
    for name in ("Received", "Date"):
        with contextlib.suppress(ValueError, OverflowError):
            date = email.utils.parsedate_to_datetime(str(headers[name]).rpartition(";")[2])
            return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    return None


def _group_messages(messages: Iterable[MessageLocation]) -> Iterator[list[MessageLocation]]:
    batch: list[MessageLocation] = []
    size = 0
    for message in messages:
        batch.append(message)
        size += message.end_offset - message.start_offset
        if len(batch) == MAX_BATCH_MESSAGE_COUNT or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
