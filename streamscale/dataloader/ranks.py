"""Dividing an epoch among distributed ranks and their loader workers, in whole batches."""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat

from streamscale.dataloader.shards import Shard
from streamscale.errors import DataError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.options.batch import BatchOptions


@fast_dataclass
class BatchSizes:
    """The sizes of `batch_count` batches. The last batch is shorter if the samples run out."""

    batch_count: int
    base_size: int
    larger_count: int = 0
    """The number of leading batches that have one sample more than `base_size`."""

    def __iter__(self) -> Iterator[int]:
        larger_sizes = repeat(self.base_size + 1, self.larger_count)
        return chain(larger_sizes, repeat(self.base_size, self.batch_count - self.larger_count))

    @property
    def total_size(self) -> int:
        return self.batch_count * self.base_size + self.larger_count

    def select_worker(self, worker_id: int, worker_count: int) -> BatchSizes:
        """Return the sizes of every `worker_count`-th batch, from the batch `worker_id` on."""
        batch_count = len(range(worker_id, self.batch_count, worker_count))
        larger_count = len(range(worker_id, self.larger_count, worker_count))
        return BatchSizes(batch_count, self.base_size, larger_count)


def compute_batch_sizes(
    sample_count: int, rank_sample_counts: Sequence[int], batch_size: int, drop_last: bool
) -> BatchSizes:
    """Return batch sizes for a rank of `sample_count` samples, so that all have as many batches.

    `rank_sample_counts` has the counts of the other ranks, and may include this one. A rank that
    would have too few batches gets smaller ones, so that no sample is lost or repeated.
    """
    min_count = min(sample_count, *rank_sample_counts)
    max_count = max(sample_count, *rank_sample_counts)
    if drop_last:
        return BatchSizes(min_count // batch_size, batch_size)
    batch_count = min(-(-max_count // batch_size), min_count)  # no batch may be empty
    if sample_count > (batch_count - 1) * batch_size:
        return BatchSizes(batch_count, batch_size)
    return BatchSizes(batch_count, *divmod(sample_count, batch_count))


def plan_rank_batches(sample_counts: Sequence[int], options: BatchOptions) -> list[BatchSizes]:
    """Return the batch sizes of each rank, given its entry in `sample_counts`."""
    extremes = [min(sample_counts), max(sample_counts)]
    if not options.drop_last and extremes[0] * options.size < extremes[1]:
        raise DataError(
            f"the ranks' shards have {extremes[0]:,} to {extremes[1]:,} samples, which cannot "
            f"form equally many batches of at most size={options.size}; use a larger size or fewer "
            "workers, or pass drop_last=True to omit the extra samples"
        )
    return [
        compute_batch_sizes(count, extremes, options.size, options.drop_last)
        for count in sample_counts
    ]


def divide_samples(sample_count: int, world_size: int) -> list[int]:
    """Return the number of samples of each rank."""
    return [len(Shard(rank, world_size).select_range(sample_count)) for rank in range(world_size)]


def compute_shard_sizes(
    sample_counts: Sequence[int], rank_batches: Sequence[BatchSizes], worker_count: int
) -> list[int]:
    """Return the number of samples for each worker in turn on each rank.

    Workers take turns at their rank's batches, so its batch count does not depend on their number.
    """
    shard_sizes = []
    for worker_id in range(worker_count):
        for sample_count, batches in zip(sample_counts, rank_batches, strict=True):
            size = batches.select_worker(worker_id, worker_count).total_size
            if worker_id == (batches.batch_count - 1) % worker_count:
                # The last batch is short, or is followed by the samples that `drop_last` omits.
                size += sample_count - batches.total_size
            shard_sizes.append(size)
    return shard_sizes
