"""Warnings about a column's training data, derived from its moments and its sketch."""

import shlex
from collections import Counter
from collections.abc import Sequence, Set

import numpy as np
from numpy.typing import NDArray

from streamscale import messages
from streamscale.accumulators import moments, sketches
from streamscale.diagnostics.formatting import format_number, format_percent
from streamscale.diagnostics.profiles import ColumnProfile
from streamscale.diagnostics.sentinels import MIN_BIN_COUNT, find_sentinels, is_common_code
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.fitting.identifiers import is_identifier_name
from streamscale.messages import escape_control_characters, format_count
from streamscale.model.array_types import Records
from streamscale.model.model import Column, Model
from streamscale.model.plan import SCALAR, VECTOR, is_integer_dtype
from streamscale.options.fit import NO_METHOD, FitOptions
from streamscale.options.pipeline import Operation, format_pipeline

_MAX_RANGE_IN_STDS = 30  # a billion normal values span 12 standard deviations
# The middle 80% of normal values span 2.6 standard deviations, and a fifth of the range or more.
_MIN_BULK_WIDTH_IN_STDS = 0.5
_MIN_BULK_FRACTION_OF_RANGE = 0.03
_MIN_ROW_NUMBER_COUNT = 20
_MAX_LOGGED_WARNINGS = 10


@fast_dataclass
class ColumnWarning:
    column: str
    category: str
    text: str
    suggestion: str | None = None
    """Flags to add to the command that fitted the scaler."""
    python_suggestion: str | None = None
    """The same as a keyword argument of `fit`."""

    def to_json(self) -> dict[str, str | None]:
        return {
            "column": self.column,
            "kind": self.category,
            "text": self.text,
            "remedy": self.suggestion,
        }

    def format_warning(self) -> str:
        """Return the text for `Scaler.warnings` and the log."""
        text = f"Column {self.column!r}: {self.text} Consider {self.python_suggestion}."
        return escape_control_characters(text)


def log_warnings(model: Model, previous_model: Model | None = None) -> None:
    """Log the warnings about `model`, except those that also applied to `previous_model`."""
    warnings = _find_warnings_to_log(model)
    if warnings and previous_model:
        logged = {(old.column, old.category) for old in _find_warnings_to_log(previous_model)}
        warnings = [new for new in warnings if (new.column, new.category) not in logged]
    for warning in warnings[:_MAX_LOGGED_WARNINGS]:
        messages.get_logger().warning("%s", warning.format_warning())
    omitted_count = len(warnings) - _MAX_LOGGED_WARNINGS
    if omitted_count > 0:
        messages.get_logger().warning("scaler.warnings has %d more", omitted_count)


def _find_warnings_to_log(model: Model) -> list[ColumnWarning]:
    column_set = model.column_set
    if column_set is not None:
        # Creating a view of each column takes longer than the fit, so only a sentinel justifies it.
        table = column_set.stacked.moments[0]
        if not (is_common_code(table["min"]) | is_common_code(table["max"])).any():
            return []
    return find_fit_warnings(model)


def find_all_warnings(profile: ColumnProfile, options: FitOptions) -> list[ColumnWarning]:
    """Return the warnings of every category about one column, for the report."""
    column = profile.column
    warnings = _check_spread(profile)
    if profile.missing_fraction > 0.5:
        text = f"{format_percent(profile.missing_fraction)} of its training values are missing."
        warnings.append(ColumnWarning(column.name, "mostly missing", text))
    if profile.infinite_count:
        text = f"The fit skipped {format_count(profile.infinite_count, 'infinite value')}."
        warnings.append(ColumnWarning(column.name, "infinite", text))
    if column.plan.shape == SCALAR and profile.min < profile.max:
        identifier_warnings = _check_identifier(profile)
        if identifier_warnings:
            return warnings + identifier_warnings
        warnings += _check_extremes(profile, find_sentinels(profile), options)
    return warnings


def find_fit_warnings(model: Model) -> list[ColumnWarning]:
    """Return the warnings about sentinels and outliers, which a table of statistics would hide."""
    columns = []
    sketch_tables = []
    for column in model.columns:
        if column.plan.shape == SCALAR and column.sketch is not None:
            columns.append(column)
            sketch_tables.append(column.sketch)
    if not columns:
        return []
    table = moments.concatenate_tables(column.moments[0] for column in columns)
    is_candidate = _select_candidates(table, sketches.concatenate_sketches(sketch_tables))
    profiles = [
        ColumnProfile.from_column(columns[index], model.options.ddof)
        for index in np.flatnonzero(is_candidate)
    ]
    sentinels_by_column = [find_sentinels(profile) for profile in profiles]

    global_sentinels: set[float] = set()
    if not model.options.missing_values and len(columns) == len(model.columns):
        global_sentinels = _find_global_sentinels(sentinels_by_column, table)
    warnings = []
    for profile, sentinels in zip(profiles, sentinels_by_column, strict=True):
        warnings += _check_extremes(profile, sentinels, model.options, global_sentinels)
    return warnings


def _find_global_sentinels(
    sentinels_by_column: Sequence[dict[float, str]], table: Records
) -> set[float]:
    """Return the sentinels that one flag can mask in all columns, whose moments are in `table`.

    Such a value is a sentinel in several columns, and is outside the range of every other column.
    """
    counts = Counter(value for sentinels in sentinels_by_column for value in sentinels)
    return {
        value
        for value, count in counts.items()
        if count > 1 and count == ((table["min"] <= value) & (value <= table["max"])).sum()
    }


def _select_candidates(table: Records, sketch_table: Records) -> NDArray[np.bool_]:
    """Return which columns `_check_extremes` might warn about, given a record of each.

    This looser, vectorized form of its rules dismisses thousands of ordinary columns at once.
    """
    lower_edges, upper_edges = sketches.get_inner_edges(sketch_table, table)
    low = table["min"]
    high = table["max"]
    eighth = lower_edges.shape[1] // 8
    with np.errstate(all="ignore"):
        second_lowest = np.where(lower_edges > low[:, None], lower_edges, np.inf).min(axis=1)
        second_highest = np.where(upper_edges < high[:, None], upper_edges, -np.inf).max(axis=1)
        min_gap = (lower_edges[:, -1] - lower_edges[:, 0]) / 5
        is_only_negative = (low < 0) & (second_lowest >= 0)
        has_gap = (lower_edges[:, 0] == low) & ((second_lowest - low > min_gap) | is_only_negative)
        has_gap |= (lower_edges[:, -1] == high) & (high - second_highest > min_gap)
        distinct_count = (lower_edges[:, 1:] > lower_edges[:, :-1]).sum(axis=1)
        has_gap &= distinct_count >= MIN_BIN_COUNT

        min_bulk_width = np.fmax(
            _MIN_BULK_WIDTH_IN_STDS * moments.compute_std(table, 0),
            _MIN_BULK_FRACTION_OF_RANGE * (high - low),
        )
        is_narrow = lower_edges[:, -1 - 2 * eighth] - lower_edges[:, 2 * eighth] < min_bulk_width
    is_narrow &= upper_edges[:, -1 - eighth] > lower_edges[:, eighth]
    has_code = is_common_code(low) | is_common_code(high)
    return (has_gap | is_narrow | has_code) & (low < high)  # type: ignore[no-any-return]


def _check_spread(profile: ColumnProfile) -> list[ColumnWarning]:
    """Warn if the column, or one of its positions or groups, has no spread."""
    column = profile.column
    if profile.min == profile.max:
        text = f"Every training value is {format_number(profile.min, 7)}."
        return [ColumnWarning(column.name, "constant", text)]

    is_constant = column.moments["min"] == column.moments["max"]
    constant_position_count = is_constant[0].sum()
    if column.plan.shape == VECTOR and constant_position_count:
        text = f"It never varies at {format_count(constant_position_count, 'position')}."
        return [ColumnWarning(column.name, "constant", text)]

    constant_group_count = is_constant[1:].any(axis=1).sum()
    if column.method != NO_METHOD and constant_group_count:
        text = f"It is constant within {format_count(constant_group_count, 'group')}."
        return [ColumnWarning(column.name, "no spread", text)]

    if column.zero_spread_count:
        scope = " in some groups" if len(column.moments) > 1 else ""
        text = f"Its method finds no spread{scope}, so divides by 1."
        return [ColumnWarning(column.name, "no spread", text)]
    return []


def _check_identifier(profile: ColumnProfile) -> list[ColumnWarning]:
    """Warn if an integer-valued column has the moments of row numbers, or an identifier's name."""
    if not (profile.min.is_integer() and profile.max.is_integer()):
        return []
    name = profile.column.name
    count = profile.finite_count
    is_row_number = (
        count >= _MIN_ROW_NUMBER_COUNT
        and profile.max - profile.min + 1 == count
        and abs(profile.mean - (profile.min + profile.max) / 2) < 1e-6
        and abs(profile.std / count * 12**0.5 - 1) < 0.05
    )
    if is_row_number:
        reason = "counts up like row numbers"
    elif is_identifier_name(name):
        reason = "is named like an identifier"
    else:
        return []
    text = f"It {reason}. If it is no feature, exclude it."
    suggestion = f"--exclude {shlex.quote(_quote_column_name(name))}"
    return [ColumnWarning(name, "identifier", text, suggestion)]


def _check_extremes(
    profile: ColumnProfile,
    sentinels: dict[float, str],
    options: FitOptions,
    global_sentinels: Set[float] = frozenset(),
) -> list[ColumnWarning]:
    """Warn about `sentinels`, the result of `find_sentinels`, or else about outliers.

    A sentinel explains an apparent outlier. The suggested flag applies to all columns if every
    sentinel is in `global_sentinels`.
    """
    if not sentinels:
        return _check_outliers(profile, options)
    column = profile.column
    evidence = [f"{_format_literal(value, column)} {why}." for value, why in sentinels.items()]
    text = " ".join([*evidence, "It may mean missing."])

    literals = [_format_literal(value, column) for value in (*sentinels, *column.plan.sentinels)]
    rule = ",".join(literals)
    if not sentinels.keys() <= global_sentinels:
        rule = f"{column.name}={rule}"
    suggestion = f"--missing-values {shlex.quote(rule)}"
    python_suggestion = f"missing_values={{{column.name!r}: [{', '.join(literals)}]}}"
    return [ColumnWarning(column.name, "sentinel", text, suggestion, python_suggestion)]


def _check_outliers(profile: ColumnProfile, options: FitOptions) -> list[ColumnWarning]:
    """Warn if outliers make a linear method map most values to nearly the same number."""
    column = profile.column
    value_range = profile.max - profile.min
    pipeline = options.get_pipeline(column.method)
    operations = [operation for operation in pipeline if operation.settings.get("scale", True)]
    is_binary = value_range == 1 and (is_integer_dtype(column.plan.dtype) or profile.min == 0)
    # With groups, no value is divided by the global spread.
    is_grouped = len(column.moments) > 1 or any(operation.over for operation in pipeline)
    if is_binary or is_grouped or not _is_sensitive_to_outliers(operations):
        return []

    fills = [str(operation) for operation in pipeline if operation.name == "fill"]
    method = " | ".join([*fills, "quantile(normal)"])
    if profile.sketch is None:
        if not value_range > _MAX_RANGE_IN_STDS * profile.std:
            return []
        text = f"Its range spans {value_range / profile.std:,.0f} standard deviations."
        if options.weights:  # quantiles do not support weights
            method = f"asinh | {column.method}"
    else:
        levels = np.array([0.01, 0.1, 0.9, 0.99])
        quantiles = sketches.estimate_quantiles(profile.sketch[0], column.moments[0, 0], levels)
        clip_low, bulk_low, bulk_high, clip_high = quantiles.tolist()
        min_bulk_width = _MIN_BULK_WIDTH_IN_STDS * profile.std
        if any(operation.spec.scales_by_extremes for operation in operations):
            min_bulk_width = _MIN_BULK_FRACTION_OF_RANGE * value_range
        bulk_width = bulk_high - bulk_low
        if not 0 < bulk_width < min_bulk_width:
            return []
        text = (
            f"80% of its values lie in {format_percent(bulk_width / value_range)} of its range, "
            "so they scale to nearly the same number."
        )
        if len(pipeline) == 1 and profile.min >= 0 and bulk_high >= max(4 * bulk_low, 4):
            method = f"log1p | {column.method}"
        elif options.weights:
            method = f"clip({clip_low!r}, {clip_high!r}) | {format_pipeline(pipeline)}"

    rule = f"{_quote_column_name(column.name)}={method}"
    suggestion = f"--method {shlex.quote(rule)}"
    python_suggestion = f"method={{{column.name!r}: {method!r}}}"
    return [ColumnWarning(column.name, "squeezed by outliers", text, suggestion, python_suggestion)]


def _is_sensitive_to_outliers(operations: Sequence[Operation]) -> bool:
    """Return whether all `operations` are linear, and one of them divides by a fitted spread."""
    is_linear = all(operation.spec.is_linear_in_moments for operation in operations)
    return is_linear and any(operation.name not in ("fill", "affine") for operation in operations)


def _format_literal(value: float, column: Column) -> str:
    """Return the shortest text that identifies `value` in the column's type."""
    text = str(np.float32(value) if column.plan.dtype == "float32" else value)
    return text.removesuffix(".0")


def _quote_column_name(name: str) -> str:
    """Quote `name` as in CSV if a flag's list of columns would otherwise misparse it."""
    if any(character in name for character in ',"=('):
        return '"' + name.replace('"', '""') + '"'
    return name
