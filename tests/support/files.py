"""Generates, writes and reads small tables of payments."""

import csv
import io
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from streamlogit.config import parse_config
from streamlogit.config.files import FilesConfig
from streamlogit.offline.event_stream import EventStream

START = datetime(2026, 3, 1, tzinfo=UTC)
CONFIG = """
name = "test"
[events]
time = "time"
amount = "amount"
[features]
numbers = ["amount"]
categories = ["country"]
entities = ["card"]
"""


def create_settings(**sections):
    tables = {
        "name": "test",
        "events": {"time": "time", "amount": "amount"},
        "features": {"numbers": ["amount"], "categories": ["country"], "entities": ["card"]},
    }
    return parse_config(tables | sections).settings


def generate_payments(count, days=30, seed=0):
    """Return `count` rows over `days` days, in which large payments from "NA" are mostly fraud."""
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(count):
        amount = round(float(rng.lognormal(6, 1.2)), 2)
        country = str(rng.choice(["NA", "US", "DE"]))
        risk = 0.9 if country == "NA" and amount > 600 else 0.02
        rows.append(
            {
                "id": f"{index:06}",
                "time": START + timedelta(seconds=index * days * 86400 // count),
                "amount": amount,
                "country": country,
                "card": f"c{rng.integers(200)}",
                "label": int(rng.random() < risk),
            }
        )
    return rows


def format_csv(rows, formatters=None, **dialect):
    """Format `rows` as CSV in `dialect`. `formatters` maps a column to its cell formatter."""
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n"} | dialect)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(
            (formatters or {}).get(name, lambda x: x)(cell) for name, cell in row.items()
        )
    return text.getvalue()


def write_file(path, content):
    if isinstance(content, list):
        content = format_csv(content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_batches(stream):
    return stream.run(list)


def read_engine_inputs(path, config=None, **files):
    """Return the engine's input columns for `path`, in a form that compares bit for bit."""
    batches = read_batches(EventStream(path, config or create_settings(), FilesConfig(**files)))
    events = [batch.events for batch in batches]
    columns = {
        name: np.concatenate([getattr(batch, name) for batch in events]).tobytes()
        for name in ("times", "amounts", "labels", "numbers", "entities")
    }
    for name in ("ids", "categories", "texts"):
        columns[name] = np.concatenate(
            [getattr(batch, name).compute_hashes() for batch in events]
        ).tobytes()
    return columns | {"output_ids": pa.concat_arrays([batch.ids for batch in batches]).to_pylist()}
