"""Model files in the released format open whole, and score as the release that wrote them did."""

import gzip
import json
from pathlib import Path

import pytest

from streamlogit import Detector
from tests.compatibility.write_models import CONFIGS, EVENT_COUNT, create_event

MODEL_DIRECTORY = Path(__file__).with_name("version_1") / "models"
EXPECTED = json.loads(gzip.decompress((MODEL_DIRECTORY / "expected.json.gz").read_bytes()))


def load_example(name, config=None):
    return Detector.load(MODEL_DIRECTORY / f"{name}.model", config)


def assert_same_scores(detector, name):
    expected = EXPECTED[name]
    decisions = detector.score(expected["probes"])
    assert [decision.score for decision in decisions] == pytest.approx(expected["scores"], abs=1e-9)
    assert [decision.flag for decision in decisions] == expected["flags"]
    for decision, probabilities in zip(decisions, expected["probabilities"], strict=True):
        assert (decision.probabilities or {}) == pytest.approx(probabilities or {}, abs=1e-9)


@pytest.mark.parametrize("name", CONFIGS)
def test_scores_and_counts_are_unchanged(name):
    detector = load_example(name)
    assert_same_scores(detector, name)
    statistics, expected_counts = detector.stats(), EXPECTED[name]["counts"]
    assert {count: getattr(statistics, count) for count in expected_counts} == expected_counts


@pytest.mark.parametrize("name", CONFIGS)
def test_scores_are_unchanged_under_the_original_config_and_after_saving(name, tmp_path):
    detector = load_example(name, {"name": name, **CONFIGS[name]})
    assert_same_scores(detector, name)
    detector.save(tmp_path / "model")
    assert_same_scores(Detector.load(tmp_path / "model"), name)


@pytest.mark.parametrize("name", ["waiting", "mail", "classes"])
def test_a_label_finds_a_stored_waiting_event(name):
    detector = load_example(name)
    matched_count = detector.stats().labels["matched"]
    detector.label(create_event(EVENT_COUNT - 2)[0]["id"], "fraud")
    assert detector.stats().labels["matched"] == matched_count + 1


def test_a_stored_waiting_event_is_recognized_when_it_is_delivered_again():
    event = create_event(EVENT_COUNT - 5)[0]
    assert load_example("waiting").decide(event).duplicate
    assert not load_example("waiting").decide(event | {"amount": 1.5}).duplicate


@pytest.mark.parametrize("name", ["waiting", "future_clock"])
def test_stored_events_and_labels_are_learned_once_and_a_stuck_clock_returns(name):
    detector = load_example(name)
    events = [create_event(EVENT_COUNT + index) for index in range(600)]
    detector.decide([event | {"label": min(label, 1)} for event, label in events])
    statistics = detector.stats()
    assert statistics.clock == pytest.approx(events[-1][0]["time"], abs=7200)
    assert statistics.waiting_events == pytest.approx(288, abs=20)
    unlearned_count = sum(statistics.labels[key] for key in ("blocked", "unobserved"))
    assert statistics.examples_learned + unlearned_count == statistics.events
