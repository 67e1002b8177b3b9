"""A mock Schema Registry on a loopback port."""

import io
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import fastavro


class SchemaRegistry:
    """Set `error_status` to fail every request, and `authorization` to require that header.

    Schemas are registered with `register_schema`, or over HTTP by a serializer. With
    `ssl_context`, it serves HTTPS.
    """

    def __init__(self, ssl_context=None):
        self.responses = {}  # by path
        self.request_count = 0
        self.error_status = None
        self.authorization = None
        self._schemas = {}  # by id
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers["Content-Length"] or 0))
                authorization = self.headers["Authorization"]
                status, response = registry._handle_request(self.path, body, authorization)
                body = json.dumps(response).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if ssl_context:
            self._server.socket = ssl_context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def register_schema(self, schema, reference_ids=(), subject=None):
        """Register the Avro `schema`, which refers to `reference_ids`, and return its id."""
        references = [{"name": "", "subject": f"s{id}", "version": 1} for id in reference_ids]
        definition = {"schema": json.dumps(schema), "references": references}
        return self._store_schema(definition, subject)["id"]

    def encode_value(self, schema_id, record, schema=None):
        """Encode `record` as a Kafka value. Pass the expanded `schema` if it has references."""
        stream = io.BytesIO()
        schema = schema or json.loads(self._schemas[schema_id]["schema"])
        fastavro.schemaless_writer(stream, schema, record)
        return b"\0" + schema_id.to_bytes(4) + stream.getvalue()

    def _store_schema(self, definition, subject):
        schema_id = len(self._schemas) + 1
        guid, subject = str(uuid.UUID(int=schema_id)), subject or f"s{schema_id}"
        response = definition | {"id": schema_id, "guid": guid, "subject": subject}
        response["version"] = 1 + sum(s["subject"] == subject for s in self._schemas.values())
        self._schemas[schema_id] = response
        for path in (
            f"/schemas/ids/{schema_id}",
            f"/schemas/guids/{guid}",
            f"/subjects/{subject}/versions/{response['version']}",
            f"/subjects/{subject}/versions/latest",
        ):
            self.responses[path] = response
        return response

    def _handle_request(self, target, body, authorization):
        """Return the status and the JSON body of the response."""
        self.request_count += 1
        status = self.error_status or (401 if authorization != self.authorization else None)
        if status:
            return status, {"error_code": status, "message": "request failed"}
        url = urlsplit(target)
        path = unquote(url.path)
        response = self.responses.get(path)
        if body and path.startswith("/subjects/"):
            subject = path.removeprefix("/subjects/").removesuffix("/versions")
            if path.endswith("/versions"):
                return 200, self._store_schema(json.loads(body), subject)
            response = self.responses.get(f"/subjects/{subject}/versions/latest")
        is_serialized = parse_qs(url.query).get("format") == ["serialized"]
        if response and response.get("schemaType") == "PROTOBUF" and not is_serialized:
            # A real registry returns the .proto source unless it is asked for the descriptor.
            response = response | {"schema": 'syntax = "proto3";'}
        return (200, response) if response else (404, {"error_code": 40403, "message": "not found"})


def build_record_schema(name, **field_types):
    fields = [{"name": field, "type": field_type} for field, field_type in field_types.items()]
    return {"type": "record", "name": name, "fields": fields}
