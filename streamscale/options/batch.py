"""The options of `Scaler.batches` and of the PyTorch dataset."""

import operator
from collections.abc import Iterable
from typing import Any

from streamscale.errors import OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.options.fields import ValueType, declare_option
from streamscale.options.value_types import (
    BOOLEAN,
    COLUMN_NAMES,
    FILTER,
    build_integer_type,
    is_collection,
    parse_column_name,
    parse_column_names,
    require_valid,
)

_MAX_SHARD_COUNT = (1 << 31) - 1
_MAX_WINDOW_ROWS = (1 << 31) - 1
_DEFAULT_SHUFFLE_BYTES = 8 << 30
_MAX_SHUFFLE_BYTES = 32 << 30


def _parse_label(value: object) -> str | tuple[str, ...]:
    """Keep one name distinct from a list of one name: they give a vector and a matrix."""
    if is_collection(value):
        return parse_column_names(value)
    return parse_column_name(value)


def _parse_shard(value: Iterable[int]) -> tuple[int, int]:
    shard_index, shard_count = map(operator.index, value)
    require_valid(0 <= shard_index < shard_count <= _MAX_SHARD_COUNT)
    return shard_index, shard_count


_LABEL = ValueType("Names", "a column name, or a list of names", _parse_label)
_SHARD = ValueType("tuple[int, int]", "integers (i, n) with 0 <= i < n", _parse_shard)


@fast_dataclass
class BatchOptions:
    """Which rows and columns form each batch, and in what order."""

    size: int = declare_option(build_integer_type(1), "The number of rows in a batch.", default=0)
    label: str | tuple[str, ...] | None = declare_option(
        _LABEL,
        "The target column or columns, which follow the features in each batch.",
        default_text="the scaler's labels",
    )
    scale_label: bool | None = declare_option(
        BOOLEAN,
        "Whether to scale the label.",
        default_text="as in the fit",
    )
    extra: tuple[str, ...] = declare_option(
        COLUMN_NAMES, "Columns or partition keys to yield unchanged, in a dict.", default=()
    )
    where: Any = declare_option(FILTER, "Yield only the rows that match this condition.")
    window: int | None = declare_option(
        build_integer_type(1, _MAX_WINDOW_ROWS),
        "Make each sample a window of this many consecutive rows of one series.",
    )
    horizon: int | None = declare_option(
        build_integer_type(0, _MAX_WINDOW_ROWS),
        "The number of rows after each window that form its target.",
        default_text="1 with a label, and otherwise 0",
    )
    stride: int | None = declare_option(
        build_integer_type(1, _MAX_WINDOW_ROWS),
        "The number of rows from the start of one window to that of the next.",
        default_text="1",
    )
    series: tuple[str, ...] | None = declare_option(
        COLUMN_NAMES,
        "The key columns of a series, which no window leaves.",
        default_text="the scaler's `by`",
    )
    shuffle: bool = declare_option(BOOLEAN, "Yield the rows in random order.", default=False)
    seed: int = declare_option(build_integer_type(0), "The seed of the shuffle.", default=0)
    shuffle_bytes: int = declare_option(
        build_integer_type(1, _MAX_SHUFFLE_BYTES),
        "The approximate number of bytes that are shuffled together.",
        default=_DEFAULT_SHUFFLE_BYTES,
    )
    shard: tuple[int, int] = declare_option(
        _SHARD, "With (i, n), yield only the rows of worker i of n.", default=(0, 1)
    )
    drop_last: bool = declare_option(
        BOOLEAN, "Drop the last batch if it has fewer than `size` rows.", default=False
    )
    rescale: bool = declare_option(
        BOOLEAN, "Scale columns that another scaler has already scaled.", default=False
    )

    def __post_init__(self) -> None:
        if not self.size:
            raise OptionError("size must be an integer of at least 1, not None")
        window_options = {"horizon": self.horizon, "stride": self.stride, "series": self.series}
        for name, value in window_options.items():
            if value is not None and self.window is None:
                raise OptionError(f"{name} requires window; pass window= as well")
        if self.horizon == 0 and (self.label or self.scale_label):
            raise OptionError("label and scale_label require a horizon of at least 1, not 0")
