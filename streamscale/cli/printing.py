"""Terminal output that several commands share."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import click

from streamscale.cli.tables import MAX_LINE_WIDTH, print_table
from streamscale.messages import escape_control_characters, format_count, format_names

_MAX_PRINTED_WARNINGS = 10
_MAX_PRINTED_FILES = 5
_MAX_LISTED_COLUMNS = 100
_ABRIDGED_COLUMN_COUNT = 10


def print_json(result: Mapping[str, Any]) -> None:
    """Print `result` as strict JSON."""
    click.echo(json.dumps(result, indent=2, allow_nan=False))


def print_line(text: str) -> None:
    """Print `text` with its control characters escaped."""
    click.echo(escape_control_characters(text))


def print_error(message: str) -> None:
    """Print `message` to standard error, unless that stream cannot be written."""
    with suppress(OSError):
        click.echo(f"streamscale: {escape_control_characters(message)}", err=True)


def print_completion(verb: str, report: Mapping[str, Any], start_time: float) -> None:
    """Print one line, starting with `verb`, about a finished job.

    `report` is a `TransformReport` as JSON, and `start_time` a value of `time.monotonic`.
    """
    columns = format_count(len(report["columns"]), "column")
    rows = format_count(report["rows"], "row")
    files = format_count(report["files"], "file")
    if report["reused"]:
        files += f", {report['reused']:,} from an earlier run"
    elapsed_seconds = time.monotonic() - start_time
    print_line(
        f"{verb} {columns} of {rows} into {report['output']} ({files}) in {elapsed_seconds:.1f} s"
    )


def print_preview(
    preview: Mapping[str, Any], warnings: Sequence[Mapping[str, Any]], as_json: bool
) -> None:
    """Print the result of a dry run, from a `jobs.Preview` and its warnings as JSON."""
    if as_json:
        print_json({**preview, "remarks": warnings})
        return
    print_line(f"Dry run over {format_count(preview['files'], 'file')}; nothing was written")
    print_table(("would scale", "method"), preview["columns"].items())
    print_skipped_columns(preview["left"])
    print_skipped_files(preview["skipped"])
    print_warnings(warnings)


def abridge_columns[Item](columns: Sequence[Item]) -> Sequence[Item]:
    """Return the `columns` that a job prints: all of them, or the first few of very many."""
    return columns if len(columns) <= _MAX_LISTED_COLUMNS else columns[:_ABRIDGED_COLUMN_COUNT]


def print_omitted_count(omitted_count: int, command: str) -> None:
    """End an abridged table, and name the `command` or flag that prints all of it."""
    if omitted_count:
        print_line(f"and {omitted_count:,} more columns; {command} prints all")


def print_skipped_columns(reason_by_column: Mapping[str, str], *, abridge: bool = False) -> None:
    """Print the columns that are not scaled, if there are any."""
    if not reason_by_column:
        return
    rows = list(reason_by_column.items())
    printed_rows = abridge_columns(rows) if abridge else rows
    print_table(("skipped", "reason"), printed_rows)
    print_omitted_count(len(rows) - len(printed_rows), "--json")


def print_skipped_files(paths: Sequence[str]) -> None:
    """Print the first few files among the sources that are not data, if there are any."""
    if not paths:
        return
    rows = [[path] for path in paths[:_MAX_PRINTED_FILES]]
    if len(paths) > _MAX_PRINTED_FILES:
        rows.append([f"and {len(paths) - _MAX_PRINTED_FILES:,} more"])
    print_table(("skipped, as not data",), rows)


def print_warnings(warnings: Sequence[Mapping[str, Any]]) -> None:
    """Print `warnings`, which are JSON objects. Those with the same suggestion are combined."""
    import textwrap

    warnings_by_suggestion: dict[str, list[Mapping[str, Any]]] = {}
    for warning in warnings:
        warnings_by_suggestion.setdefault(warning["remedy"], []).append(warning)

    printed_groups = islice(warnings_by_suggestion.items(), _MAX_PRINTED_WARNINGS)
    for suggestion, (first_warning, *other_warnings) in printed_groups:
        text = f"{first_warning['column']}: {first_warning['text']}"
        if other_warnings:
            other_columns = [warning["column"] for warning in other_warnings]
            text += f" The same applies to {format_names(other_columns, max_count=3)}."
        text = escape_control_characters(text)
        click.echo("\n" + textwrap.fill(text, MAX_LINE_WIDTH, subsequent_indent="  "))
        print_line(f"  Try {suggestion}")

    omitted_count = len(warnings_by_suggestion) - _MAX_PRINTED_WARNINGS
    if omitted_count > 0:
        click.echo(
            f"\n{omitted_count:,} more warnings are omitted; see --json or `streamscale report`."
        )
