import polars as pl
import pytest

import streamscale as ss


def list_relative_paths(directory):
    return sorted(
        path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()
    )


def test_hive_layout_is_mirrored_with_unscaled_keys(write, tmp_path):
    names = ["zip=01001/k=a%20b/year=2020/part-0.parquet", "zip=10001/k=c/year=2021/part-0.parquet"]
    for year, name in enumerate(names, 2020):
        write({"x": [year], "year": [year]}, f"in/{name}")
    scaler = ss.scale(tmp_path / "in", tmp_path / "out")
    assert list_relative_paths(tmp_path / "out") == ["_SUCCESS", *names]
    assert dict(scaler.left) == dict.fromkeys(["year", "zip", "k"], "a partition key")
    assert pl.read_parquet(tmp_path / "out")["x"].to_list() == [-1, 1]
    assert scaler.scan(tmp_path / "in").collect().rows() == [
        (-1, 2020, "01001", "a b"),
        (1, 2021, "10001", "c"),
    ]


def test_discovery_skips_metadata_files_and_detects_parquet_without_suffix(write, tmp_path):
    for name in (
        "a.parquet",
        "000000_0",
        "_key=1/b.pq",
        "_metadata",
        "_temporary/0/c.parquet",
        ".a.parquet.crc",
    ):
        write({"x": [1, 2]}, f"in/{name}")
    (tmp_path / "in" / "_SUCCESS").touch()
    (tmp_path / "in" / "README.md").write_text("notes")
    report = ss.fit(tmp_path / "in").transform_files(tmp_path / "in", tmp_path / "out")
    assert list_relative_paths(tmp_path / "out") == [
        "000000_0",
        "_SUCCESS",
        "_key=1/b.pq",
        "a.parquet",
    ]
    assert report.skipped == [(tmp_path / "in" / "README.md").as_posix()]


@pytest.mark.parametrize(
    ("sources", "expected_paths"),
    [
        (["a/x.parquet", "b/x.parquet"], ["a/x.parquet", "b/x.parquet"]),
        (["*/x.parquet"], ["a/x.parquet", "b/x.parquet"]),
        (["a/*.parquet"], ["x.parquet"]),
        (["a/**/y*"], ["deep/y[1].parquet"]),
        (["a/deep/y[1].parquet", "a"], ["deep/y[1].parquet", "x.parquet"]),
    ],
)
def test_output_paths_are_relative_to_common_parent(write, tmp_path, sources, expected_paths):
    for name in ("a/x.parquet", "b/x.parquet", "a/deep/y[1].parquet"):
        write({"x": [1, 2]}, f"in/{name}")
    ss.scale([tmp_path / "in" / source for source in sources], tmp_path / "out")
    assert list_relative_paths(tmp_path / "out") == ["_SUCCESS", *expected_paths]


@pytest.mark.parametrize(
    ("log", "suggestion"),
    [("_delta_log/0.json", "Delta table"), ("metadata/v1.metadata.json", "scan_iceberg")],
)
@pytest.mark.parametrize("source", ["", "..", "../table", "**/*.parquet", "day=1"])
def test_path_within_table_format_raises_with_suggestion(write, tmp_path, log, suggestion, source):
    if "delta" in log and source in ("", "../table"):
        source = "*"  # the directory of a Delta table is a valid source
    write({"x": [1, 2]}, "lake/table/day=1/0.parquet")
    write({"x": []}, f"lake/table/{log}")
    with pytest.raises(ss.DataError, match=suggestion):
        ss.fit(f"{tmp_path}/lake/table/{source}")


@pytest.mark.parametrize("source", ["absent.parquet", "*.parquet", "absent/*.parquet", "."])
def test_path_without_data_files_raises_file_not_found(tmp_path, source):
    with pytest.raises(FileNotFoundError, match=tmp_path.name):
        ss.fit(tmp_path / source)


def test_directory_with_mixed_formats_raises(write, tmp_path):
    write({"x": [1]})
    (tmp_path / "labels.csv").write_text("x\n2\n")
    with pytest.raises(ss.DataError, match=r"labels\.csv"):
        ss.fit(tmp_path)


@pytest.mark.parametrize(
    ("links", "expected_paths"),
    [
        ({"k=2/a.parquet": "in/k=1/a.parquet"}, ["k=2/a.parquet"]),
        ({"k=2": "in/k=1", "k=3": "in/k=1"}, ["k=2/a.parquet", "k=3/a.parquet"]),
        ({"k=2/a.pq": "blob", "k=3/a.pq": "blob"}, ["k=2/a.pq", "k=3/a.pq"]),
        ({"p/a.pq": "blob", "q/a.pq": "blob"}, ["p/a.pq", "q/a.pq"]),
        ({"current": "in/k=1", "k=1/b.parquet": "in/k=1/a.parquet", "k=1/loop": "in"}, []),
    ],
)
def test_symlink_is_read_unless_it_duplicates_source(write, tmp_path, links, expected_paths):
    write({"x": [1, 2]}, "in/k=1/a.parquet")
    write({"x": [3, 4]}, "blob")
    for name, target in links.items():
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / name).symlink_to(tmp_path / target)
    scaler = ss.scale(tmp_path / "in", tmp_path / "out")
    assert list_relative_paths(tmp_path / "out") == ["_SUCCESS", "k=1/a.parquet", *expected_paths]
    assert scaler.stats["count"].to_list() == [2 + 2 * len(expected_paths)]
