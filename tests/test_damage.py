"""Damaged input, and input past a limit: an error that names the file, and nothing written."""

import json
import os
import subprocess
import sys

import duckdb
import fastparquet
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest

import streamscale as ss
from streamscale import cli
from streamscale.parquet import format as structs
from streamscale.parquet.footer import MAX_FOOTER_BYTES, Footer
from streamscale.parquet.kernels.records import MAX_PAGE_BYTES
from streamscale.parquet.schema import MAX_COLUMNS, MAX_NESTING_DEPTH
from streamscale.parquet.thrift import ZERO_OFFSET, ThriftBuffer
from streamscale.serialization.document import MAX_FILE_BYTES
from streamscale.storage.readers import MemoryReader
from tests import fuzz
from tests.support import ROOT, append_footer_trailer

TABLE = pa.table({"x": np.arange(1000.0), "key": ["a", "b"] * 500})
PLAIN = {"compression": "none", "use_dictionary": False}


def encode_parquet(table=TABLE, **options):
    stream = pa.BufferOutputStream()
    pq.write_table(table, stream, **options)
    return stream.getvalue().to_pybytes()


def flip_bit(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


def encode_encrypted(*, plaintext_footer):
    class HexKmsClient(encryption.KmsClient):
        def wrap_key(self, key, name):
            return key.hex()

    settings = encryption.EncryptionConfiguration(
        "footer", column_keys={"column": ["x"]}, plaintext_footer=plaintext_footer
    )
    factory = encryption.CryptoFactory(lambda config: HexKmsClient())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    return encode_parquet(encryption_properties=properties)


def with_page_size(size):
    """The first page's header starts with its type, and then has its size in two bytes."""
    data = encode_parquet(**PLAIN)
    stated_value = fuzz.encode_zigzag_varint(size)
    return data[:7] + stated_value + data[9 : 9 + 4000] + data[7 + len(stated_value) + 4000 :]


def with_columns(count):
    """Return only a footer, built directly since pyarrow would take long over so many columns."""
    root = b"\x48\x01r\x15" + fuzz.encode_zigzag_varint(count) + b"\0"
    leaves = b"".join(b"\x15\x0a\x25\x00\x18\x06" + b"%06d\0" % i for i in range(count))
    # A list's length is a plain varint, which for an odd `count` equals this zigzag varint.
    length = fuzz.encode_zigzag_varint((count + 2) // 2)
    return b"PAR1" + append_footer_trailer(
        b"\x15\x02\x19\xfc" + length + root + leaves + b"\x16\0\x19\x0c\0"
    )


def with_footer(change):
    data = encode_parquet()
    start = Footer(MemoryReader(pa.py_buffer(data))).offset
    return data[:start] + append_footer_trailer(change(data[start:-8]))


def encode_nested(depth):
    deep = pa.array([1.0])
    for _ in range(depth):
        deep = pa.StructArray.from_arrays([deep], ["inner"])
    return encode_parquet(pa.table({"x": [1.0], "deep": deep}), store_schema=False)


CASES = {
    "empty": (lambda: b"", "magic number PAR1"),
    "only the magic number": (lambda: b"PAR1", "magic number PAR1"),
    "cut in half": (lambda: encode_parquet()[:3000], "magic number PAR1"),
    "last byte lost": (lambda: encode_parquet()[:-1], "magic number PAR1"),
    "start lost": (lambda: encode_parquet()[3000:], "outside the file"),
    "a web page": (lambda: b"<html>403 Forbidden</html>", "magic number PAR1"),
    "zeros for pages": (lambda: b"PAR1" + bytes(3000) + encode_parquet()[3004:], "page"),
    "zeros for a footer": (lambda: b"PAR1" + append_footer_trailer(bytes(99)), "restore the file"),
    "footer longer than the file": (lambda: b"PAR1\xff\xff\xff\x7fPAR1", "longer than the file"),
    "bytes after the footer": (lambda: with_footer(lambda f: f + b"\0"), "before its last byte"),
    "no version": (lambda: with_footer(lambda f: b"\x29" + f[3:]), "lacks a required field"),
    "two versions": (lambda: with_footer(lambda f: f[:2] + b"\5\2\2" + f[2:]), "repeats a field"),
    "a renamed column": (lambda: with_footer(lambda f: f.replace(b"\1x", b"\1y", 1)), "not match"),
    "encrypted": (lambda: encode_encrypted(plaintext_footer=False), "is encrypted"),
    "encrypted columns": (lambda: encode_encrypted(plaintext_footer=True), "is encrypted"),
    "bad checksum": (
        lambda: flip_bit(encode_parquet(write_page_checksum=True, **PLAIN), 4000),
        "does not match its checksum",
    ),
    "bad checksum, read by pyarrow": (
        lambda: flip_bit(
            encode_parquet(write_page_checksum=True, use_byte_stream_split=["x"], **PLAIN), 4000
        ),
        "checksum",
    ),
    "page past the limit": (lambda: with_page_size(MAX_PAGE_BYTES + 1), "limit of 1 GiB"),
    "columns past the limit": (lambda: with_columns(MAX_COLUMNS + 1), "200,000 columns"),
    "nesting past the limit": (lambda: encode_nested(MAX_NESTING_DEPTH + 1), "nest"),
    "endlessly nested metadata": (
        lambda: b"PAR1" + append_footer_trailer(b"\x1c" * 10**6),
        "malformed",
    ),
}


def assert_rejected(damaged_path, reason, capsys):
    """Assert that both passes reject the file, although a valid one lies beside it."""
    directory = damaged_path.parent
    (directory / "a.parquet").write_bytes(encode_parquet())
    with pytest.raises(ss.FormatError, match=reason) as error:
        ss.fit(TABLE).transform_files(directory, directory.parent / "out")
    assert str(damaged_path) in str(error.value)

    assert cli.run(["scale", str(directory), "-o", str(directory.parent / "out")]) == 1
    assert (
        capsys.readouterr()
        .err.splitlines()[-1]
        .startswith(f"streamscale: cannot read {damaged_path}: ")
    )
    assert os.listdir(directory.parent) == [directory.name]


@pytest.fixture
def damaged_path(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in" / "bad.parquet"


@pytest.mark.parametrize(("make", "reason"), CASES.values(), ids=CASES)
def test_damaged_file_is_named_and_nothing_is_written(damaged_path, capsys, make, reason):
    damaged_path.write_bytes(make())
    assert_rejected(damaged_path, reason, capsys)


def test_oversized_footer_is_rejected_without_reading_it(damaged_path, capsys):
    with open(damaged_path, "wb") as sparse_file:
        sparse_file.seek(MAX_FOOTER_BYTES + 100)
        sparse_file.write((MAX_FOOTER_BYTES + 1).to_bytes(4, "little") + b"PAR1")
    assert_rejected(damaged_path, "footer.*limit of 1 GiB", capsys)


def test_nesting_below_the_limit_is_kept(damaged_path):
    damaged_path.write_bytes(encode_nested(MAX_NESTING_DEPTH - 2))
    ss.scale(damaged_path, output := damaged_path.with_name("out.parquet"))
    assert pq.read_table(output)["deep"] == pq.read_table(damaged_path)["deep"]


def test_column_shorter_than_key_column_is_rejected(damaged_path):
    data = encode_parquet(data_page_version="1.0", **PLAIN)
    damaged_path.write_bytes(
        data.replace(
            b"\x2c\x15" + fuzz.encode_zigzag_varint(1000),
            b"\x2c\x15" + fuzz.encode_zigzag_varint(64),
            1,
        )
    )
    with pytest.raises(ss.FormatError, match="value counts"):
        ss.fit(TABLE, by="key").transform_files(damaged_path, damaged_path.with_name("out.parquet"))


SMALL_TABLE = pa.table(
    {
        "x": np.arange(30.0),
        "name": [f"n{i % 4}" for i in range(30)],
        "tags": [[7] * (i % 5) for i in range(30)],
    }
)
WRITERS = {
    "pyarrow": lambda path: pq.write_table(SMALL_TABLE, path, row_group_size=10),
    "polars": lambda path: pl.from_arrow(SMALL_TABLE).write_parquet(path, row_group_size=10),
    "duckdb": lambda path: duckdb.from_arrow(SMALL_TABLE).write_parquet(str(path)),
    "fastparquet": lambda path: fastparquet.write(
        str(path), SMALL_TABLE.drop("tags").to_pandas(), 10
    ),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_changed_footer_byte_gives_every_row_or_an_error(damaged_path, write):
    write(damaged_path)
    data = damaged_path.read_bytes()
    scaler = ss.fit(damaged_path)
    output = damaged_path.with_name("out.parquet")
    error_messages = []
    offsets = range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data) - 8)
    for offset in offsets:
        new_byte = data[offset] ^ (1 << offset % 8) if offset % 3 else 0
        damaged_path.write_bytes(data[:offset] + bytes([new_byte]) + data[offset + 1 :])
        try:
            scaler.transform_files(damaged_path, output, overwrite=True, threads=1)
        except ss.StreamscaleError as error:
            error_messages.append(str(error))
        else:
            assert len(pq.read_table(output)) == 30, offset
    assert 0 < len(error_messages) < len(offsets)
    assert all(str(damaged_path) in message for message in error_messages)


@pytest.mark.parametrize(("stated_value", "is_valid"), [(0, True), (999, False), (1001, False)])
def test_stated_row_count_must_be_correct_or_zero(damaged_path, capsys, stated_value, is_valid):
    data = encode_parquet()
    thrift = ThriftBuffer(Footer(MemoryReader(pa.py_buffer(data))).thrift.data)
    body = data[: -8 - len(thrift.data)]
    file = thrift.read_structs(structs.FILE_METADATA, ZERO_OFFSET)
    file["rows"] = stated_value
    damaged_path.write_bytes(
        body
        + append_footer_trailer(
            thrift.get_bytes(thrift.write_structs(structs.FILE_METADATA, file)[0])
        )
    )
    if is_valid:
        assert ss.fit(damaged_path).rows == 1000
    else:
        assert_rejected(damaged_path, "do not add up", capsys)


def edit_first_column(text, **changes):
    contents = json.loads(text)
    del contents["checksum"]
    contents["columns"][0] |= changes
    return fuzz.add_checksum(contents)


SCALER_CASES = {
    "empty": (lambda text: b"", "not JSON"),
    "cut short": (lambda text: text[:-40], "not a usable scaler file"),
    "a Parquet file": (lambda text: encode_parquet(), "not JSON"),
    "a changed digit": (lambda text: text.replace(b"499.5", b"499.6"), "edited or damaged"),
    "endlessly nested": (lambda text: b'{"a":' * 10**6, "nests too deeply"),
    "countless positions": (
        lambda text: edit_first_column(text, shape="vector", positions=2**40),
        "wrong",
    ),
    "an impossible type": (
        lambda text: edit_first_column(text, type="decimal32(99, 99)"),
        "not a usable",
    ),
    "a name that is no text": (lambda text: edit_first_column(text, name="\ud800"), "not a usable"),
}


@pytest.mark.parametrize(("damage", "reason"), SCALER_CASES.values(), ids=SCALER_CASES)
def test_damaged_scaler_file_is_named(tmp_path, damage, reason):
    ss.fit(TABLE).save(path := tmp_path / "scaler.json")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ss.FormatError, match=reason) as error:
        ss.load(path)
    assert str(path) in str(error.value)


def test_oversized_scaler_file_is_rejected_without_reading_it(tmp_path):
    (path := tmp_path / "scaler.json").write_bytes(b"{")
    os.truncate(path, MAX_FILE_BYTES + 1)
    with pytest.raises(ss.FormatError, match=r"scaler\.json .* past the limit of 4 GiB"):
        ss.load(path)


def test_short_fuzz_run_finds_no_fault():
    command = [sys.executable, "-m", "tests.fuzz", "2000"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    for target in ("fuzz_footer", "fuzz_fit_pages", "fuzz_rewritten_pages", "fuzz_scaler_json"):
        assert f" {target} accepted" in process.stdout
        assert f" {target} rejected" in process.stdout
