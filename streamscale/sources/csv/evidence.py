"""Counts of the notations in a column, for one block, one file or all files of a dataset."""

from collections import Counter
from collections.abc import Collection
from dataclasses import field
from functools import lru_cache

import pyarrow as pa

from streamscale.columnar.compact import count_nulls
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.sources.csv.number_formats import (
    AMBIGUOUS_FORMS,
    DECIMAL_FORMS,
    FRACTION_FORMS,
    NUMBER_FORMS,
    Form,
    Notation,
)


@fast_dataclass(frozen=False)
class NotationCounts:
    """The number of values of a column that have each notation."""

    empty_count: int = 0
    values: Counter[Notation] = field(default_factory=Counter)
    distinct_values: Counter[Notation] = field(default_factory=Counter)
    """A value counts once in each block that holds it."""
    has_noncanonical_key: bool = False
    """Whether a group key is a number with redundant characters, such as `3.10`."""

    @staticmethod
    def from_form(form: Form, column: pa.Array) -> NotationCounts:
        """Count every non-null value of `column` as `form`. The result must not be modified."""
        null_count = count_nulls(column)
        return _create_uniform_counts(form, len(column) - null_count, null_count)

    def add_counts(self, other: NotationCounts) -> None:
        self.empty_count += other.empty_count
        self.values.update(other.values)
        self.distinct_values.update(other.distinct_values)
        self.has_noncanonical_key |= other.has_noncanonical_key

    @property
    def forms(self) -> set[Form]:
        return {notation.form for notation in self.values}

    @property
    def is_formatted(self) -> bool:
        return any(notation.is_formatted for notation in self.values)

    @property
    def has_possible_fractions(self) -> bool:
        return not self.forms.isdisjoint([*FRACTION_FORMS, *AMBIGUOUS_FORMS.values()])

    @property
    def needs_exact_counts(self) -> bool:
        """Whether the type depends on the proportion of integers that a float cannot hold."""
        forms = self.forms
        return Form.HUGE in forms or (Form.LONG in forms and self.has_possible_fractions)

    @property
    def proven_marks(self) -> set[str]:
        """The decimal marks of the values that have only one read_options."""
        forms = self.forms
        marks = {mark for mark, form in DECIMAL_FORMS.items() if form in forms}
        if Form.COMMA_THOUSANDS in forms:  # its counterpart 1.2.3 may be an address or a version
            marks.add(".")
        return marks

    def is_numeric(self, *, is_named: bool) -> bool:
        """Return whether most values, or most of the distinct values, are numbers."""
        if is_named:
            return bool(self.forms & NUMBER_FORMS)
        label_count = _count_forms(self.distinct_values, [Form.LABEL])
        has_labels = label_count > max(2, self.values.total() // 100)
        if (has_labels or Form.CODE in self.forms) and not self.has_possible_fractions:
            return False  # integers among 01001s, or among many like C536379, are identifiers too
        counters = (self.values, self.distinct_values)
        return any(
            2 * _count_forms(counter, NUMBER_FORMS) >= counter.total() > 0 for counter in counters
        )

    def count_values(self, *forms: Form) -> int:
        return _count_forms(self.values, forms)

    def get_notations(self, *forms: Form) -> list[Notation]:
        return [notation for notation in self.values if notation.form in forms]


@fast_dataclass(frozen=False)
class ColumnEvidence(NotationCounts):
    """The counts of a column in all files, and in which file to look for an example."""

    row_count: int = 0
    is_row_names: bool = False
    ambiguous_separators: set[str | None] = field(default_factory=set)
    """Those of the files that hold a value such as `1.234`; None for a file of one column."""
    first_files: dict[Notation, int] = field(default_factory=dict)
    noncanonical_key_file: int = 0

    def add_file(
        self, counts: NotationCounts, file_index: int, row_count: int, separator: str | None
    ) -> None:
        """Add the `counts` of the file at `file_index`. `separator` is None for one column."""
        if counts.has_noncanonical_key and not self.has_noncanonical_key:
            self.noncanonical_key_file = file_index
        self.add_counts(counts)
        self.row_count += row_count
        for notation in counts.values:
            self.first_files.setdefault(notation, file_index)
            if notation.form in AMBIGUOUS_FORMS.values():
                self.ambiguous_separators.add(separator)


@lru_cache(64)  # most columns of a wide block have equal counts
def _create_uniform_counts(form: Form, value_count: int, null_count: int) -> NotationCounts:
    counts = +Counter({Notation(form): value_count})
    return NotationCounts(null_count, counts, counts)


def _count_forms(counter: Counter[Notation], forms: Collection[Form]) -> int:
    return sum(count for notation, count in counter.items() if notation.form in forms)
