"""Histogram sketches: the distribution of each column position, without its training values.

A sketch is a record of `get_sketch_dtype`. It holds cumulative fractions at the rounded edges of
some bins (see `kernels/sketches.py`), and the rounded range of the per-file statistics.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Floats, Ints, Records

FILE_STATISTICS = MEAN, STD, LOG_MAGNITUDE, ZERO_FRACTION, MISSING_FRACTION = range(5)
"""The per-file statistics. LOG_MAGNITUDE is the mean base-2 logarithm of the nonzero magnitudes."""

LOG_MAGNITUDE_STEP = 1 / 16
MAX_SAMPLE_SIZE = 4096
MAX_SKETCH_COUNT = 20_000  # above this, the samples would take most of a pass's memory

_STD_SIGNIFICANT_BITS = 4
_BIN_COUNT = 48
_WIDE_BIN_COUNT = 16
_WIDE_SKETCH_COUNT = 1024

type HistogramSketch = Any
"""One record of `get_sketch_dtype`."""


@fast_dataclass
class FileRanges:
    """The range of each per-file statistic, with a row for each column position.

    Both ends are moved inward by the sampling error, so `low` exceeds `high` unless files differ.
    """

    file_count: Floats
    low: Floats
    high: Floats

    def select(self, rows: slice) -> FileRanges:
        """Return the ranges of the column positions in `rows`."""
        return FileRanges(self.file_count[rows], self.low[rows], self.high[rows])


@cache
def get_sketch_dtype(bin_count: int) -> np.dtype[Any]:
    """Return the record type. Row 0 of a table is for lower bin edges, and row 1 for upper ones."""
    table_shape = (2, bin_count)
    return np.dtype(
        [
            ("sample_size", "<f8"),
            ("file_count", "<f8"),
            ("file_low", "<f8", (len(FILE_STATISTICS),)),
            ("file_high", "<f8", (len(FILE_STATISTICS),)),
            # The fractions of values equal to the minimum and to the maximum; 0 if they are rare.
            ("extreme_fractions", "<f8", (2,)),
            ("edges", "<f8", table_shape),
            # The fraction of values below each edge, and the bounds that merging leaves on it.
            ("fractions", "<f4", table_shape),
            ("min_fractions", "<f4", table_shape),
            ("max_fractions", "<f4", table_shape),
        ]
    )


def choose_bin_count(sketch_count: int) -> int:
    """Return fewer bins for very many sketches, whose samples are small."""
    if sketch_count > _WIDE_SKETCH_COUNT:
        return _WIDE_BIN_COUNT
    return _BIN_COUNT


def concatenate_sketches(tables: Sequence[Records]) -> Records:
    """Join tables of sketches. `np.concatenate` takes microseconds per dtype."""
    return np.frombuffer(b"".join(table.tobytes() for table in tables), tables[0].dtype)


def build_sketches(
    samples: Floats,
    row_indices: Ints,
    sample_sizes: Ints,
    moments: Records,
    file_ranges: FileRanges,
    bin_count: int,
) -> Records:
    """Build sketch `i` from the sorted values `samples[row_indices[i], : sample_sizes[i]]`.

    `moments` and `file_ranges` have an entry for each sketch.
    """
    from streamscale.kernels.sketches import fill_histograms

    sketches = np.zeros(len(sample_sizes), get_sketch_dtype(bin_count))
    sketches["sample_size"] = sample_sizes
    sketches["file_count"] = file_ranges.file_count
    sketches["file_low"] = file_ranges.low
    sketches["file_high"] = file_ranges.high
    _round_file_ranges(sketches)

    # Smoothstep levels are denser in the tails, where a small fraction can be the whole signal.
    even_levels = np.linspace(0, 1, bin_count)
    levels = even_levels * even_levels * (3 - 2 * even_levels)
    extremes = np.column_stack([moments["min"], moments["max"]])
    fill_histograms(samples, row_indices, extremes, levels, sketches)
    sketches["min_fractions"] = sketches["fractions"]
    sketches["max_fractions"] = sketches["fractions"]
    return sketches


def _round_file_ranges(sketches: Records) -> None:
    """Round the statistics that determine the value of a file with one distinct nonzero value.

    The kernel rounds the means, since their step depends on the sample.
    """
    is_varied = sketches["file_low"] < sketches["file_high"]
    for field, round_outward in (("file_low", np.floor), ("file_high", np.ceil)):
        _, std_exponents = np.frexp(sketches[field][:, STD])
        std_steps = np.ldexp(1.0, std_exponents - _STD_SIGNIFICANT_BITS)
        for statistic, step in ((STD, std_steps), (LOG_MAGNITUDE, LOG_MAGNITUDE_STEP)):
            multiples = sketches[field][:, statistic] / step
            # Rounding an inverted range outward would make equal files appear to differ.
            rounded = np.where(is_varied[:, statistic], round_outward(multiples), multiples.round())
            sketches[field][:, statistic] = rounded * step


def get_distinct_edges(sketch: HistogramSketch) -> tuple[Floats, Ints]:
    """Return the distinct edges in ascending order, and their indices in a flattened table."""
    edges = sketch["edges"].reshape(-1)
    order = np.argsort(edges, kind="stable")
    is_first = np.append(True, edges[order[1:]] > edges[order[:-1]])
    return edges[order[is_first]], order[is_first]


def estimate_quantiles(sketch: HistogramSketch, moments: Any, probabilities: Floats) -> Floats:
    """Estimate quantiles by linear interpolation between the edges and the extremes."""
    minimum = moments["min"]
    maximum = moments["max"]
    at_minimum, at_maximum = sketch["extreme_fractions"]
    edges, indices = get_distinct_edges(sketch)
    edges = np.concatenate([[minimum, minimum], edges, [maximum, maximum]])
    edges = np.clip(edges, minimum, maximum)
    fractions = np.concatenate([[0, 0], sketch["fractions"].reshape(-1)[indices], [1, 1]])
    fractions[1:-1] = np.clip(fractions[1:-1], at_minimum, max(1 - at_maximum, at_minimum))
    _reduce_isolated_bins_to_points(edges, fractions)

    index = np.searchsorted(fractions[:-1], probabilities, "right") - 1
    weight = (probabilities - fractions[index]) / (fractions[index + 1] - fractions[index])
    lower = edges[index]
    upper = edges[index + 1]
    return np.clip(lower * (1 - weight) + upper * weight, lower, upper)  # type: ignore[no-any-return]


def _reduce_isolated_bins_to_points(edges: Floats, fractions: Floats) -> None:
    """Give zero width to each bin between two wider empty intervals: it holds a discrete value."""
    half_widths = np.diff(edges / 2)
    is_empty = np.diff(fractions) < 1e-6
    is_isolated = is_empty[:-2] & is_empty[2:]
    is_isolated &= np.minimum(half_widths[:-2], half_widths[2:]) > half_widths[1:-1]
    is_isolated |= half_widths[1:-1] == 0  # the cell of 0, whose half width underflows
    edges[2:-1] = np.where(is_isolated, edges[1:-2], edges[2:-1])


def get_inner_edges(sketches: Records, moments: Records) -> tuple[Floats, Floats]:
    """Return the lower and the upper edges of each sketch's bins, as approximate quantiles.

    A bin that consists mostly of one extreme is replaced by that extreme. Any other bin that
    contains an extreme is replaced by its inner edge, so that an outlier does not widen it.
    """
    minimum = moments["min"][:, None]
    maximum = moments["max"][:, None]
    lower, upper = sketches["edges"].transpose(1, 0, 2)
    half_fractions = (sketches["fractions"][:, 1] - sketches["fractions"][:, 0]) / 2
    has_minimum = lower <= minimum
    has_maximum = upper > maximum
    is_minimum = has_minimum & (sketches["extreme_fractions"][:, :1] > half_fractions)
    is_maximum = has_maximum & (sketches["extreme_fractions"][:, 1:] > half_fractions)
    conditions = [is_minimum, is_maximum, has_minimum, has_maximum]
    choices = [minimum, maximum, upper, lower]
    return (
        np.clip(np.select(conditions, choices, lower), minimum, maximum),
        np.clip(np.select(conditions, choices, upper), minimum, maximum),
    )


def merge_sketches(parts: Sequence[tuple[Records, Records]], bin_count: int) -> Records:
    """Merge one column's `parts`, each a table of sketches with the moments of its positions.

    The bins are chosen again from a synthetic sample, so that the edges of a small part and the
    former extremes are as coarse as in a single fit.
    """
    moments = parts[0][1].copy()
    moments["min"] = np.min([part_moments["min"] for _, part_moments in parts], axis=0)
    moments["max"] = np.max([part_moments["max"] for _, part_moments in parts], axis=0)
    position_count = len(moments)
    file_ranges = FileRanges(
        file_count=np.sum([sketches["file_count"] for sketches, _ in parts], axis=0),
        low=np.min([sketches["file_low"] for sketches, _ in parts], axis=0),
        high=np.max([sketches["file_high"] for sketches, _ in parts], axis=0),
    )
    merged = np.zeros(position_count, get_sketch_dtype(bin_count))
    for position in range(position_count):
        rows = slice(position, position + 1)
        sampled_parts = [
            (sketches[position], part_moments[position])
            for sketches, part_moments in parts
            if sketches["sample_size"][position] and part_moments["count"][position]
        ]
        counts = np.array([part_moments["count"] for _, part_moments in sampled_parts])
        weights = counts / counts.sum()
        sample = _generate_synthetic_sample(sampled_parts, weights)
        merged[rows] = build_sketch(sample, moments[rows], file_ranges.select(rows), bin_count)
        if sampled_parts:
            _merge_fraction_bounds(merged[position], sampled_parts, weights)
    return merged


def build_sketch(
    sample: Floats, moments: Records, file_ranges: FileRanges, bin_count: int
) -> Records:
    """Build a table of one sketch from a sorted sample."""
    row_indices = np.zeros(1, np.int64)
    sample_sizes = np.array([len(sample)])
    return build_sketches(sample[None], row_indices, sample_sizes, moments, file_ranges, bin_count)


def _generate_synthetic_sample(
    parts: Sequence[tuple[HistogramSketch, Any]], weights: Floats
) -> Floats:
    """Return sorted quantiles of the parts, as many as the effective size of their samples."""
    if not parts:
        return np.empty(0)
    sample_sizes = np.array([sketch["sample_size"] for sketch, _ in parts])
    effective_size = min(1 / np.sum(weights * weights / sample_sizes), MAX_SAMPLE_SIZE)
    boundaries = np.rint(np.cumsum(weights) * effective_size)
    sizes = np.diff(boundaries, prepend=0)
    samples = [
        estimate_quantiles(sketch, moments, (np.arange(size) + 0.5) / max(size, 1))
        for (sketch, moments), size in zip(parts, sizes, strict=True)
    ]
    return np.sort(np.concatenate(samples)) + 0.0  # adding 0 turns −0 into 0


def _merge_fraction_bounds(
    merged: HistogramSketch, parts: Sequence[tuple[HistogramSketch, Any]], weights: Floats
) -> None:
    """Bound the fraction below each edge of `merged` by those at each part's nearest edges."""
    edges = merged["edges"]
    min_fractions = np.zeros(edges.shape)
    max_fractions = np.zeros(edges.shape)
    for (sketch, moments), weight in zip(parts, weights, strict=True):
        part_edges, indices = get_distinct_edges(sketch)
        lower_bounds = np.append(0, sketch["min_fractions"].reshape(-1)[indices])
        upper_bounds = np.append(sketch["max_fractions"].reshape(-1)[indices], 1)
        lower = lower_bounds[np.searchsorted(part_edges, edges, "right")]
        upper = upper_bounds[np.searchsorted(part_edges, edges, "left")]
        min_fractions += weight * np.where(edges > moments["max"], 1, lower)
        max_fractions += weight * np.where(edges <= moments["min"], 0, upper)
    set_fraction_bounds(merged, min_fractions, max_fractions)


def set_fraction_bounds(sketch: HistogramSketch, lower: Floats, upper: Floats) -> None:
    """Set the bounds of a sketch that was built from a synthetic sample."""
    sketch["min_fractions"] = np.clip(lower, 0, 1)
    sketch["max_fractions"] = np.clip(upper, sketch["min_fractions"], 1)
    bounds = (sketch["min_fractions"], sketch["max_fractions"])
    sketch["fractions"] = np.clip(sketch["fractions"], *bounds)
