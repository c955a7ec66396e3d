"""Classifying a text value by its notation: the form of number that it is, and its unit."""

import re
from collections.abc import Collection
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

_MISSING_WORDS = r"""
    na n/a n.a. <na> nan -nan null none \n ? . .. - -- – —
    #n/a #div/0! #value! #ref! #name? #num! #null!
"""
MISSING_TEXTS = frozenset(["", *_MISSING_WORDS.split()])
CURRENCY_PATTERN = "[a-z]{0,2}[$€£¥₹]|usd|eur|gbp|chf"
DIGIT_GROUP_SEPARATORS = " '’\xa0\u202f"
"""The thousands separators that are never decimal marks."""

_UNIT = re.compile(
    rf"(?i)(?<![\w.,])({CURRENCY_PATTERN})\s*(?=[-−(]?\.?\d)"  # before the number
    rf"|(?<=\d)\s?({CURRENCY_PATTERN}|%)(?=\)?$)"  # after it
)
_ACCOUNTING_NEGATIVE = re.compile(r"^\((.+)\)$|^(.*[.,]\d+)-$")  # (1.50) or 1.50-
_DIGITS_TO_SHAPE = str.maketrans("2345678", "1111111")  # no pattern distinguishes these
_MAX_FORMATTED_LENGTH = 200
_EXPONENT = r"(?:e[-+]?\d+)?"


def _build_grouped_pattern(separators: str) -> str:
    """Return a pattern for digits grouped by one of `separators`, in threes or as in India."""
    return rf"[1-9]\d{{0,2}}(?:[{separators}]\d{{2,3}}){{0,3}}[{separators}]\d{{3}}"


_GROUPED = _build_grouped_pattern(DIGIT_GROUP_SEPARATORS)
_GROUPED_BEFORE_POINT = _build_grouped_pattern(DIGIT_GROUP_SEPARATORS + ",")
_GROUPED_BEFORE_COMMA = _build_grouped_pattern(DIGIT_GROUP_SEPARATORS + ".")


class Form(Enum):
    """The syntax of a value without its unit. It is that of the first pattern that matches."""

    MISSING = ""
    CODE = r"0\d+|\+\d{8,}"  # a postal code or a telephone number
    HUGE = r"[-+]?(?:\d{20,}|9\d{18})"  # near or beyond the limit of int64
    LONG = r"[-+]?\d{16,}"  # more digits than float64 preserves
    INTEGER = rf"[-+]?(?:\d+|{_GROUPED})"
    POINT_OR_THOUSANDS = r"[-+]?[1-9]\d{0,2}\.\d{3}"  # 1.234
    COMMA_OR_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"  # 1,234
    POINT_THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:\.\d{3}){2,4}"  # 1.234.567
    COMMA_THOUSANDS = rf"[-+]?{_build_grouped_pattern(',')}"  # 1,234,567
    POINT = rf"[-+]?(?:(?:\d+|{_GROUPED_BEFORE_POINT})\.\d*|\.\d+){_EXPONENT}"  # 1,234.5
    COMMA = rf"[-+]?(?:(?:\d+|{_GROUPED_BEFORE_COMMA}),\d*|,\d+){_EXPONENT}"  # 1.234,5
    SCIENTIFIC = r"[-+]?(?:\d+e[-+]?\d+|inf|infinity)"
    MARKED = r"""[<>'"] ?-?\d[\d.,]*"?|\d+-"""  # <5 or '12: numeric, but not convertible
    BOOLEAN = "true|false"
    LABEL = r"[a-z].*\d.*"  # C536379
    WORD = ".*"


WORD_FORMS = {Form.BOOLEAN, Form.LABEL, Form.WORD}
NUMBER_FORMS = set(Form) - WORD_FORMS - {Form.MISSING}
FRACTION_FORMS = {Form.POINT, Form.COMMA, Form.SCIENTIFIC}
OTHER_MARK = {".": ",", ",": "."}
# By decimal mark: the form that proves it, the form that may have it, and its grouped integers.
DECIMAL_FORMS = {".": Form.POINT, ",": Form.COMMA}
AMBIGUOUS_FORMS = {".": Form.POINT_OR_THOUSANDS, ",": Form.COMMA_OR_THOUSANDS}
GROUPED_FORMS = {".": Form.COMMA_THOUSANDS, ",": Form.POINT_THOUSANDS}
_PATTERNS = {form: re.compile(f"(?ais){form.value}") for form in Form}


class Notation(NamedTuple):
    form: Form
    unit: str = ""
    is_formatted: bool = False
    """Whether it has more than a sign, digits, a decimal mark and an exponent."""


def classify_value(value: str, missing_texts: Collection[str] = ()) -> Notation:
    """Return the notation of `value`. `missing_texts` extends `MISSING_TEXTS`."""
    value = value.strip()
    if value.lower() in MISSING_TEXTS or value in missing_texts:
        return Notation(Form.MISSING)
    return classify_shape(value.translate(_DIGITS_TO_SHAPE))


@lru_cache(4096)
def classify_shape(shape: str) -> Notation:
    """Return the notation of a shape: a stripped value with most digits replaced by 1.

    A column has few distinct shapes, so their results are cached.
    """
    if len(shape) > _MAX_FORMATTED_LENGTH:  # searching a long text for a unit is slow
        return Notation(_match_form(shape))
    unit_match = _UNIT.search(shape)
    number = _UNIT.sub("", shape, 1).replace("−", "-")
    number = _ACCOUNTING_NEGATIVE.sub(r"-\1\2", number)
    form = _match_form(number)
    if form not in NUMBER_FORMS:
        return Notation(form)
    has_digit_groups = bool(re.search(f"[{DIGIT_GROUP_SEPARATORS}]|[.,].*[.,]", number))
    unit = unit_match[0].strip().upper() if unit_match else ""
    return Notation(form, unit, is_formatted=number != shape or has_digit_groups)


def _match_form(text: str) -> Form:
    return next(form for form, pattern in _PATTERNS.items() if pattern.fullmatch(text))


def get_form(value: str, missing_texts: Collection[str] = ()) -> Form:
    return classify_value(value, missing_texts).form


def is_number(value: str) -> bool:
    return get_form(value) in NUMBER_FORMS
