"""A file's identity: a version tag, as a cache in front of a digest of the entire content."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from streamscale.execution.workers import Workers, report_progress
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.digests import compute_digest
from streamscale.sources.discovery import DataFile
from streamscale.sources.partitions import parse_partition_directory
from streamscale.sources.source import Source
from streamscale.storage import readers
from streamscale.storage.block_digests import (
    BLOCK_BYTES,
    DIGEST_BYTES,
    CollectedDigests,
    collect_block_digests,
    count_blocks,
    hash_bytes,
)
from streamscale.storage.location import Location

_MAX_BLOCKS_PER_TASK = 128
_MAX_BLOCKS_PER_READ = 2  # small enough to be hashed from the processor's cache
_UNKNOWN_DIGEST = bytes(DIGEST_BYTES)


@fast_dataclass(slots=True)
class FileVersion:
    location: Location
    size: int
    version_tag: str

    @classmethod
    def from_source(cls, source: Source) -> FileVersion:
        assert source.location is not None
        return cls(source.location, source.size, source.version_tag)

    @property
    def key(self) -> tuple[str, str]:
        return str(self.location), self.version_tag

    @property
    def tag_digest(self) -> str:
        """The form of the tag that is stored, from which the location cannot be read."""
        return compute_digest(self.key)


def read_versions(locations: Sequence[Location]) -> list[FileVersion]:
    """Return each file's current version, without reading its content."""
    versions = zip(locations, readers.read_versions(locations), strict=True)
    return [FileVersion(location, size, version_tag) for location, (size, version_tag) in versions]


def parse_partition_values(file: DataFile) -> dict[str, str | None]:
    """Return the text of each partition key of `file`, including its outer keys."""
    return dict(map(parse_partition_directory, file.partition_directories))


class ContentDigests:
    """The block digests that one job has computed so far."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[str, str], bytearray] = {}

    def add_block_digests(self, collected: CollectedDigests) -> None:
        """Record the block digests that a task computed as it read files."""
        for key, digests in collected.items():
            blocks = self._blocks.setdefault(key, bytearray())
            for index, digest in digests.items():
                start = index * DIGEST_BYTES
                blocks.extend(bytes(max(start - len(blocks), 0)))
                blocks[start : start + DIGEST_BYTES] = digest

    def count_unhashed_bytes(self, versions: Iterable[FileVersion]) -> int:
        """Return the number of bytes that `compute_digests` would have to read."""
        return sum(
            min(len(self._list_unhashed_blocks(version)) * BLOCK_BYTES, version.size)
            for version in versions
        )

    def compute_digests(self, versions: Sequence[FileVersion], workers: Workers) -> list[str]:
        """Return each file's content digest. Read only the blocks that no pass has hashed."""
        is_remote = any(not version.location.is_local for version in versions)
        with workers.start_phase():
            for collected in workers.run_tasks(self._create_tasks(versions), is_io_bound=is_remote):
                self.add_block_digests(collected)
        return [hash_bytes(self._blocks.get(file.key, bytearray())).hex() for file in versions]

    def _list_unhashed_blocks(self, version: FileVersion) -> list[int]:
        blocks = self._blocks.get(version.key, bytearray())
        indexes = []
        for index in range(count_blocks(version.size)):
            digest = blocks[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]
            if not digest or digest == _UNKNOWN_DIGEST:
                indexes.append(index)
        return indexes

    def _create_tasks(self, versions: Sequence[FileVersion]) -> Iterator[_HashBlocksTask]:
        """Yield tasks that together hash every block of `versions` that has no digest yet."""
        requests: list[tuple[FileVersion, list[int]]] = []
        block_count = 0
        for version in versions:
            unhashed = self._list_unhashed_blocks(version)
            for start in range(0, len(unhashed), _MAX_BLOCKS_PER_TASK):
                indexes = unhashed[start : start + _MAX_BLOCKS_PER_TASK]
                requests.append((version, indexes))
                block_count += len(indexes)
                # In a store, each file of a task would wait for the previous one.
                if block_count >= _MAX_BLOCKS_PER_TASK or not version.location.is_local:
                    yield _HashBlocksTask(requests)
                    requests = []
                    block_count = 0
        if requests:
            yield _HashBlocksTask(requests)


@fast_dataclass
class _HashBlocksTask:
    requests: Sequence[tuple[FileVersion, list[int]]]
    size = 0

    def __call__(self) -> CollectedDigests:
        collected: CollectedDigests = {}
        buffer = np.empty(_MAX_BLOCKS_PER_READ * BLOCK_BYTES, np.uint8)
        with collect_block_digests(collected):
            for version, indexes in self.requests:
                report_progress(0)
                ranges = _list_byte_ranges(indexes, version.size)
                with readers.open_reader(version.location, version.version_tag) as reader:
                    reader.prefetch_ranges(*np.array(ranges).T)
                    for start, size in ranges:
                        reader.read_into(buffer[:size], start)
        return collected


def _list_byte_ranges(indexes: Sequence[int], file_size: int) -> list[list[int]]:
    """Return the start and size of each read. Adjacent blocks share one."""
    ranges: list[list[int]] = []
    for index in indexes:
        start = index * BLOCK_BYTES
        size = min(BLOCK_BYTES, file_size - start)
        if (
            ranges
            and sum(ranges[-1]) == start
            and ranges[-1][1] < _MAX_BLOCKS_PER_READ * BLOCK_BYTES
        ):
            ranges[-1][1] += size
        else:
            ranges.append([start, size])
    return ranges
