"""The commands that inspect a scaler, or compare data with it: `show`, `check` and `report`."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import click

from streamscale.cli import flags
from streamscale.cli.arguments import prepare_job, validate_output_excludes_scalers
from streamscale.cli.help import Command
from streamscale.cli.printing import print_json, print_line
from streamscale.cli.summary import print_scaler, summarize_document
from streamscale.cli.tables import print_table
from streamscale.messages import describe_origin, format_count
from streamscale.options.drift import DriftThresholds
from streamscale.options.transform import TransformOptions
from streamscale.options.write import WriteOptions
from streamscale.serialization.document import (
    read_document,
    translate_document_errors,
    validate_on_failure,
)
from streamscale.storage.location import Location

if TYPE_CHECKING:
    from streamscale.diagnostics.drift import Drift

EXIT_DRIFT = 3

_DRIFT_HEADINGS = (
    "column",
    "values",
    "% outside",
    "shift",
    "spread",
    "shape",
    "% missing change",
    "drift",
)
_add_where_flag = click.option(
    "--where", metavar="SQL", help="Read only the matching rows, as in \"split = 'test'\"."
)


@click.command(cls=Command, epilog="streamscale show scaler.json")
@flags.add_scaler_argument
@flags.add_json_flag
def show(scaler_path: str, as_json: bool) -> None:
    """Print a scaler's statistics."""
    # This reads the document itself, since `api.load` would import NumPy.
    location = Location.parse(scaler_path)
    document = read_document(location)
    with translate_document_errors(location), validate_on_failure(document):
        if "column_sets" in document:
            from streamscale.serialization.encoding import decode_model, encode_model

            document = encode_model(decode_model(document), include_tables=False)
        summary = summarize_document(document)
        if as_json:
            print_json(summary)
        else:
            print_line(f"Scaler {summary['id']}, {describe_origin(summary['rows'])}")
            print_scaler(summary)


@click.command(cls=Command, epilog="streamscale check scaler.json new.parquet --max-shift 0.5")
@flags.add_scaler_argument
@flags.add_sources_argument
@flags.add_flags(TransformOptions, "columns")
@_add_where_flag
@flags.add_flags(DriftThresholds)
@click.option("--unweighted", is_flag=True, help="Count each row once, though the fit had weights.")
@flags.add_read_flags
@flags.add_json_flag
def check(scaler_path: str, sources: list[str], as_json: bool, **flag_values: Any) -> int:
    """Check new data for drift from the training data.

    The exit status is 3 if there is drift.
    """
    from streamscale import api

    arguments = prepare_job(flag_values)
    drift = api.load(scaler_path).check(sources, **arguments)
    if as_json:
        print_json(drift.to_json())
    else:
        _print_drift(drift)
    return EXIT_DRIFT if drift else 0


@click.command(cls=Command, epilog="streamscale report scaler.json train.parquet -o report.html")
@flags.add_scaler_argument
@click.argument("sources", metavar="[SOURCE...]", nargs=-1, help=flags.SOURCE_HELP)
@flags.add_output_flag("FILE.html", "The HTML file to write.")
@_add_where_flag
@flags.add_read_flags
@flags.add_flags(WriteOptions, "overwrite")
@flags.add_json_flag
def report(
    scaler_path: str, sources: list[str], output: str, as_json: bool, **flag_values: Any
) -> None:
    """Write an HTML report on a scaler.

    Its histograms show the sources or, without any, estimates for the training data.
    """
    from streamscale import api

    arguments = prepare_job(flag_values)
    validate_output_excludes_scalers(output, [scaler_path])
    scaler = api.load(scaler_path)
    scaler.report(output, sources or None, **arguments)
    has_histograms = bool(sources) or scaler._model.columns[0].sketch is not None
    report_location = Location.parse(output)
    if as_json:
        print_json({"report": str(report_location), "histograms": has_histograms})
    elif has_histograms:
        print_line(f"Wrote the report to {report_location}")
    else:
        print_line(
            f"Wrote the report to {report_location}; give a SOURCE as well to get histograms"
        )


def _print_drift(drift: Drift) -> None:
    print_line(drift.summary)
    _print_drift_table(drift)
    if groups := drift.groups:
        print_line(
            f"Of the training groups, {groups.present:,} are present and {groups.absent:,} absent; "
            f"{format_count(groups.unseen, 'unseen group')}; the mix changed by "
            f"{groups.mix_change:.1%}."
        )
    if drift:
        click.echo()
    for finding in drift.findings:
        print_line(str(finding))


def _print_drift_table(drift: Drift) -> None:
    finding_types_by_column = defaultdict(list)
    for finding in drift.findings:
        finding_types_by_column[finding.column].append(finding.kind)
    rows = [
        (
            name,
            column.count,
            _round_measure(column.outside, multiplier=100),
            _round_measure(column.shift),
            _round_measure(column.spread),
            _round_measure(column.shape),
            _round_measure(column.missing_change, multiplier=100),
            ", ".join(dict.fromkeys(finding_types_by_column[name])),
        )
        for name, column in drift.columns.items()
    ]
    print_table(_DRIFT_HEADINGS, rows)


def _round_measure(value: float | None, multiplier: int = 1) -> float | None:
    if value is None:
        return None
    return round(value * multiplier, 2) + 0.0  # the addition turns -0.0 into 0.0
