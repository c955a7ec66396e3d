"""Results as text: in full for the terminal, and as a Markdown page for the manual."""

from collections.abc import Iterable
from statistics import geometric_mean

from bench.competitors import BASELINE, STREAMSCALE_NAME
from bench.results import Measurement, Result
from bench.targets import MEGABYTE, Target
from bench.workload_types import Workload
from bench.workloads import CORES_SECTION, LARGE_SECTION, SECTIONS, SMALL_SECTION

HEADINGS = ("workload", "", "input", "streamscale", "floor", "fastest peer", "speed")
LEGEND = """\
Speed is the fastest peer's time over streamscale's, so below 1× is a loss. A peer marked *raw* was
faster without compression. Where no peer does the job, the comparison is in parentheses. The floor
is start-up plus a synced copy of the input, from the same run. The data is taxi trips unless the
row says otherwise. See [the method](benchmarks.md) and [every measurement](benchmark-results.txt).\
"""
CORES_LEGEND = "Two figures are for the fit and the transform. Percentages are of CPU time."


def format_measurements(workload: Workload, result: Result) -> str:
    """Return every measurement and error of one workload."""
    lines = [f"{workload.name}: {workload.title} ({format_size(result.input_bytes)})"]
    for name, measurement in result.measurements.items():
        lines.append(f"  {name:28}{_format_measurement(workload, measurement)}")
    for metric, (fit_value, transform_value) in result.pass_metrics.items():
        lines.append(f"  {metric:28}fit {fit_value:.3g}, transform {transform_value:.3g}")
    lines += [f"  ✗ {error}" for error in result.errors]
    return "\n".join(lines) + "\n"


def format_targets(workload: Workload, result: Result) -> str:
    """Return the outcome of each target of one workload. These are not published."""
    lines = []
    for target in _select_targets(workload, result):
        outcome = target.evaluate_result(result)
        lines.append(f"  {outcome.symbol} {target.description}: {outcome.value_text}\n")
    return "".join(lines)


def format_markdown(results: dict[str, Result], machine: dict[str, str], chart_name: str) -> str:
    lines = ["# Benchmark results", "", format_mean_speedups(results), "", LEGEND, ""]
    lines += [f"- {name}: {value}" for name, value in machine.items()]
    lines += ["", f"![Speed against the fastest peer]({chart_name})"]
    for title, workloads in SECTIONS.items():
        lines += ["", f"## {title}", ""]
        headings = HEADINGS
        format_cells = _format_summary_cells
        if title == CORES_SECTION:
            lines += [CORES_LEGEND, ""]
            headings = ("workload", *(target.quantity for target in workloads[0].targets))
            format_cells = _format_core_cells
        lines.append(_format_row(headings))
        lines.append(_format_row("---" for _ in headings))
        for workload in workloads:
            result = results.get(workload.name)
            if result is None:
                cells = ["not run"]
            elif result.errors:
                cells = ["failed"]
            else:
                cells = format_cells(workload, result)
            lines.append(_format_row([f"`{workload.name}`", *cells]))
    return "\n".join(lines) + "\n"


def format_mean_speedups(results: dict[str, Result]) -> str:
    """Return a list item with the geometric mean speedup for each size of input."""
    lines = []
    for title in (LARGE_SECTION, SMALL_SECTION):
        workloads = SECTIONS[title]
        speedups = [results.get(workload.name, Result()).speedup for workload in workloads]
        speedups = [speedup for speedup in speedups if speedup]
        if speedups:
            lines.append(
                f"- {title}: the geometric mean is **{geometric_mean(speedups):.1f}×** the fastest "
                f"peer, over {len(speedups)} of {len(workloads)} kinds."
            )
    return "\n".join(lines)


def _format_measurement(workload: Workload, measurement: Measurement) -> str:
    parts = [
        format_duration(measurement.seconds),
        f"{format_duration(measurement.cpu_seconds)} of CPU",
    ]
    if measurement.peak_bytes:
        parts.append(f"{format_size(measurement.peak_bytes)} peak")
    if measurement.output_bytes and not workload.output_suffix:
        parts.append(f"{format_size(measurement.output_bytes)} out")
    if measurement.timed_out:
        parts.append("stopped")
    elif measurement.run_count == 1:
        parts.append("1 run")
    else:
        parts.append(f"{measurement.run_count} runs")
    return ", ".join(parts)


def _format_summary_cells(workload: Workload, result: Result) -> list[str]:
    measurement = result.measurements[STREAMSCALE_NAME]
    cost = format_duration(measurement.seconds)
    if measurement.peak_bytes:
        cost += f", {format_size(measurement.peak_bytes)}"

    floor = format_duration(result.floor_seconds) if result.floor_seconds else ""
    cells = [workload.title, format_size(result.input_bytes), cost, floor]
    if peer_name := result.fastest_peer:
        peer_cost = f"{peer_name} {format_duration(result.measurements[peer_name].seconds)}"
        return [*cells, peer_cost, f"**{result.speedup:.2f}×**"]
    comparisons = [
        f"({other.name} {format_duration(result.measurements[other.name].seconds)})"
        for other in workload.competitors[1:]
    ]
    return [*cells, " ".join(comparisons), ""]


def _format_core_cells(workload: Workload, result: Result) -> list[str]:
    return [target.evaluate_result(result).value_text for target in workload.targets]


def _select_targets(workload: Workload, result: Result) -> list[Target]:
    """Return the workload's targets, without those against a baseline that was not run."""
    if BASELINE.name in result.measurements:
        return workload.targets
    return [target for target in workload.targets if target.reference_name != BASELINE.name]


def _format_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def format_duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} µs"
    if seconds < 0.999:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds:.2f} s"


def format_size(byte_count: int) -> str:
    megabytes = byte_count / MEGABYTE
    if megabytes < 999:
        return f"{megabytes:.3g} MB"
    return f"{megabytes / 1000:.1f} GB"
