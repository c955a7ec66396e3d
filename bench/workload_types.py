"""What a workload is, and a constructor for each family of workloads."""

from dataclasses import dataclass, field, replace

from bench import competitors, datasets
from bench.backends import LocalBackend
from bench.competitors import (
    BASELINE,
    POLARS,
    SKLEARN,
    STREAMSCALE,
    STREAMSCALE_NAME,
    Competitor,
    build_python_competitor,
)
from bench.datasets import TAXI, Dataset
from bench.targets import (
    Target,
    limit_memory,
    limit_memory_growth,
    limit_pass_metric,
    limit_ratio,
    limit_thread_speedup,
    require_speedup,
)

MEMORY_LIMIT = limit_memory(300)
QUANTILE_MEMORY_LIMIT = limit_memory(400)
OUTPUT_SIZE_LIMIT = limit_ratio("output_bytes", 1.1, POLARS.name)
LARGE_SIZE_FACTOR = 6.8  # from 300 MB to 2 GB


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    dataset: Dataset
    competitors: list[Competitor]
    targets: list[Target]
    options: dict[str, object] = field(default_factory=dict)
    """Attributes of `Job`."""
    backend: type[LocalBackend] = LocalBackend
    output_suffix: str = ""
    """Empty if the output is Parquet."""
    tolerance: float = 1e-8
    profiles_passes: bool = False
    """Whether to measure what would stop each pass from using many cores."""
    has_floor: bool = False
    """Whether to measure start-up and a copy of the input."""


def build_cli_workload(
    name: str,
    title: str,
    dataset: Dataset,
    min_speedup: float | Target,
    *others: Competitor,
    other_targets: tuple[Target, ...] = (MEMORY_LIMIT,),
    **options: object,
) -> Workload:
    """Return a workload for the command against `others`, which are by default polars alone."""
    speed_target = min_speedup
    if not isinstance(speed_target, Target):
        speed_target = require_speedup(speed_target)
    is_fit = options.get("step") == "fit"
    return Workload(
        name,
        title,
        dataset,
        [STREAMSCALE, *(others or [POLARS])],
        [speed_target, *other_targets],
        options,
        output_suffix=".json" if is_fit else "",
        has_floor=not is_fit,
    )


def build_main_input_workload(
    name: str, title: str, dataset: Dataset, min_speedup: float | Target
) -> Workload:
    """Return a workload on which every peer runs."""
    others = [POLARS, competitors.DATAFUSION, competitors.DATAFUSION_UNORDERED, competitors.DUCKDB]
    others += [SKLEARN, BASELINE]
    targets = (MEMORY_LIMIT, OUTPUT_SIZE_LIMIT, require_speedup(1, BASELINE.name))
    return build_cli_workload(name, title, dataset, min_speedup, *others, other_targets=targets)


def enlarge_workload(workload: Workload, dataset: Dataset | None = None) -> Workload:
    """Return `workload` on 2 GB, or on `dataset`.

    Its memory must stay close to that on the original input.
    """
    small_run = workload.competitors[0].with_dataset("the small input", workload.dataset)
    peers = [competitor for competitor in workload.competitors if competitor.is_peer]
    if len(peers) > 2:  # the original input shows that the first is the fastest
        peers = peers[:1]
    return replace(
        workload,
        name=f"{workload.name}-large",
        dataset=dataset or workload.dataset.scale_size(LARGE_SIZE_FACTOR),
        competitors=[workload.competitors[0], *peers, small_run],
        targets=[*workload.targets, limit_memory_growth(30, small_run.name)],
    )


def build_curve_workload(method: str) -> Workload:
    """Return a workload for a nonlinear method, which only scikit-learn also offers."""
    title = f"`{method}`, on few enough trips for scikit-learn"
    targets = (QUANTILE_MEMORY_LIMIT,)
    workload = build_cli_workload(
        method, title, TAXI.scale_size(0.2), 5, SKLEARN, other_targets=targets, method=method
    )
    return replace(workload, tolerance=1e-3)


def build_exact_fit_workload(name: str, method: str, dataset: Dataset = TAXI) -> Workload:
    """Return a workload for the memory of a fit that takes several passes."""
    return Workload(
        f"memory-{name}",
        f"Fit of `{method}`",
        dataset.scale_size(LARGE_SIZE_FACTOR),
        [replace(STREAMSCALE, is_checked=False)],
        [QUANTILE_MEMORY_LIMIT],
        {"method": method, "step": "fit"},
    )


def build_one_row_group_workload(name: str, dataset: Dataset) -> Workload:
    reference_run = STREAMSCALE.with_dataset("many groups", dataset)
    return Workload(
        f"memory-{name}-one-group",
        f"`{name}` as one row group",
        datasets.merge_row_groups(dataset),
        [STREAMSCALE, reference_run],
        [MEMORY_LIMIT, limit_memory_growth(30, reference_run.name)],
    )


def build_growth_workload(
    item_name: str, dataset: Dataset, min_speedup: float, kilobytes_per_item: int
) -> Workload:
    """Return a workload that compares 10,000 files, columns or row groups with 1,000."""
    small_run = STREAMSCALE.with_dataset("1,000", dataset.scale_size(0.1))
    targets = (
        MEMORY_LIMIT,
        limit_memory_growth(9 * kilobytes_per_item, small_run.name),
    )
    name = f"many-{item_name.replace(' ', '-')}"
    title = f"10,000 {item_name}"
    return build_cli_workload(
        name, title, dataset, min_speedup, POLARS, small_run, other_targets=targets
    )


def build_core_profile_workload(name: str, dataset: Dataset, **options: object) -> Workload:
    one_thread = STREAMSCALE.with_options("--threads 1", threads=1)
    many_threads = STREAMSCALE.with_options("--threads 16", threads=16)
    min_gain = 1.6 if dataset is datasets.SMALL_FILES else 1
    targets = [
        limit_pass_metric("calling thread", "≤ 15%", lambda fraction: fraction <= 0.15, "{:.0%}"),
        limit_pass_metric("GIL", "≤ 10%", lambda fraction: fraction <= 0.1, "{:.0%}"),
        limit_pass_metric("tasks", "for 32 threads ≥ 64", lambda count: count >= 64, "{}"),
        limit_thread_speedup(
            "gain of a second thread", f"≥ {min_gain}×", one_thread.name, lambda x: x >= min_gain
        ),
        limit_thread_speedup("time on 16 threads", "≤ 1.1×", many_threads.name, lambda x: x <= 1.1),
    ]
    return Workload(
        f"cores-{name}",
        "",
        dataset,
        [STREAMSCALE, one_thread, many_threads],
        targets,
        {"threads": 2, **options},
        profiles_passes=True,
    )


def build_python_workload(name: str, title: str, function_name: str, peer: Competitor) -> Workload:
    program = build_python_competitor(STREAMSCALE_NAME, f"with_streamscale:{function_name}")
    return Workload(name, title, TAXI, [program, peer], [require_speedup(1)])


def build_batches_workload(name: str, title: str, **options: object) -> Workload:
    programs = [
        build_python_competitor(STREAMSCALE_NAME, "with_streamscale:run_training_loop"),
        build_python_competitor(POLARS.name, "with_polars:run_training_loop"),
        build_python_competitor(SKLEARN.name, "with_sklearn:run_training_loop"),
    ]
    targets = [require_speedup(2 if options.get("shuffle") else 2.5), MEMORY_LIMIT]
    options = {"step": "transform", **options}
    return Workload(name, title, TAXI, programs, targets, options, output_suffix=".npy")


def build_windows_workload(name: str, title: str, dataset: Dataset, stride: int) -> Workload:
    programs = [
        build_python_competitor(STREAMSCALE_NAME, "windows:run_streamscale"),
        build_python_competitor("NumPy", "windows:run_numpy"),
        build_python_competitor("a torch Dataset", "windows:run_torch"),
    ]
    targets = [require_speedup(2), limit_memory(400)]
    options = {"step": "transform", "stride": stride}
    return Workload(
        name, title, dataset, programs, targets, options, output_suffix=".npy", tolerance=1e-4
    )


def build_in_memory_workload(
    name: str,
    title: str,
    container: str,
    step: str,
    *targets: Target,
    function_name: str = "measure_streamscale",
) -> Workload:
    """Return a workload on data in a `container` of `programs/in_memory.py`."""
    programs = [
        build_python_competitor(STREAMSCALE_NAME, f"in_memory:{function_name}"),
        build_python_competitor(SKLEARN.name, "in_memory:measure_sklearn"),
    ]
    if container in ("polars", "pandas"):
        programs.append(build_python_competitor(POLARS.name, "in_memory:measure_polars"))
    dataset = datasets.SPARSE if container == "sparse" else datasets.IN_MEMORY
    options = {"container": container, "step": step}
    return Workload(name, title, dataset, programs, list(targets), options, output_suffix=".npy")


def build_startup_workload(
    name: str, title: str, programs: list[Competitor], *targets: Target, **options: object
) -> Workload:
    return Workload(name, title, datasets.ONE_MEGABYTE, programs, list(targets), options)
