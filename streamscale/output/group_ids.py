"""The group ID of each row of a Parquet row group, computed once for all of its columns."""

import threading
import weakref
from collections.abc import Iterator
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from streamscale.columnar import numbers
from streamscale.model.array_types import Codes
from streamscale.tuning import get_tuning


class RowGroupIds:
    """The `row_count` group IDs that `id_batches` yields in row order, loaded on first use.

    The IDs of a large row group are kept in a temporary file. All methods are thread-safe.
    """

    def __init__(self, row_count: int, id_batches: Iterator[Codes]) -> None:
        self.row_count = row_count
        self._id_batches = id_batches
        self._lock = threading.RLock()
        self._load_error: Exception | None = None
        self._ids: Codes | None = None
        self._spill_file: IO[bytes] | None = None
        if row_count > get_tuning().max_in_memory_group_ids:
            self._spill_file = TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._spill_file.close)

    def load_ids(self) -> None:
        """Consume `id_batches`, unless that is done. If it failed, raise its error again."""
        with self._lock:
            if self._load_error:
                raise self._load_error
            try:
                if self._spill_file:
                    self._spill_file.writelines(batch.data for batch in self._id_batches)
                elif self._ids is None:
                    self._ids = self._collect_ids()
            except Exception as error:
                self._load_error = error
                raise

    def read_ids(self, rows: range) -> Codes:
        """Return the group IDs of `rows`, which are relative to the row group."""
        with self._lock:
            self.load_ids()
            if self._ids is not None:
                return self._ids[rows.start : rows.stop]
            assert self._spill_file
            ids = numbers.allocate_array(len(rows), dtype=np.int32)
            self._spill_file.seek(ids.itemsize * rows.start)
            self._spill_file.readinto(ids.data)  # type: ignore[attr-defined]
            return ids

    def _collect_ids(self) -> Codes:
        """Concatenate `id_batches`, with only one of them in memory at a time."""
        ids = numbers.allocate_array(self.row_count, dtype=np.int32)
        stop = 0
        for batch in self._id_batches:
            ids[stop : stop + len(batch)] = batch
            stop += len(batch)
        return ids[:stop]
