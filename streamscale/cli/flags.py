"""Click decorators for the flags that derive from options, and for shared arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import click

from streamscale.cli import flag_values
from streamscale.cli.help import Flag
from streamscale.options.fields import FlagSyntax, OptionSpec, get_option_specs
from streamscale.options.read import ReadOptions

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

SOURCE_HELP = (
    "A Parquet, Arrow, CSV or .npy file, a directory, a glob or a Delta table, on a local disk or "
    "in an object store."
)

add_flag = partial(click.option, cls=Flag)


class _Syntax(NamedTuple):
    """How click handles one `FlagSyntax`."""

    parse: Callable[[Any], Any] | None = None
    is_repeatable: bool = False
    click_type: type | None = None
    help_suffix: str = ""


_SYNTAXES: dict[FlagSyntax, _Syntax] = {
    "text": _Syntax(),
    "integer": _Syntax(click_type=int),
    "number": _Syntax(click_type=float),
    "list": _Syntax(flag_values.parse_list, is_repeatable=True),
    "pair": _Syntax(flag_values.parse_pair),
    "size": _Syntax(flag_values.parse_size, help_suffix=" A size may have a unit, as in 256MB."),
    "method_rules": _Syntax(
        flag_values.parse_method_rules,
        is_repeatable=True,
        help_suffix=" Repeat the flag to give columns different methods.",
    ),
    "sentinel_rules": _Syntax(flag_values.parse_sentinel_rules, is_repeatable=True),
    "type_rules": _Syntax(flag_values.parse_type_rules, is_repeatable=True),
}


def add_flags(options_class: type, *names: str) -> Decorator:
    """Return a decorator that adds a flag for each option in `names`, or for all options."""
    specs = get_option_specs(options_class)

    def apply_flags(command: Callable[..., Any]) -> Callable[..., Any]:
        for name in reversed(names or list(specs)):  # click lists the last decorator first
            if specs[name].value_type.flag_syntax:
                command = _build_flag(name, specs[name])(command)
        return command

    return apply_flags


def add_read_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags of `ReadOptions`, with `--cluster` in place of `executor`."""
    add_cluster_flag = click.option(
        "--cluster", metavar="ADDRESS", help="Run on the Dask scheduler at this address."
    )
    return add_cluster_flag(add_flags(ReadOptions)(command))


def add_output_flag(metavar: str, help: str, *, default_text: str | None = None) -> Decorator:
    """Return a decorator that adds `-o`, which is required unless it has a `default_text`."""
    return add_flag(
        "-o",
        "--output",
        metavar=metavar,
        required=default_text is None,
        help=help,
        show_default=default_text,
    )


def add_repeatable_flag(
    flag: str,
    metavar: str,
    help: str,
    parse: Callable[[Any], Any],
    *,
    default_text: str | None = None,
) -> Decorator:
    """Return a decorator that adds `flag`. `parse` receives the texts of all its occurrences."""
    return add_flag(
        flag,
        metavar=metavar,
        help=help,
        show_default=default_text,
        multiple=True,
        callback=_build_callback(parse),
    )


def _build_flag(option_name: str, spec: OptionSpec) -> Decorator:
    """Return the flag of an option. If it is absent, the option gets its default from `spec`."""
    flag_name = option_name.replace("_", "-")
    flag_syntax = spec.value_type.flag_syntax or "text"
    if flag_syntax == "switch":
        declaration = f"--{flag_name}"
        if spec.default is not False:
            declaration += f"/--no-{flag_name}"
        return add_flag(
            declaration,
            is_flag=True,
            default=spec.default,
            help=spec.help,
            show_default=spec.default_text,
        )
    syntax = _SYNTAXES[flag_syntax]
    default_text = spec.default_text
    if spec.keyword_default not in (None, ()):
        default_text = str(spec.keyword_default)
    return add_flag(
        f"--{flag_name}",
        metavar=spec.metavar or spec.value_type.metavar,
        help=spec.help + syntax.help_suffix,
        show_default=default_text,
        type=syntax.click_type,
        multiple=syntax.is_repeatable,
        callback=syntax.parse and _build_callback(syntax.parse),
    )


def _build_callback(parse: Callable[[Any], Any]) -> Callable[[Any, Any, Any], Any]:
    return lambda context, parameter, value: parse(value)


add_sources_argument = click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, help=SOURCE_HELP
)
add_scaler_argument = click.argument(
    "scaler_path", metavar="SCALER", help="A scaler file, as fit and scale write it."
)
add_data_output_flag = add_output_flag(
    "OUT", "The output: a file for one source file, and otherwise a directory."
)
add_json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
add_dry_run_flag = click.option(
    "--dry-run", is_flag=True, help="List the columns to scale and to skip, and write nothing."
)
