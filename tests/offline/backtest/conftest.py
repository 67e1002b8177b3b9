import pyarrow.parquet as pq
import pytest

from streamlogit.cli.main import main
from streamlogit.offline.files import delimited
from tests.support.backtests import ROWS
from tests.support.files import CONFIG, write_file


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(delimited, "MIN_BLOCK_BYTES", 20_000)
    monkeypatch.setattr(delimited, "BLOCK_BYTES_PER_COLUMN", 1)
    write_file(tmp_path / "c.toml", CONFIG)
    write_file(tmp_path / "in.csv", ROWS)
    return tmp_path


@pytest.fixture
def run_command(directory, capsys):
    """Return a function that runs a command, asserts its exit status and returns its output."""

    def run_command(command, status=0):
        assert main(command.split()) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        assert status or command.startswith("init") or not printed.err
        return printed.err if status else printed.out

    return run_command


@pytest.fixture
def run_replay(directory, run_command):
    """Return a function that replays rows and returns the decision columns and the summary."""

    def run_replay(rows=ROWS, options="", config="", base_config=CONFIG):
        write_file(directory / "in.csv", rows)
        write_file(directory / "c.toml", base_config + config)
        summary = run_command(f"replay in.csv -c c.toml --out out.parquet {options}")
        return pq.read_table("out.parquet").to_pydict(), summary

    return run_replay
