"""The coefficients of a linear model that was fitted on scaled data, in original units."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streamscale.errors import DataError, OptionError, UnsupportedError
from streamscale.interop.exports.linear import compose_linear_steps, is_linear
from streamscale.messages import format_count, format_names
from streamscale.model.array_types import Floats
from streamscale.model.groups import GLOBAL_GROUP_ID
from streamscale.model.model import Column, Model
from streamscale.model.steps import Clip, Fill
from streamscale.options.coefficients import CoefficientOptions, parse_name_list
from streamscale.options.fields import parse_options
from streamscale.options.patterns import build_column_error, expand_pattern
from streamscale.options.type_checks import is_instance


def unscale_coefficients(
    model: Model, coef: Any, intercept: Any = 0.0, **arguments: Any
) -> tuple[Any, Any]:
    """Return `coef` and `intercept` in original units. `arguments` are `CoefficientOptions`."""
    (options,) = parse_options(arguments, CoefficientOptions)
    scaling = _LinearScaling(model, options.unscaled, options.group)
    target_names = scaling.expand_patterns("target", options.target)
    feature_names = _resolve_feature_names(scaling, coef, options.columns, target_names)
    offsets, scales = scaling.get_parameters(feature_names, is_target=False)

    weights = _convert_coefficients(coef, scaling)
    bias = _convert_to_floats("intercept", intercept)
    if weights.ndim not in (1, 2) or weights.shape[-1] != len(scales):
        raise DataError(
            f"coef has the shape {weights.shape}, but {format_names(feature_names)} need "
            f"{format_count(len(scales), 'coefficient')} for each output; name the features with "
            "columns=, and the predicted columns with target="
        )
    output_count = len(np.atleast_2d(weights))
    if bias.shape not in ((), (output_count,)):
        raise DataError(
            f"intercept has the shape {bias.shape}, but coef is for "
            f"{format_count(output_count, 'output')}"
        )

    weights = weights / scales
    bias = bias - weights @ offsets
    if target_names:
        target_offsets, target_scales = scaling.get_parameters(target_names, is_target=True)
        if len(target_scales) != output_count:
            raise DataError(
                f"target names {format_count(len(target_scales), 'output')}, but coef is for "
                f"{output_count}"
            )
        weights = (np.atleast_2d(weights) * target_scales[:, None]).reshape(weights.shape)
        bias = (bias * target_scales + target_offsets).reshape(bias.shape)
    return _restore_container(coef, weights, scaling), bias if bias.ndim else float(bias)


class _LinearScaling:
    """The scaling of each column of `model` as (x − offset) / scale, within one `group`.

    The columns in `unscaled_names`, those that the model skips, and missing-value indicators have
    offset 0 and scale 1.
    """

    def __init__(
        self, model: Model, unscaled_names: Sequence[str], group: Mapping[str, Any] | None
    ) -> None:
        self.scaled_columns = {column.name: column for column in model.columns}
        self.column_by_indicator = {
            column.indicator_name: column for column in model.columns if column.indicator_name
        }
        self.all_names = dict.fromkeys(
            [
                *self.scaled_columns,
                *model.skipped_columns,
                *self.column_by_indicator,
                *unscaled_names,
            ]
        )
        self.label_names = model.options.label
        self._group_id = _find_group_id(model, group)
        for name in unscaled_names:
            self.scaled_columns.pop(name, None)

    def expand_patterns(self, option_name: str, patterns: Sequence[str]) -> list[str]:
        """Return the columns that match the `patterns` of an option, with any duplicates."""
        names = []
        for pattern in patterns:
            names += expand_pattern(option_name, pattern, self.all_names)
        return names

    def get_width(self, name: str) -> int:
        """Return the number of coefficients that column `name` has for each output."""
        column = self.scaled_columns.get(name) or self.column_by_indicator.get(name)
        return column.plan.width if column else 1

    def get_parameters(self, names: Sequence[str], *, is_target: bool) -> tuple[Floats, Floats]:
        """Return the offsets and the scales of all positions of the columns `names`."""
        offsets = []
        scales = []
        for name in names:
            column = self.scaled_columns.get(name)
            if column is None:
                offsets.append(np.zeros(self.get_width(name)))
                scales.append(np.ones(self.get_width(name)))
                continue
            _validate_linear(column, is_target)
            affine = compose_linear_steps(column.plan.arithmetic_steps, column.moments.size)
            start = self._group_id * column.plan.width
            stop = start + column.plan.width
            offsets.append(affine.offset[start:stop])
            scales.append(affine.scale[start:stop])
        return np.concatenate(offsets), np.concatenate(scales)


def _validate_linear(column: Column, is_target: bool) -> None:
    steps = column.plan.arithmetic_steps
    if not all(is_linear(step) or isinstance(step, Clip | Fill) for step in steps):
        raise OptionError(
            f"the method {column.method} of {column.name!r} is not linear, so the model has "
            "no coefficients in original units; scale that column by a linear method"
        )
    # An inverse does not clip predictions, so a clipped target is still linear.
    if column.plan.find_step(Clip) and not is_target:
        raise OptionError(
            f"{column.name!r} is clipped, which is not linear, so the model has no "
            "coefficients in original units; fit without clip and winsorize"
        )


def _find_group_id(model: Model, group: Mapping[str, Any] | None) -> int:
    """Return the ID of `group`, which maps each key column of `model` to a value."""
    key_names = model.options.by
    if model.groups is None:
        if group is not None:
            raise OptionError("the scaler has no groups, so omit group=")
        return GLOBAL_GROUP_ID
    if not isinstance(group, Mapping) or set(group) != set(key_names):
        example = ", ".join(f"{name!r}: ..." for name in key_names)
        raise OptionError(
            "each group has its own statistics, so the scaling is linear only within one group; "
            f"select it with group={{{example}}}"
        )
    from streamscale.columnar.groups import GroupIndex
    from streamscale.sources.dict_rows import convert_to_array

    key_arrays = [convert_to_array(name, [group[name]]) for name in key_names]
    requested_group, _ = GroupIndex.from_columns(key_arrays)
    group_id = int(GroupIndex.from_keys(model.groups).find_ids(requested_group)[0])
    if group_id == GLOBAL_GROUP_ID and model.options.on_unseen == "error":
        description = requested_group.describe_group(0, key_names)
        raise DataError(f"the group {description} was not in the training data")
    return group_id


def _resolve_feature_names(
    scaling: _LinearScaling,
    coef: Any,
    column_patterns: Sequence[str] | None,
    target_names: Sequence[str],
) -> Sequence[str]:
    """Return the columns that the coefficients in `coef` belong to, in the same order."""
    names = _get_coefficient_names(coef)
    if names is not None:
        if column_patterns is not None:
            raise OptionError("coef names its own columns, so omit columns=")
        for name in names:
            if name not in scaling.all_names:
                raise build_column_error("coef", name, scaling.all_names)
    elif column_patterns is not None:
        names = scaling.expand_patterns("columns", column_patterns)
    else:
        excluded_names = {*target_names, *scaling.label_names}
        names = [name for name in scaling.scaled_columns if name not in excluded_names]
        indicator_names = [scaling.scaled_columns[name].indicator_name for name in names]
        names += filter(None, indicator_names)
    if not names:
        raise OptionError("the model has no features; name them with columns=")
    return names


def _get_coefficient_names(coef: Any) -> Sequence[str] | None:
    """Return the column names in `coef`, or None if its coefficients are only positional."""
    if is_instance(coef, "polars", "DataFrame"):
        return parse_name_list(coef.columns)
    has_keys = isinstance(coef, Mapping) or _is_pandas(coef)
    if has_keys and not is_instance(coef.keys(), "pandas", "RangeIndex"):
        return parse_name_list(coef.keys())
    return None


def _is_pandas(value: Any) -> bool:
    return is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame")


def _convert_to_floats(parameter_name: str, value: Any) -> Floats:
    try:
        if value is None:  # NumPy would convert it to NaN
            raise TypeError
        return np.asarray(value, np.float64)
    except TypeError, ValueError:
        raise UnsupportedError(
            f"{parameter_name} must be numbers in a rectangular array, which this "
            f"{type(value).__name__} is not"
        ) from None


def _convert_coefficients(coef: Any, scaling: _LinearScaling) -> Floats:
    """Return `coef` as an array whose last axis has one entry per position of each feature."""
    if not isinstance(coef, Mapping):
        return _convert_to_floats("coef", coef)
    blocks = []
    for name, value in coef.items():
        coefficients = _convert_to_floats("coef", value)
        width = scaling.get_width(str(name))
        blocks.append(coefficients[..., None] if width == 1 else coefficients)
        if blocks[-1].shape != (*blocks[0].shape[:-1], width):
            raise DataError(
                f"coef has the shape {coefficients.shape} for {name!r}, which needs "
                f"{format_count(width, 'coefficient')} for each output"
            )
    return np.concatenate(blocks, axis=-1)


def _restore_container(coef: Any, weights: Floats, scaling: _LinearScaling) -> Any:
    """Return `weights` with the type and the names of the original `coef`."""
    if _is_pandas(coef):
        return type(coef)(weights, *coef.axes)
    if is_instance(coef, "polars", "DataFrame"):
        return type(coef)(weights, coef.columns, orient="row")
    if not isinstance(coef, Mapping):
        return weights
    stops = np.cumsum([scaling.get_width(str(name)) for name in coef])
    blocks = np.split(weights, stops[:-1], axis=-1)
    return {
        name: block.reshape(np.shape(value)) if np.ndim(value) else block.item()
        for (name, value), block in zip(coef.items(), blocks, strict=True)
    }
