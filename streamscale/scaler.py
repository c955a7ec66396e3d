"""The public `Scaler` class. Each method imports what only it needs, for a fast start-up."""

# inspect.signature must not evaluate the names that are imported only for type checkers.
from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Unpack

from streamscale.errors import OptionError
from streamscale.interop.export_methods import ExportMethods
from streamscale.model.counted_files import remove_locations
from streamscale.model.model import Model
from streamscale.options.batch import BatchOptions
from streamscale.options.drift import DriftThresholds
from streamscale.options.fields import parse_options, pop_options
from streamscale.options.fit import FitOptions
from streamscale.options.read import ReadOptions
from streamscale.options.signatures import expand_options
from streamscale.options.transform import (
    InverseOptions,
    TransformOptions,
    get_options_class,
)
from streamscale.options.types import (
    DataSource,
    Filter,
    InMemoryData,
    Names,
    Shaped,
)
from streamscale.options.write import TransformWriteOptions, UpdateOptions
from streamscale.serialization import document, encoding
from streamscale.storage.location import Location, PathLike

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa

    from streamscale.diagnostics.drift import Drift
    from streamscale.interop.exports.column_statistics import ColumnStatistics
    from streamscale.options import keywords
    from streamscale.output.report import TransformReport
    from streamscale.transform.dispatch import TransformDispatcher
    from streamscale.transform.transformer import Transformer


@dataclass(frozen=True, eq=False, repr=False)
class Scaler(ExportMethods):
    """The statistics of training data, and the transform that they define.

    `fit`, `scale`, `load`, `merge`, `from_sklearn` and `from_stats` create one. It is immutable,
    can be shared between threads, and can be pickled. Every method also raises `OptionError` for
    an invalid option value, and `UnsupportedError` for an unknown option name.

    Examples
    --------
    >>> import streamscale as ss
    >>> scaler = ss.fit("data/train.parquet", exclude="price")
    >>> scaler
    <Scaler: standard of 'size', 'bedrooms', fitted on 800 rows>
    """

    _model: Model

    @property
    def columns(self) -> list[str]:
        """A list of the names of the features, in the order of an array's columns."""
        return self._model.feature_names

    @property
    def output_columns(self) -> list[str]:
        """A list of `columns` and then their missing-value indicators, as in a scaled array."""
        return self._model.output_names

    @property
    def labels(self) -> list[str]:
        """A list of the names of the target columns, whether or not they are scaled."""
        return list(self._model.options.label)

    @property
    def left(self) -> MappingProxyType[str, str]:
        """A mapping from each other column of the training data to the reason for skipping it."""
        return MappingProxyType(self._model.skipped_columns)

    @property
    def schema(self) -> pa.Schema | None:
        """The training data's Arrow schema, followed by its partition keys.

        It is None if the statistics were given, or the scaler was fitted before release 0.3.0.
        """
        schema = self._model.schema
        return None if schema is None else schema.to_arrow()

    @property
    def warnings(self) -> list[str]:
        """A list of messages about likely problems in the training data, such as a sentinel."""
        from streamscale.diagnostics.warnings import find_fit_warnings

        return [warning.format_warning() for warning in find_fit_warnings(self._model)]

    @property
    def rows(self) -> int:
        """The number of training rows; 0 if the statistics were given."""
        return self._model.row_count

    @property
    def stats(self) -> pl.DataFrame:
        """The training statistics, as a polars DataFrame with a row for each column.

        It has `column`, `method`, `count`, `missing`, `min`, `max`, `mean`, `std`, any `quantiles`
        of the fit, and the `offset` and `scale` of a linear method. A vector has a row for each
        `position`.

        Examples
        --------
        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"size": [10.0, 30.0]}))
        >>> scaler.stats.select("column", "mean", "std").rows()
        [('size', 20.0, 10.0)]
        """
        from streamscale.interop.exports.statistics import build_statistics_table

        return build_statistics_table(self._model, by_group=False)

    @property
    def group_stats(self) -> pl.DataFrame:
        """The rows of `stats` for each group, preceded by the group's keys as text.

        Raises
        ------
        OptionError
            If the scaler was fitted without `by`.
        """
        from streamscale.interop.exports.statistics import build_statistics_table

        if self._model.groups is None:
            raise OptionError("the scaler has no groups; fit it with by")
        return build_statistics_table(self._model, by_group=True)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the scaler file atomically.

        Parameters
        ----------
        path : str or path
            The path or URI of the file.
        overwrite : bool, default: False
            Replace an existing file.

        Raises
        ------
        ExistsError
            If the file exists with other contents, and `overwrite` is false.
        StorageError
            If writing fails.

        Examples
        --------
        >>> import streamscale as ss
        >>> scaler = ss.fit("data/train.parquet")
        >>> scaler.save("scaler.json")
        >>> ss.load("scaler.json") == scaler
        True
        """
        from streamscale.output.transaction import publish_file

        publish_file(Location.parse(path), self._serialize_model(), overwrite=overwrite)

    @expand_options(UpdateOptions, ReadOptions)
    def update(
        self,
        source: DataSource,
        *,
        where: Filter | None = None,
        incremental: bool = False,
        allow_expired: bool = False,
        **options: Unpack[keywords.ReadKeywords],
    ) -> Scaler:
        """Return a new scaler, as if fitted on this one's training data and on `source`.

        Parameters
        ----------
        source : path, frame or array
            The new rows. With `incremental`, it is the whole dataset, old files included.
        where : polars expression or SQL text, default: as fitted
            Count only the matching rows.
        **options
            How to read `source`.

        Returns
        -------
        Scaler
            The updated scaler. This one is unchanged.

        Raises
        ------
        OptionError
            If a method needs several passes, or the scaler has no training counts.
        DataError
            Without `incremental`, if `source` has a file that is already counted. With it, if a
            counted file has changed, or is gone and `allow_expired` is false.

        Examples
        --------
        >>> import streamscale as ss
        >>> ss.fit("data/train.parquet").update("data/test.parquet").rows
        1000
        """
        from streamscale.diagnostics.warnings import log_warnings
        from streamscale.jobs.fitting import run_update

        where = pop_options(FitOptions, {"where": where}).where
        flags = {"incremental": incremental, "allow_expired": allow_expired}
        update_options = pop_options(UpdateOptions, flags)
        (read_options,) = parse_options(options, ReadOptions)
        previous_model = self._get_trained_model("update")
        model, _ = run_update(previous_model, source, where, read_options, update_options)
        log_warnings(model, previous_model)
        return Scaler(model)

    @expand_options(TransformOptions, ReadOptions)
    def transform[Data: InMemoryData](
        self,
        data: Data,
        *,
        out: Shaped | None = None,
        rescale: bool = False,
        **options: Unpack[keywords.TransformKeywords],
    ) -> Data:
        """Scale data in memory.

        Parameters
        ----------
        data : frame, array or dict
            A table or a query; an array, a tensor or a sparse matrix with the scaler's `columns`; a
            dict of one row or of columns; or a list of rows. It is not modified.
        out : array, optional
            An array to write the result of an array to, such as a memmap, a Zarr array or an HDF5
            dataset.
        rescale : bool, default: False
            Accept data whose provenance shows that it is already scaled.
        **options
            Which columns to scale, and to what type.

        Returns
        -------
        frame, array or dict
            The scaled data, of the same type as `data`. An array on disk gives a NumPy array, or
            `out`. A PyTorch tensor keeps its device.

        Raises
        ------
        ColumnError
            If `data` lacks a column of the scaler.
        DataError
            If a value is outside its method's domain, a group is unseen, or `data` is already
            scaled.
        UnsupportedError
            If `data` has an unsupported type.

        Examples
        --------
        >>> import numpy as np, polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"size": [10.0, 30.0]}))
        >>> scaler.transform({"size": 25, "town": "Leeds"})
        {'size': 0.5, 'town': 'Leeds'}
        >>> scaler.transform(np.array([[0.0], [40.0]])).tolist()
        [[-2.0], [2.0]]
        """
        result: Data = self._dispatcher.transform(data, options, False, out, rescale)
        return result

    @expand_options(InverseOptions, ReadOptions)
    def inverse_transform[Data: InMemoryData](
        self,
        data: Data,
        *,
        out: Shaped | None = None,
        rescale: bool = False,
        **options: Unpack[keywords.InverseKeywords],
    ) -> Data:
        """Convert scaled data in memory back to its original units.

        Parameters
        ----------
        data : frame, array or dict
            Scaled data, of any type that `transform` takes.
        out : array, optional
            An array to write the result of an array to, as in `transform`.
        rescale : bool, default: False
            Accept data whose provenance shows that it is not scaled.
        **options
            Which columns to convert, and to what type.

        Returns
        -------
        frame, array or dict
            The data in original units, of the same type as `data`. The values are floats, unless
            `dtype` is "original".

        Raises
        ------
        OptionError
            If a method has no inverse, as with `l1`, `l2` and `over=`.
        ColumnError
            If `data` lacks a column of the scaler.

        Examples
        --------
        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit(pl.DataFrame({"price": [10.0, 30.0]}))
        >>> scaler.inverse_transform({"price": 0.5})
        {'price': 25.0}
        >>> scaler.inverse_transform({"forecast": 9.0}, columns={"forecast": "price"}, clip=True)
        {'forecast': 30.0}
        """
        result: Data = self._dispatcher.transform(data, options, True, out, rescale)
        return result

    @expand_options(TransformOptions, ReadOptions, TransformWriteOptions)
    def transform_files(
        self,
        source: DataSource,
        output: PathLike,
        **options: Unpack[keywords.TransformFilesKeywords],
    ) -> TransformReport:
        """Scale `source`, and write it to files.

        Parameters
        ----------
        source : path, frame or array
            The data to scale, as in `fit`.
        output : str or path
            The path or URI to write: a file for one source file, and otherwise a directory.
        **options
            Which columns to scale, how to read `source`, and how to write `output`.

        Returns
        -------
        TransformReport
            The numbers of files and rows, and of values outside the training range.

        Raises
        ------
        ExistsError
            If `output` exists, and `overwrite` is false.
        DataError
            If a column is absent or already scaled, a value is outside its method's domain, or a
            group is unseen.
        StorageError
            If reading or writing fails.

        Examples
        --------
        >>> import streamscale as ss
        >>> scaler = ss.fit("data/train.parquet")
        >>> scaler.transform_files("data/test.parquet", "scaled.parquet").rows
        200
        """
        return self._transform_files(source, output, options, inverse=False)

    @expand_options(InverseOptions, ReadOptions, TransformWriteOptions)
    def inverse_transform_files(
        self,
        source: DataSource,
        output: PathLike,
        **options: Unpack[keywords.InverseFilesKeywords],
    ) -> TransformReport:
        """Convert `source` back to its original units, and write it to files.

        Parameters
        ----------
        source : path, frame or array
            The scaled data.
        output : str or path
            The path or URI to write: a file for one source file, and otherwise a directory.
        **options
            Which columns to convert, how to read `source`, and how to write `output`.

        Returns
        -------
        TransformReport
            The numbers of files and rows.

        Raises
        ------
        ExistsError
            If `output` exists, and `overwrite` is false.
        OptionError
            If a method has no inverse, as with `l1`, `l2` and `over=`.
        StorageError
            If reading or writing fails.

        Examples
        --------
        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.scale("data/train.parquet", "scaled.parquet", columns="bedrooms")
        >>> _ = scaler.inverse_transform_files("scaled.parquet", "back.parquet", dtype="original")
        >>> pl.read_parquet("back.parquet").equals(pl.read_parquet("data/train.parquet"))
        True
        """
        return self._transform_files(source, output, options, inverse=True)

    @expand_options(TransformOptions, ReadOptions)
    def scan(
        self,
        source: DataSource,
        *,
        rescale: bool = False,
        **options: Unpack[keywords.TransformKeywords],
    ) -> pl.LazyFrame:
        """Return a lazy polars query of `source`, scaled.

        Parameters
        ----------
        source : path, frame or array
            The data to scale, as in `fit`.
        rescale : bool, default: False
            Accept data whose provenance shows that it is already scaled.
        **options
            Which columns to scale, and how to read `source`.

        Returns
        -------
        polars.LazyFrame
            All columns of `source`, and its partition keys. No row of Parquet is read until the
            query is executed.

        Raises
        ------
        NotFoundError
            If `source` does not exist.
        DataError
            If a column is absent or already scaled.

        Examples
        --------
        >>> import streamscale as ss
        >>> scaler = ss.fit("data/train.parquet", "minmax")
        >>> scaler.scan("data/train.parquet").select("size").max().collect().item()
        1.0
        """
        from streamscale import jobs
        from streamscale.transform.lazy import scan_dataset

        transform_options, read_options = parse_options(options, TransformOptions, ReadOptions)
        transformer = self._get_transformer(transform_options, inverse=False)
        request = replace(transformer.column_request, required_names=None)
        with jobs.open_with_workers(source, read_options, request) as (dataset, _):
            jobs.validate_transform_input(transformer, dataset, rescale=rescale)
        return scan_dataset(transformer, dataset, read_options.threads)

    @expand_options(BatchOptions, TransformOptions, ReadOptions)
    def batches(
        self, source: DataSource, size: int, **options: Unpack[keywords.BatchKeywords]
    ) -> Iterator[Any]:
        """Iterate over scaled NumPy batches for a training loop, in bounded memory.

        Parameters
        ----------
        source : path, frame or array
            The data to scale, as in `fit`.
        size : int
            The number of samples in each batch but the last. A sample is a row, or a `window`.
        **options
            Which rows and columns form a batch, in what order, and how to read `source`.

        Returns
        -------
        iterator
            It yields `X`, of shape (size, features). With labels or `extra` columns, it yields a
            tuple: `X`, then the labels `y`, then a dict of the extra columns. With `window`, `X`
            has the shape (size, window, features), and `y` holds the `horizon` rows that follow.

        Raises
        ------
        NotFoundError
            If `source` does not exist.
        ColumnError
            If `source` lacks a feature, a named label or an extra column.
        DataError
            During iteration, if a value cannot be scaled.

        Examples
        --------
        >>> import streamscale as ss
        >>> scaler = ss.fit("data/train.parquet", label="price")
        >>> X, y = next(scaler.batches("data/train.parquet", 256, shuffle=True))
        >>> X.shape, y.shape
        ((256, 2), (256,))
        """
        from streamscale.dataloader import iter_batches

        return iter_batches(self._model, source, size, **options)

    @expand_options(DriftThresholds, ReadOptions)
    def check(
        self,
        source: DataSource,
        *,
        columns: Names | None = None,
        where: Filter | None = None,
        unweighted: bool = False,
        **options: Unpack[keywords.CheckKeywords],
    ) -> Drift:
        """Compare new data with the training statistics in one pass, and report any drift.

        A change is drift if it exceeds its threshold and is statistically significant.

        Parameters
        ----------
        source : path, frame or array
            The new data, in original units.
        columns : column names or globs, default: all of the scaler's
            The columns to check.
        where : polars expression or SQL text, optional
            Check only the matching rows. The `where` of the fit is not applied again.
        unweighted : bool, default: False
            Count each row once, although the fit had `weights`.
        **options
            The thresholds, and how to read `source`.

        Returns
        -------
        Drift
            The findings, and each column's metrics. It is truthy if there is any finding.

        Raises
        ------
        OptionError
            If the scaler was made by `from_sklearn` or `from_stats`.
        NotFoundError
            If `source` does not exist.

        Examples
        --------
        >>> import polars as pl, streamscale as ss
        >>> scaler = ss.fit("data/train.parquet")
        >>> scaler.check("data/test.parquet").drifted
        False
        >>> in_cents = pl.read_parquet("data/test.parquet").with_columns(pl.col("price") * 100)
        >>> {finding.column for finding in scaler.check(in_cents).findings}
        {'price'}
        """
        from streamscale.diagnostics.drift import check_drift

        return check_drift(
            self._get_trained_model("check"),
            source,
            columns=columns,
            where=where,
            unweighted=unweighted,
            **options,
        )

    @expand_options(ReadOptions)
    def report(
        self,
        output: PathLike,
        source: DataSource | None = None,
        *,
        where: Filter | None = None,
        overwrite: bool = False,
        **options: Unpack[keywords.ReadKeywords],
    ) -> None:
        """Write a self-contained HTML page with each column's statistics, histograms and warnings.

        Parameters
        ----------
        output : str or path
            The path or URI of the HTML file.
        source : path, frame or array, optional
            The data whose histograms to draw, in original units. Without it, they are estimated
            from the scaler's sketches of the training data.
        where : polars expression or SQL text, optional
            Draw only the matching rows of `source`.
        overwrite : bool, default: False
            Replace an existing page.
        **options
            How to read `source`.

        Raises
        ------
        ExistsError
            If `output` exists, and `overwrite` is false.
        OptionError
            If the scaler was made by `from_sklearn` or `from_stats`.

        Examples
        --------
        >>> import streamscale as ss
        >>> ss.fit("data/train.parquet").report("report.html", "data/test.parquet")
        """
        from streamscale.diagnostics.report import write_report

        write_report(
            self._get_trained_model("report"),
            output,
            source,
            where=where,
            overwrite=overwrite,
            **options,
        )

    def _repr_html_(self) -> str:
        from streamscale.diagnostics.report import render_notebook_table

        return render_notebook_table(self._model)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Scaler):
            return NotImplemented
        return self._encode_without_locations() == other._encode_without_locations()

    def __hash__(self) -> int:
        return hash(self._model.identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._serialize_model(),)

    def __repr__(self) -> str:
        from streamscale.messages import describe_origin, format_names

        methods = ", ".join(dict.fromkeys(column.method for column in self._model.columns))
        return f"<Scaler: {methods} of {format_names(self.columns)}, {describe_origin(self.rows)}>"

    def _serialize_model(self) -> bytes:
        """Return the contents of the scaler file."""
        return encoding.serialize_model(self._model)

    def _encode_without_locations(self) -> tuple[document.Document, list[bytes]]:
        """Return a document and group tables that are equal for fits on copies of a dataset."""
        file_entries = remove_locations(self._model.file_entries)
        model = replace(self._model, file_entries=file_entries)
        return encoding.encode_model(model), list(encoding.iter_group_tables(model))

    def _get_column_statistics(self) -> dict[str, ColumnStatistics]:
        """Return the statistics of each scalar column, for StreamScaler's attributes."""
        from streamscale.interop.exports.column_statistics import get_column_statistics

        return get_column_statistics(self._model)

    def _get_transformer(
        self, options: TransformOptions, inverse: bool, features_only: bool = False
    ) -> Transformer:
        """Return a cached `Transformer` of the model for these arguments."""
        return self._dispatcher.get_transformer(options, inverse, features_only)

    def _transform_files(
        self, source: DataSource, output: PathLike, options: Mapping[str, Any], *, inverse: bool
    ) -> TransformReport:
        from streamscale.jobs.transforming import run_transform

        transform_options, read_options, write_options = parse_options(
            options, get_options_class(inverse), ReadOptions, TransformWriteOptions
        )
        transformer = self._get_transformer(transform_options, inverse)
        return run_transform(self._model, transformer, source, output, read_options, write_options)

    @cached_property
    def _dispatcher(self) -> TransformDispatcher:
        from streamscale.transform.dispatch import TransformDispatcher

        return TransformDispatcher(self._model)


def _unpickle(data: bytes) -> Scaler:
    """Restore a scaler from `data`, the contents of its file.

    Pickles name this function, so it can be neither renamed nor moved. They hold the scaler file,
    so they load in every release that reads the file.
    """
    return Scaler(encoding.decode_model(document.parse_document(data)))
