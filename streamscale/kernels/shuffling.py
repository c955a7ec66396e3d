"""Random permutations of rows. NumPy's shuffle is far slower, and even its draws cost more."""

from typing import Any

import numpy as np

from streamscale.jit.compiler import allocate_on_stack, int64, kernel, subroutine, uint64
from streamscale.jit.intrinsics import multiply_high
from streamscale.model.array_types import Ints

_TILE_ROWS = 256  # drawing this many indices in advance lets the cache misses of swaps overlap


@subroutine
def _draw_index(seed: int, position: int, stop: int) -> int:
    """Return a uniform draw from `range(stop)`, from the output `position` of SplitMix64.

    The bias is negligible, since all 64 bits are used.
    """
    bits = uint64(seed) + uint64(position) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    bits ^= bits >> uint64(31)
    return int64(multiply_high(bits, uint64(stop)))


@subroutine
def _draw_swap_indices(seed: int, start: int, out: Any) -> None:
    """Fill `out` with the row that Fisher-Yates swaps with each row from `start` on."""
    for index in range(len(out)):
        out[index] = _draw_index(seed, start + index, start + index + 1)


@kernel
def fill_permutation(seed: int, permutation: Ints) -> None:
    """Fill `permutation` with a Fisher-Yates shuffle of `range(len(permutation))`."""
    tile = allocate_on_stack(_TILE_ROWS, np.uint64)
    for start in range(0, len(permutation), _TILE_ROWS):
        swap_indices = tile[: len(permutation) - start]
        _draw_swap_indices(seed, start, swap_indices)
        for index in range(len(swap_indices)):
            permutation[uint64(start + index)] = permutation[swap_indices[index]]
            permutation[swap_indices[index]] = start + index


@kernel
def shuffle_words(seed: int, words: Any) -> None:
    """Move row `i` of the matrix `words` to the index that `fill_permutation` stores at `i`.

    The same swaps in reverse order apply the inverse permutation, in place.
    """
    tile = allocate_on_stack(_TILE_ROWS, np.uint64)
    last_start = (len(words) - 1) // _TILE_ROWS * _TILE_ROWS
    for start in range(last_start, -1, -_TILE_ROWS):
        swap_indices = tile[: len(words) - start]
        _draw_swap_indices(seed, start, swap_indices)
        for column in range(uint64(words.shape[1])):
            for index in range(len(swap_indices) - 1, -1, -1):
                row = uint64(start + index)
                swap_index = swap_indices[uint64(index)]
                word = words[swap_index, column]
                words[swap_index, column] = words[row, column]
                words[row, column] = word
