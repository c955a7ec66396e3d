"""Thrift structs as NumPy records, so that one array operation edits a field of many structs.

A numeric field is an int64. A string, list or struct is a SPAN: the start and stop offsets of its
bytes in a `ThriftBuffer`. A field that the struct does not have is ABSENT.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streamscale.errors import FormatError
from streamscale.kernels.arena import Arena
from streamscale.model.array_types import Bytes, Ints, Records
from streamscale.parquet.kernels import thrift as thrift_decoding
from streamscale.parquet.kernels import thrift_encoding, thrift_parsing
from streamscale.parquet.kernels.thrift import (
    ABSENT,
    BINARY,
    ENUM_SET,
    STOP,
    STRUCT,
    WIRE_TYPE,
    WORD_INDEX,
)

SPAN = np.dtype([("start", np.int64), ("stop", np.int64)])
NO_SPAN = np.array((ABSENT, ABSENT), SPAN)
ZERO_OFFSET = np.zeros(1, np.int64)
"""As `offsets`, it selects the one struct or list at the start of a buffer."""

_MAX_FIELD_ID = 19
_WORD_BYTES = 8
_TYPICAL_STRUCT_BYTES = 48  # input with smaller structs is parsed a second time, with more capacity
_NO_LISTS = np.empty(0, np.int64)
_EMPTY_MATRIX = np.empty((0, 2), np.int64)


class ThriftField(NamedTuple):
    field_id: int
    wire_type: int
    content: StructLayout | int = STOP
    """For `NestedStructParser`: the layout of the field's structs, or its list's item type."""
    is_required: bool = False


def require_field(field_id: int, wire_type: int, content: StructLayout | int = STOP) -> ThriftField:
    """Declare a field whose absence `NestedStructParser` rejects."""
    return ThriftField(field_id, wire_type, content, is_required=True)


class StructLayout:
    """The declared fields of a Thrift struct, and the record dtype that stores them.

    Args:
        min_encoded_bytes: The smallest size of a valid struct. It bounds the length that a list of
            these structs may claim.
        dtype: An existing dtype that has all of `fields`. The default has `fields` and "source",
            the span of the encoded struct, from which undeclared fields are copied on writing.
        fields: A `ThriftField`, or a tuple of its arguments, for each record field.
    """

    def __init__(
        self, min_encoded_bytes: int = 1, dtype: np.dtype | None = None, **fields: tuple[Any, ...]
    ) -> None:
        self.min_encoded_bytes = min_encoded_bytes
        self.fields = {name: ThriftField(*field) for name, field in fields.items()}
        self.dtype = dtype or self._build_dtype()
        self.field_map = np.zeros((_MAX_FIELD_ID + 1, 2), np.int64)
        """For each field ID, the wire type and the index of the field's first word in a record."""
        for name, field in self.fields.items():
            byte_offset = self.dtype.fields[name][1]  # type: ignore[index]
            self.field_map[field.field_id] = field.wire_type, byte_offset // _WORD_BYTES

    def create_records(self, count: int) -> Records:
        """Return `count` records in which every field is absent."""
        return np.full(count * self.dtype.itemsize // _WORD_BYTES, ABSENT).view(self.dtype)

    def _build_dtype(self) -> np.dtype:
        record_fields: list[tuple[str, Any]] = [("source", SPAN)]
        for name, field in self.fields.items():
            is_span = BINARY <= field.wire_type < ENUM_SET
            record_fields.append((name, SPAN if is_span else np.int64))
        return np.dtype(record_fields)


class NestedStructParser:
    """Validates a `root` struct and all structs within it, and decodes them in one pass.

    Only the structs of `output_layouts` are returned.
    """

    def __init__(self, root: StructLayout, output_layouts: Sequence[StructLayout]) -> None:
        layouts = [root]
        for layout in layouts:  # a breadth-first traversal: the list grows during the loop
            contents = (field.content for field in layout.fields.values())
            layouts += [content for content in contents if isinstance(content, StructLayout)]
        self._output_layouts = output_layouts
        self._output_indices = [layouts.index(layout) for layout in output_layouts]

        self._rules = np.zeros((len(layouts), _MAX_FIELD_ID + 1), thrift_parsing.FIELD_RULE)
        self._tables = np.zeros(len(layouts), thrift_parsing.STRUCT_TABLE)
        for layout, rules, table in zip(layouts, self._rules, self._tables, strict=True):
            rules["wire_type"] = layout.field_map[:, WIRE_TYPE]
            rules["word_index"] = layout.field_map[:, WORD_INDEX]
            table["words_per_row"] = layout.dtype.itemsize // _WORD_BYTES
            for field in layout.fields.values():
                if field.is_required:
                    table["required_ids"] |= 1 << field.field_id
                if isinstance(field.content, StructLayout):
                    rules["item_type"][field.field_id] = STRUCT
                    rules["child_table"][field.field_id] = layouts.index(field.content)
                else:
                    rules["item_type"][field.field_id] = field.content

    def parse(self, data: Bytes, spans: Records) -> tuple[list[Records], Ints]:
        """Decode one root struct from each of `spans` of `data`.

        Return the records of each output layout, and the offset at which each root struct ended.
        """
        tables = self._tables.copy()
        outputs = self._output_indices
        end_offsets = np.empty(len(spans), np.int64)
        tables["row_capacity"][outputs] = len(data) // _TYPICAL_STRUCT_BYTES + 8 * len(spans)
        while True:
            word_counts = (tables["row_capacity"] + 1) * tables["words_per_row"]
            tables["start"] = np.cumsum(word_counts) - word_counts
            tables["row_count"] = 0
            words = np.empty(word_counts.sum(), np.int64)
            thrift_parsing.parse_nested_structs(
                data, view_as_int64_rows(spans), self._rules, tables, words, end_offsets
            )
            if (tables["row_count"] <= tables["row_capacity"])[outputs].all():
                break
            tables["row_capacity"][outputs] = tables["row_count"][outputs]

        extents = tables[["start", "row_count"]][outputs].tolist()
        records = [
            np.ndarray(row_count, layout.dtype, buffer=words, offset=_WORD_BYTES * start)
            for layout, (start, row_count) in zip(self._output_layouts, extents, strict=True)
        ]
        return records, end_offsets


class ThriftBuffer:
    """Encoded bytes that spans refer to. Writing appends, so existing spans stay valid.

    The buffer starts as a copy of `data`, and grows without reallocation by `spare_bytes`.
    """

    def __init__(self, data: bytes | Bytes, spare_bytes: int = 0) -> None:
        self._arena = Arena(len(data) + spare_bytes)
        self._arena.append_bytes(data)

    @property
    def data(self) -> Bytes:
        return self._arena.bytes[: self._arena.used_bytes]

    def get_bytes(self, span: Records) -> bytes:
        """Return the bytes in one `span`, which are empty if it is absent."""
        start, stop = span.item()
        if start == ABSENT:
            return b""
        return self._arena.bytes[start:stop].tobytes()

    def append_bytes(self, data: bytes | Bytes) -> tuple[int, int]:
        """Append `data`, and return its start and stop offsets."""
        start = self._arena.append_bytes(data)
        return start, self._arena.used_bytes

    def append_strings(self, strings: Sequence[bytes]) -> Records:
        """Append `strings`, and return the span of each."""
        start, _ = self.append_bytes(b"".join(strings))
        return build_spans(np.cumsum([start, *map(len, strings)]))

    def append_values(self, values: Records) -> Records:
        """Append the bytes of the array `values`, and return the span of each value."""
        start, stop = self.append_bytes(values.view(np.uint8))
        return build_spans(np.arange(start, stop + 1, values.itemsize))

    def read_structs(self, layout: StructLayout, offsets: Ints) -> Records:
        """Decode the struct at each of `offsets`. An ABSENT offset gives an empty record."""
        records = np.empty(len(offsets), layout.dtype)
        self._decode_rows(offsets, _NO_LISTS, layout.field_map, view_as_int64_rows(records))
        return records

    def read_list_lengths(self, offsets: Ints) -> Ints:
        """Return the length in the header of the list of structs at each of `offsets`."""
        list_lengths = np.empty(len(offsets), np.int64)
        self._decode_rows(offsets, list_lengths, _EMPTY_MATRIX, _EMPTY_MATRIX)
        return list_lengths

    def read_lists(self, layout: StructLayout, offsets: Ints) -> tuple[Records, Ints]:
        """Decode the list at each of `offsets`. Return all structs, and each list's length."""
        list_lengths = self.read_list_lengths(offsets)
        struct_count = int(list_lengths.sum())
        if struct_count * layout.min_encoded_bytes > self._arena.used_bytes:
            raise FormatError(
                f"the Thrift metadata is malformed: {self._arena.used_bytes:,} bytes "
                f"cannot contain {struct_count:,} structs"
            )
        records = np.empty(struct_count, layout.dtype)
        self._decode_rows(offsets, list_lengths, layout.field_map, view_as_int64_rows(records))
        return records, list_lengths

    def write_structs(self, layout: StructLayout, records: Records) -> Records:
        """Encode each record, with the undeclared fields of its source. Return the span of each."""
        return self._encode_records(layout, records, _NO_LISTS, span_count=len(records))

    def write_lists(
        self, layout: StructLayout, records: Records, list_lengths: Ints | None = None
    ) -> Records:
        """Encode `records` as lists of `list_lengths`, or as one list. Return the span of each."""
        if list_lengths is None:
            list_lengths = np.array([len(records)])
        return self._encode_records(layout, records, list_lengths, span_count=len(list_lengths))

    def _decode_rows(self, offsets: Ints, list_lengths: Ints, field_map: Ints, rows: Ints) -> None:
        """Call the kernel `read_structs` with these arguments, and raise if it fails."""
        offsets = np.array(offsets)  # a contiguous copy, so that one kernel signature suffices
        if thrift_decoding.read_structs(self.data, offsets, list_lengths, field_map, rows) < 0:
            raise FormatError("the Thrift metadata is malformed")

    def _encode_records(
        self, layout: StructLayout, records: Records, list_lengths: Ints, span_count: int
    ) -> Records:
        """Call the kernel `write_structs`, and grow the buffer until its output fits."""
        arena = self._arena
        start = arena.used_bytes
        spans = np.empty(span_count, SPAN)
        rows = view_as_int64_rows(records)
        span_rows = view_as_int64_rows(spans)
        while True:
            stop = thrift_encoding.write_structs(
                arena.bytes, start, list_lengths, layout.field_map, rows, span_rows
            )
            if stop <= len(arena.bytes):
                arena.used_bytes = stop
                return spans
            arena.allocate_bytes(stop - start)


def build_spans(boundaries: Ints) -> Records:
    """Return the span between each two consecutive offsets in `boundaries`."""
    spans = np.empty(len(boundaries) - 1, SPAN)
    spans["start"] = boundaries[:-1]
    spans["stop"] = boundaries[1:]
    return spans


def view_as_int64_rows(records: Records) -> Ints:
    """Return a view of the contiguous array `records` with one row of int64 words per record."""
    return np.ndarray((len(records), records.itemsize // _WORD_BYTES), np.int64, records)
