"""Runs a detector on real Kafka: its topics, worker processes and confluent-kafka clients."""

import functools
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import urllib.error
import urllib.request
from collections import defaultdict
from pathlib import Path

import msgspec
from confluent_kafka import Consumer, Producer, TopicPartition
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.polling import find_free_port, wait_until
from streamlogit.config import parse_config

ROOT = Path(__file__).parents[2]
FEATURES = {"numbers": ["amount"], "categories": ["country"]}
MAX_MESSAGE_BYTES = 64 << 20


def build_command(*arguments, patch=None):
    """Return the command for `arguments`. `patch` is Python source that runs first."""
    program = ["-m", "streamlogit"]
    if patch:
        program = ["-c", f"{textwrap.dedent(patch)}\nimport streamlogit.__main__"]
    return [sys.executable, *program, *map(str, arguments)]


def build_refit_kill_patch(marker_path):
    """Return a patch that kills one worker in its third refit, and creates `marker_path`."""
    return f"""
        import contextlib, itertools, os, signal
        from streamlogit.engine.pipeline import tree_training

        def fit_trees(*arguments, fit=tree_training.fit_trees, counter=itertools.count(1)):
            if next(counter) == 3:
                with contextlib.suppress(FileExistsError), open("{marker_path}", "x"):
                    os.kill(os.getpid(), signal.SIGKILL)
            return fit(*arguments)

        tree_training.fit_trees = fit_trees
    """


class WorkerProcess:
    def __init__(self, config_path, directory, arguments=(), patch=None, **options):
        """Start `streamlogit run` with `config_path`, `arguments` and the state `directory`.

        `patch` is Python source that runs first in the worker, to inject a fault.
        """
        self.directory = directory
        self.port = find_free_port()
        self._log = directory.with_name(f"{directory.name}-{self.port}.log")
        overrides = {
            "STREAMLOGIT_STATE__DIRECTORY": str(directory),
            "STREAMLOGIT_METRICS__LISTEN": f"127.0.0.1:{self.port}",
        }
        with self._log.open("w") as log:
            command = build_command("run", "-c", config_path, *arguments, patch=patch)
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | overrides, stdout=log, stderr=log, **options
            )

    @property
    def output(self):
        return self._log.read_text()

    def find_log_lines(self, message):
        """Return the parsed log lines whose message contains `message`."""
        lines = [json.loads(line) for line in self.output.splitlines() if line.endswith("}")]
        return [line for line in lines if message in line["message"]]

    @functools.cached_property
    def api_url(self):
        """The base URL of the HTTP API, once the worker has started."""
        return wait_until(lambda: self.find_log_lines("started"), "startup", timeout=300)[0]["http"]

    def request_path(self, path):
        """GET `path`, and return the status and body. The status is 0 if the request fails."""
        try:
            with urllib.request.urlopen(
                f"http://127.0.0.1:{self.port}{path}", timeout=5
            ) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as response:
            return response.code, response.read().decode()
        except OSError:
            return 0, ""

    @property
    def is_ready(self):
        assert self.process.poll() is None, self.output
        return self.request_path("/readyz")[0] == 200

    @property
    def is_paused(self):
        return bool(os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))

    def wait_until_ready(self):
        wait_until(lambda: self.is_ready, "a worker to be ready", timeout=300)
        return self

    def fetch_samples(self):
        families = text_string_to_metric_families(self.request_path("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def get_metric(self, name, **labels):
        """Return the sum of the series of `streamlogit_<name>` that match `labels`."""
        return sum(
            sample.value
            for sample in self.fetch_samples()
            if sample.name == f"streamlogit_{name}" and labels.items() <= sample.labels.items()
        )

    def get_process_memory(self, field):
        """Return the bytes in `field` of the process's /proc status, such as RssAnon."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))

    def wait_for_metric(self, name, value, **labels):
        def has_value():
            assert self.process.poll() is None, self.output
            return self.get_metric(name, **labels) == value

        wait_until(has_value, f"{name} {labels or ''} to be {value}")

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.wait() == 0, self.output

    def kill(self):
        self.process.kill()
        self.wait()

    def wait(self):
        return self.process.wait(timeout=300)

    def wait_for_error(self, status):
        """Wait for the worker to exit with `status`, and return its only output line."""
        assert self.wait() == status, self.output
        (line,) = self.output.splitlines()
        return line


def wait_for_assignments(workers, partition_counts):
    """Wait until `workers` are ready and have the sorted `partition_counts`."""

    def get_assignment_sizes():
        return sorted(worker.get_metric("assigned_partitions") for worker in workers)

    for worker in workers:
        worker.wait_until_ready()
    wait_until(
        lambda: (
            all(worker.is_ready for worker in workers)
            and get_assignment_sizes() == partition_counts
        ),
        f"assignment sizes {partition_counts}",
    )


class Deployment:
    """Creates the input topics and the config file, and kills its workers on exit."""

    def __init__(
        self,
        cluster,
        name,
        directory,
        partitions=1,
        labels=None,
        topic=None,
        has_trees=False,
        **sections,
    ):
        """Create the topics of detector `name`, and its config from `sections`.

        `labels` is the `[labels]` section, and adds a labels topic. `topic` is the events topic's
        Kafka configuration.
        """
        self.cluster, self.name, self.directory = cluster, name, directory
        self.events = cluster.create_topic(
            f"{name}-events",
            partitions,
            {"max.message.bytes": str(MAX_MESSAGE_BYTES)} | (topic or {}),
        )
        self.labels = cluster.create_topic(f"{name}-labels", 2) if labels else None
        self.flags, self.dead_letters = f"{name}-flags", f"{name}-dead-letters"
        self.workers = []
        self.config_path = directory / f"{name}.toml"
        kafka = {"bootstrap_servers": cluster.bootstrap_servers}
        kafka |= {"events": self.events, "flags": self.flags}
        if labels:
            kafka["labels"] = self.labels
            sections["labels"] = {"unlabelled": "ignore"} if labels is True else labels
        self._sections = {"kafka": kafka, "features": dict(FEATURES)}
        if not has_trees:  # Refits are slow.
            self._sections["model"] = {"trees": 0}
        self._client_settings = {"bootstrap.servers": cluster.bootstrap_servers, "log_level": 0}
        self.configure(**sections)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.running_workers:
            worker.kill()
        # pytest shows this when a test fails.
        for worker in self.workers if "PYTEST_CURRENT_TEST" in os.environ else ():
            print(f"--- {worker.directory.name}\n{worker.output[-6000:]}")

    def configure(self, **sections):
        """Merge `sections` into the config file. Running workers are not affected."""
        for section, keys in sections.items():
            self._sections[section] = self._sections.get(section, {}) | keys
        lines = [f'name = "{self.name}"']
        for section, keys in self._sections.items():
            lines += [
                f"[{section}]",
                *(f"{key} = {json.dumps(keys[key], separators=(', ', ' = '))}" for key in keys),
            ]
        self.config_path.write_text("\n".join(lines))
        self.config = parse_config({"name": self.name, **self._sections})

    def spawn_worker(self, *arguments, state=None, **options):
        """Start a worker without waiting. `state` names its state directory (default: new)."""
        directory = self.directory / (state or f"state-{len(self.workers)}")
        self.workers.append(WorkerProcess(self.config_path, directory, arguments, **options))
        return self.workers[-1]

    def start_worker(self, *arguments, **options):
        return self.spawn_worker(*arguments, **options).wait_until_ready()

    def run_command(self, name, *arguments, status=0):
        command = build_command(name, "-c", self.config_path, *arguments)
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    def get_status(self):
        return json.loads(self.run_command("status", "--json"))

    @functools.cached_property
    def _producer(self):
        return self.create_producer()

    def create_producer(self, **settings):
        default = {"enable.idempotence": True, "message.max.bytes": MAX_MESSAGE_BYTES}
        return Producer(
            self._client_settings | default | {"reconnect.backoff.max.ms": 200} | settings
        )

    def create_consumer(self, **settings):
        default = {"group.id": "reader", "enable.auto.commit": False, "fetch.wait.max.ms": 50}
        low_latency = {"reconnect.backoff.max.ms": 200, "fetch.queue.backoff.ms": 20}
        return Consumer(self._client_settings | default | low_latency | settings)

    def send_records(self, records, topic=None, producer=None, **options):
        """Produce `records` to `topic`: dicts as JSON keyed by id, other values unchanged."""
        producer = self._producer if producer is None else producer
        failures = []
        for record in records:
            if isinstance(record, dict):
                key_and_value = {"key": str(record.get("id")), "value": json.dumps(record)}
            else:
                key_and_value = {"value": record}
            if len(producer) > 50_000:
                producer.flush()
            producer.produce(
                topic or self.events,
                on_delivery=lambda error, _: error and failures.append(error),
                **key_and_value | options,
            )
        assert not producer.flush(120)
        assert not failures

    def create_assigned_consumer(self, topic, **settings):
        """Return a `read_committed` consumer at offset 0 of every partition of `topic`."""
        consumer = self.create_consumer(**{"auto.offset.reset": "earliest"} | settings)
        partitions = wait_until(
            lambda: consumer.list_topics(topic, timeout=30).topics[topic].partitions, topic
        )
        consumer.assign([TopicPartition(topic, index, 0) for index in partitions])
        return consumer

    def read_records(self, topic, count, timeout=120):
        """Read at least `count` records from `topic`, and any more that are available."""
        consumer, messages = self.create_assigned_consumer(topic), []
        deadline = time.monotonic() + timeout
        while (batch := consumer.consume(10_000, 0.3)) or len(messages) < count:
            assert time.monotonic() < deadline, f"{len(messages)} of {count} records on {topic}"
            messages += [message for message in batch if not message.error()]
        consumer.close()
        return messages

    def read_decisions(self, count):
        """Return the decisions by id, asserting that there are `count` and no id repeats."""
        decisions_by_id = defaultdict(list)
        wire_format = msgspec.msgpack if self.config.kafka.format == "msgpack" else msgspec.json
        for message in self.read_records(self.flags, count):
            decision = wire_format.decode(message.value())
            decisions_by_id[decision["id"]].append(decision)
        assert [key for key, decisions in decisions_by_id.items() if len(decisions) > 1] == []
        assert len(decisions_by_id) == count
        return {key: decision for key, (decision,) in decisions_by_id.items()}

    def fetch_offset_range(self, topic, partition=0):
        consumer = self.create_consumer()
        offsets = consumer.get_watermark_offsets(TopicPartition(topic, partition), timeout=30)
        consumer.close()
        return range(*offsets)

    @property
    def running_workers(self):
        return [worker for worker in self.workers if worker.process.poll() is None]

    def find_publisher(self):
        def get_publisher():
            return next(
                (worker for worker in self.running_workers if worker.get_metric("publisher")), None
            )

        return wait_until(get_publisher, "a publisher")
