"""The export of a model as fitted instances of scikit-learn's own transformer classes."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import polars as pl

from streamscale.errors import require_extra
from streamscale.interop.exports.indicators import build_indicator_plans, list_source_indices
from streamscale.interop.exports.linear import compose_linear_steps, is_linear
from streamscale.interop.exports.scope import (
    build_unsupported_error,
    concatenate_steps,
    get_step_signature,
    select_export_columns,
    validate_matrix_export,
)
from streamscale.model.array_types import Floats
from streamscale.model.model import Column, Model
from streamscale.model.plan import RAGGED, SCALAR, Plan
from streamscale.model.steps import (
    Affine,
    BoxCox,
    Clip,
    Fill,
    Normalize,
    Power,
    Probit,
    QuantileCurve,
    Squash,
    Steps,
)
from streamscale.options.pipeline import Operation
from streamscale.options.transform import ExportOptions

with require_extra("sklearn"):
    from sklearn import preprocessing
    from sklearn.compose import ColumnTransformer
    from sklearn.frozen import FrozenEstimator
    from sklearn.pipeline import make_pipeline

    from streamscale.interop.exports import sklearn_stages as stages

_TARGET = "scikit-learn"
_USE_OTHER_EXPORT = "export to polars, SQL or ONNX"


def to_sklearn(model: Model) -> Any:
    """Return a fitted transformer, Pipeline or ColumnTransformer that is equivalent to `model`."""
    columns = select_export_columns(model, ExportOptions(), features_only=True)
    validate_matrix_export(_TARGET, model, columns)
    for column in columns:
        _validate_plan(column.plan)
    has_indicators = any(column.indicator_name for column in columns)
    if columns[0].plan.shape == RAGGED:
        if has_indicators:
            feature = f"the indicator of {columns[0].name!r}, which has no fixed width"
            raise build_unsupported_error(_TARGET, feature, _USE_OTHER_EXPORT)
        return _assemble_pipeline(_build_stages(columns, model), width=None, feature_names=None)

    feature_names = _list_feature_names(columns)
    # Only adjacent columns share a transformer, since the output order follows the transformers.
    column_runs = [list(run) for _, run in groupby(columns, _get_stage_signature)]
    _validate_norms_are_contiguous(column_runs)

    transformers: list[tuple[str, Any, slice | list[int]]] = []
    start = 0
    for run in column_runs:
        width = sum(column.plan.width for column in run)
        selector = slice(start, start + width)
        run_names = feature_names[selector] if feature_names else None
        pipeline = _assemble_pipeline(_build_stages(run, model), width, run_names)
        if len(column_runs) == 1 and not has_indicators:
            return pipeline
        transformers.append((f"part{len(transformers)}", FrozenEstimator(pipeline), selector))
        start += width
    transformers += _build_indicator_parts(columns, feature_names)

    # Fitting frozen transformers only records the input's columns.
    example: Any = np.concatenate([_get_example_values(column) for column in columns])[None]
    if feature_names:
        example = pl.DataFrame(example, feature_names, orient="row")
    return ColumnTransformer(transformers, verbose_feature_names_out=False).fit(example)


def _build_indicator_parts(
    columns: Sequence[Column], feature_names: Sequence[str] | None
) -> list[tuple[str, Any, list[int]]]:
    """Return an entry of a ColumnTransformer for each run of indicators with equal sentinels."""
    plans = [column.plan for column in columns]
    indicator_plans = build_indicator_plans(columns, ExportOptions()).values()
    runs = groupby(indicator_plans, lambda plan: plan.list_stored_sentinels("float64"))
    parts = []
    for part_index, (sentinels, run) in enumerate(runs):
        indices = list_source_indices(plans, list(run))
        names = [feature_names[index] for index in indices] if feature_names else None
        transformers = stages.build_indicator_stages(sentinels, len(indices))
        pipeline = _assemble_pipeline(transformers, len(indices), names)
        parts.append((f"indicators{part_index}", FrozenEstimator(pipeline), indices))
    return parts


def _validate_plan(plan: Plan) -> None:
    """Reject a plan whose results scikit-learn cannot reproduce."""
    steps = plan.arithmetic_steps
    if plan.sentinels and not (steps and isinstance(steps[0], Fill)):
        suggestion = f"start its method with a fill, or {_USE_OTHER_EXPORT}"
        raise build_unsupported_error(_TARGET, f"the missing_values of {plan.name!r}", suggestion)

    for step, next_step in pairwise(_merge_linear_steps(plan)):
        if isinstance(step, Power) and not stages.is_precise(stages.remove_anchor(step, next_step)):
            feature = f"the power transform of {plan.name!r}, whose precision it would lose"
            raise build_unsupported_error(_TARGET, feature, _USE_OTHER_EXPORT)

    # At tied knots the last bit of a value matters, and only a first Affine rounds identically.
    rounding_steps = [step for step in steps if not isinstance(step, Fill | Clip)]
    if rounding_steps and isinstance(rounding_steps[0], Affine):
        rounding_steps.pop(0)
    for step in rounding_steps[1:]:
        if isinstance(step, QuantileCurve) and (np.diff(step.knots) == 0).any():
            feature = (
                f"the tied quantiles of {plan.name!r} after an operation that it rounds differently"
            )
            suggestion = f"put quantile first, or {_USE_OTHER_EXPORT}"
            raise build_unsupported_error(_TARGET, feature, suggestion)


def _validate_norms_are_contiguous(column_runs: Sequence[Sequence[Column]]) -> None:
    """Reject a norm group that is split over several runs, since one Normalizer must span it."""
    norm_groups = [run[0].plan.norm_group for run in column_runs]
    norm_groups = [norm_group for norm_group in norm_groups if norm_group is not None]
    if len(norm_groups) > len(set(norm_groups)):
        feature = "a norm of columns that have others between them, or different missing_values"
        suggestion = f"make them adjacent with columns=, or {_USE_OTHER_EXPORT}"
        raise build_unsupported_error(_TARGET, feature, suggestion)


def _list_feature_names(columns: Sequence[Column]) -> list[str] | None:
    """Return the names, or None if the input must be an array: it was one, or it has vectors."""
    names = [column.name for column in columns]
    is_from_array = names == [str(index) for index in range(len(names))]
    has_vectors = any(column.plan.shape != SCALAR for column in columns)
    return None if is_from_array or has_vectors else names


def _get_example_values(column: Column) -> Floats:
    """Return a value for each position that is in every step's domain: the maximum, or else 1."""
    global_moments = column.moments[0]
    return np.where(global_moments["count"] > 0, global_moments["max"], 1.0)


def _get_stage_signature(column: Column) -> object:
    """Return a value that is equal for columns that can share their transformers."""
    plan = column.plan
    step_signature = get_step_signature(_merge_linear_steps(plan))
    return plan.list_stored_sentinels("float64"), plan.norm_group, step_signature


def _merge_linear_steps(plan: Plan) -> Steps:
    """Return the steps with each run of linear ones as one Affine. No steps give the identity."""
    merged_steps: Steps = ()
    for is_linear_run, run in groupby(plan.arithmetic_steps, is_linear):
        if is_linear_run:
            merged_steps += (compose_linear_steps(tuple(run), plan.width),)
        else:
            merged_steps += tuple(run)
    return merged_steps or (compose_linear_steps((), plan.width),)


def _find_last_operation(columns: Sequence[Column], model: Model) -> Operation:
    """Return the operation that ends the method of all `columns`, or `standard` if they differ."""
    last_operations = [
        model.options.get_pipeline(column.method)[-1]
        for column in columns
        if column.plan.arithmetic_steps
    ]
    if last_operations and all(operation == last_operations[0] for operation in last_operations):
        return last_operations[0]
    return Operation("standard")


def _build_stages(columns: Sequence[Column], model: Model) -> list[Any]:
    """Return the fitted transformers for `columns`, which have the same stage signature."""
    plans = [column.plan for column in columns]
    widths = [plan.width for plan in plans]
    steps = list(concatenate_steps(map(_merge_linear_steps, plans), widths))
    last_operation = _find_last_operation(columns, model)
    sentinels = columns[0].plan.list_stored_sentinels("float64")
    row_count = model.row_count
    transformers = []
    while steps:
        consumed_count = 1
        match steps:
            case [Fill() as fill, *_]:
                for missing_value in (np.nan, *sentinels):
                    transformers.append(stages.build_imputer(missing_value, fill.value))
                sentinels = []
            case [Clip() as clip, Affine() as affine] if stages.is_clipped_min_max(
                clip, affine, last_operation
            ):
                scaler = stages.build_min_max_scaler(affine, last_operation, row_count, clip=True)
                transformers.append(scaler)
                consumed_count = 2
            case [Clip() as clip, *_]:
                transformers.append(stages.build_clipper(clip.low, clip.high))
            case [step, *_] if step.numpy_functions:
                transformers += stages.build_elementwise_stages(step)
            case [Squash() as squash, *_]:
                transformers += stages.build_squash_stages(squash, row_count)
            case [Affine() as affine]:
                transformers.append(stages.build_linear_scaler(affine, last_operation, row_count))
            case [Affine() as affine, *_]:
                transformers.append(stages.build_standard_scaler(affine, row_count))
            case [QuantileCurve() as curve, Probit() as probit, *_]:
                transformers += stages.build_normal_score_stages(curve, probit)
                consumed_count = 2
            case [QuantileCurve() as curve, *_]:
                transformers.append(stages.build_quantile_transformer(curve, "uniform"))
            case [Power() | BoxCox() as power, Affine() as affine, *_]:
                transformers += stages.build_power_stages(power, affine, row_count)
                consumed_count = 2
            case [Normalize(order=order), *_]:
                transformers.append(preprocessing.Normalizer(f"l{order[0]:.0f}"))
            case _:
                feature = f"the steps of {columns[0].name!r}"
                raise build_unsupported_error(_TARGET, feature, _USE_OTHER_EXPORT)
        del steps[:consumed_count]
    return transformers


def _assemble_pipeline(
    transformers: list[Any], width: int | None, feature_names: Sequence[str] | None
) -> Any:
    """Return `transformers` as one, for input with `width` columns (None for any number)."""
    if isinstance(transformers[0], preprocessing.FunctionTransformer):
        transformers = [stages.build_validator(), *transformers]
    if width:
        for transformer in transformers:
            transformer.n_features_in_ = width
    if feature_names:
        transformers[0].feature_names_in_ = np.array(feature_names, object)
    if len(transformers) == 1:
        return transformers[0]
    return make_pipeline(*transformers)
