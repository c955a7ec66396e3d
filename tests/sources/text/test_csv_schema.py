"""All text files of a dataset, and all later text, are read against one schema."""

import datetime
import json
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.cli import run
from streamscale.errors import ColumnError, DataError, OptionError
from streamscale.model.text_schema import TextColumn, TextSchema


@pytest.fixture
def write_text(tmp_path):
    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    return write_file


@pytest.fixture
def write_parts(tmp_path, write_text):
    def write_files(*texts):
        for index, text in enumerate(texts):
            write_text(f"parts/{index}.csv", text)
        return tmp_path / "parts"

    return write_files


@pytest.fixture
def fit_text(tmp_path, write_text):
    """Fit a scaler that leaves values unchanged, save it and load it again."""

    def fit_and_reload(text, **options):
        ss.fit(write_text("train.csv", text), method="none", **options).save(tmp_path / "s.json")
        return ss.load(tmp_path / "s.json")

    return fit_and_reload


@pytest.fixture
def transform_text(tmp_path, write_text):
    def transform_and_read(scaler, text, **options):
        output = tmp_path / "out.parquet"
        scaler.transform_files(write_text("later.csv", text), output, overwrite=True, **options)
        return pq.read_table(output).to_pydict()

    return transform_and_read


def get_means(scaler):
    return dict(zip(scaler.columns, scaler.stats["mean"], strict=True))


def test_ambiguous_value_takes_stored_decimal_mark(fit_text, transform_text, write_text):
    scaler = fit_text("name\tx\na\t1.000,0\nb\t2.000,0\n")
    assert transform_text(scaler, "name\tx\nc\t1.500\n")["x"] == [1500]
    assert transform_text(scaler, "Title\nname;x\nc;1,500\n")["x"] == [1.5]
    later = write_text("later.tsv", "name\tx\nc\t1.500\n")
    assert np.concatenate(list(scaler.batches(later, 10))).tolist() == [[1500]]
    assert get_means(scaler.update(later)) == {"x": 1500}


def test_other_decimal_mark_requires_option(fit_text, transform_text, write_text):
    scaler = fit_text("name;x\na;1,5\nb;2,5\n")
    text = "name,x\nc,3.5\nd,4.500\n"
    with pytest.raises(DataError, match=r"line 2.*'x'.*decimal='\.'"):
        transform_text(scaler, text)
    assert transform_text(scaler, text, decimal=".")["x"] == [3.5, 4.5]
    assert get_means(scaler.update(write_text("new.csv", text), decimal=".")) == {"x": 3}


def test_decimal_mark_is_resolved_over_all_files(write_parts):
    ambiguous = "name\tx\n" + "a\t1.500\n" * 3000  # several blocks
    assert get_means(ss.fit(write_parts(ambiguous, "name;x\nb;1.500,0\n"))) == {"x": 1500}
    with pytest.raises(DataError, match="'x'"):
        ss.fit(write_parts("name,x\na,1.5\n", "name;x\nb;2,5\n"))


def test_late_value_proves_decimal_mark_of_ambiguous_column(write_text):
    path = write_text("a.csv", "name;x\n" + "a;1.500\n" * 3000 + "b;1.5\n")
    assert get_means(ss.fit(path)) == {"x": 1.5}


@pytest.mark.parametrize("text", ["time;weight\n8.30;1,250\n", "time;weight\n8.30;1.250\n"])
def test_excluded_column_does_not_decide_decimal_mark(write_text, text):
    with pytest.raises(DataError, match=r"'weight'.*decimal="):
        ss.fit(write_text("a.csv", text), exclude="time")


@pytest.mark.parametrize("decimal", [None, ".", ","])
def test_decimal_mark_is_resolved_per_column(fit_text, transform_text, decimal):
    scaler = fit_text("total;score\n108,7;52.11\n", decimal=decimal)
    assert get_means(scaler) == {"total": 108.7, "score": 52.11}
    later = transform_text(scaler, "total;score\n1.250;1.250\n", decimal=decimal)
    assert later == {"total": [1250], "score": [1.25]}


@pytest.mark.parametrize("unit", "$£¥")
def test_comma_in_currency_amount_groups_thousands(write_text, unit):
    path = write_text("a.csv", f'name,pay\na,"{unit}67,349"\nb,{unit}0\n')
    assert get_means(ss.fit(path)) == {"pay": 67349 / 2}


@pytest.mark.parametrize(("first", "second"), [("5%", "0.05"), ("$5", "¥5"), ("0.05", "5%")])
def test_units_are_never_pooled(fit_text, transform_text, write_parts, first, second):
    texts = [f"name,x\na,{first}\n", f"name,x\nb,{second}\n"]
    directory = write_parts(*texts)
    scaler = fit_text(texts[0])
    with pytest.raises(DataError, match="'x'"):
        ss.fit(directory)
    with pytest.raises(DataError, match="'x'"):
        transform_text(scaler, texts[1])
    with pytest.raises(DataError, match="'x'"):
        scaler.update(directory / "1.csv")
    with pytest.raises(DataError, match="'x'"):
        ss.merge(scaler, ss.fit(directory / "1.csv", method="none"))


def test_inverse_ignores_training_number_format(tmp_path, write_text):
    scaler = ss.fit(write_text("a.csv", "name;x\na;1,0%\nb;3,0%\n"))
    scaler.inverse_transform_files(write_text("b.csv", "x\n1.500\n"), tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["x"].to_pylist() == [3.5]


@pytest.mark.parametrize("uses_processes", [False, True])
def test_outputs_of_directory_have_one_schema(tmp_path, write_parts, uses_processes):
    directory = write_parts("x,y,note,zip\n1.5,7,,90210\n", "x;y;note;zip\n2.5;7.4;a;01001\n")
    with ProcessPoolExecutor(1) as pool:
        ss.scale(directory, tmp_path / "out", label="y", executor=pool if uses_processes else None)
    first, second = (pq.read_table(tmp_path / f"out/{i}.parquet") for i in range(2))
    assert first.schema.equals(second.schema)
    assert pa.concat_tables([first, second]).to_pydict() == {
        "x": [-1, 1],
        "y": [7, 7.4],
        "note": [None, "a"],
        "zip": ["90210", "01001"],
    }


def test_later_text_keeps_stored_types(fit_text, transform_text):
    scaler = fit_text("x,y,zip\n1,0.5,01001\n", label="y")
    later = transform_text(scaler, "x,y,zip\n1.5,7,90210\n")
    assert later == {"x": [1.5], "y": [7], "zip": ["90210"]}
    assert isinstance(later["y"][0], float)


@pytest.mark.parametrize(
    ("value", "column_type", "expected"),
    [("7.4", "float64", 7.4), ("007", "string", "007"), ("seven", "string", "seven")],
)
def test_value_outside_stored_type_is_an_error(
    fit_text, transform_text, value, column_type, expected
):
    scaler = fit_text("x,y\n1.5,7\n", exclude="y")
    assert transform_text(scaler, "x,y\n1.5,8.0\n")["y"] == [8]
    text = f"x,y\n2.5,{value}\n"
    with pytest.raises(DataError, match=f"line 2.*column_types={{'y': '{column_type}'}}"):
        transform_text(scaler, text)
    assert transform_text(scaler, text, column_types={"y": column_type})["y"] == [expected]


def test_batches_ignore_a_column_that_they_do_not_read(fit_text, write_text):
    scaler = fit_text("x,y\n1.5,7\n", exclude="y")
    later = write_text("later.csv", "x,y\n2.5,seven\n")
    assert np.concatenate(list(scaler.batches(later, 10))).tolist() == [[2.5]]
    with pytest.raises(DataError, match="'seven'"):
        scaler.batches(later, 10, label="y")


@pytest.mark.parametrize(("first", "second"), [("90210", "01001"), ("01001", "1.5")])
def test_update_rejects_values_that_change_inferred_type(fit_text, write_text, first, second):
    scaler = fit_text(f"x,zip\n1.5,{first}\n")
    with pytest.raises(DataError, match="'zip'"):
        scaler.update(write_text("new.csv", f"x,zip\n2.5,{second}\n"))


def test_text_follows_schema_of_typed_training_data(transform_text):
    day = datetime.date(2024, 1, 2)
    scaler = ss.fit(pa.table({"x": [1.0, 3.0], "code": ["a", "b"], "day": [day, day]}))
    later = transform_text(scaler, "x,code,day\n3,10,2024-01-02\n")
    assert later == {"x": [1], "code": ["10"], "day": [day]}
    with pytest.raises(DataError, match=r"'5%'.*column_types"):
        transform_text(scaler, "x\n5%\n")


def test_header_in_first_part_only_needs_column_names(write_parts):
    directory = write_parts("a,b\n1,2\n", "3,4\n", "5,6\n")
    with pytest.raises(DataError, match=r"1\.csv.*column_names=\['a', 'b'\]"):
        ss.fit(directory)
    assert get_means(ss.fit(directory, column_names=["a", "b"])) == {"a": 3, "b": 4}


@pytest.mark.parametrize("text", ["2,3,9\n", "4,2,3,9,1\n"])
def test_headerless_column_count_must_match(fit_text, transform_text, write_parts, text):
    training = "5,2,3,1\n6,3,4,2\n"
    with pytest.raises(DataError, match="column_names"):
        transform_text(fit_text(training), text)
    with pytest.raises(DataError, match="column_names"):
        ss.fit(write_parts(training, text))


def test_column_names_are_saved(fit_text, transform_text):
    scaler = fit_text("Ann,1,2\nBob,3,4\n", column_names=["name", "a", "b"])
    expected = {"name": ["Cy"], "a": [5], "b": [6]}
    assert transform_text(scaler, "Cy,5,6\n") == expected
    assert transform_text(scaler, "Cy;5;6;\n") == expected
    assert transform_text(scaler, "b,a,name\n6,5,Cy\n") == expected
    assert transform_text(scaler, "5,6\n", column_names=["a", "b"]) == {"a": [5], "b": [6]}
    with pytest.raises(DataError, match="skip_lines=1"):
        transform_text(scaler, "p,q,r\nCy,5,6\n")


def test_stored_names_identify_an_ambiguous_header(fit_text, transform_text):
    scaler = fit_text("name,50,90\na,1,2\n", header=True)
    assert transform_text(scaler, "name,50,90\nb,3,4\n") == {"name": ["b"], "50": [3], "90": [4]}


@pytest.mark.parametrize("keys", [("3.1", "3.10"), ("1000", "1E3"), ("1.5", "01.5"), ("NA", "EU")])
def test_distinct_keys_stay_distinct(write_text, write_parts, transform_text, keys):
    directory = write_parts(*(f"k,x\n{k},{i}0\n{k},{i}2\n" for i, k in enumerate(keys, 1)))
    scaler = ss.fit(directory, by="k")
    for index, key in enumerate(keys, 1):
        assert transform_text(scaler, f"k,x\n{key},{index}2\n") == {"k": [key], "x": [1]}


def test_later_key_is_not_rounded_to_a_training_key(write_text, transform_text):
    scaler = ss.fit(write_text("a.csv", "k,x\n3.1,1\n3.1,3\n"), by="k")
    assert transform_text(scaler, "k,x\n3.1,3\n") == {"k": [3.1], "x": [1]}
    with pytest.raises(DataError, match=r"'3\.10'.*column_types"):
        transform_text(scaler, "k,x\n3.10,3\n")


def test_declared_types_are_saved(fit_text, transform_text):
    column_types = {
        "code": str,
        "day": "date(%d.%m.%Y)",
        "at": "timestamp(%m/%d/%Y %H:%M:%S.%f%z)",
        "iso": "timestamp",
        "n": pa.int8(),
    }
    header = "x,code,day,at,iso,n\n"
    old_row = "1.5,10,31.12.2014,6/1/2017 09:30:00.5+0200,2024-01-02T03:04Z,1\n"
    new_row = "2.5,20,1.1.2016,,NA,2\n"
    options = {"column_types": column_types, "where": "day < '2015-01-01'", "exclude": "n"}
    scaler = fit_text(header + old_row + new_row, **options)
    assert scaler.rows == 1
    assert scaler.schema.field("n").type == pa.int8()
    later = transform_text(scaler, header + old_row)
    assert later["code"] == ["10"]
    assert later["day"] == [datetime.date(2014, 12, 31)]
    assert later["at"] == [datetime.datetime(2017, 6, 1, 7, 30, 0, 500_000)]
    assert later["iso"] == [datetime.datetime(2024, 1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("column_type", "valid", "invalid"),
    [
        ("date(%d.%m.%Y)", "28.02.2023", "31.02.2023"),
        ("date", "2023-02-28", "2/28/2023"),
        ("int8", "1", "300"),
        ("int64", "1", "1.5"),
        ("uint64", "9" * 19, "-1"),
        ("float32", "1", "one"),
        ("bool", "true", "maybe"),
    ],
)
def test_value_outside_declared_type_is_an_error(write_text, column_type, valid, invalid):
    path = write_text("a.csv", "x,y\n" + f"1.5,{valid}\n" * 2000 + f"2.5,{invalid}\n")
    with pytest.raises(DataError, match=f"line 2002: '{invalid}' in column 'y'"):
        ss.fit(path, column_types={"y": column_type}, exclude="y")


@pytest.mark.parametrize(
    "options",
    [
        {"column_types": {"x": "strnig"}},
        {"column_types": {"x": "date(dd.mm.yyyy)"}},
        {"column_types": "x"},
        {"column_names": ["a", "a"]},
    ],
)
def test_invalid_option_is_named(write_text, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        ss.fit(write_text("a.csv", "x\n1\n"), **options)


def test_column_types_must_name_a_column(write_text):
    with pytest.raises(ColumnError, match=r"column_types.*'price'"):
        ss.fit(write_text("a.csv", "price\n1\n"), column_types={"prise": "float64"})


def test_command_takes_column_types_and_names(tmp_path, write_text):
    path = write_text("a.csv", '10,"Jan 2, 2024",1\n20,"Feb 3, 2024",3\n')
    flags = ["--column-names", "code,day,x", "--column-types", "code=string,day=date(%b %d, %Y)"]
    assert run(["scale", str(path), "-o", str(tmp_path / "out.parquet"), *flags]) == 0
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {
        "code": ["10", "20"],
        "day": [datetime.date(2024, 1, 2), datetime.date(2024, 2, 3)],
        "x": [-1, 1],
    }


@pytest.mark.parametrize("prefix", ["", "x="])
def test_repeated_method_rule_is_an_error(tmp_path, write_text, capsys, prefix):
    flags = ["--method", f"{prefix}fill(0)", "--method", f"{prefix}standard"]
    path = write_text("a.csv", "x\n1\n")
    assert run(["fit", str(path), "-o", str(tmp_path / "s.json"), *flags]) == 2
    assert f"'{prefix}fill(0) | standard'" in capsys.readouterr().err


def test_text_schema_json_is_validated():
    schema = TextSchema({"x": TextColumn("float64", ",", "%", True, True)}, ("x",), ",")
    document = json.loads(json.dumps(schema.to_json()))
    assert TextSchema.from_json(document) == schema
    for key in document:
        with pytest.raises(ValueError, match="text schema"):
            TextSchema.from_json(document | {key: 7})
    for key in document["columns"][0]:
        with pytest.raises(ValueError, match="text schema"):
            TextSchema.from_json(document | {"columns": [document["columns"][0] | {key: 7}]})


def test_unit_in_text_is_not_pooled_with_parquet_numbers(write, tmp_path):
    (tmp_path / "a.csv").write_text("rate\n5%\n7%\n")
    sources = [tmp_path / "a.csv", write({"rate": [0.05]})]
    with pytest.raises(ss.DataError, match="'rate'"):
        ss.fit(sources)


def test_incremental_run_types_column_that_was_empty_in_training_as_full_run_does(tmp_path):
    source = tmp_path / "in"
    source.mkdir()
    (source / "0.csv").write_text("x,note\n1.5,\n2.5,\n")
    scaler = ss.fit(source)
    for index, row in enumerate(["3.5,7", "4.5,7.50", "5.5,abc"], 1):
        scaler.transform_files(source, tmp_path / "out", incremental=True, overwrite=True)
        (source / f"{index}.csv").write_text(f"x,note\n{row}\n")
    scaler.transform_files(source, tmp_path / "out", incremental=True, overwrite=True)

    notes = [pq.read_table(path)["note"] for path in sorted((tmp_path / "out").glob("*.parquet"))]
    assert pa.chunked_array(notes).to_pylist() == [None, None, "7", "7.50", "abc"]
