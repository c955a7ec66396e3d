"""The decimal mark of each numeric column of a dataset."""

from collections.abc import Mapping

from pyarrow import types

from streamscale.sources.csv.context import TextContext
from streamscale.sources.csv.evidence import ColumnEvidence
from streamscale.sources.csv.number_formats import (
    AMBIGUOUS_FORMS,
    DECIMAL_FORMS,
    GROUPED_FORMS,
    Form,
)

MARK_DEPENDENT_FORMS = (*AMBIGUOUS_FORMS.values(), *GROUPED_FORMS.values())
_DECIMAL_POINT_CURRENCIES = {"$", "US$", "£", "¥", "₹", "USD", "GBP"}


def resolve_decimal_marks(
    columns: Mapping[str, ColumnEvidence], context: TextContext
) -> dict[str, str]:
    """Return the marks of the columns that need one, except where the evidence is insufficient."""
    stored_marks = {
        name: mark
        for name in context.stored_text.columns
        if (mark := context.get_stored_decimal_mark(name))
    }
    marks = dict(stored_marks)
    for name, evidence in columns.items():
        if name not in marks and (mark := _get_column_mark(evidence, context)):
            marks[name] = mark
    if "," not in marks.values():
        for name in columns.keys() - marks.keys():
            if _has_grouped_currency(columns[name]):
                marks[name] = "."

    # An unscaled column may hold times or versions such as 8.30, which prove nothing about others.
    sibling_marks = {mark for name, mark in marks.items() if context.is_scaled(name)}
    undecided = {
        name: evidence
        for name, evidence in columns.items()
        if name not in marks and evidence.get_notations(*MARK_DEPENDENT_FORMS)
    }
    may_use_commas = "," in marks.values()
    may_use_commas |= any(Form.COMMA_OR_THOUSANDS in column.forms for column in undecided.values())
    for name, evidence in undecided.items():
        follows_siblings = sibling_marks == {"."} and not _can_have_decimal_commas(evidence)
        takes_default = not may_use_commas and _should_default_to_point(name, evidence, context)
        if sibling_marks == {","}:
            marks[name] = ","
        elif follows_siblings or takes_default:
            marks[name] = "."
    return marks


def _get_column_mark(evidence: ColumnEvidence, context: TextContext) -> str | None:
    """Return the mark that the column's values prove, or else the default if it needs a mark."""
    if proven_marks := evidence.proven_marks:
        return max(sorted(proven_marks), key=lambda m: evidence.count_values(DECIMAL_FORMS[m]))
    if evidence.get_notations(*MARK_DEPENDENT_FORMS):
        return context.default_decimal_mark
    return None


def _has_grouped_currency(evidence: ColumnEvidence) -> bool:
    """Return whether the column has amounts such as `$67,349`."""
    units = {notation.unit for notation in evidence.get_notations(Form.COMMA_OR_THOUSANDS)}
    return bool(units & _DECIMAL_POINT_CURRENCIES) and not _can_have_decimal_commas(evidence)


def _can_have_decimal_commas(evidence: ColumnEvidence) -> bool:
    """Semicolons separate fields in the locales whose decimal mark is a comma."""
    return ";" in evidence.ambiguous_separators and Form.COMMA_OR_THOUSANDS in evidence.forms


def _should_default_to_point(name: str, evidence: ColumnEvidence, context: TextContext) -> bool:
    """Return whether `1.234` is a fraction in this column, in the absence of other evidence."""
    if ";" in evidence.ambiguous_separators or Form.POINT_THOUSANDS in evidence.forms:
        return False
    dtype = context.get_expected_type(name)
    expects_integers = dtype is not None and types.is_integer(dtype)
    return not expects_integers or evidence.ambiguous_separators == {","}
