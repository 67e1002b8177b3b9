"""Starts the server of each protocol that `[server]` enables."""

import contextlib
from collections.abc import AsyncIterator

from streamlogit.config import Config
from streamlogit.daemon.metrics import Metrics
from streamlogit.daemon.server.decision_service import DecisionService
lazy from streamlogit.daemon.server.http import serve_http
lazy from streamlogit.daemon.server.mail_filter import serve_spamd


@contextlib.asynccontextmanager
async def open_listeners(
    config: Config, service: DecisionService, metrics: Metrics
) -> AsyncIterator[dict[str, str]]:
    """Bind the servers, and yield their addresses by protocol. They drain on exit."""
    addresses = {}
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        if config.server.listen:
            addresses["http"] = await enter(serve_http(config, service, metrics))
        if config.server.spamd_listen:
            addresses["spamd"] = await enter(serve_spamd(config, service, metrics))
        yield addresses
