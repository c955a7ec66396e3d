""".npy files as sources and outputs."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import polars as pl
import pytest
import zarr

import streamscale as ss
from streamscale.cli import run
from tests.s3 import bucket, s3  # noqa: F401
from tests.transform.test_arrays import (
    make_array,
    scale_with_numpy,
    small_array_chunks,  # noqa: F401
)


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("method", ["standard", "robust | l2"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("max_row_values", [10, 1000])
@pytest.mark.parametrize(("shape", "axis"), [((700, 5), 1), ((5, 700), 0), ((30, 3, 40), 1)])
def test_scaled_file_matches_scaled_array(shape, axis, order, method, max_row_values, tune):
    tune(max_npy_row_values=max_row_values)
    array = np.array(make_array(*shape), ">f4", order=order)
    np.save("a.npy", array)

    scaler = ss.scale("a.npy", "b.npy", method, axis=axis)

    np.testing.assert_array_equal(np.load("b.npy", "r"), scaler.transform(array), strict=True)
    np.testing.assert_allclose(np.load("b.npy"), scale_with_numpy(method, array, axis), atol=1e-6)
    assert scaler == ss.fit("a.npy", method, axis=axis, threads=1)


def test_command_scales_directory_and_inverse_restores_it(tmp_path):
    array = make_array(40, 3, 5, dtype="uint8")
    (tmp_path / "in").mkdir()
    np.save("in/a.npy", array[:9])
    np.save("in/b.npy", array[9:])
    arguments = ["scale", "in", "-o", "out", "--axis", "1", "--dtype", "float16"]

    assert run(arguments) == 0
    assert run([*arguments, "--overwrite"]) == 0

    actual = np.concatenate([np.load("out/a.npy"), np.load("out/b.npy")])
    assert actual.dtype == np.float16
    np.testing.assert_allclose(actual, scale_with_numpy("standard", array, 1), atol=2e-3)
    ss.load("out.scaler.json").inverse_transform_files("out/b.npy", "b.npy", dtype="original")
    np.testing.assert_array_equal(np.load("b.npy"), array[9:], strict=True)


@pytest.mark.parametrize("method", ["standard", "asinh"])
def test_values_outside_training_range_are_counted(method):
    np.save("a.npy", [[0.0, 0], [1, 1]])
    np.save("b.npy", [[-1.0, 2], [0, 3]] * 200 + [[5, 1]])

    report = ss.fit("a.npy", method).transform_files("b.npy", "out.npy")

    actual = [(counts.below, counts.above) for counts in report.columns.values()]
    assert actual == [(200, 1), (0, 400)]
    assert report.rows == 401


def test_skipped_columns_are_copied():
    array = make_array(300, 4)
    np.save("a.npy", array)

    ss.scale("a.npy", "b.npy", columns=[2, 0])

    expected = array.copy()
    expected[:, ::2] = scale_with_numpy("standard", array[:, ::2])
    np.testing.assert_allclose(np.load("b.npy"), expected, atol=1e-12)
    with pytest.raises(ss.DataError, match="float16"):
        ss.scale("a.npy", "c.npy", exclude=1, dtype="float16")


def test_table_scaler_accepts_feature_and_prediction_files():
    frame = pl.DataFrame({"b": [0.0, 2], "a": [0.0, 4], "y": [10.0, 30]})
    scaler = ss.fit(frame, {"*": "standard", "y": "standard"}, label="y")
    predictions = make_array(4, 3, 2)
    np.save("x.npy", frame.drop("y").to_numpy())
    np.save("y.npy", predictions)

    scaler.transform_files("x.npy", "x.parquet")
    scaler.inverse_transform_files("y.npy", "sales.npy", columns="y")

    assert pl.read_parquet("x.parquet").to_dict(as_series=False) == {"b": [-1, 1], "a": [-1, 1]}
    np.testing.assert_array_equal(np.load("sales.npy"), predictions * 10 + 20)


def test_npy_output_accepts_zarr_array_and_rejects_table():
    values = make_array(90, 4, 7)
    ss.scale(zarr.create_array("z", data=values, chunks=(25, 3, 2)), "z.npy")
    np.testing.assert_allclose(np.load("z.npy"), scale_with_numpy("standard", values), atol=1e-12)
    with pytest.raises(ss.OptionError, match="dense array"):
        ss.scale(pl.DataFrame({"x": [1.0, 2]}), "table.npy")


def test_output_never_replaces_its_input():
    h5py = pytest.importorskip("h5py")
    array = make_array(900, 2)
    np.save("a.npy", array)
    h5py.File("a.data", "w")["x"] = array
    for source, output in (
        ("a.npy", "a.npy"),
        (np.load("a.npy", "r")[1:], "a.npy"),
        (h5py.File("a.data")["x"], "a.data"),
    ):
        with pytest.raises(ss.OptionError, match=rf"(?=.*input)(?=.*{output})"):
            ss.scale(source, output, overwrite=True)


def test_failed_transform_leaves_directory_unchanged(tmp_path):
    array = make_array(900, 2)
    np.save("a.npy", array)
    scaler = ss.scale("a.npy", "b.npy", "log")
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}

    with pytest.raises(ss.ExistsError):
        scaler.transform_files("a.npy", "b.npy")
    with pytest.raises(ss.DataError, match=r"\blog\b"):
        scaler.transform_files(np.vstack([array, [-1, -1]]), "b.npy", overwrite=True)
    with pytest.raises(ss.DataError, match="rescale"):
        scaler.transform_files("b.npy", "c.npy")

    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected


@pytest.mark.parametrize(
    ("corrupt", "keyword"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data * 2, "more than one array"),
        (lambda data: data[:40], "header"),
        (lambda data: b"", "not a .npy file"),
        (lambda data: data.replace(b"'<f8'", b"'|O' "), "pickle"),
        (lambda data: data.replace(b"'<f8'", b"'<U2'"), "dtype"),
    ],
)
def test_corrupt_file_is_rejected_by_name(corrupt, keyword, tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, make_array(9, 2))
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ss.DataError, match=f"a.npy.*{keyword}"):
        ss.fit(path)


def test_directory_of_arrays_requires_equal_widths_and_no_table():
    np.save("x.npy", make_array(9, 2))
    np.save("y.npy", make_array(9))
    with pytest.raises(ss.DataError, match=r"(?=.*x\.npy)(?=.*y\.npy)"):
        ss.fit(".")
    pl.DataFrame({"a": [1.0, 2]}).write_parquet("table.parquet")
    assert ss.fit(".").columns == ["a"]


def test_file_round_trips_through_object_store(bucket):  # noqa: F811
    array = np.asfortranarray(make_array(900, 3))
    ss.scale(array, f"{bucket}/a.npy", "none")
    ss.scale(f"{bucket}/a.npy", "b.npy", rescale=True)
    np.testing.assert_allclose(np.load("b.npy"), scale_with_numpy("standard", array), atol=1e-12)


def test_incremental_runs_and_updates_identify_files_by_content(tmp_path):
    (tmp_path / "in").mkdir()
    np.save("in/a.npy", make_array(50, 2))
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        scaler = ss.fit("in", executor=pool)
        scaler.transform_files("in", "out", incremental=True, executor=pool)
    assert scaler == ss.fit("in")

    np.save("in/b.npy", make_array(60, 2))
    assert scaler.transform_files("in", "out", incremental=True).added == 1
    np.save("in/b.npy", make_array(60, 2))
    assert scaler.transform_files("in", "out", incremental=True).unchanged == 2
    np.save("in/b.npy", make_array(60, 2) + 1)
    with pytest.raises(ss.DataError, match=r"b\.npy.*changed"):
        scaler.transform_files("in", "out", incremental=True)

    assert scaler.update("in/b.npy").rows == 110
    with pytest.raises(ss.DataError, match=r"(?=.*a\.npy)(?=.*already)"):
        scaler.update("in/a.npy")
