"""Arrow arrays of Python strings, built without `pa.array`, which would import pandas."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa


def build_string_array(values: Iterable[str | None]) -> pa.Array:
    """Return a `large_string` array, with null for None."""
    encoded = [None if value is None else value.encode() for value in values]
    return build_binary_array(encoded).view(pa.large_string())


def build_binary_array(values: Sequence[bytes | None]) -> pa.Array:
    """Return a `large_binary` array, with null for None."""
    is_valid = np.array([value is not None for value in values], bool)
    validity_bitmap = np.packbits(is_valid, bitorder="little")
    offsets = np.cumsum([0, *(len(value or b"") for value in values)], dtype=np.int64)
    data = b"".join(filter(None, values))
    buffers = [pa.py_buffer(buffer) for buffer in (validity_bitmap, offsets, data)]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)
