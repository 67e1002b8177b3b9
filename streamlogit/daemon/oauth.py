"""Provides tokens for SASL OAUTHBEARER: from a file, or by OAuth's client credentials grant."""

import asyncio
import ssl
import time
from typing import NamedTuple

import msgspec
from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaError
lazy import httpx2

from streamlogit.config.service import KafkaConfig
from streamlogit.errors import InputError

REQUEST_TIMEOUT_SECONDS = 5.0
# A token is renewed after this fraction of its lifetime.
RENEWAL_FRACTION = 0.8
# Assumed for a token from a file, and for a response with no `expires_in`.
DEFAULT_LIFETIME_SECONDS = 60.0


class TokenError(KafkaError):  # type: ignore[misc]
    """No token is available. A running worker retries, as after any connection error."""


class Token(NamedTuple):
    value: str
    renewal_time: float  # in seconds since the epoch


class _TokenResponse(msgspec.Struct):
    access_token: str
    expires_in: float = DEFAULT_LIFETIME_SECONDS


# Shared by all clients of the process. Keyed by the URL, the credentials and the scope.
_cached_tokens: dict[tuple[str | None, ...], Token] = {}


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, kafka: KafkaConfig) -> None:
        self._kafka = kafka

    async def token(self) -> str:
        return (await asyncio.to_thread(self.get_token)).value

    def extensions(self) -> dict[str, str]:
        return self._kafka.oauth_extensions

    def get_token(self) -> Token:
        """Return a current token, reading the file or requesting a new one if needed. Blocks."""
        kafka = self._kafka
        try:
            token, secret = (
                kafka.read_secret("oauth_token"),
                kafka.read_secret("oauth_client_secret"),
            )
        except InputError as error:
            raise TokenError(str(error)) from None
        if not kafka.oauth_token_url:
            return Token((token or "").strip(), time.time() + DEFAULT_LIFETIME_SECONDS)
        key = kafka.oauth_token_url, kafka.oauth_client_id, secret, kafka.oauth_scope
        if key not in _cached_tokens or _cached_tokens[key].renewal_time <= time.time():
            _cached_tokens[key] = self._request_token(kafka.oauth_token_url, secret or "")
        return _cached_tokens[key]

    def _request_token(self, url: str, secret: str) -> Token:
        kafka, request_time = self._kafka, time.time()
        context = ssl.create_default_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if kafka.tls_ca_file:
            context.load_verify_locations(kafka.tls_ca_file)
        scope = {"scope": kafka.oauth_scope} if kafka.oauth_scope else {}
        try:
            response = httpx2.post(
                url,
                data={"grant_type": "client_credentials", **scope},
                auth=(kafka.oauth_client_id or "", secret),
                verify=context,
                timeout=REQUEST_TIMEOUT_SECONDS,
            )
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise TokenError(f"kafka.oauth_token_url: {url} cannot be reached: {error}") from None
        if not response.is_success:
            raise TokenError(
                f"kafka.oauth_token_url: {url} responded with HTTP {response.status_code}: check"
                " kafka.oauth_client_id, its secret and kafka.oauth_scope"
            )
        try:
            body = msgspec.json.decode(response.content, type=_TokenResponse, strict=False)
        except msgspec.DecodeError as error:
            raise TokenError(f"kafka.oauth_token_url: {url} returned no token: {error}") from None
        return Token(body.access_token, request_time + RENEWAL_FRACTION * body.expires_in)
