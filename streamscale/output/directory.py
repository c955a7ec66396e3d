"""What an output directory already contains, and which of its files are current."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, replace
from functools import lru_cache
from itertools import batched
from typing import TYPE_CHECKING

from streamscale.execution.workers import Workers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.digests import compute_digest
from streamscale.output.manifest import Manifest, SourceRecord
from streamscale.output.ownership import OwnedFile
from streamscale.output.writer import OutputFile
from streamscale.sources.dataset import Dataset
from streamscale.sources.discovery import DataFile
from streamscale.sources.identity import (
    ContentDigests,
    FileVersion,
    parse_partition_values,
    read_versions,
)
from streamscale.storage.location import Location
from streamscale.transform.transformer import Transformer

if TYPE_CHECKING:
    from streamscale.sources.section_layout import SectionLayout

_MAX_FILES_PER_STEP = 1024  # reading a version takes 1 kB, and there may be a million files


@fast_dataclass(frozen=False)
class DirectoryState:
    """A full run uses an empty state. An incremental run calls `find_unchanged_sources`."""

    location: Location
    transform_digest: str
    """Equal for jobs that make the same outputs from the same sources."""
    group_keys: Sequence[str]
    """The columns in the scaler's `by` option."""
    outputs: Mapping[str, OwnedFile] = field(default_factory=dict)
    manifest: Manifest = field(default_factory=Manifest)
    unchanged: dict[str, SourceRecord] = field(default_factory=dict)
    """The records of the sources that still have their content and outputs, by relative path."""
    digests: ContentDigests = field(default_factory=ContentDigests)
    section_layout: SectionLayout | None = None
    neighbor_digests: dict[str, str] = field(default_factory=dict)
    """By source label, a digest of the files with which it shares a cross-section, if any."""

    @classmethod
    def from_settings(
        cls, location: Location, transformer: Transformer, part_size: int | None, workers: Workers
    ) -> DirectoryState:
        settings = {
            "mapping": transformer.describe_behavior(),
            "dialect": workers.read_options.csv_options,
            "part_size": part_size,
        }
        return cls(location, compute_digest(settings), transformer.rules.by)

    def find_sections(self, dataset: Dataset, key_names: Sequence[str], workers: Workers) -> None:
        """Find the cross-sections of `over` in `dataset`, which has all of the job's files."""
        from streamscale.sources.section_layout import SectionLayout

        sources = [part for source in dataset.sources for part in source.list_parts()]
        if not all(source.location for source in sources):
            return
        self.section_layout = SectionLayout.from_sources(sources, key_names, workers)
        table_states = {str(file.location): file.table_state for file in dataset.discovery.files}
        for source in sources:
            neighbors = self.section_layout.select_sources([source]).sources
            if len(neighbors) > 1:
                self.neighbor_digests[source.label] = compute_digest(
                    [
                        (file.relative_path, file.version_tag, table_states.get(file.label))
                        for file in neighbors
                    ]
                )

    def find_unchanged_sources(
        self, outputs: Mapping[str, OwnedFile], files: Sequence[DataFile], workers: Workers
    ) -> None:
        """Find the unchanged `files`. Read one only if its tag has changed and its size has not."""
        self.outputs = outputs
        manifest = Manifest.read(self.location)
        if manifest.transform_digest != self.transform_digest:
            return
        self.manifest = manifest
        output_tags = self._read_output_tags(outputs)
        candidates = []
        for file in files:
            record = manifest.sources.get(compute_digest(file.relative_path))
            if record is None or record.context_digest != self._digest_context(file):
                continue
            if record.output_tags.items() <= output_tags.items():
                candidates.append((file, record))

        versions = read_versions([file.location for file, _ in candidates])
        touched = []
        for (file, record), version in zip(candidates, versions, strict=True):
            if version.tag_digest == record.tag_digest:
                self.unchanged[file.relative_path] = record
            elif version.size == record.size:
                touched.append((file, record, version))
        digests = self.digests.compute_digests([version for _, _, version in touched], workers)
        for (file, record, version), digest in zip(touched, digests, strict=True):
            if digest == record.content_digest:
                self.unchanged[file.relative_path] = replace(record, tag_digest=version.tag_digest)

    def list_unchanged_outputs(self) -> set[str]:
        """Return the paths of the outputs whose sources are unchanged."""
        records = self.unchanged.values()
        path_digests = {digest for record in records for digest in record.output_tags}
        return {path for path in self.outputs if compute_digest(path) in path_digests}

    def describe_sources(self, dataset: Dataset, workers: Workers) -> dict[str, SourceRecord]:
        """Return a record without outputs for each source of `dataset`, by its label."""
        data_file_by_label = {str(file.location): file for file in dataset.discovery.files}
        versions = list(map(FileVersion.from_source, dataset.sources))
        digests = dataset.digests.compute_digests(versions, workers)
        records = {}
        for source, version, digest in zip(dataset.sources, versions, digests, strict=True):
            records[source.label] = SourceRecord(
                size=version.size,
                tag_digest=version.tag_digest,
                content_digest=digest,
                context_digest=self._digest_context(data_file_by_label[str(version.location)]),
                schema=source.schema.arrow,
                output_tags={},
            )
        return records

    def save_manifest(
        self, dataset: Dataset, files: Sequence[OutputFile], new_records: Mapping[str, SourceRecord]
    ) -> None:
        """Record the unchanged sources, and `files` now that they are published.

        This adds the tags of `files` to `new_records`, which come from `describe_sources`.
        """
        output_tags = self._read_output_tags([file.relative_path for file in files])
        for file, (path_digest, tag_digest) in zip(files, output_tags.items(), strict=True):
            new_records[file.source.label].output_tags[path_digest] = tag_digest
        records = dict(self.unchanged)
        for data_file in dataset.discovery.files:
            label = str(data_file.location)
            if label in new_records:
                records[data_file.relative_path] = new_records[label]
        sources = {compute_digest(path): record for path, record in sorted(records.items())}
        manifest = Manifest(self.transform_digest, dataset.schema.columns, sources)
        if manifest != self.manifest:
            manifest.write(self.location)

    def _read_output_tags(self, paths: Collection[str]) -> dict[str, str]:
        """Return the digest of each output's version tag, by the digest of its path."""
        output_tags = {}
        for group in batched(paths, _MAX_FILES_PER_STEP, strict=False):
            versions = read_versions([self.location / path for path in group])
            for path, version in zip(group, versions, strict=True):
                # The location is left out, so that the manifest stays valid if a parent is renamed.
                output_tags[compute_digest(path)] = compute_digest(version.version_tag)
        return output_tags

    def _digest_context(self, file: DataFile) -> str:
        """Return a digest of what decides the output of `file`, besides its bytes."""
        values = parse_partition_values(file)
        group_values = tuple((key, values[key]) for key in self.group_keys if key in values)
        neighbor_digest = self.neighbor_digests.get(str(file.location))
        return _compute_context_digest(group_values, file.table_state, neighbor_digest)


@lru_cache(maxsize=1024)
def _compute_context_digest(
    group_values: Sequence[tuple[str, str | None]], table_state: str, neighbor_digest: str | None
) -> str:
    context = {"partitions": dict(group_values), "table_state": table_state}
    if neighbor_digest is not None:
        context["neighbors"] = neighbor_digest
    return compute_digest(context)
