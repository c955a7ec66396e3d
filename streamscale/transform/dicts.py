"""Transforming a dict, which is either one row or a batch of columns, and may hold tensors."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import pyarrow as pa

from streamscale.execution.workers import Workers
from streamscale.model.indicators import INDICATOR_DTYPE
from streamscale.model.plan import SCALAR
from streamscale.options.type_checks import is_tensor
from streamscale.sources import dict_columns, dict_rows
from streamscale.sources.dict_columns import KeyPath, join_keys
from streamscale.transform.frames import transform_frame
from streamscale.transform.transformer import Transformer


class DictInput:
    """The entries of the mapping `data` that `transformer` reads. No other entry is accessed."""

    def __init__(self, data: Mapping[Any, Any], transformer: Transformer) -> None:
        transformer.validate_no_sections()  # a loader's batch holds only parts of cross-sections
        self._data = data
        names = [*transformer.names, *transformer.key_names]
        self._key_paths = dict_columns.find_key_paths(data, names)
        self._values: dict[KeyPath, Any] = {}
        self._tensors: dict[KeyPath, Any] = {}
        for key_path in self._key_paths.values():
            value = dict_rows.get_nested_value(data, key_path)
            if is_tensor(value):
                from streamscale.transform.tensors import convert_to_numpy

                self._tensors[key_path] = value
                value = convert_to_numpy(value)
            self._values[key_path] = value
        self._scaled_paths = dict.fromkeys(
            self._key_paths[plan.name]
            for plan in transformer.plans
            if plan.name in self._key_paths and plan.steps
        )
        self.scaled_tensors = [
            tensor for key_path, tensor in self._tensors.items() if key_path in self._scaled_paths
        ]

    def transform(self, transformer: Transformer, workers: Workers, has_dtype_option: bool) -> Any:
        """Return a transformed copy. `transformer` may differ from the first in its dtype."""
        value_by_name = {name: self._values[path] for name, path in self._key_paths.items()}
        source_paths = {path: path for path in self._scaled_paths}
        for name, plan_index in transformer.indicators.items():
            if source_path := self._key_paths.get(transformer.names[plan_index]):
                source_paths[name,] = source_path

        if dict_columns.are_columns(value_by_name, transformer.plans):
            result = self._transform_columns(transformer, workers, source_paths)
        else:
            result = self._transform_row(transformer, workers, source_paths)
        for key_path, source_path in source_paths.items():
            if source_path in self._tensors:
                from streamscale.transform.tensors import convert_from_numpy

                tensor = convert_from_numpy(
                    dict_rows.get_nested_value(result, key_path),
                    self._tensors[source_path],
                    is_inverse=transformer.is_inverse,
                    has_dtype_option=has_dtype_option,
                )
                dict_rows.set_nested_value(result, key_path, tensor)
        return result

    def _transform_columns(
        self, transformer: Transformer, workers: Workers, source_paths: Mapping[KeyPath, KeyPath]
    ) -> Any:
        """`source_paths` has each result's path, with that of the entry whose type it gets."""
        columns = {join_keys(path): value for path, value in self._values.items()}
        table = _add_vector_types(dict_columns.convert_columns(columns), transformer)
        # With the other keys, an error can suggest one for a missing column.
        nulls = pa.nulls(len(table))
        arrays = dict.fromkeys(map(str, self._data), nulls)
        arrays.update(zip(table.column_names, table.columns, strict=True))
        table = transform_frame(transformer, pa.table(arrays), workers)

        # Hugging Face's batches are mappings that decode an entry only when it is accessed.
        data: Any = self._data
        can_copy = isinstance(data, MutableMapping) and hasattr(data, "copy")
        result = data.copy() if can_copy else dict(data)
        for key_path, source_path in source_paths.items():
            column = table[join_keys(key_path)]
            value = dict_columns.restore_column(column, self._values[source_path])
            dict_rows.set_nested_value(result, key_path, value)
        return result

    def _transform_row(
        self, transformer: Transformer, workers: Workers, source_paths: Mapping[KeyPath, KeyPath]
    ) -> Any:
        row = dict(self._data)
        for key_path in self._tensors:
            dict_rows.set_nested_value(row, key_path, self._values[key_path])
        result = transform_frame(transformer, row, workers)
        for key_path, tensor in self._tensors.items():
            if key_path not in source_paths:
                dict_rows.set_nested_value(result, key_path, tensor)
        for key_path, source_path in source_paths.items():
            if source_path in self._tensors:
                numbers = dict_rows.get_nested_value(result, key_path)
                dtype = transformer.matrix_dtype if key_path == source_path else INDICATOR_DTYPE
                dict_rows.set_nested_value(result, key_path, np.array(numbers, dtype))
        return result


def _add_vector_types(table: pa.Table, transformer: Transformer) -> pa.Table:
    """Make a list column of each column of vectors that are all null, so that it can be filled."""
    for plan in transformer.plans:
        index = table.schema.get_field_index(plan.name)
        if plan.shape != SCALAR and index >= 0 and pa.types.is_null(table.schema.types[index]):
            table = table.set_column(index, plan.name, pa.nulls(len(table), pa.list_(pa.float64())))
    return table
