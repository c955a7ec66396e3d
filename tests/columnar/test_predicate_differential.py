"""`where` selects the rows that DuckDB selects, or raises StreamscaleError."""

import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss

ROW_COUNT = 60
PREDICATE_COUNT = 150
TIME_ZONE = "America/New_York"
OPERATORS = ["=", "<>", "!=", "<", "<=", ">", ">="]

DECIMALS = [Decimal(text) for text in ("-1.50", "0", "0.10", "1", "2.25", "100")]
FLOATS = [-1.5, 0.0, 0.1, 0.3, 1.0, 2.25, 100.0]
DATES = [date(1969, 12, 31), date(2020, 2, 29), date(2020, 3, 1), date(2020, 3, 8)]
TIMESTAMPS = [datetime(2020, 2, 29, 19) + timedelta(hours=hours) for hours in (0, 5, 10, 17.5, 200)]
TEXTS = ["", "a", "ab", "B", "it's", "é", "温度"]

# For each family of comparable operands: its columns' types and values.
COLUMNS = {
    "number": {
        "int8": (pa.int8(), [-128, -1, 0, 1, 2, 100, 127]),
        "uint8": (pa.uint8(), [0, 1, 2, 100, 255]),
        "int32": (pa.int32(), [-3, 0, 1, 2, 100, 70_000]),
        "float32": (pa.float32(), FLOATS),
        "float64": (pa.float64(), FLOATS),
    },
    "exact": {
        "int64": (pa.int64(), [-(2**63), -1, 0, 1, 2**53, 2**53 + 1, 2**63 - 1]),
        "uint64": (pa.uint64(), [0, 1, 2**53 + 1, 2**63, 2**63 + 1, 2**64 - 1]),
        "decimal9": (pa.decimal128(9, 2), DECIMALS),
        "decimal30": (pa.decimal128(30, 4), [*DECIMALS, Decimal(2**63 + 1), Decimal(-(10**25))]),
    },
    "text": {
        "plain_text": (pa.string(), TEXTS),
        "large_text": (pa.large_string(), TEXTS),
        "category": (pa.dictionary(pa.int8(), pa.string()), TEXTS),
    },
    "boolean": {"flag": (pa.bool_(), [True, False]), "other_flag": (pa.bool_(), [True, False])},
    "timestamp": {
        "stamp_ms": (pa.timestamp("ms"), TIMESTAMPS),
        "stamp_ns": (pa.timestamp("ns"), TIMESTAMPS),
    },
    "date": {"day": (pa.date32(), DATES), "iso_day": (pa.string(), list(map(str, DATES)))},
    "instant": {
        "zoned": (pa.timestamp("us", TIME_ZONE), [t.replace(tzinfo=UTC) for t in TIMESTAMPS])
    },
    "time": {"clock": (pa.time64("us"), [time(0), time(9, 30), time(12, 30, 0, 500)])},
}
DATE_LITERALS = ["'2020-03-01'", "DATE '2020-02-29'", "'1969-12-31'", "'2020-03-08'::date"]
LITERALS = {
    "number": ["0", "1", "-1", "2", "100", "300", "-129", "0.1", "0.3", "2.25", "-1.5", "1.5"],
    "exact": ["0", "1", "-1", "0.1", "0.105", "2.25", *map(str, [2**53 + 1, 2**63 + 1, 2**64])],
    "text": ["''", "'a'", "'aa'", "'B'", "'it''s'", "'é'", "'z'"],
    "boolean": ["TRUE", "false"],
    "timestamp": [*DATE_LITERALS, "'2020-03-01 12:30:00'", "TIMESTAMP '2020-03-01T05:00:00.001'"],
    "date": DATE_LITERALS,
    "instant": [*DATE_LITERALS, "'2020-03-01 07:30:00'", "'2020-03-01 06:00:00+01:00'"],
    "time": ["'09:30'", "'12:30:00'", "'12:30:00.0005'", "TIME '09:30:00'"],
}
COMPUTED = {
    "number": ["abs(int32)", "int32 % 3", "int32 * 2 - uint8", "length(plain_text)", "float64 / 2"],
    "exact": ["uint64 % 10", "decimal9 * 2", "EXTRACT(month FROM day)", "coalesce(int64, 0)"],
    "text": ["lower(category)", "plain_text || 'a'", "coalesce(large_text, 'a')"],
    "timestamp": ["stamp_ms + INTERVAL '5 hours'", "CAST(day AS TIMESTAMP)"],
    "date": ["CAST(stamp_ms AS DATE)"],
}
# Pairs of families whose comparison is a type error, whatever DuckDB's implicit casts make of it.
MISMATCHES = [("date", "exact"), ("timestamp", "number"), ("text", "number"), ("time", "exact")]


def generate_table(rng):
    columns = {"row_index": pa.array(range(ROW_COUNT))}
    for family in COLUMNS.values():
        for name, (dtype, values) in family.items():
            columns[name] = pa.array(rng.choices([*values, None], k=ROW_COUNT), dtype)
    return pa.table(columns)


def generate_subject(rng, family):
    if family in COMPUTED and rng.random() < 0.2:
        return rng.choice(COMPUTED[family])
    return rng.choice(list(COLUMNS[family]))


def generate_test(rng):
    family = rng.choice(list(COLUMNS))
    subject = generate_subject(rng, family)
    operator = rng.choice(OPERATORS)
    negation = rng.choice(["", "NOT "])
    first, second = rng.choices(LITERALS[family], k=2)
    mismatch = rng.choice(MISMATCHES)
    weighted_tests = {
        f"{subject} {operator} {first}": 8,
        f"{first} {operator} {subject}": 3,
        f"{subject} {operator} {generate_subject(rng, family)}": 4,
        f"{subject} {negation}BETWEEN {first} AND {second}": 3,
        f"{subject} {negation}IN ({first}, {rng.choice([second, second, 'NULL'])})": 3,
        f"{subject} IS {negation}NULL": 1,
        f"{subject} IS {negation}DISTINCT FROM {first}": 1,
        f"{generate_subject(rng, 'text')} {negation}LIKE 'a%'": 1,
        f"{generate_subject(rng, mismatch[0])} {operator} {rng.choice(LITERALS[mismatch[1]])}": 1,
    }
    return rng.choices(list(weighted_tests), list(weighted_tests.values()))[0]


def generate_predicate(rng, depth=2):
    if depth == 0 or rng.random() < 0.4:
        return generate_test(rng)
    template = rng.choice(
        [
            "{} AND {}",
            "{} OR {}",
            "({}) AND NOT ({})",
            "NOT ({} OR {})",
            "({}) IS NOT TRUE AND {}",
            "CASE WHEN {} THEN flag ELSE {} END",
        ]
    )
    return template.format(generate_predicate(rng, depth - 1), generate_predicate(rng, depth - 1))


@pytest.mark.parametrize(("seed", "is_parquet"), [(0, False), (1, True), (2, False), (3, True)])
def test_where_selects_same_rows_as_duckdb(tmp_path, seed, is_parquet):
    rng = random.Random(seed)
    table = generate_table(rng)
    source = table
    if is_parquet:
        source = tmp_path / "in.parquet"
        pq.write_table(table, source, row_group_size=ROW_COUNT // 2)
    scaler = ss.fit(source, "none", columns="row_index")
    connection = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
    connection.execute(f"SET TimeZone = '{TIME_ZONE}'")
    connection.from_arrow(table).create("data")

    compared_count = 0
    for _ in range(PREDICATE_COUNT):
        where = generate_predicate(rng)
        try:
            batches = list(scaler.batches(source, ROW_COUNT, where=where, threads=1))
        except ss.StreamscaleError:
            continue
        try:
            rows = connection.execute(f"SELECT row_index FROM data WHERE {where}").fetchall()
        except duckdb.BinderException, duckdb.ConversionException:
            continue  # DuckDB does not order text against dates, nor widen every literal
        actual = [row_index for batch in batches for row_index in batch[:, 0]]
        assert actual == sorted(row_index for (row_index,) in rows), where
        compared_count += 1
    assert compared_count >= 0.8 * PREDICATE_COUNT
