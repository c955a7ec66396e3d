"""Dates, timestamps and times that are written as text."""

import re
from datetime import date, time
from fractions import Fraction
from typing import NamedTuple

from streamscale.columnar.predicate.operands import Literal
from streamscale.errors import OptionError

SECONDS_PER_DAY = 86_400
# Arrow's RE2 reads this pattern too. Digits beyond microseconds have a group of their own.
ISO_TIMESTAMP_PATTERN = (
    r"^(?P<local>\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?)(?P<nanoseconds>\d*?)"
    r" ?(?P<offset>Z|UTC|[-+]\d\d(?::?\d\d)?)?$"
)
_TIME_PATTERN = r"(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))?"
_EPOCH = date(1970, 1, 1)


class Timestamp(NamedTuple):
    local_seconds: Fraction
    """Since 1970-01-01 00:00, on the clock in which it is written."""
    offset_seconds: int | None
    """Its UTC offset, or None if it states none."""

    @property
    def seconds(self) -> Fraction:
        """In UTC if it states an offset, and otherwise `local_seconds`."""
        return self.local_seconds - (self.offset_seconds or 0)


def is_iso_timestamp(text: str) -> bool:
    return re.match(ISO_TIMESTAMP_PATTERN, text) is not None


def parse_timestamp(literal: Literal) -> Timestamp:
    error = OptionError(
        f"where compares a date or timestamp with {literal.sql}, which is no valid ISO date; "
        "write it as '2020-03-01', '2020-03-01 12:30:00' or '2020-03-01 12:30:00+01:00'"
    )
    match = re.match(ISO_TIMESTAMP_PATTERN, literal.value)
    if not match:
        raise error
    local_text = match["local"] + match["nanoseconds"]
    try:
        day = date.fromisoformat(local_text[:10])
        seconds = Fraction((day - _EPOCH).days * SECONDS_PER_DAY)
        if len(local_text) > 10:
            seconds += _count_seconds(local_text[11:])
    except ValueError:
        raise error from None
    return Timestamp(seconds, parse_offset(match["offset"]))


def parse_time(literal: Literal) -> Fraction:
    """Return the seconds since midnight."""
    try:
        return _count_seconds(literal.value)
    except ValueError:
        raise OptionError(
            f"where compares a time of day with {literal.sql}; write it as '12:30:00'"
        ) from None


def parse_offset(text: str | None) -> int | None:
    """Return the seconds of a UTC offset such as `Z`, `+01` or `-03:30`, or None for no text."""
    if not text:
        return None
    if text in ("Z", "UTC"):
        return 0
    digits = text[1:].replace(":", "").ljust(4, "0")
    seconds = int(digits[:2]) * 3600 + int(digits[2:]) * 60
    return -seconds if text.startswith("-") else seconds


def make_offset_error(sql: str, literal: Literal) -> OptionError:
    return OptionError(
        f"where compares {sql}, which has no time zone, with {literal.sql}, which has a UTC "
        f"offset; write the time on the clock of {sql}, without the offset"
    )


def _count_seconds(text: str) -> Fraction:
    match = re.fullmatch(_TIME_PATTERN, text)
    if not match:
        raise ValueError(text)
    seconds = Fraction(match[3] or 0)
    clock = time(int(match[1]), int(match[2]), int(seconds))
    return clock.hour * 3600 + clock.minute * 60 + seconds
