"""Checking that two competitors computed the same result.

Whole outputs are too slow to compare after every run. A sample holds the counts of files and
rows, and ranges of rows spread from the first to the last, which depend on the whole fit.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
from polars.testing import assert_frame_equal

from bench.programs.episodes import STATISTICS_KEY

RANGE_COUNT = 4
ROWS_PER_RANGE = 500
SAMPLED_FILE_COUNT = 50
FLOAT32_TOLERANCE = 1e-4  # the peers do float32 arithmetic on float32 columns
MIN_UNCOMPRESSED_RATIO = 0.97


@dataclass(frozen=True)
class OutputSample:
    file_count: int
    row_count: int
    rows: pl.DataFrame


def sample_output(output: Path) -> OutputSample:
    if output.suffix == ".npy":
        array = np.load(output, mmap_mode="r")
        row_step = max(1, len(array) // (RANGE_COUNT * ROWS_PER_RANGE))
        return OutputSample(1, len(array), pl.DataFrame(np.array(array[::row_step]), orient="row"))
    if output.suffix == ".json":
        return OutputSample(1, 0, read_statistics(output))
    files = list_parquet_files(output)
    file_step = max(1, len(files) // SAMPLED_FILE_COUNT)
    frame = pl.scan_parquet(files[::file_step], hive_partitioning=False)
    row_count = frame.select(pl.len()).collect().item()
    starts = np.linspace(0, max(0, row_count - ROWS_PER_RANGE), RANGE_COUNT, dtype=int).tolist()
    rows = pl.concat(frame.slice(start, ROWS_PER_RANGE).collect() for start in starts)
    return OutputSample(len(files), row_count, rows)


def list_parquet_files(output: Path) -> list[Path]:
    return sorted(output.rglob("*.parquet")) if output.is_dir() else [output]


def has_uncompressed_column(output: Path, columns: Sequence[str]) -> bool:
    """Return whether one of `columns` (by default, all) takes about the size of its raw values."""
    if output.suffix in (".npy", ".json"):
        return False
    row_group = pq.read_metadata(list_parquet_files(output)[0]).row_group(0)
    for chunk in map(row_group.column, range(row_group.num_columns)):
        if columns and chunk.path_in_schema.partition(".")[0] not in columns:
            continue
        null_count = chunk.statistics.null_count if chunk.is_stats_set else 0
        value_bytes = 4 if chunk.physical_type == "FLOAT" else 8
        raw_bytes = (chunk.num_values - null_count) * value_bytes
        if chunk.total_compressed_size > MIN_UNCOMPRESSED_RATIO * raw_bytes:
            return True
    return False


def read_statistics(path: Path) -> pl.DataFrame:
    """Return the statistics that a fit compares, from a peer's JSON or from a scaler file."""
    document = json.loads(path.read_text())
    if STATISTICS_KEY in document:
        return pl.DataFrame(document[STATISTICS_KEY], orient="row").cast(pl.Float32)
    names = ["column", "offset", "scale"]
    if all(isinstance(pair, list) for pair in document.values()):
        rows = [(name, *map(float, pair)) for name, pair in document.items()]
        return pl.DataFrame(rows, schema=names, orient="row")
    import streamscale as ss

    stats = ss.load(path).stats
    if document["options"].get("quantiles"):
        rows = stats.select("min", "max", "mean", "std", r"^q\d+$").rows()
        return pl.DataFrame(rows, orient="row").cast(pl.Float32)  # the precision of the peers
    return stats.select(names)


def describe_difference(
    expected: OutputSample, actual: OutputSample, tolerance: float
) -> str | None:
    """Return how two samples differ, or None if they agree."""
    if (expected.file_count, expected.row_count) != (actual.file_count, actual.row_count):
        return (
            f"{expected.row_count} rows in {expected.file_count} files against "
            f"{actual.row_count} in {actual.file_count}"
        )
    expected_rows = _convert_arrays_to_lists(expected.rows)
    actual_rows = _convert_arrays_to_lists(actual.rows)
    if {pl.Float32, pl.List(pl.Float32)} & set(expected_rows.dtypes):
        tolerance = max(tolerance, FLOAT32_TOLERANCE)
    try:
        assert_frame_equal(
            expected_rows, actual_rows, check_dtypes=False, rel_tol=tolerance, abs_tol=tolerance
        )
    except AssertionError as error:
        return " ".join(str(error).split())[:300]
    return None


def _convert_arrays_to_lists(frame: pl.DataFrame) -> pl.DataFrame:
    # Writers differ on whether they keep a vector's fixed length.
    return frame.with_columns(pl.selectors.array().arr.to_list())
