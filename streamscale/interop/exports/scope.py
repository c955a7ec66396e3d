"""What the exports share: selecting and grouping columns, and rejecting unsupported scalers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from streamscale.columnar.schema import Path
from streamscale.errors import OptionError
from streamscale.interop.exports.formulas import invert_steps
from streamscale.messages import format_option
from streamscale.model.array_types import Floats
from streamscale.model.model import Column, Model
from streamscale.model.plan import BOOLEAN_DTYPE, RAGGED, Plan
from streamscale.model.steps import Scope, Steps
from streamscale.options.fields import FLOAT_TYPES
from streamscale.options.transform import ExportOptions
from streamscale.transform.transformer import Transformer

UNSEEN_GROUP_MESSAGE = "this group was not in the training data: "


def select_export_columns(
    model: Model, options: ExportOptions, *, features_only: bool = False
) -> list[Column]:
    """Return the columns that `options` select, each with the steps and output type to export.

    With `features_only`, labels are left out unless `options` names them.
    """
    transformer = Transformer(model, options, inverse=options.inverse, features_only=features_only)
    plans = transformer.plans
    if options.inverse:
        plans = list(map(_invert_plan, plans))
    columns = model.select_columns(options.columns, options.exclude)
    column_by_name = {column.name: column for column in columns}
    return [replace(column_by_name[plan.name], plan=plan) for plan in plans]


def _invert_plan(plan: Plan) -> Plan:
    if not plan.keeps_dtype and plan.output_dtype not in FLOAT_TYPES:
        raise OptionError(
            f"an export returns floats, and {format_option('dtype', 'original')} is "
            f"{plan.output_dtype} for column {plan.name!r}; omit it, and round the results"
        )
    if plan.dtype == BOOLEAN_DTYPE and not plan.keeps_dtype:
        plan = replace(plan, dtype="float64")  # the input is the scaled column
    return plan.with_arithmetic_steps(invert_steps(plan.arithmetic_steps))


def group_by_norm(columns: Iterable[Column]) -> list[list[Plan]]:
    """Return the plans of each norm group together, and each other plan in a list of its own."""
    plans_by_key = defaultdict(list)
    for column in columns:
        plan = column.plan
        key = (plan.name,) if plan.norm_group is None else plan.norm_group
        plans_by_key[key].append(plan)
    return list(plans_by_key.values())


def select_position(parameter: Floats, plan: Plan, position: int) -> Floats:
    """Return the global entry for `position`, then each group's if the step was fitted by group."""
    return parameter[position :: plan.width]


def build_unsupported_error(target: str, feature: str, suggestion: str) -> OptionError:
    """Return the error for a `feature` of a scaler that the format `target` cannot express."""
    return OptionError(f"the export to {target} cannot express {feature}; {suggestion}")


def validate_matrix_export(target: str, model: Model, columns: Sequence[Column]) -> None:
    """Raise unless `columns` can be scaled as a plain matrix, which is all that `target` takes."""
    if model.groups:
        raise build_unsupported_error(
            target, "groups, as a matrix has no key columns", "export to SQL, polars or PyTorch"
        )
    validate_no_sections(target, columns)
    validate_fixed_widths(target, columns)


def validate_no_sections(target: str, columns: Sequence[Column]) -> None:
    """Raise if a column has `over=`, since `target` takes no key columns."""
    for column in columns:
        if column.plan.scope is Scope.SECTION:
            feature = f"{column.method} of column {column.name!r}, as over= needs key columns"
            raise build_unsupported_error(target, feature, "export to SQL or polars")


def validate_fixed_widths(target: str, columns: Sequence[Column]) -> None:
    """Raise if a column of lists of any length would share a matrix with others."""
    for column in columns:
        if column.plan.shape == RAGGED and len(columns) > 1:
            raise build_unsupported_error(
                target,
                f"{column.method} beside other columns, as {column.name!r} has no fixed width",
                "fit a separate scaler for that column, or export to polars",
            )


def get_step_signature(steps: Steps) -> tuple[object, ...]:
    """Return a key that is equal for sequences of steps that `concatenate_steps` can join."""
    signature = []
    for step in steps:
        entry_shapes = [parameter.shape[1:] for parameter in step.parameters]
        signature.append((type(step), *entry_shapes))
    return tuple(signature)


def concatenate_steps(steps_by_column: Iterable[Steps], widths: Sequence[int]) -> Steps:
    """Join the steps of columns with equal signatures and these `widths` into those of a vector."""
    joined_steps = []
    for parallel_steps in zip(*steps_by_column, strict=True):
        parameters_by_step = [step.parameters for step in parallel_steps]
        parameters = [
            _concatenate_positions(parameter_by_column, widths)
            for parameter_by_column in zip(*parameters_by_step, strict=True)
        ]
        joined_steps.append(type(parallel_steps[0])(*parameters))
    return tuple(joined_steps)


def _concatenate_positions(parameters: Sequence[Floats], widths: Sequence[int]) -> Floats:
    """Join the columns' entries within each group. Entries without groups apply to every group."""
    entry_shape = parameters[0].shape[1:]
    tables = [
        parameter.reshape(-1, width, *entry_shape)
        for parameter, width in zip(parameters, widths, strict=True)
    ]
    row_count = max(map(len, tables))
    tables = [table.repeat(row_count // len(table), axis=0) for table in tables]
    return np.concatenate(tables, axis=1).reshape(-1, *entry_shape)


def group_by_root[Item](items: Mapping[Path, Item]) -> dict[str, dict[Path, Item]]:
    """Return `items` by the first name of their paths, and then by the rest of the path."""
    items_by_root: dict[str, dict[Path, Item]] = {}
    for path, item in items.items():
        items_by_root.setdefault(path[0], {})[path[1:]] = item
    return items_by_root
