"""Reads a config from TOML and the environment, and reports errors by key."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from streamlogit.config.detector import Config
from streamlogit.errors import InputError

ENVIRONMENT_PREFIX = "STREAMLOGIT_"


def load_config(path: str | Path, environment: Mapping[str, str] = os.environ) -> Config:
    """Load the config at `path`, overridden by `STREAMLOGIT_SECTION__KEY` in `environment`."""
    try:
        tables = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        for variable, text in environment.items():
            if variable.startswith(ENVIRONMENT_PREFIX):
                _apply_override(tables, variable, text)
        return parse_config(tables)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def parse_config(tables: Mapping[str, Any]) -> Config:
    for key in _iterate_keys(tables):
        _require_known_key(key)
    tables = dict(tables)
    kafka, features = tables.get("kafka"), tables.setdefault("features", {})
    if isinstance(kafka, dict) and kafka.get("format") == "email" and isinstance(features, dict):
        tables["features"] = {"email": "raw", **features}
    try:
        return msgspec.convert(tables, Config, strict=False)
    except msgspec.ValidationError as error:
        message = re.sub(r"(.*) - at `\$\.(.*)`", r"\2: \1", str(error))
        choices = _format_choices(KEYS.get(message.partition(":")[0]))
        raise InputError(message + (f"; choose from {choices}" if choices else "")) from None


def _list_union_members(type_info: inspect.Type | None) -> tuple[inspect.Type | None, ...]:
    return type_info.types if isinstance(type_info, inspect.UnionType) else (type_info,)


def _iterate_known_keys(
    type_info: inspect.Type, prefix: str = ""
) -> Iterator[tuple[str, inspect.Type]]:
    for option in _list_union_members(type_info):
        if isinstance(option, inspect.StructType):
            for field in option.fields:
                yield prefix + field.name, field.type
                yield from _iterate_known_keys(field.type, f"{prefix}{field.name}.")


KEYS = dict(_iterate_known_keys(inspect.type_info(Config)))


def _format_choices(type_info: inspect.Type | None) -> str:
    literals = [
        option
        for option in _list_union_members(type_info)
        if isinstance(option, inspect.LiteralType)
    ]
    return ", ".join(f'"{value}"' for literal in literals for value in literal.values)


def _iterate_keys(tables: Mapping[str, Any]) -> Iterator[str]:
    for name, table in tables.items():
        yield name
        if isinstance(table, Mapping) and name != "lists":  # whose keys the user chooses
            yield from (f"{name}.{key}" for key in table)


def _require_known_key(key: str, source: str = "") -> None:
    if key in KEYS:
        return

    def compute_similarity(known: str) -> float:
        full_ratio = difflib.SequenceMatcher(None, key.lower(), known).ratio()
        last_parts = key.lower().rpartition(".")[2], known.rpartition(".")[2]
        return full_ratio + difflib.SequenceMatcher(None, *last_parts).ratio()

    raise InputError(
        f'unknown key "{key}"{source}; did you mean "{max(KEYS, key=compute_similarity)}"?'
    )


def _apply_override(tables: dict[str, Any], variable: str, text: str) -> None:
    key = variable.removeprefix(ENVIRONMENT_PREFIX).lower().replace("__", ".")
    if key != "name" and "." not in key:
        return  # Kubernetes sets STREAMLOGIT_PORT and the like for a service of that name.
    _require_known_key(key, f" (from {variable})")
    value: object = text
    if isinstance(KEYS[key], inspect.VarTupleType):
        is_toml_list = text.lstrip().startswith("[")
        value = (
            tomllib.loads(f"list = {text}")["list"]
            if is_toml_list
            else re.findall(r"[^,\s]+", text)
        )
    section, _, name = key.rpartition(".")
    table = tables.setdefault(section, {}) if section else tables
    if isinstance(table, dict):
        table[name] = value
