"""Runs tasks concurrently and yields their results in order, with bounded memory.

It is in this layer, below `execution`, because requests to object stores use it too.
"""

import operator
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any


class OrderedRunner(Executor):
    """Provides `Executor.map` for any `submit` function, and tracks the unfinished futures."""

    def __init__(self, submit: Callable[..., Future[Any]]) -> None:
        self._submit = submit
        self._unfinished_futures: set[Future[Any]] = set()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = self._submit(function, *args, **kwargs)
        self._unfinished_futures.add(future)
        future.add_done_callback(self._unfinished_futures.discard)
        return future

    def run_tasks[Result](
        self, tasks: Iterable[Callable[[], Result]], max_pending: int
    ) -> Generator[Result]:
        """Yield each task's result in order. Closing the generator cancels the queued tasks.

        At most `max_pending` tasks, which must be 2 or more, are submitted and not yet yielded.
        """
        # `map` submits one task more than `buffersize` before it waits for a result. It stops
        # submitting if the executor is collected, which this generator's reference prevents.
        yield from self.map(operator.call, tasks, buffersize=max_pending - 1)

    def cancel_queued_tasks(self) -> list[Future[Any]]:
        """Cancel the tasks that have not started, and return the futures of the others."""
        return [future for future in self._unfinished_futures.copy() if not future.cancel()]


def run_on_new_threads[Result](
    tasks: Iterable[Callable[[], Result]], thread_count: int, max_pending: int
) -> Generator[Result]:
    """Run `tasks` as `OrderedRunner.run_tasks` does, on threads that end with the generator."""
    pool = ThreadPoolExecutor(thread_count, "streamscale")
    try:
        yield from OrderedRunner(pool.submit).run_tasks(tasks, max_pending)
    finally:
        # The garbage collector may close the generator on a pool thread, which cannot join itself.
        with suppress(RuntimeError):
            pool.shutdown(cancel_futures=True)
