"""Validating nested Thrift structs and decoding them into one table per struct type, in one pass.

All tables lie in one array of int64 words. `kernels.thrift` describes their rows.
"""

from typing import Any

import numpy as np

from streamscale.errors import FormatError
from streamscale.jit.compiler import allocate_on_stack, int64, kernel, subroutine
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet.kernels.records import build_record_dtype
from streamscale.parquet.kernels.thrift import (
    ABSENT,
    BOOL,
    BOOL_FALSE,
    ENUM_SET,
    I16,
    I64,
    LIST,
    STOP,
    read_field_header,
    read_list_header,
    read_value,
)

_MAX_LAYOUT_DEPTH = 8  # only declared structs are entered, so the input cannot exceed this
_UNKNOWN_FIELD_ID = 0  # stands for every field that has no rule


class FieldRule:
    """How to decode one field of a struct."""

    wire_type: int
    word_index: int  # where the field is stored in the struct's row
    item_type: int  # for a list, the wire type of its items; STOP if that is not validated
    child_table: int  # the table of the structs that the field contains; 0 if they are skipped


class StructTable:
    """The rows of one struct type. Rows beyond the capacity are counted, and share a spare row."""

    required_ids: int  # a bitmask of the IDs of the required fields
    words_per_row: int
    start: int  # the index of the table's first word
    row_capacity: int
    row_count: int


FIELD_RULE = build_record_dtype(FieldRule)
STRUCT_TABLE = build_record_dtype(StructTable)


@kernel
def parse_nested_structs(
    data: Bytes, spans: Ints, rules: Records, tables: Records, words: Ints, end_offsets: Ints
) -> None:
    """Decode the root struct in each of `spans`, and all structs within it, into `words`.

    `tables[0]` describes the root type, and `rules[table_index, field_id]` is a FIELD_RULE.
    `end_offsets` receives the offset at which each root struct ended.
    """
    for i in range(len(spans)):
        end_offsets[i] = _parse_root_struct(data[: spans[i, 1]], spans[i, 0], rules, tables, words)


@subroutine
def _parse_root_struct(
    data: Bytes, offset: int, rules: Records, tables: Records, words: Ints
) -> int:
    """Decode the struct at `offset` and its descendants, and return the offset after it."""
    # A stack with one entry for each open struct.
    table_indices = allocate_on_stack(_MAX_LAYOUT_DEPTH, np.int64)
    row_starts = allocate_on_stack(_MAX_LAYOUT_DEPTH, np.int64)
    current_ids = allocate_on_stack(_MAX_LAYOUT_DEPTH, np.int64)
    seen_id_masks = allocate_on_stack(_MAX_LAYOUT_DEPTH, np.int64)
    pending_children = allocate_on_stack(_MAX_LAYOUT_DEPTH, np.int64)  # in the current field
    depth = int64(0)
    table_indices[0] = current_ids[0] = seen_id_masks[0] = pending_children[0] = 0
    row_starts[0] = _append_row(tables[0], words, offset)
    while True:
        table_index = table_indices[depth]
        row_start = row_starts[depth]
        if pending_children[depth]:
            pending_children[depth] -= 1
            child_table = rules[table_index, current_ids[depth]].child_table
            depth += 1
            table_indices[depth] = child_table
            row_starts[depth] = _append_row(tables[child_table], words, offset)
            current_ids[depth] = seen_id_masks[depth] = pending_children[depth] = 0
            continue

        wire_type, field_id, offset = read_field_header(data, offset, current_ids[depth])
        if offset > len(data):
            raise FormatError("the footer is malformed: a Thrift field is invalid or truncated")
        if wire_type == STOP:
            if tables[table_index].required_ids & ~seen_id_masks[depth]:
                raise FormatError("a struct in the footer lacks a required field")
            # The source span is needed only to copy unknown fields when the row is encoded.
            if seen_id_masks[depth] & (1 << _UNKNOWN_FIELD_ID):
                words[row_start + 1] = offset
            else:
                words[row_start] = ABSENT
            if depth == 0:
                return offset
            depth -= 1
            parent_rule = rules[table_indices[depth], current_ids[depth]]
            words[row_starts[depth] + parent_rule.word_index + 1] = offset  # extends the span
            continue

        current_ids[depth] = field_id
        has_rule = 0 < field_id < rules.shape[1]
        if not (has_rule and _is_expected_type(wire_type, rules[table_index, field_id].wire_type)):
            field_id = _UNKNOWN_FIELD_ID  # other readers also skip a field of the wrong type
        elif seen_id_masks[depth] >> field_id & 1:
            raise FormatError("a struct in the footer repeats a field")
        seen_id_masks[depth] |= 1 << field_id

        rule = rules[table_index, field_id]
        word_index = row_start + rule.word_index
        item_count = 1
        items_offset = offset
        if wire_type == LIST and rule.item_type:
            item_type, item_count, items_offset = read_list_header(data, offset)
            are_integers = I16 <= item_type <= I64 and I16 <= rule.item_type <= I64
            if item_count and item_type != rule.item_type and not are_integers:
                raise FormatError("the footer is malformed: a list has the wrong item type")
        if rule.child_table:
            words[word_index] = offset
            words[word_index + 1] = items_offset
            pending_children[depth] = item_count
            offset = items_offset
        else:
            offset = read_value(data, offset, wire_type, rule.wire_type, words, word_index)


@subroutine
def _is_expected_type(wire_type: int, expected_type: int) -> bool:
    return (
        wire_type == expected_type
        or (wire_type == BOOL_FALSE and expected_type == BOOL)
        or (wire_type == LIST and expected_type == ENUM_SET)
    )


@subroutine
def _append_row(table: Any, words: Ints, source_offset: int) -> int:
    """Add an empty row to `table` for the struct at `source_offset`. Return its start index."""
    row_start: int = table.start + min(table.row_count, table.row_capacity) * table.words_per_row
    table.row_count += 1
    for word_index in range(row_start, row_start + table.words_per_row):
        words[word_index] = ABSENT
    words[row_start] = source_offset
    return row_start
