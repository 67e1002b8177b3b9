"""Reads topic ids with confluent-kafka. aiokafka's metadata requests are too old to return them."""

import asyncio
import ssl
from typing import Any

from aiokafka import errors
from confluent_kafka import KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient

from streamlogit.config import Config
from streamlogit.daemon.connection import build_connection_options

# Short, because the client may have chosen a broker that is down. The caller retries.
REQUEST_TIMEOUT_SECONDS = 4.0


class TopicIdClient:
    """Connects at the first request."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._admin: AdminClient | None = None

    async def fetch_topic_id(self, topic: str) -> str | None:
        """Return the id of `topic`, or None if the broker has no topic ids."""
        try:
            return await asyncio.to_thread(self._request_topic_id, topic)
        except KafkaException as error:
            raise errors.KafkaError(f'cannot describe the topic "{topic}": {error}') from None

    async def close(self) -> None:
        """Destroy the client in a thread, because that joins its own threads."""
        await asyncio.to_thread(setattr, self, "_admin", None)

    def _request_topic_id(self, topic: str) -> str | None:
        admin = self._admin
        if admin is None:
            admin = self._admin = AdminClient(_build_settings(self._config))
        admin.poll(0)  # Runs the callback that renews an OAuth token.
        topics = TopicCollection([topic])
        futures = admin.describe_topics(topics, request_timeout=REQUEST_TIMEOUT_SECONDS)
        topic_id = futures[topic].result().topic_id
        return str(topic_id) if topic_id.get_most_significant_bits() else None


def _build_settings(config: Config) -> dict[str, Any]:
    """Translate the connection options of `config` to librdkafka's."""
    kafka, options = config.kafka, build_connection_options(config.kafka)
    settings = {
        "bootstrap.servers": ",".join(options["bootstrap_servers"]),
        "client.id": f"streamlogit-{config.name}",
        "log_level": 0,
        "reconnect.backoff.max.ms": 1000,
        "security.protocol": kafka.security_protocol,
        "sasl.mechanism": options.get("sasl_mechanism"),
        "sasl.username": options.get("sasl_plain_username"),
        "sasl.password": options.get("sasl_plain_password"),
    }
    if "ssl_context" in options:
        system_paths = ssl.get_default_verify_paths()
        settings |= {
            "ssl.ca.location": kafka.tls_ca_file or system_paths.cafile or system_paths.capath,
            "ssl.certificate.location": kafka.tls_certificate_file,
            "ssl.key.location": kafka.tls_key_file or kafka.tls_certificate_file,
            "ssl.key.password": kafka.read_secret("tls_key_password"),
        }
    if provider := options.get("sasl_oauth_token_provider"):
        settings["oauth_cb"] = lambda _: (*provider.get_token(), "", provider.extensions())
    return {key: value for key, value in settings.items() if value is not None}
