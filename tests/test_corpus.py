"""Files that other people's programs wrote."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from tests.oracles import (
    READERS,
    assert_same_column,
    assert_same_table,
    force_pyarrow_route,
    to_float_array,
)
from tests.support import CORPUS, needs_corpus

pytestmark = needs_corpus
FILES = sorted(CORPUS.glob("**/*.parq*")) if CORPUS.is_dir() else []
for_every_file = pytest.mark.parametrize("path", FILES, ids=lambda p: "/".join(p.parts[-2:]))


def read_table(path):
    return pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()


def select_scalable_columns(table):
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    values_by_name = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        dtype = column.type
        is_integer = pa.types.is_integer(dtype) or (pa.types.is_decimal(dtype) and dtype.scale == 0)
        if name not in index and (
            is_integer or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype)
        ):
            values = to_float_array(column)
            if np.isfinite(values).any() and not (is_integer and np.nanmax(abs(values)) >= 2**53):
                values_by_name[name] = values
    return values_by_name


def assert_standardized(actual, values, training):
    finite = training[np.isfinite(training)]
    with np.errstate(invalid="ignore"):  # signalling NaN
        expected = (values - finite.mean()) / (finite.std() if np.ptp(finite) else 1)
    tolerance = 1e-6 if actual.type == pa.float32() else 1e-10
    np.testing.assert_allclose(to_float_array(actual), expected, rtol=tolerance, atol=tolerance)


@for_every_file
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_corpus_file_is_scaled_or_has_nothing_to_scale(path, tmp_path, compression):
    before, output = read_table(path), tmp_path / "out.parquet"
    columns = select_scalable_columns(before)
    if not columns:
        with pytest.raises(ss.DataError, match=r"column|rows"):
            ss.scale(path, output)
        return
    if any(np.isinf(values).any() for values in columns.values()):
        with pytest.raises(ss.DataError, match="on_inf"):
            ss.scale(path, output)
    scaler = ss.scale(path, output, columns="*", on_inf="skip", compression=compression)
    assert scaler.columns == list(columns)

    after = read_table(output)
    assert after.column_names == before.column_names
    for name, old, new in zip(before.column_names, before.columns, after.columns, strict=True):
        if name in columns:
            assert_standardized(new, columns[name], columns[name])
            assert new.is_null().equals(old.is_null())
        else:
            assert_same_column(new, old)

    for reader in READERS.values():
        try:
            source_table = reader(path)
        except BaseException:  # polars panics on some
            continue
        if len(source_table) != len(before):  # it trusted a wrong row count, which outputs correct
            continue
        output_table = reader(output)
        for name in source_table.column_names:
            if name in columns:
                np.testing.assert_array_equal(
                    to_float_array(output_table[name]), to_float_array(after[name])
                )
            else:
                assert_same_column(output_table[name], source_table[name])


@pytest.mark.parametrize(
    "path", [p for p in FILES if select_scalable_columns(read_table(p))], ids=lambda p: p.name
)
def test_page_kernels_agree_with_pyarrow(path, tmp_path):
    scaler = ss.fit(path, columns="*", on_inf="skip")
    page_report = scaler.transform_files(path, tmp_path / "pages")
    with force_pyarrow_route():
        general = ss.fit(path, columns="*", on_inf="skip")
        pyarrow_report = scaler.transform_files(path, tmp_path / "general")
    assert_same_table(read_table(tmp_path / "pages"), read_table(tmp_path / "general"))
    assert page_report.columns == pyarrow_report.columns
    exact = ["count", "missing", "min", "max"]
    assert scaler.stats[exact].equals(general.stats[exact])
    for name in ("mean", "std"):
        assert (
            abs(scaler.stats[name] - general.stats[name]) <= 1e-12 * scaler.stats["scale"]
        ).all()


def test_sentinel_in_map_keys_is_rejected(tmp_path):
    source = CORPUS / "parquet-testing" / "map_no_value.parquet"
    with pytest.raises(ss.FormatError, match="my_map_no_v"):
        ss.scale(source, tmp_path / "out", {"my_map_no_v": "l2"}, missing_values=2)


def test_nested_directories_are_mirrored(tmp_path):
    source = CORPUS / "real" / "noaa_weather_dirs"
    scaler = ss.scale(source, tmp_path / "out", missing_values={"precipDepth": 9999})
    paths = sorted(path.relative_to(source) for path in source.rglob("*.parquet"))
    all_rows = pa.concat_tables(read_table(source / path) for path in paths)
    assert scaler.stats.filter(column="precipDepth")["mean"][0] == pytest.approx(7.3, abs=0.05)
    for path in paths:
        before, after = read_table(source / path), read_table(tmp_path / "out" / path)
        name = "temperature"
        assert_standardized(
            after[name], to_float_array(before[name]), to_float_array(all_rows[name])
        )
        assert pd.read_parquet(tmp_path / "out" / path).index.equals(before.to_pandas().index)


def test_error_names_map_column_if_no_column_is_numeric():
    with pytest.raises(ss.DataError, match="a map"):
        ss.fit(CORPUS / "real" / "fink_features_spark")


@pytest.mark.parametrize("method", ["standard", "l2"])
def test_embeddings_from_pandas(tmp_path, method):
    path = CORPUS / "real" / "embeddings_pandas.parquet"
    before = read_table(path)
    (name,) = (field.name for field in before.schema if pa.types.is_list(field.type))
    ss.scale(path, tmp_path / "out", method={name: method})
    matrix = np.array(before[name].to_pylist())
    standard = (matrix - matrix.mean(axis=0)) / matrix.std(axis=0)
    expected = (
        standard if method == "standard" else matrix / np.linalg.norm(matrix, axis=1)[:, None]
    )
    np.testing.assert_allclose(
        np.stack(pd.read_parquet(tmp_path / "out")[name]), expected, atol=1e-9
    )


def test_unscaled_int96_column_is_unchanged(write, tmp_path):
    table = read_table(CORPUS / "parquet-testing" / "int96_from_spark.parquet")
    table = table.append_column("x", pa.array(range(len(table))))
    source = write(table, use_deprecated_int96_timestamps=True, store_schema=False)
    ss.scale(source, tmp_path / "out")
    assert 9999 in [time.year for time in read_table(source)["a"].drop_null()[:3].to_pylist()]
    assert read_table(tmp_path / "out")["a"].equals(read_table(source)["a"])
