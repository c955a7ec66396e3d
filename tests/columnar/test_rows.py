import numpy as np
import polars as pl
import pytest
from sklearn.preprocessing import StandardScaler

import streamscale as ss

FRAME = pl.DataFrame({"x": [1.0, 3, np.inf, 50], "split": ["train", "train", "test", None]})


@pytest.mark.parametrize(
    "where",
    [
        "split = 'train'",
        pl.col("split") == "train",
        "x BETWEEN 0 AND 9",
        "split IN ('train', 'fit')",
        "split LIKE 'tr%'",
    ],
)
@pytest.mark.parametrize("method", ["standard", "robust"])
def test_where_filters_fit_but_not_transform(write, tmp_path, where, method):
    ss.scale(write(FRAME.to_arrow()), tmp_path / "out", method, where=where)
    assert pl.read_parquet(tmp_path / "out")["x"].to_list() == [-1, 1, np.inf, 48]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("split = 'none'", "no row matches"),
        ("splat = 'train'", "did you mean 'split'"),
        ("split = ", "not an SQL condition"),
        ("x + 1", "true or false"),
        (pl.col("split") > 3, "cannot be applied"),
        (pl.col("x") < pl.col("x").median(), "by that row alone"),
        (pl.col("x").shift() > 0, "by that row alone"),
    ],
)
def test_invalid_where_raises(where, message):
    with pytest.raises(ss.StreamscaleError, match=message):
        ss.fit(FRAME, where=where)


def test_weighted_moments_match_scikit_learn(write):
    rng = np.random.default_rng(0)
    matrix = rng.normal(1e6, 3, (9000, 2))
    weights = rng.exponential(size=9000) * (rng.random(9000) < 0.8)
    matrix[::5, 1] = np.nan
    source = write({"a": matrix[:, 0], "b": matrix[:, 1], "w": weights}, row_group_size=1000)
    scaler = ss.fit(source, weights="w")
    oracle = StandardScaler().fit(matrix, sample_weight=weights)
    assert scaler.left["w"] == "the weights"
    np.testing.assert_allclose(scaler.stats["mean"], oracle.mean_, rtol=1e-14)
    np.testing.assert_allclose(scaler.stats["std"], oracle.scale_, rtol=1e-10)


def test_integer_weights_match_repeated_rows_per_group():
    frame = pl.DataFrame({"g": list("aaabb"), "x": [1, 2, 99, 5, 7], "w": [2, 3, 0, 1, 4]})
    repeated = frame[[0, 0, 1, 1, 1, 3, 4, 4, 4, 4]].drop("w")
    columns = ["min", "max", "mean", "std"]
    weighted = ss.fit(frame, by="g", weights="w", ddof=1).group_stats[columns]
    np.testing.assert_allclose(weighted, ss.fit(repeated, by="g", ddof=1).group_stats[columns])


@pytest.mark.parametrize("weight", [-1.0, None, np.nan, np.inf])
def test_invalid_weight_raises(write, weight):
    with pytest.raises(ss.DataError, match=r"in\.parquet: .*weight.*'w'"):
        ss.fit(write({"x": [1, 2], "w": [1.0, weight]}), weights="w")


@pytest.mark.parametrize(
    "options", [{"method": "robust"}, {"method": "power"}, {"winsorize": (0, 0.9)}]
)
def test_weights_with_unsupported_method_raise(options):
    with pytest.raises(ss.OptionError, match="weights"):
        ss.fit(np.eye(3), weights="0", **options)
