"""Evaluates the steps that take their statistics from the values of each cross-section."""

from collections.abc import Mapping, Sequence

import numpy as np

from streamscale.accumulators import moments
from streamscale.columnar.numbers import allocate_array
from streamscale.errors import DataError, OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels import sections as kernels
from streamscale.kernels.blocks import NO_WEIGHTS, RUN, Blocks
from streamscale.kernels.steps import FORWARD_KERNELS
from streamscale.model.array_types import Floats, Ints, Records
from streamscale.model.plan import Plan
from streamscale.model.steps import (
    MAD_TO_STD,
    AbsoluteDeviation,
    Affine,
    SectionMad,
    SectionMinMax,
    SectionRank,
    SectionRobust,
    SectionStandard,
    Step,
)

_MEDIAN = np.array([0.5])


class SectionBlocks(Blocks):
    """Values of one column, in which each run is a complete cross-section."""

    @classmethod
    def from_bounds(cls, values: Floats, column_index: int, bounds: Ints) -> SectionBlocks:
        """Return a view of `values` whose run `i` is from `bounds[i]` to `bounds[i + 1]`."""
        runs = np.zeros(len(bounds) - 1, RUN)
        runs["start"] = bounds[:-1]
        runs["stop"] = bounds[1:]
        runs["column"] = column_index
        return cls(values, runs, NO_WEIGHTS)


@fast_dataclass(eq=False)
class SectionCall:
    """Applies the steps in `step_by_column`, whose keys are indices into `plans`.

    It rejects blocks other than `SectionBlocks`, so no caller can scale a part of a cross-section.
    """

    plans: Sequence[Plan]
    step_by_column: Mapping[int, Step]

    def __call__(self, blocks: Blocks) -> None:
        column_indices = blocks.runs["column"]
        if not isinstance(blocks, SectionBlocks):
            for column_index in self.step_by_column.keys() & np.unique(column_indices).tolist():
                raise build_incomplete_section_error(self.plans[column_index].name)
            return
        column_index = int(column_indices[0])
        step = self.step_by_column.get(column_index)
        if isinstance(step, SectionRank):
            kernels.rank_runs(blocks.values, blocks.runs, _allocate_workspace(blocks.runs))
        elif step is not None:
            _scale_runs(step, blocks, self.plans[column_index].name)


def build_incomplete_section_error(column_name: str) -> OptionError:
    """Return the error for data that cannot hold the cross-sections of the column."""
    return OptionError(
        f"the method of column {column_name!r} has over=, which needs all rows of each group and "
        "their keys, so it cannot transform a single row, a dict of columns, an array or a "
        "tensor; pass a table or files"
    )


def _scale_runs(step: Step, blocks: Blocks, column_name: str) -> None:
    """Compute (x − offset) / scale in place, with the parameters of `step` for each run."""
    runs = blocks.runs.copy()
    runs["column"] = 0
    runs["slot"] = np.arange(len(runs))
    with np.errstate(all="ignore"):
        offset, scale = _compute_parameters(step, Blocks(blocks.values, runs, NO_WEIGHTS))
    table = np.empty((len(runs), 2))
    table[:, 0] = offset
    table[:, 1] = np.where(scale == 0, 1.0, scale)
    if not np.isfinite(table).all():
        raise DataError(
            f"float64 cannot hold the statistics of a group of over= in column {column_name!r}; "
            "change its unit, or put an operation such as clip or asinh first"
        )
    _apply_kernel(Affine.name, blocks.values, runs, table)


def _compute_parameters(step: Step, blocks: Blocks) -> tuple[Floats, Floats]:
    """Return the offset and the scale of each run, whose `slot` is its index."""
    match step:
        case SectionStandard():
            table = _compute_moments(blocks)
            std = np.where(table["count"] > 0, moments.compute_std(table, int(step.ddof[0])), 0.0)
            return np.where(step.center, table["mean"], 0.0), np.where(step.scale, std, 1.0)
        case SectionMinMax():
            table = _compute_moments(blocks)
            low, high = np.where(table["count"] > 0, [table["min"], table["max"]], 0.0)
            return low, high - low
        case SectionRobust():
            probabilities = np.concatenate([step.low, _MEDIAN, step.high])
            low, median, high = _compute_quantiles(blocks.values, blocks.runs, probabilities)
            return np.where(step.center, median, 0.0), np.where(step.scale, high - low, 1.0)
        case SectionMad():
            (median,) = _compute_quantiles(blocks.values, blocks.runs, _MEDIAN)
            deviations = blocks.values.copy()
            _apply_kernel(AbsoluteDeviation.name, deviations, blocks.runs, median[:, None])
            (mad,) = _compute_quantiles(deviations, blocks.runs, _MEDIAN)
            return median, MAD_TO_STD * mad
    raise AssertionError(f"{step.name} is not a linear step on cross-sections")


def _compute_moments(blocks: Blocks) -> Records:
    table = moments.create_table(len(blocks.runs))
    moments.update_table(table, np.zeros(1, np.int64), blocks)
    return table


def _compute_quantiles(values: Floats, runs: Records, probabilities: Floats) -> Floats:
    """Return a matrix with a row for each of `probabilities`, and a column for each of `runs`."""
    quantiles = np.empty((len(probabilities), len(runs)))
    workspace = _allocate_workspace(runs)
    kernels.compute_run_quantiles(values, runs, probabilities.copy(), workspace, quantiles)
    return quantiles


def _apply_kernel(step_name: str, values: Floats, runs: Records, table: Floats) -> None:
    """Apply a step to `runs` of column 0. `table` has a row of parameters for each run."""
    FORWARD_KERNELS[step_name](values, runs, np.array([0, len(runs)]), table)


def _allocate_workspace(runs: Records) -> Ints:
    max_length = int((runs["stop"] - runs["start"]).max())
    return allocate_array(kernels.WORKSPACE_ROW_COUNT, max_length + 1, dtype=np.int64)
