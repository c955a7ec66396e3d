"""One entry of `columns` in a scaler file.

A statistic is a number for a scalar column, and a list with one item per position for a vector.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from streamscale.accumulators import moments
from streamscale.model.array_types import Floats, Records
from streamscale.model.model import Column
from streamscale.model.plan import NUMERIC_DTYPE_PATTERN, RAGGED, SCALAR, VECTOR, Plan
from streamscale.model.steps import (
    STEP_TYPES,
    Cast,
    Mask,
    Normalize,
    NormalizeAcrossColumns,
    QuantileCurve,
    Scope,
    Step,
)
from streamscale.options.pipeline import parse_pipeline
from streamscale.serialization.document import MOMENT_KEYS, TABLE_PLACEHOLDER
from streamscale.serialization.group_tables import GroupTableReader
from streamscale.serialization.numbers import encode_non_finite

if TYPE_CHECKING:
    from streamscale.serialization.structure import StoredColumn

_COUNT_KEYS = ("count", "missing", "infinite")
_MOMENT_KEY_SET = frozenset(MOMENT_KEYS)


def encode_columns(columns: Sequence[Column], ddof: int) -> list[dict[str, Any]]:
    """Return the entry of each of `columns`, with a placeholder for any group table."""
    # Converting the moments of all columns together is much faster than a call for each.
    table = moments.concatenate_tables(column.moments[0] for column in columns)
    lists = _encode_moments(table) | {"std": _encode_array(moments.compute_std(table, ddof))}
    entries = []
    start = 0
    for column in columns:
        statistics = _select_positions(lists, start, column.plan)
        entries.append(_encode_column(column, statistics))
        start += column.plan.width
    return entries


def _encode_column(column: Column, statistics: dict[str, Any]) -> dict[str, Any]:
    plan = column.plan
    prepared_statistics = {}
    if column.prepared_moments is not None:
        prepared_lists = _encode_moments(column.prepared_moments[0])
        prepared_statistics = _select_positions(prepared_lists, 0, plan)
    entry = {
        "name": column.name,
        "method": column.method,
        "type": plan.dtype,
        "shape": plan.shape,
        "positions": plan.width,
        "bundle": plan.norm_group,
        "may_be_flag": column.may_be_binary,
        "statistics": statistics,
        "prepared": prepared_statistics,
        "steps": [_encode_step(step, plan) for step in plan.steps],
        "no_spread": column.zero_spread_count,
        "groups": TABLE_PLACEHOLDER if len(column.moments) > 1 else None,
    }
    if column.quantiles:
        lists = {
            name: _encode_array(values[: plan.width]) for name, values in column.quantiles.items()
        }
        entry["quantiles"] = _select_positions(lists, 0, plan)
    if plan.accepts_lists:
        entry["accepts_lists"] = True
    return entry


def _encode_moments(records: Records) -> dict[str, list[Any]]:
    """Return a list for each stored key, with an item for each of `records`."""
    lists = {key: _encode_array(records[key]) for key in MOMENT_KEYS}
    return lists | {key: list(map(int, lists[key])) for key in _COUNT_KEYS}


def _encode_array(array: Floats) -> list[Any]:
    values: list[Any] = array.tolist()
    return values if np.isfinite(array).all() else list(map(encode_non_finite, values))


def _select_positions(lists: dict[str, list[Any]], start: int, plan: Plan) -> dict[str, Any]:
    """Return the items of `lists` for the column whose first position is at index `start`."""
    index = slice(start, start + plan.width) if plan.shape == VECTOR else start
    return {key: values[index] for key, values in lists.items()}


def _encode_step(step: Step, plan: Plan) -> dict[str, Any]:
    """Return `step` with its parameters for all rows. Those of groups go in the group table."""
    entry: dict[str, Any] = {"step": step.name}
    is_by_group = False
    for key, value in step.to_stored_fields().items():
        if isinstance(value, np.ndarray):
            is_by_group = len(value) > plan.width
            value = value[: plan.width].tolist()
            if plan.shape != VECTOR:
                (value,) = value
        entry[key] = encode_non_finite(value)
    if is_by_group:
        entry["by_group"] = True
    return entry


def decode_column(stored: StoredColumn, group_count: int, quantile_names: Sequence[str]) -> Column:
    """Return the column of a scaler with `group_count` groups, or raise ValueError or TypeError."""
    return _ColumnDecoder(stored, group_count).decode_column(quantile_names)


class _ColumnDecoder:
    """Decodes one column. It must read the arrays in the order of the group table."""

    def __init__(self, stored: StoredColumn, group_count: int) -> None:
        self._stored = stored
        self._group_count = group_count
        self._validate_metadata()
        self._group_reader = None
        if stored.group_table is not None:
            self._group_reader = GroupTableReader(stored.group_table, stored.name)

    def decode_column(self, quantile_names: Sequence[str]) -> Column:
        stored = self._stored
        raw_moments = self._decode_moments(stored.moments)
        prepared_moments = None
        if stored.prepared_moments:
            prepared_moments = self._decode_moments(stored.prepared_moments)
        steps = tuple(map(self._decode_step, stored.steps))
        self._require_valid("quantiles", stored.quantiles.keys() == set(quantile_names))
        quantiles = {
            name: self._decode_array(stored.quantiles[name], is_by_group=True)
            for name in quantile_names
        }
        if self._group_reader:
            self._group_reader.validate_exhausted()
        plan = Plan(
            stored.name,
            stored.dtype,
            stored.shape,
            stored.width,
            steps,
            stored.norm_group,
            stored.accepts_lists,
        )
        self._require_valid("steps", _has_valid_step_order(plan))
        return Column(
            plan,
            stored.method,
            raw_moments,
            prepared_moments,
            stored.zero_spread_count,
            stored.may_be_binary,
            quantiles=quantiles,
        )

    def _validate_metadata(self) -> None:
        stored = self._stored
        stored.name.encode()  # rejects a lone surrogate, which JSON allows
        parse_pipeline(stored.method)
        self._require_valid("type", re.fullmatch(NUMERIC_DTYPE_PATTERN, stored.dtype))
        if stored.dtype.startswith("decimal"):
            from streamscale.columnar.schema import parse_arrow_type

            parse_arrow_type(stored.dtype)  # rejects an impossible precision
        self._require_valid("shape", stored.shape in (SCALAR, VECTOR, RAGGED))
        self._require_valid("positions", stored.width >= 1)
        self._require_valid("positions", stored.width == 1 or stored.shape == VECTOR)
        self._require_valid("statistics", stored.moments.keys() == _MOMENT_KEY_SET | {"std"})
        self._require_valid("prepared", stored.prepared_moments.keys() in (set(), _MOMENT_KEY_SET))
        self._require_valid("groups", (stored.group_table is None) == (self._group_count == 0))

    def _decode_moments(self, entry: dict[str, Any]) -> Records:
        """Return a table with a row for all rows and for each group, and a column per position."""
        # Decoding comes before allocation, since it verifies the stored width.
        arrays = {key: self._decode_array(entry[key], is_by_group=True) for key in MOMENT_KEYS}
        table = moments.create_table((1 + self._group_count, self._stored.width))
        for key, array in arrays.items():
            table[key] = array.reshape(table.shape)
        counts = np.array([table[key] for key in _COUNT_KEYS])
        self._require_valid("statistics", ((counts >= 0) & (counts < 2**63)).all())
        return table

    def _decode_step(self, entry: dict[str, Any]) -> Step:
        self._require_valid("steps", entry.get("step") in STEP_TYPES)
        step_type = STEP_TYPES[entry["step"]]
        keys = step_type.list_stored_keys()
        self._require_valid("steps", entry.keys() - {"by_group"} == {"step", *keys})
        step: Step
        if step_type is Mask:
            step = Mask(tuple(map(float, entry["sentinels"])))
        elif step_type is Cast:
            step = Cast(entry["type"])
        else:
            is_by_group = bool(entry.get("by_group"))
            rank = 2 if step_type is QuantileCurve else 1
            step = step_type(*(self._decode_array(entry[key], is_by_group, rank) for key in keys))
        with np.errstate(all="ignore"):
            self._require_valid("steps", step.is_valid())
        return step

    def _decode_array(self, value: Any, is_by_group: bool, rank: int = 1) -> Floats:
        """Return `value` as an array with `rank` dimensions, the first of them for positions.

        If `is_by_group`, the entries of the groups are read from the group table and appended.
        """
        width = self._stored.width
        array = np.array(value if self._stored.shape == VECTOR else [value], np.float64)
        self._require_valid("positions", array.ndim == rank and len(array) == width and array.size)
        if self._group_reader is None or not is_by_group:
            return array
        group_shape = (self._group_count * width, *array.shape[1:])
        return np.concatenate([array, self._group_reader.read_array(group_shape)])

    def _require_valid(self, key: str, condition: object) -> None:
        if not condition:
            raise ValueError(f"the entry {key!r} of column {self._stored.name!r} is wrong")


def _has_valid_step_order(plan: Plan) -> bool:
    """Return whether the steps are in the order that the kernels expect, and suit the shape."""
    step_types = [type(step) for step in plan.steps]
    if step_types[:1] == [Mask]:
        step_types.pop(0)
    if step_types[-1:] == [Cast]:
        step_types.pop()
    if Mask in step_types or Cast in step_types:
        return False
    if step_types and plan.keeps_dtype:
        return False
    if plan.scope is Scope.SECTION and plan.shape != SCALAR:
        return False
    unsupported_norm = NormalizeAcrossColumns if plan.shape == RAGGED else Normalize
    if unsupported_norm in step_types:
        return False
    return (NormalizeAcrossColumns in step_types) == (plan.norm_group is not None)
