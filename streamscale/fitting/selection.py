"""Which columns a fit scales, in what order and by which method, and why it skips the others."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from streamscale.columnar.lists import Nesting, get_list_lengths
from streamscale.columnar.row_selection import RowRules
from streamscale.columnar.schema import Field, Path
from streamscale.errors import DataError, OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.fitting.column_policy import (
    PARTITION_KEY_REASON,
    ColumnPolicy,
    resolve_column_rules,
)
from streamscale.fitting.operations import build_initial_plans
from streamscale.messages import format_option
from streamscale.model.indicators import INDICATOR_SUFFIX, validate_indicator_names
from streamscale.model.model import Model, SkipCode
from streamscale.model.plan import (
    NULL_DTYPE,
    RAGGED,
    SCALAR,
    VECTOR,
    Plan,
    is_integer_dtype,
    promote_dtypes,
)
from streamscale.model.steps import Mask
from streamscale.options.fit import FitOptions
from streamscale.options.patterns import build_column_error, expand_patterns, is_match
from streamscale.options.pipeline import Pipeline, has_indicator
from streamscale.sources.column_request import ColumnRequest
from streamscale.sources.dataset import Dataset
from streamscale.sources.discovery import CSV
from streamscale.sources.filters import bind_where

NO_VALUES_REASON = "no values in the training data"
_IDENTIFIER_REASON = "named like an identifier or a label; name it to scale it"


@fast_dataclass
class Selection:
    """The columns of a fit, as far as the schema and the options determine them."""

    plans: list[Plan]
    """A plan for each column to scale, with the steps that need no statistics."""
    methods: list[str]
    """The method of each of `plans`."""
    binary_candidates: Collection[str]
    """The columns that keep their values if those are all 0 or 1."""
    labels: tuple[str, ...]
    skipped_columns: dict[str, str]
    """The reason why each other column is not scaled."""
    paths: dict[str, Path]
    rules: RowRules
    skip_codes: dict[str, SkipCode] = dataclasses.field(default_factory=dict)


def build_column_request(options: FitOptions, previous_model: Model | None = None) -> ColumnRequest:
    """Tell the readers which columns a fit needs, or an update of `previous_model` does."""
    rules = RowRules(options.by, options.where, options.weights)
    explicit_names = set(options.column_patterns)
    if previous_model:
        explicit_names.update(column.name for column in previous_model.columns)
    return ColumnRequest(
        is_unscaled=partial(_is_ruled_out, options),  # picklable, for CSV files on a cluster
        required_names={*rules.column_names, *options.over, *explicit_names},
        explicit_names=explicit_names,
        missing_texts=options.missing_texts,
        axis=options.axis,
        fit_options=options,
    )


def _is_ruled_out(options: FitOptions, name: str) -> bool:
    """Return whether `options` alone show that the column `name` will not be scaled."""
    if any(is_match(name, pattern) for pattern in (*options.exclude, *options.key_names)):
        return True
    if any(is_match(name, pattern) for pattern in options.label):
        return name not in dict(options.method)
    if options.columns is None:
        return False
    return not any(is_match(name, pattern) for pattern in options.columns)


def select_fit_columns(
    dataset: Dataset, options: FitOptions, previous_model: Model | None = None
) -> Selection:
    """Choose the columns of `dataset` to scale, and their methods.

    `previous_model` is the model that `dataset` updates. Its decisions about columns are kept.
    """
    is_update = previous_model is not None
    if not is_update:
        _validate_format_options(dataset, options)
    fields = _collect_fields(dataset)
    _validate_over_keys(options, fields, dataset)
    rules = _build_row_rules(options, fields, dataset)
    policy = ColumnPolicy(options, fields, rules, dataset, previous_model)

    builder = _SelectionBuilder(options, fields, policy, is_update=is_update)
    builder.add_fields(dataset)
    builder.skip_identifiers()
    builder.sort_plans()
    builder.assign_norm_groups()
    validate_indicator_names(builder.list_indicator_names(), fields)

    # A scaler must not reveal the names of directories above the source.
    file_columns = {
        name for source in dataset.schema_representatives for name in source.schema.fields
    }
    hidden_keys = dataset.outer_partition_keys.difference(
        rules.column_names, options.over, file_columns, policy.labels
    )
    return builder.build_selection(rules, hidden_keys)


class _SelectionBuilder:
    """Divides `fields` into plans and skipped columns. Its methods are called in order."""

    def __init__(
        self,
        options: FitOptions,
        fields: Mapping[str, Field],
        policy: ColumnPolicy,
        *,
        is_update: bool,
    ) -> None:
        self._options = options
        self._fields = fields
        self._policy = policy
        self._is_update = is_update
        self._plans: dict[str, Plan] = {}
        self._methods: dict[str, str] = {}
        self._skip_reasons: dict[str, str] = {}
        self._skip_codes = dict(policy.previous_skip_codes)

    def add_fields(self, dataset: Dataset) -> None:
        """Give each field a plan or a skip reason. Skipping an explicit one is an error."""
        policy = self._policy
        missing_values = resolve_column_rules(
            "missing_values", self._options.missing_values, policy.matchable_names
        )
        for name, field in self._fields.items():
            reason = policy.find_skip_reason(name, field)
            if reason:
                if name in policy.explicit_names:
                    raise self._build_unscalable_error(name, reason)
                self._skip_field(name, reason)
                continue
            self._methods[name] = policy.get_method(name)
            pipeline = self._options.get_pipeline(self._methods[name])
            plan = _infer_plan(dataset, name, field, pipeline)
            if plan:
                self._plans[name] = _add_mask(plan, missing_values.get(name, ()))
            elif name in policy.explicit_names and not self._is_update:
                raise self._build_unscalable_error(name, NO_VALUES_REASON)
            else:
                self._skip_field(name, NO_VALUES_REASON)
                self._skip_codes[name] = SkipCode.NO_VALUES

    def skip_identifiers(self) -> None:
        """Skip the columns that are named like an identifier or a label."""
        identifiers = [plan for plan in self._plans.values() if self._policy.is_identifier(plan)]
        # Without a feature beside it, a float label is what the scaler is for.
        has_features = self._is_update or len(identifiers) < len(self._plans)
        for plan in identifiers:
            if has_features or is_integer_dtype(plan.dtype):
                del self._plans[plan.name]
                self._skip_field(plan.name, _IDENTIFIER_REASON)

    def sort_plans(self) -> None:
        """Put the plans in the order of the option `columns`."""
        names = sort_by_patterns(self._plans, self._options.columns)
        self._plans = {name: self._plans[name] for name in names}

    def assign_norm_groups(self) -> None:
        """Set `norm_group`. A norm spans a vector, or the scalars that one method rule matches."""
        names_by_span: dict[tuple[str, str], list[str]] = defaultdict(list)
        norm_methods = {
            method
            for method in set(self._methods.values())
            if any(operation.is_norm for operation in self._options.get_pipeline(method))
        }
        for name, plan in self._plans.items():
            if self._methods[name] in norm_methods and plan.shape != RAGGED:
                pattern = self._policy.method_patterns[name] if plan.shape == SCALAR else name
                names_by_span[plan.shape, pattern].append(name)

        for (shape, _), names in names_by_span.items():
            if shape == SCALAR and len(names) == 1:
                self._skip_single_norm_column(names[0])
                continue
            norm_group = min(names)
            for name in names:
                self._plans[name] = replace(self._plans[name], norm_group=norm_group)

    def list_indicator_names(self) -> list[str]:
        """Return the names of the columns that `fill(indicator=True)` adds."""
        methods = self._methods
        return [name + INDICATOR_SUFFIX for name in self._plans if has_indicator(methods[name])]

    def build_selection(self, rules: RowRules, hidden_keys: Collection[str]) -> Selection:
        """Return the result, without any mention of the partition keys in `hidden_keys`."""
        fields = {name: field for name, field in self._fields.items() if name not in hidden_keys}
        skipped_columns = {
            name: self._skip_reasons[name] for name in fields if name in self._skip_reasons
        }
        paths: dict[str, Path] = {
            name: field.path for name, field in fields.items() if len(field.path) == 1
        }
        for name in (*self._plans, *rules.by, *self._options.over):
            paths[name] = fields[name].path

        plans = self._plans.values()
        methods = [self._methods[name] for name in self._plans]
        return Selection(
            plans=build_initial_plans(plans, methods, self._options),
            methods=methods,
            binary_candidates={
                plan.name for plan in plans if self._policy.is_binary_candidate(plan)
            },
            labels=self._policy.labels,
            skipped_columns=skipped_columns,
            paths=paths,
            rules=rules,
            skip_codes={
                name: code for name, code in self._skip_codes.items() if name in skipped_columns
            },
        )

    def _skip_field(self, name: str, reason: str) -> None:
        """Record `reason`, unless the field is nested in a struct, whose fields are not listed."""
        if len(self._fields[name].path) == 1:
            self._skip_reasons[name] = reason

    def _skip_single_norm_column(self, name: str) -> None:
        method = self._methods[name]
        reason = f"single numbers, where {method} needs lists or several columns"
        if name in self._policy.explicit_names:
            raise self._build_unscalable_error(name, reason)
        del self._plans[name]
        self._skip_reasons[name] = reason

    def _build_unscalable_error(self, name: str, reason: str) -> DataError:
        message = f"column {name!r} cannot be scaled: {reason}"
        for field_name, field in self._fields.items():
            if field.type_name and field_name.startswith(f"{name}."):
                return DataError(f"{message}; name its fields, such as {field_name!r}")
        return DataError(message)


def sort_by_patterns(names: Collection[str], patterns: Sequence[str] | None) -> list[str]:
    """Order `names` by the first of `patterns` that each matches, and the rest last.

    The matches of one glob keep their order, and so do the rest.
    """
    matches = []
    for pattern in patterns or ():
        candidates = [pattern] if pattern in names else names
        matches += [name for name in candidates if is_match(name, pattern)]
    return list(dict.fromkeys([*matches, *names]))


def _validate_format_options(dataset: Dataset, options: FitOptions) -> None:
    """Reject options that apply only to text or only to arrays, if `dataset` is neither."""
    if options.missing_texts and not any(file.format == CSV for file in dataset.discovery.files):
        raise OptionError(
            f"missing_values must be numbers, as no source is text, not {options.missing_texts!r}"
        )
    if options.axis != -1 and not all(source.is_array for source in dataset.sources):
        raise OptionError(
            f"axis is for arrays, and the source is a table; omit {format_option('axis')}"
        )


def _collect_fields(dataset: Dataset) -> dict[str, Field]:
    """Return the fields of all sources, then the partition keys that only paths hold."""
    fields: dict[str, Field] = {}
    for source in dataset.schema_representatives:
        for name, field in source.schema.fields.items():
            if name not in fields or _get_specificity(field) > _get_specificity(fields[name]):
                fields[name] = field
    for key in dataset.partition_keys:
        fields.setdefault(key, Field((key,), None, skip_reason=PARTITION_KEY_REASON))
    return fields


def _get_specificity(field: Field) -> tuple[bool, bool]:
    """Return a sort key that puts all-null fields first, then non-numeric ones, then numeric."""
    has_type = field.type_name != NULL_DTYPE or field.is_list
    return has_type, field.is_numeric


def _validate_over_keys(options: FitOptions, fields: Mapping[str, Field], dataset: Dataset) -> None:
    if options.over and dataset.sources[0].is_array:
        raise OptionError("over= requires a key column, which an array lacks; pass a table")
    for key in options.over:
        if key not in fields:
            raise build_column_error("over", key, fields)


def _build_row_rules(
    options: FitOptions, fields: Mapping[str, Field], dataset: Dataset
) -> RowRules:
    """Resolve the options `by`, `where` and `weights` against the `fields` of `dataset`."""
    by = tuple(expand_patterns("by", options.by, fields))
    where = bind_where(options.where, dataset)
    weights = options.weights
    if weights:
        if weights not in fields:
            raise build_column_error("weights", weights, fields)
        if not fields[weights].is_numeric or fields[weights].is_list:
            raise OptionError(f"weights must name a column of numbers, which {weights!r} is not")
    return RowRules(by, where, weights)


def _infer_plan(dataset: Dataset, name: str, field: Field, pipeline: Pipeline) -> Plan | None:
    """Return a plan without steps for the column, or None if it has only empty or null lists."""
    dtype = _unify_column_dtype(dataset, name, field)
    if not field.is_list:
        return Plan(name, dtype, SCALAR)
    if any(operation.over for operation in pipeline):
        raise OptionError(
            f"over= scales single numbers, and column {name!r} holds lists; give it another "
            "method, or split it into columns"
        )
    is_stateless = all(operation.is_stateless for operation in pipeline)
    has_norm = any(operation.is_norm for operation in pipeline)
    if is_stateless and (has_norm or not field.list_size):
        return Plan(name, dtype, RAGGED)
    width = field.list_size or find_first_list_length(dataset, name, _get_innermost_lists)
    return Plan(name, dtype, VECTOR, width) if width else None


def _unify_column_dtype(dataset: Dataset, name: str, field: Field) -> str:
    """Return a dtype for the column's numbers in all files, or raise if one has no numbers."""
    expected_plan = Plan(name, str(field.type_name), VECTOR if field.is_list else SCALAR)
    dtype = NULL_DTYPE
    for source in dataset.schema_representatives:
        actual_type = source.describe_type_mismatch(expected_plan)
        if actual_type:
            expected_type = "lists of numbers" if field.is_list else "numbers"
            raise DataError(
                f"column {name!r} is {actual_type} in {source.label}, but holds {expected_type} "
                "in other files; exclude it, or correct the file"
            )
        if name in source.schema.fields:
            dtype = promote_dtypes(dtype, str(source.schema.fields[name].type_name))
    return dtype


def _add_mask(plan: Plan, missing_values: Sequence[float | str]) -> Plan:
    """Mask the numbers in `missing_values`. Its strings are handled by the CSV reader."""
    if not missing_values:
        return plan
    sentinels = tuple(value for value in missing_values if isinstance(value, float))
    return replace(plan, steps=(Mask(sentinels),)) if sentinels else plan


def _get_innermost_lists(array: Any) -> Any:
    return Nesting.from_array(array, keep_vectors=True).inner


def find_first_list_length(dataset: Dataset, name: str, extract_lists: Callable[[Any], Any]) -> int:
    """Return the length of the first non-empty list in the column `name`, or 0 if it has none.

    `extract_lists` converts an Arrow array of the column to the list array that is measured.
    """
    for source in dataset.sources:
        field = source.schema.fields.get(name)
        if field is None or not field.is_list:
            continue
        with closing(source.iter_batches([name], None, 1)) as batches:  # type: ignore[type-var]
            for batch in batches:
                lengths = get_list_lengths(extract_lists(source.get_leaf_array(batch, name)))
                positive_lengths = lengths[lengths > 0]
                if len(positive_lengths):
                    return int(positive_lengths[0])
    return 0
