"""Digests of values that are stored only to be compared."""

import hashlib
import json

_DEFAULT_LENGTH = 24


def compute_digest(value: object, length: int = _DEFAULT_LENGTH) -> str:
    """Return `length` hex digits of the SHA-256 of `value` as JSON with sorted keys."""
    return digest_json(encode_json(value), length)


def encode_json(value: object) -> bytes:
    """Return the JSON of `value` that `compute_digest` hashes."""
    return _ENCODER.encode(value).encode()


def digest_json(data: bytes, length: int = _DEFAULT_LENGTH) -> str:
    """Return the `compute_digest` of the value that `encode_json` has encoded as `data`."""
    return hashlib.sha256(data).hexdigest()[:length]


def _encode_value(value: object) -> object:
    if isinstance(value, range):
        return [value.start, value.stop, value.step]
    return str(value)


# A job computes a dozen digests for each file, and `json.dumps` would create an encoder for each.
_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=_encode_value)
