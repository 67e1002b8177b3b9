"""The accepted representations of labels and actions."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from streamlogit.engine.batch import ACTIONS
from streamlogit.jit.decorators import kernel
from streamlogit.serde.parsing.roles import Role
from streamlogit.serde.parsing.scalars import hash_ignoring_case
from streamlogit.serde.parsing.values import BOOLEAN, INTEGER, TEXT, Bytes

NEGATIVE_WORDS = ("0", "false", "f", "no", "n", "ham", "legit", "legitimate", "genuine", "negative")
POSITIVE_WORDS = (
    "1",
    "true",
    "t",
    "yes",
    "y",
    "spam",
    "fraud",
    "fraudulent",
    "chargeback",
    "positive",
)
BINARY_LABELS = dict.fromkeys(NEGATIVE_WORDS, 0) | dict.fromkeys(POSITIVE_WORDS, 1)

_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")


class Vocabulary:
    """The labels of a model with `classes`, or of a binary model if it is empty, and the actions.

    `codes` maps each role's casefolded words to their codes. `table` is the same for kernels: a
    row is a role, a kind, a payload and the code. The payload of text is its hash.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        labels = {name.casefold(): code for code, name in enumerate(classes)} or BINARY_LABELS
        floats = {f"{word}.0": labels[word] for word in filter(_INTEGER_PATTERN.fullmatch, labels)}
        self.codes = {
            Role.LABEL: floats | labels,
            Role.ACTION: {action: code for code, action in enumerate(ACTIONS)},
        }
        self.descriptions = {
            Role.LABEL: "one of the classes"
            if classes
            else "0 or 1, false or true, or a word such as fraud",
            Role.ACTION: '"allow", "review" or "block"',
        }
        rows = [
            (role, kind, payload, code)
            for role, codes in self.codes.items()
            for word, code in codes.items()
            for kind, payload in _iterate_representations(word)
        ]
        # The kernel searches linearly, and integers and booleans are the most common labels.
        self.table = np.array(sorted(rows, key=lambda row: row[1]), np.int64)


def _iterate_representations(word: str) -> Iterator[tuple[int, int]]:
    """Yield the kind and payload of each value that is equivalent to `word`."""
    yield TEXT, _hash_word(np.frombuffer(word.encode(), np.uint8))
    if _INTEGER_PATTERN.fullmatch(word):
        yield INTEGER, int(word)
    if word in ("false", "true"):
        yield BOOLEAN, word == "true"


@kernel
def _hash_word(word: Bytes) -> int:
    return hash_ignoring_case(word, 0, len(word))
