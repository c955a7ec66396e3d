"""A dense array of any rank as a source. Its columns lie along one axis, the feature axis."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamscale.columnar.aliasing import list_backing_files
from streamscale.columnar.array_chunks import ArrayAdapter, ArrayChunk
from streamscale.columnar.dimensions import find_axis
from streamscale.columnar.matrices import is_float_matrix, iter_tiles
from streamscale.columnar.numbers import wrap_as_arrow
from streamscale.columnar.row_selection import GroupIdResolver
from streamscale.columnar.schema import Schema
from streamscale.errors import DataError, OptionError
from streamscale.execution.workers import report_progress
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.blocks import Blocks, InterleavedBlocks
from streamscale.model.array_types import Ints
from streamscale.model.plan import RAGGED, SCALAR, Plan
from streamscale.sources.column_request import ColumnRequest
from streamscale.sources.memory import IN_MEMORY_LABEL, MIN_SPLIT_ROWS
from streamscale.sources.source import Scan, Source, Split
from streamscale.storage.location import Location

_MAX_WIDE_SPLIT_BYTES = 256 << 20  # limits the size that `MIN_SPLIT_ROWS` implies


@fast_dataclass
class FeatureLayout:
    """The mapping between named columns and indices along an array's feature axis."""

    axis: int | None
    """The non-negative feature axis, or None if all values belong to one column."""
    width: int
    """The length of that axis."""
    start_by_name: Mapping[str, int]
    """The first index of each column."""
    vector_widths: Mapping[str, int]
    """The number of indices of each vector column. Every other column has one."""

    @classmethod
    def from_shape(
        cls, shape: Sequence[int], axis: int, plans: Sequence[Plan] | None
    ) -> FeatureLayout:
        """Return the layout of an array that holds exactly the columns of `plans` along `axis`.

        Without `plans`, each index is a column, named "0", "1" and so on.
        """
        if plans:
            return cls._from_plans(shape, axis, plans)
        feature_axis = _normalize_axis(axis, shape)
        if len(shape) == 1:
            return cls(None, 1, {"0": 0}, {})
        width = shape[feature_axis]
        return cls(feature_axis, width, {str(index): index for index in range(width)}, {})

    @classmethod
    def _from_plans(cls, shape: Sequence[int], axis: int, plans: Sequence[Plan]) -> FeatureLayout:
        start_by_name = {}
        width = 0
        for plan in plans:
            if plan.shape == RAGGED:
                raise OptionError(
                    f"{plan.name!r} is a column of lists, which an array cannot hold; pass a frame"
                )
            start_by_name[plan.name] = width
            width += plan.width
        vector_widths = {plan.name: plan.width for plan in plans if plan.shape != SCALAR}
        if width == 1:
            return cls(None, 1, start_by_name, vector_widths)

        feature_axis = _normalize_axis(axis, shape) if len(shape) > 1 else 0
        if shape[feature_axis] != width:
            actual_columns = f"{shape[feature_axis]} columns"
            if len(shape) > 2 or axis != -1:
                actual_columns += f" along axis {axis} of {tuple(shape)}"
            raise DataError(
                f"the array has {actual_columns}, and the scaler {width}; an array must hold "
                "exactly scaler.columns, in that order"
            )
        return cls(feature_axis, width, start_by_name, vector_widths)

    def build_schema(self, dtype: np.dtype) -> Schema:
        """Return the schema of an array of `dtype`, in which vectors are fixed-size lists."""
        value_type = pa.from_numpy_dtype(dtype)
        column_types = dict.fromkeys(self.start_by_name, value_type)
        for name, width in self.vector_widths.items():
            column_types[name] = pa.list_(value_type, width)
        return Schema.from_arrow(pa.schema(column_types))

    def map_axis_to_plans(self, plans: Sequence[Plan]) -> tuple[Ints, Ints]:
        """Return two arrays along the feature axis: the index into `plans`, and the position.

        The index is -1 for a feature that has no plan. The position is that within a vector.
        """
        starts = np.array([self.start_by_name.get(plan.name, -1) for plan in plans])
        widths = np.where(starts >= 0, [plan.width for plan in plans], 0)
        plan_indices = np.repeat(np.arange(len(plans)), widths)
        positions = np.arange(len(plan_indices)) - (np.cumsum(widths) - widths)[plan_indices]
        feature_indices = starts[plan_indices] + positions

        plan_index_by_feature = np.full(self.width, -1)
        plan_index_by_feature[feature_indices] = plan_indices
        position_by_feature = np.zeros(self.width, np.int64)
        position_by_feature[feature_indices] = positions
        return plan_index_by_feature, position_by_feature

    def get_feature_slice(self, chunk: ArrayChunk) -> slice:
        """Return the features that `chunk` covers."""
        return slice(0, 1) if self.axis is None else chunk[self.axis]

    def build_batch(self, matrix: NDArray[Any], names: Sequence[str] | None) -> pa.RecordBatch:
        """Convert the columns `names`, or all for None, of a rows × features `matrix`."""
        arrays = {}
        for name in self.start_by_name if names is None else names:
            start = self.start_by_name[name]
            vector_width = self.vector_widths.get(name)
            array = wrap_as_arrow(matrix[:, start : start + (vector_width or 1)].ravel())
            if vector_width:
                array = pa.FixedSizeListArray.from_arrays(array, vector_width)
            arrays[name] = array
        # A batch without columns would lose its row count.
        return pa.record_batch(arrays or {"": pa.nulls(len(matrix))})


def find_feature_axis(data: Any, axis: int, plans: Sequence[Plan] | None) -> int:
    """Return the index of the axis that holds `plans`. A single column fits any dimensions."""
    if plans and len(plans) == 1 and plans[0].width == 1:
        return -1
    return find_axis(data, axis)


def drop_indicators(
    array: ArrayAdapter, axis: int, feature_count: int, indicator_count: int
) -> ArrayAdapter:
    """Return `array` without any indicators that follow its features along `axis`."""
    rank = len(array.shape)
    if rank == 1:
        axis = 0
    is_single_column = rank == 1 and feature_count == 1
    if not indicator_count or is_single_column or not -rank <= axis < rank:
        return array
    if array.shape[axis] != feature_count + indicator_count:
        return array
    axis %= rank
    if feature_count == 1:
        _validate_binary_indicator(array, axis)
    return replace(array, shape=(*array.shape[:axis], feature_count, *array.shape[axis + 1 :]))


def _validate_binary_indicator(array: ArrayAdapter, axis: int) -> None:
    """Raise DataError unless index 1 of `axis` has only 0 and 1. One column may have any shape."""
    region = list(array.full_chunk)
    region[axis] = slice(1, 2)
    for chunk in array.iter_chunks(tuple(region), axis):
        values = array.read(chunk)
        if not ((values == 0) | (values == 1)).all():
            raise DataError(
                f"an array of shape {array.shape} is read as one column and its indicator, but the "
                "indicator has values other than 0 and 1; flatten it to invert all values"
            )


@fast_dataclass(frozen=False, kw_only=True)
class ArraySource(Source):
    """A dense array. Its splits are ranges of the outermost axis other than the feature axis."""

    array: ArrayAdapter
    layout: FeatureLayout
    is_array = True

    @classmethod
    def from_array(cls, data: Any, request: ColumnRequest) -> ArraySource:
        array = ArrayAdapter.from_array(data)
        axis = find_feature_axis(data, request.axis, request.array_plans)
        layout = FeatureLayout.from_shape(array.shape, axis, request.array_plans)
        return cls(
            label=IN_MEMORY_LABEL,
            schema=layout.build_schema(array.dtype),
            files_read=[Location.parse(path) for path in list_backing_files(data)],
            array=array,
            layout=layout,
        )

    def plan_splits(self, column_count: int, target_bytes: int) -> list[Split]:
        total_bytes = 8 * math.prod(self.array.shape)
        if not total_bytes:
            return []
        axis = self._split_axis
        if axis is None:
            return [Split(total_bytes)]
        min_bytes = min(8 * MIN_SPLIT_ROWS * self.layout.width, _MAX_WIDE_SPLIT_BYTES)
        target_bytes = max(target_bytes, min_bytes)
        length = self.array.shape[axis]
        chunk_length = self.array.chunk_shape[axis]
        chunks_per_split = max(target_bytes * length // total_bytes // chunk_length, 1)
        step = chunks_per_split * chunk_length
        ranges = (range(start, min(start + step, length)) for start in range(0, length, step))
        return [Split(total_bytes // length * len(indices), indices) for indices in ranges]

    def iter_batches(
        self, field_names: Sequence[str] | None, index_range: range | None, thread_count: int
    ) -> Iterator[pa.RecordBatch]:
        for chunk in self._iter_chunks(index_range, has_all_features=True):
            matrix = self._read_as_3d(chunk).swapaxes(1, 2).reshape(-1, self.layout.width)
            yield self.layout.build_batch(matrix.astype(self.array.dtype, copy=False), field_names)
            report_progress(8 * matrix.size)

    def iter_blocks(
        self, scan: Scan, split: Split, resolve_group_ids: GroupIdResolver | None
    ) -> Iterator[tuple[int, Blocks]]:
        if scan.rules.column_names:
            return super().iter_blocks(scan, split, resolve_group_ids)
        chunks = self._iter_chunks(split.index_range, has_all_features=False)
        return self._iter_tile_blocks(scan, chunks)

    def iter_row_blocks(
        self, scan: Scan, split: Split, resolve_group_ids: GroupIdResolver | None
    ) -> Iterator[tuple[int, Blocks]]:
        if scan.rules.column_names:
            return super().iter_row_blocks(scan, split, resolve_group_ids)
        chunks = self._iter_chunks(split.index_range, has_all_features=True)
        return self._iter_tile_blocks(scan, chunks)

    @property
    def _split_axis(self) -> int | None:
        return next((axis for axis in self.array.axis_order if axis != self.layout.axis), None)

    def _iter_chunks(
        self, index_range: range | None, *, has_all_features: bool
    ) -> Iterator[ArrayChunk]:
        """Yield the chunks of a split, which each span the feature axis if `has_all_features`."""
        region = list(self.array.full_chunk)
        if index_range is not None and self._split_axis is not None:
            region[self._split_axis] = slice(index_range.start, index_range.stop)
        unsplit_axes = []
        if has_all_features and self.layout.axis is not None:
            unsplit_axes.append(self.layout.axis)
        return self.array.iter_chunks(tuple(region), self.layout.axis, unsplit_axes)

    def _read_as_3d(self, chunk: ArrayChunk) -> NDArray[Any]:
        return self.array.reshape_to_3d(self.array.read(chunk), self.layout.axis)

    def _iter_tile_blocks(
        self, scan: Scan, chunks: Iterator[ArrayChunk]
    ) -> Iterator[tuple[int, Blocks]]:
        """Yield the blocks of `chunks` directly, without a conversion to Arrow."""
        column_indices, stat_indices = self.layout.map_axis_to_plans(scan.plans)
        # Rows are counted only in the chunks that hold this feature.
        first_feature = int(np.argmax(column_indices >= 0))
        for chunk in chunks:
            features = self.layout.get_feature_slice(chunk)
            selected = np.flatnonzero(column_indices[features] >= 0)
            if not len(selected):
                continue
            values = self._read_as_3d(chunk)
            report_progress(8 * values.size)
            if len(selected) < values.shape[1]:
                values = values.take(selected, axis=1)
            counts_rows = features.start <= first_feature < features.stop
            indices = (column_indices[features][selected], stat_indices[features][selected])
            if scan.accepts_moments and values.shape[2] == 1 and is_float_matrix(values):
                tiles = iter([InterleavedBlocks.from_rows(values[:, :, 0], *indices)])
            else:
                tiles = (blocks for _, blocks in iter_tiles(values, *indices))
            for blocks in tiles:
                row_count = len(blocks.values) // len(selected) if counts_rows else 0
                yield row_count, blocks


def _normalize_axis(axis: int, shape: Sequence[int]) -> int:
    """Return `axis` as a non-negative index into `shape`."""
    if not -len(shape) <= axis < len(shape):
        raise OptionError(f"axis is {axis}, which an array of shape {tuple(shape)} does not have")
    return axis % len(shape)
