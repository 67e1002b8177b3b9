"""Detects amounts in several currencies."""

from streamlogit.offline.files.number_parser import CURRENCY_SYMBOL
from streamlogit.offline.schema_inference.sample import SampledColumn

COMMON_CODES = (
    "usd eur gbp jpy cny inr idr brl cad aud chf mxn krw sek nok dkk pln czk huf try zar sgd hkd"
    " nzd thb vnd php myr ngn aed sar rub ars cop clp"
)
CURRENCY_WORDS = "currency ccy curr cur devise moneda valuta währung"
CONVERTED_WORDS = f"{COMMON_CODES} base converted normalized normalised"
MAX_CURRENCY_COUNT = 200


def find_currency(columns: list[SampledColumn]) -> SampledColumn | None:
    """Return the one of `columns` that names several currencies, if any does."""
    code_pattern = f"(?i)^({'|'.join(COMMON_CODES.split())})$"
    for column in columns:
        if not 2 <= len(column.distinct_values) <= MAX_CURRENCY_COUNT:
            continue
        is_named = column.has_name_word(CURRENCY_WORDS) and column.numbers is None
        is_iso_number = (
            column.has_name_word("currency") and column.compute_match_fraction(r"^\d{3}$") > 0.5
        )
        if is_named or is_iso_number or column.compute_match_fraction(code_pattern) > 0.5:
            values = {value.casefold() for value in column.distinct_values.to_pylist()}
            if len(values - {"true", "false", "yes", "no", "y", "n"}) > 1:
                return column
    return None


def has_mixed_symbols(amount: SampledColumn) -> bool:
    return len(set(CURRENCY_SYMBOL.findall("".join(amount.distinct_values.to_pylist())))) > 1
