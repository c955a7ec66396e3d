"""A SciPy sparse matrix as a source. Its implicit zeros count like any other value."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamscale.accumulators.moments import MOMENTS
from streamscale.columnar.array_chunks import get_numeric_dtype
from streamscale.columnar.numbers import allocate_array, as_readonly
from streamscale.columnar.row_selection import GroupIdResolver
from streamscale.errors import DataError, UnsupportedError
from streamscale.execution.workers import report_progress
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels import sparse as kernels
from streamscale.kernels.blocks import NO_WEIGHTS, REPEATED, RUN, Blocks, MomentBlocks
from streamscale.model.array_types import Ints
from streamscale.sources.arrays import FeatureLayout
from streamscale.sources.column_request import ColumnRequest
from streamscale.sources.memory import IN_MEMORY_LABEL
from streamscale.sources.source import Scan, Source, Split
from streamscale.tuning import get_tuning

_DENSE_BATCH_VALUES = 1 << 21
_MIN_DENSE_BATCH_ROWS = 256
_MIN_BANDS_PER_SPLIT = 4
_SUMS_PER_COLUMN = 6  # the width of the scratch table of `accumulate_column_sums`
_NO_INDICES = np.empty(0, np.int64)


@fast_dataclass
class CompressedMatrix:
    """A CSR or CSC matrix with a column for each feature and no duplicate entries.

    It is processed in bands: ranges of rows for CSR, and of columns for CSC.
    """

    matrix: Any

    @classmethod
    def from_sparse(cls, data: Any, layout: FeatureLayout) -> CompressedMatrix:
        if data.ndim > 2:
            raise UnsupportedError(f"a sparse array must have one or two axes, not {data.ndim}")
        get_numeric_dtype(data.dtype)  # raises for a non-numeric dtype
        if layout.axis is None or data.ndim == 1:
            data = data.reshape(-1, layout.width)
        elif layout.axis == 0:
            data = data.T
        matrix = data if data.format == "csc" else data.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return cls(matrix)

    @property
    def is_csr(self) -> bool:
        return bool(self.matrix.format == "csr")

    @cached_property
    def csr(self) -> CompressedMatrix:
        """The same matrix in CSR format."""
        return CompressedMatrix(self.matrix.tocsr())

    def list_bands(self, index_range: range | None = None, min_entries: int = 0) -> list[range]:
        """Divide `index_range`, or the entire compressed axis, into bands of similar entry counts.

        A band has about `min_entries` entries, or more if the default size is larger.
        """
        offsets = self.matrix.indptr
        if index_range is None:
            index_range = range(len(offsets) - 1)
        tuning = get_tuning()
        entries_per_band = max(
            min_entries,
            tuning.sparse_chunk_values,
            tuning.sparse_chunk_values_per_column * self.matrix.shape[1],
        )
        first_entries = range(
            offsets[index_range.start], offsets[index_range.stop], entries_per_band
        )
        # With another dtype, `searchsorted` would convert all of `offsets`.
        inner_edges = np.searchsorted(offsets, np.array(first_entries[1:], offsets.dtype))
        edges = sorted({index_range.start, *inner_edges.tolist(), index_range.stop})
        return [range(start, stop) for start, stop in pairwise(edges)]

    def get_entry_slice(self, band: range) -> slice:
        """Return the slice of `matrix.data` that holds the entries of `band`."""
        return slice(int(self.matrix.indptr[band.start]), int(self.matrix.indptr[band.stop]))

    def get_entries(self, band: range) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the values and indices of `band`, in dtypes that the kernels are compiled for."""
        entry_slice = self.get_entry_slice(band)
        dtype = np.float32 if self.matrix.data.dtype == np.float32 else np.float64
        values = np.ascontiguousarray(self.matrix.data[entry_slice], dtype)
        indices = np.ascontiguousarray(self.matrix.indices[entry_slice])
        return as_readonly(values), as_readonly(indices)

    def build_blocks(
        self,
        band: range,
        column_indices: Ints,
        stat_indices: Ints,
        *,
        with_entry_indices: bool,
        with_rows: bool,
    ) -> tuple[Blocks, Ints | slice]:
        """Return the stored values of `band` with a run for each feature, and their entry indices.

        Args:
            column_indices: For each feature, its index among the plans, or -1 to omit its run.
            stat_indices: For each feature, the index of its statistics within that column.
            with_entry_indices: Whether the second result is needed. It then gives each value's
                index among the entries of `band`.
            with_rows: Whether to set `Blocks.row_indices`, which requires CSR format.
        """
        data, indices = self.get_entries(band)
        offsets = self.matrix.indptr[band.start : band.stop + 1]
        values = allocate_array(len(data))
        row_indices = None
        entry_indices: Ints | slice = slice(None)
        if self.is_csr:
            run_lengths = np.zeros(len(column_indices), np.int64)
            if not kernels.count_column_entries(indices, run_lengths):
                raise DataError("the sparse matrix is damaged: an index lies outside its shape")
            entry_indices = _NO_INDICES
            if with_entry_indices or with_rows:
                entry_indices = allocate_array(len(data), dtype=np.int64)
            run_starts = np.cumsum(run_lengths) - run_lengths
            kernels.sort_by_column(data, indices, run_starts, values, entry_indices)
            if with_rows:
                row_indices = np.repeat(np.arange(len(band)), np.diff(offsets))[entry_indices]
        else:
            values[:] = data
            run_lengths = np.diff(offsets)
            column_indices = column_indices[band.start : band.stop]
            stat_indices = stat_indices[band.start : band.stop]

        runs = np.zeros(len(column_indices), RUN)
        runs["stop"] = np.cumsum(run_lengths)
        runs["start"] = runs["stop"] - run_lengths
        runs["column"] = column_indices
        runs["slot"] = stat_indices
        runs = runs.compress(column_indices >= 0)
        return Blocks(values, runs, NO_WEIGHTS, row_indices=row_indices), entry_indices


@fast_dataclass(frozen=False, kw_only=True)
class SparseSource(Source):
    """A sparse matrix. Its splits are ranges of rows."""

    compressed: CompressedMatrix
    layout: FeatureLayout
    is_array = True

    @classmethod
    def from_sparse(cls, data: Any, request: ColumnRequest) -> SparseSource:
        layout = FeatureLayout.from_shape(data.shape, request.axis, request.array_plans)
        return cls(
            label=IN_MEMORY_LABEL,
            schema=layout.build_schema(get_numeric_dtype(data.dtype)),
            compressed=CompressedMatrix.from_sparse(data, layout),
            layout=layout,
        )

    def plan_splits(self, column_count: int, target_bytes: int) -> list[Split]:
        matrix = self.compressed.matrix
        if not self.compressed.is_csr:  # its values are already in runs, so one task suffices
            return [Split(8 * (matrix.nnz + 1), range(matrix.shape[0]))]
        min_band_entries = get_tuning().sparse_chunk_values_per_column * self.layout.width
        min_entries = max(target_bytes // 8, _MIN_BANDS_PER_SPLIT * min_band_entries)
        splits = []
        for rows in self.compressed.list_bands(min_entries=min_entries):
            entries = self.compressed.get_entry_slice(rows)
            splits.append(Split(8 * (entries.stop - entries.start + 1), rows))
        return splits

    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        matrix = self.compressed.csr.matrix
        if index_range is None:
            index_range = range(matrix.shape[0])
        batch_row_count = max(_DENSE_BATCH_VALUES // self.layout.width, _MIN_DENSE_BATCH_ROWS)
        for start in index_range[::batch_row_count]:
            rows = matrix[start : min(start + batch_row_count, index_range.stop)]
            dense_rows = rows.astype(get_numeric_dtype(rows.dtype)).toarray(order="F")
            yield self.layout.build_batch(dense_rows, field_names)
            report_progress(8 * rows.nnz)

    def iter_blocks(
        self, scan: Scan, split: Split, resolve_group_ids: GroupIdResolver | None
    ) -> Iterator[tuple[int, Blocks]]:
        if scan.rules.column_names:
            return super().iter_blocks(scan, split, resolve_group_ids)
        is_wide = self.layout.width >= get_tuning().min_wide_array_columns
        rows = split.index_range
        if scan.accepts_moments and is_wide and self.compressed.is_csr and rows:
            moment_blocks = self._compute_moment_blocks(scan, rows)
            if moment_blocks is not None:
                report_progress(split.size)
                return iter([(len(rows), moment_blocks)])
        return self._iter_entry_blocks(self.compressed, scan, split, with_rows=False)

    def iter_row_blocks(
        self, scan: Scan, split: Split, resolve_group_ids: GroupIdResolver | None
    ) -> Iterator[tuple[int, Blocks]]:
        if scan.rules.column_names:
            return super().iter_row_blocks(scan, split, resolve_group_ids)
        return self._iter_entry_blocks(self.compressed.csr, scan, split, with_rows=True)

    def _compute_moment_blocks(self, scan: Scan, rows: range) -> MomentBlocks | None:
        """Return the moments of CSR `rows`, or None if a single pass cannot give them.

        That happens for invalid entries, and if cancellation would lose digits. This path takes a
        quarter of the time of sorting the values by column.
        """
        sums = np.zeros((self.layout.width, _SUMS_PER_COLUMN))
        for band in self.compressed.list_bands(rows):
            if not kernels.accumulate_column_sums(*self.compressed.get_entries(band), sums):
                return None
        moments = np.zeros(self.layout.width, MOMENTS)
        if not kernels.compute_moments_with_zeros(sums, len(rows), moments):
            return None
        runs = np.zeros(len(moments), RUN)
        runs["column"], runs["slot"] = self.layout.map_axis_to_plans(scan.plans)
        is_scanned = runs["column"] >= 0
        if not is_scanned.all():
            runs = runs[is_scanned]
            moments = moments[is_scanned]
        return MomentBlocks(np.empty(0), runs, NO_WEIGHTS, moments)

    def _iter_entry_blocks(
        self, compressed: CompressedMatrix, scan: Scan, split: Split, *, with_rows: bool
    ) -> Iterator[tuple[int, Blocks]]:
        """Yield the stored values of `split`, and then its implicit zeros with the row count."""
        rows = split.index_range
        assert rows is not None
        column_indices, stat_indices = self.layout.map_axis_to_plans(scan.plans)
        is_scanned = column_indices >= 0
        entry_counts = np.zeros(is_scanned.sum(), np.int64)
        first_run = 0
        for band in compressed.list_bands(rows if compressed.is_csr else None):
            blocks, _ = compressed.build_blocks(
                band, column_indices, stat_indices, with_entry_indices=False, with_rows=with_rows
            )
            run_lengths = blocks.runs["stop"] - blocks.runs["start"]
            entry_counts[first_run : first_run + len(run_lengths)] += run_lengths
            if not compressed.is_csr:  # each band has other columns
                first_run += len(run_lengths)
            yield 0, blocks
            report_progress(blocks.values.nbytes)

        if rows:
            zero_counts = (len(rows) - entry_counts).astype(np.float64)
            zeros = np.zeros((len(zero_counts), 1))
            blocks = Blocks.from_matrix(zeros, column_indices[is_scanned], stat_indices[is_scanned])
            blocks.runs["kind"] = REPEATED
            yield len(rows), replace(blocks, weights=zero_counts)
