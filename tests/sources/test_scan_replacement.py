"""A LazyFrame must give the rows that polars gives, also where its files are read directly."""

import datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.sources.scan_replacement import replace_parquet_scan

X = pl.col("x")
QUERY_BUILDERS = {
    "file": lambda root: pl.scan_parquet(root / "0.parquet"),
    "list": lambda root: pl.scan_parquet([root / f"{index}.parquet" for index in (2, 0, 2)]),
    "directory": lambda root: pl.scan_parquet(root),
    "glob": lambda root: pl.scan_parquet(root / "*.parquet").select("time", "x"),
    "row limit": lambda root: pl.scan_parquet(root / "0.parquet", n_rows=7),
    "row index": lambda root: pl.scan_parquet(root / "0.parquet", row_index_name="index"),
    "filter": lambda root: pl.scan_parquet(root).filter(pl.col("x") > 0),
    "renamed": lambda root: pl.scan_parquet(root).select(x="y", y="x"),
    "filter that empties files": lambda root: pl.scan_parquet(root).filter(text="1"),
    "filter with an aggregate": lambda root: pl.scan_parquet(root).filter(X.mean() < X),
    "filter without columns": lambda root: pl.scan_parquet(root).filter(pl.lit(True)),
    "filter on a struct": lambda root: pl.scan_parquet(root).filter(
        pl.col("point").struct["y"] > 0
    ),
    "filter on a category": lambda root: pl.scan_parquet(root).filter(category="2"),
    "filter before a limit": lambda root: pl.scan_parquet(root).filter(X > 0).head(9),
    "running total": lambda root: pl.scan_parquet(root).with_columns(X.cum_sum()).filter(X > 0),
    "several operations": lambda root: (
        pl.scan_parquet(root).drop("x").rename({"y": "x"}).cast({"x": pl.Float32}).drop_nulls()
    ),
    "function": lambda root: pl.scan_parquet(root).with_columns(
        X.map_batches(lambda series: series * 2, pl.Float64)
    ),
    "two scans": lambda root: pl.concat(
        [pl.scan_parquet(root), pl.scan_parquet(root / "1.parquet")]
    ),
    "sorted": lambda root: pl.scan_parquet(root).sort("x"),
}


@pytest.mark.parametrize("has_hidden_file", [False, True])
@pytest.mark.parametrize("build_query", QUERY_BUILDERS.values(), ids=QUERY_BUILDERS)
def test_output_has_the_rows_of_the_query(tmp_path, build_query, has_hidden_file):
    rng = np.random.default_rng(0)
    root = tmp_path / "in"
    for name in ["0", "1", "2", ".3"][: 3 + has_hidden_file]:
        frame = pl.DataFrame({"x": rng.normal(size=20), "y": rng.normal(size=20)}).with_columns(
            text=pl.lit(name),
            category=pl.lit(name, pl.Categorical),
            time=datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
            pair=pl.concat_list("x", "y"),
            point=pl.struct("x", "y"),
        )
        frame.write_parquet(root / f"{name}.parquet", row_group_size=8, mkdir=True)
    query = build_query(root)
    ss.scale(query, tmp_path / "out.parquet", columns="x")
    expected = query.collect().with_columns((X - X.mean()) / X.std(ddof=0))
    assert_frame_equal(pl.read_parquet(tmp_path / "out.parquet"), expected, abs_tol=1e-6)


@pytest.mark.parametrize(
    "add_operations",
    [
        lambda scan: scan,
        lambda scan: scan.filter(X > 0).with_columns(z=X * 2).select("x", "z"),
        lambda scan: scan.drop("x").rename({"y": "x"}).cast({"x": pl.Float32}).drop_nulls(),
    ],
)
def test_installed_polars_allows_replacing_the_scan(tmp_path, add_operations):
    """A change to the serialized plan would cost only memory, which no other test notices."""
    pl.DataFrame({"x": [-1.0, 2.0], "y": [3.0, None]}).write_parquet(tmp_path / "in.parquet")
    query = add_operations(pl.scan_parquet(tmp_path / "in.parquet"))
    replaced_query = replace_parquet_scan(query)
    assert "Parquet SCAN" not in replaced_query.explain()
    assert_frame_equal(replaced_query.collect(), query.collect())


def test_scan_of_one_file_is_written_like_its_path(write, tmp_path):
    path = write({"x": np.arange(30.0), "text": ["a"] * 30}, row_group_size=7)
    scaler = ss.fit(path)
    scaler.transform_files(path, tmp_path / "expected.parquet")
    scaler.transform_files(pl.scan_parquet(path), tmp_path / "out.parquet")
    assert (tmp_path / "out.parquet").read_bytes() == (tmp_path / "expected.parquet").read_bytes()
    with pytest.raises(ss.OptionError, match="input"):
        scaler.transform_files(pl.scan_parquet(path), path, overwrite=True)
