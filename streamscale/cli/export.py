"""The `export` command."""

import re
from typing import Any

import click

from streamscale.cli import flags
from streamscale.cli.arguments import validate_output_excludes_scalers
from streamscale.cli.flag_values import parse_aliases, parse_list
from streamscale.cli.help import Command
from streamscale.cli.printing import print_line
from streamscale.errors import OptionError
from streamscale.messages import format_option
from streamscale.options.transform import ExportOptions
from streamscale.options.write import WriteOptions
from streamscale.storage.location import Location

_DEFAULT_TABLE = "data"
_FORMULA_TARGETS = ("sql", "onnx")
_STATS_TARGETS = ("lerobot", "openpi", "npz")
_TARGETS_BY_OPTION = {
    **dict.fromkeys(("table", "dialect", "table_columns"), ("sql",)),
    **dict.fromkeys(("inverse", "clip", "dtype"), _FORMULA_TARGETS),
    "input_type": ("onnx",),
    "as": _STATS_TARGETS,
}
# All control characters but tab and newline, and the overrides of text direction.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


@click.command(
    cls=Command,
    epilog="""
    streamscale export scaler.json --to sql --table houses --dialect postgres
    streamscale export scaler.json --to onnx -o scaler.onnx
    """,
)
@flags.add_scaler_argument
@flags.add_flag(
    "--to",
    "target",
    type=click.Choice([*_FORMULA_TARGETS, *_STATS_TARGETS]),
    required=True,
    help="The export format.",
)
@flags.add_output_flag(
    "FILE",
    "The file to write or, for statistics, its directory.",
    default_text="standard output, for SQL",
)
@flags.add_flag(
    "--table", metavar="NAME", help="The table that the query reads.", show_default=_DEFAULT_TABLE
)
@flags.add_flag(
    "--dialect",
    metavar="NAME",
    help="duckdb, postgres, sqlite, spark, bigquery or snowflake.",
    show_default="duckdb",
)
@flags.add_repeatable_flag(
    "--table-columns", "A,B", "All columns of the table.", parse_list, default_text="as in training"
)
@flags.add_flags(ExportOptions, "columns", "inverse", "clip")
@flags.add_flag(
    "--dtype", metavar="float32|float64", help="The type of the results.", show_default="as fitted"
)
@flags.add_flag(
    "--input-type",
    metavar="float32|float64",
    help="The type of the ONNX model's input.",
    show_default="as in training",
)
@flags.add_repeatable_flag(
    "--as",
    "NAME=COLUMN",
    "Write only the statistics of the scaler's COLUMN, under NAME. May be repeated.",
    parse_aliases,
)
@flags.add_flags(WriteOptions, "overwrite")
def export(
    scaler_path: str, target: str, output: str | None, overwrite: bool, **flag_values: Any
) -> None:
    """Export a scaler as SQL, ONNX or a statistics file."""
    arguments = {name: value for name, value in flag_values.items() if value not in (None, False)}
    for name in arguments:
        targets = _TARGETS_BY_OPTION.get(name, (target,))
        if target not in targets:
            raise OptionError(f"{format_option(name)} requires --to {' or '.join(targets)}")
    if target in _STATS_TARGETS:
        _export_stats(scaler_path, target, output, overwrite, arguments)
        return
    if output is not None:
        validate_output_excludes_scalers(output, [scaler_path])
    elif target == "onnx":
        raise OptionError("an ONNX model is binary; name a file for it with -o")
    from streamscale import api
    from streamscale.output.transaction import publish_file

    scaler = api.load(scaler_path)
    if target == "onnx":
        data = scaler.to_onnx(**arguments).SerializeToString()
    else:
        table = arguments.pop("table", _DEFAULT_TABLE)
        data = f"{scaler.to_sql(table, **arguments)}\n".encode()

    if output is None:
        query = data.decode()
        _validate_printable(query)
        click.echo(query, nl=False)
    else:
        output_location = Location.parse(output)
        publish_file(output_location, data, overwrite=overwrite)
        print_line(f"Exported the scaler to {output_location}")


def _export_stats(
    scaler_path: str, target: Any, output: str | None, overwrite: bool, arguments: dict[str, Any]
) -> None:
    if output is None:
        raise OptionError(f"--to {target} writes a file; name it or its directory with -o")
    if "as" in arguments and "columns" in arguments:
        raise OptionError("--as selects the columns, so omit --columns")
    from streamscale import api
    from streamscale.interop.exports.stats_files import locate_stats_file

    validate_output_excludes_scalers(
        str(locate_stats_file(Location.parse(output), target)), [scaler_path]
    )
    columns = arguments.get("as") or arguments.get("columns")
    path = api.load(scaler_path).save_stats(output, target, columns=columns, overwrite=overwrite)
    print_line(f"Exported the statistics to {path}")


def _validate_printable(query: str) -> None:
    """Reject control characters, since escaping them would change a name or a key.

    A pipe counts as a terminal, since `less -r` or `tee` passes the text on to one.
    """
    if control_character := _CONTROL_CHARACTER.search(query):
        raise OptionError(
            f"a name or group key contains the control character {control_character[0]!r}, which "
            "a terminal could execute; write the query to a file with -o"
        )
