import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamlogit.engine.batch import ACTIONS, BinaryArray
from streamlogit.engine.results import DecisionBatch, Reason
from streamlogit.serde.decisions import DecisionEncoder
from streamlogit.serde.framing import decode_frames
from tests.support.serde import create_config

ROW = {
    "id": "a",
    "score": 0.25,
    "flag": False,
    "threshold": 0.5,
    "model": 1,
    "ready": True,
    "action": "allow",
}
REASON = {"feature": "amount", "text": "amount is 6.1× the usual", "weight": 1.5}
RULE_NAMES = "trusted", 'größe "x"' * 11

ids = st.one_of(
    st.none(),
    st.integers(-(2**63), 2**64 - 1),
    st.text(min_size=1),
    st.sampled_from([31, 32, 255, 256, 1024]).map(lambda size: "x" * size),
)


@st.composite
def generate_decision(draw):
    """Draw a decision as a dict, with its keys in the serialized order."""
    action = draw(st.sampled_from(["allow", "allow", *ACTIONS]))
    decision = {
        "id": draw(ids),
        "score": draw(st.floats(0, 1)),
        "flag": action == "block",
        "threshold": draw(st.just(0.5) | st.floats(0, 1e300)),
        "model": draw(st.integers(0, 2**63 - 1)),
        "ready": draw(st.booleans()),
        "action": action,
    }
    optional = {
        "reasons": action != "allow" and [REASON],
        "rule": draw(st.sampled_from([None, *RULE_NAMES])),
        "holdout": draw(st.booleans()),
        "duplicate": draw(st.booleans()),
    }
    return decision | {key: value for key, value in optional.items() if value}


def encode_decisions(rows, config, probabilities=None):
    def build_column(key, dtype):
        return np.array([row.get(key, False) for row in rows], dtype)

    decisions = DecisionBatch(
        scores=build_column("score", float),
        flags=build_column("flag", bool),
        thresholds=build_column("threshold", float),
        models=build_column("model", np.int64),
        ready=build_column("ready", bool),
        duplicates=build_column("duplicate", bool),
        probabilities=np.array(probabilities or np.empty((len(rows), 0))),
        reasons={index: [Reason(**REASON)] for index, row in enumerate(rows) if "reasons" in row},
        actions=np.array([ACTIONS.index(row["action"]) for row in rows], np.int8),
        holdouts=build_column("holdout", bool),
        rule_indexes=np.array(
            [(None, *RULE_NAMES).index(row.get("rule")) - 1 for row in rows], np.int16
        ),
        rule_names=RULE_NAMES,
    )
    texts = [b"" if row["id"] is None else str(row["id"]).encode() for row in rows]
    numeric_ids = np.array([isinstance(row["id"], int) for row in rows], bool)
    encoder = DecisionEncoder(config)
    encoder.warm_up()
    values = encoder.encode(BinaryArray.from_values(texts, len(rows), 1), numeric_ids, decisions)
    return decode_frames(values, np.arange(len(rows)))


@pytest.mark.parametrize("format", ["json", "msgpack"])
@given(st.lists(generate_decision(), max_size=6), st.sampled_from([1, 8]))
def test_output_equals_msgspec_for_any_batch_size(format, rows, repeat_count):
    rows = rows * repeat_count
    expected = list(map(getattr(msgspec, format).encode, rows))
    assert encode_decisions(rows, create_config(format)) == expected


def test_id_beyond_64_bits_is_a_string_in_msgpack():
    rows = [ROW | {"id": 10**30}] * 10
    assert msgspec.json.decode(encode_decisions(rows, create_config("json"))[0])["id"] == 10**30
    assert msgspec.msgpack.decode(encode_decisions(rows, create_config("msgpack"))[0])["id"] == str(
        10**30
    )


def test_decision_includes_class_probabilities():
    config = create_config("email", model={"classes": ["ham", "spam"]})
    (value,) = encode_decisions([ROW], config, [[0.75, 0.25]])
    extras = {"class": "ham", "probabilities": {"ham": 0.75, "spam": 0.25}}
    assert msgspec.json.decode(value) == ROW | extras
