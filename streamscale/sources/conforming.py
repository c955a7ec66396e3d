"""Reading a file as if it had the schema of its entire dataset."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

import pyarrow as pa

from streamscale.columnar import declared_types
from streamscale.columnar.schema import Schema
from streamscale.errors import DataError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import get_first_line
from streamscale.model.schema import index_fields
from streamscale.sources.dataset import Dataset
from streamscale.sources.source import Source


@fast_dataclass(frozen=False, kw_only=True)
class ConformedSource(Source):
    """A source whose batches are padded with null columns, reordered and cast to `schema`."""

    original: Source

    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        schema = self.schema.arrow
        original_names = None
        if field_names is not None:
            column_names = {self.schema.fields[name].path[0] for name in field_names}
            schema = pa.schema(column for column in schema if column.name in column_names)
            original_names = [
                name for name in self.original.schema.arrow.names if name in column_names
            ]
            # Some readers count no rows if no column is read.
            original_names = original_names or self.original.schema.arrow.names[:1]
        for batch in self.original.iter_batches(original_names, index_range, thread_count):
            arrays = dict(zip(index_fields(batch.schema), batch.columns, strict=True))
            padded_arrays = [
                arrays[key] if key in arrays else self._build_absent_column(batch, key)
                for key in index_fields(schema)
            ]
            yield cast_arrays(padded_arrays, schema)

    def _build_absent_column(self, batch: pa.RecordBatch, key: tuple[str, int]) -> pa.Array:
        """Return the partition value with the name in `key`, repeated, or else nulls."""
        name, _ = key
        if name in self.original.schema.fields:  # another column has the same name
            return pa.nulls(batch.num_rows)
        return self.original.get_leaf_array(batch, name)


@fast_dataclass(frozen=False, kw_only=True)
class ConcatenatedSource(Source):
    """All sources of a dataset as one table, with their partition keys as further columns."""

    parts: Sequence[Source]

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> ConcatenatedSource:
        columns = dataset.schema.without_partition_keys(dataset.outer_partition_keys).to_arrow()
        metadata = dataset.sources[0].schema.arrow.metadata
        return cls(
            label=dataset.sources[0].label,
            schema=Schema.from_arrow(columns.with_metadata(metadata or {})),
            size=dataset.size,
            parts=dataset.sources,
        )

    def list_parts(self) -> Sequence[Source]:
        return self.parts

    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        for original in self.parts:
            source = conform_source(original, self.schema.arrow)
            yield from source.iter_batches(field_names, None, thread_count)


def conform_source(
    original: Source, columns: pa.Schema, scaled_names: Collection[str] = ()
) -> Source:
    """Return `original` with the dataset's `columns`.

    The columns in `scaled_names` keep their stored types, in which their sentinels are compared.
    """
    if original.schema.arrow.equals(columns):
        return original
    schema = _build_conformed_schema(original.schema, columns, frozenset(scaled_names))
    if schema.arrow.equals(original.schema.arrow):
        return original
    return ConformedSource(**original.copy_base_fields(schema), original=original)


@lru_cache(maxsize=16)  # so that consecutive files with one schema still share one
def _build_conformed_schema(
    original: Schema, columns: pa.Schema, scaled_names: frozenset[str]
) -> Schema:
    new_fields = index_fields(columns)
    retyped_names = set()
    for key, column in index_fields(original.arrow).items():
        if column.name in scaled_names and not pa.types.is_null(column.type):
            new_fields[key] = new_fields[key].with_type(column.type)
        elif column.type != new_fields[key].type:
            retyped_names.add(column.name)
    metadata = _remove_stale_metadata(original.arrow.metadata or {}, retyped_names)
    return Schema.from_arrow(pa.schema(new_fields.values(), metadata))


def cast_arrays(arrays: Sequence[pa.Array], schema: pa.Schema) -> pa.RecordBatch:
    """Return the arrays as a batch of `schema`, or raise if a cast would change a value."""
    columns = map(_cast_array, arrays, schema, strict=True)
    return pa.RecordBatch.from_arrays(list(columns), schema=schema)


def _cast_array(array: pa.Array, column: pa.Field) -> pa.Array:
    if array.type == column.type:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), column.type)
    try:
        return array.cast(column.type)
    except pa.ArrowException as error:
        raise DataError(
            f"column {column.name!r} is {array.type} here, and cannot be cast to {column.type}, "
            f"its type in the whole dataset ({get_first_line(error)}); give it one type in all "
            "files"
        ) from error


def _remove_stale_metadata(
    metadata: Mapping[bytes, bytes], retyped_names: Collection[str]
) -> dict[bytes, bytes]:
    """Remove the embedded schemas, which readers would trust over the new one."""
    stale_keys = (declared_types.SPARK, declared_types.HUGGING_FACE, declared_types.PANDAS)
    remaining = {key: value for key, value in metadata.items() if key not in stale_keys}
    # pandas accepts a description of only some columns, and needs it to restore its index.
    with suppress(*declared_types.MALFORMED_DOCUMENT_ERRORS):
        document = json.loads(metadata[declared_types.PANDAS])
        document["columns"] = [
            column for column in document["columns"] if column["field_name"] not in retyped_names
        ]
        remaining[declared_types.PANDAS] = json.dumps(document).encode()
    return remaining
