"""A model prepared for applying. Every interface transforms its values through a `Transformer`."""

import copy
import hashlib
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, product
from typing import Any

import numpy as np

from streamscale.columnar.numbers import Mask
from streamscale.columnar.row_selection import (
    GroupIdResolver,
    RowRules,
    create_fitted_resolver,
    get_group_index,
)
from streamscale.columnar.schema import Schema
from streamscale.errors import ColumnError, DataError
from streamscale.kernels import limits
from streamscale.kernels.blocks import REPEATED, Blocks
from streamscale.kernels.step_evaluator import StepEvaluator, validate_preserves_zero
from streamscale.messages import format_names, format_option, format_suggestion
from streamscale.model.array_types import Floats, Ints
from streamscale.model.indicators import INDICATOR_SUFFIX
from streamscale.model.model import Model
from streamscale.model.plan import BOOLEAN_DTYPE, SCALAR
from streamscale.model.steps import Affine, Cast, Normalize, Scope, TrainingRange
from streamscale.options.transform import ColumnAlias, InverseOptions, TransformOptions
from streamscale.sources.column_request import ColumnRequest
from streamscale.sources.dataset import Dataset
from streamscale.sources.source import Source
from streamscale.transform.affine import (
    AffineTransform,
    GroupedAffineTransform,
    is_affine_column,
    select_affine_transform,
)
from streamscale.transform.applied_plans import (
    build_applied_plan,
    build_range_table,
    prepend_training_range,
    select_matrix_dtype,
    validate_selection,
)
from streamscale.transform.section_steps import (
    SectionBlocks,
    SectionCall,
    build_incomplete_section_error,
)

COUNT_NAMES = ("below", "above", "infinite")
"""What a transform counts for each column: values outside the training range, and infinities."""
_FLOAT_BITS = {"float16": 16, "float32": 32}


class Transformer:
    """Applies the steps of the columns of `model` that `options` select, or their inverse.

    With `features_only`, as for a matrix, it omits the labels that `options` do not name.
    It is sent to cluster workers, so it is picklable and holds only what it needs of `model`.
    """

    def __init__(
        self,
        model: Model,
        options: TransformOptions,
        *,
        inverse: bool = False,
        features_only: bool = False,
    ) -> None:
        patterns = options.columns or ()
        optional_labels = set(model.options.label).difference(patterns)
        columns = model.select_columns(options.columns, options.exclude)
        if features_only and optional_labels:
            columns = [column for column in columns if column.name not in optional_labels]
        validate_selection(model, columns, options, inverse)

        self.is_inverse = inverse
        self.identity = model.identity
        self.plans = [build_applied_plan(column.plan, options.dtype, inverse) for column in columns]
        """For an inverse, these hold the steps that it undoes, and neither masks nor fills."""
        if isinstance(options, InverseOptions) and options.clip:
            self.plans = list(map(prepend_training_range, self.plans, columns))
        self.names = [column.name for column in columns]
        self.index_by_name = {name: index for index, name in enumerate(self.names)}
        self.indicator_indices = [
            index for index, column in enumerate(columns) if column.indicator_name
        ]
        """The indices in `plans` of the columns that have a missing-value indicator."""
        self.indicators: dict[str, int] = {}
        """The name of each indicator to append, with that index. An inverse appends none."""
        if not inverse:
            self.indicators = {
                self.names[index] + INDICATOR_SUFFIX: index for index in self.indicator_indices
            }
        self.count_only_names: set[str] = set()
        """The binary columns without steps, which are read only to count values out of range."""
        if not inverse:
            self.count_only_names = {
                column.name for column in columns if column.may_be_binary and not column.plan.steps
            }
        self.aliases = {
            pattern.name
            for pattern in patterns
            if isinstance(pattern, ColumnAlias) and pattern.name != pattern.scaler_column
        }
        """The names that are transformed like a differently named column of the model."""
        self.output_dtypes = [plan.output_dtype for plan in self.plans]
        self.matrix_dtype = select_matrix_dtype(
            columns, self.output_dtypes, options.dtype or model.options.dtype
        )
        self.rules = RowRules(model.options.by)
        self.section_indices = [
            index for index, plan in enumerate(self.plans) if plan.scope is Scope.SECTION
        ]
        """The indices in `plans` of the columns that only `transform_sections` transforms."""
        self.over = model.options.over if self.section_indices else ()
        """The key columns of their cross-sections."""
        self.key_names = tuple(dict.fromkeys([*self.rules.by, *self.over]))
        self.axis = model.options.axis
        self.array_transformer_cache: dict[object, Any] = {}
        """Filled by `arrays.get_array_transformer`."""

        self._array_width = model.array_width
        self._schema = model.schema
        self._has_training_types = model.row_count > 0
        self._training_names = {*model.paths, *self.names}
        self._optional_labels = optional_labels
        self._fit_options = replace(model.options, where=None, label=tuple(optional_labels))
        self._groups = get_group_index(model.groups)

        self._evaluator = StepEvaluator.from_plans(
            self.plans, inverse=inverse, build_section_call=partial(SectionCall, self.plans)
        )
        self._masks = StepEvaluator.from_sentinels(self.plans, (plan.dtype for plan in self.plans))
        self._masks_by_dtypes: dict[tuple[str | None, ...], StepEvaluator] = {}
        self._output_bits = np.array([_FLOAT_BITS.get(dtype, 64) for dtype in self.output_dtypes])
        self._range_offsets, self._ranges = build_range_table(columns, inverse)
        self._allows_infinity = np.array(
            [inverse and any(step.has_asymptote for step in plan.steps) for plan in self.plans]
        )

    @cached_property
    def column_request(self) -> ColumnRequest:
        """The columns that readers must provide."""
        request = ColumnRequest.from_plans(
            self.plans, self.key_names, self._fit_options, self._array_width
        )
        return replace(
            request,
            schema=self._schema,
            is_inverse=self.is_inverse,
            indicator_count=self.indicator_width,
        )

    @cached_property
    def indicator_width(self) -> int:
        """The number of indicators in a scaled array, which has one for each vector position."""
        plans = (self.plans[index] for index in self.indicator_indices)
        return sum(plan.width for plan in plans if plan.name not in self._optional_labels)

    @property
    def group_id_resolver(self) -> GroupIdResolver | None:
        """The function that maps group keys to the model's group IDs; None without groups."""
        if not self._groups:
            return None
        return create_fitted_resolver(self._groups, self.rules.by, self._fit_options.on_unseen)

    @property
    def group_count(self) -> int:
        """The number of group IDs, including 0, the ID of all rows together."""
        return 1 + len(self._groups or ())

    @cached_property
    def affine(self) -> AffineTransform | None:
        """The single-kernel form of the transform, if every column has only an affine step."""
        return select_affine_transform(
            self._evaluator,
            self._ranges,
            self._output_bits.repeat(np.diff(self._range_offsets)),
            has_groups=bool(self._groups),
            has_sentinels=any(plan.sentinels for plan in self.plans),
        )

    def select_column_affine(self, plan_index: int) -> AffineTransform | None:
        """Return the same as `affine` for the positions of one column, whatever the others have."""
        plan = self.plans[plan_index]
        if self.is_inverse or plan.scope is not Scope.VALUE:
            return None
        return select_affine_transform(
            StepEvaluator.from_plans([plan]),
            self._ranges[self._range_offsets[plan_index] : self._range_offsets[plan_index + 1]],
            self._output_bits[plan_index].repeat(plan.width),
            has_groups=bool(self._groups),
            has_sentinels=bool(plan.sentinels),
        )

    def select_grouped_affine(self, plan_index: int) -> GroupedAffineTransform | None:
        """Return the single-kernel form of a scalar column with only an affine step by group."""
        plan = self.plans[plan_index]
        if not is_affine_column(plan):
            return None
        parameters = self._evaluator.find_column_affine_table(plan_index)
        ranges = self._ranges[self._range_offsets[plan_index] : self._range_offsets[plan_index + 1]]
        if parameters is None or not len(parameters) == len(ranges) == self.group_count:
            return None
        return GroupedAffineTransform(parameters, ranges, plan.output_dtype == "float32")

    @cached_property
    def accepts_float32(self) -> bool:
        """Whether `transform_blocks` takes float32 values for columns whose results are float32.

        A kernel computes in float64 and rounds as it stores, so a single step gives the same bits.
        """
        step_types = {tuple(map(type, plan.steps)) for plan in self.plans}
        has_single_steps = step_types <= {(), (Affine, Cast), (Normalize, Cast)}
        return has_single_steps and not self.is_inverse and not self.rules.by

    def with_input_dtypes(self, dtypes: Iterable[str | None]) -> Transformer:
        """Return a transformer that compares each column's sentinels in its entry of `dtypes`.

        None stands for a column that the data lacks. `dtypes` may be endless.
        """
        if not self._masks.calls:
            return self
        key = tuple(islice(dtypes, len(self.plans)))
        if key not in self._masks_by_dtypes:
            self._masks_by_dtypes[key] = StepEvaluator.from_sentinels(self.plans, key)
        transformer = copy.copy(self)
        transformer._masks = self._masks_by_dtypes[key]
        return transformer

    def with_field_dtypes(self, schema: Schema) -> Transformer:
        """Return `with_input_dtypes` for the types that the columns have in `schema`."""
        fields = schema.fields
        return self.with_input_dtypes(
            fields[name].type_name if name in fields else None for name in self.names
        )

    def get_safe_ranges(self, column_indices: Ints) -> Floats:
        """Return, for each column, the range in which values add to no count and raise no error."""
        ranges = self._ranges[self._range_offsets[column_indices]]
        empty_range = [np.inf, -np.inf]
        return np.where(self._allows_infinity[column_indices, None], empty_range, ranges)

    def describe_behavior(self) -> object:
        """Return a value that is equal for transformers that give the same results and counts."""
        plans = [(plan.name, plan.dtype, plan.sentinels, plan.output_dtype) for plan in self.plans]
        # Aliases of different columns share the model's identity, but not these parameters.
        digest = hashlib.sha256(self._ranges.data)
        for plan in self.plans:
            for step in plan.arithmetic_steps:
                # The identity does not cover the range to which an inverse is clamped.
                entry_count = None if isinstance(step, TrainingRange) else 1
                for parameter in step.parameters:
                    digest.update(parameter[:entry_count].tobytes())
        on_unseen = self._fit_options.on_unseen
        return self.identity, self.is_inverse, plans, on_unseen, digest.hexdigest()

    def allocate_counts(self) -> Ints:
        """Return zeros, with a row for each column and a column for each of `COUNT_NAMES`."""
        return np.zeros((len(self.names), len(COUNT_NAMES)), np.int64)

    def transform_blocks(self, blocks: Blocks, counts: Ints) -> None:
        """Transform `blocks` in place, and add to `counts`, which `allocate_counts` returned."""
        self._masks.apply(blocks)
        # An inverse counts its results instead of its inputs.
        input_counts = self.allocate_counts() if self.is_inverse else counts
        has_infinite_input = self._count_out_of_range(blocks, input_counts)
        was_infinite = np.isinf(blocks.values) if has_infinite_input else False
        if self.transform_finite_blocks(blocks):
            return
        self._validate_no_overflow(blocks, np.flatnonzero(np.isinf(blocks.values) > was_infinite))
        if self.is_inverse:
            self._count_out_of_range(blocks, counts)

    def transform_sections(self, bounds: Ints, plan_index: int, values: Floats) -> None:
        """Transform the `values` of one plan in place, without counting them.

        A complete cross-section lies between each two consecutive `bounds`.
        """
        blocks = SectionBlocks.from_bounds(values, plan_index, bounds)
        self.transform_blocks(blocks, self.allocate_counts())

    def mask_and_count(self, blocks: Blocks, counts: Ints) -> None:
        """Do only what `transform_blocks` does before the arithmetic steps."""
        self._masks.apply(blocks)
        self._count_out_of_range(blocks, counts)

    def transform_finite_blocks(self, blocks: Blocks) -> bool:
        """Transform `blocks`, which hold no sentinel, in place. Return False on an infinity."""
        self._evaluator.apply(blocks)
        return not limits.round_to_output_width(blocks.values, blocks.runs, self._output_bits)

    def find_missing(self, blocks: Blocks) -> Mask:
        """Replace the sentinels in `blocks` with NaN, and return a mask of all NaN values."""
        self._masks.apply(blocks)
        return np.isnan(blocks.values)

    def _count_out_of_range(self, blocks: Blocks, counts: Ints) -> bool:
        """Add the values of `blocks` to `counts`. Return whether one of them is infinite."""
        return limits.count_out_of_range(
            blocks.values, blocks.weights, blocks.runs, self._range_offsets, self._ranges, counts
        )

    def _validate_no_overflow(self, blocks: Blocks, indices: Ints) -> None:
        """Raise DataError for the values at `indices` of `blocks`, which have become infinite.

        That is no error beyond the asymptote of an inverse, nor in an unused dictionary entry.
        """
        runs = blocks.runs[np.searchsorted(blocks.runs["start"], indices, "right") - 1]
        is_overflow = (indices < runs["stop"]) & ~self._allows_infinity[runs["column"]]
        is_dictionary_entry = is_overflow & (runs["kind"] == REPEATED)
        is_overflow[is_dictionary_entry] = blocks.weights[indices[is_dictionary_entry]] > 0
        if not is_overflow.any():
            return
        column_index = runs["column"][is_overflow][0]
        bit_count = self._output_bits[column_index]
        suggestion = "check the data for an invalid value"
        if bit_count < 64:
            suggestion = f"use {format_option('dtype', 'float64')}"
        raise DataError(
            f"a value of column {self.names[column_index]!r} maps to a number that "
            f"float{bit_count} cannot hold; {suggestion}"
        )

    def validate_no_sections(self) -> None:
        """Raise OptionError if a column has `over`, for data that cannot hold a cross-section."""
        if self.section_indices:
            raise build_incomplete_section_error(self.names[self.section_indices[0]])

    def validate_preserves_zero(self) -> None:
        """Raise DataError if 0 becomes another value, which would make a sparse matrix dense."""
        evaluator = StepEvaluator(self._masks.calls + self._evaluator.calls)
        validate_preserves_zero(self.plans, evaluator)

    def validate_dataset(self, dataset: Dataset) -> None:
        """Raise if `dataset` lacks a column, or has one of another type than in training."""
        sources = dataset.schema_representatives
        names_by_schema = [
            Schema.from_arrow(schema).fields.keys() for schema in dataset.other_schemas
        ]
        names_by_schema += [source.schema.fields.keys() for source in sources]
        dataset_names = set[str]().union(*names_by_schema)
        self._validate_columns_present(dataset_names)
        for key in self.key_names:
            if key not in dataset_names and key not in dataset.partition_keys:
                role = "by" if key in self.rules.by else "over"
                raise ColumnError(f"the scaler's groups are {role} {key!r}, which the data lacks")
        for source in sources:
            self._validate_column_types(source)
        if len(names_by_schema) > 1:
            for source in sources:
                self._validate_no_renamed_column(source, names_by_schema)

    def _validate_columns_present(self, dataset_names: set[str]) -> None:
        """Raise ColumnError unless each column is in `dataset_names`, or is an optional label."""
        absent_names = [name for name in self.names if name not in dataset_names]
        if len(absent_names) < len(self.names):
            absent_names = [name for name in absent_names if name not in self._optional_labels]
        if absent_names:
            suggestion = format_suggestion(absent_names[0], dataset_names.difference(self.names))
            raise ColumnError(
                f"the scaler has {format_names(absent_names)}, which the data lacks"
                + (suggestion or "; choose others with columns")
            )

    def _validate_column_types(self, source: Source) -> None:
        for plan in self.plans:
            # Imported statistics may be those of booleans, and a boolean plan also takes numbers.
            expected_plan = plan if self._has_training_types else replace(plan, dtype=BOOLEAN_DTYPE)
            actual_type = source.describe_type_mismatch(expected_plan)
            if not actual_type:
                continue
            expected_type = "numbers" if plan.shape == SCALAR else "lists of numbers"
            suggestion = "cast it, or choose others with columns"
            if self.is_inverse and source.schema.fields[plan.name].is_list and plan.shape == SCALAR:
                alias = {plan.name: plan.name}
                suggestion = f"to invert lists of predictions, pass columns={alias} or --like"
            raise DataError(
                f"column {plan.name!r} is {actual_type} in {source.label}, but held "
                f"{expected_type} in training; {suggestion}"
            )

    def _validate_no_renamed_column(
        self, source: Source, names_by_schema: Sequence[Set[str]]
    ) -> None:
        """Raise if `source` has a numeric column that training lacked instead of a scaled one.

        Its rows would otherwise count as missing, and their real values stay unscaled. A schema
        in `names_by_schema` with both names shows that they are different columns.
        """
        fields = source.schema.fields
        absent_names = [name for name in self.names if name not in fields]
        unknown_names = [
            name
            for name, field in fields.items()
            if field.is_numeric and field.path[0] not in self._training_names
        ]
        for absent_name, unknown_name in product(absent_names, unknown_names):
            if not any({absent_name, unknown_name} <= names for names in names_by_schema):
                raise ColumnError(
                    f"{source.label} lacks the column {absent_name!r}, and has {unknown_name!r}, "
                    "which the training data lacked; rename that column, or leave out the scaled "
                    f"one with {format_option('exclude', absent_name)}"
                )
