"""Saving and loading scaler files."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.cli import run
from streamscale.options.fields import get_option_specs
from streamscale.options.fit import FitOptions
from streamscale.serialization.document import FORMAT_VERSION, parse_document, serialize_document
from streamscale.serialization.encoding import encode_model

SAMPLES = Path(__file__).parent / "samples"


def build_table():
    rng = np.random.default_rng(0)
    vectors = pa.FixedSizeListArray.from_arrays(rng.normal(size=600), 3)
    return pa.table(
        {
            "x": 1e9 + rng.random(200),
            "ünï\n": rng.integers(0, 9, 200),
            "g": rng.choice(["a", None], 200),
            "v": vectors,
        }
    )


def read_column(path, name):
    return np.array(pq.read_table(path)[name].to_pylist(), float)


@pytest.fixture
def scaler_path(tmp_path):
    return tmp_path / "scaler.json"


@pytest.mark.parametrize(
    "options",
    [
        {"missing_values": [3, -math.inf], "ddof": 1},
        {"method": "minmax", "feature_range": (0.1, 0.7), "clip": True, "dtype": "float32"},
        {
            "method": {"x": "power", "v": "quantile"},
            "output_distribution": "normal",
            "winsorize": (0.1, 0.9),
        },
        {"method": {"*": "robust", "v": "mean"}, "by": "g", "where": "x > 0"},
        {"method": {"v": "l1"}},
        {"method": {"x": "fill(0) | asinh | quantile", "v": "mad | l2 | standard"}, "by": "g"},
    ],
)
def test_round_trip_through_strict_json_is_exact(scaler_path, options):
    table = build_table()
    scaler = ss.fit(table, **options)
    scaler.save(scaler_path)
    json.loads(scaler_path.read_text(), parse_constant=pytest.fail)
    loaded = ss.load(scaler_path)
    assert loaded.transform(table).equals(scaler.transform(table))
    assert loaded._model.options == scaler._model.options
    for actual, expected in zip(loaded._model.columns, scaler._model.columns, strict=True):
        assert actual.moments.tobytes() == expected.moments.tobytes()
    assert loaded == scaler


def test_overflowed_statistics_round_trip(scaler_path):
    ss.fit(np.array([-1e308, 1e308]), "maxabs").save(scaler_path)
    assert ss.load(scaler_path).stats.select("std", "scale").row(0) == (None, 1e308)


def test_every_fit_option_is_stored_under_a_distinct_name(scaler_path):
    ss.fit({"x": 1}).save(scaler_path)
    stored_names = [spec.stored_name for spec in get_option_specs(FitOptions).values()]
    assert list(json.loads(scaler_path.read_text())["options"]) == stored_names


@pytest.mark.parametrize(
    ("old_text", "new_text", "pattern"),
    [
        ('"offset": 2.0', '"offset": 3.0', "edited or damaged"),
        ('"offset": 2.0', '"offset": NaN', "NaN"),
        ('"version": 3', '"version": 4', "version is 4"),
        ('"rows": 2', '"rows": "2"', r"\$\.rows"),
        ('"rows": 2', '"rows": true', r"\$\.rows"),
        ('"rows": 2', '"rows": 2, "rows": 2', "twice"),
        ('"rows": 2', '"rows": 2, "extra": 1', "extra"),
        ('"rows": 2', '"rows": ' + "[" * 100_000, "nests too deeply"),
        ("streamscale scaler", "other", "'format'"),
    ],
    ids=lambda text: text[:20],
)
def test_edited_file_raises_format_error(scaler_path, old_text, new_text, pattern):
    ss.fit({"x": 1}).update({"x": 3}).save(scaler_path)
    text = scaler_path.read_text()
    assert old_text in text
    scaler_path.write_text(text.replace(old_text, new_text))
    with pytest.raises(ss.FormatError, match=f"scaler.json.*{pattern}"):
        ss.load(scaler_path)


@pytest.mark.parametrize(
    ("key", "value"), [("steps", 3), ("steps", [{}]), ("statistics", {}), ("method", None)]
)
def test_invalid_entry_with_valid_checksum_fails_load_and_show(scaler_path, capsys, key, value):
    ss.fit({"x": 1}).save(scaler_path)
    document = parse_document(scaler_path.read_bytes())
    document["columns"][0][key] = value
    scaler_path.write_bytes(serialize_document(document))
    with pytest.raises(ss.FormatError, match=f"scaler.json.*{key}"):
        ss.load(scaler_path)
    assert run(["show", str(scaler_path)]) == 1
    assert "scaler.json" in capsys.readouterr().err


def test_reformatted_file_loads(scaler_path):
    table = build_table()
    scaler = ss.fit(table)
    scaler.save(scaler_path)
    document = json.loads(scaler_path.read_text())
    text = json.dumps(document, indent=4, sort_keys=True, ensure_ascii=False)
    scaler_path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert ss.load(scaler_path).transform(table).equals(scaler.transform(table))


def test_save_replaces_a_different_scaler_only_with_overwrite(scaler_path):
    first = ss.fit({"x": 1})
    second = ss.fit({"x": 2})
    first.save(scaler_path)
    first.save(scaler_path)
    with pytest.raises(FileExistsError, match="overwrite"):
        second.save(scaler_path)
    second.save(scaler_path, overwrite=True)
    assert ss.load(scaler_path) == second


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["methods", "groups"])
def test_sample_of_each_format_version_gives_stored_result(tmp_path, version, name):
    """The release that introduced each version wrote its samples. Never regenerate them."""
    directory = SAMPLES / f"v{version}"
    input_path = directory / "input.parquet"
    expected_path = directory / f"{name}.parquet"
    scaler = ss.load(directory / f"{name}.scaler.json")

    scaler.transform_files(input_path, tmp_path / "out")
    for column, method in scaler.stats.select("column", "method").rows():
        depends_on_libm = re.search("log|asinh|power|boxcox|quantile", method)
        np.testing.assert_allclose(
            read_column(tmp_path / "out", column),
            read_column(expected_path, column),
            rtol=1e-13 if depends_on_libm else 0,
        )

    restored_path = tmp_path / "restored"
    scaler.inverse_transform_files(expected_path, restored_path, columns="a", dtype="original")
    assert pq.read_table(restored_path)["a"].equals(pq.read_table(input_path)["a"])
    with pytest.raises(ss.DataError, match="rescale"):
        scaler.transform_files(expected_path, tmp_path / "twice")


def create_wide_table():
    """Return 600 interleaved float, integer, binary and constant columns, and a key."""
    rng = np.random.default_rng(0)
    generators = [
        lambda: rng.normal(size=12),
        lambda: pa.array([None, *rng.normal(size=11)], pa.float32()),
        lambda: rng.integers(-1, 9, 12),
        lambda: np.arange(12) % 2,
        lambda: np.full(12, 3.5),
    ]
    columns = {f"é\n{index}": generators[index % 5]() for index in range(600)}
    return pa.table({"key": ["a", "b"] * 6} | columns)


@pytest.mark.parametrize(
    ("options", "has_column_sets"),
    [
        ({"quantiles": [0.1, 0.9]}, True),
        ({"method": {"*": "fill(0, indicator=True) | asinh | minmax", "é\n5": "max"}}, True),
        ({"method": "quantile", "missing_values": [-1]}, True),
        ({"by": "key"}, False),
        ({"method": "l2"}, False),
    ],
)
def test_scaler_with_many_columns_round_trips(scaler_path, capsys, options, has_column_sets):
    table = create_wide_table()
    scaler = ss.fit(table, **options)

    scaler.save(scaler_path)
    loaded = ss.load(scaler_path)

    assert ("column_sets" in json.loads(scaler_path.read_text())) == has_column_sets
    assert loaded == scaler
    assert loaded.stats.equals(scaler.stats)
    assert loaded.transform(table) == scaler.transform(table)
    assert encode_model(loaded._model, include_tables=False) == encode_model(
        scaler._model, include_tables=False
    )
    assert run(["show", str(scaler_path), "--json"]) == 0
    shown_columns = json.loads(capsys.readouterr().out)["columns"]
    assert [column["name"] for column in shown_columns] == scaler.columns


@pytest.mark.parametrize(
    ("key", "value"), [("indices", -1), ("indices", 600), ("indices", 1), ("names", "é\n1")]
)
def test_invalid_column_set_raises_format_error(scaler_path, key, value):
    ss.fit(create_wide_table()).save(scaler_path)
    document = parse_document(scaler_path.read_bytes())
    document["column_sets"][0][key][0] = value
    scaler_path.write_bytes(serialize_document(document))
    with pytest.raises(ss.FormatError, match="column"):
        ss.load(scaler_path)
