"""Counting how often each entry of a dictionary is used."""

from typing import Any

import numpy as np

from streamscale.jit.compiler import allocate_on_stack, kernel, uint64
from streamscale.model.array_types import Floats

_LANE_COUNT = 4
_MAX_LANE_ENTRIES = 512
_COUNTER_COUNT = _LANE_COUNT * _MAX_LANE_ENTRIES


@kernel
def count_codes(codes: Any, use_counts: Floats) -> None:
    """Add 1 to `use_counts[code]` for each of the unsigned `codes`."""
    bulk_count = 0
    if len(use_counts) <= _MAX_LANE_ENTRIES:
        # Consecutive codes are often equal. In separate lanes, an increment waits for no other.
        counters = allocate_on_stack(_COUNTER_COUNT, np.int64)[: _LANE_COUNT * len(use_counts)]
        counters[:] = 0
        bulk_count = len(codes) - len(codes) % _LANE_COUNT
        for start in range(0, bulk_count, _LANE_COUNT):
            for lane in range(_LANE_COUNT):
                code = uint64(codes[uint64(start + lane)])
                counters[code * uint64(_LANE_COUNT) + uint64(lane)] += 1
        for i in range(len(counters)):
            use_counts[i // _LANE_COUNT] += counters[i]
    for code in codes[bulk_count:]:
        use_counts[code] += 1
