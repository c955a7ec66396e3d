"""An inverse with `clip` clamps its results to the training range."""

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale.cli import run

TRAIN = pl.DataFrame(
    {
        "robot": ["a", "a", "b", "b"],
        "speed": [1.0, 3.0, 10.0, 30.0],
        "joints": [[0.5, 0.0], [0.5, 2.0], [-1.0, 7.0], [1.0, 7.0]],
    }
)
PREDICTED = pl.DataFrame(
    {
        "robot": ["a", "a", "b", "b"],
        "speed": [-9.0, 0.5, None, np.inf],
        "joints": [[0.3, 9.0], [-0.3, np.nan], [0.5, 0.3], [-9.0, -0.3]],
    }
)
EXPECTED = PREDICTED.with_columns(
    speed=pl.Series([1.0, 2.5, None, 30.0]),
    joints=pl.Series([[0.5, 2.0], [0.5, np.nan], [0.5, 7.0], [-1.0, 7.0]]),
)


@pytest.fixture(scope="module")
def scaler():
    return ss.fit(TRAIN, columns=["speed", "joints"], by="robot")


def test_results_are_clamped_by_group_and_position(scaler):
    assert scaler.inverse_transform(PREDICTED, clip=True).equals(EXPECTED)
    assert scaler.inverse_transform(PREDICTED.lazy(), clip=True).collect().equals(EXPECTED)
    assert scaler.inverse_transform(PREDICTED)["speed"][0] == -7


def test_files_and_command_are_clamped(scaler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PREDICTED.write_parquet("in.parquet")
    scaler.save("scaler.json")
    scaler.inverse_transform_files("in.parquet", "python.parquet", clip=True)
    assert run(["inverse", "scaler.json", "in.parquet", "-o", "command.parquet", "--clip"]) == 0
    assert pl.read_parquet("python.parquet").equals(EXPECTED)
    assert pl.read_parquet("command.parquet").equals(EXPECTED)


@pytest.mark.parametrize("width", [3, 600])
def test_array_is_clamped_after_an_overflow(width):
    train = np.random.default_rng(0).lognormal(size=(20, width))
    scaler = ss.fit(train, "log | standard")
    predicted = np.repeat([[-1e6], [0.0], [1e6]], width, axis=1)
    expected = [train.min(0), np.exp(np.log(train).mean(0)), train.max(0)]
    np.testing.assert_allclose(scaler.inverse_transform(predicted, clip=True), expected, rtol=1e-13)


def test_alias_has_the_range_of_its_column():
    scaler = ss.fit(TRAIN, "minmax", columns="speed")
    forecast = {"p50": [-1.0, 2.0], "step": 1}
    result = scaler.inverse_transform(forecast, columns={"p50": "speed"}, clip=True)
    assert result == {"p50": [1, 30], "step": 1}


def test_incremental_run_follows_a_changed_range(tmp_path):
    (tmp_path / "in").mkdir()
    pl.DataFrame({"x": [9.0], "k": ["b"]}).write_parquet(tmp_path / "in/part.parquet")
    for maximum in (2.0, 3.0):
        train = pl.DataFrame({"x": [0.0, 5.0, maximum], "k": ["a", "a", "b"]})
        ss.fit(train, "asinh", by="k").inverse_transform_files(
            tmp_path / "in", tmp_path / "out", clip=True, incremental=True, overwrite=True
        )
        assert pl.read_parquet(tmp_path / "out/part.parquet")["x"].to_list() == [maximum]


def test_given_range_clamps():
    scaler = ss.from_stats(min=[0, 5], max=[2, 5])
    assert scaler.inverse_transform(np.array([3.0, 0.1]), clip=True).tolist() == [2, 5]


def test_clip_requires_an_inverse_and_a_training_range(scaler):
    with pytest.raises(ss.UnsupportedError, match="clip"):
        scaler.transform(TRAIN, clip=True)
    with pytest.raises(ss.OptionError, match="clip"):
        ss.from_stats(mean=[0], std=[1]).inverse_transform(np.zeros(1), clip=True)
