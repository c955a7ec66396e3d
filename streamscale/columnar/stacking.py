"""Many short columns of numbers as one `Blocks`, so that one kernel call serves them all.

A compact column counts as short, since only its entries are stacked.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from streamscale.columnar.compact import count_entry_uses, get_entries
from streamscale.columnar.numbers import allocate_array, to_floats, view_as_numpy
from streamscale.kernels.blocks import NO_WEIGHTS, REPEATED, RUN, Blocks

_MAX_STACKED_VALUES = 1 << 17  # they stay in the cache
_MIN_COLUMN_COUNT = 16


def is_stackable(arrow_type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(arrow_type) or pa.types.is_integer(arrow_type))


def iter_stacked_columns(array_by_column: Mapping[int, pa.Array]) -> Iterator[Blocks]:
    """Yield copies of those arrays for which stacking saves time, with a run for each.

    The arrays have equal lengths, and belong to columns whose types are `is_stackable`. A run's
    column is the key of its array. A null is NaN.
    """
    compact_arrays = {}
    plain_arrays = {}
    for column, array in array_by_column.items():
        if isinstance(array, pa.DictionaryArray):
            compact_arrays[column] = array
        elif 0 < len(array) * _MIN_COLUMN_COUNT <= _MAX_STACKED_VALUES:
            plain_arrays[column] = array
    yield from map(_stack_arrays, _iter_groups(compact_arrays))
    # Otherwise the copy would cost more than the calls that it saves.
    if len(plain_arrays) >= _MIN_COLUMN_COUNT:
        yield from map(_stack_arrays, _iter_groups(plain_arrays))


def _iter_groups(array_by_column: Mapping[int, pa.Array]) -> Iterator[dict[int, pa.Array]]:
    """Divide `array_by_column` into groups of about `_MAX_STACKED_VALUES` values."""
    group = {}
    value_count = 0
    for column, array in array_by_column.items():
        group[column] = array
        value_count += len(get_entries(array))
        if value_count >= _MAX_STACKED_VALUES:
            yield group
            group = {}
            value_count = 0
    if group:
        yield group


def _stack_arrays(array_by_column: Mapping[int, pa.Array]) -> Blocks:
    """Return blocks of arrays that are either all compact or all plain."""
    arrays = list(array_by_column.values())
    parts = [
        to_floats(entries) if entries.null_count else view_as_numpy(entries)
        for entries in map(get_entries, arrays)
    ]
    offsets = np.cumsum([0, *map(len, parts)])
    values = allocate_array(offsets[-1])
    np.concatenate(parts, out=values)
    runs = np.zeros(len(arrays), RUN)
    runs["start"] = offsets[:-1]
    runs["stop"] = offsets[1:]
    runs["column"] = list(array_by_column)
    if not isinstance(arrays[0], pa.DictionaryArray):
        return Blocks(values, runs, NO_WEIGHTS)
    runs["kind"] = REPEATED
    return Blocks(values, runs, np.concatenate(list(map(count_entry_uses, arrays))))
