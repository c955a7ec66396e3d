"""Sparse matrices give the results of their dense forms, and stay sparse."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.preprocessing import StandardScaler

import streamscale as ss

MATRIX_TYPES = [
    sparse.csr_matrix,
    sparse.csr_array,
    sparse.csc_array,
    sparse.coo_matrix,
    sparse.lil_array,
]
UNCENTERED = "standard(center=False)"
ZERO_PRESERVING_METHODS = [
    UNCENTERED,
    "maxabs",
    "robust(5, 95, center=False)",
    "asinh | maxabs",
    "fill(0) | l1",
    "l2",
    f"l2 | {UNCENTERED}",
    "maxabs | l2 | winsorize(0.02, 0.98)",
    f"squash(2) | {UNCENTERED}",
]


@pytest.fixture(autouse=True)
def small_sparse_chunks(tune):
    tune(sparse_chunk_values=100, sparse_chunk_values_per_column=1)


def make_dense(dtype="float64"):
    """Return a matrix whose columns range from all zeros to almost none."""
    rng = np.random.default_rng(0)
    values = rng.normal(3, 9, (400, 12)) * (rng.random((400, 12)) < np.linspace(0, 1.1, 12))
    values[:5] = 0
    return values.astype(dtype)


@pytest.mark.parametrize("method", ZERO_PRESERVING_METHODS)
@pytest.mark.parametrize("matrix_type", MATRIX_TYPES)
def test_zero_preserving_method_matches_dense_result(matrix_type, method):
    dense = make_dense()
    dense[7, 3] = np.nan
    matrix = matrix_type(dense)
    scaler = ss.fit(matrix, method)
    dense_scaler = ss.fit(dense, method)
    scaled = scaler.transform(matrix)
    assert type(scaled) is matrix_type
    assert scaled.nnz <= matrix.nnz
    assert scaler.rows == 400
    assert scaler.stats["count"].equals(dense_scaler.stats["count"])
    np.testing.assert_allclose(scaled.toarray(), dense_scaler.transform(dense), 1e-12)
    np.testing.assert_array_equal(scaled.toarray(), scaler.transform(dense))
    np.testing.assert_array_equal(matrix.toarray(), dense)


@pytest.mark.parametrize("dtype", ["float32", "int16", "bool"])
def test_update_and_inverse_match_scikit_learn(dtype):
    matrix = sparse.csr_array(make_dense(dtype))
    scaler = ss.fit(matrix[:100], UNCENTERED).update(matrix[100:].tocsc())
    scaled = scaler.transform(matrix)
    expected = StandardScaler(with_mean=False).fit_transform(matrix)
    assert scaled.dtype == expected.dtype
    np.testing.assert_allclose(scaled.toarray(), expected.toarray(), 1e-5)
    restored = scaler.inverse_transform(scaled, dtype="original")
    np.testing.assert_allclose(restored.toarray(), matrix.toarray(), 1e-6)
    assert not np.shares_memory(scaled.indices, matrix.indices)


@pytest.mark.parametrize("method", ["standard", "minmax", "standard | l2", "affine(1, 1) | l2"])
def test_method_that_changes_zero_raises_with_suggestion(method):
    matrix = sparse.csr_array(make_dense())
    dense_scaler = ss.fit(make_dense(), method)
    suggestion = r"standard\(center=False\)"
    with pytest.raises(ss.DataError, match=suggestion):
        ss.fit(matrix, method)
    with pytest.raises(ss.DataError, match=suggestion):
        dense_scaler.transform(matrix)


@pytest.mark.parametrize("first_value", [1.0, np.nan, -np.inf, 1e12])
def test_wide_sparse_moments_match_dense_moments(first_value, tune):
    tune(min_wide_array_columns=1)
    dense = np.tile(make_dense()[5:], (10, 1))
    dense[:, -1] += 1e9
    dense[0, -2] = first_value

    def compute_statistics(data):
        scaler = ss.fit(data, UNCENTERED, exclude=2, on_inf="skip")
        return scaler.stats.drop("column", "method").to_numpy()

    actual = compute_statistics(sparse.csr_array(dense))
    np.testing.assert_allclose(actual, compute_statistics(dense), 1e-12)


def test_zero_as_sentinel_raises():
    with pytest.raises(ss.DataError, match=r"'0'.*\bnan\b"):
        ss.fit(sparse.csr_array(make_dense()[:, 1:]), "maxabs", missing_values=0)


def test_duplicate_entries_are_summed_without_modifying_input():
    matrix = sparse.csr_array(([1.0, 3.0, 2.0], [0, 0, 0], [0, 2, 3]), (2, 2))
    assert ss.fit(matrix, "maxabs").transform(matrix).toarray().tolist() == [[1, 0], [0.5, 0]]
    assert matrix.nnz == 3


def test_transposed_single_row_and_empty_matrices_match_dense_result():
    dense = make_dense()
    matrix = sparse.csr_array(dense)
    expected = ss.fit(dense, "maxabs").transform(dense)
    transposed = ss.fit(matrix.T, "maxabs", axis=0).transform(matrix.T)
    np.testing.assert_array_equal(transposed.toarray(), expected.T)
    scaler = ss.fit(matrix, "maxabs")
    np.testing.assert_array_equal(scaler.transform(matrix[9]).toarray(), expected[9])
    np.testing.assert_array_equal(scaler.transform(matrix[:0]).toarray(), expected[:0])


def test_batches_columns_where_and_check_accept_sparse_matrix():
    dense = make_dense()
    matrix = sparse.csr_array(dense)
    expected = ss.fit(dense, "maxabs").transform(dense)
    scaler = ss.fit(matrix, "maxabs")
    np.testing.assert_allclose(np.concatenate(list(scaler.batches(matrix, 64))), expected, 1e-6)
    scaled = scaler.transform(matrix, columns="5")
    np.testing.assert_array_equal(scaled.toarray(), scaler.transform(dense, columns="5"))
    assert ss.fit(matrix, "maxabs", where='"11" > 0').rows == (dense[:, 11] > 0).sum()
    assert str(scaler.check(matrix)) == str(scaler.check(dense))


def test_index_outside_shape_raises():
    matrix = sparse.csr_array(make_dense())
    scaler = ss.fit(matrix, "maxabs")
    matrix.indices[-1] = 1 << 30
    for method in (scaler.transform, scaler.update):
        with pytest.raises(ss.DataError, match="sparse matrix"):
            method(matrix)
