"""Polars expressions that cast a key column to its key type and look it up in the stored keys."""

from collections.abc import Collection, Sequence
from functools import partial, reduce

import polars as pl
from polars import selectors

from streamscale.interop.exports.keys import MAX_FLOAT64_DIGITS, list_number_forms
from streamscale.model.groups import Key, KeyType
from streamscale.model.keys import (
    FORMATTED_NUMBER,
    NULL_TEXTS,
    canonicalize_distinct_keys,
    get_lookup_type,
    parse_key,
)

_TIMESTAMP_FORMATS = ("%F %T%.f%#z", "%F %T%.f", "%F %R%#z", "%F %R", "%F")
_NUMERIC_TYPES = (KeyType.NUMERIC_TEXT, KeyType.NUMBER, KeyType.FLOAT32)
_SELECTORS = {
    KeyType.FLOAT32: selectors.by_dtype(pl.Float32),
    KeyType.NUMBER: selectors.numeric(),
    KeyType.BOOLEAN: selectors.boolean(),
    KeyType.DATE: selectors.date(),
    KeyType.TIMESTAMP: selectors.datetime(),
    KeyType.TIME: selectors.time(),
    KeyType.MILLISECONDS: selectors.duration("ms"),
    KeyType.MICROSECONDS: selectors.duration("us"),
    KeyType.NANOSECONDS: selectors.duration("ns"),
    KeyType.TEXT: selectors.all(),
}


def look_up_key(name: str, stored_type: KeyType, keys: Sequence[Key]) -> pl.Expr:
    """Return the stored key that equals the value in column `name`, or else the value as text.

    An expression cannot branch on a column's type, so there is one selector for each type, and
    only the one that matches the column selects anything.
    """
    distinct_keys = dict.fromkeys(keys)
    lookup_type = get_lookup_type(stored_type, distinct_keys)
    column = selectors.by_name(name)
    lookups = []
    for column_type, selector in _SELECTORS.items():
        key_type = max(lookup_type, column_type)
        text = _cast_to_text((column & selector).as_expr(), column_type, key_type)
        lookups.append(_look_up_text(text, distinct_keys, stored_type, key_type))
        column -= selector
    return pl.coalesce(lookups)


def _cast_to_text(value: pl.Expr, column_type: KeyType, key_type: KeyType) -> pl.Expr:
    if column_type is KeyType.TIMESTAMP:
        return value.dt.convert_time_zone("UTC").dt.to_string("%F %T%.f")
    if column_type is KeyType.TIME:
        return value.dt.to_string("%T%.f")
    if column_type >= KeyType.SECONDS:
        value = value.cast(pl.Int64) * 1000 ** (key_type - column_type)
    return value.cast(pl.String)


def _look_up_text(
    text: pl.Expr, keys: Collection[Key], stored_type: KeyType, key_type: KeyType
) -> pl.Expr:
    if key_type is KeyType.TEXT:
        return text
    canonical_keys = canonicalize_distinct_keys(keys, stored_type, key_type)
    stored_keys = {canonical_key: key for key, canonical_key in canonical_keys.items()}
    null_key = pl.lit(stored_keys.pop(None, None), pl.String)
    literals = _build_literals({str(text): key for text, key in stored_keys.items()}, key_type)
    stored_key = _cast_text(text, key_type).replace_strict(
        literals["value"], literals["key"], default=text, return_dtype=pl.String
    )
    is_null = text.str.to_lowercase().is_in(NULL_TEXTS).fill_null(True)
    return pl.when(is_null).then(null_key).otherwise(stored_key)


def _build_literals(stored_keys: dict[str, Key], key_type: KeyType) -> pl.DataFrame:
    """Return a row for each `value` that `_cast_text` can give for a stored `key`."""
    rows: list[tuple[object, ...]] = []
    if key_type in _NUMERIC_TYPES:
        for text, key in stored_keys.items():
            rows += [(key, *form) for form in list_number_forms(text, key_type)]
        schema = {"key": pl.String, "number": pl.Float64, "digits": pl.String}
        value = _join_number(pl.col("number"), pl.col("digits"))
    else:
        for text, key in stored_keys.items():
            if key_type >= KeyType.SECONDS or parse_key(text, key_type) == text:
                rows.append((key, text))
        schema = {"key": pl.String, "text": pl.String}
        value = _cast_text(pl.col("text"), key_type)
    literals = pl.DataFrame(rows, schema, orient="row").select("key", value=value)
    return literals.drop_nulls("value").unique("value", keep="first", maintain_order=True)


def _cast_text(text: pl.Expr, key_type: KeyType) -> pl.Expr:
    """Return a value that plain equality compares, or null if `text` is not of `key_type`."""
    match key_type:
        case KeyType.NUMERIC_TEXT:
            return pl.when(text.str.contains(FORMATTED_NUMBER.pattern)).then(_cast_number(text))
        case KeyType.NUMBER | KeyType.FLOAT32:
            return _cast_number(text)
        case KeyType.BOOLEAN:
            return text.str.to_lowercase().replace({"1": "true", "0": "false"})
        case KeyType.DATE | KeyType.TIMESTAMP:
            return _cast_timestamp(text)
        case KeyType.TIME:
            return text.str.to_time("%T%.f", strict=False)
    return text


def _cast_number(text: pl.Expr) -> pl.Expr:
    digits = text.str.replace(".", "", literal=True).str.strip_chars("+-0")
    is_long = (digits.str.len_bytes() > MAX_FLOAT64_DIGITS) & ~text.str.contains("[eE]")
    number = text.cast(pl.Float64, strict=False)
    return _join_number(number, pl.when(is_long).then(digits).otherwise(pl.lit("")))


def _join_number(number: pl.Expr, digits: pl.Expr) -> pl.Expr:
    signless_zero = pl.when(number == 0).then(0.0).otherwise(number)
    return signless_zero.cast(pl.String) + ":" + digits


def _cast_timestamp(text: pl.Expr) -> pl.Expr:
    """Keep the nanoseconds apart, since that unit cannot hold the year 9999."""
    iso_text = text.str.replace("T", " ").str.replace("Z$", "+00")
    parse = partial(iso_text.str.to_datetime, time_unit="us", time_zone="UTC", strict=False)
    timestamp = reduce(pl.Expr.fill_null, map(parse, _TIMESTAMP_FORMATS))
    nanoseconds = text.str.extract(r"\.\d{6}(\d*[1-9])").fill_null("")
    return timestamp.dt.epoch("us").cast(pl.String) + ":" + nanoseconds
