"""Checks that keep held-out data and already scaled data out of a fit."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from streamscale.columnar.row_selection import RowRules
from streamscale.errors import DataError
from streamscale.messages import format_option
from streamscale.sources.dataset import Dataset
from streamscale.sources.discovery import Discovery, Root
from streamscale.sources.source import Source

_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Words are joined before they are looked up, so "heldout" also matches held_out and HeldOut.
_TRAINING_NAMES = {"train", "training", "trn"}
_HELD_OUT_NAMES = {
    *("test", "tests", "testing", "tst", "val", "valid", "validate", "validation", "dev"),
    *("eval", "evaluation", "holdout", "holdouts", "heldout", "holdback", "heldback", "leftout"),
    *("withheld", "unseen", "outofsample", "outoftime", "oos", "oot"),
}
_SPLIT_NAMES = _TRAINING_NAMES | _HELD_OUT_NAMES
_SPLIT_SUFFIX_PATTERN = re.compile(r"(?:data|dataset|set|split)$")
_MAX_SPLIT_NAME_WORDS = 3
_TRAINING_PATTERN = re.compile("|".join(_TRAINING_NAMES), re.IGNORECASE)

type _Level = str | int | None
"""Where a path names its split: a partition key, the depth of a plain name, or None for overall."""


class _MixedPaths(NamedTuple):
    """An example of each, among paths that include both training and held-out data."""

    training: str
    held_out: str

    def describe_leak(self) -> str:
        return (
            f"both training data ({self.training}) and held-out data ({self.held_out}), "
            "and a fit on both would leak"
        )


def validate_no_mixed_splits(
    discovery: Discovery, row_counts: Mapping[str, int] | None = None
) -> None:
    """Raise DataError if one directory or glob contains both training and held-out files.

    Sources that the user listed separately are not compared. `row_counts` holds the number of
    rows that `where` selected in each file; if it is given, files without any are ignored.
    """
    paths_by_root: dict[Root, list[list[str]]] = {}
    for file in discovery.files:
        if row_counts is None or row_counts.get(str(file.location)):
            relative_path = file.location.relative_to(file.root.directory)
            paths_by_root.setdefault(file.root, []).append(relative_path.split("/"))
    for root, paths in paths_by_root.items():
        mixed_paths = _find_mixed_paths(paths)
        if mixed_paths is None:
            continue
        suggestion = f"filter with {format_option('where')}"
        if row_counts is not None:
            suggestion = f"make {format_option('where')} exclude the held-out rows"
        raise DataError(
            f"{root.directory} holds {mixed_paths.describe_leak()}; pass only the training path, "
            f"{suggestion}, or list both paths as sources to fit on both"
        )


def validate_query_splits(dataset: Dataset, rules: RowRules) -> None:
    """Raise DataError if a query reads training and held-out files of one directory or glob."""
    if dataset.has_files:
        return
    from streamscale.sources.streams import StreamSource

    for query in dataset.sources:
        if not isinstance(query, StreamSource):
            continue
        for paths in query.file_groups:
            if not _find_mixed_query_paths(paths):
                continue
            contributing_paths = query.select_contributing_files(paths, rules)
            mixed_paths = _find_mixed_query_paths(contributing_paths)
            if mixed_paths:
                raise DataError(
                    f"{query.label} reads {mixed_paths.describe_leak()}; read only the training "
                    "files, filter on a partition key, or list both paths as sources to fit on both"
                )


def validate_no_scaled_among_raw(sources: Sequence[Source], column_names: Collection[str]) -> None:
    """Raise DataError if one of `column_names` is scaled in some files and raw in others."""
    scaled_names = {name for source in sources for name in source.footer_record.scalers}
    for name in sorted(scaled_names.intersection(column_names)):
        label_by_is_scaled = {
            name in source.footer_record.scalers: source.label
            for source in sources
            if name in source.schema.fields
        }
        for source in sources:
            if name in source.unscaled_file_by_column:
                label_by_is_scaled[False] = source.unscaled_file_by_column[name]
        if len(label_by_is_scaled) == 2:
            raise DataError(
                f"column {name!r} is raw in {label_by_is_scaled[False]} but already scaled in "
                f"{label_by_is_scaled[True]}; remove the scaled files from the sources"
            )


def _find_mixed_query_paths(paths: Sequence[str]) -> _MixedPaths | None:
    """Apply `_find_mixed_paths` to the parts of `paths` below their common directory."""
    if len(paths) < 2:
        return None
    absolute_paths = [os.path.abspath(path) for path in paths]
    prefix = os.path.commonpath(absolute_paths).rstrip("/") + "/"
    return _find_mixed_paths([path.removeprefix(prefix).split("/") for path in absolute_paths])


def _find_mixed_paths(paths: Sequence[list[str]]) -> _MixedPaths | None:
    """Return a training path and a held-out path, if both exist. A path is a list of components.

    Names are compared only at the same level. So `split=train/env=dev` is training data, and
    `split=test/mode=train` is not.
    """
    # Most datasets have no training split, and one search of all paths shows that.
    if not _TRAINING_PATTERN.search("/".join(map("/".join, paths))):
        return None
    examples_by_level: dict[_Level, dict[bool, str]] = {}
    for components in paths:
        for level, is_training in _classify_path(components).items():
            examples = examples_by_level.setdefault(level, {})
            examples.setdefault(is_training, "/".join(components))
    for examples in examples_by_level.values():
        if len(examples) == 2:
            return _MixedPaths(training=examples[True], held_out=examples[False])
    return None


def _classify_path(components: Sequence[str]) -> dict[_Level, bool]:
    """Return, for each level at which the path names a split, whether that is the training one."""
    is_training: dict[_Level, bool] = {}
    for depth, component in enumerate(components):
        key, _, value = component.rpartition("=")
        split_name = _find_split_name(value)
        if split_name:
            is_training[key or depth] = split_name in _TRAINING_NAMES
    if not is_training:
        return is_training

    # The overall level detects a conflict between different levels, as in `train/a` and `b/test`.
    if any(isinstance(level, str) for level in is_training):
        is_training[None] = any(is_training.values())
    else:
        is_training[None] = list(is_training.values())[-1]
    return is_training


def _find_split_name(name: str) -> str | None:
    """Return the last of `_SPLIT_NAMES` that a file name or a partition value contains."""
    words = [word.lower() for word in _WORD_PATTERN.findall(name)]
    for stop in range(len(words), 0, -1):
        for start in range(max(stop - _MAX_SPLIT_NAME_WORDS, 0), stop):
            candidate = _SPLIT_SUFFIX_PATTERN.sub("", "".join(words[start:stop]))
            if candidate in _SPLIT_NAMES:
                return candidate
    return None
