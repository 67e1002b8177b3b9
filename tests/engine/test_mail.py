"""Tests of passage selection and of the bounds on reports, through the Python API."""

import itertools

import numpy as np
import pytest

from streamlogit import Detector
from streamlogit.offline.simulation.mail_simulator import simulate_mail

CONFIG = {
    "name": "spam",
    "features": {"email": "raw"},
    "labels": {"wait": "2d", "unlabelled": "negative"},
    "threshold": {"value": 0.9},
}
MESSAGES = [
    {"id": index, "raw": raw, "label": is_spam}
    for index, (raw, is_spam) in enumerate(simulate_mail(4400, seed=6))
]
TRAINING, UNSEEN = MESSAGES[:4000], MESSAGES[4000:]
SPAM_TEXT = (
    "You have won, claim your prize, act now, dear beneficiary. Verify your account within 24"
    " hours. Lowest prices, no prescription, double your money, guaranteed returns, instant loan,"
    " unclaimed funds, selected winner, transfer fee, confirm your password, access suspended. "
)
FILLER = "Dinner on Sunday, holiday photos, feed the cat, the build is failing, release schedule. "


@pytest.fixture
def detector():
    detector = Detector(CONFIG)
    detector.decide(TRAINING)
    return detector


def create_event(body, recipient="ann", subtype="plain", **fields):
    headers = f"Delivered-To: {recipient}\nFrom: a@b.example\nContent-Type: text/{subtype}\n\n"
    return {"raw": headers + body, **fields}


def compute_log_odds(detector, events):
    scores = np.array([decision.score for decision in detector.score(events)])
    return np.log(scores / (1 - scores))


def report_messages(detector, messages, label, reporter=None):
    detector.decide([{"id": message["id"], "raw": message["raw"]} for message in messages])
    detector.label_many(
        [{"id": message["id"], "label": label, "reporter": reporter} for message in messages]
    )


@pytest.mark.parametrize(("before", "after"), [(100, 0), (0, 100), (500, 500), (4000, 0)])
def test_filler_does_not_hide_spam(detector, before, after):
    decision = detector.score(create_event(FILLER * before + SPAM_TEXT + FILLER * after))
    assert decision.flag and not detector.score(create_event(FILLER * 100)).flag
    words = [reason.text.split('"')[1] for reason in decision.reasons if ".body" in reason.text]
    assert words and all(word in SPAM_TEXT.lower() for word in words)


def test_hidden_text_can_raise_a_score_and_cannot_lower_it(detector):
    for body in (f"<p hidden>{FILLER * 50}</p>{SPAM_TEXT}", f"<p hidden>{SPAM_TEXT}</p>{FILLER}"):
        assert detector.score(create_event(body, subtype="html")).flag


@pytest.mark.parametrize("is_spam", [False, True])
def test_wrong_reports_change_few_decisions(detector, is_spam):
    messages = [message for message in UNSEEN if message["label"] == is_spam]
    flags = [decision.flag for decision in detector.score(messages[10:])]
    report_messages(detector, messages[:10], not is_spam)
    new_flags = [decision.flag for decision in detector.score(messages[10:])]
    assert np.mean(np.not_equal(flags, new_flags)) < 0.1


def test_one_reporter_has_less_effect_than_as_many_separate_ones():
    ham, shifts = [message for message in UNSEEN if not message["label"]], []
    for reporters in (itertools.repeat("ann"), map(str, itertools.count())):
        detector = Detector(CONFIG | {"model": {"guard": False}})
        detector.decide(TRAINING)
        log_odds = compute_log_odds(detector, ham[100:])
        for message, reporter in zip(ham[:100], reporters, strict=False):
            report_messages(detector, [message], "spam", reporter)
        shifts.append(np.mean(compute_log_odds(detector, ham[100:]) - log_odds))
    assert 0 < shifts[0] < shifts[1] / 3


def test_report_flags_copies_for_everyone_and_the_sender_for_the_reporter(detector, tmp_path):
    def get_reasons(detector):
        events = [
            create_event(FILLER * 2, "bob"),
            create_event("Happy birthday, call your sister.", "Ann"),
            create_event("Happy birthday, call your sister.", "bob"),
        ]
        return [d.reasons[0].feature if d.flag else None for d in detector.score(events)]

    report_messages(detector, [create_event(FILLER * 2, id="m")], "spam", "ann")
    detector.save(tmp_path / "model")
    detector = Detector.load(tmp_path / "model")
    assert get_reasons(detector) == ["report.copy", "report.sender", None]
    detector.label_many([{"id": "m", "retract": True, "reporter": "ann"}])
    assert get_reasons(detector) == [None] * 3


def test_one_reporter_can_train_a_new_detector():
    detector = Detector(CONFIG)
    for message in TRAINING[:1000]:
        report_messages(detector, [message], message["label"], "postmaster")
    following = TRAINING[1000:1100]  # later campaigns are unrelated to these
    flags = [decision.flag for decision in detector.score(following)]
    assert np.mean(np.equal(flags, [message["label"] for message in following])) > 0.9
