"""The entry `column_sets` of a scaler file, which stores similar columns as one vector column."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from streamscale.model.model import Column, ColumnSet
from streamscale.model.plan import VECTOR
from streamscale.model.stacking import group_stackable_indices
from streamscale.model.steps import Scope
from streamscale.serialization.columns import decode_column, encode_columns
from streamscale.serialization.document import MAX_EXPANDED_COLUMNS

if TYPE_CHECKING:
    from streamscale.serialization.structure import StoredColumnSet

_MIN_SET_COLUMNS = 10
_INVALID_MESSAGE = "the entry 'column_sets' is invalid"


def encode_column_sets(
    columns: Sequence[Column], ddof: int
) -> tuple[list[dict[str, Any]], Sequence[Column]]:
    """Return the entries of the sets among `columns`, and the columns that are in no set."""
    if len(columns) <= MAX_EXPANDED_COLUMNS:
        return [], columns
    other_columns = dict(enumerate(columns))
    entries = []
    for indices in group_stackable_indices(other_columns.items()):
        # A vector column cannot have steps over cross-sections.
        if len(indices) < _MIN_SET_COLUMNS or columns[indices[0]].plan.scope is Scope.SECTION:
            continue
        members = [other_columns.pop(index) for index in indices]
        column_set = ColumnSet.from_columns(members)
        (stacked_entry,) = encode_columns([column_set.stacked], ddof)
        entry = {
            "names": list(column_set.names),
            "indices": indices,
            "no_spread": [member.zero_spread_count for member in members],
            "stacked": stacked_entry,
        }
        entries.append(entry)
    return entries, list(other_columns.values())


def insert_column_sets(
    stored_sets: Sequence[StoredColumnSet],
    other_columns: Sequence[Column],
    quantile_names: Sequence[str],
) -> list[Column]:
    """Return all columns in order: `other_columns` take the indices that no set has.

    Raise ValueError or TypeError if a set is invalid.
    """
    column_count = len(other_columns) + sum(len(stored.indices) for stored in stored_sets)
    column_by_index: dict[int, Column] = {}
    for stored in stored_sets:
        column_set = _decode_column_set(stored, quantile_names)
        column_by_index.update(zip(stored.indices, column_set, strict=True))
    free_indices = [index for index in range(column_count) if index not in column_by_index]
    if len(free_indices) != len(other_columns):  # an index is repeated or out of range
        raise ValueError(_INVALID_MESSAGE)
    column_by_index.update(zip(free_indices, other_columns, strict=True))
    return [column_by_index[index] for index in range(column_count)]


def _decode_column_set(stored: StoredColumnSet, quantile_names: Sequence[str]) -> ColumnSet:
    stacked = decode_column(stored.stacked, group_count=0, quantile_names=quantile_names)
    plan = stacked.plan
    lengths = {len(stored.names), len(stored.indices), len(stored.zero_spread_counts)}
    if plan.shape != VECTOR or plan.norm_group or lengths != {plan.width}:
        raise ValueError(_INVALID_MESSAGE)
    "".join(stored.names).encode()  # rejects a lone surrogate, which JSON allows
    has_zero_spread = np.array(stored.zero_spread_counts, bool)
    return ColumnSet(stored.names, replace(stacked, has_zero_spread=has_zero_spread))
