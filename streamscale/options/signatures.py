"""Signatures and docstrings that list a public function's options."""

import inspect
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Collection, Iterable
from typing import Any

from streamscale.options.fields import OptionSpec, get_option_specs

_PARAMETERS_HEADING = "Parameters\n----------\n"


def expand_options[Function: Callable[..., Any]](
    *options_classes: type, omitted_names: Collection[str] = ()
) -> Callable[[Function], Function]:
    """Return a decorator that documents `**options` as the fields of `options_classes`.

    `help()` and notebooks do not understand `Unpack`, so the decorator lists each option except
    `omitted_names` in the function's signature, and then applies `document_options`.
    """

    def add_options(function: Function) -> Function:
        # Some annotations name types that are imported only for type checkers.
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        *parameters, _ = signature.parameters.values()
        for name, spec in _collect_option_specs(options_classes).items():
            if name not in signature.parameters and name not in omitted_names:
                parameters.append(_build_parameter(name, spec))
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return document_options(*options_classes)(function)

    return add_options


def document_options[Function: Callable[..., Any]](
    *options_classes: type,
) -> Callable[[Function], Function]:
    """Return a decorator that completes the Parameters section of a function or a class.

    Each parameter that is a field of `options_classes` and lacks an entry gets one from its field.
    They replace a final entry for `**options`, which is for those who read the source.
    """

    def add_entries(function: Function) -> Function:
        summary, heading, remainder = (function.__doc__ or "").partition(_PARAMETERS_HEADING)
        section, _, later_sections = remainder.partition("\n\n")
        lines = section.partition("**options\n")[0].splitlines()
        documented_names = {line.partition(" :")[0] for line in lines}
        specs = _collect_option_specs(options_classes)
        for name in inspect.signature(function).parameters:
            if name in specs and name not in documented_names:
                lines += _format_entry(name, specs[name])
        function.__doc__ = "".join([summary, heading, "\n".join(lines), "\n\n", later_sections])
        return function

    return add_entries


def _collect_option_specs(options_classes: Iterable[type]) -> dict[str, OptionSpec]:
    specs: dict[str, OptionSpec] = {}
    for options_class in options_classes:
        specs |= get_option_specs(options_class)
    return specs


def _build_parameter(name: str, spec: OptionSpec) -> inspect.Parameter:
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=spec.keyword_default,
        annotation=ForwardRef(f"{spec.value_type.annotation} | None"),
    )


def _format_entry(name: str, spec: OptionSpec) -> list[str]:
    """Return the lines of an option's entry in a NumPy-style docstring."""
    if spec.default_text:
        default = f"default: {spec.default_text}"
    elif spec.default in (None, ()):
        default = "optional"
    else:
        default = f"default: {spec.default!r}"
    values = spec.value_type.description.removeprefix("a ").removeprefix("an ")
    return [f"{name} : {values}, {default}", f"    {spec.help}"]
