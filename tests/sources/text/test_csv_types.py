"""Types and number formats of the columns of one text file."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamscale as ss
from streamscale.cli import run
from streamscale.errors import DataError
from tests.sources.text.support import (
    LONG_ROW_COUNT,
    PROPERTY_SETTINGS,
    format_column,
    format_long_column,
    open_file,
    read_table,
    read_values,
    set_block_size,
)
from tests.support import CORPUS, needs_corpus


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("repeated_cell", "last", "expected", "dtype"),
    [
        ("1", "1.5", (1.0, 1.5), pa.float64()),
        ("1", "1,5", (1.0, 1.5), pa.float64()),
        ("", "7", (None, 7), pa.int64()),
        ("NA", "0.5", (None, 0.5), pa.float64()),
        ("1", "NA", (1, None), pa.int64()),
        ("1", "70000", (1, 70000), pa.int64()),
        ("1,234", "0,5", (1.234, 0.5), pa.float64()),
        ("1", "+2", (1, 2), pa.int64()),
        ("1.5", "007", (1.5, 7), pa.float64()),
        ("1.5", "-inf", (1.5, -float("inf")), pa.float64()),
        ("1.5", "1e300", (1.5, 1e300), pa.float64()),
        ("1.5", "1,100.5", (1.5, 1100.5), pa.float64()),
        ("1,5", "1.100", (1.5, 1100), pa.float64()),
        ("1.5", "#DIV/0!", (1.5, None), pa.float64()),
        ("1", " 09", ("1", " 09"), pa.string()),
        ("1", '"09"', ("1", "09"), pa.string()),
        ("1", "(5)", (1, -5), pa.int64()),
        ("1", "1e3", (1.0, 1000.0), pa.float64()),
        ("1.5", "nan", (1.5, None), pa.float64()),
        (" 1,5", " n/A", (1.5, None), pa.float64()),
        ("true", "NA", (True, None), pa.bool_()),
        ("90210", "01001", ("90210", "01001"), pa.string()),
        ("NA", "Chad", ("NA", "Chad"), pa.string()),
        ("9007199254740993", "NaN", (2**53 + 1, None), pa.int64()),
        ("9007199254740993", "9" * 20, ("9007199254740993", "9" * 20), pa.string()),
        ("2024-01-02", "soon", ("2024-01-02", "soon"), pa.string()),
        ("true", "maybe", ("true", "maybe"), pa.string()),
    ],
)
def test_last_row_affects_inferred_type(open_text, repeated_cell, last, expected, dtype, threads):
    file = open_text(format_long_column(repeated_cell, last, separator=";"), threads=threads)
    assert file.schema.arrow.field("x").type == dtype
    assert read_values(file)["x"] == [expected[0]] * LONG_ROW_COUNT + [expected[1]]


@pytest.mark.parametrize(
    "cells",
    [
        ("Y", "N"),
        ("yes", "no"),
        ("01001", "12345", "K1A 0B1"),
        ("01/02/2024", "03/02/2024"),
        ("31.12.2024", "01.01.2025"),
        ("0x10", "0x11"),
        ("+4915112345678", "+4915112345679"),
        ("#a", "'b", "c'"),
        ("a;b", "c\td", "e|f"),
        ("a;b", "c;d;e", "f;g"),
        ("1", "2", "3", "4", "C5", "C6", "C7"),
    ],
)
def test_text_stays_as_written(open_text, cells):
    assert read_values(open_text(format_column(*cells)))["x"] == list(cells)


def test_booleans_get_their_type_and_times_stay_text(open_text):
    file = open_text("Title\na,b\nTRUE,2024-01-02T03:04:05+01:00\n")
    assert read_values(file) == {"a": [True], "b": ["2024-01-02T03:04:05+01:00"]}


@pytest.mark.parametrize(
    ("repeated_cell", "invalid_cell"),
    [
        ("1", "oops"),
        ("1.5", "12 kg"),
        ("1.5", "$3"),
        ("1", "0x1F"),
        ("1", "9" * 20),
        ("1.5", "1\0"),
    ],
)
def test_invalid_value_error_names_its_line(open_text, repeated_cell, invalid_cell):
    text = format_long_column(repeated_cell, invalid_cell).replace("\n", "\n\n", 2)
    with pytest.raises(DataError) as caught:
        open_text(text)
    assert f"data.csv, line {LONG_ROW_COUNT + 4}: {invalid_cell!r} in column 'x'" in str(
        caught.value
    )
    unscaled_file = open_text(text, exclude=["x"])
    assert read_values(unscaled_file)["x"] == [repeated_cell] * LONG_ROW_COUNT + [invalid_cell]


@pytest.mark.parametrize(
    "cells",
    [
        ("$1.50", "€2"),
        ("5%", "0.07"),
        ("<5", "<10"),
        ("9007199254740993", "1.5"),
        ("lost", "lost", "lost", "1.5", "2.5"),
        ("1.5", '"2,5"'),
        ("192.168.100.200", "192.168.100.201"),
    ],
)
def test_unparsable_numbers_raise_instead_of_becoming_text(open_text, cells):
    with pytest.raises(DataError, match=r"column 'x'.*exclude="):
        open_text(format_column(*cells))


@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
def test_ambiguous_decimal_mark_requires_option(open_text, mark, other):
    text = format_column(f"1{mark}234", separator=";")
    with pytest.raises(DataError, match=r"line 2.*decimal="):
        open_text(text)
    assert read_values(open_text(text, decimal=other))["x"] == [1234]
    assert read_values(open_text(text, decimal=mark))["x"] == [1.234]


def test_other_column_determines_decimal_mark(open_text):
    assert read_values(open_text("a;b\n1,234;0,5\n")) == {"a": [1.234], "b": [0.5]}
    assert read_values(open_text("a;b\n1.234;0,5\n")) == {"a": [1234], "b": [0.5]}


@PROPERTY_SETTINGS
@given(
    numbers=st.lists(st.floats(-1e14, 1e14), min_size=1, max_size=30),
    style=st.sampled_from(["{!r}", "{:.1f}", "{:.2f}", "{:.9f}", "{:.6e}"]),
    mark=st.sampled_from(".,"),
)
def test_floats_are_rounded_as_python_rounds_them(open_text, numbers, style, mark):
    cells = list(map(style.format, numbers))
    file = open_text(format_column(*cells, separator=";").replace(".", mark), decimal=mark)
    assert [x.hex() for x in read_values(file)["x"]] == [float(cell).hex() for cell in cells]


FORMATTED = [
    (("900.5", '"1,100.5"'), [900.5, 1100.5]),
    (('"1,234"', "0.5"), [1234, 0.5]),
    (('"1.234,5"', "7"), [1234.5, 7]),
    (('"1,234,567"', '"12,34,567"', '"1,000"'), [1234567, 1234567, 1000]),
    (("1 234", "5\xa0678", "1'000"), [1234, 5678, 1000]),
    (('"$1,000.00 "', "-$3", "($2.50)", "$ (4)"), [1000, -3, -2.5, -4]),
    (('"1,5 €"', "-2€"), [1.5, -2]),
    (("USD 5", "usd 7"), [5, 7]),
    (("3", "(5)", "−5"), [3, -5, -5]),
    (("(1)", "(2)"), [-1, -2]),
    (("1.5", "2.25-"), [1.5, -2.25]),
    (("5%", "7.5 %", "(1%)"), [5, 7.5, -1]),
]


@pytest.mark.parametrize(("cells", "expected"), FORMATTED)
def test_formatted_numbers_are_numbers_unless_excluded(open_text, cells, expected):
    assert read_values(open_text(format_column(*cells)))["x"] == expected
    written = [cell.strip('"') for cell in cells]
    assert read_values(open_text(format_column(*cells), exclude=["x"]))["x"] == written


def test_codes_are_numbers_only_when_named(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("hour,x\n09,1\n10,2\n11,3\n")
    assert list(ss.fit(path).columns) == ["x"]
    scaler = ss.fit(path, columns="hour")
    scaler.transform_files(path, tmp_path / "out.parquet")
    hours = pq.read_table(tmp_path / "out.parquet")["hour"].to_pylist()
    assert hours == pytest.approx([-(1.5**0.5), 0, 1.5**0.5])


@needs_corpus
def test_nist_values_are_parsed_exactly():
    for name in read_values(open_file(CORPUS / "nist" / "certified.csv"))["name"]:
        path = CORPUS / "nist" / f"{name}.csv"
        expected = list(map(float, path.read_text().split()[1:]))
        assert read_values(open_file(path)) == {"x": expected}


CELLS = ["1", "-20", "007", "1.5", "1.234", '"1,234"', "", "NA", "nan", " 3 ", "1e20", "9" * 16]


@settings(PROPERTY_SETTINGS, max_examples=75)
@given(rows=st.lists(st.tuples(*[st.sampled_from(CELLS)] * 2), min_size=1, max_size=12))
@pytest.mark.parametrize("first", ["0.5", "1.500"])
def test_parsing_with_types_changes_no_value(open_text, tune, first, rows):
    text = f"a,b\n1,{first}\n" + "".join(f"{a},{b}\n" for a, b in rows)
    results = []
    for block in 10, 1000:  # the first block is always parsed as text
        set_block_size(tune, block)
        try:
            results.append(read_table(open_text(text)))
        except DataError as error:
            results.append(type(error))
    assert results[0] == results[1]


def test_scaler_stores_missing_texts(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("a\n1\n***\n3\n")
    later = tmp_path / "b.csv"
    later.write_text("a\n***\n4\n")
    ss.fit(path, missing_values="***").save(tmp_path / "scaler.json")
    scaler = ss.load(tmp_path / "scaler.json")
    scaler.transform_files(later, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["a"].to_pylist() == [None, 2]
    assert scaler.update(later).stats["count"][0] == 3
    assert run(["check", str(tmp_path / "scaler.json"), str(path)]) == 0
