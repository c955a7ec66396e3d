"""The rows of a text file whose layout is known, in blocks that are parsed independently."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial, reduce
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamscale.columnar.compact import get_entries
from streamscale.columnar.numbers import decode_dictionary, pack_booleans
from streamscale.errors import FormatError
from streamscale.execution.prefetch import prefetch_results
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_count, format_option
from streamscale.model.array_types import Bytes
from streamscale.sources.csv.fields import BlockFields, split_block
from streamscale.sources.csv.kernels.rows import find_last_row_end, has_quote
from streamscale.sources.csv.text import (
    MAX_ROW_BYTES,
    SPACE,
    Row,
    TextFile,
    format_skip_lines,
    get_delimiter,
)
from streamscale.storage.block_digests import BlockDigests
from streamscale.tuning import get_tuning

BLANK_ROW_COLUMN = ""
"""The name of an extra column that is true for rows of empty fields. No other name is empty."""

_MAX_CONCURRENT_TEXT_BYTES = 48 << 20  # parsing takes several times as much memory
_MIN_WIDE_COLUMN_COUNT = 100
_WIDE_BLOCK_SIZE_FACTOR = 1.5
_LINE_BREAK = np.array([ord("\n")], np.uint8)


class ParseHints(NamedTuple):
    """The columns that have held plain numbers so far, which the parser can convert."""

    types: dict[str, pa.DataType]
    decimal_mark: str = "."
    missing_texts: Collection[str] = ()


class ParsedBlock(NamedTuple):
    batch: pa.RecordBatch
    """The table's columns, followed by `BLANK_ROW_COLUMN`."""
    min_field_count: int
    """The number of fields in its shortest row."""


@fast_dataclass
class TextTable:
    file: TextFile
    """Its titles and header are among the skipped lines."""
    separator: str
    escape: str | None
    header: list[str]
    """The column names as written in the file; empty if it has no header."""
    names: list[str]
    """The column names, made non-empty and distinct."""
    header_lines: range
    has_row_names: bool
    """Whether the header omits the first column, as R's `write.table` does."""

    @property
    def block_bytes(self) -> int:
        """The size of a block. It is larger if the table is wide, since each column has a cost."""
        factor = _WIDE_BLOCK_SIZE_FACTOR if len(self.names) >= _MIN_WIDE_COLUMN_COUNT else 1
        return int(factor * get_tuning().csv_block_bytes)

    @property
    def _separator_byte(self) -> int:
        return ord(get_delimiter(self.separator))

    @property
    def _escape_byte(self) -> int:
        return ord(self.escape) if self.escape else -1

    def iter_blocks(self, digests: BlockDigests | None = None) -> Iterator[Bytes]:
        """Yield the text in blocks of complete rows, whose boundaries depend only on the file.

        `digests` is passed to `TextFile.iter_chunks`.
        """
        partial_row = np.empty(0, np.uint8)
        for chunk in self.file.iter_chunks(self.block_bytes, digests):
            block = np.concatenate([partial_row, chunk]) if len(partial_row) else chunk
            # A chunk ends at a line break, which ends a row unless it is within quotes.
            end = self._find_last_row_end(block) if has_quote(block) else len(block)
            if end < 0 or len(block) - end > MAX_ROW_BYTES:
                self._raise_parse_error("it has a row of over 1 MiB")
            partial_row = block[end:].copy()
            if end:
                yield block[:end]
        if len(partial_row):  # the last line has no line break, or has an open quote
            last_line = np.concatenate([partial_row, _LINE_BREAK])
            if self._find_last_row_end(last_line) < len(last_line):
                self._raise_parse_error("a quote is not closed")
            yield partial_row

    def map_blocks[Block, Result](
        self, function: Callable[[Block], Result], blocks: Iterable[Block], thread_count: int
    ) -> Iterator[Result]:
        """Yield `function` of each block, in order, computed on up to `thread_count` threads."""
        thread_count = min(thread_count, _MAX_CONCURRENT_TEXT_BYTES // self.block_bytes)
        tasks = (partial(function, block) for block in blocks)
        return prefetch_results(tasks, thread_count if thread_count > 1 else 0, spare_task_count=1)

    def parse_block(self, block: Bytes, hints: ParseHints | None = None) -> ParsedBlock:
        """Parse `block`. A column is text unless all its values fit its type in `hints`.

        An empty field is null. A column whose fields repeat is compact.
        """
        has_blank_separators = self.separator == SPACE
        if has_blank_separators:
            block = _collapse_whitespace(block)
        column_count = len(self.names)
        with split_block(block, self._separator_byte, self._escape_byte, column_count) as fields:
            if fields is None or (has_blank_separators and fields.min_field_count < column_count):
                self._raise_parse_error(
                    f"a row does not have {format_count(column_count, 'field')}"
                )
            columns = self._read_columns(fields, hints or ParseHints({}))
        is_blank = _find_blank_rows(columns)
        batch = pa.record_batch([*columns, is_blank], names=[*self.names, BLANK_ROW_COLUMN])
        return ParsedBlock(batch, fields.min_field_count)

    def iter_rows(self) -> Iterator[Row]:
        """Yield the data rows with their line numbers. This is slow, and meant for errors."""
        return self.file.iter_rows(self.file.iter_lines(), self.separator, self.escape)

    def format_header_skip(self) -> str:
        """Return the option that skips the header."""
        return format_skip_lines(self.header_lines[0], self.header_lines[-1])

    def create_field_count_error(self, row: Row, omitted_name: str | None = None) -> FormatError:
        """Return the error for a `row` with a wrong field count, which may lack `omitted_name`."""
        cause = f"{format_count(len(row.fields), 'field')} where the table has {len(self.names)}"
        if omitted_name:
            cause += f", so it has none for the scaled column {omitted_name!r}"
        if "\0" in "".join(row.fields):
            cause += ", and NUL bytes"
        alternative = f"{format_option('separator')} if that is not {self.separator!r}"
        if len(self.names) == 1 and self.separator == ",":
            option = format_option("separator", ";")
            alternative = f"{option} if this is one column with decimal commas"
        skip_option = format_skip_lines(row.line, row.last_line)
        return self.file.create_line_error(
            row.line, f"{cause}; correct it, give {skip_option}, or {alternative}"
        )

    def _find_last_row_end(self, text: Bytes) -> int:
        return find_last_row_end(text, self._separator_byte, self._escape_byte)

    def _read_columns(self, fields: BlockFields, hints: ParseHints) -> list[pa.Array]:
        types = {i: hints.types[name] for i, name in enumerate(self.names) if name in hints.types}
        numbers = fields.read_numbers(types, hints.decimal_mark, hints.missing_texts)
        try:
            strings = fields.read_strings([i for i in range(len(self.names)) if i not in numbers])
        except pa.ArrowInvalid as error:  # it is not UTF-8
            self._raise_parse_error(str(error))
        arrays = numbers | strings
        return [arrays[index] for index in range(len(self.names))]

    def _raise_parse_error(self, fallback_cause: str) -> NoReturn:
        """Raise for the first open quote or wrong field count, or else for `fallback_cause`."""
        for row in self.iter_rows():
            is_short = len(row.fields) < len(self.names)
            if len(row.fields) > len(self.names) or (is_short and self.separator == SPACE):
                raise self.create_field_count_error(row)
        raise FormatError(f"cannot read {self.file.location}: {fallback_cause}")


def _find_blank_rows(columns: list[pa.Array]) -> pa.Array:
    """Return whether each row is entirely null. With one column, that is a missing value."""
    if len(columns) > 1 and all(get_entries(column).null_count for column in columns):
        return reduce(pc.and_, (decode_dictionary(column).is_null() for column in columns))
    return pack_booleans(np.zeros(len(columns[0]), bool))


def _collapse_whitespace(block: Bytes) -> Bytes:
    """Return `block` with one space between fields, and none at either end of a line."""
    text = np.concatenate([_LINE_BREAK, block, _LINE_BREAK])
    is_space = (text == ord(" ")) | (text == ord("\t"))
    if has_quote(block):
        is_quoted = np.logical_xor.accumulate(text == ord('"'))
        is_space &= ~is_quoted
    is_retained = ~(is_space & np.roll(is_space, 1))
    text = np.where(is_space, ord(" "), text)[is_retained]
    is_space = is_space[is_retained]

    is_line_break = (text == ord("\n")) | (text == ord("\r"))
    is_at_line_end = np.roll(is_line_break, 1) | np.roll(is_line_break, -1)
    padded_text: Bytes = text.compress(~(is_space & is_at_line_end))
    return padded_text[1:-1]
