"""Building the matrices of training batches. The caller guarantees that indices are in range.

In packed form, a row is a few uint64 words, with a bit field for each column's dictionary code.
"""

from typing import Any

import numpy as np

from streamscale.jit.compiler import allocate_on_stack, intrinsic, kernel, subroutine, uint64
from streamscale.model.array_types import Bytes, Ints, Records

BIT_FIELD = np.dtype([(name, np.uint64) for name in ("word", "shift", "mask", "first_entry")])
"""A row's value is `table[first_entry + (words[row, word] >> shift & mask)]`."""

_CACHE_LINE_BYTES = 64
_TILE_ROWS = 128  # a tile is filled column by column, and stays in the L1 cache meanwhile


@kernel
def gather_matrix(table: Any, codes: Any, row_indices: Any, out: Any) -> None:
    """Set `out` to `table[codes[:, row_indices]].T`. `codes` has the shape (columns, rows)."""
    for output_row in range(len(row_indices)):
        row = uint64(row_indices[output_row])
        for column in range(uint64(len(codes))):
            out[output_row, column] = table[codes[column, row]]


@kernel
def pack_codes(codes: Any, code_offsets: Ints, fields: Records, words: Any) -> None:
    """Fill `words` from `codes`, which has the shape (columns, rows).

    Column `c` has the codes from `code_offsets[c]` to `code_offsets[c + 1]`, which are stored
    relative to the former. Any greater code stands for null, and is stored as the next one.
    """
    tile = allocate_on_stack(_TILE_ROWS, np.uint64)
    tile[:] = 0
    for start in range(0, len(words), _TILE_ROWS):
        tile_words = words[start : start + _TILE_ROWS]
        for column in range(len(fields)):
            first_code = np.uint32(code_offsets[column])
            null_code = np.uint32(code_offsets[column + 1])
            shift = fields[column].shift
            tile_codes = codes[column, start : start + _TILE_ROWS]
            for row in range(len(tile_codes)):
                tile[row] |= (
                    uint64(np.uint32(min(tile_codes[row], null_code) - first_code)) << shift
                )
            if _is_last_in_word(fields, column):
                word = fields[column].word
                for row in range(len(tile_words)):
                    tile_words[row, word] = tile[row]
                tile[:] = 0


@kernel
def unpack_rows(table: Any, fields: Records, words: Any, out: Any) -> None:
    """Fill `out` with the values of the packed rows `words`."""
    for start in range(0, len(words), _TILE_ROWS):
        tile_words = words[start : start + _TILE_ROWS]
        tile_out = out[start : start + _TILE_ROWS]
        for column in range(uint64(len(fields))):
            field = fields[column]
            word = field.word
            shift = field.shift
            mask = field.mask
            entries = table[field.first_entry :]
            for row in range(uint64(len(tile_words))):
                tile_out[row, column] = entries[(tile_words[row, word] >> shift) & mask]


@kernel
def repack_rows(table: Any, fields: Records, words: Any, new_fields: Records, out: Any) -> None:
    """Fill `out` with the packed rows `words`, in the layout of `new_fields`.

    The entries of `table` are the new codes, already shifted to their positions.
    """
    tile = allocate_on_stack(_TILE_ROWS, np.uint64)
    tile[:] = 0
    for start in range(0, len(words), _TILE_ROWS):
        tile_words = words[start : start + _TILE_ROWS]
        tile_out = out[start : start + _TILE_ROWS]
        for column in range(len(fields)):
            field = fields[column]
            word = field.word
            shift = field.shift
            mask = field.mask
            entries = table[field.first_entry :]
            for row in range(uint64(len(tile_words))):
                tile[row] |= entries[(tile_words[row, word] >> shift) & mask]
            if _is_last_in_word(new_fields, column):
                new_word = new_fields[column].word
                for row in range(uint64(len(tile_words))):
                    tile_out[row, new_word] = tile[row]
                tile[:] = 0


@subroutine
def _is_last_in_word(fields: Records, column: int) -> bool:
    return column + 1 == len(fields) or bool(fields[column + 1].word != fields[column].word)


@kernel
def copy_windows(data: Bytes, row_bytes: int, starts: Ints, destinations: Ints, out: Bytes) -> None:
    """Fill each row `destinations[i]` of the matrix `out` from `data[starts[i] * row_bytes :]`."""
    for window in range(len(starts)):
        source = data[starts[window] * row_bytes :]
        next_source = data[starts[min(window + 1, len(starts) - 1)] * row_bytes :]
        target = out[destinations[window]]
        aligned_size = len(target) - len(target) % _CACHE_LINE_BYTES
        for offset in range(0, aligned_size, _CACHE_LINE_BYTES):
            _copy_cache_line(source, target, next_source, offset)
        for index in range(uint64(aligned_size), uint64(len(target))):
            target[index] = source[index]


@intrinsic
def _copy_cache_line(
    typing_context: Any, source: Any, target: Any, next_source: Any, offset: Any
) -> Any:
    """Copy 64 bytes at `offset` from `source` to `target`, and prefetch those of `next_source`.

    The processor cannot predict where the next window starts.
    """
    from llvmlite import ir
    from numba.core import cgutils, types

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line_pointer_type = ir.VectorType(ir.IntType(8), _CACHE_LINE_BYTES).as_pointer()

        def get_line_pointer(index: int) -> Any:
            array = context.make_array(signature.args[index])(context, builder, arguments[index])
            return builder.bitcast(builder.gep(array.data, [arguments[3]]), line_pointer_type)

        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [line_pointer_type, int32, int32, int32])
        prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # The constants select a read, all cache levels, and the data cache.
        builder.call(prefetch, [get_line_pointer(2), int32(0), int32(3), int32(1)])
        builder.store(builder.load(get_line_pointer(0), align=1), get_line_pointer(1), align=1)
        return context.get_dummy_value()

    return types.void(source, target, next_source, types.int64), generate_code
