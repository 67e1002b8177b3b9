"""Runs the daemon on an embedded broker, with one burst of simulated traffic at a time.

The broker is librdkafka's mock cluster. It implements the Kafka protocol but retains only a few MB
of each partition, so a burst is sent only after the previous one has been decided.
"""

import asyncio
import contextlib
import json
import shlex
import tempfile
from collections.abc import AsyncIterator, Iterator
from typing import Any

lazy from confluent_kafka import Producer

from streamlogit.client.sender import Sender
from streamlogit.client.tail import DecisionMessage, DecisionReader, open_decision_reader
from streamlogit.config import Config, parse_config
from streamlogit.daemon.service import Daemon
from streamlogit.errors import StreamlogitError
from streamlogit.offline.simulation.traffic import Burst, Message

TOPICS = {"events": "events", "labels": "labels", "flags": "flags"}
BURST_TIMEOUT_SECONDS = 120
FETCH_MAX_WAIT_MS = 10  # The mock broker always waits the full time, even if records arrive.


class Demo:
    def __init__(
        self, config: Config, daemon: Daemon, sender: Sender, reader: DecisionReader
    ) -> None:
        self.config, self.daemon = config, daemon
        self._sender, self._reader = sender, reader
        self._example_event: Message = {}

    async def decide_burst(self, burst: Burst) -> list[DecisionMessage]:
        """Send `burst`, and return its decisions in the order of its events."""
        await self._sender.send_burst(burst)
        ids = [str(event["id"]) for event in burst.events]
        decisions: dict[str, DecisionMessage] = {}
        try:
            async with asyncio.timeout(BURST_TIMEOUT_SECONDS):
                while not all(id in decisions for id in ids):
                    decisions |= {
                        str(decision["id"]): decision
                        for decision in await self._reader.poll_decisions()
                    }
        except TimeoutError:
            reason = self.daemon.health.check_readiness() or "it reports that it is ready"
            raise StreamlogitError(f"the daemon stopped deciding: {reason}") from None
        for event, id in zip(burst.events, ids, strict=True):
            if decisions[id]["flag"] or not self._example_event:
                self._example_event = event
        return [decisions[id] for id in ids]

    def format_curl_command(self) -> str:
        """Return a shell command that posts a copy of the last flagged event, under a new id."""
        fields = self.config.events
        event = {key: value for key, value in self._example_event.items() if key != fields.label}
        body = json.dumps(event | {fields.id: "example-1"}, default=_decode_text)
        url = f"{self.daemon.server_addresses['http']}/v1/decisions"
        return shlex.join(["curl", url, "-H", "Content-Type: application/json", "-d", body])


def _decode_text(value: bytes) -> str:
    return value.decode(errors="replace")


@contextlib.asynccontextmanager
async def start_demo(tables: dict[str, Any]) -> AsyncIterator[Demo]:
    """Start a detector with the config `tables`, and delete its state on exit."""
    with (
        _start_embedded_broker() as address,
        tempfile.TemporaryDirectory(prefix="demo-") as state_directory,
    ):
        kafka = {"bootstrap_servers": address, "delivery": "at_least_once", **TOPICS}
        config = parse_config(
            tables
            | {"kafka": kafka | tables.get("kafka", {})}
            | {"state": {"directory": state_directory}, "metrics": {"listen": "127.0.0.1:0"}}
        )
        daemon = Daemon(config, is_embedded=True)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(daemon.run())
                while daemon.health.check_readiness():
                    await asyncio.sleep(0.05)
                async with (
                    Sender(config) as sender,
                    open_decision_reader(config, None, FETCH_MAX_WAIT_MS) as decisions,
                ):
                    yield Demo(config, daemon, sender, decisions)
                daemon.stop()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


@contextlib.contextmanager
def _start_embedded_broker() -> Iterator[str]:
    producer = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    for topic in TOPICS.values():
        cluster = producer.list_topics(topic, timeout=30)  # This creates the topic.
    yield ",".join(f"{broker.host}:{broker.port}" for broker in cluster.brokers.values())
