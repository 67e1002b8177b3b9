"""Folding of look-alike letters in mixed-script words, by Unicode's confusables data (UTS #39).

A word that mixes Latin with another cased script is rewritten in whichever of the two can represent
all of it. If both can, as with "copy", the preceding word decides. Text with no mixed-script word,
such as ordinary Russian or Greek, is never changed.
"""

import functools
import re
import unicodedata
from typing import NamedTuple

lazy from confusable_homoglyphs import confusables

MAX_WORD_COUNT = 30_000
LATIN = "LATIN"
SCRIPTS = ("CYRILLIC", "GREEK", "ARMENIAN", "CHEROKEE", "COPTIC")

_FOREIGN = "\u0370-\u058f\u13a0-\u13ff\u2c80-\u2cff\uab70-\uabbf"
_INVISIBLE = "\xad\u200b-\u200f\u2060-\u2064\ufeff"
# The first bytes of their UTF-8. A search for one byte is much faster than a regular expression.
_FOREIGN_PREFIXES = (*map(int.to_bytes, (*range(0xCD, 0xD7), 0xE1, 0xEA)), b"\xe2\xb2", b"\xe2\xb3")
_SCRIPT_CHANGE = re.compile(
    f"[A-Za-z][{_INVISIBLE}]*+[{_FOREIGN}]|[{_FOREIGN}][{_INVISIBLE}]*+[A-Za-z]"
)
_WORD = re.compile(f"[A-Za-z{_FOREIGN}][A-Za-z{_FOREIGN}{_INVISIBLE}]*")
_LATIN_LETTER, _FOREIGN_LETTER = re.compile("[A-Za-z]"), re.compile(f"[{_FOREIGN}]")


class _Tables(NamedTuple):
    to_latin: dict[int, str]
    from_latin: dict[str, dict[int, str]]  # by script


def fold_confusables(text: bytes) -> bytes:
    """Rewrite each mixed-script word of the UTF-8 `text` in one script. Case is significant."""
    if text.isascii() or not any(prefix in text for prefix in _FOREIGN_PREFIXES):
        return text
    decoded = text.decode(errors="replace")
    if not _SCRIPT_CHANGE.search(decoded):
        return text
    context_script = LATIN

    def replace_word(match: re.Match[str]) -> str:
        nonlocal context_script
        word, context_script = _fold_word(match[0], context_script)
        return word

    return _WORD.sub(replace_word, decoded, MAX_WORD_COUNT).encode()


def _fold_word(word: str, context_script: str) -> tuple[str, str]:
    """Return `word` in a single script, preferring `context_script`, and the next context."""
    foreign_letter = _FOREIGN_LETTER.search(word)
    if foreign_letter is None:
        return word, LATIN
    tables, script = _build_tables(), _get_script(foreign_letter[0])
    latin = word.translate(tables.to_latin)
    foreign = word.translate(tables.from_latin.get(script, {}))
    can_be_latin = not _FOREIGN_LETTER.search(latin)
    can_be_foreign = not _LATIN_LETTER.search(foreign)
    if can_be_latin and (context_script == LATIN or not can_be_foreign):
        return latin, LATIN
    return foreign if can_be_foreign else word, script


def _get_script(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]


@functools.cache
def _build_tables() -> _Tables:
    tables = _Tables({}, {script: {} for script in SCRIPTS})
    for letter, homoglyphs in sorted(confusables.confusables_data.items()):
        if len(letter) != 1 or not letter.isalpha() or _get_script(letter) not in SCRIPTS:
            continue
        for latin in (homoglyph["c"] for homoglyph in homoglyphs):
            if _LATIN_LETTER.fullmatch(latin):
                # The data maps every vertical stroke to "l".
                latin = "I" if latin == "l" and letter.isupper() else latin
                tables.to_latin[ord(letter)] = latin
                tables.from_latin[_get_script(letter)].setdefault(ord(latin), letter)
    # Most lowercase Cyrillic letters are small capitals, which the data does not map to ASCII.
    for letter in tables.from_latin["CYRILLIC"].values():
        tables.to_latin.setdefault(ord(letter.lower()), tables.to_latin[ord(letter)].lower())
    return tables
