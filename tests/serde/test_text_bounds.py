"""Runs the mail and text kernels on generated input with Numba's bounds checking enabled."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from streamlogit.engine.batch import BinaryArray
from streamlogit.offline.simulation.mail_simulator import simulate_mail
from streamlogit.serde import text
from streamlogit.serde.mail.parts import parse_mail

FRAGMENTS = [
    *b"< > </ <!-- --> <p <style> hidden style= ' \" font-size:0 & &# &#x &amp ; : =? ?=".split(),
    *(b"\n", b"\n\n", b"\r", b"\n--", b"\n ", b" ", b"\0", b"Subject", b"Received:", b"From:"),
    *b"</style> { } , .x #x /* */ @ color: rgb( -9 class= bgcolor= <div> </div>".split(),
    *(b"\xff", b"\xc3", b"\xe2\x80", b"\xf0\x9f", "\ufdfa\u200b\U0001d41a\u0430".encode()),
]


def generate_inputs(rng):
    for raw, _ in simulate_mail(300, seed=2):
        noise = b"".join(rng.choices(FRAGMENTS, k=rng.randint(0, 12)))
        offset = rng.randrange(len(raw))
        yield noise
        yield raw[:offset] + noise
        yield raw[:offset] + noise + raw[offset:]
        yield b"Content-Type: text/html; charset=utf-8\n\n" + noise
    for fragment in FRAGMENTS:
        yield b"Content-Type: text/html\n\n" + fragment * 9000
    yield (b"\n--b\n" + b"=?" * 3000) * 500  # fills the truncation buffer


def run_kernels():
    with pytest.raises(IndexError):  # proves that bounds checking is enabled
        text._normalize_bytes(b"ab", bytearray(1), 10)
    rng = random.Random(0)
    inputs = list(generate_inputs(rng))
    for raw in inputs:
        parse_mail(raw)
        text.normalize_utf8(raw, rng.randint(1, 20))
    texts = text.normalize_texts(BinaryArray.from_values(inputs, len(inputs), 1))
    assert np.all(texts.ends <= len(texts.data))


def test_kernels_stay_within_bounds(tmp_path):
    environment = os.environ | {
        "NUMBA_BOUNDSCHECK": "1",
        "NUMBA_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [sys.executable, "-P", __file__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    run_kernels()
