"""What the first pass of a fit records about each file."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager

from streamscale.model.counted_files import CountedFile, digest_name, encode_entries
from streamscale.sources.dataset import Dataset
from streamscale.sources.identity import FileVersion
from streamscale.sources.parquet.file_batches import ParquetFileBatch
from streamscale.sources.source import Source
from streamscale.storage.block_digests import CollectedDigests, collect_block_digests


class FileTotals:
    """The number of counted rows of each source, and the digests of the blocks that were read."""

    def __init__(self) -> None:
        self.row_counts: Counter[str] = Counter()
        self._digests: CollectedDigests = {}

    def collect_digests(self) -> AbstractContextManager[None]:
        """Record the digests of the file blocks that are read within this context."""
        return collect_block_digests(self._digests)

    def add_rows(self, source: Source, row_count: int) -> None:
        """Count rows of `source`. A batch of files is unfiltered, so all of its rows count."""
        if not isinstance(source, ParquetFileBatch):
            self.row_counts[source.label] += row_count
        elif row_count:
            self.row_counts.update({file.label: file.row_count for file in source.files})

    def merge(self, other: FileTotals) -> None:
        self.row_counts.update(other.row_counts)
        for key, digests in other._digests.items():
            self._digests.setdefault(key, {}).update(digests)

    def build_entries(
        self, dataset: Dataset, column_names: Sequence[str], where: object
    ) -> frozenset[str]:
        """Return a model's `file_entries`, which `identify_counted_files` completes.

        A file of which no row was counted has no entry, so a later update may count it.
        """
        dataset.digests.add_block_digests(self._digests)
        filter_digest = digest_filter(where)
        files = []
        for source in dataset.sources:
            if source.location and self.row_counts[source.label]:
                scaled_names = source.footer_record.scalers
                is_scaled = bool(scaled_names) and not scaled_names.keys().isdisjoint(column_names)
                file = CountedFile(
                    row_count=self.row_counts[source.label],
                    tag_digest=FileVersion.from_source(source).tag_digest,
                    filter_digest=filter_digest,
                    is_scaled=is_scaled,
                )
                files.append(file)
        return encode_entries(files)


def digest_filter(where: object) -> str:
    """Return the digest by which a file entry records `where`; empty if there is no filter."""
    return "" if where is None else digest_name(str(where))
