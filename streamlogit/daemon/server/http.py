"""The HTTP API. Errors are RFC 9457 problem details."""

import asyncio
import contextlib
import hmac
import ssl
import time
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from streamlogit.config import Config
from streamlogit.config.server import ServerConfig, parse_address
from streamlogit.daemon.metrics import Metrics
from streamlogit.daemon.server.decision_service import DecisionService
from streamlogit.daemon.server.errors import (
    InvalidRequestError,
    OverloadedError,
    RequestError,
    RequestTooLargeError,
    UnavailableError,
)
from streamlogit.daemon.server.openapi import build_openapi_document
from streamlogit.errors import InputError, StreamlogitError
from streamlogit.serde.lenient_json import decode_lenient_json

MAX_BODY_BYTES = 8 << 20
MAX_CONCURRENT_BODY_BYTES = 128 << 20  # of all requests in progress
BODY_TIMEOUT_SECONDS = 10.0
DRAIN_TIMEOUT_SECONDS = 6.0
LISTEN_BACKLOG = 1024
PUBLIC_PATHS = ("/openapi.json", "/readyz")
ERROR_STATUSES = {
    InvalidRequestError: HTTPStatus.BAD_REQUEST,
    RequestTooLargeError: HTTPStatus.CONTENT_TOO_LARGE,
    OverloadedError: HTTPStatus.TOO_MANY_REQUESTS,
    UnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
}
ERROR_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}


class BodyFormat(NamedTuple):
    content_type: str
    decode: Callable[[bytes], Any]
    encode: Callable[[Any], bytes]


def _decode_json(body: bytes) -> object:
    try:
        return msgspec.json.decode(body)
    except ValueError:
        return decode_lenient_json(body)


JSON = BodyFormat("application/json", _decode_json, msgspec.json.encode)
MSGPACK = BodyFormat("application/msgpack", msgspec.msgpack.decode, msgspec.msgpack.encode)


class HttpApi:
    def __init__(self, config: Config, service: DecisionService, metrics: Metrics) -> None:
        self._service = service
        self._metrics = metrics
        self._token = _read_token(config.server)
        self._openapi_document = msgspec.json.encode(build_openapi_document(config))
        self._reserved_bytes = 0

    def create_application(self) -> web.Application:
        application = web.Application(
            middlewares=[self._handle_request], client_max_size=MAX_BODY_BYTES
        )
        application.add_routes(
            [
                web.post("/v1/decisions", self._post_decisions, name="decisions"),
                web.post("/v1/labels", self._post_labels, name="labels"),
                web.get("/v1/decisions/{id:.+}", self._get_explanation, name="explanations"),
                web.get("/openapi.json", self._get_openapi_document),
                web.get("/readyz", self._get_readiness),
            ]
        )
        return application

    @web.middleware
    async def _handle_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Authorize `request`, call `handler`, convert its errors and record the metrics."""
        start_time = time.perf_counter()
        try:
            response = self._check_authorization(request)
            if response is None:
                response = await handler(request)
        except InvalidRequestError as error:
            members = {"cause": error.cause, "index": error.index}
            response = build_problem(HTTPStatus.BAD_REQUEST, error.message, **members)
        except RequestError as error:
            response = build_problem(ERROR_STATUSES[type(error)], error.message)
        except web.HTTPClientError as error:
            status = HTTPStatus(error.status)
            response = build_problem(status, f"{status.description}; see /openapi.json")
            if allowed_methods := error.headers.get("Allow"):
                response.headers["Allow"] = allowed_methods
        if endpoint := request.match_info.route.name:
            seconds = time.perf_counter() - start_time
            self._metrics.observe_request(endpoint, str(response.status), seconds)
        return response

    def _check_authorization(self, request: web.Request) -> web.StreamResponse | None:
        """Return the response that denies `request`, or None if it is allowed."""
        if self._token is None:
            # Otherwise any page that a browser on this host opens could post labels.
            if "Origin" in request.headers:
                return build_problem(HTTPStatus.FORBIDDEN, "browsers need server.token_file")
            return None
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        is_valid = hmac.compare_digest(token.strip().encode(errors="replace"), self._token)
        if (is_valid and scheme.lower() == "bearer") or request.path in PUBLIC_PATHS:
            return None
        detail = (
            'expected the header "Authorization: Bearer TOKEN", with server.token_file\'s token'
        )
        return build_problem(HTTPStatus.UNAUTHORIZED, detail)

    async def _post_decisions(self, request: web.Request) -> web.Response:
        body_format, value, byte_count = await self._read_body(request)
        if isinstance(value, list):
            reply: object = await self._service.decide_events(value, byte_count)
        else:
            (reply,) = await self._service.decide_events([value], byte_count)
        return web.Response(body=body_format.encode(reply), content_type=body_format.content_type)

    async def _post_labels(self, request: web.Request) -> web.Response:
        _, value, byte_count = await self._read_body(request)
        await self._service.post_labels(value if isinstance(value, list) else [value], byte_count)
        return web.Response(status=HTTPStatus.NO_CONTENT)

    async def _get_explanation(self, request: web.Request) -> web.Response:
        engine = self._service.get_worker().replica.engine
        if not (explanation := engine.explain(request.match_info["id"])):
            detail = "no event with this id is stored: it is unknown or has expired"
            return build_problem(HTTPStatus.NOT_FOUND, detail)
        return web.Response(body=JSON.encode(explanation), content_type=JSON.content_type)

    async def _get_openapi_document(self, request: web.Request) -> web.Response:
        return web.Response(body=self._openapi_document, content_type=JSON.content_type)

    async def _get_readiness(self, request: web.Request) -> web.Response:
        self._service.get_worker()
        return web.Response(text="ok\n")

    async def _read_body(self, request: web.Request) -> tuple[BodyFormat, Any, int]:
        """Return the format, the decoded value and the size of the body of `request`."""
        if (size := request.content_length or 0) > MAX_BODY_BYTES:
            raise RequestTooLargeError(
                f"the body has {size:,} bytes; the limit is {MAX_BODY_BYTES:,}"
            )
        if request.content.is_eof():
            body = await request.read()
        else:
            body = await self._receive_body(request, size or MAX_BODY_BYTES)
        body_format = MSGPACK if request.content_type.endswith("msgpack") else JSON
        try:
            return body_format, body_format.decode(body), len(body)
        except RecursionError:
            raise InvalidRequestError("the body is nested too deeply", "too_deep") from None
        except (ValueError, TypeError) as error:
            message = f"the body is not valid {body_format.content_type}: {error}"
            raise InvalidRequestError(message, "malformed") from None

    async def _receive_body(self, request: web.Request, max_bytes: int) -> bytes:
        """Wait for the body of `request`, reserving `max_bytes` of memory for it."""
        if self._reserved_bytes + max_bytes > MAX_CONCURRENT_BODY_BYTES:
            raise OverloadedError(
                f"{MAX_CONCURRENT_BODY_BYTES >> 20} MiB of uploads are in progress"
            )
        self._reserved_bytes += max_bytes
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                return await request.read()
        except TimeoutError:
            raise web.HTTPRequestTimeout from None
        except (ConnectionError, web.RequestPayloadError) as error:
            raise InvalidRequestError(f"the body is incomplete: {error}", "malformed") from None
        finally:
            self._reserved_bytes -= max_bytes


def build_problem(status: HTTPStatus, detail: str, **members: object) -> web.Response:
    """Return a problem details response. `members` that are not None are added to it."""
    problem: dict[str, object] = {
        "type": "about:blank",
        "title": status.phrase,
        "status": status.value,
        "detail": detail.encode(errors="replace").decode(),
    }
    problem |= {name: value for name, value in members.items() if value is not None}
    return web.Response(
        status=status.value,
        body=msgspec.json.encode(problem),
        content_type="application/problem+json",
        headers=ERROR_HEADERS.get(status),
    )


@contextlib.asynccontextmanager
async def serve_http(
    config: Config, service: DecisionService, metrics: Metrics
) -> AsyncIterator[str]:
    """Serve `service` on `server.listen`, and yield the base URL. Requests drain on exit."""
    listen = str(config.server.listen)
    tls_context = _create_tls_context(config.server)
    runner = web.AppRunner(
        HttpApi(config, service, metrics).create_application(),
        access_log=None,
        auto_decompress=False,
        shutdown_timeout=DRAIN_TIMEOUT_SECONDS,
    )
    await runner.setup()
    try:
        host, port = parse_address("listen", listen)
        site = web.TCPSite(runner, host, port, ssl_context=tls_context, backlog=LISTEN_BACKLOG)
        try:
            await site.start()
        except OSError as error:
            raise StreamlogitError(
                f"cannot listen on {listen}: {error.strerror}; give each worker its own port, in"
                " server.listen or STREAMLOGIT_SERVER__LISTEN"
            ) from None
        scheme = "https" if tls_context else "http"
        yield f"{scheme}://{listen.rpartition(':')[0]}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def _read_token(config: ServerConfig) -> bytes | None:
    if not config.token_file:
        return None
    try:
        token = Path(config.token_file).read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise InputError(f"server.token_file: {config.token_file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"server.token_file: {config.token_file} is not UTF-8 text") from None
    if len(token.split()) != 1:
        raise InputError(f"server.token_file: {config.token_file} must contain exactly one token")
    return token.encode()


def _create_tls_context(config: ServerConfig) -> ssl.SSLContext | None:
    if not config.tls_certificate_file:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With a password of None, OpenSSL would prompt on the terminal.
        context.load_cert_chain(config.tls_certificate_file, config.tls_key_file, "")
    except OSError as error:
        is_invalid = isinstance(error, ssl.SSLError)
        cause = "expected PEM with a matching, unencrypted key" if is_invalid else error.strerror
        raise InputError(f"server.tls_certificate_file and tls_key_file: {cause}") from None
    return context
