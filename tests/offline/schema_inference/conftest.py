import tomllib

import numpy as np
import pytest

from streamlogit.cli.main import main
from streamlogit.config import parse_config
from streamlogit.offline.event_stream import EventStream
from tests.support.files import read_batches, write_file


@pytest.fixture
def run_init(tmp_path, capsys):
    """Return a function that runs `init`, checks that its config reads the file, and returns it."""

    def run_init(content, *options, name="Last quarter (2).csv"):
        if isinstance(content, dict):
            cells = zip(*content.values(), strict=True)
            content = [dict(zip(content, row, strict=True)) for row in cells]
        path = write_file(tmp_path / name, content)
        assert main(["init", str(path), *options]) == 0
        text = capsys.readouterr().out
        config = parse_config(tomllib.loads(text))
        assert read_batches(EventStream(path, config.settings, config.files))
        return config, text

    return run_init


@pytest.fixture
def rng():
    return np.random.default_rng(1)
