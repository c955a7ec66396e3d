"""Drift detection: one pass compares new data with the training statistics."""

from typing import Any

from streamscale.diagnostics.comparison_data import open_comparison_data
from streamscale.diagnostics.drift.accumulator import accumulate_drift_statistics
from streamscale.diagnostics.drift.detector import detect_drift
from streamscale.diagnostics.drift.results import ColumnDrift, Drift, Finding, GroupDrift
from streamscale.errors import OptionError
from streamscale.messages import format_option
from streamscale.model.model import Model
from streamscale.options.drift import DriftThresholds
from streamscale.options.fields import parse_options
from streamscale.options.read import ReadOptions

__all__ = ["ColumnDrift", "Drift", "Finding", "GroupDrift", "check_drift"]


def check_drift(
    model: Model,
    source: Any,
    *,
    columns: Any = None,
    where: Any = None,
    unweighted: bool = False,
    **options: Any,
) -> Drift:
    """Compare `source` with the training data. `Scaler.check` documents the arguments."""
    thresholds, read_options = parse_options(options, DriftThresholds, ReadOptions)
    if unweighted and not model.options.weights:
        raise OptionError(
            f"{format_option('unweighted', True)} requires a scaler that was fitted with weights"
        )
    weights = None if unweighted else model.options.weights
    # A sketch counts each row once, so it does not describe a weighted training population.
    compares_shapes = model.columns[0].sketch is not None and not unweighted
    accumulator = None
    with open_comparison_data(
        model, source, read_options, columns=columns, where=where, weights=weights
    ) as data:
        if data.readable_columns:
            accumulator = accumulate_drift_statistics(data, with_sample=compares_shapes)
    return detect_drift(model, data, accumulator, thresholds)
