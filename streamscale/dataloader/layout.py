"""The contents of a batch of tabular data: features, then labels, then extra columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamscale.columnar.row_selection import RowRules, take_rows
from streamscale.dataloader.arrays import Array
from streamscale.dataloader.chunks import Chunk
from streamscale.dataloader.raw_columns import RawColumn
from streamscale.dataloader.scaled_columns import ScaledColumns
from streamscale.dataloader.splits import BatchColumns, LoaderSplit, PageSplit
from streamscale.errors import OptionError
from streamscale.model.array_types import Ints
from streamscale.model.model import Model
from streamscale.options.batch import BatchOptions
from streamscale.options.transform import TransformOptions
from streamscale.sources.dataset import Dataset
from streamscale.sources.filters import bind_where, list_exempt_columns
from streamscale.sources.source import Source
from streamscale.transform.transformer import Transformer


def create_feature_transformer(
    model: Model, options: TransformOptions, label_names: Sequence[str], *, has_windows: bool
) -> Transformer:
    """Return a transformer for the selected columns except labels, which would leak the target.

    A label of the fit stays a feature if it is in `options.columns` and not in `label_names`.
    With windows the target is in later rows, so every label that is scaled stays a feature.
    """
    selected_names = [
        column.name for column in model.select_columns(options.columns, options.exclude)
    ]
    target_names = set(model.options.label) - set(options.columns or ())
    if has_windows:
        target_names -= _list_scaled_names(model)
    else:
        target_names.update(label_names)
    excluded_names = [name for name in selected_names if name in target_names]
    if len(excluded_names) == len(selected_names):
        raise OptionError("the label is the only scaled column, so there are no features")
    return Transformer(model, replace(options, exclude=(*options.exclude, *excluded_names)))


class BatchLayout:
    """Builds chunks and batches from a table. `dtype` is the output type of scaled labels."""

    def __init__(
        self,
        model: Model,
        feature_transformer: Transformer,
        dataset: Dataset,
        options: BatchOptions,
        dtype: str | None,
    ) -> None:
        self._features = ScaledColumns(
            feature_transformer, dataset, rescale=options.rescale, with_indicators=True
        )
        exempt_columns = list_exempt_columns(dataset, model, rescale=options.rescale)
        self._labels = _LabelColumns(model, dataset, options, dtype, exempt_columns)
        self._extra_columns = [
            RawColumn(dataset, name, "extra", exempt_columns) for name in options.extra
        ]
        rules = RowRules(where=bind_where(options.where, dataset, exempt_columns))
        typed_names = [*feature_transformer.rules.by, *self._labels.names, *options.extra]
        feature_width = sum(self._features.widths)
        if indicators := self._features.indicators:
            typed_names += indicators.stored_names
            feature_width += indicators.width
        self.columns = BatchColumns(
            feature_names=feature_transformer.names,
            feature_width=feature_width,
            typed_names=list(dict.fromkeys(typed_names)),
            rules=rules,
        )

    @property
    def has_labels(self) -> bool:
        return bool(self._labels.names)

    def build_chunk(self, split: LoaderSplit, row_indices: Ints, allows_packing: bool) -> Chunk:
        """Read and scale the rows `row_indices` of `split`.

        If `allows_packing` is true, the features may be returned as a `PackedMatrix`.
        """
        source = split.source
        with source.add_label_to_errors():
            features = None
            if isinstance(split, PageSplit):
                features = self._features.transform_pages(split, row_indices, allows_packing)
            batch = split.read_record_batch(with_features=features is None)
            if len(row_indices) < len(batch):
                columns = [take_rows(column, row_indices) for column in batch.columns]
                batch = pa.RecordBatch.from_arrays(columns, batch.schema.names)
            if features is None:
                features = self._features.transform_batch(source, batch)
            arrays = [features]
            if self._labels.names:
                arrays.append(self._labels.read_array(source, batch))
            arrays += [column.read_array(source, batch) for column in self._extra_columns]
            return tuple(arrays)

    def to_batch(self, chunk: Chunk) -> Any:
        """Return what the user receives: `X`, or a tuple of `X`, any `y` and a dict of extras."""
        if not self._extra_columns:
            return chunk if len(chunk) > 1 else chunk[0]
        extra_names = [column.name for column in self._extra_columns]
        first_extra_index = len(chunk) - len(extra_names)
        extras = dict(zip(extra_names, chunk[first_extra_index:], strict=True))
        return *chunk[:first_extra_index], extras


class _LabelColumns:
    """Reads the labels of a batch into one array, scaling those that should be."""

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        options: BatchOptions,
        dtype: str | None,
        exempt_columns: set[str],
    ) -> None:
        label = _get_default_label(model, dataset) if options.label is None else options.label
        self._is_vector = isinstance(label, str) and options.window is None
        self.names = (label,) if isinstance(label, str) else label
        scaled_names = _select_scaled_labels(model, self.names, options)
        self._raw_columns = [
            RawColumn(dataset, name, "label", exempt_columns)
            for name in self.names
            if name not in scaled_names
        ]
        width_by_name = {column.name: column.width for column in self._raw_columns}
        self._scaled_columns = None
        if scaled_names:
            transformer = Transformer(model, TransformOptions(scaled_names, dtype=dtype))
            self._scaled_columns = ScaledColumns(transformer, dataset, rescale=options.rescale)
            width_by_name.update(zip(scaled_names, self._scaled_columns.widths, strict=True))
        # The raw columns are read before the scaled ones. This restores the order of `names`.
        label_indices = [self.names.index(name) for name in width_by_name]
        label_index_by_column = np.repeat(label_indices, list(width_by_name.values()))
        self._column_order = np.argsort(label_index_by_column, kind="stable")

    def read_array(self, source: Source, batch: pa.RecordBatch) -> Array:
        """Return a vector for one scalar label that was passed as a string, else a matrix.

        Windows always take a matrix.
        """
        matrices = [column.read_matrix(source, batch) for column in self._raw_columns]
        if self._scaled_columns is not None:
            matrices.append(self._scaled_columns.transform_batch(source, batch))
        if len(matrices) == 1:
            matrix = matrices[0]
        else:
            matrix = np.concatenate(matrices, axis=1).take(self._column_order, axis=1)
        if self._is_vector and matrix.shape[1] == 1:
            return matrix[:, 0]
        return matrix


def _get_default_label(model: Model, dataset: Dataset) -> str | tuple[str, ...]:
    """Return the label of the fit, or no label if `dataset` has none of its columns."""
    fitted_labels = model.options.label
    column_names = set(dataset.partition_keys)
    for source in dataset.schema_representatives:
        column_names.update(source.schema.fields)
    if column_names.isdisjoint(fitted_labels):
        return ()
    return fitted_labels[0] if len(fitted_labels) == 1 else fitted_labels


def _list_scaled_names(model: Model) -> set[str]:
    return {column.name for column in model.columns if not column.plan.keeps_dtype}


def _select_scaled_labels(
    model: Model, label_names: Sequence[str], options: BatchOptions
) -> tuple[str, ...]:
    """Return the labels to scale: by default those of the fit, or with windows any."""
    scaled_names = _list_scaled_names(model)
    if options.scale_label is None:
        if options.window is None:
            scaled_names.intersection_update(model.options.label)
    elif not options.scale_label:
        return ()
    elif not label_names:
        raise OptionError("scale_label=True requires a label; pass label= as well")
    else:
        fitted_names = {column.name for column in model.columns}
        for name in label_names:
            if name not in fitted_names:
                raise OptionError(f"the scaler does not scale {name!r}; omit scale_label")
    return tuple(name for name in label_names if name in scaled_names)
