"""The stored names of a StreamScaler's private attributes. Old pickles depend on them."""

from collections.abc import Mapping
from typing import Any

_STORED_NAME_BY_ATTRIBUTE = {
    "_input_names": "_names",
    "_scaled_indices": "_places",
    "_transform_arguments": "_options",
    "_indicator_indices": "_indicator_indices",
    "_requires_frames": "_needs_frames",
    "_has_non_numeric_columns": "_has_text",
}
_ATTRIBUTE_BY_STORED_NAME = {
    stored_name: attribute for attribute, stored_name in _STORED_NAME_BY_ATTRIBUTE.items()
}
# The pickles of earlier releases lack these entries.
_DEFAULT_STATE = {
    "with_mean": True,
    "with_std": True,
    "copy": True,
    "_has_text": False,
    "_indicator_indices": (),
}


def encode_state(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the pickled state of a transformer with `attributes`."""
    return {_STORED_NAME_BY_ATTRIBUTE.get(name, name): value for name, value in attributes.items()}


def decode_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of a transformer from its pickled `state`."""
    state = _DEFAULT_STATE | state
    return {_ATTRIBUTE_BY_STORED_NAME.get(name, name): value for name, value in state.items()}
