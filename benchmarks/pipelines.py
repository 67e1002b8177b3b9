"""The peers' pipelines, each run as a separate process until it is stopped.

They commit offsets in the background and use no transactions, which is their fastest configuration.
"""

import asyncio
import sys

import msgspec
import orjson

from benchmarks.learners import LEARNERS

BATCH_SIZE = 2000
CODECS = {
    "json": (orjson.loads, orjson.dumps),
    "msgpack": (msgspec.msgpack.Decoder().decode, msgspec.msgpack.Encoder().encode),
}
# By default librdkafka backs off for a second whenever its queue is full.
CONSUMER = {"auto.offset.reset": "earliest", "fetch.queue.backoff.ms": 5}
PRODUCER = {"linger.ms": 20, "queue.buffering.max.messages": 1_000_000}


def _build_decision(event, score):
    return {"id": event["id"], "score": score, "flag": score >= 0.5}


def run_confluent_pipeline(servers, source, sink, wire_format, learner):
    from confluent_kafka import Consumer, Producer

    decide, (loads, dumps) = LEARNERS[learner](), CODECS[wire_format]
    consumer = Consumer({"bootstrap.servers": servers, "group.id": sink, **CONSUMER})
    producer = Producer(
        {"bootstrap.servers": servers, "delivery.report.only.error": True, **PRODUCER}
    )
    produce = producer.produce
    consumer.subscribe([source])
    while True:
        for message in consumer.consume(BATCH_SIZE, 0.02):
            event = loads(message.value())
            produce(sink, dumps(_build_decision(event, decide(event))), message.key())
        producer.poll(0)


def run_quix_pipeline(servers, source, sink, _wire_format, learner):
    from quixstreams import Application

    decide = LEARNERS[learner]()
    application = Application(
        servers,
        consumer_group=sink,
        auto_offset_reset="earliest",
        consumer_extra_config=CONSUMER,
        producer_extra_config=PRODUCER,
        loglevel="ERROR",
    )
    events = application.dataframe(application.topic(source))
    events.apply(lambda event: _build_decision(event, decide(event))).to_topic(
        application.topic(sink)
    )
    application.run()


def run_relay(servers, source, sink, _wire_format):
    """Copy records from `source` to `sink` with aiokafka's public batch API, unprocessed."""
    asyncio.run(_copy_records(servers, source, sink))


async def _copy_records(servers, source, sink):
    from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

    consumer = AIOKafkaConsumer(
        source, bootstrap_servers=servers, group_id=sink, auto_offset_reset="earliest"
    )
    producer = AIOKafkaProducer(bootstrap_servers=servers, max_batch_size=900_000)
    async with producer, consumer:
        while True:
            for topic_partition, records in (await consumer.getmany(timeout_ms=1000)).items():
                batch = producer.create_batch()
                for record in records:
                    while not batch.append(key=record.key, value=record.value, timestamp=None):
                        await producer.send_batch(batch, sink, partition=topic_partition.partition)
                        batch = producer.create_batch()
                await producer.send_batch(batch, sink, partition=topic_partition.partition)


if __name__ == "__main__":
    pipeline, *arguments = sys.argv[1:]
    pipelines = {"confluent": run_confluent_pipeline, "quix": run_quix_pipeline, "relay": run_relay}
    pipelines[pipeline](*arguments)
