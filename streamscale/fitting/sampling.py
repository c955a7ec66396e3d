"""A pass's random sample and per-file statistics for each column position."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from streamscale.accumulators import sketches
from streamscale.accumulators.sketches import FileRanges
from streamscale.fitting.tasks import TaskInfo
from streamscale.kernels import sampling as kernels
from streamscale.kernels.blocks import Blocks, InterleavedBlocks
from streamscale.model.array_types import Floats, Ints, Records
from streamscale.model.model import Column, Model
from streamscale.sources.parquet.file_batches import FileBatchBlocks, FileBatchRows

_MAX_TOTAL_SAMPLE_SIZE = 1 << 20
_MIN_SAMPLE_SIZE = 512
_MIN_TASK_SAMPLE_SIZE = 128

_MIN_FILE_VALUE_COUNT = 16
_STANDARD_ERROR_COUNT = 3
_MAX_OPEN_SUMS_BYTES = 1 << 20
_NO_FILE_INDICES = np.empty(0, np.int64)
_NO_FILE_SUMS = np.empty((0, 0), kernels.FILE_SUMS)


def create_sampler(position_counts: Sequence[int] | Ints, task_info: TaskInfo) -> Sampler | None:
    """Return a sampler for columns with these numbers of positions, unless they have too many."""
    if np.sum(position_counts) > sketches.MAX_SKETCH_COUNT:
        return None
    return Sampler(position_counts, task_info)


class Sampler:
    """Samples each position of each column. The samples exist only in memory, during a pass.

    `capacity` is the maximum size of each sample. By default it is what a sketch needs.
    """

    def __init__(
        self, position_counts: Sequence[int] | Ints, task_info: TaskInfo, capacity: int = 0
    ) -> None:
        self._column_offsets = np.r_[0, np.cumsum(position_counts)].astype(np.int64)
        sample_count = int(self._column_offsets[-1])
        sketch_capacity = max(_MAX_TOTAL_SAMPLE_SIZE // sample_count, _MIN_SAMPLE_SIZE)
        self._capacity = capacity or min(sketch_capacity, sketches.MAX_SAMPLE_SIZE)
        # A task draws 50% more than its part of the merged sample, since its size is an estimate.
        task_capacity = int(1.5 * task_info.row_fraction * self._capacity)
        task_capacity = max(task_capacity, _MIN_TASK_SAMPLE_SIZE)
        self._states = np.zeros(sample_count, kernels.SAMPLE_STATE)
        self._samples = np.empty((sample_count, min(task_capacity, self._capacity)))
        self._used_row_count = 0
        self._seed = task_info.index
        self._file_accumulator = _FileRangeAccumulator(sample_count)
        # A large file spans several tasks, which share its draws.
        file_fraction = min(2 * task_info.row_fraction * task_info.source_count, 1)
        draw_count = int(file_fraction * kernels.MAX_DRAW_COUNT)
        self._dense_draw_count = max(draw_count, _MIN_FILE_VALUE_COUNT)

    def update(self, blocks: Blocks, file_label: str | None, file_count: int = 1) -> None:
        """Sample `blocks`. `file_label` names their file, or their batch of `file_count` files.

        If it is None, the blocks do not contribute to the per-file statistics.
        """
        file_indices = _NO_FILE_INDICES
        runs = blocks.runs
        if isinstance(blocks, FileBatchBlocks | FileBatchRows):
            file_indices = blocks.file_indices
        if isinstance(blocks, FileBatchRows):
            runs = blocks.row_group_runs
        file_sums = _NO_FILE_SUMS
        if file_label is not None:
            file_sums = self._file_accumulator.get_or_create_sums(file_label, file_count)
        self._used_row_count = kernels.sample_runs(
            blocks.values,
            blocks.weights,
            runs,
            len(blocks.runs) if isinstance(blocks, InterleavedBlocks) else 1,
            self._column_offsets,
            self._states,
            self._samples,
            self._used_row_count,
            self._seed,
            file_indices,
            file_sums,
            self._dense_draw_count,
        )

    def merge(self, other: Sampler) -> None:
        full_shape = (len(self._states), self._capacity)
        if self._samples.shape != full_shape:
            used_rows = self._samples[: self._used_row_count]
            self._samples = np.empty(full_shape)
            self._samples[: len(used_rows), : used_rows.shape[1]] = used_rows
        self._used_row_count = kernels.merge_samples(
            self._states,
            self._samples,
            self._used_row_count,
            other._states,
            other._samples,
            ~other._seed,
        )
        self._file_accumulator.merge(other._file_accumulator)

    def get_column_slice(self, column_index: int) -> slice:
        """Return the indices of one column's positions among all samples."""
        return slice(self._column_offsets[column_index], self._column_offsets[column_index + 1])

    def get_sorted_samples(self) -> list[Floats]:
        """Return each sample's finite values. The sampler accepts no update afterwards."""
        pairs = zip(self._states["row"], self._sort_samples(), strict=True)
        return [self._samples[row, :size] for row, size in pairs]

    def build_column_sketches(self, moments: Records) -> list[Records]:
        """Return each column's table of sketches. The sampler accepts no update afterwards.

        `moments` holds the global moments of every position of every column.
        """
        sample_sizes = self._sort_samples()
        table = sketches.build_sketches(
            self._samples,
            self._states["row"].copy(),
            sample_sizes,
            moments,
            self.compute_file_ranges(),
            sketches.choose_bin_count(len(sample_sizes)),
        )
        return [table[start:stop] for start, stop in pairwise(self._column_offsets.tolist())]

    def compute_file_ranges(self) -> FileRanges:
        return self._file_accumulator.finalize_ranges()

    def _sort_samples(self) -> Ints:
        """Sort each sample with its finite values first, and return their counts."""
        finite_counts = np.zeros(len(self._states), np.int64)
        used = self._samples[: self._used_row_count, : self._states["size"].max()]
        kernels.pad_samples(self._states, self._samples, used.shape[1], finite_counts)
        used.sort()
        return finite_counts

    def __getstate__(self) -> dict[str, Any]:
        # A worker sends back only the rows that it has used.
        return vars(self) | {"_samples": self._samples[: max(self._used_row_count, 1)]}


def merge_column_sketches(
    models: Sequence[Model], columns: Sequence[Column]
) -> list[Records | None]:
    """Return the sketches of each of `columns` over all `models`.

    If one model has none, the result has none: a sketch of some rows would show the rest as drift.
    """
    sketch_count = sum(column.plan.width for column in columns)
    parts_by_name = defaultdict(list)
    for model in models:
        for column in model.columns:
            if column.sketch is None or sketch_count > sketches.MAX_SKETCH_COUNT:
                return [None] * len(columns)
            parts_by_name[column.name].append((column.sketch, column.moments[0]))
    bin_count = sketches.choose_bin_count(sketch_count)
    return [sketches.merge_sketches(parts_by_name[column.name], bin_count) for column in columns]


class _FileRangeAccumulator:
    """The range of the per-file statistics. The first and last file may span other tasks."""

    def __init__(self, sample_count: int) -> None:
        self._open_sums: dict[str, Records] = {}
        shape = (sample_count, len(sketches.FILE_STATISTICS))
        low = np.full(shape, np.inf)
        self._ranges = FileRanges(np.zeros(sample_count), low, -low)

    def get_or_create_sums(self, file_label: str, file_count: int) -> Records:
        """Return the mutable sums of the file, or batch of `file_count` files, at `file_label`."""
        if file_label not in self._open_sums:
            shape = (file_count, len(self._ranges.file_count))
            self._add_sums(file_label, np.zeros(shape, kernels.FILE_SUMS))
        return self._open_sums[file_label]

    def merge(self, other: _FileRangeAccumulator) -> None:
        self._extend_ranges(other._ranges)
        for file_label, sums in other._open_sums.items():
            if file_label in self._open_sums:
                kernels.merge_file_sums(self._open_sums[file_label][0], sums[0])
            else:
                self._add_sums(file_label, sums)

    def finalize_ranges(self) -> FileRanges:
        self._close_files(list(self._open_sums))
        return self._ranges

    def _add_sums(self, file_label: str, sums: Records) -> None:
        self._open_sums[file_label] = sums
        if len(self._open_sums) * sums.nbytes > _MAX_OPEN_SUMS_BYTES:
            self._close_files(list(self._open_sums)[1:-1])

    def _close_files(self, file_labels: Sequence[str]) -> None:
        """Add the statistics of completed files to the ranges, and free their sums."""
        if not file_labels:
            return
        data = b"".join(self._open_sums.pop(label).tobytes() for label in file_labels)
        sums = np.frombuffer(data, kernels.FILE_SUMS).reshape(-1, len(self._ranges.file_count))
        with np.errstate(all="ignore"):
            self._extend_ranges(_compute_file_ranges(sums))

    def _extend_ranges(self, ranges: FileRanges) -> None:
        self._ranges = FileRanges(
            self._ranges.file_count + ranges.file_count,
            np.fmin(self._ranges.low, ranges.low),
            np.fmax(self._ranges.high, ranges.high),
        )


def _compute_file_ranges(sums: Records) -> FileRanges:
    """Compute the ranges from `sums`, which has a row for each file."""
    count = sums["count"]
    draw_count = sums["draw_count"]
    nonzero_count = sums["nonzero_count"]
    total_count = count + sums["missing_count"]
    mean_deviation = sums["deviations"] / count
    variance = np.maximum(sums["squares"] / count - mean_deviation**2, 0)
    log_magnitude = sums["logs"] / nonzero_count
    log_variance = np.maximum(sums["log_squares"] / nonzero_count - log_magnitude**2, 0)
    zero_fraction = 1 - nonzero_count / count
    missing_fraction = sums["missing_count"] / total_count
    drawn_total_count = np.where(count > 0, draw_count * total_count / count, total_count)

    # For each of FILE_STATISTICS: its estimate, the variance of one draw, and the number of draws.
    estimates, variances, sizes = np.stack(
        [
            (sums["pivot"] + mean_deviation, variance, draw_count),
            (np.sqrt(variance), variance, draw_count),
            (log_magnitude, log_variance, draw_count * nonzero_count / count),
            (zero_fraction, zero_fraction * (1 - zero_fraction), draw_count),
            (missing_fraction, missing_fraction * (1 - missing_fraction), drawn_total_count),
        ],
        axis=-1,
    )
    # All large files get the same error, so that their statistics are comparable.
    errors = _STANDARD_ERROR_COUNT * np.sqrt(variances / np.minimum(sizes, kernels.MAX_DRAW_COUNT))
    errors[sizes < _MIN_FILE_VALUE_COUNT] = np.nan
    return FileRanges(
        (drawn_total_count >= _MIN_FILE_VALUE_COUNT).sum(axis=0),
        np.fmin.reduce(estimates + errors, axis=0),
        np.fmax.reduce(estimates - errors, axis=0),
    )
