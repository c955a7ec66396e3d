"""Encoding levels and dictionary indices in Parquet's RLE/bit-packing hybrid."""

from typing import Any

from streamscale.jit.compiler import int64, subroutine, uint64
from streamscale.model.array_types import Bytes
from streamscale.parquet.kernels.records import RLE_DICTIONARY
from streamscale.parquet.kernels.rle_decoding import Indices
from streamscale.parquet.kernels.thrift_encoding import write_varint

_BLOCK_LENGTH = 64  # only whole blocks of equal values, or a final partial one, become an RLE run


@subroutine
def compute_run_capacity(value_count: int, bit_width: int) -> int:
    """Return an upper bound on the bytes that `write_runs` touches for `value_count` values."""
    return value_count * bit_width // 8 + value_count // _BLOCK_LENGTH + 64


@subroutine
def compute_bit_width(max_value: int) -> int:
    """Return the number of bits that `max_value` needs, which is at least 1."""
    bit_width = 1
    while max_value >> bit_width:
        bit_width += 1
    return bit_width


@subroutine
def write_indices(data: Bytes, page: Any, indices: Indices, entry_count: int) -> int:
    """Make `page` an RLE_DICTIONARY page of `indices` into a dictionary of `entry_count` entries.

    They are written to `data` after the levels at the start of the page's body, where there must
    be free space. Return the offset after them.
    """
    offset = page.body + page.prefix
    bit_width = compute_bit_width(max(entry_count - 1, 0))
    data[offset] = bit_width
    stop = write_runs(indices, bit_width, data, offset + 1)
    page.encoding = RLE_DICTIONARY
    page.body_size = stop - page.body
    page.fresh = 1
    return stop


@subroutine
def write_runs(values: Any, bit_width: int, out: Bytes, offset: int) -> int:
    """Encode `values` into `out` at `offset`, and return the offset after the last run.

    Up to eight bytes after that offset are overwritten.
    """
    while len(values):
        run_length = 0
        while run_length < len(values) and _is_constant_block(values[run_length:], values[0]):
            run_length += _BLOCK_LENGTH
        if run_length:
            offset = write_varint(out, offset, min(run_length, len(values)) << 1)
            store_word(out, uint64(offset), uint64(values[0]))
            offset += (bit_width + 7) >> 3
        else:
            run_length = _BLOCK_LENGTH
            while run_length + _BLOCK_LENGTH <= len(values):
                if _is_constant_block(values[run_length:], values[run_length]):
                    break
                run_length += _BLOCK_LENGTH
            offset = _write_bit_packed_run(values[:run_length], bit_width, out, offset)
        values = values[run_length:]
    return offset


@subroutine
def _is_constant_block(values: Any, expected: Any) -> bool:
    """Return whether the first block of `values`, or all of fewer values, equal `expected`."""
    if len(values) < _BLOCK_LENGTH:
        return not _has_mismatch(values, expected, len(values))
    if values[_BLOCK_LENGTH - 1] != expected:
        return False
    return not _has_mismatch(values, expected, _BLOCK_LENGTH)


@subroutine
def _has_mismatch(values: Any, expected: Any, count: int) -> bool:
    """Return whether one of the first `count` values differs from `expected`."""
    has_mismatch = False
    for i in range(count):  # without an early exit, the loop is vectorized
        has_mismatch |= values[i] != expected
    return has_mismatch


@subroutine
def _write_bit_packed_run(values: Any, bit_width: int, out: Bytes, offset: int) -> int:
    """Write `values` as one run, padded with zeros to groups of eight. Return its stop offset."""
    group_count = (len(values) + 7) >> 3
    offset = write_varint(out, offset, group_count << 1 | 1)
    bulk_count = len(values) & ~7  # the values that are packed several at a time
    if bit_width <= 7:
        _pack_bits(values[:bulk_count], uint64(bit_width), 8, out, uint64(offset))
    elif bit_width <= 14:
        _pack_bits(values[:bulk_count], uint64(bit_width), 4, out, uint64(offset))
    elif bit_width <= 28:
        _pack_bits(values[:bulk_count], uint64(bit_width), 2, out, uint64(offset))
    else:
        bulk_count = 0
    remainder_start = offset + bulk_count // 8 * bit_width
    stop = offset + group_count * bit_width
    out[remainder_start:stop] = 0
    _pack_bits(values[bulk_count:], uint64(bit_width), 1, out, uint64(remainder_start))
    return int64(stop)


@subroutine
def _pack_bits(values: Any, bit_width: Any, values_per_word: int, out: Bytes, offset: Any) -> None:
    """Pack `values` into `out` at `offset`, least significant bit first.

    `values_per_word * bit_width` is at most 56, so that a word also fits a partial byte.
    """
    pending_word = uint64(0)
    pending_bit_count = uint64(0)
    for word_index in range(uint64(len(values) // values_per_word)):
        packed = uint64(0)
        for i in range(values_per_word):
            value = uint64(values[word_index * uint64(values_per_word) + uint64(i)])
            packed |= value << (uint64(i) * bit_width)
        pending_word |= packed << pending_bit_count
        store_word(out, offset, pending_word)
        # Advance past the complete bytes, and keep the bits of the partial one.
        pending_bit_count += uint64(values_per_word) * bit_width
        offset += pending_bit_count >> uint64(3)
        pending_word >>= pending_bit_count & uint64(56)
        pending_bit_count &= uint64(7)


@subroutine
def store_word(out: Bytes, offset: Any, word: Any) -> None:
    """Write the 64-bit `word` in little-endian order. LLVM compiles the loop to one store."""
    for i in range(8):
        out[offset + uint64(i)] = word >> uint64(8 * i)
