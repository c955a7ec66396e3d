"""Checks before a job starts: an output must not overlap an input, or replace foreign data."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from streamscale.errors import FormatError, OptionError
from streamscale.output.commit import CommitPlan
from streamscale.output.ownership import OwnershipChecker
from streamscale.output.transaction import OutputTransaction
from streamscale.parquet.footer import Footer, translate_parquet_errors
from streamscale.serialization.footer_record import FooterRecord
from streamscale.sources.dataset import Dataset
from streamscale.sources.discovery import Root
from streamscale.storage.location import Location
from streamscale.storage.readers import open_reader
from streamscale.storage.staging import StagingDirectory
from streamscale.storage.stores import get_store

_SIGNATURE_SEARCH_BYTES = 8 << 10  # at each end of a file
_SCALER_OR_REPORT_PATTERN = re.compile(
    rb'^{\s*"format": ?"streamscale scaler"|<footer>Scaler \w+ \S+ streamscale'
)


def validate_no_overlap(dataset: Dataset, output: Location, paths: Collection[str] = ()) -> None:
    """Raise OptionError if writing `output` could change the files of `dataset`.

    `output` must have its links resolved. `paths` are the data files to be written in it, which
    matter if a glob of `dataset` could match them.
    """
    overlapping_input = _find_overlapping_root(dataset, output, paths)
    if overlapping_input is None:
        overlapping_input = _find_overlapping_file(dataset, output)
    if overlapping_input is not None:
        raise OptionError(
            f"the output {output} is, contains or lies inside the input {overlapping_input}; an "
            "input is never written to, so choose an output elsewhere"
        )
    if any(source.reads_other_files for source in dataset.sources) and _is_foreign_file(output):
        raise OptionError(
            f"the source may read {output}, which streamscale did not write; an input is never "
            "written to, so choose an output elsewhere, or delete that file first"
        )


def validate_output_available(
    output: Location, scaler: Location | None, overwrite: bool, dataset: Dataset
) -> None:
    """Raise the errors that committing `output` and `scaler` would, before any work is done."""
    output = output.resolve_links()
    validate_no_overlap(dataset, output)
    if scaler is not None:
        validate_no_overlap(dataset, scaler)
    with output.translate_io_errors("write"):
        # The files of an interrupted commit are validated when it is recovered.
        if CommitPlan.load(StagingDirectory.from_output(output)) is None:
            transaction = OutputTransaction(
                output, overwrite, scaler, list_owned_files=OwnershipChecker()
            )
            transaction.validate_destination()


def _is_foreign_file(location: Location) -> bool:
    """Return whether `location` is a file other than a scaled Parquet file, scaler or report."""
    with location.translate_io_errors("write"):
        if not get_store(location).is_file(location):
            return False
    with suppress(FormatError), translate_parquet_errors(location), open_reader(location) as reader:
        size = min(reader.size, _SIGNATURE_SEARCH_BYTES)
        head = reader.read(0, size)
        tail = reader.read(reader.size - size, size)
        if head.startswith((b"{", b"<!doctype html>")):
            return not _SCALER_OR_REPORT_PATTERN.search(head + tail)
        return not FooterRecord.from_metadata(Footer(reader).key_values).scalers
    return True


def _find_overlapping_root(
    dataset: Dataset, output: Location, paths: Collection[str]
) -> Location | None:
    """Return a directory or glob of `dataset` whose next search would find the output."""
    ancestor_by_identity = {
        ancestor.get_identity(): ancestor for ancestor in _iter_self_and_parents(output)
    }
    for root, directory in _list_searched_directories(dataset):
        ancestor = ancestor_by_identity.get(directory.get_identity())
        if ancestor is None:
            continue
        # This is the path under which a search from `root` would reach the output.
        output_alias = root.directory.resolve_links() / directory.relative_to(root.directory)
        output_alias /= output.relative_to(ancestor)
        if not root.pattern or any(root.contains_location(output_alias / path) for path in paths):
            return root.directory / "/".join(root.pattern)
    return None


def _find_overlapping_file(dataset: Dataset, output: Location) -> Location | None:
    """Return an input file that is `output`, is below it, or is one of its ancestors."""
    if _is_new_local_path(output):
        return None
    output_identity = output.get_identity()
    ancestor_identities = set(map(Location.get_identity, _iter_self_and_parents(output)))
    checked_directories: set[Location] = set()
    for file in _list_input_files(dataset, output):
        if file.get_identity() in ancestor_identities:
            return file
        link_target = file.resolve_links() if os.path.islink(file.path) else file
        for directory in {file.parent, link_target.parent} - checked_directories:
            file_ancestors = _iter_self_and_parents(directory.resolve_links())
            if output_identity in map(Location.get_identity, file_ancestors):
                return file
            checked_directories.add(directory)
    return None


def _is_new_local_path(location: Location) -> bool:
    """Return whether `location` is local and absent, and its nearest ancestor is a directory."""
    if not location.is_local or os.path.exists(location.path):
        return False
    ancestor_paths = (ancestor.path for ancestor in _iter_self_and_parents(location))
    return os.path.isdir(next(filter(os.path.exists, ancestor_paths)))


def _list_input_files(dataset: Dataset, output: Location) -> list[Location]:
    """Return the files of `dataset`, and those that its queries read in the store of `output`."""
    files = [data_file.location for data_file in dataset.discovery.files]
    for source in dataset.sources:
        for file in source.files_read:
            # A query's credentials are not available, so use those of the output.
            if file.store == output.store:
                files.append(replace(file, uri=output.uri))
    return files


def _list_searched_directories(dataset: Dataset) -> list[tuple[Root, Location]]:
    """Return each directory on the path from a root to a file. Any of them may be a link."""
    file_by_directory = {
        (id(file.root), file.location.path.rpartition("/")[0]): file
        for file in dataset.discovery.files
    }
    parents = [(file.root, file.location.parent) for file in file_by_directory.values()]
    directories = {
        (root, directory)
        for root, parent in parents
        for directory in _iter_self_and_parents(parent)
        if not root.file and root.directory.contains_location(directory)
    }
    directories |= {(root, root.directory) for root in dataset.discovery.roots if not root.file}
    return sorted(directories, key=lambda root_and_directory: root_and_directory[1])


def _iter_self_and_parents(location: Location) -> Iterator[Location]:
    yield location
    while location != location.parent:
        location = location.parent
        yield location
