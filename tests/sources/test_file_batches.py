"""Small files give the same results in a file batch as when they are read one at a time."""

import shutil
from unittest import mock

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.sources.parquet.file_batches import ParquetFileBatch, group_compatible_files
from streamscale.sources.parquet.source import ParquetSource
from streamscale.storage.location import Location
from streamscale.tuning import override_tuning

INDEX_OPTIONS = {"write_page_index": True, "bloom_filter_options": {"word": {"ndv": 4}}}
WRITERS = {
    "pyarrow": lambda table, path: pq.write_table(table, path, row_group_size=16),
    "indexed": lambda table, path: pq.write_table(table, path, row_group_size=16, **INDEX_OPTIONS),
    "polars": lambda table, path: pl.from_arrow(table).write_parquet(path),
    "pandas": lambda table, path: table.to_pandas().to_parquet(path),
}
FIT_OPTIONS = {
    "default": {},
    "multiple_passes": {"method": "robust", "dtype": "float32"},
    "sentinels": {"missing_values": 3},
    "vectors": {"columns": ["pair", "x"]},
    "group_by_column": {"by": "word"},
    "group_by_partition": {"by": "day"},
    "filter_by_column": {"where": "n > 1"},
    "filter_by_partition": {"where": "day = 1"},
}


def disable_file_batches():
    return override_tuning(max_small_file_bytes=0)


def track_file_batches():
    return mock.patch.object(
        ParquetFileBatch, "open_file", autospec=True, side_effect=ParquetFileBatch.open_file
    )


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    return pa.table(
        {
            "word": pa.array(rng.choice(["a", "b"], row_count), pa.string()),
            "x": pa.array(rng.normal(size=row_count), mask=rng.random(row_count) < 0.2),
            "pair": pa.array(rng.normal(size=(row_count, 2)).tolist(), pa.list_(pa.float64())),
            "n": rng.integers(0, 5, row_count),
        }
    )


def write_dataset(directory, write_table=pq.write_table):
    """Write 48 files in two partitions. Some have no rows, and one lacks a column."""
    for index, row_count in enumerate([0, 40, 3, 0, 17, 25, 1, 33, 8, 21, 50, 0] * 4):
        path = directory / f"day={index // 24}" / f"{index:02}.parquet"
        path.parent.mkdir(exist_ok=True, parents=True)
        table = make_table(row_count, seed=index)
        if index == 30:
            table = table.drop(["n"])
        write_table(table, path)
    return directory


def read_parquet_bytes(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.parquet")}


def get_numeric_statistics(scaler):
    return scaler.stats.select(pl.selectors.numeric()).to_numpy()


@pytest.mark.parametrize("fit_options", FIT_OPTIONS.values(), ids=FIT_OPTIONS)
@pytest.mark.parametrize("write_table", WRITERS.values(), ids=WRITERS)
def test_batched_results_match_unbatched_results(tmp_path, write_table, fit_options):
    source = write_dataset(tmp_path / "in", write_table)
    scaler = ss.fit(source, **fit_options)
    with track_file_batches() as open_batch:
        report = scaler.transform_files(source, tmp_path / "batched")
    assert open_batch.called
    with disable_file_batches(), track_file_batches() as open_batch:
        expected_scaler = ss.fit(source, **fit_options)
        expected_report = scaler.transform_files(source, tmp_path / "unbatched")
    assert not open_batch.called
    assert read_parquet_bytes(tmp_path / "batched") == read_parquet_bytes(tmp_path / "unbatched")
    assert (report.rows, report.columns) == (expected_report.rows, expected_report.columns)
    assert scaler.rows == expected_scaler.rows
    np.testing.assert_allclose(
        get_numeric_statistics(scaler), get_numeric_statistics(expected_scaler), atol=1e-12
    )


@pytest.mark.parametrize("width", [1, 11])
@pytest.mark.parametrize("has_nulls", [False, True])
def test_float32_vectors_of_a_batch_match_numpy(tmp_path, width, has_nulls):
    rng = np.random.default_rng(0)
    matrices = []
    for index in range(40):
        matrix = rng.normal(index, size=(20 + index, width)).astype(np.float32)
        is_null = has_nulls & (rng.random(len(matrix)) < 0.1)
        vectors = pa.array(matrix.tolist(), pa.list_(pa.float32(), width), mask=is_null)
        pq.write_table(pa.table({"v": vectors}), tmp_path / f"{index:02}.parquet", 30)
        matrices.append(matrix[~is_null].astype(np.float64))
    values = np.concatenate(matrices)

    with track_file_batches() as open_batch:
        scaler = ss.fit(tmp_path, columns="v", quantiles=[0.25])
    assert open_batch.called
    stats = scaler.stats
    np.testing.assert_allclose(stats["mean"], values.mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(stats["q25"], np.quantile(values, 0.25, axis=0), rtol=1e-12)
    np.testing.assert_array_equal(stats["max"], values.max(axis=0))


def test_fit_records_every_file_of_a_batch(tmp_path):
    source = write_dataset(tmp_path / "in")
    with track_file_batches() as open_batch:
        scaler = ss.fit(source)
    assert open_batch.called
    with disable_file_batches():
        assert scaler._model.file_entries == ss.fit(source)._model.file_entries
    duplicate_path = tmp_path / "new" / "day=0" / "renamed.parquet"
    duplicate_path.parent.mkdir(parents=True)
    shutil.copy(source / "day=0" / "04.parquet", duplicate_path)
    with pytest.raises(ss.DataError, match=r"renamed\.parquet"):
        scaler.update(tmp_path / "new")


def test_small_files_with_large_decoded_size_are_not_batched(write):
    table = {"x": np.arange(5_000_000)}
    path = write(table, use_dictionary=False, column_encoding="DELTA_BINARY_PACKED")
    assert path.stat().st_size < 100_000
    file = ParquetSource.from_location(Location.parse(path))
    assert len(list(group_compatible_files([file] * 64, ()))) == 64


def test_data_error_names_the_faulty_file(tmp_path):
    source = write_dataset(tmp_path / "in")
    scaler = ss.fit(source, by="word")
    table = make_table(1, seed=0).set_column(0, "word", [["new"]]).set_column(1, "x", [[np.inf]])
    pq.write_table(table, source / "day=0" / "05.parquet")
    with pytest.raises(ss.DataError, match=r"05\.parquet: .*'x'.*inf"):
        ss.fit(source)
    with pytest.raises(ss.DataError, match=r"05\.parquet: .*new"):
        scaler.transform_files(source, tmp_path / "out")


def test_format_error_names_the_corrupt_file(tmp_path):
    source = write_dataset(tmp_path / "in")
    scaler = ss.fit(source, by="word")
    corrupt_path = source / "day=0" / "05.parquet"
    pq.write_table(make_table(30, seed=0), corrupt_path)
    corrupt_path.write_bytes(b"PAR1" + bytes(500) + corrupt_path.read_bytes()[504:])
    with pytest.raises(ss.FormatError, match=r"05\.parquet"):
        ss.fit(source)
    with pytest.raises(ss.FormatError, match=r"05\.parquet"):
        scaler.transform_files(source, tmp_path / "out")
