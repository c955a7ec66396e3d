"""Converts the statistics of new data to findings: changes that are both large and significant."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from streamscale.accumulators.moments import compute_std, count_all_values
from streamscale.accumulators.sketches import MEAN
from streamscale.diagnostics.comparison_data import ABSENT, ComparisonData
from streamscale.diagnostics.drift import groups, significance
from streamscale.diagnostics.drift.accumulator import DriftAccumulator, ObservedStatistics
from streamscale.diagnostics.drift.measures import ColumnComparison, Metric, compute_mix_change
from streamscale.diagnostics.drift.results import ColumnDrift, Drift, Finding, GroupDrift
from streamscale.diagnostics.drift.shapes import find_seasonal_changes, measure_shape_change
from streamscale.messages import format_count
from streamscale.model.array_types import Floats, Ints
from streamscale.model.groups import GLOBAL_GROUP_ID
from streamscale.model.model import Column, Model
from streamscale.model.plan import RAGGED, VECTOR
from streamscale.options.drift import DriftThresholds

_MESSAGE_TEMPLATES = {
    "outside": "{:.2%} of values are outside the training range",
    "shift": "the mean moved by {:+.3g} standard deviations",
    "spread": "the spread is {:.3g} times that in training",
    "missing": "the share of missing values changed by {:+.2%}",
    "infinite": "the share of infinite values changed by {:+.2%}",
}

type Mask = NDArray[np.bool_]


def detect_drift(
    model: Model,
    data: ComparisonData,
    accumulator: DriftAccumulator | None,
    thresholds: DriftThresholds,
) -> Drift:
    """Return the result of a check. `accumulator` is None if `data` has no readable column."""
    findings = [
        _describe_unreadable_column(model, name, reason)
        for name, reason in data.unreadable_reasons.items()
    ]
    column_drifts = {column.name: ColumnDrift() for column in data.selected_columns}
    if accumulator is None:
        return Drift(0, tuple(findings), column_drifts, None)
    if not accumulator.row_count:
        message = "there are no rows"
        if data.rules.where is not None:
            message += " that match where"
        return Drift(0, (*findings, Finding("empty", None, message)), column_drifts, None)

    # A metric that cannot be measured is NaN, which exceeds no threshold.
    with np.errstate(all="ignore"):
        detector = DriftDetector(model, data, accumulator, thresholds)
        for column_index, column in enumerate(data.readable_columns):
            column_drifts[column.name], column_findings = detector.check_column(column_index)
            findings += column_findings
        group_drift, group_findings = detector.check_groups()
    return Drift(accumulator.row_count, (*findings, *group_findings), column_drifts, group_drift)


def _describe_unreadable_column(model: Model, name: str, reason: str) -> Finding:
    """Return the finding for an entry of `ComparisonData.unreadable_reasons`."""
    consequence = ""
    if name in model.options.by:
        consequence += ", so all rows were compared as one group"
    if name == model.options.weights:
        consequence += (
            ", so means and spreads were not judged; give unweighted to count each row once"
        )
    if reason == ABSENT:
        return Finding("absent", name, f"the data lacks it{consequence}")
    return Finding("type", name, f"it is now {reason}{consequence}")


class DriftDetector:
    """Compares a nonempty `accumulator` with `model`. A category is a value of `Finding.kind`."""

    def __init__(
        self,
        model: Model,
        data: ComparisonData,
        accumulator: DriftAccumulator,
        thresholds: DriftThresholds,
    ) -> None:
        self._model = model
        self._data = data
        self._accumulator = accumulator
        self._thresholds = thresholds
        self._threshold_by_category = {
            "outside": thresholds.max_outside,
            "shift": thresholds.max_shift,
            "spread": thresholds.max_spread,
            "missing": thresholds.max_missing,
            "infinite": thresholds.max_missing,
        }
        self._ignored_categories = set()
        if model.options.weights in data.unreadable_reasons:
            self._ignored_categories |= {"shift", "spread"}
        if model.options.on_inf == "error":
            self._ignored_categories.add("infinite")  # a single infinity is then a finding

        # Row counts by group ID, taken from the first position of the first column.
        self._old_row_counts = count_all_values(data.readable_columns[0].moments[:, 0])
        self._new_row_counts = count_all_values(self._get_observed(0).moments[:, 0])
        self._present_group_ids: Ints = np.array([GLOBAL_GROUP_ID])
        if data.training_groups:
            self._present_group_ids = np.flatnonzero(self._new_row_counts[1:]) + 1
        if accumulator.sampler:
            self._samples = accumulator.sampler.get_sorted_samples()
            self._file_ranges = accumulator.sampler.compute_file_ranges()

    def check_column(self, column_index: int) -> tuple[ColumnDrift, list[Finding]]:
        """Return the metrics and the findings of `readable_columns[column_index]`."""
        observed = self._get_observed(column_index)
        values: dict[str, float] = {}
        findings: list[Finding] = []
        if len(self._present_group_ids):
            values, findings = self._compare_column(column_index, observed)

        infinite_count = int(observed.moments["infinite"].sum())
        if infinite_count and self._model.options.on_inf == "error":
            name = self._data.readable_columns[column_index].name
            count_text = format_count(infinite_count, "infinite value")
            message = f"it holds {count_text}; training had none"
            findings.append(Finding("infinite", name, message, infinite_count))
        column_drift = ColumnDrift(
            count=int(observed.moments["count"].sum()),
            missing=int(observed.moments["missing"].sum()),
            infinite=infinite_count,
            outside=values.get("outside"),
            shift=values.get("shift"),
            spread=values.get("spread"),
            missing_change=values.get("missing"),
            shape=values.get("shape"),
        )
        return column_drift, findings

    def check_groups(self) -> tuple[GroupDrift | None, list[Finding]]:
        """Return a summary of the groups, if rows are grouped, and any finding of unseen ones."""
        unseen_groups = self._accumulator.unseen_groups
        if unseen_groups is None:
            return None, []
        key_names = self._model.options.by
        summary = groups.summarize_groups(
            self._old_row_counts, self._new_row_counts, unseen_groups, key_names
        )
        if not summary.unseen:
            return summary, []

        new_row_count = self._accumulator.row_count
        unseen_fraction = summary.unseen_rows / new_row_count
        finding = groups.describe_unseen_groups(unseen_groups, unseen_fraction, key_names)
        if self._model.options.on_unseen == "error":
            message = f"{finding.message}; a transform would stop there"
            return summary, [replace(finding, message=message)]
        neg_log_p_value = groups.compare_unseen_fraction(
            unseen_fraction, self._old_row_counts[1:], self._model.row_count, new_row_count
        )
        is_large = unseen_fraction > self._thresholds.max_unseen
        if is_large and self._is_significant(neg_log_p_value).all():
            return summary, [finding]
        return summary, []

    def _compare_column(
        self, column_index: int, observed: ObservedStatistics
    ) -> tuple[dict[str, float], list[Finding]]:
        """Return the value of each measurable category at its worst position, and the findings."""
        column = self._data.readable_columns[column_index]
        list_counts = None
        if column.plan.shape == RAGGED:
            list_counts = (self._model.row_count, self._accumulator.row_count)
        comparison = ColumnComparison(
            self._data.get_training_moments(column)[self._present_group_ids],
            observed.select_groups(self._present_group_ids),
            list_counts,
        )
        seasonal_masks = self._find_seasonal_positions(column_index, comparison)

        values = {}
        findings = []
        for category, metric in comparison.compute_metrics().items():
            magnitudes = _compute_magnitudes(category, metric.combined)
            worst_value = float(metric.combined[np.nan_to_num(magnitudes, nan=-1).argmax()])
            if not math.isnan(worst_value):
                values[category] = worst_value
            if category not in self._ignored_categories:
                is_seasonal = seasonal_masks.get(category, np.False_)
                findings += self._check_metric(column, category, metric, is_seasonal)

        if self._accumulator.sampler and observed.moments["count"].any():
            values["shape"], shape_finding = self._check_shape(
                column_index, observed, comparison, seasonal_masks["shape"]
            )
            # A change of range, mean or spread implies a change of shape.
            is_implied = any(finding.kind in ("outside", "shift", "spread") for finding in findings)
            if shape_finding and not is_implied:
                findings.append(shape_finding)
        return values, findings

    def _find_seasonal_positions(
        self, column_index: int, comparison: ColumnComparison
    ) -> dict[str, Mask]:
        """For each category, mark the positions where the training files varied just as much."""
        column = self._data.readable_columns[column_index]
        sampler = self._accumulator.sampler
        if not sampler or column.sketch is None:
            return {}
        new_ranges = self._file_ranges.select(sampler.get_column_slice(column_index))
        masks = find_seasonal_changes(column.sketch, compute_std(column.moments[0], 0), new_ranges)
        if self._data.training_groups:
            # Seasonality explains one group's shift only up to the range of the per-file means.
            shifts = abs(significance.compute_mean_difference(comparison.old, comparison.new))
            standard_errors = compute_std(comparison.old, 0) / np.sqrt(comparison.new["count"])
            mean_range = column.sketch["file_high"][:, MEAN] - column.sketch["file_low"][:, MEAN]
            masks["shift"] &= ~(shifts > mean_range + 8 * standard_errors).any(axis=0)
        return masks

    def _check_metric(
        self, column: Column, category: str, metric: Metric, is_seasonal: Mask | np.bool_
    ) -> list[Finding]:
        """Return at most one finding for all groups combined, and one for the worst group."""
        # Each case has values, their negative log p-values, and the groups that its rows stand for.
        results = metric.neg_log_p_values
        cases = [(metric.per_group, results.per_group, self._data.training_groups)]
        if len(self._present_group_ids) > 1:
            cases.insert(0, (metric.combined[None], results.combined[None], None))

        findings = []
        for values, neg_log_p_values, row_groups in cases:
            magnitudes = _compute_magnitudes(category, values)
            is_large = magnitudes > self._threshold_by_category[category]
            is_drifted = is_large & self._is_significant(neg_log_p_values) & ~is_seasonal
            if not is_drifted.any():
                continue
            worst_index = int(np.where(is_drifted, magnitudes, -1).argmax())
            row, position = divmod(worst_index, values.shape[1])
            value = float(values[row, position])
            message = _MESSAGE_TEMPLATES[category].format(value)
            finding = Finding(category, column.name, message, value)
            finding = _add_position(finding, column, position, is_drifted.any(axis=0))
            if row_groups:
                finding = self._add_group(finding, row, is_drifted.any(axis=1))
            findings.append(finding)
        return findings

    def _add_group(self, finding: Finding, row: int, is_group_drifted: Mask) -> Finding:
        """Return `finding` attributed to the group `_present_group_ids[row]`."""
        training_groups = self._data.training_groups
        assert training_groups is not None
        key_names = self._model.options.by
        group_index = int(self._present_group_ids[row]) - 1
        description = training_groups.describe_group(group_index, key_names)
        suffix = _format_worst_suffix(is_group_drifted, "group")
        return replace(
            finding,
            message=f"{finding.message} in {description}{suffix}",
            group=groups.get_group_key(training_groups, group_index, key_names),
        )

    def _check_shape(
        self,
        column_index: int,
        observed: ObservedStatistics,
        comparison: ColumnComparison,
        is_seasonal: Mask,
    ) -> tuple[float, Finding | None]:
        """Return the largest distance of a position's sample from its sketch, and any finding."""
        column = self._data.readable_columns[column_index]
        sampler = self._accumulator.sampler
        assert sampler is not None
        assert column.sketch is not None
        # Sketches and samples pool all groups, so a changed mix explains part of a distance.
        mix_changes = np.zeros(column.plan.width)
        if self._data.training_groups:
            mix_changes = compute_mix_change(column.moments["count"], observed.moments["count"])
        samples = self._samples[sampler.get_column_slice(column_index)]
        changes = []
        for sketch, sample, mix_change in zip(column.sketch, samples, mix_changes, strict=True):
            sizes = comparison.get_sample_sizes(sketch["sample_size"], len(sample))
            changes.append(measure_shape_change(sketch, sample, sizes, mix_change))

        threshold = self._thresholds.shape_threshold
        distances = np.array([change.distance for change in changes])
        is_large = distances > threshold
        if threshold < 1:  # a threshold of 1 disables findings of this category
            is_large |= np.array([change.is_constant for change in changes])
        neg_log_p_values = np.array([change.neg_log_p_value for change in changes])
        is_drifted = is_large & self._is_significant(neg_log_p_values) & ~is_seasonal
        if not is_drifted.any():
            return float(distances.max()), None
        position = int(np.where(is_drifted, distances, -1).argmax())
        worst_change = changes[position]
        finding = Finding("shape", column.name, worst_change.message, worst_change.distance)
        return float(distances.max()), _add_position(finding, column, position, is_drifted)

    def _get_observed(self, column_index: int) -> ObservedStatistics:
        width = self._data.readable_columns[column_index].plan.width
        return self._accumulator.get_column_statistics(column_index, width)

    def _is_significant(self, neg_log_p_values: Floats) -> Mask:
        return significance.is_significant(
            neg_log_p_values, self._thresholds.significance, len(self._data.readable_columns)
        )


def _compute_magnitudes(category: str, values: Floats) -> Floats:
    """Return the size of each change regardless of its direction, to compare with a threshold."""
    if category == "spread":
        return np.maximum(values, 1 / values)
    return abs(values)


def _add_position(
    finding: Finding, column: Column, position: int, is_position_drifted: Mask
) -> Finding:
    """Return `finding` attributed to `position`, if `column` is a vector."""
    if column.plan.shape != VECTOR:
        return finding
    suffix = _format_worst_suffix(is_position_drifted, "position")
    message = f"{finding.message} at position {position}{suffix}"
    return replace(finding, message=message, position=position)


def _format_worst_suffix(is_drifted: Mask, noun: str) -> str:
    """Return text such as " (the worst of 3 groups)", or "" if only one has drifted."""
    count = int(is_drifted.sum())
    return f" (the worst of {format_count(count, noun)})" if count > 1 else ""
