"""Drives a worker on real Kafka with Debian's spamc, Postfix, spamass-milter and Dovecot."""

import asyncio
import email
import imaplib
import itertools
import os
import re
import shutil
import smtplib
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from benchmarks.harness.mail_servers import run_documented_recipe
from benchmarks.harness.polling import find_free_port, wait_until
from benchmarks.harness.workers import Deployment
from benchmarks.spamd import build_tell_requests, send_requests
from streamlogit.offline.simulation.mail_simulator import simulate_mail

pytestmark = pytest.mark.skipif(not shutil.which("spamc"), reason="needs Debian's spamc")
TRAINING_COUNT = 1500
UNSEEN_MESSAGES = simulate_mail(TRAINING_COUNT + 500, seed=3)
PORT = find_free_port()


def run_spamc(*options, message=b"", status=0):
    command = ["spamc", "-F", os.devnull, "-d", "127.0.0.1", "-p", str(PORT), "-x", *options]
    result = subprocess.run(command, input=message, capture_output=True, timeout=60)
    assert status is None or result.returncode == status, result
    return result.stdout


def get_points(message, user):
    points, required = run_spamc("-c", "-u", user, message=message, status=None).split(b"/")
    assert float(required) == 5
    return float(points)


def is_flagged(message, user):
    return get_points(message, user) >= 5


def create_message(is_spam, sender=None):
    """Return the next unseen message of a class, of those that the model is confident about."""
    for raw, label in UNSEEN_MESSAGES:
        raw = re.sub(rb"(?m)^From: .*", b"From: " + sender, raw, count=1) if sender else raw
        points = get_points(raw, "nobody")
        if label == is_spam and (points >= 10 if is_spam else points < 0):
            return raw
    raise AssertionError("the model has not learned from TELL")


def create_copy(message):
    return message.replace(b"Message-ID: <", b"Message-ID: <copy")


@pytest.fixture(scope="module")
def worker(kafka, tmp_path_factory):
    with Deployment(
        kafka,
        f"spamd-{uuid.uuid4().hex[:8]}",
        tmp_path_factory.mktemp("spamd"),
        labels={"wait": "2d", "unlabelled": "negative"},
        features={"numbers": [], "categories": [], "email": "raw"},
        threshold={"value": 0.9},
        server={"spamd_listen": f"127.0.0.1:{PORT}", "timeout": "10s"},
    ) as deployment:
        worker = deployment.start_worker()
        assert not is_flagged(b"Subject: free prize\n\n", "ann"), (
            "an untrained detector passes mail"
        )
        requests = build_tell_requests(itertools.islice(UNSEEN_MESSAGES, TRAINING_COUNT))
        asyncio.run(send_requests(PORT, requests))
        yield worker


def test_scoring_commands(worker):
    spam, ham = create_message(True), create_message(False)
    run_spamc("-K")
    run_spamc("-c", message=spam, status=1)
    run_spamc("-c", message=ham)
    assert run_spamc("-y", message=spam) == b"STREAMLOGIT_SPAM"
    assert b"body" in run_spamc("-r", message=spam)
    assert run_spamc("-r", message=ham) == b""
    assert b"points" in run_spamc("-R", message=ham)
    for options in ((), ("--headers",)):
        output = run_spamc(*options, message=b"X-Spam-Flag: NO\n" + spam)
        assert email.message_from_bytes(output).get_all("X-Spam-Flag") == ["YES"]
        assert output.endswith(spam)


def test_report_is_counted_once_applies_to_copies_and_can_be_removed(worker):
    message = create_message(False)
    assert not is_flagged(message, "bob")
    for hop_count in range(3):
        run_spamc("-L", "spam", "-u", "bob", message=b"Received: by mx\n" * hop_count + message)
    worker.wait_for_metric("labels_total", 2, outcome="repeated")
    assert is_flagged(message, "bob") and is_flagged(create_copy(message), "carol")
    run_spamc("-L", "forget", "-u", "bob", message=message)
    assert not is_flagged(message, "bob") and not is_flagged(create_copy(message), "carol")


def test_junked_newsletter_is_flagged_only_for_its_reporter(worker):
    *issues, next_issue = (create_message(False, b"news@example.net") for _ in range(4))
    for issue in issues:
        run_spamc("-L", "spam", "-u", "dan", message=issue)
    assert is_flagged(next_issue, "dan") and not is_flagged(next_issue, "eve")


@pytest.mark.skipif(
    os.geteuid() or not all(map(shutil.which, ("postfix", "dovecot", "spamass-milter"))),
    reason="needs root, Postfix, Dovecot and spamass-milter",
)
def test_documented_recipe_rejects_spam_and_learns_from_a_move(worker):
    def send_message(message):
        with smtplib.SMTP("127.0.0.1", ports.smtp, "client.example", timeout=30) as client:
            client.sendmail("a@example.com", "fay@example.org", message.replace(b"\n", b"\r\n"))

    message = create_message(False)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        with (
            run_documented_recipe(Path(directory), PORT) as ports,
            imaplib.IMAP4("127.0.0.1", ports.imap, timeout=30) as imap,
        ):
            with pytest.raises(smtplib.SMTPDataError, match="550"):
                send_message(create_message(True))
            send_message(message)
            imap.login("fay@example.org", "secret")
            wait_until(lambda: imap.select("INBOX")[1] == [b"1"], "delivery")
            imap.create("Junk")
            imap.create("Deleted Items")
            imap.copy("1", "Junk")
            assert is_flagged(create_copy(message), "gus")
            imap.select("Junk")
            imap.copy("1", "Deleted Items")
            assert is_flagged(create_copy(message), "gus")
            imap.copy("1", "INBOX")
            assert not is_flagged(create_copy(message), "gus")
            appended = create_message(False)
            imap.append("Junk", None, None, appended)
            assert is_flagged(create_copy(appended), "gus")
