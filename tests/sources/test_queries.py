import subprocess
import sys

import deltalake
import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from pyarrow import fs

import streamscale as ss

QUERY_FACTORIES = {
    "dataset": lambda paths: ds.dataset(paths),
    "union": lambda paths: ds.dataset([ds.dataset(path) for path in paths]),
    "subtree": lambda paths: ds.dataset(
        [path.name for path in paths],
        filesystem=fs.SubTreeFileSystem(str(paths[0].parent), fs.LocalFileSystem()),
    ),
    "filtered": lambda paths: ds.dataset(paths).filter(ds.field("x") > -9),
    "query": lambda paths: pl.scan_parquet(paths).filter(pl.col("x") > -9),
    "relation": lambda paths: duckdb.connect().read_parquet([*map(str, paths)]),
    "concatenation": lambda paths: pl.concat(map(pl.scan_parquet, paths)),
}


@pytest.mark.parametrize("query_type", QUERY_FACTORIES)
@pytest.mark.parametrize("file_count", [1, 2, 4])
def test_files_read_by_query_are_not_overwritten(write, tmp_path, query_type, file_count):
    paths = [write({"x": [1, 2]}, f"in/a, {name}.parquet") for name in range(file_count)]
    original_bytes = paths[-1].read_bytes()
    source = QUERY_FACTORIES[query_type](paths)
    with pytest.raises(ss.OptionError, match="never written to"):
        ss.scale(source, paths[-1], overwrite=True)
    with pytest.raises(ss.OptionError, match="never written to"):
        ss.scale(source, tmp_path / "out", save=paths[-1], overwrite=True)
    assert paths[-1].read_bytes() == original_bytes
    for _ in range(2):  # what streamscale wrote is replaced
        scaler = ss.scale(source, tmp_path / "out", overwrite=True)
        scaler.report(tmp_path / "page.html", source, overwrite=True)


def test_file_read_by_scan_is_not_overwritten(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("x\n1\n3\n")
    scaler = ss.fit(path)
    with pytest.raises(ss.OptionError, match="an input is never written to"):
        scaler.inverse_transform_files(scaler.scan(path), path, overwrite=True)


@pytest.mark.parametrize("query_type", QUERY_FACTORIES)
def test_scaled_file_is_detected_through_any_query_type(write, tmp_path, query_type):
    raw = write({"x": [1.0, 3]})
    scaled = tmp_path / "scaled.parquet"
    scaler = ss.scale(raw, scaled)
    source = QUERY_FACTORIES[query_type]([scaled])
    for call in (
        lambda: ss.scale(source, tmp_path / "out"),
        lambda: scaler.transform_files(source, tmp_path / "out"),
        lambda: scaler.scan(source),
        lambda: scaler.update(source),
        lambda: ss.fit(QUERY_FACTORIES[query_type]([raw, scaled])),
    ):
        with pytest.raises(ss.DataError, match="already scaled"):
            call()
    assert scaler.scan(source, rescale=True).collect()["x"].to_list() == [-3, -1]


def test_query_of_scaled_file_requires_inverse_before_transform(write, tmp_path):
    scaler = ss.scale(write({"x": [1.0, 3]}), tmp_path / "scaled")
    query = pl.scan_parquet(tmp_path / "scaled")
    with pytest.raises(ss.DataError, match="already scaled"):
        scaler.transform(query)
    assert scaler.transform(scaler.inverse_transform(query)).collect().equals(query.collect())
    assert ss.fit(pl.scan_parquet((tmp_path / "scaled").read_bytes())).rows == 2


def test_delta_scan_excludes_deleted_rows(tmp_path):
    deltalake.write_deltalake(tmp_path / "t", pa.table({"x": [1.0, 3, 99]}))
    deltalake.DeltaTable(tmp_path / "t").delete("x = 99")
    ss.scale(pl.scan_delta(str(tmp_path / "t")), tmp_path / "out")
    assert sorted(pl.read_parquet(tmp_path / "out")["x"]) == [-1, 1]


def test_iceberg_scan_excludes_deleted_rows(tmp_path):
    catalogs = pytest.importorskip("pyiceberg.catalog.sql")
    catalog = catalogs.SqlCatalog(
        "c", uri=f"sqlite:///{tmp_path}/c.db", warehouse=tmp_path.as_uri()
    )
    catalog.create_namespace("n")
    data = pa.table({"x": [1.0, 3, 99]})
    table = catalog.create_table("n.t", data.schema)
    table.append(data)
    table.delete("x > 50")
    ss.scale(pl.scan_iceberg(table), tmp_path / "out")
    catalog.close()
    assert sorted(pl.read_parquet(tmp_path / "out")["x"]) == [-1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_query_after_fork_succeeds_or_suggests_spawn(write):
    script = f"""
import multiprocessing, polars as pl, streamscale as ss
from streamscale.tuning import override_tuning
query = pl.scan_parquet({str(write({"x": [1.0, 3]}))!r})
scaler = ss.fit(query)
def count_rows(_):
    try:
        with override_tuning(polars_probe_timeout_seconds=1):
            return sum(map(len, scaler.batches(query, 1)))
    except ss.UnsupportedError as error:
        return str(error)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map(count_rows, [0]))
"""
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert process.stdout == "2\n" or "spawn" in process.stdout, process.stderr


@pytest.mark.parametrize("layout", ["d/{}.parquet", "d/day={}/part.parquet"])
def test_scaled_file_is_detected_in_scanned_directory(write, tmp_path, layout):
    paths = [write({"x": [1.0 + day, 9.0]}, layout.format(day)) for day in range(4)]
    assert ss.fit(pl.scan_parquet(tmp_path / "d")).rows == 8
    ss.scale(paths[0], paths[-1], save=tmp_path / "scaler", overwrite=True)
    with pytest.raises(ss.DataError, match="scaled"):
        ss.fit(pl.scan_parquet(tmp_path / "d"))
