"""No run of wrong timestamps, backfill or pause expires live events or stops the clock."""

import numpy as np
import pytest

from tests.support.engines import DAY, create_engine, parse_event_columns

START = 1_700_000_000
EVENTS_PER_DAY = 1000


class Stream:
    def __init__(self, wait="7d"):
        tables = {"events": {"time": "time"}, "labels": {"wait": wait}}
        self.engine, self.event_count = create_engine(features={"numbers": ["x"]}, **tables), 0

    def send(self, days, arrival_days=np.nan):
        ids = self.event_count + np.arange(len(days))
        events = parse_event_columns(self.engine, {"id": ids, "time": START + days * DAY, "x": ids})
        events.arrival_times[:] = START + arrival_days * DAY
        self.engine.decide(events)
        self.event_count += len(days)

    def send_day_range(self, first_day, end_day):
        self.send(np.arange(first_day, end_day, 1 / EVENTS_PER_DAY))

    def count_expired(self):
        return self.event_count - self.engine.get_statistics().waiting_events


WRONG_DAYS = {
    "one": np.array([90.0]),
    "eight": np.full(8, 90.0),
    "many": np.full(5000, 90.0),
    "next_week": np.full(200, 11.0),
    "advancing": np.linspace(30, 90, 200),
    "two_levels": np.repeat([40.0, 80.0], 20),
    "next_century": np.full(200, 27_000.0),
    "epoch": np.full(200, -START / DAY),
    "backfill": np.linspace(-730, 3, 3000),
}


@pytest.mark.parametrize("kind", WRONG_DAYS)
def test_wrong_timestamps_expire_nothing_and_stop_nothing(kind):
    stream = Stream()
    stream.send_day_range(0, 5)
    stream.send(WRONG_DAYS[kind])
    stream.send_day_range(5, 6.5)
    assert stream.count_expired() == 0
    stream.send_day_range(6.5, 14)
    assert stream.engine.get_statistics().waiting_events == pytest.approx(7000, rel=0.02)


def test_a_pause_is_not_counted_as_waiting():
    stream = Stream()
    stream.send_day_range(0, 5)
    stream.send_day_range(35, 36.5)
    assert stream.count_expired() == 0
    stream.send_day_range(36.5, 38)
    assert stream.count_expired() == pytest.approx(1000, rel=0.05)


def test_a_stream_that_is_dated_by_the_week_ages():
    stream = Stream("14d")
    stream.send(np.repeat(np.arange(0, 70, 7.0), 2000))
    assert stream.engine.get_statistics().waiting_events == 4000


@pytest.mark.parametrize("wrong_count", [1, 2000])
def test_a_clock_that_starts_in_the_future_returns(wrong_count):
    stream = Stream()
    stream.send(np.full(wrong_count, 200.0))
    stream.send_day_range(0, 12)
    assert stream.engine.clock == pytest.approx(START + 12 * DAY, abs=DAY / 10)
    assert stream.engine.get_statistics().waiting_events == pytest.approx(7000, rel=0.02)


def test_the_arrival_time_bounds_the_event_time():
    stream = Stream()
    stream.send(np.full(100, 200.0), arrival_days=1)
    assert stream.engine.clock == START + DAY
