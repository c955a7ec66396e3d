"""Rejects, before any work, an output file that is too large for its object store."""

import math
from collections.abc import Iterable
from contextlib import closing

import pyarrow as pa

from streamscale.errors import OptionError
from streamscale.messages import format_option
from streamscale.output.formats import ParquetFormat, TableFormat, select_format
from streamscale.output.writer import OutputFile
from streamscale.sources.source import Source
from streamscale.storage.location import Location
from streamscale.storage.sinks import MemorySink
from streamscale.storage.stores import get_store
from streamscale.tuning import get_tuning

# A source file this many times smaller than the limit is not sampled.
_MAX_EXPANSION_FACTOR = 100


def validate_output_sizes(
    files: Iterable[OutputFile], output: Location, compression: str | None
) -> None:
    """Raise OptionError if one of `files` would exceed the largest upload to `output`."""
    max_bytes = get_store(output).max_file_bytes
    if math.isinf(max_bytes):
        return
    for file in files:
        source = file.source
        if source.location and file.input_bytes * _MAX_EXPANSION_FACTOR < max_bytes:
            continue
        table_format = select_format((output / file.relative_path).name, compression)
        if source.supports_page_rewrite and isinstance(table_format, ParquetFormat):
            estimated_bytes = file.input_bytes
            suggestion = f"pass {format_option('part_size')} to split it"
        else:
            estimated_bytes = _estimate_output_bytes(source, table_format)
            suggestion = (
                "split the source into several files and write a directory, or convert it to "
                f"Parquet and pass {format_option('part_size')}"
            )
        if estimated_bytes > max_bytes:
            raise OptionError(
                f"{source.label} would become a file of about {estimated_bytes / 2**30:.1f} GiB, "
                f"and at most {max_bytes / 2**30:.1f} GiB can be uploaded to {output.store} as "
                f"one; {suggestion}"
            )


def _estimate_output_bytes(source: Source, table_format: TableFormat) -> int:
    """Extrapolate from the encoded size of the first rows. Return 0 if the size is unknown."""
    from streamscale.sources.streams import ArrowStreamSource  # a local job needs none of these

    if isinstance(source, ArrowStreamSource):  # it may be readable only once
        return 0
    max_sample_bytes = get_tuning().upload_sample_bytes
    sampled_batches = []
    sampled_bytes = 0
    with closing(source.iter_batches(None, None, 1)) as batches:  # type: ignore[type-var]
        for batch in batches:
            sampled_batches.append(batch)
            sampled_bytes += batch.nbytes
            if sampled_bytes >= max_sample_bytes:
                break
    if not sampled_bytes:
        return 0

    sample = pa.Table.from_batches(sampled_batches)
    sample = sample.cast(table_format.convert_schema(sample.schema))
    sink = MemorySink()
    encoded_sample = table_format.encode_table(sample.columns, sample.schema)
    table_format.write_file(sample.schema, [encoded_sample], sink)
    encoded_bytes = sink.tell()
    sink.arena.release_to_pool()
    if sampled_bytes < max_sample_bytes:
        return encoded_bytes
    row_count = sum(map(_count_rows, source.list_parts()))
    return encoded_bytes * row_count // len(sample)


def _count_rows(source: Source) -> int:
    from streamscale.sources.memory import TableSource
    from streamscale.sources.queries import ArrowDatasetSource
    from streamscale.sources.streams import translate_library_errors

    query = source.get_lazy_frame()
    with translate_library_errors():
        if query is not None:
            import polars as pl

            return int(query.select(pl.len()).collect(engine="streaming").item())
        if isinstance(source, ArrowDatasetSource):
            return int(source.dataset.count_rows())
    if isinstance(source, TableSource):
        return int(source.table.num_rows)
    # Parquet and text files know their row counts.
    return getattr(source, "row_count", None) or sum(map(len, source.iter_batches([], None, 1)))
