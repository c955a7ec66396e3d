"""Copying the fields of text columns into the buffers of Arrow string arrays."""

from streamscale.jit.compiler import int64, kernel, subroutine, uint64
from streamscale.jit.intrinsics import MASK_BITS, count_trailing_zeros, match_bytes
from streamscale.model.array_types import Bytes, Codes, Ints
from streamscale.parquet.kernels.rle_decoding import load_word
from streamscale.parquet.kernels.rle_encoding import store_word
from streamscale.sources.csv.kernels.dictionaries import count_values, get_value_range
from streamscale.sources.csv.kernels.rows import QUOTE, FieldStarts


@kernel
def gather_strings(
    text: Bytes,
    field_starts: FieldStarts,
    entry_counts: Ints,
    entry_rows: Codes,
    escape: int,
    column_indices: Ints,
    offsets: Codes,
    validity_bitmaps: Bytes,
    out: Bytes,
) -> None:
    """Copy the entries or rows of the columns at `column_indices` to `out`, without their quotes.

    `out` is as long as `text`, and receives one column after another. `offsets` and
    `validity_bitmaps` have a row for each of these columns. The offsets of each start at 0, and
    the bit of an empty value is cleared.
    """
    out_offset = int64(0)
    for i in range(len(column_indices)):
        column_index = column_indices[i]
        entry_count = entry_counts[column_index]
        column_start = out_offset
        offsets[i, 0] = 0
        for index in range(count_values(entry_count, len(field_starts))):
            start, stop = get_value_range(
                field_starts, entry_rows, entry_count, column_index, index
            )
            value_start = out_offset
            if start < stop and (escape >= 0 or text[uint64(start)] == QUOTE):
                out_offset = _unquote_field(text, start, stop, escape, out, out_offset)
            else:
                out_offset = _copy_words(text, start, stop - start, out, out_offset)
            if out_offset == value_start:
                validity_bitmaps[i, index >> 3] &= ~(1 << (index & 7))
            offsets[i, uint64(index + 1)] = out_offset - column_start


@subroutine
def _copy_words(text: Bytes, start: int, size: int, out: Bytes, out_offset: int) -> int:
    """Copy `size` bytes and up to seven more, and return the offset in `out` after the former."""
    copied_size = 0
    while copied_size < size:
        word = load_word(text, uint64(start + copied_size))
        store_word(out, uint64(out_offset + copied_size), word)
        copied_size += 8
    return out_offset + size


@subroutine
def _unquote_field(
    text: Bytes, start: int, stop: int, escape: int, out: Bytes, out_offset: int
) -> int:
    """Copy a field without its quotes and escapes, and return the offset in `out` after it."""
    is_quoted = text[uint64(start)] == QUOTE
    start += is_quoted
    while start < stop:
        mask = uint64(0)
        if is_quoted:
            mask |= match_bytes(text, start, QUOTE)
        if escape >= 0:
            mask |= match_bytes(text, start, escape)
        size = min(count_trailing_zeros(mask), stop - start)
        out_offset = _copy_words(text, start, size, out, out_offset)
        start += size
        if size == MASK_BITS or start == stop:
            continue
        if text[uint64(start)] == QUOTE and text[uint64(start + 1)] != QUOTE:
            is_quoted = False
            start += 1
        else:
            out[uint64(out_offset)] = text[uint64(start + 1)]
            out_offset += 1
            start += 2
    return out_offset
