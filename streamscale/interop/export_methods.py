"""The methods of `Scaler` that export it. Each imports what only it needs."""

# inspect.signature must not evaluate the names that are imported only for type checkers.
from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

from streamscale.errors import OptionError
from streamscale.model.model import Model
from streamscale.options.coefficients import CoefficientOptions
from streamscale.options.signatures import expand_options
from streamscale.options.transform import (
    ExportOptions,
    TorchOptions,
)
from streamscale.options.types import (
    FloatType,
    InMemoryData,
    Name,
    Names,
)
from streamscale.storage.location import Location, PathLike

if TYPE_CHECKING:
    import numpy as np
    import polars as pl
    from numpy.typing import ArrayLike, NDArray

    from streamscale.interop.stats_formats import Stats
    from streamscale.options import keywords


class ExportMethods:
    """The base class of `Scaler`, which provides `_model`."""

    _model: Model

    @expand_options(ExportOptions)
    def to_polars(self, **options: Unpack[keywords.ExportKeywords]) -> list[pl.Expr]:
        """Export the transform as polars expressions, which run without streamscale.

        Parameters
        ----------
        **options
            Which columns to export, to what type, and in which direction.

        Returns
        -------
        list of polars.Expr
            The expressions to pass to `with_columns`. None contains a Python function.

        Raises
        ------
        OptionError
            If polars cannot express the scaler, or `inverse` is true and a method has no inverse.

        Examples
        --------
        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.from_stats(mean={"size": 20}, std={"size": 10})
        >>> pl.DataFrame({"size": [25]}).with_columns(scaler.to_polars()).item()
        0.5
        """
        from streamscale.interop.exports.polars import to_polars

        return to_polars(self._model, **options)

    @expand_options(ExportOptions)
    def to_sql(
        self,
        table: str,
        dialect: str = "duckdb",
        *,
        table_columns: Names | None = None,
        **options: Unpack[keywords.ExportKeywords],
    ) -> str:
        """Export the transform as a SQL query.

        Parameters
        ----------
        table : str
            The table or view to read, as `name` or `schema.name`. It is never interpreted as SQL.
        dialect : str, default: 'duckdb'
            One of "duckdb", "postgres", "sqlite", "spark", "bigquery" and "snowflake".
        table_columns : column names, default: as in training
            All columns to select, in order. Without it, DuckDB, BigQuery and Snowflake keep any
            other columns of the table.
        **options
            Which columns to scale, to what type, and in which direction.

        Returns
        -------
        str
            One `SELECT` statement, which can be the body of a view.

        Raises
        ------
        OptionError
            If `dialect` is unknown, or cannot express the scaler.

        Examples
        --------
        >>> import duckdb, polars as pl, streamscale as ss
        >>> scaler = ss.from_stats(mean={"size": 20}, std={"size": 10})
        >>> connection = duckdb.connect().register("houses", pl.DataFrame({"size": [25]}))
        >>> connection.sql(scaler.to_sql("houses")).fetchall()
        [(0.5,)]
        """
        from streamscale.interop.exports.sql import to_sql

        return to_sql(self._model, table, dialect, table_columns=table_columns, **options)

    @expand_options(ExportOptions)
    def to_onnx(
        self, *, input_type: FloatType | None = None, **options: Unpack[keywords.ExportKeywords]
    ) -> Any:
        """Export the transform as an ONNX graph.

        Parameters
        ----------
        input_type : float16, float32 or float64, default: as in training
            The type of the input. The default is float32 if every scaled column was, and otherwise
            float64. For an inverse, it is the type of the forward graph's output.
        **options
            Which columns to export, to what type, and in which direction.

        Returns
        -------
        onnx.ModelProto
            A graph from `features`, a matrix of the scaler's `columns`, to `scaled`; or the
            reverse, for an inverse. NaN represents null.

        Raises
        ------
        OptionError
            If ONNX cannot express the scaler, as when it has groups.
        MissingExtraError
            If the `onnx` extra is not installed.

        Examples
        --------
        >>> import streamscale as ss
        >>> graph = ss.fit("data/train.parquet").to_onnx(input_type="float32").graph
        >>> graph.input[0].name, graph.output[0].name
        ('features', 'scaled')
        """
        from streamscale.interop.exports.onnx import to_onnx

        return to_onnx(self._model, input_type=input_type, **options)

    @expand_options(TorchOptions)
    def to_torch(self, **options: Unpack[keywords.TorchKeywords]) -> Any:
        """Export the transform as a differentiable `torch.nn.Module`.

        The scaler's `columns` lie along the last axis of its input, or along the fit's `axis`.

        Parameters
        ----------
        **options
            Which columns to export, and in what types to compute and return them.

        Returns
        -------
        TensorTransform
            Call it as `module(x)`, and its inverse as `module.inverse(y)`. If the scaler was fitted
            with `by`, both also take the result of `find_group_indices`.

        Raises
        ------
        OptionError
            If a method has `over=`, or a column of lists of any length is not the only column.

        Examples
        --------
        >>> import torch, streamscale as ss
        >>> module = ss.from_stats(mean=[10, 0], std=[2, 4]).to_torch()
        >>> module(torch.tensor([14.0, 1.0])).tolist()
        [2.0, 0.25]
        >>> module.inverse(torch.zeros(2)).tolist()
        [10.0, 0.0]
        """
        from streamscale.interop.exports.torch import to_torch

        return to_torch(self._model, **options)

    def find_group_indices(self, keys: InMemoryData | Sequence[Any]) -> NDArray[np.int64]:
        """Return the index of each row's group, which the module of `to_torch` takes.

        Parameters
        ----------
        keys : frame, dict or sequence
            A table, rows or a dict with the columns of `by`; or, if that is one column, its values.

        Returns
        -------
        numpy.ndarray
            Indices from 0, in the order of the groups in `group_stats`. With `on_unseen="global"`,
            a group that was not in the training data has the index -1.

        Raises
        ------
        DataError
            If a key column is absent or, with `on_unseen="error"`, a group is unseen.
        OptionError
            If the scaler was fitted without `by`.

        Examples
        --------
        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"shop": ["a", "b"], "x": [1.0, 2.0]}), by="shop")
        >>> scaler.find_group_indices(["b", "b", "a"])
        array([1, 1, 0])
        """
        from streamscale.transform.group_indices import find_group_indices

        return find_group_indices(self._model, keys)

    def to_sklearn(self) -> Any:
        """Export the transform as a fitted transformer of scikit-learn's own classes.

        Returns
        -------
        transformer
            A `StandardScaler` or another scaler; for several operations or methods, a `Pipeline`
            or a `ColumnTransformer`. Its pickle loads without streamscale.

        Raises
        ------
        OptionError
            If scikit-learn cannot express the scaler, as when it has groups.
        MissingExtraError
            If the `sklearn` extra is not installed.

        Examples
        --------
        >>> import polars as pl, streamscale as ss
        >>> transformer = ss.fit(pl.DataFrame({"size": [10.0, 30.0]})).to_sklearn()
        >>> transformer, transformer.mean_
        (StandardScaler(), array([20.]))
        """
        from streamscale.interop.exports.sklearn import to_sklearn

        return to_sklearn(self._model)

    def to_stats(self, *, columns: Names | Mapping[Any, Name] | None = None) -> Stats:
        """Return the statistics of the original training values, over all groups.

        Parameters
        ----------
        columns : column names or mapping, default: all of the scaler's
            Names or globs, or a mapping from new names to the scaler's.

        Returns
        -------
        dict
            For each column, a dict of `count`, `min`, `max`, `mean`, `std` and the `quantiles` of
            the fit, such as `q01`. Each is an array with an entry for each position.

        Raises
        ------
        OptionError
            If the scaler was made by `from_sklearn` or `from_stats`.

        Examples
        --------
        >>> import polars as pl, streamscale as ss
        >>> ss.fit(pl.DataFrame({"x": [1, 2, 6]}), quantiles=0.5).to_stats()["x"]["q50"]
        array([2.])
        """
        from streamscale.interop.exports.stats_files import to_stats

        return to_stats(self._get_trained_model("to_stats"), columns)

    def save_stats(
        self,
        path: PathLike,
        format: Literal["lerobot", "openpi", "npz"],
        *,
        columns: Names | Mapping[Any, Name] | None = None,
        overwrite: bool = False,
    ) -> str:
        """Write the result of `to_stats` atomically, as a file that needs no streamscale.

        Parameters
        ----------
        path : str or path
            The file, or an existing directory in which it gets the format's standard path.
        format : {'lerobot', 'openpi', 'npz'}
            LeRobot's `meta/stats.json`, openpi's `norm_stats.json`, or NumPy's `stats.npz`.
        columns : column names or mapping, default: all of the scaler's
            The columns to write, as in `to_stats`.
        overwrite : bool, default: False
            Whether to replace an existing file. A LeRobot file keeps its other columns.

        Returns
        -------
        str
            The path of the file.

        Raises
        ------
        ExistsError
            If the file exists with other contents, and `overwrite` is false.

        Examples
        --------
        >>> import streamscale as ss
        >>> path = ss.fit("data/train.parquet").save_stats("houses.npz", "npz")
        >>> ss.from_stats(path).columns
        ['size', 'bedrooms', 'price']
        """
        from streamscale.interop.exports.stats_files import save_stats

        stats = self.to_stats(columns=columns)
        return str(save_stats(stats, Location.parse(path), format, overwrite=overwrite))

    @expand_options(CoefficientOptions)
    def unscale_coefficients(
        self,
        coef: ArrayLike,
        intercept: ArrayLike = 0.0,
        **options: Unpack[keywords.CoefficientKeywords],
    ) -> tuple[Any, Any]:
        """Convert a linear model from scaled features to features in original units.

        Parameters
        ----------
        coef : array, dict, Series or DataFrame
            The coefficients. An array of shape (features,) or (outputs, features) is matched to
            `columns` by position, and the other types by name.
        intercept : float or array, default: 0.0
            The intercept, or one for each output.
        **options
            Which columns the model reads and predicts.

        Returns
        -------
        coef : array, dict, Series or DataFrame
            The coefficients in original units, with the type and shape of the argument.
        intercept : float or array
            The intercept in original units.

        Raises
        ------
        OptionError
            If the method of a feature or of the target is not linear.
        DataError
            If the shape of `coef` or `intercept` does not match the columns.

        Examples
        --------
        >>> import streamscale as ss
        >>> scaler = ss.from_stats(mean={"size": 20}, std={"size": 10})
        >>> scaler.unscale_coefficients({"size": 5.0}, 100.0)
        ({'size': 0.5}, 90.0)
        """
        from streamscale.interop.exports.coefficients import unscale_coefficients

        return unscale_coefficients(self._model, coef, intercept, **options)

    def _get_trained_model(self, function_name: str) -> Model:
        """Return the model, or raise if it lacks the training statistics for `function_name`."""
        if not self._model.row_count:
            raise OptionError(
                f"{function_name} needs the counts and statistics of the training data, which this "
                "scaler lacks, as it was made by from_sklearn or from_stats; use fit on that data"
            )
        return self._model
