"""Finding the columns that can form a `ColumnSet`."""

from collections import defaultdict
from collections.abc import Iterable

from streamscale.model.model import Column
from streamscale.model.plan import SCALAR
from streamscale.model.steps import QuantileCurve


def group_stackable_indices(columns: Iterable[tuple[int, Column]]) -> list[list[int]]:
    """Return the indices of each set of `columns`, which are pairs of an index and a column.

    A column is in no set if it has anything that `ColumnSet` does not store, such as groups.
    """
    indices_by_key = defaultdict(list)
    for index, column in columns:
        plan = column.plan
        has_other_data = plan.norm_group or plan.accepts_lists
        if plan.shape == SCALAR and len(column.moments) == 1 and not has_other_data:
            step_types = tuple(map(type, plan.steps))
            curve = plan.find_step(QuantileCurve) if QuantileCurve in step_types else None
            key = (
                (column.method, column.may_be_binary, column.prepared_moments is None),
                (plan.dtype, plan.sentinels, plan.output_dtype, curve and curve.knots.shape),
                step_types,
            )
            indices_by_key[key].append(index)
    return list(indices_by_key.values())
