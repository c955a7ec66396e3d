"""The fast path for transforming a single row."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.blocks import NO_WEIGHTS, RUN, SINGLE, Blocks
from streamscale.model.array_types import Floats, Records
from streamscale.model.plan import RAGGED, SCALAR, Plan
from streamscale.transform.transformer import Transformer

_NUMBER_TYPES = (float, int, np.generic)


@fast_dataclass(slots=True)
class _RowLayout:
    """Where each column's values are in a flattened row."""

    lengths: list[int]
    """The number of values of each column."""
    locations: list[int | slice]
    """An index for each scalar column, and a slice for each list column."""
    runs: Records


def _build_row_layout(plans: Sequence[Plan], lengths: list[int]) -> _RowLayout:
    """Lay out a row that has `lengths[i]` values for `plans[i]`."""
    locations: list[int | slice] = []
    runs = []
    start = 0
    for column_index, (plan, length) in enumerate(zip(plans, lengths, strict=True)):
        stop = start + length
        locations.append(start if plan.shape == SCALAR else slice(start, stop))
        if plan.shape == RAGGED:
            runs.append((start, stop, column_index, 0, SINGLE, 0))
        else:
            for position, index in enumerate(range(start, stop)):
                runs.append((index, index + 1, column_index, position, SINGLE, 0))
        start = stop
    return _RowLayout(lengths, locations, np.array(runs, RUN))


class RowTransformer:
    """Transforms one row of finite numbers, with as few calls into NumPy as possible.

    Its methods return None for any other row, which then takes the general path.
    """

    def __init__(self, transformer: Transformer) -> None:
        plans = transformer.plans
        self._plans = plans
        self._names = transformer.names
        self._transform_blocks = transformer.transform_finite_blocks
        # The repeated name makes the result a tuple even for one column.
        self._get_cells = itemgetter(*self._names, self._names[0])
        self._unchanged_names = [plan.name for plan in plans if plan.keeps_dtype]
        self._sentinels = {
            sentinel
            for plan in plans
            for sentinel in (*plan.list_stored_sentinels("float32"), *plan.sentinels)
        }
        self._indicator_names = {name: self._names[i] for name, i in transformer.indicators.items()}
        self._matrix_dtype = transformer.matrix_dtype
        self._has_groups = bool(transformer.rules.by)
        self._has_lists = any(plan.shape != SCALAR for plan in plans)
        self._layout = _build_row_layout(plans, [plan.width for plan in plans])
        has_fixed_width = all(plan.shape != RAGGED for plan in plans)
        self._affine = transformer.affine if has_fixed_width else None

        width = len(plans)
        self._single_row_shapes: list[tuple[int, ...]] = [(width,)]
        self._matrix_row_shape: tuple[int] | None = None
        if transformer.axis in (-1, 1):
            self._single_row_shapes.append((1, width))
            self._matrix_row_shape = (width,)

    def transform_dict(self, row: dict[str, Any]) -> dict[str, Any] | None:
        """Return a copy of `row` with its columns transformed."""
        try:
            cells = self._get_cells(row)
        except KeyError:
            return None
        if self._has_lists:
            scaled_cells = self._transform_cells(cells)
        else:
            values = self._transform_numbers(cells, self._layout)
            scaled_cells = None if values is None else values.tolist()
        if scaled_cells is None:
            return None
        result = row.copy()
        result.update(zip(self._names, scaled_cells, strict=False))
        for name in self._unchanged_names:
            result[name] = row[name]
        for indicator_name, name in self._indicator_names.items():
            if indicator_name in row:
                return None
            cell = result[name]
            result[indicator_name] = [0] * len(cell) if type(cell) is list else 0
        return result

    def _transform_cells(self, cells: Sequence[Any]) -> list[Any] | None:
        """Transform a number or a list for each column, by flattening them into one array."""
        numbers = []
        lengths = []
        for plan, cell in zip(self._plans, cells, strict=False):
            if plan.shape == SCALAR:
                cell = [cell]
            elif type(cell) is np.ndarray:
                cell = cell.tolist()
            if type(cell) not in (list, tuple):
                return None
            if plan.shape != RAGGED and len(cell) != plan.width:
                return None
            numbers += cell
            lengths.append(len(cell))
        layout = self._layout  # read once, since another thread may replace it
        if lengths != layout.lengths:
            layout = _build_row_layout(self._plans, lengths)
            self._layout = layout
        values = self._transform_numbers(numbers, layout)
        if values is None:
            return None
        scaled_numbers = values.tolist()
        return [scaled_numbers[location] for location in layout.locations]

    def transform_array(self, array: NDArray[Any]) -> NDArray[Any] | None:
        """Transform one row or, if the transform is affine, a small matrix of rows."""
        if (
            self._has_lists
            or self._indicator_names
            or array.dtype.kind != "f"
            or array.itemsize < 4
        ):
            return None
        is_single_row = array.shape in self._single_row_shapes
        is_matrix = array.shape[1:] == self._matrix_row_shape and array.flags.c_contiguous
        if self._affine is not None and (is_single_row or is_matrix):
            result = array.astype(np.float64)
            is_finite = self._affine.transform_rows_in_place(result.ravel())
            return result.astype(self._matrix_dtype, copy=False) if is_finite else None
        if not is_single_row:
            return None
        values = self._transform_numbers(array.ravel().tolist(), self._layout)
        if values is None:
            return None
        return values.astype(self._matrix_dtype, copy=False).reshape(array.shape)

    def _transform_numbers(self, numbers: Sequence[Any], layout: _RowLayout) -> Floats | None:
        """Transform a flattened row. Return None unless all inputs and results are finite."""
        if self._has_groups or (numbers and not isinstance(numbers[0], _NUMBER_TYPES)):
            return None  # the dict may hold columns
        try:
            total = sum(numbers, 0.0)  # a tensor among the numbers makes this one too
            if not (isinstance(total, _NUMBER_TYPES) and math.isfinite(total)):
                return None
        except TypeError, ValueError, OverflowError:
            return None
        if self._sentinels and not self._sentinels.isdisjoint(numbers):
            return None
        values = np.array(numbers, np.float64)
        if self._affine is not None:
            is_finite = self._affine.transform_rows_in_place(values)
        else:
            is_finite = self._transform_blocks(Blocks(values, layout.runs, NO_WEIGHTS))
        return values if is_finite else None
