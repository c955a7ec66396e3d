"""Access to a transformer's input `X`: an array, a sparse matrix, or a frame that may have text."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils.validation import check_array

from streamscale.columnar.numbers import wrap_as_arrow  # pa.array would import pandas
from streamscale.errors import ColumnError, DataError, OptionError, UnsupportedError
from streamscale.messages import format_names
from streamscale.options.type_checks import is_instance

FLOAT_DTYPES = (np.float64, np.float32)
CHECK_ARRAY_ARGUMENTS = {
    "dtype": FLOAT_DTYPES,
    "ensure_all_finite": False,
    "accept_sparse": ("csr", "csc"),
}

_MAX_DENSE_CHUNK_VALUES = 1 << 22


@contextmanager
def translate_sklearn_errors() -> Iterator[None]:
    """Convert scikit-learn's validation errors to our classes, with their familiar messages."""
    try:
        yield
    except ValueError as error:
        raise DataError(str(error)) from error
    except TypeError as error:
        raise UnsupportedError(str(error)) from error


def list_index_names(column_count: int) -> list[str]:
    """Return the names of an array's columns: "0", "1" and so on."""
    return [str(index) for index in range(column_count)]


def get_column_labels(X: Any) -> list[Any]:
    """Return the column labels of a frame, or an empty list for any other input."""
    if isinstance(X, pa.Table):
        return list(X.column_names)
    return list(getattr(X, "columns", ()))


def reorder_columns(X: Any, names: list[str]) -> Any:
    """Return a frame with its columns in the order of `names`, and other input unchanged."""
    labels = get_column_labels(X)
    if labels == names or not any(isinstance(label, str) for label in labels):
        return X
    if sorted(map(str, labels)) != sorted(names):
        raise ColumnError(
            f"the frame has the columns {format_names(labels)}, but {format_names(names)} are "
            "expected; select those, or call fit on such a frame to let the others pass through"
        )
    return X.select(names) if isinstance(X, pa.Table) else X[names]


def find_non_numeric_columns(X: Any) -> list[int]:
    """Return the indices of a frame's columns that hold text, times or other non-numeric values."""
    candidates: Iterable[int] = range(len(get_column_labels(X)))
    if _is_pandas_frame(X):  # extracting a pandas column is slow, so test the dtypes first
        candidates = [index for index, dtype in enumerate(X.dtypes) if dtype.kind not in "biuf"]
    return [index for index in candidates if not _is_numeric_column(X, index)]


def extract_matrix(X: Any, indices: Sequence[int]) -> NDArray[Any]:
    """Return the columns of `X` at `indices` as a float matrix."""
    with translate_sklearn_errors():
        columns = _select_columns(X, indices)
        return check_array(columns, **CHECK_ARRAY_ARGUMENTS)  # type: ignore[no-any-return]


def replace_columns(X: Any, indices: Sequence[int], matrix: Any) -> Any:
    """Return a copy of `X` with the columns of `matrix` at `indices`."""
    if sparse.issparse(X):
        column_count = X.shape[1]
        source_indices = np.arange(column_count)
        source_indices[indices] = column_count + np.arange(len(indices))
        return sparse.hstack([X, matrix], X.format)[:, source_indices]
    if is_instance(X, "polars", "DataFrame"):
        names = _select_columns(X, indices).columns
        return X.with_columns(**dict(zip(names, matrix.T, strict=True)))
    if isinstance(X, pa.Table):
        for index, values in zip(indices, matrix.T, strict=True):
            X = X.set_column(index, X.column_names[index], wrap_as_arrow(values))
        return X
    if _is_pandas_frame(X):
        result = X.copy()
        result.isetitem(indices, matrix)
        return result
    has_same_dtype = getattr(X, "dtype", None) == matrix.dtype
    result = X.copy() if has_same_dtype else np.array(X, object)
    result[:, indices] = matrix
    return result


def append_columns(X: Any, names: Sequence[str], matrix: Any) -> Any:
    """Return `X` followed by the columns of `matrix`, which a frame labels with `names`."""
    if sparse.issparse(X):
        return sparse.hstack([X, matrix], X.format)
    if isinstance(X, np.ndarray):
        return np.hstack([X, matrix])
    columns = dict(zip(names, matrix.T, strict=True))
    if isinstance(X, pa.Table):
        for name, values in columns.items():
            X = append_column(X, name, values)
        return X
    return X.assign(**columns) if _is_pandas_frame(X) else X.with_columns(**columns)


def drop_last_columns(X: Any, kept_count: int, dropped_count: int) -> Any:
    """Return the first `kept_count` columns of `X`, if exactly `dropped_count` others follow."""
    shape = X.shape if hasattr(X, "shape") else np.array(X, object).shape
    if shape[1:] != (kept_count + dropped_count,):
        return X
    return _select_columns(X.tocsr() if sparse.issparse(X) else X, list(range(kept_count)))


def convert_to_table(
    matrix: Any, names: Sequence[str], non_numeric_indices: Sequence[int]
) -> pa.Table:
    """Return a table with the columns `names`, from a `matrix` of only the numeric ones.

    The columns at `non_numeric_indices` become null strings, which a fit skips.
    """
    numeric_columns = iter(matrix.T)
    arrays = {}
    for index, name in enumerate(names):
        if index in non_numeric_indices:
            arrays[name] = pa.nulls(len(matrix), pa.string())
        else:
            arrays[name] = wrap_as_arrow(next(numeric_columns))
    return pa.table(arrays)


def append_column(table: pa.Table, name: str, values: NDArray[Any]) -> pa.Table:
    """Return `table` with `values` as its last column."""
    return table.append_column(name, wrap_as_arrow(values))


def restore_float32(table: pa.Table, X: Any) -> pa.Table:
    """Cast the columns of `table` that are float32 in the frame `X` back to that type.

    A sentinel is compared in its column's own type, which the conversion to a matrix has lost.
    """
    for index in range(len(get_column_labels(X))):
        if _get_column_values(X, index).dtype == np.float32:
            column = table[index].cast(pa.float32())
            table = table.set_column(index, table.column_names[index], column)
    return table


def iter_dense_chunks(
    matrix: Any, weights: NDArray[Any]
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Yield dense chunks of rows with their weights, since a sparse matrix may be very large."""
    if not sparse.issparse(matrix):
        yield matrix, weights
        return
    has_weight = weights > 0
    matrix = matrix.tocsr()[has_weight]
    weights = weights[has_weight]
    chunk_row_count = max(_MAX_DENSE_CHUNK_VALUES // matrix.shape[1], 1)
    for start in range(0, len(weights), chunk_row_count):
        rows = slice(start, start + chunk_row_count)
        yield matrix[rows].toarray(), weights[rows]


def expand_weighted_rows(matrix: Any, weights: NDArray[Any]) -> Any:
    """Return `matrix` with each row repeated as often as its weight says."""
    if (weights != np.rint(weights)).any():
        raise OptionError(
            "sample_weight must be integers for a multi-pass method such as robust, quantile or "
            "power, which counts rows; round the weights, or use a linear method"
        )
    return matrix[np.repeat(np.arange(len(weights)), weights.astype(np.int64))]


def _is_pandas_frame(X: Any) -> bool:
    return is_instance(X, "pandas", "DataFrame")


def _select_columns(X: Any, indices: Sequence[int]) -> Any:
    if isinstance(X, pa.Table):
        return X.select(indices)
    if _is_pandas_frame(X):
        return X.iloc[:, indices]
    if not hasattr(X, "shape"):  # a list of rows
        X = np.array(X, object)
    return X[:, indices]


def _get_column_values(X: Any, index: int) -> NDArray[Any]:
    if isinstance(X, pa.Table):
        return np.asarray(X[index])
    if _is_pandas_frame(X):
        return np.asarray(X.iloc[:, index])
    return np.asarray(X[:, index])


def _is_numeric_column(X: Any, index: int) -> bool:
    values = _get_column_values(X, index)
    if values.dtype != object:
        return values.dtype.kind in "biufc"
    if any(isinstance(value, str | bytes) for value in values):  # even digits, as in a postal code
        return False
    try:
        extract_matrix(X, [index])
    except DataError, UnsupportedError:
        return False
    return True
