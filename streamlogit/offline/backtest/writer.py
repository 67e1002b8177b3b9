"""Writes decisions to a file atomically, in the order of the input's rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import asdict

from streamlogit.config import Config, Settings
from streamlogit.engine.results import DecisionBatch, create_blank_decisions
from streamlogit.errors import InputError
from streamlogit.offline.backtest.table_file import open_table_file
from streamlogit.offline.event_stream import StreamBatch
from streamlogit.offline.files.formats import get_file_format
from streamlogit.serde.decisions import DecisionEncoder
from streamlogit.serde.framing import decode_frames
from streamlogit.serde.tables import build_decision_table


@contextmanager
def open_decision_file(
    path: Path | None, settings: Settings, reordered: bool
) -> Iterator[Callable[[StreamBatch, DecisionBatch], None]]:
    """Yield a callback that writes each batch's decisions to `path`, if it is not None.

    If the stream is `reordered`, the decisions are sorted back into the input's order.
    """
    if path is None:
        yield lambda stream_batch, decisions: None
        return
    format_name = get_file_format(path)[0]
    if format_name == "workbook":
        raise InputError(f"cannot write {path}: --out must end in .csv, .tsv, .jsonl or .parquet")
    encoder = DecisionEncoder(Config(**asdict(settings)))

    def add_decisions(stream_batch: StreamBatch, decisions: DecisionBatch) -> None:
        ids = stream_batch.ids
        if format_name == "jsonl":  # the daemon's own messages
            is_numeric = np.asarray(ids.is_valid()) & pa.types.is_integer(ids.type)
            frames = encoder.encode(stream_batch.events.ids, is_numeric, decisions)
            lines = pa.array(decode_frames(frames, np.arange(len(ids))), pa.binary())
            batch = pa.record_batch({"line": pc.binary_join_element_wise(lines, b"", b"\n")})
        else:
            (batch,) = build_decision_table(ids, decisions, settings).to_batches()
        writer.add_batch(batch, stream_batch.positions)

    no_decisions = create_blank_decisions(0, len(settings.model.classes))
    empty_table = build_decision_table(pa.array([], pa.string()), no_decisions, settings)
    with open_table_file(path, empty_table, reordered) as writer:
        yield add_decisions
