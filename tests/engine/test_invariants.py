"""What holds under every config: cuts, restarts and scoring change no decision."""

import os
import subprocess
import sys
from itertools import pairwise

import msgspec
import numpy as np
import pytest

from streamlogit.config.model import FeaturesConfig, ModelConfig
from streamlogit.engine.columns import take_rows
from streamlogit.errors import InputError
from streamlogit.offline.simulation import simulator
from tests.support.engines import (
    DAY,
    create_engine,
    create_labels,
    create_payment_engine,
    parse_event_columns,
    parse_payment_events,
    reopen_engine,
)

ROWS = 12_000
NEGATIVE = {"wait": "3d", "unlabelled": "negative"}
CONFIGS = {
    "defaults": {},
    "late": {"labels": NEGATIVE, "threshold": {"policy": "budget", "value": 0.05}},
    "trees": {
        "labels": NEGATIVE,
        "model": {"trees": 5},
        "features": {
            "links": [["card", "terminal"], ["country", "card"]],
            "location": ["hour", "attempts"],
        },
    },
    "minibatch": {
        "labels": {"wait": "5d"},
        "model": {"batch_size": 37, "l2": 1e-4},
        "features": {"encoding": "linear", "max_entities": 100},
        "threshold": {"policy": "false_positive_rate", "value": 0.02},
    },
    "classes": {
        "labels": NEGATIVE,
        "model": {"classes": ["fine", "bad", "worse"], "flag_classes": ["bad", "worse"]},
        "features": {"crosses": [["amount", "country"]]},
        "threshold": {"policy": "cost", "value": 5},
    },
}


def create_named_engine(name):
    tables = CONFIGS[name]
    features = simulator.FEATURES | {"text": ["memo"]} | tables.get("features", {})
    return create_engine(**tables | {"events": simulator.EVENTS, "features": features})


def create_stream(engine):
    """Return events with repeated ids and some inverted labels, and batches of late labels."""
    random = np.random.default_rng(5)
    payments = simulator.simulate_payments(ROWS, days=30)
    columns = payments.columns | {"id": random.integers(4 * ROWS, size=ROWS)}
    repeats = random.choice([0, 1, 5, 900], ROWS, p=[0.3, 0.4, 0.28, 0.02])
    columns["memo"] = [
        f"{word} 漢字 " * n for word, n in zip(columns["category"], repeats, strict=True)
    ]
    truth = (payments.fraud | (columns["channel"] == "online") & (columns["hour"] < 9)).astype(
        np.int8
    )
    truth[9000:] ^= 1
    inline = np.where(random.random(ROWS) < (0.2 if engine.settings.labels else 1), truth, -1)
    events = parse_event_columns(engine, columns)._replace(labels=inline.astype(np.int8))
    batches = {}
    for index in range(500, ROWS, 500) if engine.settings.labels else ():
        rows = np.clip(index + random.integers(-1500, 100, 400), 0, ROWS - 1)
        times = np.where(rows % 2, columns["time"][rows] + random.uniform(0, 4 * DAY, 400), np.nan)
        batches[index] = create_labels(
            columns["id"][rows], truth[rows] ^ (rows % 17 == index % 17), times
        )
    return events, batches


def run_stream(engine, cuts=(), between=lambda engine, events: engine):
    events, batches = create_stream(engine)
    delay = DAY if engine.settings.labels else 0
    outputs = []
    for start, stop in pairwise(sorted({0, ROWS, *batches, *cuts})):
        if start in batches:
            engine.apply_labels(take_rows(batches[start], slice(0, len(cuts))))
            engine.apply_labels(take_rows(batches[start], slice(len(cuts), None)))
        if start in cuts:
            engine = between(engine, take_rows(events, slice(start, start + 50)))
        decisions = engine.decide(take_rows(events, slice(start, stop)), label_delay=delay)
        arrays = [column for column in decisions if isinstance(column, np.ndarray)]
        outputs.append(np.column_stack(arrays))
    return np.concatenate(outputs).tobytes(), engine.get_digest(), repr(engine.get_statistics())


def score_and_inspect(engine, events):
    assert np.array_equal(engine.score(events).scores, engine.score(events).scores)
    engine.get_top_weights(5)
    return engine


@pytest.fixture(scope="module", params=CONFIGS)
def uncut(request):
    return request.param, run_stream(create_named_engine(request.param))


def restart_engine(engine, _):
    return reopen_engine(engine)


def choose_cuts(count):
    return set(np.random.default_rng(count).integers(1, ROWS, count).tolist())


def test_decisions_do_not_depend_on_where_batches_are_cut(uncut):
    name, expected = uncut
    assert run_stream(create_named_engine(name), choose_cuts(300)) == expected


def test_a_save_and_a_restart_change_no_bit(uncut):
    name, expected = uncut
    assert run_stream(create_named_engine(name), choose_cuts(8), restart_engine) == expected


def test_scoring_and_inspecting_change_nothing(uncut):
    name, expected = uncut
    assert run_stream(create_named_engine(name), choose_cuts(4), score_and_inspect) == expected


def test_no_kernel_reads_or_writes_out_of_bounds():
    program = f"import runpy; t = runpy.run_path({__file__!r})\n" + (
        "for name in t['CONFIGS']: "
        "t['run_stream'](t['create_named_engine'](name), {7000}, t['restart_engine'])"
    )
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_other_features_keep_what_was_learned_by_name():
    engine, payments = create_payment_engine(), simulator.simulate_payments(30_000)
    engine.decide(parse_payment_events(engine, payments))
    reordered = {kind: tuple(reversed(names)) for kind, names in simulator.FEATURES.items()}
    features = FeaturesConfig(**reordered | {"numbers": ("new", *reordered["numbers"])})
    changed = reopen_engine(engine, msgspec.structs.replace(engine.settings, features=features))
    before, after = (e.score(parse_payment_events(e, payments)).scores for e in (engine, changed))
    assert np.mean(~np.isclose(before, after, rtol=1e-3)) < 0.01


def test_a_model_is_rejected_under_incompatible_settings():
    engine = create_payment_engine()
    settings = msgspec.structs.replace(engine.settings, model=ModelConfig(classes=("a", "b")))
    with pytest.raises(InputError, match=r"model\.classes"):
        reopen_engine(engine, settings)
