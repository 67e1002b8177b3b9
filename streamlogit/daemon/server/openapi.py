"""Builds the OpenAPI document of the HTTP API for one detector's config."""

from typing import Any

import msgspec

from streamlogit.config import Config
from streamlogit.daemon.server.decision_service import MAX_REQUEST_RECORDS
from streamlogit.engine.batch import ACTIONS
from streamlogit.engine.results import Explanation
from streamlogit.serde.decisions import Decision

type Schema = dict[str, Any]

REFERENCE_TEMPLATE = "#/components/schemas/{name}"
ERROR_DESCRIPTIONS = {
    "400": "A record is invalid. Nothing in the request was recorded",
    "401": "The token is missing or wrong",
    "413": "The body or the array is too large",
    "429": "Too many requests are in progress",
    "503": "The worker is starting, or Kafka did not confirm the labels",
}
ID_SCHEMA: Schema = {"type": ["string", "integer"]}
TIME_SCHEMA: Schema = {"type": ["string", "number"], "description": "ISO 8601, or Unix time"}
LABEL_SCHEMA: Schema = {"type": ["string", "integer", "boolean"]}
PROBLEM_SCHEMA: Schema = {
    "type": "object",
    "required": ["title", "status", "detail"],
    "properties": {
        "type": {"type": "string"},
        "title": {"type": "string"},
        "status": {"type": "integer"},
        "detail": {"type": "string"},
        "cause": {"type": "string", "description": "As in a dead letter"},
        "index": {"type": "integer", "description": "Of the first invalid record"},
    },
}


def build_openapi_document(config: Config) -> Schema:
    _, schemas = msgspec.json.schema_components(
        [Decision, Explanation], ref_template=REFERENCE_TEMPLATE
    )
    schemas |= {
        "Event": _build_event_schema(config),
        "Label": {
            "type": "object",
            "required": ["id"],
            "properties": {
                "id": ID_SCHEMA,
                "label": LABEL_SCHEMA,
                "action": {"enum": list(ACTIONS)},
                "time": TIME_SCHEMA,
            },
        },
        "Problem": PROBLEM_SCHEMA,
    }
    problem = {"application/problem+json": {"schema": _build_reference("Problem")}}
    errors = {
        status: {"description": description, "content": problem}
        for status, description in ERROR_DESCRIPTIONS.items()
    }
    decide_events = {
        "operationId": "decideEvents",
        "summary": "Decide one event, or an array of events in order",
        "requestBody": {"required": True, "content": _build_content("Event")},
        "responses": {"200": {"description": "Decided", "content": _build_content("Decision")}}
        | errors,
    }
    post_labels = {
        "operationId": "postLabels",
        "summary": "Report the label of an earlier event, or the action taken on it",
        "requestBody": {"required": True, "content": _build_content("Label")},
        "responses": {"204": {"description": "The labels are durable"}} | errors,
    }
    explanation = {"application/json": {"schema": _build_reference("Explanation")}}
    explain_decision = {
        "operationId": "explainDecision",
        "summary": "Get a stored event's decision, inputs, contributions and label",
        "parameters": [
            {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
        ],
        "responses": {
            "200": {"description": "Found", "content": explanation},
            "404": {"description": "The event is unknown or has expired", "content": problem},
        }
        | {status: errors[status] for status in ("401", "503")},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": f"streamlogit: {config.name}", "version": "1"},
        "paths": {
            "/v1/decisions": {"post": decide_events},
            "/v1/decisions/{id}": {"get": explain_decision},
            "/v1/labels": {"post": post_labels},
        },
        "security": [{"token": []}] if config.server.token_file else [],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _build_reference(name: str) -> Schema:
    return {"$ref": REFERENCE_TEMPLATE.format(name=name)}


def _build_content(name: str) -> Schema:
    """Return the media types of a body that is one `name` or an array of them."""
    item = _build_reference(name)
    schema = {"oneOf": [item, {"type": "array", "items": item, "maxItems": MAX_REQUEST_RECORDS}]}
    return {"application/json": {"schema": schema}, "application/msgpack": {"schema": schema}}


def _build_event_schema(config: Config) -> Schema:
    events, features = config.events, config.features
    number: Schema = {"type": ["number", "string", "null"]}
    properties: dict[str | None, Schema] = {
        events.id: ID_SCHEMA,
        events.time: TIME_SCHEMA,
        events.label: LABEL_SCHEMA,
        events.action: {"enum": list(ACTIONS)},
    }
    properties |= {name: {} for name in features.fields}
    properties |= dict.fromkeys((events.amount, *features.number_columns), number)
    return {
        "type": "object",
        "description": "Any field may be missing. A name with dots may be a path into objects",
        "properties": {name: schema for name, schema in properties.items() if name},
    }
