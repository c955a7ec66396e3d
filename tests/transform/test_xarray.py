"""xarray's `DataArray`, whose feature axis is found by its dimension name."""

import pickle

import numpy as np
import pytest

import streamscale as ss

xarray = pytest.importorskip("xarray")


@pytest.fixture
def data():
    values = np.random.default_rng(0).normal(size=(3, 3, 3)) * [[1], [10], [100]]
    coords = {"time": [10.0, 20.0, 30.0], "band": ["r", "g", "b"]}
    attrs = {"title": "scene", "valid_range": [-999, 999]}
    return xarray.DataArray(values, coords, ("time", "band", "x"), "pixels", attrs)


def compute_z_scores(data):
    return (data - data.mean(["time", "x"])) / data.std(["time", "x"])


@pytest.mark.parametrize("axis", [1, -2, "band"])
def test_dimension_name_survives_save_and_load(data, axis, tmp_path):
    fitted = ss.fit(data, axis=axis)
    fitted.save(tmp_path / "scaler.json")
    transposed = data.transpose("band", "x", "time")
    for scaler in (fitted, ss.load(tmp_path / "scaler.json"), pickle.loads(pickle.dumps(fitted))):
        for new_data in (data, transposed):
            scaled = scaler.transform(new_data)
            xarray.testing.assert_allclose(scaled, compute_z_scores(new_data))
            xarray.testing.assert_allclose(scaler.inverse_transform(scaled), new_data)
        np.testing.assert_allclose(scaler.transform(data.to_numpy()), compute_z_scores(data))


def test_update_and_batches_find_dimension_by_name(data):
    scaler = ss.fit(data[:2], axis="band").update(data[2:].transpose("x", "time", "band"))
    transposed = data.transpose("time", "x", "band")
    np.testing.assert_allclose(
        next(scaler.batches(transposed, 3)), compute_z_scores(transposed), 1e-5
    )


def test_wide_fit_finds_dimension_by_name():
    values = np.random.default_rng(0).normal(size=(4, 600))
    data = xarray.DataArray(values, dims=("sample", "gene"))
    scaler = ss.fit(data[:2]).update(data[2:].T)
    expected = (data - data.mean("sample")) / data.std("sample")
    xarray.testing.assert_allclose(scaler.transform(data.T), expected.T)


def test_result_drops_value_range_and_encoding(data, tmp_path):
    data.to_netcdf(tmp_path / "a.nc", encoding={"pixels": {"scale_factor": 0.5}})
    with xarray.open_dataarray(tmp_path / "a.nc") as stored:
        scaled = ss.fit(stored, axis="band").transform(stored)
        assert "scale_factor" in stored.encoding
    assert (scaled.name, scaled.attrs, scaled.encoding) == ("pixels", {"title": "scene"}, {})
    xarray.testing.assert_allclose(scaled, compute_z_scores(data))


def test_chunked_array_and_single_column(data):
    pytest.importorskip("dask.array")
    scaler = ss.fit(data.chunk(time=2), axis="band")
    xarray.testing.assert_allclose(scaler.transform(data.chunk(x=1)), compute_z_scores(data))
    green = scaler.transform(data.sel(band="g"), columns="1")
    xarray.testing.assert_allclose(green, compute_z_scores(data).sel(band="g"))


def test_from_stats_takes_a_dimension_name(data):
    scaler = ss.from_stats(mean=[0, 0, 0], std=[1, 2, 4], axis="band")
    np.testing.assert_allclose(scaler.transform(data), data.to_numpy() / [[1], [2], [4]])
    with pytest.raises(ss.OptionError, match="band"):
        scaler.transform(data.to_numpy())


def test_mismatched_dimensions_are_errors(data):
    scaler = ss.fit(data, axis="band")
    with pytest.raises(ss.DataError, match="channel"):
        ss.fit(data, axis="channel")
    with pytest.raises(ss.OptionError, match="axis"):
        ss.fit(data.to_numpy(), axis="band")
    with pytest.raises(ss.DataError, match="band"):
        scaler.transform(data.rename(band="channel"))
    with pytest.raises(ss.DataError, match="band"):
        scaler.transform(data.sel(band=["b", "g", "r"]))
    with pytest.raises(ss.OptionError, match="out"):
        scaler.transform(data, out=data.copy().T)


def test_dataset_raises_with_suggestion(data):
    dataset = data.to_dataset("band")
    scaler = ss.fit(dataset.to_dataarray(), axis="variable")
    assert len(scaler.columns) == 3
    for function in (ss.fit, scaler.transform):
        with pytest.raises(ss.UnsupportedError, match="to_dataarray"):
            function(dataset)


def test_numeric_coordinates_must_match_those_of_training(data):
    data = data.assign_coords(band=[0.1, 500, 850])
    scaler = ss.fit(data, axis="band")
    with pytest.raises(ss.DataError, match="band"):
        scaler.transform(data.sel(band=[850, 500, 0.1]))
    for same_data in (data.assign_coords(band=data.band.astype("float32")), data.drop_vars("band")):
        np.testing.assert_allclose(scaler.transform(same_data), compute_z_scores(data))
