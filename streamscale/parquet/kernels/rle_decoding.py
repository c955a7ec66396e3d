"""Decoding Parquet's RLE/bit-packed hybrid, the encoding of levels and dictionary indices.

`data` is always an arena, which has padding after its last byte, so a routine may load a whole
word at any valid offset. `counts` and `lanes` are the scratch histograms of `acquire_counters`:
they are zero on entry, and whoever counts into them resets them with `drain_counter`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamscale.errors import FormatError
from streamscale.jit.compiler import int64, subroutine, uint64
from streamscale.model.array_types import Bytes, Ints
from streamscale.parquet.kernels.error_messages import (
    LEVELS_EXCEED_PAGE,
    RUN_EXCEEDS_PAGE,
    TOO_FEW_VALUES,
)
from streamscale.parquet.kernels.records import (
    DATA_PAGE_V2,
    DICTIONARY_PAGE,
    PLAIN_DICTIONARY,
    RLE,
    RLE_DICTIONARY,
)
from streamscale.parquet.kernels.simd import unpack_eight_values
from streamscale.parquet.kernels.thrift import read_varint

LANE_COUNT = 4
"""Values of up to 8 bits are counted in this many independent histograms, called lanes.

Consecutive values are often equal, and each increment of one counter would wait for the last.
"""

LANE_STRIDE = 256 + 8
"""The counters in each lane. The extra 8 keep the lanes in different cache sets."""

MAX_UNCHECKED_BITS = 16
"""`counts` has an entry for every value of this many bits, so these need no bounds check."""

type Indices = NDArray[np.uint32]


@subroutine
def load_word(data: Bytes, offset: Any) -> Any:
    """Return the 8 bytes at `offset` as a little-endian uint64. LLVM compiles this to one load."""
    word = uint64(0)
    for byte_index in range(8):
        word |= uint64(data[offset + uint64(byte_index)]) << uint64(8 * byte_index)
    return word


@subroutine
def extract_bits(data: Bytes, offset: Any, bit_offset: Any, bit_width: Any) -> Any:
    """Return the value of `bit_width` bits, at most 56, that is `bit_offset` bits past `offset`."""
    word = load_word(data, offset + (bit_offset >> uint64(3))) >> (bit_offset & uint64(7))
    return word & ((uint64(1) << bit_width) - uint64(1))


@subroutine
def count_rle_values(
    data: Bytes, offset: int, stop: int, bit_width: int, value_count: int, counts: Ints, lanes: Ints
) -> None:
    """Add the first `value_count` values in `data[offset:stop]` to `counts` or `lanes`.

    A value that is too large for `counts` is counted in its last entry.
    """
    last_index = uint64(len(counts) - 1)
    while value_count > 0:
        offset, run_bytes, run_length, is_packed = _parse_run_header(
            data[:stop], offset, bit_width, value_count
        )
        if is_packed:
            _count_packed_values(
                data, uint64(offset), uint64(bit_width), uint64(run_length), counts, lanes
            )
        else:
            value = extract_bits(data, uint64(offset), uint64(0), uint64(8 * run_bytes))
            counts[min(value, last_index)] += run_length
        offset += run_bytes
        value_count -= run_length


@subroutine
def decode_rle_values(
    data: Bytes, offset: int, stop: int, bit_width: int, out: Any, skip_count: int = 0
) -> None:
    """Fill `out` with the values in `data[offset:stop]` that follow the first `skip_count`."""
    skip = int64(skip_count)
    width = uint64(bit_width)
    while len(out):
        offset, run_bytes, run_length, is_packed = _parse_run_header(
            data[:stop], offset, bit_width, skip + len(out)
        )
        output_count = uint64(max(run_length - skip, 0))
        # The last group of eight may spill into the next run's output, which avoids a scalar loop.
        group_count = min(output_count + uint64(7), uint64(len(out))) >> uint64(3)
        if not is_packed:
            value = extract_bits(data, uint64(offset), uint64(0), uint64(8 * run_bytes))
            for group in range(group_count):
                unpack_eight_values(out, uint64(8) * group, value, value, uint64(0), ~uint64(0))
            for index in range(uint64(8) * group_count, output_count):
                out[index] = value
        else:
            unpacked_count = uint64(0)
            if skip & 7 == 0 and bit_width <= 16:  # a group of eight takes `bit_width` whole bytes
                start = uint64(offset + (skip >> 3) * bit_width)
                half_bits = uint64(4) * width
                mask = (uint64(1) << width) - uint64(1)
                for group in range(group_count):
                    group_start = start + group * width
                    low = load_word(data, group_start)
                    high = load_word(data, group_start + (half_bits >> uint64(3))) >> (
                        half_bits & uint64(7)
                    )
                    unpack_eight_values(out, uint64(8) * group, low, high, width, mask)
                unpacked_count = uint64(8) * group_count
            for index in range(unpacked_count, output_count):
                out[index] = extract_bits(
                    data, uint64(offset), (uint64(skip) + index) * width, width
                )
        offset += run_bytes
        out = out[output_count:]
        skip = max(skip - run_length, 0)


@subroutine
def find_zero_bits(
    data: Bytes, offset: int, stop: int, indices: range, out: Ints, zero_count: int
) -> int:
    """Append to `out[:zero_count]` the `indices` of the zeros among the bits at `offset`.

    Return the new `zero_count`. The last item of `out` takes every index that does not fit.
    """
    index = indices.start
    last = len(out) - 1
    while index < indices.stop:
        offset, run_bytes, run_length, is_packed = _parse_run_header(
            data[:stop], offset, int64(1), indices.stop - index
        )
        if is_packed or not data[offset]:
            for i in range(run_length):
                out[uint64(min(zero_count, last))] = index + i
                bits = data[uint64(offset + is_packed * (i >> 3))]
                zero_count += 1 - ((bits >> (i & 7)) & 1)
        offset += run_bytes
        index += run_length
    return zero_count


@subroutine
def _parse_run_header(
    data: Bytes, offset: int, bit_width: int, max_length: int
) -> tuple[int, int, int, int]:
    """Parse the header at `offset` of a run that must end within `data`.

    Return the offset of the run's values, their size in bytes, their number (at most
    `max_length`), and 1 if they are bit-packed or 0 if one value is repeated.
    """
    header, offset = read_varint(data, offset)
    if offset > len(data) or not 0 <= header < 2**32:
        raise FormatError(TOO_FEW_VALUES)
    is_packed = header & 1
    if is_packed:
        length = min((header >> 1) * 8, max_length)
        size = (length * bit_width + 7) >> 3
    else:
        length = min(header >> 1, max_length)
        size = (bit_width + 7) >> 3
    if size > len(data) - offset:
        raise FormatError(RUN_EXCEEDS_PAGE)
    return offset, size, length, is_packed


@subroutine
def _count_packed_values(
    data: Bytes, offset: Any, bit_width: Any, length: Any, counts: Ints, lanes: Ints
) -> None:
    """Add the `length` bit-packed values at `offset` to `counts` or `lanes`."""
    mask = (uint64(1) << bit_width) - uint64(1)
    group_count = length >> uint64(3)  # groups of eight values
    if bit_width == 1:
        one_count = uint64(0)
        packed = data[offset : offset + group_count]
        for index in range(len(packed)):  # a population count that LLVM vectorizes
            pairs = packed[index] - ((packed[index] >> uint64(1)) & uint64(0x55))
            nibbles = (pairs & uint64(0x33)) + ((pairs >> uint64(2)) & uint64(0x33))
            one_count += (nibbles + (nibbles >> uint64(4))) & uint64(0x0F)
        counts[1] += int64(one_count)
        counts[0] += int64(uint64(8) * group_count - one_count)
    elif bit_width <= 8:
        for group in range(group_count):
            word = load_word(data, offset + group * bit_width)
            for index in range(8):
                lanes[uint64(index % LANE_COUNT * LANE_STRIDE) + (word & mask)] += 1
                word >>= bit_width
    elif bit_width <= MAX_UNCHECKED_BITS:
        for half_group in range(uint64(2) * group_count):
            bit_offset = half_group * uint64(4) * bit_width
            word = load_word(data, offset + (bit_offset >> uint64(3))) >> (bit_offset & uint64(7))
            for _ in range(4):
                counts[word & mask] += 1
                word >>= bit_width
    else:
        group_count = uint64(0)  # the loop below counts every value, with a bounds check
    for value_index in range(group_count * uint64(8), length):
        value = extract_bits(data, offset, uint64(value_index) * bit_width, bit_width)
        counts[min(value, uint64(len(counts) - 1))] += 1


@subroutine
def drain_counter(counts: Ints, lanes: Ints, value: int) -> int:
    """Return how often `value` was counted, and reset its counters to zero."""
    total: int = counts[value]
    counts[value] = 0
    if value < LANE_STRIDE:
        for lane in range(LANE_COUNT):
            total += lanes[lane * LANE_STRIDE + value]
            lanes[lane * LANE_STRIDE + value] = 0
    return total


@subroutine
def is_index_page(page: Any) -> bool:
    """Return whether `page` is a data page of dictionary indices."""
    is_dictionary_encoded = page.encoding == RLE_DICTIONARY or page.encoding == PLAIN_DICTIONARY
    return is_dictionary_encoded and page.kind != DICTIONARY_PAGE  # type: ignore[no-any-return]


@subroutine
def locate_indices(data: Bytes, page: Any) -> tuple[int, int, int]:
    """Return the start, stop and bit width of the dictionary indices of `page`.

    Its levels must have been located already, since they precede the indices.
    """
    start = page.body + page.prefix
    stop = page.body + page.body_size
    if start >= stop or data[start] > 32:
        raise FormatError("the dictionary indices of a page have an invalid bit width")
    return start + 1, stop, int64(data[start])


@subroutine
def locate_repetition_levels(data: Bytes, page: Any) -> tuple[int, int]:
    """Return the start and stop of the repetition levels of `page`, which holds lists.

    This sets `page.repetition_prefix`, so call it before `locate_definition_levels`.
    """
    if page.kind == DATA_PAGE_V2:
        return page.levels, page.levels + page.repetition_size
    page.repetition_prefix = _find_levels_stop(data, page, int64(0), page.repetition_encoding)
    return page.body + 4, page.body + page.repetition_prefix


@subroutine
def locate_definition_levels(data: Bytes, page: Any, max_definition: int) -> tuple[int, int, int]:
    """Return the start, stop and bit width of the definition levels, and set `page.prefix`."""
    bit_width = 1
    while max_definition >> bit_width:
        bit_width += 1
    if page.kind == DATA_PAGE_V2:
        start = page.levels + page.repetition_size
        return start, start + page.definition_size, bit_width
    page.prefix = _find_levels_stop(data, page, page.repetition_prefix, page.level_encoding)
    return page.body + page.repetition_prefix + 4, page.body + page.prefix, bit_width


@subroutine
def _find_levels_stop(data: Bytes, page: Any, start: int, encoding: int) -> int:
    """Return the end of the version 1 levels at `start`. Both are relative to the page's body."""
    if encoding != RLE:
        raise FormatError("the levels of a page are not RLE-encoded, contrary to the footer")
    length = int64(
        load_word(data, uint64(page.body + start)) & uint64(0xFFFF_FFFF)
    )  # a 4-byte prefix
    stop = start + 4 + length
    if stop > page.body_size:
        raise FormatError(LEVELS_EXCEED_PAGE)
    return stop


@subroutine
def count_non_null(data: Bytes, page: Any, chunk: Any, counts: Ints, lanes: Ints) -> None:
    """Set `page.present` to the number of non-null values, counted from the definition levels.

    The size of the values would not give that number, since some writers pad them.
    """
    page.present = page.count
    page.counted = 1
    max_definition = chunk.max_definition
    if max_definition == 0:
        return
    if chunk.max_repetition:
        locate_repetition_levels(data, page)
    start, stop, bit_width = locate_definition_levels(data, page, max_definition)
    count_rle_values(data, start, stop, bit_width, page.count, counts, lanes)
    null_count = 0
    for level in range(max_definition):
        null_count += drain_counter(counts, lanes, level)
    non_null_count = drain_counter(counts, lanes, max_definition)
    set_non_null_count(page, max_definition, non_null_count, null_count)


@subroutine
def set_non_null_count(
    page: Any, max_definition: int, non_null_count: int, null_count: int
) -> None:
    """Store `non_null_count` in `page`, and validate both counts against the page header."""
    page.present = non_null_count
    page.counted = 1
    has_comparable_null_count = page.kind == DATA_PAGE_V2 and max_definition == 1
    if null_count + non_null_count != page.count or (
        has_comparable_null_count and page.nulls > null_count
    ):
        raise FormatError("the definition levels of a page do not match the counts in its header")
