"""Matching the files of a dataset with the files that a scaler has counted."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from urllib.parse import unquote

from streamscale.execution.workers import Workers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.counted_files import (
    TAIL_DIGEST_LENGTH,
    UNHASHED,
    CountedFile,
    CountedFileIndex,
    compute_version_1_digest,
    digest_name,
    digest_partitions,
)
from streamscale.options.fit import FitOptions
from streamscale.sources.discovery import DataFile
from streamscale.sources.identity import ContentDigests, FileVersion, parse_partition_values
from streamscale.sources.source import Source


@fast_dataclass(frozen=False)
class DatasetFile:
    """A file of the dataset, with the fields of its entry that have been computed so far."""

    data_file: DataFile
    version: FileVersion
    entry: CountedFile
    all_partitions: Mapping[str, str]
    """The digests of all of its partition keys, including those above the source."""
    used_partitions: Mapping[str, str]
    """The digests of the keys that the fit reads."""

    @classmethod
    def from_data_file(
        cls,
        data_file: DataFile,
        version: FileVersion,
        options: FitOptions,
        source: Source | None = None,
    ) -> DatasetFile:
        """With `source`, the entry also gets the digests of scaler-file versions 1 and 2."""
        values = parse_partition_values(data_file)
        tail_digest = (source.tail_digest or "") if source else ""
        relative_path = unquote(f"/{data_file.relative_path}")
        used_values = {key: value for key, value in values.items() if _is_key_used(key, options)}
        inner_values = {key: value for key, value in values.items() if f"/{key}=" in relative_path}
        entry = CountedFile(
            size=version.size,
            tag_digest=version.tag_digest,
            location_digest=digest_name(str(data_file.location)),
            path_digest=digest_name(data_file.relative_path),
            partitions=digest_partitions(inner_values | used_values),
            table_state=data_file.table_state and digest_name(data_file.table_state),
            tail_digest=tail_digest[:TAIL_DIGEST_LENGTH],
            version_1_digest=compute_version_1_digest(tail_digest, values) if source else "",
        )
        return cls(
            data_file, version, entry, digest_partitions(values), digest_partitions(used_values)
        )

    def is_outside_partition(self, counted: CountedFile) -> bool:
        """Return whether a partition key of this file has another value than in `counted`."""
        # An entry of version 2 also holds the keys above its source, which may have been renamed.
        if not counted.content_digest:
            return counted.is_outside_partition(self.entry.partitions)
        return counted.is_outside_partition(self.all_partitions)

    def is_duplicate(self, index: CountedFileIndex) -> bool:
        """Return whether `index` has a file with the same content, in the same partition."""
        matches = index.find_same_content(self.entry).values()
        return not all(map(self.is_outside_partition, matches))


@fast_dataclass
class FileMatching:
    """The files of a dataset that were counted or are `new`, and the counted ones it lacks."""

    matched: list[tuple[DatasetFile, CountedFile]]
    new: list[DatasetFile]
    missing: list[CountedFile]


def add_content_digests(
    files: Sequence[DatasetFile],
    counted_files: Collection[CountedFile],
    digests: ContentDigests,
    workers: Workers,
) -> None:
    """Set the content digest of each file that may be a counted one.

    A file is read only if its tag is unknown and a counted file has its size.
    """
    digest_by_tag = {counted.tag_digest: counted.content_digest for counted in counted_files}
    counted_sizes = {file.size for file in counted_files if file.content_digest != UNHASHED}
    candidates = [file for file in files if file.entry.size in counted_sizes]
    unknown = [file for file in candidates if file.entry.tag_digest not in digest_by_tag]
    computed_digests = digests.compute_digests([file.version for file in unknown], workers)
    for file, digest in zip(unknown, computed_digests, strict=True):
        digest_by_tag[file.entry.tag_digest] = digest
    for file in files:
        # Its size proves that the file is new, and no tail digest may overrule that.
        digest = digest_by_tag.get(file.entry.tag_digest, f"size-{file.entry.size}")
        file.entry = replace(file.entry, content_digest=digest)


def match_files(files: Sequence[DatasetFile], counted_files: Sequence[CountedFile]) -> FileMatching:
    """Pair each counted file with at most one file that has the same rows."""
    content_index = CountedFileIndex(counted_files)
    index_by_tag = {counted.tag_digest: index for index, counted in enumerate(counted_files)}
    pairs = []
    for file_index, file in enumerate(files):
        same_tag_index = index_by_tag.get(file.entry.tag_digest)
        if same_tag_index is not None:
            candidates = {same_tag_index: counted_files[same_tag_index]}
        else:
            candidates = content_index.find_same_content(file.entry)
        for counted_index, counted in candidates.items():
            if _has_same_rows(file, counted):
                pairs.append((_get_pair_sort_key(file, counted), file_index, counted_index))

    new = dict(enumerate(files))
    missing = dict(enumerate(counted_files))
    matched = []
    for _, file_index, counted_index in sorted(pairs):
        if file_index in new and counted_index in missing:
            matched.append((new.pop(file_index), missing.pop(counted_index)))
    return FileMatching(matched, list(new.values()), list(missing.values()))


def _has_same_rows(file: DatasetFile, counted: CountedFile) -> bool:
    """Return whether a fit reads the same rows from two files with the same content."""
    if counted.table_state != file.entry.table_state:
        return False
    if counted.content_digest == UNHASHED and counted.tag_digest != file.entry.tag_digest:
        return False
    if counted.is_expired:
        return not file.is_outside_partition(counted)
    return not counted.is_outside_partition(file.used_partitions)


def _get_pair_sort_key(file: DatasetFile, counted: CountedFile) -> tuple[bool, bool, bool]:
    """Return a sort key that puts unchanged files first, and moved files last."""
    return (
        counted.tag_digest != file.entry.tag_digest,
        file.is_outside_partition(counted),
        counted.path_digest != file.entry.path_digest,
    )


def _is_key_used(key: str, options: FitOptions) -> bool:
    """Return whether `by`, `weights` or `where` refers to the partition key `key`."""
    if key in options.by or key == options.weights:
        return True
    if options.where is None:
        return False
    return bool(re.search(rf"(?<!\w){re.escape(key)}(?!\w)", str(options.where), re.IGNORECASE))
