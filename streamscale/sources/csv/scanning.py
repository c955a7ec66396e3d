"""The one parse of a text file, which collects evidence and spools the parsed blocks."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from streamscale.columnar.compact import get_entries
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Bytes
from streamscale.sources.csv.columns import (
    ColumnFormat,
    cast_if_plain,
    compute_max_magnitude,
    convert_column,
    count_notations,
    has_noncanonical_number,
)
from streamscale.sources.csv.conflicts import create_conversion_error
from streamscale.sources.csv.context import TextContext, is_number_type
from streamscale.sources.csv.evidence import NotationCounts
from streamscale.sources.csv.kernels.numbers import MAX_EXACT_INTEGER
from streamscale.sources.csv.layout import find_table
from streamscale.sources.csv.number_formats import (
    AMBIGUOUS_FORMS,
    DECIMAL_FORMS,
    MISSING_TEXTS,
    WORD_FORMS,
    Form,
    is_number,
)
from streamscale.sources.csv.spool import Spool
from streamscale.sources.csv.summary_rows import EdgeRows, copy_edge_rows
from streamscale.sources.csv.table import BLANK_ROW_COLUMN, ParseHints, TextTable
from streamscale.sources.streams import FileAttributes, describe_file
from streamscale.storage.block_digests import BlockDigests
from streamscale.storage.location import Location
from streamscale.storage.readers import check_unchanged

_MAX_EXAMINED_DISTINCT_VALUES = 200  # in the first block; more varied text is not examined further


@fast_dataclass(frozen=False)
class FileScan:
    """The result of parsing one file."""

    table: TextTable
    file_attributes: FileAttributes
    """The fields that identify the file in a `Source`."""
    spool: Spool | None
    block_sizes: list[int]
    """The bytes of text in each block."""
    has_block_offsets: bool
    """Whether the blocks after the first are the last bytes of the file, as they are stored."""
    digests: BlockDigests
    counts: dict[str, NotationCounts]
    row_count: int
    """Blank rows included."""
    dropped_row_count: int
    """The number of rows of empty fields that are not data."""
    min_field_count: int
    used_column_count: int
    """The number of columns, without the empty ones at the end."""
    has_summary_label: bool
    parse_hints: ParseHints
    assumptions: dict[str, str | None]
    """The columns whose counts hold only if they have this decimal mark, or for None are text."""


def scan_file(location: Location, context: TextContext, *, may_assume: bool) -> FileScan:
    """Parse a file. With `may_assume`, its first block may spare later ones some examination."""
    file_attributes = describe_file(location)
    table = find_table(location, context)
    scanner = _Scanner(table, context, may_assume)
    scanner.scan_blocks()
    check_unchanged(location, file_attributes["version_tag"])

    counts = scanner.counts
    text_columns = [name for name in counts if counts[name].forms & WORD_FORMS]
    is_used = [column.empty_count < scanner.row_count for column in counts.values()]
    return FileScan(
        table=table,
        file_attributes=file_attributes,
        spool=scanner.spool,
        block_sizes=scanner.block_sizes,
        has_block_offsets=table.file.is_verbatim and scanner.are_skipped_lines_in_first_block,
        digests=scanner.digests,
        counts=counts,
        row_count=scanner.row_count,
        dropped_row_count=scanner.count_dropped_rows(),
        min_field_count=scanner.min_field_count,
        used_column_count=max((i for i, used in enumerate(is_used, 1) if used), default=0),
        has_summary_label=scanner.edge_rows.has_summary_label(text_columns),
        parse_hints=scanner.parse_hints,
        assumptions=scanner.assumptions,
    )


class _InspectedBlock(NamedTuple):
    byte_count: int
    row_count: int
    blank_row_count: int
    edge_rows: pa.RecordBatch
    counts: Sequence[NotationCounts]
    min_field_count: int


class _Scanner:
    """Parses the blocks of one file, and accumulates the notation counts of its columns."""

    def __init__(self, table: TextTable, context: TextContext, may_assume: bool) -> None:
        self.counts = {name: NotationCounts() for name in table.names}
        self.row_count = 0
        self.min_field_count = len(table.names)
        self.parse_hints = ParseHints({})
        self.assumptions: dict[str, str | None] = {}
        self.spool = Spool()
        self.block_sizes: list[int] = []
        self.are_skipped_lines_in_first_block = False
        self.digests: BlockDigests = {}
        self.edge_rows = EdgeRows()
        self._table = table
        self._context = context
        self._may_assume = may_assume
        self._blank_row_count = 0
        self._keys = set(filter(context.is_key, table.names))
        self._fixed_formats: dict[str, ColumnFormat] = {}
        """The columns that are declared or stored as something other than numbers."""
        self._skipped_forms: dict[str, Form] = {}
        """For the columns that are not examined, the form that their values are counted as."""
        for name in table.names:
            dtype = context.get_expected_type(name)
            is_code = context.request.fit_options and context.get_stored_column(name).is_zero_padded
            if dtype is not None and not is_number_type(dtype) and not is_code:
                self._fixed_formats[name] = ColumnFormat(dtype, None, context.get_time_format(name))

    def scan_blocks(self) -> None:
        """Inspect and spool all blocks. Plain numbers and known types are converted."""
        blocks = enumerate(self._table.iter_blocks(self.digests))
        for block in islice(blocks, 1):
            self._add_block(self._inspect_block(block))
        self.are_skipped_lines_in_first_block = self._table.file.last_skipped_line <= self.row_count
        if self._may_assume:
            self._infer_parse_hints()
        thread_count = self._context.read_options.threads
        for inspected in self._table.map_blocks(self._inspect_block, blocks, thread_count):
            self._add_block(inspected)

    def count_dropped_rows(self) -> int:
        """Count the rows of empty fields, which are data only if every column has other nulls."""
        if all(counts.empty_count > self._blank_row_count for counts in self.counts.values()):
            return 0
        return self._blank_row_count

    def _inspect_block(self, indexed_block: tuple[int, Bytes]) -> _InspectedBlock:
        """Parse and spool a block, and count its notations. This is thread-safe."""
        index, block = indexed_block
        batch, min_field_count = self._table.parse_block(block, self.parse_hints)
        # Parsed with types, a row of NA looks blank.
        if batch[BLANK_ROW_COLUMN].true_count and self.parse_hints.types:
            batch, _ = self._table.parse_block(block)
        columns, counts = self._inspect_columns(batch)
        batch = pa.record_batch([*columns, batch[BLANK_ROW_COLUMN]], names=batch.schema.names)
        self.spool.write_block(index, batch)
        is_blank = batch[BLANK_ROW_COLUMN]
        edge_rows = copy_edge_rows(
            batch.filter(pc.invert(is_blank)) if is_blank.true_count else batch
        )
        return _InspectedBlock(
            len(block), len(batch), is_blank.true_count, edge_rows, counts, min_field_count
        )

    def _inspect_columns(
        self, batch: pa.RecordBatch
    ) -> tuple[list[pa.Array], list[NotationCounts]]:
        """Return the columns of a block, converted if that is safe, and their notation counts."""
        results = list(map(self._convert_column, self.counts, batch.columns))
        examined_columns = [column for column, form in results if form is None]
        examined_counts = count_notations(examined_columns, self._context.missing_values)
        all_counts = []
        for name, (column, form) in zip(self.counts, results, strict=True):
            if form is None:
                counts = next(examined_counts)
                counts.has_noncanonical_key = name in self._keys and has_noncanonical_number(column)
            else:
                counts = NotationCounts.from_form(form, column)
            all_counts.append(counts)
        return [column for column, _ in results], all_counts

    def _convert_column(self, name: str, column: pa.Array) -> tuple[pa.Array, Form | None]:
        """Return column `name` of a block, converted if that is safe, and the form of its values.

        The form is None if they must be examined.
        """
        if name in self._fixed_formats:
            return self._convert_fixed_format(name, column), Form.WORD
        value_type = get_entries(column).type
        if value_type == pa.string() and name in self.parse_hints.types:
            column = cast_if_plain(
                column, self.parse_hints.types[name], self.parse_hints.decimal_mark
            )
            value_type = get_entries(column).type
        if value_type == pa.int64():
            is_exact = compute_max_magnitude(column) < MAX_EXACT_INTEGER
            return column, Form.INTEGER if is_exact else Form.LONG
        if value_type == pa.float64():
            forms = AMBIGUOUS_FORMS if name in self.assumptions else DECIMAL_FORMS
            return column, forms[self.parse_hints.decimal_mark]
        return column, self._skipped_forms.get(name)

    def _convert_fixed_format(self, name: str, column: pa.Array) -> pa.Array:
        column_format = self._fixed_formats[name]
        try:
            return convert_column(column, column_format, self._context.missing_values)
        except ValueError:
            raise create_conversion_error(self._table, name, column_format, self._context) from None

    def _add_block(self, block: _InspectedBlock) -> None:
        self.block_sizes.append(block.byte_count)
        self.row_count += block.row_count
        self._blank_row_count += block.blank_row_count
        self.edge_rows.add_batch(block.edge_rows)
        self.min_field_count = min(self.min_field_count, block.min_field_count)
        for total, counts in zip(self.counts.values(), block.counts, strict=True):
            total.add_counts(counts)

    def _infer_parse_hints(self) -> None:
        """Let the parser convert the columns that began as plain numbers, and skip varied text."""
        if any(map(is_number, self._context.missing_values)):
            return  # the parser would read a text such as -9,9 as a number
        decimal_mark = self._infer_decimal_mark()
        types = {}
        for name, counts in self.counts.items():
            if name in self._fixed_formats:
                continue
            is_named = name in self._context.request.explicit_names
            is_named |= is_number_type(self._context.get_expected_type(name))
            if not counts.is_numeric(is_named=is_named):
                self._skip_if_varied(name, counts)
            elif dtype := self._infer_number_type(name, counts, decimal_mark):
                types[name] = dtype
        missing_texts = [
            *MISSING_TEXTS,
            *map(str.upper, MISSING_TEXTS),
            "NaN",
            "None",
            *self._context.missing_values,
        ]
        self.parse_hints = ParseHints(types, decimal_mark, missing_texts)

    def _infer_decimal_mark(self) -> str:
        """Return the mark of most columns. The parser takes only one, so the others stay text."""
        votes = Counter[str]()
        for name, counts in self.counts.items():
            if counts.has_possible_fractions:
                stored_mark = self._context.get_stored_decimal_mark(name)
                votes.update(
                    counts.proven_marks or stored_mark or self._context.default_decimal_mark
                )
        return "," if votes[","] > votes["."] else "."

    def _infer_number_type(
        self, name: str, counts: NotationCounts, decimal_mark: str
    ) -> pa.DataType | None:
        """Return the type to which the parser can convert column `name`, or None for text."""
        forms = counts.forms
        if forms & WORD_FORMS or counts.is_formatted:
            return None
        if forms <= {Form.INTEGER, Form.LONG}:
            return pa.int64()
        if name in self._keys:
            return None
        if DECIMAL_FORMS[decimal_mark] in forms:
            return pa.float64()
        if AMBIGUOUS_FORMS[decimal_mark] in forms:
            self.assumptions[name] = decimal_mark
            return pa.float64()
        return None

    def _skip_if_varied(self, name: str, counts: NotationCounts) -> None:
        """Stop counting the notations of a text column that has many distinct values."""
        if counts.distinct_values.total() > _MAX_EXAMINED_DISTINCT_VALUES:
            self._skipped_forms[name] = Form.WORD if counts.forms & WORD_FORMS else Form.CODE
            self.assumptions[name] = None
            if not self._context.is_required(name):
                self.spool.omitted_names.add(name)
