"""The table of workloads: what is run, on which data, against whom, and to what target.

Every peer runs on the three main inputs. Elsewhere, those run that could be the fastest.
The likeliest comes first, so that the others can be stopped early.
"""

from dataclasses import replace

from bench import competitors
from bench import datasets as data
from bench.backends import DaskBackend, S3Backend
from bench.competitors import (
    DUCKDB,
    NUMPY,
    POLARS,
    SKLEARN,
    STREAMSCALE,
    STREAMSCALE_NAME,
    build_python_competitor,
)
from bench.datasets import DENSE, TAXI, TPCH, merge_row_groups
from bench.tables import SENTINEL
from bench.targets import limit_memory, limit_ratio, require_speedup, require_speedup_or_floor
from bench.workload_types import (
    LARGE_SIZE_FACTOR,
    MEMORY_LIMIT,
    OUTPUT_SIZE_LIMIT,
    QUANTILE_MEMORY_LIMIT,
    Workload,
    build_batches_workload,
    build_cli_workload,
    build_core_profile_workload,
    build_curve_workload,
    build_exact_fit_workload,
    build_growth_workload,
    build_in_memory_workload,
    build_main_input_workload,
    build_one_row_group_workload,
    build_python_workload,
    build_startup_workload,
    build_windows_workload,
    enlarge_workload,
)

FRAME_TARGETS = (require_speedup(1), require_speedup(4, SKLEARN.name))
ON_THREADS = STREAMSCALE.with_options("threads", cluster=None)
LATER_RUN = STREAMSCALE.with_options("a later run")
FULL_RUN = STREAMSCALE.with_options("a full run")
MIXED_METHODS = tuple(
    f"--method={column}={method}"
    for column, method in {
        "extra": "robust",
        "fare_amount": "quantile",
        "total_amount": "power",
        "tip_amount": "fill(0) | asinh | mad",
    }.items()
)

NEAR_FLOOR = require_speedup_or_floor(2, 1.25)
EPISODE_STATISTICS = build_cli_workload(
    "episodes",
    "Five quantiles of 32-wide vectors in 2,000 files",
    data.EPISODES,
    2,
    build_python_competitor(NUMPY.name, "episodes:compute_with_numpy"),
    build_python_competitor(POLARS.name, "episodes:compute_with_polars"),
    other_targets=(QUANTILE_MEMORY_LIMIT,),
    step="fit",
    quantiles=(0.01, 0.1, 0.5, 0.9, 0.99),
)

KINDS = [
    build_main_input_workload("taxi", "Taxi trips, 9 of 17 columns scaled", TAXI, 4),
    build_main_input_workload("tpch", "TPC-H lineitem, its 4 decimals", TPCH, 2.5),
    build_main_input_workload("dense", "16 random float64 columns", DENSE, NEAR_FLOOR),
    build_cli_workload(
        "zstd",
        "Trips written by polars: zstd, PLAIN",
        data.BY_POLARS,
        2.5,
        other_targets=(MEMORY_LIMIT, OUTPUT_SIZE_LIMIT),
    ),
    build_cli_workload("wide", "1,000 float32 columns", data.WIDE, 2),
    build_cli_workload("small-files", "Trips in files of 2,000 rows", data.SMALL_FILES, 2),
    build_cli_workload("half-null", "16 float64 columns, half null", data.HALF_NULL, NEAR_FLOOR),
    build_cli_workload("strings", "Text, with 2 numeric columns", data.STRINGS, 2, POLARS, DUCKDB),
    build_cli_workload("encodings", "Delta and byte-stream split, zstd", data.ENCODED, 2),
    build_cli_workload(
        "vectors",
        "768-wide vectors, per position",
        data.VECTORS,
        3.5,
        NUMPY,
        competitors.POLARS_POSITIONS,
    ),
    build_cli_workload("csv", "Trips as CSV", data.CSV, 1.5, POLARS, DUCKDB),
]
LARGE_DATASETS = {"csv": data.CSV.scale_size(2)}  # the smaller input already has 1 GB

ROBUST_FIT_DENSE = build_cli_workload(
    "robust-fit-dense",
    "The fit of `robust`, on `dense`",
    DENSE,
    1.5,
    other_targets=(QUANTILE_MEMORY_LIMIT,),
    method="robust",
    step="fit",
)
VECTOR_WORKLOADS = [
    build_cli_workload(
        "vectors-l2", "768-wide vectors, `l2`", data.VECTORS, 3.5, NUMPY, POLARS, method="l2"
    ),
    build_cli_workload(
        "lists",
        "Variable lists, per position",
        data.LISTS,
        3.5,
        NUMPY,
        competitors.POLARS_POSITIONS,
    ),
    build_cli_workload(
        "lists-l2", "Variable lists, `l2`", data.LISTS, 3.5, NUMPY, POLARS, method="l2"
    ),
]

INDICATORS = build_cli_workload(
    "indicators",
    "`fill(0, indicator=True) | log1p | standard`, on click logs",
    data.CLICKS,
    2,
    other_targets=(limit_memory(400),),
    method="fill(0, indicator=True) | log1p | standard",
)

CROSS_SECTIONS = [
    build_cli_workload(
        f"{operation}-over",
        f"`{operation}(over=date)`, 12 factors of 5,000 instruments",
        data.PANEL,
        2,
        other_targets=(limit_memory(400),),
        method=f"{operation}(over=date)",
    )
    for operation in ("rank", "standard")
]

BATCH_WORKLOADS = [
    build_batches_workload("batches", "`batches` of 4,096 rows"),
    build_batches_workload("batches-shuffled", "The same, shuffled", shuffle=True),
]

LARGE_SECTION = "Kinds of input, at 2 GB"
SMALL_SECTION = "Kinds of input, at 300 MB"
CORES_SECTION = "Many cores"

SECTIONS = {
    LARGE_SECTION: [enlarge_workload(kind, LARGE_DATASETS.get(kind.name)) for kind in KINDS],
    SMALL_SECTION: KINDS,
    "Other layouts": [
        build_cli_workload("by-duckdb", "Trips written by DuckDB", data.BY_DUCKDB, 2),
        build_cli_workload("by-spark", "Trips written by Spark", data.BY_SPARK, 2),
        build_cli_workload("v1-pages", "Trips in version 1 pages", data.V1_PAGES, 2),
        build_cli_workload(
            "giant-row-group", "`dense` as one row group", merge_row_groups(DENSE), 2
        ),
        # A file needs a path and a checkpoint, a column a footer entry and a plan, and a row group
        # four footer entries.
        build_growth_workload("files", data.MANY_FILES, 2, kilobytes_per_item=4),
        build_growth_workload("columns", data.MANY_COLUMNS, 1.5, kilobytes_per_item=8),
        build_growth_workload("row groups", data.MANY_ROW_GROUPS, 1, kilobytes_per_item=4),
    ],
    "Methods and options": [
        build_cli_workload(
            "fit", "The fit alone, of 2 GB", TAXI.scale_size(LARGE_SIZE_FACTOR), 2, step="fit"
        ),
        build_cli_workload("transform", "The transform alone", TAXI, 2, step="transform"),
        *(
            build_cli_workload(method, f"`{method}`", TAXI, 2, method=method)
            for method in ("minmax", "max", "mean", "maxabs")
        ),
        build_cli_workload(
            "robust", "`robust`", TAXI, 2, other_targets=(QUANTILE_MEMORY_LIMIT,), method="robust"
        ),
        build_cli_workload(
            "robust-fit",
            "Its fit alone",
            TAXI,
            2,
            other_targets=(QUANTILE_MEMORY_LIMIT,),
            method="robust",
            step="fit",
        ),
        ROBUST_FIT_DENSE,
        enlarge_workload(ROBUST_FIT_DENSE),
        *CROSS_SECTIONS,
        *map(enlarge_workload, CROSS_SECTIONS),
        build_cli_workload(
            "winsorize",
            "Winsorized at 1% and 99%",
            TAXI,
            2,
            other_targets=(QUANTILE_MEMORY_LIMIT,),
            winsorize=(0.01, 0.99),
        ),
        EPISODE_STATISTICS,
        replace(
            enlarge_workload(EPISODE_STATISTICS, data.LONG_EPISODES),
            targets=EPISODE_STATISTICS.targets,
        ),
        build_curve_workload("quantile"),
        build_curve_workload("power"),
        build_cli_workload(
            "fill",
            "`fill(0) | log1p | standard`, on click logs",
            data.CLICKS,
            3,
            method="fill(0) | log1p | standard",
        ),
        INDICATORS,
        enlarge_workload(INDICATORS, data.CLICKS.scale_size(3)),
        build_cli_workload(
            "chain",
            "`clip(low=0) | log1p | robust`",
            TAXI,
            3,
            other_targets=(QUANTILE_MEMORY_LIMIT,),
            method="clip(low=0) | log1p | robust",
        ),
        build_cli_workload(
            "sentinels", "-999 in 3 of 9 columns", data.SENTINELS, 3, missing_values=[SENTINEL]
        ),
        build_cli_workload(
            "where", "`where`, on an integer column", TAXI, 4, where="payment_type = 1"
        ),
        build_cli_workload(
            "where-float", "`where`, on a float column", TAXI, 4, where="fare_amount > 9.5"
        ),
        build_cli_workload(
            "where-partition", "`where`, on a partition key", data.MONTHS, 4, where="month <= 9"
        ),
        build_cli_workload("weights", "`weights`", TAXI, 4, weights="dropoff_zone"),
        build_cli_workload("groups-300", "300 groups", TAXI, 4, by="pickup_zone"),
        build_cli_workload(
            "groups-100000",
            "100,000 groups",
            data.FLEET,
            3,
            other_targets=(QUANTILE_MEMORY_LIMIT,),
            by="vehicle_id",
        ),
        *VECTOR_WORKLOADS,
        *map(enlarge_workload, VECTOR_WORKLOADS),
    ],
    "Training and arrays": [
        *BATCH_WORKLOADS,
        *map(enlarge_workload, BATCH_WORKLOADS),
        build_windows_workload(
            "windows", "Shuffled windows of 96 + 24 rows", data.SENSORS, stride=1
        ),
        build_windows_workload(
            "windows-large", "The same, with a stride of 8", data.SENSORS.scale_size(26), stride=8
        ),
        build_python_workload("scan-sink", "`fit`, `scan` and a sink", "scan_and_sink", POLARS),
        build_python_workload(
            "scan-query",
            "`fit`, `scan` and a group-by",
            "run_query",
            build_python_competitor(POLARS.name, "with_polars:run_query"),
        ),
        Workload(
            "npy",
            "From `.npy` to `.npy`",
            data.NPY,
            [STREAMSCALE, build_python_competitor("NumPy", "with_arrays:scale_npy")],
            [NEAR_FLOOR, limit_memory(300, "allocated_bytes")],
            output_suffix=".npy",
            has_floor=True,
        ),
        Workload(
            "zarr",
            "Fit on a Zarr array",
            data.ZARR,
            [
                build_python_competitor(STREAMSCALE_NAME, "with_streamscale:fit_zarr"),
                build_python_competitor("Dask", "with_arrays:fit_zarr"),
            ],
            [require_speedup(1)],
            output_suffix=".npy",
        ),
        build_in_memory_workload(
            "sparse",
            "A CSR matrix",
            "sparse",
            "scale",
            require_speedup(2),
            function_name="measure_sparse_matrix",
        ),
        build_in_memory_workload(
            "array-fit", "`fit`, 4,000,000 × 16 array", "array", "fit", require_speedup(8)
        ),
        build_in_memory_workload(
            "array-transform", "`transform`, that array", "array", "transform", require_speedup(2.5)
        ),
        build_in_memory_workload(
            "array-fortran-fit", "`fit`, in column order", "fortran", "fit", require_speedup(8)
        ),
        build_in_memory_workload(
            "array-fortran-transform",
            "`transform`, in column order",
            "fortran",
            "transform",
            require_speedup(2.5),
        ),
        build_in_memory_workload(
            "one-row", "`transform`, one row", "row", "transform", require_speedup(10)
        ),
        build_in_memory_workload(
            "frame-polars", "A polars frame", "polars", "scale", *FRAME_TARGETS
        ),
        build_in_memory_workload(
            "frame-pandas", "A pandas frame", "pandas", "scale", *FRAME_TARGETS
        ),
        build_in_memory_workload(
            "sklearn-class",
            "`StreamScaler` on the array",
            "array",
            "scale",
            require_speedup(2.5),
            function_name="measure_stream_scaler",
        ),
    ],
    "Nightly jobs, stores and clusters": [
        Workload(
            "incremental",
            "One file added to 2,000",
            data.DAYS,
            [competitors.INCREMENTAL, FULL_RUN],
            [require_speedup(5, FULL_RUN.name)],
            {"step": "transform"},
        ),
        Workload(
            "s3",
            "S3, as moto on the same cores",
            data.PARTS,
            [STREAMSCALE, POLARS],
            [require_speedup(1), MEMORY_LIMIT],
            backend=S3Backend,
        ),
        Workload(
            "dask",
            "Dask; memory is the client's",
            data.PARTS,
            [STREAMSCALE, competitors.DASK_ML, ON_THREADS],
            [require_speedup(3), limit_ratio("seconds", 1.25, ON_THREADS.name)],
            backend=DaskBackend,
            tolerance=1e-6,
        ),
        Workload(
            "dask-small-files",
            "5,000 files on Dask",
            data.SMALL_FILES,
            [STREAMSCALE, ON_THREADS],
            [limit_ratio("seconds", 1.25, ON_THREADS.name)],
            backend=DaskBackend,
        ),
    ],
    "Memory": [
        *(
            build_exact_fit_workload(method, method)
            for method in ("robust", "quantile", "power", "mad")
        ),
        build_exact_fit_workload("percentile", "percentile(1, 99)"),
        build_exact_fit_workload("boxcox", "clip(low=0.01) | boxcox"),
        build_exact_fit_workload("robust-dense", "robust", DENSE),
        build_exact_fit_workload("mad-dense", "fill(median) | mad", DENSE),
        build_one_row_group_workload("taxi", TAXI),
        build_one_row_group_workload("tpch", TPCH),
        build_one_row_group_workload("dense", DENSE),
    ],
    "Start-up": [
        build_startup_workload(
            "tiny-file",
            "A 1 MB file",
            [STREAMSCALE, POLARS, SKLEARN],
            require_speedup(1),
            require_speedup(2, SKLEARN.name),
        ),
        build_startup_workload(
            "first-run",
            "Five methods, from a wheel, with no home",
            [competitors.FIRST_RUN, LATER_RUN],
            limit_ratio("seconds", 1.5, LATER_RUN.name),
            flags=MIXED_METHODS,
        ),
        build_startup_workload(
            "help",
            "`--help`",
            [competitors.HELP, competitors.IMPORT_NUMBA],
            require_speedup(2, competitors.IMPORT_NUMBA.name),
        ),
        build_startup_workload(
            "show",
            "`show`",
            [competitors.SHOW, competitors.IMPORT_NUMBA],
            require_speedup(2, competitors.IMPORT_NUMBA.name),
            step="transform",
        ),
    ],
    CORES_SECTION: [
        build_core_profile_workload("taxi", TAXI.scale_size(1.33)),
        build_core_profile_workload("dense", DENSE.scale_size(1.33)),
        build_core_profile_workload("zstd", data.BY_POLARS.scale_size(1.33)),
        build_core_profile_workload("groups", TAXI.scale_size(1.33), by="pickup_zone"),
        build_core_profile_workload("small-files", data.SMALL_FILES),
    ],
}

WORKLOADS = {workload.name: workload for section in SECTIONS.values() for workload in section}
