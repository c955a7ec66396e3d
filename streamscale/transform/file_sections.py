"""Transforming ranges of the rows of files, when a cross-section may extend beyond a range."""

import threading
from collections.abc import Iterator
from dataclasses import field

import numpy as np

from streamscale.columnar import numbers
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.array_types import Floats
from streamscale.model.plan import Plan
from streamscale.sources.section_layout import SectionLayout
from streamscale.sources.source import Source
from streamscale.transform.transformer import Transformer


@fast_dataclass(frozen=False, eq=False)
class _SplitSection:
    """One column of a cross-section whose rows several ranges share."""

    remaining_row_count: int
    """The number of results that have yet to be requested."""
    results: Floats | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class FileSections:
    """Transforms the columns with `over` in `rows` of `layout`, in any ranges, on any threads.

    The first range to reach a cross-section that it does not hold completely reads the other
    values from their files. The results are kept until the other ranges have taken theirs.
    """

    def __init__(self, transformer: Transformer, layout: SectionLayout, rows: range) -> None:
        self._transformer = transformer
        self._layout = layout
        self._rows = rows
        self._split_sections: dict[tuple[int, int], _SplitSection] = {}
        """By plan index and first row."""

    def transform_values(self, row_offset: int, plan_index: int, values: Floats) -> None:
        """Transform `values` in place. They are masked, and start `row_offset` rows into `rows`."""
        if not len(values):
            return
        first_row = self._rows.start + row_offset
        rows = range(first_row, first_row + len(values))
        bounds = self._layout.get_section_bounds(rows)
        edge_sections = {range(bounds[0], bounds[1]), range(bounds[-2], bounds[-1])}
        for section in edge_sections:
            own_rows = _intersect_ranges(section, rows)
            if own_rows != section:
                own_values = values[own_rows.start - first_row : own_rows.stop - first_row]
                self._transform_split_section(plan_index, section, own_rows, own_values)
        inner_bounds = bounds[(bounds >= rows.start) & (bounds <= rows.stop)]
        if len(inner_bounds) > 1:
            self._transformer.transform_sections(inner_bounds - first_row, plan_index, values)

    def _transform_split_section(
        self, plan_index: int, section: range, own_rows: range, own_values: Floats
    ) -> None:
        """Transform `own_values` in place, which are those of `own_rows` within `section`."""
        key = (plan_index, section.start)
        requested_row_count = len(_intersect_ranges(section, self._rows))
        entry = self._split_sections.setdefault(key, _SplitSection(requested_row_count))
        with entry.lock:
            if entry.results is None:
                plan = self._transformer.plans[plan_index]
                values = np.concatenate(
                    [
                        *self._iter_values(plan, range(section.start, own_rows.start)),
                        own_values,
                        *self._iter_values(plan, range(own_rows.stop, section.stop)),
                    ]
                )
                self._transformer.transform_sections(np.array([0, len(values)]), plan_index, values)
                entry.results = values
            own_values[:] = entry.results[own_rows.start - section.start :][: len(own_rows)]
            entry.remaining_row_count -= len(own_rows)
            if not entry.remaining_row_count:
                del self._split_sections[key]

    def _iter_values(self, plan: Plan, rows: range) -> Iterator[Floats]:
        """Yield the masked values of the column of `plan` in `rows`, from each file in turn."""
        if not rows:
            return
        for source in self._layout.find_sources(rows):
            source_rows = self._layout.get_rows([source])
            overlap = _intersect_ranges(rows, source_rows)
            if plan.name not in source.schema.fields:
                yield np.full(len(overlap), np.nan)
            elif overlap:
                start = overlap.start - source_rows.start
                for array in source.iter_leaf_arrays(plan.name, range(start, start + len(overlap))):
                    yield mask_sentinels(numbers.to_floats(array), plan, source)


def mask_sentinels(values: Floats, plan: Plan, source: Source) -> Floats:
    """Replace the sentinels of `plan` with NaN in `values`, which `source` stores. Return them."""
    if plan.sentinels:
        stored_dtype = str(source.schema.fields[plan.name].type_name)
        values[np.isin(values, plan.list_stored_sentinels(stored_dtype))] = np.nan
    return values


def _intersect_ranges(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
