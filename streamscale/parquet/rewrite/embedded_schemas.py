"""Updating the schemas that libraries embed in a footer's key-value metadata.

Readers trust an embedded schema over the Parquet schema, so a stale one gives wrong types.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import pyarrow as pa

from streamscale.columnar import declared_types
from streamscale.columnar.schema import get_numeric_type_name
from streamscale.parquet.arrow_schema import EmbeddedSchema
from streamscale.parquet.rewrite.changes import ColumnChange, apply_changes_to_schema
from streamscale.parquet.schema import ARROW_SCHEMA_KEY, KeyValuePairs

type Changes = tuple[ColumnChange, ...]

# Schemas that we cannot update. Without them, readers fall back to the Parquet schema.
_DROPPED_KEYS = (b"avro.schema", b"iceberg.schema", b"pig.schema", b"r")
_DROPPED_KEY_PREFIXES = (b"parquet.avro.", b"parquet.proto.", b"thrift.", b"writer.model.")
_SPARK_TYPES = {
    "bool": "boolean",
    "int8": "byte",
    "int16": "short",
    "int32": "integer",
    "int64": "long",
    "float16": "float",  # Spark cannot read float16, but this lets it read the other columns
    "float32": "float",
    "float64": "double",
}


def update_metadata(
    metadata: Mapping[bytes, bytes], changes: Changes, dropped_prefix: bytes
) -> dict[bytes, bytes]:
    """Return the result of a `MetadataUpdater` for a single mapping."""
    return MetadataUpdater(changes, dropped_prefix).update_metadata(metadata)


class MetadataUpdater:
    """Applies `changes` to key-value metadata, and caches the entries that several files share.

    Keys that start with `dropped_prefix` are removed.
    """

    def __init__(self, changes: Changes, dropped_prefix: bytes) -> None:
        self._changes = changes
        self._dropped_prefixes = (*_DROPPED_KEY_PREFIXES, dropped_prefix)
        self._updated_values: dict[tuple[bytes, bytes], bytes] = {}
        self._updated_arrow_schemas: dict[tuple[bytes, KeyValuePairs], bytes] = {}
        # The most recent Arrow schema, before and after the changes.
        self._input_schema = pa.schema([])
        self._output_schema = pa.schema([])

    def update_metadata(
        self, metadata: Mapping[bytes, bytes], added_entries: KeyValuePairs = ()
    ) -> dict[bytes, bytes]:
        """Return `metadata` with each embedded schema updated, or removed if that is impossible.

        `added_entries` go into the result and into its embedded Arrow schema, whose metadata is
        all that `pq.read_table` returns.
        """
        updated = {}
        for key, value in metadata.items():
            if key in _DROPPED_KEYS or key.startswith(self._dropped_prefixes):
                continue
            with suppress(*declared_types.MALFORMED_DOCUMENT_ERRORS, OSError):
                if key == declared_types.PANDAS:
                    updated[key] = self._update_pandas_value(value)
                elif key == ARROW_SCHEMA_KEY:
                    updated[key] = self._update_arrow_schema(value, added_entries)
                elif key in _JSON_UPDATERS:
                    updated[key] = self._update_json_value(key, value)
                else:
                    updated[key] = value
        return updated | dict(added_entries)

    def _update_json_value(self, key: bytes, value: bytes) -> bytes:
        """Return the updated form of the schema `value`, whose format `key` identifies."""
        if (key, value) not in self._updated_values:
            document = json.loads(value)
            _JSON_UPDATERS[key](document, self._changes)
            self._updated_values[key, value] = json.dumps(document).encode()
        return self._updated_values[key, value]

    def _update_arrow_schema(self, encoded_schema: bytes, added_entries: KeyValuePairs) -> bytes:
        cache_key = (encoded_schema, added_entries)
        if cache_key not in self._updated_arrow_schemas:
            schema, int128_indexes = EmbeddedSchema.decode(encoded_schema)
            fields_only = schema.remove_metadata()
            if not fields_only.equals(self._input_schema, check_metadata=True):
                self._output_schema = apply_changes_to_schema(schema, self._changes)
                self._input_schema = fields_only
            metadata = self.update_metadata(schema.metadata or {}, added_entries)
            updated = EmbeddedSchema(self._output_schema.with_metadata(metadata), int128_indexes)
            self._updated_arrow_schemas[cache_key] = updated.encode()
        return self._updated_arrow_schemas[cache_key]

    def _update_pandas_value(self, value: bytes) -> bytes:
        """Update pandas' JSON document, which has counts that differ among the files of a dataset.

        Each count is replaced by its index during the update, so that files share a cache entry.
        """
        # Splitting gives (other text, JSON key, count) triples, and then the remaining text.
        count_positions = slice(2, None, 3)
        parts = declared_types.PANDAS_COUNTS.split(value)
        counts = parts[count_positions]
        parts[count_positions] = [b"%d" % index for index in range(len(counts))]
        updated_value = self._update_json_value(declared_types.PANDAS, b"".join(parts))
        parts = declared_types.PANDAS_COUNTS.split(updated_value)
        parts[count_positions] = [counts[int(index)] for index in parts[count_positions]]
        return b"".join(parts)


def _update_pandas_schema(document: Any, changes: Changes) -> None:
    """Apply `changes` in place to pandas' parsed JSON metadata."""
    columns = {column.get("field_name", column["name"]): column for column in document["columns"]}
    for change in changes:
        if change.appended_name:
            # pandas needs no entry, but would convert the name to the type of the other labels.
            document["column_indexes"] = []
            continue
        column = columns.get(change.path[0])
        if column is None:
            continue
        is_list = str(column["pandas_type"]).startswith(("list", "object"))
        is_nested = is_list or len(change.path) > 1
        if is_nested or pa.types.is_decimal(change.value_type):
            type_name: str | None = "object"
        else:
            type_name = get_numeric_type_name(change.value_type)
        column.update(pandas_type=type_name, numpy_type=type_name, metadata=None)


def _update_hugging_face_schema(document: Any, changes: Changes) -> None:
    """Apply `changes` in place to the parsed JSON metadata of a Hugging Face dataset."""
    document.pop("fingerprint", None)  # a cache key that identifies the old values
    for change in changes:
        if change.appended_name:  # a column without a feature has the type of its field
            continue
        feature = document["info"]["features"]
        with suppress(KeyError):  # a column may have been added without a feature
            for name in change.path:
                feature = declared_types.unwrap_list_feature(feature[name])
            feature.clear()
            feature.update(dtype=get_numeric_type_name(change.value_type), _type="Value")


def _update_spark_schema(document: Any, changes: Changes) -> None:
    """Apply `changes` in place to Spark's parsed JSON StructType."""
    columns = _get_spark_fields(document)
    for change in changes:
        node = columns[change.path[0]]
        for name in change.path[1:]:
            node = _get_spark_fields(node["type"])[name]
        if change.appended_name:
            node = deepcopy(node) | {"name": change.appended_name, "nullable": True, "metadata": {}}
            document["fields"].append(node)
        node.get("metadata", {}).pop("ml_attr", None)  # it describes the old values
        type_key = "type"
        nullable_key = "nullable"
        while isinstance(node[type_key], dict):  # descend into an ArrayType
            node = node[type_key]
            type_key = "elementType"
            nullable_key = "containsNull"
        node[nullable_key] |= change.adds_nulls
        node[type_key] = _format_spark_type(change.value_type)


def _get_spark_fields(struct_type: Any) -> dict[str, Any]:
    """Return the fields of a StructType's JSON object, by name."""
    return {field["name"]: field for field in struct_type["fields"]}


def _format_spark_type(arrow_type: pa.DataType) -> str:
    if pa.types.is_decimal(arrow_type):
        return f"decimal({arrow_type.precision},{arrow_type.scale})"
    return _SPARK_TYPES[str(get_numeric_type_name(arrow_type))]


_JSON_UPDATERS: dict[bytes, Callable[[Any, Changes], None]] = {
    declared_types.PANDAS: _update_pandas_schema,
    declared_types.HUGGING_FACE: _update_hugging_face_schema,
    declared_types.SPARK: _update_spark_schema,
}
