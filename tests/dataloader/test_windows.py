"""Windows, against NumPy's `sliding_window_view` over each run of consecutive matching rows."""

import tracemalloc
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import streamscale as ss
from tests.support import read_code_blocks


def make_series(lengths, seed=0):
    """Return a table with a series for each of `lengths`. Its `id` is the row's index."""
    rng = np.random.default_rng(seed)
    store = np.repeat(rng.permutation(len(lengths)), lengths)
    row_count = len(store)
    return pa.table(
        {
            "id": np.arange(row_count),
            "store": store,
            "name": np.char.add("s", store.astype(str)),
            "is_kept": rng.random(row_count) > 0.04,
            "price": rng.integers(5, size=row_count) / 2,
            "sales": rng.normal(10 * store, store + 1),
            "sensors": pa.FixedSizeListArray.from_arrays(rng.random(2 * row_count), 2),
        }
    )


def list_expected_rows(series, is_kept, span, stride):
    """Return the row indices of each window, as a matrix of (windows, span)."""
    rows = np.flatnonzero(is_kept)
    is_boundary = (np.diff(rows) > 1) | (np.diff(series[rows]) != 0)
    runs = np.split(rows, np.flatnonzero(is_boundary) + 1)
    windows = [sliding_window_view(run, span)[::stride] for run in runs if len(run) >= span]
    return np.concatenate([np.empty((0, span), int), *windows])


def read_ids(scaler, source, size=64, **options):
    batches = scaler.batches(source, size, extra="id", **options)
    return np.concatenate([extra["id"] for *_, extra in batches])


def store_randomly(table, rng, write, directory):
    """Return `table` as a frame, or as files that are cut at random rows."""
    if rng.random() < 0.25:
        return pl.DataFrame(table)
    cuts = np.sort(rng.integers(len(table), size=rng.choice([0, 2, 12])))
    for index, (start, stop) in enumerate(pairwise([0, *cuts, len(table)])):
        row_group_size = int(rng.choice([7, 60, 10_000]))
        options = {"row_group_size": row_group_size, "use_dictionary": bool(rng.integers(2))}
        write(table[start:stop], f"in/part-{index}.parquet", **options)
    return directory / "in"


@pytest.mark.parametrize("seed", range(40))
def test_windows_match_sliding_window_view(write, tmp_path, tune, seed):
    rng = np.random.default_rng(seed)
    table = make_series([150, *rng.integers(2, 90, size=rng.integers(6))], seed)
    source = store_randomly(table, rng, write, tmp_path)
    tune(
        split_values=int(rng.choice([40, 300, 10_000])),
        shuffle_pool_bytes=int(rng.choice([2000, 20_000, 100_000])),
    )
    window, horizon, stride = (int(rng.choice(sizes)) for sizes in ([1, 3, 9], [1, 4], [1, 2, 17]))
    by = [None, "store"][rng.integers(2)]
    columns = ["price", "sales", "sensors"][: rng.integers(2, 4)]
    scaler = ss.fit(table, columns=columns, by=by)
    series = [None, [], "name", ["store", "name"]][rng.integers(4)]
    where = [None, "is_kept"][rng.integers(2)]
    shuffle = bool(rng.integers(2))
    shard_count = int(rng.choice([1, 3]))
    size = int(rng.choice([5, 64]))
    options = {"window": window, "horizon": horizon, "stride": stride, "series": series}
    options |= {
        "where": where,
        "shuffle": shuffle,
        "shuffle_bytes": int(rng.choice([9000, 200_000])),
    }
    options |= {"label": ["sales", "store"], "extra": ["id", "name"], "threads": seed % 2 + 1}

    shards = [
        list(scaler.batches(source, size, shard=(index, shard_count), **options))
        for index in range(shard_count)
    ]
    batches = [batch for shard in shards for batch in shard]
    features = np.concatenate([X for X, _, _ in batches])
    labels = np.concatenate([y for _, y, _ in batches])
    ids = np.concatenate([extra["id"] for *_, extra in batches])
    names = np.concatenate([extra["name"] for *_, extra in batches])

    store = table["store"].to_numpy()
    has_series = bool(by) if series is None else bool(series)
    is_kept = table["is_kept"].to_numpy() | (where is None)
    expected_ids = list_expected_rows(store * has_series, is_kept, window + horizon, stride)
    assert_array_equal(ids[np.argsort(ids[:, 0])] if shuffle else ids, expected_ids)
    scaled = pl.DataFrame(scaler.transform(table))
    matrix = np.column_stack([scaled[name].to_numpy() for name in columns])
    assert_array_equal(features, matrix[ids[:, :window]])
    assert_array_equal(labels, scaled.select("sales", "store").to_numpy()[ids[:, window:]])
    assert_array_equal(names, table["name"].to_numpy()[ids])
    assert np.ptp([sum(len(X) for X, _, _ in shard) for shard in shards]) <= 1
    assert all(len(X) == size for shard in shards for X, _, _ in shard[:-1])
    assert all(X.flags.c_contiguous and X.flags.writeable for X, _, _ in batches)


def test_scaled_label_is_feature_and_unscaled_label_is_not():
    table = make_series([20])
    sales = table["sales"].to_numpy()
    scaler = ss.fit(table, {"price": "standard", "sales": "minmax"}, label="sales", columns="price")
    X, y = next(scaler.batches(table, 4, window=3))
    assert (X.shape, y.shape) == ((4, 3, 2), (4, 1, 1))
    assert_allclose(y.ravel(), ((sales - sales.min()) / np.ptp(sales))[3:7])
    assert_array_equal(next(scaler.batches(table, 4, window=3, horizon=0)), X)
    assert_array_equal(next(scaler.batches(table, 4, window=3, label=[])), X)
    X, y = next(scaler.batches(table, 4, window=3, scale_label=False, exclude="sales"))
    assert X.shape == (4, 3, 1)
    assert_array_equal(y.ravel(), sales[3:7])
    X, y = next(ss.fit(table, columns="price", label="sales").batches(table, 4, window=3))
    assert X.shape == (4, 3, 1)
    assert_array_equal(y.ravel(), sales[3:7])


@pytest.mark.parametrize("shape", [(50,), (50, 3), (50, 2, 3)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_array_without_label_forecasts_all_features(shape, shuffle):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    scaler = ss.fit(array)
    [(X, y)] = scaler.batches(array, 100, window=6, horizon=2, shuffle=shuffle)
    scaled = scaler.transform(array).reshape(50, *(shape[1:] or [1]))
    expected = np.moveaxis(sliding_window_view(scaled, 8, axis=0), -1, 1)
    order = np.argsort(X.reshape(len(X), -1)[:, 0])
    assert_array_equal(np.concatenate([X, y], axis=1)[order], expected)


@pytest.mark.parametrize("suffix", ["csv", "arrow"])
def test_other_formats_have_windows_with_dates(tmp_path, suffix):
    days = np.arange("2024-01-01", "2024-01-31", dtype="datetime64[D]")
    frame = pl.DataFrame({"day": days, "store": np.arange(30) // 10, "x": np.arange(30.0)})
    path = tmp_path / f"in.{suffix}"
    (frame.write_csv if suffix == "csv" else frame.write_ipc)(path)
    scaler = ss.fit(path, columns="x", by="store")
    [(_, extra)] = scaler.batches(path, 99, window=9, extra="day", shuffle=True)
    expected_rows = list_expected_rows(np.arange(30) // 10, np.ones(30), 9, 1)
    assert_array_equal(np.sort(extra["day"].astype(days.dtype), axis=0), days[expected_rows])


def test_partitions_are_series_or_gaps_in_numeric_order(write, tmp_path):
    for month in range(1, 13):
        ids = np.arange(5) + 5 * (month - 1)
        write({"id": ids, "x": ids / 2}, f"in/month={month}/0.parquet")
    scaler = ss.fit(tmp_path / "in", columns="x")
    months = np.arange(60) // 5 + 1
    ids = read_ids(scaler, tmp_path / "in", window=4, where="month <> 4")
    assert_array_equal(ids, list_expected_rows(0 * months, months != 4, 4, 1))
    ids = read_ids(scaler, tmp_path / "in", window=4, series="month")
    assert_array_equal(ids, list_expected_rows(months, months > 0, 4, 1))


def test_list_of_files_keeps_given_order(write):
    table = make_series([10])
    paths = [write(table[:6], "train.parquet"), write(table[6:], "test.parquet")]
    ids = read_ids(ss.fit(table, columns="sales"), paths, window=3)
    assert_array_equal(ids, sliding_window_view(np.arange(10), 3))


@pytest.mark.parametrize("row_group_size", [10, 100])
def test_noncontiguous_series_is_rejected_eagerly(write, tune, row_group_size):
    tune(split_values=80)
    table = pa.table({"store": ["a"] * 10 + ["b"] * 10 + ["a"] * 10, "x": np.arange(30.0)})
    path = write(table, row_group_size=row_group_size)
    scaler = ss.fit(table, by="store")
    with pytest.raises(ss.DataError, match=r"store='a'.*series="):
        scaler.batches(path, 4, window=2)
    assert len(next(scaler.batches(path, 99, window=2, where="store = 'a'"))) == 18


@pytest.mark.parametrize(
    ("options", "error", "name"),
    [
        ({"window": 0}, ss.OptionError, "window"),
        ({"window": 2, "stride": 0}, ss.OptionError, "stride"),
        ({"window": 2, "horizon": -1}, ss.OptionError, "horizon"),
        ({"window": 2, "horizon": 0, "label": "id"}, ss.OptionError, "horizon"),
        ({"window": 2, "horizon": 1, "scale_label": False}, ss.OptionError, "scale_label"),
        ({"horizon": 2}, ss.OptionError, "horizon"),
        ({"series": "store"}, ss.OptionError, "series"),
        ({"window": 2, "series": "shop"}, ss.ColumnError, "series"),
        ({"window": 2, "series": "sensors"}, ss.DataError, "keys"),
        ({"window": 9, "horizon": 2, "series": "store"}, ss.DataError, "window=9.*at most 10"),
    ],
)
def test_invalid_window_options_are_rejected_eagerly(options, error, name):
    table = make_series([10, 5])
    with pytest.raises(error, match=name):
        ss.fit(table, columns="sales").batches(table, 4, **options)


def test_query_is_rejected():
    table = make_series([10])
    with pytest.raises(ss.OptionError, match="window"):
        ss.fit(table, columns="sales").batches(pl.LazyFrame(table), 4, window=2)


@pytest.mark.parametrize("shard", [(0, 1), (1, 4)])
def test_shuffle_mixes_windows_of_data_larger_than_pool(write, tune, shard):
    tune(shuffle_pool_bytes=80_000)
    table = make_series([40_000])
    path = write(table, row_group_size=5000)
    scaler = ss.fit(table, columns="sales")
    options = {"window": 8, "shuffle": True, "shard": shard}
    starts = read_ids(scaler, path, threads=1, **options)[:, 0]
    assert abs(np.corrcoef(starts, np.arange(len(starts)))[0, 1]) < 0.08
    assert abs(np.corrcoef(starts[1:], starts[:-1])[0, 1]) < 0.04
    assert (abs(np.diff(starts)) < 8).mean() < 0.02
    assert all(len(set(batch // 4000)) == 10 for batch in np.array_split(starts, 30))
    assert_array_equal(read_ids(scaler, path, 77, threads=3, **options)[:, 0], starts)
    assert (read_ids(scaler, path, seed=1, **options)[:, 0] == starts).mean() < 0.01


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("stride", [1, 7])
def test_windows_span_chunks_that_are_longer_than_blocks(write, tune, shuffle, stride):
    tune(shuffle_pool_bytes=80_000)
    table = make_series([3000, 2500])
    path = write(table, row_group_size=777)
    scaler = ss.fit(table, columns="sales")
    ids = read_ids(scaler, path, window=11, stride=stride, series="store", shuffle=shuffle)
    expected = list_expected_rows(table["store"].to_numpy(), np.ones(len(table)), 11, stride)
    assert_array_equal(ids[np.argsort(ids[:, 0])], expected)


@pytest.mark.parametrize("keys", [[5, None, 0], [0.0, 1.5, None], ["a", None, "b"], [2, 1, 0]])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_series_are_separated_for_each_key_type(write, keys, use_dictionary):
    series = np.repeat(np.arange(3), [30, 12, 25])
    ids = np.arange(len(series))
    table = pa.table({"id": ids, "x": ids / 2, "key": pa.array(keys).take(series)})
    path = write(table, row_group_size=20, use_dictionary=use_dictionary)
    actual = read_ids(ss.fit(table, columns="x"), path, window=4, series="key")
    assert_array_equal(actual, list_expected_rows(series, np.ones(len(ids)), 4, 1))


def test_shuffle_memory_is_less_than_rows(write, tune):
    tune(shuffle_pool_bytes=1 << 17, split_values=1 << 13)
    matrix = np.random.default_rng(0).random((400_000, 8))
    scaler = ss.fit(matrix)
    options = {"window": 32, "stride": 4, "shuffle": True, "shuffle_bytes": 1 << 25, "threads": 1}
    next(scaler.batches(matrix[:5000], 64, **options))  # loads the kernels
    initial_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        arrow_bytes = [pa.total_allocated_bytes() for _ in scaler.batches(matrix, 64, **options)]
        _, numpy_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert max(arrow_bytes) - initial_bytes + numpy_bytes < matrix.nbytes


def test_manual_forecast_matches_numpy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for _, code, _ in read_code_blocks("docs/sequences.md"):
        exec(code, namespace)
    sales = namespace["sales"].reshape(20, 400)
    mean = sales[:, :350].mean(axis=1, keepdims=True)
    std = sales[:, :350].std(axis=1, keepdims=True)
    scaled = (sales - mean) / std
    training = sliding_window_view(scaled[:, :350], 35, axis=1).reshape(-1, 35)
    weights, *_ = np.linalg.lstsq(training[:, :28], training[:, 28:])
    inputs = sliding_window_view(scaled[:, 322:], 35, axis=1)[:, ::7, :28]
    expected = (inputs @ weights).reshape(20, -1) * std + mean
    assert_allclose(namespace["forecast"]["forecast"], expected.ravel(), rtol=1e-9)
