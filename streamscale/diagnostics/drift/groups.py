"""Drift in the set of groups: absent groups, unseen groups, and a changed mix."""

import numpy as np

from streamscale.columnar.groups import GroupIndex
from streamscale.diagnostics.drift import significance
from streamscale.diagnostics.drift.measures import compute_mix_change
from streamscale.diagnostics.drift.results import Finding, GroupDrift, GroupKey
from streamscale.messages import format_count
from streamscale.model.array_types import Floats
from streamscale.model.groups import GLOBAL_GROUP_ID

_MAX_LISTED_UNSEEN_GROUPS = 100


def summarize_groups(
    old_row_counts: Floats,
    new_row_counts: Floats,
    unseen_groups: GroupIndex,
    key_names: tuple[str, ...],
) -> GroupDrift:
    """Compare the row counts by group ID. The new rows of `unseen_groups` have the global ID."""
    present_count = int(np.count_nonzero(new_row_counts[1:]))
    listed_count = min(len(unseen_groups), _MAX_LISTED_UNSEEN_GROUPS)
    unseen_keys = [get_group_key(unseen_groups, index, key_names) for index in range(listed_count)]
    return GroupDrift(
        present=present_count,
        absent=len(old_row_counts) - 1 - present_count,
        unseen=len(unseen_groups),
        unseen_rows=int(new_row_counts[GLOBAL_GROUP_ID]),
        unseen_keys=unseen_keys,
        mix_change=float(compute_mix_change(old_row_counts, new_row_counts)),
    )


def describe_unseen_groups(
    unseen_groups: GroupIndex, unseen_fraction: float, key_names: tuple[str, ...]
) -> Finding:
    """Return the finding for `unseen_groups`, which hold `unseen_fraction` of the new rows."""
    message = (
        f"training lacked {format_count(len(unseen_groups), 'group')} with "
        f"{unseen_fraction:.2%} of the rows: {unseen_groups.describe_group(0, key_names)}"
    )
    if len(unseen_groups) > 1:
        message += f" and {len(unseen_groups) - 1:,} more"
    first_key = get_group_key(unseen_groups, 0, key_names)
    return Finding("unseen", None, message, unseen_fraction, first_key)


def compare_unseen_fraction(
    unseen_fraction: float, old_group_sizes: Floats, old_row_count: int, new_row_count: int
) -> Floats:
    """Return the negative log p-value of `unseen_fraction` of the new rows having unseen groups.

    The Good-Turing estimate of that fraction is the fraction of old rows in groups of size 1.
    """
    expected_fraction = ((old_group_sizes == 1).sum() + 1) / (old_row_count + 1)
    sizes = significance.SampleSizes(np.full((1, 1), old_row_count), np.full((1, 1), new_row_count))
    result = significance.compare_fractions(
        expected_fraction, np.full((1, 1), unseen_fraction), sizes, increase_only=True
    )
    return result.per_group


def get_group_key(groups: GroupIndex, index: int, key_names: tuple[str, ...]) -> GroupKey:
    """Return the key of the group at the zero-based `index`."""
    values = (key_array[index].as_py() for key_array in groups.keys)
    return dict(zip(key_names, values, strict=True))
