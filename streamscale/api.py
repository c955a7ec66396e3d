"""The public functions that create a scaler. Each imports what only it needs."""

# inspect.signature must not evaluate the names that are imported only for type checkers.
from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from streamscale.errors import UnsupportedError
from streamscale.messages import format_names, get_logger
from streamscale.options.fields import parse_options
from streamscale.options.fit import FitOptions, validate_axis
from streamscale.options.read import ReadOptions
from streamscale.options.signatures import expand_options
from streamscale.options.types import DataSource, FloatType, Method, Names
from streamscale.options.write import WriteOptions
from streamscale.scaler import Scaler
from streamscale.serialization import document, encoding
from streamscale.storage.location import Location, PathLike

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from streamscale.options import keywords


type Statistic = ArrayLike | Mapping[Any, ArrayLike] | None


@expand_options(FitOptions, ReadOptions)
def fit(
    source: DataSource, method: Method | None = None, **options: Unpack[keywords.FitKeywords]
) -> Scaler:
    """Compute a scaler from training data.

    By default, it scales every numeric column except identifiers and 0/1 columns.

    Parameters
    ----------
    source : path, frame or array
        A file, directory, glob or URI, or a list of them; a polars, pandas or Arrow table, query
        or dataset; an array of any rank, in memory or on disk; or a sparse matrix.
    method : str or mapping, default: 'standard'
        Operations joined by "|", such as "fill(0) | log1p | robust"; or a mapping from column
        names or globs to such methods. Columns that a mapping does not match get "standard".
    **options
        Which rows and columns to fit, and how to read `source`.

    Returns
    -------
    Scaler
        The training statistics, and the transform that they define.

    Raises
    ------
    OptionError
        If `method` or an option is invalid.
    DataError
        If the data cannot be fitted, as when it has an infinity or no column to scale.
    ColumnError
        If an option names a column that `source` lacks.
    NotFoundError
        If `source` does not exist.

    Examples
    --------
    >>> import polars as pl, streamscale as ss
    >>> scaler = ss.fit(pl.DataFrame({"size": [10.0, 30.0]}))
    >>> scaler.transform({"size": 25})
    {'size': 0.5}
    >>> ss.fit("data/train.parquet", {"size": "log | robust"}, label="price").columns
    ['size', 'bedrooms']
    """
    from streamscale.columnar.dimensions import bind_axis
    from streamscale.diagnostics.warnings import log_warnings
    from streamscale.jobs.fitting import run_fit

    validate_axis(options)
    arguments = {**options, "method": method}
    fit_options, read_options = parse_options(arguments, FitOptions, ReadOptions)
    model, _ = run_fit(source, bind_axis(fit_options, source), read_options)
    log_warnings(model)
    return Scaler(model)


@expand_options(FitOptions, ReadOptions, WriteOptions)
def scale(
    source: DataSource,
    output: PathLike,
    method: Method | None = None,
    *,
    save: PathLike | None = None,
    **options: Unpack[keywords.ScaleKeywords],
) -> Scaler:
    """Fit a scaler on `source`, write the scaled data to `output`, and save the scaler.

    Parameters
    ----------
    source : path, frame or array
        The training data, as in `fit`.
    output : str or path
        The path or URI to write: a file for one source file, and otherwise a directory.
    method : str or mapping, default: 'standard'
        The method of all columns, or of each, as in `fit`.
    save : str or path, default: `output` with ".scaler.json" appended
        The scaler file to write.
    **options
        What to fit, how to read `source`, and how to write `output`.

    Returns
    -------
    Scaler
        The scaler that was applied and saved.

    Raises
    ------
    ExistsError
        If `output` or the scaler file exists, and `overwrite` is false.
    OptionError
        If `method` or an option is invalid.
    DataError
        If the data cannot be fitted, or is already scaled.
    StorageError
        If reading or writing fails.

    Examples
    --------
    >>> import streamscale as ss
    >>> scaler = ss.scale("data/train.parquet", "scaled.parquet", "minmax", exclude="price")
    >>> scaler == ss.load("scaled.parquet.scaler.json")
    True
    """
    from streamscale.columnar.dimensions import bind_axis
    from streamscale.diagnostics.warnings import log_warnings
    from streamscale.jobs.scaling import run_scale

    validate_axis(options)
    arguments = {**options, "method": method}
    fit_options, read_options, write_options = parse_options(
        arguments, FitOptions, ReadOptions, WriteOptions
    )
    fit_options = bind_axis(fit_options, source)
    model, _, _ = run_scale(source, output, save, fit_options, read_options, write_options)
    log_warnings(model)
    return Scaler(model)


def load(path: PathLike) -> Scaler:
    """Read a scaler file.

    Parameters
    ----------
    path : str or path
        The path or URI of a file that `Scaler.save`, `scale` or the command wrote.

    Returns
    -------
    Scaler
        A scaler that equals the saved one.

    Raises
    ------
    NotFoundError
        If the file does not exist.
    FormatError
        If the file is corrupt, or is not a scaler file that this release reads.

    Examples
    --------
    >>> import streamscale as ss
    >>> ss.fit("data/train.parquet").save("scaler.json")
    >>> ss.load("scaler.json").rows
    800
    """
    location = Location.parse(path)
    scaler_document = document.read_document(location)
    with document.translate_document_errors(location):
        return Scaler(encoding.decode_model(scaler_document))


def merge(*scalers: Scaler) -> Scaler:
    """Combine scalers that were fitted on different data.

    Parameters
    ----------
    *scalers : Scaler
        One or more scalers with equal options and columns, whose methods fit in one pass.

    Returns
    -------
    Scaler
        The scaler that one fit on all of their training data would give.

    Raises
    ------
    OptionError
        If their options differ, or a method needs several passes, as "robust" does.
    DataError
        If two of them have counted the same file.
    UnsupportedError
        If there is no argument, or one is not a `Scaler`.

    Examples
    --------
    >>> import streamscale as ss
    >>> ss.merge(ss.fit("data/train.parquet"), ss.fit("data/test.parquet")).rows
    1000
    """
    from streamscale.diagnostics.warnings import log_warnings
    from streamscale.fitting.merging import merge_models

    if not scalers or not all(isinstance(scaler, Scaler) for scaler in scalers):
        raise UnsupportedError("merge takes one or more scalers, as in merge(a, b)")
    model = merge_models([scaler._get_trained_model("merge") for scaler in scalers])
    log_warnings(model)
    if model.options.over:
        get_logger().warning(
            "over= finds its groups within the data of one transform, so shards that are "
            "transformed separately must not share a value of %s",
            format_names(model.options.over),
        )
    return Scaler(model)


def from_sklearn(
    fitted: object, *, columns: Names | None = None, dtype: FloatType | None = None
) -> Scaler:
    """Convert a fitted scikit-learn transformer to a scaler that gives the same results.

    Parameters
    ----------
    fitted : transformer
        A fitted scikit-learn scaler, or a `Pipeline` or `ColumnTransformer` of scalers.
    columns : column names, default: "0", "1" and so on
        The names of the columns, if `fitted` was fitted on an array.
    dtype : float16, float32 or float64, default: 'float64'
        The type of the results.

    Returns
    -------
    Scaler
        It transforms, inverts and exports, but has no counts, so it cannot be updated or checked.

    Raises
    ------
    UnsupportedError
        If `fitted` is or contains a transformer of another class.
    OptionError
        If `fitted` is not fitted, or has a setting that a scaler cannot reproduce.

    Examples
    --------
    >>> import streamscale as ss
    >>> from sklearn.preprocessing import StandardScaler
    >>> fitted = StandardScaler().fit([[10.0], [30.0]])
    >>> ss.from_sklearn(fitted, columns=["size"]).transform({"size": 25})
    {'size': 0.5}
    """
    from streamscale.interop.imports import sklearn

    return Scaler(sklearn.from_sklearn(fitted, {"columns": columns, "dtype": dtype}))


def from_stats(
    stats: PathLike | Mapping[Any, Mapping[str, ArrayLike]] | None = None,
    *,
    mean: Statistic = None,
    std: Statistic = None,
    min: Statistic = None,
    max: Statistic = None,
    q01: Statistic = None,
    q99: Statistic = None,
    method: Method | None = None,
    columns: Names | None = None,
    axis: int | str | None = None,
    dtype: FloatType | None = None,
) -> Scaler:
    """Create a scaler from known statistics.

    Parameters
    ----------
    stats : path or mapping, optional
        A LeRobot, openpi or npz statistics file, a directory that holds one, or a mapping like
        the result of `Scaler.to_stats`. It replaces the next six parameters.
    mean, std, min, max, q01, q99 : mapping or array, optional
        Each is a mapping from column names to numbers, or has a number for each of `columns` or
        of an array's features.
    method : str or mapping, default: 'standard'
        The method, as in `fit`. Without `mean` and `std`, the default is "percentile(1, 99)" if
        there are `q01` and `q99`, and otherwise "minmax".
    columns : column names, optional
        The column names, if the statistics are not mappings. With `stats`, the columns to use.
    axis : int or str, default: -1
        The index or name of the axis that holds an array's features.
    dtype : float16, float32 or float64, optional
        The type of the results.

    Returns
    -------
    Scaler
        It transforms, inverts and exports, but has no counts, so it cannot be updated or checked.

    Raises
    ------
    OptionError
        If `method` requires a statistic that is not given.
    DataError
        If the statistics are inconsistent or not finite, or `stats` is another kind of file.

    Examples
    --------
    >>> import streamscale as ss
    >>> ss.from_stats(q01={"x": 10}, q99={"x": 30}).transform({"x": 25})
    {'x': 0.5}
    """
    from streamscale.interop.imports.stats import from_stats as build_model

    statistics = {"mean": mean, "std": std, "min": min, "max": max, "q01": q01, "q99": q99}
    options = {"method": method, "columns": columns, "axis": axis, "dtype": dtype}
    return Scaler(build_model(stats, statistics, options))
