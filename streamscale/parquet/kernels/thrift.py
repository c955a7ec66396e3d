"""Decoding Thrift's compact protocol into rows of int64 words.

A row holds one struct. A number takes one word of it. A string, list or struct takes two, for its
span: the start and stop offsets of its bytes. Row `i` of a field map gives the wire type and the
word index of the field with ID `i`. Fields that the map lacks are skipped.

Decoding never raises. An offset past the end of `data` means that the input was truncated or
malformed, and every subroutine passes such an offset on.
"""

import numpy as np

from streamscale.jit.compiler import allocate_on_stack, gil_holding_kernel, int64, subroutine
from streamscale.model.array_types import Bytes, Ints

# The wire types of the compact protocol. In a field header, a boolean's type is also its value.
STOP = 0
BOOL = 1
BOOL_FALSE = 2
I8 = 3
I16 = 4
I32 = 5
I64 = 6
DOUBLE = 7
BINARY = 8
LIST = 9
SET = 10
MAP = 11
STRUCT = 12
UUID = 13
_INVALID_WIRE_TYPE = 14
ENUM_SET = 16  # only in field maps: a list of enum values, stored in one word as a bitmask

# The columns of a field map.
WIRE_TYPE = 0
WORD_INDEX = 1

ABSENT = -(2**63)  # the words of a field that the struct does not have
INVALID_OFFSET = 2**62
MAX_NESTING_DEPTH = 32  # Parquet's own structs nest 8 deep
LONG_LIST_MARKER = 15  # as the length in a list header, it means that a varint follows
_MAX_ENUM_BIT = 62  # stands for every enum value outside the range of the bitmask


@subroutine
def read_varint(data: Bytes, offset: int) -> tuple[int, int]:
    """Return the unsigned varint at `offset`, and the offset after it."""
    value = 0
    for shift in range(0, 70, 7):
        if offset >= len(data):
            break
        byte = int64(data[offset])
        offset += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, offset
    return 0, INVALID_OFFSET


@subroutine
def read_zigzag_varint(data: Bytes, offset: int) -> tuple[int, int]:
    """Return the signed varint at `offset`, and the offset after it."""
    zigzag, offset = read_varint(data, offset)
    magnitude = (zigzag >> 1) & (2**63 - 1)  # the mask makes the shift a logical one
    return magnitude ^ -(zigzag & 1), offset


@subroutine
def _read_length(data: Bytes, offset: int) -> tuple[int, int]:
    """Return the length of a string or container, and the offset after the length.

    Each item takes at least one byte, so a length above the remaining bytes is invalid.
    """
    length, offset = read_varint(data, offset)
    if 0 <= length <= len(data) - offset:
        return length, offset
    return 0, INVALID_OFFSET


@subroutine
def read_field_header(data: Bytes, offset: int, previous_id: int) -> tuple[int, int, int]:
    """Return a field's wire type, its ID and the offset of its value.

    A short header stores the ID as a delta from `previous_id`, the ID of the preceding field.
    """
    if offset >= len(data):
        return STOP, 0, INVALID_OFFSET
    byte = int64(data[offset])
    id_delta = byte >> 4
    if id_delta or byte == STOP:
        return byte & 15, previous_id + id_delta, offset + 1
    field_id, offset = read_zigzag_varint(data, offset + 1)
    if abs(field_id) <= 32768:
        return byte, field_id, offset
    return STOP, 0, INVALID_OFFSET


@subroutine
def read_list_header(data: Bytes, offset: int) -> tuple[int, int, int]:
    """Return the wire type of a list's items, its length and the offset of its first item."""
    if offset >= len(data) or data[offset] & 15 > UUID:
        return STOP, 0, INVALID_OFFSET
    byte = int64(data[offset])
    if byte >> 4 != LONG_LIST_MARKER:
        return byte & 15, byte >> 4, offset + 1
    length, offset = _read_length(data, offset + 1)
    return byte & 15, length, offset


@subroutine
def skip_value(data: Bytes, offset: int, wire_type: int) -> int:
    """Return the offset after the field value of type `wire_type` that starts at `offset`."""
    # A stack of the open containers. A struct has no item count, and is marked by -1. Item types
    # alternate between the high and the low four bits, as the keys and values of a map do.
    remaining_counts = allocate_on_stack(MAX_NESTING_DEPTH, np.int64)
    item_type_pairs = allocate_on_stack(MAX_NESTING_DEPTH, np.int64)
    depth = 0
    while offset <= len(data):
        # Skip a scalar, or open a container.
        if I16 <= wire_type <= I64:
            _, offset = read_varint(data, offset)
        elif wire_type == BINARY:
            length, offset = _read_length(data, offset)
            offset += length
        elif LIST <= wire_type <= STRUCT:
            if depth == MAX_NESTING_DEPTH:
                return INVALID_OFFSET
            item_count = -1
            type_pair = -1
            if wire_type == MAP:
                item_count, offset = _read_length(data, offset)
                if item_count and offset < len(data):
                    item_count *= 2
                    type_pair = int64(data[offset])
                    offset += 1
            elif wire_type != STRUCT:
                item_type, item_count, offset = read_list_header(data, offset)
                type_pair = item_type << 4 | item_type
            remaining_counts[depth] = item_count
            item_type_pairs[depth] = type_pair
            depth += 1
        elif wire_type == I8:
            offset += 1
        elif wire_type == DOUBLE:
            offset += 8
        elif wire_type == UUID:
            offset += 16
        elif wire_type != BOOL and wire_type != BOOL_FALSE:
            return INVALID_OFFSET

        # Find the type of the next value, and close the containers that have ended.
        wire_type = STOP
        while depth and wire_type == STOP:
            remaining_count = remaining_counts[depth - 1]
            if remaining_count < 0:
                wire_type, _, offset = read_field_header(data, offset, int64(0))
            elif remaining_count > 0:
                remaining_counts[depth - 1] -= 1
                shift = 0 if remaining_count & 1 else 4
                wire_type = (item_type_pairs[depth - 1] >> shift) & 15
                if wire_type == STOP:
                    wire_type = _INVALID_WIRE_TYPE
                wire_type = max(wire_type, I8)  # a boolean in a container takes one byte
            if wire_type == STOP:
                depth -= 1
        if wire_type == STOP:
            return offset
    return INVALID_OFFSET


@subroutine
def read_value(
    data: Bytes, offset: int, wire_type: int, expected_type: int, words: Ints, word_index: int
) -> int:
    """Store the field value at `offset` in `words` at `word_index`, and return the offset after it.

    The value is only skipped if its `wire_type` does not match `expected_type`.
    """
    if expected_type == wire_type and I16 <= wire_type <= I64:
        number, offset = read_zigzag_varint(data, offset)
        words[word_index] = number
        if wire_type == I64 or -(2**31) <= number < 2**31:
            return offset
        return INVALID_OFFSET

    stop = skip_value(data, offset, wire_type)
    if stop > len(data):
        return INVALID_OFFSET
    if expected_type == BOOL and wire_type <= BOOL_FALSE:
        words[word_index] = wire_type == BOOL
    elif expected_type == ENUM_SET and wire_type == LIST:
        _, length, offset = read_list_header(data, offset)
        words[word_index] = 0
        for _ in range(length):
            member, offset = read_zigzag_varint(data, offset)
            bit = member if 0 <= member < _MAX_ENUM_BIT else _MAX_ENUM_BIT
            words[word_index] |= 1 << bit
    elif expected_type == wire_type:
        if wire_type == BINARY:  # the span of a string excludes its length
            _, offset = _read_length(data, offset)
        words[word_index] = offset
        words[word_index + 1] = stop
    return stop


@subroutine
def read_struct(data: Bytes, offset: int, field_map: Ints, row: Ints) -> int:
    """Store the mapped fields of the struct at `offset` in `row`. Return the offset after it."""
    wire_type, field_id, offset = read_field_header(data, offset, int64(0))
    while wire_type != STOP:
        map_index = field_id if 0 < field_id < len(field_map) else 0  # no field has ID 0
        expected_type = field_map[map_index, WIRE_TYPE]
        word_index = field_map[map_index, WORD_INDEX]
        offset = read_value(data, offset, wire_type, expected_type, row, word_index)
        wire_type, field_id, offset = read_field_header(data, offset, field_id)
    return offset


@gil_holding_kernel
def read_structs(
    data: Bytes, offsets: Ints, list_lengths: Ints, field_map: Ints, rows: Ints
) -> int:
    """Decode structs into consecutive `rows`. Return their number, or -1 if one is malformed.

    If `list_lengths` is empty, each of `offsets` points to a struct. Otherwise each points to a
    list of structs, and `list_lengths` receives its length. An ABSENT offset gives a struct with
    no fields, or an empty list. The first two words of a row receive the span of its struct.
    If `rows` is empty, the structs are only counted.
    """
    row_index = 0
    for i in range(len(offsets)):
        offset = offsets[i]
        struct_count = 1
        if len(list_lengths):
            if offset == ABSENT:
                list_lengths[i] = 0
                continue
            item_type, struct_count, offset = read_list_header(data, offset)
            list_lengths[i] = struct_count
            if offset > len(data) or (struct_count and item_type != STRUCT):
                return -1
        for row in rows[row_index : row_index + struct_count]:
            for word_index in range(len(row)):
                row[word_index] = ABSENT
            if offset != ABSENT:
                row[0] = offset
                offset = read_struct(data, offset, field_map, row)
                row[1] = offset
            if offset > len(data):
                return -1
        row_index += struct_count
    return row_index


@subroutine
def copy_bytes(source: Bytes, out: Bytes, offset: int) -> int:
    """Copy `source` into `out` at `offset`, and return the offset after the copy."""
    target = out[offset : offset + len(source)]
    for i in range(len(source)):
        target[i] = source[i]
    return offset + len(source)
