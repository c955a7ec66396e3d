"""Directories whose log says which files are data."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss


def write_values(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": values}), path)
    return path


@pytest.mark.parametrize(
    ("log", "format_name"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/00001-ab.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
@pytest.mark.parametrize(
    "source",
    [
        "warehouse/*/*/data/*/*/*.parquet",
        "*/db/sales/data/**/*.parquet",
        "warehouse/db/sales/data/01/10",
        "warehouse/db/sales/data/01/*/a.parquet",
        "link",
        "links",
        ["warehouse/db/sales/data/01/10/a.parquet", "warehouse/db/sales/data/01/10/b.parquet"],
    ],
)
def test_files_within_a_table_are_rejected(tmp_path, monkeypatch, log, format_name, source):
    table = tmp_path / "warehouse/db/sales"
    write_values(table / "data/01/10/a.parquet", [1, 2])
    write_values(table / "data/01/10/b.parquet", [3, 4])
    write_values(table / log, [0])
    (tmp_path / "link").symlink_to(table / "data")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/data").symlink_to(table / "data")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ss.DataError, match=format_name):
        ss.fit(source)


def test_glob_that_matches_no_file_of_a_table_is_read(tmp_path):
    write_values(tmp_path / "sales/_delta_log/0.json", [0])
    write_values(tmp_path / "exports/metadata/notes.metadata.json", [0])
    write_values(tmp_path / "exports/data/a.parquet", [1, 2])
    assert ss.fit(tmp_path / "*/data/*.parquet").rows == 2


def test_glob_over_an_iceberg_table_is_rejected(tmp_path):
    catalogs = pytest.importorskip("pyiceberg.catalog.memory")
    catalog = catalogs.InMemoryCatalog("test", warehouse=tmp_path.as_uri())
    catalog.create_namespace("warehouse")
    rows = pa.table({"x": [1.0, 3.0, 1e6]})
    table = catalog.create_table("warehouse.sales", rows.schema)
    table.append(rows)
    table.delete("x > 100")
    with pytest.raises(ss.DataError, match="scan_iceberg"):
        ss.fit(tmp_path / "warehouse/*/data/*.parquet")
    catalog.close()


@pytest.mark.parametrize("source", ["saved/train", "saved/train/*.arrow", "saved"])
def test_hugging_face_cache_files_are_skipped(tmp_path, source):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"x": [1.0, 2.0, 3.0, 4.0]})
    dataset.save_to_disk(tmp_path / "saved/train", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved/train").map(lambda row: {"x": row["x"] * 100})
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))
    assert ss.fit(tmp_path / source).stats.select("count", "max").row(0) == (4, 4)
    assert ss.fit(list(tmp_path.glob("saved/train/*.arrow"))).rows == 4

    next(tmp_path.glob("saved/train/data-00001*")).unlink()
    with pytest.raises(ss.NotFoundError, match="data-00001"):
        ss.fit(tmp_path / source)


@pytest.mark.parametrize("source", ["sink", "sink/day=a b", "*/*/*.parquet", "."])
def test_files_that_a_spark_streaming_log_omits_are_skipped(tmp_path, source):
    for name, value in {"compacted": 1, "recent": 3, "expired": 50, "failed": 70}.items():
        write_values(tmp_path / f"sink/day=a b/{name}.parquet", [value])
    log = tmp_path / "sink/_spark_metadata"
    log.mkdir()
    for batch, name in {"8": "expired", "9.compact": "compacted", "10": "recent"}.items():
        entry = {"path": f"file:///moved/day=a%20b/{name}.parquet", "action": "add"}
        (log / batch).write_text(f"v1\n{json.dumps(entry)}")
    assert ss.fit(tmp_path / source).stats.select("count", "max").row(0) == (2, 3)
