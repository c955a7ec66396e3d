"""Encoding floats as BYTE_STREAM_SPLIT, in which stream `i` holds byte `i` of every value.

The streams of the high bytes compress well and quickly, even where whole values do not.
"""

from streamscale.jit.compiler import kernel, subroutine, uint64
from streamscale.model.array_types import Bytes, Records
from streamscale.parquet.kernels.records import BYTE_STREAM_SPLIT, DECODE
from streamscale.parquet.kernels.thrift import copy_bytes


@kernel
def split_byte_streams(data: Bytes, pages: Records, chunks: Records, scratch_offset: int) -> None:
    """Convert in place the PLAIN values of the decoded pages labeled as BYTE_STREAM_SPLIT.

    `data` has space for the largest of those pages at `scratch_offset`.
    """
    for page in pages:
        chunk = chunks[page.chunk]
        if chunk.route != DECODE or page.encoding != BYTE_STREAM_SPLIT:
            continue
        values = data[page.body + page.prefix : page.body + page.body_size]
        scratch = data[scratch_offset : scratch_offset + len(values)]
        # Each round doubles the number of streams. This is twice as fast as a loop per stream.
        _separate_even_and_odd_bytes(values, scratch)
        _separate_even_and_odd_bytes(scratch, values)
        if chunk.new_width == 8:
            _separate_even_and_odd_bytes(values, scratch)
            copy_bytes(scratch, data, page.body + page.prefix)


@subroutine
def _separate_even_and_odd_bytes(source: Bytes, out: Bytes) -> None:
    """Fill `out` with the bytes at the even indices of `source`, and then with the others."""
    pair_count = len(source) // 2
    for i in range(pair_count):
        out[i] = source[2 * i]
        out[uint64(pair_count + i)] = source[2 * i + 1]
