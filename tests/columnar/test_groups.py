import datetime
import itertools
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.interop.exports.test_sql import run_in_duckdb

X = pl.col("x")
ORACLES = {
    "standard": (X - X.mean()) / X.std(ddof=0),
    "minmax": (X - X.min()) / (X.max() - X.min()),
    "maxabs": X / X.abs().max(),
    "robust": (X - X.median()) / (X.quantile(0.75, "linear") - X.quantile(0.25, "linear")),
}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    store = rng.integers(0, 30, 20_000)
    category = rng.choice(["a", "1:a", "", None], 20_000)
    values = pl.Series(rng.normal(store, store + 1)).scatter(range(0, 20_000, 9), None)
    return pl.DataFrame({"x": values, "store": store, "category": category.tolist()})


@pytest.mark.parametrize("by", [["store"], ["category", "store"]])
@pytest.mark.parametrize("method", ORACLES)
def test_grouped_scaling_matches_polars_window(write, tmp_path, frame, method, by):
    source = write(frame.to_arrow(), row_group_size=3000)
    ss.scale(source, tmp_path / "out", method, by=by, columns="x")
    scaler = ss.load(tmp_path / "out.scaler.json")
    result = pl.read_parquet(tmp_path / "out")
    assert_frame_equal(
        result, frame.with_columns(ORACLES[method].over(by)), rel_tol=1e-10, abs_tol=1e-12
    )
    for other_result in (
        scaler.transform(frame),
        scaler.transform(frame.lazy()).collect(),
        scaler.scan(source).collect(),
    ):
        assert other_result.equals(result)
    assert scaler.transform(frame.row(1, named=True)) == result.row(1, named=True)
    assert_frame_equal(scaler.inverse_transform(result), frame)
    assert scaler.group_stats.height == frame.select(by).n_unique()


def test_unseen_group_raises_or_uses_global_statistics(frame):
    row = {"x": 3.0, "store": 99, "category": "a"}
    with pytest.raises(ss.DataError, match=r"store='99'.*on_unseen"):
        ss.fit(frame, by="store").transform(row)
    for method in ("standard", "robust"):
        actual = ss.fit(frame, method, by="store", on_unseen="global").transform(row)["x"]
        assert actual == pytest.approx(
            ss.fit(frame, method, columns="x").transform(row)["x"], rel=1e-12
        )


def test_partition_key_and_column_give_same_groups(write, tmp_path):
    write({"x": [1, 3]}, "in/store=7/0.parquet")
    write({"x": [10, 30]}, "in/store=__HIVE_DEFAULT_PARTITION__/0.parquet")
    scaler = ss.scale(tmp_path / "in", tmp_path / "out", by="store")
    assert pl.read_parquet(tmp_path / "out")["x"].to_list() == [-1, 1, -1, 1]
    assert scaler.transform(pd.DataFrame({"x": [3, 10], "store": [7, np.nan]}))["x"].tolist() == [
        1,
        -1,
    ]
    assert scaler.scan(tmp_path / "in" / "store=7").collect().rows() == [(-1,), (1,)]


TIMESTAMP = datetime.datetime(2020, 1, 2, 3, 4, 50, 600_000)
DAYS = [datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)]
MIDNIGHTS = [datetime.datetime(2024, 1, 1), datetime.datetime(2024, 1, 2)]
DURATIONS = [datetime.timedelta(seconds=1), datetime.timedelta(seconds=1000)]
TENTHS = pa.array([0.1, 2.5], pa.float32())
EQUAL_KEYS = {
    "integers": [
        pa.array([0, 100], pa.uint8()),
        pa.array([-0.0, 100.0]),
        pa.array([Decimal(0), Decimal(100)], pa.decimal128(38, 18)),
        pa.array(["0.0", "1e2"]),
    ],
    "large": [pa.array([2**60, 10**16]), pa.array([2.0**60, 1e16])],
    "small": [pa.array([1e-7, 0.5]), pa.array([Decimal("0.0000001"), Decimal("0.5")])],
    "padded": [pa.array([1, 12]), pa.array(["01", "12"])],
    "float32": [TENTHS, pa.array([0.1, 2.5]), pa.array(["0.1", "2.5"])],
    "widened": [TENTHS, TENTHS.cast(pa.float64())],
    "days": [
        pa.array(DAYS),
        pa.array(MIDNIGHTS, pa.timestamp("ms")),
        pa.array(["2024-01-01T00:00:00.000000", "2024-01-02 00:00:00"]),
    ],
    "instants": [
        pa.array([TIMESTAMP, MIDNIGHTS[0]], pa.timestamp("ns")),
        pa.array([TIMESTAMP, MIDNIGHTS[0]], pa.timestamp("ms", "Asia/Tokyo")),
        pa.array(["2020-01-02 04:04:50.6+01:00", "2024-01-01 00:00:00Z"]),
    ],
    "durations": [pa.array(DURATIONS, pa.duration("ms")), pa.array(DURATIONS, pa.duration("us"))],
    "booleans": [pa.array([True, False]), pa.array(["True", "False"])],
    "text": [pa.array(["a", None]).dictionary_encode(), pa.array(["a", None], pa.string_view())],
}


def build_keyed_table(keys):
    """Return a table in which each of two `keys` has two rows, which standardize to -1 and 1."""
    repeated_keys = pa.concat_arrays([keys, keys])
    return pa.table({"x": [1.0, 100, 3, 300], "k": repeated_keys})


def iter_results(scaler, table, includes_sql=True):
    """Yield the scaled column `x` from each interface: Arrow, dict rows, polars and SQL."""
    yield scaler.transform(table)["x"].to_pylist()
    if table["k"].type != pa.float32():  # as a Python float it is another number; see "widened"
        yield [scaler.transform(row)["x"] for row in table.to_pylist()]
    yield pl.from_arrow(table).with_columns(scaler.to_polars())["x"].to_list()
    if includes_sql:
        actual = run_in_duckdb(scaler.to_sql("data"), table.append_column("row", [[0, 1, 2, 3]]))
        yield actual.sort_by("row")["x"].to_pylist()


@pytest.mark.parametrize("name", EQUAL_KEYS)
def test_equal_keys_match_across_types_and_formats(name):
    for training_keys, later_keys in itertools.product(EQUAL_KEYS[name], repeat=2):
        scaler = ss.fit(build_keyed_table(training_keys), by="k")
        includes_sql = name not in ("durations", "large", "widened")
        for actual in iter_results(scaler, build_keyed_table(later_keys), includes_sql):
            assert actual == [-1, -1, 1, 1], (training_keys.type, later_keys.type)
        merged = ss.merge(scaler, ss.fit(build_keyed_table(later_keys), by="k"))
        assert merged.group_stats["count"].to_list() == [4, 4]


@pytest.mark.parametrize("keys", [["1.1", "1.10"], ["7", "07"], ["nan", None], ["", None]])
def test_distinct_strings_are_distinct_groups(tmp_path, keys):
    table = build_keyed_table(pa.array(keys))
    for actual in iter_results(ss.fit(table, by="k"), table):
        assert actual == [-1, -1, 1, 1]
    if None not in keys:
        pq.write_to_dataset(table, tmp_path, partition_cols=["k"])
        assert ss.fit(tmp_path, by="k").transform(table)["x"].to_pylist() == [-1, -1, 1, 1]


@pytest.mark.parametrize("name", ["integers", "small", "days", "instants", "booleans"])
def test_partition_directories_of_all_writers_match_frame_keys(tmp_path, name):
    table = build_keyed_table(
        EQUAL_KEYS[name][1 if name in ("integers", "days", "instants") else 0]
    )
    directories = [tmp_path / writer for writer in ("arrow", "polars", "duckdb")]
    pq.write_to_dataset(table, directories[0], partition_cols=["k"])
    pl.from_arrow(table).write_parquet(directories[1], partition_by="k")
    duckdb.from_arrow(table).write_parquet(str(directories[2]), partition_by=["k"])
    for directory in directories:
        scaler = ss.fit(directory, by="k")
        for actual in iter_results(scaler, table):
            assert actual == [-1, -1, 1, 1]
        for other in directories:
            assert sorted(scaler.scan(other).collect()["x"]) == [-1, -1, 1, 1]
    assert ss.fit(directories, by="k").group_stats["count"].to_list() == [6, 6]


def test_unused_dictionary_entry_creates_no_group():
    keys = pa.DictionaryArray.from_arrays([3, None, 0, None], ["a", "b", "c", "a"])
    scaler = ss.fit(pa.table({"x": [1.0, 100, 3, 300], "k": keys}), by="k")
    assert scaler.group_stats["k"].to_list() == ["a", None]


def test_million_groups_round_trip(tmp_path):
    keys = np.random.default_rng(0).permutation(1_000_000)
    table = pa.table({"k": np.tile(keys, 2), "x": np.r_[keys, 3 * keys + 2]})
    ss.fit(table, by="k").save(tmp_path / "scaler.json")
    result = ss.load(tmp_path / "scaler.json").transform(table)["x"].to_numpy()
    assert np.array_equal(result, np.repeat([-1, 1], len(keys)))
    assert (tmp_path / "scaler.json").stat().st_size < 50e6
    with pytest.raises(ss.DataError, match="100,000"):
        ss.fit(table, "robust", by="k")


def test_exact_medians_of_ten_thousand_groups():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {"k": rng.integers(0, 10_000, 4_000_000), "x": rng.lognormal(size=4_000_000)}
    )
    actual = ss.fit(frame, "robust", by="k").group_stats.select(pl.col("k").cast(int), "offset")
    expected = frame.group_by("k").agg(offset=X.median())
    assert_frame_equal(actual, expected, check_row_order=False, rel_tol=1e-15, abs_tol=0)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("infinite_row", [None, 0, 40_000])
def test_file_with_many_groups_has_the_values_and_counts_of_a_frame(
    write, tmp_path, dtype, infinite_row
):
    rng = np.random.default_rng(0)
    keys = np.arange(80_000) % 20_000

    def draw_frame():
        values = pl.Series(rng.normal(size=len(keys))).scatter(range(7, len(keys), 99), None)
        return pl.DataFrame({"key": keys, "x": values, "y": values.round(1), "z": keys % 7})

    training = draw_frame()
    scaler = ss.fit(training, by="key", columns=["x", "y", "z"], dtype=dtype)
    frame = draw_frame()
    if infinite_row is not None:
        frame[infinite_row, "x"] = np.inf
    report = scaler.transform_files(write(frame.to_arrow()), tmp_path / "out.parquet")
    result = pl.read_parquet(tmp_path / "out.parquet")
    assert_frame_equal(result, scaler.transform(frame), check_exact=True)

    ranges = training.group_by("key").agg(low=X.min(), high=X.max())
    finite_rows = frame.filter(X.is_finite()).join(ranges, "key")
    counts = report.columns["x"]
    assert counts.below == finite_rows.filter(pl.col("low") > X).height
    assert counts.above == finite_rows.filter(pl.col("high") < X).height
    assert counts.infinite == (infinite_row is not None)
