"""Numbers as text, for warnings and the report."""

import math

_DEFAULT_DIGITS = 4
_MAX_DIGITS = 15


def format_number(value: float, digits: int = _DEFAULT_DIGITS) -> str:
    """Format `value` with `digits` significant digits and a Unicode minus. NaN gives ""."""
    if math.isnan(value):
        return ""
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    if 10 ** (digits - 1) <= abs(value) < 1e10:
        text = f"{value:,.0f}"
    else:
        text = f"{value + 0.0:.{digits}g}"  # adding 0 turns −0 into 0
    return text.replace("-", "−")


def compute_digit_count(low: float, high: float) -> int:
    """Return enough significant digits to distinguish values from `low` to `high`."""
    if not 0 < high - low < math.inf:
        return _DEFAULT_DIGITS
    common_digits = int(math.log10(max(-low, high) / (high - low)))
    return min(_DEFAULT_DIGITS + max(common_digits, 0), _MAX_DIGITS)


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage. Only 0 gives 0%, and only 1 gives 100%."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    if 0.999 < fraction < 1:
        return ">99.9%"
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"
