"""An expression graph that is independent of the target language, which each export translates."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from functools import wraps
from typing import Any

import numpy as np

from streamscale.model.array_types import Floats

_AGGREGATE_OPERATORS = ("sum", "max")
_ZERO_MAGNITUDE = np.zeros(1)


class Term:
    """A node of the graph: an operator applied to other terms and to constants.

    `operator` is either a name, which each export translates, or a function that builds the
    target's expression from the translated `arguments`. A common subexpression is one object.
    """

    __slots__ = ("arguments", "enclosing_list", "magnitude", "operator", "shorthand")

    def __init__(self, operator: str | Callable[..., Any], *arguments: Any) -> None:
        self.operator = operator
        self.arguments = arguments
        self.enclosing_list: Term | None = None
        """The list, if the term is evaluated once for each element of a list."""
        if operator not in _AGGREGATE_OPERATORS:
            lists = (operand.enclosing_list for operand in self.operands)
            self.enclosing_list = next(filter(None, lists), None)
        self.magnitude: Floats = _ZERO_MAGNITUDE
        """For each `stat_index`, the size of the offsets subtracted so far, in this term's unit.
        Rounding errors are relative to that size, even where the value itself is 0."""
        self.shorthand: tuple[str, Term] | None = None
        """An operator and its operand that give the same value, in a target with that operator."""

    @property
    def is_window(self) -> bool:
        """Whether it aggregates its first argument over the rows that share the others."""
        return isinstance(self.operator, str) and self.operator.startswith("window ")

    @property
    def operands(self) -> list[Term]:
        """The arguments that are not constants."""
        return [argument for argument in self.arguments if isinstance(argument, Term)]

    def __add__(self, other: Value) -> Term:
        return self if other == 0 else Term("+", self, other)

    def __sub__(self, other: Value) -> Term:
        return self if other == 0 else Term("-", self, other)

    def __rsub__(self, other: Value) -> Term:
        return Term("-", other, self)

    def __mul__(self, other: Value) -> Term:
        return self if other == 1 else Term("*", self, other)

    def __truediv__(self, other: Value) -> Term:
        return self if other == 1 else Term("/", self, other)

    def __lt__(self, other: Value) -> Term:
        return Term("<", self, other)

    def __le__(self, other: Value) -> Term:
        return Term("<=", self, other)

    def __gt__(self, other: Value) -> Term:
        return Term("<", other, self)

    def __and__(self, other: Term) -> Term:
        return Term("and", self, other)

    def __or__(self, other: Term) -> Term:
        return Term("or", self, other)

    def is_equal(self, other: Value) -> Term:
        """Return the comparison as a term. `==` stays identity, so that terms can be dict keys."""
        return Term("=", self, other)


type Value = Term | float


def select_where(condition: Term, if_true: Any, if_false: Any) -> Term:
    """Return a conditional term, in which a null `condition` counts as false.

    An engine may evaluate both branches for any row.
    """
    return Term("where", condition, if_true, if_false)


def define_function(name: str) -> Callable[[Callable[[Term], Term]], Callable[[Term], Term]]:
    """Return a decorator for a function that expands the operator `name` into basic ones.

    A target that has the operator uses it instead of the expansion.
    """

    def add_shorthand(expand: Callable[[Term], Term]) -> Callable[[Term], Term]:
        @wraps(expand)
        def build_term(x: Term) -> Term:
            result = expand(x)
            result.shorthand = (name, x)
            return result

        return build_term

    return add_shorthand


def wrap_expression(expression: Any) -> Term:
    """Return a term that translates to `expression`, which is already in the target language."""
    return Term(lambda: expression)


def sort_topologically(results: Iterable[Term]) -> list[Term]:
    """Return `results` and all terms that they depend on, each after its operands."""
    sorted_terms: dict[Term, None] = {}
    stack = list(results)[::-1]
    while stack:  # a long pipeline is too deep for recursion
        pending = [operand for operand in stack[-1].operands if operand not in sorted_terms]
        if pending:
            stack += reversed(pending)
        else:
            sorted_terms[stack.pop()] = None
    return list(sorted_terms)


def count_inlined_leaves(results: Iterable[Term]) -> int:
    """Return the number of leaves in the largest of `results`, if no subexpression were shared."""
    leaf_counts: dict[Term, int] = {}
    for term in sort_topologically(results):
        leaf_counts[term] = sum(leaf_counts[operand] for operand in term.operands) or 1
    return max(leaf_counts.values())


def plan_stages(results: Collection[Term], translated: Container[Term] = ()) -> list[list[Term]]:
    """Return the subexpressions to compute once and name, in stages that use only earlier stages.

    Terms in `translated` are available already, and are left out.
    """
    terms = sort_topologically(results)
    use_counts = Counter(results)
    use_counts.update(operand for term in terms for operand in term.operands)

    terms_by_stage: dict[int, list[Term]] = {}
    first_usable_stage: dict[Term, int] = {}
    for term in terms:
        stage = max((first_usable_stage[operand] for operand in term.operands), default=0)
        # A window gets a name because SQL cannot nest one in another.
        is_shared = use_counts[term] > 1 or term.operator in _AGGREGATE_OPERATORS or term.is_window
        if is_shared and term.arguments and not term.enclosing_list and term not in translated:
            terms_by_stage.setdefault(stage, []).append(term)
            stage += 1
        first_usable_stage[term] = stage
    return [terms_by_stage[stage] for stage in sorted(terms_by_stage)]


class Translator:
    """Translates terms to one target language.

    `operators` has the builder of each named operator, and `build_constant` builds a literal.
    """

    def __init__(
        self, operators: Mapping[str, Callable[..., Any]], build_constant: Callable[[Any], Any]
    ) -> None:
        self._operators = operators
        self._build_constant = build_constant
        self.translations: dict[Term, Any] = {}
        """The expression of each term so far. Replace it with a reference once it has a name."""

    def translate_term(self, term: Any) -> Any:
        """Return the target's expression for a term or a constant."""
        if not isinstance(term, Term):
            return self._build_constant(term)
        if term not in self.translations:
            operator = term.operator
            arguments = term.arguments
            if term.shorthand and term.shorthand[0] in self._operators:
                operator, operand = term.shorthand
                arguments = (operand,)
            build = self._operators[operator] if isinstance(operator, str) else operator
            self.translations[term] = build(*map(self.translate_term, arguments))
        return self.translations[term]
