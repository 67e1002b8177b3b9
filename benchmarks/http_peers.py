"""The peers of the HTTP benchmarks: `python -m benchmarks.http_peers NAME ...`."""

import math
import sys

from benchmarks.learners import NUMBERS

# Updates the count, sum and last time of each key, and returns their previous values. One round
# trip serves both profiles.
PROFILE_SCRIPT = """
local previous = {}
for _, key in ipairs(KEYS) do
    local values = redis.call("HMGET", key, "count", "sum", "time")
    local count, sum = tonumber(values[1]) or 0, tonumber(values[2]) or 0
    redis.call("HSET", key, "count", count + 1, "sum", sum + ARGV[1], "time", ARGV[2])
    table.insert(previous, {count, sum, tonumber(values[3]) or 0})
end
return cjson.encode(previous)
"""


def serve_append_only(port, servers, topic):
    """Append each request's body to `topic`, and reply once Kafka has acknowledged it."""
    import uvloop
    from aiohttp import web
    from aiokafka import AIOKafkaProducer

    async def create_application():
        producer = AIOKafkaProducer(bootstrap_servers=servers, acks="all", max_batch_size=1 << 20)
        await producer.start()

        async def append_body(request):
            await producer.send_and_wait(topic, await request.read(), partition=0)
            return web.Response(body=b"{}", content_type="application/json")

        application = web.Application()
        application.add_routes([web.post("/v1/decisions", append_body)])
        return application

    web.run_app(
        create_application(),
        host="127.0.0.1",
        port=int(port),
        access_log=None,
        loop=uvloop.new_event_loop(),
    )


def serve_fastapi(port, redis_port):
    """Score and learn with River, with two profiles in Redis. Nothing is logged or validated."""
    import orjson
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from redis.asyncio import BlockingConnectionPool, Redis
    from river.linear_model import LogisticRegression

    application, model = FastAPI(), LogisticRegression()
    pool = BlockingConnectionPool(host="127.0.0.1", port=int(redis_port), max_connections=256)
    update_profiles = Redis(connection_pool=pool).register_script(PROFILE_SCRIPT)

    @application.post("/v1/decisions")
    async def decide_event(request: Request):
        event = orjson.loads(await request.body())
        keys = f"card:{event['card']}", f"terminal:{event['terminal']}"
        profiles = orjson.loads(await update_profiles(keys, (event["amount"], event["time"])))
        features = {name: math.log1p(abs(event[name])) for name in NUMBERS}
        features[event["country"]] = features[event["category"]] = features[event["channel"]] = 1
        for index, (count, total, last_time) in enumerate(profiles):
            features[index, "count"] = math.log1p(count)
            features[index, "ratio"] = math.log1p(event["amount"] * count / (total + 1))
            features[index, "interval"] = math.log1p(abs(event["time"] - last_time))
        score = model.predict_proba_one(features)[True]
        model.learn_one(features, event["label"])
        decision = {"id": event["id"], "score": score, "flag": score >= 0.5}
        return Response(orjson.dumps(decision), media_type="application/json")

    options = {"loop": "uvloop", "http": "httptools", "access_log": False, "proxy_headers": False}
    uvicorn.run(application, host="127.0.0.1", port=int(port), **options)


if __name__ == "__main__":
    {"append_only": serve_append_only, "fastapi": serve_fastapi}[sys.argv[1]](*sys.argv[2:])
