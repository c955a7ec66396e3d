"""The rows of a data file that a Delta table's deletion vector retains."""

import base64
import json
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamscale.errors import FormatError, require_extra
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.sources.delta import table_log
from streamscale.storage.location import Location
from streamscale.storage.stores import get_store

_FORMAT_VERSION = b"\x01"
_FRAME_BYTES = 8  # a length before each vector, and a checksum after it
_ENCODED_UUID_LENGTH = 20


@fast_dataclass(slots=True)
class RowSelection:
    """The live rows of a row group. Compressed, it is about as small as the deletion vector."""

    live_row_count: int
    compressed_bits: bytes

    @classmethod
    def from_mask(cls, mask: NDArray[np.bool_]) -> RowSelection:
        bits = np.packbits(mask, bitorder="little")
        return cls(int(np.count_nonzero(mask)), zlib.compress(bits.tobytes(), 1))

    def to_mask(self) -> pa.Array:
        """Return a boolean for each row, padded to a multiple of eight."""
        bits = zlib.decompress(self.compressed_bits)
        return pa.Array.from_buffers(pa.bool_(), 8 * len(bits), [None, pa.py_buffer(bits)])


def read_live_row_mask(file: table_log.DeltaFile, row_count: int) -> NDArray[np.bool_]:
    """Return whether each of the file's `row_count` rows is live.

    `deltalake` decodes the vectors of a whole table at once, in memory. It is therefore given a
    temporary table with this file alone, which also needs no credentials for a store.
    """
    with require_extra("delta"):
        import deltalake

    assert file.deletion_vector is not None
    table_location = file.table.location
    descriptor = dict(file.deletion_vector)
    with TemporaryDirectory() as directory:
        if descriptor["storageType"] != "i":
            copy = Path(directory, "vector.bin")
            copy.write_bytes(_FORMAT_VERSION + _read_stored_vector(table_location, descriptor))
            descriptor |= {"storageType": "p", "pathOrInlineDv": copy.as_uri(), "offset": 1}
        _write_log(Path(directory), descriptor, row_count)
        with table_log.translate_delta_errors(table_location):
            vectors = pa.table(deltalake.DeltaTable(directory).deletion_vectors())

    mask = np.ones(row_count, np.bool_)
    for selection in vectors["selection_vector"]:
        values = selection.values
        bits = np.unpackbits(np.frombuffer(values.buffers()[1], np.uint8), bitorder="little")
        mask[: len(values)] = bits[values.offset :][: min(len(values), row_count)]
    deleted_count = row_count - np.count_nonzero(mask)
    if deleted_count != descriptor["cardinality"]:
        raise FormatError(
            f"cannot read the Delta table {table_location}: the deletion vector of {file.path} "
            f"removes {deleted_count} rows, and the log says {descriptor['cardinality']}"
        )
    return mask


def _read_stored_vector(table_location: Location, descriptor: Mapping[str, Any]) -> bytes:
    """Read one vector from a file that may hold those of many data files."""
    path = descriptor["pathOrInlineDv"]
    if descriptor["storageType"] == "p":
        location = table_location / table_log.resolve_path(table_location, path)
    else:
        try:
            identifier = uuid.UUID(bytes=base64.z85decode(path[-_ENCODED_UUID_LENGTH:]))
        except ValueError as error:
            raise FormatError(
                f"cannot read the Delta table {table_location}: {path!r} names no deletion vector"
            ) from error
        prefix = path[:-_ENCODED_UUID_LENGTH]
        location = table_location / prefix / f"deletion_vector_{identifier}.bin"
    offset = descriptor["offset"] or len(_FORMAT_VERSION)
    with location.translate_io_errors("read"):
        return get_store(location).read_range(
            location, offset, descriptor["sizeInBytes"] + _FRAME_BYTES
        )


def _write_log(directory: Path, descriptor: Mapping[str, Any], row_count: int) -> None:
    """Write the log of a table whose only file has `row_count` rows and this deletion vector."""
    protocol = {
        "minReaderVersion": 3,
        "minWriterVersion": 7,
        "readerFeatures": ["deletionVectors"],
        "writerFeatures": ["deletionVectors"],
    }
    column = {"name": "value", "type": "long", "nullable": True, "metadata": {}}
    metadata = {
        "id": str(uuid.uuid4()),
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": [column]}),
        "partitionColumns": [],
        "configuration": {},
    }
    data_file = {
        "path": "data.parquet",
        "partitionValues": {},
        "size": 1,
        "modificationTime": 0,
        "dataChange": True,
        "stats": json.dumps({"numRecords": row_count}),
        "deletionVector": descriptor,
    }
    actions = [{"protocol": protocol}, {"metaData": metadata}, {"add": data_file}]
    commit = directory / table_log.LOG_DIRECTORY / f"{0:020}.json"
    commit.parent.mkdir()
    commit.write_text("\n".join(map(json.dumps, actions)))
