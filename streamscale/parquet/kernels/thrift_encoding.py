"""Encoding rows of int64 words as Thrift structs. `kernels.thrift` describes rows and field maps.

Each subroutine writes at an offset, and returns the offset after the bytes that it wrote.
"""

from streamscale.jit.compiler import int64, kernel, subroutine
from streamscale.model.array_types import Bytes, Ints
from streamscale.parquet.kernels.thrift import (
    ABSENT,
    BINARY,
    BOOL,
    BOOL_FALSE,
    ENUM_SET,
    I32,
    INVALID_OFFSET,
    LIST,
    LONG_LIST_MARKER,
    STOP,
    STRUCT,
    WIRE_TYPE,
    WORD_INDEX,
    copy_bytes,
    read_field_header,
    skip_value,
)

_MAX_FIELD_BYTES = 16  # a field header and one varint
_MAX_ENUM_SET_BYTES = 80
_EXTENSION_FIELD_IDS = (32767, -16384)  # Parquet's extension field, as specified and first written


@subroutine
def write_varint(out: Bytes, offset: int, value: int) -> int:
    """Write `value` as an unsigned 64-bit varint."""
    while value & ~0x7F:
        out[offset] = (value & 0x7F) | 0x80
        value = (value >> 7) & (2**57 - 1)  # the mask makes the shift a logical one
        offset += 1
    out[offset] = value
    return offset + 1


@subroutine
def _write_zigzag_varint(out: Bytes, offset: int, value: int) -> int:
    return write_varint(out, offset, (value << 1) ^ (value >> 63))


@subroutine
def _write_field_header(
    out: Bytes, offset: int, wire_type: int, field_id: int, previous_id: int
) -> int:
    """Write a field header, in one byte if `field_id` is at most 15 above `previous_id`."""
    id_delta = field_id - previous_id
    if 0 < id_delta < 16:
        out[offset] = (id_delta << 4) | wire_type
        return offset + 1
    out[offset] = wire_type
    return _write_zigzag_varint(out, offset + 1, field_id)


@subroutine
def _write_list_header(out: Bytes, offset: int, item_type: int, length: int) -> int:
    out[offset] = (min(length, LONG_LIST_MARKER) << 4) | item_type
    if length < LONG_LIST_MARKER:
        return offset + 1
    return write_varint(out, offset + 1, length)


@subroutine
def _write_enum_set(out: Bytes, offset: int, bitmask: int) -> int:
    """Write the positions of the set bits of `bitmask` as a list of i32."""
    member_count = int64(0)
    bit_length = int64(0)
    while bitmask >> bit_length:
        member_count += (bitmask >> bit_length) & 1
        bit_length += 1
    offset = _write_list_header(out, offset, int64(I32), member_count)
    for member in range(bit_length):
        if (bitmask >> member) & 1:
            offset = _write_zigzag_varint(out, offset, member)
    return offset


@subroutine
def write_fields(
    data: Bytes,
    field_map: Ints,
    row: Ints,
    field_ids: range,
    previous_id: int,
    out: Bytes,
    offset: int,
) -> tuple[int, int]:
    """Write the fields among `field_ids` that `row` has. The spans in `row` refer to `data`.

    `previous_id` is the ID of the field that precedes `offset` in `out`, or 0. Return the ID of the
    last field written, and the offset after it.
    """
    for field_id in field_ids:
        field_type = field_map[field_id, WIRE_TYPE]
        word_index = field_map[field_id, WORD_INDEX]
        value = row[word_index]
        if field_type == STOP or value == ABSENT:
            continue
        wire_type = field_type
        if field_type == ENUM_SET:
            wire_type = LIST
        elif field_type == BOOL and not value:
            wire_type = BOOL_FALSE
        offset = _write_field_header(out, offset, wire_type, field_id, previous_id)
        previous_id = field_id

        if field_type == ENUM_SET:
            offset = _write_enum_set(out, offset, value)
        elif field_type >= BINARY:  # `value` is the start of a span
            stop = row[word_index + 1]
            if field_type == BINARY:
                offset = write_varint(out, offset, stop - value)
            offset = copy_bytes(data[value:stop], out, offset)
        elif field_type != BOOL:
            offset = _write_zigzag_varint(out, offset, value)
    return previous_id, offset


@subroutine
def _write_struct(data: Bytes, field_map: Ints, row: Ints, offset: int) -> int:
    """Write the fields of `row`, and the unmapped fields of the struct that it was decoded from.

    The two are merged by field ID, because some readers require ascending IDs.
    """
    source_offset = INVALID_OFFSET if row[0] == ABSENT else row[0]
    source_id = int64(0)
    previous_id = int64(0)
    next_mapped_id = int64(1)
    while True:
        wire_type, source_id, value_start = read_field_header(data, source_offset, source_id)
        stop_id = len(field_map) if wire_type == STOP else min(source_id, len(field_map))
        preceding_ids = range(next_mapped_id, stop_id)
        previous_id, offset = write_fields(
            data, field_map, row, preceding_ids, previous_id, data, offset
        )
        next_mapped_id = max(next_mapped_id, stop_id)
        if wire_type == STOP:
            data[offset] = STOP
            return offset + 1

        source_offset = skip_value(data, value_start, wire_type)
        is_mapped = 0 < source_id < len(field_map) and field_map[source_id, WIRE_TYPE] != STOP
        if not is_mapped and source_id not in _EXTENSION_FIELD_IDS:
            offset = _write_field_header(data, offset, wire_type, source_id, previous_id)
            offset = copy_bytes(data[value_start:source_offset], data, offset)
            previous_id = source_id


@subroutine
def _compute_struct_capacity(field_map: Ints, row: Ints) -> int:
    """Return an upper bound on the number of bytes that `_write_struct` writes for `row`."""
    source_size = row[1] - row[0]
    capacity: int = 1 + 4 * source_size  # the header of a copied field may grow from 1 byte to 4
    for field_id in range(len(field_map)):
        field_type = field_map[field_id, WIRE_TYPE]
        word_index = field_map[field_id, WORD_INDEX]
        if field_type == ENUM_SET:
            capacity += _MAX_ENUM_SET_BYTES
        elif field_type >= BINARY:
            capacity += _MAX_FIELD_BYTES + (row[word_index + 1] - row[word_index])
        elif field_type != STOP:
            capacity += _MAX_FIELD_BYTES
    return capacity


@kernel
def write_structs(
    data: Bytes, offset: int, list_lengths: Ints, field_map: Ints, rows: Ints, spans: Ints
) -> int:
    """Encode `rows` into `data` at `offset`, and return the offset after them.

    If `list_lengths` is empty, each row becomes a struct. Otherwise consecutive rows are grouped
    into lists of these lengths. `spans` receives the start and stop of each struct or list.
    If the result exceeds `len(data)`, nothing was written, and it is the length that `data` needs.
    """
    required_length = offset + _MAX_FIELD_BYTES * len(list_lengths)
    for row in rows:
        required_length += _compute_struct_capacity(field_map, row)
    if required_length > len(data):
        return required_length

    row_index = 0
    for i in range(len(spans)):
        spans[i, 0] = offset
        struct_count = 1
        if len(list_lengths):
            struct_count = list_lengths[i]
            offset = _write_list_header(data, offset, int64(STRUCT), struct_count)
        for row in rows[row_index : row_index + struct_count]:
            offset = _write_struct(data, field_map, row, offset)
        row_index += struct_count
        spans[i, 1] = offset
    return offset
