"""Page compression and decompression, into buffers that the caller owns."""

import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import cramjam

from streamscale.parquet.kernels.records import (
    BROTLI,
    GZIP,
    LZ4,
    LZ4_RAW,
    SNAPPY,
    UNCOMPRESSED,
    ZSTD,
)

type CodecFunction = Callable[[memoryview, memoryview], int]
"""Takes an input and an output buffer, and returns the number of bytes written."""

CODEC_BY_NAME = {
    "none": UNCOMPRESSED,
    "snappy": SNAPPY,
    "gzip": GZIP,
    "brotli": BROTLI,
    "zstd": ZSTD,
    "lz4": LZ4_RAW,
}

DECOMPRESSION_ERRORS = (cramjam.DecompressionError, OSError)

# The LZ4 codec, which Spark writes, uses Hadoop's framing. A frame is its decompressed size and
# then LZ4 blocks, each of which is preceded by its compressed size.
_HADOOP_SIZE_FIELD = struct.Struct(">I")
_HADOOP_FRAME_HEADER = struct.Struct(">II")  # of a frame with one block
_MAX_HADOOP_FRAME_BYTES = 128 << 10  # fits in one block; pyarrow reads no frame with more


def _decompress_lz4_block(data: memoryview, out: memoryview) -> int:
    return int(cramjam.lz4.decompress_block_into(data, out, output_len=len(out)))


def _decompress_hadoop_lz4(data: memoryview, out: memoryview) -> int:
    """Decompress Hadoop frames, or else the bare block that older parquet-cpp wrote as LZ4."""
    with suppress(struct.error, *DECOMPRESSION_ERRORS):
        input_offset = 0
        output_offset = 0
        frame_stop = 0
        while input_offset < len(data):
            (size,) = _HADOOP_SIZE_FIELD.unpack_from(data, input_offset)
            input_offset += _HADOOP_SIZE_FIELD.size
            if output_offset == frame_stop:  # a new frame starts
                frame_stop += size
            else:
                block = data[input_offset : input_offset + size]
                output_offset += _decompress_lz4_block(block, out[output_offset:frame_stop])
                input_offset += size
        if input_offset == len(data) and output_offset == frame_stop == len(out):
            return output_offset
    return _decompress_lz4_block(data, out)


def _compress_hadoop_lz4(data: memoryview, out: memoryview) -> int:
    """Compress `data` into Hadoop frames of one block each. Empty input gives one frame."""
    output_offset = 0
    for input_offset in range(0, max(len(data), 1), _MAX_HADOOP_FRAME_BYTES):
        frame_data = data[input_offset : input_offset + _MAX_HADOOP_FRAME_BYTES]
        block_offset = output_offset + _HADOOP_FRAME_HEADER.size
        block_size = COMPRESSORS[LZ4_RAW](frame_data, out[block_offset:])
        _HADOOP_FRAME_HEADER.pack_into(out, output_offset, len(frame_data), block_size)
        output_offset = block_offset + block_size
    return output_offset


DECOMPRESSORS: dict[int, CodecFunction] = {
    SNAPPY: cramjam.snappy.decompress_raw_into,
    GZIP: cramjam.gzip.decompress_into,
    BROTLI: cramjam.brotli.decompress_into,
    ZSTD: cramjam.zstd.decompress_into,
    LZ4: _decompress_hadoop_lz4,
    LZ4_RAW: _decompress_lz4_block,
}

# Higher levels barely reduce the size of scaled floats.
COMPRESSORS: dict[int, CodecFunction] = {
    SNAPPY: cramjam.snappy.compress_raw_into,
    GZIP: partial(cramjam.gzip.compress_into, level=4),
    BROTLI: partial(cramjam.brotli.compress_into, level=3),
    ZSTD: partial(cramjam.zstd.compress_into, level=1),
    LZ4: _compress_hadoop_lz4,
    LZ4_RAW: partial(cramjam.lz4.compress_block_into, store_size=False),
}
FAST_COMPRESSORS = COMPRESSORS | {ZSTD: partial(cramjam.zstd.compress_into, level=-1)}


def get_max_compressed_size(input_bytes: int) -> int:
    """Return an output buffer size that is large enough for any codec."""
    return input_bytes + input_bytes // 6 + 128
