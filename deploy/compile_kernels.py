"""Compiles the daemon's kernels into the cache, so that a container starts without compiling."""

from streamlogit.config import parse_config
from streamlogit.engine.engine import Engine
from streamlogit.serde.decisions import DecisionEncoder
from streamlogit.serde.records import RecordDecoder

FEATURES = {"numbers": ["a"], "categories": ["b"], "entities": ["c"], "text": ["d"], "email": "e"}
FEATURES |= {"derived": {"a": "sum(items)"}}

for wire_format in ("json", "msgpack"):
    tables = {"name": "any", "kafka": {"format": wire_format}, "features": FEATURES}
    config = parse_config(tables)
    Engine(config.settings).warm_up()
    RecordDecoder(config).warm_up()
    DecisionEncoder(config).warm_up()
