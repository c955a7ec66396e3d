"""Any table, any options, any interface: the result is NumPy's, or the job raises an error.

Each seed draws one case. `STREAMSCALE_EXAMPLES=5000` makes a long run.
"""

import datetime
import os
from dataclasses import dataclass
from decimal import Decimal
from importlib.util import find_spec

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import zarr
from scipy import sparse

import streamscale as ss
from tests import reference

SEEDS = range(3 * int(os.environ.get("STREAMSCALE_EXAMPLES", 60)))
NAMES = [
    "x",
    "log",
    "a b",
    "a=b",
    "a,b|c",
    "温度",
    "^x$",
    'q"r',
    "it's",
    "[0]",
    "select",
    "column_0",
]
TYPES = [pa.float64(), pa.float32(), pa.int8(), pa.uint16(), pa.int64(), pa.decimal128(9, 2)]
KEYS = [
    pa.array([-1, 7, None]),
    pa.array([1.0, 2.5, None]),
    pa.array(["a b", "ü/=", None]),
    pa.array([True, False]),
    pa.array([datetime.date(2024, 1, day) for day in (1, 2, 3)]),
    pa.array([datetime.datetime(2024, 1, 1, hour) for hour in (0, 12)]),
]
SENTINEL = 99
FIRST_OPERATIONS = [
    "fill(0)",
    "fill(mean)",
    "fill(median)",
    "clip(2, 40)",
    "clip(low=1.5)",
    "winsorize(0.1, 0.9)",
]
ELEMENTWISE_OPERATIONS = ["log", "log1p", "asinh", "squash(20)", "affine(1, -2)"]
SCALERS = ["standard", "minmax(-1, 1)", "mean", "maxabs", "robust", "mad", "percentile(5, 95)"]
UNWEIGHTED_OPERATIONS = (
    "median",
    "winsorize",
    "robust",
    "mad",
    "percentile",
    "quantile",
    "power",
    "boxcox",
)


@dataclass
class Case:
    rng: np.random.Generator
    directory: object
    table: pa.Table
    methods: dict
    options: dict

    @property
    def names(self):
        return list(self.methods)

    def choose_item(self, choices):
        return choices[self.rng.integers(len(choices))]

    def make_path(self, name="data"):
        return self.directory / f"{self.rng.integers(1 << 40)}-{name}"


def draw_case(seed, directory):
    rng = np.random.default_rng(seed)
    case = Case(rng, directory, None, {}, {})
    row_count = int(rng.choice([250, 400, 3000]))
    keys = case.choose_item(KEYS)
    columns = {
        "row": np.arange(row_count),
        "key": keys.take(rng.integers(len(keys), size=row_count)),
        "part": rng.choice(["early", "late"], row_count, p=[0.8, 0.2]),
        "weight": rng.integers(0, 4, row_count) / 2,
    }
    for name in rng.choice(NAMES, rng.integers(1, 4), replace=False).tolist():
        columns[name] = draw_column(case, row_count)
        case.methods[name] = draw_method(case)
    case.table = pa.table(columns)

    methods = " ".join(case.methods.values())
    rejects_weights = any(name in methods for name in UNWEIGHTED_OPERATIONS)
    candidate_options = {
        "by": "key",
        "where": "part = 'early'",
        "weights": None if rejects_weights else "weight",
        "missing_values": SENTINEL,
        "ddof": 1,
        "dtype": "float32",
    }
    case.options = {name: value for name, value in candidate_options.items() if rng.random() < 0.3}
    return case


def draw_column(case, row_count):
    rng = case.rng
    dtype = case.choose_item(TYPES)
    values = np.minimum(np.round(1 + rng.gamma(2, 8, row_count), case.choose_item([0, 2])), 120)
    values[rng.random(row_count) < 0.03] = SENTINEL
    is_null = rng.random(row_count) < case.choose_item([0, 0.1])
    if pa.types.is_decimal(dtype):
        return pa.array([Decimal(f"{value:.2f}") for value in values], dtype, mask=is_null)
    if pa.types.is_floating(dtype):
        values[rng.random(row_count) < case.choose_item([0, 0.1])] = np.nan
    return pa.array(values.astype(dtype.to_pandas_dtype()), mask=is_null)


def draw_optional(case, choices, counts=(0, 1)):
    """Return a list of one of `choices`, or an empty list."""
    return [case.choose_item(choices)] * case.choose_item(counts)


def draw_method(case):
    operations = draw_optional(case, FIRST_OPERATIONS)
    if case.rng.random() < 0.2:
        # Ranks jump at ties, so only operations that round nothing come before `quantile`.
        if operations == ["fill(mean)"]:
            operations = []
        operations.append(case.choose_item(["quantile(n=33)", "power"]))
    else:
        operations += draw_optional(case, ELEMENTWISE_OPERATIONS)
        operations.append(case.choose_item(SCALERS))
        operations += draw_optional(case, ["squash(3)", "fill(0)", "minmax"], (0, 0, 1))
    return " | ".join(operations)


def compute_expected(case):
    table = case.table
    options = case.options
    is_training = np.full(len(table), True)
    if "where" in options:
        is_training = np.array(table["part"].to_pylist()) == "early"
    keys = table["key"].to_pylist() if "by" in options else [0] * len(table)
    result = np.empty((len(table), len(case.names)))
    for index, (name, method) in enumerate(case.methods.items()):
        values = to_floats(table[name].to_pylist())[:, None]
        if "missing_values" in options:
            values[values == SENTINEL] = np.nan
        for key in set(keys):
            is_in_group = np.array([other == key for other in keys])
            is_counted = is_in_group & is_training
            weights = table["weight"].to_numpy()[is_counted] if options.get("weights") else None
            scaled = reference.apply_method(
                method, values[is_counted], values[is_in_group], weights, options.get("ddof", 0)
            )
            result[is_in_group, index] = scaled[:, 0]
    return result


def to_floats(values):
    return np.array([np.nan if value is None else float(value) for value in values])


# Sources that hold the table.


def write_pyarrow_file(case):
    layouts = [{}, {"use_dictionary": False}, {"data_page_version": "2.0", "compression": "zstd"}]
    sizes = {
        "row_group_size": case.choose_item([97, 10_000]),
        "data_page_size": case.choose_item([200, 1 << 20]),
    }
    path = case.make_path()
    pq.write_table(case.table, path, **case.choose_item(layouts), **sizes)
    return path


def write_polars_file(case):
    path = case.make_path()
    pl.from_arrow(case.table).write_parquet(path)
    return path


def write_pyarrow_partitions(case):
    path = case.make_path()
    pq.write_to_dataset(case.table, path, partition_cols=[case.choose_item(["key", "part"])])
    return path


def write_polars_partitions(case):
    path = case.make_path()
    pl.from_arrow(case.table).write_parquet(path, partition_by="key")
    return path


def write_duckdb_partitions(case):
    path = case.make_path()
    duckdb.connect().from_arrow(case.table).write_parquet(str(path), partition_by=["part", "key"])
    return path


def to_pandas_frame(case):
    return case.table.to_pandas()


FILES = [
    write_pyarrow_file,
    write_polars_file,
    write_pyarrow_partitions,
    write_polars_partitions,
    write_duckdb_partitions,
]
FRAMES = [lambda case: case.table, lambda case: pl.from_arrow(case.table), to_pandas_frame]
QUERIES = [
    lambda case: pl.scan_parquet(write_polars_file(case)),
    lambda case: pyarrow.dataset.dataset(write_pyarrow_file(case)),
]


def fit_scaler(case):
    options = {"method": case.methods, "columns": case.names, **case.options}
    if case.rng.random() < 0.25:
        first = ss.fit(case.table.slice(0, 120), **options)
        add_rows = case.choose_item(
            [first.update, lambda rows: ss.merge(first, ss.fit(rows, **options))]
        )
        try:
            return add_rows(case.table.slice(120))
        except ss.OptionError as error:
            if "merge" not in str(error):  # the method is not mergeable
                raise
    scaler = ss.fit(case.choose_item(FILES + FRAMES + QUERIES)(case), **options)
    if case.rng.random() < 0.5:
        scaler.save(path := case.make_path())
        return ss.load(path)
    return scaler


# Interfaces that apply a scaler. Each returns a matrix in the order of the table's rows.


def to_sorted_matrix(case, *tables):
    rows = sorted((row for t in tables for row in pa.table(t).to_pylist()), key=lambda r: r["row"])
    return np.column_stack([to_floats([row[name] for row in rows]) for name in case.names])


def to_raw_matrix(case):
    return to_sorted_matrix(case, case.table)


def apply_to_files(case, scaler):
    source = case.choose_item(FILES)(case)
    output = case.make_path()
    scaler.transform_files(source, f"{output}/")
    written = (path for path in output.rglob("*") if path.is_file() and path.name != "_SUCCESS")
    return to_sorted_matrix(case, *(pq.ParquetFile(path).read() for path in written))


def apply_by_scan(case, scaler):
    return to_sorted_matrix(case, scaler.scan(case.choose_item(FILES)(case)).collect())


def apply_to_frame(case, scaler):
    return to_sorted_matrix(case, scaler.transform(case.choose_item(FRAMES)(case)))


def apply_to_lazy_frame(case, scaler):
    return to_sorted_matrix(case, scaler.transform(pl.from_arrow(case.table).lazy()).collect())


def apply_to_single_rows(case, scaler):
    rows = [scaler.transform(row) for row in case.table.slice(0, 40).to_pylist()]
    return np.array([to_floats([row[name] for name in case.names]) for row in rows])


def apply_to_row_list(case, scaler):
    rows = scaler.transform(case.table.to_pylist())
    return np.array([to_floats([row[name] for name in case.names]) for row in rows])


def apply_in_batches(case, scaler):
    shuffle = case.choose_item([False, True])
    batches = scaler.batches(case.choose_item(FILES)(case), 64, label="row", shuffle=shuffle)
    features, rows = map(np.concatenate, zip(*batches, strict=True))
    return features[np.argsort(rows)]


def apply_polars_export(case, scaler):
    return to_sorted_matrix(case, pl.from_arrow(case.table).with_columns(scaler.to_polars()))


def apply_sql_export(case, scaler):
    database = duckdb.connect()
    database.register("data", case.table)
    return to_sorted_matrix(case, database.sql(scaler.to_sql("data")).to_arrow_table())


def apply_to_array(case, scaler):
    return scaler.transform(np.array(to_raw_matrix(case), order=case.choose_item("CF")))


def to_raw_tensor(case):
    """Return the values in three axes, with the columns along the last."""
    return np.array(
        to_raw_matrix(case).reshape(5, -1, len(case.names)), order=case.choose_item("CF")
    )


def apply_to_npy(case, scaler):
    np.save(source := case.make_path("a.npy"), to_raw_tensor(case))
    scaler.transform_files(source, output := case.make_path("b.npy"))
    return np.load(output).reshape(-1, len(case.names))


def apply_to_zarr(case, scaler):
    data = zarr.create_array({}, data=to_raw_tensor(case), chunks=(2, 37, 2))
    out = zarr.create_array({}, shape=data.shape, dtype="float64", chunks=(3, 100, 1))
    return scaler.transform(data, out=out)[:].reshape(-1, len(case.names))


def apply_to_nested_lists(case, scaler):
    rows = case.table.select(["row", "key"])
    for name in case.names:
        inner = pa.FixedSizeListArray.from_arrays(case.table[name].combine_chunks(), 1)
        rows = rows.append_column(name, pa.ListArray.from_arrays(range(len(inner) + 1), inner))
    scaled = scaler.transform(rows, columns={name: name for name in case.names})
    return np.column_stack([to_floats(x for ((x,),) in scaled[n].to_pylist()) for n in case.names])


def apply_onnx_export(case, scaler):
    import onnxruntime

    session = onnxruntime.InferenceSession(scaler.to_onnx(input_type="float64").SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: to_raw_matrix(case)})[0]


def apply_sklearn_export(case, scaler):
    import pandas as pd

    return np.asarray(
        scaler.to_sklearn().transform(pd.DataFrame(to_raw_matrix(case), columns=case.names))
    )


TABLE_INTERFACES = [
    apply_to_files,
    apply_by_scan,
    apply_to_frame,
    apply_to_lazy_frame,
    apply_to_single_rows,
    apply_to_row_list,
    apply_to_nested_lists,
    apply_in_batches,
    apply_polars_export,
    apply_sql_export,
]
SKLEARN_LIMITS = {
    "missing_values": "the missing_values of",
    "power": "the power transform of",
    "quantile": "the tied quantiles of",
    "l1": "a norm of columns",
    "l2": "a norm of columns",
}
MATRIX_INTERFACES = [apply_to_array, apply_to_npy, apply_to_zarr, apply_sklearn_export]
if find_spec("onnxruntime"):  # it has no build for Python 3.15
    MATRIX_INTERFACES.append(apply_onnx_export)


def is_documented_limit(interface, case, error):
    """Return whether docs/exports.md lets this export refuse this case, for the stated reason.

    Only the export to scikit-learn has limits that the generated cases can reach.
    """
    features = " ".join([*case.methods.values(), *case.options])
    reasons = [reason for feature, reason in SKLEARN_LIMITS.items() if feature in features]
    return interface is apply_sklearn_export and any(reason in str(error) for reason in reasons)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_interface_agrees_with_numpy(seed, tmp_path):
    case = draw_case(seed, tmp_path)
    try:
        expected = compute_expected(case)
    except reference.OutsideDomain:
        with pytest.raises(ss.DataError, match="log"):
            apply_to_frame(case, fit_scaler(case))
        return

    scaler = fit_scaler(case)
    interfaces = TABLE_INTERFACES + ([] if "by" in case.options else MATRIX_INTERFACES)
    for interface in (apply_to_files, case.choose_item(interfaces), case.choose_item(interfaces)):
        try:
            actual = interface(case, scaler)
        except ss.OptionError as error:
            if not is_documented_limit(interface, case, error):
                raise
            actual = apply_polars_export(case, scaler)  # an export that has none of those limits
        assert len(actual) == (40 if interface is apply_to_single_rows else len(expected))
        tolerance = 2e-3 if "power" in str(case.methods) else 1e-5
        np.testing.assert_allclose(
            actual,
            expected[: len(actual)],
            tolerance,
            tolerance,
            err_msg=f"{interface.__name__}: {case}",
        )


ARRAYS = [np.asarray, np.asfortranarray, lambda x: zarr.create_array({}, data=x, chunks=(70, 2))]
SPARSE = [sparse.csr_array, sparse.csc_matrix, sparse.coo_array]
ZERO_PRESERVING_OPERATIONS = [
    "log1p",
    "asinh",
    "squash(20)",
    "maxabs",
    "winsorize(0, 0.9)",
    "clip(high=40)",
]


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_fit_on_every_array_type_agrees_with_numpy(seed, tmp_path):
    rng = np.random.default_rng(seed)
    case = Case(rng, tmp_path, None, {}, {})
    values = 2 + rng.gamma(2, 8, (300, case.choose_item([2, 7, 600]))).round(
        case.choose_item([0, 2])
    )
    is_sparse = seed % 2 == 1
    if is_sparse:
        values *= rng.random(values.shape) < 0.5
        method = " | ".join([case.choose_item(ZERO_PRESERVING_OPERATIONS), "maxabs"])
    else:
        method = " | ".join(
            [
                case.choose_item(FIRST_OPERATIONS),
                case.choose_item(ELEMENTWISE_OPERATIONS),
                case.choose_item(SCALERS),
            ]
        )
    values[rng.random(values.shape) < case.choose_item([0, 0.05])] = np.nan
    axis = case.choose_item([0, 1])
    data = case.choose_item(SPARSE if is_sparse else ARRAYS)(np.moveaxis(values, 1, axis))
    try:
        expected = reference.apply_method(method, values, values, None, 0)
    except reference.OutsideDomain:
        with pytest.raises(ss.DataError, match="log"):
            ss.fit(data, method, axis=axis)
        return
    actual = ss.fit(data, method, axis=axis).transform(data)
    actual = np.moveaxis(actual.toarray() if is_sparse else actual, axis, 1)
    np.testing.assert_allclose(actual, expected, 1e-9, 1e-9, err_msg=method)
