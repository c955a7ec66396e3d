"""A job from a dataset to files: plan them, write those not yet staged, and commit them."""

import ctypes
import hashlib
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from uuid import uuid4

import pyarrow as pa

from streamscale.errors import OptionError
from streamscale.execution.workers import Workers
from streamscale.kernels import arena
from streamscale.model.digests import compute_digest
from streamscale.model.indicators import INDICATOR_SUFFIX
from streamscale.options.write import WriteOptions
from streamscale.output import replacement
from streamscale.output.directory import DirectoryState
from streamscale.output.ownership import OwnershipChecker
from streamscale.output.planning import digest_output_file, plan_output_files, validate_npy_output
from streamscale.output.report import Counts, TransformReport, decode_counts, decode_report
from streamscale.output.scheduling import write_staged_files
from streamscale.output.transaction import OutputTransaction
from streamscale.output.upload_limits import validate_output_sizes
from streamscale.output.validation import validate_no_overlap
from streamscale.output.writer import OutputFile, OutputWriter
from streamscale.sources.dataset import Dataset
from streamscale.sources.discovery import NPY, get_format_by_name
from streamscale.sources.identity import FileVersion
from streamscale.storage.location import Location, PathLike
from streamscale.storage.staging import Checkpoint, StagingDirectory
from streamscale.transform.transformer import COUNT_NAMES, Transformer
from streamscale.version import __version__

_MAX_REREAD_FRACTION = 0.1  # reading this much again is cheaper than hashing everything again


class FileJob:
    """Writes a dataset's outputs. A full run is an incremental run with no current outputs.

    `settings` is a JSON value with everything besides the sources that decides the result, or None
    if that is not known. `scaler` is where to save the scaler, in the same commit as the output.

    An incremental run passes the directory's `state` and the `transaction` that it has locked, and
    its `dataset` has only the sources to write.
    """

    def __init__(
        self,
        dataset: Dataset,
        output: PathLike,
        write_options: WriteOptions,
        workers: Workers,
        settings: object,
        scaler: Location | None = None,
        state: DirectoryState | None = None,
        transaction: OutputTransaction | None = None,
    ) -> None:
        self._dataset = dataset
        self._write_options = write_options
        self._workers = workers
        self._scaler = scaler
        self._incremental_state = state
        self._unresolved_output = Location.parse(output)
        self.output = self._unresolved_output.resolve_links()
        has_trailing_slash = os.fspath(output).partition("?")[0].endswith(("/", os.sep))
        is_directory = state is not None or has_trailing_slash
        self._files = plan_output_files(dataset, write_options.part_size, is_directory=is_directory)
        paths = sorted(file.relative_path for file in self._files)
        self._directory_id = _resolve_directory_id(paths, state)
        self._validate_output(paths)

        self._output_settings = {
            "release": __version__,
            "compression": write_options.compression,
            "dialect": workers.read_options.csv_options,
            "directory": self._directory_id,
            "schema": hashlib.sha256(dataset.schema.columns.serialize()).hexdigest(),
        }
        table_states = {str(file.location): file.table_state for file in dataset.discovery.files}
        self._file_digests = [
            digest_output_file(file, table_states.get(file.source.label)) for file in self._files
        ]
        self._result_digest = None
        self.key = None
        """Equal for runs that give the same result; None if that cannot be known."""
        if dataset.has_files and settings is not None:
            self._result_digest = compute_digest(
                [settings, self._output_settings, self._file_digests]
            )
            self.key = compute_digest([self._result_digest, str(scaler)])
        self._written_keys: set[str] = set()
        """The checkpoint keys of the files that this run has written."""
        self.transaction = transaction or OutputTransaction(
            self.output, write_options.overwrite, scaler, self.key, OwnershipChecker()
        )

    @contextmanager
    def lock_output(self) -> Iterator[TransformReport | None]:
        """Lock the output. Yield a report if an interrupted run had only its commit left."""
        with self.transaction.lock_and_recover() as recovered_result:
            if recovered_result is None:
                self._check_worker_access()
                yield None
            else:
                report = decode_report(recovered_result)
                yield replace(report, reused=report.files)

    def stage_outputs(self, transformer: Transformer) -> None:
        """Write the files, so that `write_outputs` reuses them if its scaler has this identity."""
        self._write_parts(transformer, {}, self._create_state(transformer))

    def write_outputs(
        self,
        transformer: Transformer,
        skipped_columns: Mapping[str, str],
        encode_scaler: Callable[[], bytes] = bytes,
    ) -> TransformReport:
        """Write and commit the outputs.

        `skipped_columns` has the reason for each column that the fit skipped. `encode_scaler`
        returns the scaler file, and is called once all outputs are written.
        """
        overwrite = self._write_options.overwrite
        is_incremental = self._incremental_state is not None
        outdated_scaler = self._find_outdated_scaler(transformer)
        state = self._incremental_state or self._create_state(transformer)
        current_paths = state.list_unchanged_outputs()
        current_paths.update(file.relative_path for file in self._files)
        removed_paths = set(self.transaction.previous_paths) - current_paths
        if is_incremental and not overwrite:
            replacement.validate_same_scaler(state, transformer)
            replacement.validate_no_removed_outputs(self.output, removed_paths)
        if is_incremental and self._files:
            self._check_worker_access()

        _release_memory()
        part_by_path, report = self._write_parts(transformer, skipped_columns, state)
        _release_memory()
        source_records = {}
        if self._has_manifest:
            source_records = state.describe_sources(self._dataset, self._workers)
        scaler_data = encode_scaler()
        self._dataset.check_unchanged(self._workers)
        _release_memory()

        identical_paths = replacement.find_identical_outputs(
            state, self._files, part_by_path, overwrite=overwrite
        )
        for path in identical_paths:
            del part_by_path[path]
        report = self._count_changes(report, part_by_path, len(removed_paths))
        if outdated_scaler:
            outdated_scaler.rename_file()
        self.transaction.commit_parts(part_by_path, scaler_data, report.to_json(), removed_paths)
        if self._has_manifest:
            state.save_manifest(self._dataset, self._files, source_records)
        return report

    @property
    def _has_manifest(self) -> bool:
        return self._directory_id is not None and self._dataset.has_files

    def _create_state(self, transformer: Transformer) -> DirectoryState:
        """Return the state for a full run."""
        state = DirectoryState.from_settings(
            self.output, transformer, self._write_options.part_size, self._workers
        )
        if transformer.over:
            state.find_sections(self._dataset, transformer.over, self._workers)
        return state

    def _validate_output(self, paths: Sequence[str]) -> None:
        """Raise OptionError if the files `paths` cannot be written to the output."""
        output = self.output
        scaler = self._scaler
        validate_no_overlap(self._dataset, output, paths)
        if scaler:
            validate_no_overlap(self._dataset, scaler)
        validate_no_overlap(self._dataset, StagingDirectory.from_output(output).location)
        if scaler and (output.contains_location(scaler) or scaler.contains_location(output)):
            raise OptionError(f"save the scaler outside the output {output}, not at {scaler}")
        validate_output_sizes(self._files, output, self._write_options.compression)
        if paths == [""] and get_format_by_name(output.name) == NPY:
            validate_npy_output(self._dataset.sources[0], self._write_options)

    def _check_worker_access(self) -> None:
        """Raise ClusterError if a remote worker cannot see the staging directory."""
        if self._dataset.has_files:
            self._workers.check_worker_access([self.transaction.staging.location])

    def _find_outdated_scaler(self, transformer: Transformer) -> replacement.OutdatedScaler | None:
        location = replacement.locate_default_scaler(self._unresolved_output)
        if location.resolve_links() == self._scaler:  # this job's commit replaces it
            return None
        return replacement.OutdatedScaler.find_at(
            location, transformer.identity, overwrite=self._write_options.overwrite
        )

    def _count_changes(
        self, report: TransformReport, part_by_path: Mapping[str, str], removed_count: int
    ) -> TransformReport:
        """Return `report` with the counts of added, replaced, removed and unchanged files."""
        previous_paths = self.transaction.previous_paths
        replaced_count = len(part_by_path.keys() & previous_paths)
        unchanged_count = len(previous_paths) - replaced_count - removed_count
        return replace(
            report,
            files=len(part_by_path) + unchanged_count,
            added=len(part_by_path) - replaced_count,
            replaced=replaced_count,
            removed=removed_count,
            unchanged=unchanged_count,
        )

    def _write_parts(
        self, transformer: Transformer, skipped_columns: Mapping[str, str], state: DirectoryState
    ) -> tuple[dict[str, str], TransformReport]:
        """Write the files that no interrupted run has finished. Return each path's staged part."""
        files = self._assign_checkpoint_keys(transformer, state)
        checkpoints = self._recover_checkpoints(files)
        reused_keys = {key for checkpoint in checkpoints for key in checkpoint.keys}
        remaining_files = [file for file in files if file.checkpoint_key not in reused_keys]
        self._written_keys.update(file.checkpoint_key for file in remaining_files)
        checkpoints += self._write_files(transformer, remaining_files, state)

        if files:
            skipped_columns = list_skipped_columns(self._dataset, transformer, skipped_columns)
        report = TransformReport(
            output=str(self.output),
            files=len(files),
            reused=len(reused_keys - self._written_keys),
            rows=sum(checkpoint.result["rows"] for checkpoint in checkpoints),
            columns=_sum_counts(transformer.names, checkpoints),
            left=dict(skipped_columns),
            skipped=self._dataset.discovery.skipped,
        )
        part_by_key: dict[str, str] = {}
        for checkpoint in checkpoints:
            part_by_key.update(zip(checkpoint.keys, checkpoint.part_names, strict=True))
        return {file.relative_path: part_by_key[file.checkpoint_key] for file in files}, report

    def _assign_checkpoint_keys(
        self, transformer: Transformer, state: DirectoryState
    ) -> list[OutputFile]:
        """Return the job's files, with keys that are equal only if their parts would be."""
        if self._scaler and self._result_digest:
            # The sources determine the training ranges, which `stage_outputs` does not know yet.
            key_prefix = compute_digest([self._result_digest, transformer.identity])
        elif self._dataset.has_files:
            key_prefix = compute_digest([self._output_settings, state.transform_digest])
        else:  # nothing shows whether a query or a frame has changed
            key_prefix = uuid4().hex
        # `dataclasses.replace` is several times slower, and there may be a million files.
        return [
            OutputFile(
                file.source,
                file.row_groups,
                file.input_bytes,
                file.relative_path,
                checkpoint_key=key_prefix
                + digest
                + state.neighbor_digests.get(file.source.label, ""),
            )
            for file, digest in zip(self._files, self._file_digests, strict=True)
        ]

    def _recover_checkpoints(self, files: Sequence[OutputFile]) -> list[Checkpoint]:
        """Return the checkpoints of those `files` that an interrupted run has staged."""
        # The fitted scaler is staged under the job's key, and must survive the recovery.
        keys = [self.key or "", *(file.checkpoint_key for file in files)]
        with self.output.translate_io_errors("write"):
            checkpoints = self.transaction.staging.recover_checkpoints(keys)
        return [checkpoint for checkpoint in checkpoints if checkpoint.keys != [self.key]]

    def _write_files(
        self, transformer: Transformer, files: Sequence[OutputFile], state: DirectoryState
    ) -> list[Checkpoint]:
        if not files:
            return []
        writer = OutputWriter(
            transformer,
            self.output,
            self._directory_id,
            self._write_options.compression,
            self._dataset.schema.columns,
            state.section_layout,
        )
        total_bytes = sum(file.input_bytes for file in files)
        with self._workers.start_phase("writing", total_bytes or None):
            return write_staged_files(
                writer, files, self._dataset, self._workers, should_hash=self._should_hash()
            )

    def _should_hash(self) -> bool:
        """Return whether the job needs content digests that its fit has not mostly computed."""
        if not (self._has_manifest or (self._scaler and self._dataset.has_files)):
            return False
        versions = map(FileVersion.from_source, self._dataset.sources)
        unhashed_bytes = self._dataset.digests.count_unhashed_bytes(versions)
        return unhashed_bytes > _MAX_REREAD_FRACTION * self._dataset.size


def list_skipped_columns(
    dataset: Dataset, transformer: Transformer, fit_reasons: Mapping[str, str]
) -> dict[str, str]:
    """Return the top-level columns of `dataset` that `transformer` does not scale, with reasons.

    `fit_reasons` has the reasons that the fit recorded, which take precedence.
    """
    scaled_names = set(transformer.names)
    indicator_names = [
        transformer.names[index] + INDICATOR_SUFFIX for index in transformer.indicator_indices
    ]
    known_reasons = {**dict.fromkeys(indicator_names, "a missing-value indicator"), **fit_reasons}
    reasons = {}
    for source in dataset.schema_representatives:
        for name, field in source.schema.fields.items():
            if len(field.path) == 1 and name not in scaled_names:
                reasons[name] = (
                    known_reasons.get(name) or field.skip_reason or "not among the columns to scale"
                )
    return reasons


def _resolve_directory_id(paths: list[str], state: DirectoryState | None) -> str | None:
    """Return the ID that marks the files `paths` as one output, or None for a single file."""
    if state is not None and state.outputs:
        existing_file = next(iter(state.outputs.values()))
        return existing_file.footer_record.directory_id
    if paths == [""]:
        return None
    return compute_digest(paths)


def _sum_counts(names: Sequence[str], checkpoints: Sequence[Checkpoint]) -> dict[str, Counts]:
    """Return the out-of-range counts of the columns `names`, summed over all files."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for checkpoint in checkpoints:
        for name, counts in checkpoint.result["counts"].items():
            totals[name].update(dict(zip(COUNT_NAMES, counts, strict=True)))
    summed_counts = {name: decode_counts(total) for name, total in totals.items()}
    return dict.fromkeys(names, Counts()) | summed_counts


def _release_memory() -> None:
    """Free the buffers that one phase pooled, which would add to the next phase's peak."""
    arena.free_idle_arenas()
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux":  # glibc keeps the free pages between the arrays of a model
        trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None)
        if trim_heap:
            trim_heap(0)
