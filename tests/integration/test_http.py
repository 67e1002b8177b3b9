"""The HTTP API on real Kafka."""

import json
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness.polling import wait_until
from benchmarks.harness.workers import wait_for_assignments
from tests.support.traffic import PROFILED, compute_scores, create_payments, get_scores

# Long enough that a loaded machine causes no unrecorded reply.
SERVER = {"listen": "127.0.0.1:0", "timeout": "30s"}


def post_json(url, value):
    request = urllib.request.Request(
        url, json.dumps(value).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=60) as response:
        return json.loads(response.read() or "null")


def test_replies_from_every_worker_equal_the_published_decisions(deploy):
    detector = deploy(server=SERVER, labels=True, **PROFILED)
    workers = [detector.spawn_worker() for _ in range(2)]
    wait_for_assignments(workers, [1, 2])
    urls, events, replies = [worker.api_url for worker in workers], create_payments(1200), {}
    for index, event in enumerate(events[:200]):
        replies[event["id"]] = post_json(f"{urls[index % 2]}/v1/decisions", event)
    for reply in post_json(f"{urls[0]}/v1/decisions", events[200:1100]):
        replies[reply["id"]] = reply

    publisher = detector.find_publisher()
    (standby,) = set(workers) - {publisher}
    publisher.kill()
    for reply in post_json(f"{standby.api_url}/v1/decisions", events[1100:]):
        replies[reply["id"]] = reply
    assert not standby.get_metric("publisher")
    assert detector.read_decisions(1200) == replies
    assert get_scores(replies) == compute_scores(detector.config, events)

    post_json(f"{standby.api_url}/v1/decisions", create_payments(1, 1200, labelled=False))
    post_json(f"{standby.api_url}/v1/labels", {"id": 1200, "label": 1})
    standby.wait_for_metric("examples_learned_total", 1201)


def test_events_answered_during_a_broker_outage_are_logged_afterwards(deploy, kafka):
    detector = deploy(server=SERVER | {"timeout": "50ms"}, **PROFILED)
    worker, events = detector.start_worker(), create_payments(40)
    url, (broker,) = f"{worker.api_url}/v1/decisions", kafka.brokers
    broker.stop()
    try:
        replies = [post_json(url, event) for event in events]
        with urllib.request.urlopen(f"{worker.api_url}/readyz") as response:
            assert response.status == 200
    finally:
        broker.start()
    assert [reply["recorded"] for reply in replies] == [False] * 40
    assert list(detector.read_decisions(40)) == list(range(40))
    assert worker.get_metric("unrecorded_decisions_total") == 40
    assert worker.get_metric("unlogged_events_total") == 0


def test_requests_overtake_a_backlog_and_drain_on_sigterm(deploy):
    detector = deploy(server=SERVER, partitions=2, **PROFILED)
    detector.send_records(b'{"id":%d,"card":"c%d"}' % (id, id) for id in range(300_000))
    worker, replies, is_loaded = detector.spawn_worker(), [], threading.Event()
    url = f"{worker.api_url}/v1/decisions"

    def post_until_refused(client_index):
        try:
            while True:
                replies.append(post_json(url, {"id": f"{client_index}-{len(replies)}"}))
                if len(replies) > 40:
                    is_loaded.set()
        except urllib.error.URLError, ConnectionError:
            return

    with ThreadPoolExecutor() as pool:
        clients = pool.map(post_until_refused, range(4))
        assert is_loaded.wait(120)
        wait_until(lambda: worker.get_metric("events_total") > len(replies), "the backlog to move")
        assert worker.get_metric("events_total") < 300_000
        worker.stop()
        list(clients)
    published = map(
        json.loads, (record.value() for record in detector.read_records(detector.flags, 1))
    )
    posted = {decision["id"]: decision for decision in published if isinstance(decision["id"], str)}
    assert posted == {reply["id"]: reply for reply in replies}
