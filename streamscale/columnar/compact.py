"""Compact columns: those whose repeated values a reader has already found.

A compact array is an Arrow dictionary array that stands for a column of its value type. Its codes
are uint16 and never null, so a null is an entry. Every entry is in use, and two may be equal.
Whatever depends only on a value is then computed for the entries, and not for the rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamscale.columnar.numbers import as_readonly, get_validity_mask
from streamscale.kernels.counting import count_codes
from streamscale.model.array_types import Floats

CODE_DTYPE = np.dtype(np.uint16)
CODE_TYPE = pa.uint16()


def is_compact(array_type: pa.DataType, column_type: pa.DataType) -> bool:
    """Return whether an array of `array_type` is a compact form of a column of `column_type`."""
    if not isinstance(array_type, pa.DictionaryType):
        return False
    return bool(array_type.index_type == CODE_TYPE and array_type.value_type == column_type)


def get_entries(array: pa.Array) -> pa.Array:
    """Return the entries of a compact `array`, and any other array unchanged."""
    return array.dictionary if isinstance(array, pa.DictionaryArray) else array


def replace_entries(array: pa.Array, entries: pa.Array) -> pa.Array:
    """Return `array` with `entries` in place of the result of `get_entries`."""
    if isinstance(array, pa.DictionaryArray):
        return pa.DictionaryArray.from_arrays(array.indices, entries, safe=False)
    return entries


def get_codes(array: pa.DictionaryArray) -> Any:
    """Return a read-only view of the codes of a compact `array`."""
    offset = array.offset * CODE_DTYPE.itemsize
    return as_readonly(np.frombuffer(array.buffers()[1], CODE_DTYPE, len(array), offset))


def count_entry_uses(array: pa.DictionaryArray) -> Floats:
    """Return the number of rows that hold each entry of a compact `array`."""
    use_counts = np.zeros(len(array.dictionary))
    count_codes(get_codes(array), use_counts)
    return use_counts


def count_nulls(array: pa.Array) -> int:
    """Return the number of null rows of `array`, which may be compact."""
    entries = get_entries(array)
    if entries is array or (is_valid := get_validity_mask(entries)) is None:
        return int(entries.null_count)
    return int(count_entry_uses(array)[~is_valid].sum())


def chain_arrays(arrays: Sequence[pa.Array], column_type: pa.DataType) -> pa.ChunkedArray:
    """Return the parts of a column of `column_type` as one, which is compact if they all are."""
    if all(is_compact(array.type, column_type) for array in arrays):
        return pa.chunked_array(arrays)
    return pa.chunked_array([expand_array(array, column_type) for array in arrays], column_type)


def expand_array(array: pa.Array, column_type: pa.DataType) -> pa.Array:
    """Return `array`, which may be compact, as a plain column of `column_type`."""
    return array if array.type == column_type else array.cast(column_type)


def build_table(columns: Sequence[pa.ChunkedArray], schema: pa.Schema) -> pa.Table:
    """Return a table of `schema`, in which the compact ones of `columns` are expanded."""
    expanded_columns = [
        pa.chunked_array([expand_array(array, dtype) for array in column.chunks], dtype)
        for column, dtype in zip(columns, schema.types, strict=True)
    ]
    return pa.Table.from_arrays(expanded_columns, schema=schema)
