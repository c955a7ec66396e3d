"""The summary of a scaler that `show` and the fitting commands print, as JSON or as a table."""

from collections.abc import Mapping
from typing import Any

from streamscale.cli.printing import (
    abridge_columns,
    print_line,
    print_omitted_count,
    print_skipped_columns,
)
from streamscale.cli.tables import print_table
from streamscale.messages import format_count
from streamscale.model.indicators import INDICATOR_SUFFIX
from streamscale.options.operations import RequiredStatistics
from streamscale.options.pipeline import has_indicator, parse_pipeline
from streamscale.options.quantiles import format_quantile_name
from streamscale.serialization.document import Document

_STATISTIC_KEYS = ("count", "missing", "min", "max", "mean", "std")
_UNIT_PRESERVING_STEPS = ("mask", "fill", "clip", "cast")
_MAX_INLINE_METHOD_LENGTH = 16


def summarize_document(document: Document) -> dict[str, Any]:
    """Return the summary of a scaler file, which omits knots, group tables and file digests."""
    options = dict(document["options"])
    for key in ("method", "missing_values"):  # stored as lists of pairs
        options[key] = dict(options[key])
    key_columns = document["groups"].values()
    return {
        "id": document["id"],
        "rows": document["rows"],
        "groups": max((len(key_column["keys"]) for key_column in key_columns), default=0),
        "options": options,
        "columns": [_summarize_column(column, document) for column in document["columns"]],
        "left": document["left"],
    }


def _summarize_column(column: Mapping[str, Any], document: Document) -> dict[str, Any]:
    """Return the summary of `column`, which is an entry of `document["columns"]`."""
    last_step_by_name = {step["step"]: step for step in column["steps"]}
    affine_step = last_step_by_name.get("affine", {})
    statistics = {}
    notes = []
    if document["rows"]:  # an imported scaler has no training statistics
        statistics = column["statistics"]
        notes = _list_notes(column, has_groups=bool(document["groups"]))
    if has_indicator(column["method"]):
        notes.append(f"adds {column['name']}{INDICATOR_SUFFIX}")
    return {
        "name": column["name"],
        "method": column["method"],
        "type": column["type"],
        "output_type": last_step_by_name.get("cast", column)["type"],
        **{key: statistics.get(key) for key in (*_STATISTIC_KEYS, "infinite")},
        **column.get("quantiles", {}),
        "steps": [step["step"] for step in column["steps"]],
        "offset": affine_step.get("offset"),
        "scale": affine_step.get("scale"),
        "notes": notes,
    }


def _list_notes(column: Mapping[str, Any], *, has_groups: bool) -> list[str]:
    """Return what the table's last column says about the stored `column`."""
    statistics = column["statistics"]
    notes = []
    if column["shape"] == "vector":
        notes.append(format_count(column["positions"], "position"))
        ranges = zip(statistics["min"], statistics["max"], strict=False)
        if constant_count := sum(low == high for low, high in ranges):
            notes.append(f"{constant_count} constant")
        return notes

    if statistics["min"] == statistics["max"]:
        notes.append("constant")
    elif column["no_spread"]:
        notes.append(f"{_describe_zero_spread(column['method'], has_groups)}, so divided by 1")
    if statistics["infinite"]:
        notes.append(f"{statistics['infinite']:,} infinite, skipped")
    return notes


def _describe_zero_spread(method: str, has_groups: bool) -> str:
    if has_groups:
        return "no spread in some groups"
    required_statistics = [operation.required_statistics for operation in parse_pipeline(method)]
    if RequiredStatistics.QUANTILES in required_statistics:
        return "no spread between its quantiles"
    return "no spread"


def print_scaler(summary: Mapping[str, Any], omitted_count: int | None = None) -> None:
    """Print the result of `summarize_document` as a table. Long methods become footnotes.

    A job abridges its tables, and passes the number of columns that `summary` omits.
    """
    footnote_by_method: dict[str, str] = {}
    rows = []
    for column in summary["columns"]:
        method = column["method"]
        if len(method) > _MAX_INLINE_METHOD_LENGTH:
            method = footnote_by_method.setdefault(method, f"[{len(footnote_by_method) + 1}]")
        numbers = [column[key] for key in _STATISTIC_KEYS]
        numbers += _select_offset_and_scale(column)
        notes = ", ".join(column["notes"])
        rows.append((column["name"], method, *map(_convert_to_cell, numbers), notes))
    print_table(("column", "method", *_STATISTIC_KEYS, "offset", "scale", "note"), rows)
    print_omitted_count(omitted_count or 0, "`streamscale show`")

    for method, footnote in footnote_by_method.items():
        print_line(f"{footnote} {method}")
    _print_quantiles(summary, abridge=omitted_count is not None)
    if summary["groups"]:
        key_names = ", ".join(summary["options"]["by"])
        groups = format_count(summary["groups"], "group")
        print_line(f"These are over all rows; each of the {groups} by {key_names} has its own.")
    print_skipped_columns(summary["left"], abridge=omitted_count is not None)


def _print_quantiles(summary: Mapping[str, Any], *, abridge: bool) -> None:
    """Print the stored quantiles, if any, with a row for each column and vector position."""
    names = list(map(format_quantile_name, summary["options"].get("quantiles", ())))
    if not names:
        return
    rows = []
    for column in summary["columns"]:
        numbers = [column[name] for name in names]
        if not isinstance(numbers[0], list):
            rows.append((column["name"], *map(_convert_to_cell, numbers)))
            continue
        for position, position_numbers in enumerate(zip(*numbers, strict=True)):
            rows.append((f"{column['name']}[{position}]", *map(_convert_to_cell, position_numbers)))
    printed_rows = abridge_columns(rows) if abridge else rows
    print_table(("column", *names), printed_rows)
    print_omitted_count(len(rows) - len(printed_rows), "`streamscale show`")


def _select_offset_and_scale(column: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return both values, or None for both if they repeat the statistics or have other units."""
    steps = [step for step in column["steps"] if step not in _UNIT_PRESERVING_STEPS]
    is_redundant = column["offset"] == column["mean"] and column["scale"] in (column["std"], 1)
    if steps != ["affine"] or is_redundant:
        return None, None
    return column["offset"], column["scale"]


def _convert_to_cell(stored_number: Any) -> Any:
    if isinstance(stored_number, list):  # a vector has too many values for one cell
        return None
    if isinstance(stored_number, str):  # "inf", "-inf" or "nan"
        return float(stored_number)
    return stored_number
