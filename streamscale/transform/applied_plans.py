"""Checking the columns that a transform selects, and deriving their plans, types and ranges."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamscale.accumulators import moments
from streamscale.errors import OptionError
from streamscale.messages import format_names, format_option
from streamscale.model.array_types import Floats, Ints
from streamscale.model.model import Column, Model
from streamscale.model.plan import Plan, get_float_dtype
from streamscale.model.steps import Cast, Scope, TrainingRange
from streamscale.options.fields import FLOAT_TYPES
from streamscale.options.transform import TransformOptions

_MAX_BATCH_RECORDS = 1 << 14


def validate_selection(
    model: Model, columns: Sequence[Column], options: TransformOptions, inverse: bool
) -> None:
    """Raise OptionError if the selected `columns` of `model` cannot be applied as requested."""
    if not columns:
        raise OptionError("the scaler has only labels; name them with columns")
    if options.dtype == "original" and not inverse:
        raise OptionError("dtype='original' is for an inverse; scaled values are floats")
    if inverse:
        section_names = [column.name for column in columns if column.plan.scope is Scope.SECTION]
        if section_names:
            raise OptionError(
                f"over= stores no statistics, so {format_names(section_names)} cannot be "
                "inverted; name the other columns with columns"
            )
        normalized_names = [column.name for column in columns if column.plan.scope is Scope.ROW]
        if normalized_names:
            raise OptionError(
                f"l1 and l2 discard each vector's length, so {format_names(normalized_names)} "
                "cannot be inverted; name the other columns with columns"
            )
    group_sizes = Counter(column.plan.norm_group for column in model.columns)
    selected_sizes = Counter(column.plan.norm_group for column in columns)
    for norm_group, selected_size in selected_sizes.items():
        if norm_group is not None and selected_size != group_sizes[norm_group]:
            names = [
                column.name for column in model.columns if column.plan.norm_group == norm_group
            ]
            raise OptionError(f"a norm spans {format_names(names)}, so choose all of them or none")


def build_applied_plan(plan: Plan, dtype: str | None, inverse: bool) -> Plan:
    """Return `plan` with the output `dtype` and, if `inverse`, only its invertible steps.

    A plan that keeps its dtype, such as a binary column's, does so whatever `dtype` is.
    """
    if plan.keeps_dtype:
        return replace(plan, steps=()) if inverse else plan
    if not inverse:
        return plan.with_cast(dtype) if dtype else plan
    if dtype == "original":
        dtype = plan.dtype
    invertible_steps = (step for step in plan.arithmetic_steps if step.has_inverse)
    return replace(plan, steps=(*invertible_steps, Cast(dtype or get_float_dtype(plan.dtype))))


def prepend_training_range(plan: Plan, column: Column) -> Plan:
    """Return the inverse `plan` of `column`, with a step that clamps its results.

    A column that is not scaled has no results. A position without training values has no bounds.
    """
    if plan.keeps_dtype:
        return plan
    table = moments.fill_empty_groups(column.moments).reshape(-1)
    has_range = table["min"] <= table["max"]
    if not has_range.any() and not moments.count_all_values(table).any():
        raise OptionError(
            f"{format_option('clip', True)} needs the training range of each column, which a "
            "scaler lacks if it was made by from_sklearn, or by from_stats without min and max"
        )
    low = np.where(has_range, table["min"], -np.inf)
    high = np.where(has_range, table["max"], np.inf)
    return replace(plan, steps=(TrainingRange(low, high), *plan.steps))


def select_matrix_dtype(
    columns: Sequence[Column], output_dtypes: Sequence[str], dtype_option: str | None
) -> np.dtype:
    """Return one dtype for the results of all `columns`. Any dtype holds a binary column."""
    default_dtype = dtype_option if dtype_option in FLOAT_TYPES else "float64"
    required_dtypes = set()
    for column, dtype in zip(columns, output_dtypes, strict=True):
        if not column.plan.keeps_dtype:
            required_dtypes.add("float64" if dtype.startswith("decimal") else dtype)
        elif not column.may_be_binary:
            required_dtypes.add(default_dtype)
    return np.result_type(*required_dtypes or [default_dtype])


def build_range_table(columns: Sequence[Column], inverse: bool) -> tuple[Ints, Floats]:
    """Return the offset of each column's rows, and a table of training minimums and maximums.

    A column has a row for each group and position. The range is unbounded for an inverse, and for
    a column whose statistics were given.
    """
    row_counts = [column.moments.size for column in columns]
    offsets = np.cumsum([0, *row_counts])
    ranges = np.tile([-np.inf, np.inf], (offsets[-1], 1))
    if inverse:
        return offsets, ranges
    # One NumPy call serves many small tables, and a large one is not copied.
    batch_size = max(_MAX_BATCH_RECORDS // max(row_counts), 1)
    for start in range(0, len(columns), batch_size):
        batch = columns[start : start + batch_size]
        tables = [moments.fill_empty_groups(column.moments) for column in batch]
        table = tables[0].reshape(-1) if len(batch) == 1 else moments.concatenate_tables(tables)
        bounds = offsets[start : start + batch_size + 1]
        has_values = np.logical_or.reduceat(table["count"] != 0, bounds[:-1] - bounds[0])
        is_bounded = has_values.repeat(np.diff(bounds))
        minimums, maximums = ranges[bounds[0] : bounds[-1]].T
        np.copyto(minimums, table["min"], where=is_bounded)
        np.copyto(maximums, table["max"], where=is_bounded)
    return offsets, ranges
