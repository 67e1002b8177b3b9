"""Adds the features that combine several columns to an inferred config."""

from collections.abc import Collection

from streamlogit.config.model import MAX_FIELDS
from streamlogit.offline.schema_inference.derived_fields import propose_time_difference
from streamlogit.offline.schema_inference.inferred_config import InferredConfig
from streamlogit.offline.schema_inference.relations import propose_links, propose_location
from streamlogit.offline.schema_inference.sample import SampledColumn


def add_time_differences(
    config: InferredConfig,
    columns: list[SampledColumn],
    time: SampledColumn,
    reserved_names: Collection[str],
) -> None:
    """Replace each of `columns` that holds times by its distance from `time`, in `config`."""
    for column in columns:
        field = propose_time_difference(column, time)
        if not field or field.name in reserved_names or field.name in config.derived:
            continue
        if sum(map(len, config.features.values())) >= MAX_FIELDS:
            return
        config.features = {
            kind: remaining
            for kind, names in config.features.items()
            if (remaining := [name for name in names if name != column.name])
        }
        config.features.setdefault("numbers", []).append(field.name)
        config.derived[field.name] = field.expression
        config.excluded.pop(column.name, None)
        if column.error_count:
            config.columns_with_errors.append(column.name)


def add_relations(config: InferredConfig, columns: list[SampledColumn]) -> None:
    """Add to `config` the links and the location among its features, which are in `columns`."""
    entities = [column for column in columns if column.name in config.features.get("entities", ())]
    numbers = [column for column in columns if column.name in config.features.get("numbers", ())]
    config.links = propose_links(entities)
    config.location = propose_location(numbers, entities)
