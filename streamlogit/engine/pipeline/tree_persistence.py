"""Converts the trees and their samples to named arrays and back. Inputs are matched by name."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.engine.features.row_converter import match_values
from streamlogit.engine.model.tree_sample import SampleEntry, TreeSample, thin_sample
from streamlogit.engine.model.trees import EnsembleHeader, TreeEnsemble, TreeNode
from streamlogit.engine.pipeline import array_names
from streamlogit.jit.structs import (
    CopyFunction,
    export_array,
    export_struct,
    import_struct,
)

type NamedArrays = dict[str, NDArray[Any]]


def export_sample(sample: TreeSample, name: str, copy: CopyFunction) -> NamedArrays:
    rows = slice(sample.header.row_count)
    return {
        f"{name}.{array_names.SAMPLE_HEADER}": export_struct(sample.header),
        f"{name}.{array_names.SAMPLE_ENTRIES}": export_array(copy(sample.entries[rows])),
        f"{name}.{array_names.SAMPLE_VALUES}": copy(sample.values[rows])
        if sample.values.size
        else sample.values,
    }


def import_sample(
    sample: TreeSample, name: str, arrays: NamedArrays, stored: Settings, settings: Settings
) -> None:
    """Fill the empty `sample` from the one called `name` in `arrays`, if there is one."""
    values = arrays.get(f"{name}.{array_names.SAMPLE_VALUES}", np.zeros(0))
    if not (len(sample.entries) and len(values)):
        return
    import_struct(sample.header, arrays[f"{name}.{array_names.SAMPLE_HEADER}"])
    entries = SampleEntry.import_array(arrays[f"{name}.{array_names.SAMPLE_ENTRIES}"].copy())
    columns = match_values(settings, stored)[: sample.values.shape[1]]
    loaded = TreeSample(sample.header, entries, np.where(columns < 0, np.nan, values[:, columns]))
    while sample.header.row_count > len(sample.entries):
        thin_sample(loaded)
    rows = slice(sample.header.row_count)
    sample.entries[rows], sample.values[rows] = loaded.entries[rows], loaded.values[rows]


def import_trees(
    trees: TreeEnsemble, arrays: NamedArrays, stored: Settings, settings: Settings
) -> None:
    """Set `trees` from `arrays`. Trees that read a field which `settings` lacks are dropped."""
    import_struct(
        trees.header, arrays.get(array_names.TREE_HEADER, export_struct(EnsembleHeader.create()))
    )
    if not trees.header.tree_count:
        return
    nodes = TreeNode.import_array(arrays[array_names.TREE_NODES].copy())[: trees.header.tree_count]
    is_split = nodes["value_index"] >= 0
    value_indexes = match_values(stored, settings)[nodes["value_index"][is_split]]
    if len(nodes) > len(trees.nodes) or (value_indexes < 0).any():
        trees.header.tree_count = 0
        return
    nodes["value_index"][is_split] = value_indexes
    trees.nodes[: len(nodes)] = nodes
