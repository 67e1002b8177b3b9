"""The [[rules]] and [lists] sections. The engine parses the rules' conditions."""

from collections import Counter
from typing import Annotated, Literal

from msgspec import Meta

from streamlogit.config.section import Section, require

MAX_RULE_COUNT = 1000
MAX_LIST_COUNT = 1000

type Action = Literal["allow", "review", "block"]
type ListsConfig = frozendict[str, tuple[str | int, ...]]


class RuleConfig(Section, frozen=True):
    name: Annotated[str, Meta(min_length=1, max_length=100)]
    when: str
    action: Action

    def __post_init__(self) -> None:
        require(self.name.isprintable(), f"name must be printable, got {self.name!r}")


def validate_rules(rules: tuple[RuleConfig, ...], lists: ListsConfig) -> None:
    """Raise ValueError if `rules` or `lists` are too many, or have an invalid or repeated name."""
    require(len(rules) <= MAX_RULE_COUNT, f"{len(rules)} rules; the limit is {MAX_RULE_COUNT}")
    require(len(lists) <= MAX_LIST_COUNT, f"{len(lists)} lists; the limit is {MAX_LIST_COUNT}")
    for name, count in Counter(rule.name for rule in rules).items():
        require(count == 1, f'{count} rules are named "{name}"; each needs its own name')
    for name in lists:
        require(
            name.isascii() and name.isidentifier(),
            f'the list name "{name}" must be letters, digits and "_", and not start with a digit',
        )
