import contextlib

import pytest

from benchmarks.harness.workers import Deployment


@pytest.fixture
def deploy(kafka, name, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Deployment(kafka, name, tmp_path, **options))
