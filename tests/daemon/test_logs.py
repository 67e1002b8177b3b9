import io
import json
import logging

import pytest

from streamlogit.daemon import logs


@pytest.fixture
def read_lines():
    handler, stream = logs.JsonLinesHandler("fraud"), io.StringIO()
    handler.setStream(stream)
    logging.getLogger().addHandler(handler)
    yield lambda: [json.loads(line) for line in stream.getvalue().splitlines()]
    logging.getLogger().removeHandler(handler)


def test_rate_limit_counts_dropped_messages_and_applies_per_message_type(read_lines, monkeypatch):
    for attempt in range(1000):
        logs.warning("reconnecting", attempt=attempt)
    logs.error("a snapshot failed", cause=OSError("no\nspace"))
    *repeated, other = read_lines()
    assert [line["attempt"] for line in repeated] == list(range(logs.MAX_MESSAGES_PER_WINDOW))
    assert other.pop("time").endswith("+00:00")
    assert other == {
        "level": "error",
        "detector": "fraud",
        "message": "a snapshot failed",
        "cause": "no\nspace",
    }
    monkeypatch.setattr(logs, "WINDOW_SECONDS", 0)
    logs.warning("reconnecting")
    assert read_lines()[-1]["suppressed"] == 1000 - logs.MAX_MESSAGES_PER_WINDOW


def test_library_exception_is_logged_by_type_only(read_lines):
    logging.getLogger("library").error("failed", exc_info=ValueError("card 4111"))
    (line,) = read_lines()
    assert (line["logger"], line["error"]) == ("library", "ValueError")
    assert "4111" not in str(line)
