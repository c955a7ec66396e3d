"""Serving the statistics requests of many columns with few passes, within the memory budget."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from streamscale.accumulators.requests import Accumulator, RequestGenerator, StatisticsRequest
from streamscale.model.steps import Steps
from streamscale.tuning import get_tuning

type PassRunner = Callable[
    [Mapping[int, StatisticsRequest], Mapping[int, Steps], bool], Mapping[int, Accumulator]
]
"""Reads the data once, and returns an accumulator for each request. The keys are column indices.

Its arguments are the requests; the steps fitted so far for each column in a norm group, which is
read whenever a member of its group is; and whether to accumulate separately for each group of `by`.
"""


def run_generators[Result](
    generators: Mapping[int, RequestGenerator[Result]],
    run_pass: PassRunner,
    norm_group_steps: Mapping[int, Steps] | None = None,
    *,
    by_group: bool,
) -> dict[int, Result]:
    """Return the result of each of `generators`, by column index. See `PassRunner` for the rest."""
    scheduler = _RequestScheduler(generators)
    while requests := scheduler.select_requests():
        accumulators = dict(run_pass(requests, norm_group_steps or {}, by_group))
        scheduler.send_results(accumulators, requests)
    return scheduler.results


class _RequestScheduler[Result]:
    """Selects the requests for each pass, so that their accumulators fit in the memory budget."""

    def __init__(self, generators: Mapping[int, RequestGenerator[Result]]) -> None:
        self.results: dict[int, Result] = {}
        self._generators = generators
        self._unstarted_indices = iter(generators)
        self._pending: dict[int, StatisticsRequest] = {}
        self._budget_bytes = get_tuning().accumulator_budget_bytes

    def select_requests(self) -> dict[int, StatisticsRequest]:
        """Return the requests for the next pass by column index; none if all columns are done."""
        self._start_generators()
        selected: dict[int, StatisticsRequest] = {}
        free_bytes = self._budget_bytes
        for index, request in self._pending.items():
            if request.budget_bytes <= free_bytes or not selected:
                selected[index] = request
                free_bytes -= request.budget_bytes
        return selected

    def send_results(self, accumulators: dict[int, Accumulator], indices: Iterable[int]) -> None:
        """Resume the generators at `indices`. Each accumulator is popped, to free its memory."""
        for index in indices:
            self._resume_generator(index, accumulators.pop(index))

    def _start_generators(self) -> None:
        """Start further generators until their pending requests fill the budget."""
        pending_bytes = sum(request.budget_bytes for request in self._pending.values())
        while pending_bytes < self._budget_bytes:
            index = next(self._unstarted_indices, None)
            if index is None:
                return
            self._resume_generator(index, None)
            if index in self._pending:
                pending_bytes += self._pending[index].budget_bytes

    def _resume_generator(self, index: int, accumulator: Any) -> None:
        try:
            self._pending[index] = self._generators[index].send(accumulator)
        except StopIteration as stop:
            self.results[index] = stop.value
            self._pending.pop(index, None)
