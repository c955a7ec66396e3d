"""The record that streamscale stores in the metadata of each output file."""

import json
from collections.abc import Mapping
from dataclasses import replace

from streamscale.errors import FormatError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.digests import compute_digest
from streamscale.serialization.provenance import NO_PROVENANCE, PROVENANCE_KEY, Provenance

KEY_PREFIX = b"streamscale"
"""The prefix of all our metadata keys."""

_PART_KEY = KEY_PREFIX + b".part"
_THRIFT_VALUE_HEADER = b"\x18"  # the header of the string field that follows a KeyValue's key
_MAX_VARINT_BYTES = 5


@fast_dataclass(slots=True)
class FooterRecord:
    """Which columns of a file are scaled, and where in an output directory it was written."""

    provenance: Provenance = NO_PROVENANCE
    directory_id: str | None = None
    """The same for all files of one output directory."""
    path_digest: str = ""
    """A digest of the file's path in that directory."""
    path_depth: int = 0
    """The number of components of that path."""

    @classmethod
    def from_output_path(cls, directory_id: str | None, path: str) -> FooterRecord:
        """Return the record of the file at the relative `path` in an output directory."""
        return cls(NO_PROVENANCE, directory_id, compute_digest(path), path.count("/") + 1)

    @classmethod
    def from_metadata(cls, metadata: Mapping[bytes, bytes] | None) -> FooterRecord:
        """Read the record from Parquet key-value metadata or Arrow schema metadata."""
        provenance = Provenance.decode(metadata)
        if not metadata or _PART_KEY not in metadata:
            return _EMPTY_RECORD if provenance is NO_PROVENANCE else cls(provenance)
        try:
            part = json.loads(metadata[_PART_KEY].decode())
            if not part:
                return cls(provenance)
            if "folder" in part:  # versions 1 and 2
                record = cls.from_output_path(str(part["folder"]), str(part["path"]))
                return replace(record, provenance=provenance)
            return cls(provenance, str(part["directory"]), str(part["path"]), int(part["depth"]))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise FormatError("its record of earlier scaling is damaged") from error

    @classmethod
    def from_footer(cls, footer: bytes) -> FooterRecord:
        """Read the record by searching a Parquet footer, which is much faster than parsing it."""
        metadata = {}
        for key in (PROVENANCE_KEY, _PART_KEY):
            value = _find_metadata_value(footer, key)
            if value is not None:
                metadata[key] = value
        return cls.from_metadata(metadata)

    @property
    def scalers(self) -> Mapping[str, list[str]]:
        """For each scaled column, the identities of the scalers applied to it, in order."""
        return self.provenance.scalers

    def is_output_at(self, path: str) -> bool:
        """Return whether the file was written at `path` within an output directory."""
        return self.path_digest == compute_digest(path)

    def find_output_directory(self, path: str) -> str | None:
        """Return the directory that the file was written to, if `path` is still inside it."""
        if not self.directory_id:
            return None
        directory, *components = path.rsplit("/", self.path_depth)
        return directory if self.is_output_at("/".join(components)) else None

    def encode(self) -> dict[bytes, bytes]:
        """Return the metadata entries that store the record."""
        entries = self.provenance.encode()
        if self.directory_id:
            part = {
                "version": 3,
                "directory": self.directory_id,
                "path": self.path_digest,
                "depth": self.path_depth,
            }
            entries[_PART_KEY] = json.dumps(part).encode()
        return entries


_EMPTY_RECORD = FooterRecord()


def _find_metadata_value(footer: bytes, key: bytes) -> bytes | None:
    """Return the value of the last key-value pair with `key` in a Thrift-encoded `footer`."""
    encoded_key = bytes([len(key)]) + key + _THRIFT_VALUE_HEADER
    key_offset = footer.rfind(encoded_key)
    if key_offset < 0:
        return None
    # The value's length comes first, as a varint with seven bits in each byte.
    offset = key_offset + len(encoded_key)
    length = 0
    for index, byte in enumerate(footer[offset : offset + _MAX_VARINT_BYTES]):
        length |= (byte & 0x7F) << (7 * index)
        offset += 1
        if byte < 0x80:
            break
    return footer[offset : offset + length]
