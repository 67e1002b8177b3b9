import json

import pytest

from streamlogit import Detector
from streamlogit.cli.main import main


@pytest.fixture
def model_path(tmp_path):
    config = {"name": "shop", "events": {"time": "time"}, "features": {"categories": ["country"]}}
    detector = Detector(config)
    countries = ["safe", "\x1b[2Jshady"]
    detector.decide(
        {"id": n, "time": 1_700_000_000 + n, "country": countries[n % 2], "label": n % 2}
        for n in range(500)
    )
    detector.save(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.mark.parametrize("option", [[], ["--model"]])
def test_inspect_prints_settings_age_and_escaped_features(model_path, capsys, option):
    assert main(["inspect", *option, model_path]) == 0
    output = capsys.readouterr().out
    for expected in ('["country"]', "2023-11-14", "d ago", "shady", "safe"):
        assert expected in output
    assert "\x1b" not in output


def test_inspect_prints_json(model_path, capsys):
    assert main(["inspect", model_path, "--json", "--top", "2"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert (output["settings"]["name"], output["stats"]["examples_learned"]) == ("shop", 500)
    signs = {
        "shady" in item["text"]: item["weight"] > 0 for item in output["strongest"]["positive"]
    }
    assert signs == {True: True, False: False}


@pytest.mark.parametrize("content", [None, b"", b"id,label\n1,0\n"])
def test_inspect_rejects_invalid_model_file_in_one_line(tmp_path, capsys, content):
    path = tmp_path / "other"
    if content is not None:
        path.write_bytes(content)
    assert main(["inspect", str(path)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert str(path) in line
