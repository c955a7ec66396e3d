"""The scaler file as a JSON document with a checksum.

This module imports neither NumPy nor msgspec, so that `show` starts quickly.
"""

import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NoReturn

from streamscale.errors import FormatError
from streamscale.serialization.migration import migrate_document
from streamscale.storage.location import Location
from streamscale.storage.stores import EntryType, get_store

type Document = dict[str, Any]

FORMAT_NAME = "streamscale scaler"
FORMAT_VERSION = 3
MAX_FILE_BYTES = 4 << 30
MOMENT_KEYS = (
    "count",
    "missing",
    "infinite",
    "weight",
    "min",
    "max",
    "mean",
    "residual",
    "squares",
)
"""The stored keys of a column's moments, in the order of the fields of a moments record."""
MAX_EXPANDED_COLUMNS = 500
"""A scaler with more columns is stored for speed, and not for people to read."""

TABLE_PLACEHOLDER = os.urandom(16).hex()
"""Stands for a table until the document is serialized. It is random, so no name contains it."""

_CHECKSUM_HEX_DIGITS = 16
_MAX_EXPANDED_DEPTH = 2
_PROBE_BYTES = 64
_BOM_AND_WHITESPACE = b"\xef\xbb\xbf \t\r\n"
_encode_json = json.JSONEncoder(allow_nan=False, check_circular=False).encode
_encode_canonical_json = json.JSONEncoder(
    allow_nan=False, check_circular=False, sort_keys=True, separators=(",", ":")
).encode


def serialize_document(document: Document, tables: Iterable[bytes] = ()) -> bytes:
    """Return the bytes of the scaler file, including its checksum.

    Each option and each entry of a column gets one line. With very many columns, each column
    or set of columns does.

    Each `TABLE_PLACEHOLDER` among the columns is replaced by the next of `tables`, which are
    base64. Only one of them need be in memory at a time, and the JSON encoder copies none.
    """
    if "column_sets" in document or len(document["columns"]) > MAX_EXPANDED_COLUMNS:
        text, canonical_text = _format_compactly(document)
    else:
        text = "".join(_iter_fragments(document | {"checksum": TABLE_PLACEHOLDER}, 0)) + "\n"
        canonical_text = _encode_canonical_json(document)

    # The last placeholder of `text` stands for the checksum.
    *parts, ending = text.encode().split(TABLE_PLACEHOLDER.encode())
    del text  # with the entries of 100,000 files, each copy takes 20 MB
    canonical_parts = canonical_text.encode().split(TABLE_PLACEHOLDER.encode())
    del canonical_text
    file = io.BytesIO()
    digest = hashlib.sha256()
    for part, canonical_part, table in zip(
        parts, canonical_parts, chain(tables, [b""]), strict=True
    ):
        file.writelines((part, table))
        digest.update(canonical_part)
        digest.update(table)
    file.writelines((digest.hexdigest()[:_CHECKSUM_HEX_DIGITS].encode(), ending))
    return file.getvalue()


def read_document(location: Location) -> Document:
    """Return the result of `parse_document` for the file at `location`, or raise FormatError."""
    store = get_store(location)
    with location.translate_io_errors("read"), translate_document_errors(location):
        if store.get_entry_type(location) in (EntryType.DIRECTORY, EntryType.OTHER):
            raise ValueError("it is not a regular file")
        if store.get_size(location) > MAX_FILE_BYTES:
            raise ValueError(f"its size is past the limit of {MAX_FILE_BYTES >> 30} GiB")
        first_bytes = store.read(location, _PROBE_BYTES)
        if not first_bytes.lstrip(_BOM_AND_WHITESPACE).startswith(b"{"):
            raise ValueError("it is not JSON")
        return parse_document(store.read(location))


def parse_document(data: bytes) -> Document:
    """Parse a scaler file, verify its checksum, and migrate it to the current version.

    Raise ValueError if it is not a scaler file. `decode_model` validates the entries.
    """
    document = json.loads(data, parse_constant=_reject_constant, object_pairs_hook=_build_object)
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise ValueError(f"it is JSON, but its 'format' is not {FORMAT_NAME!r}")
    version = document.get("version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"its format version is {version!r}, and this release reads up to version "
            f"{FORMAT_VERSION}; upgrade streamscale"
        )

    stored_checksum = document.pop("checksum", None)
    if stored_checksum != _compute_checksum(document):
        if version == FORMAT_VERSION:
            _validate_structure(document)  # its error names the entry, which a checksum cannot
        raise ValueError("it was edited or damaged after it was saved; restore it, or fit again")

    if version == FORMAT_VERSION:
        return document
    try:
        return migrate_document(document)
    except (LookupError, AttributeError) as error:
        raise ValueError(f"it lacks the structure of format version {version} ({error})") from error


@contextmanager
def translate_document_errors(location: Location) -> Iterator[None]:
    """Convert the errors of an invalid document to a FormatError that names `location`."""
    try:
        yield
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        reason = "it nests too deeply" if isinstance(error, RecursionError) else error
        raise FormatError(f"{location} is not a usable scaler file: {reason}") from error


@contextmanager
def validate_on_failure(document: Document) -> Iterator[None]:
    """Let the block read an unvalidated `document`, and raise ValueError if that fails.

    Importing the validator would slow `show` by half. A document whose checksum is correct
    was almost always written by streamscale, so it is validated only to explain a failure.
    """
    try:
        yield
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        _validate_structure(document)
        raise ValueError(f"an entry is missing or invalid ({error})") from error


def _validate_structure(document: Document) -> None:
    from streamscale.serialization.structure import convert_document

    convert_document(document)


def _compute_checksum(document: Document) -> str:
    digest = hashlib.sha256(_encode_canonical_json(document).encode())
    return digest.hexdigest()[:_CHECKSUM_HEX_DIGITS]


def _format_compactly(document: Document) -> tuple[str, str]:
    """Return the text of the file and the canonical JSON, with each entry encoded only once."""
    # An entry may have megabytes, so its fragments are joined only at the end.
    fragments_by_key = {}
    for key, value in document.items():
        if key in ("columns", "column_sets"):
            items = _join_fragments(([_encode_canonical_json(item)] for item in value), ",", "\n")
            fragments_by_key[key] = [f'"{key}":[', "\n", *items, "\n", "]"]
        else:
            fragments_by_key[key] = [f'"{key}":', _encode_canonical_json(value)]
    entries = [*fragments_by_key.values(), [f'"checksum":"{TABLE_PLACEHOLDER}"']]
    text = "".join(["{\n", *_join_fragments(entries, ",\n"), "\n}\n"])
    sorted_entries = _join_fragments((fragments_by_key[key] for key in sorted(document)), ",")
    canonical_fragments = (fragment for fragment in sorted_entries if fragment != "\n")
    return text, "".join(["{", *canonical_fragments, "}"])


def _join_fragments(groups: Iterable[list[str]], *separator: str) -> list[str]:
    """Return the fragments of all `groups`, with those of `separator` between each two groups."""
    fragments = [fragment for group in groups for fragment in (*separator, *group)]
    return fragments[len(separator) :]


def _iter_fragments(value: Any, depth: int) -> Iterator[str]:
    """Yield the JSON text of `value`, which is nested `depth` levels deep in the document.

    Objects down to `_MAX_EXPANDED_DEPTH`, and the arrays at depth 1, get one line for each item.
    """
    if isinstance(value, dict) and value and depth <= _MAX_EXPANDED_DEPTH:
        brackets = "{}"
        items = [(f"{_encode_json(key)}: ", item) for key, item in value.items()]
    elif isinstance(value, list) and value and depth == 1:
        brackets = "[]"
        items = [("", item) for item in value]
    else:
        yield _encode_json(value)
        return
    line_start = "\n" + "  " * depth
    delimiter = brackets[0]
    for key_text, item in items:
        yield f"{delimiter}{line_start}  {key_text}"
        yield from _iter_fragments(item, depth + 1)
        delimiter = ","
    yield line_start + brackets[1]


def _reject_constant(name: str) -> NoReturn:
    """Reject NaN and Infinity, which Python's parser would accept."""
    raise ValueError(f"{name} is not JSON")


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the dict of a JSON object's `pairs`, and reject duplicate keys."""
    json_object = dict(pairs)
    if len(json_object) < len(pairs):
        raise ValueError("a key appears twice in one object")
    return json_object
