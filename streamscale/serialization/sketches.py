"""The `sketches` entry of a scaler file."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cramjam
import numpy as np

from streamscale.accumulators import sketches
from streamscale.accumulators.moments import concatenate_tables
from streamscale.accumulators.sketches import FileRanges
from streamscale.model.array_types import Records
from streamscale.model.model import Column

_MAX_BIN_COUNT = 1024
_INVALID_MESSAGE = "the entry 'sketches' is invalid"


def encode_sketches(columns: Sequence[Column]) -> dict[str, Any]:
    """Return the entry for the sketches of `columns`."""
    tables = [column.sketch for column in columns if column.sketch is not None]
    if not tables:
        return {"encoding": "histogram", "size": 0, "table": ""}
    compressed = cramjam.zstd.compress(b"".join(table.tobytes() for table in tables), level=1)
    return {
        "encoding": "histogram",
        "size": tables[0]["edges"].shape[-1],
        "table": base64.b64encode(compressed).decode(),
    }


def decode_sketches(columns: Sequence[Column], entry: dict[str, Any]) -> tuple[Column, ...]:
    """Return `columns` with the sketches in `entry`. Raise ValueError if it is invalid."""
    if not entry["size"]:
        return tuple(columns)
    moments = concatenate_tables(column.moments[0] for column in columns)
    _require_valid(
        1 < entry["size"] <= _MAX_BIN_COUNT and len(moments) <= sketches.MAX_SKETCH_COUNT
    )
    data = base64.b64decode(entry["table"], validate=True)
    if entry["encoding"] == "quantiles":
        table = _convert_quantiles(data, entry["size"], moments)
    else:
        _require_valid(entry["encoding"] == "histogram")
        table = _decode_histograms(data, entry["size"], len(moments))

    attached = []
    start = 0
    for column in columns:
        stop = start + column.plan.width
        attached.append(replace(column, sketch=table[start:stop]))
        start = stop
    return tuple(attached)


def _decode_histograms(data: bytes, bin_count: int, sketch_count: int) -> Records:
    table = np.zeros(sketch_count, sketches.get_sketch_dtype(bin_count))
    try:
        byte_count = cramjam.zstd.decompress_into(data, table.view(np.uint8))
    except cramjam.DecompressionError as error:
        raise ValueError(_INVALID_MESSAGE) from error
    _require_valid(byte_count == table.nbytes)
    _validate_counts(table)
    _require_valid(np.isfinite(table["edges"]).all())
    for field in ("fractions", "min_fractions", "max_fractions", "extreme_fractions"):
        _require_valid(((table[field] >= 0) & (table[field] <= 1)).all())
    return table


def _convert_quantiles(data: bytes, knot_count: int, moments: Records) -> Records:
    """Convert the quantiles of a version 2 file, which are training values, to histograms."""
    statistic_shape = (len(sketches.FILE_STATISTICS),)
    dtype = np.dtype(
        [
            ("knots", "<f8", (knot_count,)),
            ("sample_size", "<f8"),
            ("file_count", "<f8"),
            ("file_low", "<f8", statistic_shape),
            ("file_high", "<f8", statistic_shape),
            # Between the fraction of values below each knot and the fraction up to it.
            ("fractions", "<f4", (knot_count,)),
        ]
    )
    _require_valid(len(data) == len(moments) * dtype.itemsize)
    records = np.frombuffer(data, dtype)
    _validate_counts(records)
    _require_valid(np.isfinite(records["knots"]).all())
    _require_valid((records["knots"][:, 1:] >= records["knots"][:, :-1]).all())
    _require_valid(((records["fractions"] >= 0) & (records["fractions"] <= 1)).all())

    file_ranges = FileRanges(records["file_count"], records["file_low"], records["file_high"])
    bin_count = sketches.choose_bin_count(len(records))
    table = np.zeros(len(records), sketches.get_sketch_dtype(bin_count))
    for index, record in enumerate(records):
        rows = slice(index, index + 1)
        knots = record["knots"]
        fractions = record["fractions"]
        sample_size = round(record["sample_size"])
        probabilities = (np.arange(sample_size) + 0.5) / max(sample_size, 1)
        midpoints = (fractions[:-1] + fractions[1:]) / 2
        sample = knots[np.searchsorted(midpoints, probabilities)]
        row_ranges = file_ranges.select(rows)
        table[rows] = sketches.build_sketch(sample, moments[rows], row_ranges, bin_count)

        knots_below = np.searchsorted(knots, table["edges"][index], "left")
        bounds = np.concatenate([[0], fractions, [1]])
        sketches.set_fraction_bounds(table[index], bounds[knots_below], bounds[knots_below + 1])
    return table


def _validate_counts(table: Records) -> None:
    sample_sizes = table["sample_size"]
    _require_valid(((sample_sizes >= 0) & (sample_sizes <= sketches.MAX_SAMPLE_SIZE)).all())
    _require_valid(((table["file_count"] >= 0) & (table["file_count"] < np.inf)).all())


def _require_valid(condition: object) -> None:
    if not condition:
        raise ValueError(_INVALID_MESSAGE)
