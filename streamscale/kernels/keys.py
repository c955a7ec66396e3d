"""Lookup tables that assign IDs to distinct keys. IDs start at 1, and 0 marks an empty entry."""

from typing import Any

import numpy as np

from streamscale.jit.compiler import kernel, subroutine, uint64
from streamscale.model.array_types import Bytes, Codes, Ints


@kernel
def encode_integers(values: Any, minimum: int, table: Codes, codes: Codes, first_rows: Ints) -> int:
    """Dictionary-encode `values` in order of first appearance, and return the distinct count.

    Args:
        minimum: The smallest of `values`.
        table: Zeroed scratch space, with an entry for each integer from `minimum` to the maximum.
        codes: Receives each row's code, starting at 0.
        first_rows: Receives, for each code, the first row that has it.
    """
    distinct_count = 0
    for row in range(len(values)):
        table_index = uint64(values[row] - minimum)
        if not table[table_index]:
            first_rows[distinct_count] = row
            distinct_count += 1
            table[table_index] = distinct_count
        codes[row] = table[table_index] - 1
    return distinct_count


@kernel
def lookup_keys(
    table: Codes,
    key_offsets: Ints,
    key_data: Bytes,
    query_offsets: Ints,
    query_data: Bytes,
    first_new_id: int,
    key_ids: Ints,
) -> None:
    """Write the ID of each queried byte string to `key_ids`, or 0 if `table` lacks it.

    Args:
        table: An open-addressing hash table of key IDs, whose size is a power of two.
        key_offsets: The offsets in `key_data` of the table's keys, in order of ID.
        query_offsets: The offsets in `query_data` of the strings to look up.
        first_new_id: If positive, the queries are the table's keys from this ID on, and those
            that are absent are inserted.
    """
    mask = uint64(len(table) - 1)
    # Hashing has a separate loop, so that the cache misses of the probes overlap.
    for i in range(len(key_ids)):
        key_ids[i] = _hash_bytes(query_data, query_offsets[i], query_offsets[i + 1]) & mask
    for i in range(len(key_ids)):
        query_start = query_offsets[i]
        length = query_offsets[i + 1] - query_start
        table_index = uint64(key_ids[i])
        while table[table_index]:
            key_id = table[table_index]
            key_start = key_offsets[uint64(key_id - 1)]
            if key_offsets[uint64(key_id)] - key_start == length:
                matched = 0
                while (
                    matched < length
                    and key_data[uint64(key_start + matched)]
                    == query_data[uint64(query_start + matched)]
                ):
                    matched += 1
                if matched == length:
                    break
            table_index = (table_index + uint64(1)) & mask
        if first_new_id > 0 and table[table_index] == 0:
            table[table_index] = first_new_id + i
        key_ids[i] = table[table_index]


@subroutine
def _hash_bytes(data: Bytes, start: int, stop: int) -> np.uint64:
    state = uint64(0)
    for index in range(uint64(start), uint64(stop)):
        state = (state + uint64(data[index]) + uint64(1)) * uint64(0x9E3779B97F4A7C15)
        state ^= state >> uint64(29)
    return state
