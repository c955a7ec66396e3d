"""Formatting for error and log messages, and the package's logger."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging

_uses_flags = False  # not a ContextVar, which worker threads would not inherit


@contextmanager
def use_command_flags() -> Iterator[None]:
    """Make `format_option` return command-line flags within the block."""
    global _uses_flags
    previous = _uses_flags
    _uses_flags = True
    try:
        yield
    finally:
        _uses_flags = previous


def format_option(name: str, value: object = None) -> str:
    """Return an option as the user would type it: `skip_lines=5`, or `--skip-lines 5`."""
    if not _uses_flags:
        return f"{name}=" if value is None else f"{name}={value!r}"
    flag_name = name.replace("_", "-")
    if value is None or value is True:
        return f"--{flag_name}"
    if value is False:
        return f"--no-{flag_name}"
    if isinstance(value, Mapping):
        rules = (shlex.quote(f"{key}={item}") for key, item in value.items())
        return " ".join(f"--{flag_name} {rule}" for rule in rules)
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return f"--{flag_name} {shlex.quote(str(value))}"


def format_option_name(name: str) -> str:
    """Return an option as the subject of a sentence: `skip_lines`, or `--skip-lines`."""
    return format_option(name).removesuffix("=")


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return "; did you mean ...?" if one of `valid_names` resembles `name`, or else ""."""
    from difflib import get_close_matches

    name_by_casefold = {valid_name.casefold(): valid_name for valid_name in valid_names}
    matches = get_close_matches(name.casefold(), name_by_casefold, n=1, cutoff=0.7)
    if not matches:
        return ""
    return f"; did you mean {name_by_casefold[matches[0]]!r}?"


def format_names(names: Iterable[str], max_count: int = 8) -> str:
    """Quote and join the first `max_count` names, and count the rest: `'a', 'b' and 3 more`."""
    names = list(names)
    text = ", ".join(map(repr, names[:max_count]))
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more"
    return text


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`: `1 row`, or `2,000 rows`."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def describe_origin(row_count: int) -> str:
    """Describe how a scaler was created. Its `row_count` is 0 only if it was not fitted."""
    if row_count:
        return f"fitted on {format_count(row_count, 'row')}"
    return "made from given statistics"


def escape_control_characters(text: str) -> str:
    """Replace unprintable characters with escapes, so that a terminal does not execute them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def get_first_line(error: Exception) -> str:
    """Return the first line of a library's error message, which may contain a full query plan."""
    return str(error).strip().partition("\n")[0]


def get_logger() -> logging.Logger:
    """Return the package's logger. `logging` is imported here, since it would slow `--help`."""
    import logging

    return logging.getLogger("streamscale")


@cache
def log_compilation_once() -> None:
    """Log that kernels are being compiled, at most once in each process."""
    get_logger().info("compiling kernels for this machine; later runs reuse them")
