"""Record batches of a bounded decoded size, whatever the sizes in which their rows arrive."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from streamscale.columnar.numbers import view_as_numpy
from streamscale.columnar.schema import is_tensor
from streamscale.model.array_types import Ints

BATCH_BYTES = 8 << 20
_MAX_BATCH_ROWS = 1 << 18
_MIN_SCALAR_BATCH_ROWS = 1024
_VALUE_BYTES = 8  # every number is decoded to float64
_VARIABLE_WIDTH_TYPE_NAMES = {
    "string",
    "large_string",
    "string_view",
    "binary",
    "large_binary",
    "binary_view",
}


def compute_batch_row_count(arrow_types: Sequence[pa.DataType]) -> int | None:
    """Return the rows per batch for columns of `arrow_types`, or None if row sizes vary."""
    widths = [_get_fixed_width(arrow_type) for arrow_type in arrow_types]
    if None in widths:
        return None
    # Each column of a batch has a fixed cost, so many scalar columns may exceed BATCH_BYTES.
    scalar_bytes = min(_VALUE_BYTES * len(widths), BATCH_BYTES // _MIN_SCALAR_BATCH_ROWS)
    nested_bytes = sum(width - _VALUE_BYTES for width in widths if width)
    row_bytes = max(scalar_bytes + nested_bytes, 1)
    return min(max(BATCH_BYTES // row_bytes, 1), _MAX_BATCH_ROWS)


def rebatch_by_size(
    batches: Iterable[pa.RecordBatch], batch_bytes: int = BATCH_BYTES
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `batches` in batches of about `batch_bytes` when decoded.

    The boundaries depend only on the rows, so statistics do not depend on the incoming batches.
    """
    pending: list[pa.RecordBatch] = []
    remaining_bytes = batch_bytes
    for batch in batches:
        row_ends = _compute_row_ends(batch)
        start = 0
        consumed_bytes = 0
        while True:
            stop = int(np.searchsorted(row_ends, consumed_bytes + remaining_bytes)) + 1
            if stop > batch.num_rows:
                break
            yield _concatenate_batches([*pending, batch.slice(start, stop - start)])
            pending = []
            remaining_bytes = batch_bytes
            start = stop
            consumed_bytes = int(row_ends[stop - 1])
        if start < batch.num_rows:
            pending.append(batch.slice(start))
            remaining_bytes -= int(row_ends[-1]) - consumed_bytes
    if pending:
        yield _concatenate_batches(pending)


def _concatenate_batches(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    if len(batches) == 1:
        return batches[0]  # `concat_batches` would copy it
    return pa.concat_batches(batches)


def _compute_row_ends(batch: pa.RecordBatch) -> Ints:
    """Return the cumulative decoded bytes of `batch` at the end of each row."""
    fixed_types = list(filter(_get_fixed_width, batch.schema.types))
    fixed_row_bytes = -(-BATCH_BYTES // (compute_batch_row_count(fixed_types) or 1))
    row_ends = np.arange(fixed_row_bytes, fixed_row_bytes * batch.num_rows + 1, fixed_row_bytes)
    if len(fixed_types) < batch.num_columns:
        for column in batch.columns:
            if not _get_fixed_width(column.type):
                row_ends += _compute_byte_offsets(column)[1:]
    return row_ends


def _compute_byte_offsets(array: pa.Array) -> Any:
    """Return the decoded bytes before each row of `array`, followed by the total."""
    arrow_type = array.type
    row_count = len(array)
    width = _get_fixed_width(arrow_type)
    if width or not row_count:
        return np.arange(row_count + 1) * (width or 0)
    if types.is_struct(arrow_type):
        children = map(array.field, range(arrow_type.num_fields))
        return np.sum([_compute_byte_offsets(child) for child in children], axis=0)
    if types.is_string_view(arrow_type) or types.is_binary_view(arrow_type):
        # A view is four int32 words, of which the first is the length.
        words = np.frombuffer(array.buffers()[1], np.int32)
        lengths = words[4 * array.offset :: 4][:row_count]
        return np.r_[0, np.cumsum(lengths)]
    if types.is_fixed_size_list(arrow_type):
        list_size = arrow_type.list_size
        items = array.values.slice(array.offset * list_size, row_count * list_size)
        return _compute_byte_offsets(items)[np.arange(row_count + 1) * list_size]
    if types.is_nested(arrow_type):
        item_offsets = view_as_numpy(array.offsets).astype(np.int64)
        items = array.values[item_offsets[0] : item_offsets[-1]]
        item_offsets = item_offsets - item_offsets[0]
        if item_width := _get_fixed_width(items.type):
            return item_offsets * item_width
        return _compute_byte_offsets(items)[item_offsets]

    is_large = types.is_large_string(arrow_type) or types.is_large_binary(arrow_type)
    offsets: Any = np.frombuffer(array.buffers()[1], np.int64 if is_large else np.int32)
    offsets = offsets[array.offset :][: row_count + 1]
    return offsets - offsets[0]


def _get_fixed_width(arrow_type: pa.DataType) -> int | None:
    """Return the decoded bytes per value, or None if the type contains text or variable lists."""
    if is_tensor(arrow_type):
        arrow_type = arrow_type.storage_type
    if types.is_fixed_size_list(arrow_type):
        item_width = _get_fixed_width(arrow_type.value_type)
        if item_width is None:
            return None
        return max(item_width * int(arrow_type.list_size), _VALUE_BYTES)
    if types.is_struct(arrow_type):
        field_widths = [_get_fixed_width(field.type) for field in arrow_type]
        if None in field_widths:
            return None
        return max(sum(filter(None, field_widths)), _VALUE_BYTES)
    if types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_map(arrow_type):
        return None
    if str(arrow_type) in _VARIABLE_WIDTH_TYPE_NAMES:
        return None
    return _VALUE_BYTES
