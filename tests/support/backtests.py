"""Rows and helpers for the tests of `replay`."""

import re
from datetime import timedelta

from tests.support.files import generate_payments

ROWS = generate_payments(4000)
UNLABELLED = [{name: row[name] for name in row if name != "label"} for row in ROWS]


def parse_metrics(summary):
    pairs = re.findall(r"^(\S.*?)  +([\d,.]+)(?:  \(.*\))?$", summary, re.MULTILINE)
    return {name: float(value.replace(",", "")) for name, value in pairs}


def create_late_labels(rows, **delay):
    return [
        {"id": row["id"], "label": row["label"], "time": row["time"] + timedelta(**delay)}
        for row in rows
    ]
