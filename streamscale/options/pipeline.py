"""Parses a method, such as `fill(0) | log1p | standard`, into a pipeline of operations."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import field
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any

from streamscale.errors import OptionError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_suggestion
from streamscale.options.operations import (
    OPERATION_SPECS,
    OperationSpec,
    RequiredStatistics,
    Settings,
)

_MAX_OPERATION_COUNT = 32
_MAX_METHOD_CHARACTERS = 2000


@fast_dataclass
class Operation:
    """One operation of a method, with its settings."""

    name: str
    explicit_settings: Settings = field(default_factory=dict)
    """The settings that were written out."""
    text: str = field(default="", compare=False)
    """The source text, if the operation was parsed."""
    over: tuple[str, ...] = ()
    """The key columns of the cross-sections that supply its statistics, if it has `over=`."""

    @property
    def spec(self) -> OperationSpec:
        return OPERATION_SPECS[self.name]

    @property
    def settings(self) -> dict[str, Any]:
        """All settings, defaults included, in positional order."""
        return {**self.spec.defaults, **self.explicit_settings}

    @cached_property
    def required_statistics(self) -> RequiredStatistics:
        if self.over:
            return RequiredStatistics.NONE
        return self._resolve_property(self.spec.required_statistics)

    @property
    def required_moments(self) -> tuple[str, ...]:
        return self._resolve_property(self.spec.required_moments)

    @property
    def preserves_zero(self) -> bool:
        return self._resolve_property(self.spec.preserves_zero)

    @property
    def is_stateless(self) -> bool:
        """Whether it needs no statistics of the training data."""
        return self.required_statistics is RequiredStatistics.NONE

    @property
    def is_norm(self) -> bool:
        return self.spec.norm_order is not None

    def __str__(self) -> str:
        return self.text or self.name

    def _resolve_property[Value](self, spec_field: Value | Callable[[Settings], Value]) -> Value:
        """Return the value of `spec_field`, which may be a function of the settings."""
        return spec_field(self.settings) if callable(spec_field) else spec_field


type Pipeline = tuple[Operation, ...]


def format_pipeline(pipeline: Pipeline) -> str:
    return " | ".join(map(str, pipeline))


def get_stateless_prefix(pipeline: Pipeline) -> Pipeline:
    """Return the operations before the first that needs statistics. The first pass applies them."""
    return tuple(takewhile(lambda operation: operation.is_stateless, pipeline))


def find_multipass_reason(pipeline: Pipeline, *, weighted: bool) -> str | None:
    """Return why fitting `pipeline` takes more than one pass, or None if it takes one.

    Only the statistics of the first pass can be merged. `weighted` is whether the fit has sample
    weights, with which the moments after a fill cannot be derived from those before it.
    """
    first_modifying_operation = None
    for operation in pipeline[len(get_stateless_prefix(pipeline)) :]:
        statistics = operation.required_statistics
        if statistics in (RequiredStatistics.QUANTILES, RequiredStatistics.LIKELIHOOD):
            return f"{operation} requires {statistics.value}"
        if statistics is RequiredStatistics.MOMENTS and first_modifying_operation:
            return f"{operation} requires the moments of the output of {first_modifying_operation}"
        are_moments_derivable = operation.name == "none" or (
            operation.name == "fill" and not weighted
        )
        if not are_moments_derivable and first_modifying_operation is None:
            first_modifying_operation = operation
    return None


@lru_cache(maxsize=256)
def parse_pipeline(method: str) -> Pipeline:
    """Parse `method`, which has the syntax of a Python expression but is never evaluated."""
    if len(method) > _MAX_METHOD_CHARACTERS or method.count("|") >= _MAX_OPERATION_COUNT:
        raise OptionError(
            f"a method is limited to {_MAX_OPERATION_COUNT} operations and "
            f"{_MAX_METHOD_CHARACTERS:,} characters"
        )
    expression = _parse_expression(method)
    if expression is None:
        texts = method.split("|")  # so that the error can name the operation with the bad syntax
    else:
        texts = [ast.unparse(operand) for operand in _iter_pipe_operands(expression)]

    operations = []
    for number, text in enumerate(texts, 1):
        location = f" (operation {number} of {method!r})" if len(texts) > 1 else ""
        operations.append(_parse_operation(text.strip(), location))
    _validate_indicator(operations, method)
    return tuple(operations)


@lru_cache(maxsize=256)
def has_indicator(method: str) -> bool:
    """Return whether `method` adds a column that marks the values that it fills."""
    return any(operation.settings.get("indicator") for operation in parse_pipeline(method))


def _validate_indicator(operations: list[Operation], method: str) -> None:
    """Raise OptionError for an indicator on any `fill` but the first, which leaves none missing."""
    fills = [operation for operation in operations if operation.name == "fill"]
    for fill in fills[1:]:
        if fill.settings["indicator"]:
            raise OptionError(
                f"the indicator of {fill} in {method!r} would always be 0, since {fills[0]} "
                "precedes it; set indicator=True on the first fill"
            )


def _parse_expression(text: str) -> ast.expr | None:
    """Return the syntax tree of `text`, or None if it is invalid or too deep to unparse."""
    try:
        node = ast.parse(" ".join(text.split()), mode="eval").body
        ast.unparse(node)
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return None
    return node


def _iter_pipe_operands(node: ast.expr) -> Iterator[ast.expr]:
    """Yield `a`, `b` and `c` for the expression `a | b | c`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        yield from _iter_pipe_operands(node.left)
        yield from _iter_pipe_operands(node.right)
    else:
        yield node


def _parse_operation(text: str, location: str) -> Operation:
    """Parse `name` or `name(settings)`. Errors append `location` to the text that they quote."""
    node = _parse_expression(text)
    if isinstance(node, ast.Name):
        node = ast.Call(node, [], [])
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        suggestion = format_suggestion(text.replace(" ", ""), OPERATION_SPECS)
        suggestion = suggestion or "; write an operation as in log1p or fill(0)"
        raise OptionError(f"cannot parse the method {text!r}{location}{suggestion}")

    name = node.func.id
    if name not in OPERATION_SPECS:
        suggestion = format_suggestion(name, OPERATION_SPECS)
        suggestion = suggestion or f"; the methods are {', '.join(OPERATION_SPECS)}"
        raise OptionError(f"there is no method {name!r}{location}{suggestion}")

    spec = OPERATION_SPECS[name]
    over = _pop_over_keys(node, spec, f"the method {text!r}{location}")
    try:
        operation = Operation(name, _parse_settings(node, spec), text, over)
        is_valid = spec.accepts(**operation.settings)
    except TypeError, ValueError, OverflowError:
        is_valid = False
    if not is_valid:
        raise OptionError(f"the method {text!r}{location} is invalid: {name} takes {spec.usage}")
    return operation


def _pop_over_keys(call: ast.Call, spec: OperationSpec, description: str) -> tuple[str, ...]:
    """Remove the argument `over` from `call`, and return the column names in it, if any."""
    keyword = next((keyword for keyword in call.keywords if keyword.arg == "over"), None)
    if keyword is None:
        if spec.name == "rank":
            raise OptionError(
                f"{description} requires over, as in rank(over=date); for ranks among the training "
                "data, use quantile"
            )
        return ()
    if not spec.accepts_over:
        names = ", ".join(name for name, other in OPERATION_SPECS.items() if other.accepts_over)
        raise OptionError(f"{description} is invalid: the operations that take over are {names}")
    call.keywords.remove(keyword)
    key_names = []
    for node in getattr(keyword.value, "elts", None) or [keyword.value]:
        match node:
            case ast.Constant(str(key_name)):
                key_names.append(key_name)
            case ast.Name() | ast.Attribute():
                key_names.append(ast.unparse(node))
            case _:
                raise OptionError(
                    f"{description} is invalid: over takes a column name or a list of them, as in "
                    "over=date or over=['trade date', sector]"
                )
    return tuple(dict.fromkeys(key_names))


def _parse_settings(call: ast.Call, spec: OperationSpec) -> Settings:
    """Return the arguments of `call` by name, except those that are None, meaning the default."""
    arguments = dict(zip(spec.defaults, call.args, strict=False))
    arguments |= {str(keyword.arg): keyword.value for keyword in call.keywords}
    if len(arguments) != len(call.args) + len(call.keywords):
        raise TypeError(f"{spec.name} has too many arguments, or one that is repeated")
    values = {name: _parse_literal(node) for name, node in arguments.items()}
    return {name: value for name, value in values.items() if value is not None}


def _parse_literal(node: ast.expr) -> Any:
    """Return the value of a literal. A bare name is a string, as in `fill(mean)`."""
    text = ast.unparse(node)
    if text in ("inf", "-inf"):
        return float(text)
    if isinstance(node, ast.Name):
        return text
    return ast.literal_eval(node)
