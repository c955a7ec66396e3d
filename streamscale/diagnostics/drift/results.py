"""The public results of a drift check. Their JSON keys are explicit, since they are a format."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from streamscale.messages import escape_control_characters, format_count

if TYPE_CHECKING:
    import polars as pl

type GroupKey = dict[str, str | None]
"""One group's value, as text, in each key column."""

_MAX_PRINTED_FINDINGS = 20
_TABLE_SCHEMA: dict[str, type] = {
    "column": str,
    "count": int,
    "missing": int,
    "infinite": int,
    "outside": float,
    "shift": float,
    "spread": float,
    "missing_change": float,
    "shape": float,
    "drifted": bool,
}


@dataclass(frozen=True)
class Finding:
    """One significant difference between the new data and the training data.

    Attributes
    ----------
    kind : str
        One of "outside", "shift", "spread", "shape", "missing", "infinite", "absent", "type",
        "unseen" and "empty".
    column : str or None
        The column, or None for the kinds "unseen" and "empty".
    message : str
        A description of the difference.
    value : float or None
        The metric that exceeded its threshold, if the kind has one.
    group : dict or None
        The keys, as text, of the group with the largest change or of the first unseen group. It is
        None if the finding is about all rows.
    position : int or None
        For a vector, the position with the largest change.
    """

    kind: str
    column: str | None
    message: str
    value: float | None = None
    group: GroupKey | None = None
    position: int | None = None

    def __str__(self) -> str:
        text = self.message if self.column is None else f"{self.column}: {self.message}"
        return escape_control_characters(text)


@dataclass(frozen=True)
class ColumnDrift:
    """One column's drift metrics.

    For a vector, each is that of the position where it is largest. A metric is None if it cannot
    be measured.

    Attributes
    ----------
    count : int
        The number of finite values.
    missing : int
        The number of nulls, NaNs and sentinels.
    infinite : int
        The number of infinite values.
    outside : float or None
        The fraction of finite values outside the training range.
    shift : float or None
        The change of the mean, in training standard deviations.
    spread : float or None
        The standard deviation divided by that of the training data.
    missing_change : float or None
        The fraction of missing values minus that of the training data.
    shape : float or None
        The Kolmogorov-Smirnov distance from the training data, at the bin edges of its sketch.
    """

    count: int = 0
    missing: int = 0
    infinite: int = 0
    outside: float | None = None
    shift: float | None = None
    spread: float | None = None
    missing_change: float | None = None
    shape: float | None = None


@dataclass(frozen=True)
class GroupDrift:
    """How the groups of the new data differ from those of the training data.

    Attributes
    ----------
    present : int
        The number of training groups that have rows in the new data.
    absent : int
        The number of training groups that have none.
    unseen : int
        The number of groups that were not in the training data.
    unseen_rows : int
        The number of rows in those groups.
    unseen_keys : sequence of dict
        The keys, as text, of the first 100 unseen groups.
    mix_change : float
        The fraction of rows that would have to change group to restore the training proportions.
    """

    present: int
    absent: int
    unseen: int
    unseen_rows: int
    unseen_keys: Sequence[GroupKey]
    mix_change: float


@dataclass(frozen=True, repr=False)
class Drift:
    """The result of `Scaler.check`. It is truthy if it has any finding.

    Attributes
    ----------
    rows : int
        The number of rows that were checked.
    findings : tuple of Finding
        The differences that exceed their thresholds and are statistically significant.
    columns : mapping from str to ColumnDrift
        The metrics of each checked column, whether or not it drifted.
    groups : GroupDrift or None
        The comparison of the groups, if the scaler was fitted with `by`.
    """

    rows: int
    findings: tuple[Finding, ...]
    columns: Mapping[str, ColumnDrift]
    groups: GroupDrift | None

    @property
    def drifted(self) -> bool:
        """Whether there is any finding."""
        return bool(self.findings)

    @property
    def table(self) -> pl.DataFrame:
        """The metrics of `columns` as a polars DataFrame, with whether each column `drifted`."""
        import polars as pl

        drifted_names = {finding.column for finding in self.findings}
        rows = [
            {"column": name, **_get_metrics(column), "drifted": name in drifted_names}
            for name, column in self.columns.items()
        ]
        return pl.DataFrame(rows, _TABLE_SCHEMA)

    @property
    def summary(self) -> str:
        """One line with the numbers of findings, columns and rows."""
        outcome = "No drift"
        if self.findings:
            outcome = f"Drift: {format_count(len(self.findings), 'finding')}"
        column_text = format_count(len(self.columns), "column")
        return f"{outcome} in {column_text} of {format_count(self.rows, 'row')}"

    def to_json(self) -> dict[str, Any]:
        """Return the result as plain values for `json.dumps`.

        Returns
        -------
        dict
            The object that `streamscale check --json` prints. An infinity is "inf" or "-inf".

        Examples
        --------
        >>> import streamscale as ss
        >>> list(ss.fit("data/train.parquet").check("data/test.parquet").to_json())
        ['drifted', 'rows', 'findings', 'columns', 'groups']
        """
        return {
            "drifted": self.drifted,
            "rows": self.rows,
            "findings": tuple(map(_encode_finding, self.findings)),
            "columns": {name: _encode_column(column) for name, column in self.columns.items()},
            "groups": None if self.groups is None else _encode_groups(self.groups),
        }

    def __bool__(self) -> bool:
        return self.drifted

    def __repr__(self) -> str:
        lines = [self.summary, *map(str, self.findings[:_MAX_PRINTED_FINDINGS])]
        omitted_count = len(self.findings) - _MAX_PRINTED_FINDINGS
        if omitted_count > 0:
            lines.append(f"and {omitted_count:,} more")
        return "\n  ".join(lines)


def _get_metrics(column: ColumnDrift) -> dict[str, float | None]:
    return {
        "count": column.count,
        "missing": column.missing,
        "infinite": column.infinite,
        "outside": column.outside,
        "shift": column.shift,
        "spread": column.spread,
        "missing_change": column.missing_change,
        "shape": column.shape,
    }


def _encode_column(column: ColumnDrift) -> dict[str, Any]:
    return {key: _encode_number(value) for key, value in _get_metrics(column).items()}


def _encode_finding(finding: Finding) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "column": finding.column,
        "message": finding.message,
        "value": _encode_number(finding.value),
        "group": None if finding.group is None else dict(finding.group),
        "position": finding.position,
    }


def _encode_groups(groups: GroupDrift) -> dict[str, Any]:
    return {
        "present": groups.present,
        "absent": groups.absent,
        "unseen": groups.unseen,
        "unseen_rows": groups.unseen_rows,
        "unseen_keys": [dict(key) for key in groups.unseen_keys],
        "mix_change": groups.mix_change,
    }


def _encode_number(value: float | None) -> float | str | None:
    """Return an infinity as text, since JSON has no such number."""
    if value is not None and math.isinf(value):
        return str(value)
    return value
