"""What a job may replace or remove at its output."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from streamscale import messages
from streamscale.errors import DataError, ExistsError, FormatError
from streamscale.execution.workers import report_progress
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_count, format_option
from streamscale.model.digests import compute_digest
from streamscale.output.directory import DirectoryState
from streamscale.output.writer import OutputFile
from streamscale.serialization import document
from streamscale.storage.location import Location
from streamscale.storage.staging import StagingDirectory
from streamscale.storage.stores import get_store
from streamscale.transform.transformer import Transformer

SCALER_SUFFIX = ".scaler.json"


@fast_dataclass
class OutdatedScaler:
    """The file `OUT.scaler.json`, if it is not the scaler that writes `OUT`."""

    location: Location
    identity: str

    @classmethod
    def find_at(
        cls, location: Location, identity: str, *, overwrite: bool
    ) -> OutdatedScaler | None:
        """Return the scaler at `location` if its identity differs from `identity`.

        Raise ExistsError instead if `overwrite` is false.
        """
        stored_identity = identity
        with location.translate_io_errors("read"), suppress(FormatError):
            if get_store(location).is_file(location):
                stored_identity = document.read_document(location)["id"]
        if stored_identity == identity:
            return None
        if not overwrite:
            raise ExistsError(
                f"{location} is the scaler {stored_identity}, and the output would be written by "
                f"the scaler {identity}; move that file away, or pass "
                f"{format_option('overwrite', True)} to rename it"
            )
        return cls(location, stored_identity)

    def rename_file(self) -> None:
        """Rename the file to `OUT.scaler.DIGEST.json`, and log a warning."""
        store = get_store(self.location)
        stem = self.location.name.removesuffix(".json")
        with self.location.translate_io_errors("rename"):
            # Scalers with one identity can differ in their statistics, so the content names it.
            digest = compute_digest(store.read(self.location).hex(), 8)
            target = self.location.parent / f"{stem}.{digest}.json"
            store.move_file(self.location, target)
            store.sync_locations(target.parent)
        messages.get_logger().warning(
            "renamed %s to %s, since another scaler now writes its output", self.location, target
        )


def locate_default_scaler(output: Location) -> Location:
    return output.parent / (output.name + SCALER_SUFFIX)


def validate_same_scaler(state: DirectoryState, transformer: Transformer) -> None:
    """Raise DataError if an existing output was written by another scaler."""
    if transformer.is_inverse:
        return
    for path, output in state.outputs.items():
        scalers = sorted({scaler_ids[-1] for scaler_ids in output.footer_record.scalers.values()})
        if scalers and transformer.identity not in scalers:
            raise DataError(
                f"{state.location / path} was written by the scaler {scalers[0]}, and this is "
                f"{transformer.identity}; pass {format_option('overwrite', True)} to write the "
                "whole directory again"
            )


def validate_no_removed_outputs(directory: Location, removed_paths: Collection[str]) -> None:
    """Raise DataError if there are `removed_paths`: outputs whose source no longer exists."""
    if removed_paths:
        raise DataError(
            f"the source of {directory / min(removed_paths)} is gone "
            f"({format_count(len(removed_paths), 'file')} in all); restore it, or pass "
            f"{format_option('overwrite', True)} to remove such outputs"
        )


def find_identical_outputs(
    state: DirectoryState,
    files: Sequence[OutputFile],
    part_by_path: Mapping[str, str],
    *,
    overwrite: bool,
) -> set[str]:
    """Return the paths whose staged part equals the existing output.

    Raise DataError if an output would lose values and `overwrite` is false.
    """
    existing_files = [file for file in files if file.relative_path in state.outputs]
    if not existing_files:
        return set()
    from streamscale.output.comparison import Difference, compare_outputs

    paths_of_unchanged_sources = state.list_unchanged_outputs()
    parts_directory = StagingDirectory.from_output(state.location).parts_directory
    identical_paths = set()
    for file in existing_files:
        report_progress(0)  # stops here if the job was cancelled
        output = state.location / file.relative_path
        with output.translate_io_errors("read"):
            difference = compare_outputs(output, parts_directory / part_by_path[file.relative_path])
        may_replace = overwrite or file.relative_path in paths_of_unchanged_sources
        if difference is Difference.NONE:
            identical_paths.add(file.relative_path)
        elif difference is Difference.VALUES and not may_replace:
            changed_files = file.source.label
            if file.source.label in state.neighbor_digests:
                changed_files += ", or a file that shares a group of over= with it,"
            raise DataError(
                f"{changed_files} has changed since {output} was written, or the options "
                f"have; pass {format_option('overwrite', True)} to replace such outputs"
            )
    return identical_paths
