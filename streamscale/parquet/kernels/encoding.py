"""Encoding transformed values as PLAIN page bodies, and computing their statistics.

`pages` and `chunks` are PAGE and CHUNK records. A dictionary page or PLAIN page has `page.present`
decoded values, from index `page.first`. `weights` has the use count of each dictionary entry, at
the same index as its value.
"""

from typing import Any

import numpy as np

from streamscale.jit.compiler import (
    allocate_on_stack,
    gil_holding_kernel,
    int64,
    kernel,
    subroutine,
)
from streamscale.kernels.floats import find_extremes, to_bits
from streamscale.model.array_types import Bytes, Floats, Records
from streamscale.parquet.kernels.records import DECODE, DICTIONARY_PAGE
from streamscale.parquet.kernels.rle_decoding import is_index_page
from streamscale.parquet.kernels.thrift import copy_bytes
from streamscale.parquet.kernels.values import cast_array, convert_to_float64

_FLOAT16_MIN_NORMAL = 2.0**-14
_FLOAT16_SIGN_BIT = 0x8000
_FLOAT16_INFINITY_BITS = 0x7C00
_FLOAT16_NAN_BITS = 0x7E00
_EXPONENT_BIAS_DIFFERENCE = (1023 - 15) << 10  # float64's minus float16's, as float16 bits


@gil_holding_kernel
def read_footer_statistics(footer_data: Bytes, statistics: Records, chunks: Records) -> None:
    """Set `stated_nulls`, `stated_min` and `stated_max` of each chunk from its STATISTICS record.

    An extreme is NaN if it is absent or has the wrong length, or if the null count is absent.
    """
    extremes = allocate_on_stack(2, np.float64)
    for i in range(len(chunks)):
        chunk = chunks[i]
        chunk_statistics = statistics[i]
        for side, span in enumerate((chunk_statistics.min, chunk_statistics.max)):
            extremes[side] = np.nan
            if chunk_statistics.nulls >= 0 and span.stop - span.start == chunk.width:
                convert_to_float64(footer_data[span.start :], chunk, extremes[side : side + 1])
        chunk.stated_nulls = chunk_statistics.nulls
        chunk.stated_min = extremes[0]
        chunk.stated_max = extremes[1]


@kernel
def select_chunks_to_count(
    pages: Records, chunks: Records, values: Floats, weights: Floats, is_selected: Bytes
) -> bool:
    """Set `is_selected` for each chunk whose indices must be counted. Return whether any is set.

    If the footer's extremes equal those of a dictionary, both entries are in use, and an unused
    entry between them changes no statistic. Its entries then get a weight of 1, without counting.
    """
    is_any_selected = False
    for page in pages:
        chunk = chunks[page.chunk]
        if chunk.route != DECODE or page.kind != DICTIONARY_PAGE:
            continue
        entries = values[page.first : page.first + page.present]
        minimum, maximum, finite_count, _ = find_extremes(entries, weights[:0])
        matches_footer = minimum == chunk.stated_min and maximum == chunk.stated_max
        if chunk.needs_counts or finite_count < len(entries) or not matches_footer:
            is_selected[page.chunk] = True
            is_any_selected = True
        else:
            weights[page.first : page.first + page.present] = 1.0
    return is_any_selected


@gil_holding_kernel
def compute_encoding_capacity(pages: Records, chunks: Records, value_width: int) -> int:
    """Return an upper bound on the bytes that `encode_values` writes for values of that width."""
    capacity = 0
    for page in pages:
        chunk = chunks[page.chunk]
        is_encoded = chunk.route == DECODE and not is_index_page(page)
        if is_encoded and _requires_copy(page, chunk, value_width):
            capacity += page.prefix + (page.present + 1) * chunk.new_width
    return capacity


@subroutine
def _requires_copy(page: Any, chunk: Any, value_width: int) -> bool:
    """Return whether the page's new body differs from the bytes of its decoded values."""
    may_gain_entry = chunk.fills_nulls and page.kind == DICTIONARY_PAGE
    return bool(chunk.new_width != value_width or page.prefix or may_gain_entry)


@kernel
def encode_values(
    data: Bytes,
    pages: Records,
    chunks: Records,
    all_values: Floats,
    values_offset: int,
    weights: Floats,
    fills: Records,
    out_offset: int,
) -> None:
    """Set the body and the statistics of each dictionary page and PLAIN page of decoded chunks.

    `all_values` is a view of `data` from `values_offset` on. Bodies that need a copy are written
    at `out_offset`. `fills` has a NULL_FILL for each chunk, which may add a dictionary entry.
    """
    fill_value = allocate_on_stack(1, np.float64)
    fill_weight = allocate_on_stack(1, np.float64)
    for page in pages:
        chunk = chunks[page.chunk]
        if chunk.route != DECODE or is_index_page(page):
            continue
        is_dictionary = page.kind == DICTIONARY_PAGE
        values = all_values[page.first : page.first + page.present]
        body_start = values_offset + values.itemsize * page.first
        body_stop = body_start + values.itemsize * len(values)
        weight_count = page.present if is_dictionary else 0
        _update_statistics(page, values, weights[page.first : page.first + weight_count])

        if _requires_copy(page, chunk, values.itemsize):
            body_start = out_offset
            out_offset = copy_bytes(data[page.body : page.body + page.prefix], data, out_offset)
            out_offset = _write_floats(values, chunk.new_width, data, out_offset)
            body_stop = out_offset
        fill = fills[page.chunk]
        if is_dictionary and fill.is_entry:
            fill_value[0] = fill.value
            fill_weight[0] = fill.uses
            _update_statistics(page, fill_value, fill_weight)
            out_offset = _write_floats(fill_value, chunk.new_width, data, out_offset)
            body_stop = out_offset
            page.count += 1
        page.body = body_start
        page.body_size = body_stop - body_start
        page.fresh = 1


@subroutine
def _update_statistics(page: Any, values: Floats, use_counts: Floats) -> None:
    """Add `values` to the page's statistics. If `use_counts` is empty, each occurs once."""
    minimum, maximum, finite_count, nan_count = find_extremes(values, use_counts)
    page.min = min(page.min, minimum)
    page.max = max(page.max, maximum)
    if finite_count == len(values):
        return
    used_value_count = len(values)
    if len(use_counts):
        nan_count = 0
        for i in range(len(use_counts)):
            used_value_count -= use_counts[i] == 0
            if np.isnan(values[i]):
                nan_count += int(use_counts[i])
    page.irregular |= finite_count < used_value_count
    page.nans += nan_count


@subroutine
def _write_floats(values: Floats, width: int, out: Bytes, offset: int) -> int:
    """Write `values` as floats of `width` bytes at `offset`, and return the offset after them."""
    target = out[offset : offset + len(values) * width]
    if width == 8:
        cast_array(values, target.view(np.float64))
    elif width == 4:
        cast_array(values, target.view(np.float32))
    else:
        _convert_to_float16(values, target.view(np.uint16))
    return offset + len(target)


@subroutine
def _convert_to_float16(values: Floats, out_bits: Any) -> None:
    """Store the float16 bit pattern of each value in `out_bits`; numba has no float16 type.

    The values are already rounded to float16 precision, so shifting their bits is exact.
    """
    for i in range(len(values)):
        magnitude = abs(values[i])
        bits = (to_bits(magnitude) >> 42) - _EXPONENT_BIAS_DIFFERENCE
        if magnitude < _FLOAT16_MIN_NORMAL:
            bits = int64(magnitude * 2.0**24)
        if magnitude == np.inf:
            bits = _FLOAT16_INFINITY_BITS
        if np.isnan(magnitude):
            bits = _FLOAT16_NAN_BITS
        out_bits[i] = bits | ((to_bits(values[i]) >> 48) & _FLOAT16_SIGN_BIT)
