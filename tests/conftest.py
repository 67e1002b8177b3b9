"""Fixtures for Apache Kafka, and a hook that turns skipped tests into failures in CI."""

import os
import uuid

import pytest
from hypothesis import settings

from benchmarks.harness.kafka import INSTALL_HINT, KafkaCluster, is_java_installed
from tests.support.secure_kafka import SecureCluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def java():
    """Skip the test unless Java and Maven are installed."""
    if not is_java_installed():
        pytest.skip(INSTALL_HINT)


@pytest.fixture(scope="session")
def kafka(java):
    """Yield one broker for the session. A test that stops it must restart it."""
    with KafkaCluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def secure_kafka(java):
    with SecureCluster() as cluster:
        yield cluster


@pytest.fixture
def name():
    """Return a unique detector name, also used as a topic prefix."""
    return f"t{uuid.uuid4().hex[:10]}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


def _fail_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped in CI: {report.longrepr}"
    return report
