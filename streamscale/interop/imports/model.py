"""The model of an imported scaler, which has steps but no statistics of its training data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from streamscale.accumulators import moments
from streamscale.errors import DataError
from streamscale.model.model import Column, Model
from streamscale.model.plan import Plan
from streamscale.options.fields import ALL_COLUMNS
from streamscale.options.fit import FitOptions


def build_imported_model(
    plans: Sequence[Plan],
    methods: Sequence[str],
    options: FitOptions,
    skipped_columns: Mapping[str, str],
) -> Model:
    """Return a model with no rows. `methods` has the method text of each of `plans`."""
    if not plans:
        raise DataError("there is no column to scale")
    columns = []
    for plan, method in zip(plans, methods, strict=True):
        if not all(step.is_valid() for step in plan.steps):
            raise DataError(
                f"the statistics of column {plan.name!r} are not all finite numbers; correct them, "
                "or omit the column"
            )
        empty_moments = moments.create_table((1, plan.width))
        columns.append(Column(plan.with_cast(options.dtype or "float64"), method, empty_moments))

    if len(set(methods)) == 1:
        method_rules = [(ALL_COLUMNS, methods[0])]
    else:
        method_rules = [(column.name, column.method) for column in columns]
    names = [*(plan.name for plan in plans), *skipped_columns]
    return Model(
        replace(options, method=tuple(method_rules)),
        tuple(columns),
        skipped_columns=skipped_columns,
        paths={name: (name,) for name in names},
        row_count=0,
    )
