"""Opening all text files of a dataset with one schema."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamscale.columnar.schema import Schema
from streamscale.execution.workers import Workers, report_progress
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.text_schema import TextSchema
from streamscale.options.patterns import build_column_error
from streamscale.sources.column_request import ColumnRequest
from streamscale.sources.csv.columns import ColumnFormat
from streamscale.sources.csv.conflicts import (
    Conflict,
    create_conflict_error,
    create_conversion_error,
)
from streamscale.sources.csv.context import TextContext, is_number_type
from streamscale.sources.csv.evidence import ColumnEvidence
from streamscale.sources.csv.resolution import create_text_column, resolve_formats
from streamscale.sources.csv.scanning import FileScan, scan_file
from streamscale.sources.csv.source import CsvSource
from streamscale.sources.csv.structure import resolve_column_names, validate_short_rows
from streamscale.sources.csv.summary_rows import validate_no_summary_rows
from streamscale.sources.discovery import DataFile
from streamscale.sources.identity import ContentDigests, FileVersion
from streamscale.sources.source import Source
from streamscale.storage.location import Location

type Outcomes = Mapping[str, ColumnFormat | Conflict]


def open_text_files(
    files: Sequence[DataFile], workers: Workers, request: ColumnRequest, digests: ContentDigests
) -> tuple[list[Source], TextSchema]:
    """Return a source for each of `files`, in order, and the schema that they share.

    `digests` receives the block digests that were computed during the parse.
    """
    read_options = workers.read_options
    thread_count = (
        max(read_options.threads // len(files), 1) if read_options.executor is None else 1
    )
    context = TextContext.from_options(
        replace(read_options, threads=thread_count, executor=None), request
    )

    scans, evidence = _scan_files(files, workers, context, may_assume=True)
    column_names = resolve_column_names(scans, context)
    outcomes = resolve_formats(evidence, context)
    inexact_names = {name for name, column in evidence.items() if column.needs_exact_counts}
    if not all(_is_scan_valid(scan, inexact_names, outcomes) for scan in scans):
        scans.clear()  # this frees the spools
        scans, evidence = _scan_files(files, workers, context, may_assume=False)
        outcomes = resolve_formats(evidence, context)
    formats = _validate_outcomes(scans, evidence, outcomes, context)

    sources: list[Source] = []
    with workers.start_phase():
        for file, scan in zip(files, scans, strict=True):
            source = _create_source(file, scan, formats, context)
            _validate_narrow_columns(source, context)
            if scan.has_summary_label:
                batches = source.iter_batches(None, None, thread_count)
                validate_no_summary_rows(scan.table, source.schema.arrow, batches)
            digests.add_block_digests({FileVersion.from_source(source).key: scan.digests})
            sources.append(source)

    columns = {
        name: create_text_column(name, evidence[name], column_format, context)
        for name, column_format in formats.items()
    }
    stored = context.stored_text
    decimal_option = stored.decimal_option if stored.columns else read_options.decimal
    return sources, TextSchema(columns, stored.column_names or column_names, decimal_option)


@fast_dataclass
class _ScanFileTask:
    location: Location
    context: TextContext
    may_assume: bool
    size = 0

    def __call__(self) -> FileScan:
        report_progress(0)
        return scan_file(self.location, self.context, may_assume=self.may_assume)


def _scan_files(
    files: Sequence[DataFile], workers: Workers, context: TextContext, *, may_assume: bool
) -> tuple[list[FileScan], dict[str, ColumnEvidence]]:
    """Parse `files` in parallel, and return their scans and the evidence for each column.

    `may_assume` is passed to `scan_file`.
    """
    scans: list[FileScan] = []
    evidence = defaultdict[str, ColumnEvidence](ColumnEvidence)
    tasks = (_ScanFileTask(file.location, context, may_assume) for file in files)
    with workers.start_phase():
        for scan in workers.run_tasks(tasks, is_io_bound=not files[0].location.is_local):
            table = scan.table
            separator = table.separator if len(table.names) > 1 else None
            for name, counts in scan.counts.items():
                evidence[name].add_file(counts, len(scans), scan.row_count, separator)
            evidence[table.names[0]].is_row_names |= table.has_row_names
            scan.counts.clear()  # memory must not grow with files times columns
            scans.append(scan)
    pa.default_memory_pool().release_unused()  # it would retain that of the finished threads
    return scans, dict(evidence)


def _is_scan_valid(scan: FileScan, inexact_names: set[str], outcomes: Outcomes) -> bool:
    """Return whether a full inspection of the file's values would give the same `outcomes`.

    `inexact_names` are the columns whose type depends on exact counts of their forms.
    """
    # The values of a block that the parser converted are all counted as one form.
    if not inexact_names.isdisjoint(scan.parse_hints.types):
        return False
    for name, assumed_mark in scan.assumptions.items():
        outcome = outcomes[name]
        if isinstance(outcome, Conflict) or outcome.decimal_mark != assumed_mark:
            return False
        if assumed_mark is None and outcome.dtype != pa.string():
            return False
    return True


def _validate_outcomes(
    scans: Sequence[FileScan],
    evidence: Mapping[str, ColumnEvidence],
    outcomes: Outcomes,
    context: TextContext,
) -> dict[str, ColumnFormat]:
    """Return the formats, or raise the error of the first short row or conflict."""
    expected_names = outcomes.keys() | context.stored_types.keys()
    for name in context.declared_types:
        if name not in expected_names:
            raise build_column_error("column_types", name, list(outcomes))

    numeric_names = {
        name
        for name, outcome in outcomes.items()
        if isinstance(outcome, Conflict) or is_number_type(outcome.dtype)
    }
    feature_names = set(filter(context.is_scaled, numeric_names))
    for scan in scans:
        validate_short_rows(scan, feature_names)

    formats = {}
    for name, outcome in outcomes.items():
        if isinstance(outcome, Conflict):
            tables = [scan.table for scan in scans]
            raise create_conflict_error(
                tables, name, outcome, evidence[name], numeric_names, context
            )
        formats[name] = outcome
    return formats


def _create_source(
    file: DataFile, scan: FileScan, formats: Mapping[str, ColumnFormat], context: TextContext
) -> CsvSource:
    table = scan.table
    explicit_names = table.header or context.read_options.column_names or ()
    fields = []
    for index, name in enumerate(table.names):
        has_name = index < len(explicit_names) and explicit_names[index] != ""
        # Trailing separators create columns that have neither a name nor values.
        if has_name or formats[name].dtype != pa.null() or name in context.stored_types:
            fields.append((name, formats[name].dtype))
    schema = pa.schema(fields)

    # Parsed with types, a row of NA would look blank.
    predicted_types = {} if scan.dropped_row_count else scan.parse_hints.types
    types = {name: dtype for name, dtype in fields if predicted_types.get(name) == dtype}
    return CsvSource(
        schema=Schema.from_arrow(schema),
        relative_path=file.output_path,
        row_count=scan.row_count - scan.dropped_row_count,
        drops_blank_rows=scan.dropped_row_count > 0,
        table=table,
        block_sizes=np.array(scan.block_sizes, np.int64),
        has_block_offsets=scan.has_block_offsets,
        formats=formats,
        parse_hints=scan.parse_hints._replace(types=types),
        missing_values=context.missing_values,
        spool=scan.spool if scan.spool and scan.spool.can_replay(schema) else None,
        unnamed_index=table.names[0] if table.header[:1] == [""] else None,
        **scan.file_attributes,
    )


def _validate_narrow_columns(source: CsvSource, context: TextContext) -> None:
    """Convert the columns whose notations do not show that their values fit their type."""
    for name in source.schema.arrow.names:
        column_format = source.formats[name]
        if column_format.needs_range_check:
            try:
                deque(source.iter_batches([name], None, context.read_options.threads), maxlen=0)
            except ValueError:
                error = create_conversion_error(source.table, name, column_format, context)
                raise error from None
