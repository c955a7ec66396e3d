"""One chart of every workload that has a peer."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.results import Result
from bench.workloads import WORKLOADS

FASTER_COLOR = "#2a6fb0"
SLOWER_COLOR = "#c8502d"


def draw_chart(results: dict[str, Result], path: Path) -> None:
    compared = {
        name: results[name] for name in WORKLOADS if name in results and results[name].speedup
    }
    speedups = [result.speedup for result in compared.values()]
    figure = Figure(figsize=(8, 1 + 0.22 * len(compared)), layout="constrained")
    axes = figure.subplots()
    # Bars grow from parity on a log scale, so half the speed looks as large as twice.
    bars = axes.barh(
        list(compared),
        [speedup - 1 for speedup in speedups],
        left=1,
        color=[FASTER_COLOR if speedup >= 1 else SLOWER_COLOR for speedup in speedups],
    )
    labels = [f"{result.speedup:.2f}× {result.fastest_peer}" for result in compared.values()]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min([1, *speedups]) / 2.5, max([1, *speedups]) * 3)
    axes.set_ylim(len(compared), -1)
    axes.xaxis.set_major_formatter("{x:.3g}×")
    axes.set_title("streamscale's speed against the fastest peer", loc="left")
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bench"}):
        figure.savefig(path, metadata={"Date": None})  # the same results give the same file
