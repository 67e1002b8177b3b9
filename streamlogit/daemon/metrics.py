"""A worker's Prometheus metrics. Every series has the label `detector`.

The attributes of `Metrics` are per worker: aggregate them with `sum`. The metrics of
`collect_model_metrics` describe the model and are equal on every worker: aggregate them with `max`.
"""

import functools
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from streamlogit.engine.results import SCORE_BOUNDS, Statistics
from streamlogit.serde.rejects import REJECTION_CAUSES

PREFIX = "streamlogit"
LATENCY_BOUNDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0)
REQUEST_BOUNDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1.0, 5.0)
STAGES = ("decode", "decide", "encode")


class Metrics(Collector):
    def __init__(self, detector: str) -> None:
        self._detector = detector
        self._registry = registry = CollectorRegistry()
        ProcessCollector(PREFIX, registry=registry)

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, labels, PREFIX, registry=registry)

        def create_gauge(name: str, description: str, *labels: str) -> Gauge:
            return Gauge(name, description, labels, PREFIX, registry=registry)

        self.events = create_counter(
            "events", "Events that this worker read, once they are decided"
        )
        self.flags = create_counter("flags", "Those of this worker's events that were flagged")
        self.dead_letters = create_counter(
            "dead_letters", "Records that this worker rejected", "cause"
        )
        self.null_records = create_counter(
            "null_records", "Records with no value, which are skipped"
        )
        self.filtered_records = create_counter(
            "filtered_records", "Records that events.filter skipped"
        )
        self.lost_records = create_counter(
            "lost_records", "Offsets that retention removed before they were read"
        )
        self.stage_seconds = create_counter("stage_seconds", "Time spent in each stage", "stage")
        self.reconnects = create_counter("reconnects", "Reconnections to Kafka")
        self.source_resets = create_counter("source_resets", "Source topics recreated or truncated")
        self.divergences = create_counter(
            "divergences", "Times this model differed from the published"
        )
        self.snapshot_failures = create_counter("snapshot_failures", "Snapshots not stored in full")

        self.ready = create_gauge("ready", "1 while /readyz answers 200")
        self.publisher = create_gauge("publisher", "1 on the worker that publishes decisions")
        self.partitions = create_gauge("assigned_partitions", "Partitions that this worker reads")
        self.lag = create_gauge(
            "consumer_lag_records", "Undecided in this worker's partitions", "topic"
        )
        self.unreadable = create_gauge("unreadable_partitions", "Partitions whose fetches fail")
        self.log_position = create_gauge(
            "log_position", "Records of the log that have been applied"
        )
        self.log_lag = create_gauge("log_lag_records", "Records of the log still to be applied")
        self.digest = create_gauge(
            "state_digest", "Equal on workers that are at the same log position"
        )
        self.diverged = create_gauge(
            "diverged", "1 while this model differs from the published one"
        )
        self.registry_down = create_gauge(
            "schema_registry_down", "1 while reading waits for the registry"
        )
        self.snapshot_time = create_gauge(
            "snapshot_timestamp_seconds", "The newest known snapshot's time"
        )
        self.unsaved_seconds = create_gauge(
            "unsaved_seconds", "On the publisher, the age of the oldest change in no snapshot"
        )
        self.snapshot_stall = create_gauge(
            "snapshot_stall_seconds", "Scoring pause of the last one"
        )

        requests = create_counter("requests", "Synchronous requests", "endpoint", "status")
        request_seconds = Histogram(
            "request_seconds",
            "From a synchronous request's arrival to its reply",
            ["endpoint"],
            PREFIX,
            registry=registry,
            buckets=REQUEST_BOUNDS,
        )
        self.unrecorded_decisions = create_counter(
            "unrecorded_decisions", "Events answered by the local model after server.timeout"
        )
        self.unlogged_events = create_counter(
            "unlogged_events", "Events that were answered and will never reach the log"
        )
        self.queued_request_bytes = create_gauge(
            "queued_request_bytes", "Size of the synchronous requests that are not yet logged"
        )
        # `labels` validates its arguments and takes a lock on every call.
        self._get_request_counter = functools.cache(requests.labels)
        self._get_request_histogram = functools.cache(request_seconds.labels)
        self._get_request_histogram("decisions")
        for cause in REJECTION_CAUSES:
            self.dead_letters.labels(cause)
        for stage in STAGES:
            self.stage_seconds.labels(stage)

        self.statistics: Statistics | None = None
        self._latency_counts = np.zeros(len(LATENCY_BOUNDS) + 1, np.int64)
        self._latency_sum = 0.0

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.stage_seconds.labels(stage).inc(time.perf_counter() - start_time)

    def observe_request(self, endpoint: str, status: str, seconds: float) -> None:
        self._get_request_counter(endpoint, status).inc()
        self._get_request_histogram(endpoint).observe(seconds)

    def observe_latencies(self, seconds: NDArray[np.float64]) -> None:
        buckets = np.searchsorted(LATENCY_BOUNDS, seconds)
        self._latency_counts += np.bincount(buckets, minlength=len(self._latency_counts))
        self._latency_sum += float(seconds.sum())

    def collect(self) -> Iterator[Metric]:
        latency = _build_histogram(
            "decision_latency_seconds",
            "From an event's Kafka timestamp to its decision being acknowledged",
            LATENCY_BOUNDS,
            self._latency_counts.tolist(),
            self._latency_sum,
        )
        model = collect_model_metrics(self.statistics) if self.statistics else ()
        for family in (*self._registry.collect(), latency, *model):
            family.samples = [
                sample._replace(labels={"detector": self._detector, **sample.labels})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
            yield family


def collect_model_metrics(statistics: Statistics) -> Iterator[Metric]:
    counters = {
        "model_events": ("Events decided since the model began", statistics.events),
        "model_flags": ("Events flagged since the model began", statistics.flags),
        "examples_learned": ("Examples learned since the model began", statistics.examples_learned),
        "guard_trips": ("Times that the guard has tripped", statistics.guard_trips),
        "expected_positives": (
            "Sum of the scores of labelled events",
            statistics.expected_positives,
        ),
        "observed_positives": ("Positive labels among those events", statistics.observed_positives),
        "repeated_ids": (
            "Events with the id of one that was still waiting",
            statistics.repeated_ids,
        ),
        "duplicates": ("Events that repeated an earlier one", statistics.duplicates),
        "holdouts": ("Blocks of the model that the holdout allowed", statistics.holdouts),
        "missing_ids": ("Events with no id", statistics.missing_ids),
        "evictions": ("Profiles dropped to stay under max_entities", statistics.evictions),
    }
    gauges = {
        "model_version": ("The `model` that decisions show", statistics.model),
        "model_ready": ("1 once the model has learned enough to flag", statistics.ready),
        "frozen": ("1 while learning is stopped", statistics.frozen),
        "guard_tripped": ("1 from when the guard trips until `resume`", statistics.guard_tripped),
        "threshold": ("The current threshold", statistics.threshold),
        "log_loss": ("Log loss over recent labelled events, as first scored", statistics.log_loss),
        "first_event_timestamp_seconds": ("Event time when the model began", statistics.first_time),
        "clock_timestamp_seconds": ("Event time now", statistics.clock),
        "labels_pending": (
            "Labels that wait for their time or their event",
            statistics.labels_pending,
        ),
        "waiting_events": ("Events that wait for a label", statistics.waiting_events),
        "precision": ("Recent precision; NaN if it cannot be observed", statistics.precision),
        "silence_lag_seconds": (
            "Event time for which missing labels have not been counted",
            statistics.silence_lag_seconds,
        ),
        "entities": ("Stored profiles", statistics.entities),
    }
    for name, (description, value) in counters.items():
        yield CounterMetricFamily(f"{PREFIX}_{name}", description, float(value))
    for name, (description, value) in gauges.items():
        yield GaugeMetricFamily(f"{PREFIX}_{name}", description, float(value))
    yield _build_counter_family(
        "outcomes", "Labelled events by flag and label", "outcome", statistics.confusion
    )
    yield _build_counter_family("money", "Amounts of labelled events", "outcome", statistics.money)
    yield _build_counter_family("labels", "Labels by outcome", "outcome", statistics.labels)
    yield _build_counter_family(
        "missing_values", "Events that lacked a field", "field", statistics.missing
    )
    yield _build_counter_family("actions", "Decisions by action", "action", statistics.actions)
    yield _build_counter_family(
        "rule_hits", "Decisions that each rule made", "rule", statistics.rule_hits
    )
    yield _build_gauge_family("list_size", "Members of each list", "list", statistics.list_sizes)
    policy, silence = statistics.policy, statistics.silence
    yield _build_gauge_family(
        "threshold_target", "A policy's value", "policy", {policy.policy: policy.target}
    )
    yield _build_gauge_family(
        "silence",
        "Whether a missing label counts as evidence",
        "state",
        {state: state == silence for state in ("counted", "paused", "ignored")},
    )
    yield _build_gauge_family(
        "label_delay_fraction",
        "The fraction of reports that arrive within a delay",
        "seconds",
        {f"{seconds:.0f}": fraction for seconds, fraction in statistics.label_delays},
    )
    yield _build_histogram(
        "score",
        "Distribution of scores",
        SCORE_BOUNDS,
        statistics.score_counts,
        statistics.score_sum,
    )


def _build_counter_family(
    name: str, description: str, label: str, values: Mapping[str, float]
) -> Metric:
    family = CounterMetricFamily(f"{PREFIX}_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _build_gauge_family(
    name: str, description: str, label: str, values: Mapping[str, float]
) -> Metric:
    family = GaugeMetricFamily(f"{PREFIX}_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family


def _build_histogram(
    name: str, description: str, bounds: tuple[float, ...], counts: list[int], total: float
) -> Metric:
    buckets = [*zip(map(str, bounds), accumulate(counts), strict=False), ("+Inf", sum(counts))]
    return HistogramMetricFamily(f"{PREFIX}_{name}", description, buckets, total)
