"""`over=` on files, in which a group may span pages, row groups and files."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import streamscale as ss
from streamscale.cli import run
from streamscale.output.transaction import OutputTransaction
from streamscale.tuning import override_tuning
from tests.clusters import run_dask_cluster
from tests.panels import PANEL, compute_expected, generate_panel, read_parts, to_matrix, write_parts
from tests.s3 import bucket, s3  # noqa: F401


@pytest.fixture(scope="module")
def scaler():
    """A scaler whose training data has none of the dates of `PANEL`."""
    return ss.fit(generate_panel(seed=1), "rank(over=date)")


@pytest.mark.parametrize(
    ("parquet_options", "tuning"),
    [
        ({"use_dictionary": False, "data_page_size": 512}, {"rewrite_task_bytes": 1024}),
        ({"data_page_size": 256, "row_group_size": 650}, {"rewrite_task_bytes": 1024}),
        ({"row_group_size": 111}, {"uses_page_kernels": False}),
    ],
)
def test_groups_span_pages_and_parts(scaler, write, tmp_path, parquet_options, tuning):
    source = write(PANEL, write_batch_size=16, **parquet_options)
    with override_tuning(**tuning):
        scaler.transform_files(source, tmp_path / "out", part_size=5000, threads=2)
    assert_array_equal(to_matrix(read_parts(tmp_path / "out")), compute_expected(PANEL))


@pytest.mark.parametrize("suffix", ["parquet", "csv", "arrow"])
def test_groups_span_files(scaler, tmp_path, suffix):
    bounds = [0, 41, 100, 100, *range(200, 1500, 140)]
    source = write_parts(PANEL, tmp_path / "data", bounds, suffix)
    report = scaler.transform_files(source, tmp_path / "out")
    assert_array_equal(to_matrix(read_parts(tmp_path / "out")), compute_expected(PANEL))
    in_one_file = scaler.transform_files(PANEL, tmp_path / "one.parquet")
    assert report.columns == in_one_file.columns


def test_groups_span_batches_of_small_files(scaler, tmp_path):
    source = write_parts(PANEL, tmp_path / "data", range(0, 1500, 25))
    scaler.transform_files(source, tmp_path / "out")
    assert_array_equal(to_matrix(read_parts(tmp_path / "out")), compute_expected(PANEL))


def test_groups_span_files_that_are_joined_into_one_csv(scaler, tmp_path):
    scaler.transform_files(write_parts(PANEL, tmp_path / "data", [0, 300]), tmp_path / "out.csv")
    result = pd.read_csv(tmp_path / "out.csv")
    assert_allclose(to_matrix(result), compute_expected(PANEL), rtol=1e-12)


def test_groups_span_files_on_dask(scaler, tmp_path):
    pytest.importorskip("distributed")
    source = write_parts(PANEL, tmp_path / "data", [0, 300, 500, 1000])
    with run_dask_cluster(tmp_path, workers=1) as dask:
        scaler.transform_files(source, tmp_path / "out", executor=dask.client)
    assert_array_equal(to_matrix(read_parts(tmp_path / "out")), compute_expected(PANEL))


def test_groups_span_objects_in_a_store(scaler, tmp_path, s3, bucket):  # noqa: F811
    s3.upload(write_parts(PANEL, tmp_path / "data", [0, 300, 1000]), f"{bucket}/data")
    scaler.transform_files(f"{bucket}/data", tmp_path / "out")
    assert_array_equal(to_matrix(read_parts(tmp_path / "out")), compute_expected(PANEL))


def test_resumed_job_reuses_no_output_whose_neighbor_has_changed(scaler, tmp_path):
    source = write_parts(PANEL[:300], tmp_path / "data", [0, 41, 100])
    with (
        patch.object(OutputTransaction, "commit_parts", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        scaler.transform_files(source, tmp_path / "out")
    pq.write_table(PANEL[100:], source / "part-2.parquet")
    assert scaler.transform_files(source, tmp_path / "out").reused == 1
    assert_array_equal(to_matrix(read_parts(tmp_path / "out")), compute_expected(PANEL))


def test_command_takes_a_list_of_keys(write, tmp_path, capsys):
    table = PANEL.sort_by([("date", "ascending"), ("sector", "ascending")])
    output = tmp_path / "out.parquet"
    methods = ["--method=rank(over=[date, sector])", "--method=x=rank(over=[sector, date])"]
    assert run(["scale", str(write(table)), "-o", str(output), *methods]) == 0
    expected = compute_expected(table, keys=["date", "sector"])
    assert_array_equal(to_matrix(pq.read_table(output)), expected)
    capsys.readouterr()
    assert run(["show", f"{output}.scaler.json"]) == 0
    assert "rank(over=[date, sector])" in capsys.readouterr().out


def test_batches_read_an_output_as_it_is(scaler, write, tmp_path):
    scaler.transform_files(write(PANEL), tmp_path / "out.parquet")
    batches = list(scaler.batches(tmp_path / "out.parquet", 64))
    assert_array_equal(np.concatenate(batches), compute_expected(PANEL))


def test_neighboring_file_may_lack_a_column_or_have_other_types(tmp_path):
    tables = [
        {"day": [1, 2, 2], "x": [5.0, 1.0, -9.9], "y": [1, 2, 3]},
        {"day": pa.array([2, 2, 3], pa.int32()), "x": np.float32([-9.9, 3, 4])},
    ]
    (tmp_path / "data").mkdir()
    for index, columns in enumerate(tables):
        pq.write_table(pa.table(columns), tmp_path / "data" / f"{index}.parquet")
    ss.scale(tmp_path / "data", tmp_path / "out", "rank(over=day)", missing_values=[-9.9])
    result = read_parts(tmp_path / "out")
    assert result["x"].to_pylist() == [1, 0.5, None, None, 1, 1]
    assert result["y"].to_pylist() == [1, 0.5, 1, None, None, None]


def test_partition_key_and_column_form_one_key(tmp_path):
    table = PANEL.sort_by([("date", "ascending"), ("sector", "ascending")])
    pq.write_to_dataset(
        table,
        tmp_path / "data",
        ["date"],
        max_rows_per_file=200,
        row_group_size=200,
        use_threads=False,
    )
    scaler = ss.scale(tmp_path / "data", tmp_path / "out", "rank(over=[date, sector])")
    expected = compute_expected(table, keys=["date", "sector"])
    assert_array_equal(to_matrix(pl.read_parquet(tmp_path / "out/*/*.parquet")), expected)
    assert_array_equal(to_matrix(scaler.scan(tmp_path / "data").collect()), expected)


def test_null_and_nan_keys_are_one_group(write, tmp_path):
    table = pa.table({"day": [1.0, None, np.nan, None], "x": [1, 2, 3, 4]})
    scaler = ss.scale(write(table), tmp_path / "out.parquet", "rank(over=day)")
    expected = table.set_column(1, "x", [[1, 1 / 3, 2 / 3, 1]])["x"]
    assert pq.read_table(tmp_path / "out.parquet")["x"] == expected
    assert scaler.transform(table)["x"] == expected
    assert list(scaler.left) == ["day"]


@pytest.mark.parametrize("bounds", [[0], [0, len(PANEL)]])
def test_unsorted_files_raise_and_write_nothing(scaler, tmp_path, bounds):
    source = write_parts(pa.concat_tables([PANEL, PANEL[:5]]), tmp_path / "data", bounds)
    with pytest.raises(ss.DataError, match=r"date='2024-01-01'.*sort the data by 'date'"):
        scaler.transform_files(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(ss.DataError, match="sort the data"):
        scaler.scan(source)


def test_incremental_run_rewrites_the_outputs_whose_groups_grow(scaler, tmp_path):
    source = write_parts(PANEL[:100], tmp_path / "data", [0, 41])
    scaler.transform_files(source, tmp_path / "out")
    assert scaler.transform_files(source, tmp_path / "out", incremental=True).unchanged == 2

    pq.write_table(PANEL[100:], source / "part-2.parquet")
    with pytest.raises(ss.DataError, match=r"shares a group of over=.*overwrite"):
        scaler.transform_files(source, tmp_path / "out", incremental=True)
    report = scaler.transform_files(source, tmp_path / "out", incremental=True, overwrite=True)
    assert (report.unchanged, report.replaced, report.added) == (1, 1, 1)
    assert_array_equal(to_matrix(read_parts(tmp_path / "out")), compute_expected(PANEL))

    (source / "part-2.parquet").unlink()
    scaler.transform_files(source, tmp_path / "out", incremental=True, overwrite=True)
    assert_array_equal(to_matrix(read_parts(tmp_path / "out")), compute_expected(PANEL[:100]))
