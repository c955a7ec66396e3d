"""Each column's histogram before and after scaling: of a source, or from the scaler's sketches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Self

import numpy as np

from streamscale.accumulators import moments, sketches
from streamscale.columnar.groups import GroupIndex
from streamscale.diagnostics.comparison_data import ComparisonAccumulator, ComparisonData
from streamscale.diagnostics.report.axes import MAX_BAR_COUNT, build_axes
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.fitting.passes import strip_arithmetic_steps
from streamscale.fitting.tasks import TaskInfo
from streamscale.kernels.bins import ABOVE_INDEX, BELOW_INDEX, FIRST_BIN_INDEX, update_histograms
from streamscale.kernels.blocks import Blocks
from streamscale.kernels.step_evaluator import StepEvaluator
from streamscale.model.array_types import Floats, Ints, Records
from streamscale.model.model import Column, Model
from streamscale.model.plan import is_integer_dtype
from streamscale.model.steps import Scope

_SYNTHETIC_VALUES_PER_COLUMN = 2000
_MIN_SYNTHETIC_VALUES_PER_POSITION = 100


@fast_dataclass
class Histogram:
    """The counts of equal bins from `low` to `high`, and of the values outside that range."""

    low: float
    high: float
    counts: Ints
    below_count: int = 0
    """Includes −∞, and values outside the domain of a logarithm."""
    above_count: int = 0

    @property
    def total_count(self) -> int:
        return int(self.counts.sum()) + self.below_count + self.above_count

    def trim_empty_bins(self) -> Histogram:
        """Return a copy without empty bins at either end, merged into at most MAX_BAR_COUNT."""
        nonempty_indices = np.flatnonzero(self.counts)
        if not len(nonempty_indices):
            return replace(self, counts=self.counts[:1])
        start = nonempty_indices[0]
        stop = nonempty_indices[-1] + 1
        edges = np.linspace(self.low, self.high, len(self.counts) + 1)
        counts = self.counts[start:stop]
        bins_per_bar = math.ceil(len(counts) / MAX_BAR_COUNT)
        counts = np.add.reduceat(counts, np.arange(0, len(counts), bins_per_bar))
        return replace(self, low=edges[start], high=edges[stop], counts=counts)


@fast_dataclass
class ReportHistograms:
    """The histograms of a report, and facts about the source that they show, if any."""

    by_column: Mapping[str, Sequence[Histogram]]
    """The histogram before scaling, followed by the one after scaling if that is available."""
    source_row_count: int | None = None
    """None if the histograms are estimates from the scaler's sketches."""
    unreadable_reasons: Mapping[str, str] = field(default_factory=dict)
    unseen_group_count: int = 0
    source_sketches: Mapping[str, Records] = field(default_factory=dict)
    """Sketches of the source, which serve the warnings if the scaler has none."""


def compute_source_histograms(data: ComparisonData) -> ReportHistograms:
    """Return exact histograms of `data`, from one pass."""
    columns = data.readable_columns
    if not columns:
        return ReportHistograms({}, 0, data.unreadable_reasons)
    # A pass does not keep the rows of a cross-section together.
    section_names = {column.name for column in columns if column.plan.scope is Scope.SECTION}
    plans = [
        strip_arithmetic_steps(column.plan) if column.name in section_names else column.plan
        for column in columns
    ]
    axes = build_axes(columns, [data.get_training_moments(column) for column in columns], plans)
    evaluator = StepEvaluator.from_plans(plans, strict=False)
    sampled_widths = [plan.width for plan in plans] if columns[0].sketch is None else []
    accumulator = data.run_pass(
        partial(_HistogramAccumulator, evaluator, axes, data.training_groups, sampled_widths),
        8 * int(axes["bin_count"].sum()),
        "drawing",
        requires_complete_rows=any(plan.norm_group for plan in plans),
    )

    names = [column.name for column in columns]
    source_sketches = {}
    if accumulator.sampler:
        global_moments = moments.concatenate_tables(column.moments[0] for column in columns)
        sketch_tables = accumulator.sampler.build_column_sketches(global_moments)
        source_sketches = dict(zip(names, sketch_tables, strict=True))
    by_column = {}
    for index, name in enumerate(names):
        before, after = accumulator.get_histograms(index)
        by_column[name] = [before] if name in section_names else [before, after]
    return ReportHistograms(
        by_column=by_column,
        source_row_count=accumulator.row_count,
        unreadable_reasons=data.unreadable_reasons,
        unseen_group_count=len(accumulator.unseen_groups or ()),
        source_sketches=source_sketches,
    )


def estimate_training_histograms(model: Model) -> ReportHistograms:
    """Return approximate histograms of the training data, from the sketches in `model`.

    A column whose result depends on its group or its row gets no histogram after scaling.
    """
    columns = [column for column in model.columns if column.sketch is not None]
    if not columns:
        return ReportHistograms({})
    plans = [
        column.plan if column.plan.scope == Scope.VALUE else strip_arithmetic_steps(column.plan)
        for column in columns
    ]
    axes = build_axes(columns, [column.moments[:1] for column in columns], plans)
    evaluator = StepEvaluator.from_plans(plans, strict=False)
    accumulator = _HistogramAccumulator(evaluator, axes, None, [], TaskInfo())
    by_column = {}
    for column_index, column in enumerate(columns):
        values = _generate_synthetic_values(column)
        accumulator.update(Blocks.from_matrix(values, column_index, np.arange(len(values))))
        before, after = accumulator.get_histograms(column_index)
        by_column[column.name] = [before, after] if column.plan.scope == Scope.VALUE else [before]
    return ReportHistograms(by_column)


def _generate_synthetic_values(column: Column) -> Floats:
    """Return a row per position with its training extremes, followed by estimated quantiles.

    If the column's plan fills missing values, each row has NaN in the training proportion.
    """
    assert column.sketch is not None
    width = column.plan.width
    row_length = max(_SYNTHETIC_VALUES_PER_COLUMN // width, _MIN_SYNTHETIC_VALUES_PER_POSITION)
    values = np.full((width, row_length), np.nan)
    for row, sketch, record in zip(values, column.sketch, column.moments[0], strict=True):
        row[:2] = record["min"], record["max"]
        if not sketch["sample_size"]:
            continue
        filled_count = record["missing"] if column.plan.fills_nulls else 0
        finite_fraction = record["count"] / (record["count"] + filled_count)
        quantile_count = int((row_length - 2) * finite_fraction)
        probabilities = (np.arange(quantile_count) + 0.5) / quantile_count
        row[2 : 2 + quantile_count] = sketches.estimate_quantiles(sketch, record, probabilities)
    # A sketch's bin includes its lower edge and excludes its upper edge, so integers round down.
    return np.floor(values) if is_integer_dtype(column.plan.dtype) else values


class _HistogramAccumulator(ComparisonAccumulator):
    """Counts values before and after `evaluator`, into the `axes` that `build_axes` returned."""

    def __init__(
        self,
        evaluator: StepEvaluator,
        axes: Records,
        training_groups: GroupIndex | None,
        sampled_widths: Sequence[int],
        task_info: TaskInfo,
    ) -> None:
        super().__init__(training_groups, sampled_widths, task_info)
        self._evaluator = evaluator
        self._axes = axes
        self._counts = np.zeros(int((FIRST_BIN_INDEX + axes["bin_count"]).sum()), np.int64)

    def update(self, blocks: Blocks) -> None:
        if self.sampler:
            self.sampler.update(blocks, file_label=None)
        raw_axes, scaled_axes = self._axes
        for part in blocks.expand_nulls():
            update_histograms(part.values, part.weights, part.runs, raw_axes, self._counts)
            self._evaluator.apply(part)
            update_histograms(part.values, part.weights, part.runs, scaled_axes, self._counts)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._counts += other._counts

    def get_histograms(self, column_index: int) -> tuple[Histogram, Histogram]:
        """Return one column's histograms before and after scaling."""
        before, after = map(self._get_histogram, self._axes[:, column_index])
        # A value outside the domain of a logarithm became NaN, which was not counted.
        invalid_count = max(before.total_count - after.total_count, 0)
        after = replace(after, below_count=after.below_count + invalid_count)
        if len(after.counts) > MAX_BAR_COUNT:
            after = after.trim_empty_bins()
        return before, after

    def _get_histogram(self, axis: np.void) -> Histogram:
        counters = self._counts[axis["offset"] :]
        return Histogram(
            low=float(axis["low"]),
            high=float(axis["high"]),
            counts=counters[FIRST_BIN_INDEX : FIRST_BIN_INDEX + axis["bin_count"]],
            below_count=int(counters[BELOW_INDEX]),
            above_count=int(counters[ABOVE_INDEX]),
        )
