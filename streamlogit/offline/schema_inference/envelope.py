"""Detects an event envelope: a webhook's, CloudEvents', Kafka Connect's or Debezium's wrapper."""

from collections.abc import Sequence
from typing import NamedTuple

PAYLOAD_PREFIXES = (
    "payload.after.",
    "after.",
    "data.object.",
    "data.",
    "detail.",
    "payload.",
    "value.",
)
TYPE_KEYS = ("op", "type", "event_type", "eventType", "detail-type")
METADATA_KEYS = {
    *TYPE_KEYS,
    *("id", "event_id", "eventId", "time", "timestamp", "created", "version", "source", "schema"),
    *("object", "api_version", "livemode", "pending_webhooks", "request", "previous_attributes"),
    *("specversion", "subject", "datacontenttype", "dataschema", "account", "region", "resources"),
    *("before", "transaction", "ts_ms", "ts_us", "ts_ns"),
    *("topic", "partition", "offset", "key", "headers"),
}
MIN_COLUMN_COUNT = 2


class Envelope(NamedTuple):
    payload_prefix: str = ""
    metadata_columns: tuple[str, ...] = ()
    type_column: str | None = None


def detect_envelope(column_names: Sequence[str]) -> Envelope:
    """Return the envelope that `column_names` show, which is empty for a plain record."""
    for prefix in PAYLOAD_PREFIXES:
        outside = [name for name in column_names if not name.startswith(prefix)]
        parent = prefix[: prefix.rstrip(".").rfind(".") + 1]
        keys = {name: name.removeprefix(parent).partition(".")[0] for name in outside}
        metadata = tuple(name for name, key in keys.items() if key in METADATA_KEYS)
        if min(len(column_names) - len(outside), len(metadata)) >= MIN_COLUMN_COUNT:
            types = (name for name in metadata if name.removeprefix(parent) in TYPE_KEYS)
            return Envelope(prefix, metadata, next(types, None))
    return Envelope()
