"""A column's per-group statistics, stored as zstd-compressed float64 values in base64.

The table has each group's entries of every moment, then of every prepared moment, of every step
parameter that was fitted by group, and of every stored quantile. The entries for all rows are
stored as plain JSON.
"""

import base64
import math

import cramjam
import numpy as np

from streamscale.model.array_types import Floats
from streamscale.model.model import Column
from streamscale.serialization.document import MOMENT_KEYS

_STORED_DTYPE = np.dtype("<f8")
_MAX_ARRAY_BYTES = 16 << 30


def encode_group_table(column: Column) -> bytes:
    """Return the group table of `column`."""
    moment_tables = [column.moments]
    if column.prepared_moments is not None:
        moment_tables.append(column.prepared_moments)
    arrays = [table[key].reshape(-1) for table in moment_tables for key in MOMENT_KEYS]
    for step in column.plan.steps:
        arrays += step.parameters
    arrays += column.quantiles.values()
    # The first `width` entries of each array are for all rows.
    group_arrays = [array[column.plan.width :].reshape(-1) for array in arrays]
    values = np.concatenate(group_arrays, dtype=_STORED_DTYPE)
    return base64.b64encode(cramjam.zstd.compress(values.data.cast("B"), level=1))


class GroupTableReader:
    """Decompresses a group table one array at a time, and no further than is requested."""

    def __init__(self, encoded_table: str, column_name: str) -> None:
        import pyarrow as pa

        compressed = pa.BufferReader(base64.b64decode(encoded_table))
        self._stream = pa.CompressedInputStream(compressed, "zstd")
        self._label = f"the 'groups' table of column {column_name!r}"

    def read_array(self, shape: tuple[int, ...]) -> Floats:
        """Return the next array, which has `shape`."""
        byte_count = _STORED_DTYPE.itemsize * math.prod(shape)
        if byte_count > _MAX_ARRAY_BYTES:
            raise ValueError(f"{self._label} has an array of more than {_MAX_ARRAY_BYTES:,} bytes")
        data = self._read_bytes(byte_count)
        if len(data) != byte_count:
            raise ValueError(f"{self._label} is too short")
        return np.frombuffer(data, _STORED_DTYPE).reshape(shape)

    def validate_exhausted(self) -> None:
        """Raise ValueError if any data remains unread."""
        if self._read_bytes(1):
            raise ValueError(f"{self._label} is too long")

    def _read_bytes(self, byte_count: int) -> bytes:
        try:
            return self._stream.read(byte_count)  # type: ignore[no-any-return]
        except OSError:
            raise ValueError(f"{self._label} cannot be decompressed") from None
