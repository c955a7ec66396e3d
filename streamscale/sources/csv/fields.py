"""A block of text that is split into fields, and the conversion of its columns to Arrow arrays."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from streamscale.columnar.compact import CODE_DTYPE, CODE_TYPE
from streamscale.columnar.numbers import allocate_array
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.arena import Arena
from streamscale.model.array_types import Bytes, Codes, Ints
from streamscale.sources.csv.kernels.dictionaries import (
    MAX_PROBES,
    NO_DICTIONARY,
    compute_max_entry_count,
    encode_fields,
)
from streamscale.sources.csv.kernels.numbers import NUMBER_COLUMN, convert_numbers
from streamscale.sources.csv.kernels.rows import (
    INSUFFICIENT_CAPACITY,
    PADDING_BYTES,
    WRONG_FIELD_COUNT,
    FieldStarts,
    split_fields,
)
from streamscale.sources.csv.kernels.strings import gather_strings

_MAX_ASCII_BYTE = 0x7F
_MAX_HASH_TABLE_COUNT = 64  # the columns of a wide table reuse them


class _TextArena(Arena):
    """Holds the text, the field offsets and the hash tables of one block."""


@fast_dataclass
class BlockFields:
    """The first five attributes are the arguments of the same names of the `kernels`.

    A column whose fields repeat is read as a compact array (see `columnar.compact`).
    """

    text: Bytes
    field_starts: FieldStarts
    entry_counts: Ints
    entry_rows: Codes
    codes: Any
    escape: int
    min_field_count: int
    """The number of fields in the shortest row."""

    @property
    def row_count(self) -> int:
        return len(self.field_starts)

    def read_numbers(
        self, types: Mapping[int, pa.DataType], decimal_mark: str, missing_texts: Collection[str]
    ) -> dict[int, pa.Array]:
        """Return those columns of `types` that hold only plain numbers and `missing_texts`.

        Both mappings are by column index, and each type is int64 or float64.
        """
        if not types:
            return {}
        columns = np.ones(len(types), NUMBER_COLUMN)
        columns["index"] = list(types)
        columns["is_float"] = list(map(pa.types.is_floating, types.values()))
        encoded_texts = [text.encode() for text in missing_texts]
        max_value_count = int(self._count_values(columns["index"]).max())
        values = allocate_array(len(types), max_value_count, dtype=np.int64)
        bitmaps = _create_validity_bitmaps(len(types), max_value_count)
        convert_numbers(
            self.text,
            self.field_starts,
            self.entry_counts,
            self.entry_rows,
            columns,
            ord(decimal_mark),
            np.frombuffer(b"".join(encoded_texts), np.uint8),
            np.cumsum([0, *map(len, encoded_texts)]),
            values,
            bitmaps,
        )
        is_plain = columns["is_plain"].tolist()
        return {
            index: self._wrap_buffers(index, dtype, bitmaps[i], values[i])
            for i, (index, dtype) in enumerate(types.items())
            if is_plain[i]
        }

    def read_strings(self, column_indices: Sequence[int]) -> dict[int, pa.Array]:
        """Return the columns at `column_indices` as text, by index. An empty field is null.

        Raise ArrowInvalid if one is not UTF-8.
        """
        if not column_indices:
            return {}
        indices = np.array(column_indices, np.int64)
        value_counts = self._count_values(indices)
        max_value_count = int(value_counts.max())
        offsets = allocate_array(len(indices), max_value_count + 1, dtype=np.int32)
        bitmaps = _create_validity_bitmaps(len(indices), max_value_count)
        data = allocate_array(len(self.text), dtype=np.uint8)
        gather_strings(
            self.text,
            self.field_starts,
            self.entry_counts,
            self.entry_rows,
            self.escape,
            indices,
            offsets,
            bitmaps,
            data,
        )
        data_stops = np.cumsum(offsets[np.arange(len(indices)), value_counts])
        data_by_column = np.split(data, data_stops)
        arrays = {
            index: self._wrap_buffers(index, pa.string(), bitmaps[i], offsets[i], data_by_column[i])
            for i, index in enumerate(column_indices)
        }
        if data[: data_stops[-1]].max(initial=0) > _MAX_ASCII_BYTE:
            for array in arrays.values():
                array.validate(full=True)
        return arrays

    def _count_values(self, column_indices: Ints) -> Ints:
        """Return the number of fields that are converted in each of `column_indices`."""
        entry_counts = self.entry_counts[column_indices]
        return np.where(entry_counts == NO_DICTIONARY, self.row_count, entry_counts)

    def _wrap_buffers(self, index: int, dtype: pa.DataType, *buffers: np.ndarray) -> pa.Array:
        """Return the column at `index`, given the `buffers` of its entries or rows."""
        arrow_buffers = list(map(pa.py_buffer, buffers))
        entry_count = self.entry_counts[index]
        if entry_count == NO_DICTIONARY:
            return pa.Array.from_buffers(dtype, self.row_count, arrow_buffers)
        entries = pa.Array.from_buffers(dtype, entry_count, arrow_buffers)
        code_buffers = [None, pa.py_buffer(self.codes[index])]
        codes = pa.Array.from_buffers(CODE_TYPE, self.row_count, code_buffers)
        return pa.DictionaryArray.from_arrays(codes, entries, safe=False)


@contextmanager
def split_block(
    block: Bytes, separator: int, escape: int, column_count: int
) -> Iterator[BlockFields | None]:
    """Provide the fields of the complete rows in `block`, or None if a row has too many."""
    arena = _TextArena.acquire_from_pool()
    text = _pad_text(block, arena)
    capacity = len(text) * 3 // 5  # enough if no field is empty
    row_count = INSUFFICIENT_CAPACITY
    while row_count == INSUFFICIENT_CAPACITY:
        offset = arena.allocate_bytes(4 * capacity)
        starts = arena.bytes[offset : arena.used_bytes].view(np.uint32)
        row_count, min_field_count = split_fields(text, separator, escape, column_count, starts)
        arena.used_bytes = offset
        capacity *= 2
    if row_count == WRONG_FIELD_COUNT:
        yield None
    else:
        starts = starts[: row_count * (column_count + 1)].reshape(row_count, column_count + 1)
        arena.used_bytes = offset + starts.nbytes
        dictionaries = _build_dictionaries(text, starts, arena)
        yield BlockFields(text, starts, *dictionaries, escape, min_field_count)
    arena.release_to_pool()


def _build_dictionaries(
    text: Bytes, field_starts: FieldStarts, arena: Arena
) -> tuple[Ints, Codes, Any]:
    """Return the `entry_counts`, `entry_rows` and `codes` of `encode_fields`."""
    row_count = len(field_starts)
    column_count = field_starts.shape[1] - 1
    max_entry_count = compute_max_entry_count(row_count, row_count)
    capacity = max_entry_count + 1
    hash_bits = max_entry_count.bit_length() + 1
    table_count = min(column_count, _MAX_HASH_TABLE_COUNT)
    buckets = _allocate_matrix(arena, table_count, (1 << hash_bits) + MAX_PROBES, CODE_DTYPE)
    keys = _allocate_matrix(arena, table_count, capacity, np.uint64)
    entry_rows = _allocate_matrix(arena, column_count, capacity, np.int32)
    entry_counts = np.zeros(column_count, np.int64)
    codes = allocate_array(column_count, row_count, dtype=CODE_DTYPE)
    for start in range(0, column_count, table_count):
        buckets[:] = 0
        columns = slice(start, start + table_count)
        encode_fields(
            text,
            field_starts,
            start,
            hash_bits,
            buckets,
            keys,
            entry_counts[columns],
            entry_rows[columns],
            codes[columns],
        )
    return entry_counts, entry_rows, codes


def _allocate_matrix(arena: Arena, row_count: int, width: int, dtype: DTypeLike) -> Any:
    offset = arena.allocate_bytes(row_count * width * np.dtype(dtype).itemsize)
    return arena.bytes[offset : arena.used_bytes].view(dtype).reshape(row_count, width)


def _create_validity_bitmaps(column_count: int, value_count: int) -> Bytes:
    """Return a row of set bits for each column. Rows are aligned, as Arrow recommends."""
    return np.full((column_count, 8 * (value_count // 64 + 1)), 0xFF, np.uint8)


def _pad_text(block: Bytes, arena: Arena) -> Bytes:
    """Return a copy of `block` that ends with a line break and the padding of the kernels."""
    size = len(block) if block[-1:].tobytes() in (b"\n", b"\r") else len(block) + 1
    offset = arena.allocate_bytes(size + PADDING_BYTES)
    text = arena.bytes[offset : arena.used_bytes]
    text[size - 1] = ord("\n")
    text[: len(block)] = block
    text[size:] = 0
    return text
