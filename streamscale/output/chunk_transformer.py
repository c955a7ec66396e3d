"""Applying a `Transformer` to the column chunks of a Parquet file, and choosing their routes.

The two classes implement the protocols of `parquet.rewrite.changes`, which documents their methods.
"""

import threading
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamscale.columnar import numbers
from streamscale.columnar.columns import PermutedValues
from streamscale.columnar.row_selection import RowPermutation, sort_rows_by_group
from streamscale.kernels import group_dictionaries
from streamscale.kernels.blocks import REPEATED, RUN, Blocks
from streamscale.model.array_types import Codes, Floats, Ints, Records
from streamscale.model.plan import SCALAR, VECTOR, Plan
from streamscale.model.steps import Scope
from streamscale.output.group_ids import RowGroupIds
from streamscale.parquet.kernels.rebuilding import mark_nulls
from streamscale.parquet.kernels.records import DECODE, MIN_USES_PER_ENTRY, SPLICE
from streamscale.parquet.kernels.rle_decoding import Indices
from streamscale.parquet.page_decoding import mask_decodable_chunks, mask_float32_chunks
from streamscale.sources.source import Source
from streamscale.transform.affine import AffineTransform
from streamscale.transform.batch_transformer import (
    BatchTransformer,
    SectionContext,
    SectionTransform,
)
from streamscale.transform.transformer import Transformer

if TYPE_CHECKING:
    from streamscale.transform.file_sections import FileSections

# Limits on a dense dictionary, which has every entry once for every group.
_MAX_DENSE_ENTRIES = 1 << 17
_MIN_ROWS_PER_DENSE_ENTRY = 16
# Whether each group can have its own entries is first estimated from a fraction of the groups.
_GROUP_SAMPLE_DIVISOR = 256
_MIN_SAMPLED_GROUPS = 64
_SAMPLE_MARGIN = 1.2
_CONTEXT_ROWS_PER_GROUP = 32
_MIN_CONTEXT_BATCH_ROWS = 1 << 17
_MAX_CONTEXT_BATCH_ROWS = 1 << 19


class ChunkTransformer(BatchTransformer):
    """The `ChunkTransform` for one Parquet source. Columns with `over` need `file_sections`."""

    def __init__(
        self, transformer: Transformer, source: Source, file_sections: FileSections | None = None
    ) -> None:
        super().__init__(transformer, source)
        self._file_sections = file_sections

    @cached_property
    def _adds_nulls(self) -> Ints | None:
        """`adds_nulls` of each of `changes`, or None if it is false for all."""
        flags = np.array([change.adds_nulls for change in self.changes], np.int64)
        return flags if flags.any() else None

    @cached_property
    def _vector_affines(self) -> dict[int, AffineTransform | None]:
        """The single-kernel form, if it has one, of each of `changes` that holds vectors."""
        return {
            index: self._transformer.select_column_affine(int(self._plan_indices[index]))
            for index, plan in enumerate(self.plans)
            if plan.shape == VECTOR
        }

    @property
    def context_batch_rows(self) -> int:
        """As few as amortize the lookup of a batch's distinct keys, since decoding takes memory."""
        row_count = _CONTEXT_ROWS_PER_GROUP * self._transformer.group_count
        return min(max(row_count, _MIN_CONTEXT_BATCH_ROWS), _MAX_CONTEXT_BATCH_ROWS)

    def assign_routes(self, chunks: Records, row_counts: Ints) -> None:
        """Set the routes in `chunks`, of shape (row groups, changes)."""
        assign_chunk_routes(
            chunks,
            row_counts,
            self.plans,
            safe_ranges=self._transformer.get_safe_ranges(self._plan_indices),
            has_groups=bool(self._transformer.rules.by),
            has_nested_values=[self._source.has_nested_values(plan) for plan in self.plans],
        )
        if self._transformer.accepts_float32:
            keeps_float32 = mask_float32_chunks(chunks) & (chunks["new_width"] == 4)
            chunks["allows_float32"] = keeps_float32 & (chunks["route"] == DECODE)

    def transform_vectors(self, change_index: int, values: Floats, list_lengths: Ints) -> bool:
        """Transform the items of lists in place by the dense kernel. Return False if it cannot."""
        plan = self.plans[change_index]
        affine = self._vector_affines.get(change_index)
        if affine is None or not len(values) or (list_lengths != plan.width).any():
            return False
        matrix = values.reshape(-1, plan.width, 1)
        results = numbers.allocate_array(*matrix.shape, dtype=plan.output_dtype)
        range_counts = affine.transform_dense(matrix, results)
        if range_counts is None:
            return False
        matrix[:] = results
        self._get_thread_counts()[self._plan_indices[change_index], :2] += range_counts.sum(axis=1)
        return True

    def transform_grouped_rows(self, change_index: int, values: Floats, group_ids: Codes) -> int:
        """Transform the first `values` in place if one kernel can, and return how many."""
        plan_index = int(self._plan_indices[change_index])
        affine = self._transformer.select_grouped_affine(plan_index)
        if affine is None:
            return 0
        return affine.transform_rows(values, group_ids, self._get_thread_counts()[plan_index])

    def transform_chunk_blocks(
        self, blocks: Blocks, sections: SectionTransform | None = None
    ) -> None:
        """Transform `blocks`, whose runs refer to `changes`, and mark the new nulls, in place."""
        runs = blocks.runs
        adds_nulls = self._adds_nulls
        if adds_nulls is not None:
            nullable_runs = runs.compress(adds_nulls[runs["column"]])
            was_nan = np.isnan(blocks.values)
        runs["column"] = self._plan_indices[runs["column"]]
        self._transform_blocks(blocks, sections)
        if adds_nulls is not None:
            mark_nulls(blocks.values, blocks.weights, nullable_runs, was_nan)

    def find_missing(self, blocks: Blocks) -> numbers.Mask:
        """Return a mask of the missing values of `blocks`, whose runs refer to `changes`."""
        blocks.runs["column"] = self._plan_indices[blocks.runs["column"]]
        return self._transformer.find_missing(blocks)

    def bind_sections(self, change_index: int, first_row: int) -> SectionTransform | None:
        """Return the transform of rows from the output's `first_row` on, if a change has `over`."""
        if self._file_sections is None or self.plans[change_index].scope is not Scope.SECTION:
            return None
        return partial(self._file_sections.transform_values, first_row)

    def bind_context(self, change_index: int, first_row: int, context: Any) -> Any:
        sections = self.bind_sections(change_index, first_row)
        return SectionContext(sections) if sections else context

    def create_row_group_transform(
        self, rows: range, context_batches: Iterator[pa.RecordBatch]
    ) -> RowGroupTransformer:
        """Return the transform for a row group whose group keys `context_batches` yields."""
        key_batches = context_batches if self._transformer.rules.by else ()
        group_ids = RowGroupIds(len(rows), map(self._compute_group_ids, key_batches))
        return RowGroupTransformer(self, rows.start, group_ids, self._transformer.group_count)

    def _compute_group_ids(self, batch: pa.RecordBatch) -> Codes:
        """Return the fitted group ID of each row of `batch`, which has the key columns."""
        from streamscale.columnar.groups import GroupIndex

        key_names = self._transformer.rules.by
        resolve_group_ids = self._transformer.group_id_resolver
        assert resolve_group_ids is not None
        key_arrays = [self._source.get_leaf_array(batch, name) for name in key_names]
        partition_key_types = self._source.get_partition_key_types(key_names)
        batch_groups, batch_group_ids = GroupIndex.from_columns(key_arrays, partition_key_types)
        group_ids = numbers.wrap_as_arrow(resolve_group_ids(batch_groups).astype(np.int32))
        # NumPy would first convert the indices to int64.
        return numbers.view_as_numpy(group_ids.take(numbers.wrap_as_arrow(batch_group_ids)))


class _GroupedEntries(NamedTuple):
    """The layout of a dictionary in which each group has its own consecutive entries."""

    group_ids: Ints
    group_stops: Ints
    """For each of `group_ids`, the index after its last entry."""
    source_indices: Indices
    """For each entry, its index in the input dictionary."""


class RowGroupTransformer:
    """The `RowGroupTransform` for the row group that follows `row_offset` rows in the output.

    Its `group_ids` are below `group_count`.
    """

    def __init__(
        self,
        chunk_transformer: ChunkTransformer,
        row_offset: int,
        group_ids: RowGroupIds,
        group_count: int,
    ) -> None:
        self._chunk_transformer = chunk_transformer
        self._row_offset = row_offset
        self._group_ids = group_ids
        self._group_count = group_count
        self._lock = threading.Lock()
        self._full_permutation: RowPermutation | None = None

    def prepare_groups(self) -> None:
        self._group_ids.load_ids()

    def transform_scalars(self, change_index: int, rows: range, values: Floats) -> None:
        """Transform `values`, which has one value for each of `rows`, in place."""
        sections = self._chunk_transformer.bind_sections(
            change_index, self._row_offset + rows.start
        )
        if sections:
            blocks = Blocks.from_matrix(values[None], change_index)
            self._chunk_transformer.transform_chunk_blocks(blocks, sections)
            return
        group_ids = self._group_ids.read_ids(rows)
        done_count = self._chunk_transformer.transform_grouped_rows(change_index, values, group_ids)
        if done_count == len(rows):
            return
        plan = self._chunk_transformer.plans[change_index]
        permutation = self._sort_rows_by_group(rows[done_count:])
        self._transform_permuted_values(
            PermutedValues(values[done_count:], None, plan, change_index, permutation)
        )

    def transform_lists(self, change_index: int, values: Floats, list_lengths: Ints) -> None:
        """Transform `values`, the concatenated items of non-null lists, in place."""
        if self._chunk_transformer.transform_vectors(change_index, values, list_lengths):
            return
        plan = self._chunk_transformer.plans[change_index]
        self._transform_permuted_values(
            PermutedValues(values, list_lengths, plan, change_index, None)
        )

    def transform_dictionary(
        self, change_index: int, rows: range, entries: Floats, indices: Indices, fills_nulls: bool
    ) -> Blocks | None:
        """Return a dictionary with transformed copies of `entries` for each group, or None.

        A group gets all entries if they are few, and otherwise those that its rows use. The
        `indices` of `rows` are renumbered to match.
        """
        if self._chunk_transformer.plans[change_index].scope is Scope.SECTION:
            return None
        row_limit = self._group_ids.row_count // _MIN_ROWS_PER_DENSE_ENTRY
        if self._group_count * len(entries) <= min(_MAX_DENSE_ENTRIES, row_limit):
            layout = self._copy_all_entries(rows, indices, len(entries))
        elif rows and rows.start == 0:  # later pages cannot add to a dictionary that is written
            if self._has_mostly_distinct_pairs(rows, indices, len(entries)):
                return None
            layout = self._select_used_entries(rows, indices, len(entries))
        else:
            return None
        if not len(layout.source_indices):
            return None

        blocks = _allocate_entry_blocks(change_index, layout)
        group_dictionaries.copy_entries(
            entries, layout.source_indices, indices, fills_nulls, blocks.values, blocks.weights
        )
        self._chunk_transformer.transform_chunk_blocks(blocks)
        return blocks

    def _copy_all_entries(self, rows: range, indices: Indices, entry_count: int) -> _GroupedEntries:
        """Give every group all `entry_count` entries, and renumber the `indices` of `rows`."""
        row_group_ids = self._group_ids.read_ids(rows)
        group_dictionaries.shift_indices_by_group(indices, row_group_ids, entry_count)
        group_ids = np.arange(self._group_count)
        source_indices = np.tile(np.arange(entry_count, dtype=np.uint32), self._group_count)
        return _GroupedEntries(group_ids, entry_count * (group_ids + 1), source_indices)

    def _has_mostly_distinct_pairs(self, rows: range, indices: Indices, entry_count: int) -> bool:
        """Return whether a sample of groups shows that a dictionary would clearly be too large."""
        sampled_group_count = self._group_count // _GROUP_SAMPLE_DIVISOR
        if sampled_group_count < _MIN_SAMPLED_GROUPS:
            return False
        group_ids = self._group_ids.read_ids(rows)
        # Groups are numbered as they appear, so frequent ones, which have most rows, come first.
        sampled_rows = np.flatnonzero(group_ids < sampled_group_count)
        pairs = group_ids[sampled_rows].astype(np.int64) * entry_count + indices[sampled_rows]
        pairs.sort()
        distinct_count = np.count_nonzero(np.diff(pairs))
        return bool(distinct_count * MIN_USES_PER_ENTRY > _SAMPLE_MARGIN * len(pairs))

    def _select_used_entries(
        self, rows: range, indices: Indices, entry_count: int
    ) -> _GroupedEntries:
        """Give each group the entries that it uses, and renumber the `indices` of `rows`.

        If that takes too many entries, return a layout with none, and leave `indices` unchanged.
        """
        permutation = self._sort_rows_by_group(rows)
        group_stops = permutation.group_stops.copy()
        sorted_indices = numbers.allocate_array(len(rows), dtype=np.uint32)
        max_copy_count = len(rows) // MIN_USES_PER_ENTRY
        source_indices = numbers.allocate_array(max_copy_count + entry_count + 1, dtype=np.uint32)
        latest_copies = np.zeros(entry_count, np.uint32)
        copy_count = group_dictionaries.split_entries_by_group(
            indices,
            permutation.destinations,
            group_stops,
            sorted_indices,
            latest_copies,
            source_indices,
            max_copy_count,
        )
        return _GroupedEntries(permutation.group_ids, group_stops, source_indices[:copy_count])

    def _transform_permuted_values(self, permuted: PermutedValues) -> None:
        self._chunk_transformer.transform_chunk_blocks(permuted.blocks)
        permuted.restore_row_order()

    def _sort_rows_by_group(self, rows: range) -> RowPermutation:
        """Return the permutation of `rows`. That of the full row group is shared by all columns."""
        if len(rows) < self._group_ids.row_count:
            return sort_rows_by_group(self._group_ids.read_ids(rows), self._group_count)
        with self._lock:
            if self._full_permutation is None:
                row_group_ids = self._group_ids.read_ids(rows)
                self._full_permutation = sort_rows_by_group(row_group_ids, self._group_count)
            return self._full_permutation


def _allocate_entry_blocks(change_index: int, layout: _GroupedEntries) -> Blocks:
    """Return blocks with a run for each group of `layout`, and uninitialized values and weights."""
    runs = numbers.allocate_array(len(layout.group_stops), dtype=RUN)
    runs["start"][0] = 0
    runs["start"][1:] = layout.group_stops[:-1]
    runs["stop"] = layout.group_stops
    runs["column"] = change_index
    runs["slot"] = layout.group_ids
    runs["kind"] = REPEATED
    runs["nulls"] = 0
    values, weights = numbers.allocate_array(2, int(layout.group_stops[-1]))
    return Blocks(values, runs, weights)


def assign_chunk_routes(
    chunks: Records,
    row_counts: Ints,
    plans: Sequence[Plan],
    safe_ranges: Floats,
    has_groups: bool,
    has_nested_values: Sequence[bool],
) -> None:
    """Set `route`, `by_rows` and `needs_counts` in CHUNK records of shape (row groups, plans).

    Args:
        row_counts: The row count of each row group.
        safe_ranges: For each plan, the minimum and maximum between which an input value adds to no
            count in the report and raises no error.
        has_groups: Whether the scaler was fitted with `by`.
        has_nested_values: For each plan, whether a row may hold several scalars or vectors.
    """
    # A null vector has one level, and needs one per item once it is filled. With a width of 1,
    # the value count does not reveal whether there is a null vector.
    filled_widths = np.array([_get_filled_vector_width(plan) for plan in plans], np.int64)
    has_full_vectors = chunks["count"] == filled_widths * row_counts[:, None]
    may_gain_levels = (filled_widths == 1) | ((filled_widths > 1) & ~has_full_vectors)
    stays_required = (chunks["is_optional"] | chunks["becomes_optional"]) == 0
    is_spliced = (
        np.array([_requires_arrow(plan, has_groups) for plan in plans], bool)
        | np.array(has_nested_values, bool)
        | ~mask_decodable_chunks(chunks)
        | (chunks["new_width"] == 0)
        | may_gain_levels
        | (stays_required & (chunks["adds_nulls"] == 1))
    )
    requires_rows = np.array([_requires_row_order(plan, has_groups) for plan in plans], bool)
    chunks["route"] = np.where(is_spliced, SPLICE, DECODE)
    chunks["by_rows"] = requires_rows & ~is_spliced

    safe_min, safe_max = safe_ranges.T
    is_in_safe_range = (safe_min <= chunks["stated_min"]) & (chunks["stated_max"] <= safe_max)
    chunks["needs_counts"] = ~is_in_safe_range


def _requires_arrow(plan: Plan, has_groups: bool) -> bool:
    """Return whether the column must be decoded as Arrow arrays, aligned with other columns."""
    return plan.norm_group is not None or (has_groups and plan.shape != SCALAR)


def _requires_row_order(plan: Plan, has_groups: bool) -> bool:
    """Return whether the transform must know each value's row or vector position.

    In any scope, a value is compared with the training range of its group and position.
    """
    return plan.scope is not Scope.VALUE or has_groups or plan.shape == VECTOR


def _get_filled_vector_width(plan: Plan) -> int:
    """Return the number of items with which `plan` replaces a null vector, or 0 if it does not."""
    return plan.width if plan.shape == VECTOR and plan.fills_nulls else 0
