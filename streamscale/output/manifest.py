"""The hidden file beside an output directory that records what each output was made from.

It is a cache. Without it, an incremental run writes every output again and compares the rows.
"""

import base64
import json
from collections.abc import Mapping
from dataclasses import field
from functools import cache
from typing import Any

import pyarrow as pa

from streamscale import messages
from streamscale.errors import StorageError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.digests import compute_digest, digest_json, encode_json
from streamscale.storage.location import Location
from streamscale.storage.stores import get_store

MANIFEST_SUFFIX = ".streamscale-manifest"
_VERSION = 1


@fast_dataclass(slots=True)
class SourceRecord:
    size: int
    tag_digest: str
    content_digest: str
    context_digest: str
    """A digest of what decides the output besides the bytes, such as a group's partition key."""
    schema: pa.Schema
    output_tags: dict[str, str]
    """The digest of each output's version tag, by the digest of its path."""


@fast_dataclass
class Manifest:
    transform_digest: str = ""
    """Equal for jobs that make the same outputs from the same sources."""
    schema: pa.Schema | None = None
    """The dataset's schema, to which every output was conformed."""
    sources: Mapping[str, SourceRecord] = field(default_factory=dict)
    """By the digest of the path below the source."""

    @classmethod
    def read(cls, output_directory: Location) -> Manifest:
        """Return the directory's manifest, or an empty one if it is absent or unusable."""
        location = locate_manifest(output_directory)
        store = get_store(location)
        try:
            if not store.is_file(location):
                return cls()
            return cls._from_json(json.loads(store.read(location)))
        except OSError, ValueError, LookupError, TypeError, pa.ArrowException:
            return cls()

    def write(self, output_directory: Location) -> None:
        """Store the manifest. A failure only costs time later, and the output is published."""
        location = locate_manifest(output_directory)
        content = self._encode_content()
        opening = f'{{"checksum":"{digest_json(content)}","content":'.encode()
        try:
            with location.translate_io_errors("write"):
                get_store(location).write(location, opening, content, b"}", durable=False)
        except StorageError as error:
            messages.get_logger().warning(
                "%s; the next incremental run will read every source", error
            )

    def _encode_content(self) -> bytes:
        """Return what `encode_json` would, without holding a dict for every source at once."""
        schema_indexes: dict[int, int] = {}
        encoded_schemas: dict[str, int] = {}

        def register_schema(schema: pa.Schema) -> int:
            """Return the index of `schema` in the stored list, which has no duplicates."""
            if id(schema) not in schema_indexes:
                encoded = base64.b64encode(schema.remove_metadata().serialize()).decode()
                index = encoded_schemas.setdefault(encoded, len(encoded_schemas))
                schema_indexes[id(schema)] = index
            return schema_indexes[id(schema)]

        sources = bytearray()
        for path_digest in sorted(self.sources):
            record = self.sources[path_digest]
            stored = {
                "size": record.size,
                "tag": record.tag_digest,
                "content": record.content_digest,
                "context": record.context_digest,
                "schema": register_schema(record.schema),
                "outputs": record.output_tags,
            }
            sources += b"%b:%b," % (encode_json(path_digest), encode_json(stored))
        del sources[-1:]  # the last comma
        dataset_schema_index = register_schema(self.schema)
        content = {
            "version": _VERSION,
            "transform": self.transform_digest,
            "schema": dataset_schema_index,
            "schemas": list(encoded_schemas),
            "sources": {},
        }
        before, opening, after = encode_json(content).partition(b'"sources":{')
        return b"".join([before, opening, sources, after])

    @classmethod
    def _from_json(cls, document: dict[str, Any]) -> Manifest:
        content = document["content"]
        if document["checksum"] != compute_digest(content) or content["version"] != _VERSION:
            raise ValueError("the manifest is damaged, or of another version")

        @cache
        def decode_schema(index: int) -> pa.Schema:
            return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(content["schemas"][index])))

        sources = {
            path_digest: SourceRecord(
                size=stored["size"],
                tag_digest=stored["tag"],
                content_digest=stored["content"],
                context_digest=stored["context"],
                schema=decode_schema(stored["schema"]),
                output_tags=stored["outputs"],
            )
            for path_digest, stored in content["sources"].items()
        }
        return cls(content["transform"], decode_schema(content["schema"]), sources)


def locate_manifest(output_directory: Location) -> Location:
    """Return a location outside the dataset, since polars reads even a directory's hidden files.

    The manifest of a partition such as `scaled/day=1` therefore lies beside `scaled`.
    """
    dataset = output_directory
    while "=" in dataset.name[1:] and dataset.parent.name:
        dataset = dataset.parent
    name = dataset.name
    if dataset != output_directory:
        name += "-" + compute_digest(output_directory.relative_to(dataset))
    return dataset.parent / f".{name}{MANIFEST_SUFFIX}"
