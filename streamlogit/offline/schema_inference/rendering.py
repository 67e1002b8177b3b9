"""Renders an inferred config as commented TOML, and as a table for the terminal."""

import json
import re
import textwrap
from collections.abc import Iterator

from msgspec.structs import asdict

from streamlogit.config.files import DEFAULT_FILES_CONFIG
from streamlogit.offline.formatting import escape_control_characters
from streamlogit.offline.schema_inference.feature_kinds import FeatureKind
from streamlogit.offline.schema_inference.inferred_config import InferredConfig

LINE_WIDTH = 100
MAX_TABLE_EXCLUSION_COUNT = 10
# Each key's description, and the consequence if no column was found for it.
EVENT_KEY_COMMENTS = {
    "id": ("a late label finds its event by this", "rows are numbered from 1"),
    "time": ("when the event happened", "--label-delay needs one"),
    "label": ("what the event proved to be", "name one, or give replay --labels FILE"),
    "amount": ("the money at stake", "there will be no metrics in money"),
    "action": ("what was really done with the event", None),
}
FEATURE_KIND_COMMENTS: dict[FeatureKind, str] = {
    "numbers": "Quantities.",
    "categories": "Each value gets its own weight.",
    "entities": "Recurring keys, such as cards: each gets a running profile.",
    "text": "Free text.",
    "email": "One raw message.",
}
FOOTER_TEMPLATE = """
[threshold]
policy = "fixed"  # or "budget", "false_positive_rate", "cost"
value = 0.5

# To run it as a daemon, add:
# [kafka]
# bootstrap_servers = "localhost:9092"
# events = "{name}-events"
# flags = "{name}-flags"
"""


def render_config(config: InferredConfig) -> str:
    return "\n".join(_render_lines(config)) + "\n" + FOOTER_TEMPLATE.format(name=config.name)


def render_table(config: InferredConfig) -> str:
    """Return a table of each role in `config` with its columns and evidence, then the questions."""
    rows = []
    for key, (_, consequence) in EVENT_KEY_COMMENTS.items():
        if key in config.events:
            parts = config.files.time_columns if key == "time" else ()
            rows.append(
                (key, " + ".join(parts) or config.events[key], config.evidence.get(key, ""))
            )
        elif consequence:
            rows.append((key, "(none)", consequence))
    exclusions = [("left out", name, reason) for name, reason in config.excluded.items()]
    rows += exclusions[:MAX_TABLE_EXCLUSION_COUNT]
    if omitted_count := len(exclusions[MAX_TABLE_EXCLUSION_COUNT:]):
        rows.append(("left out", f"{omitted_count:,} more", "see the config"))
    width = min(max(len(name) for _, name, _ in rows), LINE_WIDTH // 3)
    lines = [f"{role:<12}{name:<{width}}  {evidence}".rstrip() for role, name, evidence in rows]
    for kind, names in config.features.items():
        placeholder = f" ... ({len(names):,} in all)"
        listed = textwrap.shorten(", ".join(names), LINE_WIDTH - 12, placeholder=placeholder)
        lines.append(f"{kind:<12}{listed}")
    lines += [f"{'link':<12}{first} and {second}" for first, second in config.links]
    lines += [f"{'location':<12}{', '.join(config.location)}"] if config.location else []
    lines += [f"{'derived':<12}{name} = {text}" for name, text in config.derived.items()]
    lines += [f"{'filter':<12}{config.filter}"] if config.filter else []
    lines += [f"Check: {question}" for question in config.questions]
    return "\n".join(map(escape_control_characters, lines))


def _render_lines(config: InferredConfig) -> Iterator[str]:
    if config.row_count:
        yield f"# Inferred from {config.row_count:,} rows. Check it before use."
    for question in map(escape_control_characters, config.questions):
        yield textwrap.fill(
            question, LINE_WIDTH, initial_indent="# Check: ", subsequent_indent="# "
        )
    yield f"name = {_format_value(config.name)}\n\n[events]"
    for key, (comment, consequence) in EVENT_KEY_COMMENTS.items():
        if key in config.events:
            yield f"{key} = {_format_value(config.events[key])}  # {comment}"
        elif consequence:
            yield f"# No {key} was selected: {consequence}."
    if config.filter:
        yield f"filter = {_format_expression(config.filter)}  # other records are skipped"
    yield "\n[features]"
    for kind, comment in FEATURE_KIND_COMMENTS.items():
        if names := config.features.get(kind):
            yield f"# {comment}"
            yield (
                f"email = {_format_value(names[0])}"
                if kind == "email"
                else _format_list(kind, names)
            )
    if config.links:
        yield "# Whether a pair is new, and how many distinct partners each side has had."
        yield f"links = {_format_value(config.links)}"
    if config.location:
        yield "# Each entity's distance and speed since its previous event."
        yield f"location = {_format_value(config.location)}"
    for name, reason in config.excluded.items():
        yield f"# Left out {_format_value(name)}: {reason}."
    if config.derived or config.templates:
        yield "\n[features.derived]"
    for prefix, fields in (("", config.derived.items()), ("# ", config.templates)):
        for name, expression in fields:
            key = name if re.fullmatch(r"\w+", name, re.ASCII) else _format_value(name)
            yield f"{prefix}{key} = {_format_expression(expression)}"
    if config.classes.names:
        yield "\n[model]"
        yield _format_list("classes", config.classes.names)
        yield (
            _format_list("flag_classes", config.classes.flag_names)
            + "  # the classes that raise a flag"
        )
    files = {
        key: value
        for key, value in asdict(config.files).items()
        if value != getattr(DEFAULT_FILES_CONFIG, key)
    }
    if files or config.columns_with_errors:
        yield "\n[files]"
        yield from (f"{key} = {_format_value(value)}" for key, value in files.items())
    if config.columns_with_errors and not config.files.skip_bad_rows:
        names = list(map(_format_value, config.columns_with_errors))
        yield f"# A few cells of {', '.join(names)} cannot be parsed."
        yield "skip_bad_rows = true  # list their rows and continue"


def _format_value(value: object) -> str:
    """Format `value` as TOML, whose strings are JSON's except that DEL is also escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _format_expression(expression: str) -> str:
    is_literal = expression.isprintable() and "'" not in expression
    return f"'{expression}'" if is_literal else _format_value(expression)


def _format_list(key: str, names: list[str]) -> str:
    items = list(map(_format_value, names))
    if len(line := f"{key} = [{', '.join(items)}]") <= LINE_WIDTH:
        return line
    lines = ["   "]
    for item in items:
        if len(lines[-1]) + len(item) + 2 > LINE_WIDTH and lines[-1].strip():
            lines.append("   ")
        lines[-1] += f" {item},"
    return "\n".join([f"{key} = [", *lines, "]"])
