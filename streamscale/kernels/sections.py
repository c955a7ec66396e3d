"""Kernels that sort each run, for the ranks and quantiles of cross-sections.

`workspace` has `WORKSPACE_ROW_COUNT` rows, each longer than the longest run.
"""

import numpy as np

from streamscale.jit.compiler import allocate_on_stack, int64, kernel, subroutine, uint64
from streamscale.kernels.floats import convert_sort_key, to_bits
from streamscale.model.array_types import Floats, Ints, Records

WORKSPACE_ROW_COUNT = 7

_MAX_INSERTION_SORT_SIZE = 32
_MAX_HISTOGRAM_BITS = 11  # for floats of both signs, a bin is then about one power of 2
_MAX_HISTOGRAM_SIZE = 1 << _MAX_HISTOGRAM_BITS
_FRACTION_BITS = 24  # of a key's position within its bin


@kernel
def rank_runs(values: Floats, runs: Records, workspace: Ints) -> None:
    """Replace each value with its average rank in its run, divided by the run's count.

    NaN is neither ranked nor counted.
    """
    keys = workspace[0]
    indices = workspace[1]
    for run in runs:
        x = values[run.start : run.stop]
        count = _sort_values(x, workspace)
        start = 0
        while start < count:
            stop = start + 1
            while stop < count and keys[uint64(stop)] == keys[uint64(start)]:
                stop += 1
            rank = (start + stop + 1) / (2 * count)
            while start < stop:
                x[uint64(indices[uint64(start)])] = rank
                start += 1


@kernel
def compute_run_quantiles(
    values: Floats, runs: Records, probabilities: Floats, workspace: Ints, quantiles: Floats
) -> None:
    """Set `quantiles[i, j]` to the quantile `probabilities[i]` of the finite values of run `j`.

    The interpolation is NumPy's default. A run without finite values gets 0.
    """
    for run_index, run in enumerate(runs):
        x = values[run.start : run.stop]
        count = _sort_values(x, workspace)
        indices = workspace[1][:count]
        while len(indices) and np.isinf(x[indices[0]]):
            indices = indices[1:]
        while len(indices) and np.isinf(x[indices[-1]]):
            indices = indices[:-1]
        for i in range(len(probabilities)):
            quantile = 0.0
            if len(indices):
                position = (len(indices) - 1) * probabilities[i]
                lower = x[indices[int(position)]]
                upper = x[indices[int(np.ceil(position))]]
                weight = position - int(position)
                gap = upper - lower
                quantile = lower + gap * weight if weight < 0.5 else upper - gap * (1 - weight)
            quantiles[i, run_index] = quantile


@subroutine
def _sort_values(x: Floats, workspace: Ints) -> int:
    """Sort the values of `x` other than NaN, and return their count. `x` is not modified.

    `workspace[0]` receives their sort keys, and `workspace[1]` their indices in `x`.
    """
    keys = workspace[0]
    indices = workspace[1]
    count = int64(0)
    for i in range(len(x)):
        keys[uint64(count)] = convert_sort_key(to_bits(x[i] + 0.0))  # adding 0 turns −0 into 0
        indices[uint64(count)] = i
        count += not np.isnan(x[i])

    if count > _MAX_INSERTION_SORT_SIZE:
        pending_bounds = workspace[2]
        pending_size = _distribute_keys(workspace, int64(0), count, int64(0))
        while pending_size:
            pending_size -= 2
            start = pending_bounds[pending_size]
            stop = pending_bounds[pending_size + 1]
            pending_size = _distribute_keys(workspace, start, stop, pending_size)
    _insertion_sort(keys[:count], indices)
    return count


@subroutine
def _distribute_keys(workspace: Ints, start: int, stop: int, pending_size: int) -> int:
    """Order the keys from `start` to `stop` by bucket, with about one key in each bucket.

    The bounds of the buckets that are too large for an insertion sort are pushed on the stack
    `workspace[2]`, which has `pending_size` entries. Return its new size.
    """
    size = stop - start
    keys = workspace[0][start:stop]
    indices = workspace[1][start:stop]
    pending_bounds = workspace[2]
    buckets = workspace[3][:size]
    if not _assign_buckets(keys, buckets):
        return pending_size

    offsets = workspace[4][:size]
    unordered_keys = workspace[5][:size]
    unordered_indices = workspace[6][:size]
    for i in range(size):
        offsets[i] = 0
    for i in range(size):
        unordered_keys[i] = keys[i]
    for i in range(size):
        unordered_indices[i] = indices[i]
    for i in range(size):
        offsets[uint64(buckets[i])] += 1
    offset = 0
    for bucket in range(size):
        bucket_size = offsets[bucket]
        offsets[bucket] = offset
        if bucket_size > _MAX_INSERTION_SORT_SIZE:
            pending_bounds[pending_size] = start + offset
            pending_bounds[pending_size + 1] = start + offset + bucket_size
            pending_size += 2
        offset += bucket_size
    for i in range(size):
        destination = offsets[uint64(buckets[i])]
        offsets[uint64(buckets[i])] = destination + 1
        keys[uint64(destination)] = unordered_keys[i]
        indices[uint64(destination)] = unordered_indices[i]
    return pending_size


@subroutine
def _assign_buckets(keys: Ints, buckets: Ints) -> bool:
    """Estimate each key's rank, by interpolating in a histogram. Return False if all are equal.

    A bucket lies within one bin, so its keys have a far smaller range than `keys`.
    """
    min_key = keys[0]
    max_key = keys[0]
    for i in range(len(keys)):
        min_key = min(min_key, keys[i])
        max_key = max(max_key, keys[i])
    if min_key == max_key:
        return False
    key_range = uint64(max_key) - uint64(min_key)
    max_bin_count = uint64(min(len(keys), _MAX_HISTOGRAM_SIZE))
    bin_bits = uint64(0)
    while key_range >> bin_bits >= max_bin_count:
        bin_bits += uint64(1)
    bin_count = int64(key_range >> bin_bits) + 1

    bin_starts = allocate_on_stack(_MAX_HISTOGRAM_SIZE, np.uint64)
    bin_sizes = allocate_on_stack(_MAX_HISTOGRAM_SIZE, np.uint64)
    for i in range(bin_count):
        bin_sizes[i] = 0
    for i in range(len(keys)):
        bin_sizes[(uint64(keys[i]) - uint64(min_key)) >> bin_bits] += uint64(1)
    bin_start = uint64(0)
    for i in range(bin_count):
        bin_starts[i] = bin_start
        bin_start += bin_sizes[i]

    for i in range(len(keys)):
        distance = uint64(keys[i]) - uint64(min_key)
        bin_index = distance >> bin_bits
        # Two shifts, since a single one by 64 bits is undefined.
        fraction = distance << uint64(1) << (uint64(63) - bin_bits) >> uint64(64 - _FRACTION_BITS)
        offset = fraction * bin_sizes[bin_index] >> uint64(_FRACTION_BITS)
        buckets[i] = bin_starts[bin_index] + offset
    return True


@subroutine
def _insertion_sort(keys: Ints, indices: Ints) -> None:
    """Sort `keys`, and move `indices` with them."""
    for i in range(1, len(keys)):
        key = keys[i]
        if keys[uint64(i - 1)] <= key:
            continue
        index = indices[i]
        destination = i
        while destination > 0 and keys[uint64(destination - 1)] > key:
            keys[uint64(destination)] = keys[uint64(destination - 1)]
            indices[uint64(destination)] = indices[uint64(destination - 1)]
            destination -= 1
        keys[uint64(destination)] = key
        indices[uint64(destination)] = index
