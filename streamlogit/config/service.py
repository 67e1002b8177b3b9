"""The daemon's sections: Kafka, the state folder and the metrics server."""

import re
from pathlib import Path
from typing import Annotated, Literal, get_args

from msgspec import Meta, field

from streamlogit.config.duration import parse_duration
from streamlogit.config.section import Section, require
from streamlogit.config.server import parse_address
from streamlogit.errors import InputError

Secret = Literal[
    "sasl_password",
    "tls_key_password",
    "schema_registry_password",
    "oauth_token",
    "oauth_client_secret",
]
SECRETS: tuple[Secret, ...] = get_args(Secret)


class KafkaConfig(Section, frozen=True):
    bootstrap_servers: str | None = None
    events: str | None = None
    flags: str | None = None
    labels: str | None = None
    dead_letters: str | None = None
    format: Literal["json", "msgpack", "avro", "protobuf", "email"] = "json"
    start: Literal["earliest", "latest"] = "earliest"
    delivery: Literal["exactly_once", "at_least_once"] = "exactly_once"
    # Of the topics that the daemon makes. By default, that of the events topic.
    replication_factor: Annotated[int, Meta(ge=1, le=100)] | None = None

    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    tls_ca_file: str | None = None
    tls_certificate_file: str | None = None
    tls_key_file: str | None = None
    tls_key_password: str | None = None
    tls_key_password_file: str | None = None
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = "PLAIN"
    sasl_username: str | None = None
    sasl_password: str | None = None
    sasl_password_file: str | None = None
    oauth_token: str | None = None
    oauth_token_file: str | None = None
    oauth_token_url: str | None = None
    oauth_client_id: str | None = None
    oauth_client_secret: str | None = None
    oauth_client_secret_file: str | None = None
    oauth_scope: str | None = None
    oauth_extensions: dict[str, str] = field(default_factory=dict)

    schema_registry: str | None = None
    schema_registry_ca_file: str | None = None
    schema_registry_username: str | None = None
    schema_registry_password: str | None = None
    schema_registry_password_file: str | None = None

    def __post_init__(self) -> None:
        topics = list(filter(None, (self.events, self.flags, self.labels, self.dead_letters)))
        for topic in topics:
            require(
                re.fullmatch(r"[\w.-]{1,249}", topic, re.ASCII),
                f'"{topic}" is not a topic name: use letters, digits, ".", "_" and "-"',
            )
            require(topics.count(topic) == 1, f'the topic "{topic}" is given two jobs')
        for secret in SECRETS:
            require(
                not (getattr(self, secret) and getattr(self, f"{secret}_file")),
                f"give {secret} or {secret}_file, not both",
            )
        require(
            self.security_protocol.endswith("SSL")
            or not (self.tls_ca_file or self.tls_certificate_file or self.tls_key_file),
            'the tls_ files need security_protocol = "SSL" or "SASL_SSL"',
        )
        require(
            self.tls_certificate_file or not self.tls_key_file,
            "tls_key_file needs tls_certificate_file",
        )
        require(
            self.security_protocol.startswith("SASL") or not self.sasl_username,
            'sasl_username needs security_protocol = "SASL_SSL" or "SASL_PLAINTEXT"',
        )
        token_source_count = bool(self.oauth_token or self.oauth_token_file) + bool(
            self.oauth_token_url
        )
        uses_oauth = (
            self.security_protocol.startswith("SASL") and self.sasl_mechanism == "OAUTHBEARER"
        )
        require(
            token_source_count == uses_oauth,
            'OAuth needs a SASL security_protocol, sasl_mechanism = "OAUTHBEARER", and exactly one'
            " of oauth_token_file and oauth_token_url",
        )
        require(
            not self.oauth_token_url or (self.oauth_client_id and "@" not in self.oauth_token_url),
            "oauth_token_url needs oauth_client_id, and must not contain credentials",
        )
        require(
            "@" not in (self.schema_registry or ""),
            "put the registry's credentials in schema_registry_username and"
            " schema_registry_password, not in its address",
        )

    def __repr__(self) -> str:
        values = {name: getattr(self, name) for name in self.__struct_fields__}
        values |= {secret: "***" for secret in SECRETS if values[secret]}
        listed = ", ".join(f"{name}={value!r}" for name, value in values.items())
        return f"KafkaConfig({listed})"

    def read_secret(self, name: Secret) -> str | None:
        """A password, from its key or from the file that `<key>_file` names."""
        given: str | None = getattr(self, name)
        path = getattr(self, f"{name}_file")
        try:
            return Path(path).read_text(encoding="utf-8-sig").rstrip("\r\n") if path else given
        except OSError as error:
            raise InputError(f"kafka.{name}_file: {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InputError(f"kafka.{name}_file: {path} is not UTF-8 text") from None


class StateConfig(Section, frozen=True):
    directory: str = "state"
    snapshot_interval: str = "5m"

    def __post_init__(self) -> None:
        require(self.snapshot_seconds > 0, "snapshot_interval must be longer than zero")

    @property
    def snapshot_seconds(self) -> float:
        return parse_duration(self.snapshot_interval)


class MetricsConfig(Section, frozen=True):
    listen: str = "127.0.0.1:9464"

    def __post_init__(self) -> None:
        parse_address("listen", self.listen)

    @property
    def address(self) -> tuple[str, int]:
        return parse_address("listen", self.listen)
