"""Encoding strings as PLAIN pages or with a dictionary, and finding their extremes.

A PLAIN string is its size in four bytes, followed by its content. `data` is the memory of an arena,
whose padding allows a whole word to be loaded or stored at the end of a string.
"""

from typing import Any

from streamscale.jit.compiler import int64, kernel, subroutine, uint64
from streamscale.jit.intrinsics import force_inlining
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet.kernels.records import DICTIONARY_PAGE, MIN_USES_PER_ENTRY
from streamscale.parquet.kernels.rle_decoding import Indices, load_word
from streamscale.parquet.kernels.rle_encoding import store_word, write_indices
from streamscale.parquet.kernels.thrift import copy_bytes

SIZE_PREFIX_BYTES = 4
MAX_DICTIONARY_BYTES = 256 << 10  # this bounds the work that is lost on distinct values
_HASH_MULTIPLIER = 0x9E37_79B9_7F4A_7C15  # 2^64 divided by the golden ratio
_MAX_PROBES = 256  # only values that were constructed to collide need more


@kernel
def write_plain_strings(offsets: Ints, contents: Bytes, data: Bytes, out_offset: int) -> int:
    """Write the strings of an Arrow array at `out_offset`, and return the offset after them."""
    for i in range(len(offsets) - 1):
        start = offsets[i]
        stop = offsets[i + 1]
        store_word(data, uint64(out_offset), uint64(stop - start))
        out_offset += SIZE_PREFIX_BYTES
        if stop + 8 > len(contents):
            out_offset = copy_bytes(contents[start:stop], data, out_offset)
            continue
        while start < stop:
            store_word(data, uint64(out_offset), load_word(contents, uint64(start)))
            start += 8
            out_offset += 8
        out_offset -= start - stop
    return out_offset


@kernel
def build_string_dictionary(
    data: Bytes, pages: Records, buckets: Ints, indices: Indices, out_offset: int
) -> int:
    """Dictionary-encode the PLAIN `pages[1:]` of one chunk, and make `pages[0]` their dictionary.

    `buckets` is zeroed. Its length is a power of two. `indices` has an item for each value. The
    new bodies are written at `out_offset`. Return the offset after them, or 0 without changing a
    page if the values do not repeat enough.
    """
    entry_count, stop = _collect_entries(data, pages[1:], buckets, indices, out_offset)
    if not entry_count:
        return 0
    dictionary = pages[0]
    dictionary.kind = DICTIONARY_PAGE
    dictionary.count = entry_count
    dictionary.prefix = 0
    dictionary.body = out_offset
    dictionary.body_size = stop - out_offset
    for page in pages[1:]:
        levels = data[page.body : page.body + page.prefix]
        page.body = stop
        copy_bytes(levels, data, stop)
        stop = write_indices(data, page, indices[: page.present], entry_count)
        indices = indices[page.present :]
    return stop


@subroutine
def _collect_entries(
    data: Bytes, pages: Records, buckets: Ints, indices: Indices, entries_start: int
) -> tuple[int, int]:
    """Copy each distinct value to `entries_start`. Return their count, or 0, and their end.

    A bucket holds an entry's index plus 1 in its upper half, and its relative offset in the lower.
    """
    bucket_mask = uint64(len(buckets) - 1)
    max_entry_count = min(len(indices) // MIN_USES_PER_ENTRY, len(buckets) * 2 // 3)
    entry_count = 0
    entries_size = 0
    value_index = 0
    for page in pages:
        offset = page.body + page.prefix
        for _ in range(page.present):
            size = SIZE_PREFIX_BYTES + _load_size(data, offset)
            bucket = _hash_bytes(data, offset, size) & bucket_mask
            probe_count = 0
            while buckets[bucket]:
                entry_offset = entries_start + (buckets[bucket] & 0xFFFF_FFFF)
                # The sizes are compared first, so no byte after the entry is examined.
                if _compare_bytes(data, offset, entry_offset, size) == 0:
                    break
                bucket = (bucket + uint64(1)) & bucket_mask
                probe_count += 1
            if not buckets[bucket]:
                is_full = entries_size + size > MAX_DICTIONARY_BYTES
                if is_full or entry_count == max_entry_count or probe_count > _MAX_PROBES:
                    return 0, 0
                entry_count += 1
                buckets[bucket] = entry_count << 32 | entries_size
                copy_bytes(data[offset : offset + size], data, entries_start + entries_size)
                entries_size += size
            indices[uint64(value_index)] = (buckets[bucket] >> 32) - 1
            value_index += 1
            offset += size
    return entry_count, entries_start + entries_size


@kernel
def find_string_extremes(data: Bytes, start: int, stop: int) -> tuple[int, int, int, int]:
    """Return the start and stop offsets of the least and the greatest string in a PLAIN range."""
    min_start = max_start = start + SIZE_PREFIX_BYTES
    min_size = max_size = _load_size(data, start)
    while start < stop:
        size = _load_size(data, start)
        start += SIZE_PREFIX_BYTES
        if (_compare_bytes(data, start, min_start, min(size, min_size)) or size - min_size) < 0:
            min_start, min_size = start, size
        elif (_compare_bytes(data, start, max_start, min(size, max_size)) or size - max_size) > 0:
            max_start, max_size = start, size
        start += size
    return min_start, min_start + min_size, max_start, max_start + max_size


@subroutine
def _load_size(data: Bytes, offset: int) -> int:
    force_inlining()
    return int64(load_word(data, uint64(offset)) & uint64(0xFFFF_FFFF))


@subroutine
def _load_prefix(data: Bytes, offset: int, size: int) -> Any:
    """Return up to eight of the `size` bytes at `offset` as an integer that sorts as they do."""
    force_inlining()
    word = uint64(0)
    for i in range(8):  # LLVM compiles this to one load and a byte swap
        word |= uint64(data[uint64(offset) + uint64(i)]) << uint64(56 - 8 * i)
    return word >> uint64(8 * max(8 - size, 0))


@subroutine
def _compare_bytes(data: Bytes, left: int, right: int, size: int) -> int:
    """Return -1, 0 or 1, as the `size` bytes at `left` sort before, with or after `right`'s."""
    force_inlining()
    while size > 0:
        left_word = _load_prefix(data, left, size)
        right_word = _load_prefix(data, right, size)
        if left_word != right_word:
            return -1 if left_word < right_word else 1
        left += 8
        right += 8
        size -= 8
    return 0


@subroutine
def _hash_bytes(data: Bytes, offset: int, size: int) -> Any:
    force_inlining()
    state = uint64(0)
    while size > 0:
        state = (state ^ _load_prefix(data, offset, size)) * uint64(_HASH_MULTIPLIER)
        state ^= state >> uint64(32)
        offset += 8
        size -= 8
    return state * uint64(_HASH_MULTIPLIER) >> uint64(32)
