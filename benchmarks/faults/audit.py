"""Verifies a detector's output independently, with confluent-kafka."""

import contextlib
import time
from array import array
from collections import Counter

import msgspec
import numpy as np

from benchmarks.faults.http_clients import HttpClient
from benchmarks.faults.load import BackgroundJob
from benchmarks.harness.polling import wait_until
from benchmarks.harness.reference import Reference
from streamlogit.daemon.worker import DIGEST_MODULUS

TIMEOUT_SECONDS = 300


class Decision(msgspec.Struct, gc=False):
    id: int
    score: float
    duplicate: bool = False


class TopicReader(BackgroundJob):
    """Consumes `topic` with `read_committed`, and passes each batch to `process_messages`."""

    def __init__(self, detector, topic):
        self._consumer = detector.create_assigned_consumer(topic)

    def run_loop(self):
        with contextlib.closing(self._consumer) as consumer:
            while not self._stop_requested.is_set():
                messages = [item for item in consumer.consume(10_000, 0.02) if not item.error()]
                if messages:
                    self.process_messages(messages)


class DeadLetterReader(TopicReader):
    """Appends the key of each dead letter to `keys`."""

    def __init__(self, detector, keys):
        super().__init__(detector, detector.dead_letters)
        self._keys = keys

    def process_messages(self, messages):
        self._keys.extend(int(message.key()) for message in messages)


class OutputReader(TopicReader):
    """Collects the decisions of a detector."""

    def __init__(self, detector):
        super().__init__(detector, detector.flags)
        self.ids, self.scores = array("q"), array("d")
        self.posted_decisions = []  # of the HTTP client, whose ids are negative
        self.arrival_times = array("d")
        self.contiguous_decision_count = 0  # every id below this has a decision
        self._out_of_order_ids = set()
        self._decode = msgspec.json.Decoder(Decision).decode

    def process_messages(self, messages):
        self.arrival_times.append(time.monotonic())
        for message in messages:
            decision = self._decode(message.value())
            if decision.id < 0:
                self.posted_decisions.append(decision)
                continue
            self.ids.append(decision.id)
            self.scores.append(decision.score)
            self._out_of_order_ids.add(decision.id)
        while self.contiguous_decision_count in self._out_of_order_ids:
            self._out_of_order_ids.remove(self.contiguous_decision_count)
            self.contiguous_decision_count += 1

    def get_longest_output_gap(self, since_time):
        times = np.array(self.arrival_times)
        return float(np.diff(times[max(times.searchsorted(since_time) - 1, 0) :]).max())


class ReferenceReader(TopicReader):
    """Applies the log to a reference engine as it is written, before workers truncate it."""

    def __init__(self, detector):
        super().__init__(detector, f"{detector.name}-log")
        self.reference = Reference(detector.config.settings)
        self.reference.engine.warm_up()

    def process_messages(self, messages):
        for message in messages:
            if message.offset() != self.reference.position:
                raise RuntimeError("the log was trimmed before the audit had read it")
            self.reference.apply_record(message.value())


class LoadMonitor(contextlib.ExitStack):
    """Runs a load generator and an output reader against a started detector."""

    def __init__(self, detector, load):
        super().__init__()
        self.detector = detector
        self.output = self.enter_context(OutputReader(detector))
        self.load = self.enter_context(load)
        self._jobs = [self.output, self.load]

    def wait_until(self, condition, description):
        def check_condition():
            for job in self._jobs:
                job.raise_if_failed()
            return condition()

        return wait_until(check_condition, description, TIMEOUT_SECONDS)

    def wait_for_decisions(self):
        """Wait until every event sent so far, and the next one, has a decision."""
        sent_count = self.load.event_count
        self.wait_until(
            lambda: self.output.contiguous_decision_count > sent_count,
            f"decisions up to event {sent_count:,}",
        )


class Audit(LoadMonitor):
    """Verifies the output against a reference engine. `http_rate` adds an `HttpClient`."""

    def __init__(self, detector, load, http_rate=0):
        self._reference_reader = ReferenceReader(detector)
        super().__init__(detector, load)
        self._jobs.append(self.enter_context(self._reference_reader))
        self._dead_letter_keys = []
        self._start_dead_letter_reader()
        self._http_client = HttpClient(detector, load, http_rate) if http_rate else None
        if self._http_client:
            self._jobs.append(self.enter_context(self._http_client))

    def delete_dead_letter_topic(self):
        """Delete the topic once all of it is read, and wait for a worker to create it again."""
        detector, load = self.detector, self.load
        load.has_malformed_records = False
        self.wait_for_decisions()
        self._wait_for_dead_letters()
        self._dead_letter_reader.finish()
        detector.cluster.delete_topic(detector.dead_letters)
        load.has_malformed_records = True
        self._start_dead_letter_reader()

    def _start_dead_letter_reader(self):
        self._dead_letter_reader = DeadLetterReader(self.detector, self._dead_letter_keys)
        self._jobs.append(self.enter_context(self._dead_letter_reader))

    def _wait_for_dead_letters(self):
        self.wait_until(
            lambda: len(set(self._dead_letter_keys)) == self.load.malformed_count, "dead letters"
        )

    def compute_results(self):
        """Stop the load, and return the run's counts and the counts of violations."""
        load, output, workers = self.load, self.output, self.detector.running_workers
        reference = self._reference_reader.reference
        if self._http_client:
            self._http_client.finish()
        load.finish()

        def are_all_at_log_end():
            positions = {worker.get_metric("log_position") for worker in workers}
            time.sleep(2)
            return positions == {reference.position}

        with contextlib.suppress(TimeoutError):  # Missing decisions are counted below.
            self.wait_until(
                lambda: output.contiguous_decision_count == load.event_count, "every decision"
            )
            self._wait_for_dead_letters()
        self.wait_until(are_all_at_log_end, "the workers to reach the log's end")
        output.finish()
        self._reference_reader.finish()

        total_count, stats = load.event_count, reference.engine.get_statistics()
        decision_counts = np.bincount(output.ids, minlength=total_count)
        dead_letter_counts = np.bincount(self._dead_letter_keys, minlength=load.malformed_count)
        expected = np.full(max(total_count, len(decision_counts)), np.nan)
        reference_ids, reference_scores = np.array(reference.ids), np.array(reference.scores)
        is_posted = reference_ids < 0
        expected[reference_ids[~is_posted]] = reference_scores[~is_posted]
        # Each distinct event must be stored once, and each label or expiry learned from once.
        posted_count = len(set(reference_ids[is_posted].tolist()))
        distinct_count = load.event_count + posted_count
        label_count = load.chargeback_count + posted_count  # Each posted event has a label.
        example_count = stats.labels["matched"] + stats.labels["assumed"]
        surpluses = [
            surplus
            for worker in workers
            for surplus in (
                worker.get_metric("model_events_total") - distinct_count,
                worker.get_metric("examples_learned_total") - example_count,
            )
        ]
        digests = [worker.get_metric("state_digest") for worker in workers]
        counts = {
            "events": load.event_count,
            "late labels": load.chargeback_count,
            **{f"  {outcome}": count for outcome, count in stats.labels.items() if count},
            "  pending": stats.labels_pending,
            "guard trips": stats.guard_trips,
            "dead letters": load.malformed_count,
            "records in the log": reference.position,
            "blocks rejected": reference.rejected_count,
            "workers at the end": len(workers),
        }
        violations = {
            "lost": (decision_counts == 0).sum() + (dead_letter_counts == 0).sum(),
            "duplicated": (decision_counts - 1).clip(0).sum()
            + (dead_letter_counts - 1).clip(0).sum(),
            "scores that differ from the reference": (expected[output.ids] != output.scores).sum(),
            "learned twice": max(0, *surpluses),
            "never learned": -min(0, *surpluses),
            "labels not matched once": abs(
                stats.labels["matched"] + stats.labels_pending - label_count
            )
            + stats.labels["repeated"],
            "digests that differ from the reference": sum(
                digest != reference.engine.get_digest() % DIGEST_MODULUS for digest in digests
            ),
            "divergences": sum(
                len(item.find_log_lines("model differs")) for item in self.detector.workers
            ),
        }
        if self._http_client:
            counts |= self._http_client.counts
            posted = zip(reference_ids[is_posted], reference_scores[is_posted], strict=True)
            violations = Counter(violations)
            violations.update(
                self._http_client.count_violations(output.posted_decisions, set(posted))
            )
        return counts, {name: int(count) for name, count in violations.items()}
