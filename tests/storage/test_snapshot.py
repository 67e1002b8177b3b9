"""Snapshots use bounded storage."""

import pytest

from streamlogit.daemon.replication.replica import Replica
from streamlogit.daemon.replication.shared_config import build_shared_config
from streamlogit.daemon.snapshots import ReplicaCapture, SnapshotIndex, SnapshotStore
from streamlogit.engine.engine import Engine
from streamlogit.storage import snapshot
from streamlogit.storage.snapshot import Blob, Checkpoint, RollbackPoint
from streamlogit.storage.state_directory import StateDirectory
from tests.compatibility.test_formats import CONFIG

DAY = 86400


def test_months_of_snapshots_leave_a_short_history_that_reaches_back_a_month():
    history = []
    for now in range(0, 90 * DAY, 1200):
        point = RollbackPoint(now, snapshot.select_tier(history, now), Blob(str(now), 0))
        history = snapshot.prune_history([*history, point])
    ages = [now - point.time for point in history]
    assert len(ages) == sum(tier.kept for tier in snapshot.TIERS)
    assert 29 * DAY <= max(ages) <= 31 * DAY
    assert min(ages) == 0


async def test_snapshots_that_kafka_rejects_do_not_accumulate_on_disk(tmp_path):
    class FailingTopic:
        async def write_blob(self, *_):
            raise TimeoutError

    snapshots = SnapshotStore(StateDirectory(tmp_path), FailingTopic())
    replica = Replica(
        Checkpoint("a", 0, [], build_shared_config(CONFIG), 0, 0), Engine(CONFIG.settings)
    )
    for _ in range(3):
        with pytest.raises(TimeoutError):
            await snapshots.save_capture(ReplicaCapture.from_replica(replica), SnapshotIndex([], 0))
    assert len(list(tmp_path.iterdir())) == 1
