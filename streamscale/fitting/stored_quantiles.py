"""The quantiles that the option `quantiles` adds to the statistics of every column."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from streamscale.accumulators.grouped_moments import flatten_group_moments
from streamscale.accumulators.quantiles import request_exact_quantiles
from streamscale.fitting.quantile_samples import Samples
from streamscale.fitting.scheduling import PassRunner, run_generators
from streamscale.model.model import Model
from streamscale.options.quantiles import format_quantile_name
from streamscale.tuning import get_tuning


def add_quantiles(model: Model, run_pass: PassRunner, samples: Mapping[str, Samples]) -> Model:
    """Return `model` with the quantiles of its columns, over all rows and for each group.

    `run_pass` must apply no arithmetic step, since the quantiles are of the original values.
    """
    probabilities = np.array(model.options.quantiles)
    budget_bytes = get_tuning().accumulator_budget_bytes // len(model.columns)
    generators = {
        index: request_exact_quantiles(
            column.moments[0], probabilities, budget_bytes, samples.get(column.name, ())
        )
        for index, column in enumerate(model.columns)
    }
    tables = run_generators(generators, run_pass, by_group=False)
    if model.groups:
        generators = {
            index: request_exact_quantiles(
                flatten_group_moments(column.moments), probabilities, budget_bytes
            )
            for index, column in enumerate(model.columns)
        }
        group_tables = run_generators(generators, run_pass, by_group=True)
        for index, table in tables.items():
            group_tables[index][: len(table)] = table
        tables = group_tables

    names = list(map(format_quantile_name, model.options.quantiles))
    columns = tuple(
        replace(column, quantiles=dict(zip(names, tables[index].T, strict=True)))
        for index, column in enumerate(model.columns)
    )
    return replace(model, columns=columns)
