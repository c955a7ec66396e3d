"""The inputs of the benchmarks, and the directory that caches them. Most take 300 MB."""

import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bench import tables, writers
from bench.tables import TRIP_MEASURES, create_noise_factory, list_feature_names
from bench.writers import Writer, WriteRequest, create_directory_writer, create_file_writer


@dataclass(frozen=True)
class Dataset:
    name: str
    write: Writer
    row_count: int
    columns: tuple[str, ...] = ()
    """The columns to scale; empty for all."""
    codec: str = "snappy"
    origin: Dataset | None = None
    """The dataset that `write` converts, if it generates no rows itself."""
    size_factor: float = 1

    def scale_size(self, factor: float) -> Dataset:
        """Return the same data, `factor` times as large."""
        path = Path(self.name)
        name = f"{path.stem}-{factor:.0%}{path.suffix}".replace("%", "pc")
        origin = self.origin and self.origin.scale_size(factor)
        return replace(self, name=name, origin=origin, size_factor=self.size_factor * factor)

    def convert_to(self, name: str, write: Writer, **changes: object) -> Dataset:
        """Return the dataset that `write` makes from this one's file."""
        return replace(self, name=name, write=write, origin=self, **changes)


@dataclass(frozen=True)
class DataDirectory:
    """The inputs from one seed, at one fraction of their full size, and their results."""

    root: Path
    size_factor: float
    seed: int

    @property
    def path(self) -> Path:
        return self.root / f"size-{self.size_factor:g}-seed-{self.seed}"

    @property
    def results_path(self) -> Path:
        return self.path / "results.json"

    @property
    def kernel_directory(self) -> Path:
        return self.root / "kernels"

    def ensure_dataset(self, dataset: Dataset) -> Path:
        """Return the path of `dataset`, after writing it if it does not exist."""
        path = self.path / dataset.name
        if path.exists():
            return path
        origin_path = dataset.origin and self.ensure_dataset(dataset.origin)
        print(f"generating {dataset.name}", flush=True)
        self.path.mkdir(parents=True, exist_ok=True)
        size_factor = self.size_factor * dataset.size_factor
        row_count = round(dataset.row_count * size_factor)
        # An interrupted run must leave nothing that looks complete.
        with tempfile.TemporaryDirectory(dir=self.path) as staging_directory:
            staged_path = Path(staging_directory, dataset.name)
            dataset.write(WriteRequest(staged_path, row_count, size_factor, self.seed, origin_path))
            staged_path.rename(path)
        return path


def reset_directory(directory: Path) -> Path:
    """Make `directory` exist and be empty, and return it."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    return directory


def merge_row_groups(dataset: Dataset) -> Dataset:
    return dataset.convert_to(f"one-group-{dataset.name}", writers.write_one_row_group)


def build_trip_dataset(name: str, write: Writer, row_count: int = 14_700_000) -> Dataset:
    return Dataset(name, write, row_count, TRIP_MEASURES)


TAXI = build_trip_dataset("taxi.parquet", create_file_writer(tables.make_trips))
TPCH = Dataset(
    "lineitem.parquet",
    writers.write_lineitem,
    7_500_000,
    ("l_quantity", "l_extendedprice", "l_discount", "l_tax"),
)
DENSE = Dataset("dense.parquet", create_file_writer(create_noise_factory(16)), 2_270_000)

BY_POLARS = TAXI.convert_to("taxi-polars.parquet", writers.write_with_polars, codec="zstd")
BY_DUCKDB = TAXI.convert_to("taxi-duckdb.parquet", writers.write_with_duckdb)
BY_SPARK = TAXI.convert_to("taxi-spark", writers.write_with_spark)
CSV = TAXI.convert_to("taxi.csv", writers.write_csv, row_count=11_000_000)
V1_PAGES = build_trip_dataset(
    "taxi-v1.parquet", create_file_writer(tables.make_trips, data_page_version="1.0")
)
FLEET = build_trip_dataset("fleet.parquet", create_file_writer(tables.make_fleet_trips), 13_200_000)
SENTINELS = build_trip_dataset(
    "sentinels.parquet", create_file_writer(tables.make_trips_with_sentinels)
)
SMALL_FILES = build_trip_dataset(
    "taxi-5000-files", create_directory_writer(tables.make_trips, 2000), 10_000_000
)
DAYS = build_trip_dataset(
    "taxi-2001-files", create_directory_writer(tables.make_trips, 5000), 10_005_000
)
PARTS = build_trip_dataset("taxi-parts", create_directory_writer(tables.make_trips, 1_000_000))
MONTHS = build_trip_dataset("taxi-months", writers.write_month_partitions)
ONE_MEGABYTE = build_trip_dataset("taxi-1mb.parquet", create_file_writer(tables.make_trips), 48_000)

CLICKS = Dataset(
    "clicks.parquet", create_file_writer(tables.make_clicks), 18_000_000, list_feature_names(13)
)
PANEL = Dataset(
    "panel.parquet", create_file_writer(tables.make_panel), 2_950_000, list_feature_names(12)
)
WIDE = Dataset(
    "wide.parquet", create_file_writer(create_noise_factory(1000, np.float32), 5000), 55_000
)
HALF_NULL = Dataset(
    "half-null.parquet", create_file_writer(create_noise_factory(16, null_fraction=0.5)), 4_270_000
)
STRINGS = Dataset(
    "reviews.parquet",
    create_file_writer(tables.make_reviews, 1 << 18),
    1_860_000,
    ("price", "votes"),
)
ENCODED = Dataset(
    "telemetry.parquet",
    create_file_writer(
        tables.make_telemetry,
        compression="zstd",
        use_dictionary=False,
        column_encoding=dict.fromkeys(["time", *list_feature_names(4)], "DELTA_BINARY_PACKED")
        | dict.fromkeys(list_feature_names(8)[4:], "BYTE_STREAM_SPLIT"),
    ),
    10_400_000,
    list_feature_names(8),
    codec="zstd",
)
VECTORS = Dataset(
    "vectors.parquet", create_file_writer(tables.make_vectors, 10_000), 96_000, ("embedding",)
)
LISTS = replace(VECTORS, name="lists.parquet", write=create_file_writer(tables.make_lists, 10_000))
EPISODES = Dataset(
    "episodes",
    create_directory_writer(tables.make_episode, 300),
    600_000,
    ("observation.state", "action"),
)
LONG_EPISODES = replace(
    EPISODES,
    name="long-episodes",
    write=create_directory_writer(tables.make_episode, 1200),
    row_count=2_400_000,
)

SENSORS = Dataset(
    "sensors.parquet",
    create_file_writer(tables.make_sensor_series),
    2_000_000,
    list_feature_names(8),
)

IN_MEMORY = Dataset(
    "array.parquet", create_file_writer(create_noise_factory(16), use_dictionary=False), 4_000_000
)
NPY = Dataset("array.npy", writers.write_npy, 16_000_000)
ZARR = Dataset("array.zarr", writers.write_zarr, 1_300_000)
SPARSE = Dataset("sparse.npz", writers.write_sparse_matrix, 500_000)

MANY_FILES = Dataset(
    "10000-files", create_directory_writer(create_noise_factory(4), 1000), 10_000_000
)
MANY_ROW_GROUPS = Dataset(
    "10000-row-groups.parquet", create_file_writer(create_noise_factory(4), 1000), 10_000_000
)
MANY_COLUMNS = Dataset("10000-columns.parquet", writers.write_many_columns, 2000)
