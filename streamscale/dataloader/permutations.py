"""Random permutations. A task is given a seed, so that thread timing cannot change its result."""

from collections.abc import Iterator, Sequence

import numpy as np

from streamscale.columnar.numbers import allocate_array
from streamscale.dataloader.arrays import Array, ChunkArray, allocate_like, scatter_into
from streamscale.kernels.shuffling import fill_permutation
from streamscale.model.array_types import Ints


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(1 << 63))


def create_permutation(row_count: int, seed: int) -> Ints:
    """Return `range(row_count)` in the uniformly random order that `seed` determines."""
    permutation = allocate_array(row_count, dtype=np.int64)
    fill_permutation(seed, permutation)
    return permutation


def shuffle_outputs(outputs: Sequence[Sequence[ChunkArray]], seed: int) -> Iterator[Array]:
    """Yield the rows of each of `outputs`, in the order that `shuffle_words` gives with `seed`.

    An output is a list of arrays to concatenate. All outputs have the same lengths of those.
    """
    if not outputs:
        return
    row_stops = np.cumsum(list(map(len, outputs[0]))).tolist()
    destinations = np.split(create_permutation(row_stops[-1], seed), row_stops[:-1])
    for arrays in outputs:
        out = allocate_like(arrays[0], row_stops[-1])
        for array, array_destinations in zip(arrays, destinations, strict=True):
            scatter_into(array, array_destinations, out)
        yield out
