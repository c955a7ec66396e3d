"""The file operations that the local disk and every object store implement."""

from collections.abc import Callable, Iterator
from enum import Enum
from typing import NamedTuple, Protocol

from streamscale.storage.location import Location

type DirectoryFilter = Callable[[str], bool]
"""Takes the relative path of a subdirectory, and returns whether a walk descends into it."""


class EntryType(Enum):
    """What exists at a location. The values are phrases for error messages."""

    ABSENT = "nothing"
    FILE = "a file"
    DIRECTORY = "a directory"
    OTHER = "a special file"


class Entry(NamedTuple):
    """The metadata of a file or directory."""

    path: str
    """Relative to the directory that was listed."""
    entry_type: EntryType
    size: int = 0
    modified_ns: int = 0
    """When its content was written, in nanoseconds since the Unix epoch."""
    changed_ns: int = 0
    """When it was last written, moved or copied here. No program can set this back."""
    is_link: bool = False


class Store(Protocol):
    """A file system. It has no state: each `Location` carries its endpoint and credentials."""

    @property
    def max_file_bytes(self) -> float:
        """The size of the largest file that can be written, which may be infinite."""

    has_atomic_writes: bool
    """Whether a file that is being written is invisible until it is complete."""

    def get_entry(self, location: Location) -> Entry:
        """Return the metadata of `location`, with an empty path. It need not exist."""

    def get_entry_type(self, location: Location) -> EntryType:
        return self.get_entry(location).entry_type

    def get_size(self, file: Location) -> int:
        return self.get_entry(file).size

    def is_file(self, location: Location) -> bool:
        return self.get_entry_type(location) is EntryType.FILE

    def is_absent(self, location: Location) -> bool:
        return self.get_entry_type(location) is EntryType.ABSENT

    def walk_directory(self, directory: Location, should_enter: DirectoryFilter) -> Iterator[Entry]:
        """Yield the entries of `directory`, and of subdirectories that `should_enter` accepts."""

    def read(self, file: Location, limit: int | None = None) -> bytes:
        """Return the content of `file`, or at most its first `limit` bytes."""

    def read_range(self, file: Location, start: int, size: int) -> bytes:
        """Return at most `size` bytes from the offset `start`."""

    def write(self, file: Location, *chunks: bytes | memoryview, durable: bool = True) -> None:
        """Create or replace `file` with the joined `chunks`. If `durable`, sync it too."""

    def make_directory(self, directory: Location) -> None:
        """Create `directory` and its parents, unless they exist."""

    def move_file(self, file: Location, target: Location) -> None:
        """Move `file` to `target`, replacing any file there. A local directory can be moved too."""

    def remove_file(self, file: Location) -> None:
        """Remove `file`, if it exists."""

    def remove_if_empty(self, directory: Location) -> None:
        """Remove `directory`, if it exists and is empty."""

    def copy_permissions(self, previous: Location, replacement: Location) -> None:
        """Give `replacement` the permissions of `previous`, so that private data stays private."""

    def sync_locations(self, *locations: Location) -> None:
        """Make file contents and directory entries durable. All must be on one file system."""
