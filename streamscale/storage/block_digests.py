"""Hashing a file in fixed blocks, so that any pass can hash the ranges that it reads anyway."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import xxhash

from streamscale.model.array_types import Bytes

BLOCK_BYTES = 256 << 10  # part of the stored formats, since every content digest depends on it
DIGEST_BYTES = 16

type BlockDigests = dict[int, bytes]
"""The digests of some blocks of one file, by block index."""

type CollectedDigests = dict[tuple[str, str], BlockDigests]
"""The same for several files, by location and version tag."""

_collected_digests: ContextVar[CollectedDigests | None] = ContextVar("digests", default=None)


@contextmanager
def collect_block_digests(collected: CollectedDigests) -> Iterator[None]:
    """Make every reader that this thread opens add the blocks that it reads to `collected`."""
    token = _collected_digests.set(collected)
    try:
        yield
    finally:
        _collected_digests.reset(token)


def get_block_digests(location: str, version_tag: str) -> BlockDigests | None:
    """Return where a new reader puts its digests, or None if this thread collects none."""
    collected = _collected_digests.get()
    if collected is None:
        return None
    return collected.setdefault((location, version_tag), {})


def count_blocks(byte_count: int) -> int:
    return -(-byte_count // BLOCK_BYTES)


def hash_blocks(digests: BlockDigests, data: Bytes, offset: int, file_size: int) -> None:
    """Add the blocks that lie entirely in `data`, which was read at `offset`."""
    stop = offset + len(data)
    stop_index = count_blocks(file_size) if stop == file_size else stop // BLOCK_BYTES
    view = data.data  # much faster to slice than an array
    for index in range(count_blocks(offset), stop_index):
        if index not in digests:
            start = index * BLOCK_BYTES - offset
            digests[index] = hash_bytes(view[start : start + BLOCK_BYTES])


def hash_bytes(data: memoryview | bytearray) -> bytes:
    """Return the XXH3-128 digest. xxhash releases the GIL for buffers as large as a block."""
    return xxhash.xxh3_128_digest(data)
