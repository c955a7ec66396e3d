"""The commands that create a scaler: `scale`, `fit`, `update` and `merge`."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from streamscale.cli import flags, printing
from streamscale.cli.arguments import (
    configure_logging,
    prepare_job,
    validate_output_excludes_scalers,
)
from streamscale.cli.help import Command
from streamscale.cli.summary import print_scaler, summarize_document
from streamscale.messages import format_count
from streamscale.options.fields import parse_options
from streamscale.options.fit import FitOptions
from streamscale.options.read import ReadOptions
from streamscale.options.write import UpdateOptions, WriteOptions
from streamscale.storage.location import Location

if TYPE_CHECKING:
    from streamscale.model.model import Model

_add_scaler_output_flag = flags.add_output_flag("SCALER", "The scaler file to write.")


@click.command(
    cls=Command,
    epilog="""
    streamscale scale train.parquet -o scaled.parquet --exclude price
    streamscale scale train.parquet -o robust.parquet --method 'log | robust'
    """,
)
@flags.add_sources_argument
@flags.add_data_output_flag
@flags.add_flag(
    "--save", metavar="FILE", help="The scaler file to write.", show_default="OUT.scaler.json"
)
@flags.add_flags(FitOptions)
@flags.add_read_flags
@flags.add_flags(WriteOptions)
@flags.add_dry_run_flag
@flags.add_json_flag
def scale(
    sources: list[str],
    output: str,
    save: str | None,
    dry_run: bool,
    as_json: bool,
    **flag_values: Any,
) -> None:
    """Fit a scaler, and write the data scaled.

    The scaler is saved too, so that `transform` can apply it to other data.
    """
    start_time = time.monotonic()
    fit_options, read_options, write_options = parse_options(
        prepare_job(flag_values), FitOptions, ReadOptions, WriteOptions
    )
    from streamscale.jobs.fitting import preview_fit
    from streamscale.jobs.scaling import run_scale

    if dry_run:
        preview, model = preview_fit(
            sources, fit_options, read_options, rescale=write_options.rescale
        )
        printing.print_preview(preview.to_json(), _encode_warnings(model), as_json)
        return

    model, report, scaler_location = run_scale(
        sources, output, save, fit_options, read_options, write_options
    )
    if as_json:
        printing.print_json(
            {
                **report.to_json(),
                **_summarize_model(model),
                "scaler": str(scaler_location),
                "rows": report.rows,
                "training_rows": model.row_count,
            }
        )
        return
    printing.print_completion("Scaled", report.to_json(), start_time)
    printing.print_line(f"Saved the scaler to {scaler_location}")
    _print_fit_details(model, report.skipped)


@click.command(
    cls=Command,
    epilog="""
    streamscale fit train.parquet -o houses.json --label price
    streamscale fit train.parquet -o mixed.json --method minmax --method size=log
    """,
)
@flags.add_sources_argument
@_add_scaler_output_flag
@flags.add_flags(FitOptions)
@flags.add_read_flags
@flags.add_flags(WriteOptions, "overwrite")
@flags.add_dry_run_flag
@flags.add_json_flag
def fit(
    sources: list[str],
    output: str,
    overwrite: bool,
    dry_run: bool,
    as_json: bool,
    **flag_values: Any,
) -> None:
    """Compute a scaler from training data."""
    fit_options, read_options = parse_options(prepare_job(flag_values), FitOptions, ReadOptions)
    from streamscale.jobs.fitting import preview_fit, run_fit

    if dry_run:
        preview, model = preview_fit(sources, fit_options, read_options, rescale=True)
        printing.print_preview(preview.to_json(), _encode_warnings(model), as_json)
        return
    model, skipped_files = run_fit(sources, fit_options, read_options, output, overwrite)
    _print_saved_scaler(model, output, skipped_files, as_json)


@click.command(cls=Command, epilog="streamscale update scaler.json new.parquet -o updated.json")
@flags.add_scaler_argument
@flags.add_sources_argument
@_add_scaler_output_flag
@flags.add_flags(UpdateOptions)
@flags.add_flag(
    "--where", metavar="SQL", help="Count only the matching rows.", show_default="as fitted"
)
@flags.add_read_flags
@flags.add_flags(WriteOptions, "overwrite")
@flags.add_json_flag
def update(
    scaler_path: str,
    sources: list[str],
    output: str,
    overwrite: bool,
    as_json: bool,
    **flag_values: Any,
) -> None:
    """Add the rows of new files to a scaler.

    With --overwrite, the output may be SCALER itself.
    """
    fit_options, read_options, update_options = parse_options(
        prepare_job(flag_values), FitOptions, ReadOptions, UpdateOptions
    )
    from streamscale import api
    from streamscale.jobs.fitting import run_update

    old_model = api.load(scaler_path)._get_trained_model("update")
    new_model, skipped_files = run_update(
        old_model, sources, fit_options.where, read_options, update_options, output, overwrite
    )
    if not as_json:
        new_row_count = new_model.row_count - old_model.row_count
        printing.print_line(f"Counted {format_count(new_row_count, 'new row')}")
    _print_saved_scaler(new_model, output, skipped_files, as_json)


@click.command(cls=Command, epilog="streamscale merge january.json february.json -o merged.json")
@click.argument(
    "scaler_paths",
    metavar="SCALER...",
    nargs=-1,
    required=True,
    help="The scaler files to combine.",
)
@_add_scaler_output_flag
@flags.add_flags(WriteOptions, "overwrite")
@flags.add_json_flag
def merge(scaler_paths: list[str], output: str, overwrite: bool, as_json: bool) -> None:
    """Combine scalers that were fitted on different files."""
    from streamscale import api

    configure_logging()
    validate_output_excludes_scalers(output, scaler_paths)
    merged_scaler = api.merge(*map(api.load, scaler_paths))
    merged_scaler.save(output, overwrite=overwrite)
    _print_saved_scaler(merged_scaler._model, output, [], as_json)


def _summarize_model(model: Model) -> dict[str, Any]:
    """Return what `show --json` prints for `model`, with its warnings."""
    from streamscale.jobs.fitting import encode_summary

    summary = summarize_document(encode_summary(model))
    return summary | {"remarks": _encode_warnings(model)}


def _encode_warnings(model: Model) -> list[dict[str, Any]]:
    """Return the warnings about `model` as the JSON objects that the command prints."""
    from streamscale.diagnostics.warnings import find_fit_warnings

    return [warning.to_json() for warning in find_fit_warnings(model)]


def _print_saved_scaler(model: Model, output: str, skipped_files: list[str], as_json: bool) -> None:
    scaler_location = Location.parse(output)
    if as_json:
        summary = _summarize_model(model)
        printing.print_json(summary | {"scaler": str(scaler_location), "skipped": skipped_files})
        return
    row_count_text = format_count(model.row_count, "row")
    printing.print_line(f"Saved a scaler fitted on {row_count_text} to {scaler_location}")
    _print_fit_details(model, skipped_files)


def _print_fit_details(model: Model, skipped_files: list[str]) -> None:
    from streamscale.jobs.fitting import encode_summary

    columns = printing.abridge_columns(model.columns)
    printed_model = replace(model, columns=columns, saved_identity=model.identity)
    summary = summarize_document(encode_summary(printed_model))
    print_scaler(summary, omitted_count=len(model.columns) - len(columns))
    printing.print_skipped_files(skipped_files)
    printing.print_warnings(_encode_warnings(model))
