"""The figures in the tutorial and in the page on choosing a method are correct."""

import re
import runpy
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from tests.support import ROOT, read_code_blocks


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_sample_data_matches_its_generator(tmp_path):
    runpy.run_path(ROOT / "data" / "make.py")["main"](tmp_path)
    for name in ("train.parquet", "test.parquet"):
        assert pq.read_table(tmp_path / name).equals(pq.read_table(ROOT / "data" / name))


def test_tutorial_script_gives_documented_output_and_figure(working_directory, capsys):
    runpy.run_path(ROOT / "docs" / "tutorial.py")["main"]()
    [documented] = [
        code for language, code, _ in read_code_blocks("docs/tutorial.md") if language == "text"
    ]
    assert capsys.readouterr().out == documented
    *_, scaled, exact = (line.split()[-4:] for line in documented.splitlines())
    assert scaled == exact
    assert (working_directory / "tutorial.png").read_bytes().startswith(b"\x89PNG")


def test_outlier_table_matches_results():
    page = (ROOT / "docs" / "choosing.md").read_text(encoding="utf-8").replace("−", "-")
    rows = re.findall(r"^\| `(\w+)` \| (-?\d.*)$", page, re.MULTILINE)
    clean = np.arange(1.0, 11)
    mistyped = np.r_[np.arange(1.0, 10), 1000]
    assert len(rows) == 8
    for method, cells in rows:
        before, after = (ss.fit(x, method).transform(x) for x in (clean, mistyped))
        documented = [float(number) for number in re.findall(r"-?[\d.]+", cells)]
        assert documented == pytest.approx([*before[[0, 8]], *after[[0, 8, 9]]], abs=5e-4)
