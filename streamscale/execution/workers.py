"""Runs a job's tasks on threads, on the caller's executor or on Dask, with results in order."""

import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any, Literal, Protocol

from streamscale.execution import cluster
from streamscale.execution.progress import show_progress_bar
from streamscale.kernels import arena
from streamscale.options.cpus import count_usable_cpus
from streamscale.options.read import ReadOptions
from streamscale.storage.location import Location
from streamscale.storage.ordered_runner import OrderedRunner
from streamscale.version import __version__

_INTERRUPT_TIMEOUT_SECONDS = 0.3
_COMPUTE_THREADS_PER_FILE = 8

_thread_state = threading.local()
"""Its attribute `workers` is the `Workers` of the job that the thread is running."""

type _PoolName = Literal["compute", "io", "sync", "files"]


class Task[Result](Protocol):
    """A unit of work. It must be picklable, small, and safe to run twice."""

    @property
    def size(self) -> int:
        """The number of input bytes that it processes."""

    def __call__(self) -> Result: ...


def report_progress(byte_count: int) -> None:
    """Advance the job's progress bar, and raise CancelledError if the job has failed.

    Tasks call this regularly. It does nothing on the workers of an executor or a cluster.
    """
    workers = getattr(_thread_state, "workers", None)
    if workers is not None:
        workers.report_progress(byte_count)


def limit_to_compute_threads() -> AbstractContextManager[object]:
    """Return a context that admits only as many of the job's threads at once as compute.

    A pool has more threads than that only so that some can wait for I/O.
    """
    workers = getattr(_thread_state, "workers", None)
    return nullcontext() if workers is None else workers.compute_semaphore


def run_inline[Result](tasks: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Run each task on the calling thread, when its result is requested."""
    return map(operator.call, tasks)


class Workers:
    """The thread pools and the executor of one job. Use it as a context manager."""

    def __init__(self, read_options: ReadOptions) -> None:
        self.read_options = read_options
        self.thread_count = read_options.threads
        self.compute_thread_count = min(self.thread_count, max(count_usable_cpus(), 2))
        """The thread count for CPU-bound tasks. More would add memory use and no speed."""
        self.compute_semaphore = threading.Semaphore(self.compute_thread_count)
        self._advance_bar: Callable[[int], None] = lambda byte_count: None
        self.is_cancelled = False
        """While this is true, `report_progress` raises CancelledError. Any thread may set it."""
        self._concurrent_file_count = 1
        self._pools: list[ThreadPoolExecutor] = []
        self._runner_by_pool: dict[_PoolName, OrderedRunner] = {}
        self._executor_runner = OrderedRunner(partial(_submit_to_executor, read_options.executor))
        self._dask_runner = None
        if cluster.is_dask_client(read_options.executor):
            self._dask_runner = cluster.DaskRunner(read_options.executor)

    def __enter__(self) -> Workers:
        self._outer_workers = getattr(_thread_state, "workers", None)
        self._bind_to_thread()
        return self

    def __exit__(self, *exception_info: object) -> None:
        _thread_state.workers = self._outer_workers
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
        arena.free_idle_arenas()

    @property
    def uses_fork(self) -> bool:
        """Whether the executor forks its processes, which then lack this process's threads."""
        context = getattr(self.read_options.executor, "_mp_context", None)
        return context is not None and context.get_start_method() == "fork"

    def report_progress(self, byte_count: int) -> None:
        if self.is_cancelled:
            raise CancelledError
        self._advance_bar(byte_count)

    @contextmanager
    def start_phase(self, title: str = "", total: int | None = None) -> Iterator[None]:
        """Enclose a group of tasks. If the block raises, they are stopped before it exits.

        A phase with a `title` has a progress bar, which runs up to `total` bytes.
        """
        is_bar_enabled = self.read_options.progress if title else False
        with show_progress_bar(title, total, is_bar_enabled) as self._advance_bar:
            try:
                yield
            except BaseException as error:
                self._cancel_tasks(is_interrupt=not isinstance(error, Exception))
                raise

    def check_worker_access(self, locations: Sequence[Location]) -> None:
        """Raise ClusterError if a Dask worker cannot see `locations`, or has another version."""
        if self._dask_runner is not None:
            self._dask_runner.check_workers(locations)

    def run_tasks[Result](
        self,
        tasks: Iterable[Task[Result]],
        *,
        allows_remote: bool = True,
        is_io_bound: bool = False,
        syncs_files: bool = False,
        has_large_results: bool = False,
    ) -> Iterator[Result]:
        """Yield each task's result in order, using the executor if the job has one.

        Without `allows_remote`, the tasks run on this process's threads in any case. Tasks that
        are `is_io_bound` get twice as many threads. With only `syncs_files` they get 1.5 times as
        many, since more would contend for the GIL. With `has_large_results`, the result that the
        caller is processing takes the turn of a task, so that one result fewer is in memory.
        """
        if allows_remote and self._dask_runner is not None:
            return self._run_on_dask(self._dask_runner, tasks)
        if allows_remote and self.read_options.executor is not None:
            return self._run_on_executor(tasks)
        if is_io_bound:
            thread_count = 2 * self.thread_count
            return self._run_on_pool(tasks, "io", thread_count, max_pending=thread_count + 1)
        if syncs_files:  # results are small, and one slow sync must not idle the other threads
            thread_count = math.ceil(1.5 * self.thread_count)
            return self._run_on_pool(tasks, "sync", thread_count, max_pending=4 * thread_count)
        thread_count = self.compute_thread_count
        max_pending = thread_count if has_large_results else thread_count + 1
        return self._run_on_pool(tasks, "compute", thread_count, max_pending)

    def run_subtasks[Result](self, tasks: Iterable[Callable[[], Result]]) -> Iterator[Result]:
        """Yield the results of short CPU-bound tasks in order, always on this process's threads."""
        threads_per_file = math.ceil(self.compute_thread_count / self._concurrent_file_count)
        max_pending = threads_per_file + threads_per_file // 4 + 1
        return self._run_on_pool(tasks, "compute", self.compute_thread_count, max_pending)

    def run_file_tasks[Result](self, tasks: Sequence[Callable[[], Result]]) -> list[Result]:
        """Return the results of long tasks that each process a file with `run_subtasks`.

        Several run at once, so that the compute threads stay busy while one starts or ends.
        """
        if not tasks:
            return []
        file_count = max(self.compute_thread_count // _COMPUTE_THREADS_PER_FILE, 2)
        file_count = min(file_count, self.thread_count, len(tasks))
        self._concurrent_file_count = file_count
        try:
            return list(self._run_on_pool(tasks, "files", file_count, max_pending=2 * file_count))
        finally:
            self._concurrent_file_count = 1

    def _bind_to_thread(self) -> None:
        _thread_state.workers = self

    def _cancel_tasks(self, *, is_interrupt: bool) -> None:
        """Cancel the queued tasks and wait for the running ones, only briefly after Ctrl-C."""
        self.is_cancelled = True
        running_futures = []
        for runner in [self._executor_runner, *self._runner_by_pool.values()]:
            running_futures += runner.cancel_queued_tasks()
        # A task that is compiling, or is remote, would not notice the cancellation for long.
        wait(running_futures, timeout=_INTERRUPT_TIMEOUT_SECONDS if is_interrupt else None)
        if self._dask_runner is not None:
            self._dask_runner.cancel_tasks(wait=not is_interrupt)

    def _run_on_dask[Result](
        self, dask_runner: cluster.DaskRunner, tasks: Iterable[Task[Result]]
    ) -> Iterator[Result]:
        for task, result in dask_runner.run_tasks(tasks):
            self.report_progress(task.size)
            yield result

    def _run_on_executor[Result](self, tasks: Iterable[Task[Result]]) -> Iterator[Result]:
        remote_tasks = (partial(_run_remote_task, task, __version__) for task in tasks)
        worker_count = getattr(self.read_options.executor, "_max_workers", self.thread_count)
        try:
            for size, result in self._executor_runner.run_tasks(remote_tasks, 2 * worker_count):
                self.report_progress(size)
                yield result
        except (BrokenExecutor, CancelledError) as error:
            raise cluster.create_cluster_error(error) from error

    def _run_on_pool[Result](
        self,
        tasks: Iterable[Callable[[], Result]],
        pool_name: _PoolName,
        thread_count: int,
        max_pending: int,
    ) -> Iterator[Result]:
        """Run `tasks` on the pool `pool_name`, which gets `thread_count` threads if it is new.

        A single task runs on the calling thread, so that a small job starts no threads.
        """
        if self.thread_count == 1:
            return run_inline(tasks)
        tasks = iter(tasks)
        first_tasks = list(islice(tasks, 2))
        if len(first_tasks) < 2:
            return run_inline(first_tasks)
        if pool_name not in self._runner_by_pool:
            pool = ThreadPoolExecutor(thread_count, "streamscale", self._bind_to_thread)
            self._pools.append(pool)
            # Two file tasks may get here at once. The pool that loses never starts a thread.
            self._runner_by_pool.setdefault(pool_name, OrderedRunner(pool.submit))
        return self._runner_by_pool[pool_name].run_tasks(chain(first_tasks, tasks), max_pending)


def _submit_to_executor(executor: Any, function: Callable[..., Any], *args: Any) -> Future[Any]:
    try:
        future: Future[Any] = executor.submit(function, *args)
    except RuntimeError as error:  # the executor was shut down, or is broken
        raise cluster.create_cluster_error(error) from error
    return future


def _run_remote_task[Result](task: Task[Result], expected_version: str) -> tuple[int, Result]:
    """Run `task` on an executor's worker, and return its size and its result."""
    with cluster.name_worker_in_errors():
        cluster.check_version(expected_version)
        return task.size, task()
