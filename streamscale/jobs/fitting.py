"""The jobs whose result is a model: a fit and an update."""

from dataclasses import replace
from typing import Any

from streamscale.errors import OptionError
from streamscale.execution.workers import Workers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.fitting import updating
from streamscale.fitting.fit import classify_columns, fit_model, summarize_dataset
from streamscale.fitting.merging import validate_mergeable
from streamscale.fitting.selection import Selection, build_column_request, select_fit_columns
from streamscale.jobs import Preview, open_with_workers
from streamscale.kernels.step_evaluator import StepEvaluator, validate_preserves_zero
from streamscale.messages import format_option
from streamscale.model.model import Model
from streamscale.options.fields import ExpressionText
from streamscale.options.fit import FitOptions
from streamscale.options.read import ReadOptions
from streamscale.options.write import UpdateOptions
from streamscale.output import validation
from streamscale.output.transaction import OutputTransaction, publish_file
from streamscale.serialization import document, encoding
from streamscale.sources.column_request import ColumnRequest
from streamscale.sources.dataset import Dataset, find_files, is_paths
from streamscale.sources.discovery import Discovery
from streamscale.storage.location import Location, PathLike
from streamscale.transform.provenance import validate_not_scaled


def run_fit(
    data: Any,
    options: FitOptions,
    read_options: ReadOptions,
    save: PathLike | None = None,
    overwrite: bool = False,
) -> tuple[Model, list[str]]:
    """Fit a model on `data`, and write the scaler file to the path `save` if that is given.

    Return the model, and the files among the sources that are not data.
    """
    scaler_file = _ScalerFile.from_path(save, overwrite)
    skipped_files = []
    model = _try_fit_wide_array(data, options, read_options)
    if model is None:
        request = build_column_request(options)
        validate = scaler_file.validate_destination
        with open_with_workers(data, read_options, request, validate) as (dataset, workers):
            validate(dataset)
            model = fit_model(dataset, options, select_fit_columns(dataset, options), workers)
            model = updating.identify_counted_files(model, dataset, workers)
        skipped_files = dataset.discovery.skipped
    validate_sparsity_preserved(model, data)
    scaler_file.save_model(model)
    return model, skipped_files


def run_update(
    model: Model,
    data: Any,
    where: Any,
    read_options: ReadOptions,
    update_options: UpdateOptions,
    save: PathLike | None = None,
    overwrite: bool = False,
) -> tuple[Model, list[str]]:
    """Add the rows of `data` to `model`, and write the scaler file to `save` if that is given.

    `where` replaces the model's row filter, unless it is None. Return the new model, and the files
    among the sources that are not data.
    """
    if update_options.incremental and not is_paths(data):
        raise OptionError(
            f"{format_option('incremental')} requires files, directories or globs as the source"
        )
    validate_mergeable(model)
    options = model.options if where is None else replace(model.options, where=where)
    if isinstance(options.where, ExpressionText):
        raise OptionError(
            f"the scaler was fitted where {options.where}, an expression that its file cannot "
            "hold; give where to update again"
        )

    scaler_file = _ScalerFile.from_path(save, overwrite)
    validate = scaler_file.validate_destination
    allow_expired = update_options.allow_expired
    if update_options.incremental:
        request = _build_update_request(model, options)
        discovery = find_files(data, read_options)
        validate(Dataset([], discovery))
        with Workers(read_options) as workers:
            job = updating.IncrementalUpdate(discovery, options, request, workers, allow_expired)
            model = job.run(model)
    elif wide_model := _try_fit_wide_array(data, options, read_options, model):
        model = wide_model
        discovery = Discovery()
    else:
        request = _build_update_request(model, options)
        with open_with_workers(data, read_options, request, validate) as (dataset, workers):
            validate(dataset)
            model = updating.update_model(model, dataset, options, workers, allow_expired)
        discovery = dataset.discovery
    validate_sparsity_preserved(model, data)
    scaler_file.save_model(model)
    return model, discovery.skipped


def _build_update_request(model: Model, options: FitOptions) -> ColumnRequest:
    request = replace(build_column_request(options, model), schema=model.schema)
    if model.array_width:
        return request
    # An array that updates a table's model must hold that model's features, in order.
    return replace(request, array_plans=[column.plan for column in model.features])


@fast_dataclass
class _ScalerFile:
    """Where a fit or an update saves its model. Without a `location`, the methods do nothing."""

    location: Location | None
    overwrite: bool

    @classmethod
    def from_path(cls, path: PathLike | None, overwrite: bool) -> _ScalerFile:
        location = None if path is None else Location.parse(path).resolve_links()
        return cls(location, overwrite)

    def validate_destination(self, dataset: Dataset) -> None:
        """Raise if the file overlaps `dataset`, or exists and may not be overwritten."""
        if self.location:
            validation.validate_no_overlap(dataset, self.location)
            OutputTransaction(self.location, self.overwrite).validate_destination()

    def save_model(self, model: Model) -> None:
        if self.location:
            publish_file(self.location, encoding.serialize_model(model), overwrite=self.overwrite)


def _try_fit_wide_array(
    data: Any, options: FitOptions, read_options: ReadOptions, previous_model: Model | None = None
) -> Model | None:
    """Call `try_fit_wide_array`, unless `data` is paths, which need no module for arrays."""
    if is_paths(data):
        return None
    from streamscale.fitting.wide_arrays import try_fit_wide_array

    return try_fit_wide_array(data, options, read_options, previous_model)


def validate_sparsity_preserved(model: Model, data: Any) -> None:
    """Raise DataError if `data` is a sparse matrix, and `model` transforms 0 to another value."""
    if is_paths(data):
        return
    from streamscale.columnar.array_chunks import is_sparse

    if not is_sparse(data):
        return
    plans = [column.plan for column in model.stack_columns().features]
    masks = StepEvaluator.from_sentinels(plans, (plan.dtype for plan in plans))
    arithmetic = StepEvaluator.from_plans(plans)
    validate_preserves_zero(plans, StepEvaluator(masks.calls + arithmetic.calls))


def select_unscaled_columns(dataset: Dataset, options: FitOptions, *, rescale: bool) -> Selection:
    """Select the columns to fit. Unless `rescale`, raise if one of them is already scaled."""
    selection = select_fit_columns(dataset, options)
    if not rescale:
        validate_not_scaled(dataset.sources, {plan.name for plan in selection.plans})
    return selection


def preview_fit(
    data: Any, options: FitOptions, read_options: ReadOptions, *, rescale: bool
) -> tuple[Preview, Model]:
    """Return what a fit would scale, and the model after its first pass.

    This reads the data, since only its values show that a column is empty or binary.
    """
    request = build_column_request(options)
    with open_with_workers(data, read_options, request) as (dataset, workers):
        selection = select_unscaled_columns(dataset, options, rescale=rescale)
        model = classify_columns(summarize_dataset(dataset, options, selection, workers))
    methods = {column.name: column.method for column in model.columns}
    skipped_columns = dict(model.skipped_columns)
    preview = Preview(len(dataset.sources), methods, skipped_columns, dataset.discovery.skipped)
    return preview, model


def encode_summary(model: Model) -> document.Document:
    """Return the scaler document of `model` without its sketches and group tables."""
    return encoding.encode_model(model, include_tables=False)
