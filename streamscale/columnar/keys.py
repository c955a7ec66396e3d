"""Key columns as arrays of canonical text, which `model/keys.py` defines."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from streamscale.columnar import numbers
from streamscale.columnar.strings import build_string_array
from streamscale.kernels.keys import encode_integers
from streamscale.model.array_types import Codes
from streamscale.model.groups import KeyType
from streamscale.model.keys import canonicalize_key, get_key_type

TEXT = pa.large_string()

_MAX_TABLE_ENTRIES_PER_ROW = 8
_CANONICAL_NUMBER = r"^(0|-?([1-9]\d*(\.\d*[1-9])?|0\.\d*[1-9]))$"


def ingest_keys(column: pa.Array, partition_type: KeyType) -> tuple[KeyType, pa.Array]:
    """Return the key type of `column` and its canonical texts.

    `partition_type` is the type of a partition key's values, and TEXT for any other column.
    """
    key_type = get_key_type(column.type)
    texts = _format_values(column)
    if types.is_floating(column.type) or types.is_decimal(column.type):
        return key_type, canonicalize_keys(texts, KeyType.TEXT, KeyType.NUMBER)
    if key_type is KeyType.NUMBER and partition_type is KeyType.NUMERIC_TEXT:
        return partition_type, texts
    if key_type is not KeyType.TEXT:
        return key_type, texts
    if texts.null_count == len(texts):
        return KeyType.NULL, texts
    return partition_type, canonicalize_keys(texts, KeyType.TEXT, partition_type)


def canonicalize_keys(keys: pa.Array, source_type: KeyType, key_type: KeyType) -> pa.Array:
    """Convert texts of `source_type` to `key_type`, with one Python call per distinct key."""
    if source_type == key_type or key_type is KeyType.TEXT or keys.null_count == len(keys):
        return keys
    is_numeric = key_type in (KeyType.NUMERIC_TEXT, KeyType.NUMBER)
    if is_numeric and pc.all(pc.match_substring_regex(keys, _CANONICAL_NUMBER)).as_py():
        return keys
    codes, distinct_keys = encode_values(keys)
    converted = (canonicalize_key(key, source_type, key_type) for key in distinct_keys.to_pylist())
    return build_string_array(converted).take(numbers.wrap_as_arrow(codes))


def encode_values(column: pa.Array) -> tuple[Codes, pa.Array]:
    """Return each row's index into the distinct values, and those in order of appearance."""
    if types.is_dictionary(column.type):
        codes, used_indices = encode_values(column.indices)
        return codes, _make_takeable(column.dictionary).take(used_indices)
    if types.is_signed_integer(column.type) and len(column) and not column.null_count:
        values = numbers.view_as_numpy(column)
        values = values.astype(np.promote_types(values.dtype, np.int32), copy=False)
        minimum = int(values.min())
        table_size = int(values.max()) - minimum + 1
        if table_size <= _MAX_TABLE_ENTRIES_PER_ROW * len(values):
            table = np.zeros(table_size, np.int32)
            codes = numbers.allocate_array(len(values), dtype=np.int32)
            first_rows = np.empty(min(table_size, len(values)), np.int64)
            count = encode_integers(numbers.as_readonly(values), minimum, table, codes, first_rows)
            return codes, column.take(numbers.wrap_as_arrow(first_rows[:count]))
    encoded = pc.dictionary_encode(_make_takeable(column), null_encoding="encode")
    return numbers.view_as_numpy(encoded.indices), encoded.dictionary


def _make_takeable(column: pa.Array) -> pa.Array:
    """Cast the types for which Arrow has no `take` kernel."""
    if types.is_string_view(column.type) or types.is_null(column.type):
        return column.cast(TEXT)
    return column


def _format_values(column: pa.Array) -> pa.Array:
    """Cast to text in the form that is usually canonical, which saves the Python calls."""
    dtype = column.type
    if types.is_floating(dtype):
        # pandas turns integers with nulls into floats with NaN.
        values = numbers.to_floats(column)
        is_integral = (values == np.rint(values)) & (np.abs(values) < 2**63)
        integers = numbers.wrap_as_arrow(
            np.where(is_integral, values, 0).astype(np.int64), is_integral
        )
        fractions = numbers.from_floats(values, ~np.isnan(values) & ~is_integral, dtype)
        return pc.coalesce(integers.cast(TEXT), fractions.cast(TEXT))
    if types.is_timestamp(dtype):
        column = column.cast(pa.timestamp(dtype.unit))  # drops the time zone, which leaves UTC
    texts = column.cast(TEXT)
    if types.is_timestamp(dtype) or types.is_time(dtype) or types.is_decimal(dtype):
        return pc.replace_substring_regex(texts, r"(\.\d*[1-9])0+$|\.0+$", r"\1")
    return texts
