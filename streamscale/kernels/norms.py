"""Kernels that divide vectors by their norms, in place. A norm counts only the finite values."""

import math

import numpy as np

from streamscale.jit.compiler import allocate_on_stack, kernel, subroutine
from streamscale.kernels.blocks import select_run_values
from streamscale.kernels.floats import SEARCH_BATCH_SIZE, find_extremes, sum_pairwise
from streamscale.kernels.steps import register_kernel
from streamscale.model.array_types import Floats, Ints, Records

# A vector whose largest magnitude is outside these bounds is first divided by that magnitude, so
# that its squares neither underflow nor overflow.
_MIN_SAFE_MAGNITUDE = 1e-100
_MAX_SAFE_MAGNITUDE = 1e100
_MIN_SAFE_TOTAL = 1e-50
_MAX_SAFE_TOTAL = 1e50
_BATCH_SIZE = SEARCH_BATCH_SIZE  # it sets the order of additions, and so the last bits of a norm


@register_kernel("normalize")
@kernel
def normalize_lists(values: Floats, runs: Records, row_offsets: Ints, table: Floats) -> None:
    """Normalize each run as one vector. The arguments are those of `kernels.steps`."""
    for run in runs:
        x, row = select_run_values(values, run, row_offsets)
        is_euclidean = table[row, 0] == 2
        total = _sum_terms(x, is_euclidean)
        # A moderate total shows that the largest magnitude is safe, without a pass to find it.
        if not _MIN_SAFE_TOTAL < total < _MAX_SAFE_TOTAL:
            low, high, _, _ = find_extremes(x, table[row, :0])
            max_magnitude = max(-low, high)
            if max_magnitude <= 0:
                continue
            prescale = _select_prescale(max_magnitude)
            for i in range(len(x)):
                x[i] /= prescale
            total = _sum_terms(x, is_euclidean)
        norm = _finalize_norm(total, is_euclidean)
        for i in range(len(x)):
            x[i] /= norm


@kernel
def normalize_dense_rows(
    values: Floats, column_starts: Ints, row_count: int, is_euclidean: bool
) -> None:
    """Normalize each row, where row `i` is `values[start + i]` for each of `column_starts`."""
    prescales = allocate_on_stack(_BATCH_SIZE, np.float64)
    norms = allocate_on_stack(_BATCH_SIZE, np.float64)
    for first_row in range(0, row_count, _BATCH_SIZE):
        batch_size = min(_BATCH_SIZE, row_count - first_row)
        for i in range(batch_size):
            prescales[i] = 0.0
            norms[i] = 0.0
        for start in column_starts:
            x = values[start + first_row :]
            for i in range(batch_size):
                prescales[i] = abs(x[i]) if prescales[i] < abs(x[i]) < np.inf else prescales[i]
        for i in range(batch_size):
            prescales[i] = _select_prescale(prescales[i])
        for start in column_starts:
            x = values[start + first_row :]
            for i in range(batch_size):
                x[i] /= prescales[i]
                norms[i] += _compute_term(x[i], is_euclidean)
        for i in range(batch_size):
            norms[i] = _finalize_norm(norms[i], is_euclidean)
        for start in column_starts:
            x = values[start + first_row :]
            for i in range(batch_size):
                x[i] /= norms[i]


@kernel
def normalize_sparse_rows(
    values: Floats, runs: Records, row_indices: Ints, workspace: Floats, is_euclidean: bool
) -> None:
    """Normalize each row of the values in `runs`, where `row_indices` has each value's row.

    `workspace` is an array of zeros with the shape (2, row count).
    """
    prescales = workspace[0]
    norms = workspace[1]
    for run in runs:
        for i in range(run.start, run.stop):
            if prescales[row_indices[i]] < abs(values[i]) < np.inf:
                prescales[row_indices[i]] = abs(values[i])
    for row in range(len(prescales)):
        prescales[row] = _select_prescale(prescales[row])
    for run in runs:
        for i in range(run.start, run.stop):
            values[i] /= prescales[row_indices[i]]
            norms[row_indices[i]] += _compute_term(values[i], is_euclidean)
    for row in range(len(norms)):
        norms[row] = _finalize_norm(norms[row], is_euclidean)
    for run in runs:
        for i in range(run.start, run.stop):
            values[i] /= norms[row_indices[i]]


@subroutine
def _sum_terms(x: Floats, is_euclidean: bool) -> float:
    """Return the sum of `_compute_term` over the vector `x`."""
    terms = allocate_on_stack(_BATCH_SIZE, np.float64)
    total = 0.0
    for start in range(0, len(x), _BATCH_SIZE):
        batch = x[start : start + _BATCH_SIZE]
        for i in range(len(batch)):
            terms[i] = _compute_term(np.float64(batch[i]), is_euclidean)
        total += sum_pairwise(terms[: len(batch)])
    return total


@subroutine
def _select_prescale(max_magnitude: float) -> float:
    """Return the divisor that keeps the squares of a vector with `max_magnitude` in range."""
    if max_magnitude == 0 or _MIN_SAFE_MAGNITUDE < max_magnitude < _MAX_SAFE_MAGNITUDE:
        return 1.0
    return max_magnitude


@subroutine
def _compute_term(x: float, is_euclidean: bool) -> float:
    """Return what `x` adds to the sum of a norm: x² or |x|, or 0 if it is not finite."""
    magnitude = abs(x) if abs(x) < np.inf else 0.0
    return magnitude * magnitude if is_euclidean else magnitude


@subroutine
def _finalize_norm(total: float, is_euclidean: bool) -> float:
    """Return the norm for the sum of terms `total`, or 1 for a vector of zeros."""
    norm = math.sqrt(total) if is_euclidean else total
    return 1.0 if total == 0 else norm
