"""The first pass of every fit: it finds the groups, and each column's moments and sketches."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np

from streamscale.accumulators import moments
from streamscale.accumulators.grouped_moments import GroupedMoments
from streamscale.columnar.row_selection import GroupIdResolver
from streamscale.errors import DataError
from streamscale.execution.workers import Workers
from streamscale.fitting.file_totals import FileTotals
from streamscale.fitting.passes import (
    CountedBlocks,
    PassAccumulator,
    run_pass,
    strip_arithmetic_steps,
)
from streamscale.fitting.quantile_samples import Samples
from streamscale.fitting.sampling import Sampler, create_sampler
from streamscale.fitting.tasks import TaskInfo
from streamscale.kernels.blocks import Blocks, MomentBlocks
from streamscale.kernels.step_evaluator import StepEvaluator
from streamscale.messages import format_option
from streamscale.model.array_types import Ints, Records
from streamscale.model.groups import GroupKeys
from streamscale.model.plan import RAGGED, Plan
from streamscale.model.steps import NormalizeAcrossColumns
from streamscale.sources.dataset import Dataset
from streamscale.sources.parquet.file_batches import ParquetFileBatch
from streamscale.sources.source import Scan, Source

if TYPE_CHECKING:
    from streamscale.columnar.groups import GroupIndex

_NO_STEPS = StepEvaluator.from_plans([])


def run_first_pass(
    dataset: Dataset,
    scan: Scan,
    is_prepared: Sequence[bool],
    on_inf: str,
    workers: Workers,
    quantile_sample_size: int,
) -> FirstPassAccumulator:
    """Accumulate the moments of each column of `scan`.

    A column for which `is_prepared` is true also gets prepared moments: those of its values
    after its plan's steps. `on_inf` is the fit option of that name. Unless `quantile_sample_size`
    is 0, each position also gets a sample of up to that size.
    """
    plans = [
        plan.with_arithmetic_steps(plan.steps_before_sections)
        if needs_steps
        else strip_arithmetic_steps(plan)
        for plan, needs_steps in zip(scan.plans, is_prepared, strict=True)
    ]
    # Domains are validated later, since a column may prove to be binary or an identifier.
    evaluator = StepEvaluator.from_plans(plans, strict=False)
    is_read_only = not evaluator.calls and not any(plan.sentinels for plan in plans)
    has_row_norm = any(plan.norm_group and plan.find_step(NormalizeAcrossColumns) for plan in plans)
    accumulator = run_pass(
        dataset,
        replace(scan, is_read_only=is_read_only, accepts_moments=is_read_only),
        partial(
            FirstPassAccumulator,
            plans,
            is_prepared,
            len(scan.rules.by),
            evaluator,
            on_inf,
            quantile_sample_size,
        ),
        moments.MOMENTS.itemsize * sum(plan.width for plan in plans),
        workers,
        "fitting",
        requires_complete_rows=has_row_norm,
        may_divide_columns=not has_row_norm,
    )
    accumulator.sum_groups()
    return accumulator


class FirstPassAccumulator(PassAccumulator):
    """Accumulates moments by group, a sample of each column, and totals for each file.

    Args:
        is_prepared: For each of `plans`, whether to take moments after `evaluator` as well.
        key_count: The number of group key columns.
        quantile_sample_size: The size of a second sample of each position, or 0 for none.
        task_info: None when stored moments are merged, which needs no sample.
    """

    def __init__(
        self,
        plans: Sequence[Plan],
        is_prepared: Sequence[bool],
        key_count: int,
        evaluator: StepEvaluator = _NO_STEPS,
        on_inf: str = "skip",
        quantile_sample_size: int = 0,
        task_info: TaskInfo | None = None,
    ) -> None:
        widths = np.array([plan.width for plan in plans], np.int64)
        super().__init__(create_sampler(widths, task_info) if task_info else None)
        self._quantile_sampler = None
        if task_info and quantile_sample_size:
            self._quantile_sampler = Sampler(widths, task_info, quantile_sample_size)
        self._plans = plans
        self._evaluator = evaluator
        self._on_inf = on_inf
        self.file_totals = FileTotals()

        # `_moments` has a table for each column, followed by one for each prepared column.
        prepared_columns = np.flatnonzero(is_prepared)
        table_columns = np.concatenate([np.arange(len(plans)), prepared_columns])
        self._prepared_table_indices = np.full(len(plans), -1)
        self._prepared_table_indices[prepared_columns] = np.arange(len(plans), len(table_columns))
        # Variable-length lists have only global moments.
        is_grouped = np.array([plan.shape != RAGGED for plan in plans], bool)
        if task_info and task_info.columns:
            widths = widths * np.isin(np.arange(len(plans)), task_info.columns)
        self._moments = GroupedMoments(widths[table_columns], is_grouped[table_columns].tolist())

        self._last_batch_group_count = 0
        self._groups: GroupIndex | None = None
        if key_count:
            from streamscale.columnar import groups  # slow to import, and only `by` needs it

            self._groups = groups.GroupIndex.create_empty(key_count)

    @property
    def group_id_resolver(self) -> GroupIdResolver | None:
        return None if self._groups is None else self._register_groups

    @property
    def group_keys(self) -> GroupKeys | None:
        return None if self._groups is None else self._groups.to_keys()

    def get_moments(self, column_index: int) -> Records:
        """Return a table with a global row, a row per group, and a column per position."""
        return self._moments[column_index]

    def get_prepared_moments(self, column_index: int) -> Records | None:
        """Return the same table as `get_moments` after the column's steps, if it is prepared."""
        table_index = self._prepared_table_indices[column_index]
        return None if table_index < 0 else self._moments[table_index]

    def build_sketches(self) -> Sequence[Records | None]:
        """Return each column's histogram sketches. Call it once, after the pass."""
        column_count = len(self._plans)
        if self.sampler is None:
            return [None] * column_count
        return self.sampler.build_column_sketches(self._moments.gather_global_rows(column_count))

    def build_quantile_samples(self) -> dict[str, Samples]:
        """Return the columns' samples by name, if they were drawn. Call it once, after the pass."""
        sampler = self._quantile_sampler
        if sampler is None:
            return {}
        samples = sampler.get_sorted_samples()
        return {
            plan.name: samples[sampler.get_column_slice(index)]
            for index, plan in enumerate(self._plans)
        }

    def update_from_source(self, source: Source, counted_blocks: CountedBlocks) -> None:
        # A scaler with quantiles cannot be updated, so it stores no digests of its files.
        with nullcontext() if self._quantile_sampler else self.file_totals.collect_digests():
            super().update_from_source(source, self._record_file_statistics(source, counted_blocks))
        if self._on_inf == "error" and self._moments.records["infinite"].any():
            self._validate_no_infinities()

    def update(self, blocks: Blocks) -> None:
        records = self._moments.records
        offsets = self._moments.offsets
        if isinstance(blocks, MomentBlocks):
            indices = offsets[blocks.runs["column"]] + blocks.runs["slot"]
            moments.merge_tables(records, blocks.moments, indices)
            self._quantile_sampler = None
            return
        if self._quantile_sampler:
            self._quantile_sampler.update(blocks, file_label=None)
        moments.update_table(records, offsets, blocks)
        if not self._evaluator.calls:
            return
        table_indices = self._prepared_table_indices
        prepared_offsets = np.where(table_indices < 0, -1, offsets[table_indices])
        for part in blocks.expand_nulls():
            self._evaluator.apply(part)
            moments.update_table(records, prepared_offsets, part)

    def merge(self, other: Self) -> None:
        super().merge(other)
        if self._quantile_sampler and other._quantile_sampler:
            self._quantile_sampler.merge(other._quantile_sampler)
        else:
            self._quantile_sampler = None
        self._moments.merge(other._moments, self._resolve_group_ids(other._groups))
        self.file_totals.merge(other.file_totals)

    def add_moments(self, groups: GroupIndex | None, table: Records) -> None:
        """Merge in stored moments of `groups`.

        `table` joins every column's moments along axis 1, followed by all prepared moments.
        """
        self._moments.add_table(table, self._resolve_group_ids(groups))

    def sum_groups(self) -> None:
        """Compute the global moments from those of the groups. Call it once, at the end."""
        self._moments.sum_groups()

    def _record_file_statistics(
        self, source: Source, counted_blocks: CountedBlocks
    ) -> CountedBlocks:
        """Yield `counted_blocks` unchanged, after counting and sampling them for `source`."""
        file_count = len(source.files) if isinstance(source, ParquetFileBatch) else 1
        for row_count, blocks in counted_blocks:
            self.file_totals.add_rows(source, row_count)
            if isinstance(blocks, MomentBlocks):
                self.sampler = None  # such blocks have no values to sample
            if self.sampler:
                # Files with one group each differ because the groups do, not because of time.
                has_file_statistics = source.location and self._last_batch_group_count != 1
                file_label = source.label if has_file_statistics else None
                self.sampler.update(blocks, file_label, file_count)
            yield row_count, blocks

    def _validate_no_infinities(self) -> None:
        """Raise DataError for an infinity, unless a step such as `clip` has made it finite."""
        for column_index, plan in enumerate(self._plans):
            if not self.get_moments(column_index)["infinite"].any():
                continue
            prepared_moments = self.get_prepared_moments(column_index)
            if prepared_moments is None or prepared_moments["infinite"].any():
                raise DataError(
                    f"column {plan.name!r} holds an infinity; pass "
                    f"{format_option('on_inf', 'skip')} to exclude infinities from the statistics"
                )

    def _resolve_group_ids(self, groups: GroupIndex | None) -> Ints | None:
        return None if groups is None else self._register_groups(groups)

    def _register_groups(self, groups: GroupIndex) -> Ints:
        """Return the ID of each of `groups`, and allocate moments for the new ones."""
        assert self._groups is not None
        self._groups, group_ids = self._groups.merge_groups(groups)
        self._last_batch_group_count = len(groups)
        self._moments.reserve_groups(len(self._groups))
        return group_ids
