"""`GroupIndex`: a hash index from canonical group keys to group IDs."""

from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamscale.columnar.keys import TEXT, canonicalize_keys, encode_values, ingest_keys
from streamscale.columnar.numbers import as_readonly, view_as_numpy, wrap_as_arrow
from streamscale.columnar.strings import build_binary_array, build_string_array
from streamscale.errors import DataError
from streamscale.kernels.keys import lookup_keys
from streamscale.model.array_types import Bytes, Codes, Ints
from streamscale.model.groups import GLOBAL_GROUP_ID, GroupKeys, KeyType, format_group
from streamscale.model.keys import canonicalize_distinct_keys, get_lookup_type

# Neither byte occurs in UTF-8, so joined keys are unambiguous.
_NULL_MARKER = b"\xff"
_KEY_SEPARATOR = b"\xfe"

_index_cache: WeakKeyDictionary[GroupKeys, GroupIndex] = WeakKeyDictionary()


class GroupIndex:
    """Distinct groups, as an array of canonical texts for each key column.

    The group at index `i` has the ID `i + 1`. The ID 0 stands for all rows.
    """

    def __init__(self, key_types: Sequence[KeyType], keys: Sequence[pa.Array]) -> None:
        self.key_types = tuple(key_types)
        self.keys = tuple(keys)
        self._cast_cache: dict[tuple[KeyType, ...], GroupIndex] = {}

    @classmethod
    def from_keys(cls, group_keys: GroupKeys) -> GroupIndex:
        """Return the index of a model's groups, which is cached for as long as the model lives."""
        index = _index_cache.get(group_keys)
        if index is None:
            index = cls(group_keys.types, list(map(build_string_array, group_keys.columns)))
            _index_cache[group_keys] = index
        return index

    @classmethod
    def create_empty(cls, key_column_count: int) -> GroupIndex:
        return cls([KeyType.NULL] * key_column_count, [pa.nulls(0, TEXT)] * key_column_count)

    @classmethod
    def from_columns(
        cls, columns: Sequence[pa.Array], partition_types: Sequence[KeyType] | None = None
    ) -> tuple[GroupIndex, Codes]:
        """Return the keys that occur in the key `columns`, and each row's index into them.

        `partition_types` has the type of each column's values if they are given as text.
        Values with the same canonical key, such as null and NaN, each keep a separate entry.
        """
        partition_types = partition_types or [KeyType.TEXT] * len(columns)
        try:
            codes, distinct_columns = _encode_rows(columns)
            typed_keys = map(ingest_keys, distinct_columns, partition_types)
            key_types, keys = zip(*typed_keys, strict=True)
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
            dtypes = ", ".join(str(column.type) for column in columns)
            raise DataError(f"values of type {dtypes} cannot be the keys of groups") from error
        return cls(key_types, keys), codes

    def __len__(self) -> int:
        return len(self.keys[0])

    def __reduce__(self) -> tuple[type[GroupIndex], tuple[object, ...]]:
        return GroupIndex, (self.key_types, self.keys)

    def to_keys(self) -> GroupKeys:
        """Return the groups in the form that a model stores."""
        group_keys = GroupKeys(self.key_types, tuple(key.to_pylist() for key in self.keys))
        _index_cache[group_keys] = self
        return group_keys

    def take_groups(self, indices: Ints) -> GroupIndex:
        return GroupIndex(self.key_types, [key.take(wrap_as_arrow(indices)) for key in self.keys])

    def describe_group(self, index: int, key_names: Sequence[str]) -> str:
        """Format the group at `index` for a message, as in `store='7'`."""
        return format_group(key_names, [key[index].as_py() for key in self.keys])

    def find_ids(self, queries: GroupIndex) -> Ints:
        """Return the ID of each group of `queries` in this index, or 0 where it is absent."""
        key_types = self.key_types
        if queries.key_types != self.key_types:
            key_types = tuple(map(max, self._lookup_types, queries._lookup_types))
        return self._cast_without_merging(key_types)._lookup_ids(queries._cast_keys(key_types))

    def merge_groups(self, other: GroupIndex) -> tuple[GroupIndex, Ints]:
        """Return an index with the new groups of `other` appended, and the IDs of `other` in it."""
        key_types = tuple(map(max, self.key_types, other.key_types))
        existing = self._cast_without_merging(key_types)
        other = other._cast_keys(key_types)
        group_ids = existing._lookup_ids(other)
        new_indices = np.flatnonzero(group_ids == GLOBAL_GROUP_ID)
        if not len(new_indices):
            return existing, group_ids

        # Several entries of `other` may have the same key, and only the first is appended.
        new_groups = other.take_groups(new_indices)
        first_occurrences = new_groups._lookup_ids(new_groups) - 1
        is_first = first_occurrences == np.arange(len(new_indices))
        group_ids[new_indices] = len(existing) + np.cumsum(is_first)[first_occurrences]
        new_groups = new_groups.take_groups(np.flatnonzero(is_first))
        key_pairs = zip(existing.keys, new_groups.keys, strict=True)
        merged = GroupIndex(existing.key_types, [pa.concat_arrays(pair) for pair in key_pairs])

        if 2 * len(merged) <= len(existing._hash_table):  # otherwise it is rebuilt on first use
            merged._hash_table = existing._hash_table.copy()
            merged._insert_keys(merged._hash_table, start=len(existing))
        return merged, group_ids

    @cached_property
    def _lookup_types(self) -> tuple[KeyType, ...]:
        lazy_keys = ((key.as_py() for key in keys) for keys in self.keys)
        return tuple(map(get_lookup_type, self.key_types, lazy_keys))

    @cached_property
    def _joined_keys(self) -> tuple[Ints, Bytes]:
        """The offsets and the data of an array with each group's keys as one byte string."""
        columns = [key.cast(pa.large_binary()) for key in self.keys]
        joined = columns[0]
        if len(columns) > 1 or joined.null_count:
            null_marker, separator = build_binary_array([_NULL_MARKER, _KEY_SEPARATOR])
            columns = [pc.coalesce(column, null_marker) for column in columns]
            joined = pc.binary_join_element_wise(*columns, separator)
        _, offset_buffer, data_buffer = joined.buffers()
        offsets = np.frombuffer(offset_buffer or bytes(8), np.int64)
        offsets = offsets[joined.offset :][: len(joined) + 1]
        return as_readonly(offsets), as_readonly(np.frombuffer(data_buffer or b"", np.uint8))

    @cached_property
    def _hash_table(self) -> Codes:
        table = np.zeros(2 << len(self).bit_length(), np.int32)
        self._insert_keys(table, start=0)
        return table

    def _insert_keys(self, table: Codes, start: int) -> None:
        """Insert the groups from index `start` on into the hash `table`."""
        offsets, data = self._joined_keys
        group_ids = np.empty(len(self) - start, np.int64)
        lookup_keys(table, offsets, data, offsets[start:], data, start + 1, group_ids)

    def _lookup_ids(self, queries: GroupIndex) -> Ints:
        """Like `find_ids`, for `queries` that have the same key types."""
        group_ids = np.empty(len(queries), np.int64)
        lookup_keys(self._hash_table, *self._joined_keys, *queries._joined_keys, 0, group_ids)
        return group_ids

    def _cast_keys(self, key_types: tuple[KeyType, ...]) -> GroupIndex:
        if key_types == self.key_types:
            return self
        keys = map(canonicalize_keys, self.keys, self.key_types, key_types)
        return GroupIndex(key_types, list(keys))

    def _cast_without_merging(self, key_types: tuple[KeyType, ...]) -> GroupIndex:
        """Cast so that distinct groups stay distinct, since they have separate statistics."""
        if key_types == self.key_types:
            return self
        if key_types not in self._cast_cache:
            keys = map(_cast_distinct_keys, self.keys, self.key_types, key_types)
            self._cast_cache[key_types] = GroupIndex(key_types, list(keys))
        return self._cast_cache[key_types]


def _encode_rows(columns: Sequence[pa.Array]) -> tuple[Codes, list[pa.Array]]:
    """Return each row's index into the distinct rows, and the columns of those."""
    codes, first_values = encode_values(columns[0])
    distinct_columns = [first_values]
    for column in columns[1:]:
        column_codes, values = encode_values(column)
        pair_codes = codes.astype(np.int64) * len(values) + column_codes
        codes, pairs = encode_values(wrap_as_arrow(pair_codes))
        row_indices, value_indices = np.divmod(view_as_numpy(pairs), len(values))
        distinct_columns = [array.take(wrap_as_arrow(row_indices)) for array in distinct_columns]
        distinct_columns.append(values.take(wrap_as_arrow(value_indices)))
    return codes, distinct_columns


def _cast_distinct_keys(keys: pa.Array, source_type: KeyType, key_type: KeyType) -> pa.Array:
    if canonicalize_keys(keys, source_type, key_type).equals(keys):
        return keys
    codes, distinct_keys = encode_values(keys)
    converted = canonicalize_distinct_keys(distinct_keys.to_pylist(), source_type, key_type)
    return build_string_array(converted.values()).take(wrap_as_arrow(codes))
