"""Runs the kernels that read untrusted bytes on generated input, with bounds checking enabled.

Numba reads NUMBA_BOUNDSCHECK at import, so the test runs this module in a subprocess.
"""

import json
import os
import random
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np
import pytest

from streamlogit.serde.framing import build_framed_array
from streamlogit.serde.parsing.field_extractor import FieldExtractor, extract_fields
from streamlogit.serde.records import RecordDecoder
from tests.support.serde import assert_valid_kernel_input, create_config, run_decoder

FIELD_NAMES = ["id", "label", "action", "time", "amount", "n", "c", "e", "a", "b", "unused"]
FEATURES = {"numbers": ["n", "a.b"], "categories": ["c", "n"], "entities": ["e"]}
DERIVED = {
    "n": "sum(x.n * len(x.c) for x in a) + max(b) + decimal(e, 2) + (time - amount)",
    "c": 'domain(c)[1:-1] + upper(e) if "7" in e or c.endswith(e) else {"7": "x"}[id]',
}
EVENTS = {"time": "time", "amount": "amount", "action": "action"}
SCALARS = [
    *(None, True, 0, 200, -1, 70_000, 2**32, 2**64 - 1, -(2**63), 1.5, 1e300, "", "é" * 600),
    *("2026-03-04T05:06:07.123456789+01:00", "-1234567890123456.789", "FALSE", "7.0", "block"),
    *("2026-03-04T05:06:07Z[UTC]", "9" * 25, datetime(2026, 3, 4, 5, 6, 7, 8, UTC)),
]
ENCODERS = {
    "msgpack": msgspec.msgpack.encode,
    "json": lambda record: json.dumps(record, default=str).encode(),
}


def generate_value(rng, depth):
    if depth and rng.random() < 0.2:
        return generate_record(rng, depth - 1)
    if depth and rng.random() < 0.1:
        return [generate_value(rng, depth - 1) for _ in range(rng.randrange(20))]
    value = rng.choice(SCALARS)
    return value[: rng.randint(0, len(value) + 9)] if isinstance(value, str) else value


def generate_record(rng, depth=2):
    return {name: generate_value(rng, depth) for name in rng.sample(FIELD_NAMES, rng.randrange(5))}


def corrupt_bytes(rng, data):
    start = rng.randrange(len(data))
    replacement = rng.choice([rng.randbytes(rng.randrange(4)), bytes([rng.randrange(0xC0, 0xE0)])])
    return rng.choice([data, data[:start], data[:start] + replacement + data[start + 1 :]])


def assert_bounds_are_checked():
    extractor, data = FieldExtractor(["n"]), np.frombuffer(b"\x91\x80", np.uint8)
    arguments = extractor.path_table, extractor.create_stack(), *extractor.create_values(0)
    with pytest.raises(IndexError):
        extract_fields(data, *arguments, np.empty(1, np.uint8))


def decode_generated_records(wire_format, derived):
    rng, valid_count, rejected_count = random.Random(0), 0, 0
    decoder = RecordDecoder(
        create_config(wire_format, FEATURES | {"derived": derived}, events=EVENTS)
    )
    for _ in range(2000):
        # In a small batch most values are near the end of the buffer, where an overrun is detected.
        records = [generate_record(rng) for _ in range(rng.randint(1, 2))]
        values = [corrupt_bytes(rng, ENCODERS[wire_format](record)) for record in records]
        decoded = run_decoder(decoder, values)
        decoder.decode_labels(build_framed_array(values))
        assert_valid_kernel_input(decoded.events)
        valid_count += decoded.events.row_count
        rejected_count += len(decoded.rejects)
    assert min(valid_count, rejected_count) > 200


def test_kernels_stay_within_bounds():
    subprocess.run(
        [sys.executable, "-m", "tests.serde.test_kernel_bounds"],
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1"},
        cwd=Path(__file__).parents[2],
        check=True,
    )


if __name__ == "__main__":
    assert_bounds_are_checked()
    for name in ENCODERS:
        decode_generated_records(name, {})
    decode_generated_records("msgpack", DERIVED)
