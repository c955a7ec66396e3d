"""A .npy file as a source. It is read by byte ranges, since mapped pages would stay resident."""

import io
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from streamscale.columnar.array_chunks import ArrayAdapter, ArrayChunk, get_numeric_dtype
from streamscale.columnar.numbers import allocate_array
from streamscale.errors import DataError, FormatError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.options.fields import ALL_COLUMNS
from streamscale.serialization.footer_record import KEY_PREFIX, FooterRecord
from streamscale.sources.arrays import ArraySource, FeatureLayout, drop_indicators
from streamscale.sources.column_request import ColumnRequest
from streamscale.sources.source import Source
from streamscale.sources.streams import describe_file
from streamscale.storage.location import Location
from streamscale.storage.readers import open_reader
from streamscale.storage.stores import get_store

_MAX_HEADER_BYTES = 10_016  # NumPy reads no longer header
_LENGTH_FIELD_BYTES = 2
_COMPARISON_BLOCK_BYTES = 8 << 20
_COMMENT_START = b" # "  # NumPy rejects extra keys in a header, but ignores a comment


@fast_dataclass
class NpyHeader:
    shape: tuple[int, ...]
    dtype: np.dtype
    is_fortran: bool
    footer_record: FooterRecord
    """Stored as a JSON comment. Its scalers apply to all columns, under the name `*`."""
    size: int = 0
    """Its length in bytes, which is the offset of the values, if it was read from a file."""

    @classmethod
    def read(cls, location: Location) -> NpyHeader:
        with location.translate_io_errors("read"):
            data = get_store(location).read(location, _MAX_HEADER_BYTES)
        stream = io.BytesIO(data)
        try:
            shape, is_fortran, dtype = _read_array_header(stream)
            metadata = _parse_metadata_comment(data[: stream.tell()])
        except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
            raise FormatError(f"{location} is not a .npy file, or its header is damaged") from error
        return cls(shape, dtype, is_fortran, FooterRecord.from_metadata(metadata), stream.tell())

    def to_bytes(self) -> bytes:
        """Return the header in version 1.0 of the format, padded so that the values are aligned."""
        fields = {"descr": self.dtype.str, "fortran_order": self.is_fortran, "shape": self.shape}
        text = repr(fields).encode()
        if metadata := self.footer_record.encode():
            document = {key.decode(): json.loads(value) for key, value in metadata.items()}
            text += _COMMENT_START + json.dumps(document).encode()
        magic = npy_format.magic(1, 0)
        unpadded_size = len(magic) + _LENGTH_FIELD_BYTES + len(text) + len(b"\n")
        text += b" " * (-unpadded_size % npy_format.ARRAY_ALIGN) + b"\n"
        return magic + len(text).to_bytes(_LENGTH_FIELD_BYTES, "little") + text


@fast_dataclass
class _FileArray:
    """The array in a .npy file, which reads its values when it is sliced."""

    location: Location
    version_tag: str
    header: NpyHeader

    def __getitem__(self, chunk: ArrayChunk) -> NDArray[Any]:
        shape = self.header.shape or (1,)
        if self.header.is_fortran:
            return self._read_c_order(shape[::-1], chunk[::-1]).T
        return self._read_c_order(shape, chunk)

    def _read_c_order(self, shape: tuple[int, ...], chunk: ArrayChunk) -> NDArray[Any]:
        """Read `chunk` of the values, taken as a C-ordered array of `shape`."""
        dtype = self.header.dtype
        lengths = [bounds.stop - bounds.start for bounds in chunk]
        # From the last axis that the chunk covers only in part, its values are contiguous.
        partial_axes = [axis for axis, length in enumerate(lengths) if length < shape[axis]]
        contiguous_axis = max(partial_axes, default=0)
        range_starts = [np.arange(bounds.start, bounds.stop) for bounds in chunk[:contiguous_axis]]
        range_starts += [np.array([bounds.start]) for bounds in chunk[contiguous_axis:]]
        flat_indices = np.ravel_multi_index(np.ix_(*range_starts), shape).ravel()
        offsets = self.header.size + dtype.itemsize * flat_indices
        range_bytes = dtype.itemsize * math.prod(lengths[contiguous_axis:])

        buffers = allocate_array(len(offsets), range_bytes, dtype=np.uint8)
        with open_reader(self.location, self.version_tag) as reader:
            for buffer, offset in zip(buffers, offsets.tolist(), strict=True):
                reader.read_into(buffer, offset)
        return buffers.reshape(-1).view(dtype).reshape(lengths)


@fast_dataclass(frozen=False, kw_only=True)
class NpySource(ArraySource):
    header: NpyHeader

    @classmethod
    def open_file(cls, location: Location, request: ColumnRequest) -> NpySource:
        file_attributes = describe_file(location)
        header = NpyHeader.read(location)
        _validate_header(location, header, file_attributes["size"])
        shape = header.shape or (1,)
        axis_order = tuple(range(len(shape)))
        array = ArrayAdapter(
            data=_FileArray(location, file_attributes["version_tag"], header),
            shape=shape,
            dtype=get_numeric_dtype(header.dtype),
            chunk_shape=(1,) * len(shape),
            axis_order=axis_order[::-1] if header.is_fortran else axis_order,
        )
        try:
            if request.is_inverse or header.footer_record.scalers:
                array = _drop_indicators(array, request)
            layout = _resolve_layout(array.shape, request)
        except DataError as error:
            raise DataError(f"{location}: {error}") from error
        provenance = header.footer_record.provenance.broadcast(ALL_COLUMNS, layout.start_by_name)
        return cls(
            schema=layout.build_schema(array.dtype),
            footer_record=replace(header.footer_record, provenance=provenance),
            array=array,
            layout=layout,
            header=header,
            **file_attributes,
        )


def validate_equal_widths(sources: Sequence[Source]) -> None:
    """Raise if the .npy files among `sources` differ in width, as features and targets would."""
    files = [source for source in sources if isinstance(source, NpySource)]
    for file in files[1:]:
        if file.layout.width != files[0].layout.width:
            raise DataError(
                f"{files[0].label} has the shape {files[0].header.shape} and {file.label} "
                f"{file.header.shape}, so their columns differ; pass only files of one dataset"
            )


def has_same_content(first: Location, second: Location) -> bool:
    """Return whether two .npy files have equal values and scalers. Other metadata may differ."""
    first_header = NpyHeader.read(first)
    second_header = NpyHeader.read(second)
    if _get_content_key(first_header) != _get_content_key(second_header):
        return False
    with open_reader(first) as first_reader, open_reader(second) as second_reader:
        data_bytes = first_reader.size - first_header.size
        for offset in range(0, data_bytes, _COMPARISON_BLOCK_BYTES):
            size = min(_COMPARISON_BLOCK_BYTES, data_bytes - offset)
            first_block = first_reader.read(first_header.size + offset, size)
            if first_block != second_reader.read(second_header.size + offset, size):
                return False
    return True


def _get_content_key(header: NpyHeader) -> tuple[object, ...]:
    return header.shape, header.dtype, header.is_fortran, header.footer_record.scalers


def _read_array_header(stream: io.BytesIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, whether the order is Fortran's, and the dtype."""
    major_version, _ = npy_format.read_magic(stream)
    if major_version == 1:
        return npy_format.read_array_header_1_0(stream)
    if major_version in (2, 3):
        return npy_format.read_array_header_2_0(stream)
    raise ValueError(f"unknown .npy version {major_version}")


def _parse_metadata_comment(header_bytes: bytes) -> dict[bytes, bytes]:
    """Return the comment that `NpyHeader.to_bytes` writes as key-value metadata, if present."""
    document_start = b'{"' + KEY_PREFIX
    _, marker, remainder = header_bytes.partition(_COMMENT_START + document_start)
    if not marker:
        return {}
    document = json.loads(document_start + remainder)
    return {key.encode(): json.dumps(value).encode() for key, value in document.items()}


def _validate_header(location: Location, header: NpyHeader, file_size: int) -> None:
    if header.dtype.hasobject:
        raise FormatError(
            f"{location} holds pickled objects, which could run code, so it is not read; save "
            "the array with a numeric dtype"
        )
    if header.dtype.kind not in "fiub":
        raise DataError(f"{location} holds {header.dtype}; save the array with a numeric dtype")
    expected_size = header.size + header.dtype.itemsize * math.prod(header.shape)
    if file_size != expected_size or min(header.shape, default=0) < 0:
        cause = "holds more than one array, or is damaged"
        if file_size < expected_size:
            cause = "is truncated"
        raise FormatError(
            f"{location} {cause}: it has {file_size:,} bytes, and its header says {expected_size:,}"
        )


def _drop_indicators(array: ArrayAdapter, request: ColumnRequest) -> ArrayAdapter:
    """Return the scaled `array` without the missing-value indicators that a transform appended."""
    if not request.indicator_count:
        return array
    feature_count = sum(plan.width for plan in request.array_plans or ())
    axis = request.axis if feature_count > 1 else -1
    if request.array_width > feature_count:  # a file also keeps the columns that are not scaled
        axis = request.axis
        feature_count = request.array_width
    return drop_indicators(array, axis, feature_count, request.indicator_count)


def _resolve_layout(shape: Sequence[int], request: ColumnRequest) -> FeatureLayout:
    """Return the layout of a file's array.

    If it is as wide as the training array, its columns are named by index. Like any other file,
    it may then have columns that the scaler skips.
    """
    plans = request.array_plans
    axis = request.axis
    has_axis = len(shape) > 1 and -len(shape) <= axis < len(shape)
    has_training_width = has_axis and shape[axis] == request.array_width > 1
    if has_training_width and all(plan.name.isdecimal() for plan in plans or ()):
        plans = None
    return FeatureLayout.from_shape(shape, axis, plans)
