"""`out` must not be the data, however either was opened."""

import numpy as np
import pytest

import streamscale as ss

zarr = pytest.importorskip("zarr")

VALUES = np.arange(24.0).reshape(8, 3)


@pytest.fixture(scope="module")
def scaler():
    return ss.fit(VALUES)


def assert_refused(scaler, data, out):
    with pytest.raises(ss.OptionError, match="out overlaps"):
        scaler.transform(data, out=out)
    np.testing.assert_array_equal(data[:], VALUES)


@pytest.mark.parametrize(
    "reopen",
    [
        lambda root: zarr.open_array("group.zarr/values"),
        lambda root: zarr.open_array(root / "link.zarr/values"),
        lambda root: zarr.open_group(root / "group.zarr")["values"],
        lambda root: zarr.open_array(zarr.storage.FsspecStore.from_url(f"{root}/link.zarr/values")),
        lambda root: zarr.open_array(
            zarr.storage.WrapperStore(zarr.storage.LocalStore(root)), path="group.zarr/values"
        ),
    ],
)
def test_zarr_array_opened_again(scaler, tmp_path, monkeypatch, reopen):
    monkeypatch.chdir(tmp_path)
    group = zarr.create_group(tmp_path / "group.zarr")
    group.create_array("values", data=VALUES)
    (tmp_path / "link.zarr").symlink_to(tmp_path / "group.zarr")
    paths = set(tmp_path.rglob("*"))
    source = zarr.open_array(tmp_path / "group.zarr/values", mode="r")
    assert_refused(scaler, source, reopen(tmp_path))
    assert set(tmp_path.rglob("*")) == paths
    out = group.create_array("scaled", data=VALUES)
    np.testing.assert_array_equal(
        scaler.transform(reopen(tmp_path), out=out)[:], scaler.transform(VALUES)
    )


def test_zarr_memory_stores(scaler):
    contents = {}
    zarr.create_array(contents, data=VALUES)
    source = zarr.open_array(contents, mode="r")
    assert_refused(scaler, source, zarr.open_array(contents))
    out = zarr.create_array({}, data=VALUES)
    np.testing.assert_array_equal(scaler.transform(source, out=out)[:], scaler.transform(VALUES))


def test_wrapped_sources(scaler, tmp_path):
    dask_array = pytest.importorskip("dask.array")
    xarray = pytest.importorskip("xarray")
    path = tmp_path / "group.zarr"
    xarray.Dataset({"x": (("row", "column"), VALUES)}).to_zarr(path, consolidated=False)
    out = zarr.open_array(path / "x")
    assert_refused(scaler, dask_array.from_zarr(path / "x"), out)
    assert_refused(scaler, xarray.open_zarr(path, consolidated=False)["x"], out)
    assert_refused(scaler, xarray.open_zarr(path, consolidated=False, chunks=None)["x"], out)
    values = VALUES.copy()
    assert_refused(scaler, xarray.DataArray(values), values[::-1])
    assert_refused(scaler, values, xarray.DataArray(values))


def test_memmap_opened_through_a_hard_link(scaler, tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    (tmp_path / "b.npy").hardlink_to(tmp_path / "a.npy")
    source = np.asarray(np.load(tmp_path / "a.npy", "r"))
    assert_refused(scaler, source, np.load(tmp_path / "b.npy", "r+"))


def test_hdf5_dataset_opened_again(scaler, tmp_path):
    h5py = pytest.importorskip("h5py")
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["values"] = VALUES
        file["scaled"] = VALUES
        file["alias"] = h5py.SoftLink("values")
        layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
        layout[:] = h5py.VirtualSource(file["values"])
        file.create_virtual_dataset("virtual", layout)
    (tmp_path / "link.h5").symlink_to(path)
    with h5py.File(path, "r+") as file, h5py.File(tmp_path / "link.h5", "r+") as link:
        source = file["values"]
        assert_refused(scaler, source, link["alias"])
        assert_refused(scaler, file["virtual"], source)
        mapped = np.memmap(path, float, "r+", source.id.get_offset(), VALUES.shape)
        assert_refused(scaler, source, mapped)
        scaled = scaler.transform(source, out=link["scaled"])
        np.testing.assert_array_equal(scaled, scaler.transform(VALUES))


@pytest.mark.parametrize(
    "layout", [{"chunks": [[1, 5, 2], [2, 1]]}, {"chunks": (2, 1), "shards": [[2, 6], [3]]}]
)
def test_rectilinear_zarr_chunks(scaler, layout):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        source = zarr.create_array({}, data=VALUES, **layout)
        out = zarr.create_array({}, shape=VALUES.shape, dtype=float, **layout)
        ss.fit(source).transform(source, out=out)
        np.testing.assert_allclose(out[:], scaler.transform(VALUES))
