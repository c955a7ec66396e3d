"""The report's HTML page. It is complete without its script, which only filters the columns."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.resources import files

import numpy as np

from streamscale.accumulators.moments import count_all_values
from streamscale.diagnostics.profiles import STATISTIC_TITLES, ColumnProfile
from streamscale.diagnostics.report.charts import render_chart
from streamscale.diagnostics.report.histograms import ReportHistograms
from streamscale.diagnostics.report.markup import Content, Html, render_tag
from streamscale.diagnostics.report.notebook import describe_model
from streamscale.diagnostics.warnings import ColumnWarning, find_all_warnings
from streamscale.messages import format_count, format_names
from streamscale.model.model import Column, Model
from streamscale.model.steps import Scope
from streamscale.version import __version__

_MAX_LISTED_GROUPS = 20
_CHART_TITLES = ("before", "after")


def render_page(model: Model, histograms: ReportHistograms) -> str:
    """Return a self-contained HTML document."""
    style = _read_resource("page.css")
    script = _read_resource("page.js")
    policy = (
        f"default-src 'none'; style-src {_format_csp_hash(style)}; "
        f"script-src {_format_csp_hash(script)}"
    )
    head = render_tag(
        "head",
        render_tag("meta", charset="utf-8"),
        render_tag("meta", http_equiv="Content-Security-Policy", content=policy),
        render_tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        render_tag("title", f"Scaler {model.identity}"),
        render_tag("style", style),
    )
    body = render_tag(
        "body",
        render_tag("h1", f"Scaler of {describe_model(model)}"),
        render_tag("p", _describe_statistics(model)),
        (render_tag("p", paragraph) for paragraph in _describe_histograms(model, histograms)),
        _render_columns(model, histograms),
        _render_groups(model),
        _render_text_table(
            "Skipped columns", ("column", "reason"), list(model.skipped_columns.items())
        ),
        render_tag("footer", f"Scaler {model.identity} · streamscale {__version__}"),
        render_tag("script", script),
    )
    return f"<!doctype html>\n{render_tag('html', head, body, lang='en')}\n"


def _read_resource(file_name: str) -> Html:
    return Html(files(__package__).joinpath(file_name).read_text("utf-8"))


def _format_csp_hash(code: str) -> str:
    """Return the Content-Security-Policy source that allows the inline style or script `code`."""
    digest = hashlib.sha256(code.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def _describe_statistics(model: Model) -> Content:
    options = model.options
    parts: list[Content] = ["Statistics are those of the training data"]
    if options.where is not None:
        parts += [", where ", render_tag("code", str(options.where))]
    if options.weights:
        parts += [", weighted by ", render_tag("code", options.weights)]
    if model.groups:
        parts.append(", over all groups; each group is scaled by its own")
    return [*parts, "."]


def _describe_histograms(model: Model, histograms: ReportHistograms) -> Iterator[Content]:
    """Yield the paragraphs that state what data the histograms show."""
    if histograms.source_row_count is None:
        if histograms.by_column:
            text = (
                "Histograms are estimated from a coarse sketch of the training data. For exact ones"
            )
        else:
            text = "This scaler holds no sketch to draw histograms from. To see some"
        yield (
            f"{text}, give data as well: ",
            render_tag("code", "streamscale report SCALER SOURCE -o FILE.html"),
            " or ",
            render_tag("code", "scaler.report(output, source)"),
            ".",
        )
        return

    yield (
        f"Histograms show {format_count(histograms.source_row_count, 'row')} of the source. They "
        "span the training range, and values beyond it are the ",
        render_tag("span", "orange", class_="outside"),
        " bars at the ends.",
    )
    absent_keys = [key for key in model.options.by if key in histograms.unreadable_reasons]
    if absent_keys:
        yield (
            f"The source lacks {format_names(absent_keys)}, so it is shown scaled by all rows' "
            "statistics."
        )
    if histograms.unseen_group_count:
        text = (
            f"The source has {format_count(histograms.unseen_group_count, 'group')} that training "
            "lacked, shown scaled by all rows' statistics."
        )
        if model.options.on_unseen == "error":
            text += " A transform would stop there."
        yield text


def _render_columns(model: Model, histograms: ReportHistograms) -> Content:
    """Return the filter controls, and the table with a `tbody` for each column."""
    has_charts = bool(histograms.by_column) or histograms.source_row_count is not None
    bodies = []
    warning_counts: Counter[str] = Counter()
    for column in model.columns:
        sketch = histograms.source_sketches.get(column.name, column.sketch)
        profile = ColumnProfile.from_column(replace(column, sketch=sketch), model.options.ddof)
        warnings = find_all_warnings(profile, model.options)
        warning_counts.update(warning.category for warning in warnings)
        chart_cells = _render_chart_cells(column, histograms) if has_charts else []
        bodies.append(_render_column(profile, warnings, chart_cells))

    chart_titles = _CHART_TITLES if has_charts else ()
    header = render_tag(
        "tr",
        render_tag("th", "column", class_="name"),
        (render_tag("th", title, class_="chart") for title in chart_titles),
        (render_tag("th", title) for title in STATISTIC_TITLES),
    )
    table = render_tag("table", render_tag("thead", header), bodies, id="columns")
    return _render_controls(warning_counts), table


def _render_controls(warning_counts: Counter[str]) -> Html:
    """Return the search box, and a filter button for each category of warning."""
    buttons = []
    for category, count in warning_counts.most_common():
        label = (f"{category} ", render_tag("b", f"{count:,}"))
        buttons.append(render_tag("button", label, data_kind=category, aria_pressed="false"))
    return render_tag(
        "nav",
        render_tag("input", type="search", placeholder="Find a column", aria_label="Find a column"),
        buttons or render_tag("span", "No findings"),
        render_tag("output"),
    )


def _render_chart_cells(column: Column, histograms: ReportHistograms) -> list[Html]:
    column_name = column.name
    if column_name not in histograms.by_column:
        reason = histograms.unreadable_reasons.get(column_name, "absent")
        note = render_tag("small", f"{reason} in the source")
        return [render_tag("td", note, colspan=len(_CHART_TITLES), class_="text")]
    chart_before, *charts_after = map(render_chart, histograms.by_column[column_name])
    reason = "depends on over=" if column.plan.scope is Scope.SECTION else "needs a source"
    return [
        render_tag("td", chart_before),
        render_tag("td", charts_after or render_tag("small", reason), class_="after"),
    ]


def _render_column(
    profile: ColumnProfile, warnings: Sequence[ColumnWarning], chart_cells: Sequence[Html]
) -> Html:
    """Return a `tbody` with a row of statistics, followed by a row for each warning."""
    column = profile.column
    details = (f"{column.method} · {profile.describe_type()}", profile.format_formula())
    name_cell = render_tag(
        "th",
        render_tag("span", column.name),
        (render_tag("small", text) for text in details if text),
        scope="row",
    )
    statistic_cells = (render_tag("td", text) for text in profile.format_statistics())
    cell_count = 1 + len(STATISTIC_TITLES)
    if chart_cells:
        cell_count += len(_CHART_TITLES)
    return render_tag(
        "tbody",
        render_tag("tr", name_cell, chart_cells, statistic_cells),
        (_render_warning_row(warning, cell_count) for warning in warnings),
    )


def _render_warning_row(warning: ColumnWarning, cell_count: int) -> Html:
    content = [render_tag("mark", warning.category), f" {warning.text}"]
    if warning.suggestion:
        content += [" Try ", render_tag("code", warning.suggestion)]
    cell = render_tag("td", content, colspan=cell_count, class_="text")
    return render_tag("tr", cell, data_kind=warning.category)


def _render_groups(model: Model) -> Content:
    """Return a table of the largest groups."""
    if not model.groups:
        return None
    row_counts = count_all_values(model.columns[0].moments[1:, 0])
    rows = [
        (model.groups.describe_group(int(index), model.options.by), f"{row_counts[index]:,.0f}")
        for index in np.argsort(-row_counts, kind="stable")[:_MAX_LISTED_GROUPS]
    ]
    title = "Groups"
    if len(rows) < len(row_counts):
        smallest_size = format_count(int(row_counts.min()), "row")
        title = f"The {len(rows)} largest groups; the smallest has {smallest_size}"
    return _render_text_table(title, ("group", "training rows"), rows)


def _render_text_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> Content:
    """Return a heading and a table, or nothing if `rows` is empty."""
    if not rows:
        return None
    header_row = render_tag("tr", (render_tag("th", text) for text in header))
    body_rows = (render_tag("tr", (render_tag("td", text) for text in row)) for row in rows)
    table = render_tag(
        "table", render_tag("thead", header_row), render_tag("tbody", body_rows), class_="listing"
    )
    return render_tag("h2", title), table
