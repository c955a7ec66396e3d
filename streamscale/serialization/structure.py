"""The structure of a scaler file, which msgspec validates.

Every field states its stored key, so renaming an attribute does not change the format. Importing
msgspec is slow, so other modules import this one only where they use it.
"""

from typing import Any, Literal

import msgspec
from msgspec import field

type Number = float | Literal["inf", "-inf", "nan"]
"""JSON has no infinity or NaN, so these are stored as strings."""
type Numbers = Number | list[Number | list[Number]]
"""A scalar column stores a number, and a vector a list. Quantile knots add one level."""
type StepSetting = bool | float | str | list[Number | list[Number]]


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    """A JSON object with a fixed set of keys."""


class StoredColumn(_Entry):
    name: str = field(name="name")
    method: str = field(name="method")
    dtype: str = field(name="type")
    shape: str = field(name="shape")
    width: int = field(name="positions")
    norm_group: str | None = field(name="bundle")
    may_be_binary: bool = field(name="may_be_flag")
    moments: dict[str, Numbers] = field(name="statistics")
    prepared_moments: dict[str, Numbers] = field(name="prepared")
    steps: list[dict[str, StepSetting]] = field(name="steps")
    zero_spread_count: int = field(name="no_spread")
    group_table: str | None = field(name="groups")
    quantiles: dict[str, Numbers] = field(name="quantiles", default_factory=dict)
    accepts_lists: bool = field(name="accepts_lists", default=False)


class StoredColumnSet(_Entry):
    names: list[str] = field(name="names")
    indices: list[int] = field(name="indices")
    zero_spread_counts: list[int] = field(name="no_spread")
    stacked: StoredColumn = field(name="stacked")


class StoredPath(_Entry):
    name: str = field(name="name")
    components: list[str] = field(name="path")


class StoredKeyColumn(_Entry):
    key_type: str = field(name="type")
    keys: list[str | None] = field(name="keys")


class StoredSketches(_Entry):
    encoding: str = field(name="encoding")
    size: int = field(name="size")
    table: str = field(name="table")


class StoredScaler(_Entry):
    format_name: str = field(name="format")
    version: int = field(name="version")
    identity: str = field(name="id")
    row_count: int = field(name="rows")
    options: dict[str, Any] = field(name="options")
    columns: list[StoredColumn] = field(name="columns")
    skipped_columns: dict[str, str] = field(name="left")
    skip_codes: dict[str, str] = field(name="skip_codes")
    paths: list[StoredPath] = field(name="paths")
    key_columns: dict[str, StoredKeyColumn] = field(name="groups")
    schema: dict[str, Any] | None = field(name="schema")
    file_entries: list[str] = field(name="files")
    sketches: StoredSketches = field(name="sketches")
    column_sets: list[StoredColumnSet] = field(name="column_sets", default_factory=list)


def convert_document(document: dict[str, Any]) -> StoredScaler:
    """Return `document` as typed entries, or raise a ValueError with the path of an invalid one."""
    try:
        return msgspec.convert(document, StoredScaler)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error
