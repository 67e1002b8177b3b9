"""The entries of the log: blocks of decoded input, and operator commands.

A record is a magic string, a version byte and one msgpack value. An array is stored as its dtype,
shape and bytes, and a named tuple as a list. Every `tag` and `name` below is a stored name.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import field
from numpy.typing import NDArray

from streamlogit.config.model import ThresholdConfig
from streamlogit.engine.batch import NO_ACTION, BinaryArray, EventBatch, LabelBatch
from streamlogit.errors import StreamlogitError
from streamlogit.storage.snapshot import Blob, SharedConfig

MAGIC = b"streamlogit log"
VERSION = 2
HEADER = MAGIC + bytes([VERSION])
VERSION_1_HEADER = MAGIC + bytes([1])

TopicPartitionKey = tuple[str, int]  # a topic and a partition
Headers = list[tuple[str, bytes | None]]


class OffsetRange(NamedTuple):
    """The offsets from `start` up to `stop` of one partition."""

    topic: str
    partition: int
    start: int
    stop: int


class DeadLetter(msgspec.Struct, frozen=True):
    topic: str = field(name="topic")
    partition: int = field(name="partition")
    offset: int = field(name="offset")
    cause: str = field(name="cause")
    detail: str = field(name="detail")
    key: bytes | None = field(name="key")
    value: bytes = field(name="value")
    headers: Headers = field(name="headers")
    is_truncated: bool = field(name="truncated", default=False)

    def truncate_to(self, max_bytes: int) -> DeadLetter:
        """Return a dead letter whose key, value and headers total at most `max_bytes`."""
        header_bytes = sum(
            len(name.encode()) + len(value or b"") + 16 for name, value in self.headers
        )
        if len(self.key or b"") + len(self.value) + header_bytes <= max_bytes:
            return self
        return msgspec.structs.replace(
            self,
            key=self.key and self.key[: max_bytes // 4],
            value=self.value[: max_bytes // 2],
            headers=self.headers if header_bytes <= max_bytes // 4 else [],
            is_truncated=True,
        )


class EventRecords(NamedTuple):
    """Events, with the record metadata needed to publish their decisions."""

    events: EventBatch
    numeric_ids: NDArray[np.bool_]
    keys: BinaryArray  # framed
    partitions: NDArray[np.int32]
    timestamps: NDArray[np.float64]  # Kafka timestamps in seconds; NaN if there is none


class Watermarks(msgspec.Struct, frozen=True):
    """The event time up to which a worker has read. Other workers throttle themselves to it."""

    backlog_time: float = field(name="backlog_time")  # infinite when there is no backlog
    # By partition: every label before this time has been read.
    label_times: dict[int, float] = field(name="labels")


class Block(msgspec.Struct, tag="Block"):
    """The decoded contents of some offset ranges. A block is applied atomically."""

    author_id: int = field(name="author")
    # The log position of the shared config that the block was decoded with.
    config_position: int = field(name="setup_position")
    watermarks: Watermarks = field(name="progress")
    # No event may expire after this time, because later labels may still be unread.
    label_watermark: float = field(name="hold")
    offset_ranges: list[OffsetRange] = field(name="spans", default_factory=list)
    labels: LabelBatch | None = field(name="labels", default=None)
    event_records: EventRecords | None = field(name="arrivals", default=None)
    dead_letters: list[DeadLetter] = field(name="dead_letters", default_factory=list)
    # Offsets that retention deleted before they were read.
    lost_ranges: list[OffsetRange] = field(name="gaps", default_factory=list)
    null_count: int = field(name="nulls", default=0)
    # A block of synchronous requests has this, counting from 1, in place of offset ranges.
    sequence_number: int = field(name="sequence", default=0)
    filtered_count: int = field(name="filtered", default=0)


class Configure(msgspec.Struct, tag="Configure"):
    shared_config: SharedConfig = field(name="setup")
    # (topic, partition, offset); used only for partitions that are new to the detector.
    initial_offsets: list[tuple[str, int, int]] = field(name="offsets")


class UpdateSource(msgspec.Struct, tag="UpdateSource"):
    """Records the id of a source topic, and its offsets after it was recreated or truncated."""

    # The entry is ignored unless this is current, so that concurrent updates apply once.
    config_position: int = field(name="config_position")
    topic: str = field(name="topic")
    topic_id: str | None = field(name="topic_id")  # None if unchanged
    offsets: dict[int, int] | None = field(name="offsets")  # by partition; None if unchanged


class SetThreshold(msgspec.Struct, tag="SetThreshold"):
    threshold: ThresholdConfig = field(name="threshold")


class EditList(msgspec.Struct, tag="EditList"):
    list_name: str = field(name="list")
    added_keys: list[str] = field(name="added", default_factory=list)
    removed_keys: list[str] = field(name="removed", default_factory=list)


class Freeze(msgspec.Struct, tag="Freeze"):
    pass


class Resume(msgspec.Struct, tag="Resume"):
    pass


class Rollback(msgspec.Struct, tag="Rollback"):
    learned_state: Blob = field(name="lessons")


class Save(msgspec.Struct, tag="Save"):
    """Requests a snapshot from the publisher."""


Entry = (
    Block | Configure | UpdateSource | SetThreshold | EditList | Freeze | Resume | Rollback | Save
)


def _encode_array(array: NDArray[Any]) -> object:
    return array.dtype.str, array.shape, array.reshape(-1).view(np.uint8).data


def _decode_array(_: type, stored: Any) -> NDArray[Any]:
    dtype, shape, data = stored
    return np.ndarray(shape, dtype, bytearray(data))


_encoder = msgspec.msgpack.Encoder(enc_hook=_encode_array)
_decoder = msgspec.msgpack.Decoder(Entry, dec_hook=_decode_array)


def encode_entry(entry: Entry) -> bytes:
    return HEADER + _encoder.encode(entry)


def _migrate_version_1(record: bytes) -> bytes:
    """Return a version 1 `record` in the current format. Its batches lack the last columns."""
    entry = msgspec.msgpack.decode(record[len(VERSION_1_HEADER) :])
    if labels := entry.get("labels"):
        _, shape, _ = labels[0]
        labels += [np.full(shape, NO_ACTION, np.int8), np.zeros(shape, np.uint64)]
    if event_records := entry.get("arrivals"):
        events, *_, timestamps = event_records
        _, shape, _ = timestamps
        events += [np.full(shape, NO_ACTION, np.int8), timestamps, np.zeros((*shape, 0), np.int64)]
    return HEADER + _encoder.encode(entry)


def decode_entry(record: bytes) -> Entry | None:
    """Return the entry in `record`, or None if streamlogit did not write the record."""
    if not record.startswith(MAGIC):
        return None
    if record.startswith(VERSION_1_HEADER):
        record = _migrate_version_1(record)
    if not record.startswith(HEADER):
        raise StreamlogitError(
            f"the log has a record in a format newer than version {VERSION}: upgrade this worker"
        )
    try:
        entry: Entry = _decoder.decode(memoryview(record)[len(HEADER) :])
    except msgspec.DecodeError as error:
        raise StreamlogitError(
            f"the log has a record that this release cannot read: {error}"
        ) from None
    return entry
