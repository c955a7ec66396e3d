"""Converting other value encodings to PLAIN, so that the remaining kernels handle only that one."""

from typing import Any

import numpy as np

from streamscale.errors import FormatError
from streamscale.jit.compiler import int64, kernel, subroutine, uint64
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet.kernels.error_messages import (
    ENCODING_MISMATCH,
    RUN_EXCEEDS_PAGE,
    TOO_FEW_VALUES,
)
from streamscale.parquet.kernels.records import (
    BOOLEAN,
    BYTE_STREAM_SPLIT,
    DELTA_BINARY_PACKED,
    PLAIN,
    RLE,
)
from streamscale.parquet.kernels.rle_decoding import (
    count_non_null,
    decode_rle_values,
    extract_bits,
    load_word,
)
from streamscale.parquet.kernels.thrift import copy_bytes, read_varint, read_zigzag_varint


@kernel
def convert_to_plain(
    data: Bytes,
    pages: Records,
    chunks: Records,
    page_indices: Ints,
    free_offset: int,
    counts: Ints,
    lanes: Ints,
) -> None:
    """Give each page in `page_indices` a new PLAIN body, written to `data` from `free_offset` on.

    A boolean becomes one byte. `counts` and `lanes` are zeroed scratch histograms.
    """
    for page_index in page_indices:
        page = pages[page_index]
        chunk = chunks[page.chunk]
        count_non_null(data, page, chunk, counts, lanes)
        start = page.body + page.prefix
        stop = page.body + page.body_size
        output_start = copy_bytes(data[page.body : start], data, free_offset)  # version 1 levels
        out = data[output_start : output_start + page.present * chunk.width]
        if len(out):
            _decode_page_values(data, start, stop, page.encoding, chunk, out)
        page.body = free_offset
        page.body_size = page.prefix + len(out)
        page.encoding = PLAIN
        free_offset += page.body_size


@subroutine
def _decode_page_values(
    data: Bytes, start: int, stop: int, encoding: int, chunk: Any, out: Bytes
) -> None:
    """Fill `out` with the PLAIN bytes of the values that `data[start:stop]` holds in `encoding`."""
    if chunk.storage == BOOLEAN and encoding == RLE:
        decode_rle_values(data, start + 4, stop, int64(1), out)  # after a 4-byte length
    elif chunk.storage == BOOLEAN and encoding == PLAIN:
        if len(out) > 8 * (stop - start):
            raise FormatError(TOO_FEW_VALUES)
        for index in range(len(out)):
            out[index] = (data[start + (index >> 3)] >> (index & 7)) & 1
    elif encoding == BYTE_STREAM_SPLIT:
        _interleave_streams(data[start:stop], chunk.width, out)
    elif encoding == DELTA_BINARY_PACKED and chunk.width == 8:
        _decode_deltas(data, start, stop, out.view(np.uint64))
    elif encoding == DELTA_BINARY_PACKED and chunk.width == 4:
        _decode_deltas(data, start, stop, out.view(np.uint32))
    else:
        raise FormatError(ENCODING_MISMATCH)


@subroutine
def _interleave_streams(streams: Bytes, value_bytes: int, out: Bytes) -> None:
    """Decode BYTE_STREAM_SPLIT, in which stream `i` of `streams` holds byte `i` of every value."""
    if len(streams) < len(out) or len(streams) % value_bytes:
        raise FormatError(TOO_FEW_VALUES)
    stride = uint64(len(streams) // value_bytes)
    if value_bytes == 8:
        values64 = out.view(np.uint64)
        for index in range(uint64(len(values64))):
            low = _gather_four_bytes(streams, index, stride)
            high = _gather_four_bytes(streams, index + uint64(4) * stride, stride)
            values64[index] = low | high << 32
    elif value_bytes == 4:
        values32 = out.view(np.uint32)
        for index in range(uint64(len(values32))):
            values32[index] = _gather_four_bytes(streams, index, stride)
    else:
        for byte_index in range(value_bytes):
            stream = streams[uint64(byte_index) * stride :]
            for value_index in range(len(out) // value_bytes):
                out[uint64(value_index * value_bytes + byte_index)] = stream[value_index]


@subroutine
def _gather_four_bytes(streams: Bytes, offset: Any, stride: Any) -> Any:
    """Return the little-endian integer of four bytes that are `stride` apart, from `offset` on."""
    word = uint64(0)
    for byte_index in range(4):
        word |= uint64(streams[offset + uint64(byte_index) * stride]) << uint64(8 * byte_index)
    return word


@subroutine
def _decode_deltas(data: Bytes, offset: int, stop: int, out: Any) -> None:
    """Fill `out` from the DELTA_BINARY_PACKED values in `data[offset:stop]`.

    Each block has a minimum delta, a bit width for each miniblock, and then the miniblocks,
    which hold each delta's difference from that minimum.
    """
    page_data = data[:stop]
    block_length, offset = read_varint(page_data, offset)
    miniblock_count, offset = read_varint(page_data, offset)
    value_count, offset = read_varint(page_data, offset)
    first_value, offset = read_zigzag_varint(page_data, offset)
    if offset > stop or value_count < len(out):
        raise FormatError(TOO_FEW_VALUES)
    if not 0 < miniblock_count <= block_length < 2**31 or block_length % (8 * miniblock_count):
        raise FormatError("a DELTA_BINARY_PACKED page has an invalid block size")
    value = uint64(first_value)  # sums wrap around, as the writer's differences did
    out[0] = value
    out = out[1:]
    while len(out):
        min_delta, widths_offset = read_zigzag_varint(page_data, offset)
        if widths_offset > stop - miniblock_count:
            raise FormatError(TOO_FEW_VALUES)
        offset = widths_offset + miniblock_count
        for miniblock_index in range(miniblock_count):
            miniblock = out[: block_length // miniblock_count]
            if not len(miniblock):
                break
            bit_width = int64(data[widths_offset + miniblock_index])
            # DuckDB writes 33-bit deltas for 32-bit values, and their sums wrap around too.
            if bit_width > 64 or (len(miniblock) * bit_width + 7) >> 3 > stop - offset:
                raise FormatError(RUN_EXCEEDS_PAGE)
            width = uint64(bit_width)
            for index in range(uint64(len(miniblock))):
                value += uint64(min_delta) + _extract_delta(
                    data, uint64(offset), index * width, width
                )
                miniblock[index] = value
            offset += (len(miniblock) * bit_width) >> 3
            out = out[len(miniblock) :]


@subroutine
def _extract_delta(data: Bytes, offset: Any, bit_offset: Any, bit_width: Any) -> Any:
    """Return the value of `bit_width` bits, at most 64, that is `bit_offset` bits past `offset`."""
    if bit_width <= 56:
        return extract_bits(data, offset, bit_offset, bit_width)
    low = (
        load_word(data, offset + (bit_offset >> uint64(3))) >> (bit_offset & uint64(7))
    ) & uint64(0xFFFF_FFFF)
    high = extract_bits(data, offset, bit_offset + uint64(32), bit_width - uint64(32))
    return low | high << uint64(32)
