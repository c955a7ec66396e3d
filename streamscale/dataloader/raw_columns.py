"""Labels and extra columns that are not scaled, each in the dataset's type in every batch."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
from pyarrow import types

from streamscale.columnar import numbers
from streamscale.columnar.columns import stack_lists
from streamscale.columnar.lists import flatten_nested_lists, get_list_items, get_list_lengths
from streamscale.columnar.schema import Schema
from streamscale.dataloader.arrays import Array
from streamscale.errors import DataError
from streamscale.model.schema import unify_types
from streamscale.options.fit import FitOptions
from streamscale.sources.dataset import Dataset
from streamscale.sources.filters import find_scaled_source, get_column_type
from streamscale.sources.source import Source


class RawColumn:
    """A column that `option`, which is "label" or "extra", requests in its original units.

    It is an error if `dataset` stores the column scaled, unless it is in `exempt_columns`.

    Attributes:
        width: The number of values in each row.
    """

    def __init__(
        self, dataset: Dataset, name: str, option: str, exempt_columns: Collection[str]
    ) -> None:
        self.name = name
        self._is_label = option == "label"
        role = "label" if self._is_label else "extra column"
        self._description = f"the {role} {name!r}"
        self._arrow_type = get_column_type(dataset, name, option)
        self._validate_file_types(dataset)
        if name not in exempt_columns:
            self._validate_not_scaled(dataset)
        self._field = Schema.from_arrow(pa.schema([(name, self._arrow_type)])).fields[name]
        self._dtype = self._select_dtype()
        self.width = get_row_width(dataset, name) if self._field.is_list else 1

    def read_array(self, source: Source, batch: pa.RecordBatch) -> Array:
        """Return the column in `batch`: a matrix for a list column, and otherwise a 1-D array."""
        matrix = self.read_matrix(source, batch)
        return matrix if self._field.is_list else matrix[:, 0]

    def read_matrix(self, source: Source, batch: pa.RecordBatch) -> Array:
        """Return the column in `batch`, which was read from `source`, as a (rows, width) array."""
        leaf = source.get_leaf_array(batch, self.name)
        if not self._field.is_list:
            from streamscale.columnar.predicate import conform_array

            leaf = conform_array(self.name, leaf, self._arrow_type)
        if self._dtype.hasobject:
            return _to_strings(leaf)[:, None]
        leaf = flatten_nested_lists(numbers.decode_dictionary(leaf))
        items = get_list_items(leaf) if types.is_nested(leaf.type) else leaf
        if self._dtype.kind in "biu" and (leaf.null_count or items.null_count):
            raise DataError(
                f"{self._description} has missing values, which {self._dtype} cannot hold; "
                "exclude those rows with where=, or store it as floats"
            )
        if self._dtype.kind == "f":
            values = numbers.to_floats(items)
        elif self._dtype.kind in "iu":
            values = numbers.view_as_numpy(items)
        else:
            values = items.to_numpy(zero_copy_only=False)
        return reshape_to_matrix(values, leaf, self.name, self.width).astype(self._dtype)

    def _select_dtype(self) -> np.dtype:
        """Return the NumPy dtype for the column's Arrow type, or raise if it is unsupported."""
        number_type = self._field.type_name
        if number_type is not None:
            is_native = number_type.startswith(("int", "uint", "float", "bool"))
            return np.dtype(number_type if is_native else np.float64)
        from streamscale.columnar.predicate.operands import Category, get_category

        arrow_type = self._arrow_type
        if types.is_dictionary(arrow_type):
            arrow_type = arrow_type.value_type
        category = get_category(arrow_type)
        if category is Category.TEXT:
            return np.dtype(object)
        is_temporal = category in (Category.TIMESTAMP, Category.DURATION)
        if category is Category.BOOLEAN or (is_temporal and not self._is_label):
            empty_values: Array = pa.nulls(0, arrow_type).to_numpy(zero_copy_only=False)
            return empty_values.dtype
        other_types = "or text" if self._is_label else "text or times"
        raise DataError(
            f"{self._description} is {arrow_type}; it must hold numbers, booleans {other_types}"
        )

    def _validate_file_types(self, dataset: Dataset) -> None:
        """Raise if the column's type in some file is incompatible with its type in `dataset`."""
        for source in dataset.schema_representatives:
            if self.name not in source.schema.arrow.names:
                continue
            file_type = source.schema.arrow.types[source.schema.arrow.names.index(self.name)]
            # Timestamps in different zones have no common Arrow type, but NumPy has only UTC.
            are_timestamps = types.is_timestamp(file_type) and types.is_timestamp(self._arrow_type)
            if not are_timestamps and unify_types(file_type, self._arrow_type) is None:
                raise DataError(
                    f"{self._description} is {file_type} in {source.label} and "
                    f"{self._arrow_type} in other files; cast it to one type in all of them"
                )

    def _validate_not_scaled(self, dataset: Dataset) -> None:
        """Raise if the column has already been scaled in some source of `dataset`."""
        source_label = find_scaled_source(dataset, self.name)
        if source_label is None:
            return
        suggestion = "use the original data"
        if self._is_label:
            suggestion += ", or pass scale_label=True for the scaled values"
        raise DataError(
            f"{self._description} is requested in original units, but it is scaled in "
            f"{source_label}; {suggestion}"
        )


def get_row_width(dataset: Dataset, name: str) -> int:
    """Return the number of values in a row of the list column `name`, over all nesting levels."""
    from streamscale.fitting.selection import find_first_list_length, select_fit_columns

    width = find_first_list_length(dataset, name, flatten_nested_lists)
    if width:
        return width
    # No list has items, so use the width that a fit would infer from the column's type.
    return select_fit_columns(dataset, FitOptions(columns=(name,))).plans[0].width


def reshape_to_matrix(items: Array, leaf: pa.Array, name: str, width: int) -> Array:
    """Reshape `items`, the concatenated values of `leaf`, to a matrix of (len(leaf), width).

    A null list becomes a row of NaN. `name` identifies the column if a list has another length.
    """
    if not types.is_nested(leaf.type):  # scalars, or a column that the file lacks
        return np.broadcast_to(items[:, None], (len(leaf), width))
    error_suffix = "which do not fit one matrix; pad them, or select other columns"
    return stack_lists(items, get_list_lengths(leaf), width, name, error_suffix)


def flatten_to_matrix(array: pa.Array, name: str, width: int) -> Array:
    """Like `reshape_to_matrix`, for the numbers of `array` as floats, in lists of any depth."""
    array = flatten_nested_lists(array)
    items = get_list_items(array) if types.is_nested(array.type) else array
    return reshape_to_matrix(numbers.to_floats(items), array, name, width)


def _to_strings(leaf: pa.Array) -> Array:
    """Return an object array in which rows with the same dictionary entry share one string."""
    if not types.is_dictionary(leaf.type) or len(leaf.dictionary) > len(leaf):
        return np.array(numbers.decode_dictionary(leaf).to_pylist(), object)
    entries = np.array([*leaf.dictionary.to_pylist(), None], object)
    indices = numbers.view_as_numpy(leaf.indices).astype(np.int64)
    is_valid = numbers.get_validity_mask(leaf)
    if is_valid is not None:
        indices = np.where(is_valid, indices, -1)  # the last entry is None
    return entries[indices]
