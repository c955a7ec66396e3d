"""Decoding and encoding Thrift's compact protocol."""

import pytest

from streamscale.errors import FormatError
from streamscale.parquet import format as structs
from streamscale.parquet.kernels.thrift import ABSENT, I32, I64, LIST
from streamscale.parquet.thrift import (
    ZERO_OFFSET,
    NestedStructParser,
    StructLayout,
    ThriftBuffer,
    build_spans,
    require_field,
)
from tests.oracles import split_footer
from tests.support import CORPUS, needs_corpus

LAYOUT = StructLayout(first=(1, I32), fourth=(4, I64))
# A map of booleans, and a double.
FIELDS_2_AND_3 = b"\x1b\x01\x81\x01k\x01" + b"\x17" + bytes(8)
# Fields 5, 6, 7 and 300: true, a list of lists, a UUID and a byte.
FIELDS_FROM_5 = b"\x11\x19\x19\x15\x02\x1d" + bytes(16) + b"\x03\xd8\x04\x07"


def rewrite_struct(data, layout, **new_values):
    """Decode the struct `data`, set the fields in `new_values`, and encode it again."""
    thrift = ThriftBuffer(data)
    records = thrift.read_structs(layout, ZERO_OFFSET)
    for name, value in new_values.items():
        records[name] = value
    (span,) = thrift.write_structs(layout, records)
    return thrift.get_bytes(span)


def test_undeclared_fields_of_every_type_are_preserved():
    data = b"\x15\x02" + FIELDS_2_AND_3 + b"\x16\x04" + FIELDS_FROM_5 + b"\x00"
    max_int64 = b"\xfe" + b"\xff" * 8 + b"\x01"
    expected = b"\x15\x05" + FIELDS_2_AND_3 + b"\x16" + max_int64 + FIELDS_FROM_5 + b"\x00"
    assert rewrite_struct(data, LAYOUT, first=-3, fourth=2**63 - 1) == expected


def test_added_and_dropped_fields_keep_ids_ascending():
    actual = rewrite_struct(b"\x15\x02\x45\x06\x00", LAYOUT, first=ABSENT, fourth=1)
    assert actual == b"\x46\x02\x15\x06\x00"


@pytest.mark.parametrize("field_header", [b"\x08\xfe\xff\x03", b"\x08\xff\xff\x01"])
def test_extension_field_is_dropped(field_header):
    assert rewrite_struct(b"\x15\x02" + field_header + b"\x01x\x00", LAYOUT) == b"\x15\x02\x00"


MALFORMED_STRUCTS = {
    "empty": b"",
    "missing value": b"\x15",
    "overlong varint": b"\x15" + b"\x80" * 11,
    "truncated string": b"\x28\x7f\x00",
    "excessive nesting": b"\x2c" * 40 + bytes(41),
    "truncated list": b"\x29\xf5\xff\xff\xff\x7f\x00",
    "invalid wire type": b"\x2e\x00",
}


@pytest.mark.parametrize("data", MALFORMED_STRUCTS.values(), ids=MALFORMED_STRUCTS)
def test_malformed_struct_is_rejected(data):
    with pytest.raises(FormatError):
        ThriftBuffer(data).read_structs(LAYOUT, ZERO_OFFSET)


def test_nested_parser_grows_beyond_its_initial_capacity():
    item_layout = StructLayout(number=require_field(1, I32))
    root_layout = StructLayout(items=require_field(1, LIST, item_layout))
    items = b"".join(bytes([0x15, 2 * number, 0]) for number in range(60))
    data = b"\x19\xfc\x3c" + items + b"\0"

    parser = NestedStructParser(root_layout, [item_layout])
    (records,), end_offsets = parser.parse(ThriftBuffer(data).data, build_spans([0, len(data)]))

    assert records["number"].tolist() == list(range(60))
    assert end_offsets.tolist() == [len(data)]


@needs_corpus
def test_corpus_footers_round_trip_byte_for_byte():
    paths = sorted(CORPUS.glob("**/*.parquet"))
    assert len(paths) > 70
    for path in paths:
        _, footer = split_footer(path.read_bytes())
        assert rewrite_struct(footer, structs.FILE_METADATA) == footer, path
