"""The position within an epoch, which a checkpoint stores so that the epoch can be resumed.

An epoch is resumed by repeating it up to that position. A checksum of the batches so far then
shows that the same rows came in the same order.
"""

import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from streamscale.dataloader import BatchLoader
from streamscale.errors import DataError, OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.digests import compute_digest

_CHECKSUM_VALUES_PER_BATCH = 256
_STORED_KEYS = ("scaler", "options", "data", "epoch", "worker", "batch_count", "checksum")


@fast_dataclass(frozen=False)
class EpochPosition:
    epoch: int
    worker: tuple[int, ...]
    """The rank, the world size, the worker's ID and the worker count, which is 0 without any."""
    batch_count: int = 0
    checksum: int = 0

    def _track_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield `batches`, and advance this position past each."""
        for batch in batches:
            features = batch[0] if isinstance(batch, tuple) else batch
            step = features.size // _CHECKSUM_VALUES_PER_BATCH | 1
            self.checksum = zlib.crc32(features.reshape(-1)[::step].tobytes(), self.checksum)
            self.batch_count += 1
            yield batch

    def iter_remaining_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Discard the `batches` before this position, and advance it past each of the others."""
        repeated = EpochPosition(self.epoch, self.worker)
        for _ in islice(repeated._track_batches(batches), self.batch_count):
            pass
        if repeated != self:
            raise DataError(
                f"the first {self.batch_count:,} batches differ from those that the loaded state "
                "counted, so the data or the order of its rows has changed; start a new epoch"
            )
        yield from self._track_batches(batches)

    def to_state(self, digests: Mapping[str, str]) -> dict[str, Any]:
        """Return a dict of strings and integers. `digests` are from `compute_loader_digests`."""
        return {
            **digests,
            "epoch": self.epoch,
            "worker": list(self.worker),
            "batch_count": self.batch_count,
            "checksum": self.checksum,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], digests: Mapping[str, str]) -> EpochPosition:
        """Parse a result of `to_state`. Raise if its digests differ from `digests`."""
        if not isinstance(state, Mapping) or not all(key in state for key in _STORED_KEYS):
            raise OptionError("state_dict must be a dict that Batches.state_dict() returned")
        if state["scaler"] != digests["scaler"]:
            raise OptionError("state_dict was saved with another scaler; start a new epoch")
        if state["options"] != digests["options"]:
            raise OptionError(
                "state_dict was saved with other options, such as size, seed or where; pass the "
                "same options to Batches, or start a new epoch"
            )
        if state["data"] != digests["data"]:
            raise DataError("state_dict was saved with other data; start a new epoch")
        return cls(state["epoch"], tuple(state["worker"]), state["batch_count"], state["checksum"])


def compute_loader_digests(loader: BatchLoader) -> dict[str, str]:
    """Return digests of all that decides the batches, except paths, so that files may be moved."""
    options = [vars(loader.batch_options), vars(loader.transform_options)]
    files = [[source.tail_digest, dict(source.partitions)] for source in loader.sources]
    return {
        "scaler": loader.model_identity,
        "options": compute_digest(options),
        "data": compute_digest([files, loader.reader.count_samples()]),
    }
