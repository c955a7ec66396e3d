"""Pairs each record batch with the function that transforms its columns with `over`.

A cross-section, or section, is the rows that share a key of `over`. It may extend beyond a batch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from streamscale.columnar import numbers
from streamscale.columnar.row_selection import RowPermutation, sort_rows_by_group
from streamscale.execution.workers import run_inline
from streamscale.kernels.row_order import gather_rows, scatter_rows
from streamscale.model.array_types import Floats
from streamscale.sources.section_layout import align_to_sections, encode_keys
from streamscale.sources.source import Source
from streamscale.transform.batch_transformer import SectionBatch
from streamscale.transform.file_sections import FileSections, mask_sentinels
from streamscale.transform.transformer import Transformer

type _TaskRunner = Callable[[Iterable[Callable[[], Any]]], Iterator[Any]]


def iter_section_batches(
    transformer: Transformer,
    source: Source,
    batches: Iterable[pa.RecordBatch],
    *,
    fits_in_memory: bool = True,
    file_sections: FileSections | None = None,
    run_tasks: _TaskRunner = run_inline,
) -> Iterator[SectionBatch]:
    """Yield the rows of `batches`, which are all of `source`, or those of `file_sections`.

    Args:
        fits_in_memory: Whether to hold all rows, so that groups need not be contiguous.
        run_tasks: Calls a task for each column that is held, and yields the results in order.
    """
    if not transformer.over:
        yield from map(SectionBatch, batches)
    elif fits_in_memory:
        yield from _iter_table_batches(transformer, source, list(batches), run_tasks)
    elif file_sections is None:
        for batch, bounds in align_to_sections(source, batches, transformer.over):
            yield SectionBatch(batch, partial(transformer.transform_sections, bounds))
    else:
        row_offset = 0
        # With aligned batches, only the first and last cross-section can need a second read.
        for batch, _ in align_to_sections(source, batches, transformer.over):
            yield SectionBatch(batch, partial(file_sections.transform_values, row_offset))
            row_offset += len(batch)


def _iter_table_batches(
    transformer: Transformer,
    source: Source,
    batches: Sequence[pa.RecordBatch],
    run_tasks: _TaskRunner,
) -> Iterator[SectionBatch]:
    if not any(map(len, batches)):
        yield from (SectionBatch(batch, partial(_copy_results, {}, 0)) for batch in batches)
        return
    permutation = _sort_rows_by_section(source, batches, transformer.over)
    fields = source.schema.fields
    indices = [index for index in transformer.section_indices if transformer.names[index] in fields]
    transform_column = partial(_transform_column, transformer, source, batches, permutation)
    results = run_tasks(partial(transform_column, index) for index in indices)
    results_by_plan = dict(zip(indices, results, strict=True))
    row_offset = 0
    for batch in batches:
        yield SectionBatch(batch, partial(_copy_results, results_by_plan, row_offset))
        row_offset += len(batch)


def _sort_rows_by_section(
    source: Source, batches: Sequence[pa.RecordBatch], key_names: Sequence[str]
) -> RowPermutation:
    from streamscale.columnar.groups import GroupIndex  # slow to import

    keys = GroupIndex.create_empty(len(key_names))
    section_ids = []
    for batch in filter(len, batches):
        batch_keys, codes = encode_keys(source, batch, key_names)
        keys, id_by_code = keys.merge_groups(batch_keys)
        section_ids.append(id_by_code.astype(np.int32).take(codes))
    return sort_rows_by_group(np.concatenate(section_ids), 1 + len(keys))


def _transform_column(
    transformer: Transformer,
    source: Source,
    batches: Sequence[pa.RecordBatch],
    permutation: RowPermutation,
    plan_index: int,
) -> Floats:
    """Return the results of one plan for all rows of `batches`."""
    plan = transformer.plans[plan_index]
    arrays = (source.get_leaf_array(batch, plan.name) for batch in batches)
    values = mask_sentinels(np.concatenate(list(map(numbers.to_floats, arrays))), plan, source)
    permuted = numbers.allocate_array(len(values))
    scatter_rows(values[:, None], permutation.destinations, permuted[None])
    transformer.transform_sections(np.append(0, permutation.group_stops), plan_index, permuted)
    gather_rows(permuted[None], permutation.destinations, values[:, None])
    return values


def _copy_results(
    results_by_plan: dict[int, Floats], row_offset: int, plan_index: int, values: Floats
) -> None:
    if len(values):
        values[:] = results_by_plan[plan_index][row_offset : row_offset + len(values)]
