import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from streamscale.tuning import override_tuning

# Before any client exists: no test may look for credentials beyond this machine.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"

settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("STREAMSCALE_EXAMPLES", 60)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def tune():
    """Return a function that replaces fields of `Tuning` until the test ends."""
    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(override_tuning(**changes))


@pytest.fixture
def write(tmp_path):
    """Return a function that writes a table or a dict as Parquet, and returns its path."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write_table(table, name="in.parquet", **options):
        path = Path(tmp_path, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(table), path, **options)
        return path

    return write_table


@pytest.fixture
def scaled(write, tmp_path):
    """Return a function that scales the values of a column `x` from file to file."""
    import pyarrow.parquet as pq

    import streamscale as ss

    def scale_values(values, **options):
        output = tmp_path / "out.parquet"
        ss.scale(write({"x": values}), output, overwrite=True, **options)
        return pq.read_table(output)["x"].to_pylist()

    return scale_values


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    sql = pytest.importorskip("pyspark.sql")
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with sql.SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as session:
        yield session
