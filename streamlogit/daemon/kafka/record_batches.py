"""Reads the record batches of a fetch response, within a memory limit.

aiokafka parses the records. It would decompress a batch of any size, so batches are decompressed
here, into a buffer of `MAX_BATCH_BYTES`.
"""

import bisect
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cramjam
import numpy as np
from aiokafka import errors
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord

from streamlogit.daemon.kafka import aiokafka_compat
from streamlogit.daemon.replication.fetched import FetchResult, KafkaRecord, KafkaRecordBatch

# After decompression. It exceeds `MAX_RECORD_BYTES`, so that a record near that limit is read.
MAX_BATCH_BYTES = 80 << 20
# Parsing stops once a response has decompressed to this size. The remainder is fetched again.
MAX_RESPONSE_BYTES = 32 << 20

# The length of the rest of the batch, the format version, and the attributes of versions 1 and 2.
_BATCH_PREFIX = struct.Struct(">8xi4xbb4xb")
_LENGTH_FIELD = slice(8, 12)
_ATTRIBUTES_OFFSET = 22
_PAYLOAD_OFFSETS = {0: 26, 1: 34, 2: 61}  # by format version
_CODEC_MASK = 0b111
_XERIAL_MAGIC, _XERIAL_HEADER_BYTES = b"\x82SNAPPY\0", 16


class _BatchTooLargeError(Exception):
    pass


class ResponseParser:
    """Parses the partitions of one fetch response, which share `MAX_RESPONSE_BYTES`."""

    def __init__(self) -> None:
        self._remaining_bytes = MAX_RESPONSE_BYTES

    def parse_partition(
        self, empty_result: FetchResult, data: bytes, aborted_transactions: list[tuple[int, int]]
    ) -> FetchResult:
        """Return `empty_result` with the committed records in `data` from its `start` on.

        `aborted_transactions` holds (producer id, first offset) pairs from the response. Parsing
        stops before a batch that is corrupt or too large. If that is the first one, a corrupt
        batch raises `CorruptRecordException`, and a large one is returned as a `rejection`.
        """
        if not data:
            return empty_result
        parse = functools.partial(self._parse_batches, empty_result, data, aborted_transactions)
        remaining_bytes = self._remaining_bytes
        try:
            return parse(aiokafka_compat.open_batch)
        except UnicodeDecodeError:
            self._remaining_bytes = remaining_bytes
            return parse(aiokafka_compat.open_batch_leniently)

    def _parse_batches(
        self,
        empty_result: FetchResult,
        data: bytes,
        aborted_transactions: list[tuple[int, int]],
        open_batch: Callable[[bytes], Any],
    ) -> FetchResult:
        start = stop = empty_result.start
        rejection = None

        def iterate_committed_batches() -> Iterator[Iterable[KafkaRecord]]:
            nonlocal stop, rejection
            upcoming_aborts = sorted(aborted_transactions, key=lambda transaction: -transaction[1])
            aborted_producers = set()
            for raw, version, codec in _split_batches(data):
                if self._remaining_bytes <= 0:
                    return
                try:
                    batch = _open_verified_batch(raw, version, open_batch)
                    next_offset = batch.next_offset
                    while upcoming_aborts and upcoming_aborts[-1][1] < next_offset:
                        aborted_producers.add(upcoming_aborts.pop()[0])
                    if batch.is_control_batch:
                        if any(ControlRecord.parse(item.key) == ABORT_MARKER for item in batch):
                            aborted_producers.discard(batch.producer_id)
                    elif not (batch.is_transactional and batch.producer_id in aborted_producers):
                        if codec or len(raw) > MAX_BATCH_BYTES:
                            payload = self._decompress(raw[_PAYLOAD_OFFSETS[version] :], codec)
                            if version == 2:
                                batch = open_batch(_replace_payload(raw, payload))
                        yield batch if version == 2 else map(_convert_legacy_record, batch)
                except _BatchTooLargeError:
                    if stop == start:
                        stop = next_offset
                        rejection = (
                            f"the batch of offsets {start} to {stop - 1} exceeds"
                            f" {MAX_BATCH_BYTES} bytes uncompressed, and was not read"
                        )
                    return
                except errors.CorruptRecordException:
                    if stop == start:
                        raise
                    return
                stop = max(stop, next_offset)

        batches = iterate_committed_batches()
        records = KafkaRecordBatch.from_records(itertools.chain.from_iterable(batches))
        records = records.slice_rows(bisect.bisect_left(records.offsets, start), len(records))
        return empty_result._replace(stop=stop, records=records, rejection=rejection)

    @functools.cached_property
    def _buffer(self) -> memoryview:
        """Uninitialized, so only the pages that are written take memory."""
        return np.empty(MAX_BATCH_BYTES, np.uint8).data

    def _decompress(self, payload: bytes, codec: int) -> memoryview:
        """Return `payload` decompressed with the Kafka `codec`, valid until the next call."""
        try:
            if len(payload) > MAX_BATCH_BYTES:
                raise _BatchTooLargeError
            if codec not in _DECOMPRESSORS:
                raise errors.CorruptRecordException(f"unknown compression codec {codec}")
            byte_count = _DECOMPRESSORS[codec](payload, self._buffer)
        except cramjam.DecompressionError as error:
            if "whole buffer" not in str(error):
                raise errors.CorruptRecordException(f"decompression failed: {error}") from None
            self._remaining_bytes = 0
            raise _BatchTooLargeError from None
        self._remaining_bytes -= byte_count
        return self._buffer[:byte_count]


def _split_batches(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield the bytes, format version and codec of each complete batch in `data`."""
    offset = 0
    while offset + _BATCH_PREFIX.size <= len(data):
        length, version, legacy_attributes, attributes = _BATCH_PREFIX.unpack_from(data, offset)
        end = offset + _LENGTH_FIELD.stop + max(length, 0)
        if end > len(data):
            return
        codec = (attributes if version == 2 else legacy_attributes) & _CODEC_MASK
        yield data[offset:end], version, codec
        offset = end


def _open_verified_batch(raw: bytes, version: int, open_batch: Callable[[bytes], Any]) -> Any:
    if version not in _PAYLOAD_OFFSETS or len(raw) < _PAYLOAD_OFFSETS[version]:
        raise errors.CorruptRecordException(f"invalid batch of format {version}, {len(raw)} bytes")
    batch = open_batch(raw)
    if not batch.validate_crc():
        raise errors.CorruptRecordException("the batch's checksum does not match")
    return batch


def _replace_payload(raw: bytes, payload: memoryview) -> bytes:
    """Return the version 2 batch `raw` with the uncompressed `payload`, and a stale checksum."""
    header = bytearray(raw[: _PAYLOAD_OFFSETS[2]])
    header[_LENGTH_FIELD] = (len(header) + len(payload) - _LENGTH_FIELD.stop).to_bytes(4)
    header[_ATTRIBUTES_OFFSET] &= ~_CODEC_MASK
    return b"".join([header, payload])


def _convert_legacy_record(record: Any) -> KafkaRecord:
    return KafkaRecord(record.offset, record.timestamp or -1, record.key, record.value)


def _decompress_snappy(payload: bytes, buffer: memoryview) -> int:
    """Decompress `payload`, one raw block or Java's length-prefixed blocks, into `buffer`."""
    blocks, byte_count = [payload], 0
    if payload.startswith(_XERIAL_MAGIC):
        blocks, offset = [], _XERIAL_HEADER_BYTES
        while offset < len(payload):
            start = offset + 4
            offset = start + int.from_bytes(payload[offset:start])
            blocks.append(payload[start:offset])
    for block in blocks:
        if byte_count + cramjam.snappy.decompress_raw_len(block) > len(buffer):
            raise _BatchTooLargeError
        byte_count += cramjam.snappy.decompress_raw_into(block, buffer[byte_count:])
    return byte_count


_DECOMPRESSORS: dict[int, Callable[[bytes, memoryview], int]] = {
    1: cramjam.gzip.decompress_into,
    2: _decompress_snappy,
    3: cramjam.lz4.decompress_into,
    4: cramjam.zstd.decompress_into,
}
