import gc
import subprocess
import sys
import tempfile
import threading
import tracemalloc
from collections import Counter
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.dataloader import shuffling
from streamscale.execution import workers

ROW_COUNT = 10_007


def make_table(row_count=ROW_COUNT, start=0):
    ids = np.arange(start, start + row_count)
    return pa.table({"id": ids, "x": ids * 0.5, "z": np.sin(ids)})


@pytest.fixture(scope="module")
def scaler():
    return ss.fit(make_table(), exclude="id")


def read_ids(scaler, source, size=512, **options):
    """Return the `id` labels in batch order, after checking that each matches its features."""
    pairs = list(scaler.batches(source, size, label="id", **options))
    if not pairs:
        return np.empty(0, np.int64)
    features, ids = map(np.concatenate, zip(*pairs, strict=True))
    assert np.array_equal(features, scaler.transform(np.column_stack([ids * 0.5, np.sin(ids)])))
    return ids


def read_features(scaler, source, **options):
    return np.concatenate(list(scaler.batches(source, 100, **options)))


@pytest.fixture(params=["one group", "many groups", "files", "csv", "arrow", "frame", "query"])
def source(request, write, tmp_path):
    table = make_table()
    match request.param:
        case "one group":
            return write(table)
        case "many groups":
            return write(table, row_group_size=130)
        case "files":
            for start, row_count in [(0, 9000), (9000, 0), (9000, 7), (9007, 1000)]:
                write(make_table(row_count, start), f"in/{start}-{row_count}.parquet")
            return tmp_path / "in"
        case "csv":
            pl.DataFrame(table).write_csv(tmp_path / "in.csv")
            return tmp_path / "in.csv"
        case "arrow":
            pl.DataFrame(table).write_ipc(tmp_path / "in.arrow")
            return tmp_path / "in.arrow"
    return pl.DataFrame(table) if request.param == "frame" else pl.LazyFrame(table)


@pytest.mark.parametrize("size", [3, 1000, ROW_COUNT, ROW_COUNT + 1])
def test_all_batches_but_last_have_requested_size(scaler, source, size):
    batches = list(scaler.batches(source, size))
    assert [len(batch) for batch in batches] == [
        min(size, ROW_COUNT - i) for i in range(0, ROW_COUNT, size)
    ]
    assert all(batch.flags.c_contiguous and batch.flags.writeable for batch in batches)
    assert np.array_equal(read_ids(scaler, source, size), np.arange(ROW_COUNT))


def test_drop_last_omits_incomplete_batch(scaler):
    assert [len(b) for b in scaler.batches(make_table(), 5000, drop_last=True)] == [5000, 5000]


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("by", [None, "key"])
@pytest.mark.parametrize("method", ["standard", "minmax", "robust", "quantile", "power"])
def test_batches_match_scaled_files_bitwise(write, tmp_path, method, by, threads):
    rng = np.random.default_rng(0)
    row_count = 3000
    by = None if method in ("quantile", "power") else by
    path = write(
        {
            "key": rng.choice(["a", "b", "c"], row_count),
            "nulls": pa.array(rng.normal(size=row_count), mask=rng.random(row_count) < 0.1),
            "single": rng.choice(np.float32([1, 2.5, 7, -999.9, np.nan]), row_count),
            "integer": rng.integers(0, 200, row_count).astype(np.uint8),
            "money": [Decimal(int(cents)) / 100 for cents in rng.integers(0, 9999, row_count)],
        },
        row_group_size=700,
    )
    scaler = ss.scale(path, tmp_path / "out.parquet", method, by=by, missing_values=-999.9)
    expected = pl.read_parquet(tmp_path / "out.parquet").select(scaler.columns).to_numpy()
    np.testing.assert_array_equal(
        read_features(scaler, path, threads=threads), expected, strict=True
    )


def test_vectors_are_flattened_and_null_vector_is_nan():
    table = pa.table(
        {"v": [[1.0, 10], None, [3.0, 30]], "n": [[3, 4], [0, 2], None], "x": [0, 1, 2]}
    )
    scaler = ss.fit(table, {"v": "standard", "n": "l2", "x": "max"})
    expected = np.array(
        [[-1, -1, 0.6, 0.8, 0], [np.nan, np.nan, 0, 1, 0.5], [1, 1, np.nan, np.nan, 1]]
    )
    np.testing.assert_array_equal(read_features(scaler, table), expected)
    np.testing.assert_array_equal(
        read_features(scaler, table, columns=["v", "x"]), expected[:, [0, 1, 4]]
    )


def test_ragged_lists_are_rejected():
    table = pa.table({"n": [[3.0, 4], [1.0]]})
    with pytest.raises(ss.DataError, match=r"\b2\b.*\b1\b"):
        read_features(ss.fit(table, {"n": "l2"}), table)


def test_struct_fields_are_features_and_labels(write):
    path = write({"s": [{"x": 1.0, "y": 7}, {"x": 3.0, "y": 8}]})
    [(features, labels)] = ss.fit(path, columns="s.x").batches(path, 9, label="s.y")
    assert (features.tolist(), labels.tolist()) == ([[-1], [1]], [7, 8])


def test_partition_keys_are_groups_and_labels(write, tmp_path):
    write({"x": [1, 3]}, "in/kind=cat/0.parquet")
    write({"x": [10, 50]}, "in/kind=dog/0.parquet")
    scaler = ss.fit(tmp_path / "in", by="kind")
    [(features, labels)] = scaler.batches(tmp_path / "in", 9, label="kind")
    assert features.ravel().tolist() == [-1, 1, -1, 1]
    assert labels.tolist() == ["cat", "cat", "dog", "dog"]


def test_columns_are_matched_by_name_and_absent_column_is_nan(write):
    paths = [write({"a": [0, 4], "b": [2, 8]}, "0.parquet"), write({"b": [4.0]}, "1.parquet")]
    actual = read_features(ss.fit(paths, "max"), paths, dtype="float32")
    np.testing.assert_array_equal(
        actual, np.float32([[0, 0.25], [1, 1], [np.nan, 0.5]]), strict=True
    )


def test_matrix_source_uses_scaler_columns(scaler):
    matrix = np.arange(10.0).reshape(5, 2)
    assert np.array_equal(read_features(scaler, matrix), scaler.transform(matrix))


@pytest.mark.parametrize("columns", [None, "*", ["x", "y"]])
def test_label_is_excluded_from_features(columns):
    table = pa.table({"y": [0, 4], "x": [1.0, 3.0]})
    [(features, labels)] = ss.fit(table).batches(table, 2, label="y", columns=columns)
    assert (features.tolist(), labels.tolist()) == ([[-1], [1]], [0, 4])


def test_scale_label_scales_labels_in_requested_order():
    table = pa.table({"a": [1, 2], "b": [1, 4], "x": [0, 1]})
    [(features, labels)] = ss.fit(table, "max").batches(
        table, 2, label=["b", "a"], scale_label=True
    )
    assert (features.tolist(), labels.tolist()) == ([[0], [1]], [[0.25, 0.5], [1, 1]])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2**60 + 1, 0], np.array([2**60 + 1, 0])),
        ([True, False], np.array([True, False])),
        (pa.array([1.5, None], pa.float32()), np.float32([1.5, np.nan])),
        ([Decimal("1.25"), Decimal(2)], np.array([1.25, 2])),
        (pa.array(["a", "b"]).dictionary_encode(), np.array(["a", "b"], object)),
        ([[0, 1], [1, 0]], np.array([[0, 1], [1, 0]])),
    ],
)
def test_label_keeps_values_and_dtype(write, values, expected):
    path = write({"x": [1, 3], "y": values})
    [(_, labels)] = ss.fit(path, exclude="y").batches(path, 2, label="y")
    np.testing.assert_array_equal(labels, expected, strict=True)


def test_null_integer_label_raises(write):
    path = write({"x": [1, 3], "y": [1, None]})
    with pytest.raises(ss.DataError, match=r"in\.parquet: .*'y'.*missing"):
        list(ss.fit(path).batches(path, 2, label="y"))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("count", [2, 3, 7])
def test_shards_are_disjoint_complete_and_balanced_for_any_seed(scaler, source, count, shuffle):
    shards = [
        read_ids(scaler, source, shard=(i, count), shuffle=shuffle, seed=i) for i in range(count)
    ]
    assert np.array_equal(np.sort(np.concatenate(shards)), np.arange(ROW_COUNT))
    assert np.ptp([len(ids) for ids in shards]) <= (300 if isinstance(source, pl.LazyFrame) else 1)
    if shuffle:
        for ids in shards:
            assert abs(ids.mean() / ROW_COUNT - 0.5) < 0.05
            assert abs((ids % count == 0).mean() - 1 / count) < 0.05


def test_query_shards_do_not_depend_on_row_order(scaler):
    query = pl.LazyFrame(make_table())
    orders = [query, query.reverse()]
    shards = [read_ids(scaler, order, shard=(i, 2)) for i, order in enumerate(orders)]
    assert np.array_equal(np.sort(np.concatenate(shards)), np.arange(ROW_COUNT))


@pytest.mark.parametrize("shuffle", [False, True])
def test_excess_shards_are_empty(scaler, write, shuffle):
    path = write(make_table(2))
    shards = [read_ids(scaler, path, shard=(i, 5), shuffle=shuffle) for i in range(5)]
    assert sorted(np.concatenate(shards)) == [0, 1]


@pytest.fixture
def small_pool(tune):
    """Reduce the pool to 400 rows, and return options for a window of 40 pools."""
    tune(shuffle_pool_bytes=24 * 400)
    return {"shuffle": True, "shuffle_bytes": 24 * 400 * 40}


def test_shuffle_mixes_sorted_data_larger_than_pool(scaler, source, small_pool):
    ids = read_ids(scaler, source, **small_pool)
    assert np.array_equal(np.sort(ids), np.arange(ROW_COUNT))
    assert abs(np.corrcoef(ids, np.arange(ROW_COUNT))[0, 1]) < 0.04
    assert abs(np.corrcoef(ids[1:], ids[:-1])[0, 1]) < 0.04
    assert all(len(set(batch * 10 // ROW_COUNT)) == 10 for batch in np.array_split(ids, 40))


def test_shuffle_is_uniform(tune):
    tune(shuffle_pool_bytes=16)
    rng = np.random.default_rng(0)
    chunks = [(np.arange(3),)]
    orders = Counter(
        tuple(np.concatenate([rows for (rows,) in shuffling.shuffle_chunks(chunks, rng, 64, 0)]))
        for _ in range(1800)
    )
    assert len(orders) == 6
    assert all(240 < count < 360 for count in orders.values())


@pytest.mark.parametrize("window", [1, 5000, 30_000])
def test_shuffle_keeps_all_rows_beyond_window(scaler, write, small_pool, window):
    path = write(make_table(), row_group_size=100)
    ids = read_ids(scaler, path, shuffle=True, shuffle_bytes=window)
    assert np.array_equal(np.sort(ids), np.arange(ROW_COUNT))
    assert abs(np.corrcoef(ids, np.arange(ROW_COUNT))[0, 1]) < 0.3


def test_shuffle_order_depends_only_on_seed(scaler, write, small_pool):
    path = write(make_table(), row_group_size=999)
    first = read_ids(scaler, path, seed=1, threads=1, **small_pool)
    assert np.array_equal(first, read_ids(scaler, path, 77, seed=1, threads=3, **small_pool))
    assert (first == read_ids(scaler, path, seed=2, **small_pool)).mean() < 0.01


def test_string_labels_stay_aligned_through_shuffle_file(small_pool):
    table = pa.table({"x": np.arange(2000), "name": np.arange(2000).astype(str)})
    scaler = ss.fit(table)
    [(features, names)] = scaler.batches(table, 2000, label="name", **small_pool)
    assert np.array_equal(scaler.inverse_transform(features).ravel().round(), names.astype(int))


def test_shuffle_memory_is_bounded(tune):
    tune(shuffle_pool_bytes=1 << 20)
    chunks = ((np.zeros((4096, 16)),) for _ in range(80))
    tracemalloc.start()
    try:
        row_count = sum(
            len(c[0])
            for c in shuffling.shuffle_chunks(chunks, np.random.default_rng(0), 1 << 26, 0)
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert row_count == 80 * 4096
    assert peak < 7 << 20


def test_unusable_temporary_directory_names_tmpdir(scaler, small_pool, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(ss.StorageError, match="TMPDIR"):
        read_ids(scaler, make_table(), **small_pool)


@pytest.mark.parametrize(
    ("size", "options", "error", "message"),
    [
        (0, {}, ss.OptionError, "size"),
        (None, {}, ss.OptionError, "size"),
        (2.5, {}, ss.OptionError, "size"),
        (8, {"shard": (2, 2)}, ss.OptionError, "shard"),
        (8, {"shard": 1}, ss.OptionError, "shard"),
        (8, {"seed": -1}, ss.OptionError, "seed"),
        (8, {"label": 1.5}, ss.OptionError, "label"),
        (8, {"extra": ["idd"]}, ss.ColumnError, "extra.*'idd'"),
        (8, {"where": "idd > 1"}, ss.ColumnError, "where.*'idd'"),
        (8, {"where": 1}, ss.OptionError, "where"),
        (8, {"label": "idd"}, ss.ColumnError, "did you mean 'id'"),
        (8, {"label": "day"}, ss.DataError, "date32"),
        (8, {"label": ["x", "z"]}, ss.OptionError, "no features"),
        (8, {"label": "id", "scale_label": True}, ss.OptionError, "does not scale 'id'"),
        (8, {"scale_label": True}, ss.OptionError, "requires a label"),
        (8, {"columns": "w"}, ss.ColumnError, "'w'"),
        (8, {"dtype": "original"}, ss.OptionError, "inverse"),
        (8, {"shufle": True}, ss.UnsupportedError, "did you mean 'shuffle'"),
    ],
)
def test_invalid_options_are_rejected_eagerly(scaler, size, options, error, message):
    table = make_table(2).append_column("day", pa.array([1, 2], pa.date32()))
    with pytest.raises(error, match=message):
        scaler.batches(table, size, **options)


def test_invalid_sources_are_rejected_eagerly(scaler, write, tmp_path):
    with pytest.raises(ss.NotFoundError):
        scaler.batches(tmp_path / "absent.parquet", 8)
    with pytest.raises(ss.ColumnError, match="'z'"):
        scaler.batches(write({"x": [1]}), 8)
    with pytest.raises(ss.DataError, match=r"scaler\.columns"):
        scaler.batches(np.ones((2, 3)), 8)


@pytest.mark.parametrize("rescale", [False, True])
@pytest.mark.parametrize("by", [None, "key"])
def test_files_scaled_by_same_scaler_are_not_scaled_again(write, tmp_path, by, rescale):
    raw = write(make_table(50).append_column("key", [["a", "b"] * 25]))
    scaler = ss.fit(raw, by=by)
    fully_scaled = tmp_path / "full.parquet"
    partly_scaled = tmp_path / "partial.parquet"
    scaler.transform_files(raw, fully_scaled)
    scaler.transform_files(raw, partly_scaled, columns="z")
    actual = read_features(scaler, [fully_scaled, partly_scaled, raw], rescale=rescale)
    assert np.array_equal(actual, np.tile(read_features(scaler, raw), (3, 1)))


def test_files_of_other_scaler_require_rescale(scaler, write, tmp_path):
    out = tmp_path / "out.parquet"
    ss.scale(write(make_table()), out, "minmax")
    with pytest.raises(ss.DataError, match="already scaled"):
        scaler.batches(out, 8)
    scaled_twice = scaler.transform(pl.DataFrame(pq.read_table(out)).drop("id")).to_numpy()
    assert np.array_equal(read_features(scaler, out, rescale=True), scaled_twice)


def test_query_over_scaled_files_is_rejected(scaler, write, tmp_path):
    raw = write(make_table())
    out = tmp_path / "out.parquet"
    scaler.transform_files(raw, out)
    with pytest.raises(ss.DataError, match="already scaled"):
        scaler.batches(pl.scan_parquet([out, raw]), 8)


@pytest.mark.parametrize("source_type", ["parquet", "frame"])
def test_where_label_and_extra_work_together(write, source_type):
    table = pa.table(
        {
            "views": [None, 3, -5, 3, None],
            "mobile": [0, 1, 1, 0, 1],
            "site_id": pa.array([7, 8, 9, 7, 8], pa.int16()),
            "ad": ["a", None, "b", "c", "a"],
            "day": pa.array([1, 1, 9, 2, 2], pa.date32()),
            "clicked": [0, 1, 0, 0, 1],
        }
    )
    data = write(table) if source_type == "parquet" else table
    where = "day < '1970-01-05'"
    scaler = ss.fit(data, "fill(0) | log1p | standard", label="clicked", where=where)
    [(features, labels, extra)] = scaler.batches(
        data, 9, where=where, extra=["site_id", "ad", "day"]
    )
    np.testing.assert_allclose(features, [[-1, 0], [1, 1], [1, 0], [-1, 1]])
    assert labels.tolist() == [0, 1, 0, 1]
    np.testing.assert_array_equal(extra["site_id"], np.int16([7, 8, 7, 8]), strict=True)
    assert extra["ad"].tolist() == ["a", None, "c", "a"]
    np.testing.assert_array_equal(extra["day"], np.array([1, 1, 2, 2], "M8[D]"), strict=True)
    with pytest.raises(ss.DataError, match=r"'views'.*-5"):
        list(scaler.batches(data, 9))


def test_fitted_labels_are_scaled_as_in_output_files(write):
    path = write({"x": [1, 3], "a": [5, 6], "b": [2.0, 4.0]})
    scaler = ss.fit(path, {"x": "standard", "b": "max"}, label=["b", "a"])

    def read_labels(**options):
        return next(scaler.batches(path, 2, **options))[1].tolist()

    assert read_labels() == [[0.5, 5], [1, 6]]
    assert read_labels(scale_label=False) == [[2, 5], [4, 6]]
    assert read_labels(label="b") == [0.5, 1]
    assert read_features(scaler, path, label=[]).tolist() == [[-1], [1]]
    assert read_features(scaler, pa.table({"x": [3]})).tolist() == [[1]]


def test_columns_follow_requested_order(scaler, source):
    swapped = read_features(scaler, source, columns=["z", "x"])
    assert np.array_equal(swapped, read_features(scaler, source)[:, ::-1])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_filtered_shards_are_balanced(scaler, source, count, shuffle):
    options = {"where": "id < 4000 AND z > 0", "shuffle": shuffle}
    shards = [read_ids(scaler, source, shard=(i, count), **options) for i in range(count)]
    assert np.array_equal(np.sort(np.concatenate(shards)), np.flatnonzero(np.sin(range(4000)) > 0))
    assert np.ptp([len(ids) for ids in shards]) <= (200 if isinstance(source, pl.LazyFrame) else 1)


def test_where_filters_partitions_and_unseen_groups(write, tmp_path):
    write({"x": [1, 3, 7], "key": ["a", "a", "new"]}, "in/split=train/0.parquet")
    write({"x": [50], "key": ["a"]}, "in/split=test/0.parquet")
    where = "split = 'train' AND key = 'a'"
    scaler = ss.fit(tmp_path / "in", by="key", where=where)
    assert read_features(scaler, tmp_path / "in", where=where).tolist() == [[-1], [1]]
    assert len(read_features(scaler, tmp_path / "in", where="split = 'test'")) == 1


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("method", ["fill(median) | robust", "l2"])
def test_split_row_groups_and_dictionary_shuffle_are_exact(write, tune, method, dtype):
    tune(split_values=2 * 331, shuffle_pool_bytes=4000)
    rng = np.random.default_rng(0)
    low_cardinality_columns = {
        n: pa.array(rng.integers(2, 9, 3000), mask=rng.random(3000) < 0.2) for n in "ab"
    }
    table = pa.table(low_cardinality_columns | {"id": np.arange(3000)})
    path = write(table, max_rows_per_page=200)
    scaler = ss.fit(table, method)
    expected = pl.DataFrame(scaler.transform(table, dtype=dtype)).drop("id").to_numpy()
    np.testing.assert_array_equal(read_features(scaler, path, dtype=dtype), expected, strict=True)
    options = {"shuffle": True, "shuffle_bytes": 1 << 20, "label": "id", "dtype": dtype}
    [(features, ids)] = scaler.batches(path, 3000, **options)
    assert sorted(ids) == list(range(3000)) != ids.tolist()
    np.testing.assert_array_equal(features, expected[ids], strict=True)


@pytest.mark.parametrize("exit_mode", ["closed", "dropped", "failed"])
def test_unfinished_iterator_leaves_no_threads(scaler, write, exit_mode):
    paths = [write(make_table(100), f"{i:02}.parquet") for i in range(12)]
    batches = scaler.batches(paths, 10, threads=4)
    before = set(threading.enumerate())
    next(batches)
    assert set(threading.enumerate()) - before
    assert getattr(workers._thread_state, "workers", None) is None
    if exit_mode == "closed":
        batches.close()
    elif exit_mode == "dropped":
        del batches
        gc.collect()
    else:
        write(make_table(5), paths[-1].name)
        with pytest.raises(ss.StorageError, match="changed during the job"):
            list(batches)
    assert not set(threading.enumerate()) - before


def test_process_exits_cleanly_mid_epoch(write):
    path = write(make_table(), row_group_size=100)
    code = "import sys, streamscale as ss; p = sys.argv[1]; b = ss.fit(p).batches(p, 8, threads=2)"
    process = subprocess.run([sys.executable, "-c", f"{code}; next(b)", path], capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")
