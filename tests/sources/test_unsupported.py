"""Each error names the format and a remedy, which is run here."""

import gzip
import re

import numpy as np
import polars as pl
import pyarrow.dataset
import pyarrow.orc
import pytest

import streamscale as ss

FRAME = pl.DataFrame({"x": [1.0, 3.0], "y": [2.0, 6.0]})


def write_hdf5(path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file["values"] = FRAME.to_numpy()


def write_netcdf(path):
    xarray = pytest.importorskip("xarray")
    xarray.Dataset({"values": (("row", "column"), FRAME.to_numpy())}).to_netcdf(path)


def write_zarr(path):
    pytest.importorskip("zarr").create_array(path, data=FRAME.to_numpy())


@pytest.mark.parametrize(
    ("name", "write", "format_name"),
    [
        ("a.jsonl", FRAME.write_ndjson, "JSON Lines"),
        ("a.json", FRAME.write_ndjson, "JSON Lines"),
        ("a", FRAME.write_ndjson, "JSON Lines"),
        (
            "a.jsonl.gz",
            lambda path: path.write_bytes(gzip.compress(FRAME.write_ndjson().encode())),
            "JSON Lines",
        ),
        ("a.json", FRAME.write_json, "JSON"),
        ("a.avro", FRAME.write_avro, "Avro"),
        ("a.orc", lambda path: pyarrow.orc.write_table(FRAME.to_arrow(), path), "ORC"),
        ("000000_0", lambda path: pyarrow.orc.write_table(FRAME.to_arrow(), path), "ORC"),
        ("a.npz", lambda path: np.savez(path, values=FRAME.to_numpy()), "npz"),
        ("a.h5", write_hdf5, "HDF5"),
        ("a.nc", write_netcdf, "netCDF"),
        ("a.zarr", write_zarr, "Zarr"),
    ],
)
def test_error_suggests_a_call_that_works(tmp_path, name, write, format_name):
    path = tmp_path / name
    write(path)
    with pytest.raises(ss.FormatError, match=format_name):
        ss.fit(tmp_path)
    with pytest.raises(ss.FormatError, match=format_name) as raised:
        ss.fit(path)
    call = re.search(r"(\w+)[\w.]+\(path[^)]*\)(\[name\])?", str(raised.value))
    namespace = {call[1]: __import__(call[1]), "path": path, "name": "values"}
    assert ss.fit(eval(call[0], namespace)).stats["mean"].to_list() == [2, 4]


@pytest.mark.parametrize("options", [{}, {"separator": ","}])
def test_excel_workbook_is_named(tmp_path, options):
    (tmp_path / "a.xlsx").write_bytes(b"PK\x03\x04")
    with pytest.raises(ss.FormatError, match="read_excel"):
        ss.fit(tmp_path / "a.xlsx", **options)


def test_text_without_a_suffix_needs_separator(tmp_path):
    FRAME.write_csv(tmp_path / "train")
    with pytest.raises(ss.FormatError, match="separator"):
        ss.fit(tmp_path / "train")
    assert ss.fit(tmp_path / "train", separator=",").rows == 2


@pytest.mark.parametrize("selection", [["x", "y"], "x"])
def test_dask_collections_are_rejected(selection):
    dask_dataframe = pytest.importorskip("dask.dataframe")
    data = dask_dataframe.from_pandas(FRAME.to_pandas(), npartitions=2)[selection]
    scaler = ss.fit(data.compute())
    for call in (ss.fit, scaler.transform):
        with pytest.raises(ss.UnsupportedError, match="Dask"):
            call(data)
    assert data.map_partitions(scaler.transform).compute().equals(scaler.transform(data.compute()))
