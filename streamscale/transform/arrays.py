"""Transforming dense arrays of any rank, in memory or not, and sparse matrices, chunk by chunk."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamscale.columnar.aliasing import may_share_storage
from streamscale.columnar.array_chunks import ArrayAdapter, ArrayChunk, get_numeric_dtype, is_array
from streamscale.columnar.dimensions import is_data_array, wrap_result
from streamscale.columnar.matrices import iter_tiles, write_tile
from streamscale.errors import DataError, OptionError
from streamscale.execution.workers import Workers, report_progress
from streamscale.kernels.blocks import Blocks
from streamscale.messages import format_names
from streamscale.model.array_types import Ints
from streamscale.model.plan import is_integer_dtype
from streamscale.sources.arrays import FeatureLayout, drop_indicators, find_feature_axis
from streamscale.sources.sparse import CompressedMatrix
from streamscale.transform.affine import AffineTransform
from streamscale.transform.array_indicators import (
    append_indicators,
    append_sparse_indicators,
    list_indicator_features,
)
from streamscale.transform.transformer import Transformer

_MAX_SERIAL_COLUMN_ROWS = 1 << 15  # for shorter columns, threads cost more than they save
_MAX_COLUMN_TASK_ROWS = 1 << 21
# A chunk that is aligned with both the input and the output may be this many times as large as
# the largest of their own chunks and `_BASE_CHUNK_VALUES`.
_MAX_ALIGNED_CHUNK_FACTOR = 4
_BASE_CHUNK_VALUES = 1 << 20


class ArrayTransformer:
    """Applies `transformer` to arrays of `dtype` whose feature axis holds the columns of `layout`.

    A "feature index" is an index along that axis.
    """

    def __init__(self, transformer: Transformer, layout: FeatureLayout, dtype: np.dtype) -> None:
        if transformer.rules.by:
            raise OptionError(
                "groups need their key columns, which an array lacks; pass a frame or a dict with "
                f"{format_names(transformer.rules.by)}, or use the module of to_torch"
            )
        plans = transformer.plans
        self.transformer = transformer.with_input_dtypes(repeat(get_numeric_dtype(dtype).name))
        self.layout = layout
        self.column_indices, self.stat_indices = layout.map_axis_to_plans(plans)
        """For each feature index: its index in `plans` (or -1), and its position in that column."""
        self.requires_complete_rows = any(plan.norm_group for plan in plans)

        widths = np.array([plan.width for plan in plans])
        column_starts = np.cumsum(widths) - widths
        self._parameter_indices = column_starts[self.column_indices] + self.stat_indices
        self._rounds_to_integer = np.zeros(0, bool)
        if transformer.is_inverse and any(map(is_integer_dtype, set(transformer.output_dtypes))):
            self._rounds_to_integer = np.array(
                [is_integer_dtype(plan.output_dtype) and not plan.keeps_dtype for plan in plans]
            )

    def with_indicators(self, array: ArrayAdapter) -> tuple[ArrayTransformer, ArrayAdapter]:
        """Return a transformer and a view of `array` whose results end with any indicators."""
        if not self.transformer.indicators:
            return self, array
        array, layout = append_indicators(self.transformer, array, self.layout)
        return ArrayTransformer(self.transformer, layout, array.dtype), array

    def iter_chunks(self, array: ArrayAdapter) -> Iterable[ArrayChunk]:
        """Divide `array` into chunks that can be transformed independently."""
        axis = self.layout.axis
        unsplit_axes = [axis] if self.requires_complete_rows and axis is not None else []
        return array.iter_chunks(array.full_chunk, axis, unsplit_axes)

    def transform_chunk(self, array: ArrayAdapter, chunk: ArrayChunk, out: NDArray[Any]) -> Ints:
        """Transform `chunk` of `array` into `out`, which has the chunk's shape.

        Return the counts of out-of-range values, as `Transformer.allocate_counts` lays them out.
        """
        if not out.transpose(array.axis_order).flags.c_contiguous:
            buffer = array.allocate_chunk(chunk, out.dtype)
            counts = self.transform_chunk(array, chunk, buffer)
            out[:] = buffer
            return counts

        feature_indices = np.arange(self.layout.width)[self.layout.get_feature_slice(chunk)]
        values = array.reshape_to_3d(array.read(chunk), self.layout.axis)
        results = array.reshape_to_3d(out, self.layout.axis)
        counts = self.transformer.allocate_counts()
        is_selected = self.column_indices[feature_indices] >= 0
        if is_selected.all():
            self.transform_3d(values, feature_indices, results, counts)
        else:
            results[:, ~is_selected] = _cast_losslessly(values[:, ~is_selected], out.dtype)
            selected_values = values.compress(is_selected, axis=1)
            if selected_values.size:
                buffer = np.empty_like(selected_values, out.dtype)
                self.transform_3d(selected_values, feature_indices[is_selected], buffer, counts)
                results[:, is_selected] = buffer
        report_progress(values.nbytes)
        return counts

    def transform_3d(
        self, values: NDArray[Any], feature_indices: Ints, out: NDArray[Any], counts: Ints
    ) -> None:
        """Transform `values` into `out`, and add the out-of-range values to `counts`.

        Both have the axes (outer, feature, inner), with `feature_indices` along the second.
        """
        column_indices = self.column_indices[feature_indices]
        affine = self.select_affine(feature_indices, out.dtype)
        affine_counts = None if affine is None else affine.transform_dense(values, out)
        if affine_counts is not None:
            if affine_counts.any():
                np.add.at(counts[:, :2], column_indices, affine_counts.T)
            return
        stat_indices = self.stat_indices[feature_indices]
        for tile_index, blocks in iter_tiles(values, column_indices, stat_indices):
            self.transform_blocks(blocks, counts, out.dtype)
            write_tile(blocks, out[tile_index])

    def transform_blocks(self, blocks: Blocks, counts: Ints, dtype: np.dtype) -> None:
        """Transform `blocks` in place, to numbers that `dtype` can represent."""
        self.transformer.transform_blocks(blocks, counts)
        if self._rounds_to_integer.any():
            runs = blocks.runs
            run_lengths = runs["stop"] - runs["start"]
            is_rounded = np.repeat(self._rounds_to_integer[runs["column"]], run_lengths)
            np.rint(blocks.values, out=blocks.values, where=is_rounded)
        if dtype.kind != "f":
            _cast_losslessly(blocks.values, dtype)

    def select_affine(self, feature_indices: Ints, dtype: np.dtype) -> AffineTransform | None:
        """Return the affine fast path for `feature_indices`, if there is one that gives `dtype`."""
        affine = self.transformer.affine
        if affine is None:
            return None
        return affine.select_features(self._parameter_indices[feature_indices], dtype)


def _cast_losslessly(values: NDArray[Any], dtype: np.dtype) -> NDArray[Any]:
    """Return `values` as `dtype`, or raise DataError if that changes one of them."""
    with np.errstate(all="ignore"):
        cast_values = values.astype(dtype)
    if not np.array_equal(cast_values.astype(values.dtype), values, equal_nan=True):
        raise DataError(f"a value does not fit {dtype}; omit dtype to get floats that hold it")
    return cast_values


def get_array_transformer(
    transformer: Transformer, shape: Sequence[int], dtype: np.dtype, axis: int | None = None
) -> ArrayTransformer:
    """Return an `ArrayTransformer` for arrays that hold exactly the columns of `transformer`.

    `axis` is the feature axis, by default that of the fit. The result is cached, since a training
    loop passes many similar arrays.
    """
    if axis is None:
        axis = transformer.axis
    cache: dict[object, ArrayTransformer] = transformer.array_transformer_cache
    key = (len(shape), axis, shape[axis % len(shape)], dtype)
    if key not in cache:
        layout = FeatureLayout.from_shape(shape, axis, transformer.plans)
        cache[key] = ArrayTransformer(transformer, layout, dtype)
    return cache[key]


def find_narrower_out_dtype(out: Any, transformer: Transformer) -> str | None:
    """Return the dtype of `out`, if it is a narrower float than the results of `transformer`."""
    dtype = getattr(out, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.kind != "f":
        return None
    return dtype.name if dtype.itemsize < transformer.matrix_dtype.itemsize else None


def transform_array(transformer: Transformer, data: Any, workers: Workers, out: Any = None) -> Any:
    """Transform the dense array `data` into `out`, and return that.

    Without `out`, return a new NumPy array or `DataArray` with the memory order of `data`.
    """
    array = ArrayAdapter.from_array(data)
    axis = find_feature_axis(data, transformer.axis, transformer.plans)
    input_shape = array.shape
    if transformer.is_inverse and transformer.indicator_width:
        feature_count = sum(plan.width for plan in transformer.plans)
        array = drop_indicators(array, axis, feature_count, transformer.indicator_width)
    array_transformer = get_array_transformer(transformer, array.shape, array.dtype, axis)
    array_transformer, array = array_transformer.with_indicators(array)
    shape = tuple(data.shape) if array.shape == input_shape else array.shape
    if out is not None:
        _validate_out(data, out, shape, transformer.matrix_dtype)
        _transform_into(array_transformer, array, ArrayAdapter.from_array(out), workers)
        return out
    result = array.allocate_chunk(array.full_chunk, transformer.matrix_dtype)
    _transform_into(array_transformer, array, ArrayAdapter.from_array(result), workers)
    result = result.reshape(shape)
    if not is_data_array(data):
        return result
    layout = array_transformer.layout
    indicator_features, _ = list_indicator_features(transformer, layout)
    return wrap_result(result, data, indicator_features)


def _transform_into(
    transformer: ArrayTransformer, array: ArrayAdapter, target: ArrayAdapter, workers: Workers
) -> None:
    """Transform `array` into `target`: directly if that is addressable memory, else by buffers."""
    out = target.data
    if type(out) in (np.ndarray, np.memmap) and out.flags.aligned:
        chunks = transformer.iter_chunks(array)
        tasks = (partial(transformer.transform_chunk, array, chunk, out[chunk]) for chunk in chunks)
        run_tasks(tasks, workers)
    else:
        _transform_through_buffers(transformer, array, target, workers)


def _transform_through_buffers(
    transformer: ArrayTransformer, array: ArrayAdapter, target: ArrayAdapter, workers: Workers
) -> None:
    """Transform chunks in parallel, but write them in one thread: two may share a stored chunk."""

    def transform_to_buffer(chunk: ArrayChunk) -> tuple[ArrayChunk, NDArray[Any]]:
        buffer = array.allocate_chunk(chunk, transformer.transformer.matrix_dtype)
        transformer.transform_chunk(array, chunk, buffer)
        return chunk, buffer

    chunk_shape = _select_chunk_shape(array, target.write_chunk_shape)
    chunks = transformer.iter_chunks(replace(array, chunk_shape=chunk_shape))
    tasks = (partial(transform_to_buffer, chunk) for chunk in chunks)
    with workers.start_phase():
        for chunk, buffer in workers.run_subtasks(tasks):
            target.write(chunk, buffer)


def _select_chunk_shape(array: ArrayAdapter, write_shape: Sequence[int]) -> tuple[int, ...]:
    """Return a shape that covers complete chunks of both `array` and the output.

    If that is too large, return `write_shape`, the output's chunk shape: writing a chunk twice
    costs more than reading one twice.
    """
    multiples = map(math.lcm, array.chunk_shape, write_shape)
    aligned_shape = tuple(map(min, multiples, array.shape))
    base_size = max(math.prod(array.chunk_shape), math.prod(write_shape), _BASE_CHUNK_VALUES)
    if 0 < math.prod(aligned_shape) <= _MAX_ALIGNED_CHUNK_FACTOR * base_size:
        return aligned_shape
    return tuple(write_shape)


def _validate_out(data: Any, out: Any, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Raise OptionError unless `out` can receive results of `shape` and `dtype` for `data`."""
    if not is_array(out) or not hasattr(out, "__setitem__"):
        raise OptionError(f"out must be an array, such as a memmap, not a {type(out).__name__}")
    if tuple(out.shape) != shape:
        raise OptionError(f"out has the shape {tuple(out.shape)}, and the result {shape}")
    if is_data_array(data) and is_data_array(out) and out.dims != data.dims:
        raise OptionError(f"out has the dimensions {out.dims}, and the data {data.dims}")
    if not isinstance(out.dtype, np.dtype):
        raise OptionError(f"out must have a NumPy dtype, not {out.dtype}")
    if out.dtype != dtype and not (out.dtype.kind == "f" and np.can_cast(dtype, out.dtype)):
        raise OptionError(f"out has dtype {out.dtype}, which would lose digits of {dtype} results")
    is_readonly_ndarray = isinstance(out, np.ndarray) and not out.flags.writeable
    if is_readonly_ndarray or getattr(out, "read_only", False):
        raise OptionError("out is read-only; open it for writing")
    if may_share_storage(data, out):
        raise OptionError(
            "out overlaps the data, which an error during the transform would corrupt; pass "
            "another array"
        )


def transform_columns(
    transformer: Transformer, arrays: Sequence[NDArray[Any]], workers: Workers
) -> list[Any]:
    """Transform `arrays`, which holds a 1-D array for each column of `transformer`."""
    row_count = len(arrays[0])
    results = [
        np.empty(len(array), dtype)
        for array, dtype in zip(arrays, transformer.output_dtypes, strict=True)
    ]
    transformer_by_dtype = {
        dtype: get_array_transformer(transformer, [len(arrays)], dtype)
        for dtype in {array.dtype for array in arrays}
    }

    def transform_rows(column_index: int, rows: slice) -> None:
        values = arrays[column_index][None, None, rows]
        out = results[column_index][None, None, rows]
        counts = transformer.allocate_counts()
        array_transformer = transformer_by_dtype[values.dtype]
        array_transformer.transform_3d(values, np.array([column_index]), out, counts)

    tasks = (
        partial(transform_rows, column_index, slice(start, start + _MAX_COLUMN_TASK_ROWS))
        for column_index in range(len(arrays))
        for start in range(0, row_count, _MAX_COLUMN_TASK_ROWS)
    )
    run_tasks(tasks, workers, parallel=row_count > _MAX_SERIAL_COLUMN_ROWS)
    return results


def run_tasks(
    tasks: Iterable[Callable[[], object]], workers: Workers, *, parallel: bool = True
) -> None:
    """Call each of `tasks` for its side effects, on the threads of `workers` if `parallel`."""
    with workers.start_phase():
        if parallel:
            for _ in workers.run_subtasks(tasks):
                pass
        else:
            for task in tasks:
                task()


def transform_sparse(transformer: Transformer, data: Any, workers: Workers) -> Any:
    """Transform the SciPy matrix `data`. The result has the same class, and shares no memory."""
    if transformer.matrix_dtype == np.float16:
        raise OptionError("SciPy has no sparse matrices of float16; give dtype='float32'")
    if transformer.indicator_width:
        data = _prepare_sparse_indicators(transformer, data)
    array_transformer = get_array_transformer(transformer, data.shape, data.dtype)
    array_transformer.transformer.validate_preserves_zero()
    layout = array_transformer.layout
    compressed = CompressedMatrix.from_sparse(data, layout)
    if array_transformer.requires_complete_rows:
        compressed = compressed.csr
    result = _transform_compressed(array_transformer, compressed, workers)
    if transformer.indicators:
        transformer = array_transformer.transformer
        result = append_sparse_indicators(transformer, layout, compressed.matrix, result)
        return result.asformat(data.format)
    if layout.axis == 0 and data.ndim == 2:
        result = result.T
    return result.reshape(data.shape).asformat(data.format)


def _prepare_sparse_indicators(transformer: Transformer, data: Any) -> Any:
    """Return the matrix `data` without the indicators that the input of an inverse may have."""
    feature_count = sum(plan.width for plan in transformer.plans)
    if data.ndim != 2 or transformer.axis not in (-1, 1):
        raise OptionError("fill(indicator=True) needs a sparse matrix with a column per feature")
    if transformer.is_inverse and data.shape[1] == feature_count + transformer.indicator_width:
        return data.tocsc()[:, :feature_count].asformat(data.format)
    return data


def _transform_compressed(
    array_transformer: ArrayTransformer, compressed: CompressedMatrix, workers: Workers
) -> Any:
    """Return a copy of the CSR or CSC matrix in `compressed`, with its entries transformed."""
    transformer = array_transformer.transformer
    matrix = compressed.matrix
    values = np.empty(matrix.nnz, transformer.matrix_dtype)
    indices = np.empty(matrix.nnz, matrix.indices.dtype)
    affine = None
    if compressed.is_csr:
        feature_indices = np.arange(array_transformer.layout.width)
        affine = array_transformer.select_affine(feature_indices, values.dtype)

    def transform_band(band: range) -> None:
        """Transform the entries in `band`, a range of rows (CSR) or of columns (CSC)."""
        entries = compressed.get_entry_slice(band)
        indices[entries] = matrix.indices[entries]
        out = values[entries]
        if affine is not None and affine.transform_sparse(*compressed.get_entries(band), out):
            return
        blocks, entry_indices = compressed.build_blocks(
            band,
            array_transformer.column_indices,
            array_transformer.stat_indices,
            with_entry_indices=True,
            with_rows=array_transformer.requires_complete_rows,
        )
        array_transformer.transform_blocks(blocks, transformer.allocate_counts(), values.dtype)
        out[entry_indices] = blocks.values

    run_tasks((partial(transform_band, band) for band in compressed.list_bands()), workers)
    result = type(matrix)((values, indices, matrix.indptr.copy()), matrix.shape)
    result.has_canonical_format = True
    return result
