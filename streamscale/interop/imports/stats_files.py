"""Reading statistics by column: from a LeRobot, openpi or npz file, or from `to_stats`."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any
from zipfile import BadZipFile

import numpy as np

from streamscale.errors import DataError, FormatError, NotFoundError, OptionError
from streamscale.interop.stats_formats import (
    DEFAULT_PATH_BY_FORMAT,
    KEY_SEPARATOR,
    OPENPI_KEY,
    Stats,
    is_stats_document,
)
from streamscale.messages import format_names
from streamscale.options.patterns import expand_pattern
from streamscale.options.quantiles import QUANTILE_NAME_PATTERN
from streamscale.options.value_types import parse_column_name
from streamscale.serialization.document import FORMAT_NAME
from streamscale.storage.location import Location
from streamscale.storage.stores import EntryType, get_store

_MOMENT_NAMES = ("min", "max", "mean", "std")
_LEROBOT_INDEX_NAMES = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_ZIP_SIGNATURE = b"PK"


def read_stats(source: Any, patterns: Sequence[str] | None) -> tuple[Stats, dict[str, str]]:
    """Return the statistics of the columns that match `patterns`, and why others are skipped.

    `source` is a path, or a mapping like the result of `to_stats`. Without `patterns`, the images
    and index columns of a LeRobot dataset are skipped.
    """
    if isinstance(source, str | os.PathLike):
        source = _read_file(_locate_file(Location.parse(source)))
    if not isinstance(source, Mapping) or not all(
        isinstance(entry, Mapping) for entry in source.values()
    ):
        raise OptionError(
            "stats must be the path of a statistics file, or a mapping from columns to their "
            "statistics; pass other numbers by keyword, as in mean="
        )
    entries = {parse_column_name(name): entry for name, entry in source.items()}
    if patterns is not None:
        names = [name for text in patterns for name in expand_pattern("columns", text, entries)]
        entries = {name: entries[name] for name in names}

    stats: Stats = {}
    skipped_columns = {}
    for name, entry in entries.items():
        arrays = _parse_entry(name, entry)
        if patterns is None and name in _LEROBOT_INDEX_NAMES and "episode_index" in entries:
            skipped_columns[name] = "an index of a LeRobot dataset"
        elif patterns is None and any(values.ndim > 1 for values in arrays.values()):
            skipped_columns[name] = "statistics with several dimensions, as of an image"
        else:
            stats[name] = {key: _drop_unit_axes(values) for key, values in arrays.items()}
    return stats, skipped_columns


def _locate_file(location: Location) -> Location:
    """Return `location`, or if it is a directory, the statistics file in it."""
    store = get_store(location)
    with location.translate_io_errors("read"):
        if store.get_entry_type(location) is not EntryType.DIRECTORY:
            return location
        paths = list(DEFAULT_PATH_BY_FORMAT.values())
        existing_paths = [path for path in paths if store.is_file(location / path)]
    if not existing_paths:
        raise NotFoundError(f"the directory {location} has none of {format_names(paths)}")
    if len(existing_paths) > 1:
        raise OptionError(f"{location} has {format_names(existing_paths)}; name one as stats")
    return location / existing_paths[0]


def _read_file(file: Location) -> Any:
    with file.translate_io_errors("read"):
        data = get_store(file).read(file)
    try:
        return _parse_npz(data) if data.startswith(_ZIP_SIGNATURE) else _parse_json(data)
    except (ValueError, BadZipFile, RecursionError) as error:
        raise FormatError(
            f"{file} is not a LeRobot, openpi or npz statistics file: {error}"
        ) from error


def _parse_npz(data: bytes) -> Stats:
    stats: Stats = {}
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        for key, values in arrays.items():
            column_name, separator, name = key.rpartition(KEY_SEPARATOR)
            if not separator:
                raise ValueError(f"its key {key!r} is not of the form column/statistic")
            stats.setdefault(column_name, {})[name] = values
    return stats


def _parse_json(data: bytes) -> Any:
    document = json.loads(data)
    if isinstance(document, dict) and document.get("format") == FORMAT_NAME:
        raise ValueError("it is a scaler file; open it with load")
    if isinstance(document, dict) and document.keys() == {OPENPI_KEY}:
        document = document[OPENPI_KEY]
    if not is_stats_document(document):
        raise ValueError("it does not map each column to an object of statistics")
    return document


def _parse_entry(column_name: str, entry: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the moments and quantiles in `entry` as arrays. openpi has null for an absent one."""
    arrays = {}
    for name, value in entry.items():
        is_known = name in _MOMENT_NAMES or QUANTILE_NAME_PATTERN.fullmatch(str(name))
        if is_known and value is not None:
            try:
                arrays[name] = np.array(value, np.float64)
            except TypeError, ValueError:
                raise DataError(f"the {name} of column {column_name!r} must be numbers") from None
    if not arrays:
        raise DataError(f"column {column_name!r} has no mean, std, min, max or quantile")
    return arrays


def _drop_unit_axes(values: Any) -> Any:
    """Convert an image's statistics, of shape (channels, 1, 1), to a vector."""
    return values.squeeze() if values.ndim > 1 else values
