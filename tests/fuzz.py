"""A seeded mutation fuzzer for streamscale's parsers: `python -m tests.fuzz COUNT [FIRST]`.

A seed always gives the same input, so `python -m tests.fuzz 1 SEED` reproduces a fault with its
traceback. A fault is anything but success or a StreamscaleError: another exception, an index out of
a kernel's bounds, a crash, a hang or an excessive allocation. With a corrupt footer, success must
also produce every row, in an output that pyarrow reads.
"""

import base64
import hashlib
import json
import os
import sys
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import cramjam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import streamscale as ss
from streamscale.parquet.footer import Footer
from streamscale.parquet.kernels.thrift import I32
from streamscale.parquet.thrift import StructLayout, ThriftBuffer
from streamscale.storage.readers import MemoryReader
from streamscale.tuning import override_tuning
from tests.fuzz_runner import main
from tests.support import append_footer_trailer

MEMORY_DIRECTORY = "/dev/shm" if os.path.isdir("/dev/shm") else None  # makes fsync free
ROW_COUNT = 48


# Mutations

EDGE_BYTES = [0, 1, 2, 3, 7, 8, 15, 16, 0x19, 0x1C, 31, 32, 33, 0x7F, 0x80, 0xFC, 0xFE, 0xFF]
EDGE_NUMBERS = [
    sign * (2**power + offset)
    for power in (0, 3, 7, 12, 16, 20, 24, 28, 30, 31, 32, 40, 48, 62, 63)
    for offset in (-1, 0)
    for sign in (1, 1, -1)
]
EDGE_VALUES = [
    *(None, True, [], {}, [[]], [0], [[0.0, 1.0]], [None], {"a": 1}, {"*": None}),
    *("", "a", "*", "[", "\ud800", "inf", "-inf", "nan", ["nan"], "decimal32(99, 99)"),
    *(0, 1, -1, 2, 3, 0.5, -0.0, 5e-324, 1e308, -1e308, 2**31, 2**53, 2**63, 10**400),
]


def encode_zigzag_varint(number):
    """Encode a signed integer as Thrift's compact protocol does."""
    zigzag = ((number << 1) ^ (number >> 63)) & (2**64 - 1)
    encoded = bytearray()
    while zigzag > 0x7F:
        encoded.append(zigzag & 0x7F | 0x80)
        zigzag >>= 7
    return bytes([*encoded, zigzag])


def mutate_bytes(data, rng, offsets=None):
    """Return `data` with a few mutations, each at one of `offsets` or by default anywhere."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 2, 4))):
        offset = rng.choice(offsets) % len(data) if offsets else rng.randrange(len(data))
        varint_stop = next((i + 1 for i in range(offset, len(data)) if data[i] < 0x80), len(data))
        copy_start = rng.randrange(len(data))
        match rng.randrange(12):
            case 0 | 1 | 2:
                data[offset] ^= 1 << rng.randrange(8)
            case 3 | 4:
                data[offset] = rng.choice(EDGE_BYTES)
            case 5 | 6:
                data[offset] = (data[offset] + rng.choice((-4, -2, -1, 1, 2, 4))) % 256
            case 7 | 8:
                data[offset:varint_stop] = encode_zigzag_varint(rng.choice(EDGE_NUMBERS))
            case 9:
                data[offset : offset + 4] = (rng.choice(EDGE_NUMBERS) % 2**32).to_bytes(4, "little")
            case 10:
                replacement = data[copy_start : copy_start + rng.randrange(1, 16)]
                data[offset : offset + rng.randrange(16)] = replacement
            case 11:
                data[offset : offset + rng.randrange(8)] = rng.randbytes(rng.randrange(1, 8))
    return bytes(data)


def iter_json_entries(value):
    """Yield the container and the key or index of every value nested in the JSON `value`."""
    for key in value.keys() if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iter_json_entries(value[key])


def copy_json(value):
    return json.loads(json.dumps(value))


def corrupt_json(document, rng, donor_document):
    """Mutate one entry of `document` in place, possibly with a value from `donor_document`."""
    container, key = rng.choice(list(iter_json_entries(document)))
    value = container[key]
    match rng.randrange(8):
        case 0:
            del container[key]
        case 1 if isinstance(container, list):
            container.insert(key, copy_json(value))
        case 2 | 3:  # another scaler's value for the same key is likely to pass validation
            donor_values = [
                donor_container[key]
                for donor_container, donor_key in iter_json_entries(donor_document)
                if donor_key == key
            ]
            container[key] = copy_json(rng.choice(donor_values or [[value]]))
        case 4 if isinstance(value, str) and value:
            container[key] = mutate_bytes(value.encode(errors="replace"), rng).decode("latin-1")
        case _:
            container[key] = copy_json(rng.choice(EDGE_VALUES))


def corrupt_group_table(encoded_table, rng):
    """Replace a number in a compressed table of groups, which byte mutations would not reach."""
    table = np.frombuffer(cramjam.zstd.decompress(base64.b64decode(encoded_table))).copy()
    table[rng.randrange(len(table))] = rng.choice((0, -1, 1e308, 5e-324, np.inf, -np.inf, np.nan))
    return base64.b64encode(cramjam.zstd.compress(table.tobytes())).decode()


def add_checksum(document):
    """Encode a scaler file with a valid checksum, so that mutations reach the later checks."""
    canonical = json.dumps(document, sort_keys=True, separators=(",", ":"))
    checksum = hashlib.sha256(canonical.encode()).hexdigest()[:16]
    return json.dumps(document | {"checksum": checksum}).encode()


# Valid inputs


def build_columns():
    """Return columns of many types by name. "rag" is a ragged list, and "box" is a struct."""
    rng = np.random.default_rng(0)
    small_integers = rng.integers(0, 5, ROW_COUNT)
    is_null = rng.random(ROW_COUNT) < 0.2
    decimals = [Decimal(int(number)) / 4 for number in small_integers]
    ragged_lists = [[1, None, 2, 1.5][:length] for length in small_integers]
    return {
        "f64": pa.array(rng.normal(size=ROW_COUNT), mask=is_null),
        "f32": pa.array(small_integers / 4, pa.float32()),
        "i64": pa.array(np.sort(small_integers), mask=is_null),
        "u32": pa.array(rng.integers(0, 2**32, ROW_COUNT), pa.uint32()),
        "dec": pa.array(decimals, pa.decimal128(20, 2), mask=is_null),
        "key": pa.array(["abc"[number % 3] for number in small_integers]),
        "vec": pa.array(rng.normal(size=(ROW_COUNT, 2)).tolist()),
        "rag": pa.array(ragged_lists, mask=is_null),
        "box": pa.array([{"x": int(number)} for number in small_integers], mask=is_null),
    }


PAGE_V1 = {"data_page_version": "1.0"}
WITH_INDEXES = {"write_page_index": True, "sorting_columns": [pq.SortingColumn(0)]}
SEED_FILE_CASES = [  # column names, write options, fit options
    ("f64 i64", {}, {}),
    ("f64 i64", PAGE_V1, {"dtype": "float32"}),
    ("f32 u32", {"use_dictionary": False, "row_group_size": 30}, {}),
    ("f64 dec", PAGE_V1 | {"use_dictionary": False}, {}),
    ("dec key", {"store_schema": True}, {"method": "minmax"}),
    ("i64 key", WITH_INDEXES | {"bloom_filter_options": {"key": {"ndv": 4}}}, {}),
    ("key f32", WITH_INDEXES | PAGE_V1 | {"row_group_size": 30}, {}),
    ("f64 u32", {"dictionary_pagesize_limit": 64, "write_page_checksum": True}, {}),
    ("box vec", {}, {"columns": ["box.x"]}),
    ("vec f32", WITH_INDEXES, {"columns": ["vec", "f32"]}),
    ("i64 key", PAGE_V1, {"by": "key", "on_unseen": "global"}),
    ("box f32 key", {}, {"columns": ["box.x", "f32"], "by": "key", "on_unseen": "global"}),
    ("i64 f32", {}, {"missing_values": 1}),
    ("i64 f64 box", PAGE_V1, {"columns": ["i64", "f64", "box.x"], "method": "fill(0) | max"}),
    ("i64 f32", {"use_dictionary": False}, {"missing_values": 1, "dtype": "float16"}),
    ("i64 f64 key", {}, {"method": "fill(mean) | max", "by": "key", "on_unseen": "global"}),
    ("rag", PAGE_V1, {"columns": "rag", "method": "l1", "missing_values": 2}),
    ("rag", {"use_dictionary": False}, {"columns": "rag", "method": "fill(1) | l2"}),
    ("vec", PAGE_V1 | {"use_dictionary": False}, {"columns": "vec"}),
    ("i64", {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}, {}),
    ("f64", {"compression": "snappy"}, {}),
    ("f32 key vec", {"compression": "snappy", "store_schema": True, "row_group_size": 16}, {}),
    ("f32 dec box", {"write_statistics": False}, {"columns": "f32"}),
    *(("i64", {"compression": codec}, {}) for codec in ("snappy", "zstd", "lz4")),
    *(("f32", PAGE_V1 | {"compression": codec}, {}) for codec in ("snappy", "gzip", "brotli")),
]
COMPRESSIONS = [None, None, "snappy", "none"]
SEED_SCALER_OPTIONS = [
    {"columns": ["f64", "dec"]},
    {"columns": "f32", "method": "minmax", "feature_range": (-1, 1), "clip": True},
    {"columns": "i64", "method": "robust", "missing_values": 1, "winsorize": (0.1, 0.9)},
    {"columns": "f64", "method": "quantile", "n_quantiles": 4, "output_distribution": "normal"},
    {"columns": "f64", "method": "power"},
    {"columns": "vec", "method": "l2"},
    {"columns": "vec", "method": "quantile", "n_quantiles": 3},
    {"columns": ["vec", "box.x"], "by": "key"},
    {"columns": "u32", "by": ["key", "i64"], "on_unseen": "global", "weights": "f32"},
]


class SeedFile:
    """A valid Parquet file of `table` in memory, and a scaler that is fitted to it."""

    def __init__(self, table, write_options, fit_options):
        stream = pa.BufferOutputStream()
        default_options = {"compression": "none", "store_schema": False, "write_batch_size": 16}
        pq.write_table(table, stream, max_rows_per_page=32, **default_options | write_options)
        self.data = stream.getvalue().to_pybytes()
        self.footer = Footer(MemoryReader(pa.py_buffer(self.data)))
        self.fit_options = fit_options
        self.scaler = ss.fit(table, **fit_options)

    @cached_property
    def header_offsets(self):
        """The offsets of all page header bytes, and of the levels and run lengths after them."""
        thrift = ThriftBuffer(self.data)
        layout = StructLayout(compressed_page_size=(3, I32))
        chunk_stops = self.footer.chunk_offsets + self.footer.chunk_sizes
        offsets = []
        for offset, stop in zip(self.footer.chunk_offsets.flat, chunk_stops.flat, strict=True):
            while offset < stop:
                (header,) = thrift.read_structs(layout, np.array([offset]))
                payload_offset = header["source"]["stop"]
                offsets += range(offset, payload_offset + 12)
                offset = payload_offset + header["compressed_page_size"]
        return offsets


# Targets


class Fuzzer:
    """Each of `targets` creates one corrupt input in `directory`, and calls the public API."""

    def __init__(self, directory):
        self.input_path = Path(directory, "in.parquet")
        self.output_path = Path(directory, "out.parquet")
        self.scaler_path = Path(directory, "scaler.json")
        self.table = pa.table(build_columns())
        self.files = [
            SeedFile(self.table.select(names.split()), write_options, fit_options)
            for names, write_options, fit_options in SEED_FILE_CASES
        ]
        self.scalers = [
            self._serialize_scaler(ss.fit(self.table, **options)) for options in SEED_SCALER_OPTIONS
        ]
        frequency_by_target = {
            self.fuzz_footer: 7,
            self.fuzz_fit_pages: 4,
            self.fuzz_rewritten_pages: 4,
            self.fuzz_scaler_json: 4,
            self.fuzz_scaler_bytes: 1,
        }
        self.targets = list(Counter(frequency_by_target).elements())

    def validate_seeds(self):
        """Check that the unmodified inputs are accepted. This also compiles the kernels."""
        for file in self.files:
            self._fit_file(file, file.data)
            self._transform_file(file, file.data, "zstd")
        for data in self.scalers:
            for operation in self._list_operations(self._load_scaler(data)):
                with suppress(ss.StreamscaleError):  # not every scaler supports every operation
                    operation()

    def fuzz_footer(self, rng):
        file = rng.choice(self.files)
        body = file.data[: file.footer.offset]
        footer = file.data[file.footer.offset : -8]
        if rng.random() < 0.02:
            data = body + mutate_bytes(append_footer_trailer(footer), rng, offsets=range(-8, 0))
        else:
            data = body + append_footer_trailer(mutate_bytes(footer, rng))
        if rng.random() < 0.3:
            assert self._fit_file(file, data).rows == ROW_COUNT
        else:
            self._transform_file(file, data, rng.choice(COMPRESSIONS))
            assert len(pq.ParquetFile(self.output_path).read(use_threads=False)) == ROW_COUNT

    def fuzz_fit_pages(self, rng):
        self._fit_file(*self._corrupt_pages(rng))

    def fuzz_rewritten_pages(self, rng):
        with override_tuning(rewrite_task_bytes=rng.choice((64, 1 << 20))):
            self._transform_file(*self._corrupt_pages(rng), rng.choice(COMPRESSIONS))

    def fuzz_scaler_json(self, rng):
        document = json.loads(rng.choice(self.scalers))
        donor_document = json.loads(rng.choice(self.scalers))
        del document["checksum"]
        column = rng.choice(document["columns"])
        if column["groups"] and rng.random() < 0.2:
            column["groups"] = corrupt_group_table(column["groups"], rng)
        else:
            for _ in range(rng.choice((1, 1, 2, 3))):
                corrupt_json(document, rng, donor_document)
        scaler = self._load_scaler(add_checksum(document))
        operation = rng.choice(self._list_operations(scaler))
        operation()

    def fuzz_scaler_bytes(self, rng):
        self._load_scaler(mutate_bytes(rng.choice(self.scalers), rng))

    def _corrupt_pages(self, rng):
        """Return a random seed file, and its bytes with mutations before the footer."""
        file = rng.choice(self.files)
        body_size = file.footer.offset  # the body includes page indexes and Bloom filters
        body = mutate_bytes(file.data[:body_size], rng, rng.choice((file.header_offsets, None)))
        return file, body[:body_size].ljust(body_size, b"\0") + file.data[body_size:]

    def _fit_file(self, file, data):
        """Fit a Parquet file with the content `data`, using the options of the seed `file`."""
        self.input_path.write_bytes(data)
        return ss.fit(self.input_path, on_inf="skip", threads=1, **file.fit_options)

    def _transform_file(self, file, data, compression):
        """Transform a Parquet file with the content `data`, using the scaler of the seed `file`."""
        self.input_path.write_bytes(data)
        self.output_path.unlink(missing_ok=True)
        file.scaler.transform_files(
            self.input_path, self.output_path, compression=compression, threads=1
        )

    def _serialize_scaler(self, scaler):
        self.scaler_path.unlink(missing_ok=True)
        scaler.save(self.scaler_path)
        return self.scaler_path.read_bytes()

    def _load_scaler(self, data):
        self.scaler_path.write_bytes(data)
        return ss.load(self.scaler_path)

    def _list_operations(self, scaler):
        """Return functions that together exercise every part of a loaded `scaler`."""
        return [
            lambda: scaler.transform(self.table, threads=1),
            lambda: scaler.transform(dict.fromkeys(scaler.columns, 1.0) | {"key": "a", "i64": 1}),
            lambda: scaler.inverse_transform(self.table, dtype="original", threads=1),
            lambda: self._serialize_scaler(ss.merge(scaler, scaler)),
            lambda: (repr(scaler), scaler.stats, self._serialize_scaler(scaler)),
        ]


if __name__ == "__main__":
    os.environ["NUMBA_BOUNDSCHECK"] = "1"  # inherited by the worker, which runs the kernels
    with TemporaryDirectory(dir=MEMORY_DIRECTORY) as temporary_directory:
        sys.exit(main(Fuzzer, temporary_directory, *map(int, sys.argv[1:])))
