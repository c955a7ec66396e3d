"""Indexed copies. A code is an index into `table`; the caller guarantees that it is in range."""

from typing import Any

from streamscale.jit.compiler import kernel
from streamscale.model.array_types import Bytes, Ints


@kernel
def gather_values(table: Any, codes: Any, out: Any) -> None:
    """Set `out` to `table[codes]`."""
    for index in range(len(codes)):
        out[index] = table[codes[index]]


@kernel
def copy_ranges(data: Bytes, ranges: Ints, out: Bytes) -> None:
    """Fill `out[start:stop]` from `data[offset:]`, for each (offset, start, stop) of `ranges`."""
    for offset, start, stop in ranges:
        source = data[offset : offset + stop - start]
        target = out[start:stop]
        for index in range(min(len(source), len(target))):
            target[index] = source[index]
