"""Infers the classes of the label column."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamlogit.config.model import MAX_CLASSES
from streamlogit.engine.batch import NO_LABEL
from streamlogit.errors import InputError
from streamlogit.offline.files.cleaning import DECIMAL_LABEL_PATTERN, FieldMapping, read_clean_rows
from streamlogit.offline.files.columns import cast_to_string, map_distinct_values
from streamlogit.offline.files.number_parser import MISSING_MARKERS
from streamlogit.offline.files.source import FileSource
from streamlogit.offline.schema_inference.sample import SampledColumn
from streamlogit.serde.parsing.coercion_fallback import MISSING_WORDS
from streamlogit.serde.parsing.label_vocabulary import BINARY_LABELS, POSITIVE_WORDS

FLAG_CLASS_WORDS = {*POSITIVE_WORDS, "phishing", "scam", "malware", "abuse", "bad", "foe", "attack"}
UNDECIDED_WORDS = {"unknown", "pending", "unlabelled", "unlabeled", "undecided", "tbd", "-", "?"}
# Other values are invalid labels, and not classes, below both of these limits.
MAX_INVALID_FRACTION = 0.02  # of all labels
MAX_INVALID_RATIO = 0.2  # to the smaller of the two main classes


@dataclass
class InferredClasses:
    counts: dict[str, int] = field(default_factory=dict)  # of the valid labels, in the whole file
    names: list[str] = field(default_factory=list)  # empty for a binary model
    flag_names: list[str] = field(default_factory=list)
    invalid_labels: list[str] = field(default_factory=list)

    def encode_labels(self, column: pa.Array) -> NDArray[np.intp]:
        """Return the class index of each label in `column`, or NO_LABEL."""
        indexes = {name.casefold(): index for index, name in enumerate(self.names)} or BINARY_LABELS
        labels = map_distinct_values(
            cast_to_string(column).fill_null(""),
            lambda value: indexes.get(_normalize_label(value).casefold(), NO_LABEL),
        )
        return labels.astype(np.intp)

    def find_positives(self, labels: NDArray[np.intp]) -> NDArray[np.bool_]:
        return np.isin(labels, list(map(self.names.index, self.flag_names)) if self.names else [1])

    def compute_positive_rate(self) -> float:
        """Return the fraction of the whole file's labels that should be flagged."""
        is_positive = self.find_positives(
            self.encode_labels(pa.array(list(self.counts), pa.string()))
        )
        counts = np.array(list(self.counts.values()))
        return float(counts[is_positive].sum() / max(counts.sum(), 1))


def infer_classes(source: FileSource, label: SampledColumn) -> InferredClasses:
    """Infer the classes from all values of `label` in `source`, which may be sorted by them."""
    counts = _count_labels(source, label.name)
    invalid = _find_invalid_labels(counts)
    valid = {name: count for name, count in counts.items() if name not in invalid}
    if len(valid) > MAX_CLASSES:
        raise InputError(f'{source.path}: "{label.name}" has more than {MAX_CLASSES} classes')
    if all(name.casefold() in BINARY_LABELS for name in valid):
        return InferredClasses(
            valid, invalid_labels=[n for n in invalid if n not in MISSING_MARKERS]
        )
    if len(valid) == 1:
        raise InputError(f'{source.path}: every label in "{label.name}" is "{min(valid)}"')
    names = sorted(valid, key=lambda name: (len(name) * name.isdigit(), name))
    flag_names = [name for name in names if name.casefold() in FLAG_CLASS_WORDS]
    if len(names) == 2:
        flag_names = flag_names[:1] or [min(valid, key=valid.__getitem__)]
    elif any(name.isdigit() and int(name) > 1 for name in names):  # 1 is only a class number
        flag_names = [name for name in flag_names if not name.isdigit()]
    return InferredClasses(valid, names, flag_names, invalid)


def _normalize_label(value: str) -> str:
    return re.sub(r"^(-?\d+)\.0$", r"\1", re.sub(DECIMAL_LABEL_PATTERN, r"\1", value.strip()))


def _count_labels(source: FileSource, name: str) -> Counter[str]:
    """Count the labels in column `name` of `source`, stopping once there are far too many."""
    counts: Counter[str] = Counter()
    canonical_names: dict[str, str] = {}
    for batch, _ in read_clean_rows(source, {name: FieldMapping(name, "string")}):
        for pair in cast_to_string(batch[name]).drop_null().value_counts().to_pylist():
            label = _normalize_label(pair["values"])
            if label and label.casefold() not in MISSING_WORDS:
                counts[canonical_names.setdefault(label.casefold(), label)] += pair["counts"]
        if len(counts) > 10 * MAX_CLASSES:
            break
    return counts


def _find_invalid_labels(counts: Counter[str]) -> list[str]:
    """Return the values in `counts` that mark no class: placeholders, and rare ones beside two."""
    binary = Counter[int]()
    for name, count in counts.items():
        if name.casefold() in BINARY_LABELS:
            binary[BINARY_LABELS[name.casefold()]] += count
    if len(binary) == 2:
        main_counts = list(binary.values())
        others = [name for name in counts if name.casefold() not in BINARY_LABELS]
        placeholders = [name for name in others if name.casefold() in UNDECIDED_WORDS]
    else:
        main_counts = [count for _, count in counts.most_common(2)]
        others, placeholders = [name for name, _ in counts.most_common()[2:]], []
    others = [name for name in others if name not in placeholders]
    limit = min(
        MAX_INVALID_FRACTION * counts.total(), MAX_INVALID_RATIO * min(main_counts, default=0)
    )
    is_rare = sum(counts[name] for name in others) <= max(limit, counts.total() >= 50)
    if is_rare and FLAG_CLASS_WORDS.isdisjoint(map(str.casefold, others)):
        return placeholders + others
    return placeholders
