"""What a fit's options, and the model that it updates, decide about each column."""

from collections.abc import Collection, Iterable

from streamscale.columnar.row_selection import RowRules
from streamscale.columnar.schema import Field
from streamscale.fitting.identifiers import is_identifier_name, is_label_name
from streamscale.model.model import Column, Model, SkipCode
from streamscale.model.plan import SCALAR, Plan, is_integer_dtype
from streamscale.options.fields import ALL_COLUMNS
from streamscale.options.fit import NO_METHOD, FitOptions
from streamscale.options.patterns import expand_pattern, expand_patterns, is_match
from streamscale.sources.dataset import Dataset

PARTITION_KEY_REASON = "a partition key"


class ColumnPolicy:
    """Decides whether a column of `dataset` is scaled, and by which method.

    `field_names` are the dataset's columns and struct fields. `previous_model` is the model that
    the dataset updates, if any; its decisions are kept.
    """

    def __init__(
        self,
        options: FitOptions,
        field_names: Collection[str],
        rules: RowRules,
        dataset: Dataset,
        previous_model: Model | None,
    ) -> None:
        self._options = options
        self._partition_keys = dataset.partition_keys
        self._index_names = {source.unnamed_index for source in dataset.sources}
        self._uses_heuristics = options.columns is None and not dataset.sources[0].is_array

        self._previous_columns: dict[str, Column] = {}
        self._previous_skip_reasons: dict[str, str] = {}
        self.previous_skip_codes: dict[str, SkipCode] = {}
        names = dict.fromkeys(field_names)
        if previous_model:
            self._load_previous_decisions(previous_model)
            names |= dict.fromkeys([*self._previous_columns, *previous_model.skipped_columns])
        self.matchable_names: Collection[str] = names
        """The names that the options' patterns can match."""

        self._method_by_pattern = dict(options.method)
        pattern_rules = [(pattern, pattern) for pattern, _ in options.method]
        self.method_patterns = resolve_column_rules("method", pattern_rules, names)
        """For each column, the key of the option `method` that applies to it."""
        self.labels = tuple(expand_patterns("label", options.label, names))
        self._excluded_names = set(expand_patterns("exclude", options.exclude, names))
        self._included_names = set(names)
        if options.columns is not None:
            self._included_names = set(expand_patterns("columns", options.columns, names))
        self._included_names |= self._method_by_pattern.keys() & self.labels

        unscaled_labels = {name for name in self.labels if name not in self._method_by_pattern}
        eligible_names = self._included_names - self._excluded_names - unscaled_labels
        self.explicit_names = options.column_patterns & eligible_names
        """The columns that the options select by their exact names."""
        self._role_by_name = dict.fromkeys(unscaled_labels, "a label")
        self._role_by_name |= dict.fromkeys(options.over, "a key of over")
        self._role_by_name |= dict.fromkeys(rules.by, "a key of the groups")
        if rules.weights:
            self._role_by_name[rules.weights] = "the weights"
        self._globs = [
            pattern
            for pattern in options.column_patterns
            if pattern != ALL_COLUMNS and pattern not in names
        ]

    def _load_previous_decisions(self, model: Model) -> None:
        self._previous_columns = {column.name: column for column in model.columns}
        for name, reason in model.skipped_columns.items():
            code = model.skip_codes.get(name)
            if code == SkipCode.NO_VALUES:
                continue  # the new data may have values
            self._previous_skip_reasons[name] = reason
            if code:
                self.previous_skip_codes[name] = code

    def get_method(self, name: str) -> str:
        """Return the method that scales the column `name`."""
        previous_column = self._previous_columns.get(name)
        if previous_column and not previous_column.may_be_binary:
            return previous_column.method
        if name in self.method_patterns:
            return self._method_by_pattern[self.method_patterns[name]]
        return self._options.default_method

    def find_skip_reason(self, name: str, field: Field) -> str | None:
        """Return why the options or its type rule out scaling the column, or None."""
        if name in self._excluded_names or field.path[0] in self._excluded_names:
            return "excluded"
        if name in self._role_by_name:
            return self._role_by_name[name]
        if field.type_name and (name in self.explicit_names or name in self._previous_columns):
            return None
        if name in self._previous_skip_reasons:
            return self._previous_skip_reasons[name]
        if name in self._partition_keys:
            return PARTITION_KEY_REASON
        if field.is_numeric and name not in self._included_names:
            return "not among the columns asked for"
        if field.is_numeric and self._is_nested_glob_match(name, field):
            return None
        return field.skip_reason

    def _is_nested_glob_match(self, name: str, field: Field) -> bool:
        """Return whether a glob selects this list or struct field, which `*` alone would skip.

        Any other glob can select a list, but only one with a dot, such as `a.*`, a struct field.
        """
        is_struct_field = len(field.path) > 1
        if not (field.is_list or is_struct_field) or field.needs_exact_name:
            return False
        globs = (glob for glob in self._globs if "." in glob or not is_struct_field)
        return any(is_match(name, glob) for glob in globs)

    def is_identifier(self, plan: Plan) -> bool:
        """Return whether the column is skipped for its name. A previous model's never is."""
        if not self._is_selected_by_default(plan) or plan.name in self._previous_columns:
            return False
        if is_integer_dtype(plan.dtype):
            return is_identifier_name(plan.name) or plan.name in self._index_names
        return is_label_name(plan.name)

    def is_binary_candidate(self, plan: Plan) -> bool:
        """Return whether the column stays unscaled if its values turn out to be 0 and 1."""
        previous_column = self._previous_columns.get(plan.name)
        if previous_column:
            return previous_column.may_be_binary
        if not self._is_selected_by_default(plan) or plan.norm_group:
            return False
        return self.get_method(plan.name) != NO_METHOD

    def _is_selected_by_default(self, plan: Plan) -> bool:
        """Return whether this is a table's scalar column that no `columns` or `method` selects."""
        has_default_method = self.method_patterns.get(plan.name, ALL_COLUMNS) == ALL_COLUMNS
        return plan.shape == SCALAR and self._uses_heuristics and has_default_method


def resolve_column_rules[Value](
    option_name: str, rules: Iterable[tuple[str, Value]], names: Collection[str]
) -> dict[str, Value]:
    """Return the value for each of `names` that one of the `(pattern, value)` `rules` matches.

    An exact name overrides a glob, a later glob an earlier one, and any glob `*`.
    `option_name` is for the error about a pattern that matches nothing.
    """

    def get_precedence(rule: tuple[str, Value]) -> tuple[bool, bool]:
        pattern = rule[0]
        return pattern in names, pattern != ALL_COLUMNS

    value_by_name = {}
    for pattern, value in sorted(rules, key=get_precedence):
        for name in expand_pattern(option_name, pattern, names):
            value_by_name[name] = value
    return value_by_name
