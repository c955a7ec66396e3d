"""Parsers from the text of a flag to the value of its option, which `options` then validates.

A parser whose parameter is `texts` receives one string for each occurrence of its flag. Each
parser returns None if the flag is absent.
"""

import csv
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

import click

from streamscale.errors import OptionError
from streamscale.options.fields import ALL_COLUMNS
from streamscale.options.pipeline import parse_pipeline

# One comma-separated item, which may have commas within double quotes or parentheses.
_ITEM = re.compile(r'(?:"[^"]*"|\([^()]*\)|[^,])+')
# A double-quoted name, with "" for a quote, and optionally "=" and a value.
_QUOTED_NAME = re.compile(r'"((?:[^"]|"")*)"(=.*)?', re.DOTALL)
_BYTES_BY_UNIT = {"K": 10**3, "M": 10**6, "G": 10**9}


class _MethodRule(NamedTuple):
    column: str
    method: str


def parse_list(texts: Sequence[str]) -> list[str] | None:
    """Split `texts` at commas. An item that contains a comma is written in double quotes."""
    if not texts:
        return None
    return [item for row in csv.reader(texts) for item in row]


def parse_pair(text: str | None) -> list[str] | None:
    """Split `LOW,HIGH` at its comma."""
    return None if text is None else text.split(",")


def parse_size(text: str | None) -> int | None:
    """Return the byte count of a size such as `256MB`, `1.5G` or `4096`."""
    if text is None:
        return None
    number = text.upper().removesuffix("B")
    multiplier = 1
    if number[-1:] in _BYTES_BY_UNIT:
        multiplier = _BYTES_BY_UNIT[number[-1]]
        number = number[:-1]
    try:
        return int(float(number) * multiplier)
    except ValueError, OverflowError:
        raise click.BadParameter(f"{text!r} is not a size such as 256MB") from None


def parse_sentinel_rules(texts: Sequence[str]) -> dict[str, list[str]] | None:
    """Parse `[COLUMN=]X,Y` into the sentinels of each column pattern."""
    sentinels_by_column: dict[str, list[str]] = {}
    for text in texts:
        column, _, values = text.rpartition("=")
        sentinels_by_column.setdefault(column or ALL_COLUMNS, []).extend(values.split(","))
    return sentinels_by_column or None


def parse_aliases(texts: Sequence[str]) -> dict[str, str] | None:
    """Parse `NAME=COLUMN` into a mapping from the data's names to the scaler's."""
    aliases: dict[str, str] = {}
    for text in texts:
        name, equals_sign, scaler_column = text.rpartition("=")
        if not equals_sign:
            raise click.BadParameter(
                "give a column of the data and one of the scaler, as in p50=sales"
            )
        if aliases.setdefault(name, scaler_column) != scaler_column:
            raise click.BadParameter(f"it is given twice for {name!r}")
    return aliases or None


def parse_type_rules(texts: Sequence[str]) -> dict[str, str] | None:
    """Split `NAME=TYPE` rules at commas, except in a format or in a double-quoted name."""
    column_types: dict[str, str] = {}
    for item in (item for text in texts for item in _ITEM.findall(text)):
        name, _, column_type = item.rpartition("=")
        if not name:
            raise click.BadParameter(f"{item!r} is not NAME=TYPE, as in zip=string")
        if quoted := _QUOTED_NAME.fullmatch(name):
            name = quoted[1].replace('""', '"')
        if name in column_types:
            raise click.BadParameter(f"it is given twice for {name!r}")
        column_types[name] = column_type
    return column_types or None


def parse_method_rules(texts: Sequence[str]) -> dict[str, str] | None:
    """Parse `[COLUMN=]METHOD` rules into the method of each column pattern."""
    method_by_column: dict[str, str] = {}
    for text in texts:
        for rule in _split_method_rules(text):
            if rule.column in method_by_column:
                raise _build_repeated_method_error(rule, method_by_column[rule.column])
            method_by_column[rule.column] = rule.method
    return method_by_column or None


def _split_method_rules(text: str) -> list[_MethodRule]:
    """Split `text` at commas, except those in an operation's settings or in a column name."""
    items = _ITEM.findall(text)
    rules = [_match_method_rule(item) for item in items]
    if rules and all(rules):
        return list(filter(None, rules))
    if rule := _match_method_rule(text):  # the commas are part of a column name
        return [rule]
    # Pass on the first invalid method, so that the validation of `FitOptions` explains the error.
    invalid_item = items[rules.index(None)] if items else text
    column = invalid_item.partition("(")[0].rpartition("=")[0]
    return [_MethodRule(column or ALL_COLUMNS, invalid_item.removeprefix(f"{column}="))]


def _match_method_rule(text: str) -> _MethodRule | None:
    """Split `text` at the first `=` that a valid method follows. Return None if there is none."""
    if quoted := _QUOTED_NAME.fullmatch(text):
        unquoted = quoted[1].replace('""', '"')
        if quoted[2]:
            method = quoted[2].removeprefix("=")
            return _MethodRule(unquoted, method) if _is_method(method) else None
        text = unquoted  # the quotes enclose the entire rule
    if _is_method(text):
        return _MethodRule(ALL_COLUMNS, text)
    for equals_sign in re.finditer("=", text):
        method = text[equals_sign.end() :]
        if _is_method(method):
            return _MethodRule(text[: equals_sign.start()] or ALL_COLUMNS, method)
    return None


def _is_method(text: str) -> bool:
    try:
        return bool(parse_pipeline(text))
    except OptionError:
        return False


def _build_repeated_method_error(rule: _MethodRule, previous_method: str) -> click.BadParameter:
    combined_rule = f"{previous_method} | {rule.method}"
    target = "all columns"
    if rule.column != ALL_COLUMNS:
        combined_rule = f"{rule.column}={combined_rule}"
        target = repr(rule.column)
    return click.BadParameter(
        f"it is given twice for {target}; to apply both methods, write --method "
        f"{shlex.quote(combined_rule)}"
    )
