"""Numeric keys in the form in which an export compares them.

Engines have no type that holds every integer, decimal and float. An export therefore casts a
number to float64, and also compares its significant digits where float64 could confuse it with
another.
"""

import numpy as np

from streamscale.model.groups import KeyType
from streamscale.model.keys import parse_key

MAX_FLOAT64_DIGITS = 15
"""Distinct numbers with at most this many significant digits are distinct in float64."""

type NumberForm = tuple[float, str]
"""A number as float64, and its significant digits. Those are empty if there are at most
`MAX_FLOAT64_DIGITS`, or if the number is a float, as one with an exponent always is."""


def list_number_forms(key: str, key_type: KeyType) -> list[NumberForm]:
    """Return the forms of all values whose canonical text in `key_type` is `key`."""
    if parse_key(key, key_type) != key:
        return []
    value = float(key)
    float_texts = [repr(value)]
    if key_type is KeyType.FLOAT32:
        with np.errstate(over="ignore"):
            rounded = np.float32(value)
        float_texts += [str(rounded), repr(float(rounded))]

    forms = [(value, _get_long_digits(key))]
    for text in float_texts:
        if parse_key(text, key_type) == key:
            forms.append((float(text), ""))
            forms.append((float(text), _get_long_digits(text)))
    return list(dict.fromkeys(forms))


def _get_long_digits(text: str) -> str:
    digits = text.replace(".", "").strip("-0")
    if "e" in text or len(digits) <= MAX_FLOAT64_DIGITS:
        return ""
    return digits
