"""Builds terms that find a value's fractional position among the knots of a quantile curve."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.interop.exports.expressions import Term, Value, select_where, sort_topologically
from streamscale.model.array_types import Floats, Ints
from streamscale.model.steps import QuantileCurve

# Operators whose last bits may differ from the kernels'. "inexact" marks such a result that was
# computed outside the term.
_INEXACT_OPERATORS = ("log", "exp", "sqrt", "max", "greater", "inexact")
_MAX_CASE_BRANCHES = 8  # of each CASE in SQL; SQLite cannot parse deep nesting

type Gather = Callable[[Floats, Term], Term]
"""Takes a table and an index, and returns the term for that entry."""


@fast_dataclass
class KnotTable:
    """The knots of a curve. A position counts from 0, and is fractional between two knots."""

    values: Floats
    """A row for each `stat_index`. A row with fewer knots repeats its last."""
    has_tolerance: bool
    """The rank jumps at tied knots, so a value that misses them by rounding must count as equal."""
    magnitudes: Floats
    """For each row, the `magnitude` of the term whose rank is computed."""

    @classmethod
    def from_curve(cls, curve: QuantileCurve, x: Term) -> KnotTable:
        """Return the table for applying `curve` to `x`."""
        is_inexact = any(term.operator in _INEXACT_OPERATORS for term in sort_topologically([x]))
        magnitudes = np.resize(x.magnitude, len(curve.knots))
        return cls(np.fmax.accumulate(curve.knots, axis=1), is_inexact, magnitudes)

    def select_rows(self, rows: slice) -> KnotTable:
        return KnotTable(self.values[rows], self.has_tolerance, self.magnitudes[rows])

    @property
    def row_starts(self) -> Floats:
        """The index of each row's first knot in the flat table."""
        return np.arange(0.0, self.values.size, self.values.shape[1])

    @cached_property
    def lower_edges(self) -> Floats:
        """The least value that counts as equal to each knot."""
        return self.values - self._tolerances

    @cached_property
    def upper_edges(self) -> Floats:
        """The greatest value that counts as equal to each knot."""
        return self.values + self._tolerances

    def build_binary_search(self, x: Term, row_start: Term, gather: Gather) -> Term:
        """Return the position of `x` in the row that begins at `row_start` of the flat table."""
        lower_edges = self.lower_edges.reshape(-1)
        index = row_start
        remaining_count = self.values.shape[1]
        while remaining_count > 1:
            half_count = remaining_count // 2
            middle = index + float(half_count)
            index = select_where(gather(lower_edges, middle) <= x, middle, index)
            remaining_count -= half_count
        return self.interpolate_position(x, index, row_start, gather)

    def interpolate_position(
        self, x: Term, index: Term, row_start: Term | float, gather: Gather
    ) -> Term:
        """Return the position of `x`, given the flat `index` of the last lower edge up to it."""
        knot = gather(self.values.reshape(-1), index)
        gap = gather(np.where(self._gaps > 0, self._gaps, 1.0).reshape(-1), index)
        upper_edge = gather(self.upper_edges.reshape(-1), index)
        tie_position = gather(self._tie_positions.reshape(-1), index)
        return select_where(x <= upper_edge, tie_position, index - row_start + (x - knot) / gap)

    def build_comparison_tree(self, x: Term, row: int) -> Term:
        """Return the position of `x` in `row`, for an engine that cannot index into a table."""
        knots = self.values[row].tolist()
        upper_edges = self.upper_edges[row].tolist()
        tie_positions = self._tie_positions[row].tolist()
        segment_starts = np.flatnonzero(np.diff(knots)).tolist()
        if not segment_starts:
            return x  # all knots are equal, so no value lies between them

        segments = []
        for left in segment_starts:
            position = (x - knots[left]) / (knots[left + 1] - knots[left]) + float(left)
            if tie_positions[left] != left:
                position = select_where(x <= upper_edges[left], tie_positions[left], position)
            segments.append(position)
        return select_by_threshold(x, self.lower_edges[row, segment_starts].tolist(), segments)

    def interpolate_value(self, position: Term, row_start: Value, gather: Gather) -> Term:
        """Return the value at `position` in the row that begins at `row_start`."""
        left = Term("floor", position)
        index = left + row_start
        gap = gather(self._gaps.reshape(-1), index)
        return (position - left) * gap + gather(self.values.reshape(-1), index)

    def build_interpolation_tree(self, position: Term, row: int) -> Term:
        """Return the value at `position` in `row`, for an engine that cannot index into a table."""
        knots = self.values[row].tolist()
        gaps = self._gaps[row].tolist()
        # A run of equal knots is one segment.
        starts = [left for left in range(len(knots)) if left == 0 or gaps[left] or gaps[left - 1]]
        segments = [(position - float(left)) * gaps[left] + knots[left] for left in starts]
        return select_by_threshold(position, list(map(float, starts)), segments)

    @cached_property
    def _gaps(self) -> Floats:
        """The distance from each knot to the next, and 0 for the last."""
        return np.diff(self.values, append=self.values[:, -1:])

    @cached_property
    def _tie_bounds(self) -> tuple[Ints, Ints]:
        """For each knot, the indices of the first and the last knot that equal it."""
        starts = [np.searchsorted(row, row, "left") for row in self.values]
        stops = [np.searchsorted(row, row, "right") for row in self.values]
        return np.array(starts), np.array(stops) - 1

    @property
    def _tie_positions(self) -> Floats:
        """For each knot, the middle position of the knots that equal it."""
        first_indices, last_indices = self._tie_bounds
        return (first_indices + last_indices) / 2

    @cached_property
    def _tolerances(self) -> Floats | float:
        """For each tied knot, the distance within which a value counts as equal to it."""
        if not self.has_tolerance:
            return 0.0
        first_indices, last_indices = self._tie_bounds
        gaps = np.diff(self.values, prepend=-np.inf, append=np.inf)
        gap_below = np.take_along_axis(gaps, first_indices, 1)
        gap_above = np.take_along_axis(gaps, last_indices + 1, 1)
        rounding_error = 1e-12 * np.abs(self.values).max(axis=1, keepdims=True)
        rounding_error += 2e-14 * self.magnitudes[:, None]  # a constant column's knots are all 0
        tolerances = np.minimum(rounding_error, np.minimum(gap_below, gap_above) / 1000)
        return np.where(first_indices < last_indices, tolerances, 0.0)


def select_by_threshold(x: Term, thresholds: Sequence[float], choices: Sequence[Term]) -> Term:
    """Return the last of `choices` whose threshold is not above `x`, or else the first."""
    if len(choices) == 1:
        return choices[0]
    branch_size = math.ceil(len(choices) / _MAX_CASE_BRANCHES)
    branches = [slice(start, start + branch_size) for start in range(0, len(choices), branch_size)]
    last_branch = branches.pop()
    tree = select_by_threshold(x, thresholds[last_branch], choices[last_branch])
    for branch in reversed(branches):
        subtree = select_by_threshold(x, thresholds[branch], choices[branch])
        tree = select_where(x < thresholds[branch.stop], subtree, tree)
    return tree
