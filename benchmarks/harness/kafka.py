"""Real Apache Kafka on loopback, for tests and benchmarks.

`python -m benchmarks.harness.kafka TOPIC...` runs one node on port 9092 until Ctrl-C.
"""

import base64
import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, NewTopic

from benchmarks.harness.polling import find_free_port, is_port_in_use, wait_until
from benchmarks.harness.proxy import Link

POM = Path(__file__).with_name("kafka-pom.xml")
COPY_DEPENDENCIES = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamlogit"
INSTALL_HINT = "Apache Kafka needs Java 25 and Maven 3.10 on the PATH"
# Tests start many short-lived brokers on few cores.
TEST_JVM_OPTIONS = ("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
BENCHMARK_JVM_OPTIONS = ("-Xms1g", "-Xmx1g", "-XX:+AlwaysPreTouch")


def is_java_installed():
    return bool(shutil.which("java") and shutil.which("mvn"))


def fetch_jars():
    """Download Kafka's JARs with Maven unless they are cached, and return their directory."""
    directory = CACHE / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    if not directory.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as temporary_directory:
            jars = Path(temporary_directory, "jars")
            maven = ["mvn", "-q", "-B", "-f", POM, COPY_DEPENDENCIES, f"-DoutputDirectory={jars}"]
            subprocess.run(maven, check=True)
            with contextlib.suppress(OSError):  # Another process has already created the directory.
                jars.rename(directory)
    return directory


class Broker:
    """A Kafka process that is both broker and controller. Its data survives a restart."""

    def __init__(self, node_id, directory, port, java_options):
        self.node_id = node_id
        self.directory = directory
        self.port = port
        self.controller_port = find_free_port()
        # A second listener, which advertises the port of a proxy in front of it.
        self.proxied_port, self.proxy_port = find_free_port(), find_free_port()
        self.process = None
        self._properties = directory / "server.properties"
        self._java = ["java", *java_options, "-cp", f"{fetch_jars()}/*:{directory.parent}"]

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    @property
    def log(self):
        return (self.directory / "server.log").read_text()

    def format_storage(self, cluster_id, properties):
        self.directory.mkdir()
        self._properties.write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
        tool = ["kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}"]
        self._spawn_java([*tool, "--config", self._properties]).wait()

    def spawn_process(self):
        self.process = self._spawn_java(["kafka.Kafka", self._properties])

    def start(self):
        self.spawn_process()
        self.wait_until_serving()

    def wait_until_serving(self):
        def is_serving():
            if self.process.poll() is not None:
                raise RuntimeError(f"Kafka exited:\n{self.log[-4000:]}")
            return "Kafka Server started" in self.log

        wait_until(is_serving, f"Kafka on {self.address}", timeout=240)

    def stop(self):
        self._send_signal_and_wait(signal.SIGTERM)

    def kill(self):
        self._send_signal_and_wait(signal.SIGKILL)

    def restart(self):
        self.stop()
        self.start()

    def _send_signal_and_wait(self, signal_number):
        if self.process:
            self.process.send_signal(signal_number)
            self.process.wait(timeout=120)

    def _spawn_java(self, arguments):
        with (self.directory / "server.log").open("w") as log:
            return subprocess.Popen([*self._java, *arguments], stdout=log, stderr=log)


class KafkaCluster:
    """Runs `broker_count` brokers in a `with` block. `properties` override the defaults."""

    def __init__(
        self, broker_count=1, *, properties=None, java_options=TEST_JVM_OPTIONS, port=None
    ):
        self.directory = Path(tempfile.mkdtemp(prefix="kafka-"))
        self.brokers = [
            Broker(node, self.directory / f"node-{node}", port or find_free_port(), java_options)
            for node in range(broker_count)
        ]
        self.properties = properties or {}

    def __enter__(self):
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            for broker in self.brokers:
                broker.format_storage(cluster_id, self._build_properties(broker) | self.properties)
                broker.spawn_process()
            for broker in self.brokers:
                broker.wait_until_serving()
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        for broker in self.brokers:
            broker.kill()
        shutil.rmtree(self.directory)

    @property
    def bootstrap_servers(self):
        return ",".join(broker.address for broker in self.brokers)

    @property
    def proxy_servers(self):
        """The bootstrap servers that are reachable during `run_proxies`."""
        return ",".join(f"127.0.0.1:{broker.proxy_port}" for broker in self.brokers)

    @contextlib.contextmanager
    def run_proxies(self):
        """Run a proxy for each broker, and yield the `Link` that controls them."""
        link = Link()
        with contextlib.ExitStack() as stack:
            for broker in self.brokers:
                stack.enter_context(link.run_proxy(broker.proxy_port, broker.proxied_port))
            yield link

    def set_fetch_quota(self, client_id, bytes_per_second):
        """Set the `consumer_byte_rate` of `client_id`. A rate of 0 removes it."""
        program = (
            "java",
            *TEST_JVM_OPTIONS,
            "-cp",
            f"{fetch_jars()}/*",
            POM.with_name("SetQuota.java"),
        )
        arguments = self.bootstrap_servers, client_id, str(bytes_per_second)
        subprocess.run([*program, *arguments], check=True, capture_output=True)

    def delete_topic(self, name):
        admin = self.create_admin()
        admin.delete_topics([name])[name].result(timeout=60)
        wait_until(lambda: name not in admin.list_topics(timeout=30).topics, f"deletion of {name}")

    def delete_group(self, name):
        """Delete group `name` with its offsets. Returns False while it still has members."""
        admin = self.create_admin()
        return not admin.delete_consumer_groups([name])[name].exception(timeout=60)

    def create_admin(self):
        return AdminClient({"bootstrap.servers": self.bootstrap_servers, "log_level": 0})

    def create_topic(self, name, partitions=1, config=None):
        """Create topic `name` with a replica on every broker, and wait for its leaders."""
        admin = self.create_admin()
        topic = NewTopic(name, partitions, len(self.brokers), config=config or {})
        admin.create_topics([topic])[name].result(timeout=60)

        def has_leaders():
            with contextlib.suppress(KafkaException):
                metadata = admin.list_topics(name, timeout=5).topics[name].partitions.values()
                return sum(partition.leader >= 0 for partition in metadata) == partitions

        wait_until(has_leaders, f"the leaders of {name}")
        return name

    def find_leader(self, topic, partition=0):
        metadata = self.create_admin().list_topics(topic, timeout=30).topics[topic]
        return self.brokers[metadata.partitions[partition].leader]

    def get_listeners(self, broker):
        """Return the protocol and port of each client listener of `broker`, by name."""
        return {
            "PLAINTEXT": ("PLAINTEXT", broker.port),
            "PROXIED": ("PLAINTEXT", broker.proxied_port),
        }

    def _build_properties(self, broker):
        replica_count = len(self.brokers)
        min_in_sync_count = replica_count // 2 + 1
        listeners = self.get_listeners(broker) | {
            "CONTROLLER": ("PLAINTEXT", broker.controller_port)
        }
        return {
            "node.id": broker.node_id,
            "process.roles": "broker,controller",
            "log.dirs": broker.directory / "data",
            "listeners": ",".join(f"{n}://127.0.0.1:{port}" for n, (_, port) in listeners.items()),
            "listener.security.protocol.map": ",".join(
                f"{name}:{protocol}" for name, (protocol, _) in listeners.items()
            ),
            "advertised.listeners": f"PLAINTEXT://{broker.address},PROXIED://127.0.0.1:{broker.proxy_port}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(
                f"{voter.node_id}@127.0.0.1:{voter.controller_port}" for voter in self.brokers
            ),
            "auto.create.topics.enable": "false",
            "default.replication.factor": replica_count,
            "min.insync.replicas": min_in_sync_count,
            "offsets.topic.replication.factor": replica_count,
            "offsets.topic.num.partitions": replica_count,
            "transaction.state.log.replication.factor": replica_count,
            "transaction.state.log.min.isr": min_in_sync_count,
            "transaction.state.log.num.partitions": replica_count,
            "group.initial.rebalance.delay.ms": 0,
            "log.cleaner.dedupe.buffer.size": 8 << 20,
            "log.cleaner.backoff.ms": 500,
        }


def run_local_broker(topics, port=9092):
    """Run one broker on `port`, with `topics` created, until it is interrupted."""
    if not is_java_installed():
        sys.exit(INSTALL_HINT)
    if is_port_in_use(port):
        sys.exit(f"Port {port} is in use: is Kafka running already?")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    auto_creation = {"auto.create.topics.enable": "true", "num.partitions": 4}
    cluster = KafkaCluster(port=port, properties=auto_creation, java_options=BENCHMARK_JVM_OPTIONS)
    with contextlib.suppress(KeyboardInterrupt), cluster:
        for topic in topics:
            cluster.create_topic(topic, partitions=4)
        print(f"Apache Kafka is on {cluster.bootstrap_servers}. Topics: {', '.join(topics)}.")
        print("Ctrl-C stops it and deletes its data.", flush=True)
        cluster.brokers[0].process.wait()


if __name__ == "__main__":
    run_local_broker(sys.argv[1:])
