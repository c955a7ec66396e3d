"""The statistics of new data that drift detection needs, by column, group and position."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np

from streamscale.accumulators import moments
from streamscale.columnar.groups import GroupIndex
from streamscale.diagnostics.comparison_data import ComparisonAccumulator, ComparisonData
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.fitting.tasks import TaskInfo
from streamscale.kernels.blocks import NO_WEIGHTS, SINGLE, WEIGHTED, Blocks
from streamscale.kernels.limits import count_out_of_range
from streamscale.kernels.steps import apply_clip
from streamscale.model.array_types import Floats, Ints, Records
from streamscale.model.plan import RAGGED

_MOMENT_TABLE_COUNT = 3  # of the values, the clipped values and the weights
_FILE_LABEL = "new data"  # the sampler treats all new data as one file


@fast_dataclass
class ObservedStatistics:
    """One column of the new data. Each array has the shape of the column's training moments."""

    moments: Records
    clipped_moments: Records
    """The moments after clipping to the training range, so that no outlier masks other values."""
    weight_moments: Records
    """The moments of the sample weights; empty records if there are none."""
    outside_counts: Ints
    """The number of finite values outside the training range."""
    list_length: float
    """For a column with `l1` or `l2`, the length of every nonempty list; NaN if they differ."""

    def select_groups(self, group_ids: Ints) -> ObservedStatistics:
        return ObservedStatistics(
            self.moments[group_ids],
            self.clipped_moments[group_ids],
            self.weight_moments[group_ids],
            self.outside_counts[group_ids],
            self.list_length,
        )


def accumulate_drift_statistics(data: ComparisonData, *, with_sample: bool) -> DriftAccumulator:
    """Run one pass over `data`. `with_sample` also draws a sample to compare with the sketches."""
    columns = data.readable_columns
    tables = [data.get_training_moments(column).reshape(-1) for column in columns]
    training_moments = moments.concatenate_tables(tables)
    training_ranges = np.column_stack([training_moments["min"], training_moments["max"]])
    training_ranges[training_moments["count"] == 0] = -np.inf, np.inf
    create_accumulator = partial(
        DriftAccumulator,
        np.cumsum([0, *map(len, tables)]),
        training_ranges,
        np.flatnonzero([column.plan.shape == RAGGED for column in columns]),
        data.training_groups,
        [column.plan.width for column in columns] if with_sample else [],
    )
    accumulator_bytes = _MOMENT_TABLE_COUNT * training_moments.nbytes
    return data.run_pass(create_accumulator, accumulator_bytes, "checking")


class DriftAccumulator(ComparisonAccumulator):
    """Accumulates all columns in flat tables, so that a wide dataset takes few kernel calls.

    Args:
        column_offsets: The index of each column's first statistic, followed by their total count.
        training_ranges: A row with the training minimum and maximum of each statistic.
        ragged_column_indices: The columns of variable-length lists.
    """

    def __init__(
        self,
        column_offsets: Ints,
        training_ranges: Floats,
        ragged_column_indices: Ints,
        training_groups: GroupIndex | None,
        sampled_widths: Sequence[int],
        task_info: TaskInfo,
    ) -> None:
        super().__init__(training_groups, sampled_widths, task_info)
        self._column_offsets = column_offsets
        self._training_ranges = training_ranges
        self._ragged_column_indices = ragged_column_indices
        stat_count = len(training_ranges)
        self._moments = moments.create_table((_MOMENT_TABLE_COUNT, stat_count))
        self._length_moments = moments.create_table(len(column_offsets) - 1)
        self._range_counts = np.zeros((stat_count, 3), np.int64)  # below, above, infinite

    def update(self, blocks: Blocks) -> None:
        value_moments, clipped_moments, weight_moments = self._moments
        moments.update_table(value_moments, self._column_offsets, blocks)
        if self.sampler:
            self.sampler.update(blocks, _FILE_LABEL)

        weighted_runs = blocks.runs[blocks.runs["kind"] == WEIGHTED]
        if len(weighted_runs):
            weighted_runs["kind"] = SINGLE
            weights_as_values = Blocks(blocks.weights, weighted_runs, NO_WEIGHTS)
            moments.update_table(weight_moments, self._column_offsets, weights_as_values)

        self._update_length_moments(blocks.runs)
        self._count_and_clip_outliers(blocks)
        moments.update_table(clipped_moments, self._column_offsets, blocks)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._range_counts += other._range_counts
        moments.merge_tables(self._moments, other._moments)
        moments.merge_tables(self._length_moments, other._length_moments)

    def get_column_statistics(self, column_index: int, width: int) -> ObservedStatistics:
        """Return the statistics of one column, which has `width` positions."""
        start, stop = self._column_offsets[column_index : column_index + 2]
        tables = self._moments[:, start:stop].reshape(_MOMENT_TABLE_COUNT, -1, width)
        value_moments, clipped_moments, weight_moments = tables
        outside_counts = self._range_counts[start:stop, :2].sum(axis=1).reshape(-1, width)
        lengths = self._length_moments[column_index]
        list_length = lengths["max"] if lengths["min"] == lengths["max"] else np.nan
        return ObservedStatistics(
            value_moments, clipped_moments, weight_moments, outside_counts, list_length
        )

    def _update_length_moments(self, runs: Records) -> None:
        """Record the list lengths of the ragged columns, in which each run is one list."""
        for column_index in self._ragged_column_indices:
            lengths = (runs["stop"] - runs["start"])[runs["column"] == column_index]
            blocks = Blocks.from_matrix(lengths[lengths > 0].astype(np.float64)[None])
            moments.update_table(self._length_moments, np.array([column_index]), blocks)

    def _count_and_clip_outliers(self, blocks: Blocks) -> None:
        """Count the values outside the training range, and clip them. Infinities become NaN."""
        # The kernel counts per column, so each statistic is presented as a column of its own.
        runs = blocks.runs.copy()
        runs["column"] = self._column_offsets[runs["column"]] + runs["slot"]
        runs["slot"] = 0
        ranges = self._training_ranges
        offsets = np.arange(len(ranges) + 1)
        values = blocks.values
        has_infinity = count_out_of_range(
            values, blocks.weights, runs, offsets, ranges, self._range_counts
        )
        if has_infinity:
            values[np.isinf(values)] = np.nan
        apply_clip(values, runs, offsets, ranges)
