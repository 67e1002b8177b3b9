"""The publisher's commit, stored as JSON in the metadata of its offset on the log topic.

Every `name` below is a stored name. Those of `ModelSummary` are also keys of `status --json`.
"""

import contextlib
import math
import time

import msgspec
from msgspec import field

from streamlogit.config.model import ThresholdConfig
from streamlogit.daemon.replication.replica import Replica
from streamlogit.engine.results import Statistics
from streamlogit.errors import StreamlogitError

VERSION = 1
# Distinguishes a commit from the metadata that other tools write.
COMMIT_PREFIX = '{"origin":'


class ModelSummary(msgspec.Struct, frozen=True):
    """The model statistics that `status` shows."""

    model_version: int = field(name="model")
    is_ready: bool = field(name="ready")
    is_frozen: bool = field(name="frozen")
    is_guard_tripped: bool = field(name="guard_tripped")
    threshold: float | None = field(name="threshold")
    policy: ThresholdConfig = field(name="policy")
    event_count: int = field(name="events")
    flag_count: int = field(name="flags")
    example_count: int = field(name="examples_learned")
    log_loss: float | None = field(name="log_loss")
    waiting_event_count: int = field(name="waiting_events")
    entity_count: int = field(name="entities")
    # A version 1 commit has none of the following.
    duplicate_count: int = field(name="duplicates", default=0)
    action_counts: dict[str, int] = field(name="actions", default_factory=dict)
    holdout_count: int = field(name="holdouts", default=0)
    precision: float | None = field(name="precision", default=None)
    silence: str | None = field(name="silence", default=None)
    silence_lag_seconds: float = field(name="silence_lag_seconds", default=0.0)
    # (delay in seconds, fraction of reports that arrive within it)
    label_delays: list[tuple[float, float]] = field(name="label_delays", default_factory=list)

    @classmethod
    def from_statistics(cls, statistics: Statistics) -> ModelSummary:
        return cls(
            model_version=statistics.model,
            is_ready=statistics.ready,
            is_frozen=statistics.frozen,
            is_guard_tripped=statistics.guard_tripped,
            threshold=statistics.threshold,
            policy=statistics.policy,
            event_count=statistics.events,
            flag_count=statistics.flags,
            example_count=statistics.examples_learned,
            log_loss=None if math.isnan(statistics.log_loss) else statistics.log_loss,
            waiting_event_count=statistics.waiting_events,
            entity_count=statistics.entities,
            duplicate_count=statistics.duplicates,
            precision=None if math.isnan(statistics.precision) else statistics.precision,
            action_counts=statistics.actions,
            holdout_count=statistics.holdouts,
            silence=statistics.silence,
            silence_lag_seconds=statistics.silence_lag_seconds,
            label_delays=statistics.label_delays,
        )


class Commit(msgspec.Struct, frozen=True):
    """States that the output of every log entry before `position` has been published."""

    origin: str = field(name="origin")
    position: int = field(name="position")
    digest: int = field(name="digest")
    time: float = field(name="time")
    summary: ModelSummary = field(name="summary")
    version: int = field(name="version", default=VERSION)

    @classmethod
    def from_replica(cls, replica: Replica, statistics: Statistics) -> Commit:
        digest, summary = replica.engine.get_digest(), ModelSummary.from_statistics(statistics)
        return cls(replica.origin, replica.position, digest, time.time(), summary)

    @classmethod
    def decode(cls, metadata: str | None) -> Commit | None:
        """Return the commit in an offset's `metadata`, or None if it contains none."""
        if not (metadata and metadata.startswith(COMMIT_PREFIX)):
            return None
        with contextlib.suppress(msgspec.DecodeError):
            if (commit := msgspec.json.decode(metadata, type=cls)).version == VERSION:
                return commit
        raise StreamlogitError(
            f"the last commit is in a format newer than version {VERSION}: upgrade streamlogit"
        )

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


class CommitRecord(msgspec.Struct, frozen=True):
    """The copy of a commit in the snapshots topic, which outlives the group's offsets."""

    commit: Commit = field(name="commit")
    offsets: dict[str, dict[int, int]] = field(name="offsets")  # by source topic and partition
