"""One table, split into files at random, gives the results of the unsplit table.

Files differ in layout, number types and column order, and omit the columns that are all null.
"""

import os
import shutil
from dataclasses import dataclass
from urllib.parse import quote

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import streamscale as ss

SEEDS = range(int(os.environ.get("STREAMSCALE_EXAMPLES", 60)) // 6)
KEY_SETS = [["1.1", "1.10", "2"], ["north", "NA", "south"], ["01", "1", "2"], ["7", "8", "9"]]
FEATURES = ["amount", "count", "rebate"]
ROWS_PER_BLOCK = 6


def draw_table(random):
    """Return blocks of rows, within which a column may be all null or all whole numbers."""
    blocks = []
    keys = KEY_SETS[random.integers(len(KEY_SETS))]
    for block_index in range(random.integers(3, 7)):
        is_complete = block_index == 0
        block = {
            "row_id": block_index * ROWS_PER_BLOCK + np.arange(ROWS_PER_BLOCK),
            "key": np.resize(keys, ROWS_PER_BLOCK),
            "amount": random.normal(500, 300, ROWS_PER_BLOCK).round(random.choice([0, 2])),
            "count": random.integers(2, random.choice([100, 10**10]), ROWS_PER_BLOCK),
            "rebate": random.uniform(0, 9, ROWS_PER_BLOCK).round(2),
            "grade": random.uniform(1, 9, ROWS_PER_BLOCK).round(random.choice([0, 1])),
            "zip": [f"{code:05}" for code in random.integers(1, 3, ROWS_PER_BLOCK) * 7000],
        }
        null_names = [name for name in ("rebate", "grade", "zip") if random.random() < 0.3]
        frame = pl.DataFrame(block)
        if is_complete:
            frame = frame.with_columns(zip=pl.lit("00123"))
        else:
            frame = frame.with_columns(
                pl.lit(None, frame[name].dtype).alias(name) for name in null_names
            )
        blocks.append(frame)
    random.shuffle(blocks)
    return blocks


def vary_columns(frame, random):
    """Return the same values in other types and another order, without some null columns."""
    columns = []
    for column in frame:
        if column.null_count() == len(column):
            if random.random() < 0.5:
                columns.append(pl.Series(column.name, [None] * len(column)))
            continue
        if column.dtype.is_numeric() and random.random() < 0.7:
            narrowed = column.cast(pl.Int32, strict=False)
            if narrowed.cast(column.dtype).equals(column):
                column = narrowed
        columns.append(column)
    if random.random() < 0.4:
        random.shuffle(columns)
    return pl.DataFrame(columns)


def append_parquet(directory, index, frame, random):
    pq.write_table(
        vary_columns(frame, random).to_arrow(),
        directory / f"{index}.parquet",
        use_dictionary=random.random() < 0.5,
        row_group_size=random.integers(2, 8),
    )


def append_partitions(directory, index, frame, random):
    for (key,), rows in frame.partition_by("key", as_dict=True, include_key=False).items():
        partition = directory / f"key={quote(key)}"
        partition.mkdir(exist_ok=True)
        append_parquet(partition, index, rows, random)


def append_csv(directory, index, frame, random):
    text = vary_columns(frame, random).write_csv(
        separator=str(random.choice([",", ";", "\t"])),
        line_terminator=str(random.choice(["\n", "\r\n"])),
    )
    title = random.choice(["", "Export of the day\n\n"])
    encoding = random.choice(["utf-8", "utf-8-sig"])
    (directory / f"{index}.csv").write_bytes(f"{title}{text}".encode(encoding))


def append_delta(directory, index, frame, random):
    deltalake = pytest.importorskip("deltalake")
    present = [column for column in frame if column.null_count() < len(column)]
    table = pl.DataFrame(present).to_arrow()
    deltalake.write_deltalake(
        directory, table, mode="append", schema_mode="merge", partition_by=["key"]
    )


WRITERS = {
    "parquet": append_parquet,
    "partitions": append_partitions,
    "csv": append_csv,
    "delta": append_delta,
}


@dataclass
class Reference:
    """The unsplit table, and its features as NumPy scales them."""

    table: pl.DataFrame
    by: str | None
    fills: bool

    @property
    def options(self):
        method = "fill(0) | standard" if self.fills else "standard"
        return {"method": method, "by": self.by, "exclude": ["grade", "zip", "key"]}

    def compute_features(self):
        values = self.table.select(FEATURES).to_numpy().astype(float)
        if self.fills:
            values = np.nan_to_num(values)
        groups = self.table[self.by].to_numpy() if self.by else np.zeros(len(values))
        for group in np.unique(groups):
            rows = values[groups == group]
            values[groups == group] = (rows - np.nanmean(rows, axis=0)) / np.nanstd(rows, axis=0)
        return values

    def assert_matches(self, frame):
        frame = frame.sort("row_id")
        assert_allclose(frame.select(FEATURES).to_numpy(), self.compute_features(), atol=1e-9)
        for name in ("row_id", "grade", "zip"):
            assert frame[name].to_list() == self.table[name].to_list()


def read_outputs(directory):
    tables = [pq.ParquetFile(path).read() for path in directory.rglob("*.parquet")]
    assert all(table.schema.equals(tables[0].schema) for table in tables)
    return pl.DataFrame(pa.concat_tables(tables))


def read_batches(scaler, source):
    frames = []
    for features, extra in scaler.batches(source, 7, extra=["row_id", "grade"], columns=FEATURES):
        frames.append(pl.DataFrame(features, FEATURES).with_columns(**extra))
    return pl.concat(frames).sort("row_id")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("file_format", WRITERS)
def test_split_dataset_agrees_with_unsplit_table(file_format, seed, tmp_path):
    random = np.random.default_rng(seed)
    blocks = draw_table(random)
    by = "key" if random.random() < 0.6 else None
    reference = Reference(pl.concat(blocks).sort("row_id"), by, fills=random.random() < 0.5)
    source = tmp_path / "source"
    source.mkdir()
    snapshots = []
    for index, block in enumerate(blocks):
        WRITERS[file_format](source, index, block, random)
        snapshots.append(shutil.copytree(source, tmp_path / f"snapshot{index}"))

    scaler = ss.scale(source, tmp_path / "full", **reference.options)
    full_result = read_outputs(tmp_path / "full")
    reference.assert_matches(full_result)
    loaded = ss.load(tmp_path / "full.scaler.json")
    reference.assert_matches(loaded.scan(source).collect())
    batches = read_batches(loaded, source)
    assert_allclose(batches.select(FEATURES).to_numpy(), reference.compute_features(), atol=1e-9)
    assert batches["grade"].fill_nan(None).to_list() == reference.table["grade"].to_list()

    # The dataset grows one block at a time, from the first snapshot that has every column.
    growing = tmp_path / "growing"
    updated = None
    for block_count, snapshot in enumerate(snapshots, 1):
        for path in snapshot.rglob("*.*"):
            target = growing / path.relative_to(snapshot)
            if path.is_file() and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target)
        rows = pl.concat(blocks[:block_count])
        if any(column.null_count() == len(column) for column in rows):
            continue
        loaded.transform_files(growing, tmp_path / "incremental", incremental=True)
        if updated is None:
            updated = ss.fit(growing, **reference.options)
        else:
            updated = updated.update(growing, incremental=True)

    incremental_result = read_outputs(tmp_path / "incremental")
    assert incremental_result.sort("row_id").equals(full_result.sort("row_id"))
    assert updated.rows == scaler.rows
    reference.assert_matches(updated.scan(source).collect())
