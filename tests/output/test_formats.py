"""The suffix of an output selects its format."""

import datetime

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pytest

import streamscale as ss
from streamscale.cli import run

TABLE = pa.table(
    {
        "x": [1.0, None, 3.0],
        "note": ['a "quoted", text', "line\nbreak", None],
        "day": [datetime.date(2024, 1, day) for day in (1, 2, 3)],
    }
)
EXPECTED = pl.DataFrame(TABLE).with_columns(x=pl.Series([-1.0, None, 1.0]))
READERS = {
    ".csv": lambda path: pl.read_csv(path, try_parse_dates=True),
    ".CSV": lambda path: pl.read_csv(path, try_parse_dates=True),
    ".tsv": lambda path: pl.read_csv(path, separator="\t", try_parse_dates=True),
    ".arrow": pl.read_ipc,
    ".feather": pl.read_ipc,
}


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("is_file", [True, False])
def test_output_is_written_in_format_of_its_suffix(write, tmp_path, suffix, is_file):
    output = tmp_path / f"out{suffix}"
    ss.scale(write(TABLE) if is_file else TABLE, output)
    assert READERS[suffix](output).equals(EXPECTED)


def test_command_writes_csv_values_losslessly(write, tmp_path):
    values = np.random.default_rng(0).normal(size=300_000)
    source = write({"x": values, "y": values.astype("float32")})
    assert run(["scale", str(source), "-o", str(tmp_path / "out.csv")]) == 0
    expected = ss.load(tmp_path / "out.csv.scaler.json").transform(pl.read_parquet(source))
    assert pl.read_csv(tmp_path / "out.csv", schema=expected.schema).equals(expected)


@pytest.mark.parametrize("suffix", [".csv", ".arrow"])
def test_directory_becomes_one_file_with_partition_keys_as_columns(write, tmp_path, suffix):
    write({"x": [1, 3]}, "in/shop=a/0.parquet")
    write({"x": [10.0, 30.0], "note": ["p", "q"]}, "in/shop=b/0.parquet")
    output = tmp_path / f"out{suffix}"

    scaler = ss.fit(tmp_path / "in", by="shop")
    report = scaler.transform_files(tmp_path / "in", output)

    assert (report.files, report.rows) == (1, 4)
    assert READERS[suffix](output).to_dict(as_series=False) == {
        "x": [-1, 1, -1, 1],
        "note": [None, None, "p", "q"],
        "shop": ["a", "a", "b", "b"],
    }


def test_single_file_output_inside_source_directory_is_rejected(write, tmp_path):
    write({"x": [1, 3]}, "in/0.parquet")
    with pytest.raises(ss.OptionError, match="input"):
        ss.scale(tmp_path / "in", tmp_path / "in" / "out.csv", save=tmp_path / "scaler.json")


def test_csv_of_one_column_keeps_its_null_rows(tmp_path):
    scaler = ss.scale(TABLE.select(["x"]), tmp_path / "out.csv")
    restored = tmp_path / "restored.parquet"
    scaler.inverse_transform_files(tmp_path / "out.csv", restored)
    assert pl.read_parquet(restored)["x"].to_list() == [1, None, 3]


@pytest.mark.parametrize("compression", [None, "none", "lz4", "zstd"])
def test_ipc_output_accepts_batches_with_different_dictionaries(write, tmp_path, compression):
    for index, name in enumerate("ab"):
        write({"x": [index], "name": pa.array([name]).dictionary_encode()}, f"in/{index}.parquet")
    ss.scale(tmp_path / "in", tmp_path / "out.arrow", columns="x", compression=compression)
    assert pa.ipc.open_file(tmp_path / "out.arrow").read_all().to_pydict() == {
        "x": [-1, 1],
        "name": ["a", "b"],
    }


def test_ipc_output_is_not_scaled_twice(tmp_path):
    scaler = ss.scale(TABLE, tmp_path / "out.arrow")
    with pytest.raises(ss.DataError, match="rescale"):
        scaler.transform_files(tmp_path / "out.arrow", tmp_path / "twice.parquet")


@pytest.mark.parametrize(
    ("name", "options", "parameter"),
    [
        ("out.xlsx", {}, "xlsx"),
        ("out.jsonl", {}, "jsonl"),
        ("out.csv.gz", {}, "gz"),
        ("out.csv", {"compression": "zstd"}, "compression"),
        ("out.arrow", {"compression": "snappy"}, "compression"),
        ("out.csv", {"part_size": 100}, "part_size"),
        ("out.csv", {"incremental": True}, "incremental"),
    ],
)
def test_unsupported_output_is_rejected_before_writing(write, tmp_path, name, options, parameter):
    source = write(TABLE)
    with pytest.raises(ss.OptionError, match=parameter):
        ss.fit(source).transform_files(source, tmp_path / name, **options)
    assert list(tmp_path.iterdir()) == [source]


def test_list_column_in_csv_output_is_rejected(tmp_path):
    with pytest.raises(ss.DataError, match="'vector'"):
        ss.scale(pa.table({"x": [1, 2], "vector": [[1], [2]]}), tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == []


def test_trailing_slash_selects_directory_for_any_suffix(write, tmp_path):
    ss.scale(write(TABLE), f"{tmp_path}/out.csv/")
    assert pl.read_parquet(tmp_path / "out.csv" / "in.parquet").equals(EXPECTED)
