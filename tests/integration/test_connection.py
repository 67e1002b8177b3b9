import socket

import pytest
import trustme
from aiokafka.admin import AIOKafkaAdminClient

from benchmarks.harness.polling import find_free_port
from streamlogit.config.service import KafkaConfig
from streamlogit.daemon import connection
from streamlogit.daemon.connection import build_connection_options, check_connection
from streamlogit.errors import InputError, StreamlogitError
from tests.support.secure_kafka import PASSWORD, encode_pem

WRONG_PASSWORD = "wrong-battery-91c2"
MECHANISMS = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]


async def assert_connects(**settings):
    kafka = KafkaConfig(**settings)
    await check_connection(kafka)
    admin = AIOKafkaAdminClient(**build_connection_options(kafka))
    await admin.start()
    try:
        assert (await admin.describe_cluster())["brokers"]
    finally:
        await admin.close()


@pytest.fixture
def get_connection_error(caplog):
    """Return a function that checks a connection error for secrets and logging, and returns it."""

    async def get_error_message(error_type=StreamlogitError, **settings):
        caplog.set_level("DEBUG")
        with pytest.raises(error_type) as caught:
            await check_connection(KafkaConfig(**settings))
        text = str(caught.value)
        assert "\n" not in text
        assert PASSWORD not in text and WRONG_PASSWORD not in text
        assert not [record for record in caplog.records if record.name.startswith("aiokafka")]
        return text

    return get_error_message


async def test_tls_and_mutual_tls(secure_kafka):
    await assert_connects(**secure_kafka.get_tls_settings())
    await assert_connects(**secure_kafka.create_mutual_tls_settings())


@pytest.mark.parametrize("mechanism", MECHANISMS)
async def test_sasl(secure_kafka, mechanism, get_connection_error):
    await assert_connects(**secure_kafka.get_sasl_settings(mechanism))
    wrong = secure_kafka.get_sasl_settings(mechanism, WRONG_PASSWORD)
    assert "wrong user name or password" in await get_connection_error(**wrong)


async def test_password_in_a_file(secure_kafka, tmp_path):
    (tmp_path / "password").write_text(PASSWORD + "\n")
    settings = secure_kafka.get_sasl_settings(password=None)
    await assert_connects(**settings, sasl_password_file=str(tmp_path / "password"))


async def test_encrypted_key(secure_kafka, tmp_path, get_connection_error):
    path = tmp_path / "client.pem"
    path.write_bytes(encode_pem(secure_kafka.authority.issue_cert("client.test"), PASSWORD))
    settings = secure_kafka.get_tls_settings("MUTUAL") | {"tls_certificate_file": str(path)}
    await assert_connects(**settings, tls_key_password=PASSWORD)
    for password in (WRONG_PASSWORD, None):
        assert "tls_key_password" in await get_connection_error(
            InputError, **settings, tls_key_password=password
        )


async def test_broker_certificate_from_another_authority(
    secure_kafka, tmp_path, get_connection_error
):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    settings = secure_kafka.get_tls_settings() | {"tls_ca_file": str(tmp_path / "other.pem")}
    assert "certificate that is not trusted" in await get_connection_error(**settings)


async def test_broker_certificate_for_another_name(secure_kafka, get_connection_error):
    settings = secure_kafka.get_tls_settings() | {
        "bootstrap_servers": f"localhost:{secure_kafka.ports['TLS']}"
    }
    assert "not valid for 'localhost'" in await get_connection_error(**settings)


async def test_client_certificate_missing_or_from_another_authority(
    secure_kafka, get_connection_error
):
    assert "client certificate" in await get_connection_error(
        **secure_kafka.get_tls_settings("MUTUAL")
    )
    assert "client certificate" in await get_connection_error(
        **secure_kafka.create_mutual_tls_settings(trustme.CA())
    )


async def test_wrong_protocol_for_the_port(secure_kafka, get_connection_error):
    tls_port = secure_kafka.get_tls_settings()["bootstrap_servers"]
    for settings in (
        {"bootstrap_servers": tls_port},
        secure_kafka.get_tls_settings() | {"bootstrap_servers": secure_kafka.bootstrap_servers},
        secure_kafka.get_tls_settings("SASL"),
        secure_kafka.get_sasl_settings() | {"bootstrap_servers": tls_port},
    ):
        assert "security_protocol" in await get_connection_error(**settings)


async def test_closed_port_is_reported(get_connection_error):
    address = f"127.0.0.1:{find_free_port()}"
    error_message = await get_connection_error(bootstrap_servers=address)
    assert error_message == f"Kafka at {address} cannot be reached: Connection refused"


async def test_unresponsive_server_times_out(get_connection_error, monkeypatch):
    monkeypatch.setattr(connection, "CHECK_TIMEOUT_MS", 200)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert "did not respond" in await get_connection_error(bootstrap_servers=address)


async def test_one_reachable_bootstrap_server_suffices(secure_kafka):
    live = f"PLAINTEXT://{secure_kafka.bootstrap_servers}"
    await assert_connects(bootstrap_servers=f"127.0.0.1:{find_free_port()}, {live}")


async def test_unreachable_advertised_address_is_reported(secure_kafka, get_connection_error):
    error_message = await get_connection_error(
        bootstrap_servers=f"127.0.0.1:{secure_kafka.ports['MISLEADING']}"
    )
    assert (
        f":{secure_kafka.closed_port}" in error_message and "advertised.listeners" in error_message
    )


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"bootstrap_servers": None}, "bootstrap_servers"),
        ({"bootstrap_servers": "127.0.0.1:kafka"}, "bootstrap_servers"),
        ({"bootstrap_servers": "127.0.0.1:99999"}, "bootstrap_servers"),
        ({"bootstrap_servers": f"SASL_SSL://me:{PASSWORD}@127.0.0.1:1"}, "sasl_username"),
        ({"security_protocol": "SASL_SSL", "sasl_username": "a"}, "sasl_password_file"),
        ({"security_protocol": "SSL", "tls_ca_file": "absent.pem"}, "No such file"),
        ({"security_protocol": "SSL", "tls_ca_file": __file__}, "PEM"),
    ],
)
async def test_invalid_settings_are_named_in_the_error(
    settings, expected_text, get_connection_error
):
    unused = {"bootstrap_servers": f"127.0.0.1:{find_free_port()}"}
    assert expected_text in await get_connection_error(InputError, **unused | settings)
