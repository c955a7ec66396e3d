"""Translates terms to a list of PyTorch operations, whose tables of numbers are buffers.

The list holds only names and numbers, so a module with it can be pickled and copied. A tracer such
as `torch.export` records the operations that it runs.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from streamscale.interop.exports.expressions import Term, Translator, wrap_expression

_INPUT_REGISTER = 0
_GROUP_REGISTER = 1
_FIRST_RESULT_REGISTER = 2


def assert_all(condition: Tensor, message: str) -> None:
    """Fail with `message` unless all of `condition` is true, without waiting for the device."""
    torch._assert_async(condition.all(), message)


def _fail_if(condition: Tensor, message: str, x: Tensor) -> Tensor:
    assert_all(~condition, message)
    return x


def _round_like(values: Tensor, reference: Tensor) -> Tensor:
    """Return `values` as they read back from the float type of `reference`."""
    if not reference.is_floating_point():
        return values
    return values.to(reference.dtype).to(values.dtype)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "where": torch.where,
    "fail if": _fail_if,
    "is missing": torch.isnan,
    "abs": torch.abs,
    "floor": torch.floor,
    "log": torch.log,
    "exp": torch.exp,
    "sqrt": torch.sqrt,
    "sum": lambda x, _: x.sum(-1, keepdim=True),
    "max": lambda x, _: x.amax(-1, keepdim=True),
    # The expansions of these functions are slower, and have no gradient at 0.
    "log1p": torch.log1p,
    "expm1": torch.expm1,
    "asinh": torch.asinh,
    "sinh": torch.sinh,
    "normal quantile": torch.special.ndtri,
    "normal rank": lambda score: torch.erfc(score * -math.sqrt(0.5)) / 2,
    # No formula has these. They arrange columns and groups.
    "cast like": lambda x, reference: x.to(reference.dtype),
    "round like": _round_like,
    "gather": lambda table, index: table[index.long()],
    "select features": lambda x, indices: x.index_select(-1, indices),
    "concatenate": lambda *parts: torch.cat(parts, -1),
}


class Instruction(NamedTuple):
    """One operation, whose result goes to the next register."""

    operator: str
    """A key of `_OPERATORS`, or "buffer" to load the buffer that its argument names."""
    arguments: tuple[int | float | str, ...]
    """An integer is a register. Anything else is passed as it is."""
    released_registers: tuple[int, ...] = ()
    """Those that no later instruction reads, so that their memory can be reused."""


class ProgramBuilder:
    """Collects the instructions and buffers of terms. A term translates to its register."""

    def __init__(self) -> None:
        self.input = wrap_expression(_INPUT_REGISTER)
        self.group_ids = wrap_expression(_GROUP_REGISTER)
        self.arrays: dict[str, NDArray[Any]] = {}
        """The value of each buffer, by name."""
        self._instructions: list[Instruction] = []
        self._term_by_array_id: dict[int, Term] = {}
        operators = {name: partial(self._add_instruction, name) for name in _OPERATORS}
        self._translator = Translator(operators, _translate_constant)

    def create_buffer(self, prefix: str, array: NDArray[Any]) -> Term:
        """Return the term for `array`, which becomes a buffer if the term is translated."""
        if id(array) not in self._term_by_array_id:
            self._term_by_array_id[id(array)] = Term(partial(self._add_buffer, prefix, array))
        return self._term_by_array_id[id(array)]

    def add_term(self, term: Term) -> Term:
        """Translate `term` now, and return it. A whole pipeline may be too deep for recursion."""
        self._translator.translate_term(term)
        return term

    def build_instructions(self, result: Term) -> list[Instruction]:
        """Return the instructions, the last of which computes `result`."""
        self.add_term(result)
        last_reader_by_register = {
            argument: index
            for index, instruction in enumerate(self._instructions)
            for argument in instruction.arguments
            if isinstance(argument, int)
        }
        released: list[list[int]] = [[] for _ in self._instructions]
        for register, index in last_reader_by_register.items():
            released[index].append(register)
        return [
            instruction._replace(released_registers=tuple(registers))
            for instruction, registers in zip(self._instructions, released, strict=True)
        ]

    def _add_buffer(self, prefix: str, array: NDArray[Any]) -> int:
        name = f"{prefix}_{len(self.arrays)}"
        self.arrays[name] = array
        return self._add_instruction("buffer", name)

    def _add_instruction(self, operator_name: str, *arguments: int | float | str) -> int:
        register = _FIRST_RESULT_REGISTER + len(self._instructions)
        self._instructions.append(Instruction(operator_name, arguments))
        return register


def _translate_constant(value: Any) -> float | str:
    """Return a float, or the text of an error message. A tensor has no null, so None is NaN."""
    if isinstance(value, str):
        return value
    return math.nan if value is None else float(value)


def run_instructions(
    instructions: list[Instruction],
    x: Tensor,
    group_ids: Tensor | None,
    get_buffer: Callable[[Any], Tensor],
) -> Tensor:
    """Return the result of the last of `instructions`."""
    registers: list[Any] = [x, group_ids]
    for operator_name, arguments, released_registers in instructions:
        function = get_buffer if operator_name == "buffer" else _OPERATORS[operator_name]
        operands = [registers[item] if isinstance(item, int) else item for item in arguments]
        registers.append(function(*operands))
        for register in released_registers:
            registers[register] = None
    result: Tensor = registers[-1]
    return result
