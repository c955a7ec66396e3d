"""Choosing the sources that an incremental run opens. `FileJob` then writes their outputs."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from streamscale.errors import OptionError
from streamscale.execution.workers import Workers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.options.write import WriteOptions
from streamscale.output import validation
from streamscale.output.directory import DirectoryState
from streamscale.output.job import FileJob
from streamscale.output.ownership import OwnershipChecker
from streamscale.output.report import TransformReport
from streamscale.output.transaction import OutputTransaction
from streamscale.sources.dataset import Dataset, find_files, is_paths, open_files
from streamscale.sources.discovery import CSV, DataFile, Discovery
from streamscale.storage.location import Location, PathLike
from streamscale.storage.staging import StagingDirectory
from streamscale.transform.transformer import Transformer


@fast_dataclass(frozen=False)
class IncrementalJob:
    """Brings an output directory up to date with its source files."""

    transformer: Transformer
    write_options: WriteOptions
    workers: Workers
    validate_dataset: Callable[[Dataset], None]
    """Raises an error for a dataset that the transformer cannot be applied to."""

    def write_outputs(
        self, source_paths: object, output: PathLike, skipped_columns: Mapping[str, str]
    ) -> TransformReport:
        """Write to `output` the outputs of the new and changed files among `source_paths`."""
        if not is_paths(source_paths):
            raise OptionError("incremental requires files, directories or globs as its source")
        discovery = find_files(source_paths, self.workers.read_options)
        directory = Location.parse(output).resolve_links()
        for location in (directory, StagingDirectory.from_output(directory).location):
            validation.validate_no_overlap(Dataset([], Discovery(discovery.roots)), location)
        ownership_checker = OwnershipChecker()
        transaction = OutputTransaction(
            directory,
            self.write_options.overwrite,
            list_owned_files=ownership_checker,
            is_partial=True,
        )
        with transaction.lock_and_recover():
            state = DirectoryState.from_settings(
                directory, self.transformer, self.write_options.part_size, self.workers
            )
            if self.transformer.over:  # an output may then depend on any other source
                all_files = self._open_files(discovery, discovery.files, state)
                self.validate_dataset(all_files)
                state.find_sections(all_files, self.transformer.over, self.workers)
            if transaction.previous_paths:
                state.find_unchanged_sources(
                    ownership_checker.owned_files, discovery.files, self.workers
                )
            if _has_colliding_outputs(discovery.files, self.write_options.part_size):
                state.unchanged.clear()  # so that FileJob sees both files, and names them
            dataset = self._open_outdated_files(discovery, state)
            if dataset.sources:
                self.validate_dataset(dataset)
            job = FileJob(
                dataset,
                output,
                self.write_options,
                self.workers,
                settings=None,
                state=state,
                transaction=transaction,
            )
            return job.write_outputs(self.transformer, skipped_columns)

    def _open_outdated_files(self, discovery: Discovery, state: DirectoryState) -> Dataset:
        """Open the new and changed files, or all files if the dataset's schema has changed."""
        outdated_files = [
            file for file in discovery.files if file.relative_path not in state.unchanged
        ]
        dataset = self._open_files(discovery, outdated_files, state)
        if not state.unchanged:
            return dataset
        if _can_change_text_types(dataset, state):
            dataset = self._open_files(discovery, discovery.files, state)
        if dataset.schema.columns.equals(state.manifest.schema):
            outdated_locations = {file.location for file in outdated_files}
            outdated_sources = [
                source for source in dataset.sources if source.location in outdated_locations
            ]
            return replace(dataset, sources=outdated_sources)
        if len(dataset.sources) == len(discovery.files):
            return dataset
        return self._open_files(discovery, discovery.files, state)

    def _open_files(
        self, discovery: Discovery, files: Sequence[DataFile], state: DirectoryState
    ) -> Dataset:
        """Open `files`, and take the schemas of the other discovered files from the manifest."""
        column_request = replace(self.transformer.column_request, required_names=None)
        dataset = open_files(discovery, self.workers, column_request, files)
        schema_by_location = {source.location: source.schema.arrow for source in dataset.sources}
        # The schemas must be in the order of a full run, since that decides the column order.
        schema_by_id = {}
        for file in discovery.files:
            schema = schema_by_location.get(file.location)
            if schema is None:
                schema = state.unchanged[file.relative_path].schema
            schema_by_id[id(schema)] = schema
        return replace(dataset, other_schemas=list(schema_by_id.values()), digests=state.digests)


def _has_colliding_outputs(files: Sequence[DataFile], part_size: int | None) -> bool:
    """Return whether two of `files` would be written to the same path."""
    paths = {file.output_path for file in files}
    if part_size:
        paths = {posixpath.splitext(path)[0] for path in paths}
    return len(paths) < len(files)


def _can_change_text_types(dataset: Dataset, state: DirectoryState) -> bool:
    """Return whether parsing all text files together might give other types than these."""
    if all(file.format != CSV for file in dataset.discovery.files):
        return False
    # A file that is gone or has changed may be the one that made a column's type wider.
    if len(state.unchanged) < len(state.manifest.sources):
        return True
    return not all(map(dataset.file_schemas[0].equals, dataset.file_schemas))
