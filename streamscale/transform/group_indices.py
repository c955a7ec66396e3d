"""The index of each row's group, for code that selects a group's statistics itself."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamscale.columnar.groups import GroupIndex
from streamscale.columnar.row_selection import create_fitted_resolver
from streamscale.columnar.schema import is_list
from streamscale.errors import ColumnError, DataError, OptionError, UnsupportedError
from streamscale.messages import format_names
from streamscale.model.array_types import Ints
from streamscale.model.model import Model
from streamscale.options.type_checks import is_tensor
from streamscale.sources import dict_columns, dict_rows
from streamscale.sources.memory import open_memory_source


def find_group_indices(model: Model, keys: Any) -> Ints:
    """Implement `Scaler.find_group_indices`."""
    if model.groups is None:
        raise OptionError("the scaler has no groups; fit it with by")
    key_names = model.options.by
    keys, is_single_row = _convert_to_table(keys, key_names)
    source = open_memory_source(keys, key_names)
    if source is None:
        raise UnsupportedError(
            f"keys must be a table or a dict with {format_names(key_names)}, not a "
            f"{type(keys).__name__}"
        )
    if absent_names := [name for name in key_names if name not in source.schema.fields]:
        raise ColumnError(f"the scaler's groups are by {absent_names[0]!r}, which keys lacks")
    for name in key_names:
        if is_list(source.table.schema.field(source.schema.fields[name].path[0]).type):
            raise DataError(
                f"keys has a list of {name!r} in each row, and must have one value; for a batch "
                "of windows, pass the first value of each window"
            )

    fitted_groups = GroupIndex.from_keys(model.groups)
    resolve_group_ids = create_fitted_resolver(fitted_groups, key_names, model.options.on_unseen)
    group_ids = [np.empty(0, np.int64)]
    for batch in filter(len, source.table.to_batches()):
        key_arrays = source.select_leaf_arrays(batch, key_names).columns
        batch_groups, codes = GroupIndex.from_columns(key_arrays)
        group_ids.append(resolve_group_ids(batch_groups)[codes])
    indices = np.concatenate(group_ids) - 1
    return indices.reshape(()) if is_single_row else indices


def _convert_to_table(keys: Any, key_names: Sequence[str]) -> tuple[Any, bool]:
    """Return a dict or a column of `keys` as a table, and whether it is one row's dict."""
    is_column = dict_columns.is_sequence(keys) or is_tensor(keys)
    if len(key_names) == 1 and is_column and not (len(keys) and dict_rows.is_row_sequence(keys)):
        keys = {key_names[0]: keys}
    if not isinstance(keys, Mapping):
        return keys, False
    columns = {}
    for key_path in dict_columns.find_key_paths(keys, key_names).values():
        value = dict_rows.get_nested_value(keys, key_path)
        columns[dict_columns.join_keys(key_path)] = (
            value.numpy(force=True) if is_tensor(value) else value
        )
    if columns and all(map(dict_columns.is_sequence, columns.values())):
        return dict_columns.convert_columns(columns), False
    arrays = {name: dict_rows.convert_to_array(name, [key]) for name, key in columns.items()}
    return pa.table(arrays), True
