"""The HTTP API on a loopback socket, over the simulated cluster."""

import asyncio
import contextlib
import json
import ssl

import aiohttp
import msgspec
import pytest
import trustme

from streamlogit.daemon.metrics import Metrics
from streamlogit.daemon.server import decision_service, http
from streamlogit.daemon.server.decision_service import DecisionService
from streamlogit.daemon.synchronization import ConditionVariable
from streamlogit.errors import InputError, StreamlogitError
from tests.support.simulation import create_serving_cluster, get_counter
from tests.support.traffic import create_payments

(EVENT,) = create_payments(1, labelled=False)


@pytest.fixture
def serve(tmp_path):
    @contextlib.asynccontextmanager
    async def open_client(tls_context=True, **server):
        async with create_serving_cluster(tmp_path, server={"timeout": "30s"} | server) as cluster:
            worker, connector = cluster.workers[0], aiohttp.TCPConnector(ssl=tls_context)
            async with (
                http.serve_http(cluster.config, worker.service, worker.state.metrics) as url,
                aiohttp.ClientSession(url, connector=connector) as client,
            ):
                yield client, worker

    return open_client


async def read_problem(response, status):
    assert (response.status, response.content_type) == (status, "application/problem+json")
    problem = await response.json()
    assert problem["status"] == status and problem["title"] and problem["detail"]
    return problem


async def test_reply_has_the_shape_and_format_of_the_request(serve):
    async with serve() as (client, worker):
        decision = await (await client.post("/v1/decisions", json=EVENT)).json()
        assert (decision["id"], decision["flag"]) == (0, False) and "recorded" not in decision
        body, headers = (
            msgspec.msgpack.encode([{"id": "a"}, {"id": None}]),
            {"Content-Type": "application/x-msgpack"},
        )
        response = await client.post("/v1/decisions", data=body, headers=headers)
        assert response.content_type == "application/msgpack"
        assert [reply["id"] for reply in msgspec.msgpack.decode(await response.read())] == [
            "a",
            None,
        ]
        assert await (await client.post("/v1/decisions", json=[])).json() == []
        lenient = b'\xef\xbb\xbf{"id": "b", "amount": NaN}\r\n'
        assert (await (await client.post("/v1/decisions", data=lenient)).json())["id"] == "b"

        assert (await client.post("/v1/labels", json={"id": 0, "label": 1})).status == 204
        assert worker.state.replica.engine.get_statistics().labels["matched"] == 1
        assert get_counter(worker, "requests", endpoint="decisions", status="200") == 4


async def test_stored_event_is_explained_with_its_label(serve):
    async with serve() as (client, _):
        decision = await (await client.post("/v1/decisions", json=EVENT | {"id": "a/é"})).json()
        await client.post("/v1/labels", json={"id": "a/é", "label": 1})
        explanation = await (await client.get("/v1/decisions/a%2F%C3%A9")).json()
        assert (explanation["score"], explanation["label"]) == (decision["score"], "positive")
        assert explanation["inputs"]["amount"] == pytest.approx(EVENT["amount"])
        for unknown_id in "b", "%FF":
            await read_problem(await client.get(f"/v1/decisions/{unknown_id}"), 404)


async def test_invalid_requests_get_problem_details_and_are_not_logged(serve):
    async with serve() as (client, worker):
        for path, body, cause in (
            ("/v1/decisions", b"", "malformed"),
            ("/v1/decisions", b'{"id": ', "malformed"),
            ("/v1/decisions", b"7", "not_an_object"),
            ("/v1/decisions", b'{"amount": "\xff lots"}', "bad_number"),
            ("/v1/decisions", b"[" * 500_000, "too_deep"),
            ("/v1/decisions", b'{"payload": {"id": 1}}', "no_fields"),
            ("/v1/labels", b'{"label": 1}', "bad_id"),
        ):
            problem = await read_problem(await client.post(path, data=body), 400)
            assert problem["cause"] == cause
        response = await client.post("/v1/decisions", json=[EVENT, {"time": "soon"}])
        assert (await read_problem(response, 400))["index"] == 1
        for body in b"\xc1", b"\x81\x80\x01", b"\xa1\xff":
            headers = {"Content-Type": "application/msgpack"}
            await read_problem(await client.post("/v1/decisions", data=body, headers=headers), 400)
        await read_problem(await client.get("/v2"), 404)
        await read_problem(response := await client.get("/v1/labels"), 405)
        assert response.headers["Allow"] == "POST"
        await read_problem(await client.post("/v1/labels", headers={"Origin": "null"}), 403)
        assert worker.state.replica.engine.get_statistics().events == 0


async def test_limits_on_size_time_and_concurrency(serve, monkeypatch):
    monkeypatch.setattr(http, "MAX_BODY_BYTES", 10_000)
    monkeypatch.setattr(http, "BODY_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(decision_service, "MAX_CONCURRENT_REQUESTS", 1)

    async def stream_body(size, delay_seconds):
        yield b" " * size
        await asyncio.sleep(delay_seconds)

    async with serve() as (client, worker):
        for body in b" " * 10_001, stream_body(10_001, 0.05), json.dumps([{}] * 1001):
            await read_problem(await client.post("/v1/decisions", data=body), 413)
        await read_problem(await client.post("/v1/decisions", data=stream_body(1, 1)), 408)
        worker.task.cancel()
        pending = asyncio.create_task(worker.service.decide_events([EVENT], 100))
        await read_problem(response := await client.post("/v1/decisions", json=EVENT), 429)
        assert response.headers["Retry-After"]
        pending.cancel()


async def test_token_and_tls(serve, tmp_path):
    authority, tls_context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls_context)
    certificate, token = tmp_path / "server.pem", tmp_path / "token"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    token.write_bytes(b"\xef\xbb\xbfsecret\r\n")
    files = {"token_file": str(token), "tls_certificate_file": str(certificate)}
    async with serve(tls_context, **files) as (client, _):
        for value in "", "Bearer", "Bearer secre", "Bearer secrét", "Basic secret":
            response = await client.post("/v1/labels", json=[], headers={"Authorization": value})
            await read_problem(response, 401)
        headers = {"Authorization": "bearer secret"}
        response = await client.post("/v1/decisions", json=EVENT, headers=headers)
        assert (response.status, response.url.scheme) == (200, "https")
        document = await (await client.get("/openapi.json")).json()
    assert document["security"] and "/v1/decisions" in document["paths"]
    schemas = document["components"]["schemas"]
    assert {"amount", "card"} <= schemas["Event"]["properties"].keys()
    assert {"score", "recorded"} <= schemas["Decision"]["properties"].keys()


async def test_worker_without_a_model_is_unavailable_and_its_port_is_exclusive(tmp_path):
    config, metrics = create_serving_cluster(tmp_path).config, Metrics("test")
    service = DecisionService(config, metrics, ConditionVariable())
    async with (
        http.serve_http(config, service, metrics) as url,
        aiohttp.ClientSession(url) as client,
    ):
        await read_problem(await client.get("/readyz"), 503)
        await read_problem(await client.post("/v1/decisions", json=EVENT), 503)
        server = {"listen": url.removeprefix("http://")}
        with pytest.raises(StreamlogitError, match=r"server\.listen"):
            other_config = create_serving_cluster(tmp_path, server=server).config
            await http.serve_http(other_config, service, metrics).__aenter__()


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"listen": "0.0.0.0:8080"}, "token_file is required"),
        ({"listen": "8080"}, "a host and a port"),
        ({"timeout": "0"}, "more than zero"),
        ({"token_file": "absent"}, "No such file"),
        ({"token_file": "/dev/null"}, "exactly one token"),
        ({"tls_certificate_file": __file__}, "PEM"),
    ],
)
async def test_invalid_server_config_names_the_cause(serve, server, message):
    with pytest.raises(InputError, match=message):
        async with serve(**server):
            pass
