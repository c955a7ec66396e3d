"""The table that a notebook displays for a scaler."""

from streamscale.diagnostics.profiles import STATISTIC_TITLES, ColumnProfile
from streamscale.diagnostics.report.markup import Html, render_tag
from streamscale.messages import describe_origin, format_count, format_names
from streamscale.model.model import Model
from streamscale.model.plan import SCALAR

_MAX_TABLE_ROWS = 30
_ALIGN_LEFT = "text-align:left"


def render_notebook_table(model: Model) -> str:
    """Return HTML with the statistics of the first columns, as a plain `str`."""
    title = (render_tag("strong", "Scaler"), f" of {describe_model(model)}")
    if not model.row_count:  # an imported scaler has no statistics
        methods = format_names(dict.fromkeys(column.method for column in model.columns))
        return str.__str__(render_tag("p", title, f": {methods}"))

    header = render_tag(
        "tr",
        (render_tag("th", text, style=_ALIGN_LEFT) for text in ("column", "method")),
        (render_tag("th", text) for text in STATISTIC_TITLES),
    )
    rows = [
        _render_row(ColumnProfile.from_column(column, model.options.ddof))
        for column in model.columns[:_MAX_TABLE_ROWS]
    ]
    notes = []
    omitted_count = len(model.columns) - len(rows)
    if omitted_count:
        notes.append(f"and {format_count(omitted_count, 'more column')}; see .stats")
    if model.skipped_columns:
        notes.append(f"Skipped columns: {format_names(model.skipped_columns)}")
    html = render_tag(
        "div",
        render_tag("p", title),
        render_tag("table", render_tag("thead", header), render_tag("tbody", rows)),
        (render_tag("p", note) for note in notes),
        class_="tex2jax_ignore mathjax_ignore",  # or MathJax would typeset a name with dollar signs
    )
    return str.__str__(html)


def describe_model(model: Model) -> str:
    """Return a headline with the numbers of columns, training rows and groups."""
    text = f"{format_count(len(model.columns), 'column')}, {describe_origin(model.row_count)}"
    if model.groups:
        group_text = format_count(len(model.groups), "group")
        text += f" in {group_text} by {format_names(model.options.by)}"
    return text


def _render_row(profile: ColumnProfile) -> Html:
    column = profile.column
    method_text = column.method
    if column.plan.shape != SCALAR:
        method_text += f" ({profile.describe_type()})"
    formula = profile.format_formula()
    if formula:
        method_text += f": {formula}"
    return render_tag(
        "tr",
        render_tag("th", column.name, scope="row", style=_ALIGN_LEFT),
        render_tag("td", method_text, style=_ALIGN_LEFT),
        (render_tag("td", text) for text in profile.format_statistics()),
    )
