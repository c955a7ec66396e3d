"""The job that applies a model to data, and writes the result to files."""

from dataclasses import replace
from functools import partial
from typing import Any

from streamscale.errors import OptionError
from streamscale.execution.workers import Workers
from streamscale.jobs import Preview, open_with_workers, validate_transform_input
from streamscale.messages import format_option
from streamscale.model.model import Model
from streamscale.options.read import ReadOptions
from streamscale.options.write import TransformWriteOptions, WriteOptions
from streamscale.output import validation
from streamscale.output.formats import requires_single_file
from streamscale.output.job import FileJob, list_skipped_columns
from streamscale.output.report import TransformReport, remove_range_counts
from streamscale.sources.dataset import Dataset
from streamscale.sources.discovery import Discovery
from streamscale.storage.location import Location, PathLike
from streamscale.transform.transformer import Transformer


def run_transform(
    model: Model,
    transformer: Transformer,
    data: Any,
    output: PathLike,
    read_options: ReadOptions,
    write_options: TransformWriteOptions,
) -> TransformReport:
    """Apply `transformer`, which was built from `model`, to `data` and write it to `output`."""
    validate_output_format(output, write_options)
    if write_options.incremental:
        from streamscale.output.incremental import IncrementalJob

        validate = partial(validate_transform_input, transformer, rescale=write_options.rescale)
        with Workers(read_options) as workers:
            job = IncrementalJob(transformer, write_options, workers, validate)
            report = job.write_outputs(data, output, model.skipped_columns)
    else:
        report = _transform_all_files(model, transformer, data, output, read_options, write_options)
    # A model from given statistics has no training ranges to count values against.
    return report if model.row_count else remove_range_counts(report)


def _transform_all_files(
    model: Model,
    transformer: Transformer,
    data: Any,
    output: PathLike,
    read_options: ReadOptions,
    write_options: TransformWriteOptions,
) -> TransformReport:
    """Do what `run_transform` does without the option `incremental`."""
    request = replace(transformer.column_request, required_names=None)
    validate = partial(
        validation.validate_output_available, Location.parse(output), None, write_options.overwrite
    )
    with open_with_workers(data, read_options, request, validate) as (dataset, workers):
        validate_transform_input(transformer, dataset, rescale=write_options.rescale)
        output_dataset = prepare_output_dataset(
            dataset, output, write_options, has_sections=bool(transformer.over)
        )
        settings = transformer.describe_behavior()
        job = FileJob(output_dataset, output, write_options, workers, settings)
        with job.lock_output() as finished_report:
            return finished_report or job.write_outputs(transformer, model.skipped_columns)


def validate_output_format(output: PathLike, write_options: WriteOptions) -> None:
    """Reject the options that write a directory, if `output` names a CSV or Arrow file."""
    if not requires_single_file(output, write_options.compression):
        return
    for option_name in ("part_size", "incremental"):
        if getattr(write_options, option_name, None):
            raise OptionError(
                f"{format_option(option_name)} writes a directory of Parquet files, and the output "
                f"{Location.parse(output).name!r} names a CSV or Arrow file; rename the output"
            )


def prepare_output_dataset(
    dataset: Dataset, output: PathLike, write_options: WriteOptions, *, has_sections: bool
) -> Dataset:
    """Return the dataset to write: for a CSV or Arrow `output`, all of its files as one table.

    A query that only scans one Parquet file is replaced by that file, whose pages are rewritten.
    That is impossible if a column `has_sections`, which are found only in files given by path.
    """
    if not requires_single_file(output, write_options.compression):
        query = dataset.sources[0].get_lazy_frame()
        if query is None or has_sections or write_options.part_size:
            return dataset
        from streamscale.sources.scan_replacement import find_scanned_file

        file = find_scanned_file(query)
        return dataset if file is None else replace(dataset, sources=[file])
    if dataset.is_single_source:
        return dataset
    from streamscale.sources.conforming import ConcatenatedSource

    validation.validate_no_overlap(dataset, Location.parse(output).resolve_links(), [""])
    concatenated = ConcatenatedSource.from_dataset(dataset)
    return Dataset([concatenated], Discovery(skipped=dataset.discovery.skipped))


def preview_transform(
    model: Model, transformer: Transformer, data: Any, read_options: ReadOptions, *, rescale: bool
) -> Preview:
    """Return what `run_transform` would scale, after validating `data` as it does."""
    with open_with_workers(data, read_options, transformer.column_request) as (dataset, _):
        validate_transform_input(transformer, dataset, rescale=rescale)
    methods = {
        column.name: column.method
        for column in model.columns
        if column.name in transformer.index_by_name
    }
    skipped_columns = list_skipped_columns(dataset, transformer, model.skipped_columns)
    return Preview(len(dataset.sources), methods, skipped_columns, dataset.discovery.skipped)
