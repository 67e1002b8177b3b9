"""One set of Kafka connections. After any error, all are closed and opened again."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from streamlogit.config import Config
from streamlogit.daemon.kafka.cluster import Cluster
from streamlogit.daemon.kafka.log import Log, open_log
from streamlogit.daemon.kafka.output import OutputProducer, open_output_producer
from streamlogit.daemon.kafka.topics import Topic
from streamlogit.daemon.snapshots import SnapshotStore
from streamlogit.daemon.synchronization import ConditionVariable


class SessionContext(NamedTuple):
    """The transport that a session's tasks share. The simulation tests substitute fakes."""

    config: Config
    cluster: Cluster
    snapshots: SnapshotStore
    log: Log
    flags_topic: Topic
    dead_letters_topic: Topic
    open_output_producer: Callable[[], contextlib.AbstractAsyncContextManager[OutputProducer]]
    condition: ConditionVariable


@contextlib.asynccontextmanager
async def open_session_context(
    cluster: Cluster, snapshots: SnapshotStore, position: int, condition: ConditionVariable
) -> AsyncIterator[SessionContext]:
    """Connect to the detector's topics on `cluster`, to read the log from `position`."""
    config, names = cluster.config, cluster.topic_names
    log_topic, flags, dead_letters = await cluster.topic_admin.describe_topics(
        names.log, names.flags, names.dead_letters
    )
    open_output = functools.partial(
        open_output_producer, config, [flags.name, dead_letters.name], snapshots.kafka_topic
    )
    async with open_log(config, log_topic, position, condition) as log:
        yield SessionContext(
            config, cluster, snapshots, log, flags, dead_letters, open_output, condition
        )
