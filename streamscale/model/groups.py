"""The keys of a fit's groups: for each key column, one type and the canonical text of each key."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from streamscale.fast_dataclasses import fast_dataclass

GLOBAL_GROUP_ID = 0
"""The ID under which all rows together are counted. The IDs of the groups start at 1."""

type Key = str | None


class KeyType(IntEnum):
    """The type of a key column. The common type of two columns is the greater one."""

    NULL = 0
    TEXT = 1
    NUMERIC_TEXT = 2
    """Partition values that look like numbers, but may be labels: `1.10` is not `1.1`."""
    NUMBER = 3
    FLOAT32 = 4
    BOOLEAN = 5
    DATE = 6
    TIMESTAMP = 7
    TIME = 8
    SECONDS = 9
    MILLISECONDS = 10
    MICROSECONDS = 11
    NANOSECONDS = 12


_STORED_NAMES = {
    KeyType.NULL: "null",
    KeyType.TEXT: "text",
    KeyType.NUMERIC_TEXT: "numeric_text",
    KeyType.NUMBER: "number",
    KeyType.FLOAT32: "float32",
    KeyType.BOOLEAN: "boolean",
    KeyType.DATE: "date",
    KeyType.TIMESTAMP: "timestamp",
    KeyType.TIME: "time",
    KeyType.SECONDS: "seconds",
    KeyType.MILLISECONDS: "milliseconds",
    KeyType.MICROSECONDS: "microseconds",
    KeyType.NANOSECONDS: "nanoseconds",
}


@fast_dataclass(eq=False)
class GroupKeys:
    """For each column of `by`, its type and every group's key."""

    types: tuple[KeyType, ...]
    columns: tuple[list[Key], ...]

    def __len__(self) -> int:
        return len(self.columns[0])

    def describe_group(self, index: int, by: Sequence[str]) -> str:
        """Format the keys of the group at `index`. `by` holds the names of the key columns."""
        return format_group(by, [column[index] for column in self.columns])

    def to_json(self, by: Sequence[str]) -> dict[str, Any]:
        """Return the scaler file's entry `groups`. `by` holds the names of the key columns."""
        return {
            name: {"type": _STORED_NAMES[key_type], "keys": keys}
            for name, key_type, keys in zip(by, self.types, self.columns, strict=True)
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any], by: Sequence[str]) -> GroupKeys | None:
        """Decode the result of `to_json`, or raise ValueError. Return None if `by` is empty."""
        if document.keys() != set(by):
            raise ValueError(f"'groups' must have an entry for each of the key columns {list(by)}")
        if not by:
            return None
        entries = [document[name] for name in by]
        group_counts = {len(entry["keys"]) for entry in entries}
        if len(group_counts) > 1 or 0 in group_counts:
            raise ValueError("the key columns in 'groups' must have equal, nonzero lengths")
        type_by_name = {name: key_type for key_type, name in _STORED_NAMES.items()}
        for entry in entries:
            if entry["type"] not in type_by_name:
                raise ValueError(f"'groups' has the unknown key type {entry['type']!r}")
        types = tuple(type_by_name[entry["type"]] for entry in entries)
        return cls(types, tuple(entry["keys"] for entry in entries))


def format_group(by: Sequence[str], keys: Sequence[Key]) -> str:
    """Format the names of the key columns with one group's keys, as in `shop='a', year=null`."""
    texts = ("null" if key is None else repr(key) for key in keys)
    return ", ".join(f"{name}={text}" for name, text in zip(by, texts, strict=True))
