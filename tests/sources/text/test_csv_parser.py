"""The parsing kernels, against Python's `float`, `int` and `csv`."""

import csv
import io
import math
import random
import re
import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamscale.errors import FormatError
from streamscale.sources.csv.fields import split_block
from tests.sources.text.support import (
    LONG_ROW_COUNT,
    PROPERTY_SETTINGS,
    format_long_column,
    read_values,
)

PLAIN_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,4})?")
PLAIN_INTEGER = re.compile(r"-?(0|[1-9]\d*)")


def split_text(text, separator, column_count, escape=None):
    block = np.frombuffer(text.encode(), np.uint8)
    return split_block(block, ord(separator), ord(escape) if escape else -1, column_count)


def parse_numbers(cells, dtype):
    """Return the value of each cell that the kernel converts, by the cell's index."""
    with split_text(";".join(cells), ";", len(cells)) as fields:
        arrays = fields.read_numbers(dict.fromkeys(range(len(cells)), dtype), ".", [])
    return {index: array[0].as_py() for index, array in arrays.items()}


def iter_difficult_floats(rng):
    for _ in range(4000):
        (value,) = struct.unpack("d", rng.randbytes(8))
        if 1e-280 < abs(value) < 1e15:
            yield from (repr(value), f"{value:.18e}")
        value = rng.random() * 10 ** rng.randint(-5, 14)
        yield from (repr(value), f"{value:.{rng.randint(0, 4)}f}")
        # The closest numbers of 19 digits on both sides of a boundary between two roundings
        midpoint = (Decimal(value) + Decimal(math.nextafter(value, math.inf))) / 2
        digits, exponent = f"{midpoint:.18e}".replace(".", "").split("e")
        for step in (-1, 0, 1):
            yield f"{int(digits) + step}e{int(exponent) - 18}"
    for power in range(-900, 49):  # rounding up carries into the exponent
        yield f"{Decimal(2) ** power * (1 - Decimal('1e-17')):.18e}"


def test_floats_are_correctly_rounded():
    cells = list(iter_difficult_floats(random.Random(0)))
    values = parse_numbers(cells, pa.float64())
    assert values == dict(enumerate(map(float, cells)))


def test_only_plain_numbers_are_converted():
    rng = random.Random(0)
    alphabet = [*"0123456789" * 3, *"000...--+eE/:x_é,"]
    sizes = [1, 2, 3, 4, 7, 8, 9, 16, 18, 19, 20, 21]
    cells = ["".join(rng.choices(alphabet[: rng.choice([30, 34, 99])], k=k)) for k in sizes * 1500]
    cells += ["-0", "-0.0", "0e9999", "0.0000000000000000000000125", "999999999999999.9"]

    expected_integers = {
        index: int(cell)
        for index, cell in enumerate(cells)
        if PLAIN_INTEGER.fullmatch(cell) and abs(int(cell)) < 9 * 10**18
    }
    assert parse_numbers(cells, pa.int64()) == expected_integers

    floats = parse_numbers(cells, pa.float64())
    for index, cell in enumerate(cells):
        if index in floats:
            assert PLAIN_FLOAT.fullmatch(cell)
            assert repr(floats[index]) == repr(float(cell))
        elif PLAIN_FLOAT.fullmatch(cell):
            digit_count = len(re.sub(r"[eE].*|\D", "", cell).lstrip("0"))
            assert digit_count > 19 or not 1e-280 < abs(float(cell)) < 1e15


@PROPERTY_SETTINGS
@given(
    rows=st.lists(st.tuples(*[st.text('ab é,"\\\r\n', max_size=150)] * 3), min_size=1, max_size=20),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_break=st.sampled_from(["\n", "\r\n", "\r"]),
    escape=st.sampled_from([None, "\\"]),
    has_final_line_break=st.booleans(),
)
def test_text_from_csv_writer_round_trips(rows, quoting, line_break, escape, has_final_line_break):
    stream = io.StringIO()
    options = {"quoting": quoting, "escapechar": escape, "doublequote": not escape}
    csv.writer(stream, lineterminator=line_break, **options).writerows(rows)
    text = stream.getvalue().removesuffix("" if has_final_line_break else line_break)
    with split_text(text, ",", 3, escape) as fields:
        columns = [column.to_pylist() for column in fields.read_strings(range(3)).values()]
    assert list(zip(*columns, strict=True)) == [tuple(cell or None for cell in row) for row in rows]


def test_repeated_fields_of_any_length_are_kept_apart():
    rng = random.Random(0)
    # These differ in only their size, their first byte, their last byte, or one in between.
    cells = {"\0" * size for size in range(20)}
    for size in range(1, 26):
        cells.update("a" * index + "b" + "a" * (size - index - 1) for index in range(size))
    rows = [rng.choices(sorted(cells), k=70) for _ in range(1000)]
    rows = rows[:1] * 1000 + rows  # many distinct fields at the start would end the attempt
    with split_text("".join(",".join(row) + "\n" for row in rows), ",", 70) as fields:
        columns = fields.read_strings([0, 63, 64, 69])
    for index, column in columns.items():
        assert column.to_pylist() == [row[index] or None for row in rows]
        assert len(column.dictionary) == len({row[index] for row in rows})


def test_rows_that_omit_most_fields_are_padded():
    with split_text("1\n\n,\n2,x\n" * 500, ",", 300) as fields:
        columns = fields.read_strings([0, 1, 299])
    assert fields.min_field_count == 1
    assert columns[0].to_pylist() == ["1", "2"] * 500
    assert columns[1].to_pylist() == [None, "x"] * 500
    assert columns[299].to_pylist() == [None] * 1000


@pytest.mark.parametrize(
    ("cell", "expected"),
    [('"2.5"', 2.5), (" 2.5\t", 2.5), ('" -2.5 "', -2.5), ('""', None), (" NA ", None)],
)
def test_quoted_and_padded_numbers_in_later_blocks(open_text, cell, expected):
    values = read_values(open_text(format_long_column("0.5", cell)))
    assert values["x"] == [0.5] * LONG_ROW_COUNT + [expected]


def test_missing_text_that_looks_like_a_number_is_null_in_later_blocks(open_text):
    text = format_long_column("0,5", "-9,9", separator=";")
    assert read_values(open_text(text, missing=["-9,9"]))["x"][-2:] == [0.5, None]


def test_one_column_with_blank_separators_gains_no_rows(open_text):
    file = open_text("x\n" + " 1.5\n" * LONG_ROW_COUNT, separator="space")
    assert read_values(file) == {"x": [1.5] * LONG_ROW_COUNT}


def test_invalid_utf8_in_a_later_block_is_an_error(open_text):
    with pytest.raises(FormatError, match="encoding"):
        open_text(format_long_column("word", "é").encode("cp1252"))
