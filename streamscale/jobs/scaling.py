"""The job that fits a model, and writes the same data scaled."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from streamscale.fitting import updating
from streamscale.fitting.selection import build_column_request
from streamscale.jobs import open_with_workers
from streamscale.jobs.fitting import select_unscaled_columns
from streamscale.jobs.speculation import fit_before_or_while_staging
from streamscale.jobs.transforming import prepare_output_dataset, validate_output_format
from streamscale.model.model import Model
from streamscale.options.fit import FitOptions
from streamscale.options.read import ReadOptions
from streamscale.options.transform import TransformOptions
from streamscale.options.write import WriteOptions
from streamscale.output import validation
from streamscale.output.job import FileJob
from streamscale.output.replacement import locate_default_scaler
from streamscale.output.report import TransformReport
from streamscale.serialization import document, encoding
from streamscale.serialization.options import encode_options
from streamscale.storage.location import Location, PathLike
from streamscale.transform.transformer import Transformer
from streamscale.tuning import get_tuning

_MIN_DATASET_TO_MOMENTS_RATIO = 16  # below it, a model with many groups takes too long to save


def run_scale(
    data: Any,
    output: PathLike,
    save: PathLike | None,
    options: FitOptions,
    read_options: ReadOptions,
    write_options: WriteOptions,
) -> tuple[Model, TransformReport, Location]:
    """Fit on `data`, write it scaled to `output`, and save the scaler file.

    The scaler file goes to the path `save`, or by default beside `output`. Return the model, the
    report, and the location of the scaler file.
    """
    validate_output_format(output, write_options)
    output_location = Location.parse(output)
    scaler_location = (
        locate_default_scaler(output_location) if save is None else Location.parse(save)
    )
    scaler_location = scaler_location.resolve_links()
    request = replace(build_column_request(options), required_names=None)
    validate = partial(
        validation.validate_output_available,
        output_location,
        scaler_location,
        write_options.overwrite,
    )
    with open_with_workers(data, read_options, request, validate) as (dataset, workers):
        selection = select_unscaled_columns(dataset, options, rescale=write_options.rescale)
        # A job with a filter expression cannot resume: the expression's text is not its identity.
        settings = encode_options(options) if isinstance(options.where, str | None) else None
        output_dataset = prepare_output_dataset(
            dataset, output, write_options, has_sections=bool(options.over)
        )
        job = FileJob(output_dataset, output, write_options, workers, settings, scaler_location)
        with job.lock_output() as finished_report:
            if finished_report:
                return _read_model(scaler_location), finished_report, scaler_location
            fit = partial(fit_before_or_while_staging, job, dataset, options, selection, workers)
            model = _fit_with_checkpoint(job, fit, dataset.size)
            model = replace(model, saved_identity=model.identity)  # its copies need not hash it

            def serialize_scaler() -> bytes:
                # The writing pass has hashed the columns that the fit did not read.
                nonlocal model
                model = updating.identify_counted_files(model, dataset, workers)
                return encoding.serialize_model(model)

            transformer = Transformer(model, TransformOptions())
            report = job.write_outputs(transformer, model.skipped_columns, serialize_scaler)
            return model, report, scaler_location


def _fit_with_checkpoint(job: FileJob, fit: Callable[[], Model], dataset_bytes: int) -> Model:
    """Return the model that an interrupted run of `job` saved, or else call `fit` and save it."""
    tuning = get_tuning()
    if not job.key or dataset_bytes <= tuning.min_fit_checkpoint_bytes:
        return fit()
    staging = job.transaction.staging
    checkpoint = staging.locate_data(job.key)
    if checkpoint:
        return _read_model(checkpoint)
    start_time = time.monotonic()
    model = fit()
    if time.monotonic() - start_time < tuning.min_fit_checkpoint_seconds:
        return model
    if model.groups:
        moment_bytes = sum(column.moments.nbytes for column in model.columns)
        if dataset_bytes < _MIN_DATASET_TO_MOMENTS_RATIO * moment_bytes:
            return model
    with job.output.translate_io_errors("write"):
        staging.save_data(job.key, encoding.serialize_model(model))
    return model


def _read_model(location: Location) -> Model:
    return encoding.decode_model(document.read_document(location))
