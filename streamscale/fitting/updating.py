"""Adding the rows of new files to a model, without counting any file twice."""

from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from itertools import batched

import numpy as np

from streamscale.errors import DataError
from streamscale.execution.workers import Workers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.fitting.file_totals import digest_filter
from streamscale.fitting.fit import summarize_dataset
from streamscale.fitting.matching import DatasetFile, FileMatching, add_content_digests, match_files
from streamscale.fitting.merging import find_unmergeable_reason, merge_models
from streamscale.fitting.selection import select_fit_columns
from streamscale.messages import format_count, format_option
from streamscale.model.counted_files import (
    UNHASHED,
    CountedFile,
    CountedFileIndex,
    encode_entries,
    parse_entries,
)
from streamscale.model.model import Model
from streamscale.options.fit import FitOptions
from streamscale.sources.column_request import ColumnRequest
from streamscale.sources.dataset import Dataset, open_files
from streamscale.sources.discovery import Discovery
from streamscale.sources.identity import ContentDigests, FileVersion, read_versions
from streamscale.sources.parquet.row_selection import evaluate_partition_filter
from streamscale.sources.parquet.source import ParquetSource

_MEAN_TOLERANCE = 1e-12  # relative to a column's largest magnitude
_MAX_EXTRA_DOWNLOAD_BYTES = 1 << 20
_MAX_EXTRA_DOWNLOAD_FRACTION = 0.1
_MAX_FILES_PER_STEP = 1024  # a file's description takes 1 kB, and there may be a million
_REFIT_ADVICE = "call fit on the whole source"
_NEW_FILES_ADVICE = "update with only the new files and without incremental"


def identify_counted_files(model: Model, dataset: Dataset, workers: Workers) -> Model:
    """Complete the file entries of a model that was just fitted on `dataset`.

    Call this after the job's last pass, since it reads the blocks that no pass has hashed.
    """
    if not model.file_entries or find_unmergeable_reason(model):
        return replace(model, file_entries=frozenset())
    totals_by_tag = {file.tag_digest: file for file in parse_entries(model.file_entries)}
    all_files = _iter_dataset_files(dataset, model.options)
    counted_files = (file for file in all_files if file.entry.tag_digest in totals_by_tag)
    entries: list[str] = []
    for files in batched(counted_files, _MAX_FILES_PER_STEP, strict=False):
        versions = [file.version for file in files if _should_hash(file.version, dataset.digests)]
        digests = dataset.digests.compute_digests(versions, workers)
        digest_by_key = dict(zip((version.key for version in versions), digests, strict=True))
        for file in files:
            totals = totals_by_tag[file.entry.tag_digest]
            entry = replace(
                file.entry,
                content_digest=digest_by_key.get(file.version.key, UNHASHED),
                row_count=totals.row_count,
                filter_digest=totals.filter_digest,
                is_scaled=totals.is_scaled,
            )
            entries.append(entry.encode())
    return replace(model, file_entries=frozenset(entries))


def update_model(
    model: Model,
    dataset: Dataset,
    options: FitOptions,
    workers: Workers,
    allow_expired: bool = False,
) -> Model:
    """Return `model` with all rows of `dataset` added.

    Raise DataError if one of its files was counted before, or has replaced a counted file at the
    same location. `allow_expired` accepts the latter, and keeps the replaced file's rows counted.
    """
    counted_files = parse_entries(model.file_entries)
    files = list(_iter_dataset_files(dataset, options))
    add_content_digests(files, counted_files, dataset.digests, workers)
    index = CountedFileIndex(counted_files)
    duplicates = [file for file in files if file.is_duplicate(index)]
    if duplicates:
        raise DataError(
            f"{duplicates[0].data_file.location} has the content of a file that the scaler has "
            f"already counted; remove it from the source, or to count both, {_REFIT_ADVICE}"
        )
    replacements = _find_replacements(files, counted_files)
    if replacements and not allow_expired:
        raise DataError(
            f"{replacements[0].data_file.location} has changed since the scaler counted it, and "
            f"its earlier rows cannot be subtracted; {_REFIT_ADVICE}, or if it holds only new "
            f"rows, pass {format_option('allow_expired', True)}"
        )
    if replacements:
        model = replace(model, file_entries=_mark_replaced_as_expired(counted_files, replacements))
    if not any(file.is_scaled for file in counted_files):
        _validate_not_scaled(dataset, model)
    added = _summarize_files(model, dataset, options, workers)
    # merge_models would repeat the check above without the partition keys from above the source.
    merged = merge_models([model, replace(added, file_entries=frozenset())])
    return replace(merged, file_entries=merged.file_entries | added.file_entries)


@fast_dataclass
class IncrementalUpdate:
    """An update from the whole source, which opens only the files that were not counted."""

    discovery: Discovery
    options: FitOptions
    column_request: ColumnRequest
    workers: Workers
    allow_expired: bool
    digests: ContentDigests = field(default_factory=ContentDigests)

    def run(self, model: Model) -> Model:
        """Return `model` with the rows of the new files added."""
        # An entry without a content digest comes from a scaler file of version 1 or 2.
        counted_files = parse_entries(model.file_entries)
        is_legacy = not all(file.content_digest or file.is_expired for file in counted_files)
        if not is_legacy and not self.allow_expired:
            _validate_rows_are_from_files(model, counted_files)
        files = self._describe_files(is_legacy)
        add_content_digests(files, counted_files, self.digests, self.workers)
        matching = match_files(files, counted_files)
        self._validate_missing_files(matching)

        if is_legacy and not matching.missing:
            entries = self._migrate_legacy_entries(model, matching)
        else:
            self._validate_filter(model, matching)
            refreshed = self._update_matched_entries(matching)
            expired = [replace(entry, is_expired=True) for entry in matching.missing]
            entries = encode_entries(refreshed + expired)
        model = replace(model, file_entries=entries)
        if not matching.new:
            return model
        return update_model(model, self._open_files(matching.new), self.options, self.workers)

    def _open_files(self, files: Sequence[DatasetFile]) -> Dataset:
        data_files = [file.data_file for file in files]
        dataset = open_files(self.discovery, self.workers, self.column_request, data_files)
        return replace(dataset, digests=self.digests)

    def _describe_files(self, is_legacy: bool) -> list[DatasetFile]:
        """Describe every discovered file. Only legacy entries require opening the files."""
        if is_legacy:
            dataset = open_files(self.discovery, self.workers, self.column_request)
            return list(_iter_dataset_files(dataset, self.options))
        data_files = self.discovery.files
        versions = read_versions([data_file.location for data_file in data_files])
        pairs = zip(data_files, versions, strict=True)
        return [
            DatasetFile.from_data_file(data_file, version, self.options)
            for data_file, version in pairs
        ]

    def _validate_missing_files(self, matching: FileMatching) -> None:
        """Raise DataError if a counted file was changed, or removed without `allow_expired`."""
        missing = [entry for entry in matching.missing if not entry.is_expired]
        missing_paths = {entry.path_digest for entry in missing}
        changed = [file for file in matching.new if file.entry.path_digest in missing_paths]
        changed += _find_replacements(matching.new, missing)
        if changed:
            raise DataError(
                f"{changed[0].data_file.location} has changed since the scaler counted it, and its "
                f"earlier rows cannot be subtracted; restore it, or {_REFIT_ADVICE}"
            )
        if matching.missing and not self.allow_expired:
            raise DataError(
                f"the source lacks {format_count(len(matching.missing), 'file')} that the scaler "
                f"has counted; if files were changed, compacted or removed, {_REFIT_ADVICE}, or if "
                "they expired and their rows should stay counted, pass "
                + format_option("allow_expired", True)
            )

        partitions = {frozenset(entry.partitions.items()): entry for entry in missing}
        for file in matching.new:
            if not all(map(file.is_outside_partition, partitions.values())):
                raise DataError(
                    f"{file.data_file.location} is new in a partition that has lost counted "
                    f"files, so it may hold their rows; after a compaction, {_REFIT_ADVICE}, or if "
                    f"its rows are new, first {_NEW_FILES_ADVICE}"
                )

    def _validate_filter(self, model: Model, matching: FileMatching) -> None:
        """Raise DataError unless `where` selects the counted rows of every counted file."""
        filter_digest = digest_filter(self.options.where)
        legacy_digest = digest_filter(model.options.where)
        pairs = []
        for file, entry in matching.matched:
            if filter_digest != (entry.filter_digest if entry.content_digest else legacy_digest):
                pairs.append((file, entry))
        if not pairs:
            return
        dataset = self._open_files([file for file, _ in pairs])
        rules = select_fit_columns(dataset, self.options, model).rules
        for source, (_, entry) in zip(dataset.sources, pairs, strict=True):
            is_fully_counted = (
                isinstance(source, ParquetSource) and source.row_count == entry.row_count
            )
            is_fully_selected = rules.where is None or evaluate_partition_filter(source, rules)
            if not (is_fully_counted and is_fully_selected):
                raise DataError(
                    f"{source.label} was counted with another value of where; pass the same where, "
                    f"{_NEW_FILES_ADVICE}, or {_REFIT_ADVICE}"
                )

    def _update_matched_entries(self, matching: FileMatching) -> list[CountedFile]:
        """Return the entries of the matched files, with their current tags and locations."""
        entries = []
        for file, entry in matching.matched:
            if not entry.content_digest:
                (digest,) = self.digests.compute_digests([file.version], self.workers)
                entry = replace(file.entry, content_digest=digest, is_scaled=entry.is_scaled)
            refreshed = replace(
                entry,
                tag_digest=file.entry.tag_digest,
                location_digest=file.entry.location_digest,
                path_digest=file.entry.path_digest,
                partitions=file.entry.partitions,
                filter_digest=digest_filter(self.options.where),
                is_expired=False,
            )
            entries.append(refreshed)
        return entries

    def _migrate_legacy_entries(self, model: Model, matching: FileMatching) -> frozenset[str]:
        """Return current entries for the files of a scaler file of version 1 or 2.

        Its entries cover only each file's tail, so the statistics must confirm the match.
        """
        dataset = self._open_files([file for file, _ in matching.matched])
        recounted = _summarize_files(model, dataset, self.options, self.workers)
        if not _has_same_moments(model, recounted):
            raise DataError(
                "the counted files no longer give the scaler's statistics, so a file or the value "
                f"of where has changed; {_REFIT_ADVICE}, or {_NEW_FILES_ADVICE}"
            )
        return recounted.file_entries


def _find_replacements(
    files: Sequence[DatasetFile], counted_files: Sequence[CountedFile]
) -> list[DatasetFile]:
    """Return those of `files` that are at the location of a counted file that has not expired."""
    locations = {entry.location_digest for entry in counted_files if not entry.is_expired}
    return [file for file in files if file.entry.location_digest in locations]


def _mark_replaced_as_expired(
    counted_files: Sequence[CountedFile], replacements: Sequence[DatasetFile]
) -> frozenset[str]:
    """Encode `counted_files`, marking those at the locations of `replacements` as expired."""
    locations = {file.entry.location_digest for file in replacements}
    return encode_entries(
        replace(entry, is_expired=True) if entry.location_digest in locations else entry
        for entry in counted_files
    )


def _should_hash(version: FileVersion, digests: ContentDigests) -> bool:
    """Return false for an object whose digest would take a large download of its own.

    Only its tag then proves that it is unchanged, and any file with its tail is rejected.
    """
    if version.location.is_local:
        return True
    max_size = max(_MAX_EXTRA_DOWNLOAD_BYTES, _MAX_EXTRA_DOWNLOAD_FRACTION * version.size)
    return digests.count_unhashed_bytes([version]) <= max_size


def _iter_dataset_files(dataset: Dataset, options: FitOptions) -> Iterator[DatasetFile]:
    """Describe each source of `dataset` that is a file, including its legacy digests."""
    data_file_by_location = {data_file.location: data_file for data_file in dataset.discovery.files}
    for source in dataset.sources:
        if source.location and (data_file := data_file_by_location.get(source.location)):
            version = FileVersion.from_source(source)
            yield DatasetFile.from_data_file(data_file, version, options, source)


def _summarize_files(
    model: Model, dataset: Dataset, options: FitOptions, workers: Workers
) -> Model:
    """Return the first-pass statistics and file entries of `dataset`, for `model`'s columns."""
    selection = select_fit_columns(dataset, options, model)
    summary = summarize_dataset(dataset, options, selection, workers)
    summary = identify_counted_files(summary, dataset, workers)
    dataset.check_unchanged(workers)
    return summary


def _has_same_moments(model: Model, other: Model) -> bool:
    """Return whether both models have the same counts and, up to rounding, the same means."""
    other_columns = {column.name: column for column in other.columns}
    for column in model.columns:
        if column.name not in other_columns:
            return False
        expected = column.moments[0]
        actual = other_columns[column.name].moments[0]
        if not np.array_equal(expected["count"], actual["count"]):
            return False
        magnitude = np.maximum(np.abs(expected["min"]), np.abs(expected["max"]))
        if (np.abs(expected["mean"] - actual["mean"]) > _MEAN_TOLERANCE * magnitude).any():
            return False
    return model.row_count == other.row_count


def _validate_rows_are_from_files(model: Model, counted_files: Sequence[CountedFile]) -> None:
    """Raise DataError if the model has counted rows of an in-memory table or a query."""
    row_count = model.row_count - sum(file.row_count for file in counted_files)
    if row_count:
        raise DataError(
            f"the scaler has counted {format_count(row_count, 'row')} of a table or query, which "
            f"incremental cannot recognize in files; {_REFIT_ADVICE}, or if the source does not "
            f"hold those rows, pass {format_option('allow_expired', True)}"
        )


def _validate_not_scaled(dataset: Dataset, model: Model) -> None:
    names = {column.name for column in model.columns}
    for source in dataset.sources:
        scaled_names = source.footer_record.scalers.keys() & names
        if scaled_names:
            raise DataError(
                f"column {min(scaled_names)!r} of {source.label} is already scaled; update with "
                "the original data"
            )
