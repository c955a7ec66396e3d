"""polars: the streaming engine for both passes, and `sink_parquet`.

No other row-group or page size wrote faster than the defaults. Statistics stay on, as they do in
streamscale's output. A directory is mirrored file by file, as streamscale does it.
"""

from concurrent.futures import ThreadPoolExecutor

import polars as pl

from bench.job import BATCH_ROWS, Job
from bench.programs import Statistics, run_step

OFFSET_AND_SCALE = {
    "standard": lambda x: (x.mean(), x.std(ddof=0)),
    "minmax": lambda x: (x.min(), x.max() - x.min()),
    "max": lambda x: (x.max() * 0, x.max()),
    "mean": lambda x: (x.mean(), x.max() - x.min()),
    "maxabs": lambda x: (x.abs().max() * 0, x.abs().max()),
}
CROSS_SECTION_FORMULAS = {
    "rank(over=date)": lambda x: x.rank() / x.count(),
    "standard(over=date)": lambda x: (x - x.mean()) / x.std(ddof=0),
}
ELEMENTWISE_OPERATIONS = {
    "fill(0)": lambda x: x.fill_null(0),
    "fill(0, indicator=True)": lambda x: x.fill_null(0),
    "clip(low=0)": lambda x: x.clip(0),
    "log1p": lambda x: x.log1p(),
}


def scale_table(job: Job) -> None:
    if job.by:
        scale_groups(job)
    elif job.method in CROSS_SECTION_FORMULAS:
        scale_cross_sections(job)
    elif job.method == "l2":
        normalize_vectors(job)
    elif job.winsorize:
        frame = clip_to_quantiles(job)
        write_frame(job, apply_statistics(frame, fit_moments(job, frame)), job.output)
    else:
        run_step(job, fit_statistics, transform_files)


def run_training_loop(job: Job) -> None:
    from bench.programs.training import drain_batches, split_blocks

    def transform_to_batches(job: Job, statistics: Statistics) -> None:
        frame = apply_statistics(scan_source(job), statistics).select(job.columns)
        # Splitting large blocks is faster than collecting small ones. Shuffling mixes one block.
        blocks = frame.collect_batches(chunk_size=8 * BATCH_ROWS)
        drain_batches(job, split_blocks(job, (block.to_numpy(order="c") for block in blocks)))

    run_step(job, fit_statistics, transform_to_batches)


def scale_groups(job: Job) -> None:
    frame = scan_source(job)
    features = select_features(job)
    statistics = frame.group_by(job.by).agg(
        features.mean().name.suffix(" mean"), features.std(ddof=0).replace(0, 1).name.suffix(" std")
    )
    joined = frame.join(
        statistics.collect(engine="streaming").lazy(), on=job.by, how="left", maintain_order="left"
    )
    result = joined.with_columns(
        (pl.col(name) - pl.col(f"{name} mean")) / pl.col(f"{name} std") for name in job.columns
    )
    write_frame(job, result.select(frame.collect_schema().names()), job.output)


def scale_cross_sections(job: Job) -> None:
    """Scale within each date. Exploding sorted groups streams, and is faster than `over`."""
    frame = scan_source(job).set_sorted("date")
    names = frame.collect_schema().names()
    results = CROSS_SECTION_FORMULAS[job.method](pl.col(job.columns))
    groups = frame.group_by("date", maintain_order=True).agg(pl.exclude(job.columns), results)
    write_frame(job, groups.explode(pl.exclude("date")).select(names), job.output)


def normalize_vectors(job: Job) -> None:
    (name,) = job.columns
    frame = scan_source(job)
    squares = pl.col(name) * pl.col(name)
    total = squares.arr.sum() if frame.collect_schema()[name] == pl.Array else squares.list.sum()
    write_frame(job, frame.with_columns(pl.col(name) / total.sqrt()), job.output)


def scale_positions(job: Job) -> None:
    """Standardize each position of a vector. NumPy takes the moments, as polars is slow at it."""
    import numpy as np

    (name,) = job.columns
    frame = scan_source(job)
    row_count = 0
    total = np.float64(0)
    squares = np.float64(0)
    for block in frame.select(name).collect_batches(chunk_size=2000):
        matrix = block[name].explode().to_numpy().reshape(len(block), -1)
        row_count += len(matrix)
        total = total + matrix.sum(axis=0)
        squares = squares + np.einsum("ij,ij->j", matrix, matrix)
    mean = total / row_count
    std = np.sqrt(squares / row_count - mean**2)
    dtype = frame.collect_schema()[name]
    scaled = (pl.col(name) - pl.lit(mean.tolist(), dtype)) / pl.lit(std.tolist(), dtype)
    write_frame(job, frame.with_columns(scaled), job.output)


def run_query(job: Job) -> None:
    write_group_means(job, apply_statistics(scan_source(job), fit_statistics(job)))


def write_group_means(job: Job, frame: pl.LazyFrame) -> None:
    """Run a query that needs every row but few columns."""
    means = frame.group_by("pickup_zone").agg(pl.mean("fare_amount", "tip_amount"))
    write_frame(job, means.sort("pickup_zone"), job.output)


def fit_statistics(job: Job) -> Statistics:
    if job.weights:
        return fit_weighted_moments(job)
    if job.method.endswith("robust"):
        quartiles = compute_quantiles(job, [0.25, 0.5, 0.75])
        return {name: (median, high - low or 1) for name, (low, median, high) in quartiles.items()}
    frame = scan_source(job)
    if job.where:
        frame = frame.filter(pl.sql_expr(job.where))
    return fit_moments(job, frame)


def transform_files(job: Job, statistics: Statistics) -> None:
    def transform_file(source: str, output: str) -> None:
        write_frame(job, apply_statistics(scan_source(job, source), statistics), output)

    if not job.files:
        transform_file(job.source, job.output)
        return
    sources = [f"{job.source}/{name}" for name in job.files]
    outputs = [f"{job.output}/{name}" for name in job.files]
    with ThreadPoolExecutor(2 * pl.thread_pool_size()) as pool:
        list(pool.map(transform_file, sources, outputs))


def fit_moments(job: Job, frame: pl.LazyFrame) -> Statistics:
    last_operation = job.method.rpartition(" ")[2]
    offset, scale = OFFSET_AND_SCALE[last_operation](select_features(job))
    query = frame.select(offset.name.suffix(" offset"), scale.name.suffix(" scale"))
    row = query.collect(engine="streaming").row(0, named=True)
    names = job.columns or frame.collect_schema().names()
    return {name: (row[f"{name} offset"], row[f"{name} scale"] or 1) for name in names}


def fit_weighted_moments(job: Job) -> Statistics:
    features = select_features(job)
    weight = pl.col(job.weights)
    total_weight = (features.is_not_null() * weight).cast(pl.Int64).sum()
    mean = (features * weight).sum() / total_weight
    mean_square = (features * features * weight).sum() / total_weight
    query = scan_source(job).select(mean, mean_square.name.suffix(" square"))
    row = query.collect(engine="streaming").row(0, named=True)
    return {
        name: (row[name], (row[f"{name} square"] - row[name] ** 2) ** 0.5) for name in job.columns
    }


def compute_quantiles(job: Job, levels: list[float]) -> dict[str, list[float]]:
    query = scan_source(job).select(select_features(job).quantile(levels, "linear"))
    # Either engine holds whole columns for exact quantiles, and this one is the faster.
    return query.collect(engine="in-memory").row(0, named=True)


def clip_to_quantiles(job: Job) -> pl.LazyFrame:
    bounds_by_name = compute_quantiles(job, job.winsorize)
    clipped = (cast_to_float(name).clip(*bounds) for name, bounds in bounds_by_name.items())
    return scan_source(job).with_columns(clipped)


def apply_statistics(frame: pl.LazyFrame, statistics: Statistics) -> pl.LazyFrame:
    schema = frame.collect_schema()
    expressions = []
    for name, (offset, scale) in statistics.items():
        column = pl.col(name) if schema[name].is_float() else cast_to_float(name)
        expressions.append((column - offset) / scale)
    return frame.with_columns(expressions)


def cast_to_float(*names: str) -> pl.Expr:
    return pl.col(*names).cast(pl.Float64)


def select_features(job: Job) -> pl.Expr:
    return cast_to_float(*job.columns) if job.columns else pl.all()


def scan_source(job: Job, file: str | None = None) -> pl.LazyFrame:
    """Scan the job's source, or one `file` of it.

    Sentinels become null, and all operations of the method but the last are applied.
    """
    if job.source.endswith(".csv"):
        return pl.scan_csv(job.source)
    if file or not job.files:
        frame = pl.scan_parquet(file or job.source, hive_partitioning=False)
    elif "=" in job.files[0]:
        frame = pl.scan_parquet(f"{job.source}/*/*.parquet", hive_partitioning=True)
    else:
        frame = pl.scan_parquet(f"{job.source}/*.parquet", hive_partitioning=False)
    features = select_features(job)
    for sentinel in job.missing_values or ():
        frame = frame.with_columns(pl.when(features != sentinel).then(features))
    if "indicator=True" in job.method:
        frame = frame.with_columns(features.is_null().cast(pl.Int8).name.suffix("_missing"))
    for operation in job.method.split(" | ")[:-1]:
        frame = frame.with_columns(ELEMENTWISE_OPERATIONS[operation](features))
    return frame


def write_frame(job: Job, frame: pl.LazyFrame, output: str) -> None:
    frame.sink_parquet(output, compression=job.codec, mkdir=True, engine="streaming")
