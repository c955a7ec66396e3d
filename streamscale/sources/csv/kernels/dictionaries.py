"""Finding the distinct fields of each column of a block, so that each is converted only once.

The result depends only on the text, so a block that is parsed again gets the same dictionaries.

`entry_counts` has the number of distinct fields of each column, or NO_DICTIONARY if they do not
repeat enough. `entry_rows[column, entry]` is the first row that holds an entry.
"""

from typing import Any

import numpy as np

from streamscale.jit.compiler import allocate_on_stack, int64, kernel, subroutine, uint64
from streamscale.jit.intrinsics import force_inlining
from streamscale.model.array_types import Bytes, Codes, Ints
from streamscale.parquet.kernels.records import MIN_USES_PER_ENTRY
from streamscale.parquet.kernels.rle_decoding import load_word
from streamscale.sources.csv.kernels.rows import TILE_ROWS, FieldStarts, get_field_range

NO_DICTIONARY = -1
MAX_PROBES = 64

_MAX_ENTRIES = (1 << 15) - 1
_ROWS_PER_SPARE_ENTRY = 32
_HASH_MULTIPLIER = 0x9E37_79B9_7F4A_7C15  # 2^64 divided by the golden ratio
_HASHED_KEY_BIT = 1 << 62


@subroutine
def compute_max_entry_count(row_count: int, encoded_row_count: int) -> int:
    """Return how many entries the first `encoded_row_count` of `row_count` rows may have.

    The limit grows with the rows, so that little work is lost on a column of distinct fields.
    """
    spare_count = row_count // _ROWS_PER_SPARE_ENTRY
    return min(spare_count + encoded_row_count // MIN_USES_PER_ENTRY, _MAX_ENTRIES)


@kernel
def encode_fields(
    text: Bytes,
    field_starts: FieldStarts,
    first_column: int,
    hash_bits: int,
    buckets: Any,
    keys: Any,
    entry_counts: Ints,
    entry_rows: Codes,
    codes: Any,
) -> None:
    """Fill the zeroed `entry_counts`, and `entry_rows`. Store each field's entry index in `codes`.

    The arrays from `buckets` on have a row for each of some columns, from `first_column` on. A row
    of the zeroed uint16 `buckets` is a hash table of `2**hash_bits + MAX_PROBES` items, each an
    entry index plus 1. `keys` has a uint64 for each entry. It and `entry_rows` have space for one
    entry more than `compute_max_entry_count` allows.
    """
    row_count = len(field_starts)
    hash_shift = uint64(64 - hash_bits)
    key_buffer = allocate_on_stack(TILE_ROWS, np.uint64)
    for first_row in range(0, row_count, TILE_ROWS):
        stop_row = min(first_row + TILE_ROWS, row_count)
        max_entry_count = compute_max_entry_count(row_count, stop_row)
        tile_keys = key_buffer[: stop_row - first_row]
        for column in range(len(entry_counts)):
            if entry_counts[column] == NO_DICTIONARY:
                continue
            for i in range(len(tile_keys)):
                start, stop = get_field_range(field_starts, first_row + i, first_column + column)
                tile_keys[i] = _compute_key(text, start, stop)
            table = (hash_shift, buckets[column], keys[column], entry_rows[column])
            tile_codes = codes[column][first_row:stop_row]
            entry_count = entry_counts[column]
            i = _encode_known_keys(table, tile_keys, int64(0), tile_codes)
            while i < len(tile_keys):
                field = (first_row + i, first_column + column, tile_keys[i])
                code = _find_or_insert(table, text, field_starts, field, entry_count)
                if not 0 <= code < max_entry_count:
                    entry_count = NO_DICTIONARY
                    break
                tile_codes[i] = code
                entry_count += code == entry_count
                i = _encode_known_keys(table, tile_keys, i + 1, tile_codes)
            entry_counts[column] = entry_count


@subroutine
def count_values(entry_count: int, row_count: int) -> int:
    """Return the number of fields to convert in a column: its entries, or else all its rows."""
    return row_count if entry_count == NO_DICTIONARY else entry_count


@subroutine
def get_value_range(
    field_starts: FieldStarts, entry_rows: Codes, entry_count: int, column: int, index: int
) -> tuple[int, int]:
    """Return the range of the field at `index` among those that `count_values` counts."""
    force_inlining()
    row = index if entry_count == NO_DICTIONARY else entry_rows[uint64(column), uint64(index)]
    return get_field_range(field_starts, row, column)


@subroutine
def _encode_known_keys(table: Any, tile_keys: Any, start: int, tile_codes: Any) -> int:
    """Set `tile_codes` from `start` on, and return the index of the first key that needs a search.

    Nearly all keys are exact and in their first bucket, and this loop for them stays in registers.
    """
    hash_shift, buckets, keys, _ = table
    for i in range(uint64(start), uint64(len(tile_keys))):
        key = tile_keys[i]
        entry_number = buckets[key * uint64(_HASH_MULTIPLIER) >> hash_shift]
        code = uint64(entry_number) - uint64(1)
        if not entry_number or keys[code] != key or key & uint64(_HASHED_KEY_BIT):
            return int64(i)
        tile_codes[i] = code
    return len(tile_keys)


@subroutine
def _find_or_insert(
    table: Any, text: Bytes, field_starts: FieldStarts, field: Any, entry_count: int
) -> int:
    """Return the code of `field`, which is `entry_count` if it is new, or -1 after MAX_PROBES.

    `field` is a row, a column and a key.
    """
    force_inlining()
    hash_shift, buckets, keys, entry_rows = table
    row, column, key = field
    first_bucket = key * uint64(_HASH_MULTIPLIER) >> hash_shift
    for bucket in range(first_bucket, first_bucket + uint64(MAX_PROBES)):
        if not buckets[bucket]:
            buckets[bucket] = entry_count + 1
            keys[entry_count] = key
            entry_rows[entry_count] = row
            return entry_count
        code = uint64(buckets[bucket]) - uint64(1)
        if keys[code] != key:
            continue
        if not key & uint64(_HASHED_KEY_BIT):
            return int64(code)
        start, stop = get_field_range(field_starts, row, column)
        entry_start, entry_stop = get_field_range(field_starts, entry_rows[code], column)
        if _are_equal(text, start, stop, entry_start, entry_stop):
            return int64(code)
    return -1


@subroutine
def _compute_key(text: Bytes, start: int, stop: int) -> Any:
    """Return a field of up to seven bytes with its size, or else a hash with _HASHED_KEY_BIT."""
    force_inlining()
    size = uint64(stop - start)
    if size < uint64(8):
        # The empty fields that pad a short row may start beyond the text.
        word = load_word(text, uint64(min(start, len(text) - 8)))
        return word & ((uint64(1) << size * uint64(8)) - uint64(1)) | size << uint64(56)
    state = size ^ load_word(text, uint64(stop - 8))
    while start < stop - 8:
        state *= uint64(_HASH_MULTIPLIER)
        state ^= state >> uint64(32) ^ load_word(text, uint64(start))
        start += 8
    return state ^ state >> uint64(32) | uint64(_HASHED_KEY_BIT)


@subroutine
def _are_equal(text: Bytes, start: int, stop: int, other_start: int, other_stop: int) -> bool:
    """Compare two fields of at least eight bytes."""
    force_inlining()
    if stop - start != other_stop - other_start:
        return False
    difference = load_word(text, uint64(stop - 8)) ^ load_word(text, uint64(other_stop - 8))
    while start < stop - 8:
        difference |= load_word(text, uint64(start)) ^ load_word(text, uint64(other_start))
        start += 8
        other_start += 8
    return bool(difference == 0)
