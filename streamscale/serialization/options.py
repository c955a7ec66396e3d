"""The `options` entry of a scaler file. Each option's declaration gives its stored key."""

from typing import Any

from streamscale.options.axis import encode_axis
from streamscale.options.fields import ExpressionText, get_option_specs, pop_options
from streamscale.options.fit import FitOptions
from streamscale.serialization.numbers import encode_non_finite

_NAME_BY_STORED_KEY = {
    spec.stored_name: name
    for name, spec in get_option_specs(FitOptions).items()
    if spec.stored_name
}


def encode_options(options: FitOptions) -> dict[str, Any]:
    """Return `options` as a JSON object.

    Per-column rules are lists of pairs, since their order matters and tools may sort JSON keys.
    """
    entry = {key: getattr(options, name) for key, name in _NAME_BY_STORED_KEY.items()}
    entry["axis"] = encode_axis(options.axis)
    entry["missing_values"] = encode_non_finite(options.missing_values)
    if not isinstance(options.where, str | None):
        # A polars expression may contain code, so only its text is stored.
        entry["where"] = {"expression": str(options.where)}
    return entry


def decode_options(entry: dict[str, Any]) -> FitOptions:
    """Return the options in `entry`. Raise ValueError or TypeError if it is invalid."""
    if unknown_keys := entry.keys() - _NAME_BY_STORED_KEY.keys():
        raise ValueError(f"'options' has the unknown key {min(unknown_keys)!r}")
    values = dict(entry)
    for key in ("method", "missing_values"):
        values[key] = dict(entry.get(key, ()))
    if isinstance(entry.get("where"), dict):
        values["where"] = ExpressionText(str(entry["where"].get("expression")))
    arguments = {_NAME_BY_STORED_KEY[key]: value for key, value in values.items()}
    return pop_options(FitOptions, arguments)
