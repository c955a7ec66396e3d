"""Dividing a pass into tasks. They depend only on the data, so the result's bits do too."""

import math
from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise, product
from typing import NamedTuple

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.sources.source import Scan, Source, Split
from streamscale.tuning import KIB, MIB, get_tuning

_TARGET_TASK_COUNT = 96  # task sizes vary by half, so this gives 32 threads at least two each
_MIN_TASK_COUNT = 8  # even if the accumulators are expensive
_MAX_TASK_COUNT = 1 << 14  # a cluster's scheduler takes 2 ms per task
_TARGET_TASK_BYTES = 64 * MIB
_MIN_WORK_TO_OVERHEAD_RATIO = 8
_UNLIMITED_SPLIT_BYTES = 1 << 60

# Fixed costs, as the number of bytes that could be read in the same time.
_TASK_COST_BYTES = 2 * MIB  # spent under the GIL, so smaller tasks are slower on any core count
_FILE_COST_BYTES = 256 * KIB
_COLUMN_COST_BYTES = KIB  # per task
_GROUP_COST_BYTES = 256  # per position and task
_MANY_GROUPS_COST_BYTES = 32 * MIB
_IN_MEMORY_COST_BYTES = 4 * MIB  # per task; memory is fast to read, so start-up matters more

_GROUP_SAMPLE_ROW_COUNT = 1 << 16
_MIN_COLUMNS_PER_TASK = 4  # each task decodes the keys and sorts the rows again

type TaskSplits = list[tuple[Source, Split]]
"""What one task reads, in order."""


@fast_dataclass
class TaskInfo:
    """What a task's accumulator knows about its pass."""

    index: int = 0
    row_fraction: float = 1
    """The approximate fraction of a column's rows that the task reads."""
    source_count: int = 1
    """The number of sources that the whole pass reads."""
    columns: range | None = None
    """The indices of the scan's plans that the task reads, or None for all."""


class PlannedTask(NamedTuple):
    splits: TaskSplits
    columns: range | None
    """As in `TaskInfo`."""


def plan_tasks(
    sources: Sequence[Source], scan: Scan, accumulator_bytes: int, may_divide_columns: bool
) -> list[PlannedTask]:
    """Divide `sources` into tasks large enough to amortize an accumulator of the given size.

    With `may_divide_columns`, that size is for each group, and tasks read only some of the columns
    if all groups would otherwise exceed the memory budget.
    """
    column_count = len(scan.plans) + len(scan.rules.column_names)
    scanned_bytes = sum(
        split.size
        for source in sources
        for split in source.plan_splits(column_count, _UNLIMITED_SPLIT_BYTES)
    )
    min_bytes = _compute_min_task_bytes(sources, scanned_bytes)
    overhead_bytes = accumulator_bytes + _scale_cost(_COLUMN_COST_BYTES) * column_count
    is_in_memory = sources[0].location is None
    overhead_bytes += _IN_MEMORY_COST_BYTES if is_in_memory else _scale_cost(_TASK_COST_BYTES)

    column_ranges: Sequence[range | None] = [None]
    if scan.rules.by and scanned_bytes > _MIN_TASK_COUNT * min_bytes:
        if is_in_memory:  # a query may be expensive to start, so it is not sampled
            overhead_bytes += _MANY_GROUPS_COST_BYTES
        else:
            group_count = _count_sampled_groups(sources[0], scan)
            overhead_bytes += _estimate_group_cost(group_count, scan)
            if may_divide_columns:
                column_ranges = _divide_columns(len(scan.plans), group_count * accumulator_bytes)

    task_bytes = _compute_task_bytes(scanned_bytes, min_bytes, overhead_bytes)
    row_parts = _divide_rows(sources, column_count, task_bytes * len(column_ranges))
    return list(map(PlannedTask._make, product(row_parts, column_ranges)))


def _divide_columns(column_count: int, table_bytes: int) -> Sequence[range | None]:
    """Return ranges of columns whose parts of `table_bytes` fit in the budget, or `[None]`."""
    range_count = math.ceil(table_bytes / get_tuning().accumulator_budget_bytes)
    range_count = min(range_count, column_count // _MIN_COLUMNS_PER_TASK)
    if range_count < 2:
        return [None]
    bounds = (column_count * index // range_count for index in range(range_count + 1))
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _divide_rows(sources: Sequence[Source], column_count: int, task_bytes: int) -> list[TaskSplits]:
    """Return consecutive parts of `sources` in which `column_count` columns take `task_bytes`."""
    file_cost = _scale_cost(_FILE_COST_BYTES)
    tasks: list[TaskSplits] = []
    free_bytes = 0
    for source in sources:
        for split in source.plan_splits(column_count, task_bytes):
            # Start a task if the last is 75% full, or would exceed its size by 50%.
            if free_bytes <= max(task_bytes // 4, split.size - task_bytes // 2):
                tasks.append([])
                free_bytes = task_bytes
            tasks[-1].append((source, split))
            free_bytes -= split.size + file_cost
    return tasks


def _compute_min_task_bytes(sources: Sequence[Source], scanned_bytes: int) -> int:
    stored_bytes = max(sum(source.size for source in sources), scanned_bytes, 1)
    # A scan of a few columns of a large file gets as many tasks as a scan of all of them.
    min_bytes = get_tuning().min_fit_task_bytes * scanned_bytes // stored_bytes
    return max(min_bytes, _scale_cost(_FILE_COST_BYTES))


def _compute_task_bytes(scanned_bytes: int, min_bytes: int, overhead_bytes: int) -> int:
    """Return the number of input bytes that a task with the cost `overhead_bytes` should read."""
    amortized_bytes = _MIN_WORK_TO_OVERHEAD_RATIO * overhead_bytes
    task_bytes = max(
        scanned_bytes // _TARGET_TASK_COUNT,
        min(amortized_bytes, scanned_bytes // _MIN_TASK_COUNT),
        min_bytes,
    )
    max_bytes = max(_TARGET_TASK_BYTES, amortized_bytes, scanned_bytes // _MAX_TASK_COUNT)
    return min(task_bytes, max_bytes)


def _count_sampled_groups(source: Source, scan: Scan) -> int:
    """Return the number of groups in the first rows of `source`, by its stored keys."""
    from streamscale.columnar.groups import GroupIndex

    key_names = [name for name in scan.rules.by if name in source.schema.fields]
    if not key_names:
        return 0
    with (
        source.add_label_to_errors(),
        closing(source.iter_batches(key_names, None, 1)) as batches,  # type: ignore[type-var]
    ):
        batch = next(batches, None)
        if batch is None:
            return 0
        sample = batch[:_GROUP_SAMPLE_ROW_COUNT]
        key_arrays = [source.get_leaf_array(sample, name) for name in key_names]
        groups, _ = GroupIndex.from_columns(key_arrays)
    return len(groups)


def _estimate_group_cost(group_count: int, scan: Scan) -> int:
    """Estimate one task's cost of groups, in bytes, from the `group_count` of a sample."""
    if group_count > _GROUP_SAMPLE_ROW_COUNT // 8:  # later rows probably add many more
        return _MANY_GROUPS_COST_BYTES
    position_count = sum(plan.width for plan in scan.plans)
    return group_count * position_count * _scale_cost(_GROUP_COST_BYTES)


def _scale_cost(cost_bytes: int) -> int:
    return int(cost_bytes * get_tuning().fit_task_cost_factor)
