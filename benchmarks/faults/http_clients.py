"""A checkout that posts payments to the workers, and retries on another worker after a failure."""

import itertools
import json
import random
import time
import urllib.request
from collections import Counter

from benchmarks.faults.load import BackgroundJob

REQUEST_TIMEOUT_SECONDS = 5
# The fraction of replies that the client discards, as if they had been lost.
LOST_REPLY_FRACTION = 0.2


class HttpClient(BackgroundJob):
    """Posts up to `rate` labelled payments a second, with ids from -1 downwards."""

    def __init__(self, detector, load, rate):
        self._recorded_replies = set()  # (id, score)
        self.counts = Counter(dict.fromkeys(("HTTP requests", "  unrecorded", "  duplicate"), 0))
        self._survivor_failure_count = 0
        self._detector, self._load, self._rate = detector, load, rate
        self._random = random.Random(0)
        self._urls = {}  # by worker

    def run_loop(self):
        for event_id in itertools.count(-1, -1):
            event = None
            while not self._stop_requested.wait(1 / self._rate):
                event = event or self._create_event(event_id)
                if event and self._post_event(event):
                    break
            else:
                return

    def count_violations(self, decisions, reference_scores):
        """Compare the replies with the published `decisions`, and those with `reference_scores`.

        `reference_scores` is a set of (id, score) pairs.
        """
        published = {(decision.id, decision.score) for decision in decisions}
        originals = [decision.id for decision in decisions if not decision.duplicate]
        return {
            "duplicated": len(originals) - len(set(originals)),
            "scores that differ from the reference": len(published ^ reference_scores),
            "posted events with two different scores": len(published) - len(dict(published)),
            "recorded replies that were not published": len(self._recorded_replies - published),
            "requests that a surviving worker failed": self._survivor_failure_count,
        }

    def _create_event(self, event_id):
        if template := self._load.last_event:
            return template | {"id": event_id, "label": 0}
        return None

    def _post_event(self, event):
        """Post `event` to a random worker, and return whether the client accepts the reply."""
        workers = [worker for worker in self._detector.running_workers if self._find_url(worker)]
        if not workers:
            return False
        worker = self._random.choice(workers)
        was_paused = _is_paused(worker)
        request = urllib.request.Request(self._urls[worker], json.dumps(event).encode())
        self.counts["HTTP requests"] += 1
        try:
            with urllib.request.urlopen(request, timeout=REQUEST_TIMEOUT_SECONDS) as response:
                reply = json.load(response)
        except OSError, ValueError:
            self._survivor_failure_count += not (was_paused or _is_fault_target(worker))
            return False
        self.counts["  duplicate"] += reply.get("duplicate", False)
        if is_recorded := reply.get("recorded", True):
            self._recorded_replies.add((reply["id"], reply["score"]))
        else:
            self.counts["  unrecorded"] += 1
        return self._random.random() > (LOST_REPLY_FRACTION if is_recorded else 0.5)

    def _find_url(self, worker):
        if worker not in self._urls and (lines := worker.find_log_lines("started")):
            self._urls[worker] = f"{lines[0]['http']}/v1/decisions"
        return self._urls.get(worker)


def _is_paused(worker):
    try:
        return worker.is_paused
    except ChildProcessError:  # It has exited.
        return False


def _is_fault_target(worker):
    """Return whether `worker` is paused, stopping or dead, which excuses a failed request."""
    if _is_paused(worker) or worker.request_path("/readyz")[1] == "stopping\n":
        return True
    time.sleep(0.5)
    return worker.process.poll() is not None or worker.find_log_lines("stopped") != []
