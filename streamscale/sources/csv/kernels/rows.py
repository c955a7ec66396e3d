"""Finding the rows and fields of a block.

The loops visit only the bytes that may have a meaning, which they find 64 at a time.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamscale.jit.compiler import int64, kernel, subroutine, uint64
from streamscale.jit.intrinsics import MASK_BITS, count_trailing_zeros, force_inlining, match_bytes
from streamscale.model.array_types import Bytes

type FieldStarts = NDArray[np.uint32]

PADDING_BYTES = MASK_BITS
TILE_ROWS = 128  # their text stays in the cache while all columns are processed
QUOTE = ord('"')
TAB = ord("\t")
SPACE = ord(" ")
_LF = ord("\n")
_CR = ord("\r")

# What `split_fields` returns in place of a row count.
WRONG_FIELD_COUNT = -1
INSUFFICIENT_CAPACITY = -2


@kernel
def has_quote(text: Bytes) -> bool:
    """Return whether `text`, which needs no padding, contains a quote."""
    has_match = False
    for i in range(len(text)):  # without an early exit, the loop is vectorized
        has_match |= text[i] == np.uint8(QUOTE)
    return has_match


@kernel
def find_last_row_end(text: Bytes, separator: int, escape: int) -> int:
    """Return the offset after the last complete row, or -1 if an unclosed quote spans rows.

    `text` needs no padding.
    """
    alternate_separator = TAB if separator == SPACE else separator
    size = len(text)
    row_end = 0
    i = _find_special_byte(text, int64(0), escape)
    while i < size:
        byte = text[uint64(i)]
        if byte in (_LF, _CR):
            row_end = i + 1
        elif byte == escape:
            i += 1
        elif byte == QUOTE and (
            i == row_end or text[i - 1] == separator or text[i - 1] == alternate_separator
        ):
            # This quote opens a field. Advance to the first quote that is not doubled or escaped.
            spans_lines = False
            i = _find_special_byte(text, i + 1, escape)
            while i + 1 < size and (text[uint64(i)] != QUOTE or text[uint64(i + 1)] == QUOTE):
                spans_lines |= text[uint64(i)] in (_LF, _CR)
                i += 2 if text[uint64(i)] == QUOTE or text[uint64(i)] == escape else 1
                i = _find_special_byte(text, i, escape)
            # If no delimiter follows, that quote opens a field of a later row.
            delimiters = (separator, alternate_separator, _LF, _CR)
            if spans_lines and i + 1 < size and text[i + 1] not in delimiters:
                return -1
        i = _find_special_byte(text, i + 1, escape)
    return row_end


@kernel
def split_fields(
    text: Bytes, separator: int, escape: int, column_count: int, field_starts: FieldStarts
) -> tuple[int, int]:
    """Fill the flattened `field_starts` for `text`, which ends with a line break.

    A row with too few fields gets empty ones. A blank row is skipped unless it has `column_count`
    fields. Return the row count or an error code, and the number of fields in the shortest row.
    """
    max_index = len(field_starts) - column_count - MASK_BITS - 2
    min_field_count = column_count
    field_starts[0] = 0
    row_index = 0  # the index in `field_starts` of the current row's first field
    index = 0  # and that of the current field
    is_quoted = False
    literal_offset = -1  # the offset of a byte that is escaped, or of the second of two quotes
    for window in range(0, len(text) - PADDING_BYTES, MASK_BITS):
        if index > max_index:
            return INSUFFICIENT_CAPACITY, 0
        mask = _match_special_bytes(text, window, escape) | match_bytes(text, window, separator)
        while mask:
            offset = window + count_trailing_zeros(mask)
            mask &= mask - uint64(1)
            byte = text[uint64(offset)]
            if offset == literal_offset:
                continue
            if byte == separator and not is_quoted:
                index += 1
                field_starts[uint64(index)] = offset + 1
            elif byte == escape:
                literal_offset = offset + 1
            elif byte == QUOTE:
                if is_quoted and text[uint64(offset + 1)] == QUOTE:
                    literal_offset = offset + 1
                else:
                    is_quoted = offset == field_starts[uint64(index)]
            elif not is_quoted:  # a line break
                row_start = int64(field_starts[uint64(row_index)])
                field_count = index - row_index + 1
                ends_crlf = offset == row_start > 0 and byte == _LF and text[offset - 1] == _CR
                if ends_crlf or (
                    field_count != column_count and _is_blank(text[row_start:offset], separator)
                ):
                    index = row_index
                elif field_count > column_count:
                    return WRONG_FIELD_COUNT, 0
                else:
                    min_field_count = min(min_field_count, field_count)
                    for omitted_count in range(column_count - field_count + 1):
                        field_starts[uint64(index + 1)] = offset + 1 + omitted_count
                        index += 1
                    index += 1
                    row_index = index
                field_starts[uint64(index)] = offset + 1
                if index > max_index:
                    return INSUFFICIENT_CAPACITY, 0
    return row_index // (column_count + 1), min_field_count


@subroutine
def get_field_range(field_starts: FieldStarts, row: Any, column: int) -> tuple[int, int]:
    """Return the start and stop offsets of a field, including its quotes."""
    force_inlining()
    start = field_starts[uint64(row), uint64(column)]
    return int64(start), int64(field_starts[uint64(row), uint64(column + 1)]) - 1


@subroutine
def _match_special_bytes(text: Bytes, offset: int, escape: int) -> Any:
    """Return a mask of the line breaks, quotes and escapes among the 64 bytes at `offset`."""
    line_breaks = match_bytes(text, offset, _LF) | match_bytes(text, offset, _CR)
    escapes = match_bytes(text, offset, QUOTE if escape < 0 else escape)
    return line_breaks | match_bytes(text, offset, QUOTE) | escapes


@subroutine
def _find_special_byte(text: Bytes, offset: int, escape: int) -> int:
    """Return the next offset of a line break, quote or escape, or one of the last 64 offsets."""
    while offset + MASK_BITS <= len(text):
        mask = _match_special_bytes(text, offset, escape)
        offset += count_trailing_zeros(mask)
        if mask:
            break
    return offset


@subroutine
def _is_blank(row: Bytes, separator: int) -> bool:
    is_blank = True
    for byte in row:
        if byte not in (separator, SPACE, TAB, QUOTE):
            is_blank = False
            break
    return is_blank
