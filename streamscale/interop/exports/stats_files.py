"""A model's training statistics as a dict of arrays, and as the files that hold such a dict."""

import io
import json
from contextlib import suppress
from typing import Any

import numpy as np

from streamscale.accumulators import moments
from streamscale.errors import DataError, OptionError
from streamscale.interop.stats_formats import (
    DEFAULT_PATH_BY_FORMAT,
    KEY_SEPARATOR,
    OPENPI_KEY,
    Stats,
    is_stats_document,
)
from streamscale.messages import format_names, format_option
from streamscale.model.model import Column, Model
from streamscale.options.fields import pop_options
from streamscale.options.transform import TransformOptions
from streamscale.output.transaction import publish_file
from streamscale.storage.location import Location
from streamscale.storage.stores import EntryType, get_store


def to_stats(model: Model, columns: Any) -> Stats:
    """Return the statistics over all rows of `columns`, which is the option of a transform."""
    patterns = pop_options(TransformOptions, {"columns": columns}).columns
    ddof = model.options.ddof
    return {column.name: _get_statistics(column, ddof) for column in model.select_columns(patterns)}


def save_stats(stats: Stats, location: Location, format_name: str, *, overwrite: bool) -> Location:
    """Write `stats` to the file `location`, or into that directory. Return the file's location."""
    if format_name not in DEFAULT_PATH_BY_FORMAT:
        raise OptionError(
            f"format must be one of {format_names(list(DEFAULT_PATH_BY_FORMAT))}, "
            f"not {format_name!r}"
        )
    location = locate_stats_file(location, format_name)
    if format_name == "npz":
        data = _serialize_npz(stats)
    elif format_name == "openpi":
        data = _serialize_json({OPENPI_KEY: _encode_stats(stats)})
    else:
        # A dataset's file also has the statistics of its images, which LeRobot needs.
        data = _serialize_json(_read_lerobot_entries(location) | _encode_for_lerobot(stats))
    publish_file(location, data, overwrite=overwrite)
    return location


def locate_stats_file(location: Location, format_name: str) -> Location:
    """Return `location`, or if it is a directory, the standard path of the format in it."""
    with location.translate_io_errors("write"):
        is_directory = get_store(location).get_entry_type(location) is EntryType.DIRECTORY
    return location / DEFAULT_PATH_BY_FORMAT[format_name] if is_directory else location


def _get_statistics(column: Column, ddof: int) -> dict[str, Any]:
    table = column.moments[0]
    return {
        "count": table["count"].astype(np.int64),
        **{name: table[name].copy() for name in ("min", "max", "mean")},
        "std": moments.compute_std(table, ddof),
        **{name: values[: len(table)].copy() for name, values in column.quantiles.items()},
    }


def _serialize_npz(stats: Stats) -> bytes:
    arrays = {
        f"{column_name}{KEY_SEPARATOR}{name}": values
        for column_name, statistics in stats.items()
        for name, values in statistics.items()
    }
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def _serialize_json(document: dict[str, Any]) -> bytes:
    return f"{json.dumps(document, indent=4)}\n".encode()


def _encode_stats(stats: Stats) -> dict[str, dict[str, list[Any]]]:
    entries: dict[str, dict[str, list[Any]]] = {}
    for column_name, statistics in stats.items():
        for name, values in statistics.items():
            if not np.isfinite(values).all():
                raise DataError(
                    f"the {name} of column {column_name!r} is not finite, so JSON cannot hold it; "
                    f"omit the column with {format_option('columns')}, or use the format npz"
                )
        entries[column_name] = {name: values.tolist() for name, values in statistics.items()}
    return entries


def _encode_for_lerobot(stats: Stats) -> dict[str, dict[str, list[Any]]]:
    entries = _encode_stats(stats)
    for column_name, entry in entries.items():
        if KEY_SEPARATOR in column_name:
            raise DataError(
                f"LeRobot would split the name of column {column_name!r} at {KEY_SEPARATOR!r}; "
                f"omit or rename the column with {format_option('columns')}"
            )
        entry["count"] = [max(entry["count"])]  # LeRobot requires one count for all positions
    return entries


def _read_lerobot_entries(file: Location) -> dict[str, Any]:
    """Return the entries of `file`, or none if it is not an existing LeRobot statistics file."""
    store = get_store(file)
    with file.translate_io_errors("read"), suppress(ValueError):
        if store.is_file(file):
            document: dict[str, Any] = json.loads(store.read(file))
            if is_stats_document(document):
                return document
    return {}
