"""A spreadsheet's rows of totals and averages, which would distort every statistic."""

import math
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamscale.columnar.numbers import wrap_as_arrow
from streamscale.errors import DataError
from streamscale.messages import format_option
from streamscale.sources.csv.context import is_number_type
from streamscale.sources.csv.table import TextTable

_EDGE_ROW_COUNT = 10
_TOTAL = r"(grand )?(totals?|totale|totaal|sum|summe|somme|gesamt)"
_AVERAGE = r"average|avg|mean|mittelwert|durchschnitt|moyenne"
_OTHER_SUMMARY = r"median|min(imum)?|max(imum)?|count|std|stdev"
_TOTAL_LABEL = re.compile(rf"\W*{_TOTAL}\b.*", re.IGNORECASE)
_AVERAGE_LABEL = re.compile(rf"\W*({_AVERAGE})\W*", re.IGNORECASE)
_OTHER_LABEL = re.compile(rf"\W*({_OTHER_SUMMARY})\W*", re.IGNORECASE)
_TOTAL_TOLERANCE = 2e-4  # summaries are often rounded
_AVERAGE_TOLERANCE = 5e-3

type Record = Mapping[str, Any]


def is_summary_label(value: object) -> bool:
    """Return whether `value` is a word such as "Total" or "Average"."""
    return any(_has_label([value], label) for label in (_TOTAL_LABEL, _AVERAGE_LABEL, _OTHER_LABEL))


class EdgeRows:
    """The first and the last rows of a sequence of batches, each at most once."""

    def __init__(self) -> None:
        self._head: list[pa.RecordBatch] = []
        self._tail: list[pa.RecordBatch] = []

    def add_batch(self, batch: pa.RecordBatch) -> None:
        if capacity := _EDGE_ROW_COUNT - sum(map(len, self._head)):
            self._head.append(batch[:capacity])
            batch = batch[capacity:]
        if len(batch):
            self._tail.append(batch[-_EDGE_ROW_COUNT:])
        while sum(map(len, self._tail[1:])) >= _EDGE_ROW_COUNT:
            del self._tail[0]

    def get_records(self, names: Collection[str]) -> list[Record]:
        """Return the columns `names` of the first and the last rows, as dicts."""
        head = [record for batch in self._head for record in batch.select(names).to_pylist()]
        tail = [record for batch in self._tail for record in batch.select(names).to_pylist()]
        return head + tail[-_EDGE_ROW_COUNT:]

    def has_summary_label(self, names: Collection[str]) -> bool:
        records = self.get_records(names)
        return any(is_summary_label(value) for record in records for value in record.values())


def copy_edge_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return the rows of `batch` that `EdgeRows` may keep, without a reference to the others."""
    if len(batch) <= 2 * _EDGE_ROW_COUNT:
        return batch
    row_indices = np.r_[:_EDGE_ROW_COUNT, len(batch) - _EDGE_ROW_COUNT : len(batch)]
    return batch.take(wrap_as_arrow(row_indices))


def validate_no_summary_rows(
    table: TextTable, schema: pa.Schema, batches: Iterator[pa.RecordBatch]
) -> None:
    """Raise DataError if a labelled row near either end is the sum or mean of the other rows."""
    numeric_names = [column.name for column in schema if is_number_type(column.type)]
    text_names = [column.name for column in schema if column.type == pa.string()]
    sums = dict.fromkeys(numeric_names, 0.0)
    counts = Counter[str]()
    edge_rows = EdgeRows()
    for batch in batches:
        edge_rows.add_batch(batch.select([*numeric_names, *text_names]))
        for name in numeric_names:
            sums[name] += pc.sum(batch[name].cast(pa.float64(), safe=False), min_count=0).as_py()
            counts[name] += len(batch) - batch[name].null_count

    records = edge_rows.get_records([*numeric_names, *text_names])
    summaries = [record for record in records if any(map(is_summary_label, record.values()))]
    for record in summaries:
        for name in numeric_names:
            sums[name] -= record[name] or 0
            counts[name] -= record[name] is not None
    sums = {name: total for name, total in sums.items() if counts[name] > 1}
    means = {name: total / counts[name] for name, total in sums.items()}
    averages = [record for record in summaries if _has_label(record.values(), _AVERAGE_LABEL)]
    if any(_is_total(record, sums) for record in summaries):
        raise _create_summary_error(table, "sum")
    # "Average" may also be a category, so it must be unique and match in every column.
    if len(averages) == 1 and _is_average(averages[0], means):
        raise _create_summary_error(table, "mean")


def _has_label(values: Iterable[object], label: re.Pattern[str]) -> bool:
    return any(isinstance(value, str) and label.fullmatch(value) for value in values)


def _is_total(record: Record, sums: Mapping[str, float]) -> bool:
    return _has_label(record.values(), _TOTAL_LABEL) and any(
        record[name] and math.isclose(record[name], total, rel_tol=_TOTAL_TOLERANCE)
        for name, total in sums.items()
    )


def _is_average(record: Record, means: Mapping[str, float]) -> bool:
    matches = [
        math.isclose(record[name], mean, rel_tol=_AVERAGE_TOLERANCE)
        for name, mean in means.items()
        if record[name] is not None
    ]
    return bool(matches) and all(matches)


def _create_summary_error(table: TextTable, statistic: str) -> DataError:
    rows = table.iter_rows()
    edge_rows = [*islice(rows, _EDGE_ROW_COUNT), *deque(rows, maxlen=_EDGE_ROW_COUNT)]
    summaries = [row for row in edge_rows if any(map(is_summary_label, row.fields))]
    label = _TOTAL_LABEL if statistic == "sum" else _AVERAGE_LABEL
    line = next(row.line for row in summaries if _has_label(row.fields, label))
    lines = [row.line for row in summaries]
    option = format_option("skip_lines", lines if len(lines) > 1 else line)
    return DataError(
        f"{table.file.location}, line {line}: this row is the {statistic} of the others, and not "
        f"data; give {option}"
    )
