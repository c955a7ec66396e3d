"""Reading the filter, group key and weight columns of a Parquet file, to select its rows."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamscale.columnar.row_selection import GroupIdResolver, RowPermutation, RowRules
from streamscale.kernels.gather import gather_values
from streamscale.parquet.column_reader import ColumnReader, RowRange
from streamscale.parquet.footer import Footer
from streamscale.sources.source import Source
from streamscale.storage.readers import Reader
from streamscale.tuning import get_tuning


def evaluate_partition_filter(source: Source, rules: RowRules) -> bool | None:
    """Return whether the rows of `source` pass `rules.where`, if its partition keys decide that.

    Return None if there is no filter, or if it reads a column that is stored in `source`.
    """
    if rules.where is None or any(name in source.schema.fields for name in rules.filter_columns):
        return None
    batch = _build_record_batch(source, rules.filter_columns, {}, row_count=1)
    return bool(rules.evaluate_filter(batch)[0])


def list_stored_fields(source: Source, names: Iterable[str]) -> list[str]:
    """Return the `names` that `source` stores, which excludes partition keys and absent columns."""
    fields = source.schema.fields
    return [name for name in names if name in fields]


def create_column_reader(
    source: Source,
    reader: Reader,
    footer: Footer,
    names: Iterable[str],
    *,
    keep_types: bool = False,
) -> ColumnReader:
    """Return a reader of those `names` that `source` stores. `reader` and `footer` are its file."""
    fields = source.schema.fields
    paths = [fields[name].path for name in names if name in fields]
    return ColumnReader(reader, footer, paths, keep_types=keep_types)


class RowSelector:
    """Applies `rules` to row ranges of `source`, whose open file is `reader` and `footer`.

    Attributes:
        column_readers: The readers that it uses, which a `RowRangePlanner` must account for.
    """

    def __init__(self, source: Source, reader: Reader, footer: Footer, rules: RowRules) -> None:
        self._source = source
        self._rules = rules
        self._weight_names = [rules.weights] if rules.weights else []
        self._filter_reader = create_column_reader(
            source, reader, footer, rules.filter_columns, keep_types=True
        )
        self._key_reader = create_column_reader(source, reader, footer, rules.by, keep_types=True)
        self._weight_reader = create_column_reader(source, reader, footer, self._weight_names)
        self.column_readers = [self._filter_reader, self._key_reader, self._weight_reader]

    def build_permutation(
        self, row_range: RowRange, resolve_group_ids: GroupIdResolver | None
    ) -> RowPermutation | None:
        """Return the selected rows of `row_range` sorted by group, or None if there are none."""
        source = self._source
        rules = self._rules
        row_mask = None
        if rules.where is not None:
            row_mask = self.evaluate_filter(row_range)
            if not row_mask.any():
                return None

        # If one column is both a key and the weights, the array that keeps its type is used.
        arrays = self._read_arrays(self._weight_reader, self._weight_names, row_range)
        arrays |= self._read_arrays(self._key_reader, rules.by, row_range)
        names = list(dict.fromkeys([*rules.by, *self._weight_names]))
        batch = _build_record_batch(source, names, arrays, len(row_range.rows))
        key_types = source.get_partition_key_types(rules.by)
        permutation = rules.build_permutation(batch, resolve_group_ids, key_types, row_mask)
        return permutation if permutation.row_count else None

    def evaluate_filter(self, row_range: RowRange) -> NDArray[np.bool_]:
        """Return a mask of the rows of `row_range` that pass `where`."""
        names = list_stored_fields(self._source, self._rules.filter_columns)
        decoded_columns = self._filter_reader.iter_dictionary_columns(row_range)
        columns = dict(zip(names, decoded_columns, strict=True))
        row_count = len(row_range.rows)
        row_mask = np.empty(row_count, bool)
        if len(columns) == 1:  # evaluate each dictionary entry once, and not each row
            ((name, column),) = columns.items()
            entries = column.restore_type(column.entries)
            entry_mask = self._evaluate_arrays({name: entries}, len(entries))
            gather_values(np.require(entry_mask, requirements="W"), column.codes, row_mask)
            return row_mask

        row_bytes = max(sum(column.max_entry_bytes for column in columns.values()), 1)
        step_rows = max(get_tuning().row_range_bytes // row_bytes, 1)
        for start in range(0, row_count, step_rows):
            stop = min(start + step_rows, row_count)
            arrays = {name: column.decode_rows(start, stop) for name, column in columns.items()}
            row_mask[start:stop] = self._evaluate_arrays(arrays, stop - start)
        return row_mask

    def _read_arrays(
        self, column_reader: ColumnReader, names: Sequence[str], row_range: RowRange
    ) -> dict[str, pa.Array]:
        """Decode `row_range` with the `column_reader` that was created for `names`."""
        stored_names = list_stored_fields(self._source, names)
        return dict(zip(stored_names, column_reader.read_arrays(row_range), strict=True))

    def _evaluate_arrays(self, arrays: Mapping[str, pa.Array], row_count: int) -> NDArray[np.bool_]:
        """Evaluate `where` on the stored columns `arrays` and on the source's partition keys."""
        batch = _build_record_batch(self._source, self._rules.filter_columns, arrays, row_count)
        return self._rules.evaluate_filter(batch)


def _build_record_batch(
    source: Source, names: Sequence[str], arrays: Mapping[str, pa.Array], row_count: int
) -> pa.RecordBatch:
    """Return a batch with the columns `names`, taken from `arrays` where possible.

    Any other name is filled with that partition key of `source`, or else with nulls.
    """
    placeholder = pa.RecordBatch.from_arrays([pa.nulls(row_count)], [""])  # carries the row count
    if not names:
        return placeholder
    columns = [
        arrays[name] if name in arrays else source.get_leaf_array(placeholder, name)
        for name in names
    ]
    return pa.RecordBatch.from_arrays(columns, list(names))
