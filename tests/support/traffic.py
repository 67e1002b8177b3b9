"""Small seeded event streams for the daemon's tests, and their expected scores."""

import random

import msgspec
import numpy as np

from streamlogit.engine.engine import Engine
from streamlogit.serde.framing import build_framed_array
from streamlogit.serde.records import RecordDecoder

START = 1_700_000_000
PROFILED = {"events": {"time": "time"}, "features": {"entities": ["card"]}}


def create_payments(count, first=0, labelled=True):
    """Return `count` payments a minute apart, with ids from `first`.

    Large amounts from the country XX are mostly fraud.
    """
    events = []
    for event_id in range(first, first + count):
        rng = random.Random(event_id)
        fraud = rng.random() < 0.1
        event = {
            "id": event_id,
            "time": START + 60 * event_id,
            "amount": round(rng.lognormvariate(6 if fraud else 3, 0.8), 2),
            "country": "XX" if rng.random() < (0.8 if fraud else 0.05) else rng.choice("ABC"),
            "card": f"c{rng.randrange(50)}",
        }
        events.append(event | {"label" if labelled else "truth": int(fraud)})
    return events


def compute_scores(config, events, engine=None):
    """Decide `events` in order with `engine` (default: a new one), and return scores by id."""
    wire_format = msgspec.msgpack if config.kafka.format == "msgpack" else msgspec.json
    values = [wire_format.encode(event) for event in events]
    decoded = RecordDecoder(config).decode_events(
        build_framed_array(values), [None] * len(values), np.zeros(len(values))
    )
    scores = (engine or Engine(config.settings)).decide(decoded.events).scores
    return dict(zip((event["id"] for event in events), scores.tolist(), strict=True))


def get_scores(decisions):
    return {key: decision["score"] for key, decision in decisions.items()}
