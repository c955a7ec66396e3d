"""Batches of multidimensional samples, such as images or windows, which keep their shape."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamscale.columnar.array_chunks import ArrayAdapter
from streamscale.columnar.lists import get_list_items
from streamscale.columnar.numbers import view_as_numpy, wrap_as_arrow
from streamscale.columnar.row_selection import RowRules
from streamscale.columnar.schema import Schema
from streamscale.dataloader.arrays import Array
from streamscale.dataloader.chunks import Chunk
from streamscale.dataloader.indicators import validate_indicators_are_stored
from streamscale.dataloader.splits import BatchColumns, LoaderSplit
from streamscale.errors import DataError, OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Ints
from streamscale.options.batch import BatchOptions
from streamscale.sources.arrays import ArraySource
from streamscale.sources.dataset import Dataset
from streamscale.sources.source import Source
from streamscale.transform.arrays import ArrayTransformer, get_array_transformer
from streamscale.transform.provenance import is_scaled_by_transformer, validate_provenance
from streamscale.transform.transformer import Transformer

_SAMPLE_COLUMN = "sample"


def has_samples(dataset: Dataset) -> bool:
    """Return whether every source is an array of samples with more axes than a row of features."""
    for source in dataset.sources:
        if not isinstance(source, ArraySource) or source.layout.axis == 0:
            return False
        tabular_axis_count = 1 if source.layout.axis is None else 2
        if len(source.array.shape) <= tabular_axis_count:
            return False
    return True


@fast_dataclass(frozen=False, kw_only=True)
class _FlattenedSampleSource(Source):
    """Presents an array as a table with one list column, which has a flattened sample per row."""

    array_source: ArraySource

    @classmethod
    def from_source(cls, source: Source) -> _FlattenedSampleSource:
        assert isinstance(source, ArraySource)
        sample_size = math.prod(source.array.shape[1:])
        list_type = pa.list_(pa.from_numpy_dtype(source.array.dtype), sample_size)
        schema = Schema.from_arrow(pa.schema([(_SAMPLE_COLUMN, list_type)]))
        return cls(label=source.label, schema=schema, location=source.location, array_source=source)

    @property
    def row_count(self) -> int:
        return self.array_source.array.shape[0]

    def iter_batches(
        self, names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        array = self.array_source.array
        sample_size = math.prod(array.shape[1:])
        sample_axes = range(1, len(array.shape))
        for chunk in array.iter_chunks(array.full_chunk, None, sample_axes):
            values = wrap_as_arrow(array.read(chunk).astype(array.dtype, copy=False).ravel())
            samples = pa.FixedSizeListArray.from_arrays(values, sample_size)
            yield pa.record_batch({_SAMPLE_COLUMN: samples})


class SampleLayout:
    """The counterpart of `BatchLayout` for a dataset for which `has_samples` is true.

    Samples are read from `flattened_dataset` and shuffled as rows, and reshaped in `to_batch`.
    """

    has_labels = False

    def __init__(self, transformer: Transformer, dataset: Dataset, options: BatchOptions) -> None:
        if options.label or options.extra or options.series or options.where is not None:
            raise OptionError(
                "label, extra, series and where are for tables and matrices, not for samples"
            )
        sources = [_FlattenedSampleSource.from_source(source) for source in dataset.sources]
        if len({source.array_source.array.shape[1:] for source in sources}) > 1:
            raise DataError("the files' samples differ in shape, so they do not fit one batch")
        validate_provenance(
            transformer, dataset.sources, rescale=options.rescale, allow_scaled=True
        )
        transformer.validate_dataset(dataset)
        self._transformer = transformer
        self._rescale = options.rescale
        if transformer.indicators and not options.rescale:
            validate_indicators_are_stored(transformer, dataset.sources)

        first_source = sources[0].array_source
        self._feature_axis = first_source.layout.axis
        # Positions along the feature axis that the transformer does not select have index -1.
        plan_indices, _ = first_source.layout.map_axis_to_plans(transformer.plans)
        unselected_count = np.count_nonzero(plan_indices < 0)
        self._feature_indices = np.argsort(plan_indices, kind="stable")[unselected_count:]
        self._input_shape = first_source.array.shape[1:]
        _, no_samples = self._prepare_samples(np.empty((0, *self._input_shape)))
        self._output_shape = no_samples.shape[1:]
        self.flattened_dataset = replace(dataset, sources=[*sources])
        self.columns = BatchColumns([_SAMPLE_COLUMN], math.prod(self._input_shape), [], RowRules())

    def build_chunk(self, split: LoaderSplit, row_indices: Ints, allows_packing: bool) -> Chunk:
        """Return the scaled samples `row_indices` of `split`, each flattened to a matrix row."""
        source = split.source
        assert isinstance(source, _FlattenedSampleSource)
        sample_column = split.read_record_batch(with_features=True).column(0)
        samples = view_as_numpy(get_list_items(sample_column)).reshape(-1, *self._input_shape)
        array_transformer, array = self._prepare_samples(samples[row_indices])
        output_dtype = self._transformer.matrix_dtype
        if not self._rescale and self._is_already_scaled(source.array_source):
            output = array.data.astype(output_dtype)
        else:
            output = np.empty(array.shape, output_dtype)
            with source.add_label_to_errors():
                array_transformer.transform_chunk(array, array.full_chunk, output)
        return (output.reshape(len(row_indices), -1),)

    def to_batch(self, chunk: Chunk) -> Any:
        """Return `X`, or for windows with a horizon `(X, y)`, with the samples in their shape."""
        arrays = tuple(array.reshape(*array.shape[:-1], *self._output_shape) for array in chunk)
        return arrays if len(arrays) > 1 else arrays[0]

    def _prepare_samples(self, samples: Array) -> tuple[ArrayTransformer, ArrayAdapter]:
        """Return a transformer, and its columns of `samples` in its order, with any indicators."""
        if self._feature_axis is not None:
            samples = samples.take(self._feature_indices, self._feature_axis)
        array = ArrayAdapter.from_array(samples)
        array_transformer = get_array_transformer(
            self._transformer, array.shape, array.dtype, self._feature_axis
        )
        return array_transformer.with_indicators(array)

    def _is_already_scaled(self, source: Source) -> bool:
        return is_scaled_by_transformer(self._transformer, source, self._transformer.names[0])
