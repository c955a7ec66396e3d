"""One pass over a dataset: its tasks run in parallel, and their accumulators merge in order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Self

from streamscale.accumulators.requests import Accumulator
from streamscale.columnar.row_selection import GroupIdResolver
from streamscale.errors import DataError, FormatError
from streamscale.execution.workers import Workers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.fitting.sampling import Sampler
from streamscale.fitting.tasks import TaskInfo, TaskSplits, plan_tasks
from streamscale.kernels.blocks import Blocks
from streamscale.kernels.step_evaluator import StepEvaluator
from streamscale.model.plan import Plan
from streamscale.sources.dataset import Dataset
from streamscale.sources.parquet.file_batches import (
    ParquetFileBatch,
    batch_small_files,
    expand_file_batches,
)
from streamscale.sources.source import Scan, Source, Split

type CountedBlocks = Iterator[tuple[int, Blocks]]
"""Blocks, each with the number of rows that it adds to those before it."""


class PassAccumulator(Accumulator, ABC):
    """The base of the accumulators that `run_pass` runs, which receive every column of a scan.

    It counts rows and merges the optional `sampler`, which a subclass updates.
    """

    def __init__(self, sampler: Sampler | None = None) -> None:
        self.row_count = 0
        self.sampler = sampler

    @property
    @abstractmethod
    def group_id_resolver(self) -> GroupIdResolver | None:
        """Assigns an ID to each group that a source reads; None if the scan has no groups."""

    @abstractmethod
    def update(self, blocks: Blocks) -> None:
        """Add `blocks`. This may overwrite their values, unless the scan is read-only."""

    def update_from_source(self, source: Source, counted_blocks: CountedBlocks) -> None:
        """Add the blocks of one split of `source`. They are read during the iteration."""
        for row_count, blocks in counted_blocks:
            self.row_count += row_count
            self.update(blocks)

    def merge(self, other: Self) -> None:
        self.row_count += other.row_count
        if self.sampler and other.sampler:
            self.sampler.merge(other.sampler)
        else:
            self.sampler = None  # a sample of only some tasks would be biased


def run_pass[Result: PassAccumulator](
    dataset: Dataset,
    scan: Scan,
    create_accumulator: Callable[[TaskInfo], Result],
    accumulator_bytes: int,
    workers: Workers,
    title: str,
    *,
    requires_complete_rows: bool = False,
    may_divide_columns: bool = False,
) -> Result:
    """Return an accumulator that has received all of `dataset`, with sentinels masked as NaN.

    Args:
        create_accumulator: Returns a task's empty accumulator. It must be picklable.
        accumulator_bytes: The size of one accumulator, excluding any groups that it discovers.
        title: The label of the progress bar.
        requires_complete_rows: Whether each block must hold all columns of its rows, as a norm
            across columns requires.
        may_divide_columns: Whether an accumulator allocates memory only for `TaskInfo.columns`.
    """
    # Tasks need only the plans' sentinels, and the fitted steps may be too large to send to each.
    scan = replace(scan, plans=[strip_arithmetic_steps(plan) for plan in scan.plans])
    sources = dataset.sources
    if not requires_complete_rows:
        sources = list(batch_small_files(sources, scan))
    planned_tasks = plan_tasks(sources, scan, accumulator_bytes, may_divide_columns)
    if len(planned_tasks) == 1 and workers.read_options.executor is None:
        scan = replace(scan, thread_count=workers.thread_count)
    column_ranges = {task.columns for task in planned_tasks}
    scan_by_columns = {columns: _select_columns(scan, columns) for columns in column_ranges}

    total_bytes = sum(split.size for task in planned_tasks for _, split in task.splits)
    tasks = []
    for index, (splits, columns) in enumerate(planned_tasks):
        row_fraction = _estimate_row_fraction(splits, total_bytes // len(column_ranges))
        task_info = TaskInfo(index, row_fraction, len(dataset.sources), columns)
        task = _PassTask(
            splits,
            scan_by_columns[columns],
            columns.start if columns else 0,
            partial(create_accumulator, task_info),
            requires_complete_rows,
        )
        tasks.append(task)

    with workers.start_phase(title, total_bytes or None):
        # A filter may need polars, which hangs in a forked process.
        may_hang = workers.uses_fork and scan.rules.where is not None
        is_in_object_store = any(
            source.location and not source.location.is_local for source in dataset.sources
        )
        accumulators = workers.run_tasks(
            tasks,
            allows_remote=dataset.has_files and not may_hang,
            is_io_bound=is_in_object_store,
            has_large_results=bool(scan.rules.by),
        )
        first_has_all_columns = column_ranges == {None}
        merged = next(accumulators) if first_has_all_columns else create_accumulator(TaskInfo())
        for accumulator in accumulators:
            merged.merge(accumulator)
            del accumulator  # free it before the next one arrives
    return merged


def strip_arithmetic_steps(plan: Plan) -> Plan:
    """Return `plan` with only its sentinel mask and its cast."""
    return plan.with_arithmetic_steps(()) if plan.arithmetic_steps else plan


def _select_columns(scan: Scan, columns: range | None) -> Scan:
    """Return `scan` with only the plans at `columns`, or with all for None."""
    return replace(scan, plans=scan.plans[columns.start : columns.stop]) if columns else scan


def _estimate_row_fraction(splits: TaskSplits, total_bytes: int) -> float:
    """Return the fraction of a column's rows in `splits`, each of which may hold few columns."""
    if not total_bytes:
        return 1
    return sum(split.size * split.stripe_count for _, split in splits) / total_bytes


@fast_dataclass
class _PassTask[Result: PassAccumulator]:
    """Reads `splits` into a new accumulator, possibly in another process."""

    splits: TaskSplits
    scan: Scan
    first_column: int
    """The index of `scan.plans[0]` in the pass. Only the tasks for which it is 0 count rows."""
    create_accumulator: Callable[[], Result]
    requires_complete_rows: bool

    @property
    def size(self) -> int:
        return sum(split.size for _, split in self.splits)

    def __call__(self) -> Result:
        if any(isinstance(source, ParquetFileBatch) for source, _ in self.splits):
            # After an error the files are read one by one, so that the message names the file.
            with suppress(FormatError, DataError):
                return self._accumulate_splits(self.splits)
        return self._accumulate_splits(expand_file_batches(self.splits))

    def _accumulate_splits(self, splits: Iterable[tuple[Source, Split]]) -> Result:
        accumulator = self.create_accumulator()
        for source, split in splits:
            with source.add_label_to_errors():
                blocks = self._iter_masked_blocks(source, split, accumulator.group_id_resolver)
                accumulator.update_from_source(source, blocks)
        return accumulator

    def _iter_masked_blocks(
        self, source: Source, split: Split, resolver: GroupIdResolver | None
    ) -> CountedBlocks:
        """Yield the blocks of `split`, with their sentinels replaced by NaN."""
        fields = source.schema.fields
        stored_dtypes = (
            fields[plan.name].type_name if plan.sentinels and plan.name in fields else None
            for plan in self.scan.plans
        )
        masked_plans = self.scan.plans if self.scan.has_sentinels else ()
        sentinel_mask = StepEvaluator.from_sentinels(masked_plans, stored_dtypes)
        iter_blocks = source.iter_row_blocks if self.requires_complete_rows else source.iter_blocks
        for row_count, blocks in iter_blocks(self.scan, split, resolver):
            sentinel_mask.apply(blocks)
            if self.first_column:
                blocks.runs["column"] += self.first_column
                row_count = 0
            yield row_count, blocks
