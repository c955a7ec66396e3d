"""A scan yields each value of each selected row once, however the file is encoded and split."""

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamscale as ss
from streamscale.columnar.row_selection import RowRules
from streamscale.kernels.blocks import REPEATED, WEIGHTED
from streamscale.model.plan import RAGGED, SCALAR, VECTOR, Plan
from streamscale.parquet.arrow_reader import ArrowReader
from streamscale.sources.parquet.source import ParquetSource
from streamscale.sources.source import Scan
from streamscale.storage.location import Location
from streamscale.tuning import override_tuning
from tests.support import ROOT

SCALAR_NAMES = ("repeated", "unique_floats", "half", "long", "struct.x", "absent_scalar")
VECTOR_NAMES = ("fixed_list", "large_list", "absent_vector")
FIXED_WIDTH_PLANS = [
    *(Plan(name, "float64", SCALAR) for name in SCALAR_NAMES),
    *(Plan(name, "float64", VECTOR, 3) for name in VECTOR_NAMES),
]
ALL_PLANS = [*FIXED_WIDTH_PLANS, Plan("ragged", "float64", RAGGED)]
PREDICATE_BY_WHERE = {
    "repeated > 1": lambda row: row["repeated"] is not None and row["repeated"] > 1,
    "flag": lambda row: row["flag"],
    "key = 'k1' OR long < 0": lambda row: row["key"] == "k1" or row["long"] < 0,
    "key IS NULL": lambda row: row["key"] is None,
    "row_index >= 100": lambda row: row["row_index"] >= 100,
}
TINY_THRESHOLDS = {
    "page_batch_bytes": 256,
    "row_range_bytes": 700,
    "decode_step_bytes": 2000,
    "row_range_rows": 150,
    "min_chunk_split_values": 1,
}


def make_table(row_count, null_fraction, rng):
    def add_nulls(values, arrow_type=None):
        values = [None if rng.random() < null_fraction else value for value in values]
        return pa.array(values, arrow_type)

    def make_lists(lengths):
        return [add_nulls(rng.integers(0, 50, length) / 4).to_pylist() for length in lengths]

    keys = [f"k{number}" for number in rng.integers(3, size=row_count)]
    return pa.table(
        {
            "repeated": add_nulls(np.sort(rng.integers(0, 4, row_count)).tolist(), pa.int32()),
            "unique_floats": add_nulls(rng.normal(size=row_count)),
            "half": pa.array(rng.normal(size=row_count).astype(np.float16)),
            "long": rng.integers(-(2**63), 2**63, row_count) >> rng.integers(64),
            "struct": add_nulls({"x": x} for x in rng.integers(9, size=row_count) / 2),
            "fixed_list": add_nulls(make_lists([3] * row_count), pa.list_(pa.float32(), 3)),
            "large_list": add_nulls(make_lists([3] * row_count), pa.large_list(pa.float64())),
            "ragged": add_nulls(make_lists(rng.integers(0, 20, row_count)), pa.list_(pa.float64())),
            "key": add_nulls(keys, pa.string()),
            "flag": add_nulls((rng.random(row_count) < 0.7).tolist(), pa.bool_()),
            "weight": rng.integers(0, 4, row_count) / 2,
            "row_index": np.arange(row_count),
        }
    )


@st.composite
def draw_writer(draw):
    """Draw a function that writes a table to a path, with some library, codec and encodings."""
    options = {
        "compression": draw(st.sampled_from(["snappy", "zstd"])),
        "row_group_size": draw(st.sampled_from([70, 10**6])),
    }
    if draw(st.integers(0, 4)) == 0:
        options["data_page_size"] = 300
        return lambda table, path: pl.DataFrame(table).write_parquet(path, **options)
    dense_encodings = {
        **dict.fromkeys(["repeated", "long", "row_index"], "DELTA_BINARY_PACKED"),
        **dict.fromkeys(["unique_floats", "half", "fixed_list.list.element"], "BYTE_STREAM_SPLIT"),
    }
    encoding_options = [
        {},
        {"dictionary_pagesize_limit": 200},
        {"use_dictionary": False},
        {"use_dictionary": False, "column_encoding": dense_encodings},
    ]
    options |= draw(st.sampled_from(encoding_options))
    options["data_page_version"] = draw(st.sampled_from(["1.0", "2.0"]))
    options["data_page_size"] = draw(st.sampled_from([64, 500, 1 << 20]))
    options["write_batch_size"] = 13
    return lambda table, path: pq.write_table(table, path, **options)


def open_source(path):
    return ParquetSource.from_location(Location.parse(path))


def get_group_id(key):
    """Return 1 for a null key, and 2, 3 or 4 for "k0", "k1" or "k2"."""
    return 1 if key is None else int(key[1:]) + 2


def resolve_group_ids(groups):
    return np.array([get_group_id(key) for key in groups.keys[0].to_pylist()], int)


def list_row_values(row, plan):
    """Return the values that `row`, a dict, has for `plan`, with None for each missing one."""
    value = (row["struct"] or {}).get("x") if plan.name == "struct.x" else row.get(plan.name)
    if plan.shape == SCALAR:
        return [value]
    if value is None:
        return [None] * plan.width if plan.shape == VECTOR else []
    return value


def count_expected_values(table, plans, where, by, weights):
    """Return the selected row count, and a count of each (column, stat index, value, weight)."""
    rows = table.to_pylist()
    if where is not None:
        rows = [row for row in rows if PREDICATE_BY_WHERE[where](row)]
    if weights:
        rows = [row for row in rows if row[weights]]
    counts = Counter()
    for row in rows:
        group_id = get_group_id(row["key"]) if by else 0
        weight = row[weights] if weights else 1
        for column, plan in enumerate(plans):
            for position, value in enumerate(list_row_values(row, plan)):
                stat_index = group_id * plan.width + (position if plan.shape == VECTOR else 0)
                counts[column, stat_index, None if value is None else float(value), weight] += 1
    return len(rows), counts


def count_scanned_values(path, plans, rules, split_bytes):
    """Scan `path` in splits of `split_bytes`, and return what `count_expected_values` does."""
    source = open_source(path)
    resolver = resolve_group_ids if rules.by else None
    total_row_count = 0
    counts = Counter()
    for split in source.plan_splits(len(plans), split_bytes):
        for row_count, blocks in source.iter_blocks(Scan(plans, rules), split, resolver):
            total_row_count += row_count
            for start, stop, column, stat_index, run_type, null_count in blocks.runs.tolist():
                counts[column, stat_index, None, 1] += null_count
                for index, value in enumerate(blocks.values[start:stop].tolist(), start):
                    weight = blocks.weights[index] if run_type == WEIGHTED else 1
                    repeats = int(blocks.weights[index]) if run_type == REPEATED else 1
                    counts[column, stat_index, replace_nan_with_none(value), weight] += repeats
    return total_row_count, +counts


def replace_nan_with_none(value):
    return None if value != value else value


@given(
    seed=st.integers(0, 2**32),
    row_count=st.sampled_from([1, 40, 400]),
    null_fraction=st.sampled_from([0, 0.1, 0.9]),
    write_table=draw_writer(),
    where=st.sampled_from([None, None, None, *PREDICATE_BY_WHERE]),
    by=st.sampled_from([(), (), ("key",)]),
    weights=st.sampled_from([None, None, "weight"]),
    split_bytes=st.sampled_from([500, 4000, 1 << 30]),
    tuning=st.sampled_from([{}, TINY_THRESHOLDS]),
)
def test_page_kernels_yield_every_selected_value_once(
    seed, row_count, null_fraction, write_table, where, by, weights, split_bytes, tuning
):
    table = make_table(row_count, null_fraction, np.random.default_rng(seed))
    plans = FIXED_WIDTH_PLANS if by or weights else ALL_PLANS
    with (
        tempfile.TemporaryDirectory() as directory,
        override_tuning(**tuning),
        mock.patch.object(ArrowReader, "iter_batches", side_effect=AssertionError("used pyarrow")),
    ):
        path = Path(directory, "in.parquet")
        write_table(table, path)
        actual = count_scanned_values(path, plans, RowRules(by, where, weights), split_bytes)
    assert actual == count_expected_values(table, plans, where, by, weights)


@pytest.mark.parametrize("split_bytes", [300, 1 << 30])
def test_unsupported_encoding_falls_back_to_pyarrow(write, split_bytes):
    table = make_table(200, 0.1, np.random.default_rng(0))
    path = write(table, use_dictionary=False, column_encoding={"key": "DELTA_BYTE_ARRAY"})
    where = "repeated > 1"
    actual = count_scanned_values(path, FIXED_WIDTH_PLANS, RowRules(("key",), where), split_bytes)
    assert actual == count_expected_values(table, FIXED_WIDTH_PLANS, where, ("key",), None)


def test_partition_filter_skips_pages_of_excluded_file(write, tmp_path):
    write({"x": [1.0, 3.0]}, "dataset/part=a/0.parquet")
    corrupt_path = write({"x": [100.0, 300.0]}, "dataset/part=b/0.parquet")
    corrupt_path.write_bytes(b"PAR1" + bytes(30) + corrupt_path.read_bytes()[34:])
    scaler = ss.fit(tmp_path / "dataset", where="part = 'a'")
    assert scaler.transform({"x": 3.0}) == {"x": 1.0}


def test_every_float16_is_decoded_exactly(write):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    plans = [Plan("x", "float16", SCALAR)]
    _, counts = count_scanned_values(write({"x": values}), plans, RowRules(), 1 << 30)
    assert counts == Counter((0, 0, replace_nan_with_none(value), 1) for value in values.tolist())


def test_incompressible_snappy_dictionary_is_carried_across_page_ranges(write, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.choice(rng.normal(size=5000), 3_000_000)
    ss.scale(write({"x": x}, row_group_size=len(x)), tmp_path / "out.parquet")
    actual = pq.read_table(tmp_path / "out.parquet")["x"].to_numpy()
    np.testing.assert_allclose(actual, (x - x.mean()) / x.std(), atol=1e-12)


def test_short_row_fuzzer_run_finds_no_fault():
    command = [sys.executable, "-m", "tests.fuzz_rows", "1000"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    for target in ("fuzz_fit_pages", "fuzz_batches"):
        assert f" {target} accepted" in process.stdout
        assert f" {target} rejected" in process.stdout


def make_mostly_null_vectors(row_count, arrow_type):
    """Return lists in which every 1000th row has 768 items, and the other rows are null."""
    is_valid = np.arange(row_count) % 1000 == 0
    offsets = np.r_[0, np.cumsum(768 * is_valid)]
    items = np.ones(768 * is_valid.sum())
    return pa.LargeListArray.from_arrays(offsets, items, mask=pa.array(~is_valid)).cast(arrow_type)


@pytest.mark.parametrize("where", [None, "x >= 0"])
@pytest.mark.parametrize("arrow_type", [None, pa.list_(pa.float32()), pa.list_(pa.float32(), 768)])
def test_null_or_absent_vectors_keep_blocks_small(write, arrow_type, where):
    table = {"x": np.arange(20_000)}
    if arrow_type is not None:
        table["v"] = make_mostly_null_vectors(20_000, arrow_type)
    source = open_source(write(table))
    scan = Scan([Plan("v", "float32", VECTOR, 768)], RowRules(where=where))
    (split,) = source.plan_splits(1, 1 << 30)
    for iter_blocks in (source.iter_blocks, source.iter_row_blocks):  # the second uses pyarrow
        assert max(len(blocks.values) for _, blocks in iter_blocks(scan, split, None)) <= 1 << 20
    assert max(batch.nbytes for batch in source.iter_batches(None, None, 1)) < 16 << 20


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_long_strings_keep_batches_small(write, use_dictionary):
    strings = pa.array(["a" * 5000, "b" * 5000]).take(np.arange(8000) % 2)
    path = write({"t": strings, "x": np.arange(8000)}, use_dictionary=use_dictionary)
    batches = open_source(path).iter_batches(None, None, 1)
    assert max(batch.nbytes for batch in batches) < 20 << 20
    with mock.patch.object(
        RowRules, "evaluate_filter", autospec=True, side_effect=RowRules.evaluate_filter
    ) as evaluate_filter:
        assert ss.fit(path, where="t > 'b' AND x < 6000").rows == 3000
    assert max(call.args[1].nbytes for call in evaluate_filter.call_args_list) < 10 << 20
