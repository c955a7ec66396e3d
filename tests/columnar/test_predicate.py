import multiprocessing
import pickle
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.columnar.predicate import Predicate

DAYS = [date(2019, 12, 31), date(2020, 1, 1), date(2020, 1, 2), None]
STAMPS = pl.Series(DAYS).cast(pl.Datetime("ns"))


@pytest.mark.parametrize(
    ("where", "rows"), [("age >= 18", 2), ("NOT age < 18", 2), ("age IS NULL", 3), ("age <> 30", 1)]
)
def test_nan_is_null_in_sql_text(write, where, rows):
    columns = {"x": [1, 3, 50, 100, 7], "age": [30, 40, np.nan, np.nan, np.nan]}
    frame = pl.DataFrame(columns, strict=False)
    for source in (pd.DataFrame(columns), frame, frame.lazy(), write(columns)):
        assert ss.fit(source, columns="x", where=where).rows == rows


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("day < '2020-01-01'", 1),
        ("day <= '2020-01-01'", 2),
        ("DATE '2020-01-01' = \"day\" OR note LIKE 'z%' OR note = '2020-01-01'", 1),
        ("day BETWEEN '2020-01-01' AND TIMESTAMP '2020-01-02 00:00:00'", 2),
        ("day NOT IN ('2020-01-01', DATE '2020-01-02') AND x >= 0", 1),
        ("day > TIMESTAMP '2020-01-01T12:00'", 1),
    ],
)
@pytest.mark.parametrize(
    "days", [pl.Series(DAYS), STAMPS, STAMPS.dt.replace_time_zone("Asia/Tokyo")]
)
def test_dates_are_compared_in_any_format(tmp_path, days, where, rows):
    frame = pl.DataFrame({"x": range(4), "day": days, "note": "a"})
    pq.write_to_dataset(frame.to_arrow(), tmp_path, partition_cols=["day"])
    is_zoned = getattr(days.dtype, "time_zone", None)  # its folders are named in UTC
    for source in (frame,) if is_zoned else (frame, tmp_path):
        assert ss.fit(source, where=where).rows == rows


def test_literal_with_offset_is_instant_and_without_is_local_time():
    moments = pa.array([datetime(2020, 1, 1, hour) for hour in (1, 3)], pa.timestamp("s", "+09:00"))
    table = pa.table(
        {
            "x": [1, 2],
            "at": moments.cast(pa.timestamp("s", "Asia/Tokyo")),
            "clock": [time(1), time(3)],
        }
    )
    assert ss.fit(table, where="at < '2020-01-01 03:00+01:00'").rows == 1
    assert ss.fit(table, where="clock < '02:00'").rows == 1


def test_invalid_date_literal_raises():
    with pytest.raises(ss.OptionError, match="'day' holds 'soon'"):
        ss.fit(pa.table({"x": [1], "day": ["soon"]}), where="day < DATE '2020-01-01'")


TABLE = pa.table(
    {
        "x": [0.0, 1, 2, 3],
        "year": [1999, 2000, 2019, 2020],
        "small": pa.array([100, 1, -128, None], pa.int8()),
        "hash": pa.array([1, 2**63, 2**63 + 1, 2**64 - 1], pa.uint64()),
        "ratio": pa.array([0.1, 0.2, 0.3, None], pa.float32()),
        "price": pa.array([Decimal("0.10"), Decimal("1.15"), Decimal(10**30), None]),
        "flag": [True, False, True, None],
        "day": DAYS,
        "wait": [timedelta(days=days) for days in range(4)],
        "at": [datetime(2020, 1, 1, hour) for hour in range(4)],
        "utc": [datetime(2020, 1, 1, hour, tzinfo=UTC) for hour in range(4)],
        "name": ["Ann", "it's", "bob", None],
        "code": ["1", "9", "10", "x"],
        "point": [{"east": east} for east in range(4)],
        "blob": [b"a", b"b", b"c", None],
    }
)


def select_rows(source, where):
    """Return the values of `x` in the rows that `where` selects."""
    scaler = ss.fit(source, "none", columns="x")
    return [value for batch in scaler.batches(source, 99, where=where) for value in batch[:, 0]]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("2000 <= year AND year < 2020", [1, 2]),
        ("1 = 1 and `year` == 2020 -- a comment", [3]),
        ("year NOT BETWEEN 2000 AND 2019 AND NOT flag IS FALSE", [0, 3]),
        ("small IS DISTINCT FROM 1", [0, 2, 3]),
        ("small NOT IN (1, 300, 2.5)", [0, 2]),
        ("small NOT IN (1, NULL)", []),
        ("small * 2 > 100", [0]),
        ("hash = 9223372036854775809", [2]),
        ("hash > -1 AND hash - 2 > 0", [1, 2, 3]),
        ("hash > 9223372036854775808.5", [2, 3]),
        ("ratio = 0.1", [0]),
        ("ratio <= 0.3 AND ratio < 1e300", [0, 1, 2]),
        ("price = 1.15", [1]),
        ("price > 0.0999999999999999999999", [0, 1, 2]),
        ("price < 1000000000000000000000000000000.001", [0, 1, 2]),
        ("flag", [0, 2]),
        ("flag = 1 OR flag = 'false'", [0, 1, 2]),
        ("name = 'it''s' OR lower(name) LIKE 'a%'", [0, 1]),
        ("code < '9' COLLATE \"C\"", [0, 2]),
        ("TRY_CAST(code AS DOUBLE) < 10", [0, 1]),
        ("EXTRACT(year FROM day) = 2020", [1, 2]),
        ("day + INTERVAL '1 day' > '2020-01-01'", [1, 2]),
        ("day < '2020-01-01'::date OR day > CAST('2020-01-01' AS DATE)", [0, 2]),
        ("CAST(at AS DATE) = day", [1]),
        ("CASE WHEN day < '2020-01-01' THEN year ELSE 0 END > 0", [0]),
        ("coalesce(day >= '2020-01-02', TRUE)", [2, 3]),
        ("wait >= INTERVAL '2 days'", [2, 3]),
        ("utc < TIMESTAMPTZ '2020-01-01 03:00:00+01'", [0, 1]),
        ("at < '2020-01-01T01:00:00.000000001Z'", [0, 1]),
        ("year = ANY([1999, 2020])", [0, 3]),
        ('point.east > 1 AND "point.east" < 3', [2]),
        ("blob = 'b'", [1]),
        (pl.col("day") < date(2020, 1, 1), [0]),
        (pl.col("flag") == 1, [0, 2]),
        (pl.col("name") < "b", [0]),
        (pl.col("code").cast(pl.Enum(["1", "9", "10", "x"])) < "10", [0, 1]),
        (pl.concat_list("year").list.eval(pl.element() > 2000).list.any(), [2, 3]),
    ],
    ids=str,
)
def test_where_selects_expected_rows(write, where, expected):
    for source in (TABLE, write(TABLE)):
        assert select_rows(source, where) == expected


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("2000 <= year < 2020", "2000 <= year AND year < 2020"),
        ("x > 0 AND (2020 > abs(year) >= 2000)", "AND abs"),
        ("CASE WHEN 0 < x < 2 THEN TRUE END", "0 < x AND x < 2"),
        ("year > 2000 & x < 3", "AND"),
        ("(2000 <= year) < 2020", "boolean"),
        ("flag < year", "flag"),
        ("day < 20200301", "day < '2020-03-01'"),
        ("20200301 > day", "day < '2020-03-01'"),
        ("day >= 2020-03-01", "'2020-03-01'"),
        ("year >= 2020-03-01", "'2020-03-01'"),
        ("day >= 2020 - 3 - 1", "day < '2020-03-01'"),
        ("day > 1/3/2020", "'2020-03-01'"),
        ("at BETWEEN 2019 AND 2021", "EXTRACT"),
        ("day IN ('2020-01-01', 20200102)", "20200102"),
        ("if(day < 20200301, 1, 0) = 1", "day < '2020-03-01'"),
        ("CASE day WHEN 20200301 THEN TRUE END", "day < '2020-03-01'"),
        ("day < year", "year"),
        ("day < '01.03.2020'", "'2020-03-01'"),
        ("day < '2020-02-30'", "2020-02-30"),
        ("wait > 30", "INTERVAL"),
        ("code < 5", "CAST.code AS DOUBLE"),
        ("year = '2020'", "year"),
        ("code < '9'", "CAST.code AS DOUBLE"),
        ("at < '2020-01-01 03:00+01:00'", "offset"),
        ("at < utc", "time zone"),
        ("year > 2k", "'k'"),
        ("year AND flag", "year"),
        ("(year > 1", "'\\)'"),
        ("year BETWEEN 1", "AND"),
        ("year > avg(year)", "row"),
        ("1 = 1", "columns"),
        (pl.col("day") < 20200301, "day"),
        (pl.col("at").is_between(2019, 2021), "at"),
        ((pl.col("year") >= 2000) < 2020, "boolean"),
        ((pl.col("x") > 0) & (pl.lit("9") > pl.col("code")), "code"),
    ],
    ids=str,
)
def test_ill_typed_where_is_rejected(where, message):
    with pytest.raises(ss.OptionError, match=message):
        ss.fit(TABLE, columns="x", where=where)


def test_every_interface_rejects_ill_typed_where(write, tmp_path):
    path = write(TABLE.select(["x", "day"]))
    scaler = ss.fit(path)
    calls = [
        lambda where: ss.scale(path, tmp_path / "out", where=where),
        lambda where: ss.fit(pl.scan_parquet(path), where=where),
        lambda where: ss.fit(TABLE.slice(0, 0), where=where),
        lambda where: scaler.update(TABLE.select(["x", "day"]), where=where),
        lambda where: scaler.batches(path, 2, where=where),
        lambda where: scaler.check(path, where=where),
        lambda where: scaler.report(tmp_path / "report.html", path, where=where),
    ]
    for call in calls:
        with pytest.raises(ss.OptionError, match="day < '2020-03-01'"):
            call("day < 20200301")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "text", ["31.12.2016", "6/1/2017", "06-01-17 10:30", "2017-6-1", "1 Jun 2017", "June 1, 2017"]
)
@pytest.mark.parametrize(
    "where",
    [
        "date < '2015-01-01'",
        "date BETWEEN '2010' AND '2015'",
        "date <> '2015-01-01'",
        "trim(date) >= DATE '2015-01-01'",
        pl.col("date") < "2015-01-01",
    ],
    ids=str,
)
def test_non_iso_text_dates_are_rejected(text, where):
    with pytest.raises(ss.OptionError, match="column_types"):
        ss.fit(pa.table({"x": [1, 2], "date": ["2014-01-01", text]}), where=where)


def test_suggestions_for_non_iso_text_dates_work(tmp_path):
    path = tmp_path / "in.csv"
    path.write_text("day,x\n31.12.2016,1\n30.12.2014,2\n01.01.2015,3\n")
    with pytest.raises(ss.OptionError, match=r'column_types={"day": "date\(%d.%m.%Y\)"}'):
        ss.fit(path, where="day < '2015-01-01'")
    column_types = {"day": "date(%d.%m.%Y)"}
    assert ss.fit(path, where="day < '2015-01-01'", column_types=column_types).rows == 1
    assert ss.fit(path, where="STRPTIME(day, '%d.%m.%Y') < '2015-01-01'").rows == 1
    table = pa.table({"x": [1, 2], "day": ["2014-01-01", ""]})
    assert ss.fit(table, where="NULLIF(day, '') < '2015-01-01'").rows == 1


def test_iso_text_is_compared_as_timestamps():
    stamps = ["2020-01-01T02:00:00+02:00", "2020-01-01 01:00:00.123456789Z", "2020-01-01 00:00-03"]
    table = pa.table({"x": [0, 1, 2], "at": stamps})
    assert select_rows(table, "at < '2020-01-01 01:30'") == [1, 2]
    assert select_rows(table, "at < '2020-01-01 01:30Z'") == [0, 1]
    assert select_rows(table, "at = '2020-01-01'") == [2]


def test_text_partition_keys_are_ordered_only_if_numbers_agree(write, tmp_path):
    for index, (month, version) in enumerate([("01", "1.5"), ("09", "9.5"), ("10", "10.5")]):
        write({"x": [index]}, f"month={month}/version={version}/part.parquet")
    assert select_rows(tmp_path, "month <= '09'") == [0, 1]
    assert select_rows(tmp_path, "CAST(version AS DOUBLE) < 10") == [0, 1]
    for where in ("month < '9'", "month < 9", "version < '9.5'"):
        with pytest.raises(ss.OptionError, match="CAST"):
            ss.fit(tmp_path, where=where)


def test_hashes_are_ordered_as_text():
    table = pa.table({"x": [0, 1, 2], "digest": ["1" * 32, "a" * 32, "7f" * 16]})
    assert select_rows(table, "digest < '8'") == [0, 2]


def test_delta_partition_keys_have_declared_types(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    table = TABLE.select(["x", "day", "flag", "utc"])
    table = table.append_column("zip", [["10001", "10002", "9", "10001"]])
    table = table.append_column("rate", [[1.5, 10.5, 9.5, 2.0]])
    deltalake.write_deltalake(tmp_path, table, partition_by=table.column_names[1:])
    assert sorted(select_rows(tmp_path, "zip = '10001'")) == [0, 3]
    assert sorted(select_rows(tmp_path, "rate < 10 AND flag")) == [0, 2]
    assert sorted(select_rows(tmp_path, "day >= '2020-01-01'")) == [1, 2]
    assert sorted(select_rows(tmp_path, "utc < '2020-01-01 03:00+01:00'")) == [0, 1]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("name IS NULL", [1]),
        ("NOT name = 'b'", [0]),
        ("coalesce(upper(name), 'B') = 'B'", [1]),
        ("day < '2020-01-01' OR x = 1", [0, 1]),
        ("code = '7'", [0, 1]),
        (pl.col("name").str.starts_with("a") | pl.col("day").dt.year().is_null(), [0, 1]),
    ],
    ids=str,
)
def test_files_are_tested_in_dataset_types(write, tmp_path, where, expected):
    write({"x": [0], "name": ["a"], "day": DAYS[:1], "code": ["7"]}, "a.parquet")
    write({"x": [1], "code": [7]}, "b.parquet")
    assert select_rows(tmp_path, where) == expected
    assert ss.fit(tmp_path, columns="x", where=where).rows == len(expected)


def test_int96_timestamps_do_not_overflow(write):
    stamps = [datetime(2020, 1, 1), datetime(9999, 12, 31), datetime(1, 1, 1)]
    columns = {"x": [0, 1, 2], "valid_to": stamps}
    path = write(columns, use_deprecated_int96_timestamps=True, store_schema=False)
    assert select_rows(path, "valid_to > '2021-01-01'") == [1]
    assert ss.fit(path, where="valid_to > '2021-01-01'").rows == 1
    [(_, extra)] = ss.fit(path).batches(path, 3, extra="valid_to")
    assert extra["valid_to"].tolist() == stamps


def test_bound_predicate_survives_pickling():
    predicate = Predicate("coalesce(upper(name), 'A') = 'A'").bind_types({"name": pa.string()})
    restored = pickle.loads(pickle.dumps(predicate))
    assert restored.evaluate_batch(pa.record_batch({"name": pa.nulls(2)})).tolist() == [True, True]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_comparisons_run_in_forked_process(write):
    assert TABLE.num_rows == pl.DataFrame(TABLE).lazy().sort("x").collect().height  # starts threads
    arguments = (write(TABLE), "ratio > 0.1 AND name <> 'bob' AND day < '2021-01-01'")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(select_rows, arguments).get(timeout=60) == [1]


def test_comparisons_import_no_query_engine(write):
    script = """
import sys, streamscale as ss
path = sys.argv[1]
ss.fit(path, columns="x", where="year < 2020")
print(*sys.modules)
where = "ratio > 0.1 AND name IN ('a', 'bob') OR name < 'b' AND day < '2020-01-01'"
assert ss.fit(path, columns="x", where=where).rows == 2
print(*sys.modules)
"""
    command = [
        sys.executable,
        "-c",
        script,
        write(TABLE.select(["x", "year", "ratio", "name", "day"])),
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    after_integers, after_text = (set(line.split()) for line in output.splitlines())
    assert "pyarrow.compute" not in after_integers
    assert after_text.isdisjoint(["polars", "pandas", "sqlglot"])
