import json
import re
from dataclasses import fields

import click
import numpy as np
import pytest

import streamscale as ss
from streamscale.cli import inspection, run
from streamscale.options.drift import DriftThresholds

NAME_WITH_ESCAPE = "x\x1b[2J"


@pytest.fixture(autouse=True)
def input_files(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(46)
    for name, shift in (("old", 0), ("same", 0), ("moved", 0.6)):
        write(
            {NAME_WITH_ESCAPE: rng.normal(shift, 1, 2000), "day": np.arange(2000) % 2},
            f"{name}.parquet",
        )
    ss.fit("old.parquet", by="day").save("s.json")


def test_check_exits_with_3_only_on_drift(capsys):
    assert run(["check", "s.json", "same.parquet"]) == 0
    assert capsys.readouterr().out.startswith("No drift in 1 column of 2,000 rows")
    assert run(["check", "s.json", "moved.parquet"]) == 3
    output = capsys.readouterr().out
    assert "the mean moved by +0." in output
    assert "\x1b" not in output
    assert run(["check", "s.json", "moved.parquet", "--max-shift", "1"]) == 0
    assert run(["check", "s.json", "moved.parquet", "--max-shift", "-1"]) == 2
    assert run(["check", "s.json", "absent.parquet"]) == 1


def test_check_prints_json(capsys):
    assert run(["check", "s.json", "moved.parquet", "--json", "--where", "day = 1"]) == 3
    result = json.loads(capsys.readouterr().out)
    assert result["drifted"] is True
    assert result["rows"] == 1000
    (finding,) = result["findings"]
    assert finding["kind"] == "shift"
    assert finding["group"] == {"day": "1"}
    assert result["columns"][NAME_WITH_ESCAPE]["shift"] == pytest.approx(0.6, abs=0.1)


def test_each_threshold_flag_shows_its_default():
    context = click.Context(inspection.check)
    help_by_name = {
        parameter.name: parameter.get_help_record(context)[1]
        for parameter in inspection.check.params
    }
    for threshold in fields(DriftThresholds):
        default = threshold.default or round(DriftThresholds().shape_threshold, 2)
        assert re.search(rf"\[default: {default:g}[],]", help_by_name[threshold.name])


def test_report_replaces_page_only_with_overwrite(tmp_path, capsys):
    assert run(["report", "s.json", "-o", "r.html"]) == 0
    assert "give a SOURCE" not in capsys.readouterr().out
    assert run(["report", "s.json", "old.parquet", "-o", "r.html"]) == 1
    assert run(["report", "s.json", "old.parquet", "-o", "r.html", "--overwrite", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["histograms"] is True
    assert "<svg" in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.parametrize("output", ["s.json", "old.parquet"])
def test_report_never_replaces_an_input(tmp_path, output):
    original_bytes = (tmp_path / output).read_bytes()
    assert run(["report", "s.json", "old.parquet", "-o", output, "--overwrite"]) == 2
    assert (tmp_path / output).read_bytes() == original_bytes
