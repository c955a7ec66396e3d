"""Reading the ends of Parquet files, which hold their footers."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from streamscale.execution.workers import report_progress
from streamscale.parquet.footer import (
    FIRST_OFFSET,
    FIRST_READ_BYTES,
    TRAILER_BYTES,
    RawFooter,
    read_raw_footer,
    translate_parquet_errors,
)
from streamscale.storage.location import Location
from streamscale.storage.readers import open_reader, parse_footer_length, try_read_tails

_MAX_FILES_PER_READ = 16  # their tails are hashed from the processor's cache


class FileTail(NamedTuple):
    """The end of a file, read but not yet parsed."""

    location: Location
    size: int
    """The size of the whole file."""
    version_tag: str
    raw_footer: RawFooter
    digest: str | None
    """The digest of the last FIRST_READ_BYTES, or of the footer if that is longer."""


def iter_file_tails(locations: Sequence[Location], *, needs_digests: bool) -> Iterator[FileTail]:
    """Yield the tail of the Parquet file at each of `locations`.

    Without `needs_digests`, tails are not hashed, which is half of the time for small files.
    """
    bounds = np.arange(min(len(locations), _MAX_FILES_PER_READ) + 1) * FIRST_READ_BYTES
    buffer = np.empty(bounds[-1], np.uint8)
    for group in batched(locations, _MAX_FILES_PER_READ, strict=False):
        versions = try_read_tails(group, buffer, bounds)
        for index, (location, version) in enumerate(zip(group, versions, strict=True)):
            report_progress(0)  # raises if the job has been cancelled
            size, version_tag = version or (0, "")
            tail: memoryview | bytes = buffer.data[index * FIRST_READ_BYTES :]
            tail = tail[: min(size, FIRST_READ_BYTES)]
            if _contains_footer(tail):
                raw_footer = RawFooter.from_tail(tail, size)
            else:  # this reads from any store, and a footer of any size, or says what is wrong
                with translate_parquet_errors(location), open_reader(location) as reader:
                    raw_footer, tail = read_raw_footer(reader)
                size = reader.size
                version_tag = reader.version_tag
            digest = hashlib.sha256(tail).hexdigest() if needs_digests else None
            yield FileTail(location, size, version_tag, raw_footer, digest)


def _contains_footer(tail: memoryview | bytes) -> bool:
    return 0 < parse_footer_length(bytes(tail[-TRAILER_BYTES:])) <= len(tail) - FIRST_OFFSET
