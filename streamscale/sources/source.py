"""`Source`: one file, query or frame that has a known schema and can be read repeatedly."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from streamscale.columnar.batches import BATCH_BYTES
from streamscale.columnar.columns import get_struct_field, read_blocks
from streamscale.columnar.numbers import wrap_as_arrow
from streamscale.columnar.row_selection import GroupIdResolver, RowPermutation, RowRules
from streamscale.columnar.schema import Schema
from streamscale.columnar.stacking import is_stackable, iter_stacked_columns
from streamscale.columnar.strings import build_string_array
from streamscale.errors import DataError, FormatError, OptionError
from streamscale.execution.workers import report_progress
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.blocks import Blocks
from streamscale.messages import format_option
from streamscale.model.groups import KeyType
from streamscale.model.plan import NULL_DTYPE, SCALAR, Plan
from streamscale.serialization.footer_record import FooterRecord
from streamscale.storage.location import Location

if TYPE_CHECKING:
    import polars as pl

type Partitions = Mapping[str, str | int | None]
"""The value of each partition key."""


@fast_dataclass(slots=True)
class Split:
    """The part of a source that one task reads."""

    size: int
    """Its estimated cost, in bytes."""
    index_range: range | None = None
    """Its row groups in a Parquet file, its rows in a table or array, or None for all."""
    stripe_index: int = 0
    stripe_count: int = 1
    """It has the columns `plans[stripe_index::stripe_count]` of a scan."""


@fast_dataclass(eq=False)
class Scan:
    """The columns and rows that a pass reads."""

    plans: Sequence[Plan]
    """The columns. A run's `column` is an index into these."""
    rules: RowRules = field(default_factory=RowRules)
    thread_count: int = 1
    """The number of threads for a reader that parallelizes internally."""
    is_read_only: bool = False
    """Whether the pass never modifies values, so that blocks may be views of the source."""
    accepts_moments: bool = False
    """Whether the pass needs only moments and samples.

    A source may then yield `MomentBlocks`, `InterleavedBlocks`, and float32 values.
    """

    # Every split needs these, and a wide table has thousands of plans.
    @cached_property
    def list_plans(self) -> list[Plan]:
        """The plans of the columns that hold lists."""
        return [plan for plan in self.plans if plan.shape != SCALAR]

    @cached_property
    def has_sentinels(self) -> bool:
        return any(plan.sentinels for plan in self.plans)


@fast_dataclass(frozen=False, kw_only=True)
class Source(ABC):
    """The base class of all readers. A subclass must implement only `iter_batches`."""

    label: str
    """Its name in messages."""
    schema: Schema
    size: int = 0
    """Its size in bytes, or 0 if that is unknown."""
    relative_path: str = "part-0.parquet"
    """The path of its output within an output directory."""
    location: Location | None = None
    version_tag: str = ""
    """The file's version when it was opened, against which later reads are checked."""
    tail_digest: str | None = None
    """A digest of the file's last bytes, which identifies it in scaler files of version 1 or 2."""
    partitions: Partitions = field(default_factory=dict)
    partition_types: Mapping[str, KeyType] = field(default_factory=dict)
    unnamed_index: str | None = None
    """The first column of a text file, if its header is empty, as that of a pandas index is."""
    footer_record: FooterRecord = field(default_factory=FooterRecord)
    files_read: Sequence[Location] = ()
    """The files that a query or an Arrow dataset is known to read."""
    reads_other_files: bool = False
    """Whether it may read files that are not in `files_read`."""
    unscaled_file_by_column: Mapping[str, str] = field(default_factory=dict)
    """For each column that is scaled in only some of `files_read`, a file in which it is not."""
    supports_page_rewrite: ClassVar[bool] = False
    """Whether its output is written page by page, and therefore has about the same size."""
    is_array: ClassVar[bool] = False
    """Whether all columns are features, so that a fit skips no binary or identifier column."""

    @property
    def full_schema(self) -> pa.Schema:
        """The schema of all columns, including those of a frame that were not converted."""
        return self.schema.arrow

    @property
    def polars_scan_path(self) -> str | None:
        """Its path, if `polars.scan_parquet` would return the same data as `iter_batches`."""
        return None

    @property
    def inner_partition_keys(self) -> list[str]:
        """Its partition keys, except those of directories above the path that the user gave."""
        if self.location is None:
            return list(self.partitions)
        path = unquote(f"/{self.relative_path}")
        return [key for key in self.partitions if f"/{key}=" in path]

    def list_parts(self) -> Sequence[Source]:
        """Return the sources that this one concatenates, or only itself."""
        return [self]

    def plan_splits(self, column_count: int, target_bytes: int) -> list[Split]:
        """Return splits of about `target_bytes` each, for a scan of `column_count` columns."""
        return [Split(self.size)]

    def plan_output_splits(self, part_size: int) -> list[Split]:
        """Return splits of about `part_size` bytes, which can each be written as one file."""
        raise OptionError(
            f"{format_option('part_size')} splits Parquet files, which {self.label} is not"
        )

    def list_row_group_row_counts(self) -> list[int]:
        """Return the row count of each row group, or an empty list unless there are several."""
        return []

    def get_lazy_frame(self) -> pl.LazyFrame | None:
        """Return the polars query that this source wraps, if any."""
        return None

    def select_shard(
        self, field_names: Sequence[str], shard_index: int, shard_count: int
    ) -> Source | None:
        """Return the rows whose hash of `field_names` falls in one of `shard_count` shards.

        Return None if the row order is deterministic, so that rows can be sharded by index.
        """
        return None

    @abstractmethod
    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows as record batches.

        Args:
            field_names: The fields whose columns are read, or None for all columns.
            index_range: The `Split.index_range` to read, or None for all rows.
            thread_count: The number of threads that the reader may use.
        """

    def iter_compact_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        """Like `iter_batches`, but any array may be compact, as `columnar.compact` defines it."""
        return self.iter_batches(field_names, index_range, thread_count)

    def iter_blocks(
        self, scan: Scan, split: Split, resolve_group_ids: GroupIdResolver | None
    ) -> Iterator[tuple[int, Blocks]]:
        """Yield the values of `split` as pairs of a row count and blocks.

        A row that spans several blocks or stripes is counted only in the first.
        `resolve_group_ids` is None for a scan without groups.
        """
        column_indices = range(split.stripe_index, len(scan.plans), split.stripe_count)
        batches = self.iter_scan_batches(scan, column_indices, split.index_range)
        results = self.convert_to_blocks(batches, scan, column_indices, resolve_group_ids)
        for row_count, blocks in results:
            yield (row_count if split.stripe_index == 0 else 0), blocks

    def iter_row_blocks(
        self, scan: Scan, split: Split, resolve_group_ids: GroupIdResolver | None
    ) -> Iterator[tuple[int, Blocks]]:
        """Like `iter_blocks`, but each `Blocks` has all columns of its rows, as norms require."""
        if split.stripe_index != 0:  # the first stripe reads all columns
            return
        column_indices = range(len(scan.plans))
        batches = self.iter_scan_batches(scan, column_indices, split.index_range)
        for batch in _slice_wide_batches(batches, scan.plans):
            results = self.convert_to_blocks([batch], scan, column_indices, resolve_group_ids)
            row_counts, column_blocks = zip(*results, strict=True)
            yield sum(row_counts), Blocks.concatenate_blocks(column_blocks)

    def iter_scan_batches(
        self, scan: Scan, column_indices: Sequence[int], index_range: range | None
    ) -> Iterator[pa.RecordBatch]:
        """Yield batches with the fields from `list_scan_fields`."""
        field_names = self.list_scan_fields(scan, column_indices)
        return self.iter_batches(field_names, index_range, scan.thread_count)

    def list_scan_fields(self, scan: Scan, column_indices: Sequence[int]) -> list[str]:
        """Return the stored fields that `scan.rules` and the plans at `column_indices` read."""
        names = [scan.plans[index].name for index in column_indices]
        names += scan.rules.column_names
        return [name for name in names if name in self.schema.fields]

    def convert_to_blocks(
        self,
        batches: Iterable[pa.RecordBatch],
        scan: Scan,
        column_indices: Sequence[int],
        resolve_group_ids: GroupIdResolver | None,
    ) -> Iterator[tuple[int, Blocks]]:
        """Yield what `iter_blocks` does for `batches`, which may be compact if no rule applies."""
        plans = [scan.plans[index] for index in column_indices]
        stackable_names = self._find_stackable_columns(scan, column_indices)
        for batch in _slice_wide_batches(batches, plans):
            permutation = self.build_permutation(batch, scan.rules, resolve_group_ids)
            row_count = batch.num_rows if permutation is None else permutation.row_count
            stacked_indices = set()
            arrays = {index: batch.column(name) for index, name in stackable_names.items()}
            for blocks in iter_stacked_columns(arrays):
                stacked_indices.update(blocks.runs["column"].tolist())
                yield row_count, blocks
                row_count = 0
            for index, plan in zip(column_indices, plans, strict=True):
                if index not in stacked_indices:
                    leaf = self.get_leaf_array(batch, plan.name)
                    yield row_count, read_blocks(leaf, plan, index, permutation, scan.is_read_only)
                    row_count = 0

    def _find_stackable_columns(self, scan: Scan, column_indices: Sequence[int]) -> dict[int, str]:
        """Return the name of each of `column_indices` that is a top-level column of numbers."""
        if scan.rules.column_names:
            return {}
        name_by_index = {}
        for index in column_indices:
            plan = scan.plans[index]
            column = self.schema.fields.get(plan.name)
            if column is None or plan.shape != SCALAR:
                continue
            if is_stackable(self.schema.arrow.field(column.path[0]).type):
                name_by_index[index] = column.path[0]
        return name_by_index

    def describe_type_mismatch(self, plan: Plan) -> str | None:
        """Describe the field named `plan.name` if `plan` cannot scale it, as in "a list".

        Return None if the field is absent or compatible, and raise if its name is ambiguous.
        """
        column = self.schema.fields.get(plan.name)
        if column is None:
            return None
        if column.path[0] in self.schema.duplicate_names:
            raise DataError(
                f"{self.label} has several columns named {plan.name!r}; exclude that name"
            )
        if not column.is_numeric and column.type_name != plan.dtype:
            return column.skip_reason
        if column.is_list:
            return "a list" if plan.shape == SCALAR and not plan.accepts_lists else None
        if plan.shape != SCALAR and column.type_name != NULL_DTYPE:
            return "a single number"
        return None

    def has_nested_values(self, plan: Plan) -> bool:
        """Return whether a row may hold several scalars or vectors, which only pyarrow decodes."""
        column = self.schema.fields.get(plan.name)
        return column is not None and (column.is_nested or (column.is_list and plan.accepts_lists))

    def get_leaf_array(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        """Return the values of the field or partition key `name`, or nulls if there is neither."""
        if column := self.schema.fields.get(name):
            return get_struct_field(batch.column(column.path[0]), column.path[1:])
        partition_value = self.partitions.get(name)
        if partition_value is None:
            return pa.nulls(batch.num_rows)
        return pa.repeat(_to_arrow_scalar(partition_value), batch.num_rows)

    def iter_leaf_arrays(
        self, name: str, rows: range, index_range: range | None = None
    ) -> Iterator[pa.Array]:
        """Yield the values of the field `name` in `rows`, which are relative to `index_range`."""
        start = 0
        for batch in self.iter_batches([name], index_range, 1):
            if start + len(batch) > rows.start:
                array = self.get_leaf_array(batch, name)
                yield array[max(rows.start - start, 0) : rows.stop - start]
            start += len(batch)
            if start >= rows.stop:
                return

    def select_leaf_arrays(self, batch: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
        """Return a batch with the result of `get_leaf_array` for each of `names`."""
        arrays = [self.get_leaf_array(batch, name) for name in names]
        return pa.RecordBatch.from_arrays(arrays, names)

    def build_permutation(
        self, batch: pa.RecordBatch, rules: RowRules, resolve_group_ids: GroupIdResolver | None
    ) -> RowPermutation | None:
        """Apply `rules` to `batch`. Return None if they neither group, filter nor weight rows."""
        if not rules.column_names:
            return None
        return rules.build_permutation(
            self.select_leaf_arrays(batch, rules.column_names),
            resolve_group_ids,
            self.get_partition_key_types(rules.by),
        )

    def get_partition_key_types(self, key_names: Sequence[str]) -> list[KeyType]:
        """Return the type in which to parse each key that is text, as directory names are."""
        return [self.partition_types.get(name, KeyType.TEXT) for name in key_names]

    def copy_base_fields(self, schema: Schema) -> dict[str, Any]:
        """Return the constructor arguments of `Source` for this data with another `schema`."""
        arguments = {item.name: getattr(self, item.name) for item in fields(Source)}
        arguments["schema"] = schema
        return arguments

    @contextmanager
    def add_label_to_errors(self) -> Iterator[None]:
        """Prefix the message of a `DataError` with this file's label, unless it names the file."""
        try:
            yield
        except DataError as error:
            if self.location is None or isinstance(error, FormatError) or self.label in str(error):
                raise
            raise type(error)(f"{self.label}: {error}") from error


def track_progress(
    batches: Iterable[pa.RecordBatch], bytes_per_row: float
) -> Iterator[pa.RecordBatch]:
    """Yield `batches`, and after each report progress, which also checks for cancellation."""
    for batch in batches:
        yield batch
        report_progress(int(batch.num_rows * bytes_per_row))


def _slice_wide_batches(
    batches: Iterable[pa.RecordBatch], plans: Sequence[Plan]
) -> Iterator[pa.RecordBatch]:
    """Slice `batches` so that no column's blocks exceed `BATCH_BYTES`.

    A null or absent vector takes no memory in a batch, but its full width in blocks.
    """
    max_width = max((plan.width for plan in plans), default=1)
    max_row_count = max(BATCH_BYTES // (8 * max_width), 1)
    for batch in batches:
        if max_width == 1 or batch.num_rows <= max_row_count:
            yield batch
            continue
        for start in range(0, batch.num_rows, max_row_count):
            yield batch.slice(start, max_row_count)


def _to_arrow_scalar(value: str | int) -> pa.Scalar:
    """Convert without `pa.scalar`, whose import of pandas takes longer than a small job."""
    if isinstance(value, str):
        return build_string_array([value]).cast(pa.string())[0]
    return wrap_as_arrow(np.array([value], np.int64))[0]
