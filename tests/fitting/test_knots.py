"""The knots of grouped quantile curves are bounded by the groups' row counts."""

import numpy as np
import pyarrow as pa
import pytest

import streamscale as ss


def test_many_small_groups_give_a_small_scaler(tmp_path):
    values = np.arange(40_000)
    table = pa.table({"key": values // 2, "x": values.astype(float)})
    ss.fit(table, "quantile", by="key").save(tmp_path / "scaler.json")
    assert (tmp_path / "scaler.json").stat().st_size < 5 << 20
    assert ss.load(tmp_path / "scaler.json").transform(table)["x"].to_pylist() == [0, 1] * 20_000


@pytest.mark.parametrize(("on_unseen", "key"), [("global", 99), ("error", 20)])
def test_fallback_curve_keeps_its_resolution(on_unseen, key):
    values = np.arange(40)
    table = pa.table({"key": [*(values // 2), 20], "x": [*(values**3.0), None]})
    scaler = ss.fit(table, "quantile", by="key", on_unseen=on_unseen)
    expected = ss.fit(table, "quantile", columns="x").transform({"x": 1000.0})["x"]
    assert scaler.transform({"key": key, "x": 1000.0})["x"] == expected
