"""Checks that the files of a dataset agree on their columns, and that rows are complete."""

from collections.abc import Collection, Sequence

from streamscale.errors import DataError
from streamscale.messages import format_count, format_names, format_option
from streamscale.sources.csv.context import TextContext
from streamscale.sources.csv.scanning import FileScan
from streamscale.sources.csv.table import TextTable


def resolve_column_names(scans: Sequence[FileScan], context: TextContext) -> tuple[str, ...] | None:
    """Return the names of the fields of the files without a header, if there can be any."""
    headerless = [scan for scan in scans if not scan.table.header]
    with_header = [scan.table for scan in scans if scan.table.header]
    names = context.column_names
    reference = "the training data has"
    if context.read_options.column_names:
        reference = f"{format_option('column_names')} has"
    if names:
        for table in with_header:
            _validate_header_is_expected(table, names, context)
    elif headerless:
        widest = max(headerless, key=lambda scan: scan.used_column_count)
        names = tuple(widest.table.names[: widest.used_column_count])
        reference = f"{widest.table.file.location} has"
        _validate_header_is_optional(widest.table, names, with_header, context)
    else:
        return None

    for scan in headerless:
        column_count = len(scan.table.names)
        if not scan.used_column_count <= len(names) <= column_count:
            raise DataError(
                f"{scan.table.file.location} has no header and "
                f"{format_count(column_count, 'column')}, but {reference} {len(names)} "
                f"({format_names(names)}); add a header to the file, or read it alone with "
                f"{format_option('column_names')} listing all of its columns"
            )
    return names


def validate_short_rows(scan: FileScan, required_names: Collection[str]) -> None:
    """Raise FormatError if a row omits a field of one of `required_names`."""
    table = scan.table
    omitted = [name for name in table.names[scan.min_field_count :] if name in required_names]
    if omitted:
        min_field_count = table.names.index(omitted[-1]) + 1
        row = next(row for row in table.iter_rows() if len(row.fields) < min_field_count)
        raise table.create_field_count_error(row, omitted[-1])


def _validate_header_is_expected(
    table: TextTable, names: Sequence[str], context: TextContext
) -> None:
    expected_names = {*names, *context.stored_types, *context.request.explicit_names}
    if expected_names.isdisjoint(table.header):
        raise DataError(
            f"{table.file.location} has the header {format_names(table.names)}, but its columns "
            f"are expected to be {format_names(names)}; give {format_option('header', False)} if "
            f"that row is data, or {table.format_header_skip()} to replace the header"
        )


def _validate_header_is_optional(
    table: TextTable, names: Sequence[str], with_header: Sequence[TextTable], context: TextContext
) -> None:
    """Raise DataError if other files, or the training data, name the columns that `table` lacks."""
    other_names = list(context.stored_types)
    reference = "the training data"
    if with_header:
        other_names = with_header[0].names
        reference = str(with_header[0].file.location)
    elif any(name in context.request.explicit_names and name not in other_names for name in names):
        return  # the caller refers to its columns by their generated names
    if other_names and other_names != list(names):
        raise DataError(
            f"{table.file.location} has no header, but {reference} has named columns; give its "
            f"columns in order, as in {format_option('column_names', other_names)}, or "
            f"{format_option('header', True)} if its first row is a header"
        )
