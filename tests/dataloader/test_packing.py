"""Shuffling dictionary-encoded files, whose rows pass through the shuffle as bit-packed codes."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import streamscale as ss
from streamscale.dataloader import packing
from streamscale.storage import system_calls

FILE_ROW_COUNT = 3000


def make_codes(file_index):
    """Return a table whose codes need several words, and whose dictionaries differ by file."""
    rng = np.random.default_rng(file_index)
    columns = {"id": np.arange(FILE_ROW_COUNT) + file_index * FILE_ROW_COUNT}
    for index in range(24):
        values = rng.integers(file_index, 2 + file_index + index * (file_index + 1), FILE_ROW_COUNT)
        null_fraction = 1 if index == file_index else index % 3 / 10
        columns[f"x{index}"] = pa.array(values / 4, mask=rng.random(len(values)) < null_fraction)
    return pa.table(columns)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("where", [None, "id % 5 > 0"])
@pytest.mark.parametrize("has_plain_file", [False, True])
def test_shuffled_rows_match_transform(write, tmp_path, tune, dtype, where, has_plain_file):
    tables = [make_codes(index) for index in range(3)]
    for index, table in enumerate(tables):
        write(table, f"in/{index}.parquet", use_dictionary=not has_plain_file or index != 1)
    scaler = ss.fit(tmp_path / "in", exclude="id")
    tune(split_values=24 * 1500, shuffle_pool_bytes=200_000)
    options = {"label": "id", "shuffle": True, "where": where, "dtype": dtype}
    batches = scaler.batches(tmp_path / "in", 700, **options)
    features, ids = map(np.concatenate, zip(*batches, strict=True))

    scaled = scaler.transform(pa.concat_tables(tables), dtype=dtype)
    expected = np.column_stack([scaled[name].to_numpy() for name in scaler.columns])
    assert sorted(ids) == [i for i in range(len(expected)) if i % 5 or not where]
    assert_array_equal(features, expected[ids], strict=True)


@pytest.mark.parametrize("max_entry_count", [300, 1 << 20])
@pytest.mark.parametrize("uses_read_kernel", [False, True])
def test_shuffle_keeps_rows_while_dictionaries_grow(
    write, tune, monkeypatch, max_entry_count, uses_read_kernel
):
    monkeypatch.setattr(packing, "_MAX_MERGED_ENTRIES", max_entry_count)
    if not uses_read_kernel:
        monkeypatch.setattr(system_calls, "is_supported", lambda: False)
    rng = np.random.default_rng(0)
    ids = np.arange(20_000)
    # Each row group adds entries, until a row needs two words instead of one.
    columns = {f"x{i}": rng.integers(0, 2 + ids // 500) + ids // 1000 * 40.0 for i in range(8)}
    table = pa.table({"id": ids, **columns})
    path = write(table, row_group_size=1000)
    scaler = ss.fit(path, exclude="id")
    tune(split_values=8 * 1000, shuffle_pool_bytes=60_000)
    batches = scaler.batches(path, 700, label="id", shuffle=True, dtype="float64")
    features, shuffled_ids = map(np.concatenate, zip(*batches, strict=True))

    scaled = scaler.transform(table)
    expected = np.column_stack([scaled[name].to_numpy() for name in scaler.columns])
    assert_array_equal(np.sort(shuffled_ids), ids)
    assert_array_equal(features, expected[shuffled_ids], strict=True)


@pytest.mark.parametrize("pool_row_count", [700, 10_000])
def test_packed_rows_reach_every_part_of_the_epoch_equally(write, tune, pool_row_count):
    parts = np.arange(3000) // 300
    path = write({"part": parts, "zero": parts * 0})
    scaler = ss.fit(path, "max", columns=["part", "zero"])
    tune(shuffle_pool_bytes=16 * pool_row_count)
    counts = np.zeros((10, 10))
    for seed in range(20):
        [features] = scaler.batches(path, 3000, shuffle=True, shuffle_bytes=1 << 20, seed=seed)
        np.add.at(counts, (parts, np.rint(features[:, 0] * 9).astype(int)), 1)
    chi_squared = ((counts - 600) ** 2 / 600).sum()
    assert 45 < chi_squared < 130  # its mean is 81, and its standard deviation about 13
