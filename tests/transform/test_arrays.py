"""Arrays of any rank, in memory or on disk."""

import numpy as np
import polars as pl
import pytest
import zarr

import streamscale as ss
from tests import reference

METHODS = ["standard", "robust", "log1p | minmax(-1, 1)", "l2", "l1 | standard", "maxabs | l2"]


@pytest.fixture(autouse=True)
def small_array_chunks(tune):
    tune(array_chunk_values=500, max_array_chunk_values=2000)


def make_array(*shape, dtype="float64"):
    return (1 + np.random.default_rng(0).gamma(2, 20, shape)).astype(dtype)


def scale_with_numpy(method, array, axis=-1):
    """Return `array` scaled by `method`, as the reference implementation computes it."""
    features_last = np.moveaxis(array.astype(float), axis, -1)
    rows = features_last.reshape(-1, features_last.shape[-1])
    for operation in method.split(" | "):
        if operation in ("l1", "l2"):
            rows = rows / np.linalg.norm(rows, int(operation[1]), axis=1, keepdims=True)
        else:
            rows = reference.apply_method(operation, rows, rows, None, 0)
    return np.moveaxis(rows.reshape(features_last.shape), -1, axis)


def create_memmap(path, values):
    array = np.lib.format.open_memmap(path, "w+", values.dtype, values.shape)
    array[:] = values
    return array


def create_zarr_array(path, values):
    """The input's chunks are not aligned with the output's."""
    chunks = (17, 2, 9) if path.name == "in" else (13, 3, 40)
    return zarr.create_array(path, data=values, chunks=chunks[-values.ndim :])


def create_hdf5_dataset(path, values):
    h5py = pytest.importorskip("h5py")
    return h5py.File(path, "w").create_dataset("x", data=values, chunks=True)


ARRAY_FACTORIES = [create_memmap, create_zarr_array, create_hdf5_dataset]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("axis", [0, 1, -2, -1])
def test_any_feature_axis_and_memory_order_matches_numpy(method, axis):
    array = make_array(11, 3, 10, 70)
    expected = scale_with_numpy(method, array, axis)
    strided = np.repeat(array, 2, 2)[:, :, ::2]
    permuted = np.ascontiguousarray(array.transpose(2, 0, 3, 1)).transpose(1, 3, 0, 2)
    for data in (array, np.asfortranarray(array), strided, permuted, array.astype(">f8")):
        scaler = ss.fit(data, method, axis=axis)
        assert scaler.rows == array.size // array.shape[axis]
        scaled = scaler.transform(data)
        np.testing.assert_allclose(scaled, expected, atol=1e-12)
        assert scaled.flags.f_contiguous == data.flags.f_contiguous


def test_saved_axis_applies_to_update_check_and_inverse(tmp_path):
    images = make_array(30, 3, 8, 8, dtype="uint8")
    ss.fit(images[:10], axis=1).save(tmp_path / "scaler")
    scaler = ss.load(tmp_path / "scaler").update(images[10:])
    np.testing.assert_allclose(scaler.stats["mean"], images.mean((0, 2, 3)))
    assert scaler.check(images).rows == 30 * 64
    restored = scaler.inverse_transform(scaler.transform(images), dtype="original")
    np.testing.assert_array_equal(restored, images, strict=True)
    with pytest.raises(ss.DataError, match=r"\b8 columns.*axis.1"):
        scaler.transform(images[0])


def test_invalid_axis_raises():
    with pytest.raises(ss.OptionError, match=r"axis.*table"):
        ss.fit(pl.DataFrame({"x": [1.0, 2.0]}), axis=0)
    with pytest.raises(ss.OptionError, match=r"axis.*\(4, 3\)"):
        ss.fit(make_array(4, 3), axis=2)
    with pytest.raises(ss.DataError, match=r"\b1 column.*axis.0"):
        ss.fit(make_array(3, 9), axis=0).transform(make_array(1, 3))


@pytest.mark.parametrize("shape", [(), (5,), (5, 2), (4, 3, 2), (0, 3)])
def test_single_column_accepts_any_shape(shape):
    scaler = ss.fit(pl.DataFrame({"price": [1.0, 2.0], "sales": [10.0, 30.0]}))
    predicted = np.array(make_array(*shape))
    restored = scaler.inverse_transform(predicted, columns="sales")
    np.testing.assert_array_equal(restored, predicted * 10 + 20, strict=True)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((999, 3), 1), ((40, 300), 1), ((9, 3, 7), 1), ((3, 500), 0), ((9999, 3), 1)],
)
def test_affine_fast_path_matches_general_path_exactly(shape, axis):
    array = make_array(*shape, dtype="float32")
    actual = ss.fit(array, "standard", axis=axis).transform(array)
    expected = ss.fit(array, "standard | clip(-1e9)", axis=axis).transform(array)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("method", ["standard", "robust | l2"])
@pytest.mark.parametrize("create_input", ARRAY_FACTORIES)
@pytest.mark.parametrize("create_output", ARRAY_FACTORIES)
def test_on_disk_arrays_work_as_input_and_output(create_input, create_output, method, tmp_path):
    values = make_array(60, 4, 30)
    data = create_input(tmp_path / "in", values)
    out = create_output(tmp_path / "out", np.zeros_like(values))
    scaler = ss.fit(data, method, axis=1, threads=3)
    assert scaler == ss.fit(data, method, axis=1, threads=1)
    assert scaler.transform(data, out=out) is out
    np.testing.assert_allclose(out[:], scale_with_numpy(method, values, 1), atol=1e-12)
    np.testing.assert_array_equal(scaler.transform(data), out[:], strict=True)


def test_fit_reads_every_chunk_once():
    read_counts = np.zeros((4, 3), int)

    class CountingArray:
        shape = (1000, 6)
        dtype = np.dtype(float)
        chunks = (300, 2)

        def __getitem__(self, slices):
            chunk_slices = tuple(
                slice(part.start // size, -(-part.stop // size))
                for part, size in zip(slices, self.chunks, strict=True)
            )
            read_counts[chunk_slices] += 1
            return make_array(1000, 6)[slices]

    assert ss.fit(CountingArray(), threads=1).rows == 1000
    assert (read_counts == 1).all()


def test_results_are_rounded_once_to_narrower_out():
    array = make_array(50, 3)
    scaler = ss.fit(array)
    out = np.empty((50, 3), np.float16, "F")
    expected = scaler.transform(array).astype(np.float16)
    np.testing.assert_array_equal(scaler.transform(array, out=out), expected)
    assert scaler.transform(array, dtype="float16").dtype == np.float16
    with pytest.raises(ss.DataError, match=r"'0'.*float16"):
        scaler.transform(array * 1e9, out=out)


def test_invalid_out_raises_before_any_write(tmp_path):
    array = make_array(60, 4, 30)
    scaler = ss.fit(array)
    readonly = np.zeros_like(array)
    readonly.flags.writeable = False
    memmap = create_memmap(tmp_path / "memmap", array)
    zarr_array = create_zarr_array(tmp_path / "zarr", array)
    hdf5_dataset = create_hdf5_dataset(tmp_path / "hdf5", array)
    for data, out, pattern in [
        (array, np.zeros((60, 30)), r"shape \(60, 30\)"),
        (array, np.zeros(array.shape, int), "int64"),
        (array, readonly, "read-only"),
        (array, [], "list"),
        (array[1:], array[:-1], "overlaps"),
        (memmap[1:], np.load(tmp_path / "memmap", "r+")[:-1], "overlaps"),
        (zarr_array, zarr.open_array(tmp_path / "zarr"), "overlaps"),
        (hdf5_dataset, hdf5_dataset.file["x"], "overlaps"),
        ({"0": 1.0}, array, "dict"),
    ]:
        with pytest.raises(ss.OptionError, match=f"^out .*{pattern}"):
            scaler.transform(data, out=out)
    for data in (array, memmap, zarr_array, hdf5_dataset):
        np.testing.assert_array_equal(data[:], make_array(60, 4, 30))


def test_masked_values_and_sentinels_are_missing():
    values = np.array([[[1, 9], [3, 4]], [[7, 8], [5, 9]]])
    with_nans = np.where(values == 9, np.nan, values)
    expected = ss.fit(with_nans).transform(with_nans)
    masked = np.ma.masked_equal(values, 9)
    np.testing.assert_array_equal(ss.fit(masked).transform(masked), expected)
    np.testing.assert_array_equal(ss.fit(values, missing_values=9).transform(values), expected)


def test_batches_keep_sample_shape(tmp_path):
    images = make_array(70, 3, 4, 5)
    path = tmp_path / "a.npy"
    np.save(path, images)
    scaler = ss.scale(path, tmp_path / "b.npy", axis=1)
    expected = scaler.transform(images)
    for source in (images, np.asfortranarray(images), path, tmp_path / "b.npy"):
        batches = list(scaler.batches(source, 32))
        assert [len(batch) for batch in batches] == [32, 32, 6]
        np.testing.assert_array_equal(np.concatenate(batches), expected)

    batches = []
    for shard_index in (0, 1):
        batches += scaler.batches(path, 8, shuffle=True, shard=(shard_index, 2), columns=[2, 0])
    shuffled = np.concatenate(batches).tolist()
    assert shuffled != expected[:, [2, 0]].tolist()
    assert sorted(shuffled) == sorted(expected[:, [2, 0]].tolist())
