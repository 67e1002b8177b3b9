"""The snapshot format: a small manifest that names immutable blobs.

The engine's arrays are one blob. The rows of waiting events are too many to store each time, so
they are cut into segments, which later snapshots list again until their events have expired. The
history holds what `rollback` needs of earlier snapshots, pruned with age.
"""

import io
import secrets
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from typing import NamedTuple

import msgspec
from msgspec import field
from msgspec.structs import replace

from streamlogit.config import Settings
from streamlogit.engine.engine import Engine
from streamlogit.engine.labels.paged_buffer import BackingStore, PagedBuffer
from streamlogit.engine.results import EngineSnapshot
from streamlogit.storage.state_file import CorruptStateError, encode_state, read_state

VERSION = 2
SEGMENT_BYTES = 16 << 20


class Tier(NamedTuple):
    seconds_apart: float
    kept: int


TIERS = (Tier(0, 12), Tier(3600, 24), Tier(86400, 30))


class SharedConfig(msgspec.Struct, frozen=True):
    """The config that all of a detector's workers must share."""

    settings: Settings = field(name="settings")
    kafka: dict[str, str | None] = field(name="kafka")  # the topics and their format


class Checkpoint(msgspec.Struct, frozen=True):
    """A worker's state at a position of the log, apart from its engine."""

    origin: str = field(name="origin")  # tells this detector from an earlier one of the same name
    position: int = field(name="position")
    # A topic, a partition and the next offset to decide.
    offsets: list[tuple[str, int, int]] = field(name="offsets")
    setup: SharedConfig = field(name="setup")
    setup_position: int = field(name="setup_position")  # where the setup last changed
    # Snapshots of one lineage have the same stored rows, and can share segments.
    lineage: int = field(name="lineage")
    # By author id: the sequence number of the last accepted block of synchronous requests.
    request_sequences: dict[int, int] = field(default_factory=dict, name="request_sequences")
    # The ids that each source topic has had, oldest first.
    topic_ids: dict[str, list[str]] = field(default_factory=dict, name="topic_ids")


class Blob(msgspec.Struct, frozen=True):
    name: str = field(name="name")
    checksum: int = field(name="checksum")
    # Its records in the snapshots topic, if it is there.
    partition: int = field(default=0, name="partition")
    start: int = field(default=0, name="start")
    stop: int = field(default=0, name="stop")

    @classmethod
    def from_bytes(cls, data: bytes) -> Blob:
        return cls(secrets.token_hex(12), zlib.crc32(data))

    def has_checksum_of(self, data: bytes) -> bool:
        return zlib.crc32(data) == self.checksum


class Segment(msgspec.Struct, frozen=True):
    start: int = field(name="start")
    stop: int = field(name="stop")
    blob: Blob = field(name="blob")


class RollbackPoint(msgspec.Struct, frozen=True):
    """The learned state at a time that `rollback` can restore."""

    time: float = field(name="time")
    tier: int = field(name="tier")
    blob: Blob = field(name="blob")


class Manifest(msgspec.Struct, frozen=True):
    version: int = field(name="version")
    # The offset that it was written for in the index. At any other it is invalid.
    slot: int = field(name="slot")
    time: float = field(name="time")
    checkpoint: Checkpoint = field(name="checkpoint")
    state: Blob = field(name="state")
    segments: list[Segment] = field(name="segments")
    history: list[RollbackPoint] = field(name="history")

    @classmethod
    def decode(cls, data: bytes) -> Manifest:
        try:
            version = msgspec.json.decode(data, type=_Versioned).version
            if not 1 <= version <= VERSION:
                raise CorruptStateError(f"it has format version {version}; upgrade streamlogit")
            manifest = msgspec.json.decode(data, type=cls)
        except msgspec.DecodeError:
            raise CorruptStateError("its manifest is damaged") from None
        if version == VERSION:
            return manifest
        # Loading converts the rows, which gives them positions that depend on this snapshot.
        checkpoint = replace(manifest.checkpoint, lineage=-1 - manifest.checkpoint.position)
        return replace(manifest, checkpoint=checkpoint)

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @property
    def blobs(self) -> list[Blob]:
        items: list[Segment | RollbackPoint] = [*self.segments, *self.history]
        return [self.state, *(item.blob for item in items)]


class _Versioned(msgspec.Struct):
    version: int


def pack_state(state: EngineSnapshot) -> bytes:
    return b"".join(encode_state(state))  # A join releases the GIL, and a stream's write does not.


def unpack_state(data: bytes) -> EngineSnapshot:
    return read_state(io.BytesIO(data))[0]


def pack_segment(row_buffer: PagedBuffer, part: range) -> bytes:
    compressor = zstd.ZstdCompressor(level=1)
    return b"".join(
        [*map(compressor.compress, row_buffer.read(part.start, part.stop)), compressor.flush()]
    )


def is_complete(part: Segment | range) -> bool:
    """Return whether a segment has its full size. Later snapshots reuse only those that do."""
    return part.stop - part.start == SEGMENT_BYTES


def plan_segments(
    previous: Manifest | None, checkpoint: Checkpoint, waiting: range
) -> tuple[list[Segment], list[range]]:
    """Return the segments of `previous` to reuse, and the ranges of `waiting` to store anew."""
    identity = previous and (previous.version, previous.checkpoint.lineage)
    stored = previous.segments if previous and identity == (VERSION, checkpoint.lineage) else []
    kept = [segment for segment in stored if is_complete(segment) and segment.stop > waiting.start]
    starts = range(kept[-1].stop if kept else waiting.start, waiting.stop, SEGMENT_BYTES)
    return kept, [range(start, min(start + SEGMENT_BYTES, waiting.stop)) for start in starts]


def select_tier(history: list[RollbackPoint], time: float) -> int:
    """Return the longest-lived tier of `history` that is due a new point at `time`."""
    return max(
        tier
        for tier, (seconds_apart, _) in enumerate(TIERS)
        if not tier or all(time - old.time >= seconds_apart for old in history if old.tier >= tier)
    )


def prune_history(history: list[RollbackPoint]) -> list[RollbackPoint]:
    kept = {
        point
        for tier, (_, count) in enumerate(TIERS)
        for point in [point for point in history if point.tier == tier][-count:]
    }
    return [point for point in history if point in kept]


def restore_engine(
    manifest: Manifest, read: Callable[[Blob], bytes], memory: BackingStore
) -> Engine:
    state = unpack_state(read(manifest.state))

    def read_rows() -> Iterator[bytes]:
        for segment in manifest.segments:
            rows = zstd.decompress(read(segment.blob))
            yield rows[max(0, state.waiting.start - segment.start) :]

    return Engine.restore(state, read_rows(), memory=memory)
