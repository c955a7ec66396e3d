"""The values and types of a dataset's partition keys."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from urllib.parse import unquote

import pyarrow as pa

from streamscale.columnar.schema import Schema
from streamscale.model.groups import KeyType
from streamscale.model.schema import DatasetSchema
from streamscale.sources.delta.table_log import HIVE_NULL
from streamscale.sources.discovery import DataFile, Discovery
from streamscale.sources.source import Partitions, Source

_INT64 = re.compile(r"0|-?[1-9][0-9]{0,17}")
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


def assign_partitions(
    sources: Sequence[Source],
    files: Sequence[DataFile],
    discovery: Discovery,
    stored_schema: DatasetSchema | None,
) -> dict[str, pa.DataType]:
    """Give each of `sources` the partition values of its file, and return each key's type.

    Types are resolved over all of `discovery.files`, so they do not depend on which files a job
    opens. A table format's types come first. Otherwise a key that was a string in training stays
    one, and any other is int64 if all of its values are plain integers.
    """
    string_keys = _list_string_columns(stored_schema)
    arrow_types = {}
    key_types = {}
    integer_keys = set()
    for key, values in _collect_values(discovery.files).items():
        from streamscale.model.keys import get_key_type, infer_key_type

        is_integer = all(map(_INT64.fullmatch, values))
        if key in discovery.partition_types:
            arrow_types[key] = discovery.partition_types[key]
            key_types[key] = get_key_type(arrow_types[key])
        elif key in string_keys:
            arrow_types[key] = pa.string()
            key_types[key] = KeyType.TEXT
        else:
            arrow_types[key] = pa.int64() if is_integer else pa.string()
            key_types[key] = infer_key_type(values, KeyType.NUMERIC_TEXT)
        if is_integer and pa.types.is_integer(arrow_types[key]):
            integer_keys.add(key)

    @cache  # so that the files of one directory share their mappings
    def parse_partitions(directories: Sequence[str]) -> Partitions:
        partitions: dict[str, str | int | None] = {}
        for key, value in map(parse_partition_directory, directories):
            partitions[key] = value
            if value is not None and key in integer_keys:
                partitions[key] = int(value)
        return partitions

    @cache
    def select_key_types(keys: Sequence[str], schema: Schema) -> dict[str, KeyType]:
        return {key: key_types[key] for key in keys if key not in schema.fields}

    for source, file in zip(sources, files, strict=True):
        source.partitions = parse_partitions(file.partition_directories)
        source.partition_types = select_key_types(tuple(source.partitions), source.schema)
    return arrow_types


def parse_partition_directory(name: str) -> tuple[str, str | None]:
    """Return the key and the value of a directory named `key=value`, with None for Hive's null."""
    key, value = map(unquote, name.split("=", 1))
    return key, None if value == HIVE_NULL else value


def _collect_values(files: Iterable[DataFile]) -> dict[str, set[str]]:
    """Return the distinct non-null values of each partition key."""
    directories = dict.fromkeys(name for file in files for name in file.partition_directories)
    values: dict[str, set[str]] = {}
    for key, value in map(parse_partition_directory, directories):
        key_values = values.setdefault(key, set())
        if value is not None:
            key_values.add(value)
    return values


def _list_string_columns(schema: DatasetSchema | None) -> Collection[str]:
    if schema is None:
        return ()
    return {column.name for column in schema.to_arrow() if column.type in _STRING_TYPES}
