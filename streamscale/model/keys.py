"""The canonical text of a group key. Two keys of one type are equal if their canonical texts are.

This module alone defines which values are one group. `columnar/keys.py` applies it to Arrow
arrays, and the exports apply it to the stored keys before they write them as literals.
"""

import datetime
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from decimal import Decimal

import numpy as np
import pyarrow as pa
from pyarrow import types

from streamscale.model.groups import Key, KeyType

NULL_TEXTS = ("nan", "nat", "null")
"""Texts that are null in every key type but TEXT, in any case."""
FORMATTED_NUMBER = re.compile(
    r"^-?((0|[1-9][0-9]*)(\.0|\.[0-9]*[1-9])?"
    r"|[0-9](\.[0-9]+)?[eE][-+][0-9]{1,3}|[0-9]\.[0-9]+E[0-9]{1,3}|inf|Infinity)$"
)
"""How writers format an integer or a float. `01`, `1.10` and the hash `1e5` do not match."""

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?|inf(inity)?)", re.ASCII | re.I)
_TIMESTAMP = re.compile(
    r"(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d(?::\d\d)?)(\.\d+)?(Z|[-+][\d:]+)?)?", re.ASCII
)
_TIME = re.compile(r"(\d\d:\d\d:\d\d)(\.\d+)?", re.ASCII)
_BOOLEANS = {"true": "true", "1": "true", "false": "false", "0": "false"}
_MAX_DECIMAL_EXPONENT = 80  # more than any decimal type has
_DURATION_TYPES = {
    "s": KeyType.SECONDS,
    "ms": KeyType.MILLISECONDS,
    "us": KeyType.MICROSECONDS,
    "ns": KeyType.NANOSECONDS,
}
_TYPE_TESTS = {
    KeyType.FLOAT32: types.is_float32,
    KeyType.BOOLEAN: types.is_boolean,
    KeyType.DATE: types.is_date,
    KeyType.TIMESTAMP: types.is_timestamp,
    KeyType.TIME: types.is_time,
}
_INFERRED_TYPES = (KeyType.BOOLEAN, KeyType.DATE, KeyType.TIMESTAMP, KeyType.TIME)


def get_key_type(dtype: pa.DataType) -> KeyType:
    """Return the key type of a column with this Arrow type."""
    if types.is_duration(dtype):
        return _DURATION_TYPES[dtype.unit]
    for key_type, has_type in _TYPE_TESTS.items():
        if has_type(dtype):
            return key_type
    if types.is_integer(dtype) or types.is_floating(dtype) or types.is_decimal(dtype):
        return KeyType.NUMBER
    return KeyType.TEXT


def infer_key_type(texts: Iterable[Key], number_type: KeyType) -> KeyType:
    """Return the first type that can parse all `texts`, trying `number_type` first, or TEXT."""
    non_null_texts = [text for text in texts if text is not None and text.lower() not in NULL_TEXTS]
    for key_type in (number_type, *_INFERRED_TYPES):
        if non_null_texts and all(parse_key(text, key_type) for text in non_null_texts):
            return key_type
    return KeyType.TEXT


def get_lookup_type(key_type: KeyType, keys: Iterable[Key]) -> KeyType:
    """Return the type in which other data is compared with `keys`.

    Partition values that are all integers are numbers, so `month=01/` finds `month=1/`.
    """
    if key_type is KeyType.NUMERIC_TEXT and all(_INTEGER.fullmatch(key or "0") for key in keys):
        return KeyType.NUMBER
    return key_type


def canonicalize_key(key: Key, source_type: KeyType, key_type: KeyType) -> Key:
    """Return the canonical text of `key` in `key_type`, or `key` if it is no such value.

    `source_type` is the type of the column that `key` comes from, which gives a duration's unit.
    """
    if key is None or key_type <= KeyType.TEXT:
        return key
    if key.lower() in NULL_TEXTS:
        return None
    if KeyType.SECONDS <= source_type < key_type and _INTEGER.fullmatch(key):
        return str(int(key) * 1000 ** (key_type - source_type))
    return parse_key(key, key_type) or key


def canonicalize_distinct_keys(
    keys: Collection[Key], source_type: KeyType, key_type: KeyType
) -> dict[Key, Key]:
    """Map each key to its canonical text, unless that would merge two keys, as `7` and `07`."""
    canonical_keys = {key: canonicalize_key(key, source_type, key_type) for key in keys}
    counts = Counter(canonical_keys.values())
    for key, canonical_key in canonical_keys.items():
        if counts[canonical_key] > 1:
            canonical_keys[key] = key
    return canonical_keys


def parse_key(text: str, key_type: KeyType) -> str | None:
    """Return the canonical text of a value of `key_type`, or None if `text` is not one."""
    match key_type:
        case KeyType.NUMERIC_TEXT if FORMATTED_NUMBER.fullmatch(text):
            return _format_number(text)
        case KeyType.NUMBER if _NUMBER.fullmatch(text):
            return _format_number(text)
        case KeyType.FLOAT32 if _NUMBER.fullmatch(text):
            return _format_float32(text)
        case KeyType.BOOLEAN:
            return _BOOLEANS.get(text.lower())
        case KeyType.DATE if (timestamp := _parse_timestamp(text)) is not None:
            date, _, time = timestamp.partition(" ")
            return date if time == "00:00:00" else None
        case KeyType.TIMESTAMP:
            return _parse_timestamp(text)
        case KeyType.TIME if parts := _TIME.fullmatch(text):
            return parts[1] + _trim_fraction(parts[2] or "")
    return None


def _format_number(text: str) -> str:
    """Return plain digits. An exponent implies a float, and an integral float its exact integer."""
    value = float(text)
    if math.isinf(value):
        return str(value)
    if "e" in text.lower() and _is_int64(value):
        return str(int(value))
    number = Decimal(text)
    if not number:
        return "0"
    if abs(number.adjusted()) > _MAX_DECIMAL_EXPONENT:
        return str(value)
    integer_part, _, fraction = f"{number:f}".partition(".")
    return integer_part + _trim_fraction(f".{fraction}")


def _format_float32(text: str) -> str:
    """Return one text for 0.1, as in a path, and 0.10000000149011612, as in a Python float."""
    value = float(text)
    with np.errstate(over="ignore"):
        rounded = np.float32(value)
    if value not in (float(rounded), float(str(rounded))):
        return _format_number(text)
    if _is_int64(value):
        return str(int(rounded))
    return _format_number(str(rounded))


def _is_int64(value: float) -> bool:
    return value.is_integer() and abs(value) < 2**63


def _parse_timestamp(text: str) -> str | None:
    """Return the canonical text of a timestamp, in UTC if `text` has an offset; or None."""
    parts = _TIMESTAMP.fullmatch(text)
    if parts is None:
        return None
    date, time, fraction, offset = parts.groups("")
    try:
        timestamp = datetime.datetime.fromisoformat(f"{date} {time or '00:00'}{offset}")
        if offset:
            timestamp = timestamp.astimezone(datetime.UTC).replace(tzinfo=None)
    except ValueError, OverflowError:
        return None
    return timestamp.isoformat(" ") + _trim_fraction(fraction)


def _trim_fraction(fraction: str) -> str:
    """Remove the trailing zeros of a `fraction` such as ".50", and its point if none remain."""
    return fraction.rstrip("0").rstrip(".")
