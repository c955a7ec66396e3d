import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import streamscale as ss
from streamscale.cli import run

FRAME = pd.DataFrame({"a": [1.0, 2.0, 9.0], "b": [-30.0, 0.0, 6.0], "same": 4.0})
STATISTICS = {
    "mean": FRAME.mean(),
    "std": FRAME.std(ddof=0),
    "min": FRAME.min(),
    "max": FRAME.max(),
}
SCALER = ss.from_stats(mean={"x": 10}, std={"x": 2})


@pytest.mark.parametrize(
    "method",
    [
        *("standard", "standard(center=False)", "minmax(-1, 1)", "max", "mean", "maxabs"),
        "fill(mean) | standard | clip(-1, 1)",
        {"a": "minmax"},
    ],
    ids=str,
)
def test_from_stats_matches_fit(method):
    new_data = pd.concat([FRAME * 3, FRAME * np.nan])
    actual = ss.from_stats(**STATISTICS, method=method).transform(new_data)
    assert_allclose(actual, ss.fit(FRAME, method).transform(new_data), atol=1e-14)


def test_from_stats_accepts_scalars_arrays_mappings_and_frames():
    assert ss.from_stats(mean=1, std=2).transform(np.array([[5.0]])).tolist() == [[2]]
    minmax_scaler = ss.from_stats(min=[0, 1], max=[2, 5])
    assert minmax_scaler.transform(np.array([1.0, 2.0])).tolist() == [0.5, 0.25]
    named_scaler = ss.from_stats(mean=[1, 2], std=np.array([[2, 4]]), columns=["a", "b"])
    assert named_scaler == ss.from_stats(
        mean=pl.DataFrame({"a": [1], "b": [2]}), std={"b": 4, "a": 2}
    )
    vector_scaler = ss.from_stats(mean={"v": [1, 2]}, std={"v": [2, 4]})
    assert vector_scaler.transform(pl.DataFrame({"v": [[3, 10]]}))["v"].to_list() == [[1, 2]]


def test_statistics_apply_after_stateless_operations():
    scaler = ss.from_stats(mean={"x": 1}, std={"x": 2}, method="log | standard")
    assert scaler.transform({"x": np.e**5})["x"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("arguments", "error_class", "pattern"),
    [
        ({}, ss.OptionError, "mean and std"),
        ({"mean": 1}, ss.OptionError, "standard.*std"),
        ({"mean": [1, 2], "std": [1]}, ss.DataError, "^std.*'1'"),
        ({"mean": [1], "std": [1], "columns": ["a", "b"]}, ss.DataError, "^mean.*2 columns"),
        ({"mean": {"a": 1}, "std": {"a": 1}, "columns": "a"}, ss.OptionError, "^mean.*columns="),
        ({"mean": {"a": [1, 2]}, "std": {"a": 1}}, ss.DataError, "'a'.*length"),
        ({"mean": "one", "std": 1}, ss.OptionError, "^mean"),
        ({"mean": np.nan, "std": 1}, ss.DataError, "'0'.*finite"),
        ({"mean": 0, "std": -1}, ss.DataError, "'0'.*std"),
        ({"min": 2, "max": 1}, ss.DataError, "'0'.*min.*max"),
        ({"mean": 0, "std": 1, "method": "robust"}, ss.OptionError, "^robust"),
        ({"mean": 0, "std": 1, "method": "standard | standard"}, ss.OptionError, "after standard"),
    ],
    ids=str,
)
def test_invalid_statistics_raise(arguments, error_class, pattern):
    with pytest.raises(error_class, match=pattern):
        ss.from_stats(**arguments)


def test_imported_scaler_saves_shows_and_transforms_without_training_statistics(
    write, tmp_path, capsys
):
    scaler_path = tmp_path / "scaler.json"
    SCALER.save(scaler_path)
    assert ss.load(scaler_path) == pickle.loads(pickle.dumps(SCALER)) == SCALER
    report = ss.load(scaler_path).transform_files(write({"x": [8, 14]}), tmp_path / "out.parquet")
    assert pq.read_table(report.output)["x"].to_pylist() == [-1, 2]
    assert (report.columns["x"].below, report.columns["x"].outside) == (None, None)

    null_statistics = dict.fromkeys(("count", "missing", "min", "max", "mean", "std"))
    expected = null_statistics | {"offset": 10, "scale": 2}
    assert SCALER.stats.drop("column", "method").to_dicts() == [expected]
    assert run(["show", str(scaler_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["columns"][0].items() >= expected.items()
    assert run(["show", str(scaler_path)]) == 0
    assert (
        run(
            ["transform", str(scaler_path), str(tmp_path / "in.parquet"), "-o", str(tmp_path / "b")]
        )
        == 0
    )
    for text in (capsys.readouterr().out, repr(SCALER), SCALER._repr_html_()):
        assert "given statistics" in text
        assert not any(word in text for word in ("0 rows", "nan", "below training", "constant"))


@pytest.mark.parametrize("action", ["update", "merge", "check", "report"])
def test_imported_scaler_rejects_actions_that_require_training_statistics(action, tmp_path):
    data = pl.DataFrame({"x": [1.0, 2.0]})
    actions = {
        "update": lambda: SCALER.update(data),
        "merge": lambda: ss.merge(ss.fit(data), SCALER),
        "check": lambda: SCALER.check(data),
        "report": lambda: SCALER.report(tmp_path / "report.html"),
    }
    with pytest.raises(ss.OptionError, match=f"{action}.*from_stats"):
        actions[action]()
