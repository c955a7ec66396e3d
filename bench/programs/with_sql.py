"""DuckDB and DataFusion: one aggregate query, then `COPY ... TO`."""

from collections.abc import Sequence

from bench.job import Job


def scale_with_duckdb(job: Job) -> None:
    import duckdb

    duckdb.execute("SET enable_progress_bar = false")
    source = f"'{job.source}'"
    if job.source.endswith(".csv"):  # times stay text, as they do on the other sides
        source = f"read_csv({source}, auto_type_candidates = ['bigint', 'double'])"
    names = job.columns or duckdb.sql(f"FROM {source}").columns
    (moments,) = duckdb.sql(build_moments_query(names, source)).fetchall()
    query = build_scaling_query(names, moments, source)
    duckdb.execute(f"COPY ({query}) TO '{job.output}' (FORMAT parquet, COMPRESSION {job.codec})")


def scale_with_datafusion(job: Job, keeps_order: bool = False) -> None:
    from datafusion import SessionConfig, SessionContext

    session = SessionContext()
    session.register_parquet("source", job.source)
    names = job.columns or session.table("source").schema().names
    (row,) = session.sql(build_moments_query(names, "source")).to_pylist()
    if keeps_order:  # by default, threads write their rows as they come
        session = SessionContext(SessionConfig().with_target_partitions(1))
        session.register_parquet("source", job.source)
    query = build_scaling_query(names, list(row.values()), "source")
    options = f"STORED AS PARQUET OPTIONS (compression {job.codec})"
    session.sql(f"COPY ({query}) TO '{job.output}' {options}").collect()


def scale_with_datafusion_in_order(job: Job) -> None:
    scale_with_datafusion(job, keeps_order=True)


def build_moments_query(names: Sequence[str], source: str) -> str:
    pairs = ", ".join(f"avg({name}::DOUBLE), stddev_pop({name}::DOUBLE)" for name in names)
    return f"SELECT {pairs} FROM {source}"


def build_scaling_query(names: Sequence[str], moments: Sequence[float], source: str) -> str:
    """Return a query of the scaled source. `moments` alternates means and standard deviations."""
    columns = ", ".join(
        f"({name}::DOUBLE - {offset:.17e}) / {scale:.17e} AS {name}"
        for name, offset, scale in zip(names, moments[::2], moments[1::2], strict=True)
    )
    return f"SELECT * REPLACE ({columns}) FROM {source}"
