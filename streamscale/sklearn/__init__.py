"""A scikit-learn transformer on streamscale's kernels. Pickles name this module."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamscale import api
from streamscale.errors import (
    ColumnError,
    DataError,
    OptionError,
    StreamscaleError,
    UnsupportedError,
    require_extra,
)
from streamscale.messages import format_names
from streamscale.model.indicators import INDICATOR_SUFFIX, validate_indicator_names
from streamscale.options.fields import pop_options
from streamscale.options.fit import FitOptions
from streamscale.options.read import ReadOptions
from streamscale.options.signatures import document_options
from streamscale.options.transform import TransformOptions
from streamscale.scaler import Scaler

with require_extra("sklearn"):
    from scipy import sparse
    from sklearn import exceptions
    from sklearn.base import BaseEstimator, TransformerMixin
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.validation import _check_sample_weight, check_array, validate_data

    from streamscale.sklearn import inputs, parameters, pickling
    from streamscale.sklearn.attributes import StandardScalerAttributes

__all__ = ["NotFittedError", "StreamScaler"]

_WEIGHT_COLUMN = "<sample_weight>"
_TRANSFORM_PARAMETERS = ("scaler", "columns", "dtype", "threads", "copy")
"""The parameters that may differ from their defaults if `scaler` is set."""


class NotFittedError(StreamscaleError, exceptions.NotFittedError):  # type: ignore[misc]
    """A transformer was used before `fit`."""


@document_options(FitOptions, ReadOptions)
class StreamScaler(StandardScalerAttributes, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn transformer that scales the numeric columns of a matrix or a frame.

    It replaces `StandardScaler`. Other columns, such as text, pass through. An option of a method
    that is not in use is ignored, so that a parameter search can vary `method` alone.

    Parameters
    ----------
    method : str or mapping, default: 'standard'
        The method of all columns, or of each, as in `streamscale.fit`.
    columns : column names or globs, default: all numeric columns
        The columns to scale. An array's columns are named by their indices.
    with_mean : bool, default: True
        Whether "standard" subtracts the mean.
    with_std : bool, default: True
        Whether "standard" divides by the standard deviation.
    copy : bool, default: True
        If false, a NumPy array is overwritten if its result has the same type and shape.
    scaler : Scaler, optional
        A scaler whose statistics to use instead of fitting; see `from_scaler`.

    Attributes
    ----------
    scaler_ : Scaler
        The fitted scaler, to inspect, save or export.
    n_features_in_ : int
        The number of input columns.
    feature_names_in_ : ndarray of str
        The names of the input columns. It exists only if `fit` was given a frame with names.

    Examples
    --------
    >>> from streamscale.sklearn import StreamScaler
    >>> StreamScaler("minmax").fit_transform([[10.0], [15.0], [30.0]]).tolist()
    [[0.0], [0.25], [1.0]]
    """

    # The private state of a fitted transformer. `pickling.py` gives each attribute a stored name.
    _input_names: list[str]
    _scaled_indices: list[int] | None  # None if the scaler's columns are the input's, in order
    _transform_arguments: dict[str, Any]
    _requires_frames: bool  # the scaler has groups or list columns, which a matrix cannot hold
    _has_non_numeric_columns: bool
    _indicator_indices: Sequence[int]  # the input column of each missing-value indicator

    def __init__(
        self,
        method: Any = None,
        *,
        columns: Any = None,
        exclude: Any = None,
        ddof: int = 0,
        feature_range: tuple[float, float] | None = None,
        quantile_range: tuple[float, float] | None = None,
        n_quantiles: int | None = None,
        output_distribution: str | None = None,
        clip: bool = False,
        winsorize: tuple[float, float] | None = None,
        dtype: Any = None,
        missing_values: Any = None,
        on_inf: str = "error",
        threads: int | None = None,
        with_mean: bool = True,
        with_std: bool = True,
        copy: bool = True,
        scaler: Scaler | None = None,
    ) -> None:
        self.method = method
        self.columns = columns
        self.exclude = exclude
        self.ddof = ddof
        self.feature_range = feature_range
        self.quantile_range = quantile_range
        self.n_quantiles = n_quantiles
        self.output_distribution = output_distribution
        self.clip = clip
        self.winsorize = winsorize
        self.dtype = dtype
        self.missing_values = missing_values
        self.on_inf = on_inf
        self.threads = threads
        self.with_mean = with_mean
        self.with_std = with_std
        self.copy = copy
        self.scaler = scaler

    @classmethod
    def from_scaler(
        cls, scaler: Scaler, *, columns: Any = None, dtype: Any = None, threads: int | None = None
    ) -> Self:
        """Return a fitted transformer that keeps the statistics of `scaler` through fit and clone.

        Parameters
        ----------
        scaler : Scaler
            The scaler to apply, which may have been fitted on files.
        columns : column names or globs, default: all of the scaler's
            The columns to scale. An array must have exactly these, in this order. A frame is
            matched by name, and may have further columns if `fit` saw them.
        dtype : float16, float32 or float64, default: as fitted
            The type of the results.
        threads : int, default: all usable CPUs
            The number of threads.

        Returns
        -------
        StreamScaler
            A transformer that needs no call of `fit`.

        Raises
        ------
        UnsupportedError
            If `scaler` is not a `Scaler`.
        ColumnError
            If `columns` names a column that `scaler` lacks.

        Examples
        --------
        >>> import streamscale as ss
        >>> from streamscale.sklearn import StreamScaler
        >>> transformer = StreamScaler.from_scaler(ss.from_stats(mean=[20], std=[10]))
        >>> transformer.fit_transform([[25.0]]).tolist()
        [[0.5]]
        """
        transformer = cls(scaler=scaler, columns=columns, dtype=dtype, threads=threads)
        transformer._bind_scaler(input_names=None)
        return transformer

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Compute the statistics of `X`. If `scaler` is set, only record the columns of `X`.

        Parameters
        ----------
        X : array, sparse matrix or frame
            The training data, of shape (samples, features).
        y : array, optional
            Ignored.
        sample_weight : array, optional
            A non-negative weight for each row. `robust`, `quantile`, `power` and `winsorize` take
            only integers, as repeat counts.

        Returns
        -------
        StreamScaler
            This transformer.

        Raises
        ------
        OptionError
            If a parameter is invalid.
        DataError
            If `X` is not a valid matrix, or is sparse and the method does not map zero to zero.

        Examples
        --------
        >>> from streamscale.sklearn import StreamScaler
        >>> StreamScaler().fit([[10.0], [30.0]], sample_weight=[3, 1]).mean_
        array([15.])
        """
        if self.scaler is None:
            self.__dict__.pop("scaler_", None)
            return self._accumulate_rows(X, sample_weight)
        self._validate_columns(X, reset=True)
        self._bind_scaler(getattr(self, "feature_names_in_", None))
        self._has_non_numeric_columns = bool(inputs.find_non_numeric_columns(X))
        return self

    @available_if(lambda self: self.scaler is not None or self._is_mergeable())  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add the rows of `X` to the statistics. This exists only for single-pass methods.

        Parameters
        ----------
        X : array, sparse matrix or frame
            More training data, with the columns of the earlier calls.
        y : array, optional
            Ignored.
        sample_weight : array, optional
            A non-negative weight for each row.

        Returns
        -------
        StreamScaler
            This transformer.

        Raises
        ------
        DataError
            If the columns of `X` differ from those of the earlier calls.

        Examples
        --------
        >>> from streamscale.sklearn import StreamScaler
        >>> StreamScaler().partial_fit([[10.0]]).partial_fit([[30.0]]).mean_
        array([20.])
        """
        if self.scaler is not None:
            return self.fit(X)
        return self._accumulate_rows(X, sample_weight)

    def transform(self, X: Any, copy: bool | None = None) -> Any:
        """Scale `X`.

        Parameters
        ----------
        X : array, sparse matrix or frame
            Data with the columns that `fit` saw.
        copy : bool, default: the transformer's `copy`
            If false, a NumPy array is overwritten if its result has the same type and shape.

        Returns
        -------
        array, sparse matrix or frame
            The columns of `X` in order, then any missing-value indicators. A frame gives an array,
            unless it has non-numeric columns or the scaler has groups or vectors.

        Raises
        ------
        NotFittedError
            If `fit` has not been called.
        DataError
            If the columns of `X` differ from those that `fit` saw.

        Examples
        --------
        >>> from streamscale.sklearn import StreamScaler
        >>> StreamScaler().fit([[10.0], [30.0]]).transform([[25.0]]).tolist()
        [[0.5]]
        """
        return self._transform_input(X, copy, is_inverse=False)

    def inverse_transform(self, X: Any, copy: bool | None = None) -> Any:
        """Convert `X` back to its original units.

        Parameters
        ----------
        X : array, sparse matrix or frame
            Scaled data, as `transform` returns it.
        copy : bool, default: the transformer's `copy`
            If false, a NumPy array is overwritten if its result has the same type and shape.

        Returns
        -------
        array, sparse matrix or frame
            The input columns in original units, without missing-value indicators.

        Raises
        ------
        NotFittedError
            If `fit` has not been called.
        OptionError
            If a method has no inverse, as with `l1` and `l2`.

        Examples
        --------
        >>> from streamscale.sklearn import StreamScaler
        >>> StreamScaler().fit([[10.0], [30.0]]).inverse_transform([[0.5]]).tolist()
        [[25.0]]
        """
        return self._transform_input(X, copy, is_inverse=True)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Return the names of the columns that `transform` returns.

        Parameters
        ----------
        input_features : sequence of str, default: the names that `fit` saw
            The names of the input columns. Those of an array are by default "x0", "x1" and so on.

        Returns
        -------
        ndarray of str
            The names of the input columns, then those of any missing-value indicators.

        Raises
        ------
        NotFittedError
            If `fit` has not been called.
        DataError
            If `input_features` does not match the columns that `fit` saw.

        Examples
        --------
        >>> from streamscale.sklearn import StreamScaler
        >>> transformer = StreamScaler("fill(0, indicator=True)").fit([[1.0], [float("nan")]])
        >>> transformer.get_feature_names_out(["size"]).tolist()
        ['size', 'size_missing']
        """
        self._require_fitted()
        has_fitted_names = hasattr(self, "feature_names_in_")
        fitted_names = self._input_names
        has_scaler_names = self.scaler is not None and fitted_names != inputs.list_index_names(
            len(fitted_names)
        )
        if not (has_fitted_names or has_scaler_names):
            fitted_names = [f"x{index}" for index in fitted_names]
        names = fitted_names if input_features is None else list(input_features)
        # scikit-learn's estimator checks expect these two messages.
        if has_fitted_names and names != fitted_names:
            raise DataError("input_features is not equal to feature_names_in_")
        if len(names) != len(fitted_names):
            raise DataError(
                "input_features should have length equal to number of features "
                f"({len(fitted_names)}), got {len(names)}"
            )
        return np.array([*names, *self._list_indicator_names(names)], object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "scaler_")

    def __sklearn_clone__(self) -> Any:
        if self.scaler is None:
            return super().__sklearn_clone__()
        return deepcopy(self, {id(self.scaler): self.scaler})  # a scaler is immutable

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = self._supports_sparse()
        tags.transformer_tags.preserves_dtype = [] if self.dtype else ["float64", "float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return pickling.encode_state(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickling.decode_state(state))
        if "columns" in getattr(self, "_transform_arguments", ()):
            # Release 0.1.0 stored `columns` as given, and applied them in the scaler's order.
            scaled_names = [self._input_names[index] for index in self._list_scaled_indices()]
            self._transform_arguments["columns"] = scaled_names

    def _is_mergeable(self) -> bool:
        return parameters.is_mergeable(self.get_params(deep=False))

    def _supports_sparse(self) -> bool:
        return self.scaler is not None or parameters.is_zero_preserving(self.get_params(deep=False))

    def _accumulate_rows(self, X: Any, sample_weight: Any) -> Self:
        """Fit on `X`, or add its rows to `scaler_` if that exists."""
        fit_arguments = parameters.build_fit_arguments(self.get_params(deep=False))
        is_first_batch = not hasattr(self, "scaler_")
        non_numeric_indices = inputs.find_non_numeric_columns(X)
        if non_numeric_indices:
            self._validate_columns(X, reset=is_first_batch)
            numeric_indices = sorted(set(range(self.n_features_in_)) - set(non_numeric_indices))
            matrix = inputs.extract_matrix(X, numeric_indices)
        else:
            matrix = self._convert_to_matrix(X, reset=is_first_batch)
        index_names = inputs.list_index_names(self.n_features_in_)
        input_names = list(getattr(self, "feature_names_in_", index_names))

        weights = None
        if sample_weight is not None:
            with inputs.translate_sklearn_errors():
                weights = _check_sample_weight(sample_weight, matrix, ensure_non_negative=True)
            if not self._is_mergeable():
                matrix = inputs.expand_weighted_rows(matrix, weights)
                weights = None

        def build_table(rows: Any) -> Any:
            table = inputs.convert_to_table(rows, input_names, non_numeric_indices)
            return table if self.missing_values is None else inputs.restore_float32(table, X)

        if weights is None:
            data = build_table(matrix) if inputs.get_column_labels(X) else matrix
            self._update_scaler(data, fit_arguments, weight_column=None)
        else:
            for rows, row_weights in inputs.iter_dense_chunks(matrix, weights):
                data = inputs.append_column(build_table(rows), _WEIGHT_COLUMN, row_weights)
                self._update_scaler(data, fit_arguments, _WEIGHT_COLUMN)
        self._record_columns(input_names, self.scaler_.columns, transform_arguments={})
        self._has_non_numeric_columns = bool(non_numeric_indices)
        return self

    def _update_scaler(
        self, data: Any, fit_arguments: dict[str, Any], weight_column: str | None
    ) -> None:
        """Fit `scaler_` on `data`, or update it if it exists."""
        if not hasattr(self, "scaler_"):
            self.scaler_ = api.fit(data, **fit_arguments, weights=weight_column)
            return
        model = self.scaler_._model  # some batches may have weights, and others not
        model = replace(model, options=replace(model.options, weights=weight_column))
        self.scaler_ = Scaler(model).update(data, threads=self.threads)

    def _bind_scaler(self, input_names: Sequence[str] | None) -> None:
        """Use `scaler` for input with the columns `input_names`, by default exactly its own."""
        if not isinstance(self.scaler, Scaler):
            raise UnsupportedError("scaler must be a Scaler, as streamscale.fit or load returns")
        defaults = StreamScaler().get_params(deep=False)
        for name, value in self.get_params(deep=False).items():
            if name not in _TRANSFORM_PARAMETERS and not np.array_equal(value, defaults[name]):
                raise OptionError(f"{name} cannot change a scaler that is already fitted")

        arguments = {"columns": self.columns, "dtype": self.dtype}
        options = pop_options(TransformOptions, dict(arguments))
        transformer = self.scaler._get_transformer(options, False, features_only=True)
        key_names = transformer.key_names
        if input_names is None:
            input_names = [*key_names, *transformer.names]
        self.scaler_ = self.scaler
        self._record_columns(list(input_names), transformer.names, arguments)
        self._has_non_numeric_columns = False
        scalar_names = self.scaler._get_column_statistics().keys()
        self._requires_frames = bool(key_names) or not scalar_names >= set(transformer.names)

    def _record_columns(
        self, input_names: list[str], scaled_names: list[str], transform_arguments: dict[str, Any]
    ) -> None:
        """Record the positions of `scaled_names` among `input_names`, and how to transform them."""
        index_by_name = {name: index for index, name in enumerate(input_names)}
        if missing_names := [name for name in scaled_names if name not in index_by_name]:
            raise ColumnError(
                f"the scaler has {format_names(missing_names)}, which the data lacks; "
                "select other columns with columns="
            )
        self.n_features_in_ = len(input_names)
        self._input_names = input_names
        indicated_names = self.scaler_._model.indicated_names
        self._indicator_indices = [
            index_by_name[name] for name in scaled_names if name in indicated_names
        ]
        validate_indicator_names(self._list_indicator_names(input_names), input_names)
        self._requires_frames = False
        self._scaled_indices = None
        if scaled_names != input_names:
            self._scaled_indices = [index_by_name[name] for name in scaled_names]
        arguments = transform_arguments | {"threads": self.threads}
        self._transform_arguments = {
            name: value for name, value in arguments.items() if value is not None
        }

    def _require_fitted(self) -> None:
        if not hasattr(self, "scaler_"):
            raise NotFittedError("this StreamScaler is not fitted yet; call fit first")

    def _list_scaled_indices(self) -> list[int]:
        return self._scaled_indices or list(range(self.n_features_in_))

    def _list_indicator_names(self, input_names: Sequence[str]) -> list[str]:
        return [f"{input_names[index]}{INDICATOR_SUFFIX}" for index in self._indicator_indices]

    def _validate_columns(self, X: Any, *, reset: bool = False) -> None:
        """Compare the column names and count of `X` with those in `fit`; if `reset`, store them."""
        with inputs.translate_sklearn_errors():
            validate_data(self, X, reset=reset, skip_check_array=True)

    def _convert_to_matrix(self, X: Any, *, reset: bool = False) -> Any:
        """Return `X` as a dense or sparse float matrix. `reset` is as in `_validate_columns`."""
        if sparse.issparse(X) and not self._supports_sparse():
            raise DataError(
                "the method may map zero to another value, so a sparse matrix would become dense; "
                "use with_mean=False or the method maxabs, or pass X.toarray()"
            )
        with inputs.translate_sklearn_errors():
            if self.scaler is None:
                matrix = validate_data(self, X, reset=reset, **inputs.CHECK_ARRAY_ARGUMENTS)
            else:
                matrix = check_array(X, **inputs.CHECK_ARRAY_ARGUMENTS)
        if matrix.shape[1] != self.n_features_in_:
            raise DataError(
                f"X has {matrix.shape[1]} features, but StreamScaler is expecting "
                f"{self.n_features_in_}: {format_names(self._input_names)}"
            )
        return matrix

    def _transform_input(self, X: Any, copy: bool | None, *, is_inverse: bool) -> Any:
        """Transform the scaled columns of `X`, and pass its other columns through."""
        self._require_fitted()
        if is_inverse and self._indicator_indices:
            X = inputs.drop_last_columns(X, self.n_features_in_, len(self._indicator_indices))
        if self.scaler is not None:
            X = inputs.reorder_columns(X, self._input_names)
        if self._requires_frames:
            return self._apply_scaler(X, is_inverse)
        if self._has_non_numeric_columns:
            self._validate_columns(X)
            indices = self._list_scaled_indices()
            scaled = self._apply_scaler(inputs.extract_matrix(X, indices), is_inverse)
            return self._insert_results(X, indices, scaled)

        matrix = X if self._can_skip_validation(X, is_inverse) else self._convert_to_matrix(X)
        result = self._transform_matrix(matrix, is_inverse)
        if copy is None:
            copy = self.copy
        is_writable = not copy and isinstance(X, np.ndarray) and X.flags.writeable
        if is_writable and (X.dtype, X.shape) == (result.dtype, result.shape):
            X[...] = result
            return X
        return result

    def _transform_matrix(self, matrix: Any, is_inverse: bool) -> Any:
        if self._scaled_indices is None:
            return self._apply_scaler(matrix, is_inverse)
        scaled = self._apply_scaler(matrix[:, self._scaled_indices], is_inverse)
        dtype = scaled.dtype if self.dtype else np.result_type(matrix.dtype, scaled.dtype)
        matrix = matrix.astype(dtype, copy=False)
        return self._insert_results(matrix, self._scaled_indices, scaled)

    def _insert_results(self, X: Any, indices: Sequence[int], results: Any) -> Any:
        """Return `X` with the first columns of `results` at `indices`, and the others appended."""
        if results.shape[1] == len(indices):
            return inputs.replace_columns(X, indices, results)
        X = inputs.replace_columns(X, indices, results[:, : len(indices)])
        names = self._list_indicator_names(self._input_names)
        return inputs.append_columns(X, names, results[:, len(indices) :])

    def _apply_scaler(self, data: Any, is_inverse: bool) -> Any:
        if is_inverse:
            return self.scaler_.inverse_transform(data, **self._transform_arguments)
        return self.scaler_.transform(data, **self._transform_arguments)

    def _can_skip_validation(self, X: Any, is_inverse: bool) -> bool:
        """Return whether `X` is evidently valid. Validation costs ten times as much as one row."""
        if type(X) is not np.ndarray or X.dtype not in inputs.FLOAT_DTYPES or not X.size:
            return False
        # The result of `transform` has no column names, so an inverse cannot require them.
        requires_names = not is_inverse and hasattr(self, "feature_names_in_")
        return X.shape[1:] == (self.n_features_in_,) and not requires_names
