"""The options of a fit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from streamscale.errors import OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_option, format_option_name
from streamscale.options.axis import AXIS
from streamscale.options.fields import ALL_COLUMNS, ValueType, declare_option
from streamscale.options.operations import MAX_QUANTILE_COUNT, OPERATION_SPECS, RequiredStatistics
from streamscale.options.pipeline import (
    Operation,
    Pipeline,
    format_pipeline,
    parse_pipeline,
)
from streamscale.options.quantiles import PROBABILITIES
from streamscale.options.sections import find_over_keys, validate_over_pipeline
from streamscale.options.value_types import (
    BOOLEAN,
    COLUMN_NAME,
    COLUMN_NAMES,
    FILTER,
    build_choice_type,
    build_integer_type,
    build_range_type,
    is_collection,
    parse_column_name,
    parse_float_type,
    parse_text,
)

DEFAULT_METHOD = "standard"
NO_METHOD = "none"


class Shorthand(NamedTuple):
    """The settings that an option supplies, wherever the method does not state them."""

    operation_name: str
    setting_names: tuple[str, ...]


SHORTHAND_OPTIONS = {
    "feature_range": Shorthand("minmax", ("low", "high")),
    "quantile_range": Shorthand("robust", ("low", "high")),
    "n_quantiles": Shorthand("quantile", ("n",)),
    "output_distribution": Shorthand("quantile", ("distribution",)),
}


def _parse_column_rules(
    value: Any, parse_rule: Callable[[Any], Any]
) -> tuple[tuple[str, Any], ...]:
    """Return (column pattern, rule) pairs from a mapping, or from one rule for all columns."""
    rules = value if isinstance(value, Mapping) else {ALL_COLUMNS: value}
    return tuple((parse_column_name(pattern), parse_rule(rule)) for pattern, rule in rules.items())


def _normalize_method(method: str) -> str:
    return format_pipeline(parse_pipeline(parse_text(method)))


def _parse_missing_values(value: Any) -> tuple[float | str, ...]:
    """Return the sorted numbers other than NaN, followed by the sorted non-numeric strings."""
    numbers = set()
    strings = set()
    items = value if is_collection(value) else [value]
    for item in items:
        try:
            numbers.add(float(item))
        except ValueError:
            strings.add(parse_text(item))
    return *sorted(number for number in numbers if not math.isnan(number)), *sorted(strings)


_METHOD_RULES = ValueType(
    annotation="Method",
    description="a method, or a mapping from columns to methods",
    parse=partial(_parse_column_rules, parse_rule=_normalize_method),
    flag_syntax="method_rules",
    metavar="[COLUMN=]METHOD",
)
_MISSING_VALUE_RULES = ValueType(
    annotation="Missing | Mapping[Any, Missing]",
    description="numbers or strings, or a mapping from columns to those",
    parse=partial(_parse_column_rules, parse_rule=_parse_missing_values),
    flag_syntax="sentinel_rules",
    metavar="[COLUMN=]X,Y",
)
_FLOAT_TYPE = ValueType(
    "FloatType", "float16, float32 or float64", parse_float_type, metavar="float16|32|64"
)


@fast_dataclass
class FitOptions:
    """Which columns and rows to fit, and by what method. A scaler file stores these options."""

    method: tuple[tuple[str, str], ...] = declare_option(
        _METHOD_RULES,
        "Operations joined by |, as in 'fill(0) | log1p | standard'. The operations are "
        f"{', '.join(OPERATION_SPECS)}.",
        default=(),
        default_text=DEFAULT_METHOD,
        stored_name="method",
    )
    columns: tuple[str, ...] | None = declare_option(
        COLUMN_NAMES, "Scale only these columns: names or globs.", stored_name="columns"
    )
    exclude: tuple[str, ...] = declare_option(
        COLUMN_NAMES, "Do not scale these columns.", default=(), stored_name="exclude"
    )
    label: tuple[str, ...] = declare_option(
        COLUMN_NAMES,
        "The target columns. They are scaled only if a method is given for them by name.",
        default=(),
        stored_name="label",
    )
    ddof: int = declare_option(
        build_integer_type(0, 1),
        "0 for the population standard deviation, or 1 for the sample standard deviation.",
        default=0,
        metavar="0|1",
        stored_name="ddof",
    )
    feature_range: tuple[float, float] | None = declare_option(
        build_range_type(-1e300, 1e300),
        "The output range of minmax. It makes minmax the default method.",
        default_text="0,1",
        stored_name="feature_range",
    )
    quantile_range: tuple[float, float] | None = declare_option(
        build_range_type(0, 100),
        "The percentiles whose difference robust divides by.",
        default_text="25,75",
        stored_name="quantile_range",
    )
    n_quantiles: int | None = declare_option(
        build_integer_type(2, MAX_QUANTILE_COUNT),
        "The number of knots of the quantile method.",
        default_text="1000",
        stored_name="n_quantiles",
    )
    output_distribution: str | None = declare_option(
        build_choice_type("uniform", "normal"),
        "The output distribution of the quantile method.",
        default_text="uniform",
        stored_name="output_distribution",
    )
    quantiles: tuple[float, ...] = declare_option(
        PROBABILITIES,
        "Also store these exact quantiles of the original values, as in 0.01,0.99.",
        default=(),
        stored_name="quantiles",
    )
    clip: bool = declare_option(
        BOOLEAN, "Clip new values to the training range.", default=False, stored_name="clip"
    )
    winsorize: tuple[float, float] | None = declare_option(
        build_range_type(0, 1),
        "Clip to these quantiles before scaling, as in 0.01,0.99.",
        stored_name="winsorize",
    )
    dtype: str | None = declare_option(
        _FLOAT_TYPE, "The type of all scaled columns.", stored_name="dtype"
    )
    missing_values: tuple[tuple[str, tuple[float | str, ...]], ...] = declare_option(
        _MISSING_VALUE_RULES,
        "The numbers or strings that mean null.",
        default=(),
        default_text="none",
        stored_name="missing_values",
    )
    on_inf: str = declare_option(
        build_choice_type("error", "skip"),
        "How to handle an infinity in the training data.",
        default="error",
        stored_name="on_inf",
    )
    by: tuple[str, ...] = declare_option(
        COLUMN_NAMES,
        "Compute separate statistics for each group of these key columns.",
        default=(),
        stored_name="by",
    )
    on_unseen: str = declare_option(
        build_choice_type("error", "global"),
        "How to handle a group key that was not in the training data.",
        default="error",
        stored_name="on_unseen",
    )
    where: Any = declare_option(
        FILTER, "Fit only on the matching rows, as in \"split = 'train'\".", stored_name="where"
    )
    weights: str | None = declare_option(
        COLUMN_NAME, "The column of sample weights.", stored_name="weights"
    )
    axis: int = declare_option(
        AXIS, "The feature axis of an array.", default=-1, stored_name="axis"
    )

    def __post_init__(self) -> None:
        if not self.method:
            method = "minmax" if self.feature_range else DEFAULT_METHOD
            object.__setattr__(self, "method", ((ALL_COLUMNS, method),))
        operations = [
            operation for _, method in self.method for operation in self.get_pipeline(method)
        ]
        self._validate_shorthands(operations)
        if self.over:
            self._validate_over()
        if self.weights and self.quantiles:
            raise OptionError(
                f"{format_option_name('weights')} cannot be used with "
                f"{format_option_name('quantiles')}, which counts each row once"
            )
        if self.weights:
            _validate_supports_weights([*operations, *self.get_pipeline(self.default_method)])
        if self.on_unseen == "global" and not self.by:
            raise OptionError(
                f"{format_option_name('on_unseen')} applies only to groups; give "
                f"{format_option('by')} as well"
            )

    @property
    def default_method(self) -> str:
        """The method of the columns that no other pattern in `method` matches."""
        return dict(self.method).get(ALL_COLUMNS, DEFAULT_METHOD)

    @cached_property
    def over(self) -> tuple[str, ...]:
        """The key columns of the operations with `over=`. It is empty if there are none."""
        return find_over_keys([self.get_pipeline(method) for _, method in self.method])

    @property
    def key_names(self) -> tuple[str, ...]:
        """The key columns of `by` and of `over=`."""
        return *self.by, *self.over

    @property
    def column_patterns(self) -> frozenset[str]:
        """The column names and globs in `columns` and in the keys of `method`."""
        return frozenset({*(self.columns or ()), *dict(self.method)})

    @property
    def missing_texts(self) -> tuple[str, ...]:
        """The strings in `missing_values`. Each means null in every column of a text file."""
        all_values = (value for _, values in self.missing_values for value in values)
        return tuple(dict.fromkeys(value for value in all_values if isinstance(value, str)))

    def get_pipeline(self, method: str) -> Pipeline:
        """Return the operations of `method`, with `winsorize` and the shorthand options applied."""
        pipeline = self._pipeline_cache.get(method)
        if pipeline is None:
            pipeline = tuple(map(self._apply_shorthands, parse_pipeline(method)))
            if self.winsorize and method != NO_METHOD:
                low, high = self.winsorize
                pipeline = (Operation("winsorize", {"low": low, "high": high}), *pipeline)
            self._pipeline_cache[method] = pipeline
        return pipeline

    @cached_property
    def _pipeline_cache(self) -> dict[str, Pipeline]:
        return {}

    def _apply_shorthands(self, operation: Operation) -> Operation:
        for option_name, shorthand in SHORTHAND_OPTIONS.items():
            value = getattr(self, option_name)
            if value and operation.name == shorthand.operation_name:
                values = value if len(shorthand.setting_names) > 1 else [value]
                settings = dict(zip(shorthand.setting_names, values, strict=True))
                settings.update(operation.explicit_settings)
                operation = replace(operation, explicit_settings=settings)
        return operation

    def _validate_over(self) -> None:
        for _, method in self.method:
            validate_over_pipeline(
                self.get_pipeline(method),
                has_groups=bool(self.by),
                has_weights=bool(self.weights),
                clips=self.clip,
            )

    def _validate_shorthands(self, operations: list[Operation]) -> None:
        """Reject a shorthand option that applies to none of `operations`."""
        operation_names = {operation.name for operation in operations}
        for option_name, shorthand in SHORTHAND_OPTIONS.items():
            if getattr(self, option_name) and shorthand.operation_name not in operation_names:
                raise OptionError(
                    f"{format_option_name(option_name)} belongs to the method "
                    f"{shorthand.operation_name}, which no column uses"
                )


def _validate_supports_weights(operations: list[Operation]) -> None:
    unweighted_statistics = (RequiredStatistics.QUANTILES, RequiredStatistics.LIKELIHOOD)
    for operation in operations:
        if operation.required_statistics in unweighted_statistics:
            raise OptionError(
                f"{format_option_name('weights')} cannot be used with the method {operation}, "
                "which counts each row once"
            )


def validate_axis(arguments: Mapping[str, Any]) -> None:
    """Reject an explicit `axis=None`, which in NumPy means all axes and not the default."""
    if "axis" in arguments and arguments["axis"] is None:
        raise OptionError(
            "axis=None is ambiguous, because axis names the axis that holds the features. Omit "
            "it for the last axis. For one statistic over all values, fit on "
            "array.reshape(-1, 1); that scaler transforms arrays of any shape"
        )


def validate_quantile_units(options: FitOptions) -> None:
    """Reject bounds that are evidently in the wrong unit for their operation.

    Only a fit checks this, since a stored scaler with such bounds must still load.
    """
    methods = {options.default_method, *(method for _, method in options.method)}
    for method in sorted(methods):
        for operation in options.get_pipeline(method):
            _validate_bound_units(operation)


def _validate_bound_units(operation: Operation) -> None:
    name = operation.name
    low = operation.settings.get("low", 0)
    high = operation.settings.get("high", math.inf)
    if name in ("percentile", "robust") and high <= 1:
        alias = ", like quantile_range," if name == "robust" else ""
        raise OptionError(
            f"{name}{alias} takes percentages from 0 to 100, but low={low:g} and high={high:g} "
            f"look like fractions; write {name}({100 * low:g}, {100 * high:g})"
        )
    if name == "winsorize" and high < 0.5:
        raise OptionError(
            f"winsorize takes two quantiles, not the sizes of two tails, so high={high:g} "
            f"would clip {1 - high:.0%} of the values; write winsorize({low:g}, {1 - high:g})"
        )
