"""Matrices of bit-packed dictionary codes, which are far cheaper to shuffle than their values."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamscale.columnar.numbers import allocate_array
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.kernels.batches import BIT_FIELD, pack_codes, repack_rows, unpack_rows
from streamscale.model.array_types import Ints, Records
from streamscale.parquet.column_reader import NumericColumns

type Words = NDArray[np.uint64]

_WORD_BITS = 64
_MAX_MERGED_ENTRIES = 1 << 20
_MAX_SPARE_BITS = 4


@fast_dataclass(eq=False)
class Codebook:
    """The dictionary entries of all columns of a matrix, and the bit field of each column."""

    entries: NDArray[Any]
    fields: Records

    @property
    def word_count(self) -> int:
        return count_words(self.fields)

    def is_equal(self, other: Codebook) -> bool:
        has_equal_fields = self.fields.tobytes() == other.fields.tobytes()
        return has_equal_fields and self.entries.tobytes() == other.entries.tobytes()

    def list_column_entries(self) -> list[NDArray[Any]]:
        """Return the entries of each column, as unsigned integers."""
        return np.split(as_bits(self.entries), self.fields["first_entry"][1:].tolist())


@fast_dataclass(eq=False)
class PackedMatrix:
    codebook: Codebook
    words: Words

    @classmethod
    def from_columns(cls, columns: NumericColumns, dtype: DTypeLike) -> PackedMatrix:
        """Pack all rows of `columns`. Each column's null becomes its last dictionary entry."""
        column_count, row_count = columns.codes.shape
        runs = columns.blocks.runs
        value_counts = np.bincount(runs["column"], runs["stop"] - runs["start"], column_count)
        code_offsets = np.cumulative_sum(value_counts, dtype=np.int64, include_initial=True)
        values, nulls = np.split(columns.values, code_offsets[-1:])
        entries = np.insert(values, code_offsets[1:], nulls).astype(dtype, copy=False)
        codebook = Codebook(entries, _assign_bit_fields(np.diff(code_offsets) + 1))
        words = allocate_array(row_count, codebook.word_count, dtype=np.uint64)
        pack_codes(columns.codes, code_offsets, codebook.fields, words)
        return cls(codebook, words)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.words), len(self.codebook.fields)

    @property
    def dtype(self) -> np.dtype:
        return self.codebook.entries.dtype

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, rows: slice) -> PackedMatrix:
        return PackedMatrix(self.codebook, self.words[rows])

    def unpack_rows(self) -> NDArray[Any]:
        # Unlike Arrow's pool, malloc reuses the memory of the last batch, which is in the cache.
        out = np.empty(self.shape, self.dtype)
        unpack_rows(as_bits(self.codebook.entries), self.codebook.fields, self.words, as_bits(out))
        return out


@fast_dataclass(eq=False)
class Repacker:
    """Converts some packed matrices to the bit fields `fields` of a merged codebook."""

    fields: Records
    codes_by_matrix: Sequence[Sequence[NDArray[np.integer]]]
    """For each matrix and each column, the merged code of each dictionary entry."""

    def repack_matrices(self, matrices: Sequence[PackedMatrix]) -> Words:
        """Return the rows of all `matrices`, in the layout of `fields`."""
        out = allocate_array(sum(map(len, matrices)), count_words(self.fields), dtype=np.uint64)
        remainder = out
        for matrix, column_codes in zip(matrices, self.codes_by_matrix, strict=True):
            table = _shift_codes(column_codes, self.fields)
            repack_rows(table, matrix.codebook.fields, matrix.words, self.fields, remainder)
            remainder = remainder[len(matrix) :]
        return out


class _MergedDictionary:
    """The distinct entries of one column, as unsigned integers. An entry's code never changes."""

    def __init__(self, dtype: np.dtype) -> None:
        self._sorted_entries = np.empty(0, dtype)
        self._codes = np.empty(0, np.uint32)

    def __len__(self) -> int:
        return len(self._codes)

    def encode_entries(self, entries: NDArray[Any]) -> NDArray[np.uint32]:
        """Return the code of each of `entries`, after adding those that are new."""
        distinct, inverse = np.unique(entries, return_inverse=True)
        indices = self._sorted_entries.searchsorted(distinct)
        is_new = self._sorted_entries.searchsorted(distinct, "right") == indices
        if is_new.any():
            new_codes = np.arange(len(self), len(self) + np.count_nonzero(is_new))
            new_indices = indices[is_new]
            self._sorted_entries = np.insert(self._sorted_entries, new_indices, distinct[is_new])
            self._codes = np.insert(self._codes, new_indices, new_codes)
            indices = self._sorted_entries.searchsorted(distinct)
        return self._codes[indices][inverse]

    def list_entries(self) -> NDArray[Any]:
        """Return the entries in the order of their codes."""
        return self._sorted_entries[np.argsort(self._codes)]


class MergedCodebook:
    """A growing codebook with the distinct entries of many, whose values have the type `dtype`.

    All calls of `merge_codebooks` must precede any use of `final_codebook` and the later methods.

    Attributes:
        fields: The current bit fields. They are replaced when a column outgrows its field.
    """

    def __init__(self, dtype: np.dtype) -> None:
        self.fields = np.empty(0, BIT_FIELD)
        self._dtype = dtype
        self._dictionaries: list[_MergedDictionary] = []
        self._last_codebook: Codebook | None = None
        self._last_codes: list[NDArray[np.uint32]] = []

    @property
    def is_full(self) -> bool:
        return sum(map(len, self._dictionaries)) > _MAX_MERGED_ENTRIES

    def merge_codebooks(self, matrices: Sequence[PackedMatrix]) -> Repacker:
        """Add the entries of `matrices`, and return their conversion, which any thread may run."""
        codes_by_matrix = [self._encode_codebook(matrix.codebook) for matrix in matrices]
        entry_counts = self._count_entries()
        if not len(self.fields) or (entry_counts > self.fields["mask"] + 1).any():
            self.fields = _assign_padded_bit_fields(entry_counts)
        return Repacker(self.fields, codes_by_matrix)

    @cached_property
    def final_codebook(self) -> Codebook:
        entries = np.concatenate([dictionary.list_entries() for dictionary in self._dictionaries])
        entry_counts = self._count_entries()
        fields = self.fields.copy()
        fields["first_entry"] = np.cumsum(entry_counts) - entry_counts
        return Codebook(entries.view(self._dtype), fields)

    def get_codebook(self, fields: Records) -> Codebook:
        """Return the codebook of rows that were merged while `fields` were current."""
        if fields is self.fields:
            return self.final_codebook
        fields = fields.copy()
        fields["first_entry"] = self.final_codebook.fields["first_entry"]
        return Codebook(self.final_codebook.entries, fields)

    def concatenate_matrices(self, matrices: Sequence[PackedMatrix]) -> PackedMatrix:
        """Return the rows of all `matrices`, whose codebooks must be from `get_codebook`."""
        words = allocate_array(sum(map(len, matrices)), count_words(self.fields), dtype=np.uint64)
        remainder = words
        for matrix in matrices:
            fields = matrix.codebook.fields
            if matrix.codebook is self.final_codebook:
                remainder[: len(matrix)] = matrix.words
            else:
                repack_rows(self._final_shifted_codes, fields, matrix.words, self.fields, remainder)
            remainder = remainder[len(matrix) :]
        return PackedMatrix(self.final_codebook, words)

    @cached_property
    def _final_shifted_codes(self) -> Words:
        return _shift_codes(list(map(np.arange, self._count_entries())), self.fields)

    def _count_entries(self) -> Ints:
        return np.array(list(map(len, self._dictionaries)))

    def _encode_codebook(self, codebook: Codebook) -> list[NDArray[np.uint32]]:
        """Return the merged codes of each column. The splits of a row group share a codebook."""
        if self._last_codebook is None or not self._last_codebook.is_equal(codebook):
            columns = codebook.list_column_entries()
            if not self._dictionaries:
                self._dictionaries = [_MergedDictionary(entries.dtype) for entries in columns]
            self._last_codebook = codebook
            self._last_codes = [
                dictionary.encode_entries(entries)
                for dictionary, entries in zip(self._dictionaries, columns, strict=True)
            ]
        return self._last_codes


def _shift_codes(column_codes: Sequence[NDArray[Any]], fields: Records) -> Words:
    """Return all `column_codes`, each shifted to its column's bit field."""
    shifts = fields["shift"].repeat(list(map(len, column_codes)))
    shifted_codes: Words = np.concatenate(column_codes).astype(np.uint64) << shifts
    return shifted_codes


def count_words(fields: Records) -> int:
    """Return the number of uint64 words in a row that is packed with `fields`."""
    return int(fields["word"][-1]) + 1


def as_bits(array: NDArray[Any]) -> NDArray[Any]:
    """View `array` as unsigned integers, for kernels that only copy. numba has no float16."""
    return array.view(f"u{array.itemsize}")


def _assign_padded_bit_fields(entry_counts: Ints) -> Records:
    """Return bit fields with capacity for more entries, as far as that takes no additional word."""
    fields = _assign_bit_fields(entry_counts)
    for spare_bit_count in range(_MAX_SPARE_BITS, 0, -1):
        padded_fields = _assign_bit_fields(entry_counts << spare_bit_count)
        if count_words(padded_fields) == count_words(fields):
            return padded_fields
    return fields


def _assign_bit_fields(entry_counts: Ints) -> Records:
    """Return a BIT_FIELD for each column, so that no field spans two words."""
    fields = []
    word = 0
    shift = 0
    first_entry = 0
    for entry_count in entry_counts.tolist():
        bit_count = max((entry_count - 1).bit_length(), 1)
        if shift + bit_count > _WORD_BITS:
            word += 1
            shift = 0
        fields.append((word, shift, (1 << bit_count) - 1, first_entry))
        shift += bit_count
        first_entry += entry_count
    return np.array(fields, BIT_FIELD)
