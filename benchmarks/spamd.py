"""Compare messages a second over the spamd protocol with rspamd's Bayes classifier alone.

    python -m benchmarks.spamd                  # simulated mail
    python -m benchmarks.spamd mail.parquet     # columns raw and label

Both are trained beforehand, and then check unseen messages in alternating runs. Each scanner has
one core; its store (Kafka or Redis) and the client share another. Needs rspamd and redis-server.
"""

import argparse
import asyncio
import contextlib
import re
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.harness.kafka import KafkaCluster
from benchmarks.harness.mail_servers import run_redis, run_rspamd
from benchmarks.harness.polling import find_free_port
from benchmarks.harness.workers import Deployment
from benchmarks.processes import BROKER_CORE, PIPELINE_CORE, pin_to_cores
from benchmarks.results import PRODUCT, compare_rates, format_table
from streamlogit.offline.simulation.mail_simulator import simulate_mail

PEER = "rspamd, Bayes only"
TRAINING_COUNT = 1000
CONNECTION_COUNT = 64
TELL_HEAD = "TELL SPAMC/1.5\r\nUser: postmaster\r\nSet: local\r\nMessage-class: {}"


async def send_requests(port, requests, connection_count=CONNECTION_COUNT):
    """Send each of `requests` on its own connection. Return the responses and the rate."""
    pending, responses = iter(enumerate(requests)), [b""] * len(requests)

    async def run_client():
        for index, request in pending:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(request)
            responses[index] = await reader.read()
            writer.close()

    start_time = time.perf_counter()
    await asyncio.gather(*(run_client() for _ in range(connection_count)))
    return responses, len(requests) / (time.perf_counter() - start_time)


def build_request(head, raw):
    return f"{head}\r\nContent-length: {len(raw)}\r\n\r\n".encode() + raw


def build_tell_requests(messages, head=TELL_HEAD):
    """Return a request that labels each of `messages`, pairs of raw bytes and a spam flag."""
    return [build_request(head.format("spam" if label else "ham"), raw) for raw, label in messages]


def train_filters(messages, spamd_port, controller_port):
    for port, head in ((spamd_port, TELL_HEAD), (controller_port, "POST /learn{} HTTP/1.0")):
        asyncio.run(send_requests(port, build_tell_requests(messages, head), connection_count=4))


def check_messages(name, port, messages):
    """Return the rate at which `port` checks `messages`, and print its error counts."""
    requests = [build_request("CHECK SPAMC/1.5", raw) for raw, _ in messages]
    responses, rate = asyncio.run(send_requests(port, requests))
    assert all(response.startswith(b"SPAMD/1.1 0 ") for response in responses), name
    # rspamd's Spam header depends on its actions, so its classifier's symbol is the verdict.
    verdicts = [bool(re.search(rb"Spam: True|BAYES_SPAM", response)) for response in responses]
    errors = [label for (_, label), flag in zip(messages, verdicts, strict=True) if label != flag]
    print(f"{name}: {sum(errors)} false negatives, {len(errors) - sum(errors)} false positives")
    return rate


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parquet", nargs="?", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if options.parquet:
        rows = pq.read_table(options.parquet).to_pylist()
        messages = [(row["raw"], bool(row["label"])) for row in rows]
    else:
        messages = list(simulate_mail(10_000, seed=1))

    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(pin_to_cores(BROKER_CORE))
        cluster, port = stack.enter_context(KafkaCluster()), find_free_port()
        redis_port = stack.enter_context(run_redis(directory))
        deployment = stack.enter_context(
            Deployment(
                cluster,
                "spamd-benchmark",
                directory,
                labels={"wait": "2d", "unlabelled": "negative"},
                features={"numbers": [], "categories": [], "email": "raw"},
                threshold={"value": 0.9},
                server={"spamd_listen": f"127.0.0.1:{port}", "timeout": "2s"},
            )
        )
        with pin_to_cores(PIPELINE_CORE):
            scanner_port, controller_port = stack.enter_context(run_rspamd(directory, redis_port))
            worker = deployment.start_worker()
        train_filters(messages[:TRAINING_COUNT], port, controller_port)
        runs = {PRODUCT: [], PEER: []}
        for run_index in range(options.runs):
            unseen = messages[TRAINING_COUNT + run_index :: options.runs]
            for name, filter_port in ((PRODUCT, port), (PEER, scanner_port)):
                runs[name].append(check_messages(name, filter_port, unseen))
        unrecorded_count = worker.get_metric("unrecorded_decisions_total")
    print(format_table([compare_rates("CHECK over the spamd protocol", runs, 2)]))
    print(f"{unrecorded_count:.0f} of streamlogit's replies did not wait for the log")


if __name__ == "__main__":
    main()
