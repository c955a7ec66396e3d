"""Exports a scaler as a PyTorch module, which scales the columns with the same steps at once."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streamscale.errors import OptionError, require_extra
from streamscale.interop.exports.expressions import Term, select_where
from streamscale.interop.exports.formulas import apply_step
from streamscale.interop.exports.matrices import (
    MatrixPart,
    compute_original_order,
    partition_matrix,
)
from streamscale.interop.exports.numerics import is_finite, is_in
from streamscale.interop.exports.scope import (
    build_unsupported_error,
    select_export_columns,
    validate_fixed_widths,
    validate_no_sections,
)
from streamscale.model import steps
from streamscale.model.array_types import Floats
from streamscale.model.model import Column, Model
from streamscale.model.plan import RAGGED
from streamscale.options.fields import parse_options
from streamscale.options.transform import ExportOptions, TorchOptions

with require_extra("torch"):
    import torch

    from streamscale.interop.exports.torch_modules import (
        TensorLayout,
        TensorTransform,
        UnavailableInverse,
    )
    from streamscale.interop.exports.torch_terms import ProgramBuilder

_TARGET = "PyTorch"
# Rounding decides the rank of a tie, and the terms of a power transform can exceed float32's range.
_FLOAT64_STEP_TYPES = (steps.QuantileCurve, steps.Power, steps.BoxCox)
_MAX_FLOAT32_PARAMETER = 1e30


def to_torch(model: Model, **options: Any) -> TensorTransform:
    """Return the module of the transform. Its child `inverse` is the module of the inverse."""
    (torch_options,) = parse_options(options, TorchOptions)
    selection = (torch_options.columns, torch_options.exclude)
    columns = select_export_columns(
        model, ExportOptions(*selection, torch_options.dtype), features_only=True
    )
    _validate_columns(columns, torch_options.compute_dtype)
    output_dtype = torch_options.dtype or model.options.dtype
    module = _build_module(model, columns, torch_options.compute_dtype, output_dtype, False)

    inverse_options = ExportOptions(*selection, clip=torch_options.clip, inverse=True)
    try:
        columns = select_export_columns(model, inverse_options, features_only=True)
    except OptionError as error:
        if torch_options.clip:
            raise
        module.inverse = UnavailableInverse(str(error))
    else:
        module.inverse = _build_module(
            model, columns, torch_options.compute_dtype, torch_options.dtype, True
        )
    return module


def _validate_columns(columns: Sequence[Column], compute_dtype: str) -> None:
    validate_no_sections(_TARGET, columns)
    validate_fixed_widths(_TARGET, columns)
    for column in columns:
        if compute_dtype == "float32" and not all(map(_fits_float32, column.plan.steps)):
            feature = f"{column.method} of column {column.name!r} with compute_dtype='float32'"
            raise build_unsupported_error(_TARGET, feature, "omit that option")


def _fits_float32(step: steps.Step) -> bool:
    if isinstance(step, steps.Affine):
        magnitudes = np.abs([step.offset, step.scale, 1 / step.scale])
        return bool(magnitudes.max() < _MAX_FLOAT32_PARAMETER)
    return not isinstance(step, _FLOAT64_STEP_TYPES)


def _build_module(
    model: Model,
    columns: Sequence[Column],
    compute_dtype: str,
    output_dtype: str | None,
    is_inverse: bool,
) -> TensorTransform:
    plans = [column.plan for column in columns]
    widths = [plan.width for plan in plans]
    has_indicator = np.repeat([bool(column.indicator_name) for column in columns], widths)
    group_indices = range(0)
    if model.groups:
        group_indices = range(-1 if model.options.on_unseen == "global" else 0, len(model.groups))
    layout = TensorLayout(
        columns=[plan.name for plan in plans],
        width=None if plans[0].shape == RAGGED else sum(widths),
        axis=int(model.options.axis),
        indicator_count=int(has_indicator.sum()),
        group_indices=group_indices,
    )

    builder = _MatrixBuilder(compute_dtype, is_inverse)
    x = builder.mask_input(MatrixPart(plans, []))
    result = builder.transform_matrix(x, partition_matrix(plans))
    if layout.indicator_count and not is_inverse:
        indicators = Term("cast like", Term("is missing", x), x)
        if not has_indicator.all():
            indicators = builder.select_features(indicators, np.flatnonzero(has_indicator))
        result = Term("concatenate", result, indicators)
    instructions = builder.program.build_instructions(result)
    return TensorTransform(
        layout,
        instructions,
        builder.program.arrays,
        is_inverse=is_inverse,
        compute_dtype=getattr(torch, compute_dtype),
        output_dtype=getattr(torch, output_dtype) if output_dtype else None,
    )


class _MatrixBuilder:
    """Builds the terms for a tensor whose last axis holds the columns."""

    def __init__(self, compute_dtype: str, is_inverse: bool) -> None:
        self.program = ProgramBuilder()
        self._compute_dtype = compute_dtype
        self._is_inverse = is_inverse

    def mask_input(self, matrix: MatrixPart) -> Term:
        """Return the input in the type of the arithmetic, with NaN for sentinels."""
        program = self.program
        x = Term("cast like", program.input, program.create_buffer("dtype", np.empty(0)))
        sentinels = [
            Term("round like", program.create_buffer("mask", row), program.input)
            for row in matrix.build_sentinel_rows("float64")
        ]
        return select_where(is_in(x, sentinels), None, x) if sentinels else x

    def select_features(self, x: Term, indices: Any) -> Term:
        return Term("select features", x, self.program.create_buffer("indices", np.array(indices)))

    def transform_matrix(self, x: Term, parts: Sequence[MatrixPart]) -> Term:
        if len(parts) == 1:
            return self._transform_part(x, parts[0])
        results = [
            self._transform_part(self.select_features(x, part.indices), part) for part in parts
        ]
        return self.select_features(Term("concatenate", *results), compute_original_order(parts))

    def _transform_part(self, x: Term, part: MatrixPart) -> Term:
        for step in self._iter_steps(part):
            x = self.program.add_term(self._apply_step(x, step, part))
        return x

    def _iter_steps(self, part: MatrixPart) -> Iterator[steps.Step]:
        """Yield the steps of `part`. In float32, an offset is the sum of two numbers."""
        for step in part.steps:
            if self._compute_dtype == "float32" and isinstance(step, steps.Affine):
                rounded_offset = step.offset.astype(np.float32).astype(np.float64)
                shift = type(step)(rounded_offset, np.ones(step.stat_count))
                remainder = type(step)(step.offset - rounded_offset, step.scale)
                yield from (remainder, shift) if self._is_inverse else (shift, remainder)
            else:
                yield step

    def _apply_step(self, x: Term, step: steps.Step, part: MatrixPart) -> Term:
        program = self.program
        width = len(part.indices)

        def gather_entry(table: Floats, index: Term) -> Term:
            return Term("gather", program.create_buffer(step.name, table), index)

        def select_entry(parameter: Floats) -> Term:
            if len(parameter) == width:
                return program.create_buffer(step.name, parameter)
            return gather_entry(parameter.reshape(-1, width), program.group_ids)

        # Every parameter is a buffer, so that `load_state_dict` replaces all of them.
        lookup = part.build_lookup(select_entry, gather_entry, folds_constants=False)
        if not isinstance(step, steps.Normalize):
            return apply_step(x, step, lookup)
        # A NaN that is divided by the norm would reach the gradient of every value in its row.
        is_counted = is_finite(x)
        result = apply_step(select_where(is_counted, x, 0.0), step, lookup)
        return select_where(is_counted, result, x)
