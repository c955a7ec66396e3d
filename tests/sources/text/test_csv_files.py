"""Names, compression, encodings and spooling of text files."""

import encodings.cp1252
import gc
import io
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import zipfile
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.cli import run
from streamscale.errors import ExistsError, FormatError, NotFoundError, OptionError
from streamscale.execution.workers import Workers
from streamscale.options.fields import pop_options
from streamscale.options.read import ReadOptions
from streamscale.sources.column_request import ColumnRequest
from streamscale.sources.csv import has_csv_suffix, spool, strip_text_suffix
from streamscale.sources.dataset import open_dataset
from streamscale.sources.identity import ContentDigests, FileVersion
from tests.sources.text.support import (
    CLEAN,
    LONG_ROW_COUNT,
    VALUES,
    format_long_column,
    open_file,
    read_table,
    read_values,
    scale_file,
)
from tests.support import CORPUS, ROOT, needs_corpus


@pytest.mark.parametrize("name", ["a.b.csv", "a.b.TSV", "a.b.csv.gz", "a.b.Tsv.ZST"])
def test_csv_suffixes_are_stripped(name):
    assert has_csv_suffix(name)
    assert strip_text_suffix(name) == "a.b"


@pytest.mark.parametrize("name", ["a.parquet", "a.gz", "csv", "a.csv.parquet"])
def test_other_names_are_not_csv(name):
    assert not has_csv_suffix(name)


def test_suffix_check_imports_no_heavy_module():
    code = (
        "import sys, streamscale.sources.csv;"
        "assert not {'duckdb', 'pyarrow', 'numba', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    ("suffix", "codec"), [("gz", "gzip"), ("bz2", "bz2"), ("zst", "zstd"), ("lz4", "lz4")]
)
def test_compressed_file_is_read_completely_or_raises(open_text, suffix, codec):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as stream:
        stream.write(format_long_column(1, 2).encode())
    data = sink.getvalue().to_pybytes()
    assert read_values(open_text(data, f"a.csv.{suffix}"))["x"] == [1] * LONG_ROW_COUNT + [2]
    for damaged in data[:-20], b"not compressed at all":
        with pytest.raises(FormatError, match=r"a\.csv"):
            open_text(damaged, f"a.csv.{suffix}")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encoding_requires_option(open_text, encoding):
    with pytest.raises(FormatError, match="encoding="):
        open_text(CLEAN.encode(encoding))
    assert read_values(open_text(CLEAN.encode(encoding), encoding=encoding)) == VALUES
    text = format_long_column("a", "é").encode(encoding)
    with pytest.raises(FormatError, match="encoding="):
        open_text(text)
    assert read_values(open_text(text, encoding=encoding))["x"] == ["a"] * LONG_ROW_COUNT + ["é"]


def test_python_exits_while_a_file_is_half_decoded(tmp_path):
    (tmp_path / "a.csv").write_text("x\n" + ("y" * 999 + "\n") * 60_000)
    code = (
        "import pickle; from tests.sources.text.support import open_file;"
        f"file = open_file({str(tmp_path / 'a.csv')!r}, encoding='cp1252');"
        "batches = pickle.loads(pickle.dumps(file)).iter_batches(None, None, 2); next(batches)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT, timeout=60)


def test_python_codec_runs_only_on_calling_thread(tmp_path, monkeypatch):
    threads = set()
    decode = encodings.cp1252.IncrementalDecoder.decode
    monkeypatch.setattr(
        "encodings.cp1252.IncrementalDecoder.decode",
        lambda *arguments: threads.add(threading.get_ident()) or decode(*arguments),
    )
    path = tmp_path / "a.csv"
    path.write_text("é\n1\n3\n", encoding="cp1252")
    assert ss.fit(path, encoding="cp1252", threads=1).stats["mean"][0] == 2
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("option", ["separator", "decimal", "encoding", "header"])
def test_invalid_csv_option_raises(tmp_path, option):
    path = tmp_path / "data.csv"
    path.write_text(CLEAN, encoding="utf-8")
    with pytest.raises(OptionError, match=option):
        ss.fit(path, **{option: "nonsense"})


def test_missing_file_raises(tmp_path):
    with pytest.raises(NotFoundError, match=r"absent\.csv"):
        open_file(tmp_path / "absent.csv")


def test_batches_are_independent_of_threads_and_pickling(open_text):
    file = open_text(format_long_column(1, 1.5), threads=2)
    batches = list(file.iter_batches(["x", "row"], None, 1))
    assert len(batches) > 3
    assert batches[0].schema.names == ["x", "row"]
    assert list(file.iter_batches(["x", "row"], None, 4)) == batches
    assert list(pickle.loads(pickle.dumps(file)).iter_batches(["x", "row"], None, 3)) == batches
    assert sum(map(len, file.iter_batches([], None, 1))) == LONG_ROW_COUNT + 1


def test_text_is_parsed_once(open_text, tmp_path):
    gc.collect()
    file = open_text(format_long_column(1, 2))
    (tmp_path / "data.csv").unlink()
    assert sum(map(len, file.iter_batches(None, None, 1))) == LONG_ROW_COUNT + 1


@pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and /dev/full")
class TestSpool:
    def test_open_files_stay_bounded(self, open_text):
        before = len(os.listdir("/proc/self/fd"))
        files = [open_text(format_long_column(1, last), f"{last}.csv") for last in range(4)]
        assert len(os.listdir("/proc/self/fd")) <= before + 1
        assert [read_values(file)["x"][-1] for file in files] == [0, 1, 2, 3]

    def test_full_temporary_disk_falls_back_to_parsing(self, open_text, monkeypatch):
        monkeypatch.setattr(spool, "_file_by_thread", {})
        monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, "/dev/full", "r+b"))
        assert read_values(open_text(format_long_column(1, 2)))["x"] == [1] * LONG_ROW_COUNT + [2]


@pytest.mark.parametrize(
    "name", ["a.data", "a.txt", "a.dat", "a.tab", "a.psv", "a.csv.zip", "a.zip"]
)
def test_other_text_files_are_read_when_named(tmp_path, name):
    if name.endswith("zip"):
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a/a.csv", "a,b\n1,2\n3,6\n")
            archive.writestr("__MACOSX/a/._a.csv", "")
    else:
        (tmp_path / name).write_text("a,b\n1,2\n3,6\n")
    with pytest.raises(NotFoundError):
        ss.fit(tmp_path)
    assert list(ss.fit(tmp_path / f"*{name[1:]}").columns) == ["a", "b"]
    assert scale_file(tmp_path, name) == {"a": [-1, 1], "b": [-1, 1]}


def test_separator_option_makes_any_file_text(tmp_path):
    (tmp_path / "a.log").write_text("1 2.5\n3   6.5\n")
    result = scale_file(tmp_path, "a.log", "--separator", "space")
    assert result == {"column0": [-1, 1], "column1": [-1, 1]}


def test_zip_must_hold_one_intact_file(open_text, tmp_path):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", CLEAN)
    for damaged in data.getvalue()[:-30], data.getvalue().replace(b"1234", b"1235"):
        with pytest.raises(FormatError, match="damaged"):
            open_text(damaged, "a.zip")
    with zipfile.ZipFile(data, "a") as archive:
        archive.writestr("b.csv", CLEAN)
    with pytest.raises(FormatError, match="2 files"):
        open_text(data.getvalue(), "a.zip")


@needs_corpus
@pytest.mark.parametrize(
    ("name", "rows", "numeric", "first"),
    [
        ("AirQualityUCI", 9357, 13, {"Date": "3/10/2004", "AH": 0.7578}),
        ("AmesHousing", 2930, 39, {"PID": 526301100, "Central Air": "Y"}),
        ("penguins_raw", 344, 7, {"Body Mass (g)": 3750, "Delta 15 N (o/oo)": None}),
        ("winequality-red", 1599, 12, {"fixed acidity": 7.4, "quality": 5}),
    ],
)
def test_public_files_need_no_flags(name, rows, numeric, first):
    result = read_table(open_file(CORPUS / "csv" / f"{name}.csv"))
    assert result.num_rows == rows
    assert sum(dtype in (pa.int64(), pa.float64()) for dtype in result.schema.types) == numeric
    assert {key: result[key][0].as_py() for key in first} == first


def test_existing_output_raises_before_parsing(tmp_path, capsys):
    path = tmp_path / "a.csv"
    path.write_text("a\n1\n3\n")
    scaler = ss.fit(path)
    path.write_text("a\n1\n3\nparsing would fail here\n")
    taken = tmp_path / "taken"
    taken.write_text("mine")
    with pytest.raises(ExistsError):
        ss.scale(path, taken)
    with pytest.raises(ExistsError):
        scaler.transform_files(path, taken)
    with pytest.raises(OptionError, match="an input is never written to"):
        ss.scale(path, path, overwrite=True)
    run(["fit", str(path), "-o", str(taken)])
    assert "taken exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prefix", "name", "options"),
    [
        ("\ufeffTitle\r\n\r\n", "data.csv", {}),
        ("", "data.csv", {"skip_lines": 9000}),
        ("", "data.csv.gz", {}),
    ],
)
def test_splits_hold_all_rows_with_and_without_the_spool(tmp_path, prefix, name, options):
    rows = [f'{index}.5,"line\r\nbreak {index}",1' for index in range(LONG_ROW_COUNT)]
    if options:
        rows = [row.replace("\r\n", " ") for row in rows]
    with pa.output_stream(tmp_path / name) as stream:
        stream.write((prefix + "\r\n".join(["x,text,y", *rows])).encode())
    file = open_file(tmp_path / name, **options)
    splits = file.plan_splits(3, 20_000)
    assert (len(splits) > 1) == bool(prefix)

    expected = read_table(file)
    assert len(expected) == LONG_ROW_COUNT - len(options)
    for source in (file, replace(file, spool=None)):
        batches = [
            batch for split in splits for batch in source.iter_batches(None, split.index_range, 1)
        ]
        assert pa.Table.from_batches(batches) == expected


@pytest.mark.parametrize("size", [(256 << 10) - 1, 256 << 10, (768 << 10) + 7])
def test_digest_from_the_parse_equals_that_of_a_separate_read(tmp_path, tune, size):
    tune(csv_first_read_bytes=256 << 10, csv_block_bytes=256 << 10)
    (tmp_path / "data.csv").write_bytes((b"x,y\n" + b"1,22222\n" * size)[: size - 1] + b"\n")
    with Workers(pop_options(ReadOptions, {})) as workers:
        request = ColumnRequest(lambda name: True, None)
        dataset = open_dataset(tmp_path / "data.csv", workers, request)
        versions = [FileVersion.from_source(dataset.sources[0])]
        assert dataset.digests.count_unhashed_bytes(versions) == 0
        expected = ContentDigests().compute_digests(versions, workers)
        assert dataset.digests.compute_digests(versions, workers) == expected


@pytest.mark.parametrize("method", ["standard", "fill(0) | minmax", "robust"])
def test_wide_file_is_scaled_like_its_parquet_copy(tmp_path, tune, method):
    tune(csv_block_bytes=64 << 10)
    rng = np.random.default_rng(0)
    columns = {
        f"x{index}": pa.array(rng.normal(size=900).round(2), mask=rng.random(900) < index % 2 / 9)
        for index in range(40)
    }
    columns |= {"text": ["word"] * 900, "count": rng.integers(-9, 9, 900)}
    table = pa.table(columns)
    pyarrow.csv.write_csv(table, tmp_path / "data.csv")
    pq.write_table(table, tmp_path / "data.parquet")
    outputs = []
    for name in ("data.csv", "data.parquet"):
        output = tmp_path / f"{name}-scaled.parquet"
        ss.scale(tmp_path / name, output, method=method, missing_values={"x2": 0.25})
        outputs.append(pq.read_table(output))
    actual, expected = outputs
    assert actual.schema.types == expected.schema.types
    for name in table.column_names:
        assert actual[name].to_pylist() == pytest.approx(expected[name].to_pylist(), abs=1e-12)


def test_text_that_the_spool_omits_is_parsed_again(tmp_path):
    texts = [f"word {index}" for index in range(LONG_ROW_COUNT)]
    pyarrow.csv.write_csv(pa.table({"x": range(len(texts)), "text": texts}), tmp_path / "data.csv")
    with Workers(pop_options(ReadOptions, {})) as workers:
        request = ColumnRequest("text".__eq__, required_names=["*"])
        (file,) = open_dataset(tmp_path / "data.csv", workers, request).sources
    assert file.spool.omitted_names == {"text"}
    assert read_values(file) == {"x": list(range(len(texts))), "text": texts}
