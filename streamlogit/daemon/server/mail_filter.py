"""Answers spamd requests from the synchronous decision service."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from streamlogit.config import Config
from streamlogit.config.server import parse_address
from streamlogit.daemon.metrics import Metrics
from streamlogit.daemon.server import spamd_protocol as protocol
from streamlogit.daemon.server.decision_service import DecisionService
from streamlogit.daemon.server.errors import (
    OverloadedError,
    RequestError,
    UnavailableError,
)
from streamlogit.daemon.server.spamd import SpamdServer
from streamlogit.daemon.server.spamd_protocol import SpamdError, Verdict
from streamlogit.errors import StreamlogitError
from streamlogit.serde.mail.truncation import KEPT_BYTES, truncate_message
from streamlogit.serde.objects import parse_event_dicts

NOT_READY_VERDICT = Verdict(False, 0.0, ("STREAMLOGIT_NOT_READY",), ())


class DetectorMailFilter:
    def __init__(self, config: Config, service: DecisionService) -> None:
        self._service = service
        self._id_field, self._email_field = config.events.id, str(config.features.email)
        # The class names that TELL's "spam" and "ham" stand for.
        model = config.model
        self._labels = {
            "spam": "spam" if "spam" in model.classes else next(iter(model.flag_classes), "spam"),
            "ham": model.classes[model.negative_label or 0] if model.classes else "ham",
        }

    async def check_message(self, message: bytes, user: str) -> Verdict:
        """Decide `message` for the recipient `user`.

        A message that is already stored is only scored again. Logging it again would repeat a
        decision that predates its reports, or supersede the event that they apply to.
        """
        message_id, event = protocol.compute_message_id(message), self._build_event(message, user)
        try:
            engine = self._service.get_worker().replica.engine
            if engine.has_event(message_id):
                batch = engine.score(parse_event_dicts([event], engine.settings).events)
                score, threshold = float(batch.scores[0]), float(batch.thresholds[0])
                is_ready, is_spam = bool(batch.ready[0]), bool(batch.flags[0])
                reasons = batch.reasons.get(0)
            else:
                (decision,) = await self._service.decide_events(
                    [event | {self._id_field: message_id}], len(event[self._email_field])
                )
                score, threshold, is_ready = decision.score, decision.threshold, decision.ready
                is_spam, reasons = decision.flag, decision.reasons
        except UnavailableError:
            return NOT_READY_VERDICT
        except RequestError as error:
            raise _convert_error(error) from None
        if not (is_ready or is_spam):
            return NOT_READY_VERDICT
        return Verdict(
            is_spam,
            protocol.compute_points(score, threshold, is_spam),
            ("STREAMLOGIT_SPAM" if is_spam else "STREAMLOGIT_HAM",),
            [(reason.weight, reason.text) for reason in reasons or ()],
        )

    async def report_message(self, message: bytes, user: str, message_class: str) -> None:
        """Label `message` as `message_class` on behalf of `user`, or retract its label if empty."""
        message_id = protocol.compute_message_id(message)
        label = {
            "id": message_id,
            "label": self._labels.get(message_class),
            "retract": not message_class,
            "reporter": user.lower() or None,
        }
        try:
            # If the event is not stored, the label waits for it.
            await self._service.post_labels([label], 0)
            if not self._service.get_worker().replica.engine.has_event(message_id):
                event = self._build_event(message, user) | {self._id_field: message_id}
                await self._service.decide_events([event], len(event[self._email_field]))
        except RequestError as error:
            raise _convert_error(error) from None

    def _build_event(self, message: bytes, user: str) -> dict[str, Any]:
        message = truncate_message(message) if len(message) > KEPT_BYTES else message
        return {self._email_field: protocol.add_recipient_header(message, user)}


def _convert_error(error: RequestError) -> SpamdError:
    is_temporary = isinstance(error, OverloadedError | UnavailableError)
    status = protocol.EX_TEMPFAIL if is_temporary else protocol.EX_DATAERR
    return SpamdError(status, " ".join(error.message.split()))


@contextlib.asynccontextmanager
async def serve_spamd(
    config: Config, service: DecisionService, metrics: Metrics
) -> AsyncIterator[str]:
    """Serve `service` on `server.spamd_listen`, and yield the address. Requests drain on exit."""
    address = str(config.server.spamd_listen)
    mail_filter = DetectorMailFilter(config, service)
    server = SpamdServer(mail_filter, config.server.spamd_networks, metrics.observe_request)
    async with contextlib.AsyncExitStack() as stack:
        try:
            listener = server.listen(*parse_address("spamd_listen", address))
            port = await stack.enter_async_context(listener)
        except OSError as error:
            raise StreamlogitError(
                f"cannot listen on {address}: {error.strerror}; give each worker its own port, in"
                " server.spamd_listen. A port below 1024 needs CAP_NET_BIND_SERVICE"
            ) from None
        yield f"{address.rpartition(':')[0]}:{port}"
