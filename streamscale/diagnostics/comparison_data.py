"""Reading new data to compare it with a fitted model.

Unlike a transform, a comparison records an absent or retyped column and continues without it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np

from streamscale import jobs
from streamscale.columnar.groups import GroupIndex
from streamscale.columnar.row_selection import GroupIdResolver, RowRules, get_group_index
from streamscale.execution.workers import Workers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.fitting.passes import PassAccumulator, run_pass
from streamscale.fitting.sampling import create_sampler
from streamscale.fitting.tasks import TaskInfo
from streamscale.model.array_types import Ints, Records
from streamscale.model.groups import GLOBAL_GROUP_ID
from streamscale.model.model import Column, Model
from streamscale.model.plan import Plan
from streamscale.options.fields import pop_options
from streamscale.options.fit import FitOptions
from streamscale.options.read import ReadOptions
from streamscale.sources.column_request import ColumnRequest
from streamscale.sources.dataset import Dataset
from streamscale.sources.filters import bind_where, list_exempt_columns
from streamscale.sources.source import Scan

ABSENT = "absent"


class ComparisonAccumulator(PassAccumulator):
    """The base of accumulators over new data, which gives groups the IDs that they had in the fit.

    Args:
        training_groups: None if rows are not grouped. Rows of any other group count as global,
            and their keys are collected in `unseen_groups`.
        sampled_widths: The number of positions of each column; empty if no sample is needed.
    """

    def __init__(
        self, training_groups: GroupIndex | None, sampled_widths: Sequence[int], task_info: TaskInfo
    ) -> None:
        super().__init__(create_sampler(sampled_widths, task_info) if sampled_widths else None)
        self._training_groups = training_groups
        self.unseen_groups: GroupIndex | None = None
        if training_groups:
            self.unseen_groups = GroupIndex.create_empty(len(training_groups.keys))

    @property
    def group_id_resolver(self) -> GroupIdResolver | None:
        return self._resolve_group_ids if self._training_groups else None

    def merge(self, other: Self) -> None:
        super().merge(other)
        if other.unseen_groups is not None:
            self._add_unseen_groups(other.unseen_groups)

    def _resolve_group_ids(self, groups: GroupIndex) -> Ints:
        assert self._training_groups is not None
        group_ids = self._training_groups.find_ids(groups)
        unseen_indices = np.flatnonzero(group_ids == GLOBAL_GROUP_ID)
        if len(unseen_indices):
            self._add_unseen_groups(groups.take_groups(unseen_indices))
        return group_ids

    def _add_unseen_groups(self, groups: GroupIndex) -> None:
        assert self.unseen_groups is not None
        self.unseen_groups, _ = self.unseen_groups.merge_groups(groups)

    def __getstate__(self) -> dict[str, Any]:
        # A worker's result is only merged, so it need not send the training groups back.
        return vars(self) | {"_training_groups": None}


@fast_dataclass
class ComparisonData:
    """An open dataset, and the parts of a model that can be compared with it."""

    dataset: Dataset
    workers: Workers
    rules: RowRules
    selected_columns: Sequence[Column]
    """The columns to compare, without any label column that the dataset lacks."""
    readable_columns: Sequence[Column]
    """Those of `selected_columns` that the dataset holds with a compatible type."""
    training_groups: GroupIndex | None
    """None if the model has no groups, or if the dataset lacks a key column."""
    unreadable_reasons: dict[str, str]
    """For each unreadable column, key or weight column: ABSENT, or a description of its type."""

    def get_training_moments(self, column: Column) -> Records:
        """Return the moments to compare with: only the global row, unless rows are grouped."""
        return column.moments if self.training_groups else column.moments[:1]

    def run_pass[Result: ComparisonAccumulator](
        self,
        create_accumulator: Callable[[TaskInfo], Result],
        accumulator_bytes: int,
        title: str,
        *,
        requires_complete_rows: bool = False,
    ) -> Result:
        """Read `readable_columns`. The arguments are those of `fitting.passes.run_pass`."""
        return run_pass(
            self.dataset,
            Scan([column.plan for column in self.readable_columns], self.rules),
            create_accumulator,
            accumulator_bytes,
            self.workers,
            title,
            requires_complete_rows=requires_complete_rows,
        )


@contextmanager
def open_comparison_data(
    model: Model,
    source: Any,
    read_options: ReadOptions,
    *,
    columns: Any = None,
    where: Any = None,
    weights: str | None = None,
) -> Iterator[ComparisonData]:
    """Open `source` for a comparison with `model`.

    `columns` and `where` are the user's unvalidated arguments, and `weights` is a column name.
    The model's `where` is ignored, since it selected the training rows.
    """
    options = pop_options(FitOptions, {"columns": columns, "where": where})
    selected_columns = model.select_columns(options.columns)
    rules = RowRules(model.options.by, options.where, weights)
    plans = [column.plan for column in selected_columns]
    request = ColumnRequest.from_plans(plans, rules.column_names, model.options, model.array_width)
    request = replace(request, schema=model.schema)

    with jobs.open_with_workers(source, read_options, request) as (dataset, workers):
        predicate = bind_where(options.where, dataset, list_exempt_columns(dataset, model))
        rules = replace(rules, where=predicate)
        present_names = _list_present_names(dataset)

        # Data for inference has no label, which is a finding only if the user selected it.
        absent_labels = set(model.options.label) - set(options.columns or ()) - present_names
        other_columns = [column for column in selected_columns if column.name not in absent_labels]
        selected_columns = other_columns or selected_columns

        required_plans = [column.plan for column in selected_columns]
        if weights:
            required_plans.append(Plan(weights, "float64"))
        reasons = _find_unreadable_reasons(required_plans, dataset)
        reasons |= {key: ABSENT for key in rules.by if key not in present_names}
        if not present_names.issuperset(rules.by):
            rules = replace(rules, by=())
        if weights in reasons:
            rules = replace(rules, weights=None)
        yield ComparisonData(
            dataset,
            workers,
            rules,
            selected_columns,
            readable_columns=[column for column in selected_columns if column.name not in reasons],
            training_groups=get_group_index(model.groups) if rules.by else None,
            unreadable_reasons=reasons,
        )


def _list_present_names(dataset: Dataset) -> set[str]:
    """Return the names of the columns in any source of `dataset`, and of its partition keys."""
    names = set(dataset.partition_keys)
    for source in dataset.schema_representatives:
        names.update(source.schema.fields)
    return names


def _find_unreadable_reasons(plans: Sequence[Plan], dataset: Dataset) -> dict[str, str]:
    """Return ABSENT, or the first type mismatch, for each of `plans` that cannot be read."""
    all_sources = dataset.schema_representatives
    reasons = {}
    for plan in plans:
        sources = [source for source in all_sources if plan.name in source.schema.fields]
        if not sources:
            reasons[plan.name] = ABSENT
        for source in sources:
            mismatch = source.describe_type_mismatch(plan)
            if mismatch:
                reasons.setdefault(plan.name, mismatch)
    return reasons
