import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamlogit.engine.batch import MAX_TEXT_BYTES, BinaryArray
from streamlogit.serde.text import normalize_text, normalize_texts, normalize_utf8


def shift_alphabet(text, first_code_point):
    return "".join(chr(first_code_point + ord(letter) - ord("a")) for letter in text)


@pytest.mark.parametrize(
    "obfuscated",
    [
        "FrEe",
        shift_alphabet("free", 0xFF21),  # full-width capitals
        shift_alphabet("free", 0x1D41A),  # mathematical bold
        "f\u200br\u200ce\u200d\ufeffe",
        "fr\xadee",
        "f\u202er\u2060e\U000e0041e\ufe0f",
        "fr\0ee",
        " \t\xa0free\u3000\r\n",
    ],
)
def test_obfuscated_word_is_normalized(obfuscated):
    assert normalize_text(obfuscated) == b"free"


def test_other_scripts_are_kept_and_folded():
    assert normalize_text("免费 ПРИЗ Straße ｶﾞ e\u200b\u0301").decode() == "免费 приз strasse ガ é"


@pytest.mark.parametrize("padding", [" ", "\n", "\u200b", "\xa0\u200c", "\u2800"])
def test_padding_does_not_count_toward_the_limit(padding):
    assert normalize_text(f"a {padding * 100_000}prize") == b"a prize"


@pytest.mark.parametrize("letter", ["a", "é", "免", "\U0001d41a", "\ufdfa"])
def test_truncation_is_at_a_character_boundary(letter):
    text = normalize_text("x" + letter * 50_000)
    assert MAX_TEXT_BYTES - 4 < len(text) <= MAX_TEXT_BYTES
    assert text.decode().startswith("x")


@given(st.text(st.characters(categories=["Lu", "Ll", "N", "P", "Sm", "Zs"])))
def test_normalization_matches_unicodedata(text):
    expected = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    assert normalize_text(text).decode() == expected


@pytest.mark.parametrize("prefix", ["x", "\u1100", "\u304b", "\u0b47"])
def test_every_character_matches_unicodedata_or_is_dropped(prefix):
    dropped_count = 0
    for code_point in (*range(0xD800), *range(0xE000, 0x20000)):
        text = f"{prefix}{chr(code_point)}x"
        expected = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
        if (actual := normalize_text(text).decode()) != expected:
            assert actual in (f"{prefix}x", f"{prefix} x")
            dropped_count += 1
    assert dropped_count < 150


@given(st.lists(st.binary() | st.text().map(str.encode), min_size=6, max_size=6))
def test_array_normalization_matches_scalar_normalization(texts):
    values = normalize_texts(BinaryArray.from_values(texts, 3, 2))
    actual = [values.get_value(row, column).decode() for row in range(3) for column in range(2)]
    assert actual == [normalize_utf8(text).decode() for text in texts]


def test_array_stores_only_truncated_values():
    values = normalize_texts(BinaryArray.from_values([b"A" * 50_000, "É".encode() * 50_000], 2, 1))
    assert len(values.data) == 2 * MAX_TEXT_BYTES


@pytest.mark.parametrize("shape", [(0, 2), (2, 0)])
def test_empty_array_keeps_its_shape(shape):
    assert normalize_texts(BinaryArray.from_values([], *shape)).starts.shape == shape
