"""A fuzzer for the kernels that decode rows: `python -m tests.fuzz_rows COUNT [FIRST]`.

It uses the harness of `tests.fuzz`. Its size thresholds are tiny, so that a small file is divided
into many row ranges, and so that an arena ends where its contents do.
"""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pyarrow as pa

import streamscale as ss
from streamscale.kernels import arena
from streamscale.tuning import override_tuning
from tests import fuzz
from tests.fuzz import PAGE_V1, ROW_COUNT, SeedFile

PLAIN = {"use_dictionary": False}
DELTA = PLAIN | {"column_encoding": "DELTA_BINARY_PACKED"}
STREAM_SPLIT = PLAIN | {"column_encoding": "BYTE_STREAM_SPLIT"}
SEED_FILES = [  # column names, write options, fit options
    ("i64 u32", DELTA, {}),
    ("i64 big", PAGE_V1 | DELTA, {"where": "big > 0"}),
    ("f64 f32 f16", STREAM_SPLIT, {}),
    ("f16 dec", PAGE_V1 | STREAM_SPLIT, {}),
    ("f64 i64 key", {}, {"by": "key", "on_unseen": "global"}),
    ("f64 key", PAGE_V1 | PLAIN, {"where": "key <> 'b'"}),
    ("i64 key", {"dictionary_pagesize_limit": 8}, {"where": "key <> 'b' OR i64 > 3"}),
    ("f32 flag", {}, {"where": "flag"}),
    ("i64 flag", PAGE_V1, {"by": "flag", "on_unseen": "global"}),
    ("i64 f32 u32", {"row_group_size": 8}, {"weights": "u32"}),
    ("f64 i64", {"compression": "snappy"}, {"where": "i64 > 1"}),
    ("vec", PAGE_V1, {"columns": "vec"}),
    ("fixed", PLAIN | {"store_schema": True}, {"columns": "fixed"}),
    ("fixed i64", PAGE_V1 | {"store_schema": True}, {"columns": "fixed", "where": "i64 > 1"}),
    ("ragged", {}, {"columns": "ragged", "method": "l2"}),
    ("ragged", PAGE_V1 | PLAIN | {"compression": "snappy"}, {"columns": "ragged", "method": "l1"}),
]


def build_columns():
    """Return the columns of `tests.fuzz`, and those that only the row kernels handle."""
    rng = np.random.default_rng(1)
    lists = [
        [None if index == 3 else index / 2 for index in range(length)]
        for length in rng.integers(0, 12, ROW_COUNT)
    ]
    return fuzz.build_columns() | {
        "big": rng.integers(-(2**63), 2**63, ROW_COUNT),
        "f16": rng.normal(size=ROW_COUNT).astype(np.float16),
        "flag": pa.array(np.arange(ROW_COUNT) % 19 > 3, mask=rng.random(ROW_COUNT) < 0.1),
        "fixed": pa.array(rng.integers(0, 9, (ROW_COUNT, 3)).tolist(), pa.list_(pa.float32(), 3)),
        "ragged": pa.array([None if len(items) == 5 else items for items in lists]),
    }


class RowFuzzer(fuzz.Fuzzer):
    def __init__(self, directory):
        self.input_path = Path(directory, "in.parquet")
        self.scalers = []
        table = pa.table(build_columns())
        self.files = [
            SeedFile(table.select(names.split()), write_options, fit_options)
            for names, write_options, fit_options in SEED_FILES
        ]
        self.targets = [self.fuzz_fit_pages, self.fuzz_fit_pages, self.fuzz_batches]
        # The fuzzer has its own process, so these overrides are never undone.
        self._overrides = ExitStack()
        self._overrides.enter_context(mock.patch.object(arena, "_POOLED_ARENA_BYTES", 0))
        self._overrides.enter_context(
            override_tuning(row_range_bytes=400, row_range_rows=19, split_values=40)
        )

    def validate_seeds(self):
        for file in self.files:
            self._fit_file(file, file.data)
            self._read_batches(file, file.data)

    def fuzz_batches(self, rng):
        self._read_batches(*self._corrupt_pages(rng))

    def _read_batches(self, file, data):
        """Read `data`, a variant of the seed `file`, through the data loader if it supports it."""
        self.input_path.write_bytes(data)
        if "ragged" in file.scaler.columns:
            ss.fit(self.input_path, threads=1, on_inf="skip", **file.fit_options)
            return
        extra = "key" if file.fit_options.get("by") == "key" else None
        where = file.fit_options.get("where")
        list(file.scaler.batches(self.input_path, 7, where=where, extra=extra, threads=1))


if __name__ == "__main__":
    os.environ["NUMBA_BOUNDSCHECK"] = "1"  # for the child process, which runs the kernels
    with TemporaryDirectory(dir=fuzz.MEMORY_DIRECTORY) as scratch_directory:
        sys.exit(fuzz.main(RowFuzzer, scratch_directory, *map(int, sys.argv[1:])))
