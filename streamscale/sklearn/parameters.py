"""The interpretation of a StreamScaler's parameters, as `get_params` returns them.

scikit-learn reads tags and looks for `partial_fit` before `fit` has validated the parameters.
"""

from collections.abc import Mapping
from typing import Any

from streamscale.errors import OptionError
from streamscale.options.fields import ALL_COLUMNS, pop_options
from streamscale.options.fit import SHORTHAND_OPTIONS, FitOptions
from streamscale.options.pipeline import Pipeline, find_multipass_reason, parse_pipeline


def build_fit_arguments(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `streamscale.fit` that correspond to `parameters`."""
    arguments = dict(parameters)
    del arguments["scaler"], arguments["copy"]
    standard_settings = {
        "center": bool(arguments.pop("with_mean")),
        "scale": bool(arguments.pop("with_std")),
    }
    if arguments["columns"] is None:
        arguments["columns"] = ALL_COLUMNS  # includes binary columns and identifiers
    if arguments["method"] is not None:
        _validate_no_over(arguments["method"])
        # Ignoring these lets a parameter search vary the method alone.
        arguments |= dict.fromkeys(_list_unused_shorthands(arguments["method"]))
    if not all(standard_settings.values()):
        methods = _get_method_by_pattern(pop_options(FitOptions, dict(arguments)))
        arguments["method"] = {
            pattern: _apply_standard_settings(method, standard_settings)
            for pattern, method in methods.items()
        }
    return arguments


def is_mergeable(parameters: Mapping[str, Any]) -> bool:
    """Return whether every method needs only one pass, so that `partial_fit` is possible."""
    pipelines = _list_pipelines(parameters)
    return not any(find_multipass_reason(pipeline, weighted=False) for pipeline in pipelines)


def is_zero_preserving(parameters: Mapping[str, Any]) -> bool:
    """Return whether every method maps zero to zero, for any training data."""
    pipelines = _list_pipelines(parameters)
    return all(operation.preserves_zero for pipeline in pipelines for operation in pipeline)


def _list_pipelines(parameters: Mapping[str, Any]) -> list[Pipeline]:
    """Return the pipeline of each method, or none for invalid parameters, which `fit` reports."""
    try:
        options = pop_options(FitOptions, build_fit_arguments(parameters))
    except OptionError:
        return []
    return list(map(options.get_pipeline, _get_method_by_pattern(options).values()))


def _get_method_by_pattern(options: FitOptions) -> dict[str, str]:
    return {ALL_COLUMNS: options.default_method} | dict(options.method)


def _validate_no_over(method_parameter: Any) -> None:
    if pop_options(FitOptions, {"method": method_parameter}).over:
        raise OptionError(
            "StreamScaler fits on a matrix of numbers, which lacks the key columns of over=; pass "
            "scaler=streamscale.fit(frame, method) instead of method"
        )


def _list_unused_shorthands(method_parameter: Any) -> list[str]:
    """Return the shorthand options whose operation does not occur in `method_parameter`."""
    rules = pop_options(FitOptions, {"method": method_parameter}).method
    used_names = {operation.name for _, method in rules for operation in parse_pipeline(method)}
    return [
        option_name
        for option_name, shorthand in SHORTHAND_OPTIONS.items()
        if shorthand.operation_name not in used_names
    ]


def _apply_standard_settings(method: str, default_settings: Mapping[str, bool]) -> str:
    """Return `method` with `default_settings` in each `standard` that does not state its own."""
    texts = []
    for operation in parse_pipeline(method):
        if operation.name == "standard":
            settings = {**default_settings, **operation.explicit_settings}
            texts.append(f"standard(center={settings['center']}, scale={settings['scale']})")
        else:
            texts.append(str(operation))
    return " | ".join(texts)
