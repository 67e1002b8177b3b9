"""Tests the daemon and its commands on a secured cluster, with only the documented ACLs."""

import time

import pytest

from benchmarks.harness.workers import Deployment
from tests.support.secure_kafka import PASSWORD, SESSION_SECONDS, USER
from tests.support.token_server import create_token, run_token_server
from tests.support.traffic import compute_scores, create_payments, get_scores

WRONG_PASSWORD = "wrong-battery-91c2"


@pytest.fixture
def detector(secure_kafka, name, tmp_path):
    with Deployment(secure_kafka, name, tmp_path) as detector:
        yield detector


def write_connection_config(detector, keys):
    """Rewrite the config of `detector` with `keys` as its only connection settings."""
    detector.config_path.write_text(
        f'name = "{detector.name}"\n[features]\nnumbers = ["amount"]\ncategories = ["country"]\n'
        "[model]\ntrees = 0\n"
        f'[kafka]\nevents = "{detector.events}"\nflags = "{detector.flags}"\n'
        + "".join(f'{key} = "{value}"\n' for key, value in keys.items() if value)
    )


def test_every_authentication_method_works_and_no_secret_is_stored(detector, tmp_path, monkeypatch):
    cluster, password_file = detector.cluster, tmp_path.with_name(f"{detector.name}.password")
    cluster.grant_documented_acls(detector)
    password_file.write_text(f"{PASSWORD}\r\n")
    connection_settings = [
        cluster.create_mutual_tls_settings(),
        cluster.get_tls_settings(),
        cluster.get_sasl_settings("PLAIN", None) | {"sasl_password_file": password_file},
        cluster.get_sasl_settings("SCRAM-SHA-256", None),
    ]
    events, outputs = create_payments(500 * len(connection_settings)), []
    for index, keys in enumerate(connection_settings):
        write_connection_config(detector, keys)
        if keys is connection_settings[-1]:
            monkeypatch.setenv("STREAMLOGIT_KAFKA__SASL_PASSWORD", PASSWORD)
        detector.send_records([b"{", *events[500 * index :][:500]])
        worker = detector.start_worker()  # Loads the snapshot from Kafka.
        worker.wait_for_metric("events_total", 500)
        outputs.append(worker.request_path("/metrics")[1])
        worker.stop()
        assert worker.find_log_lines("saved a snapshot") and not worker.find_log_lines(
            "reconnecting"
        )
    assert get_scores(detector.read_decisions(len(events))) == compute_scores(
        detector.config, events
    )
    assert len(detector.read_records(detector.dead_letters, len(connection_settings))) == len(
        connection_settings
    )
    assert detector.fetch_offset_range(f"{detector.name}-log").start > 0

    outputs += [
        detector.run_command("status"),
        detector.run_command("export", "--out", tmp_path / "model"),
    ]
    monkeypatch.setenv("STREAMLOGIT_STATE__DIRECTORY", str(worker.directory))
    local = detector.run_command("export", "--local", "--out", tmp_path / "local-model")
    assert all(f"of {len(events):,} examples" in output for output in (outputs[-1], local))
    stored_data = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    for topic in "log", "snapshots":
        stored_data += [
            message.value() for message in detector.read_records(f"{detector.name}-{topic}", 1)
        ]
    assert not any(PASSWORD.encode() in data for data in [*stored_data, *map(str.encode, outputs)])


def test_a_wrong_password_is_one_line(detector):
    write_connection_config(detector, detector.cluster.get_sasl_settings(password=WRONG_PASSWORD))
    for line in (
        detector.spawn_worker().wait_for_error(1),
        detector.run_command("freeze", status=1).strip(),
    ):
        assert line.endswith('rejected the user "detector": wrong user name or password')
        assert "\n" not in line and WRONG_PASSWORD not in line


@pytest.mark.parametrize(
    ("omitted_type", "expected_text"),
    [("Topic", "ACL"), ("Group", "consumer group"), ("TransactionalId", "transactional id")],
)
def test_missing_acl_stops_the_worker_and_is_named(detector, omitted_type, expected_text):
    detector.cluster.grant_documented_acls(detector, omitted_type=omitted_type)
    write_connection_config(detector, detector.cluster.get_sasl_settings())
    worker = detector.spawn_worker()
    assert worker.wait() > 0
    last_line = worker.output.splitlines()[-1]
    assert "ACL" in last_line and expected_text in last_line and detector.name in last_line


def test_worker_survives_sasl_session_expiry(detector):
    detector.cluster.grant_documented_acls(detector)
    write_connection_config(detector, detector.cluster.get_sasl_settings(listener="EXPIRING"))
    worker, events = detector.start_worker(), create_payments(10 * SESSION_SECONDS * 2)
    for event in events:
        detector.send_records([event])
        time.sleep(0.1)
    assert get_scores(detector.read_decisions(len(events))) == compute_scores(
        detector.config, events
    )
    assert PASSWORD not in worker.output


def test_oauth_client_credentials_are_exchanged_and_tokens_are_renewed(detector):
    detector.cluster.grant_documented_acls(detector)
    events = create_payments(20)
    with run_token_server(USER, PASSWORD, lifetime_seconds=5) as (url, forms):
        settings = detector.cluster.get_oauth_settings(oauth_token_url=url, oauth_client_id=USER)
        write_connection_config(detector, settings | {"oauth_client_secret": WRONG_PASSWORD})
        line = detector.spawn_worker().wait_for_error(1)
        assert "HTTP 401" in line and WRONG_PASSWORD not in line

        settings |= {"oauth_client_secret": PASSWORD, "oauth_scope": "kafka"}
        write_connection_config(detector, settings)
        worker = detector.start_worker()
        detector.send_records(events[:10])
        worker.wait_for_metric("events_total", 10)
        time.sleep(5)
        # The first token has expired. The publisher opens new connections after a rebalance.
        detector.start_worker().stop()
        detector.send_records(events[10:])
        detector.read_decisions(20)
    assert len(forms) > 2
    assert forms[0] == {"grant_type": ["client_credentials"], "scope": ["kafka"]}
    assert PASSWORD not in worker.output and not worker.find_log_lines("reconnecting")


def test_oauth_token_file_is_used_and_an_expired_token_is_named(detector, tmp_path):
    detector.cluster.grant_documented_acls(detector)
    path = tmp_path / "token"
    write_connection_config(detector, detector.cluster.get_oauth_settings(oauth_token_file=path))
    path.write_text(create_token(USER, -1))
    assert "OAuth token" in detector.spawn_worker().wait_for_error(1)
    path.write_text(create_token(USER, 600) + "\n")
    detector.send_records(create_payments(10))
    detector.start_worker()
    detector.read_decisions(10)
