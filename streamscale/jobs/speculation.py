"""Writing the outputs during the fit, for norms of lists, which need none of its statistics.

The fit can still find a column to be empty, which changes the plans. The staged files then have
other checkpoint keys than the job needs, so it deletes them and writes again.
"""

from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace

from streamscale.accumulators import moments
from streamscale.execution.workers import Workers
from streamscale.fitting.fit import fit_model
from streamscale.fitting.selection import Selection
from streamscale.model.model import Column, Model
from streamscale.model.plan import RAGGED
from streamscale.model.steps import Scope
from streamscale.options.fit import FitOptions
from streamscale.options.transform import TransformOptions
from streamscale.output.job import FileJob
from streamscale.sources.dataset import Dataset
from streamscale.sources.identity import ContentDigests
from streamscale.transform.transformer import Transformer
from streamscale.tuning import get_tuning


def fit_before_or_while_staging(
    job: FileJob, dataset: Dataset, options: FitOptions, selection: Selection, workers: Workers
) -> Model:
    """Return the result of `fit_model`. If it is predictable, also stage the files of `job`."""
    if not (_can_overlap_passes(dataset, workers) and _is_predictable(options, selection)):
        return fit_model(dataset, options, selection, workers)
    # The writing pass hashes the files. The two passes must not update one table of digests.
    fit_dataset = replace(dataset, digests=ContentDigests())
    return _fit_while_staging(
        job,
        Transformer(_predict_model(options, selection), TransformOptions()),
        lambda fit_workers: fit_model(fit_dataset, options, selection, fit_workers),
        workers,
    )


def _can_overlap_passes(dataset: Dataset, workers: Workers) -> bool:
    """Return whether two passes over `dataset` may run at once, and are long enough to gain.

    Readers of object stores and of other formats take too much memory for that.
    """
    return (
        workers.thread_count > 1
        and workers.read_options.executor is None
        and dataset.size >= get_tuning().min_concurrent_fit_bytes
        and all(
            source.supports_page_rewrite and source.location and source.location.is_local
            for source in dataset.sources
        )
    )


def _is_predictable(options: FitOptions, selection: Selection) -> bool:
    """Return whether `selection` has only norms of lists, and no value can be out of range.

    The plans of `over` are complete too, but its writing pass leaves the fit no idle core.
    """
    if options.by or options.clip or options.weights or options.where is not None:
        return False
    # Without a norm, the training range decides how a dictionary is rewritten.
    is_list_norm = (plan.shape == RAGGED and plan.scope is Scope.ROW for plan in selection.plans)
    return bool(selection.plans) and all(is_list_norm)


def _predict_model(options: FitOptions, selection: Selection) -> Model:
    """Return a model with the plans of `selection`, and without statistics."""
    columns = tuple(
        Column(plan, method, moments.create_table((1, plan.width)))
        for plan, method in zip(selection.plans, selection.methods, strict=True)
    )
    return Model(options, columns, selection.skipped_columns, selection.paths, row_count=0)


def _fit_while_staging(
    job: FileJob, transformer: Transformer, fit: Callable[[Workers], Model], workers: Workers
) -> Model:
    """Call `fit` on another thread, while `workers` stage the files of `job` with `transformer`.

    If the fit fails or its model has another identity, the staging is cancelled.
    """
    read_options = replace(workers.read_options, threads=workers.thread_count // 2, progress=False)
    fit_workers = Workers(read_options)

    def fit_and_check_prediction() -> Model:
        is_as_predicted = False
        try:
            with fit_workers:
                model = fit(fit_workers)
            is_as_predicted = model.identity == transformer.identity
            return model
        finally:
            if not is_as_predicted:
                workers.is_cancelled = True

    with ThreadPoolExecutor(1, "streamscale") as pool:
        fit_future = pool.submit(fit_and_check_prediction)
        try:
            job.stage_outputs(transformer)
            model = fit_future.result()
        except CancelledError, ValueError:
            # The fit's error takes precedence, and other plans may accept the data.
            model = fit_future.result()
            if model.identity == transformer.identity:
                raise
        finally:
            fit_workers.is_cancelled = True
    workers.is_cancelled = False
    return model
