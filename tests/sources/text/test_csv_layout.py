"""Separators, titles, headers and rows of text files."""

import csv
import io
import re
import shlex

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamscale as ss
from streamscale.cli import run
from streamscale.errors import DataError, FormatError
from tests.sources.text.support import (
    CLEAN,
    LONG_ROW_COUNT,
    PROPERTY_SETTINGS,
    VALUES,
    format_column,
    format_long_column,
    read_table,
    read_values,
    scale_file,
    set_block_size,
)

SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1234.5", '"1234,5"').replace("-0.25", '"-0,25"'),
    "exponents and signs": CLEAN.replace("1234.5", "+1.2345E3").replace("-0.25", "-25e-2"),
    "padded numbers": CLEAN.replace("1234.5,1", " 1234.5, 1 "),
    "NA": CLEAN.replace(",,", ",NA,"),
    "a dash": CLEAN.replace(",,", ",-,"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line break": CLEAN.rstrip(),
    "all quoted": "".join('"' + row.replace(",", '","') + '"\n' for row in CLEAN.split()),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n") + "  \n",
    "blank rows": CLEAN.replace("Bob", ",,\nBob") + ",,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on rows": CLEAN.replace("\n", ",\n").replace("count,", "count"),
    "spaces": CLEAN.replace(",,", ",NA,").replace(",", " "),
    "aligned": "".join(f" {row} \t\n" for row in CLEAN.replace(",,", ",NA,").split()).replace(
        ",", "   "
    ),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "a spreadsheet's error": CLEAN.replace(",,", ",#VALUE!,"),
    "many comments": "# one, two, three\n" + "# four\n" * 200 + CLEAN,
    "a long comment": "# a comment, with 1, 2, 3, or more commas\n" + CLEAN,
    "a separator after the header": CLEAN.replace("count", "count,"),
    "title": "Sales, 2024\n\n" + CLEAN,
    "padded title": "Sales,,\nExported,2024,\n,,\n" + CLEAN,
    "comments": "# one\n# two, three\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_exported_layout_variants_match_clean_file(open_text, text):
    assert read_table(open_text(text)) == pa.table(VALUES)


@pytest.mark.parametrize("header", ["a;b", "a, kg;b, m"])
def test_decimal_commas_in_every_field_are_not_separators(open_text, header):
    assert [*read_values(open_text(f"{header}\n1,5;2,5\n3,5;4,25\n")).values()] == [
        [1.5, 3.5],
        [2.5, 4.25],
    ]


@pytest.mark.parametrize("mark", ";\t|")
def test_other_separator_within_value_is_ignored(open_text, mark):
    file = open_text(f"a,b,c,d\n1,2,3.5,x{mark}y\n4,,6,z\n7,8,9,z\n")
    assert read_values(file)["d"] == [f"x{mark}y", "z", "z"]


@pytest.mark.parametrize(("flag", "separator"), [(" ", " "), ("tab", "\t"), ("'", "'")])
def test_explicit_separator_overrides_detection(open_text, flag, separator):
    assert read_values(open_text(CLEAN.replace(",", separator), separator=flag)) == VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "line 3: 2 fields where the table has 3"),
        ("a,b\n1,2\n3,4\n5,6,7\n6,7,8\n7,8,9\n", "line 4: 3 fields"),
        ("a,b\n1,2\n3,4\nx,y,z\n6,7,8\n", "line 4: 3 fields"),
        ("a,b\n1,2\n3," + "x" * (2 << 20), "a row of over"),
        ("a\n1,5\n2,5\n", "separator="),
        ('a,b\n1,"x\n2,y\n3,z\n', "line 2: a quote"),
        ('a,b\n1,"x\n2,y\n3,"z\n4,w\n', "line 2: a quote"),
        (format_long_column(1, "2,3"), f"line {LONG_ROW_COUNT + 2}: 3 fields"),
        (format_long_column("a", '"b') + "1,c\n", f"line {LONG_ROW_COUNT + 2}: a quote"),
    ],
    ids=lambda text: text[:24],
)
def test_malformed_table_raises_without_dropping_rows(open_text, text, message):
    with pytest.raises(FormatError, match=message):
        open_text(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,2\n3,4\n", {"column0": [1, 3], "column1": [2, 4]}),
        ("1,NA\n3,4\n", {"column0": [1, 3], "column1": [None, 4]}),
        ("land,2020,2021\nx,1,2\n", {"land": ["x"], "2020": [1], "2021": [2]}),
        ("0,1,2\n5.0,6.5,9.0\n", {"0": [5], "1": [6.5], "2": [9]}),
        ("2024-01-02,5\n", {"column0": ["2024-01-02"], "column1": [5]}),
        (",a\n0,5\n", {"column0": [0], "a": [5]}),
        ("a,a,a_1\n1,2,3\n", {"a": [1], "a_2": [2], "a_1": [3]}),
        ('"a\nb",c\n1,2\n', {"a\nb": [1], "c": [2]}),
        ("#,a\n1,2\n", {"#": [1], "a": [2]}),
        (",name\n0,Ann\n", {"column0": [0], "name": ["Ann"]}),
        (",0\n0,1.5\n", {"column0": [0], "0": [1.5]}),
        ("t,T\n1,2\n", {"t": [1], "T": [2]}),
        ("1.5,2\n3,4\n", {"column0": [1.5, 3], "column1": [2, 4]}),
        (
            "Ann,2,1\nBob,3, n/A\n",
            {"column0": ["Ann", "Bob"], "column1": [2, 3], "column2": [1, None]},
        ),
        ("x;1,5;1\ny;2,5;0\n", {"column0": ["x", "y"], "column1": [1.5, 2.5], "column2": [1, 0]}),
        ("x\n1 234\n5 678\n", {"x": [1234, 5678]}),
        ("a,b", {"a": [], "b": []}),
    ],
)
def test_header_is_detected(open_text, text, expected):
    assert read_values(open_text(text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "name,50,90\na,1,2\n",
        "name;0,5;0,9\na;1,5;2\n",
        "Ann,1\nBob,2\n",
        "400,450,520\n7,3,5\n",
        "1850,house\n2400,flat\n",
        "house,1850\nflat,900\n",
        "1850,1900,house\n900,700,flat\n",
        "0,1,2\n5,9,6\n",
        "5,10,15,20\n1,2,4,3\n",
        "Ann,NA\nBob,3\n",
        "Ann,NA\nBob,NA\n",
    ],
)
def test_ambiguous_header_requires_option(open_text, text):
    with pytest.raises(FormatError, match=r"line 1: .* header=True or header=False"):
        open_text(text)
    named = open_text(text, header=True)
    unnamed = open_text(text, header=False)
    assert (named.row_count, unnamed.row_count) == (1, 2)
    assert text.startswith(named.schema.arrow.names[0])
    assert unnamed.schema.arrow.names[0] == "column0"


@pytest.mark.parametrize("ending", ["Total,1234.25,6\n", "SUM:,,6\n,,\n"])
def test_trailing_total_row_raises(open_text, ending):
    with pytest.raises(DataError, match="sum of the others"):
        open_text(CLEAN + ending)
    assert (
        open_text(CLEAN + "Total,55.5,4\n").row_count
        == open_text(CLEAN + "Eve,,6\n").row_count
        == 4
    )


def test_empty_row_is_data_if_every_column_has_nulls(open_text):
    assert read_values(open_text("a,b\n1,\n,\n\n,2\n")) == {
        "a": [1, None, None],
        "b": [None, None, 2],
    }
    assert read_values(open_text("a\n1\n\n2\n")) == {"a": [1, None, 2]}
    assert open_text("a,b\n1,\n,\n3,2\n").row_count == 2


def test_row_of_missing_values_is_not_blank(open_text):
    result = read_values(open_text(format_long_column(1, 2) + ",\nNA,NA\n"))
    assert result["x"] == [1] * LONG_ROW_COUNT + [2, None]


def test_backslashes_may_escape_quotes(open_text):
    assert read_values(open_text(format_column('"a\\"b"', '"c"')))["x"] == ['a"b', "c"]


@PROPERTY_SETTINGS
@given(
    cells=st.lists(st.text('ab,"\n\ré ', max_size=40).map("x{}".format), min_size=1, max_size=30),
    ending=st.sampled_from(["\n", "\r\n"]),
    block=st.integers(100, 300),
)
def test_quoted_text_round_trips_at_any_block_size(open_text, tune, cells, ending, block):
    set_block_size(tune, block)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator=ending, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([("row", "x"), *enumerate(cells)])
    assert read_values(open_text(text.getvalue())) == {"row": list(range(len(cells))), "x": cells}


def test_nul_byte_is_text(open_text):
    assert read_values(open_text(format_column("a\0b", "c")))["x"] == ["a\0b", "c"]
    with pytest.raises(FormatError, match=r"line 5: .*NUL"):
        open_text(CLEAN + "\0" * 40)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_skip_lines_applies_in_any_block(open_text, ending):
    text = format_column(*range(LONG_ROW_COUNT)).replace("\n", ending)
    file = open_text(text, skip_lines=[2, "5-9000", range(LONG_ROW_COUNT + 1, LONG_ROW_COUNT + 9)])
    assert read_values(file)["x"] == [1, 2, *range(8999, LONG_ROW_COUNT - 1)]
    with pytest.raises(DataError, match=f"line {LONG_ROW_COUNT + 2}: 'oops'"):
        open_text(text + "0,oops", skip_lines="2,5-9000")


def test_quoted_fields_keep_whitespace(open_text):
    file = open_text('"a b"  c\n"New  York"\t 1.5 \n"" 2\n')
    assert read_values(file) == {"a b": ["New  York", None], "c": [1.5, 2]}


REMEDIES = {
    "units": ("a,b\nm,kg\n1,2\n3,6\n", 2, "--skip-lines 2"),
    "column numbers": ("a,b\n(1),(2)\n1,2\n3,6\n", 2, "--skip-lines 2"),
    "numbers after a label": ("c,a,b\n, (2), (3)\nx,1,2\ny,3,6\n", 2, "--skip-lines 2"),
    "signs for units": ("a,b\n$,\n1,2\n3,6\n", 2, "--skip-lines 2"),
    "a title as wide": ("Sales,2024\na,b\n1,2\n3,6\n", 1, "--skip-lines 1"),
    "two headers": ("size,mass\na,b\n1,2\n3,6\n", 2, "--skip-lines 1"),
    "a station": ("690150,Palms,34.3,-116.1\na,b\n1,2\n3,6\n", 2, "--skip-lines 1"),
    "a station as wide": ("690150,34.3\na,b\n1,2\n3,6\n", 1, "--skip-lines 1"),
    "a comment as wide": ("# one, two\na,b\n1,2\n3,6\n", 2, "--skip-lines 1"),
    "a comment within": ("a,b\n1,2\n# one, two, three\n3,6\n", 3, "--skip-lines 3"),
    "a repeated header": ("a,b\n1,2\na,b\n3,6\n", 3, "--skip-lines 3"),
    "a footer": ("a,b\n1,2\n3,6\nSource: us\n", 4, "--skip-lines 4"),
    "totals": ("c,a,b\nx,1,2\ny,3,6\nTotal,4,8\n", 4, "--skip-lines 4"),
    "a leading total": ("c,a,b\nTotal,4,8\nx,1,2\ny,3,6\n", 2, "--skip-lines 2"),
    "total and average": ("c,a,b\nx,1,2\ny,3,6\nTotal,4,8\nAverage,2,4\n", 4, "--skip-lines 4,5"),
    "an average": ("c,a,b\nx,1,2\ny,3,6\nMean,2,4\n", 4, "--skip-lines 4"),
    "a total among years": ("year,a\n2020,1\n2021,3\nTotal,4\n", 4, "--skip-lines 4"),
    "dashes": ("a,b\n-,--\n1,2\n3,6\n", 2, "--skip-lines 2"),
    "a rule across fields": ("a | b\n--+--\n1 | 2\n3 | 6\n", 2, "--skip-lines 2"),
    "an open quote": ('a,b\n1,2\n"x\n3,6\n', 3, "--skip-lines 3"),
    "thousands": ('a,b\n"1,000 ",2\n"3,000 ",6\n', 2, "--decimal ."),
    "millions": ("a,b\n1.000.000,2\n3.000.000,6\n", 2, "--decimal ,"),
    "stars": ("a,b\n1,2\n***,4\n3,6\n", 3, "--missing-values '***'"),
    "one column": ("a\n1,5\n3,5\n", 2, "--separator ';'"),
}


@pytest.mark.parametrize(("text", "line", "flag"), REMEDIES.values(), ids=REMEDIES)
def test_suggested_flag_resolves_error(tmp_path, capsys, text, line, flag):
    (tmp_path / "a.csv").write_text(text)
    assert run(["fit", str(tmp_path / "a.csv"), "-o", str(tmp_path / "scaler.json")]) == 1
    assert re.search(f"line {line}: .*{re.escape(flag)}([ ,]|$)", capsys.readouterr().err)
    keyword = flag.split()[0].removeprefix("--").replace("-", "_")
    with pytest.raises(DataError, match=f"line {line}: .*{keyword}="):
        ss.fit(tmp_path / "a.csv")
    result = scale_file(tmp_path, "a.csv", *shlex.split(flag))
    assert result["a"] == ([-1, None, 1] if "***" in text else [-1, 1])


def test_pandas_index_is_skipped_unless_selected(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(",a\n0,5\n1,7\n2,6\n")
    assert list(ss.fit(path).columns) == ["a"]
    assert list(ss.fit(path, columns="*").columns) == ["column0", "a"]
    path.write_text("0,5\n1,7\n2,6\n")
    assert list(ss.fit(path).columns) == ["column0", "column1"]


@pytest.mark.parametrize(
    "text",
    [
        '"height" "weight"\n"1" 1.5 60\n"2" 1.7 70\n',
        '"height","weight"\n"Ann",1.5,60\n"Bob",1.7,70\n',
        "height\tweight\n1\t1.5\t60\n2\t1.7\t70\n",
    ],
)
@pytest.mark.parametrize("header", [None, True])
def test_header_of_r_omits_row_names(tmp_path, text, header):
    path = tmp_path / "a.txt"
    path.write_text(text)
    scaler = ss.fit(path, header=header)
    assert scaler.schema.names == ["column0", "height", "weight"]
    assert list(scaler.columns) == ["height", "weight"]
    assert list(scaler.stats["mean"]) == [1.6, 65]


@pytest.mark.parametrize("header", [None, True])
def test_header_one_field_short_is_otherwise_an_error(open_text, header):
    text = "name,x\nAnn,1,5\nBob,2,5\n"
    with pytest.raises(FormatError, match=r"skip_lines=1.*column_names="):
        open_text(text, header=header)
    assert open_text(text, skip_lines=1, column_names=["row", "name", "x"]).row_count == 2


@pytest.mark.parametrize("names", ["2023,2022,2021", "2020,2015,2010"])
def test_descending_years_are_a_header(open_text, names):
    assert list(read_values(open_text(f"region,{names}\nEU,5,9,6\n")))[1:] == names.split(",")


@pytest.mark.parametrize(
    "text",
    [
        "4000,3998,3996\n3500,3900,3700\n",
        "sample,3999.6,3997.7\na,0.5,0.7\n",
        "0,1\n0.5,0.25\n",
        "0,1\nAnn,0.5\n",
        "0\n0.5\n",
        "region,2023,2019,2021\nEU,5,9,6\n",
    ],
)
def test_numeric_names_are_never_counted_as_data(open_text, text):
    with pytest.raises(FormatError, match="header=True"):
        open_text(text)


def test_descending_measurements_are_data(open_text):
    assert open_text("5.1,3.5,1.4,0.2,setosa\n7.0,3.2,4.7,1.4,versicolor\n").row_count == 2


@pytest.mark.parametrize("header", ["x,y,note\n", ""])
@pytest.mark.parametrize("period", [1, 2, 7])
def test_rows_may_omit_unscaled_fields(open_text, header, period):
    notes = [None if index % period == 0 else "a\nb" for index in range(2000)]
    rows = [f'{i + 5},{i},"{note}"\n' if note else f"{i + 5},{i}\n" for i, note in enumerate(notes)]
    rows[500] += "\n  \n"
    columns = list(read_values(open_text(header + "".join(rows))).values())
    assert columns[:2] == [list(range(5, 2005)), list(range(2000))]
    assert columns[2:] == ([notes] if header or period > 1 else [])


def test_short_rows_do_not_make_decimal_commas_separators(open_text):
    file = open_text("a;b;note\n1,5;2,5\n3,5;4,5;x\n")
    assert read_values(file) == {"a": [1.5, 3.5], "b": [2.5, 4.5], "note": [None, "x"]}


def test_row_that_omits_a_scaled_field_is_named(open_text):
    text = "a,b,c\n1,2,3\n4,5\n6,7\n8,9\n"
    with pytest.raises(FormatError, match=r"line 3: .*'c'"):
        open_text(text)
    assert read_values(open_text(text, exclude=["c"]))["c"] == [3, None, None, None]
