"""Tests of the example mail config, from Kafka record values to decisions."""

from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from streamlogit.config.loading import load_config
from streamlogit.engine.engine import Engine
from streamlogit.offline.simulation.mail_simulator import simulate_mail
from streamlogit.serde.framing import build_framed_array
from streamlogit.serde.records import RecordDecoder

EXAMPLE_CONFIG_PATH = Path(__file__).parents[2] / "deploy/examples/mail.toml"


def decode_messages(messages):
    keys = [b"%d" % index for index in range(len(messages))]
    decoder = RecordDecoder(load_config(EXAMPLE_CONFIG_PATH, {}))
    decoded = decoder.decode_events(
        build_framed_array(list(messages)), keys, np.arange(len(messages), dtype=float)
    )
    assert not decoded.rejects
    return decoded.events


def create_engine():
    return Engine(load_config(EXAMPLE_CONFIG_PATH, {}).settings)


def test_simulated_spam_is_learned():
    messages, is_spam = zip(*simulate_mail(1500, seed=7), strict=True)
    events = decode_messages(messages)._replace(labels=np.array(is_spam, np.int8))
    scores = create_engine().decide(events).scores
    assert roc_auc_score(is_spam[500:], scores[500:]) > 0.98


def test_malformed_mail_is_scored_and_not_rejected():
    malformed = [
        b"Message-ID: <[a@example.com]>\n\nhello",
        b"Content-Type: text/plain; name*\n\nhello",
        b"Content-Type: text/plain; charset=uft-8\n\nh\xe9llo",
        b"From: \xff\xfe@\xc3\n",
        bytes(range(256)),
        b"",
    ]
    scores = create_engine().decide(decode_messages(malformed)).scores
    assert len(scores) == len(malformed)
    assert np.isfinite(scores).all()


def test_attachment_size_does_not_affect_features():
    def build_message(line_count):
        return (
            b"Content-Type: multipart/mixed; boundary=b\n\n--b\nContent-Type: image/png\n\n"
            + b"QUJDQUJD\n" * line_count
            + b"--b\n\nfree prize\n--b--\n"
        )

    texts = decode_messages([build_message(1), build_message(1_000_000)]).texts
    small, huge = texts.compute_hashes()
    assert b"free prize" in texts.data.tobytes()
    assert (small == huge).all()
