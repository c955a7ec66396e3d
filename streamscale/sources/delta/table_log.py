"""The log of a Delta table, as `deltalake` reads it: the schema and the live files."""

import datetime
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa

from streamscale.errors import DataError, FormatError, require_extra
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import get_first_line
from streamscale.storage.location import Location
from streamscale.storage.stores import get_store, list_files, map_requests

LOG_DIRECTORY = "_delta_log"
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_COMMIT = re.compile(r"\d{20}\.")
_ABSOLUTE_PATH = re.compile(r"\w+:/|/")
_SUPPORTED_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}
_MAPPING_KEYS = ("delta.columnMapping.id", "delta.columnMapping.physicalName")


@fast_dataclass
class DeltaTable:
    """What all files of a table share."""

    location: Location
    schema: pa.Schema
    """Without the partition columns. The metadata of its fields holds the column mapping."""
    partition_types: Mapping[str, pa.DataType]
    mapping_mode: str
    """`none`, `name` or `id`."""
    schema_digest: str


@fast_dataclass
class DeltaFile:
    """A live data file, as the log describes it."""

    table: DeltaTable
    path: str
    """Relative to the table."""
    partitioned_path: str
    """Its name below the `key=value` directories of its partition values."""
    deletion_vector: Mapping[str, Any] | None
    """The descriptor, with the keys of the Delta protocol."""

    @property
    def state(self) -> str:
        """A digest of what determines its rows, besides its bytes."""
        return _compute_digest([self.table.schema_digest, self.deletion_vector])


def list_live_files(location: Location) -> list[DeltaFile]:
    """Return the data files of the latest version of the table at `location`."""
    with require_extra("delta"):
        import deltalake

    with _open_log_locally(location) as path, translate_delta_errors(location):
        snapshot = deltalake.DeltaTable(path)
        table = _describe_table(location, snapshot)
        actions = pa.table(snapshot.get_add_actions(flatten=False))
    names = [
        name for name in ("path", "partition", "deletion_vector") if name in actions.schema.names
    ]
    return [_describe_file(table, action) for action in actions.select(names).to_pylist()]


def resolve_path(table_location: Location, uri: str) -> str:
    """Return a path from the log relative to the table, which must contain it."""
    if not _ABSOLUTE_PATH.match(uri):
        return unquote(uri)
    # Hadoop writes `file:/path`, and has its own scheme for S3.
    text = re.sub(r"^file:/+", "/", re.sub(r"^s3a:", "s3:", unquote(uri)))
    location = Location.parse(text)
    if not table_location.contains_location(location):
        raise _create_unsupported_error(table_location, "files outside its directory")
    return location.relative_to(table_location)


@contextmanager
def translate_delta_errors(location: Location) -> Iterator[None]:
    """Raise the errors of `deltalake` as a `FormatError` that names the table."""
    from deltalake.exceptions import DeltaError

    try:
        yield
    except (DeltaError, OSError, pa.ArrowException) as error:
        raise FormatError(
            f"cannot read the Delta table {location}: {get_first_line(error)}"
        ) from error


def _describe_table(location: Location, snapshot: Any) -> DeltaTable:
    if unsupported := set(snapshot.protocol().reader_features or ()) - _SUPPORTED_FEATURES:
        raise _create_unsupported_error(location, f"the reader feature {min(unsupported)}")
    metadata = snapshot.metadata()
    mapping_mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
    schema = pa.schema(snapshot.schema().to_arrow())
    partition_types = {key: schema.field(key).type for key in metadata.partition_columns}
    columns = pa.schema(column for column in schema if column.name not in partition_types)
    structure = json.loads(snapshot.schema().to_json(), object_hook=_remove_annotations)
    digest = _compute_digest([structure, mapping_mode, metadata.partition_columns])
    return DeltaTable(location, columns, partition_types, mapping_mode, digest)


def _remove_annotations(node: dict[str, Any]) -> dict[str, Any]:
    """Keep only the column mapping in a field's metadata, since a comment changes no row."""
    if isinstance(metadata := node.get("metadata"), dict):
        node["metadata"] = {key: metadata[key] for key in _MAPPING_KEYS if key in metadata}
    return node


def _describe_file(table: DeltaTable, action: Mapping[str, Any]) -> DeltaFile:
    path = resolve_path(table.location, action["path"])
    components = [
        f"{quote(key, safe='')}={_format_partition_value(action['partition'][key])}"
        for key in table.partition_types
    ]
    components.append(path.rpartition("/")[2])
    return DeltaFile(table, path, "/".join(components), action.get("deletion_vector"))


def _format_partition_value(value: object) -> str:
    """Return the value as Delta's writers encode it in the name of a directory."""
    if value is None or value == "":
        return HIVE_NULL
    if isinstance(value, bytes):
        return quote(value, safe="")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime):
        value = value.strftime("%Y-%m-%d %H:%M:%S.%f")
    return quote(str(value), safe="")


def _compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _create_unsupported_error(location: Location, feature: str) -> DataError:
    return DataError(
        f"the Delta table {location} uses {feature}, which is not supported; export it to Parquet "
        "with the engine that wrote it, and pass that directory"
    )


@contextmanager
def _open_log_locally(location: Location) -> Iterator[str]:
    """Yield a local path with the table's log.

    The log of a table in a store is copied, so that `deltalake` needs no credentials of its own.
    """
    if location.is_local:
        yield location.path
        return
    log = location / LOG_DIRECTORY
    store = get_store(location)
    names = [name for name in list_files(log) if ".." not in name]
    if "_last_checkpoint" in names and (
        version := re.search(rb'"version":\s*(\d+)', store.read(log / "_last_checkpoint"))
    ):
        first_name = version[1].decode().zfill(20)
        names = [name for name in names if not _COMMIT.match(name) or name >= first_name]

    with TemporaryDirectory() as directory:

        def copy_file(name: str) -> None:
            path = Path(directory, LOG_DIRECTORY, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(store.read(log / name))

        map_requests(copy_file, names, log)
        yield directory
