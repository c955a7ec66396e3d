"""Files written by Hugging Face, pandas, fastparquet and Spark, scaled, and read back by each."""

import os

import fastparquet
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.parquet import format as structs
from streamscale.parquet.footer import Footer
from streamscale.parquet.kernels import records
from streamscale.storage.readers import MemoryReader


def read_footer(path):
    return Footer(MemoryReader(pa.py_buffer(path.read_bytes())))


def standardize_values(values):
    return (values - np.mean(values)) / np.std(values)


# Hugging Face


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    os.environ["HF_HOME"] = str(tmp_path_factory.mktemp("hf"))
    module = pytest.importorskip("datasets")
    module.disable_progress_bars()
    return module


@pytest.fixture
def hugging_face_file(datasets, tmp_path):
    animal = datasets.ClassLabel(names=["cat", "dog", "eel"])
    columns = {
        "x": ([1, 3], datasets.Value("int32")),
        "animal": ([0, 2], animal),
        "image": ([{"bytes": b"any", "path": None}] * 2, datasets.Image(decode=False)),
        "pair": ([[1, 10], [3, 30]], datasets.List(datasets.Value("int8"), length=2)),
        "box": (
            [{"w": 1, "of": 1}, {"w": 3, "of": 2}],
            {"w": datasets.Value("int8"), "of": animal},
        ),
        "grid": ([[[1.0]], [[2.0]]], datasets.Array2D((1, 1), "float32")),
    }
    features = datasets.Features({name: feature for name, (_, feature) in columns.items()})
    data = {name: values for name, (values, _) in columns.items()}
    datasets.Dataset.from_dict(data, features).to_parquet(tmp_path / "in.parquet")
    return tmp_path / "in.parquet", features


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_hugging_face_keeps_the_features_of_other_columns(
    datasets, hugging_face_file, tmp_path, dtype
):
    source, features = hugging_face_file
    ss.scale(source, tmp_path / "out.parquet", columns=["x", "pair", "box.w"], dtype=dtype)
    after = datasets.Dataset.from_parquet(str(tmp_path / "out.parquet"), cache_dir=tmp_path)
    number = datasets.Value(dtype)
    assert after.features == dict(features) | {
        "x": number,
        "pair": datasets.List(number, length=2),
        "box": {"w": number, "of": features["animal"]},
    }
    assert (after[0]["x"], after[0]["pair"], after[1]["box"]) == (-1, [-1, -1], {"w": 1, "of": 2})


def test_class_label_is_skipped_unless_named(datasets, hugging_face_file, tmp_path):
    source, features = hugging_face_file
    for data in (source, pq.read_table(source)):
        assert ss.fit(data).columns == ["x"]
    assert ss.fit(source, columns="box.*").columns == ["box.w"]
    ss.scale(source, tmp_path / "out.parquet", columns="animal")
    after = datasets.Dataset.from_parquet(str(tmp_path / "out.parquet"), cache_dir=tmp_path)
    assert after.features == dict(features) | {"animal": datasets.Value("float64")}


# pandas and fastparquet

WRITERS = {
    "pyarrow": lambda frame, path: frame.to_parquet(path),
    "fastparquet": lambda frame, path: fastparquet.write(str(path), frame),
}
READERS = {
    "pyarrow": pd.read_parquet,
    "fastparquet": lambda path: fastparquet.ParquetFile(str(path)).to_pandas(),
}


@pytest.mark.parametrize("engine", WRITERS)
def test_pandas_reads_unscaled_columns_and_index_unchanged(tmp_path, engine):
    write = WRITERS[engine]
    read = READERS[engine]
    source = tmp_path / "in"
    source.mkdir()
    for rows in range(1, 13):  # so each file's copy of the schema differs
        columns = {
            "x": np.arange(rows, dtype=np.int32),
            "grade": pd.Categorical(np.arange(rows) * 5),
            "n": pd.array([None] + [7] * (rows - 1), "Int16"),
            "at": pd.date_range("2020", periods=rows, tz="Europe/Paris"),
        }
        write(
            pd.DataFrame(columns, pd.RangeIndex(100 * rows, 101 * rows)), source / f"{rows}.parquet"
        )
    scaler = ss.scale(source, tmp_path / "out", exclude="n")
    assert scaler.columns == ["x"]
    all_values = np.concatenate([np.arange(rows) for rows in range(1, 13)])
    for path in source.iterdir():
        before = read(path)
        expected = before.assign(x=(before["x"] - all_values.mean()) / all_values.std())
        pd.testing.assert_frame_equal(read(tmp_path / "out" / path.name), expected)


# Statistics


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("dictionary", [True, False])
def test_scaled_chunk_statistics_count_nans(write, tmp_path, dtype, dictionary):
    x = [1.0, 3.0, None, 1.0, 3.0, np.nan, np.nan, None]
    source = write({"x": x}, row_group_size=4, use_dictionary=dictionary)
    ss.scale(source, output := tmp_path / "out", dtype=dtype)
    footer = read_footer(output)
    statistics = footer.thrift.read_structs(
        structs.STATISTICS, footer.column_metadata["statistics"]["start"][:, 0]
    )
    assert statistics[["nans", "nulls"]].tolist() == [(0, 1), (2, 1)]
    extremes = [footer.thrift.get_bytes(statistics[end][0]) for end in ("min", "max")]
    assert np.frombuffer(b"".join(extremes), dtype).tolist() == [-1, 1]
    assert len(pq.read_table(output, filters=pc.field("x").is_nan())) == 2


# Spark

ROWS = 40_000  # a page of them takes several of Hadoop's frames


@pytest.fixture(scope="session")
def spark_directory(spark, tmp_path_factory):
    from pyspark.ml.feature import StringIndexer, VectorAssembler

    frame = spark.sql(
        "select int(id) x, string(id % 3) word, make_dt_interval(id) wait,"
        " make_ym_interval(id % 9) age, named_struct('w', id, 'wait', make_dt_interval(id)) box"
        f" from range(0, {ROWS}, 1, 1)"
    )
    frame = StringIndexer(inputCol="word", outputCol="code").fit(frame).transform(frame)
    frame = VectorAssembler(inputCols=["x", "code"], outputCol="vector").transform(frame)
    frame.write.parquet(str(path := tmp_path_factory.mktemp("spark") / "in"), compression="lz4")
    return path


def test_spark_reads_its_intervals_codes_and_vectors_as_before(spark, spark_directory, tmp_path):
    scaler = ss.scale(spark_directory, tmp_path / "out")
    assert scaler.columns == ["x"]
    before, after = (spark.read.parquet(str(path)) for path in (spark_directory, tmp_path / "out"))
    assert after.drop("x").schema == before.drop("x").schema
    assert after.drop("x", "age").tail(3) == before.drop("x", "age").tail(3)
    x = [row.x for row in after.select("x").collect()]
    np.testing.assert_allclose(x, standardize_values(np.arange(ROWS)), atol=1e-12)

    scaler.inverse_transform_files(tmp_path / "out", tmp_path / "back", dtype="original")
    assert spark.read.parquet(str(tmp_path / "back")).schema == before.schema


def test_scaled_spark_column_loses_ml_attributes(spark, spark_directory, tmp_path):
    assert ss.fit(spark_directory, columns="box.*").columns == ["box.w"]
    ss.scale(spark_directory, tmp_path / "out", columns=["code", "wait", "box.w"])
    before, after = (spark.read.parquet(str(path)) for path in (spark_directory, tmp_path / "out"))
    assert "ml_attr" in before.schema["code"].metadata
    assert after.schema["code"].metadata == {}
    assert after.schema["vector"] == before.schema["vector"]
    types = dict(after.dtypes)
    assert (types["wait"], types["box"]) == (
        "double",
        "struct<w:double,wait:interval day to second>",
    )
    assert after.select("wait").first().wait == pytest.approx(
        standardize_values(np.arange(ROWS))[0]
    )


@pytest.mark.parametrize("name", ["vector", "vector.values", "vector.type"])
def test_spark_ml_vector_error_suggests_vector_to_array(spark_directory, name):
    with pytest.raises(ss.DataError, match=r"Spark ML vector.*vector_to_array [^;]*$"):
        ss.fit(spark_directory, columns=name)


@pytest.mark.parametrize(("name", "codec"), [(None, records.LZ4), ("zstd", records.ZSTD)])
def test_hadoop_lz4_is_kept_or_recompressed(spark, spark_directory, tmp_path, name, codec):
    ss.scale(spark_directory, tmp_path / "out", compression=name)
    (source,) = spark_directory.glob("*.parquet")
    (output,) = (tmp_path / "out").glob("*.parquet")
    assert (read_footer(source).column_metadata["codec"] == records.LZ4).all()
    assert (read_footer(output).column_metadata["codec"] == codec).all()
    assert pq.read_table(output, columns=["x"])["x"][0].as_py() == pytest.approx(-(3**0.5), 1e-4)
    before, after = (spark.read.parquet(str(path)).drop("x", "age") for path in (source, output))
    assert after.tail(3) == before.tail(3)
    assert spark.read.parquet(str(output)).where("x > 0 and word = '1'").count() == ROWS // 6


def test_spark_reads_output_that_replaced_a_spark_file(spark, write, tmp_path):
    spark.range(0, 10, 1, 1).write.parquet(str(tmp_path / "spark"))
    (file,) = (tmp_path / "spark").glob("*.parquet")
    assert file.with_name(f".{file.name}.crc").exists()
    ss.scale(write({"x": [1.0, 3.0]}), file, save=tmp_path / "s.json", overwrite=True)
    assert [row.x for row in spark.read.parquet(str(file)).collect()] == [-1, 1]
