"""Converting the fields of columns of plain numbers.

A plain number has only a sign, up to 19 significant digits, a decimal mark and an exponent. A
column with any other value is left to `number_formats`, which knows all notations.
"""

from typing import Any

import numpy as np

from streamscale.jit.compiler import int64, kernel, subroutine, uint64
from streamscale.jit.intrinsics import count_trailing_zeros, force_inlining
from streamscale.kernels.floats import to_bits
from streamscale.model.array_types import Bytes, Codes, Ints, Records
from streamscale.parquet.kernels.rle_decoding import load_word
from streamscale.sources.csv.kernels.dictionaries import count_values, get_value_range
from streamscale.sources.csv.kernels.rounding import round_decimal
from streamscale.sources.csv.kernels.rows import QUOTE, SPACE, TAB, TILE_ROWS, FieldStarts

MAX_EXACT_INTEGER = 10**15  # float64 represents every integer below this

NUMBER_COLUMN = np.dtype([("index", np.int64), ("is_float", np.int64), ("is_plain", np.int64)])

_MAX_DIGITS = 19
_MAX_EXPONENT_DIGITS = 4
_MIN_HUGE_INTEGER = 9 * 10**18  # see `Form.HUGE`
_POWERS_OF_TEN = 10 ** np.arange(9, dtype=np.uint64)
_EVERY_BYTE = 0x0101_0101_0101_0101
_ZERO = ord("0")
_PLUS = ord("+")
_MINUS = ord("-")
_EXPONENT_MARKS = (ord("e"), ord("E"))


@kernel
def convert_numbers(
    text: Bytes,
    field_starts: FieldStarts,
    entry_counts: Ints,
    entry_rows: Codes,
    columns: Records,
    decimal_mark: int,
    missing_texts: Bytes,
    missing_offsets: Ints,
    values: Ints,
    validity_bitmaps: Bytes,
) -> None:
    """Convert the entries or rows of each NUMBER_COLUMN of `columns`, or clear its `is_plain`.

    `values` and `validity_bitmaps` have a row for each of `columns`. A float is stored as its bits.
    A missing value is stored as 0, and its bit is cleared. It is empty, or one of the slices of
    `missing_texts` between consecutive `missing_offsets`.
    """
    for first_index in range(0, values.shape[1], TILE_ROWS):
        for i in range(len(columns)):
            column = columns[i]
            if not column.is_plain:
                continue
            column_index = column.index
            is_float = column.is_float
            entry_count = entry_counts[column_index]
            value_count = count_values(entry_count, len(field_starts))
            for index in range(first_index, min(first_index + TILE_ROWS, value_count)):
                start, stop = get_value_range(
                    field_starts, entry_rows, entry_count, column_index, index
                )
                value, is_number = _parse_short_number(text, start, stop, is_float, decimal_mark)
                if not is_number:
                    start, stop = _trim_field(text, start, stop)
                if not is_number and start < stop:
                    if is_float:
                        value, is_number = _parse_float(text, start, stop, decimal_mark)
                    else:
                        value, is_number = _parse_integer(text, start, stop)
                if not is_number:
                    if start < stop and not _is_listed(
                        text[start:stop], missing_texts, missing_offsets
                    ):
                        column.is_plain = False
                        break
                    value = 0
                    validity_bitmaps[i, index >> 3] &= ~(1 << (index & 7))
                values[i, uint64(index)] = value


@subroutine
def _trim_field(text: Bytes, start: int, stop: int) -> tuple[int, int]:
    """Return the range of a field without its quotes, and without the blanks within those."""
    force_inlining()
    if stop - start >= 2 and text[start] == QUOTE and text[stop - 1] == QUOTE:
        start += 1
        stop -= 1
    while start < stop and text[start] in (SPACE, TAB):
        start += 1
    while start < stop and text[stop - 1] in (SPACE, TAB):
        stop -= 1
    return start, stop


@subroutine
def _is_listed(value: Bytes, texts: Bytes, offsets: Ints) -> bool:
    for i in range(len(offsets) - 1):
        if offsets[i + 1] - offsets[i] == len(value):
            size = 0
            while size < len(value) and texts[offsets[i] + size] == value[size]:
                size += 1
            if size == len(value):
                return True
    return False


@subroutine
def _parse_short_number(
    text: Bytes, start: int, stop: int, is_float: int, decimal_mark: int
) -> tuple[int, bool]:
    """Parse the most common fields, which have no exponent and fit in one word after a minus.

    This gives the result of `_parse_float` or `_parse_integer`, in half the instructions.
    """
    force_inlining()
    is_negative = start < stop and text[uint64(start)] == _MINUS
    start += is_negative
    size = stop - start
    if not 0 < size <= 8:
        return 0, False
    digits = _load_digits(text, start) << uint64(64 - 8 * size)
    non_digits = _mark_non_digits(digits)
    if not is_float:
        is_code = (size > 1) & (text[uint64(start)] == _ZERO)
        sign = 1 - 2 * is_negative
        return sign * int64(_combine_digits(digits)), not (non_digits or is_code)
    fraction_size = 0
    if non_digits:
        fraction_size = 7 - (count_trailing_zeros(non_digits) >> 3)
        has_one_mark = non_digits & (non_digits - uint64(1)) == 0
        if not has_one_mark or size == 1 or text[uint64(stop - 1 - fraction_size)] != decimal_mark:
            return 0, False
        # The digits before the mark move up by one byte, and replace it.
        integer_mask = (non_digits >> uint64(7)) - uint64(1)
        fraction_mask = -(non_digits << uint64(1))
        digits = (digits & integer_mask) << uint64(8) | digits & fraction_mask
    magnitude = round_decimal(_combine_digits(digits), -fraction_size)
    return to_bits(magnitude) | int64(is_negative) << 63, True


@subroutine
def _parse_integer(text: Bytes, start: int, stop: int) -> tuple[int, bool]:
    """Return a field's value, and whether it is an integer. One with a leading zero is a code."""
    force_inlining()
    is_negative = text[uint64(start)] == _MINUS
    start += is_negative
    magnitude, offset = _append_digits(text, start, uint64(0))
    digit_count = offset - start
    is_code = (digit_count > 1) & (text[uint64(start)] == _ZERO)
    is_in_range = 0 < digit_count <= _MAX_DIGITS and magnitude < uint64(_MIN_HUGE_INTEGER)
    value = -int64(magnitude) if is_negative else int64(magnitude)
    return value, offset == stop and is_in_range and not is_code


@subroutine
def _parse_float(text: Bytes, start: int, stop: int, decimal_mark: int) -> tuple[int, bool]:
    """Return the bits of a field's value, and whether it is a number below MAX_EXACT_INTEGER.

    A larger one may be an identifier, whose last digits would be lost.
    """
    force_inlining()
    is_negative, start = _read_sign(text, start)
    mantissa, offset = _append_digits(text, start, uint64(0))
    digit_count = offset - start
    exponent = 0
    if offset < stop and text[uint64(offset)] == decimal_mark:
        fraction_start = offset + 1
        mantissa, offset = _append_digits(text, fraction_start, mantissa)
        exponent = fraction_start - offset
        digit_count -= exponent
    if digit_count == 0:
        return 0, False
    while digit_count > _MAX_DIGITS:  # unless these are leading zeros, `mantissa` has overflowed
        if text[start] == _ZERO:
            digit_count -= 1
        elif text[start] != decimal_mark:
            return 0, False
        start += 1

    if offset < stop and text[uint64(offset)] in _EXPONENT_MARKS:
        is_exponent_negative, exponent_start = _read_sign(text, offset + 1)
        power, offset = _append_digits(text, exponent_start, uint64(0))
        if not 0 < offset - exponent_start <= _MAX_EXPONENT_DIGITS:
            return 0, False
        exponent += -int64(power) if is_exponent_negative else int64(power)
    magnitude = round_decimal(mantissa, exponent)
    bits = to_bits(magnitude) | int64(is_negative) << 63
    return bits, offset == stop and magnitude < MAX_EXACT_INTEGER


@subroutine
def _read_sign(text: Bytes, offset: int) -> tuple[bool, int]:
    """Return whether there is a minus sign at `offset`, and the offset after any sign."""
    is_negative = text[uint64(offset)] == _MINUS
    return is_negative, offset + (is_negative | (text[uint64(offset)] == _PLUS))


@subroutine
def _append_digits(text: Bytes, offset: int, value: Any) -> tuple[Any, int]:
    """Append the digits at `offset` to the uint64 `value`. Return it, and the offset after them.

    Eight bytes are processed at once, so that no branch depends on the length of a short number.
    """
    force_inlining()
    while True:
        digits = _load_digits(text, offset)
        digit_count = count_trailing_zeros(_mark_non_digits(digits)) >> 3
        if digit_count == 0:
            return value, offset
        value *= _POWERS_OF_TEN[uint64(digit_count)]
        value += _combine_digits(digits << uint64(64 - 8 * digit_count))
        offset += digit_count
        if digit_count < 8:
            return value, offset


@subroutine
def _load_digits(text: Bytes, offset: int) -> Any:
    """Return the eight bytes at `offset` as a word, in which each digit has become its value."""
    force_inlining()
    return load_word(text, uint64(offset)) ^ uint64(_ZERO * _EVERY_BYTE)


@subroutine
def _mark_non_digits(digits: Any) -> Any:
    """Return the high bit of each byte of `digits` that exceeds 9.

    A carry may also mark the byte after one that is not ASCII.
    """
    high_bits = uint64(_EVERY_BYTE) << uint64(7)
    return (digits | (digits + uint64((128 - 10) * _EVERY_BYTE))) & high_bits


@subroutine
def _combine_digits(digits: Any) -> Any:
    """Return the number whose eight digits are the bytes of `digits`, from the lowest byte on."""
    pairs = (digits * uint64(10 << 8 | 1) >> uint64(8)) & uint64(0x00FF_00FF_00FF_00FF)
    quadruples = (pairs * uint64(100 << 16 | 1) >> uint64(16)) & uint64(0x0000_FFFF_0000_FFFF)
    return quadruples * uint64(10_000 << 32 | 1) >> uint64(32)
