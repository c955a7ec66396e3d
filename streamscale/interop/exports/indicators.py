"""Missing-value indicators in exports, where each is one more plan that reads its column."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.indicators import INDICATOR_DTYPE
from streamscale.model.model import Column
from streamscale.model.plan import Plan
from streamscale.model.steps import Fill
from streamscale.options.transform import ExportOptions


@fast_dataclass(eq=False)
class _MarkMissing(Fill):
    """Fills missing values with 1, and replaces all others with 0."""

    name = "indicator"


def build_indicator_plans(columns: Sequence[Column], options: ExportOptions) -> dict[str, Plan]:
    """Return a plan for each indicator, by its name. The plan has the name of its input column."""
    plans = {}
    for column in columns:
        if column.indicator_name and not options.inverse:
            plan = column.plan.with_arithmetic_steps((_MarkMissing(np.ones(column.plan.width)),))
            plans[column.indicator_name] = replace(plan.with_cast(INDICATOR_DTYPE), norm_group=None)
    return plans


def list_source_indices(plans: Sequence[Plan], indicator_plans: Sequence[Plan]) -> list[int]:
    """Return the inputs of `indicator_plans` as indices into a matrix that holds `plans`."""
    stops = accumulate(plan.width for plan in plans)
    stop_by_name = {plan.name: stop for plan, stop in zip(plans, stops, strict=True)}
    indices: list[int] = []
    for plan in indicator_plans:
        indices += range(stop_by_name[plan.name] - plan.width, stop_by_name[plan.name])
    return indices
