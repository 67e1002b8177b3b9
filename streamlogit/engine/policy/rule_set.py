"""An engine's rules, lists and hit counts: all that operators change besides the threshold."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.config.rules import ListsConfig
from streamlogit.engine.policy.key_list import KeyList
from streamlogit.engine.policy.rules import compile_rules
from streamlogit.errors import InputError

# The names of stored arrays. A list's are "lists.<name>.<field of KeyList>".
RULE_NAMES_ARRAY, HIT_COUNTS_ARRAY, LISTS_PREFIX = "rule_names", "rule_hits", "lists"
MAX_NAME_COUNT = np.iinfo(np.int16).max


class RuleSet:
    """The rules and lists of `settings`. `program` is replaced by every change."""

    def __init__(self, settings: Settings) -> None:
        # Stored events refer to rules by their index here, so names are only appended.
        self.names: tuple[str, ...] = ()
        self._lists: dict[str, KeyList] = {}
        self._configured_lists: ListsConfig = frozendict()
        self._hit_counts = np.zeros(0, np.int64)
        self.apply_settings(settings)

    def apply_settings(self, settings: Settings) -> None:
        """Compile the rules of `settings`, and apply the changes in its lists' initial members."""
        names = tuple(dict.fromkeys([*self.names, *(rule.name for rule in settings.rules)]))
        if len(names) > MAX_NAME_COUNT:
            raise InputError(
                f"rules have had {len(names):,} names; the limit is {MAX_NAME_COUNT:,}"
            )
        program, lists = compile_rules(settings, names), {}
        for name, keys in settings.lists.items():
            old, new = (set(map(str, k)) for k in (self._configured_lists.get(name, ()), keys))
            members = self._lists.get(name) or KeyList.from_keys(())
            lists[name] = _edit_members(members, sorted(new - old), sorted(old - new))
        program.hit_counts[: len(self._hit_counts)] = self._hit_counts
        self.names, self._hit_counts = names, program.hit_counts
        self._lists, self._configured_lists = lists, settings.lists
        self.program = program
        self._update_members()

    def edit_list(self, name: str, added: Sequence[str], removed: Sequence[str]) -> None:
        self._lists[name] = _edit_members(self.get_list(name), added, removed)
        self._update_members()

    def get_list(self, name: str) -> KeyList:
        if name not in self._lists:
            raise InputError(f'unknown list "{name}"; [lists] defines {sorted(self._lists)}')
        return self._lists[name]

    def get_hit_counts(self) -> dict[str, int]:
        """Return how many events each current rule has decided."""
        return {self.names[i]: int(self._hit_counts[i]) for i in self.program.name_indexes.tolist()}

    def get_list_sizes(self) -> dict[str, int]:
        return {name: len(members.hashes) for name, members in self._lists.items()}

    def export_arrays(self) -> dict[str, NDArray[Any]]:
        arrays: dict[str, NDArray[Any]] = {
            RULE_NAMES_ARRAY: np.frombuffer(msgspec.json.encode(self.names), np.uint8),
            HIT_COUNTS_ARRAY: self._hit_counts.copy(),
        }
        for name, members in self._lists.items():
            arrays |= {f"{LISTS_PREFIX}.{name}.{k}": v for k, v in members._asdict().items()}
        return arrays

    def import_arrays(
        self, arrays: Mapping[str, NDArray[Any]], stored: Settings, settings: Settings
    ) -> None:
        """Load `arrays`, exported under the settings `stored`, and then apply `settings`."""
        if RULE_NAMES_ARRAY not in arrays:
            return
        self.names = tuple(msgspec.json.decode(arrays[RULE_NAMES_ARRAY].tobytes()))
        self._hit_counts, self._configured_lists = arrays[HIT_COUNTS_ARRAY], stored.lists
        self._lists = {
            name: KeyList._make(
                arrays[f"{LISTS_PREFIX}.{name}.{k}"].copy() for k in KeyList._fields
            )
            for name in stored.lists
        }
        self.apply_settings(settings)

    def _update_members(self) -> None:
        hashes = [np.zeros(0, np.int64), *(members.hashes for members in self._lists.values())]
        self.program = self.program._replace(
            member_hashes=np.concatenate(hashes), list_starts=np.cumsum(list(map(len, hashes)))
        )


def _edit_members(members: KeyList, added: Sequence[str], removed: Sequence[str]) -> KeyList:
    return members.remove_keys(KeyList.from_keys(removed)).add_keys(KeyList.from_keys(added))
