"""The bounds that streamscale's measurements should stay within."""

from collections.abc import Callable
from dataclasses import dataclass

from bench.competitors import STREAMSCALE_NAME
from bench.results import Result

MEGABYTE = 1_000_000
METRIC_LABELS = {"seconds": "time", "output_bytes": "size"}

type Condition = Callable[[float], bool]


@dataclass(frozen=True)
class Outcome:
    is_met: bool
    value_text: str

    @property
    def symbol(self) -> str:
        return "✓" if self.is_met else "✗"


@dataclass(frozen=True)
class Target:
    description: str
    extract_values: Callable[[Result], list[float]]
    condition: Condition
    """Must hold for every extracted value."""
    value_format: str
    reference_name: str | None = None
    """The competitor that it compares with, if that is not the fastest peer."""
    quantity: str = ""
    """What it measures, without the bound, if its values are published."""

    def evaluate_result(self, result: Result) -> Outcome:
        try:
            values = self.extract_values(result)
        except KeyError, TypeError:  # a competitor failed
            return Outcome(False, "not measured")
        value_text = " / ".join(map(self.value_format.format, values))
        return Outcome(all(map(self.condition, values)), value_text)


def require_speedup(min_speedup: float, reference_name: str | None = None) -> Target:
    return Target(
        f"{min_speedup:g}× {reference_name or ''}".strip(),
        lambda result: [1 / result.compute_ratio("seconds", reference_name)],
        lambda speedup: speedup >= min_speedup,
        "{:.2f}×",
        reference_name,
    )


def require_speedup_or_floor(min_speedup: float, max_floor_ratio: float) -> Target:
    """Return a target that is met by a speedup over the fastest peer, or a time near the floor."""

    def extract_margin(result: Result) -> list[float]:
        floor_ratio = result.measurements[STREAMSCALE_NAME].seconds / result.floor_seconds
        return [max(result.speedup / min_speedup, max_floor_ratio / floor_ratio)]

    return Target(
        f"{min_speedup:g}×, or time ≤ {max_floor_ratio:g}× the floor",
        extract_margin,
        lambda margin: margin >= 1,
        "{:.0%} of the required speed",
    )


def limit_ratio(metric: str, max_ratio: float, reference_name: str) -> Target:
    return Target(
        f"{METRIC_LABELS[metric]} ≤ {max_ratio:g}× {reference_name}",
        lambda result: [result.compute_ratio(metric, reference_name)],
        lambda ratio: ratio <= max_ratio,
        "{:.2f}×",
        reference_name,
    )


def limit_memory(max_megabytes: int, metric: str = "peak_bytes") -> Target:
    description = f"{max_megabytes} MB"
    if metric == "allocated_bytes":
        description += " allocated"
    return Target(
        description,
        lambda result: [getattr(result.measurements[STREAMSCALE_NAME], metric) / MEGABYTE],
        lambda megabytes: megabytes <= max_megabytes,
        "{:.0f} MB",
    )


def limit_memory_growth(max_megabytes: int, reference_name: str) -> Target:
    def extract_growth(result: Result) -> list[float]:
        peak_bytes = result.measurements[STREAMSCALE_NAME].peak_bytes
        return [(peak_bytes - result.measurements[reference_name].peak_bytes) / MEGABYTE]

    return Target(
        f"+{max_megabytes} MB over {reference_name}",
        extract_growth,
        lambda megabytes: megabytes <= max_megabytes,
        "{:+.0f} MB",
        reference_name,
    )


def limit_pass_metric(metric: str, bound: str, condition: Condition, value_format: str) -> Target:
    """Return a target on a metric of both passes. `bound` describes `condition` in words."""
    return Target(
        f"{metric} {bound}",
        lambda result: result.pass_metrics[metric],
        condition,
        value_format,
        quantity=metric,
    )


def limit_thread_speedup(
    quantity: str, bound: str, reference_name: str, condition: Condition
) -> Target:
    """Return a target on the time of another thread count over that of two threads."""
    return Target(
        f"{quantity} {bound}",
        lambda result: [1 / result.compute_ratio("seconds", reference_name)],
        condition,
        "{:.2f}×",
        reference_name,
        quantity,
    )
