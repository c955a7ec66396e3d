"""Choosing how a model is applied to data in memory: a row, an array, a frame or a query.

The modules for the general paths are imported on first use, since a row needs none of them.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from streamscale.columnar.array_chunks import is_array, is_sparse
from streamscale.errors import DataError, OptionError, UnsupportedError
from streamscale.execution.workers import Workers
from streamscale.model.model import Model
from streamscale.options.fields import parse_options
from streamscale.options.read import ReadOptions
from streamscale.options.transform import TransformOptions, get_options_class
from streamscale.options.type_checks import is_instance, is_tensor
from streamscale.sources.unsupported import validate_container
from streamscale.transform.rows import RowTransformer
from streamscale.transform.transformer import Transformer

_MAX_ROW_PATH_VALUES = 1 << 14  # a larger array takes the general path


class TransformDispatcher:
    """Applies `model` to data in memory, and caches the transformers that it builds for that."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._labels = model.options.label
        # No array takes the row path of a `ColumnSet`, which would create a view of each column.
        self._max_row_path_values = _MAX_ROW_PATH_VALUES if model.column_set is None else -1
        self._transformers: dict[tuple[TransformOptions, bool, bool], Transformer] = {}
        self._row_transformers: dict[tuple[bool, bool], RowTransformer] = {}

    def get_transformer(
        self, options: TransformOptions, inverse: bool, features_only: bool = False
    ) -> Transformer:
        """Return a cached `Transformer` of the model for these arguments."""
        key = (options, inverse, features_only)
        if key not in self._transformers:
            self._transformers[key] = Transformer(
                self._model, options, inverse=inverse, features_only=features_only
            )
        return self._transformers[key]

    def transform(
        self, data: Any, keywords: Mapping[str, Any], inverse: bool, out: Any, rescale: bool
    ) -> Any:
        """Implement `Scaler.transform` or its `inverse`. `keywords` are the unparsed options."""
        data_type = type(data)
        if not keywords and out is None:
            result: Any = None
            if data_type is dict:
                has_label = bool(self._labels) and not data.keys().isdisjoint(self._labels)
                result = self._get_row_transformer(inverse, has_label).transform_dict(data)
            elif data_type is np.ndarray and data.size <= self._max_row_path_values:
                result = self._get_row_transformer(inverse, False).transform_array(data)
            if result is not None:
                return result

        validate_container(data)
        options, read_options = parse_options(keywords, get_options_class(inverse), ReadOptions)
        if out is not None and not is_array(data):
            raise OptionError(f"out is for dense arrays, and the data is a {data_type.__name__}")
        if is_tensor(data):
            return self._transform_tensor(data, options, read_options, inverse, out)
        if isinstance(data, Mapping):
            return self._transform_dict(data, options, read_options, inverse)
        if is_array(data) or is_sparse(data):
            return self._transform_array(data, options, read_options, inverse, out)
        return self._transform_table(data, options, read_options, inverse, rescale)

    def _get_row_transformer(self, inverse: bool, has_label: bool) -> RowTransformer:
        """Return the cached transformer for single rows, with or without their labels."""
        row_transformer = self._row_transformers.get((inverse, has_label))
        if row_transformer is None:
            features_only = not has_label and bool(self._model.features)
            transformer = self.get_transformer(TransformOptions(), inverse, features_only)
            row_transformer = RowTransformer(transformer)
            self._row_transformers[inverse, has_label] = row_transformer
        return row_transformer

    @cached_property
    def _stacked_dispatcher(self) -> TransformDispatcher:
        return TransformDispatcher(self._model.stack_columns())

    def _has_dtype(self, options: TransformOptions, inverse: bool) -> bool:
        """Return whether an option sets the type of the results. Otherwise a tensor's type does."""
        return bool(options.dtype or (self._model.options.dtype and not inverse))

    def _transform_tensor(
        self,
        tensor: Any,
        options: TransformOptions,
        read_options: ReadOptions,
        inverse: bool,
        out: Any,
    ) -> Any:
        """Transform a PyTorch tensor as an array, and return the result to the tensor's device."""
        from streamscale.transform import tensors

        array = tensors.convert_to_numpy(tensor)
        if out is not None:
            return self._transform_array(array, options, read_options, inverse, out)
        has_dtype = self._has_dtype(options, inverse)
        if not has_dtype:
            options = replace(options, dtype=tensors.select_dtype_option([tensor], inverse))
        result = self._transform_array(array, options, read_options, inverse, None)
        return tensors.convert_from_numpy(
            result, tensor, is_inverse=inverse, has_dtype_option=has_dtype
        )

    def _transform_dict(
        self,
        data: Mapping[Any, Any],
        options: TransformOptions,
        read_options: ReadOptions,
        inverse: bool,
    ) -> Any:
        """Transform a dict of columns, or a row that the row path declined."""
        from streamscale.transform.dicts import DictInput

        dict_input = DictInput(data, self.get_transformer(options, inverse))
        has_dtype = self._has_dtype(options, inverse)
        if dict_input.scaled_tensors and not has_dtype:
            from streamscale.transform.tensors import select_dtype_option

            dtype = select_dtype_option(dict_input.scaled_tensors, inverse)
            options = replace(options, dtype=dtype)
        with Workers(read_options) as workers:
            return dict_input.transform(self.get_transformer(options, inverse), workers, has_dtype)

    def _transform_array(
        self,
        data: Any,
        options: TransformOptions,
        read_options: ReadOptions,
        inverse: bool,
        out: Any,
    ) -> Any:
        """Transform a dense array or a sparse matrix."""
        from streamscale.transform import arrays

        selects_all_columns = options.columns is None and not options.exclude
        if self._model.column_set is not None and selects_all_columns:
            # After an error, the code below repeats the work to name the column in the message.
            with suppress(DataError, OptionError):
                stacked = self._stacked_dispatcher
                return stacked._transform_array(data, options, read_options, inverse, out)

        transformer = self.get_transformer(options, inverse, features_only=True)
        out_dtype = arrays.find_narrower_out_dtype(out, transformer)
        if out_dtype and not options.dtype:
            options = replace(options, dtype=out_dtype)  # so that results are rounded only once
            transformer = self.get_transformer(options, inverse, features_only=True)
        with Workers(read_options) as workers:
            if is_sparse(data):
                return arrays.transform_sparse(transformer, data, workers)
            return arrays.transform_array(transformer, data, workers, out)

    def _transform_table(
        self,
        data: Any,
        options: TransformOptions,
        read_options: ReadOptions,
        inverse: bool,
        rescale: bool,
    ) -> Any:
        """Transform a frame, a series, a lazy query, or a list of rows."""
        from streamscale.transform.frames import find_series_column, transform_frame

        if not options.columns:
            series_columns = find_series_column(data, self._model)
            if series_columns:
                options = replace(options, columns=series_columns)
        transformer = self.get_transformer(options, inverse)
        if is_instance(data, "polars", "LazyFrame"):
            from streamscale.transform.lazy import transform_lazy_frame

            return transform_lazy_frame(transformer, data, rescale=rescale)
        if isinstance(data, str | os.PathLike):
            raise UnsupportedError("for files, use transform_files or scan")
        with Workers(read_options) as workers:
            return transform_frame(transformer, data, workers, rescale=rescale)
