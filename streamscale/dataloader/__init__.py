"""Scaled NumPy batches for a training loop: read a shard, scale it, shuffle it and rebatch it."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from streamscale import jobs
from streamscale.columnar.row_selection import RowRules
from streamscale.dataloader.arrays import Array
from streamscale.dataloader.chunks import (
    Chunk,
    count_rows,
    expand_chunks,
    rebatch_chunks,
)
from streamscale.dataloader.layout import BatchLayout, create_feature_transformer
from streamscale.dataloader.shards import Shard, ShardReader
from streamscale.dataloader.shuffling import shuffle_chunks
from streamscale.dataloader.splits import LoaderSplit
from streamscale.dataloader.window_reader import WindowReader
from streamscale.dataloader.windows import (
    WindowShape,
    shuffle_windows,
    slide_windows,
)
from streamscale.errors import OptionError
from streamscale.execution.prefetch import prefetch_items, prefetch_results
from streamscale.model.array_types import Ints
from streamscale.model.model import Model
from streamscale.options.batch import BatchOptions
from streamscale.options.fields import parse_options
from streamscale.options.read import ReadOptions
from streamscale.options.transform import TransformOptions
from streamscale.sources.filters import get_column_type

if TYPE_CHECKING:
    from streamscale.dataloader.samples import SampleLayout
    from streamscale.sources.dataset import Dataset

_MAX_BACKGROUND_THREADS = 4  # every thread has a chunk in memory


def iter_batches(model: Model, source: Any, size: int, **options: Any) -> Generator[Any]:
    """Return one epoch of batches of `size` rows. `options` are those of `Scaler.batches`."""
    loader = BatchLoader(model, source, options | {"size": size})
    batch_options = loader.batch_options
    shard = Shard(*batch_options.shard)
    return loader.iter_epoch([batch_options.seed], shard, loader.thread_count)


class BatchLoader:
    """An opened dataset that yields batches for any number of epochs. It is picklable.

    The constructor raises every error that the options and the schemas reveal.
    """

    def __init__(self, model: Model, source: Any, options: Mapping[str, Any]) -> None:
        batch_options, transform_options, read_options = parse_options(
            options, BatchOptions, TransformOptions, ReadOptions
        )
        series_names: Sequence[str] = ()
        has_windows = batch_options.window is not None
        if has_windows:
            series_names = (
                model.options.by if batch_options.series is None else batch_options.series
            )
        if batch_options.horizon == 0:
            batch_options = replace(batch_options, label=())
        label = model.options.label if batch_options.label is None else batch_options.label
        label_names = (label,) if isinstance(label, str) else label
        transformer = create_feature_transformer(
            model, transform_options, label_names, has_windows=has_windows
        )
        required_names = {
            *transformer.names,
            *transformer.rules.by,
            *label_names,
            *batch_options.extra,
            *series_names,
            *RowRules(where=batch_options.where).column_names,
        }
        array_plans = [
            column.plan for column in model.columns if column.name not in model.options.label
        ]
        request = replace(
            transformer.column_request, required_names=required_names, array_plans=array_plans
        )
        self._layout: BatchLayout | SampleLayout
        with jobs.open_with_workers(source, read_options, request) as (dataset, _):
            if _has_samples(dataset):
                from streamscale.dataloader import samples

                self._layout = samples.SampleLayout(transformer, dataset, batch_options)
                dataset = self._layout.flattened_dataset
            else:
                self._layout = BatchLayout(
                    model, transformer, dataset, batch_options, transform_options.dtype
                )
        self.batch_options = batch_options
        self.thread_count = read_options.threads
        self._window_shape = None
        self.reader: ShardReader | WindowReader
        columns = self._layout.columns
        if batch_options.window is None:
            self.reader = ShardReader(dataset, columns, self.thread_count)
        else:
            for name in series_names:
                get_column_type(dataset, name, "series")
            self._window_shape = _resolve_window_shape(
                model, batch_options, batch_options.window, has_labels=self._layout.has_labels
            )
            self.reader = WindowReader(
                dataset, columns, self._window_shape, series_names, self.thread_count
            )
        self.model_identity = model.identity
        self.transform_options = transform_options
        self.sources = dataset.sources

    def iter_epoch(
        self,
        seeds: Sequence[int],
        shard: Shard,
        thread_count: int,
        batch_sizes: Iterable[int] | None = None,
    ) -> Generator[Any]:
        """Yield the batches of `shard`, in an order that `seeds` decide.

        `batch_sizes` overrides the option `size` for each batch in turn.
        """
        options = self.batch_options
        background_threads = min(thread_count, _MAX_BACKGROUND_THREADS) if thread_count > 1 else 0
        read_rng = None
        shuffle_rng = None
        if options.shuffle:  # two generators, since different threads draw from them
            seed_sequence = [*seeds, shard.index, shard.count]
            read_rng, shuffle_rng = np.random.default_rng(seed_sequence).spawn(2)
        sizes = repeat(options.size) if batch_sizes is None else iter(batch_sizes)

        with ExitStack() as stack:

            def close_on_exit[Item](stage: Generator[Item]) -> Generator[Item]:
                return stack.enter_context(closing(stage))

            selections: Iterator[Any] = close_on_exit(self.reader.read_shard(shard, read_rng))
            if background_threads:
                selections = close_on_exit(prefetch_items(selections))
            tasks = (partial(self._build_chunk, *selection) for selection in selections)
            chunks = close_on_exit(prefetch_results(tasks, background_threads))
            samples = close_on_exit(self._arrange_samples(chunks, shuffle_rng, background_threads))
            if options.shuffle or self._window_shape:  # otherwise no chunk has a compact form
                samples = close_on_exit(expand_chunks(samples, options.size))
            for batch in rebatch_chunks(samples, sizes):
                if count_rows(batch) == options.size or not options.drop_last:
                    yield self._layout.to_batch(batch)

    def _build_chunk(self, split: LoaderSplit, row_indices: Ints, *start_marks: Array) -> Chunk:
        """Read and scale one selection of the reader. Only that of windows has `start_marks`."""
        allows_packing = self.batch_options.shuffle and not self._window_shape
        return *self._layout.build_chunk(split, row_indices, allows_packing), *start_marks

    def _arrange_samples(
        self, chunks: Generator[Chunk], rng: np.random.Generator | None, thread_count: int
    ) -> Generator[Chunk]:
        """Return the rows of `chunks` or their windows, shuffled if there is an `rng`."""
        shape = self._window_shape
        shuffle_bytes = self.batch_options.shuffle_bytes
        if rng is None:
            return slide_windows(chunks, shape) if shape else chunks
        if shape:
            return shuffle_windows(chunks, shape, rng, shuffle_bytes, thread_count)
        return shuffle_chunks(chunks, rng, shuffle_bytes, thread_count)


def _has_samples(dataset: Dataset) -> bool:
    """Call `has_samples`, unless `dataset` has a table, which needs no module for arrays."""
    if not all(source.is_array for source in dataset.sources):
        return False
    from streamscale.dataloader.samples import has_samples

    return has_samples(dataset)


def _resolve_window_shape(
    model: Model, options: BatchOptions, length: int, *, has_labels: bool
) -> WindowShape:
    """Return the shape of windows of `length` rows. A scaler without labels forecasts features."""
    horizon = int(has_labels) if options.horizon is None else options.horizon
    target_index = None
    if has_labels:
        target_index = 1
    elif horizon and options.label is None and not model.options.label:
        if options.scale_label is False:
            raise OptionError("scale_label=False requires a label; pass label= as well")
        target_index = 0
    return WindowShape(length, horizon, options.stride or 1, target_index)
