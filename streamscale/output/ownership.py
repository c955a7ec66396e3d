"""Verifying that streamscale wrote every file of a directory, before it changes any."""

from operator import attrgetter
from typing import NamedTuple

from streamscale.errors import ExistsError, FormatError
from streamscale.serialization.footer_record import FooterRecord
from streamscale.storage.location import Location
from streamscale.storage.readers import parse_footer_length, read_tail
from streamscale.storage.staging import SUCCESS_FILE_NAME
from streamscale.storage.stores import Entry, EntryType, get_store, map_requests


class OwnedFile(NamedTuple):
    """A file that streamscale wrote."""

    entry: Entry
    footer_record: FooterRecord


class OwnershipChecker:
    """Checks one directory, possibly several times, rereading only the changed files."""

    def __init__(self) -> None:
        self._file_by_entry: dict[Entry, OwnedFile] = {}
        self.owned_files: dict[str, OwnedFile] = {}
        """The result of the latest call."""

    def __call__(self, directory: Location, is_partial: bool) -> dict[str, OwnedFile]:
        """Return the files of `directory` by relative path.

        Raise ExistsError unless all belong to one output, and are at the paths where streamscale
        wrote them. Empty subdirectories are allowed if the job `is_partial`, since they stay.
        """
        entries = _list_data_files(directory, allow_empty_directories=is_partial)
        files = map_requests(lambda entry: self._inspect_file(directory, entry), entries, directory)
        for file in files:
            if file.footer_record.directory_id != files[0].footer_record.directory_id:
                raise _create_foreign_file_error(directory, file.entry.path)
        self.owned_files = {file.entry.path: file for file in files}
        return self.owned_files

    def _inspect_file(self, directory: Location, entry: Entry) -> OwnedFile:
        if entry not in self._file_by_entry:
            footer_record = _read_footer_record(directory / entry.path, entry.size)
            if footer_record is None or not footer_record.is_output_at(entry.path):
                raise _create_foreign_file_error(directory, entry.path)
            self._file_by_entry[entry] = OwnedFile(entry, footer_record)
        return self._file_by_entry[entry]


def _list_data_files(directory: Location, *, allow_empty_directories: bool) -> list[Entry]:
    """Return the sorted files except `_SUCCESS`. Raise ExistsError for a link or special file."""
    files = []
    empty_directories: set[str] = set()
    for entry in get_store(directory).walk_directory(directory, lambda _: True):
        parent_path = entry.path.rpartition("/")[0]
        empty_directories.discard(parent_path)
        if entry.is_link or entry.entry_type is EntryType.OTHER:
            raise _create_foreign_file_error(directory, entry.path)
        if entry.entry_type is EntryType.DIRECTORY:
            empty_directories.add(entry.path)
        elif entry.path != SUCCESS_FILE_NAME or entry.size > 0:
            files.append(entry)
    if empty_directories and directory.is_local and not allow_empty_directories:
        raise _create_foreign_file_error(directory, min(empty_directories))
    return sorted(files, key=attrgetter("path"))


def _read_footer_record(file: Location, size: int) -> FooterRecord | None:
    """Return the record in a Parquet or .npy file of `size` bytes, or None if it is malformed."""
    try:
        if file.path.lower().endswith(".npy"):
            from streamscale.sources.npy import NpyHeader

            return NpyHeader.read(file).footer_record
        tail = read_tail(file, size)
        footer_start = len(tail) - parse_footer_length(tail)
        return FooterRecord.from_footer(tail[footer_start:])
    except FormatError:
        return None


def _create_foreign_file_error(directory: Location, path: str) -> ExistsError:
    return ExistsError(
        f"{directory} contains {path!r}, which streamscale did not put there, so it will not "
        "change that directory; move that away, or choose another output"
    )
