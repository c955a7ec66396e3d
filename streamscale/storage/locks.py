"""Mutual exclusion of the jobs that write one output. A killed job leaves no lasting lock."""

import errno
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from streamscale.errors import ExistsError
from streamscale.storage.location import Location
from streamscale.storage.object_stores import create_object_store
from streamscale.storage.stores import get_store, list_files
from streamscale.tuning import get_tuning

LOCK_NAME = "lock"
_LOCAL_LEASE_DIRECTORY = "lease"
_FLOCK_UNSUPPORTED_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}
_POLLS_PER_HEARTBEAT = 4

type LockCheck = Callable[[], None]
"""Raises ExistsError if this job stalled for so long that another one took over its lock."""


def lock_output(staging_directory: Location, output: Location) -> AbstractContextManager[LockCheck]:
    """Lock the `staging_directory` of `output`. Raise ExistsError if another job has the lock."""
    busy_error = ExistsError(
        f"another job is writing {output}; wait for it, or choose another output"
    )
    if staging_directory.is_local:
        return _acquire_file_lock(staging_directory, busy_error)
    return _acquire_lease(staging_directory / LOCK_NAME, busy_error)


@contextmanager
def _acquire_file_lock(directory: Location, busy_error: ExistsError) -> Iterator[LockCheck]:
    """Acquire an operating-system lock, or a lease where the file system has no `flock`."""
    from filelock import FileLock, Timeout

    # filelock's fallback is a marker file, which other hosts cannot know to be stale.
    file_lock = FileLock((directory / LOCK_NAME).path, blocking=False, fallback_to_soft=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(file_lock.acquire())
        except Timeout:
            raise busy_error from None
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
                raise
            get_store(directory).remove_file(directory / LOCK_NAME)
            lease_directory = directory / _LOCAL_LEASE_DIRECTORY
            check_lock = stack.enter_context(_acquire_lease(lease_directory, busy_error))
        else:
            check_lock = _check_file_lock
        yield check_lock


def _check_file_lock() -> None:
    """Do nothing, since a process cannot lose an operating-system lock."""


@contextmanager
def _acquire_lease(lease_directory: Location, busy_error: ExistsError) -> Iterator[LockCheck]:
    """Lock without help from the store, by a lease file that a heartbeat thread rewrites."""
    store = get_store(lease_directory)
    lease = lease_directory / uuid.uuid4().hex
    released = threading.Event()

    def check_lease() -> None:
        if store.is_absent(lease):
            raise busy_error

    def send_heartbeats() -> None:
        while not released.wait(get_tuning().heartbeat_interval_seconds):
            with suppress(OSError):
                check_lease()
                store.write(lease, uuid.uuid4().bytes)

    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    try:
        if not _try_create_lease(lease):
            raise busy_error
        heartbeat_thread.start()
        yield check_lease
    finally:
        released.set()
        if heartbeat_thread.is_alive():
            heartbeat_thread.join()
        with suppress(OSError):
            _remove_lease(lease)


def _try_create_lease(lease: Location) -> bool:
    """Write `lease` until it is alone in its directory. Return False if another one is active."""
    store = get_store(lease)
    directory = lease.parent
    while True:
        store.make_directory(directory)
        try:
            # The content is constant, since a change tells other jobs that the lock is acquired.
            store.write(lease, lease.name.encode())
        except FileNotFoundError:
            if not lease.is_local:
                raise
            continue  # a job that ended has just removed the directory
        names = set(list_files(directory))
        if lease.name not in names:  # a job that ended has just removed the lease
            continue
        other_names = names - {lease.name}
        if not other_names:
            return True
        other_name = min(other_names)
        if other_name < lease.name:  # of two jobs that start together, one must back off
            store.remove_file(lease)
        if _wait_for_heartbeat(directory / other_name):
            return False


def _remove_lease(lease: Location) -> None:
    store = get_store(lease)
    staging_directory = lease.parent.parent
    if not lease.is_local and list_files(staging_directory) == [f"{LOCK_NAME}/{lease.name}"]:
        create_object_store(lease).remove_directory_markers(staging_directory)
    store.remove_file(lease)
    store.remove_if_empty(lease.parent)


def _wait_for_heartbeat(lease: Location) -> bool:
    """Poll another job's `lease`, and return True if its content changes.

    Return False if it disappears, or if it times out, in which case it is removed. Polling avoids
    comparing the clocks of two machines.
    """
    store = get_store(lease)
    tuning = get_tuning()
    deadline = time.monotonic() + tuning.lease_timeout_seconds
    seen_contents: set[bytes] = set()
    while len(seen_contents) < 2:
        try:
            content = store.read(lease)
        except OSError:  # there is no specific error for an object that changes during a read
            if store.is_absent(lease):
                return False
            if time.monotonic() > deadline:
                raise
        else:
            if content:  # on Azure, a blob is empty while it is written
                seen_contents.add(content)
        if len(seen_contents) < 2 and time.monotonic() > deadline:
            store.remove_file(lease)
            return False
        time.sleep(tuning.heartbeat_interval_seconds / _POLLS_PER_HEARTBEAT)
    return True
