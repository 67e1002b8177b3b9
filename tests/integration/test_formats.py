import pytest

from benchmarks.harness.registry import SchemaRegistry
from streamlogit import Detector
from tests.support.serializers import serialize_records

TABLES = {
    "events": {"filter": "amount >= 0"},
    "features": {"numbers": ["usd"], "derived": {"usd": "amount / 100"}},
}


@pytest.mark.parametrize("wire_format", ["protobuf", "avro", "json"])
def test_registry_serializers_with_a_filter_and_a_derived_field(deploy, wire_format):
    rows = [
        {"id": f"e{index}", "amount": index * (1.0 if index % 4 else -1.0), "label": index > 50}
        for index in range(1, 101)
    ]
    with SchemaRegistry() as registry:
        detector = deploy(kafka={"format": wire_format, "schema_registry": registry.url}, **TABLES)
        worker = detector.start_worker()
        for use_header, part in (False, rows[:50]), (True, rows[50:]):
            records = serialize_records(registry, wire_format, detector.events, part, use_header)
            for value, headers in records:
                detector.send_records([None, value], headers=headers, partition=0)
        decisions = detector.read_decisions(75)
        worker.wait_for_metric("filtered_records_total", 25)
        assert worker.get_metric("dead_letters_total") == 0
    expected = filter(None, Detector(detector.config).decide(rows))
    scores = {id: decision["score"] for id, decision in decisions.items()}
    assert scores == {decision.id: decision.score for decision in expected}
