"""The keywords, signatures and flags that derive from option fields."""

import inspect
import subprocess
import sys
from dataclasses import dataclass

import click
import pytest
from click.testing import CliRunner

import streamscale as ss
from streamscale.cli.flags import add_flags
from streamscale.options.fields import declare_option, parse_options
from streamscale.options.fit import FitOptions
from streamscale.options.read import ReadOptions
from streamscale.options.signatures import expand_options
from streamscale.options.value_types import build_integer_type
from streamscale.options.write import WriteOptions
from tests.options import keywords
from tests.support import ROOT

PROGRAM = """
import numpy as np
import polars as pl
import streamscale as ss

frame = pl.DataFrame({"x": [1.0]})
scaler = ss.fit(frame, {"x": "log | standard"}, ddof=1, by=["k"], where=pl.col("x") > 0, threads=2)
ss.scale(["a.parquet"], "b.parquet", dtype=np.float32, overwrite=True, missing_values=[-1, "NA"])
same: pl.DataFrame = scaler.transform(frame, columns="x")
lazy: pl.LazyFrame = scaler.inverse_transform(frame.lazy(), columns={"p50": "x"}, dtype="original")
scaler.batches("train/", 32, label="y", shuffle=True, shard=(0, 2))
ss.fit(frame, ddofs=1)  # invalid
ss.fit(frame, on_inf="drop")  # invalid
ss.fit(3.5)  # invalid
scaler.transform(frame, overwrite=True)  # invalid
other: pl.LazyFrame = scaler.transform(frame)  # invalid
scaler.check("new/", max_shift="big")  # invalid
scaler.to_sql("t", colums="x")  # invalid
"""


def test_generated_keywords_are_up_to_date():
    assert keywords.OUTPUT_PATH.read_text() == keywords.generate_source(), (
        "run python -m tests.options.keywords"
    )


def test_mypy_accepts_valid_calls_and_rejects_invalid_ones(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(program)]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    error_lines = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    expected_lines = {
        number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# invalid" in line
    }
    assert error_lines == expected_lines, output


@pytest.mark.parametrize("owner", [ss, ss.Scaler])
def test_public_signatures_list_every_option(owner):
    for name, function in inspect.getmembers(owner, inspect.isfunction):
        parameter_kinds = {
            parameter.kind for parameter in inspect.signature(function).parameters.values()
        }
        assert name.startswith("_") or inspect.Parameter.VAR_KEYWORD not in parameter_kinds, name
    assert "ddof" in inspect.signature(ss.fit).parameters


def test_signature_defaults_and_none_equal_omitting_the_options():
    parameters = inspect.signature(ss.scale).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    for name in ("source", "output", "save"):
        del defaults[name]
    assert defaults.items() >= {"ddof": 0, "on_inf": "error", "overwrite": False}.items()
    options_classes = (FitOptions, ReadOptions, WriteOptions)
    expected = parse_options({}, *options_classes)
    assert parse_options(defaults, *options_classes) == expected
    assert parse_options(dict.fromkeys(defaults), *options_classes) == expected


def test_one_field_declares_flag_keyword_and_help():
    @dataclass(frozen=True)
    class RetryOptions:
        max_retries: int = declare_option(build_integer_type(0), "The retry limit.", default=3)

    @expand_options(RetryOptions)
    def get_retry_limit(**options):
        """Return the limit.

        Parameters
        ----------
        **options
            The retry options.
        """
        return parse_options(options, RetryOptions)[0].max_retries

    @click.command()
    @add_flags(RetryOptions)
    def command(**options):
        click.echo(get_retry_limit(**options))

    assert inspect.signature(get_retry_limit).parameters["max_retries"].default == 3
    assert get_retry_limit.__doc__.endswith(
        "---\nmax_retries : integer of at least 0, default: 3\n    The retry limit.\n\n"
    )
    with pytest.raises(ss.OptionError, match="max_retries"):
        get_retry_limit(max_retries=-1)

    runner = CliRunner()
    assert runner.invoke(command, []).output == "3\n"
    assert runner.invoke(command, ["--max-retries", "5"]).output == "5\n"
    assert "The retry limit.  [default: 3]" in runner.invoke(command, ["--help"]).output
