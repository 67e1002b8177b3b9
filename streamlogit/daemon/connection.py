"""Connection options for every Kafka client, and diagnosis of connection failures.

aiokafka reports an unreachable host, a wrong password and a wrong certificate all as "Unable to
bootstrap". A single low-level connection preserves the cause.
"""

import asyncio
import contextlib
import difflib
import logging
import os
import re
import ssl
from typing import Any

from aiokafka import AIOKafkaClient
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import (
    AuthenticationFailedError,
    IllegalSaslStateError,
    KafkaError,
    SaslAuthenticationFailed,
    UnsupportedSaslMechanismError,
)
from aiokafka.protocol.metadata import MetadataRequest

from streamlogit.config.service import KafkaConfig
from streamlogit.daemon.oauth import TokenError, TokenProvider
from streamlogit.errors import InputError, StreamlogitError

CHECK_TIMEOUT_MS = 8000

Address = tuple[str, int]

# At DEBUG, which it would inherit from the root logger, aiokafka logs passwords and event contents.
logging.getLogger("aiokafka").setLevel(logging.WARNING)
# Its retry messages belong in the daemon's log, not on the terminal of other commands.
logging.getLogger("aiokafka").addHandler(logging.NullHandler())


def build_connection_options(kafka: KafkaConfig) -> dict[str, Any]:
    """Return the aiokafka options for `kafka`. Each call rereads the secret files."""
    if not kafka.bootstrap_servers:
        raise InputError("kafka.bootstrap_servers is not set")
    if "@" in kafka.bootstrap_servers:
        raise InputError(
            "put credentials in kafka.sasl_username and its password, not in an address"
        )
    # Other clients accept "SASL_SSL://host:port", and cloud consoles display that form.
    servers = re.sub(r"\w+://|,", " ", kafka.bootstrap_servers).split()
    return {"bootstrap_servers": servers, **_build_security_options(kafka)}


async def check_connection(kafka: KafkaConfig) -> None:
    """Raise unless a bootstrap server of `kafka` and one advertised broker accept a connection."""
    bootstrap = _parse_addresses(build_connection_options(kafka)["bootstrap_servers"])
    brokers = await _fetch_brokers_from_any(bootstrap, kafka)
    if brokers and not set(brokers) & set(bootstrap):
        try:
            await _fetch_brokers_from_any(brokers, kafka)
        except StreamlogitError as error:
            hint = "the cluster returned that address from its advertised.listeners"
            raise StreamlogitError(f"{error} ({hint})") from None


async def require_topics(client: AIOKafkaClient, **topics: str | None) -> None:
    """Raise unless `topics`, given by their keys in `[kafka]`, all exist."""
    # Requesting a topic by name could auto-create it, so all topics are listed.
    existing = (await client.fetch_all_metadata()).topics()
    for key, topic in topics.items():
        if topic and topic not in existing:
            matches = difflib.get_close_matches(topic, existing, n=1)
            hint = f'; did you mean "{matches[0]}"?' if matches else ""
            raise InputError(
                f'kafka.{key}: the topic "{topic}" does not exist, or an ACL hides it{hint}'
            )


def _parse_addresses(servers: list[str]) -> list[Address]:
    with contextlib.suppress(ValueError):
        addresses = [(host, port) for host, port, _ in collect_hosts(servers)]
        if addresses and all(0 < port < 1 << 16 for _, port in addresses):
            return addresses
    raise InputError(
        f'kafka.bootstrap_servers is "{",".join(servers)}"; expected the form "one:9092,two:9092"'
    )


def _build_security_options(kafka: KafkaConfig) -> dict[str, Any]:
    options: dict[str, Any] = {"security_protocol": kafka.security_protocol}
    if kafka.security_protocol.endswith("SSL"):
        options["ssl_context"] = _create_tls_context(kafka)
    if kafka.security_protocol.startswith("SASL") and kafka.sasl_mechanism == "OAUTHBEARER":
        options["sasl_mechanism"] = kafka.sasl_mechanism
        options["sasl_oauth_token_provider"] = TokenProvider(kafka)
    elif kafka.security_protocol.startswith("SASL"):
        password = kafka.read_secret("sasl_password")
        if not (kafka.sasl_username and password):
            raise InputError(
                f"{kafka.security_protocol} needs kafka.sasl_username, and a password in"
                " kafka.sasl_password_file or STREAMLOGIT_KAFKA__SASL_PASSWORD"
            )
        options["sasl_mechanism"] = kafka.sasl_mechanism
        options["sasl_plain_username"] = kafka.sasl_username
        options["sasl_plain_password"] = password
    return options


def _create_tls_context(kafka: KafkaConfig) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=kafka.tls_ca_file)
    except OSError as error:
        cause = _describe_file_error(error, "the file contains no PEM certificate")
        raise InputError(f"kafka.tls_ca_file: {kafka.tls_ca_file}: {cause}") from None
    # Other Kafka clients accept a CA without the key usage extension, which this flag requires.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if kafka.tls_certificate_file:
        # With a password of None, OpenSSL would prompt on the terminal.
        password = kafka.read_secret("tls_key_password") or ""
        try:
            context.load_cert_chain(kafka.tls_certificate_file, kafka.tls_key_file, password)
        except OSError as error:
            files = " and ".join(filter(None, (kafka.tls_certificate_file, kafka.tls_key_file)))
            cause = _describe_file_error(
                error, "not a PEM certificate with a matching key, or tls_key_password is wrong"
            )
            raise InputError(f"the client certificate in {files}: {cause}") from None
    return context


def _describe_file_error(error: OSError, ssl_message: str) -> str:
    return ssl_message if isinstance(error, ssl.SSLError) else str(error.strerror)


async def _fetch_brokers_from_any(addresses: list[Address], kafka: KafkaConfig) -> list[Address]:
    attempts = [asyncio.create_task(_fetch_brokers(address, kafka)) for address in addresses]
    failures = []
    try:
        for attempt in asyncio.as_completed(attempts):
            try:
                return await attempt
            except StreamlogitError as failure:
                failures.append(failure)
    finally:
        for task in attempts:
            task.cancel()
        await asyncio.gather(*attempts, return_exceptions=True)
    # An unreachable broker fails first. The error of one that responded is more informative.
    raise failures[-1]


async def _fetch_brokers(address: Address, kafka: KafkaConfig) -> list[Address]:
    host, port = address
    security = _build_security_options(kafka)
    try:
        connection = await create_conn(host, port, request_timeout_ms=CHECK_TIMEOUT_MS, **security)
        try:
            metadata = await connection.send(MetadataRequest([]))
            # aiokafka misses the rejection of a token, after which the response is empty.
            if not metadata.brokers and kafka.sasl_mechanism == "OAUTHBEARER":
                raise SaslAuthenticationFailed
        finally:
            connection.close()
    except TokenError as error:
        raise StreamlogitError(error.args[0]) from None
    # SCRAM raises ValueError when the broker cannot prove that it knows the password.
    except (OSError, KafkaError, ValueError) as error:
        raise StreamlogitError(
            f"Kafka at {host}:{port} {_describe_connection_error(error, kafka)}"
        ) from None
    return [(broker[1], broker[2]) for broker in metadata.brokers]


def _describe_connection_error(error: Exception, kafka: KafkaConfig) -> str:
    match error:
        case SaslAuthenticationFailed() if kafka.sasl_mechanism == "OAUTHBEARER":
            return "rejected the OAuth token: check its expiry, audience and scope"
        case SaslAuthenticationFailed() | AuthenticationFailedError():
            return f'rejected the user "{kafka.sasl_username}": wrong user name or password'
        case UnsupportedSaslMechanismError():
            return f"does not offer {kafka.sasl_mechanism}: check kafka.sasl_mechanism"
        case IllegalSaslStateError():
            return "does not use SASL on that port: check kafka.security_protocol"
        case ssl.SSLCertVerificationError():
            cause = error.verify_message.rstrip(".")
            return f"has a certificate that is not trusted ({cause}): check kafka.tls_ca_file"
        case TimeoutError():
            return f"did not respond in {CHECK_TIMEOUT_MS // 1000} s"
        case OSError(errno=int(code)) if not isinstance(error, ssl.SSLError | ConnectionResetError):
            return f"cannot be reached: {os.strerror(code) if code > 0 else error.strerror}"
        case OSError(errno=None) if not isinstance(error, ConnectionResetError):
            return "cannot be reached at any of its addresses"
    keys = f'kafka.security_protocol (now "{kafka.security_protocol}")'
    if kafka.security_protocol.endswith("SSL"):
        keys += " and the client certificate, kafka.tls_certificate_file"
    if kafka.sasl_mechanism == "OAUTHBEARER":
        keys = f"that the OAuth token is valid, {keys}"
    return f"closed the connection: check {keys}"
