"""Decoded columns that keep their Arrow types, for keys and filters, where float64 is lossy."""

import numpy as np
import pyarrow as pa
from pyarrow import types

from streamscale.columnar import numbers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Bytes, Floats, Ints, Records
from streamscale.parquet.format import PhysicalType
from streamscale.parquet.kernels.records import BOOLEAN, REAL, TEXT, UNSUPPORTED
from streamscale.parquet.kernels.rle_decoding import Indices
from streamscale.parquet.kernels.strings import copy_strings
from streamscale.parquet.page_batches import PageBatch

_MAX_EXACT_DECIMAL_DIGITS = 15  # such a decimal survives a round trip through float64
_MAX_FIXED_WIDTH_BYTES = 16


def set_lossless_storage(chunks: Records, physical_types: Ints, arrow_type: pa.DataType) -> None:
    """Set the `storage` of one column's `chunks` so that decoding them loses no information.

    `physical_types` has the Parquet type of each chunk. If the page kernels cannot decode
    `arrow_type` exactly, the storage becomes UNSUPPORTED.
    """
    value_type = _get_value_type(arrow_type)
    stored_width = chunks["width"].max(initial=0)
    if _is_string_type(value_type) and (physical_types == PhysicalType.BYTE_ARRAY).all():
        chunks["storage"] = TEXT
        chunks["width"] = 4  # each string takes at least its length prefix
    elif types.is_boolean(value_type):
        chunks["storage"] = BOOLEAN
        chunks["width"] = 1
    elif types.is_decimal128(value_type):
        if value_type.precision > _MAX_EXACT_DECIMAL_DIGITS:
            chunks["storage"] = UNSUPPORTED
    elif not _is_number_or_temporal_type(value_type):
        chunks["storage"] = UNSUPPORTED
    elif stored_width == value_type.byte_width == 8:
        chunks["storage"] = REAL  # decoding as float64 then copies the bits unchanged
    elif 8 in (stored_width, value_type.byte_width):
        chunks["storage"] = UNSUPPORTED


@fast_dataclass
class DictionaryColumn:
    """A column whose value in a row is `entries[codes[row]]`."""

    entries: pa.Array
    """The last entry is null. The others may be unused or duplicated."""
    codes: Indices
    arrow_type: pa.DataType
    """The type that pyarrow would read the column as."""

    @classmethod
    def from_page_batch(
        cls, batch: PageBatch, values: Floats, codes: Indices, arrow_type: pa.DataType
    ) -> DictionaryColumn:
        """Copy a column out of `batch`, which has been decoded to `values` and `codes`."""
        validity = np.full(len(values) // 8 + 1, 0xFF, np.uint8)
        validity[-1] = (1 << len(values) % 8) - 1
        entry_type = _get_value_type(arrow_type)
        if _is_string_type(entry_type):
            entry_type = pa.large_string()
            buffers = [validity, *_build_string_buffers(batch, len(values))]
        else:
            buffers = [validity, _build_fixed_width_buffer(np.append(values, 0), entry_type)]
        entries = pa.Array.from_buffers(
            entry_type, len(values) + 1, [pa.py_buffer(buffer) for buffer in buffers], null_count=1
        )
        return cls(entries, codes.copy(), arrow_type)

    @property
    def max_entry_bytes(self) -> int:
        """An upper bound on the memory of one decoded row."""
        if not _is_string_type(self.entries.type):
            return _MAX_FIXED_WIDTH_BYTES
        offsets = np.frombuffer(self.entries.buffers()[1], np.int64)
        return offsets.itemsize + int(np.diff(offsets).max())

    def decode_rows(self, start: int = 0, stop: int | None = None) -> pa.Array:
        """Return the values of the rows from `start` to `stop`."""
        return self.restore_type(self.entries.take(numbers.wrap_as_arrow(self.codes[start:stop])))

    def restore_type(self, array: pa.Array) -> pa.Array:
        """Dictionary-encode `array` if the column has a dictionary type."""
        return array.dictionary_encode() if types.is_dictionary(self.arrow_type) else array

    def to_compact_array(self) -> pa.Array:
        """Return all rows as a dictionary array, or as a plain array if that would be no larger."""
        null_code = len(self.entries) - 1
        if null_code >= len(self.codes) and not _is_string_type(self.entries.type):
            return self.decode_rows()
        is_valid = self.codes != null_code if self.codes.max() == null_code else None
        indices = numbers.wrap_as_arrow(self.codes.view(np.int32), is_valid)
        return pa.DictionaryArray.from_arrays(indices, self.entries[:null_code], safe=False)


def _get_value_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type of the entries of a dictionary type, and any other type unchanged."""
    return arrow_type.value_type if types.is_dictionary(arrow_type) else arrow_type


def _is_string_type(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def _is_number_or_temporal_type(arrow_type: pa.DataType) -> bool:
    return bool(
        types.is_integer(arrow_type)
        or types.is_floating(arrow_type)
        or types.is_temporal(arrow_type)
    )


def _build_string_buffers(batch: PageBatch, string_count: int) -> tuple[Ints, Bytes]:
    """Return the offsets and characters of the strings in `batch`, followed by an empty string."""
    offsets = np.empty(string_count + 2, np.int64)
    characters = np.empty(int(batch.pages["body_size"].sum()), np.uint8)
    copy_strings(batch.arena.bytes, batch.pages, offsets, characters)
    offsets[-1] = offsets[-2]
    return offsets, characters


def _build_fixed_width_buffer(values: Floats, arrow_type: pa.DataType) -> Records:
    """Convert decoded `values` to the data buffer of an array of `arrow_type`."""
    if types.is_boolean(arrow_type):
        return np.packbits(values != 0, bitorder="little")
    if types.is_decimal(arrow_type):
        low_words = np.rint(values * 10.0**arrow_type.scale).astype(np.int64)
        return np.stack([low_words, low_words >> 63], axis=1)  # sign-extended to 128 bits
    if arrow_type.byte_width == 8:
        return values  # these are already the stored bits
    if types.is_floating(arrow_type):
        return values.astype(f"f{arrow_type.byte_width}")
    return values.astype(np.int64).astype(f"u{arrow_type.byte_width}")
