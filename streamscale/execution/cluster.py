"""Running tasks on a Dask cluster. Dask schedules them, and retries those of a lost worker."""

import io
import pickle
import socket
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from itertools import batched
from typing import Any

from streamscale import messages, version
from streamscale.errors import (
    ClusterError,
    NotFoundError,
    OptionError,
    StreamscaleError,
    require_extra,
)
from streamscale.options.type_checks import is_instance
from streamscale.storage.location import Location
from streamscale.storage.stores import get_store
from streamscale.tuning import get_tuning

_MAX_CHECKED_LOCATIONS = 100  # workers check them on their event loop, which must not stall
_MAX_INLINE_SHARED_BYTES = 1 << 20
_MAX_BATCH_BYTES = 64 << 20
_MAX_BATCH_LENGTH = 16
_PENDING_BATCHES_PER_THREAD = 4
_POLL_INTERVAL_SECONDS = 1


@contextmanager
def connect_client(address: str) -> Iterator[Any]:
    """Yield a Dask client for the scheduler at `address`."""
    with require_extra("dask"):
        from distributed import Client
    timeout = get_tuning().cluster_connect_timeout_seconds
    try:
        client = Client(address, timeout=timeout, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClusterError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        yield client


def is_dask_client(executor: object) -> bool:
    return is_instance(executor, "distributed", "Client")


def create_cluster_error(cause: BaseException) -> ClusterError:
    """Return the error for a failure of the executor or cluster itself, rather than of a task."""
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    return ClusterError(
        f"the workers failed ({reason}); nothing was published, and running the job again "
        "resumes it"
    )


def check_version(expected_version: str) -> None:
    """Raise ClusterError if this worker's streamscale is not the client's `expected_version`."""
    if version.__version__ != expected_version:
        raise ClusterError(
            f"it has streamscale {version.__version__}, not {expected_version}; "
            "install the same version everywhere"
        )


@contextmanager
def name_worker_in_errors(worker_name: str = "") -> Iterator[None]:
    """Add `worker_name`, or the host name, to errors that may be specific to this worker."""
    worker_name = worker_name or f"a worker on {socket.gethostname()}"
    try:
        yield
    except ClusterError as error:
        raise ClusterError(f"{worker_name} cannot run the job: {error}") from error
    except NotFoundError as error:
        raise NotFoundError(f"{error}, as {worker_name} sees it") from error


class DaskRunner:
    """Runs the tasks of one job through a Dask client.

    `Client.get_executor` is unsuitable: it fetches every result at once, cannot tell a running
    task from a queued one, and hangs if a fetch fails. Nor can `Executor.map` change its buffer
    size as workers join and leave.
    """

    def __init__(self, client: Any) -> None:
        if client.asynchronous:
            raise OptionError("executor must be a Dask Client that is not asynchronous")
        self._client = client
        self._pending_futures: deque[Any] = deque()
        self._no_workers_since: float | None = None

    def check_workers(self, locations: Sequence[Location]) -> None:
        """Raise ClusterError if a worker cannot see `locations`, or has another version."""
        location_by_directory = {location.parent: location for location in locations}
        sampled_locations = list(location_by_directory.values())[:_MAX_CHECKED_LOCATIONS]
        with _translate_dask_errors():
            if self._count_worker_threads() == 0:
                # An adaptive cluster starts workers only once there is a task.
                self._wait_for_future(self._client.submit(int, pure=False))
            error_by_worker = self._client.run(
                _check_worker, version.__version__, sampled_locations, on_error="return"
            )
        for worker, error in sorted(error_by_worker.items()):
            is_disconnected = isinstance(error, OSError) and not isinstance(error, StreamscaleError)
            if error is not None and not is_disconnected:
                raise ClusterError(f"the Dask worker {worker} cannot run the job: {error}")

    def run_tasks[Task: Callable[[], Any]](
        self, tasks: Iterable[Task]
    ) -> Iterator[tuple[Task, Any]]:
        """Yield each task with its result, in order. A result stays on its worker until then."""
        tasks = list(tasks)
        run_id = f"streamscale-{uuid.uuid4().hex}"
        shared_objects = _find_shared_objects(tasks[:2])
        shared_pickle: Any = pickle.dumps(shared_objects, pickle.HIGHEST_PROTOCOL)
        if len(shared_pickle) > _MAX_INLINE_SHARED_BYTES:
            # Send it once, as a task: unlike scattered data, that survives the loss of a worker.
            shared_pickle = self._submit_call(f"{run_id}-shared", bytes, shared_pickle)

        max_pending = self._compute_max_pending()
        last_poll_time = time.monotonic()
        pending_batches: deque[Sequence[Task]] = deque()
        for index, batch in enumerate(_batch_tasks(tasks, min_batch_count=max_pending)):
            args = (
                version.__version__,
                run_id,
                shared_pickle,
                _serialize_tasks(batch, shared_objects),
            )
            self._pending_futures.append(self._submit_call((run_id, index), _run_batch, *args))
            pending_batches.append(batch)
            if time.monotonic() > last_poll_time + _POLL_INTERVAL_SECONDS:
                max_pending = self._compute_max_pending()
                last_poll_time = time.monotonic()
            while len(pending_batches) >= max_pending:
                yield from zip(pending_batches.popleft(), self._fetch_next_results(), strict=True)
        while pending_batches:
            yield from zip(pending_batches.popleft(), self._fetch_next_results(), strict=True)

    def cancel_tasks(self, *, wait: bool) -> None:
        """Release the pending tasks, after they have finished if `wait` is true.

        Dask cannot stop a running task, so only waiting ensures that none is still writing.
        """
        with suppress(ClusterError), _translate_dask_errors():
            while wait and self._pending_futures:
                self._wait_for_future(self._pending_futures[0])
                self._pending_futures.popleft()
        while self._pending_futures:
            self._pending_futures.pop().release()

    def _submit_call(self, key: object, function: Callable[..., Any], *args: Any) -> Any:
        """Return a Dask future named `key`, without Dask's warning about large arguments."""
        import dask

        config = {"distributed.admin.large-graph-warning-threshold": "1 TB"}
        with _translate_dask_errors(), dask.config.set(config):
            return self._client.submit(function, *args, key=key)

    def _fetch_next_results(self) -> Any:
        with _translate_dask_errors():
            self._wait_for_future(self._pending_futures[0])
            return pickle.loads(self._pending_futures.popleft().result())

    def _compute_max_pending(self) -> int:
        return _PENDING_BATCHES_PER_THREAD * max(self._count_worker_threads(), 1)

    def _count_worker_threads(self) -> int:
        with _translate_dask_errors():
            return sum(self._client.nthreads().values())

    def _wait_for_future(self, future: Any) -> None:
        while not future.done():
            try:
                future.exception(timeout=_POLL_INTERVAL_SECONDS)
            except TimeoutError:
                self._check_worker_timeout()

    def _check_worker_timeout(self) -> None:
        """Raise ClusterError if the cluster has had no worker for `worker_timeout_seconds`."""
        timeout = get_tuning().worker_timeout_seconds
        if self._count_worker_threads() > 0:
            self._no_workers_since = None
        elif self._no_workers_since is None:
            self._no_workers_since = time.monotonic()
            messages.get_logger().info("waiting for the Dask cluster to have a worker")
        elif time.monotonic() > self._no_workers_since + timeout:
            cause = TimeoutError(f"the Dask cluster has had no worker for {timeout:g} s")
            raise create_cluster_error(cause)


@contextmanager
def _translate_dask_errors() -> Iterator[None]:
    """Reraise Dask's errors, which have no common base class, as ClusterError."""
    try:
        yield
    except StreamscaleError, MemoryError:  # raised by a task
        raise
    except Exception as error:
        raise create_cluster_error(error) from error


def _batch_tasks[Task](tasks: Sequence[Task], min_batch_count: int) -> Iterator[Sequence[Task]]:
    """Yield batches of consecutive `tasks`. Dask takes longer over a task than a small one runs."""
    max_task_bytes = max((getattr(task, "size", 0) for task in tasks), default=0)
    batch_length = min(
        len(tasks) // min_batch_count, _MAX_BATCH_BYTES // max(max_task_bytes, 1), _MAX_BATCH_LENGTH
    )
    return batched(tasks, max(batch_length, 1), strict=False)


def _find_shared_objects(tasks: Sequence[object]) -> list[object]:
    """Return the attribute values that all `tasks` share, such as a scaler with many groups."""
    if not tasks:
        return []
    shared_objects = _list_attribute_values(tasks[0])
    for task in tasks[1:]:
        object_ids = set(map(id, _list_attribute_values(task)))
        shared_objects = [value for value in shared_objects if id(value) in object_ids]
    return shared_objects


def _list_attribute_values(task: object) -> list[object]:
    """Return the attribute values of `task`, and those of any task that it wraps."""
    values = []
    for value in vars(task).values():
        values.append(value)
        if callable(value) and is_dataclass(value):
            values += _list_attribute_values(value)
    return values


def _serialize_tasks(tasks: Sequence[object], shared_objects: Sequence[object]) -> bytes:
    """Pickle `tasks`, with each of `shared_objects` replaced by its index.

    Passing bytes also spares the scheduler from unpickling them and importing their modules.
    """
    index_by_id = {id(value): index for index, value in enumerate(shared_objects)}

    class TaskPickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return index_by_id.get(id(value))

    stream = io.BytesIO()
    TaskPickler(stream, pickle.HIGHEST_PROTOCOL).dump(tasks)
    return stream.getvalue()


# The rest of this module runs on the workers.

_shared_objects_cache: deque[tuple[str, list[object]]] = deque(maxlen=1)
"""The ID and the shared objects of the latest run."""


class _TaskUnpickler(pickle.Unpickler):
    shared_objects: list[object]

    def persistent_load(self, index: int) -> object:
        return self.shared_objects[index]


def _run_batch(
    expected_version: str, run_id: str, shared_pickle: bytes, tasks_pickle: bytes
) -> bytes:
    """Unpickle and run tasks. The shared objects are unpickled once for each `run_id`.

    Return their results pickled, since Dask would send each array in them as a separate frame.
    """
    from distributed import get_worker

    with name_worker_in_errors(f"the Dask worker {get_worker().address}"):
        check_version(expected_version)  # this worker may have joined after `check_workers`
        shared_objects = dict(_shared_objects_cache.copy()).get(run_id)
        if shared_objects is None:
            shared_objects = pickle.loads(shared_pickle)
            _shared_objects_cache.append((run_id, shared_objects))
        unpickler = _TaskUnpickler(io.BytesIO(tasks_pickle))
        unpickler.shared_objects = shared_objects
        results = [task() for task in unpickler.load()]
        return pickle.dumps(results, pickle.HIGHEST_PROTOCOL)


def _check_worker(expected_version: str, locations: Sequence[Location]) -> None:
    check_version(expected_version)
    for location in locations:
        with location.translate_io_errors("access"):
            if get_store(location).is_absent(location):
                raise ClusterError(
                    f"it cannot see {location}; every worker needs the sources and the output on "
                    "shared storage or in an object store"
                )
