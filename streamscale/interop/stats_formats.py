"""What the export and the import of statistics files share."""

from typing import Any

from numpy.typing import NDArray

type Stats = dict[str, dict[str, NDArray[Any]]]
"""By column and then by statistic, an array with an entry for each position."""

DEFAULT_PATH_BY_FORMAT = {
    "lerobot": "meta/stats.json",
    "openpi": "norm_stats.json",
    "npz": "stats.npz",
}
"""The path of each format's file in a directory. LeRobot and openpi load only these."""
OPENPI_KEY = "norm_stats"
"""The only key of an openpi file. Its value has the layout of a LeRobot file."""
KEY_SEPARATOR = "/"
"""Joins a column and a statistic in the keys of an npz file, and within LeRobot's loader."""


def is_stats_document(document: Any) -> bool:
    """Return whether the parsed JSON `document` maps columns to objects of numbers or lists."""
    return isinstance(document, dict) and all(
        isinstance(entry, dict)
        and all(isinstance(value, list | float | int | None) for value in entry.values())
        for entry in document.values()
    )
