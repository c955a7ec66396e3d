"""Selects the store of a location, and builds listings and concurrent requests on it.

Modules that only object stores need are imported on first use, to keep `streamscale show` fast.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

from streamscale.storage.disk import DiskStore
from streamscale.storage.interface import Entry, EntryType, Store
from streamscale.storage.location import Location

__all__ = [
    "Entry",
    "EntryType",
    "get_store",
    "has_content",
    "iter_file_entries",
    "list_ancestor_directories",
    "list_files",
    "map_requests",
]

_MAX_CONCURRENT_REQUESTS = 16
_MAX_QUEUED_REQUESTS = 1024  # large enough that one slow request does not idle the other threads
_DISK_STORE = DiskStore()


def get_store(location: Location) -> Store:
    if location.is_local:
        return _DISK_STORE
    from streamscale.storage.object_stores import create_object_store

    return create_object_store(location)


def iter_file_entries(directory: Location) -> Iterator[Entry]:
    """Yield every entry below `directory` except directories; nothing if it does not exist."""
    with suppress(FileNotFoundError, NotADirectoryError):
        for entry in get_store(directory).walk_directory(directory, lambda _: True):
            if entry.entry_type is not EntryType.DIRECTORY:
                yield entry


def list_files(directory: Location) -> list[str]:
    """Return the relative paths of the files below `directory`, at any depth."""
    return [entry.path for entry in iter_file_entries(directory)]


def list_ancestor_directories(root: Location, file_paths: Iterable[str]) -> list[Location]:
    """Return `root` and the directories below it that contain `file_paths`, parents first."""
    directory_paths = {""}
    for file_path in file_paths:
        parent_path = file_path.rpartition("/")[0]
        while parent_path not in directory_paths:
            directory_paths.add(parent_path)
            parent_path = parent_path.rpartition("/")[0]
    return [root / path for path in sorted(directory_paths)]


def has_content(file: Location, data: bytes) -> bool:
    """Return whether `file` exists and contains exactly `data`."""
    store = get_store(file)
    return store.is_file(file) and store.read(file, len(data) + 1) == data


def map_requests[Item, Result](
    request: Callable[[Item], Result], items: Iterable[Item], location: Location
) -> list[Result]:
    """Return `request(item)` for each of `items`, in order.

    `location` is any location in the store that the requests go to. If that is an object store,
    they run concurrently, to hide network latency.
    """
    if location.is_local:
        return list(map(request, items))
    from streamscale.storage.ordered_runner import run_on_new_threads

    tasks = (partial(request, item) for item in items)
    return list(run_on_new_threads(tasks, _MAX_CONCURRENT_REQUESTS, _MAX_QUEUED_REQUESTS))
