"""Tables of counts, extremes, means and variances, with one record per group and position."""

from collections.abc import Iterable

import numpy as np

from streamscale.kernels.blocks import Blocks, InterleavedBlocks
from streamscale.model.array_types import Floats, Ints, Records

MOMENTS = np.dtype(
    [
        ("count", np.float64),  # of finite values
        ("missing", np.float64),
        ("infinite", np.float64),
        ("weight", np.float64),  # of the finite values: their count, unless the fit is weighted
        ("min", np.float64),
        ("max", np.float64),
        ("mean", np.float64),
        ("residual", np.float64),  # the exact mean minus `mean`
        ("squares", np.float64),  # the sum of squared deviations from the mean
    ]
)

_EMPTY_RECORD = [{"min": np.inf, "max": -np.inf}.get(name, 0.0) for name in MOMENTS.names or ()]

# Below this, squared deviations have lost digits to underflow.
_MIN_VARIANCE = 1e-290


def create_table(shape: int | tuple[int, ...]) -> Records:
    """Return an array of `MOMENTS` records that have counted no value."""
    table = np.empty(shape, MOMENTS)
    clear_table(table)
    return table


def clear_table(table: Records) -> None:
    """Set each record of the contiguous `table` to one that has counted no value."""
    # One assignment through a float view is much faster than one per field.
    table.view(np.float64).reshape(-1, len(_EMPTY_RECORD))[:] = _EMPTY_RECORD


def concatenate_tables(tables: Iterable[Records]) -> Records:
    """Join `tables` into a flat, read-only one. `np.concatenate` takes microseconds per dtype."""
    return np.frombuffer(b"".join(table.tobytes() for table in tables), MOMENTS)


def update_table(table: Records, column_offsets: Ints, blocks: Blocks) -> None:
    """Add `blocks` to the flat `table`, in which column `c` starts at `column_offsets[c]`.

    A column whose offset is negative is skipped.
    """
    from streamscale.kernels import moments as kernels  # loading a scaler needs no kernel

    if isinstance(blocks, InterleavedBlocks):
        kernels.update_interleaved_moments(blocks.values, blocks.runs, column_offsets, table)
    else:
        kernels.update_moments(blocks.values, blocks.weights, blocks.runs, column_offsets, table)


def merge_tables(table: Records, other_table: Records, indices: Ints | None = None) -> None:
    """Merge `other_table[i]` into `table[indices[i]]`, or by default into `table[i]`.

    All three arrays are indexed as if they were flattened.
    """
    from streamscale.kernels.moments import merge_moments

    if indices is None:
        indices = np.arange(other_table.size)
    other_table = np.require(other_table, requirements=["C", "W"])
    merge_moments(table.reshape(-1), indices.reshape(-1), other_table.reshape(-1))


def count_all_values(table: Records) -> Floats:
    """Return each record's total of finite, missing and infinite values."""
    return table["count"] + table["missing"] + table["infinite"]  # type: ignore[no-any-return]


def compute_std(table: Records, ddof: int) -> Floats:
    """Return each record's standard deviation.

    It is NaN if the weight does not exceed `ddof`, or if float64 cannot hold the variance.
    """
    with np.errstate(all="ignore"):
        variance = table["squares"] / (table["weight"] - ddof)
        is_valid = (table["weight"] > ddof) & (variance > _MIN_VARIANCE) & (variance < np.inf)
        std = np.where(is_valid, np.sqrt(variance), np.nan)
    return np.where(table["min"] == table["max"], 0.0, std)


def fill_missing(table: Records, fill_values: Floats) -> Records:
    """Return the moments that the flat `table` would hold if its missing values were filled.

    `fill_values` has an entry per record, or fewer entries that are repeated cyclically.
    """
    fill_table = create_table(len(table))
    fill_table["count"] = table["missing"]
    fill_table["weight"] = table["missing"]
    has_missing = table["missing"] > 0
    for field in ("min", "max", "mean"):
        fill_table[field][has_missing] = np.resize(fill_values, len(table))[has_missing]
    result = table.copy()
    result["missing"] = 0
    merge_tables(result, fill_table)
    return result


def fill_empty_groups(table: Records) -> Records:
    """Replace each record of `table` whose count is 0 with the global record in row 0."""
    if len(table) == 1:
        return table
    has_values = table["count"] > 0
    if has_values[1:].all():
        return table
    return np.where(has_values, table, table[0])
