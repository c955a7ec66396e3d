"""A pass after the first, which serves the statistics requests of many columns at once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from streamscale.accumulators.requests import Accumulator, StatisticsRequest
from streamscale.columnar.row_selection import GroupIdResolver, create_fitted_resolver
from streamscale.execution.workers import Workers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.fitting.passes import PassAccumulator, run_pass
from streamscale.fitting.tasks import TaskInfo
from streamscale.kernels.blocks import Blocks
from streamscale.kernels.step_evaluator import StepEvaluator
from streamscale.model.steps import NormalizeAcrossColumns, Steps
from streamscale.sources.dataset import Dataset
from streamscale.sources.source import Scan

if TYPE_CHECKING:
    from streamscale.columnar.groups import GroupIndex


def run_later_pass(
    dataset: Dataset,
    scan: Scan,
    requests: Mapping[int, StatisticsRequest],
    norm_group_steps: Mapping[int, Steps],
    groups: GroupIndex | None,
    workers: Workers,
    *,
    skips_infinities: bool,
) -> dict[int, Accumulator]:
    """Return the merged accumulator of each request, reading only the columns that it depends on.

    Args:
        scan: The scan of the first pass. The keys of all mappings are indices into its plans.
        norm_group_steps: For each column in a norm group, the steps fitted since the first pass.
            A norm across columns needs the values of columns that have no request.
        groups: The groups of the first pass. Rows of any other group count as global.
        skips_infinities: Whether the first pass excluded infinities from the statistics.
    """
    steps_by_column = {index: request.steps for index, request in requests.items()}
    norm_groups = {
        scan.plans[index].norm_group
        for index, steps in steps_by_column.items()
        if any(isinstance(step, NormalizeAcrossColumns) for step in scan.plans[index].steps + steps)
    }
    for index, steps in norm_group_steps.items():
        if scan.plans[index].norm_group in norm_groups:
            steps_by_column.setdefault(index, steps)

    first_pass_plans = [scan.plans[index] for index in steps_by_column]
    later_plans = [
        scan.plans[index].with_arithmetic_steps(steps) for index, steps in steps_by_column.items()
    ]
    config = _LaterPassConfig(
        requests=list(requests.values()),
        first_pass_evaluator=StepEvaluator.from_plans(first_pass_plans),
        later_evaluator=StepEvaluator.from_plans(later_plans),
        fills_nulls=any(plan.fills_nulls for plan in first_pass_plans + later_plans),
        skips_infinities=skips_infinities,
        groups=groups,
        key_names=scan.rules.by,
    )
    is_read_only = not any(
        plan.sentinels or plan.arithmetic_steps for plan in first_pass_plans + later_plans
    )
    result = run_pass(
        dataset,
        replace(scan, plans=first_pass_plans, is_read_only=is_read_only),
        partial(_LaterPassAccumulator, config),
        sum(request.size_bytes for request in requests.values()),
        workers,
        "refining",
        requires_complete_rows=bool(norm_groups),
    )
    return dict(zip(requests, result.column_accumulators, strict=True))


@fast_dataclass
class _LaterPassConfig:
    """What is sent to each task. The columns with a request come first, in that order."""

    requests: Sequence[StatisticsRequest]
    first_pass_evaluator: StepEvaluator
    later_evaluator: StepEvaluator
    fills_nulls: bool
    skips_infinities: bool
    groups: GroupIndex | None
    key_names: tuple[str, ...]


class _LaterPassAccumulator(PassAccumulator):
    """Applies each column's steps, and passes the result to the accumulator of its request."""

    def __init__(self, config: _LaterPassConfig, task_info: TaskInfo) -> None:
        super().__init__()
        self._config = config
        self.column_accumulators = [request.create_accumulator() for request in config.requests]

    @property
    def group_id_resolver(self) -> GroupIdResolver | None:
        if not self._config.groups:
            return None
        return create_fitted_resolver(self._config.groups, self._config.key_names, "global")

    def update(self, blocks: Blocks) -> None:
        parts = blocks.expand_nulls() if self._config.fills_nulls else (blocks,)
        with np.errstate(all="ignore"):
            for part in parts:
                self._apply_steps(part)
                for column_index, column_blocks in part.split_by_column():
                    if column_index < len(self.column_accumulators):
                        self.column_accumulators[column_index].update(column_blocks)

    def merge(self, other: Self) -> None:
        super().merge(other)
        for accumulator, other_accumulator in zip(
            self.column_accumulators, other.column_accumulators, strict=True
        ):
            accumulator.merge(other_accumulator)

    def _apply_steps(self, blocks: Blocks) -> None:
        config = self._config
        config.first_pass_evaluator.apply(blocks)
        if not config.later_evaluator.calls:
            return
        if not config.skips_infinities:
            config.later_evaluator.apply(blocks)
            return
        # An infinity that the first pass skipped must stay skipped, even if a later step clips it.
        is_skipped = np.isinf(blocks.values)
        config.later_evaluator.apply(blocks)
        blocks.values[is_skipped] = np.inf

    def __getstate__(self) -> dict[str, Any]:
        # A worker's result is only merged, so it need not send the groups and steps back.
        return vars(self) | {"_config": None}
