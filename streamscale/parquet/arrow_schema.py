"""The Arrow schema that writers embed in a footer, in which polars declares 128-bit integers.

pyarrow rejects a whole schema for one such field. So they are declared as 64-bit for pyarrow,
which then reads their 16 bytes as binary, and as 128-bit again in an output.
"""

import base64
import binascii
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from streamscale.errors import FormatError

_CONTINUATION = b"\xff" * 4
# Field indexes and a union member in Arrow's Message.fbs and Schema.fbs.
_MESSAGE_HEADER = 2
_SCHEMA_FIELDS = 1
_FIELD_TYPE_ID = 2
_FIELD_TYPE = 3
_FIELD_CHILDREN = 5
_INT_BIT_WIDTH = 0
_INT_TYPE_ID = 2


class EmbeddedSchema(NamedTuple):
    """The value of a footer's `ARROW:schema` key, in a form that pyarrow accepts."""

    schema: pa.Schema
    int128_indexes: frozenset[int] = frozenset()
    """The fields that are 128-bit integers, numbered depth first."""

    @classmethod
    def decode(cls, encoded: bytes) -> EmbeddedSchema:
        """Parse `encoded`, a base64-encoded Arrow IPC message."""
        try:
            message = bytearray(base64.b64decode(encoded, validate=True))
            try:
                return cls(pa.ipc.read_schema(pa.py_buffer(message)))
            except pa.ArrowNotImplementedError:
                int128_indexes = _patch_bit_widths(message)
            return cls(pa.ipc.read_schema(pa.py_buffer(message)), int128_indexes)
        except (binascii.Error, struct.error, RecursionError) as error:
            raise FormatError("its embedded Arrow schema is malformed") from error

    def encode(self) -> bytes:
        """Return the base64-encoded message, with the 128-bit integer fields restored."""
        message = bytearray(self.schema.serialize())
        if self.int128_indexes:
            offsets = _find_bit_widths(message)
            for index in self.int128_indexes:
                struct.pack_into("<i", message, offsets[index], 128)
        return base64.b64encode(message)


@lru_cache(maxsize=16)
def narrow_int128_fields(encoded: bytes) -> bytes:
    """Return an embedded schema of the same length that pyarrow accepts."""
    if not EmbeddedSchema.decode(encoded).int128_indexes:
        return encoded
    message = bytearray(base64.b64decode(encoded))
    _patch_bit_widths(message)
    return base64.b64encode(message)


def _patch_bit_widths(message: bytearray) -> frozenset[int]:
    """Declare each 128-bit integer as 64-bit, in place. Return the indexes of those fields."""
    indexes = set()
    for index, offset in _find_bit_widths(message).items():
        if _read_integer("<i", message, offset) == 128:
            struct.pack_into("<i", message, offset, 64)
            indexes.add(index)
    return frozenset(indexes)


def _find_bit_widths(message: bytearray) -> dict[int, int]:
    """Return the offset of the bit width of each integer field, by the field's index."""
    root = _resolve_offset(message, 8 if message.startswith(_CONTINUATION) else 4)
    schema = _resolve_offset(message, _find_member(message, root, _MESSAGE_HEADER))
    offsets = {}
    for index, field in enumerate(_iter_fields(message, schema, _SCHEMA_FIELDS)):
        if index > len(message):  # fields share children, which no writer does
            raise FormatError("its embedded Arrow schema is malformed")
        type_id = _read_integer("B", message, _find_member(message, field, _FIELD_TYPE_ID))
        if type_id == _INT_TYPE_ID:
            int_type = _resolve_offset(message, _find_member(message, field, _FIELD_TYPE))
            offsets[index] = _find_member(message, int_type, _INT_BIT_WIDTH)
    return offsets


def _iter_fields(message: bytearray, table: int, member_index: int) -> Iterator[int]:
    """Yield the offset of each field in a vector of `table`, followed by its descendants'."""
    if member := _find_member(message, table, member_index):
        vector = _resolve_offset(message, member)
        for index in range(_read_integer("<I", message, vector)):
            field = _resolve_offset(message, vector + 4 * (index + 1))
            yield field
            yield from _iter_fields(message, field, _FIELD_CHILDREN)


def _find_member(message: bytearray, table: int, member_index: int) -> int:
    """Return the offset of a member of a FlatBuffers table, or 0 if it is absent."""
    vtable = table - _read_integer("<i", message, table)
    entry = 4 + 2 * member_index
    if entry >= _read_integer("<H", message, vtable):
        return 0
    distance = _read_integer("<H", message, vtable + entry)
    return table + distance if distance else 0


def _resolve_offset(message: bytearray, offset: int) -> int:
    """Return the target of the relative FlatBuffers pointer that is stored at `offset`."""
    return offset + _read_integer("<I", message, offset)


def _read_integer(struct_format: str, message: bytearray, offset: int) -> int:
    return int(struct.unpack_from(struct_format, message, offset)[0])
