"""The layout of `--help`: flags under headings, with their defaults, and then examples."""

from collections import UserDict
from importlib import import_module
from typing import Any

import click

_DEFAULT_HEADING = "Other options"
_FLAGS_BY_HEADING = {
    "Output": "--to --output --save --overwrite --compression --part-size --dtype --input-type",
    "Method": (
        "--method --ddof --feature-range --quantile-range --n-quantiles --output-distribution "
        "--quantiles --inverse --clip --winsorize"
    ),
    "Columns": "--columns --exclude --label --like --as --axis --rescale",
    "Rows and groups": "--where --weights --unweighted --by --on-unseen",
    "Missing and infinite values": "--missing-values --on-inf",
    "Incremental runs": "--incremental --allow-expired",
    "Drift thresholds": (
        "--max-outside --max-shift --max-spread --max-shape --max-missing --max-unseen "
        "--significance"
    ),
    "SQL": "--table --dialect --table-columns",
    "CSV input": (
        "--separator --decimal --encoding --header --skip-lines --column-types --column-names"
    ),
    "Execution": "--threads --cluster --progress",
}


class Flag(click.Option):
    """An option that shows a string in `show_default` as it would a value, without parentheses.

    An absent flag is None, since the option's field supplies the default.
    """

    def get_help_extra(self, ctx: click.Context) -> Any:
        extra = super().get_help_extra(ctx)
        if isinstance(self.show_default, str):
            extra["default"] = self.show_default
        return extra


class Command(click.Command):
    """A command whose help groups its flags. Each line of its `epilog` is an example."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records_by_heading: dict[str, list[tuple[str, str]]] = {
            heading: [] for heading in (*_FLAGS_BY_HEADING, _DEFAULT_HEADING)
        }
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                records_by_heading[_find_heading(parameter)].append(record)
        if not any(map(records_by_heading.get, _FLAGS_BY_HEADING)):
            records_by_heading = {"Options": records_by_heading[_DEFAULT_HEADING]}
        for heading, records in records_by_heading.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for line in (self.epilog or "").strip().splitlines():
                formatter.write(f"  {line.strip()}\n")  # `write_text` would wrap the line


class CommandGroup(click.Group, Command):
    """A group whose help lists its commands in the given order, and ends with examples."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


class LazyCommands(UserDict[str, Any]):
    """Commands by name. Each is given as `module:function` in this package, and imported on use."""

    def __getitem__(self, name: str) -> Any:
        module_name, function_name = self.data[name].split(":")
        return getattr(import_module(f"{__package__}.{module_name}"), function_name)


def _find_heading(option: click.Option) -> str:
    for heading, flags in _FLAGS_BY_HEADING.items():
        if option.opts[-1] in flags.split():
            return heading
    return _DEFAULT_HEADING
