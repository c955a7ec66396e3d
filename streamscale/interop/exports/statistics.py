"""A model's statistics as a polars DataFrame."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from streamscale.accumulators import moments
from streamscale.interop.exports.linear import summarize_as_affine
from streamscale.model.model import Column, Model
from streamscale.model.plan import VECTOR

_INTEGER_FIELDS = ("group", "position", "count", "missing")


def build_statistics_table(model: Model, *, by_group: bool) -> pl.DataFrame:
    """Return one row for each column, or for each position of a vector.

    If `by_group`, return those rows for every group, preceded by the group's keys.
    """
    # Row 0 of a column's moments is for all rows, and the others are for the groups.
    moment_rows = slice(1, None) if by_group else slice(0, 1)
    column_fields = [
        _compute_fields(column, moment_rows, model.options.ddof) for column in model.columns
    ]
    arrays = {
        name: np.concatenate([fields[name] for fields in column_fields])
        for name in column_fields[0]
    }
    statistics = pl.DataFrame(arrays, nan_to_null=True)
    statistics = statistics.cast(dict.fromkeys(_INTEGER_FIELDS, pl.Int64))

    labels = pl.DataFrame(
        {
            "column": [column.name for column in model.columns],
            "method": [column.method for column in model.columns],
        }
    )
    row_counts = [len(fields["count"]) for fields in column_fields]
    column_indices = np.repeat(np.arange(len(column_fields)), row_counts)
    table = labels[column_indices].hstack(statistics.drop("group", "position"))
    if any(column.plan.shape == VECTOR for column in model.columns):
        table = table.insert_column(1, statistics["position"])

    if by_group and model.groups:
        key_names = [f"{name}_key" if name in table.columns else name for name in model.options.by]
        keys = pl.DataFrame(
            dict(zip(key_names, model.groups.columns, strict=True)),
            schema=dict.fromkeys(key_names, pl.String),
        )
        table = keys[statistics["group"]].hstack(table)
    return table


def _compute_fields(column: Column, moment_rows: slice, ddof: int) -> dict[str, NDArray[Any]]:
    """Return one flat array per field for `column.moments[moment_rows]`, with NaN for null."""
    table = column.moments[moment_rows]
    group_indices, positions = np.indices(table.shape)
    fields: dict[str, Any] = {
        "group": group_indices,
        "position": np.where(column.plan.shape == VECTOR, positions, np.nan),
    }
    has_counts = column.moments["count"].any()  # an imported scaler has none
    for name in ("count", "missing"):
        fields[name] = np.where(has_counts, table[name], np.nan)
    for name in ("min", "max", "mean"):
        fields[name] = np.where(table["count"] > 0, table[name], np.nan)
    fields["std"] = moments.compute_std(table, ddof)
    for name, values in column.quantiles.items():
        fields[name] = values.reshape(column.moments.shape)[moment_rows]

    affine = summarize_as_affine(column.plan, column.moments.size)
    if affine:
        fields["offset"] = affine.offset.reshape(column.moments.shape)[moment_rows]
        fields["scale"] = affine.scale.reshape(column.moments.shape)[moment_rows]
    else:
        fields["offset"] = fields["scale"] = np.full(table.shape, np.nan)
    return {name: values.reshape(-1) for name, values in fields.items()}
