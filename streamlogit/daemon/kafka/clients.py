"""Opens and closes aiokafka clients, and adds the timeouts that their calls lack."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors

from streamlogit.config import Config
from streamlogit.daemon.connection import build_connection_options
from streamlogit.daemon.kafka import aiokafka_compat
from streamlogit.errors import StreamlogitError

REQUEST_TIMEOUT_SECONDS = 10
OPERATION_TIMEOUT_SECONDS = 15  # a request and all its retries
CLOSE_TIMEOUT_SECONDS = 2
RETRY_BACKOFF_SECONDS = 0.05

# Errors after which reconnecting may succeed.
RETRIABLE_ERRORS = (errors.KafkaError, TimeoutError, ConnectionError)
# The resource type that each error refers to.
AUTHORIZATION_ERRORS = {
    errors.TopicAuthorizationFailedError: "topic",
    errors.GroupAuthorizationFailedError: "consumer group",
    errors.TransactionalIdAuthorizationFailed: "transactional id",
}
# Errors that no retry fixes, each with its cause.
PERMANENT_ERRORS = {
    errors.InvalidTimestampError: "this machine's clock differs from the broker's by more than"
    " message.timestamp.after.max.ms or message.timestamp.before.max.ms allows",
    errors.InvalidSessionTimeoutError: "group.min.session.timeout.ms and"
    " group.max.session.timeout.ms allow none of the session timeouts that were tried",
    errors.InvalidTransactionTimeout: "transaction.max.timeout.ms is too low",
    errors.InconsistentGroupProtocolError: "another application uses the detector's name as its"
    " consumer group",
    errors.OffsetMetadataTooLargeError: "offset.metadata.max.bytes is too low",
    errors.ClusterAuthorizationFailedError: "the ACLs deny IdempotentWrite on the cluster",
    errors.IncompatibleBrokerVersion: "the broker is too old",
    errors.UnsupportedForMessageFormatError: "a topic of the detector has a message format"
    " older than version 2",
}

_closing_tasks: set[asyncio.Task[None]] = set()


def build_client_options(config: Config) -> dict[str, Any]:
    """Return the keyword arguments that every aiokafka client of `config` is created with."""
    return build_connection_options(config.kafka) | {
        "client_id": f"streamlogit-{config.name}",
        "request_timeout_ms": REQUEST_TIMEOUT_SECONDS * 1000,
        "retry_backoff_ms": int(RETRY_BACKOFF_SECONDS * 1000),
    }


def is_permanent_error(error: BaseException) -> bool:
    """Return whether `error` needs an operator, so that retrying would only hide it."""
    return type(error) in AUTHORIZATION_ERRORS or type(error) in PERMANENT_ERRORS


def convert_kafka_error(error: BaseException) -> StreamlogitError:
    """Convert `error`, one of `RETRIABLE_ERRORS`, to an error with a one-line message."""
    if resource_type := AUTHORIZATION_ERRORS.get(type(error)):
        resources = error.args[0] if error.args else ""
        name = resources if isinstance(resources, str) else ", ".join(sorted(resources))
        return StreamlogitError(f"Kafka's ACLs deny access to the {resource_type} {name}".strip())
    if cause := PERMANENT_ERRORS.get(type(error)):
        return StreamlogitError(f"Kafka rejected a request ({type(error).__name__}): {cause}")
    if isinstance(error, TimeoutError):
        return StreamlogitError("a Kafka request timed out")
    return StreamlogitError(f"a Kafka request failed: {str(error) or type(error).__name__}")


async def retry_request[Result](send_request: Callable[[], Awaitable[Result]]) -> Result:
    """Call `send_request` until it succeeds or `OPERATION_TIMEOUT_SECONDS` have passed.

    This covers the time that leaders and coordinators take to move. Permanent errors are
    raised immediately.
    """
    deadline = time.monotonic() + OPERATION_TIMEOUT_SECONDS
    async with asyncio.timeout(OPERATION_TIMEOUT_SECONDS + 1):
        while True:
            try:
                return await send_request()
            except errors.KafkaError as error:
                if is_permanent_error(error) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(RETRY_BACKOFF_SECONDS)


async def close_client(stop_client: Callable[[], Any]) -> None:
    """Call `stop_client`, and let it finish in the background after `CLOSE_TIMEOUT_SECONDS`.

    A client is slow to stop while its broker is unreachable.
    """

    async def stop_ignoring_errors() -> None:
        with contextlib.suppress(Exception):
            await stop_client()

    task = asyncio.create_task(stop_ignoring_errors())
    _closing_tasks.add(task)
    task.add_done_callback(_closing_tasks.discard)
    await asyncio.wait([task], timeout=CLOSE_TIMEOUT_SECONDS)


@contextlib.asynccontextmanager
async def open_consumer(config: Config, **overrides: Any) -> AsyncIterator[AIOKafkaConsumer]:
    """Start a `read_committed` consumer with no group. `overrides` are aiokafka options."""
    options = build_client_options(config) | {"isolation_level": "read_committed"} | overrides
    consumer = AIOKafkaConsumer(**options)
    try:
        await asyncio.wait_for(consumer.start(), OPERATION_TIMEOUT_SECONDS)
        yield consumer
    finally:
        await close_client(consumer.stop)


@contextlib.asynccontextmanager
async def open_producer(config: Config, **overrides: Any) -> AsyncIterator[AIOKafkaProducer]:
    """Start a producer with `acks=all`. `overrides` are aiokafka options.

    Records that are undelivered on exit are dropped. The caller must limit the size of records.
    """
    options = build_client_options(config) | overrides
    producer = AIOKafkaProducer(acks="all", max_request_size=1 << 30, **options)
    try:
        await asyncio.wait_for(producer.start(), OPERATION_TIMEOUT_SECONDS)
        yield producer
    finally:
        await aiokafka_compat.cancel_sender_task(producer)
        await close_client(producer.stop)
