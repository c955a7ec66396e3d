"""Missing-value indicators in arrays, where they follow all features along the feature axis."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamscale.columnar.array_chunks import ArrayAdapter, ArrayChunk
from streamscale.columnar.numbers import Mask
from streamscale.errors import DataError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.blocks import NO_WEIGHTS, RUN, Blocks
from streamscale.model.array_types import Ints
from streamscale.sources.arrays import FeatureLayout
from streamscale.transform.transformer import Transformer


@fast_dataclass
class _ArrayWithIndicators:
    """A sliceable view of `array` that continues along `axis` with the indicators of its features.

    `axis` is one more than the last axis of `array` if that has no feature axis.
    """

    array: ArrayAdapter
    axis: int
    transformer: Transformer
    source_features: Ints
    """For each index along `axis`, the feature of `array` that it reads."""
    plan_indices: Ints
    """For each index along `axis`, the plan whose indicator it is, or -1 for a feature."""

    def __getitem__(self, chunk: ArrayChunk) -> NDArray[Any]:
        features = self.source_features[chunk[self.axis]]
        first_feature = int(features.min())
        source_chunk = list(chunk)
        source_chunk[self.axis] = slice(first_feature, int(features.max()) + 1)
        values = self.array.read(tuple(source_chunk[: len(self.array.shape)]))
        if self.axis == values.ndim:
            values = values[..., None]
        values = values.take(features - first_feature, self.axis)

        plan_indices = self.plan_indices[chunk[self.axis]]
        is_indicator = plan_indices >= 0
        if is_indicator.any():
            inputs = np.moveaxis(values, self.axis, 0)[int(is_indicator.argmax()) :]
            inputs[:] = find_missing_features(self.transformer, inputs, plan_indices[is_indicator])
        return values


def find_missing_features(
    transformer: Transformer, values: NDArray[Any], plan_indices: Ints
) -> Mask:
    """Return a mask of the missing `values`, of which `values[i]` belongs to `plan_indices[i]`."""
    matrix = values.astype(np.float64, order="C").reshape(len(values), -1)
    return transformer.find_missing(Blocks.from_matrix(matrix, plan_indices)).reshape(values.shape)


def list_indicator_features(transformer: Transformer, layout: FeatureLayout) -> tuple[Ints, Ints]:
    """Return, for each indicator in order, its feature's index in `layout`, and its plan's."""
    plan_indices = np.array(list(transformer.indicators.values()), np.int64)
    if not len(plan_indices):
        return plan_indices, plan_indices
    plans = [transformer.plans[index] for index in plan_indices]
    plan_offsets, positions = layout.map_axis_to_plans(plans)
    features = np.flatnonzero(plan_offsets >= 0)
    features = features[np.lexsort((positions[features], plan_offsets[features]))]
    return features, plan_indices[plan_offsets[features]]


def append_indicators(
    transformer: Transformer, array: ArrayAdapter, layout: FeatureLayout
) -> tuple[ArrayAdapter, FeatureLayout]:
    """Return a view of `array` with indicators, and its layout, in which they have no plan.

    The indicator of a single column goes on the last axis if its length is 1, or else on a new one.
    """
    rank = len(array.shape)
    axis = layout.axis
    if axis is None:
        axis = rank - 1 if rank > 1 and array.shape[-1] == 1 else rank
    features, plan_indices = list_indicator_features(transformer, layout)
    view = _ArrayWithIndicators(
        array,
        axis,
        transformer,
        source_features=np.append(np.arange(layout.width), features),
        plan_indices=np.append(np.full(layout.width, -1), plan_indices),
    )
    width = len(view.source_features)
    view_adapter = ArrayAdapter(
        data=view,
        shape=(*array.shape[:axis], width, *array.shape[axis + 1 :]),
        dtype=array.dtype,
        chunk_shape=(*array.chunk_shape[:axis], width, *array.chunk_shape[axis + 1 :]),
        axis_order=array.axis_order if axis < rank else (*array.axis_order, axis),
    )
    return view_adapter, replace(layout, axis=axis, width=width)


def append_sparse_indicators(
    transformer: Transformer, layout: FeatureLayout, matrix: Any, result: Any
) -> Any:
    """Return `result` followed by the indicators of `matrix`. Both have a column per feature."""
    from scipy import sparse

    features, plan_indices = list_indicator_features(transformer, layout)
    if find_missing_features(transformer, np.zeros(len(features)), plan_indices).any():
        raise DataError(
            "missing_values includes 0, so the indicators of fill(indicator=True) would make a "
            "sparse matrix dense; pass a dense array"
        )
    indicators = matrix.tocsc()[:, features]
    runs = np.zeros(len(features), RUN)
    runs["start"] = indicators.indptr[:-1]
    runs["stop"] = indicators.indptr[1:]
    runs["column"] = plan_indices
    blocks = Blocks(indicators.data.astype(np.float64), runs, NO_WEIGHTS)
    indicators.data = transformer.find_missing(blocks).astype(result.dtype)
    indicators.eliminate_zeros()
    return sparse.hstack([result, indicators])
