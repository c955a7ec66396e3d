"""Composes the linear steps of a plan into one affine step."""

from collections.abc import Iterable

import numpy as np

from streamscale.model.plan import Plan
from streamscale.model.steps import Affine, Fill, ScaleToRange, Step


def is_linear(step: Step) -> bool:
    return isinstance(step, Affine | ScaleToRange)


def compose_linear_steps(steps: Iterable[Step], stat_count: int) -> Affine:
    """Return one step, with `stat_count` entries, that equals the linear ones among `steps`."""
    offset = np.zeros(stat_count)
    scale = np.ones(stat_count)
    for step in steps:
        if isinstance(step, Affine):
            offset = offset + np.resize(step.offset, stat_count) * scale
            scale = scale * np.resize(step.scale, stat_count)
        elif isinstance(step, ScaleToRange):
            scale = scale / np.resize(step.high - step.low, stat_count)
            offset = offset - np.resize(step.low, stat_count) * scale
    return Affine(offset, scale)


def summarize_as_affine(plan: Plan, stat_count: int) -> Affine | None:
    """Return the offset and scale to report for `plan`, or None if it has no affine step.

    That is the whole plan if it is linear apart from fills, and otherwise its linear steps from
    the last affine one on.
    """
    steps = [step for step in plan.arithmetic_steps if not isinstance(step, Fill)]
    if all(map(is_linear, steps)):
        return compose_linear_steps(steps, stat_count)
    last_affine = plan.find_step(Affine)
    if last_affine is None:
        return None
    return compose_linear_steps(steps[steps.index(last_affine) :], stat_count)
