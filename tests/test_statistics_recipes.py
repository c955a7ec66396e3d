"""The recipes of docs/statistics.md agree with NumPy and xarray."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from streamscale.cli import run
from tests.support import ROOT, read_code_blocks


@pytest.fixture
def variables(tmp_path, monkeypatch):
    """Run the page in a temporary directory, and return the variables that it defines."""
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, code, _ in read_code_blocks("docs/statistics.md"):
        if language == "python":
            exec(code, namespace)
            continue
        for command in code.replace("\\\n", "").splitlines():
            assert run(shlex.split(command)[1:]) == 0
    return namespace


def test_lerobot_recipe_matches_numpy(variables):
    actions = np.array(pq.read_table("arm/data")["action"].to_pylist())
    low, high = np.quantile(actions, [0.01, 0.99], axis=0)
    lerobot = json.loads(Path("arm/meta/stats.json").read_text())["action"]
    openpi = json.loads(Path("arm/norm_stats.json").read_text())["norm_stats"]["actions"]
    for statistics in (lerobot, openpi):
        assert_allclose([statistics["q01"], statistics["q99"]], [low, high], rtol=0)
        assert_allclose(statistics["mean"], actions.mean(axis=0))
        assert_allclose(statistics["std"], actions.std(axis=0))

    unclipped = low + (np.array(variables["prediction"]["action"]) + 1) / 2 * (high - low)
    expected = np.clip(unclipped, actions.min(axis=0), actions.max(axis=0))
    assert_allclose(variables["action"], expected)


def test_level_recipe_matches_xarray(variables):
    temperature = variables["temperature"]
    dimensions = ("time", "latitude", "longitude")
    expected = xr.Dataset(
        {
            "mean": temperature.mean(dimensions),
            "std": temperature.std(dimensions),
            "q01": temperature.quantile(0.01, dimensions).drop_vars("quantile"),
            "q99": temperature.quantile(0.99, dimensions).drop_vars("quantile"),
        }
    )
    xr.testing.assert_allclose(variables["level_statistics"], expected, rtol=1e-12)
    normalized = (temperature - expected["mean"]) / expected["std"]
    xr.testing.assert_allclose(variables["normalized"], normalized, atol=1e-10)
