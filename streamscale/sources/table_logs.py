"""Directories in which a log, and not the listing, says which files hold the data."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import compress
from typing import NamedTuple
from urllib.parse import unquote

from streamscale.errors import DataError, FormatError, NotFoundError
from streamscale.sources.delta import table_log
from streamscale.storage.location import Location
from streamscale.storage.stores import EntryType, get_store, map_requests

_ICEBERG_LOG = "metadata"
_HUDI_LOG = ".hoodie"
_SPARK_LOG = "_spark_metadata"
LOG_NAMES = (table_log.LOG_DIRECTORY, _ICEBERG_LOG, _HUDI_LOG, _SPARK_LOG)
"""The names of the subdirectories that may make a directory a table."""

_SUGGESTIONS = {
    table_log.LOG_DIRECTORY: (
        "the Delta table {}; pass that directory itself, with where to select rows"
    ),
    _ICEBERG_LOG: "the Iceberg table {}; pass polars.scan_iceberg(...) as the source",
    _HUDI_LOG: "the Hudi table {}; pass an Arrow dataset or a polars LazyFrame of its snapshot",
}
_ICEBERG_METADATA = r"(v?\d[\w-]*|[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?"
_SPARK_BATCH = re.compile(r"(\d+)(\.compact)?")


class TableLog(NamedTuple):
    directory: Location
    name: str
    """One of `LOG_NAMES`."""


def list_possible_logs(directories: Iterable[Location]) -> set[TableLog]:
    """Return the logs that would put one of `directories` within a table, at any depth."""
    ancestors: set[Location] = set()
    for directory in directories:
        for ancestor in (directory, directory.resolve_links()):
            while ancestor not in ancestors:
                ancestors.add(ancestor)
                ancestor = ancestor.parent
    return {TableLog(ancestor, name) for ancestor in ancestors for name in LOG_NAMES}


def find_uncommitted_files(
    files: Collection[Location], possible_logs: Collection[TableLog], *, are_named: bool = False
) -> set[Location]:
    """Return those of `files` that a Spark streaming log omits.

    Raise `DataError` if a file belongs to a table whose files may hold deleted rows. Files of a
    Delta table that `are_named` one by one are accepted if all of their rows are live.
    """
    candidates = sorted(possible_logs)
    if not files or not candidates:
        return set()
    are_logs = map_requests(_is_log, candidates, candidates[-1].directory)
    uncommitted = set()
    for log in compress(candidates, are_logs):
        paths = _find_files_within(log.directory, files)
        if not paths:
            continue
        if log.name == _SPARK_LOG:
            is_committed = _read_spark_log(log.directory / log.name)
            uncommitted |= {file for file, path in paths.items() if not is_committed(path)}
            continue
        is_named_delta = are_named and log.name == table_log.LOG_DIRECTORY
        if not (is_named_delta and _has_only_live_rows(log.directory, paths.values())):
            raise DataError(
                f"{next(iter(paths))} may hold deleted rows, since it belongs to "
                + _SUGGESTIONS[log.name].format(log.directory)
            )
    return uncommitted


def find_dataset_cache_files(arrow_files: Iterable[Location]) -> set[Location]:
    """Return the files in Hugging Face dataset directories that are not the dataset's shards."""
    names_by_directory: dict[Location, set[str]] = {}
    for file in arrow_files:
        names_by_directory.setdefault(file.parent, set()).add(file.name)
    cache_files = set()
    for directory, names in names_by_directory.items():
        store = get_store(directory)
        if store.get_entry_type(directory / "dataset_info.json") is not EntryType.FILE:
            continue
        if store.get_entry_type(directory / "state.json") is EntryType.FILE:
            other_names = names - _read_shard_names(directory, names)
        else:  # the cache of `load_dataset` lists no shards
            other_names = {name for name in names if name.startswith("cache-")}
        cache_files |= {directory / name for name in other_names}
    return cache_files


def _read_shard_names(directory: Location, listed_names: Collection[str]) -> set[str]:
    store = get_store(directory)
    state = directory / "state.json"
    try:
        names = {str(shard["filename"]) for shard in json.loads(store.read(state))["_data_files"]}
    except (ValueError, LookupError, TypeError) as error:
        raise FormatError(
            f"{state} does not list the dataset's shards; save the dataset again"
        ) from error
    for name in sorted(names.difference(listed_names)):
        if store.get_entry_type(directory / name) is EntryType.ABSENT:
            raise NotFoundError(
                f"cannot read {directory / name}: {state} lists it, but it is missing"
            )
    return names


def _is_log(log: TableLog) -> bool:
    location = log.directory / log.name
    store = get_store(location)
    # Permissions may end at the source. A store that is down has failed the listing already.
    with suppress(OSError):
        if store.get_entry_type(location) is not EntryType.DIRECTORY:
            return False
        if log.name != _ICEBERG_LOG:
            return True
        entries = store.walk_directory(location, lambda _: False)
        return any(re.fullmatch(_ICEBERG_METADATA, entry.path) for entry in entries)
    return False


def _find_files_within(directory: Location, files: Iterable[Location]) -> dict[Location, str]:
    """Return each file that lies in `directory`, with its relative path."""
    paths = {}
    for file in files:
        actual = (
            file if directory.contains_location(file) else file.parent.resolve_links() / file.name
        )
        if directory.contains_location(actual):
            paths[file] = actual.relative_to(directory)
    return paths


def _has_only_live_rows(table: Location, paths: Iterable[str]) -> bool:
    """Return whether the relative `paths` of a Delta `table` can be read as plain Parquet."""
    files = table_log.list_live_files(table)
    live_paths = {file.path for file in files if file.deletion_vector is None}
    return live_paths.issuperset(paths) and files[0].table.mapping_mode == "none"


def _read_spark_log(log: Location) -> Callable[[str], bool]:
    """Return a test of whether a relative path was committed.

    The log has absolute URIs, and the directory may have moved since they were written.
    """
    store = get_store(log)
    matches = (
        _SPARK_BATCH.fullmatch(entry.path) for entry in store.walk_directory(log, lambda _: False)
    )
    batches = sorted(filter(None, matches), key=lambda match: int(match[1]))
    first_batch = max((int(match[1]) for match in batches if match[2]), default=0)
    batch_files = [log / match[0] for match in batches if int(match[1]) >= first_batch]

    paths_by_name: dict[str, set[str]] = {}
    for file, content in zip(batch_files, map_requests(store.read, batch_files, log), strict=True):
        try:
            # The first line is the version of the format.
            for entry in map(json.loads, content.splitlines()[1:]):
                path = unquote(entry["path"])
                paths = paths_by_name.setdefault(path.rpartition("/")[2], set())
                paths.add(path)
                if entry["action"] != "add":
                    paths.remove(path)
        except (ValueError, LookupError, TypeError) as error:
            raise FormatError(
                f"cannot read the Spark streaming log {file}: it is malformed"
            ) from error

    def is_committed(relative_path: str) -> bool:
        paths = paths_by_name.get(relative_path.rpartition("/")[2], ())
        return any(path.endswith(f"/{relative_path}") for path in paths)

    return is_committed
