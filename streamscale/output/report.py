"""What a transform of files reports."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Counts:
    """The numbers of one column's values that are outside the training range, or infinite.

    Attributes
    ----------
    below : int or None
        The number of finite values below the training minimum, or None if the scaler was made by
        `from_sklearn` or `from_stats`.
    above : int or None
        The same for values above the training maximum.
    infinite : int
        The number of infinite values.
    """

    below: int | None = 0
    above: int | None = 0
    infinite: int = 0

    @property
    def outside(self) -> int | None:
        """The sum of `below` and `above`, or None if they are unknown."""
        return None if self.below is None or self.above is None else self.below + self.above


@dataclass(frozen=True)
class TransformReport:
    """The result of `Scaler.transform_files` or `Scaler.inverse_transform_files`.

    After an incremental run, `rows` and `columns` describe only what that run wrote.

    Attributes
    ----------
    output : str
        The path or URI of the output.
    files : int
        The number of data files in the output: the sum of `added`, `replaced` and `unchanged`.
    reused : int
        The number of files that an interrupted run had already finished.
    rows : int
        The number of rows that were written.
    columns : mapping from str to Counts
        For each scaled column, its numbers of out-of-range and infinite values.
    left : mapping from str to str
        The columns that were copied unscaled, each with the reason.
    skipped : list of str
        The files in the source that were ignored, because they are not data files.
    added : int
        The number of files that the output did not have before.
    replaced : int
        The number of files that replaced an earlier one.
    removed : int
        The number of files that were removed from the output.
    unchanged : int
        The number of files whose rows an incremental run did not change.
    """

    output: str
    files: int
    reused: int
    rows: int
    columns: Mapping[str, Counts]
    left: Mapping[str, str]
    skipped: list[str]
    added: int = 0
    replaced: int = 0
    removed: int = 0
    unchanged: int = 0

    def to_json(self) -> dict[str, Any]:
        """Return the report as plain values for `json.dumps`.

        Returns
        -------
        dict
            An entry for each attribute, as `streamscale transform --json` prints them.

        Examples
        --------
        >>> import streamscale as ss
        >>> scaler = ss.fit("data/train.parquet")
        >>> report = scaler.transform_files("data/train.parquet", "scaled.parquet")
        >>> report.to_json()["columns"]["size"]
        {'below': 0, 'above': 0, 'infinite': 0}
        """
        return {
            "output": self.output,
            "files": self.files,
            "reused": self.reused,
            "rows": self.rows,
            "columns": {name: _encode_counts(counts) for name, counts in self.columns.items()},
            "left": self.left,
            "skipped": self.skipped,
            "added": self.added,
            "replaced": self.replaced,
            "removed": self.removed,
            "unchanged": self.unchanged,
        }


def decode_report(document: dict[str, Any]) -> TransformReport:
    """Return the report whose `to_json` is `document`."""
    return TransformReport(
        output=document["output"],
        files=document["files"],
        reused=document["reused"],
        rows=document["rows"],
        columns={name: decode_counts(item) for name, item in document["columns"].items()},
        left=document["left"],
        skipped=document["skipped"],
        added=document["added"],
        replaced=document["replaced"],
        removed=document["removed"],
        unchanged=document["unchanged"],
    )


def decode_counts(document: Mapping[str, Any]) -> Counts:
    return Counts(document["below"], document["above"], document["infinite"])


def remove_range_counts(report: TransformReport) -> TransformReport:
    """Return a copy of `report` in which every column's `below` and `above` are unknown."""
    counts = {
        name: Counts(None, None, column_counts.infinite)
        for name, column_counts in report.columns.items()
    }
    return replace(report, columns=counts)


def _encode_counts(counts: Counts) -> dict[str, int | None]:
    return {"below": counts.below, "above": counts.above, "infinite": counts.infinite}
