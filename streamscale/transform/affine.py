"""Selects the single-pass kernels for plans that only compute (x − offset) / scale.

The general path converts its input to blocks, which costs two transpositions of an array and a
pass for each step. Both paths give the same bits. If a result is infinite, the caller runs the
general path, which decides whether that is an error.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamscale.columnar import numbers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels import affine as kernels
from streamscale.kernels.step_evaluator import StepEvaluator
from streamscale.model.array_types import Codes, Floats, Ints
from streamscale.model.plan import SCALAR, Plan
from streamscale.model.steps import Affine, Cast

_MIN_LOOP_LENGTH = 64  # a kernel's inner loop over fewer values is dominated by its setup
_MIN_ROW_LENGTH = 4 * _MIN_LOOP_LENGTH

# The input types that the dense kernel is precompiled for. Others are converted to float64.
_ARRAY_INPUT_TYPES = (np.float64, np.float32, np.uint8)
_COLUMN_INPUT_TYPES_BY_OUTPUT_TYPE = {
    "float64": ("float64", "int64", "int32"),
    "float32": ("float64", "float32"),
}


@fast_dataclass
class AffineTransform:
    """The affine steps of the features of a matrix. Both arrays have a column for each feature."""

    parameters: Floats
    """The rows are those that `kernels.affine` describes."""
    training_ranges: Floats
    """The rows are the minimum and the maximum."""

    def select_features(self, indices: Ints, dtype: np.dtype) -> AffineTransform | None:
        """Return the transform of the features at `indices`, if all their results have `dtype`."""
        if dtype not in (np.float64, np.float32):
            return None
        parameters = self.parameters.take(indices, 1)
        if not (parameters[kernels.OUTPUT_BITS] == 8 * dtype.itemsize).all():
            return None
        return AffineTransform(parameters, self.training_ranges.take(indices, 1))

    def transform_dense(self, values: NDArray[Any], out: NDArray[Any]) -> Ints | None:
        """Fill the C-contiguous `out` from `values`. Both have three axes, the second for features.

        Returns each feature's counts of values below and above its training range, as two rows,
        or None if a result is infinite.
        """
        row_count, feature_count, run_length = values.shape
        input_type = values.dtype if values.dtype in _ARRAY_INPUT_TYPES else np.float64
        values = numbers.as_readonly(np.require(values, input_type, ["C", "A"]))

        # To lengthen the kernel's loops, each value of a short run poses as a feature, and
        # short rows are joined.
        row_length = feature_count * run_length
        repeat_count = run_length if run_length < _MIN_LOOP_LENGTH else 1
        joined_row_count = min(math.ceil(_MIN_ROW_LENGTH / row_length), row_count)
        remainder_start = row_count - row_count % joined_row_count
        parts = [(slice(remainder_start), joined_row_count), (slice(remainder_start, None), 1)]

        range_counts = np.zeros((2, feature_count), np.int64)
        for rows, tile_count in parts:
            if not values[rows].size:
                continue
            parameters = _expand_features(self.parameters, repeat_count, tile_count)
            ranges = _expand_features(self.training_ranges, repeat_count, tile_count)
            counts = np.zeros(ranges.shape, np.int64)
            flat_values = values[rows].reshape(-1)
            flat_out = out[rows].reshape(-1)
            is_finite = kernels.transform_dense(
                flat_values, parameters, run_length // repeat_count, flat_out, ranges, counts, None
            )
            if not is_finite:
                return None
            range_counts += counts.reshape(2, tile_count, feature_count, repeat_count).sum((1, 3))
        return range_counts

    def transform_rows_in_place(self, values: Floats) -> bool:
        """Transform a flat array of a few whole rows. Return whether no result is infinite."""
        return kernels.transform_dense_in_place(values, self.parameters)

    def transform_sparse(
        self, data: NDArray[Any], indices: NDArray[Any], out: NDArray[Any]
    ) -> bool:
        """Fill `out` from the `data` and column `indices` of a CSR matrix. Offsets must be 0.

        Returns False if an index is out of bounds, or a result is infinite.
        """
        return kernels.transform_sparse(data, indices, self.parameters[kernels.SCALE], out)


@fast_dataclass
class GroupedAffineTransform:
    """The affine step of one scalar column. Both arrays have a row for each group."""

    parameters: Floats
    training_ranges: Floats
    is_float32: bool

    def transform_rows(self, values: Floats, group_ids: Codes, counts: Ints) -> int:
        """Transform `values` in place up to the first infinite result, and return that row count.

        `counts` is the column's row of `Transformer.allocate_counts`.
        """
        from streamscale.kernels.grouped_affine import transform_grouped_rows

        return transform_grouped_rows(
            values,
            numbers.as_readonly(group_ids),
            numbers.as_readonly(self.parameters),
            numbers.as_readonly(self.training_ranges),
            self.is_float32,
            counts,
        )


def select_affine_transform(
    evaluator: StepEvaluator,
    training_ranges: Floats,
    output_bits: Ints,
    *,
    has_groups: bool,
    has_sentinels: bool,
) -> AffineTransform | None:
    """Return the single-pass form of `evaluator`, or None if it needs the general path.

    `training_ranges` has a minimum and a maximum for each position of each column, and
    `output_bits` has the width of that position's float type.
    """
    table = evaluator.get_affine_table()
    if table is None or has_groups or has_sentinels or (output_bits == 16).any():
        return None
    parameters = np.vstack([table.T, output_bits]).copy("C")
    return AffineTransform(parameters, training_ranges.T.copy("C"))


def is_affine_column(plan: Plan) -> bool:
    """Return whether `transform_affine_column` supports `plan`, provided that it has no groups."""
    return (
        plan.shape == SCALAR
        and plan.output_dtype in _COLUMN_INPUT_TYPES_BY_OUTPUT_TYPE
        and [type(step) for step in plan.steps] == [Affine, Cast]
    )


def transform_affine_column(
    plan: Plan, values: NDArray[Any], out: NDArray[Any] | None = None
) -> NDArray[Any] | None:
    """Return the results of `plan` for a column's `values`, or None if one is infinite.

    `out`, if given, receives them. It must be contiguous, and have the output type of `plan`.
    """
    (step,) = plan.arithmetic_steps
    assert isinstance(step, Affine)
    input_types = _COLUMN_INPUT_TYPES_BY_OUTPUT_TYPE[plan.output_dtype]
    if values.dtype.name not in input_types or not values.flags.aligned:
        values = values.astype(np.float64)
    if out is None:
        out = numbers.allocate_array(len(values), dtype=plan.output_dtype)
    parameters = np.array((step.offset, step.scale))
    run_length = max(len(values), 1)
    values = numbers.as_readonly(values)
    is_finite = kernels.transform_dense(values, parameters, run_length, out, None, None, None)
    return out if is_finite else None


def _expand_features(table: Floats, repeat_count: int, tile_count: int) -> Floats:
    """Repeat each column of `table` `repeat_count` times, and the result `tile_count` times."""
    return np.ascontiguousarray(np.tile(table.repeat(repeat_count, 1), tile_count))
