"""Floats in strict JSON."""

import math
from typing import Any


def encode_non_finite(value: Any) -> Any:
    """Replace infinities and NaN, which JSON lacks, with strings, also within lists and tuples."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, (list, tuple)):
        return list(map(encode_non_finite, value))
    return value
