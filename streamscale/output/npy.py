"""Writing a transformed array as a .npy file, sequentially."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from streamscale.columnar.array_chunks import ArrayAdapter, ArrayChunk
from streamscale.model.array_types import Ints
from streamscale.options.fields import ALL_COLUMNS
from streamscale.serialization.footer_record import FooterRecord
from streamscale.serialization.provenance import NO_PROVENANCE
from streamscale.sources.arrays import ArraySource
from streamscale.sources.npy import NpyHeader, NpySource
from streamscale.sources.source import Source
from streamscale.storage.sinks import Sink
from streamscale.transform.arrays import ArrayTransformer
from streamscale.transform.transformer import Transformer
from streamscale.tuning import get_tuning


def write_npy(
    transformer: Transformer,
    source: Source,
    path_record: FooterRecord,
    sink: Sink,
    run_tasks: Callable[[Iterable[Callable[[], Any]]], Iterator[Any]],
) -> tuple[int, Ints]:
    """Transform the array of `source`, and write it to `sink`.

    `path_record` has the file's path in the output, and is stored in the header together with the
    provenance. `run_tasks` calls tasks, possibly in parallel, and yields their results in order.
    Return the row count, and each column's counts of out-of-range and non-finite values.
    """
    assert isinstance(source, ArraySource)
    array_transformer = ArrayTransformer(transformer, source.layout, source.array.dtype)
    array_transformer, array = array_transformer.with_indicators(source.array)
    array = replace(array, axis_order=_select_axis_order(array, array_transformer))
    header = _build_header(transformer, source, path_record, array)
    sink.write(header.to_bytes())

    def transform_chunk(chunk: ArrayChunk) -> tuple[NDArray[Any], Ints]:
        """Return the transformed values of `chunk` in file order, and their counts."""
        out = array.allocate_chunk(chunk, transformer.matrix_dtype)
        counts = array_transformer.transform_chunk(array, chunk, out)
        return out.transpose(array.axis_order), counts

    total_counts = transformer.allocate_counts()
    chunks = _iter_contiguous_chunks(array, array_transformer)
    for values, counts in run_tasks(partial(transform_chunk, chunk) for chunk in chunks):
        sink.write(values)
        total_counts += counts
    return math.prod(header.shape) // array_transformer.layout.width, total_counts


def _select_axis_order(array: ArrayAdapter, transformer: ArrayTransformer) -> tuple[int, ...]:
    """Return the output's axes from slowest to fastest: Fortran order if `array` has it, else C."""
    c_order = tuple(range(len(array.shape)))
    axis_order = array.axis_order if array.axis_order == c_order[::-1] else c_order
    # With the features on the slowest axis, one chunk of complete rows would be the whole array.
    if transformer.requires_complete_rows and axis_order[0] == transformer.layout.axis:
        return axis_order[::-1]
    return axis_order


def _build_header(
    transformer: Transformer,
    source: ArraySource,
    path_record: FooterRecord,
    array: ArrayAdapter,
) -> NpyHeader:
    """Return the output's header, whose provenance adds `transformer` to that of `source`."""
    shape = array.shape
    provenance = NO_PROVENANCE
    if isinstance(source, NpySource):
        provenance = source.header.footer_record.provenance
        if shape == (1,):  # a file may have no axis, unlike an adapter
            shape = source.header.shape
    if transformer.is_inverse:
        provenance = provenance.record_inverse([ALL_COLUMNS])
    else:
        provenance = provenance.record_transform([ALL_COLUMNS], transformer.identity)
    is_fortran_order = array.axis_order[0] != 0
    footer_record = replace(path_record, provenance=provenance)
    return NpyHeader(shape, transformer.matrix_dtype, is_fortran_order, footer_record)


def _iter_contiguous_chunks(
    array: ArrayAdapter, transformer: ArrayTransformer
) -> Iterator[ArrayChunk]:
    """Return chunks of `array` that are consecutive ranges of a file with its `axis_order`."""
    axis_order = array.axis_order
    feature_axis = transformer.layout.axis
    inner_axes = axis_order[1:]
    if math.prod(array.shape[axis] for axis in inner_axes) <= get_tuning().max_npy_row_values:
        is_single_row = transformer.requires_complete_rows and axis_order == (feature_axis,)
        unsplit_axes = axis_order if is_single_row else inner_axes
        return array.iter_chunks(array.full_chunk, feature_axis, unsplit_axes)

    # One index of the slowest axis is too large for a chunk, so the inner axes are split too,
    # regardless of how the source is chunked.
    unsplit_axes = ()
    if transformer.requires_complete_rows and feature_axis is not None:
        unsplit_axes = axis_order[axis_order.index(feature_axis) :]
    unchunked_array = replace(array, chunk_shape=(1,) * len(axis_order))
    return unchunked_array.iter_chunks(array.full_chunk, feature_axis, unsplit_axes)
