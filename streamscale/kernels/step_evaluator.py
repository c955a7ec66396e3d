"""Evaluates the plans of many columns, with one kernel call for each step that they share."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Protocol

import numpy as np

from streamscale.errors import DataError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels import limits, norms
from streamscale.kernels.blocks import SINGLE, Blocks
from streamscale.kernels.steps import FORWARD_KERNELS, INVERSE_KERNELS
from streamscale.model.array_types import Floats, Ints
from streamscale.model.plan import Plan, build_sentinel_table
from streamscale.model.steps import (
    Affine,
    Mask,
    NormalizeAcrossColumns,
    QuantileCurve,
    SectionStep,
    Step,
)

_MAX_COPIED_KNOT_BYTES = 1 << 19

type _StepByColumn = Mapping[int, Step]
"""Steps of one type, by the index of their column, in ascending order."""


class _KernelCall(Protocol):
    """A kernel that is bound to its parameters."""

    def __call__(self, blocks: Blocks) -> None: ...


@fast_dataclass
class StepEvaluator:
    """A sequence of kernel calls. Column `i` of the blocks is transformed by plan `i`."""

    calls: tuple[_KernelCall, ...]

    @classmethod
    def from_plans(
        cls,
        plans: Sequence[Plan],
        *,
        inverse: bool = False,
        strict: bool = True,
        build_section_call: Callable[[_StepByColumn], _KernelCall] | None = None,
    ) -> StepEvaluator:
        """Return an evaluator of the plans' arithmetic steps, or of their inverses.

        If `strict`, a value outside a step's domain raises `DataError`. Plans with a
        `SectionStep` require `build_section_call`.
        """
        if inverse:
            queues = [
                [step for step in reversed(plan.arithmetic_steps) if step.has_inverse]
                for plan in plans
            ]
        else:
            queues = [list(plan.arithmetic_steps) for plan in plans]

        calls: list[_KernelCall] = []
        for step_by_column in _schedule_steps(queues):
            step_type = type(next(iter(step_by_column.values())))
            if step_type is NormalizeAcrossColumns:
                calls += _build_row_norm_calls(plans, step_by_column)
                continue
            if issubclass(step_type, SectionStep):
                assert build_section_call is not None
                calls.append(build_section_call(step_by_column))
                continue
            if strict and not inverse and step_type.domain_lower_bound is not None:
                calls.append(_build_domain_check(plans, step_by_column))
            if step_type is QuantileCurve:
                calls += _build_curve_calls(len(plans), step_by_column, inverse)
                continue
            packed_parameters = _pack_parameters(len(plans), step_by_column)
            calls.append(_StepCall(step_type.name, inverse, *packed_parameters))
        return cls(tuple(calls))

    @classmethod
    def from_sentinels(cls, plans: Sequence[Plan], dtypes: Iterable[str | None]) -> StepEvaluator:
        """Return an evaluator that replaces the plans' sentinels with NaN.

        `dtypes` has the type in which each column is stored, or None for an absent column.
        """
        if not any(plan.sentinels for plan in plans):
            return cls(())
        sentinels_by_column = [
            plan.list_stored_sentinels(dtype) if dtype else []
            for plan, dtype in zip(plans, dtypes, strict=False)
        ]
        if not any(sentinels_by_column):
            return cls(())
        padded_rows = build_sentinel_table(sentinels_by_column)
        tables = [
            row[None] if sentinels else None
            for sentinels, row in zip(sentinels_by_column, padded_rows, strict=True)
        ]
        return cls((_StepCall(Mask.name, False, *pack_tables(tables)),))

    def apply(self, blocks: Blocks) -> None:
        """Transform `blocks.values` in place."""
        for call in self.calls:
            call(blocks)

    def get_affine_table(self) -> Floats | None:
        """Return the offsets and scales, if every column has only one forward affine step.

        The table has a row for each `stat_index` of each column.
        """
        match self.calls:
            case [_StepCall(Affine.name, False, row_offsets, table)] if np.diff(row_offsets).all():
                return table
        return None

    def find_column_affine_table(self, column: int) -> Floats | None:
        """Return a view of the offsets and scales of the first forward affine step of `column`."""
        for call in self.calls:
            match call:
                case _StepCall(Affine.name, False, row_offsets, table):
                    if row_offsets[column] < row_offsets[column + 1]:
                        return table[row_offsets[column] : row_offsets[column + 1]]
        return None

    def split_at_norms(self) -> Iterator[StepEvaluator]:
        """Yield the parts before, between and after the norms across columns."""
        for is_norm, calls in groupby(self.calls, lambda call: isinstance(call, _RowNormCall)):
            if not is_norm:
                yield StepEvaluator(tuple(calls))


def pack_tables(tables: Sequence[Floats | None]) -> tuple[Ints, Floats]:
    """Stack one table for each column, and return `(row_offsets, table)` as kernels take them."""
    row_counts = [0 if table is None else len(table) for table in tables]
    stacked_table = np.concatenate([table for table in tables if table is not None])
    return np.cumsum([0, *row_counts]), np.ascontiguousarray(stacked_table)


def build_domain_error(column_name: str, step_type: type[Step], value: float) -> DataError:
    """Return the error for a `value` that is not above `step_type.domain_lower_bound`."""
    lower_bound = step_type.domain_lower_bound
    assert lower_bound is not None
    suggested_low = "0" if lower_bound < 0 else "1e-6"
    return DataError(
        f"column {column_name!r} gives {step_type.name} the value {value:g}, and its domain is the "
        f"values above {lower_bound:g}; put an operation such as clip(low={suggested_low}) before "
        "it, or use asinh"
    )


def validate_preserves_zero(plans: Sequence[Plan], evaluator: StepEvaluator) -> None:
    """Raise unless `evaluator` maps 0 to 0 in every column, at its end and before each norm."""
    widths = np.array([plan.width for plan in plans])
    columns = np.repeat(np.arange(len(plans)), widths)
    positions = np.arange(len(columns)) - (np.cumsum(widths) - widths)[columns]
    zeros = Blocks.from_matrix(np.zeros((len(columns), 1)), columns, positions)
    for part in evaluator.split_at_norms():
        part.apply(zeros)
        nonzero_indices = np.flatnonzero(zeros.values)
        if len(nonzero_indices):
            index = nonzero_indices[0]
            name = plans[columns[index]].name
            if name == "*":  # one plan for all columns of an array, which are named by index
                name = str(index)
            raise DataError(
                f"the method of column {name!r} takes 0 to {zeros.values[index]:g}, so a sparse "
                "matrix would not stay sparse; use a method that preserves zero, such as "
                "standard(center=False), robust(center=False), maxabs, log1p or l2, or pass a "
                "dense array"
            )


def _schedule_steps(queues: Sequence[list[Step]]) -> Iterator[_StepByColumn]:
    """Empty the columns' queues, yielding together the next steps that one kernel call can take.

    A norm across columns is deferred until it is the only type of step left at the queues' heads.
    """
    while any(queues):
        columns_by_signature: dict[object, list[int]] = defaultdict(list)
        for column, queue in enumerate(queues):
            if queue:
                step = queue[0]
                knot_count = step.knots.shape[1] if isinstance(step, QuantileCurve) else 0
                columns_by_signature[type(step), knot_count].append(column)
        norm_columns = columns_by_signature.pop((NormalizeAcrossColumns, 0), [])
        # The longest queues advance first, so that their later steps can share calls with others.
        next_columns = max(
            columns_by_signature.values(),
            key=lambda columns: len(queues[columns[0]]),
            default=norm_columns,
        )
        yield {column: queues[column].pop(0) for column in next_columns}


def _build_curve_calls(
    column_count: int, step_by_column: _StepByColumn, inverse: bool
) -> Iterator[_StepCall]:
    """Yield a call for each large table of knots, which is not copied, and one for the others."""
    small_tables: list[Floats | None] = [None] * column_count
    for column, step in step_by_column.items():
        (knots,) = step.parameters
        if knots.nbytes <= _MAX_COPIED_KNOT_BYTES:
            small_tables[column] = knots
        else:
            row_offsets = len(knots) * (np.arange(column_count + 1) > column)
            table = np.ascontiguousarray(knots)
            table.setflags(write=False)
            yield _StepCall(step.name, inverse, row_offsets, table)
    if any(table is not None for table in small_tables):
        row_offsets, table = pack_tables(small_tables)
        table.setflags(write=False)  # so that the kernel has one signature
        yield _StepCall(QuantileCurve.name, inverse, row_offsets, table)


def _pack_parameters(column_count: int, step_by_column: _StepByColumn) -> tuple[Ints, Floats]:
    """Return the result of `pack_tables` for tables with a column for each parameter."""
    arrays_by_parameter = list(
        zip(*(step.parameters for step in step_by_column.values()), strict=True)
    )
    # A kernel skips a column that has no row, so a step without parameters gets one.
    arrays_by_parameter = arrays_by_parameter or [(np.zeros(1),) * len(step_by_column)]
    row_counts = np.zeros(1 + column_count, np.int64)
    row_counts[1:][list(step_by_column)] = list(map(len, arrays_by_parameter[0]))
    table = np.empty((row_counts.sum(), len(arrays_by_parameter)))
    for arrays, table_column in zip(arrays_by_parameter, table.T, strict=True):
        np.concatenate(arrays, out=table_column)
    return row_counts.cumsum(), table


@fast_dataclass
class _StepCall:
    """Applies one type of step to the columns that have rows in `table`."""

    step_name: str
    is_inverse: bool
    row_offsets: Ints
    table: Floats

    def __call__(self, blocks: Blocks) -> None:
        kernels = INVERSE_KERNELS if self.is_inverse else FORWARD_KERNELS
        kernels[self.step_name](blocks.values, blocks.runs, self.row_offsets, self.table)


@fast_dataclass
class _DomainCheck:
    """Raises `DataError` for a value that is not above its column's lower bound in `table`."""

    step: Step
    """One of the steps that are checked, for the error message."""
    column_names: dict[int, str]
    row_offsets: Ints
    table: Floats

    def __call__(self, blocks: Blocks) -> None:
        run_index = limits.find_run_outside_domain(
            blocks.values, blocks.weights, blocks.runs, self.row_offsets, self.table
        )
        if run_index < 0:
            return
        run = blocks.runs[run_index]
        run_slice = slice(run["start"], run["stop"])
        values = blocks.values[run_slice]
        if run["kind"] != SINGLE:
            values = values[blocks.weights[run_slice] > 0]
        column_name = self.column_names[run["column"]]
        raise build_domain_error(column_name, type(self.step), np.nanmin(values))


def _build_domain_check(plans: Sequence[Plan], step_by_column: _StepByColumn) -> _DomainCheck:
    step = next(iter(step_by_column.values()))
    column_names = {column: plans[column].name for column in step_by_column}
    bound_table = np.array([[step.domain_lower_bound]], np.float64)
    tables = [bound_table if column in step_by_column else None for column in range(len(plans))]
    return _DomainCheck(step, column_names, *pack_tables(tables))


@fast_dataclass
class _RowNormCall:
    """Normalizes the rows of one norm group.

    Blocks without `row_indices` must hold the same rows at each position, in the same order.
    """

    vector_offsets: Ints
    """For each column, the index of its first position in a row's vector; −1 outside the group."""
    widths: Ints
    """The number of positions of each column."""
    is_euclidean: bool

    def __call__(self, blocks: Blocks) -> None:
        runs = blocks.runs[self.vector_offsets[blocks.runs["column"]] >= 0]
        columns = runs["column"]
        vector_indices = self.vector_offsets[columns] + runs["slot"] % self.widths[columns]
        # With groups, a position has one run for each group, and those runs are adjacent.
        _, first_run_indices = np.unique(vector_indices, return_index=True)
        if blocks.row_indices is not None:
            workspace = np.zeros((2, blocks.row_indices.max(initial=0) + 1))
            first_runs = runs[first_run_indices]
            norms.normalize_sparse_rows(
                blocks.values, first_runs, blocks.row_indices, workspace, self.is_euclidean
            )
        elif len(first_run_indices):
            row_count = int((runs["stop"] - runs["start"]).sum()) // len(first_run_indices)
            column_starts = runs["start"][first_run_indices]
            norms.normalize_dense_rows(blocks.values, column_starts, row_count, self.is_euclidean)


def _build_row_norm_calls(
    plans: Sequence[Plan], step_by_column: _StepByColumn
) -> Iterator[_RowNormCall]:
    """Yield a call for each norm group among the columns of `step_by_column`."""

    def get_sort_key(column: int) -> tuple[int, str]:
        return len(plans[column].name), plans[column].name  # "9" comes before "10"

    # Columns are summed in the order of their names, so the bits do not depend on the data's order.
    columns_by_norm_group = defaultdict(list)
    for column in sorted(step_by_column, key=get_sort_key):
        columns_by_norm_group[plans[column].norm_group].append(column)

    widths = np.array([plan.width for plan in plans])
    for columns in columns_by_norm_group.values():
        vector_offsets = np.full(len(plans), -1)
        vector_offsets[columns] = np.cumsum(widths[columns]) - widths[columns]
        step = step_by_column[columns[0]]
        assert isinstance(step, NormalizeAcrossColumns)
        yield _RowNormCall(vector_offsets, widths, is_euclidean=bool(step.order[0] == 2))
