"""The fallback decoder for JSON that producers write and msgspec rejects."""

import json


def decode_lenient_json(document: bytes | str) -> object:
    """Decode `document`, accepting NaN, Infinity, 1e999, control characters and a BOM.

    Bytes that are not UTF-8 become surrogate escapes. Raises `ValueError` for invalid JSON, and
    `RecursionError` for excessive nesting.
    """
    text = document.decode(errors="surrogateescape") if isinstance(document, bytes) else document
    return json.loads(text.lstrip("\ufeff"), strict=False)
