"""The benchmark command."""

import compileall
import fnmatch
import signal
import sys
from dataclasses import replace
from pathlib import Path

import click

from bench import report, results
from bench.competitors import STREAMSCALE
from bench.datasets import DataDirectory
from bench.preparation import install_package, prepare_workloads
from bench.runner import ROOT, Settings, measure_workload
from bench.workload_types import Workload
from bench.workloads import WORKLOADS

DIRECTORY = click.Path(file_okay=False, resolve_path=True, path_type=Path)
PROFILE_SIZE_FACTOR = 0.13  # 40 MB


@click.command(context_settings={"show_default": True})
@click.argument("patterns", nargs=-1, metavar="[WORKLOAD]...")
@click.option(
    "--data",
    "data_root",
    type=DIRECTORY,
    default=ROOT / "bench/.data",
    envvar="BENCH_DATA",
    show_envvar=True,
    help="The directory for the inputs (about 20 GB) and the results.",
)
@click.option("--seed", default=0, help="The seed of the inputs. Tune on one; publish another.")
@click.option("--size", "size_factor", type=float, help="A fraction of each input's full size.")
@click.option("--seconds", default=1.5, help="Repeat each competitor for at least this long.")
@click.option("--baseline", type=DIRECTORY, help="A directory with an earlier release's package.")
@click.option("--prepare", is_flag=True, help="Write the inputs, install the package, and stop.")
@click.option("--profile", is_flag=True, help="Run the checkout on 40 MB, and save nothing.")
@click.option("--list", "lists_workloads", is_flag=True, help="List the workloads and stop.")
@click.option("--report", "docs_directory", type=DIRECTORY, help="Write the saved results here.")
def main(
    patterns: tuple[str, ...],
    data_root: Path,
    seed: int,
    size_factor: float | None,
    seconds: float,
    baseline: Path | None,
    prepare: bool,
    profile: bool,
    lists_workloads: bool,
    docs_directory: Path | None,
) -> None:
    """Run streamscale and its peers on the WORKLOADs, given as names or globs; by default, all.

    Exits with 1 if a competitor fails or results disagree. A missed target is only reported.
    """
    default_size_factor = PROFILE_SIZE_FACTOR if profile else 1
    data = DataDirectory(data_root, size_factor or default_size_factor, seed)
    workloads = select_workloads(patterns or ("*",))
    if lists_workloads:
        click.echo("\n".join(f"{workload.name:26}{workload.title}" for workload in workloads))
    elif docs_directory:
        publish_results(data, docs_directory)
    elif prepare:
        prepare_workloads(data, workloads)
    elif profile:
        profile_workloads(workloads, Settings(data, ROOT, baseline, 0, prepares_machine=False))
    else:
        run_workloads(workloads, Settings(data, install_package(data), baseline, seconds))


def select_workloads(patterns: tuple[str, ...]) -> list[Workload]:
    names = []
    for pattern in patterns:
        matches = fnmatch.filter(WORKLOADS, pattern)
        if not matches:
            raise click.UsageError(f"no workload matches {pattern!r}; see --list")
        names += matches
    return [WORKLOADS[name] for name in dict.fromkeys(names)]


def run_workloads(workloads: list[Workload], settings: Settings) -> None:
    if settings.baseline_directory:
        compileall.compile_dir(settings.baseline_directory / "streamscale", quiet=1)
    has_errors = False
    for workload in workloads:
        result = measure_workload(workload, settings)
        results.save_result(settings.data, workload.name, result)
        click.echo(report.format_measurements(workload, result), nl=False)
        click.echo(report.format_targets(workload, result))
        has_errors |= bool(result.errors)
    click.echo(report.format_mean_speedups(results.load_results(settings.data.results_path)))
    sys.exit(has_errors)


def profile_workloads(workloads: list[Workload], settings: Settings) -> None:
    """Run each workload once against its first peer, with a profile of each pass."""
    compileall.compile_dir(ROOT / "streamscale", quiet=1)
    for workload in workloads:
        is_command = workload.competitors[0] == STREAMSCALE
        reduced = replace(
            workload,
            competitors=workload.competitors[:2],
            targets=[],
            has_floor=False,
            profiles_passes=is_command and workload.output_suffix != ".npy",
        )
        click.echo(report.format_measurements(reduced, measure_workload(reduced, settings)))


def publish_results(data: DataDirectory, docs_directory: Path) -> None:
    from bench.chart import draw_chart

    saved_results = results.load_results(data.results_path)
    if not saved_results:
        raise click.ClickException(f"no results in {data.results_path}; run some workloads first")
    page_path = docs_directory / "benchmark-results.md"
    chart_path = page_path.with_suffix(".svg")
    draw_chart(saved_results, chart_path)
    machine = results.read_document(data.results_path)["machine"]
    page_path.write_text(report.format_markdown(saved_results, machine, chart_path.name))
    details = [
        report.format_measurements(workload, saved_results[name])
        for name, workload in WORKLOADS.items()
        if name in saved_results
    ]
    page_path.with_suffix(".txt").write_text("\n".join(details))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that servers are stopped
    main(prog_name="python -m bench")
