"""Kernels that sample a few values of each run, since binning all of them would slow a fit."""

from typing import Any

import numpy as np

from streamscale.jit.compiler import allocate_on_stack, int64, kernel, subroutine, uint64
from streamscale.kernels.blocks import REPEATED
from streamscale.kernels.lanes import (
    LANE_COUNT,
    add_lanes,
    broadcast_to_lanes,
    get_lane,
    load_lanes,
    multiply_lanes,
)
from streamscale.model.array_types import Floats, Ints, Records

# A stratified sample: one random value of every `stride` consecutive values.
SAMPLE_STATE = np.dtype(
    [
        ("row", np.int64),  # in the matrix of samples; assigned at the first update
        ("size", np.int64),
        ("stride", np.int64),  # a power of two, or 0 before the first update
        ("seen_count", np.int64),
    ]
)

# Sums over one column position in one file, estimated from `draw_count` values.
FILE_SUMS = np.dtype(
    [
        ("draw_count", np.float64),
        ("count", np.float64),
        ("missing_count", np.float64),
        ("pivot", np.float64),
        ("deviations", np.float64),  # from the pivot
        ("squares", np.float64),
        ("nonzero_count", np.float64),
        ("logs", np.float64),  # approximate base-2 logarithms of the nonzero magnitudes
        ("log_squares", np.float64),
    ]
)

MAX_DRAW_COUNT = 256  # from one run, for the file sums
_PADDED_DRAW_COUNT = MAX_DRAW_COUNT + LANE_COUNT
_SPARSE_DRAW_STRIDE = 256  # after a file's first `dense_draw_count` draws
_MAX_SEGMENT_COUNT = 4096
_MIN_SEGMENT_SIZE = 64
_MAGNITUDE_MASK = 0x7FFF_FFFF  # for the upper half of a float64
# Adding 2⁵² to a count puts the count into the low bits. Unlike `int`, this vectorizes with AVX2.
_INTEGER_BIAS = 2.0**52
_INTEGER_BIAS_BITS = 0x4330_0000_0000_0000


@kernel
def sample_runs(
    values: Floats,
    weights: Floats,
    runs: Records,
    step: int,
    column_offsets: Ints,
    states: Records,
    samples: Floats,
    used_row_count: int,
    seed: int,
    file_indices: Ints,
    file_sums: Records,
    dense_draw_count: int,
) -> int:
    """Add each run to its sample and to any `file_sums`, and return the new `used_row_count`.

    The values of a run are `step` apart. The samples of column `c` start at `column_offsets[c]`.
    Groups are pooled.
    """
    ranks = allocate_on_stack(MAX_DRAW_COUNT, np.int64)
    segment_buffer = allocate_on_stack(_MAX_SEGMENT_COUNT, np.int64)
    start = -1
    null_count = 0
    for run_index, run in enumerate(runs):
        sample_index = column_offsets[run.column]
        position_count = column_offsets[run.column + 1] - sample_index
        if position_count > 1:
            sample_index += run.slot % position_count
        if start < 0:
            start = run.start
        null_count += run.nulls
        if position_count == 1 and len(file_sums) <= 1 and _is_continued(runs, run_index):
            continue  # groups make many short runs, which are faster to sample as one

        run_values = values[start : run.stop : step]
        repeats = weights[:0]
        segments = segment_buffer[:0]
        length = len(run_values)
        if run.kind == REPEATED and length:
            repeats = weights[start : run.stop]
            segments = segment_buffer[: _build_segment_index(repeats, segment_buffer)]
            length = segments[-1] >> 1

        state = states[sample_index]
        used_row_count = _assign_row(state, used_row_count)
        sample = samples[state.row]
        while state.seen_count + length > state.stride * len(sample):
            _reduce_sample_by_half(state, sample, seed)
        rank_count = len(ranks)
        while rank_count == len(ranks):
            rank_count = _draw_ranks(state, length, seed, ranks)
            _gather_values(run_values, repeats, segments, ranks[:rank_count], sample[state.size :])
            state.size += rank_count
        state.seen_count += length

        if len(file_sums):
            file_index = file_indices[run_index] if len(file_sums) > 1 else 0
            sums = file_sums[file_index, sample_index]
            sums.missing_count += null_count
            _update_file_sums(sums, run_values, repeats, segments, length, dense_draw_count)
        start = -1
        null_count = 0
    return used_row_count


@kernel
def merge_samples(
    states: Records,
    samples: Floats,
    used_row_count: int,
    other_states: Records,
    other_samples: Floats,
    seed: int,
) -> int:
    """Merge in samples whose values each represent `stride` values. Return `used_row_count`."""
    ranks = allocate_on_stack(MAX_DRAW_COUNT, np.int64)
    for sample_index in range(len(states)):
        state = states[sample_index]
        other = other_states[sample_index]
        if not other.size:
            continue
        used_row_count = _assign_row(state, used_row_count)
        sample = samples[state.row]
        other_sample = other_samples[other.row]
        length = other.size * other.stride
        state.seen_count -= state.seen_count % other.stride  # or a value could be drawn twice
        while state.stride < other.stride or state.seen_count + length > state.stride * len(sample):
            _reduce_sample_by_half(state, sample, seed)
        stride_bits = 0
        while other.stride >> stride_bits > 1:
            stride_bits += 1
        rank_count = len(ranks)
        while rank_count == len(ranks):
            rank_count = _draw_ranks(state, length, seed, ranks)
            for i in range(rank_count):
                sample[uint64(state.size + i)] = other_sample[uint64(ranks[i] >> stride_bits)]
            state.size += rank_count
        state.seen_count += length
    return used_row_count


@kernel
def merge_file_sums(file_sums: Records, other_sums: Records) -> None:
    for index in range(len(file_sums)):
        sums = file_sums[index]
        other = other_sums[index]
        if not sums.count:
            sums.pivot = other.pivot
        shift = other.pivot - sums.pivot if other.count else 0.0
        sums.squares += other.squares + shift * (2 * other.deviations + shift * other.count)
        sums.deviations += other.deviations + shift * other.count
        sums.draw_count += other.draw_count
        sums.count += other.count
        sums.missing_count += other.missing_count
        sums.nonzero_count += other.nonzero_count
        sums.logs += other.logs
        sums.log_squares += other.log_squares


@kernel
def pad_samples(states: Records, samples: Floats, width: int, finite_counts: Ints) -> None:
    """Replace all but each sample's finite values with +∞, so that the finite ones sort first."""
    for sample_index, state in enumerate(states):
        if not state.stride:
            continue
        sample = samples[state.row, :width]
        size = state.size
        finite_count = 0
        for i in range(len(sample)):
            is_finite = (i < size) & (abs(sample[i]) < np.inf)
            sample[i] = sample[i] + 0.0 if is_finite else np.inf
            finite_count += is_finite
        finite_counts[sample_index] = finite_count


@subroutine
def _is_continued(runs: Records, index: int) -> bool:
    """Return whether the next run directly follows this one, in the same column."""
    if index + 1 == len(runs):
        return False
    run = runs[index]
    next_run = runs[index + 1]
    is_same_column = next_run.column == run.column and next_run.kind == run.kind
    return bool(is_same_column and next_run.start == run.stop)


@subroutine
def _assign_row(state: Any, used_row_count: int) -> int:
    if state.stride:
        return used_row_count
    state.row = used_row_count
    state.stride = 1
    return used_row_count + 1


@subroutine
def _get_segment_size(entry_count: int) -> int:
    return max(_MIN_SEGMENT_SIZE, (entry_count + _MAX_SEGMENT_COUNT - 1) // _MAX_SEGMENT_COUNT)


@subroutine
def _convert_to_integer(count: Any) -> int:
    return int64(np.float64(count + _INTEGER_BIAS).view(np.int64) - _INTEGER_BIAS_BITS)


@subroutine
def _build_segment_index(repeats: Floats, segments: Ints) -> int:
    """Index `repeats` in one pass, and return the number of segments.

    An entry of `segments` is twice the cumulative count at the segment's end, plus 1 if any of
    the segment's repeat counts differs from 1.
    """
    segment_size = _get_segment_size(len(repeats))
    segment_count = 0
    total = 0
    for start in range(0, len(repeats), segment_size):
        counts = repeats[start : start + segment_size]
        differing_bits = 0
        for i in range(len(counts)):
            count = _convert_to_integer(counts[i])
            total += count
            differing_bits |= count ^ 1
        segments[segment_count] = 2 * total + (differing_bits != 0)
        segment_count += 1
    return segment_count


@subroutine
def _gather_values(
    values: Floats, repeats: Floats, segments: Ints, ranks: Ints, output: Floats
) -> None:
    """Gather the values at ascending `ranks`, with each value repeated as `repeats` states."""
    if not len(repeats):
        for i in range(len(ranks)):
            output[i] = values[uint64(ranks[i])]
        return
    segment_size = _get_segment_size(len(repeats))
    segment_index = 0
    value_index = 0
    value_rank = 0  # the first rank of the value at `value_index`
    for i in range(len(ranks)):
        rank = ranks[i]
        while segments[uint64(segment_index)] >> 1 <= rank:
            value_rank = segments[uint64(segment_index)] >> 1
            segment_index += 1
            value_index = segment_index * segment_size
        if segments[uint64(segment_index)] & 1:
            while value_rank + int(repeats[uint64(value_index)]) <= rank:
                value_rank += int(repeats[uint64(value_index)])
                value_index += 1
        else:
            value_index += rank - value_rank
            value_rank = rank
        output[i] = values[uint64(value_index)]


@subroutine
def _hash_index(index: int, seed: int) -> int:
    bits = (uint64(index) + (uint64(seed) << uint64(32))) * uint64(0x9E3779B97F4A7C15)
    return int64(((bits ^ (bits >> uint64(32))) * uint64(0xD6E8FEB86659FD93)) >> uint64(24))


@subroutine
def _reduce_sample_by_half(state: Any, sample: Floats, seed: int) -> None:
    state.size //= 2
    state.stride *= 2
    for i in range(state.size):
        sample[i] = sample[uint64(2 * i + (_hash_index(i, seed + state.stride) >> 20 & 1))]


@subroutine
def _draw_ranks(state: Any, length: int, seed: int, ranks: Ints) -> int:
    """Write the next ranks to sample from a run of `length` values, and return their count."""
    size = int64(state.size)
    stride = int64(state.stride)
    seen_count = int64(state.seen_count)
    if size * stride >= seen_count + length or not length:
        return 0
    rank_count = min((seen_count + length - 1) // stride + 1 - size, len(ranks))
    for i in range(rank_count):
        rank = (size + i) * stride + (_hash_index(size + i, seed) & (stride - 1))
        ranks[i] = max(rank - seen_count, 0)  # halving may have dropped the last value
    if ranks[rank_count - 1] >= length:
        return rank_count - 1
    return rank_count


@subroutine
def _update_file_sums(
    sums: Any, values: Floats, repeats: Floats, segments: Ints, length: int, dense_draw_count: int
) -> None:
    draw_count = dense_draw_count
    if sums.draw_count >= dense_draw_count:
        draw_count = (length + _SPARSE_DRAW_STRIDE - 1) // _SPARSE_DRAW_STRIDE
    draw_count = min(draw_count, length, MAX_DRAW_COUNT)
    ranks = allocate_on_stack(MAX_DRAW_COUNT, np.int64)[:draw_count]
    draws = allocate_on_stack(MAX_DRAW_COUNT, np.float64)[:draw_count]
    stride = length / max(draw_count, 1)
    phase = int(sums.draw_count)
    for i in range(draw_count):  # with jitter, or a periodic column could appear constant
        jitter = np.int32((i * i + phase) * 157 & 255) / 256
        ranks[i] = _convert_to_integer(np.floor((np.int32(i) + jitter) * stride))
    _gather_values(values, repeats, segments, ranks, draws)
    if not sums.count:
        for draw in draws:
            if abs(draw) < np.inf:
                sums.pivot = draw
                break
    _add_draws(sums, draws, stride)


@subroutine
def _add_draws(sums: Any, draws: Floats, weight: float) -> None:
    deviation_by_draw = allocate_on_stack(_PADDED_DRAW_COUNT, np.float64)
    log_by_draw = allocate_on_stack(_PADDED_DRAW_COUNT, np.float64)
    bits = draws.view(np.int64)
    pivot = sums.pivot
    count = missing_count = nonzero_count = 0
    for i in range(len(draws)):
        is_finite = abs(draws[i]) < np.inf
        is_nonzero = is_finite & (draws[i] != 0)
        log = np.int32(bits[i] >> 32 & _MAGNITUDE_MASK) * 2.0**-20 - 1023
        deviation_by_draw[i] = draws[i] - pivot if is_finite else 0.0
        log_by_draw[i] = log if is_nonzero else 0.0
        count += is_finite
        missing_count += draws[i] != draws[i]
        nonzero_count += is_nonzero
    deviations, squares = _sum_terms_and_squares(deviation_by_draw, len(draws))
    logs, log_squares = _sum_terms_and_squares(log_by_draw, len(draws))
    sums.draw_count += count
    sums.count += count * weight
    sums.missing_count += missing_count * weight
    sums.deviations += deviations * weight
    sums.squares += squares * weight
    sums.nonzero_count += nonzero_count * weight
    sums.logs += logs * weight
    sums.log_squares += log_squares * weight


@subroutine
def _sum_terms_and_squares(terms: Floats, term_count: int) -> tuple[float, float]:
    """Sum `terms[:term_count]`, and their squares. The next LANE_COUNT items are overwritten."""
    for lane in range(LANE_COUNT):
        terms[term_count + lane] = 0.0
    lane_sums = lane_squares = broadcast_to_lanes(0.0)
    for start in range(0, term_count, LANE_COUNT):
        lanes = load_lanes(terms, start)
        lane_sums = add_lanes(lane_sums, lanes)
        lane_squares = add_lanes(lane_squares, multiply_lanes(lanes, lanes))
    total = squares = 0.0
    for lane in range(LANE_COUNT):
        total += get_lane(lane_sums, lane)
        squares += get_lane(lane_squares, lane)
    return total, squares
