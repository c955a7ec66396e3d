"""The accumulator protocol, and the requests by which an operation obtains statistics.

A column has one statistic per group and vector position, identified by its `stat_index`. The
`slot` field of a run is that index.
"""

from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from streamscale.accumulators import moments
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.blocks import Blocks
from streamscale.model.array_types import Floats, Records
from streamscale.model.steps import Steps

ACCUMULATORS_PER_PASS = 5  # about this many are in memory at once, and the budget is for each


class Accumulator(Protocol):
    """Statistics that are computed for each task of a pass, and then merged in task order."""

    def update(self, blocks: Blocks) -> None: ...

    def merge(self, other: Self) -> None: ...


@fast_dataclass
class StatisticsRequest:
    """A request to run an accumulator over all values of one column."""

    create_accumulator: Callable[[], Accumulator]
    """Returns an empty accumulator. It is sent to each task, so it must be picklable."""
    size_bytes: int
    """The memory that one accumulator takes."""
    steps: Steps = ()
    """Applied to the values first, after the steps that the first pass applied."""
    merged_bytes: int = 0
    """The memory that is needed only once, such as that of values which the tasks collect."""

    @property
    def budget_bytes(self) -> int:
        """The part of a pass's memory budget that the request uses."""
        return self.size_bytes + self.merged_bytes // ACCUMULATORS_PER_PASS


type RequestGenerator[Result] = Generator[StatisticsRequest, Any, Result]
"""Yields requests, is sent the merged accumulator of each, and finally returns a result."""


def map_requests[Result](
    generator: RequestGenerator[Result],
    convert_request: Callable[[StatisticsRequest], StatisticsRequest],
    convert_reply: Callable[[Any], Any] = lambda accumulator: accumulator,
) -> RequestGenerator[Result]:
    """Delegate to `generator` as `yield from` does, converting its requests and their replies."""
    try:
        request = next(generator)
        while True:
            # A variable would keep the accumulator in memory during the next pass.
            request = generator.send(convert_reply((yield convert_request(request))))
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


class MomentsAccumulator:
    """The moments of one column's `stat_count` statistics."""

    def __init__(self, stat_count: int) -> None:
        self.table = moments.create_table(stat_count)

    def update(self, blocks: Blocks) -> None:
        moments.update_table(self.table, np.zeros(1, np.int64), blocks)

    def merge(self, other: MomentsAccumulator) -> None:
        moments.merge_tables(self.table, other.table)


def build_moments_request(stat_count: int) -> StatisticsRequest:
    size_bytes = stat_count * moments.MOMENTS.itemsize
    return StatisticsRequest(partial(MomentsAccumulator, stat_count), size_bytes)


def request_moments(stat_count: int) -> RequestGenerator[Records]:
    """Return a flat table with the moments of a column's `stat_count` statistics."""
    accumulator: MomentsAccumulator = yield build_moments_request(stat_count)
    return accumulator.table


def request_in_batches(
    stat_count: int, batch_size: int, create_generator: Callable[[slice], RequestGenerator[Floats]]
) -> RequestGenerator[Floats]:
    """Return a result row per statistic, computed for `batch_size` at a time to bound memory.

    `create_generator` is called with each batch's slice of the statistics. Its accumulators
    receive only the runs of that batch, with indices that start at 0.
    """
    if stat_count <= batch_size:
        return (yield from create_generator(slice(None)))
    results = []
    for start in range(0, stat_count, batch_size):
        batch = slice(start, start + batch_size)
        result = yield from map_requests(
            create_generator(batch),
            convert_request=partial(_SliceAccumulator.wrap_request, batch),
            convert_reply=lambda accumulator: accumulator.inner,
        )
        results.append(result)
    return np.concatenate(results)


class _SliceAccumulator:
    """Passes the runs of the statistics in `stat_slice` to `inner`, renumbered from 0."""

    def __init__(self, stat_slice: slice, create_inner: Callable[[], Accumulator]) -> None:
        self._start = stat_slice.start
        self._stop = stat_slice.stop
        self.inner = create_inner()

    @classmethod
    def wrap_request(cls, stat_slice: slice, request: StatisticsRequest) -> StatisticsRequest:
        create_accumulator = partial(cls, stat_slice, request.create_accumulator)
        return replace(request, create_accumulator=create_accumulator)

    def update(self, blocks: Blocks) -> None:
        stat_indices = blocks.runs["slot"]
        runs = blocks.runs[(self._start <= stat_indices) & (stat_indices < self._stop)]
        runs["slot"] -= self._start
        self.inner.update(replace(blocks, runs=runs))

    def merge(self, other: _SliceAccumulator) -> None:
        self.inner.merge(other.inner)
