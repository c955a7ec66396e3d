"""Deciding which output files a job writes, and what identifies each of them."""

import posixpath

from streamscale.errors import OptionError
from streamscale.messages import format_option
from streamscale.model.digests import compute_digest
from streamscale.options.write import WriteOptions
from streamscale.output.writer import OutputFile
from streamscale.sources.dataset import Dataset
from streamscale.sources.source import Source


def plan_output_files(
    dataset: Dataset, part_size: int | None, *, is_directory: bool
) -> list[OutputFile]:
    """Return an output file for each source, or for each `part_size` bytes of it.

    A single source becomes one file with the relative path "", unless `is_directory` is true.
    """
    if dataset.is_single_source and not part_size and not is_directory:
        return [OutputFile(dataset.sources[0], None, dataset.size, "")]
    file_by_path: dict[str, OutputFile] = {}
    for source in dataset.sources:
        for file in _plan_source_outputs(source, part_size):
            if file.relative_path in file_by_path:
                other_source = file_by_path[file.relative_path].source
                raise OptionError(
                    f"{other_source.label} and {source.label} would both be written to "
                    f"{file.relative_path}; rename one, or scale them separately"
                )
            file_by_path[file.relative_path] = file
    return list(file_by_path.values())


def _plan_source_outputs(source: Source, part_size: int | None) -> list[OutputFile]:
    if not part_size:
        return [OutputFile(source, None, source.size, source.relative_path)]
    stem, _ = posixpath.splitext(source.relative_path)
    return [
        OutputFile(source, split.index_range, split.size, f"{stem}-{index:05}.parquet")
        for index, split in enumerate(source.plan_output_splits(part_size))
    ]


def digest_output_file(file: OutputFile, table_state: str | None) -> str:
    """Return a digest of the input of `file`, which must match for a staged part to be reused.

    `table_state` is what a table format's log records about the source, such as deleted rows.
    """
    source = file.source
    column_types = None
    if not source.supports_page_rewrite:  # a CSV file's types depend on the options too
        column_types = list(map(str, source.schema.arrow.types))
    description = {
        "location": source.label,
        "tag": source.version_tag,
        "table_state": table_state,
        "types": column_types,
        "row_groups": file.row_groups,
        "path": file.relative_path,
    }
    return compute_digest(description)


def validate_npy_output(source: Source, write_options: WriteOptions) -> None:
    """Raise OptionError unless `source` can be written as a .npy file."""
    from streamscale.sources.arrays import ArraySource

    if not isinstance(source, ArraySource):
        raise OptionError(
            f"only a dense array is written as .npy, which {source.label} is not; name the "
            "output .parquet"
        )
    if write_options.compression not in (None, "none"):
        raise OptionError(f"a .npy file has no compression; omit {format_option('compression')}")
