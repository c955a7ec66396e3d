"""SQL that casts a key column to its key type, and the stored keys as literals of that type."""

import datetime
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count

from sqlglot import exp

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.interop.exports.dialects import Dialect
from streamscale.interop.exports.keys import MAX_FLOAT64_DIGITS, list_number_forms
from streamscale.interop.exports.scope import build_unsupported_error
from streamscale.interop.exports.sql_nodes import (
    Node,
    build_binary,
    build_call,
    build_case,
    build_is_null,
)
from streamscale.model.groups import Key, KeyType
from streamscale.model.keys import (
    canonicalize_distinct_keys,
    get_lookup_type,
    infer_key_type,
    parse_key,
)

type Literals = tuple[float | str, ...]

_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)
_IS_NOT_FLOAT_TEXT = (
    "NOT (:x LIKE '%.0' OR LOWER(:x) LIKE '%.%e%' OR LOWER(:x) LIKE '%e-%'"
    " OR LOWER(:x) LIKE '%e+%' OR LOWER(:x) IN ('-0', 'nan'))"
)


@fast_dataclass
class KeyMatch:
    """A row has a key if its `operands` equal one of the key's tuples of `literals`.

    Null is replaced by an unused value, since few databases can hash a join in which nulls match.
    """

    operands: tuple[Node, ...]
    literals: Mapping[Key, Sequence[Literals]]
    exact_text: Node | None = None
    """The row's text where it must also equal the stored key, and null elsewhere."""


def build_key_match(
    name: str, column: Node, stored_type: KeyType, keys: Collection[Key], dialect: Dialect
) -> KeyMatch:
    """Return the comparison of `column` with the distinct stored `keys`."""
    key_type = get_lookup_type(stored_type, keys)
    is_textual = key_type <= KeyType.NUMERIC_TEXT
    if is_textual:
        key_type = infer_key_type(keys, KeyType.NUMBER)  # the table may hold typed values
    canonical_keys = canonicalize_distinct_keys(keys, stored_type, key_type)
    typed_match = _match_typed(column, key_type, canonical_keys, dialect)
    if typed_match is None and key_type >= KeyType.TIMESTAMP and not is_textual:
        feature = f"groups by {name!r}, as the text of such a time depends on the session"
        raise build_unsupported_error(
            dialect.title, feature, "group by a date or a number, or export to polars"
        )
    text = dialect.fill_template(dialect.to_text, column)
    if typed_match is None:
        if stored_type is KeyType.DATE:
            text = _remove_midnight(text, dialect)
        return _match_text(text, {key: key for key in keys}, dialect)
    if not is_textual:
        return typed_match

    # Two texts are one group only if they are equal, even if they are the same number.
    is_exact = dialect.fill_template(dialect.is_text, column)
    if stored_type is KeyType.NUMERIC_TEXT:
        is_exact = build_binary(exp.And, is_exact, dialect.fill_template(_IS_NOT_FLOAT_TEXT, text))
    return replace(typed_match, exact_text=build_case(is_exact, text, exp.Null()))


def _match_typed(
    column: Node, key_type: KeyType, canonical_keys: Mapping[Key, Key], dialect: Dialect
) -> KeyMatch | None:
    """Return None if `dialect` cannot cast to `key_type`, or a key is not of that type."""
    texts = [text for text in canonical_keys.values() if text is not None]
    if any(parse_key(text, key_type) != text for text in texts):
        return None
    if len(canonical_keys) - len(texts) > (None in canonical_keys):
        return None  # a text such as "nan" is a group of its own, which is not null
    if key_type in (KeyType.NUMBER, KeyType.FLOAT32):
        return _match_numbers(column, key_type, canonical_keys, dialect)
    if key_type in (KeyType.DATE, KeyType.TIMESTAMP) and dialect.to_epoch_microseconds:
        return _match_timestamps(column, dialect.to_epoch_microseconds, canonical_keys, dialect)
    if key_type is KeyType.DATE:
        text = _remove_midnight(dialect.fill_template(dialect.to_text, column), dialect)
        return _match_text(text, canonical_keys, dialect)
    if key_type is KeyType.BOOLEAN:
        text = build_call("LOWER", dialect.fill_template(dialect.to_text, column))
        for digit, word in (("1", "true"), ("0", "false")):
            text = build_call(
                "REPLACE", text, dialect.build_literal(digit), dialect.build_literal(word)
            )
        return _match_text(text, canonical_keys, dialect)
    return None


def _match_text(text: Node, texts: Mapping[Key, Key], dialect: Dialect) -> KeyMatch:
    candidates = (f"<null key {index}>" for index in count())
    null_text = next(candidate for candidate in candidates if candidate not in texts)
    literals = {key: [(null_text if value is None else value,)] for key, value in texts.items()}
    return KeyMatch((build_call("COALESCE", text, dialect.build_literal(null_text)),), literals)


def _match_numbers(
    column: Node, key_type: KeyType, canonical_keys: Mapping[Key, Key], dialect: Dialect
) -> KeyMatch:
    literals: dict[Key, list[Literals]] = {}
    used_forms = set()
    for key, text in canonical_keys.items():
        forms = [] if text is None else list_number_forms(text, key_type)
        literals[key] = [form for form in forms if form not in used_forms]
        used_forms.update(forms)
    null_number = _find_unused_number({number for number, _ in used_forms})
    if None in literals:
        literals[None] = [(null_number, "")]

    number = _replace_missing(
        dialect.fill_template(dialect.to_number, column), column, null_number, dialect
    )
    text = dialect.fill_template(dialect.to_text, column)
    digits = dialect.fill_template(dialect.significant_digits, text)
    is_long = dialect.fill_template(f"LENGTH(:x) > {MAX_FLOAT64_DIGITS}", digits)
    is_long = build_binary(exp.And, is_long, dialect.fill_template(dialect.is_exact_number, column))
    return KeyMatch((number, build_case(is_long, digits, dialect.build_literal(""))), literals)


def _match_timestamps(
    column: Node, template: str, canonical_keys: Mapping[Key, Key], dialect: Dialect
) -> KeyMatch | None:
    """Return None unless microseconds in float64 distinguish all keys."""
    numbers = {}
    for key, text in canonical_keys.items():
        if text is None:
            continue
        if len(text.partition(".")[2]) > 6:
            return None
        numbers[key] = float((datetime.datetime.fromisoformat(text) - _EPOCH) // _MICROSECOND)
    used_numbers = set(numbers.values())
    if len(used_numbers) < len(numbers):
        return None
    null_number = _find_unused_number(used_numbers)
    literals = {key: [(numbers.get(key, null_number),)] for key in canonical_keys}
    microseconds = dialect.fill_template(template, column)
    return KeyMatch((_replace_missing(microseconds, column, null_number, dialect),), literals)


def _remove_midnight(text: Node, dialect: Dialect) -> Node:
    return build_call(
        "REPLACE", text, dialect.build_literal(" 00:00:00"), dialect.build_literal("")
    )


def _find_unused_number(used_numbers: Collection[float]) -> float:
    number = -1e300
    while number in used_numbers:
        number = math.nextafter(number, 0)
    return number


def _replace_missing(number: Node, column: Node, null_number: float, dialect: Dialect) -> Node:
    is_missing = build_binary(
        exp.Or, build_is_null(column), dialect.fill_template(dialect.is_nan, number)
    )
    return build_case(is_missing, dialect.build_literal(null_number), number)
