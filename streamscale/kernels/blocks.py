"""`Blocks`: the one format in which every source passes numbers to the kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from streamscale.jit.compiler import subroutine
from streamscale.model.array_types import Floats, Ints, Records

# The values of a run's `kind`, which says what its entries of `Blocks.weights` mean.
SINGLE = 0  # there are no weights: each value occurs once
REPEATED = 1  # repeat counts, such as those of a dictionary's entries
WEIGHTED = 2  # sample weights

# A run is a slice of `Blocks.values` whose values share one set of statistics.
RUN = np.dtype(
    [
        ("start", np.int64),
        ("stop", np.int64),
        ("column", np.int64),  # the index of its column among the plans
        ("slot", np.int64),  # the index of its statistics: group_id * positions + position
        ("kind", np.int64),  # SINGLE, REPEATED or WEIGHTED
        ("nulls", np.int64),  # the number of missing values that the slice does not hold as NaN
    ]
)

NO_WEIGHTS: Floats = np.empty(0)


@dataclass(frozen=True, slots=True)
class Blocks:
    """The values of any number of columns, so that one kernel call serves many pages."""

    values: Floats
    """They may be float32 for a scan that `accepts_moments`, or if a transformer allows it."""
    runs: Records
    """Records of the dtype `RUN`."""
    weights: Floats
    """One for each value, or `NO_WEIGHTS` if every run is `SINGLE`."""
    row_indices: Ints | None = field(default=None, kw_only=True)
    """The row of each value, if runs omit some rows, as those of a sparse matrix do."""

    @classmethod
    def from_matrix(
        cls, matrix: Floats, column_index: int | Ints = 0, stat_index: int | Ints = 0
    ) -> Blocks:
        """Return a view of the C-ordered `matrix`, with a run for each of its rows.

        `column_index` and `stat_index` apply to all runs, or are arrays with an entry per run.
        """
        run_count, run_length = matrix.shape
        runs = np.zeros(run_count, RUN)
        runs["start"] = np.arange(run_count) * run_length
        runs["stop"] = runs["start"] + run_length
        runs["column"] = column_index
        runs["slot"] = stat_index
        return cls(matrix.reshape(-1), runs, NO_WEIGHTS)

    @classmethod
    def concatenate_blocks(cls, parts: Sequence[Blocks]) -> Blocks:
        """Return a copy of all values and runs of `parts`, in order."""
        runs = np.concatenate([part.runs for part in parts])
        value_counts = np.array([len(part.values) for part in parts])
        part_offsets = np.cumsum(value_counts) - value_counts
        run_offsets = np.repeat(part_offsets, [len(part.runs) for part in parts])
        runs["start"] += run_offsets
        runs["stop"] += run_offsets
        weights = NO_WEIGHTS
        if any(len(part.weights) for part in parts):
            weights = np.concatenate([np.resize(part.weights, len(part.values)) for part in parts])
        return cls(np.concatenate([part.values for part in parts]), runs, weights)

    def expand_nulls(self) -> tuple[Blocks, ...]:
        """Return equivalent blocks with each null count as a repeated NaN, for a step to fill."""
        null_runs = self.runs[self.runs["nulls"] > 0]
        if not len(null_runs):
            return (self,)
        repeat_counts = null_runs["nulls"].astype(np.float64)
        null_runs["start"] = np.arange(len(null_runs))
        null_runs["stop"] = null_runs["start"] + 1
        null_runs["kind"] = REPEATED
        null_runs["nulls"] = 0
        null_blocks = Blocks(np.full(len(null_runs), np.nan), null_runs, repeat_counts)

        value_runs = self.runs.copy()
        value_runs["nulls"] = 0
        return replace(self, runs=value_runs), null_blocks

    def split_by_column(self) -> Iterator[tuple[int, Blocks]]:
        """Yield each column index with its consecutive runs, which are relabeled as column 0."""
        column_indices = self.runs["column"].copy()
        column_changes = np.flatnonzero(column_indices[1:] != column_indices[:-1]) + 1
        runs = self.runs.copy()
        runs["column"] = 0
        for start, stop in pairwise([0, *column_changes.tolist(), len(runs)]):
            if stop > start:
                yield int(column_indices[start]), replace(self, runs=runs[start:stop])


@dataclass(frozen=True, slots=True)
class MomentBlocks(Blocks):
    """Runs with moments instead of values, from a source for which moments are much cheaper."""

    moments: Records
    """One record for each run."""


@dataclass(frozen=True, slots=True)
class InterleavedBlocks(Blocks):
    """A row-major matrix, with a run for each of its columns: run `i` is `values[i::len(runs)]`.

    Moments and samples are taken from it directly, which saves a transposition.
    """

    @classmethod
    def from_rows(cls, matrix: Floats, column_index: int | Ints, stat_index: Ints) -> Blocks:
        """Return a read-only view of the C-ordered `matrix`, which may be float32.

        `column_index` and `stat_index` are as for `from_matrix`.
        """
        values = matrix.reshape(-1)
        values.flags.writeable = False
        runs = np.zeros(matrix.shape[1], RUN)
        runs["start"] = np.arange(len(runs))
        runs["stop"] = len(values)
        runs["column"] = column_index
        runs["slot"] = stat_index
        blocks_type = cls if len(runs) > 1 else Blocks
        return blocks_type(values, runs, NO_WEIGHTS)


@subroutine
def select_run_values(values: Floats, run: Any, parameter_offsets: Ints) -> tuple[Floats, int]:
    """Return the values of `run`, and the row of a step's parameter table that applies to them.

    Column `c` has the rows from `parameter_offsets[c]` to `parameter_offsets[c + 1]`: one for
    each set of statistics, one for each vector position, or one in all. If it has none, the step
    does not apply to it, and no values are returned.
    """
    first_row = parameter_offsets[run.column]
    row_count = parameter_offsets[run.column + 1] - first_row
    if row_count <= 1:
        stop = run.stop if row_count else run.start
        return values[run.start : stop], first_row * row_count
    # The comparison saves a division in the common case.
    row = run.slot if run.slot < row_count else run.slot % row_count
    return values[run.start : run.stop], first_row + row
