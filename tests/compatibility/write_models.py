"""Write example model files, and their scores, with the installed release's Python API.

Usage: `python tests/compatibility/write_models.py OUTPUT_DIRECTORY`. Run it once for each released
format. Commit 98e9998 wrote `version_1/models`.
"""

import gzip
import json
import random
import sys
from pathlib import Path

from streamlogit import Detector

START_TIME = 1_700_000_000
INTERVAL_SECONDS = 600
DAY_SECONDS = 86400
EVENT_COUNT, PROBE_COUNT, LABEL_DELAY_EVENTS = 700, 40, 30
CLASSES = ["legitimate", "abuse", "fraud"]
WORDS = (
    ["meeting", "notes", "lunch", "invoice", "Grüße", "会議", "thanks", "the", "for"],
    ["winner", "prize", "click", "free", "пароль", "urgent", "now", "the", "for"],
)
LATE_LABELS = {"wait": "2d", "unlabelled": "negative"}
PAYMENT_TABLES = {
    "events": {"time": "time", "amount": "amount"},
    "features": {"numbers": ["amount"], "categories": ["country"], "entities": ["card", "shop"]},
}
CONFIGS = {
    "numbers": {"features": {"numbers": ["amount", "balance"]}},
    "linear": {"features": {"numbers": ["amount", "balance"], "encoding": "linear"}},
    "minibatch": {
        "features": {"numbers": ["amount"], "categories": ["country"]},
        "model": {"optimiser": "sgd", "learning_rate": 0.1, "batch_size": 16, "l2": 0.001},
    },
    "crosses": {
        "features": {
            "numbers": ["amount", "balance"],
            "categories": ["country", "shop"],
            "crosses": [["country", "amount"], ["country", "shop"], ["amount", "balance"]],
        },
        "threshold": {"policy": "budget", "value": 0.1},
    },
    "entities": PAYMENT_TABLES,
    "text": {"features": {"text": ["memo"]}},
    "mail": {
        "events": {"time": "time"},
        "features": {"email": "raw", "entities": ["raw.sender_domain"]},
        "labels": LATE_LABELS,
    },
    "classes": {
        "events": {"time": "time"},
        "features": {"numbers": ["amount"], "entities": ["card"], "text": ["memo"]},
        "model": {"classes": CLASSES, "flag_classes": CLASSES[1:]},
        "labels": LATE_LABELS,
    },
    "waiting": PAYMENT_TABLES | {"labels": LATE_LABELS},
    "future_clock": PAYMENT_TABLES | {"labels": LATE_LABELS},
}


def create_event(index):
    """Return the event with this index and its class index."""
    rng = random.Random(index)
    class_index = rng.choices(range(3), (16, 1, 3))[0]
    positive = class_index > 0
    memo = " ".join(rng.choices(WORDS[positive], k=rng.randint(2, 8)))
    domain = f"host{rng.randrange(4) + 3 * positive}.example"
    event = {
        "id": f"e{index}",
        "time": START_TIME + INTERVAL_SECONDS * index,
        "amount": round(rng.lognormvariate(3 + class_index, 0.7), 2),
        "balance": None if rng.random() < 0.1 else round(rng.gauss(-50 * positive, 80), 1),
        "country": "XX" if rng.random() < (0.7 if positive else 0.05) else rng.choice("ABC"),
        "card": f"c{rng.randrange(25)}",
        "shop": f"s{rng.randrange(3 if positive else 8)}",
        "memo": memo,
        "raw": f"From: a@{domain}\nSubject: {rng.choice(WORDS[positive])}\n"
        f"Content-Type: text/plain; charset=utf-8\n\n{memo} http://{domain}/a\n",
    }
    return event, class_index


def write_example(name, output_directory):
    """Write `<name>.model`, and return the probe events, their scores and the model's counts."""
    tables = CONFIGS[name]
    detector = Detector({"name": name, **tables})
    events, class_indexes = zip(*map(create_event, range(EVENT_COUNT)), strict=True)
    labels = [CLASSES[index] if "classes" in name else min(index, 1) for index in class_indexes]
    for index, event in enumerate(events):
        detector.decide([event if "labels" in tables else event | {"label": labels[index]}])
        reported_index = index - LABEL_DELAY_EVENTS
        if "labels" in tables and reported_index >= 0 and class_indexes[reported_index]:
            detector.label(events[reported_index]["id"], labels[reported_index])
    if "labels" in tables:
        detector.label(f"e{EVENT_COUNT + PROBE_COUNT}", labels[0])
        detector.label(events[-1]["id"], labels[-1], events[-1]["time"] + DAY_SECONDS)
    if name == "future_clock":
        future_time = events[-1]["time"] + 90 * DAY_SECONDS
        detector.decide([events[0] | {"id": f"f{i}", "time": future_time} for i in range(20)])
    detector.save(output_directory / f"{name}.model")

    probes = [create_event(EVENT_COUNT + index)[0] for index in range(PROBE_COUNT)]
    decisions, statistics = detector.score(probes), detector.stats()
    counts = ("events", "flags", "examples_learned", "waiting_events", "entities", "labels_pending")
    return {
        "probes": probes,
        "scores": [decision.score for decision in decisions],
        "flags": [decision.flag for decision in decisions],
        "probabilities": [decision.probabilities for decision in decisions],
        "counts": {count: getattr(statistics, count) for count in counts},
    }


def main(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    expected = {name: write_example(name, output_directory) for name in CONFIGS}
    contents = gzip.compress(json.dumps(expected).encode(), mtime=0)
    (output_directory / "expected.json.gz").write_bytes(contents)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
