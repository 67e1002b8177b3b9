"""Parses the expressions of a config: `events.filter` and `features.derived`."""

import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

from streamlogit.config.model import EventsConfig, FeaturesConfig
from streamlogit.config.section import require
from streamlogit.expressions.parser import Scope
from streamlogit.expressions.tree import Aggregate, Coercion, Field, Node, Type, iterate_fields


class EventExpressions(NamedTuple):
    filter: Node | None
    derived: Mapping[str, Node]

    def list_operands(
        self, names: Collection[str | None], other_trees: Collection[Node] = ()
    ) -> dict[str, set[Coercion]]:
        """Return the fields read by the filter, the derived `names` and `other_trees`."""
        trees = [self.filter, *(tree for name, tree in self.derived.items() if name in names)]
        trees += other_trees
        operands: dict[str, set[Coercion]] = {}
        for field in (field for tree in trees if tree for field in iterate_fields(tree)):
            operands.setdefault(field.name, set()).add(_get_coercion(field))
        return operands


def create_scope(
    events: EventsConfig,
    features: FeaturesConfig,
    variables: Mapping[str, Type] = frozendict(),
    list_names: Collection[str] | None = None,
) -> Scope:
    """Return the scope with the derived fields of `features`, `variables` and `list_names`."""
    roles = (
        (Type.STRING, (events.id, *features.categories, *features.entities, *features.text)),
        (Type.NUMBER, (events.amount, *features.number_columns)),
        (Type.TIME, (events.time,)),
    )
    hints = {name: field_type for field_type, names in roles for name in names if name}
    return Scope(hints, features.derived, variables, list_names)


@functools.lru_cache(maxsize=16)
def parse_event_expressions(events: EventsConfig, features: FeaturesConfig) -> EventExpressions:
    """Parse and check the expressions of `events` and `features`. Raise `ValueError` if invalid."""
    scope = create_scope(events, features)
    derived = {name: scope.parse_definition(name) for name in features.derived}
    require(features.email not in derived, f'features.email, "{features.email}", cannot be derived')
    for name in derived.keys() & {*features.fields, events.amount}:
        require(
            all(field.name != events.label for field in iterate_fields(derived[name])),
            f'features.derived.{name} is a feature, so it cannot read the label, "{events.label}"',
        )
    if events.filter is None:
        return EventExpressions(None, derived)
    return EventExpressions(scope.parse_condition(events.filter, "events.filter"), derived)


def _get_coercion(field: Field | Aggregate) -> Coercion:
    return (field.coercion if isinstance(field, Field) else None) or Coercion.IS_LIST
