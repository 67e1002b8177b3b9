import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from streamlogit.engine.engine import Engine
from streamlogit.engine.labels.paged_buffer import MAX_RESIDENT_PAGES, PAGE_BYTES
from streamlogit.errors import InputError
from streamlogit.offline.simulation.simulator import simulate_payments
from streamlogit.storage.model_file import load_model, save_model
from streamlogit.storage.scratch import ScratchFile
from streamlogit.storage.state_file import MAGIC
from tests.support.engines import create_labels, create_payment_engine, parse_payment_events

PAYMENTS = simulate_payments(20_000)
LABELS = {"wait": "7d", "unlabelled": "ignore"}


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    engine, path = (
        create_payment_engine(labels=LABELS),
        tmp_path_factory.mktemp("model") / "fraud.model",
    )
    engine.decide(parse_payment_events(engine, PAYMENTS, labelled=False))
    save_model(engine, path)
    return engine, path


class CountedScratch(ScratchFile):
    releases = 0

    def release(self):
        self.releases += 1
        super().release()


def test_a_model_is_private_and_its_waiting_events_still_take_labels(saved_model):
    engine, path = saved_model
    assert path.stat().st_mode & 0o777 == 0o600
    loaded = load_model(path, memory=ScratchFile())
    for each in engine, loaded:
        each.apply_labels(create_labels(PAYMENTS.columns["id"][-500:], PAYMENTS.fraud[-500:]))
    assert loaded.get_statistics().examples_learned == 500
    assert loaded.get_digest() == engine.get_digest()


@hypothesis_settings(max_examples=25)
@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_any_damage_is_rejected_with_the_name_of_the_file(saved_model, fraction, cut):
    data, damaged = (
        bytearray(saved_model[1].read_bytes()),
        saved_model[1].with_name("damaged.model"),
    )
    offset = int(fraction * len(data))
    data[offset] ^= 1
    damaged.write_bytes(data[:offset] if cut else data)
    with pytest.raises(InputError, match=r"cannot load .*damaged\.model"):
        load_model(damaged)


def test_a_later_format_asks_for_an_upgrade(saved_model, tmp_path):
    data = bytearray(saved_model[1].read_bytes())
    data[len(MAGIC)] += 1
    (tmp_path / "later.model").write_bytes(data)
    with pytest.raises(InputError, match="upgrade streamlogit"):
        load_model(tmp_path / "later.model")


def test_a_failed_save_leaves_the_old_file(saved_model, tmp_path, monkeypatch):
    def fail_after_first_chunk(*_):
        yield b"some rows"
        raise KeyboardInterrupt

    engine, path = saved_model[0], tmp_path / "fraud.model"
    path.write_bytes(b"old")
    monkeypatch.setattr(engine.row_buffer, "read", fail_after_first_chunk)
    with pytest.raises(KeyboardInterrupt):
        save_model(engine, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_capture_into_an_arena_is_the_same(saved_model):
    engine = saved_model[0]
    plain, quick = engine.capture(), engine.capture(engine.prepare_capture()())
    assert {name: array.tobytes() for name, array in plain.arrays.items()} == {
        name: array.tobytes() for name, array in quick.arrays.items()
    }


def test_waiting_events_reuse_their_disk_and_leave_ram_when_they_are_many():
    payments = simulate_payments(400_000)
    days = np.ptp(payments.columns["time"]) / 86400

    def measure_memory(wait):
        memory = CountedScratch()
        engine = Engine(create_payment_engine(labels=LABELS | {"wait": wait}).settings, memory)
        engine.decide(parse_payment_events(engine, payments, labelled=False))
        return len(engine.row_buffer.bytes) // PAGE_BYTES, memory.releases

    pages, releases = measure_memory(f"{days / 10:.1f}d")
    assert (pages < MAX_RESIDENT_PAGES, releases) == (True, 0)
    pages, releases = measure_memory(f"{days + 1:.0f}d")
    assert (pages > MAX_RESIDENT_PAGES, releases) == (True, pages // (MAX_RESIDENT_PAGES + 1))
