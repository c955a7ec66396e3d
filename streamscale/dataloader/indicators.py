"""The missing-value indicators of a batch, which follow its features."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from streamscale.dataloader.arrays import Array
from streamscale.dataloader.raw_columns import flatten_to_matrix
from streamscale.errors import DataError
from streamscale.sources.dataset import Dataset
from streamscale.sources.source import Source
from streamscale.transform.indicators import build_indicator_array
from streamscale.transform.provenance import is_scaled_by_transformer
from streamscale.transform.transformer import Transformer


class IndicatorColumns:
    """Computes the indicators of `transformer`, whose plans take `widths` columns of a matrix.

    A file that the scaler has written has no missing values, so its stored indicators are read.

    Attributes:
        stored_names: The indicators that are read from some file of `dataset`.
        width: The number of matrix columns of all indicators.
    """

    def __init__(self, transformer: Transformer, dataset: Dataset, widths: Sequence[int]) -> None:
        validate_indicators_are_stored(transformer, dataset.sources)
        self._transformer = transformer
        self._widths = widths
        self.width = sum(widths[index] for index in transformer.indicator_indices)
        names = (
            name
            for source in dataset.sources
            for name in _list_stored_indicators(transformer, source)
        )
        self.stored_names = list(dict.fromkeys(names))

    def read_matrices(self, source: Source, batch: pa.RecordBatch) -> Iterator[Array]:
        """Yield a matrix for each indicator of `batch`, which was read from `source`."""
        transformer = self._transformer.with_field_dtypes(source.schema)
        stored_names = set(_list_stored_indicators(transformer, source))
        for name, index in transformer.indicators.items():
            if name in stored_names:
                array = source.get_leaf_array(batch, name)
            else:
                leaf = source.get_leaf_array(batch, transformer.names[index])
                array = build_indicator_array(transformer, index, leaf)
            matrix = flatten_to_matrix(array, name, self._widths[index])
            yield np.nan_to_num(matrix, nan=1)  # the rows whose list is null


def validate_indicators_are_stored(transformer: Transformer, sources: Iterable[Source]) -> None:
    """Raise DataError if a source has a column that is already filled, but not its indicator."""
    for source in sources:
        for name in _list_stored_indicators(transformer, source):
            if name not in source.schema.fields:
                raise DataError(
                    f"{source.label} is already scaled, and batches cannot read its indicator "
                    f"{name!r} of fill(indicator=True); pass the original data"
                )


def _list_stored_indicators(transformer: Transformer, source: Source) -> list[str]:
    """Return the indicators whose columns the scaler has already filled in `source`."""
    if not source.footer_record.scalers:
        return []
    return [
        name
        for name, index in transformer.indicators.items()
        if is_scaled_by_transformer(transformer, source, transformer.names[index])
    ]
