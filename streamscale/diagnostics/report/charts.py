"""A histogram as inline SVG. All bars are one path, so that thousands of charts render quickly."""

import math

from streamscale.diagnostics.formatting import compute_digit_count, format_number, format_percent
from streamscale.diagnostics.report.histograms import Histogram
from streamscale.diagnostics.report.markup import Html, render_tag

_WIDTH = 200
_HEIGHT = 40
_MARGIN_WIDTH = 8  # each margin holds the bar of the values outside the range on that side
_OUTSIDE_BAR_WIDTH = 5
_MIN_BAR_HEIGHT = 2  # so that a single outlier is visible


def render_chart(histogram: Histogram) -> list[Html]:
    """Return the SVG element and its axis labels."""
    if not histogram.total_count:
        return [render_tag("small", "no values")]
    counts = histogram.counts.tolist()
    max_count = max(*counts, histogram.below_count, histogram.above_count)

    def format_bar(left: float, width: float, count: int) -> str:
        if not count:
            return ""
        height = max(math.ceil(count / max_count * _HEIGHT), _MIN_BAR_HEIGHT)
        return f"M{left:.4g} {_HEIGHT}v-{height}h{width:.3g}v{height}"

    bin_width = (_WIDTH - 2 * _MARGIN_WIDTH) / len(counts)
    bar_width = bin_width * (0.85 if len(counts) > 1 else 0.1)
    inside_path = "".join(
        format_bar(_MARGIN_WIDTH + (index + 0.5) * bin_width - bar_width / 2, bar_width, count)
        for index, count in enumerate(counts)
    )
    paths = [render_tag("path", d=inside_path)]

    outside_label = None
    outside_count = histogram.below_count + histogram.above_count
    if outside_count:
        right_bar_left = _WIDTH - _OUTSIDE_BAR_WIDTH
        outside_path = format_bar(0, _OUTSIDE_BAR_WIDTH, histogram.below_count)
        outside_path += format_bar(right_bar_left, _OUTSIDE_BAR_WIDTH, histogram.above_count)
        paths.append(render_tag("path", d=outside_path, class_="outside"))
        percent = format_percent(outside_count / histogram.total_count)
        outside_label = render_tag("span", f"{percent} outside", class_="outside")

    digits = compute_digit_count(histogram.low, histogram.high)
    low_text = format_number(histogram.low, digits)
    high_text = format_number(histogram.high, digits)
    svg = render_tag(
        "svg",
        paths,
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"Histogram from {low_text} to {high_text}",
    )
    labels = (render_tag("span", low_text), outside_label, render_tag("span", high_text))
    return [svg, render_tag("div", labels, class_="axis")]
