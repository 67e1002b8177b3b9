import json
import time

import msgspec
import numpy as np
import pytest
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition

from benchmarks.harness.polling import find_free_port
from benchmarks.harness.registry import SchemaRegistry, build_record_schema
from streamlogit.cli.main import main
from streamlogit.config import load_config
from streamlogit.offline.simulation.simulator import FEATURES
from streamlogit.serde.framing import build_framed_array
from streamlogit.serde.records import RecordDecoder

PARTITIONS = 3
PAYMENTS = """\
id,time,amount,country,note,label
a,2026-01-01T00:00:00Z,12.5,FR,first,0
b,2026-01-01T00:01:00Z,,007,,1
c,2026-01-01T00:02:00Z,7,DE,,
"""
MIDNIGHT = 1767225600.0
MAIL = b"From: a@example.com\nSubject: caf\xe9\n\nBonjour\n"
MAIL_FEATURES = '[features]\nemail = "raw"'
PAYMENT_FEATURES = """\
[events]
time = "time"
[features]
numbers = ["amount"]
categories = ["country"]
"""


class Detector:
    """A config and its topics, with no daemon."""

    def __init__(self, kafka, name, directory, capsys):
        self.kafka, self.name, self.directory, self._capsys = kafka, name, directory, capsys
        self.path = directory / "config.toml"
        for role in ("events", "labels", "flags"):
            kafka.create_topic(f"{name}-{role}", PARTITIONS)
        self.configure()

    def configure(self, features=PAYMENT_FEATURES, **keys):
        topics = {role: f"{self.name}-{role}" for role in ("events", "labels", "flags")}
        keys = {"bootstrap_servers": self.kafka.bootstrap_servers, **topics, **keys}
        lines = [f'{key} = "{value}"' for key, value in keys.items() if value]
        labels = '[labels]\nunlabelled = "ignore"'
        self.path.write_text("\n".join(['name = "x"', "[kafka]", *lines, labels, features]))

    def write_file(self, name, content):
        path = self.directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def run_cli(self, *arguments, status=0):
        assert main([*map(str, arguments), "-c", str(self.path)]) == status
        out, err = self._capsys.readouterr()
        return err if status else out

    def read_records(self, role):
        """Return the sorted (key, value) pairs of the topic for `role`."""
        options = {"group.id": self.name, "enable.partition.eof": True, "fetch.wait.max.ms": 10}
        consumer = Consumer({"bootstrap.servers": self.kafka.bootstrap_servers, **options})
        consumer.assign([TopicPartition(f"{self.name}-{role}", n, 0) for n in range(PARTITIONS)])
        records, eof_count = [], 0
        while eof_count < PARTITIONS:
            message = consumer.poll(60)
            if message.error():
                assert message.error().code() == KafkaError._PARTITION_EOF
                eof_count += 1
            else:
                records.append((message.key(), message.value()))
        consumer.close()
        return sorted(records)

    def read_json(self, role):
        return [json.loads(value) for _, value in self.read_records(role)]

    def decode_events(self):
        """Decode the events topic with the daemon's decoder."""
        keys, values = map(list, zip(*self.read_records("events"), strict=True))
        decoded = RecordDecoder(load_config(self.path)).decode_events(
            build_framed_array(values), keys, np.zeros(len(keys))
        )
        assert not decoded.rejects
        return decoded.events

    def publish_decisions(self, values, abort=False):
        options = {"transactional.id": self.name, "log_level": 0}
        producer = Producer({"bootstrap.servers": self.kafka.bootstrap_servers, **options})
        producer.init_transactions(60)
        producer.begin_transaction()
        for value in values:
            producer.produce(f"{self.name}-flags", value, partition=0)
        producer.flush()
        (producer.abort_transaction if abort else producer.commit_transaction)(60)


@pytest.fixture
def detector(kafka, name, tmp_path, capsys):
    return Detector(kafka, name, tmp_path, capsys)


def create_decision(event_id, **fields):
    return {"id": event_id, "score": 0.25, "flag": False, "ready": True, **fields}


def assert_is_payments(events):
    np.testing.assert_equal(events.numbers[:, 0], [12.5, np.nan, 7])
    assert events.times.tolist() == [MIDNIGHT, MIDNIGHT + 60, MIDNIGHT + 120]
    assert events.labels.tolist() == [0, 1, -1]
    assert events.categories.get_value(1) == b"007"


@pytest.mark.parametrize("wire_format", ["json", "msgpack"])
def test_rows_arrive_keyed_by_id_with_all_their_columns(detector, wire_format):
    detector.configure(format=wire_format)
    assert "events: 3\n" in detector.run_cli("send", detector.write_file("rows.csv", PAYMENTS))
    assert_is_payments(detector.decode_events())
    key, value = detector.read_records("events")[0]
    assert (key, getattr(msgspec, wire_format).decode(value)["note"]) == (b"a", "first")


def test_avro_is_written_with_the_topics_schema(detector):
    timestamp_type = {"type": "long", "logicalType": "timestamp-millis"}
    types = {"id": "string", "time": timestamp_type, "country": "string", "label": ["null", "int"]}
    rows = detector.write_file("rows.csv", PAYMENTS)
    with SchemaRegistry() as registry:
        detector.configure(format="avro", schema_registry=registry.url)
        subject = f"{detector.name}-events-value"
        assert subject in detector.run_cli("send", rows, status=2)
        registry.register_schema(build_record_schema("P", **types, amount="long"), subject=subject)
        assert "does not fit" in detector.run_cli("send", rows, status=2)
        registry.register_schema(
            build_record_schema("P", **types, amount=["null", "float"]), subject=subject
        )
        detector.run_cli("send", rows)
        assert_is_payments(detector.decode_events())


def test_a_label_delay_moves_labels_to_their_topic(detector):
    detector.run_cli("send", detector.write_file("rows.csv", PAYMENTS), "--label-delay", "1h")
    assert detector.decode_events().labels.tolist() == [-1, -1, -1]
    assert detector.read_json("labels") == [
        {"id": "a", "label": "0", "time": MIDNIGHT + 3600},
        {"id": "b", "label": "1", "time": MIDNIGHT + 3660},
    ]


def test_label_file_is_sent_without_events(detector):
    labels = detector.write_file(
        "late.csv", "id,label,reported_at\nb,fraud,2026-01-01 00:00:09\nc,,\n"
    )
    assert "labels: 1\n" in detector.run_cli("send", "--labels", labels)
    assert detector.read_json("labels") == [{"id": "b", "label": "fraud", "time": MIDNIGHT + 9}]
    assert not detector.read_records("events")


def test_invalid_row_late_in_a_file_prevents_all_sending(detector):
    rows = PAYMENTS + "x,2026-01-02,1,FR,,\n" * 200_000 + "y,2026-01-02,lots,FR,,\n"
    assert "line 200005" in detector.run_cli(
        "send", detector.write_file("rows.csv", rows), status=2
    )
    assert not detector.read_records("events")


@pytest.mark.parametrize("wire_format", ["json", "msgpack", "email"])
def test_mail_keeps_its_bytes_and_its_label(detector, wire_format):
    detector.configure(MAIL_FEATURES, format=wire_format)
    path = detector.write_file("spam/1.eml", MAIL)
    detector.run_cli("send", "--spam", path.parent)
    events = detector.decode_events()
    assert events.texts.get_value(0, 0).decode() == "café"
    if wire_format == "email":
        assert detector.read_records("events") == [(str(path).encode(), MAIL)]
        assert detector.read_json("labels") == [{"id": str(path), "label": "spam"}]
    else:
        assert events.labels.tolist() == [1]


def test_raw_mail_with_labels_needs_their_topic(detector):
    detector.configure(MAIL_FEATURES, format="email", labels=None)
    assert "kafka.labels" in detector.run_cli(
        "send", "--ham", detector.write_file("1.eml", MAIL), status=2
    )
    assert not detector.read_records("events")


def test_a_record_too_large_for_the_topic_is_named_and_the_rest_are_sent(detector):
    sizes = {"a": 1, "huge": 2_000_000, **{f"big{n}": 400_000 for n in range(6)}}
    rows = [{"id": id, "time": 1e9, "amount": 1, "country": "x" * n} for id, n in sizes.items()]
    path = detector.write_file("rows.jsonl", "\n".join(map(json.dumps, rows)))
    assert "'huge'" in detector.run_cli("send", path, status=1)
    assert {key.decode() for key, _ in detector.read_records("events")} == set(sizes) - {"huge"}


def test_simulated_payments_have_late_chargebacks_and_are_rate_limited(detector):
    detector.configure("[features]\n" + "\n".join(f"{k} = {v}" for k, v in FEATURES.items()))
    started = time.monotonic()
    detector.run_cli("send", "--simulate", 3000, "--rate", 3000, "--no-faults")
    assert time.monotonic() - started > 0.9
    events = {event["id"]: event for event in detector.read_json("events")}
    labels = detector.read_json("labels")
    assert len(events) == 3000 and 20 < len(labels) <= 30
    assert all(events[label["id"]]["time"] < label["time"] < time.time() for label in labels)


def test_simulated_payments_are_redelivered_by_default(detector):
    detector.configure('[features]\nentities = ["device"]')
    detector.run_cli("send", "--simulate", 12_000)
    ids = [event["id"] for event in detector.read_json("events")]
    assert len(ids) > len(set(ids)) == 12_000


def test_simulated_payments_are_rejected_for_other_fields(detector):
    detector.configure('[features]\nnumbers = ["amount", "iban_age"]')
    assert "iban_age" in detector.run_cli("send", "--simulate", 10, status=2)


@pytest.mark.parametrize(("command", "key"), [("send", "events"), ("tail", "flags")])
def test_unknown_topic_or_unreachable_broker_is_a_one_line_error(detector, command, key):
    arguments = (
        [command, detector.write_file("rows.csv", PAYMENTS)] if command == "send" else [command]
    )
    detector.configure(**{key: f"{detector.name}-{key}s"})
    assert f'did you mean "{detector.name}-{key}"?' in detector.run_cli(*arguments, status=2)
    detector.configure(bootstrap_servers=f"127.0.0.1:{find_free_port()}")
    assert detector.run_cli(*arguments, status=1).count("\n") == 1


@pytest.mark.parametrize("wire_format", ["json", "msgpack"])
def test_tail_prints_committed_decisions(detector, wire_format):
    detector.configure(format=wire_format)
    encode = getattr(msgspec, wire_format).encode
    decisions = [create_decision(event_id, flag=event_id == 3) for event_id in range(30)]
    detector.publish_decisions([encode(create_decision("aborted"))], abort=True)
    detector.publish_decisions(map(encode, decisions))

    def run_tail(*options):
        return [json.loads(line) for line in detector.run_cli("tail", *options).splitlines()]

    assert run_tail("--from-start", "--count", 30) == decisions
    assert run_tail("--from-start", "--flagged", "--no-follow") == [decisions[3]]
    latest = run_tail("--no-follow")
    assert 0 < len(latest) <= 10 and latest == decisions[-len(latest) :]


def test_tail_shows_reasons_and_no_control_characters(detector):
    reasons = [{"feature": "memo", "text": 'memo has "\x1b[2J"', "weight": 1.26}]
    detector.publish_decisions([json.dumps(create_decision("a\nb", flag=True, reasons=reasons))])
    line = detector.run_cli("tail", "--format", "text", "--count", 1)
    assert line == 'FLAG  0.250  id a\ufffdb  memo has "\ufffd[2J" (+1.3)\n'


def test_tail_reports_a_format_mismatch(detector):
    detector.publish_decisions([msgspec.msgpack.encode(create_decision(1))])
    assert "kafka.format" in detector.run_cli("tail", status=2)
