"""A scaler as HTML: a standalone page, or a table for a notebook."""

from typing import Any

from streamscale.diagnostics.report.notebook import render_notebook_table
from streamscale.errors import OptionError
from streamscale.messages import format_option
from streamscale.model.model import Model
from streamscale.options.fields import parse_options, pop_options
from streamscale.options.read import ReadOptions
from streamscale.options.write import WriteOptions
from streamscale.storage.location import Location, PathLike

__all__ = ["render_notebook_table", "write_report"]


def write_report(
    model: Model,
    output: PathLike,
    source: Any = None,
    *,
    where: Any = None,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Write the HTML page to `output`. `Scaler.report` documents the arguments."""
    # The notebook table must not import the readers and kernels.
    from streamscale.diagnostics.comparison_data import open_comparison_data
    from streamscale.diagnostics.report.histograms import (
        compute_source_histograms,
        estimate_training_histograms,
    )
    from streamscale.diagnostics.report.page import render_page
    from streamscale.output.transaction import OutputTransaction, publish_file
    from streamscale.output.validation import validate_no_overlap

    (read_options,) = parse_options(options, ReadOptions)
    overwrite = pop_options(WriteOptions, {"overwrite": overwrite}).overwrite
    location = Location.parse(output).resolve_links()
    if source is not None:
        with open_comparison_data(model, source, read_options, where=where) as data:
            validate_no_overlap(data.dataset, location)
            OutputTransaction(location, overwrite).validate_destination()
            histograms = compute_source_histograms(data)
    elif where is not None:
        raise OptionError(
            f"{format_option('where')} selects the rows of the histograms, so it requires a source"
        )
    else:
        histograms = estimate_training_histograms(model)
    publish_file(location, render_page(model, histograms).encode(), overwrite=overwrite)
