"""What the exports for tensors share: they scale all columns with the same steps at once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.interop.exports.expressions import Term
from streamscale.interop.exports.knots import Gather, KnotTable
from streamscale.interop.exports.lookup import ParameterLookup
from streamscale.interop.exports.scope import concatenate_steps, get_step_signature
from streamscale.messages import format_names
from streamscale.model.array_types import Floats, Ints
from streamscale.model.plan import Plan, build_sentinel_table
from streamscale.model.steps import Steps


@fast_dataclass(eq=False)
class MatrixPart:
    """The columns of a matrix that have the same types of step, and the same norm group."""

    plans: list[Plan]
    indices: list[int]
    """The index along the matrix's feature axis of each position of each plan."""

    @cached_property
    def plan_by_position(self) -> list[Plan]:
        return [plan for plan in self.plans for _ in range(plan.width)]

    @cached_property
    def steps(self) -> Steps:
        """The steps of one vector column that has all positions of `plans`."""
        steps_by_column = [plan.arithmetic_steps for plan in self.plans]
        return concatenate_steps(steps_by_column, [plan.width for plan in self.plans])

    def build_sentinel_rows(self, input_dtype: str) -> Floats:
        """Return rows with a sentinel or NaN for each position, as `input_dtype` stores them."""
        sentinels = [plan.list_stored_sentinels(input_dtype) for plan in self.plan_by_position]
        return build_sentinel_table(sentinels).T

    def build_lookup(
        self, select_entry: Callable[[Floats], Term], gather: Gather, *, folds_constants: bool
    ) -> ParameterLookup:
        """Return the lookup of a target that can index into a table with `gather`."""

        def locate_among_knots(x: Term, knots: KnotTable) -> Term:
            return knots.build_binary_search(x, select_entry(knots.row_starts), gather)

        def interpolate_knots(position: Term, knots: KnotTable) -> Term:
            return knots.interpolate_value(position, select_entry(knots.row_starts), gather)

        description = format_names([plan.name for plan in self.plans])
        return ParameterLookup(
            description, select_entry, locate_among_knots, interpolate_knots, folds_constants
        )


def partition_matrix(plans: Sequence[Plan]) -> list[MatrixPart]:
    """Divide a matrix that holds the positions of `plans` side by side."""
    part_by_signature: dict[object, MatrixPart] = defaultdict(lambda: MatrixPart([], []))
    start = 0
    for plan in plans:
        part = part_by_signature[plan.norm_group, get_step_signature(plan.arithmetic_steps)]
        part.plans.append(plan)
        part.indices.extend(range(start, start + plan.width))
        start += plan.width
    return list(part_by_signature.values())


def compute_original_order(parts: Sequence[MatrixPart]) -> Ints:
    """Return the indices that restore the order of the matrix from its concatenated `parts`."""
    return np.argsort(np.concatenate([part.indices for part in parts]))
