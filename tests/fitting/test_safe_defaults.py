"""Inputs for which a default must give the correct result or an error."""

from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.options.fit import FitOptions


@pytest.mark.parametrize("method", ["standard", "minmax", "mean", "percentile", "quantile"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("sign", [-1, 1])
def test_largest_float_scales_as_in_float64(method, dtype, sign):
    values = np.array([1, 2, 3, sign * np.finfo(dtype).max], dtype)
    widened = values.astype(np.float64)
    expected = ss.fit(widened, method).transform(widened)
    assert np.ptp(expected) >= 0.99
    np.testing.assert_allclose(ss.fit(values, method).transform(values), expected, atol=1e-6)


@pytest.mark.parametrize("method", ["standard", "asinh | standard", "power"])
def test_largest_float32_gives_z_scores(method):
    values = np.array([1, 2, 3, -3.4028235e38], np.float32)
    scaled = ss.fit(values, method).transform(values)
    assert (scaled.mean(), scaled.std()) == pytest.approx((0, 1), abs=1e-5)


def test_largest_float64_is_scaled_or_rejected():
    values = np.array([1, 2, 3, np.finfo(np.float64).min])
    assert ss.fit(values, "minmax").transform(values).tolist() == [1, 1, 1, 0]
    with pytest.raises(ss.DataError, match="maxabs"):
        ss.fit(values)


BINARY = pa.table({"b": [0, 1, 1, 1], "x": np.float32([1, 2, 3, 4])})
NEW_DATA = pa.table({"b": [0, 1, None, 500], "x": np.float32([1, 2, 3, 4])})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"method": "fill(0) | standard"}, [0, 1, 0, 500]),
        ({"method": "fill(0) | standard", "clip": True}, [0, 1, 0, 1]),
        ({"method": "log1p | fill(mean) | standard"}, [0, 1, 0.75, 500]),
        ({"method": "fill(median) | robust"}, [0, 1, 1, 500]),
        ({"method": "mad | clip(-3, 3) | fill(0)"}, [0, 1, 0, 3]),
        ({"method": "minmax(0, 255) | clip(10, 200)"}, [0, 1, None, 200]),
        ({"method": "robust | squash(3) | fill(0)"}, [0, 1, 0, 1]),
        ({"method": "fill(0)", "missing_values": 500}, [0, 1, 0, 0]),
        ({"winsorize": (0.4, 0.6)}, [0, 1, None, 1]),
        ({"clip": True}, [0, 1, None, 1]),
    ],
    ids=str,
)
def test_binary_column_keeps_fill_and_clipping(options, expected, write, tmp_path):
    ss.fit(BINARY, **options).save(tmp_path / "scaler.json")
    scaler = ss.load(tmp_path / "scaler.json")
    assert scaler.transform(NEW_DATA)["b"].to_pylist() == expected
    assert [scaler.transform(row)["b"] for row in NEW_DATA.to_pylist()] == expected

    source = write(NEW_DATA)
    (batch,) = scaler.batches(source, 4)
    assert batch.dtype == np.float32
    np.testing.assert_array_equal(batch[:, 0], np.array(expected, float))
    report = scaler.transform_files(source, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["b"].to_pylist() == expected
    assert report.columns["b"].above == int("missing_values" not in options)


def test_binary_column_is_filled_by_group():
    frame = pl.DataFrame({"key": list("aabbb"), "b": [0, 1, 0, 0, 1]})
    scaler = ss.fit(frame, "fill(median) | standard", by="key")
    assert [scaler.transform({"key": key, "b": None})["b"] for key in "ab"] == [0.5, 0]


@pytest.mark.parametrize("added_value", [0, 7])
def test_update_of_binary_column_matches_fresh_fit(added_value):
    added = pa.table({"b": [added_value], "x": np.float32([5])})
    options = {"method": "fill(mean) | standard", "clip": True}
    updated = ss.fit(BINARY, **options).update(added)
    fresh = ss.fit(pa.concat_tables([BINARY, added]), **options)
    np.testing.assert_allclose(updated.transform(NEW_DATA)["b"], fresh.transform(NEW_DATA)["b"])


@pytest.mark.parametrize(
    ("name", "values"), [("target", [0.5, 2.5]), ("Label", [0.0, 1.0]), ("ID_Cliente", [7, 9])]
)
def test_label_or_identifier_is_skipped_unless_named_or_stored(name, values):
    frame = pl.DataFrame({name: values, "x": [1.0, 3.0]})
    scaler = ss.fit(frame)
    assert scaler.columns == scaler.update(frame).columns == ["x"]
    assert name in scaler.left

    model = ss.fit(frame, columns=[name, "x"])._model
    stored = ss.Scaler(replace(model, options=FitOptions()))  # as 0.2.0 fitted it by default
    assert stored.update(frame).transform(frame)[name].to_list() == [-1, 1]


def test_float_target_without_features_is_scaled():
    frame = pl.DataFrame({"item_id": [1, 1], "target": [1.0, 3.0]})
    assert ss.fit(frame).columns == ss.fit(frame, by="item_id").columns == ["target"]
    assert ss.fit(frame["target"]).transform(frame["target"]).to_list() == [-1, 1]


@pytest.mark.parametrize(
    ("options", "suggestion"),
    [
        ({"method": "percentile(0.01, 0.99) | clip(-1, 1)"}, r"percentile\(1, 99\)"),
        ({"method": {"x": "robust(low=0.25, high=0.75)"}}, r"robust\(25, 75\)"),
        ({"method": "robust", "quantile_range": (0, 1)}, "quantile_range"),
        ({"method": "winsorize(0.01, 0.05)"}, r"winsorize\(0.01, 0.95\)"),
        ({"method": "winsorize(1, 99)"}, "from 0 to 1"),
        ({"winsorize": (5, 95)}, "from 0 to 1"),
    ],
    ids=str,
)
def test_bounds_in_the_wrong_unit_are_rejected(options, suggestion):
    with pytest.raises(ss.OptionError, match=suggestion):
        ss.fit(BINARY, **options)


def test_small_lower_percentile_is_accepted():
    scaler = ss.fit(np.arange(10_001.0), "percentile(0.01, 99.99)")
    assert scaler.transform(np.array([1.0, 9999.0])) == pytest.approx([-1, 1])


@pytest.mark.parametrize("method", ["standard", "minmax", "maxabs", "robust"])
def test_one_list_per_group_is_rejected(method):
    frame = pl.DataFrame({"series": ["a", "b"], "values": [[1.0, 3.0], [10.0, 30.0]]})
    with pytest.raises(ss.DataError, match="explode"):
        ss.fit(frame, {"values": method}, by="series")
    exploded = frame.explode("values")
    scaled = ss.fit(exploded, method, by="series").transform(exploded)["values"].to_list()
    assert scaled[0] < scaled[1]
    assert scaled[:2] == pytest.approx(scaled[2:])


@pytest.mark.parametrize(
    ("passed_name", "expected_name"),
    [
        ("include", "columns"),
        ("inlcude", "columns"),
        ("usecols", "columns"),
        ("group_by", "by"),
        ("groupby", "by"),
        ("target", "label"),
        ("labels", "label"),
        ("sep", "separator"),
        ("delimiter", "separator"),
        ("na_values", "missing_values"),
        ("skiprows", "skip_lines"),
        ("n_jobs", "threads"),
        ("sample_weight", "weights"),
        ("exlude", "exclude"),
    ],
)
def test_unknown_option_suggests_its_equivalent(passed_name, expected_name):
    with pytest.raises(ss.UnsupportedError, match=f"did you mean '{expected_name}'"):
        ss.fit(BINARY, **{passed_name: "x"})


def test_option_that_does_not_apply_is_not_suggested():
    with pytest.raises(ss.UnsupportedError) as raised:
        ss.fit(BINARY).update(BINARY, include="x")
    assert "did you mean" not in str(raised.value)


def test_skipped_columns_have_codes_that_do_not_depend_on_wording(tmp_path):
    table = pa.table({"x": [1.0], "empty": pa.array([None], pa.float64()), "hash": [2**60]})
    model = ss.fit(table)._model
    reworded = ss.Scaler(
        replace(model, skipped_columns=dict.fromkeys(model.skipped_columns, "reworded"))
    )
    reworded.save(tmp_path / "scaler.json")
    assert ss.load(tmp_path / "scaler.json")._model.skip_codes == {
        "empty": "no_values",
        "hash": "integer_precision",
    }
