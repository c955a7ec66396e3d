"""Reading many small Parquet files as if they were one.

The Python overhead of a file, which holds the GIL, exceeds the cost of scaling a small one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from streamscale.columnar.columns import build_list_blocks, view_list_blocks
from streamscale.columnar.row_selection import GroupIdResolver
from streamscale.errors import FormatError
from streamscale.execution.workers import report_progress
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.blocks import NO_WEIGHTS, RUN, Blocks, InterleavedBlocks
from streamscale.model.array_types import Ints, Records
from streamscale.model.plan import RAGGED, SCALAR, VECTOR
from streamscale.parquet.column_reader import ColumnReader
from streamscale.parquet.footer import Footer, RawFooter, translate_parquet_errors
from streamscale.parquet.kernels.records import DECODE
from streamscale.parquet.page_decoding import mask_float32_chunks
from streamscale.sources.parquet.row_selection import evaluate_partition_filter
from streamscale.sources.parquet.source import ParquetSource
from streamscale.sources.source import Scan, Source, Split
from streamscale.storage.readers import MemoryReader, Reader, read_files
from streamscale.storage.sinks import FileArena
from streamscale.tuning import get_tuning

_MAX_BATCH_COST_BYTES = 5 << 20
_MAX_BATCH_FILES = 256
_MIN_BATCH_COUNT = 16  # so that several threads have work
_VECTOR_RANGE_VALUES = 1 << 18
_MAX_ROW_GROUP_VECTOR_VALUES = 1 << 21


@dataclass(frozen=True, slots=True)
class FileBatchBlocks(Blocks):
    """Blocks that were read from a `ParquetFileBatch`."""

    file_indices: Ints
    """For each run, the index of its file in the batch."""


@dataclass(frozen=True, slots=True)
class FileBatchRows(InterleavedBlocks):
    """Vectors in row order that were read from a `ParquetFileBatch`."""

    row_group_runs: Records
    """`runs`, divided at the boundaries of row groups."""
    file_indices: Ints
    """For each of `row_group_runs`, the index of its file in the batch."""


@fast_dataclass(frozen=False, kw_only=True)
class ParquetFileBatch(ParquetSource):
    """Small files with one schema, presented as a single file that has all their row groups.

    Its errors do not identify the faulty file. To find that, read `files` one at a time.
    """

    files: Sequence[ParquetSource]

    @classmethod
    def from_sources(cls, sources: Sequence[Source]) -> ParquetFileBatch | None:
        """Combine a group from `group_compatible_files`. Return None for a single source."""
        files = [source for source in sources if isinstance(source, ParquetSource)]
        if len(files) < 2:
            return None
        batch = cls(**vars(files[0]), files=files)
        batch.size = sum(file.size for file in files)
        batch.row_count = sum(file.row_count for file in files)
        batch.row_group_sizes = [size for file in files for size in file.row_group_sizes]
        return batch

    @contextmanager
    def open_file(self) -> Iterator[tuple[Reader, Footer]]:
        """Read all files into one buffer, and yield a reader of it and their combined footer."""
        arena = FileArena.acquire_from_pool()
        arena.allocate_bytes(self.size)
        data = arena.bytes[: self.size]
        bounds = np.cumsum([0, *(file.size for file in self.files)])
        with translate_parquet_errors(self.location):
            read_files([(file.location, file.version_tag) for file in self.files], data, bounds)
            contents = data.data
            raw_footers = [
                RawFooter.from_tail(contents[start:stop], stop - start, start)
                for start, stop in pairwise(bounds.tolist())
            ]
            yield MemoryReader(pa.py_buffer(data)), Footer(raw_footers)
        arena.release_to_pool()

    def plan_splits(self, column_count: int, target_bytes: int) -> list[Split]:
        return [Split(self.size)]

    def iter_blocks(
        self, scan: Scan, split: Split, resolve_group_ids: GroupIdResolver | None
    ) -> Iterator[tuple[int, Blocks]]:
        """Read every row. `scan` must be the one for which `batch_small_files` made this batch."""
        with self.open_file() as (reader, footer):
            unreported_rows = self.row_count
            scalar_blocks = self._iter_scalar_blocks(scan, reader, footer)
            for blocks in chain(scalar_blocks, self._iter_vector_blocks(scan, reader, footer)):
                yield unreported_rows, blocks
                unreported_rows = 0
        report_progress(self.size)

    def _iter_scalar_blocks(self, scan: Scan, reader: Reader, footer: Footer) -> Iterator[Blocks]:
        paths = [self.schema.fields[plan.name].path for plan in scan.plans]
        indices = [index for index, plan in enumerate(scan.plans) if plan.shape == SCALAR]
        if not indices:
            return
        # The indices of `scan.plans`, in the order in which the files store them.
        indices.sort(key=lambda index: footer.schema.leaf_index_by_path[paths[index]])
        columns = np.array(indices)
        row_groups = np.flatnonzero(footer.row_counts)
        column_reader = ColumnReader(reader, footer, [paths[index] for index in indices])
        chunks = _describe_decodable_chunks(column_reader, row_groups)
        chunks["column"] = np.arange(len(chunks))  # so that each run identifies its chunk

        for blocks, _ in column_reader.iter_unordered_blocks(chunks):
            row_group_positions, column_positions = np.divmod(blocks.runs["column"], len(columns))
            blocks.runs["column"] = columns[column_positions]
            # Some accumulators process one column at a time.
            order = np.argsort(column_positions, kind="stable")
            file_indices = footer.file_indices[row_groups[row_group_positions[order]]]
            yield FileBatchBlocks(blocks.values, blocks.runs[order], blocks.weights, file_indices)

    def _iter_vector_blocks(self, scan: Scan, reader: Reader, footer: Footer) -> Iterator[Blocks]:
        """Yield blocks for each vector column, a few row groups at a time."""
        row_groups = np.flatnonzero(footer.row_counts)
        for column, plan in enumerate(scan.plans):
            if plan.shape != VECTOR:
                continue
            list_reader = ColumnReader(reader, footer, [self.schema.fields[plan.name].path])
            chunks = _describe_decodable_chunks(list_reader, row_groups)
            keeps_row_order = scan.accepts_moments and plan.width > 1
            if keeps_row_order:
                chunks["allows_float32"] = mask_float32_chunks(chunks)
            for part in _divide_row_groups(chunks["rows"] * plan.width):
                row_counts = chunks["rows"][part]
                file_indices = footer.file_indices[row_groups[part]]
                with list_reader.open_lists(0, chunks[part]) as (items, lengths):
                    if keeps_row_order:
                        blocks = view_list_blocks(items, lengths, plan, column)
                        yield _label_rows(blocks, row_counts, file_indices)
                    else:
                        blocks = build_list_blocks(items, lengths, plan, column, None)
                        yield _label_runs(blocks, row_counts, file_indices)


def _describe_decodable_chunks(column_reader: ColumnReader, row_groups: Ints) -> Records:
    """Return a flat table of the chunks in `row_groups`, or raise if one needs pyarrow."""
    chunks = column_reader.describe_chunks(row_groups).reshape(-1)
    if (chunks["route"] != DECODE).any():
        raise FormatError("a file batch has a column chunk that only pyarrow can decode")
    return chunks


def _divide_row_groups(value_counts: Ints) -> list[slice]:
    """Return slices of the row groups with `value_counts`, each of which fits in the cache."""
    # Null vectors take no space in a file, and only the reader of one file omits them.
    if value_counts.max(initial=0) > _MAX_ROW_GROUP_VECTOR_VALUES:
        raise FormatError("a file batch has a row group with too many vectors to decode at once")
    range_numbers = np.cumsum(value_counts) // _VECTOR_RANGE_VALUES
    starts = np.flatnonzero(np.diff(range_numbers, prepend=-1)).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(value_counts)])]


def _label_runs(blocks: Blocks, row_counts: Ints, file_indices: Ints) -> FileBatchBlocks:
    """Divide each run among row groups with `row_counts`, which are in the files `file_indices`."""
    stops = blocks.runs["start"][:, None] + np.cumsum(row_counts)
    runs = _build_runs(stops - row_counts, stops, blocks.runs[:, None])
    return FileBatchBlocks(blocks.values, runs, NO_WEIGHTS, np.tile(file_indices, len(blocks.runs)))


def _label_rows(blocks: Blocks, row_counts: Ints, file_indices: Ints) -> FileBatchRows:
    """Do the same as `_label_runs` for `InterleavedBlocks`."""
    width = len(blocks.runs)
    value_counts = row_counts[:, None] * width
    stops = np.cumsum(value_counts, axis=0)
    runs = _build_runs(stops - value_counts + blocks.runs["start"], stops, blocks.runs)
    return FileBatchRows(blocks.values, blocks.runs, NO_WEIGHTS, runs, file_indices.repeat(width))


def _build_runs(starts: Ints, stops: Ints, whole_runs: Records) -> Records:
    """Return a flat table of the parts of `whole_runs`. Arguments are broadcast to `starts`."""
    runs = np.zeros(starts.shape, RUN)
    runs["start"] = starts
    runs["stop"] = stops
    runs["column"] = whole_runs["column"]
    runs["slot"] = whole_runs["slot"]
    return runs.reshape(-1)


def group_compatible_files(
    sources: Sequence[Source | None], partition_keys: Sequence[str]
) -> Iterator[slice]:
    """Divide `sources` into slices that are each a single item or a valid `ParquetFileBatch`.

    The files of a batch are small, and have the same schema and values of `partition_keys`.
    """
    max_small_file_bytes = get_tuning().max_small_file_bytes
    max_file_count = min(max(len(sources) // _MIN_BATCH_COUNT, 1), _MAX_BATCH_FILES)
    start = 0
    batch_cost = 0
    previous_key = None
    for index, source in enumerate(sources):
        batch_key = None  # equal for files that can share a batch
        cost = 0
        if isinstance(source, ParquetSource) and source.cost_bytes <= max_small_file_bytes:
            batch_key = (source.compatibility_digest, *map(source.partitions.get, partition_keys))
            cost = source.cost_bytes
        is_full = batch_cost + cost > _MAX_BATCH_COST_BYTES or index - start == max_file_count
        if index > 0 and (is_full or batch_key is None or batch_key != previous_key):
            yield slice(start, index)
            start = index
            batch_cost = 0
        batch_cost += cost
        previous_key = batch_key
    if sources:
        yield slice(start, len(sources))


def batch_small_files(sources: Sequence[Source], scan: Scan) -> Iterator[Source]:
    """Yield `sources`, with consecutive small files combined where `scan` reads all their rows.

    A fit records the row count of each file, which a batch knows only if no row is excluded.
    """
    rules = scan.rules
    if rules.by or rules.weights or any(plan.shape == RAGGED for plan in scan.plans):
        yield from sources
        return
    for group in group_compatible_files(sources, rules.column_names):
        batch = ParquetFileBatch.from_sources(sources[group])
        if batch is not None and _can_scan_as_batch(batch, scan):
            yield batch
        else:
            yield from sources[group]


def expand_file_batches(splits: Sequence[tuple[Source, Split]]) -> Iterator[tuple[Source, Split]]:
    """Yield `splits`, with each file batch replaced by one split for each of its files."""
    for source, split in splits:
        if isinstance(source, ParquetFileBatch):
            yield from ((file, Split(file.size)) for file in source.files)
        else:
            yield source, split


def _can_scan_as_batch(batch: ParquetFileBatch, scan: Scan) -> bool:
    """Return whether `batch` stores each column of `scan` in its shape, and all its rows match."""
    fields = batch.schema.fields
    for plan in scan.plans:
        field = fields.get(plan.name)
        if field is None or field.is_nested or field.is_list != (plan.shape == VECTOR):
            return False
    return scan.rules.where is None or bool(evaluate_partition_filter(batch, scan.rules))
