"""The commands that apply a saved scaler to files: `transform` and `inverse`."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import click

from streamscale.cli import flags, printing
from streamscale.cli.arguments import prepare_job, validate_output_excludes_scalers
from streamscale.cli.flag_values import parse_aliases
from streamscale.cli.help import Command
from streamscale.cli.tables import print_table
from streamscale.options.fields import parse_options
from streamscale.options.read import ReadOptions
from streamscale.options.transform import InverseOptions, TransformOptions, get_options_class
from streamscale.options.write import TransformWriteOptions

_FILE_CHANGE_KEYS = ("added", "replaced", "removed", "unchanged")
_HEADING_BY_COUNT_KEY = {
    "below": "below training",
    "above": "above training",
    "infinite": "infinite",
}


def _add_parameters(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the arguments and flags that both commands take."""
    decorators = [
        flags.add_scaler_argument,
        flags.add_sources_argument,
        flags.add_data_output_flag,
        flags.add_flags(TransformOptions),
        flags.add_repeatable_flag(
            "--like",
            "NAME=COLUMN",
            "Transform only NAME, with the statistics of the scaler's COLUMN. May be repeated.",
            parse_aliases,
        ),
        flags.add_read_flags,
        flags.add_flags(TransformWriteOptions),
        flags.add_dry_run_flag,
        flags.add_json_flag,
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


@click.command(
    cls=Command,
    epilog="""
    streamscale transform scaler.json new.parquet -o scaled.parquet
    streamscale transform scaler.json sales/ -o scaled/ --incremental
    """,
)
@_add_parameters
def transform(**parameters: Any) -> None:
    """Scale data with a saved scaler."""
    _run_transform(is_inverse=False, **parameters)


@click.command(
    cls=Command, epilog="streamscale inverse scaler.json scaled.parquet -o restored.parquet"
)
@_add_parameters
@flags.add_flags(InverseOptions, "clip")
def inverse(**parameters: Any) -> None:
    """Convert scaled data back to its original units."""
    _run_transform(is_inverse=True, **parameters)


def _run_transform(
    scaler_path: str,
    sources: list[str],
    output: str,
    like: dict[str, str] | None,
    dry_run: bool,
    as_json: bool,
    is_inverse: bool,
    **flag_values: Any,
) -> None:
    """Run either command. `like` maps columns of the data to those of the scaler."""
    start_time = time.monotonic()
    if like:
        flag_values["columns"] = {name: name for name in flag_values["columns"] or ()} | like
    transform_options, read_options, write_options = parse_options(
        prepare_job(flag_values), get_options_class(is_inverse), ReadOptions, TransformWriteOptions
    )
    from streamscale import api
    from streamscale.jobs.transforming import preview_transform, run_transform
    from streamscale.transform.transformer import Transformer

    validate_output_excludes_scalers(output, [scaler_path])
    model = api.load(scaler_path)._model
    transformer = Transformer(model, transform_options, inverse=is_inverse)
    if dry_run:
        preview = preview_transform(
            model, transformer, sources, read_options, rescale=write_options.rescale
        )
        printing.print_preview(preview.to_json(), [], as_json)
        return

    report = run_transform(model, transformer, sources, output, read_options, write_options)
    report_json = report.to_json()
    if as_json:
        printing.print_json(report_json)
        return
    printing.print_completion("Restored" if is_inverse else "Scaled", report_json, start_time)
    if write_options.incremental:
        changes = ", ".join(f"{report_json[key]:,} {key}" for key in _FILE_CHANGE_KEYS)
        printing.print_line(f"Files: {changes}")
    columns = model.select_columns(transform_options.columns, transform_options.exclude)
    method_by_column = {column.name: column.method for column in columns}
    _print_columns(report_json["columns"], method_by_column, include_counts=not is_inverse)
    printing.print_skipped_columns(report.left, abridge=True)
    printing.print_skipped_files(report.skipped)


def _print_columns(
    counts_by_column: Mapping[str, Mapping[str, int | None]],
    method_by_column: Mapping[str, str],
    *,
    include_counts: bool,
) -> None:
    """Print each column's method and, if `include_counts`, its counts of out-of-range values.

    Of very many columns, those with the highest counts are printed.
    """
    headings = _HEADING_BY_COUNT_KEY if include_counts else {}
    rows: list[tuple[Any, ...]] = [
        (name, method_by_column[name], *(counts[key] for key in headings))
        for name, counts in counts_by_column.items()
    ]
    if len(printing.abridge_columns(rows)) < len(rows):
        rows.sort(key=lambda row: sum(filter(None, row[2:])), reverse=True)
    printed_rows = printing.abridge_columns(rows)
    print_table(("column", "method", *headings.values()), printed_rows)
    printing.print_omitted_count(len(rows) - len(printed_rows), "--json")
