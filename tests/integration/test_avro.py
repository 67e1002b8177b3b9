import json
from base64 import b64encode

import msgspec

from benchmarks.harness.polling import wait_until
from benchmarks.harness.registry import SchemaRegistry, build_record_schema
from streamlogit.config.service import KafkaConfig
from tests.support.secure_kafka import PASSWORD
from tests.support.traffic import compute_scores, create_payments, get_scores

INITIAL_FIELDS = {"id": "long", "amount": "double", "label": "int"}


def test_registry_outage_pauses_ingestion_without_data_loss(deploy):
    with SchemaRegistry() as registry:
        registry.authorization = "Basic " + b64encode(f"reader:{PASSWORD}".encode()).decode()
        login = {"schema_registry_username": "reader", "schema_registry_password": PASSWORD}
        detector = deploy(kafka={"format": "avro", "schema_registry": registry.url, **login})
        events = create_payments(900)
        events[:600] = [{name: event[name] for name in INITIAL_FIELDS} for event in events[:600]]
        first = registry.register_schema(build_record_schema("Payment", **INITIAL_FIELDS))
        second = registry.register_schema(
            build_record_schema("Payment", **INITIAL_FIELDS, country="string")
        )
        worker = detector.start_worker()
        detector.send_records(registry.encode_value(first, event) for event in events[:300])
        worker.wait_for_metric("events_total", 300)

        registry.error_status = 503
        detector.send_records(registry.encode_value(first, event) for event in events[300:600])
        worker.wait_for_metric("events_total", 600)
        assert registry.request_count == 1 and worker.is_ready

        detector.send_records(registry.encode_value(second, event) for event in events[600:])
        detector.send_records([b"\0\0\0\0\x63 card 4111"])
        worker.wait_for_metric("schema_registry_down", 1)
        wait_until(lambda: registry.request_count > 3, "retries")
        assert worker.request_path("/readyz") == (503, "the schema registry answered HTTP 503\n")
        assert worker.request_path("/healthz")[0] == 200
        worker.wait_for_metric("consumer_lag_records", 301, topic="events")
        assert (worker.get_metric("events_total"), worker.get_metric("dead_letters_total")) == (
            600,
            0,
        )

        registry.error_status = None
        as_json = msgspec.structs.replace(detector.config, kafka=KafkaConfig())
        assert get_scores(detector.read_decisions(len(events))) == compute_scores(as_json, events)
        (dead_letter,) = detector.read_records(detector.dead_letters, 1)
        assert dict(dead_letter.headers())["streamlogit.cause"] == b"unknown_schema"
        assert worker.is_ready and not worker.get_metric("schema_registry_down")

    worker.stop()
    assert worker.find_log_lines("paused until the schema registry responds")
    assert {json.loads(line)["detector"] for line in worker.output.splitlines()} == {detector.name}
    assert PASSWORD not in worker.output and "card 4111" not in worker.output
