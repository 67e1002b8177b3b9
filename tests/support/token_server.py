"""A loopback OAuth endpoint. It issues unsigned JWTs, which Kafka accepts by default."""

import base64
import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs


def create_token(subject, lifetime_seconds):
    now = time.time()
    parts = {"alg": "none"}, {"sub": subject, "iat": now - 5, "exp": now + lifetime_seconds}
    encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode() for part in parts)
    return ".".join(part.rstrip("=") for part in encoded) + "."


@contextlib.contextmanager
def run_token_server(client_id, secret, lifetime_seconds):
    """Yield the endpoint's URL, and a list that receives the form of each accepted request."""
    authorization, forms = (
        "Basic " + base64.b64encode(f"{client_id}:{secret}".encode()).decode(),
        [],
    )

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            is_authorized = self.headers["Authorization"] == authorization
            self.send_response(200 if is_authorized else 401)
            self.end_headers()
            if is_authorized:
                forms.append(form)
                token = create_token(client_id, lifetime_seconds)
                body = {"access_token": token, "expires_in": lifetime_seconds}
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/token", forms
        finally:
            server.shutdown()
