"""Runs a query on a table called `data`, in each database that a test can start."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

_POSTGRES_TYPES = {
    "string": "text",
    "int8": "smallint",
    "int64": "bigint",
    "float": "real",
    "double": "double precision",
    "bool": "boolean",
    "date32[day]": "date",
    "timestamp[us]": "timestamp",
    "list<item: double>": "double precision[]",
}
_ARROW_TYPES = {"float4": pa.float32(), "float8": pa.float64()}


def quote_name(name):
    return '"' + name.replace('"', '""') + '"'


def run_in_duckdb(query, table, table_name="data"):
    with duckdb.connect() as database:
        database.register("arrow_table", table)
        database.execute(f"CREATE SCHEMA sales; CREATE TABLE {table_name} AS FROM arrow_table")
        return database.sql(query).to_arrow_table()


def run_in_sqlite(query, table):
    columns = [map(_convert_to_sqlite, column.to_pylist()) for column in table.columns]
    column_names = ", ".join(map(quote_name, table.column_names))
    placeholders = ", ".join("?" * table.num_columns)
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(f"CREATE TABLE data ({column_names})")
        rows = zip(*columns, strict=True)
        database.executemany(f"INSERT INTO data VALUES ({placeholders})", rows)
        cursor = database.execute(query)
        result_columns = [list(values) for values in zip(*cursor.fetchall(), strict=True)]
        return pa.table(result_columns, [description[0] for description in cursor.description])


def _convert_to_sqlite(value):
    """Return numbers and None as they are, and any other value as text."""
    return value if isinstance(value, int | float | None) else str(value)


def run_in_spark(session, query, table):
    with tempfile.TemporaryDirectory() as directory:
        pq.write_table(table, f"{directory}/data.parquet")
        session.read.parquet(directory).createOrReplaceTempView("data")
        return session.sql(query).toArrow()


@contextmanager
def start_postgres_server():
    """Yield a connection to a new server, which listens only on a socket in its own directory."""
    psycopg = pytest.importorskip("psycopg")
    debian_directories = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
    pg_ctl_path = shutil.which(
        "pg_ctl", path=os.pathsep.join([*debian_directories, os.environ["PATH"]])
    )
    if pg_ctl_path is None:
        pytest.skip("PostgreSQL is not installed")
    user = "nobody" if os.getuid() == 0 else None  # it refuses to run as root

    with tempfile.TemporaryDirectory() as directory:

        def run_pg_ctl(*arguments):
            command = [pg_ctl_path, "--silent", "-D", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True)

        if user:
            shutil.chown(directory, user)
        run_pg_ctl(
            "init", "-o", "--username=test --auth=trust --no-sync --encoding=UTF8 --locale=C"
        )
        run_pg_ctl("start", "-l", f"{directory}/log", "-o", f"-h '' -k {directory} -F")
        try:
            settings = {"host": directory, "user": "test", "dbname": "postgres", "autocommit": True}
            with psycopg.connect(**settings) as connection:
                yield connection
        finally:
            run_pg_ctl("stop", "-m", "immediate")


def run_in_postgres(connection, query, table):
    sql_types = (
        _POSTGRES_TYPES.get(str(arrow_type), "numeric") for arrow_type in table.schema.types
    )
    definitions = map("{} {}".format, map(quote_name, table.column_names), sql_types)
    connection.execute(f"DROP TABLE IF EXISTS data; CREATE TABLE data ({', '.join(definitions)})")
    with connection.cursor().copy("COPY data FROM STDIN") as copy:
        for row in zip(*(column.to_pylist() for column in table.columns), strict=True):
            copy.write_row(row)
    cursor = connection.execute(query, binary=True)
    results = {}
    for column, values in zip(
        cursor.description, zip(*cursor.fetchall(), strict=True), strict=True
    ):
        results[column.name] = pa.array(values, _ARROW_TYPES.get(column.type_display))
    return pa.table(results)
