"""The large samples from which exact quantiles are bracketed. They exist only during a fit."""

from collections.abc import Sequence

import numpy as np

from streamscale.kernels.blocks import Blocks
from streamscale.kernels.step_evaluator import StepEvaluator
from streamscale.model.array_types import Floats
from streamscale.model.plan import Plan
from streamscale.model.steps import Scope
from streamscale.options.fit import FitOptions
from streamscale.options.operations import RequiredStatistics

type Samples = Sequence[Floats]
"""A sorted sample of the finite values of each position of a column, or empty if there is none."""

# A larger sample narrows the brackets by its square root, so it grows with the data.
_DATASET_BYTES_PER_VALUE = 256
_MIN_TOTAL_SIZE = 1 << 16
_MAX_TOTAL_SIZE = 1 << 22
_MIN_SAMPLE_SIZE = 2048  # the brackets from a smaller one hold a large part of all values


def choose_sample_size(
    options: FitOptions, plans: Sequence[Plan], methods: Sequence[str], dataset_bytes: int
) -> int:
    """Return the sample size for each position of `plans`, or 0 if no sample would be of use."""
    needs_brackets = any(
        # A quantile curve has too many ranks to bracket.
        operation.required_statistics is RequiredStatistics.QUANTILES
        and operation.name != "quantile"
        for method in set(methods)
        for operation in options.get_pipeline(method)
    )
    if not needs_brackets and not options.quantiles:
        return 0
    total_size = dataset_bytes // _DATASET_BYTES_PER_VALUE or _MAX_TOTAL_SIZE
    total_size = min(max(total_size, _MIN_TOTAL_SIZE), _MAX_TOTAL_SIZE)
    sample_size = total_size // sum(plan.width for plan in plans)
    return sample_size if sample_size >= _MIN_SAMPLE_SIZE else 0


def transform_samples(samples: Samples, plan: Plan) -> Samples:
    """Return the samples of a column after the arithmetic steps of `plan`, if they are known."""
    if not samples or not plan.arithmetic_steps:
        return samples
    # A sample has neither the missing values nor the other values of a row.
    if plan.fills_nulls or plan.scope is not Scope.VALUE:
        return ()
    evaluator = StepEvaluator.from_plans([plan], strict=False)
    transformed_samples = []
    for position, sample in enumerate(samples):
        values = sample.copy()
        evaluator.apply(Blocks.from_matrix(values[None], 0, position))
        transformed_samples.append(np.sort(values[np.isfinite(values)]))
    return transformed_samples
