"""Expanding the user's paths, directories and globs into a list of data files."""

import os
import re
from collections.abc import Sequence
from dataclasses import field, replace
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from posixpath import commonpath, splitext

import pyarrow as pa

from streamscale.errors import DataError, NotFoundError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_names
from streamscale.model.schema import unify_types
from streamscale.sources import csv, table_logs, unsupported
from streamscale.sources.delta import table_log
from streamscale.storage.location import Location, PathLike
from streamscale.storage.stores import EntryType, get_store

PARQUET = "Parquet"
IPC = "Arrow IPC"
CSV = "CSV"
NPY = "NumPy"

_FORMAT_BY_SUFFIX = {
    ".parquet": PARQUET,
    ".parq": PARQUET,
    ".pq": PARQUET,
    ".pqt": PARQUET,
    ".arrow": IPC,
    ".arrows": IPC,
    ".feather": IPC,
    ".ipc": IPC,
    ".npy": NPY,
}
_WILDCARD = re.compile(r"[*?\[]")


@fast_dataclass
class Root:
    """One path that the user gave: a file, a directory, or a glob within a directory."""

    directory: Location
    pattern: tuple[str, ...] = ()
    """The components of the glob, relative to `directory`."""
    file: Location | None = None

    def contains_location(self, location: Location) -> bool:
        """Return whether this root would list a file at `location`, or in a directory there."""
        directory = self.directory.resolve_links()
        if self.file or not directory.contains_location(location):
            return False
        parts = location.relative_to(directory).split("/")
        child_parts = [*parts, "part.parquet"]
        return _match_glob(parts, self.pattern) or _match_glob(child_parts, self.pattern)


@fast_dataclass(slots=True)
class DataFile:
    """A file that was discovered, but not yet opened."""

    location: Location
    format: str
    """`PARQUET`, `IPC`, `CSV` or `NPY`."""
    root: Root
    relative_path: str = ""
    """Its path from the common parent of all roots."""
    is_link: bool = field(default=False, compare=False)
    logical_path: str = ""
    """The path that gives its partition keys and its name, if a table's log overrides those."""
    table_state: str = ""
    """A digest of what determines its rows besides its bytes, such as a deletion vector."""
    log_entry: table_log.DeltaFile | None = field(default=None, compare=False, repr=False)
    """Its entry in the log, if it belongs to a Delta table."""

    @property
    def partition_directories(self) -> tuple[str, ...]:
        """The `key=value` components of its path."""
        path = self.logical_path or self.location.path
        return _find_partition_directories(path.rpartition("/")[0])

    @property
    def output_path(self) -> str:
        """The path of its output within an output directory."""
        if self.format == CSV:
            return f"{csv.strip_text_suffix(self.relative_path)}.parquet"
        if self.format == IPC:
            return f"{splitext(self.relative_path)[0]}.parquet"
        return self.relative_path


@fast_dataclass(frozen=False)
class Discovery:
    """The result of listing all roots."""

    roots: list[Root] = field(default_factory=list)
    files: list[DataFile] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """The paths of the files within the roots that are not data."""
    has_links: bool = False
    """Whether a symbolic link was listed."""
    partition_types: dict[str, pa.DataType] = field(default_factory=dict)
    """The types of the partition keys that a table's schema declares."""


def discover_files(paths: Sequence[PathLike], *, as_text: bool = False) -> Discovery:
    """List the data files of `paths`, sorted by path.

    With `as_text`, a file that is given by name and has no known format is delimited text.
    """
    discovery = Discovery()
    for path in paths:
        location = Location.parse(path)
        with location.translate_io_errors("read"):
            root = _parse_root(location)
            files = _list_files(root, discovery, as_text)
        if not files:
            raise NotFoundError(f"{location} has no Parquet, Arrow, CSV or .npy files")
        discovery.roots.append(root)
        discovery.files += files
    _filter_named_files(discovery)

    files = discovery.files
    if len(discovery.roots) > 1 or discovery.has_links:
        files = _deduplicate_files(files)
    files.sort(key=lambda file: (file.location.path, file.location.store))
    discovery.files = _assign_relative_paths(files, discovery.roots)
    return discovery


def get_format_by_name(file_name: str) -> str | None:
    """Return the format that the suffix of `file_name` implies, if any."""
    suffix = file_name[file_name.rfind(".") :].lower()
    if suffix in _FORMAT_BY_SUFFIX:
        return _FORMAT_BY_SUFFIX[suffix]
    return CSV if csv.has_csv_suffix(file_name) else None


@lru_cache(maxsize=1024)
def _find_partition_directories(path: str) -> tuple[str, ...]:
    return tuple(name for name in path.split("/") if "=" in name[1:])


def _assign_relative_paths(files: Sequence[DataFile], roots: Sequence[Root]) -> list[DataFile]:
    """Return `files` with `relative_path`, which starts with the store if there are several."""
    has_several_stores = len({root.directory.store for root in roots}) > 1
    common_parent = commonpath([root.directory.path.lstrip("/") for root in roots])
    new_files = []
    for file in files:
        path = file.logical_path or file.location.path
        if has_several_stores:
            relative_path = (file.location.store.replace("://", "/") or "local") + path
        else:
            relative_path = path.lstrip("/").removeprefix(common_parent).lstrip("/")
        new_files.append(replace(file, relative_path=relative_path))
    return new_files


def _deduplicate_files(files: Sequence[DataFile]) -> list[DataFile]:
    """Drop each further path to a listed file, unless that path is in another partition.

    Links to a file outside the roots are all retained, since DVC and git-annex create those.
    """

    @cache
    def resolve_directory(store: str, path: str) -> str:
        return store + path if store else os.path.realpath(path)

    aliases_by_path: dict[str, list[DataFile]] = {}
    for file in files:
        directory, _, name = file.location.path.rpartition("/")
        path = os.path.join(resolve_directory(file.location.store, directory or "/"), name)
        aliases_by_path.setdefault(path, []).append(file)
    for path, aliases in list(aliases_by_path.items()):
        if aliases[0].is_link and (target := os.path.realpath(path)) in aliases_by_path:
            aliases_by_path[target] += aliases_by_path.pop(path)
    return [file for aliases in aliases_by_path.values() for file in _select_aliases(aliases)]


def _select_aliases(aliases: list[DataFile]) -> list[DataFile]:
    """Of several paths to one file, return those whose partitions no other path includes."""
    if len(aliases) == 1:
        return aliases
    selected: list[DataFile] = []
    for file in sorted(aliases, key=lambda file: (-len(file.partition_directories), file.location)):
        partitions = set(file.partition_directories)
        if not any(partitions.issubset(other.partition_directories) for other in selected):
            selected.append(file)
    return selected


def _parse_root(location: Location) -> Root:
    """Classify `location`. It is a glob only if nothing exists under its literal name."""
    store = get_store(location)
    entry_type = store.get_entry_type(location)
    if entry_type is EntryType.FILE:
        return Root(location.parent, file=location)
    if entry_type is EntryType.DIRECTORY:
        return Root(location)
    if entry_type is EntryType.OTHER:
        raise DataError(f"{location} is a pipe or a device, which cannot be read twice")
    if not _WILDCARD.search(location.path):
        raise FileNotFoundError
    pattern: list[str] = []
    while _WILDCARD.search(location.path) and store.get_entry_type(location) is EntryType.ABSENT:
        pattern.insert(0, location.name)
        location = location.parent
    return Root(location, tuple(pattern))


def _list_files(root: Root, discovery: Discovery, as_text: bool) -> list[DataFile]:
    """Return the data files of `root`, and record the other files in `discovery`."""
    # A README.txt in a directory is not data, so such text is read only if its name is given.
    name = root.file.name if root.file else "".join(root.pattern[-1:])
    allow_text = csv.has_text_suffix(name) or (as_text and bool(name.strip("*")))
    store = get_store(root.directory)
    if root.file:
        file_format = get_format_by_name(name) or _detect_format(root.file, allow_text)
        # Unless it is recognizably something else, the Parquet reader says what is wrong with it.
        if file_format is None:
            unsupported.validate_file_format(root.file, allow_text=False)
        is_link = store.get_entry(root.file).is_link
        return [DataFile(root.file, file_format or PARQUET, root, is_link=is_link)]
    delta_log = root.directory / table_log.LOG_DIRECTORY
    if not root.pattern and store.get_entry_type(delta_log) is EntryType.DIRECTORY:
        return _list_delta_files(root, discovery)

    files, skipped = _list_directory(root, discovery, allow_text)
    if not files:
        unsupported.validate_skipped_files(skipped)
    if any(file.format != NPY for file in files):  # an array beside tables is not part of them
        skipped += [file.location for file in files if file.format == NPY]
        files = [file for file in files if file.format != NPY]
    discovery.skipped += map(str, skipped)
    example_by_format = {file.format: file.location for file in files}
    if len(example_by_format) > 1:
        examples = [location.relative_to(root.directory) for location in example_by_format.values()]
        raise DataError(
            f"{root.directory} holds files of several formats "
            f"({format_names(examples)}); choose with a glob such as "
            "'**/*.parquet', or list a glob for each"
        )
    return files


def _list_directory(
    root: Root, discovery: Discovery, allow_text: bool
) -> tuple[list[DataFile], list[Location]]:
    """Return the data files that match the root's pattern, and the other files that do."""

    def should_enter(relative_path: str) -> bool:
        parts = relative_path.split("/")
        return not _is_hidden(parts[-1]) and _match_glob(parts, root.pattern, allow_prefix=True)

    files = []
    skipped = []
    linked_directories = []
    possible_logs = set()
    for entry in get_store(root.directory).walk_directory(root.directory, should_enter):
        parts = entry.path.split("/")
        location = root.directory / entry.path
        discovery.has_links |= entry.is_link
        if entry.path in unsupported.ZARR_METADATA_NAMES and not root.pattern:
            raise unsupported.create_zarr_error(root.directory)
        if entry.entry_type is EntryType.DIRECTORY:
            if parts[-1] in table_logs.LOG_NAMES:
                possible_logs.add(table_logs.TableLog(location.parent, parts[-1]))
            if entry.is_link:
                linked_directories.append(location)
            continue
        if _is_hidden(parts[-1]) or not _match_glob(parts, root.pattern):
            continue
        file_format = get_format_by_name(parts[-1])
        if not file_format and entry.entry_type is EntryType.FILE:
            file_format = _detect_format(location, allow_text)
        if file_format:
            files.append(DataFile(location, file_format, root, is_link=entry.is_link))
        else:
            skipped.append(location)

    possible_logs |= table_logs.list_possible_logs([root.directory, *linked_directories])
    unlisted = _find_unlisted_files(files, possible_logs)
    files = [file for file in files if file.location not in unlisted]
    return files, skipped + sorted(unlisted)


def _list_delta_files(root: Root, discovery: Discovery) -> list[DataFile]:
    """Return the live files of a Delta table, and record its partition types in `discovery`."""
    directory = root.directory
    live_files = table_log.list_live_files(directory)
    entries = get_store(directory).walk_directory(
        directory, lambda path: path != table_log.LOG_DIRECTORY
    )
    entries_by_path = {entry.path: entry for entry in entries}
    if missing_paths := {file.path for file in live_files} - entries_by_path.keys():
        raise NotFoundError(
            f"cannot read {directory / min(missing_paths)}: the table lists it, but it is missing"
        )
    if live_files:
        for key, dtype in live_files[0].table.partition_types.items():
            previous_type = discovery.partition_types.get(key, dtype)
            discovery.partition_types[key] = unify_types(previous_type, dtype) or pa.string()
    return [
        DataFile(
            directory / file.path,
            PARQUET,
            root,
            is_link=entries_by_path[file.path].is_link,
            logical_path=(directory / file.partitioned_path).path,
            table_state=file.state,
            log_entry=file,
        )
        for file in live_files
    ]


def _filter_named_files(discovery: Discovery) -> None:
    """Treat several named files like a glob, since a shell expands an unquoted glob to them."""
    named_files = [file for file in discovery.files if file.root.file]
    if len(named_files) < 2:
        return
    possible_logs = table_logs.list_possible_logs({file.root.directory for file in named_files})
    with named_files[0].root.directory.translate_io_errors("read"):
        unlisted = _find_unlisted_files(named_files, possible_logs, are_named=True)
    discovery.files = [file for file in discovery.files if file.location not in unlisted]
    discovery.skipped += map(str, sorted(unlisted))
    if not discovery.files:
        raise NotFoundError(
            f"the log of its directory omits {min(unlisted)} and every other source; pass the "
            "directory"
        )


def _find_unlisted_files(
    files: Sequence[DataFile], possible_logs: set[table_logs.TableLog], *, are_named: bool = False
) -> set[Location]:
    """Return the files that their directory's log does not list as data.

    `are_named` says whether the user gave `files` individually, and not as a directory or glob.
    """
    locations = [file.location for file in files]
    uncommitted = table_logs.find_uncommitted_files(locations, possible_logs, are_named=are_named)
    arrow_files = [file.location for file in files if file.format == IPC]
    return uncommitted | table_logs.find_dataset_cache_files(arrow_files)


def _detect_format(file: Location, allow_text: bool) -> str | None:
    """Return the format of a file without a known suffix. Hive and Trino write such files."""
    if get_store(file).read(file, 4) in (b"PAR1", b"PARE"):
        return PARQUET
    if not allow_text:
        return None
    unsupported.validate_file_format(file, allow_text=True)
    return CSV


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _match_glob(
    parts: Sequence[str], pattern: Sequence[str], *, allow_prefix: bool = False
) -> bool:
    """Return whether the path `parts`, or a directory above it, matches the glob `pattern`.

    With `allow_prefix`, a directory also matches if a path below it could.
    """
    if not pattern:
        return True
    if not parts:
        return allow_prefix
    if pattern[0] == "**":
        if _match_glob(parts, pattern[1:], allow_prefix=allow_prefix):
            return True
        return _match_glob(parts[1:], pattern, allow_prefix=allow_prefix)
    if not fnmatchcase(parts[0], pattern[0]):
        return False
    return _match_glob(parts[1:], pattern[1:], allow_prefix=allow_prefix)
