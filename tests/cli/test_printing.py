"""The width of printed tables, and the warnings that follow a fit."""

import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

from streamscale.cli import run

ROW_COUNT = 20_000


@pytest.fixture
def rng():
    return np.random.default_rng(11)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(text):
        assert run(shlex.split(text)) == 0
        return capsys.readouterr().out

    return run_command


def insert_value(rng, value, base_values, fraction=0.05):
    return np.where(rng.random(ROW_COUNT) < fraction, value, base_values)


@pytest.mark.parametrize(
    "flags",
    ["", "--method minmax", "--method 'fill(mean) | standard'", "--weights w --missing-values 7"],
)
def test_applying_each_suggestion_removes_its_warning(rng, write, run_command, flags):
    normal = rng.normal(50, 5, ROW_COUNT)
    sentinels = {
        "depth, in 'm'": insert_value(rng, -9999, normal),
        "gust": insert_value(rng, 999.9, normal, 0.001).astype(np.float32),
        "days=": insert_value(rng, -1, rng.integers(1, 900, ROW_COUNT), 0.6),
        "pressure": insert_value(rng, 0, normal),
    }
    squeezed = {
        'clicks, "all"': np.floor(rng.lognormal(1, 2.5, ROW_COUNT)),
        "a=b": np.r_[normal[1:] - 50, 1e7],
    }
    ordinary = {
        "normal": normal,
        "lognormal": rng.lognormal(0, 0.7, ROW_COUNT),
        "often zero": insert_value(rng, 0, rng.gamma(2, size=ROW_COUNT), 0.5),
        "capped": np.minimum(rng.gamma(5, 100, ROW_COUNT), 999),
        "scale": rng.integers(-1, 12, ROW_COUNT),
        "percent": rng.integers(0, 101, ROW_COUNT),
        "rare": insert_value(rng, 1, 0, 0.001),
        "w": rng.random(ROW_COUNT),
    }
    write(sentinels | squeezed | ordinary)
    fit = f"fit in.parquet -o s.json --overwrite --json {flags}"
    warnings = json.loads(run_command(fit))["remarks"]
    assert {warning["column"]: warning["kind"] for warning in warnings} == (
        dict.fromkeys(sentinels, "sentinel") | dict.fromkeys(squeezed, "squeezed by outliers")
    )
    suggestions = " ".join(warning["remedy"] for warning in warnings)
    assert json.loads(run_command(f"{fit} {suggestions}"))["remarks"] == []


@pytest.mark.parametrize("subcommand", ["fit", "scale", "fit --dry-run", "scale --dry-run"])
def test_sentinel_shared_by_columns_gets_one_suggestion(rng, write, run_command, subcommand):
    write({name: insert_value(rng, -200, rng.gamma(3, 9, ROW_COUNT)) for name in "abc"})
    *_, warning, suggestion = run_command(f"{subcommand} in.parquet -o out").split("\n  ")
    assert suggestion == "Try --missing-values -200\n"
    assert "'b', 'c'" in warning
    assert len(json.loads(run_command(f"{subcommand} in.parquet -o other --json"))["remarks"]) == 3


def test_table_fits_line_width_without_truncation(rng, write, run_command):
    name = "long_" * 20
    method = "fill(median) | clip(low=0) | log1p | winsorize | standard"
    write(
        {
            name: rng.normal(5e5, 1e4, ROW_COUNT),
            "x": rng.normal(size=ROW_COUNT),
            "flat": np.ones(ROW_COUNT),
        }
    )
    run_command(f"fit in.parquet -o s.json --method 'long*={method}'")
    table = run_command("show s.json")
    assert max(map(len, table.splitlines())) <= 100
    assert {name, f"[1] {method}"} <= {*table.splitlines()}
    assert "offset" not in table
    assert "offset" in run_command("fit in.parquet -o robust.json --method robust")


def test_unencodable_names_are_escaped(write, tmp_path):
    write({"温度": np.r_[np.arange(99.0), -9999]})
    script = """if True:
        import os, sys
        from streamscale.cli import main
        def raise_exit(status): raise SystemExit(status)
        os._exit = raise_exit
        for line in sys.argv[1:]:
            sys.argv[1:] = line.split()
            try: main()
            except SystemExit as error: print("ended", error.code)
    """
    lines = (
        *("scale in.parquet -o out.parquet --save s.json", "fit in.parquet -o t.json --dry-run"),
        *("show s.json", "transform s.json in.parquet -o t.parquet", "check s.json in.parquet"),
        *("inverse s.json out.parquet -o back.parquet", "report s.json -o 温度.html"),
    )
    process = subprocess.run(
        [sys.executable, "-c", script, *lines],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        encoding="cp1252",
        check=True,
    )
    *outputs, _ = process.stdout.split("ended 0\n")
    assert [r"\u6e29\u5ea6" in output for output in outputs] == [True] * len(lines)


def test_job_on_many_columns_prints_short_summary(rng, write, run_command):
    columns = {f"x{index}": rng.normal(size=20) for index in range(600)}
    columns |= {f"text{index}": ["a"] * 20 for index in range(200)}
    write(columns)
    write(columns | {"x555": columns["x555"] + 100}, "new.parquet")

    fit_output = run_command("fit in.parquet -o scaler.json")
    transform_output = run_command("transform scaler.json new.parquet -o out.parquet")

    for output in (fit_output, transform_output):
        assert len(output.splitlines()) < 40
        assert "and 590 more columns" in output
        assert "and 190 more columns" in output
    assert "x555" in transform_output
    assert len(run_command("show scaler.json").splitlines()) > 800
    assert len(json.loads(run_command("fit in.parquet -o other.json --json"))["columns"]) == 600
