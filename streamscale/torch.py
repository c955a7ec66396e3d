"""A PyTorch dataset of scaled batches, and the class of `to_torch`. Needs the `[torch]` extra."""

import traceback
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Unpack

import numpy as np
import torch
from torch import distributed
from torch.utils.data import IterableDataset, get_worker_info

from streamscale.dataloader import BatchLoader
from streamscale.dataloader.ranks import (
    BatchSizes,
    compute_shard_sizes,
    divide_samples,
    plan_rank_batches,
)
from streamscale.dataloader.resuming import EpochPosition, compute_loader_digests
from streamscale.dataloader.shards import Shard, ShardReader
from streamscale.errors import OptionError, UnsupportedError
from streamscale.interop.exports.torch_modules import TensorTransform
from streamscale.options import keywords
from streamscale.options.batch import BatchOptions
from streamscale.options.read import ReadOptions
from streamscale.options.signatures import expand_options
from streamscale.options.transform import TransformOptions
from streamscale.options.types import DataSource
from streamscale.scaler import Scaler

__all__ = ["Batches", "TensorTransform"]


class Batches(IterableDataset[Any]):
    """`Scaler.batches` as a PyTorch dataset, sharded across loader workers and distributed ranks.

    Pass it to `DataLoader(..., batch_size=None)`. Every rank gets the same number of batches, which
    is its `len()`. `state_dict` and `load_state_dict` resume an epoch, also through torchdata's
    `StatefulDataLoader`.
    """

    @expand_options(BatchOptions, TransformOptions, ReadOptions, omitted_names=["shard"])
    def __init__(
        self,
        scaler: Scaler,
        source: DataSource,
        size: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Unpack[keywords.BatchKeywords],
    ) -> None:
        """List the files of `source` and validate the options. Iteration reads the features.

        Parameters
        ----------
        scaler : Scaler
            The scaler to apply.
        source : path, frame or array
            The data to scale, as in `streamscale.fit`.
        size : int
            The number of samples in a batch. A sample is a row, or a `window`.
        rank, world_size : int, default: those of `torch.distributed`
            The index of this process, and the number of processes that share the data.
        dtype : float16, float32 or float64, default: 'float32'
            The type of the features.
        **options
            The options of `Scaler.batches`, except `shard`.

        Raises
        ------
        OptionError
            If an option is invalid, or `rank` is not from 0 to `world_size` - 1.
        NotFoundError
            If `source` does not exist.
        ColumnError
            If `source` lacks a feature, a named label or an extra column.

        Examples
        --------
        >>> import streamscale as ss
        >>> from streamscale.torch import Batches
        >>> from torch.utils.data import DataLoader
        >>> scaler = ss.fit("data/train.parquet", label="price")
        >>> loader = DataLoader(Batches(scaler, "data/train.parquet", 256), batch_size=None)
        >>> X, y = next(iter(loader))
        >>> len(loader), X.shape, X.dtype
        (4, torch.Size([256, 2]), torch.float32)
        """
        if "shard" in options:
            raise OptionError(
                "Batches does not take shard=; to choose a shard, pass rank= and world_size="
            )
        self._rank_and_world_size = None
        if rank is not None or world_size is not None:
            self._rank_and_world_size = _validate_rank(rank, world_size)
        self._has_explicit_threads = options.get("threads") is not None
        self._loader = BatchLoader(
            scaler._model, source, {"dtype": "float32", **options, "size": size}
        )
        if self._loader.batch_options.where is not None:
            self._loader.reader.count_samples()  # polars would not run in a forked worker
        self._query_shard_sizes: dict[Shard, int] = {}
        self._position: EpochPosition | None = None
        self._is_resuming = False
        # In shared memory, where persistent workers see it change.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, which determines the order of a shuffle. Call it before iterating.

        Parameters
        ----------
        epoch : int
            The index of the epoch. Persistent loader workers see it too.

        Raises
        ------
        OptionError
            If `epoch` is negative, or Accelerate would shard the dataset a second time.

        Examples
        --------
        >>> import streamscale as ss
        >>> from streamscale.torch import Batches
        >>> dataset = Batches(ss.fit("data/train.parquet"), "data/train.parquet", 8, shuffle=True)
        >>> first_batch = next(iter(dataset))
        >>> dataset.set_epoch(1)
        >>> next(iter(dataset)).equal(first_batch)
        False
        """
        if epoch < 0:
            raise OptionError(f"epoch must be at least 0, not {epoch}")
        # Accelerate calls only this method on every rank.
        _validate_single_sharding(self._get_rank_and_world_size())
        if epoch != self._epoch and not self._is_resuming:
            self._position = None
        self._epoch.fill_(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position of this process in its current epoch.

        Returns
        -------
        dict
            Strings and integers, for `load_state_dict`. Each loader worker has its own position,
            so with workers call the `state_dict` of torchdata's `StatefulDataLoader` instead.

        Examples
        --------
        >>> import numpy as np, streamscale as ss
        >>> from streamscale.torch import Batches
        >>> data = np.arange(20.0).reshape(10, 2)
        >>> dataset = Batches(ss.fit(data), data, 4, shuffle=True)
        >>> first_batch = next(iter(dataset))
        >>> state = dataset.state_dict()
        >>> resumed = Batches(ss.fit(data), data, 4, shuffle=True)
        >>> resumed.load_state_dict(state)
        >>> [len(batch) for batch in resumed]
        [4, 2]
        """
        position = self._position or EpochPosition(int(self._epoch), self._identify_worker())
        return position.to_state(self._digests)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration continue the epoch in which `state_dict` was saved.

        Later iterations start anew, in the epoch that `set_epoch` has set.

        Parameters
        ----------
        state_dict : mapping
            A result of `state_dict`.

        Raises
        ------
        OptionError
            If it was saved with another scaler or other options. Iteration raises it if the rank
            or the number of workers differs.
        DataError
            If it was saved with other data. Iteration also raises it if the batches before the
            saved position have changed.

        Examples
        --------
        >>> import streamscale as ss
        >>> from streamscale.torch import Batches
        >>> dataset = Batches(ss.fit("data/train.parquet"), "data/train.parquet", 300)
        >>> first_batch = next(iter(dataset))
        >>> dataset.load_state_dict(dataset.state_dict())
        >>> [len(batch) for batch in dataset]
        [300, 200]
        """
        self._position = EpochPosition.from_state(state_dict, self._digests)
        self._is_resuming = True

    def __len__(self) -> int:
        """Return this rank's number of batches in an epoch, over any number of loader workers."""
        sample_count = self._loader.reader.count_samples()
        if sample_count is None:  # `list()` and trainers take a TypeError to mean "unknown"
            raise UnsupportedError(
                "Batches has no len() for a query or a stream, which it would have to read"
            )
        rank, world_size = self._get_rank_and_world_size() or (0, 1)
        sample_counts = divide_samples(sample_count, world_size)
        return plan_rank_batches(sample_counts, self._loader.batch_options)[rank].batch_count

    def __bool__(self) -> bool:
        return True  # the default would call `__len__`, which may read the data or raise

    def __iter__(self) -> Iterator[Any]:
        _validate_single_sharding(self._get_rank_and_world_size())
        worker = self._identify_worker()
        rank, world_size, worker_id, worker_count = worker
        thread_count = self._loader.thread_count
        if worker_count and not self._has_explicit_threads:
            thread_count = 1
        position = EpochPosition(int(self._epoch), worker)
        if self._position and self._is_resuming:
            _validate_same_worker(self._position.worker, worker)
            position = self._position
        self._position = position
        self._is_resuming = False

        shard, batch_sizes = self._plan_shard(rank, world_size, worker_id, max(worker_count, 1))
        seeds = [self._loader.batch_options.seed, position.epoch]
        batches = self._loader.iter_epoch(seeds, shard, thread_count, batch_sizes)
        return map(_to_tensors, position.iter_remaining_batches(batches))

    def __getstate__(self) -> dict[str, Any]:
        """Record the rank, since a spawned worker is not a member of the process group."""
        rank_and_world_size = self._get_rank_and_world_size()
        _validate_single_sharding(rank_and_world_size)
        return self.__dict__ | {"_rank_and_world_size": rank_and_world_size}

    def _get_rank_and_world_size(self) -> tuple[int, int] | None:
        """Return the constructor's values, or those of the process group, or None."""
        if self._rank_and_world_size is not None:
            return self._rank_and_world_size
        if distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return None

    @cached_property
    def _digests(self) -> dict[str, str]:
        return compute_loader_digests(self._loader)

    def _identify_worker(self) -> tuple[int, int, int, int]:
        """Return the value of `EpochPosition.worker` for this process."""
        rank, world_size = self._get_rank_and_world_size() or (0, 1)
        worker_info = get_worker_info()
        if worker_info is None:
            return rank, world_size, 0, 0
        return rank, world_size, worker_info.id, worker_info.num_workers

    def _plan_shard(
        self, rank: int, world_size: int, worker_id: int, worker_count: int
    ) -> tuple[Shard, BatchSizes | None]:
        """Return a worker's shard, and its batch sizes unless the option `size` decides them.

        Workers with the same `worker_id` must yield the same batch count on every rank.
        """
        options = self._loader.batch_options
        shard = Shard(worker_id * world_size + rank, worker_count * world_size)
        if shard.count == 1:
            return shard, None
        sample_count = self._loader.reader.count_samples()
        if sample_count is not None:
            sample_counts = divide_samples(sample_count, world_size)
            rank_batches = plan_rank_batches(sample_counts, options)
            shard_sizes = compute_shard_sizes(sample_counts, rank_batches, worker_count)
            batch_sizes = rank_batches[rank].select_worker(worker_id, worker_count)
            return Shard(shard.index, shard.count, shard_sizes), batch_sizes
        if world_size == 1:
            return shard, None
        peer_indices = range(worker_id * world_size, (worker_id + 1) * world_size)
        row_counts = [self._count_query_shard(Shard(index, shard.count)) for index in peer_indices]
        return shard, plan_rank_batches(row_counts, options)[rank]

    def _count_query_shard(self, shard: Shard) -> int:
        reader = self._loader.reader
        assert isinstance(reader, ShardReader)
        if shard not in self._query_shard_sizes:
            self._query_shard_sizes[shard] = reader.count_query_shard(shard)
        return self._query_shard_sizes[shard]


def _validate_rank(rank: object, world_size: object) -> tuple[int, int]:
    if isinstance(rank, int) and isinstance(world_size, int) and 0 <= rank < world_size:
        return rank, world_size
    raise OptionError(
        "rank and world_size must be integers with 0 <= rank < world_size, not "
        f"rank={rank!r} and world_size={world_size!r}"
    )


def _validate_single_sharding(rank_and_world_size: tuple[int, int] | None) -> None:
    """Reject a loader prepared by Accelerate, which would shard this rank's shard again.

    Accelerate gives a dataset no sign that it is wrapped, so this searches the call stack. That
    also sees through any dataset that wraps `Batches`.
    """
    if rank_and_world_size is None or rank_and_world_size[1] == 1:
        return
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    if "accelerate.data_loader" in modules:
        raise OptionError(
            "Batches gives each rank its own rows, and Accelerate would shard them again and drop "
            "most of them. Do not pass this DataLoader to accelerator.prepare(); iterate over it "
            "directly, and move each batch with .to(accelerator.device)"
        )


def _validate_same_worker(saved_worker: tuple[int, ...], worker: tuple[int, ...]) -> None:
    if saved_worker != worker:
        template = "rank={}, world_size={}, worker_id={} and num_workers={}"
        raise OptionError(
            f"state_dict was saved with {template.format(*saved_worker)}, and cannot be resumed "
            f"with {template.format(*worker)}; each rank needs its own state, and with workers "
            "that of torchdata's StatefulDataLoader"
        )


def _to_tensors(batch: Any) -> Any:
    """Convert each array of `batch`. Strings become a list, and datetimes and durations int64."""
    if isinstance(batch, tuple):
        return tuple(map(_to_tensors, batch))
    if isinstance(batch, dict):
        return {name: _to_tensors(array) for name, array in batch.items()}
    if batch.dtype.hasobject:
        return batch.tolist()
    if batch.dtype.kind in "mM":
        batch = batch.view(np.int64)
    return torch.from_numpy(batch)
