"""`merge` and `update` give the statistics of a fit on all of the data."""

import shutil
from functools import reduce
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.oracles import compute_exact_moments


@given(
    st.integers(0, 999),
    st.lists(st.integers(2, 2998), unique=True, max_size=6),
    st.sampled_from([0, 1e9]),
)
def test_merge_and_update_give_exact_moments_for_any_split(seed, split_points, center):
    values = center + np.random.default_rng(seed).standard_t(2, 3000) / 1000
    parts = [values[start:stop] for start, stop in pairwise([0, *sorted(split_points), 3000])]
    mean, variance = compute_exact_moments(values)
    std = float(variance) ** 0.5
    for scaler in (
        ss.merge(*map(ss.fit, parts)),
        reduce(ss.Scaler.update, parts[1:], ss.fit(parts[0])),
    ):
        stats = scaler.stats.row(0, named=True)
        assert (stats["count"], stats["min"], stats["max"]) == (3000, values.min(), values.max())
        assert abs(stats["mean"] - float(mean)) <= 1e-12 * std
        assert stats["std"] == pytest.approx(std, rel=1e-12)


def test_update_matches_fit_on_both_files(write):
    nulls = pa.nulls(3, pa.float64())
    first = write(
        {"g": ["a", "a", "b"], "x": [1, 2, 9], "late": nulls, "gone": [1, 2, 3], "id": [1, 2, 3]},
        "1.parquet",
    )
    second = write(
        {"g": ["c", "a"], "x": [0.5, 4], "late": [1, 2], "new": [7, 8], "id": [2**60, 1]},
        "2.parquet",
    )
    options = {"method": "minmax", "by": "g", "missing_values": 9}
    original = ss.fit(first, **options)
    updated = original.update(second)
    expected = ss.fit([first, second], **options)
    assert_frame_equal(updated.group_stats, expected.group_stats, check_row_order=False)
    assert_frame_equal(updated.stats, expected.stats)
    assert dict(updated.left) == dict(expected.left)
    assert (updated.rows, original.rows) == (5, 3)


def test_file_is_counted_once_under_any_path(write, tmp_path):
    first = write({"x": [1, 2]}, "in/1.parquet")
    second = write({"x": [3, 4]}, "in/2.parquet")
    (tmp_path / "link.parquet").symlink_to(first)
    scaler = ss.fit(
        [tmp_path / "in", first, tmp_path / "in" / "*.parquet", tmp_path / "link.parquet"]
    )
    assert scaler.rows == 4
    scaler.save(tmp_path / "scaler.json")
    with pytest.raises(ss.DataError, match=r"moved\.parquet"):
        ss.load(tmp_path / "scaler.json").update(shutil.copy(second, tmp_path / "moved.parquet"))
    with pytest.raises(ss.DataError, match=r"\b1 file\b"):
        ss.merge(scaler, ss.fit(first))
    replacement = write({"x": [5, 6]}, "in/1.parquet")
    with pytest.raises(ss.DataError, match="allow_expired"):
        scaler.update(replacement)
    assert scaler.update(replacement, allow_expired=True).rows == 6


@pytest.mark.parametrize(
    "options",
    [{"method": "robust"}, {"method": "quantile"}, {"method": "power"}, {"winsorize": (0.1, 0.9)}],
)
def test_multipass_methods_reject_merge_and_update(options):
    scaler = ss.fit(np.arange(9.0), **options)
    method = options.get("method", "winsorize")
    with pytest.raises(ss.OptionError, match=method):
        ss.merge(scaler, scaler)
    with pytest.raises(ss.OptionError, match=method):
        scaler.update(np.arange(3.0))


def test_merge_rejects_different_options():
    with pytest.raises(ss.OptionError, match="ddof"):
        ss.merge(ss.fit(np.eye(2)), ss.fit(np.eye(2), ddof=1))


def test_update_reuses_row_filter(tmp_path):
    frame = pl.DataFrame({"x": [1, 3, 100], "split": ["train", "train", "test"]})
    is_training = pl.col("split") == "train"
    for name, where in (("sql", "split = 'train'"), ("expression", is_training)):
        scaler = ss.fit(frame, where=where)
        assert scaler.update(frame).stats["max"][0] == 3
        scaler.save(tmp_path / name)
    assert ss.load(tmp_path / "sql").update(frame).stats["max"][0] == 3
    with pytest.raises(ss.OptionError, match="where"):
        ss.load(tmp_path / "expression").update(frame)
    assert ss.load(tmp_path / "expression").update(frame, where=is_training).rows == 4


def test_array_updates_table_features_in_order():
    scaler = ss.fit({"a": 1, "s": "text", "b": 10}).update(np.array([[3, 30]]))
    assert scaler.stats.select("column", "mean").rows() == [("a", 2), ("b", 20)]
