"""Tests the parsing of fetch responses: every codec and format version, and the memory limits."""

import pytest
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.legacy_records import LegacyRecordBatchBuilder

from streamlogit.daemon.kafka import record_batches
from streamlogit.daemon.replication.fetched import FetchResult, get_empty_record_batch

CODECS = range(5)


def build_batch(first_offset, values, codec=0):
    builder = DefaultRecordBatchBuilder(2, codec, 0, -1, -1, -1, 1 << 30)
    for index, value in enumerate(values):
        builder.append(index, 1000, None, value, [])
    return first_offset.to_bytes(8) + bytes(builder.build())[8:]


def parse(data, start=0, parser=None):
    result = FetchResult(("events", 0), start, start, 100, get_empty_record_batch())
    return (parser or record_batches.ResponseParser()).parse_partition(result, data, [])


@pytest.mark.parametrize("codec", CODECS)
def test_batch_over_the_limit_is_rejected_alone(codec, monkeypatch):
    monkeypatch.setattr(record_batches, "MAX_BATCH_BYTES", 100_000)
    small, large = [b"a" * 40_000, b"b" * 40_000], [b"c" * 40_000] * 3
    batches = (
        build_batch(0, small, codec),
        build_batch(2, large, codec),
        build_batch(5, small, codec),
    )
    first, second = parse(b"".join(batches), start=1), parse(b"".join(batches[1:]), start=2)
    assert ([record.value for record in first.records], first.stop) == (small[1:], 2)
    assert not first.rejection
    assert (len(second.records), second.stop) == (0, 5)
    assert "offsets 2 to 4" in second.rejection


def test_partitions_of_a_response_share_its_decompression_limit(monkeypatch):
    monkeypatch.setattr(record_batches, "MAX_RESPONSE_BYTES", 25_000)
    data = b"".join(build_batch(offset, [b"a" * 10_000], codec=4) for offset in range(2))
    parser = record_batches.ResponseParser()
    assert [parse(data, parser=parser).stop for _ in range(3)] == [2, 1, 0]


def test_corrupt_batch_raises_only_once_it_is_first():
    intact, corrupt = build_batch(0, [b"a"]), build_batch(1, [b"value"]).replace(b"value", b"VALUE")
    assert parse(intact + corrupt).stop == parse(intact + corrupt[:-1]).stop == 1
    with pytest.raises(CorruptRecordException, match="checksum"):
        parse(corrupt, start=1)


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize("codec", [0, 1, 2])
def test_legacy_message_formats_are_read(version, codec):
    builder = LegacyRecordBatchBuilder(version, codec, 1 << 20)
    builder.append(0, 1000, b"key", b"value")
    (record,) = parse(bytes(builder.build())).records
    assert record[:4] == (0, 1000 if version else -1, b"key", b"value")
