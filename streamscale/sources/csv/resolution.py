"""From the evidence of all text files to each column's format, or to the conflict that bars one."""

from collections.abc import Mapping

import pyarrow as pa
from pyarrow import types

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_option
from streamscale.model.text_schema import TextColumn
from streamscale.sources.csv.columns import ColumnFormat
from streamscale.sources.csv.conflicts import Conflict, format_type_option
from streamscale.sources.csv.context import TextContext, is_number_type
from streamscale.sources.csv.decimal_marks import MARK_DEPENDENT_FORMS, resolve_decimal_marks
from streamscale.sources.csv.evidence import ColumnEvidence
from streamscale.sources.csv.number_formats import (
    AMBIGUOUS_FORMS,
    DECIMAL_FORMS,
    GROUPED_FORMS,
    NUMBER_FORMS,
    OTHER_MARK,
    WORD_FORMS,
    Form,
)

_LONG_FORMS = (Form.LONG, Form.HUGE)
_TEXT = ColumnFormat(pa.string())


def resolve_formats(
    columns: Mapping[str, ColumnEvidence], context: TextContext
) -> dict[str, ColumnFormat | Conflict]:
    """Return the format of each of `columns`, or the conflict that prevents choosing one."""
    numeric = {
        name: evidence for name, evidence in columns.items() if _is_numeric(name, evidence, context)
    }
    marks = resolve_decimal_marks(numeric, context)
    formats = {}
    for name, evidence in columns.items():
        resolver = _ColumnResolver(name, evidence, context, context.get_expected_type(name))
        if name in numeric:
            formats[name] = resolver.resolve_numbers(marks.get(name))
        else:
            formats[name] = resolver.resolve_others()
    return formats


def create_text_column(
    name: str, evidence: ColumnEvidence, column_format: ColumnFormat, context: TextContext
) -> TextColumn:
    """Return what the scaler stores. An option overrides a stored format for one call only."""
    stored = context.get_stored_column(name)
    declared_type = context.get_declared_type(name)
    if stored.time_format and column_format.time_format:
        declared_type = stored.declared_type
    is_numeric = is_number_type(column_format.dtype)
    unit = None
    if is_numeric and evidence.values:
        unit = next(iter(evidence.values)).unit
    return TextColumn(
        declared_type=declared_type,
        decimal_mark=stored.decimal_mark or column_format.decimal_mark,
        unit=unit,
        is_zero_padded=Form.CODE in evidence.forms and evidence.forms <= NUMBER_FORMS,
        is_numeric_key=is_numeric and context.is_key(name),
    )


def _is_numeric(name: str, evidence: ColumnEvidence, context: TextContext) -> bool:
    expected_type = context.get_expected_type(name)
    if expected_type is None:
        if evidence.has_noncanonical_key:
            return False
        if evidence.is_row_names:
            return evidence.forms == {Form.INTEGER}
        return evidence.is_numeric(is_named=name in context.request.explicit_names)
    return is_number_type(expected_type) and bool(evidence.values)


@fast_dataclass
class _ColumnResolver:
    """Chooses the format of one column. Each `_find_*` method returns a conflict or None."""

    name: str
    evidence: ColumnEvidence
    context: TextContext
    expected_type: pa.DataType | None

    def resolve_others(self) -> ColumnFormat | Conflict:
        """Resolve a column that is empty, or holds something other than numbers."""
        evidence = self.evidence
        if self.expected_type is not None:
            return self._find_fractions_among_codes() or ColumnFormat(
                self.expected_type, None, self.context.get_time_format(self.name)
            )
        if evidence.values:
            return ColumnFormat(pa.bool_()) if evidence.forms == {Form.BOOLEAN} else _TEXT
        if self.context.is_key(self.name) and evidence.empty_count < evidence.row_count:
            return _TEXT  # NA may be Namibia
        return ColumnFormat(pa.null())

    def resolve_numbers(self, mark: str | None) -> ColumnFormat | Conflict:
        """Resolve a column of numbers with the decimal `mark`, which is None if unknown."""
        conflict = self._find_words() or self._find_other_units() or self._find_other_marks(mark)
        is_scaled = self.context.is_scaled(self.name)
        if self.expected_type is not None:
            if self._is_text_feature():
                return _TEXT
            outcome = conflict or self._resolve_with_expected_type(self.expected_type, mark)
            if isinstance(outcome, Conflict) and self.context.is_unused(self.name):
                return _TEXT
            return outcome

        outcome = conflict or self._infer_number_type(mark)
        if is_scaled:
            return outcome
        has_thousands = AMBIGUOUS_FORMS[OTHER_MARK[mark or "."]] in self.evidence.forms
        if isinstance(outcome, Conflict) or has_thousands or self.evidence.is_formatted:
            return _TEXT
        return outcome

    def _is_text_feature(self) -> bool:
        """Return whether a scaled column now holds only text. A drift check reports that."""
        context = self.context
        is_applied = context.is_scaled(self.name) and context.request.fit_options is None
        is_inferred = context.get_declared_type(self.name) is None
        return is_applied and is_inferred and self.evidence.forms.isdisjoint(NUMBER_FORMS)

    def _find_words(self) -> Conflict | None:
        if words := self.evidence.get_notations(*WORD_FORMS, Form.MARKED):
            return Conflict(words, "is no number, in a column of numbers", None)
        return None

    def _find_other_units(self) -> Conflict | None:
        unit = self.context.get_stored_unit(self.name)
        reference = "the training data"
        suggestion = "convert the column to that unit" if unit else "convert it to plain numbers"
        if unit is None:
            unit = self.evidence.values.most_common(1)[0][0].unit
            reference = "the others"
            suggestion = "correct it"
        elif self.context.get_stored_column(self.name).unit is None:
            suggestion += f", give {format_type_option(self.name, 'float64')} to ignore the unit"
        others = [notation for notation in self.evidence.values if notation.unit != unit]
        if not others:
            return None
        if unit:
            return Conflict(others, f"is not in {unit} like {reference}", suggestion)
        return Conflict(others, f"has a unit, unlike {reference}", suggestion)

    def _find_other_marks(self, mark: str | None) -> Conflict | None:
        if mark is None:
            if ambiguous := self.evidence.get_notations(*MARK_DEPENDENT_FORMS):
                options = " or ".join(format_option("decimal", choice) for choice in ".,")
                suggestion = f"give the decimal mark, as {options}"
                return Conflict(ambiguous, "may have a thousands separator", suggestion)
            return None
        other_mark = OTHER_MARK[mark]
        others = self.evidence.get_notations(DECIMAL_FORMS[other_mark], GROUPED_FORMS[other_mark])
        if not others:
            return None
        cause = f"lacks the decimal mark {mark!r}"
        if self.context.get_stored_decimal_mark(self.name):
            cause += " of the training data"
        if mark in self.evidence.proven_marks:
            return Conflict(others, cause, "write the whole column with one mark")
        option = format_option("decimal", other_mark)
        return Conflict(others, cause, f"correct it, give {option} if that is the mark throughout")

    def _find_fractions_among_codes(self) -> Conflict | None:
        """A fresh fit would scale a column of zero-padded integers once it holds a fraction."""
        is_inferred = self.context.get_declared_type(self.name) is None
        if (
            is_inferred
            and self.context.is_scaled(self.name)
            and self.evidence.forms <= NUMBER_FORMS
        ):
            forms = (*DECIMAL_FORMS.values(), *AMBIGUOUS_FORMS.values())
            if fractions := self.evidence.get_notations(*forms):
                suggestion = (
                    f"fit again on all files, give {format_type_option(self.name, 'string')}"
                )
                return Conflict(
                    fractions, "is a fraction, but the training data has codes", suggestion
                )
        return None

    def _count_fractions(self, mark: str | None) -> int:
        mark = mark or "."
        forms = (DECIMAL_FORMS[mark], AMBIGUOUS_FORMS[mark], Form.SCIENTIFIC)
        return self.evidence.count_values(*forms)

    def _infer_number_type(self, mark: str | None) -> ColumnFormat | Conflict:
        """Choose int64, float64 or text for a column that has no declared or stored type."""
        fraction_count = self._count_fractions(mark)
        long_count = self.evidence.count_values(*_LONG_FORMS)
        if not fraction_count and Form.HUGE not in self.evidence.forms:
            return ColumnFormat(pa.int64(), mark)
        if fraction_count > long_count:
            return ColumnFormat(pa.float64(), mark)
        are_identifiers = not fraction_count and 2 * long_count >= self.evidence.values.total()
        if are_identifiers and self.expected_type is None:
            return _TEXT
        return self._create_precision_conflict()

    def _resolve_with_expected_type(
        self, dtype: pa.DataType, mark: str | None
    ) -> ColumnFormat | Conflict:
        """Return the format for a column whose declared or stored type is `dtype`."""
        has_fractions = self._count_fractions(mark) > 0
        fits_int64 = not has_fractions and Form.HUGE not in self.evidence.forms
        needs_range_check = types.is_integer(dtype) and not (dtype == pa.int64() and fits_int64)
        exact_format = ColumnFormat(dtype, mark, None, has_fractions, needs_range_check)
        if self.context.get_declared_type(self.name):
            return exact_format
        if self.evidence.has_noncanonical_key:
            suggestion = (
                f"fit again with {format_type_option(self.name, 'string')}, "
                f"give {format_type_option(self.name, 'float64')} to compare keys as numbers"
            )
            return Conflict(None, "may be a code, but the training keys are numbers", suggestion)

        is_scaled = self.context.is_scaled(self.name)
        if types.is_floating(dtype):
            if not is_scaled and not has_fractions and self.evidence.count_values(*_LONG_FORMS):
                return self._create_precision_conflict()
            return exact_format
        if not has_fractions and (conflict := self._find_codes()):
            return conflict
        # A job that writes the column keeps its type, so that all outputs of a scaler agree.
        is_written = not is_scaled and self.context.request.required_names is None
        if is_written or (dtype == pa.uint64() and not has_fractions):
            return exact_format
        return self._infer_number_type(mark)

    def _find_codes(self) -> Conflict | None:
        """Find leading zeros that a fresh fit, or an unscaled column, would have to keep."""
        codes = self.evidence.get_notations(Form.CODE)
        if not codes or self.context.get_stored_column(self.name).is_zero_padded:
            return None
        options = self.context.request.fit_options
        if self.context.is_scaled(self.name) and (
            options is None or self.name in options.column_patterns
        ):
            return None
        suggestion = f"give {format_type_option(self.name, 'int64')} if it is a number"
        return Conflict(
            codes, "is written as a code, but the training data has integers", suggestion
        )

    def _create_precision_conflict(self) -> Conflict:
        long_numbers = self.evidence.get_notations(*_LONG_FORMS)
        return Conflict(long_numbers, "has more digits than a float can keep", "correct it")
