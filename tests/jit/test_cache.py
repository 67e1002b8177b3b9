import os
import subprocess
import sys

from streamlogit.jit.cache import SOURCE_ROOT, compute_source_digest

PROGRAM = """
import numpy as np
from streamlogit.jit.hashing import hash_spans
offsets, hashes = np.array([[[0]], [[1]]], np.int32), np.zeros((1, 1), np.uint64)
hash_spans(np.array([97], np.uint8), *offsets, hashes)
print(hashes[0, 0], sum(hash_spans.stats.cache_hits.values()))
"""


def test_the_digest_covers_transitive_imports_and_nothing_else(tmp_path):
    sources = {
        "kernel": "from streamlogit import (\n    callee,\n)",
        "callee": "lazy from streamlogit.constants import A",
        "constants": "A = 1",
        "unrelated": "B = 1",
    }

    def compute_digest(edited_name):
        package = tmp_path / str(edited_name) / "streamlogit"
        package.mkdir(parents=True)
        for name, source in sources.items():
            (package / f"{name}.py").write_text(source + "\n" * (name == edited_name))
        return compute_source_digest(package / "kernel.py", package.parent)

    original = compute_digest(None)
    assert [compute_digest(name) == original for name in sources] == [False, False, False, True]


def test_a_truncated_entry_is_a_miss_and_is_replaced(tmp_path):
    def run_kernel():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", PROGRAM]
        return subprocess.check_output(command, env=environment, cwd=SOURCE_ROOT, text=True).split()

    expected_hash, _ = run_kernel()
    for pattern in ("*.nbi", "*.nbc"):
        (path,) = tmp_path.rglob(pattern)
        path.write_bytes(path.read_bytes()[:40])
        assert run_kernel() == [expected_hash, "0"]
    assert run_kernel() == [expected_hash, "1"]
