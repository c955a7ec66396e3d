"""Distributing the files of a job among threads or remote workers."""

from collections.abc import Callable, Sequence
from functools import partial

from streamscale.execution.workers import Workers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.output.writer import OutputFile, OutputWriter, WriteTask
from streamscale.sources.dataset import Dataset
from streamscale.sources.parquet.file_batches import group_compatible_files
from streamscale.storage.block_digests import CollectedDigests, collect_block_digests
from streamscale.storage.staging import Checkpoint

_LARGE_FILE_BYTES = 64 << 20  # a file of this size can keep all the threads busy
_SINGLE_REQUEST_BYTES = 10 << 20


@fast_dataclass
class _HashingTask:
    """Calls `write_parts`, and if `should_hash`, also hashes the source blocks that it reads."""

    write_parts: Callable[[], list[Checkpoint]]
    size: int
    should_hash: bool

    def __call__(self) -> tuple[list[Checkpoint], CollectedDigests]:
        digests: CollectedDigests = {}
        if not self.should_hash:
            return self.write_parts(), digests
        with collect_block_digests(digests):
            return self.write_parts(), digests


def write_staged_files(
    writer: OutputWriter,
    files: Sequence[OutputFile],
    dataset: Dataset,
    workers: Workers,
    *,
    should_hash: bool,
) -> list[Checkpoint]:
    """Write a staged part for each of `files`, and return the checkpoints in no particular order.

    A large file is split among this process's threads. Other files are one task each, or share
    one. If `should_hash` is true, the digests of the blocks read are added to `dataset.digests`.
    """
    is_in_process = workers.read_options.executor is None or not dataset.has_files
    total_bytes = sum(file.input_bytes for file in files)
    min_large_bytes = min(_LARGE_FILE_BYTES, total_bytes // (2 * workers.thread_count))

    def write_large_file(file: OutputFile) -> list[Checkpoint]:
        return [writer.write_file(file, workers.run_subtasks, workers.compute_thread_count)]

    small_files = []
    large_file_tasks = []
    results = []
    for file in files:
        if not is_in_process or file.input_bytes < min_large_bytes:
            small_files.append(file)
            continue
        task = _HashingTask(partial(write_large_file, file), file.input_bytes, should_hash)
        if file.source.supports_page_rewrite:
            large_file_tasks.append(task)
        else:  # other readers use too much memory for several to run at once
            results.append(task())
    results += workers.run_file_tasks(large_file_tasks)

    small_file_tasks = (
        _HashingTask(write_task, write_task.size, should_hash)
        for write_task in _group_small_files(writer, small_files)
    )
    locations = [writer.output, *(file.source.location for file in small_files)]
    uses_object_store = any(location and not location.is_local for location in locations)
    # A larger object has concurrent requests of its own, and each of those takes memory.
    mean_bytes = sum(file.input_bytes for file in small_files) // max(len(small_files), 1)
    is_io_bound = uses_object_store and mean_bytes < _SINGLE_REQUEST_BYTES
    syncs_files = not uses_object_store
    results += workers.run_tasks(small_file_tasks, is_io_bound=is_io_bound, syncs_files=syncs_files)

    checkpoints = []
    for task_checkpoints, digests in results:
        checkpoints += task_checkpoints
        dataset.digests.add_block_digests(digests)
    return checkpoints


def _group_small_files(writer: OutputWriter, files: list[OutputFile]) -> list[WriteTask]:
    """Return a task for each batch of `files`, largest first, so that no worker finishes late."""
    # A file that has only some row groups of its source is never batched.
    sources = [None if file.row_groups else file.source for file in files]
    batch_slices = group_compatible_files(sources, writer.transformer.rules.by)
    batches = [files[batch_slice] for batch_slice in batch_slices]
    tasks = [WriteTask(writer.select_files(batch), batch) for batch in batches]
    return sorted(tasks, key=lambda task: -task.size)
