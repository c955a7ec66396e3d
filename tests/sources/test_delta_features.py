# ruff: noqa: F401, F811
"""Tables whose files differ from what they contribute. `deltalake`'s own scan is the oracle."""

import datetime

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.s3 import s3
from tests.sources.delta_log import (
    commit_actions,
    create_field,
    create_metadata,
    create_protocol,
    create_struct,
    delete_rows,
    write_data_file,
)
from tests.stores import azure_store, gcs_store, s3_store, store

deltalake = pytest.importorskip("deltalake")

KEY = create_field("key", "string")
X = create_field("x", "double")


@pytest.fixture
def table(tmp_path):
    return tmp_path / "table"


def create_rows(start, stop):
    return {"key": [f"{i:03}" for i in range(start, stop)], "x": np.arange(start, stop) ** 1.5}


def create_two_files(table):
    """Return the `add` action of the first, which has ten row groups."""
    added = write_data_file(table, "a.parquet", create_rows(0, 100), row_group_size=10)
    other = write_data_file(table, "b.parquet", create_rows(100, 110))
    commit_actions(table, create_protocol("deletionVectors"), create_metadata(KEY, X), added, other)
    return added


def read_oracle(table):
    return pl.DataFrame(deltalake.DeltaTable(table).scan()).sort("key")


def assert_interfaces_match(table, expected, **options):
    """Check the fit, files, `scan` and `batches` against the table's rows in memory."""
    output = table.parent / "out"
    scaler = ss.scale(table, output, **options)
    assert_frame_equal(scaler.stats, ss.fit(expected, **options).stats)
    scaled = scaler.transform(expected)
    assert_frame_equal(pl.read_parquet(output / "*.parquet").sort("key"), scaled)
    assert_frame_equal(scaler.scan(table).collect().sort("key"), scaled)
    schemas = [pq.read_schema(path) for path in output.glob("*.parquet")]
    assert all(schema.equals(schemas[0]) for schema in schemas)
    batches = np.concatenate(list(scaler.batches(table, 7)))
    expected_batches = np.concatenate(list(scaler.batches(expected, 7)))
    np.testing.assert_allclose(np.sort(batches, 0), np.sort(expected_batches, 0))


@pytest.mark.parametrize("storage_type", ["u", "i", "p"])
def test_deleted_rows_are_not_read(table, storage_type):
    delete_rows(table, create_two_files(table), [0, 7, *range(10, 21), 64], storage_type)
    expected = read_oracle(table)
    assert len(expected) == 96
    assert_interfaces_match(table, expected)


def test_file_with_every_row_deleted(table):
    delete_rows(table, create_two_files(table), range(100))
    assert_interfaces_match(table, read_oracle(table))


def test_deletion_vector_applies_to_filters_parts_and_shards(table, tmp_path):
    delete_rows(table, create_two_files(table), [3, 50, 99])
    expected = read_oracle(table)
    scaler = ss.fit(table, "robust", where="key < '060'")
    assert_frame_equal(scaler.stats, ss.fit(expected.filter(pl.col("key") < "060"), "robust").stats)
    assert scaler.transform_files(table, tmp_path / "out", part_size=1024).files > 2
    assert_frame_equal(pl.read_parquet(tmp_path / "out/*.parquet"), scaler.transform(expected))
    shards = [scaler.batches(table, 8, shard=(index, 3), extra="key") for index in range(3)]
    keys = [key for shard in shards for _, extra in shard for key in extra["key"]]
    assert sorted(keys) == expected["key"].to_list()


def test_deletion_vector_in_a_store(table, store):
    delete_rows(table, create_two_files(table), [1, 99])
    store.upload(table, "lake/table")
    assert_frame_equal(
        ss.fit(store.build_uri("lake/table")).stats, ss.fit(read_oracle(table)).stats
    )


def test_new_deletion_vector_outdates_outputs_and_statistics(table, tmp_path):
    added = delete_rows(table, create_two_files(table), [1])
    output = tmp_path / "out"
    scaler = ss.fit(table)
    scaler.transform_files(table, output, incremental=True)
    assert scaler.transform_files(table, output, incremental=True).unchanged == 2
    assert scaler.update(table, incremental=True).rows == 109

    delete_rows(table, added, [1, 2])
    report = scaler.transform_files(table, output, incremental=True, overwrite=True)
    assert (report.replaced, report.unchanged) == (1, 1)
    assert_frame_equal(pl.read_parquet(output / "*.parquet"), scaler.transform(read_oracle(table)))
    with pytest.raises(ss.DataError, match=r"a\.parquet"):
        scaler.update(table, incremental=True)


def test_corrupt_or_missing_deletion_vector_is_an_error(table):
    delete_rows(table, create_two_files(table), [1])
    (path,) = table.glob("ab/*.bin")
    content = bytearray(path.read_bytes())
    content[-6] ^= 2
    path.write_bytes(content)
    with pytest.raises(ss.FormatError, match=table.name):
        ss.fit(table)
    path.unlink()
    with pytest.raises(ss.NotFoundError, match=path.name):
        ss.fit(table)


@pytest.mark.parametrize("string_type", [pa.string(), pa.string_view(), pa.large_string()])
def test_file_with_the_table_schema_is_rewritten_page_by_page(table, tmp_path, string_type):
    rows = pa.table(create_rows(0, 9), pa.schema({"key": string_type, "x": pa.float64()}))
    added = write_data_file(table, "a.parquet", rows, compression="gzip")
    other = write_data_file(table, "b.parquet", create_rows(9, 20), compression="gzip")
    commit_actions(table, create_protocol("deletionVectors"), create_metadata(KEY, X), added, other)
    delete_rows(table, other, [1])
    ss.scale(table, tmp_path / "out")
    output = pq.ParquetFile(tmp_path / "out/a.parquet")
    assert output.metadata.row_group(0).column(0).compression == "GZIP"
    assert output.schema_arrow.types == [pa.string(), pa.float64()]
    assert all(key.startswith((b"streamscale", b"ARROW:")) for key in output.metadata.metadata)


def test_row_tracking_columns_are_hidden(table):
    hidden = {"_row-id-col-1a2b": np.arange(5) * 7, "_row-commit-version-col-3c4d": np.arange(5)}
    commit_actions(
        table,
        create_protocol(writer_features=["rowTracking", "domainMetadata"]),
        create_metadata(KEY, X),
        write_data_file(table, "a.parquet", create_rows(0, 5) | hidden),
        write_data_file(table, "b.parquet", create_rows(5, 9)),
    )
    assert_interfaces_match(table, read_oracle(table))


def test_added_and_widened_columns_give_one_schema(table):
    day = datetime.datetime(2024, 1, 1)
    old_rows = {
        "key": ["a", "b"],
        "count": pa.array([1, 2], pa.int32()),
        "code": pa.array([5, 6], pa.int32()),
        "day": [day.date(), None],
    }
    new_rows = {"key": ["c"], "count": [2**40], "code": [2**41], "day": [day], "x": [1.5]}
    fields = [create_field("count", "long"), create_field("code", "long")]
    commit_actions(
        table,
        create_protocol("typeWidening", "timestampNtz"),
        create_metadata(KEY, *fields, create_field("day", "timestamp_ntz"), X),
        write_data_file(table, "a.parquet", old_rows),
        write_data_file(table, "b.parquet", new_rows),
    )
    expected = pl.DataFrame(  # deltalake's scan does not support type widening
        {
            "key": ["a", "b", "c"],
            "count": [1, 2, 2**40],
            "code": [5, 6, 2**41],
            "day": [day, None, day],
            "x": [None, None, 1.5],
        }
    )
    assert_interfaces_match(table, expected, exclude="code")


def test_int96_timestamps_get_the_table_type(table):
    rows = create_rows(0, 2) | {"time": [datetime.datetime(2024, 1, 1, 1, 2, 3, 4), None]}
    commit_actions(
        table,
        create_protocol(),
        create_metadata(KEY, X, create_field("time", "timestamp")),
        write_data_file(
            table, "a.parquet", rows, use_deprecated_int96_timestamps=True, store_schema=False
        ),
    )
    assert_interfaces_match(table, read_oracle(table))


def test_files_that_deltalake_rewrote_give_one_schema(table):
    deltalake.write_deltalake(table, pa.table(create_rows(0, 5)))
    deltalake.DeltaTable(table).delete("key = '001'")
    rows = pa.table(create_rows(5, 9) | {"y": [1, 2, 4, 8]})
    deltalake.write_deltalake(table, rows, mode="append", schema_mode="merge")
    deltalake.DeltaTable(table).delete("key = '006'")
    deltalake.write_deltalake(table, rows.slice(1, 1), mode="append")
    assert_interfaces_match(table, read_oracle(table))


def test_column_mapping_written_by_deltalake(table):
    rows = create_rows(0, 3) | {
        "point": [{"lat": 1.0, "tags": [{"weight": 1}]}, None, {"lat": 4.0, "tags": None}],
        "vectors": [[1.0, 2.0], None, []],
    }
    configuration = {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake(table, pa.table(rows), configuration=configuration)
    assert_interfaces_match(table, read_oracle(table), columns=["x", "point.lat"])


@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping_with_renamed_dropped_and_nested_columns(table, mode):
    def create_stored_field(column_id, dtype):
        name = f"col-{column_id}" if mode == "name" else f"unrelated-{9 - column_id}"
        return pa.field(name, dtype, metadata={"PARQUET:field_id": str(column_id)})

    inner_type = pa.struct([create_stored_field(5, pa.float64())])
    stored_types = [pa.string(), pa.float64(), pa.float64(), inner_type]
    stored_fields = list(map(create_stored_field, [1, 2, 3, 4], stored_types))
    value_type = pa.struct([create_stored_field(9, pa.float64())])
    stored_fields.append(create_stored_field(8, pa.map_(pa.string(), value_type)))
    arrays = [
        ["a", "b", "c", "d"],
        [1.0, 2.0, 4.0, 8.0],
        [9e9, 9e9, 9e9, 9e9],  # dropped, and its name given to column 6
        [(1.0,), (2.0,), None, (5.0,)],
        [[("k", (1.0,))], [], None, [("l", None), ("m", (2.0,))]],
    ]
    point = create_struct(create_field("added", "long", 7), create_field("lat", "double", 5))
    lookup = {"type": "map", "keyType": "string", "valueContainsNull": True}
    lookup["valueType"] = create_struct(create_field("value", "double", 9))
    added = write_data_file(table, "a.parquet", pa.table(arrays, pa.schema(stored_fields)))
    metadata = create_metadata(
        create_field("x", "double", 2),
        create_field("key", "string", 1),
        create_field("point", point, 4),
        create_field("y", "double", 6),
        create_field("lookup", lookup, 8),
        configuration={"delta.columnMapping.mode": mode, "delta.columnMapping.maxColumnId": "9"},
    )
    commit_actions(table, create_protocol("columnMapping", "deletionVectors"), metadata, added)
    delete_rows(table, added, [1])

    ss.scale(table, table.parent / "out", "maxabs", columns=["x", "point.lat"])
    assert pq.read_table(table.parent / "out").to_pydict() == {
        "x": [0.125, 0.5, 1],
        "key": ["a", "c", "d"],
        "point": [{"added": None, "lat": 0.2}, None, {"added": None, "lat": 1}],
        "y": [None, None, None],
        "lookup": [[("k", {"value": 1})], None, [("l", None), ("m", {"value": 2})]],
    }


def test_swapped_column_names_outdate_the_outputs(table, tmp_path):
    def create_schema(first_name, second_name):
        fields = [create_field(first_name, "double", 1), create_field(second_name, "double", 2)]
        return create_metadata(*fields, configuration={"delta.columnMapping.mode": "name"})

    added = write_data_file(table, "a.parquet", {"col-1": [1.0, 2.0], "col-2": [4.0, 8.0]})
    commit_actions(table, create_protocol("columnMapping"), create_schema("x", "y"), added)
    scaler = ss.fit(table, "maxabs")
    scaler.transform_files(table, tmp_path / "out", incremental=True)
    commit_actions(table, create_schema("y", "x"))
    scaler.transform_files(table, tmp_path / "out", incremental=True, overwrite=True)
    assert pq.read_table(tmp_path / "out").to_pydict() == {"x": [2, 4], "y": [0.125, 0.25]}
    with pytest.raises(ss.DataError, match=r"a\.parquet"):
        scaler.update(table, incremental=True)
