"""Parse the logic, comparisons, columns and literals of an SQL condition.

Any other operand is passed to polars as text. sqlglot is not used, because importing it takes
three quarters as long as importing polars, which is a third of a small job.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction

from streamscale.columnar.predicate.nodes import Column, Computed, Node, Operation
from streamscale.columnar.predicate.operands import OPERATORS, Category, Literal
from streamscale.columnar.predicate.tokens import (
    Token,
    make_syntax_error,
    split_tokens,
    tokenize_sql,
    unquote_token,
)
from streamscale.errors import OptionError

type Tokens = Sequence[Token]

_COMPARISON_OPERATORS = {symbol: symbol for symbol in OPERATORS} | {"==": "=", "!=": "<>"}
_NULL_SAFE_EQUALITY = "<=>"
_QUANTIFIERS = ("ANY", "ALL", "SOME")
_ARGUMENT_SEPARATORS = (",", "WHEN", "THEN", "ELSE", "AS")
_NILADIC_FUNCTIONS = ("CURRENT_DATE", "CURRENT_TIME", "CURRENT_TIMESTAMP", "LOCALTIMESTAMP")
_TEMPORAL_TYPES = (
    "DATE",
    "DATETIME",
    "TIMESTAMP",
    "TIMESTAMPTZ",
    "TIMESTAMP WITH TIME ZONE",
    "TIMESTAMP WITHOUT TIME ZONE",
)


def parse_condition(sql: str) -> Node:
    return _Parser(sql).parse_expression(tokenize_sql(sql))


class _Parser:
    """Splits a sequence of tokens at its operator of lowest precedence, recursively."""

    def __init__(self, sql: str) -> None:
        self._sql = sql

    def parse_expression(self, tokens: Tokens) -> Node:
        if not tokens:
            raise make_syntax_error(f"an operand is missing in {self._sql!r}")
        return self._parse_operation(tokens) or self._parse_operand(tokens)

    def _parse_operation(self, tokens: Tokens) -> Operation | None:
        for operator in ("OR", "AND"):
            if len(segments := split_tokens(tokens, [operator])) > 1:
                return self._make_operation(tokens, operator, segments)
        if tokens[0].keyword == "NOT":
            return self._make_operation(tokens, "NOT", [tokens[1:]])
        return (
            self._parse_is(tokens)
            or self._parse_comparison(tokens)
            or self._parse_between_or_in(tokens)
        )

    def _parse_is(self, tokens: Tokens) -> Operation | None:
        keywords = [token.keyword for token in tokens]
        if "IS" not in keywords:
            return None
        index = len(keywords) - 1 - keywords[::-1].index("IS")
        is_negated = keywords[index + 1 : index + 2] == ["NOT"]
        test_index = index + 1 + is_negated
        match keywords[test_index:]:
            case ["NULL"] | ["UNKNOWN"]:
                test = self._make_operation(tokens, "IS NULL", [tokens[:index]])
            case ["TRUE"]:
                test = self._make_operation(tokens, "IS TRUE", [tokens[:index]])
            case ["FALSE"]:
                negation = self._make_operation(tokens, "NOT", [tokens[:index]])
                test = Operation(negation.sql, "IS TRUE", [negation])
            case ["DISTINCT", "FROM", *_]:
                sides = [tokens[:index], tokens[test_index + 2 :]]
                test = _wrap_in_not(self._make_null_safe_equality(tokens, sides))
            case _:
                return None
        return _wrap_in_not(test) if is_negated else test

    def _parse_comparison(self, tokens: Tokens) -> Operation | None:
        symbols = [*_COMPARISON_OPERATORS, _NULL_SAFE_EQUALITY]
        operators = [token.keyword for token in tokens if token.keyword in symbols]
        if not operators:
            return None
        sides = split_tokens(tokens, symbols)
        if len(operators) > 1 and all(sides):
            first, middle, last = map(self._get_text, sides[:3])
            raise OptionError(
                f"where chains comparisons in {self._get_text(tokens)!r}, which SQL reads as a "
                "comparison with a boolean; join them with AND, as in "
                f"{first} {operators[0]} {middle} AND {middle} {operators[1]} {last}"
            )
        if operators[0] == _NULL_SAFE_EQUALITY:
            return self._make_null_safe_equality(tokens, sides)
        if len(sides[1]) == 2 and sides[1][0].keyword in _QUANTIFIERS:
            return None
        return self._make_operation(tokens, _COMPARISON_OPERATORS[operators[0]], sides)

    def _parse_between_or_in(self, tokens: Tokens) -> Operation | None:
        keywords = [token.keyword for token in tokens]
        if "BETWEEN" in keywords[1:]:
            index = keywords.index("BETWEEN", 1)
        elif len(tokens) > 2 and keywords[-2:] == ["IN", "("]:
            index = len(tokens) - 2
        else:
            return None
        is_negated = keywords[index - 1] == "NOT"
        subject = tokens[: index - is_negated]
        if keywords[index] == "IN":
            items = split_tokens(tokens[-1].children, [","])
            test = self._make_operation(tokens, "IN", [subject, *items])
        else:
            bounds = split_tokens(tokens[index + 1 :], ["AND"])
            if len(bounds) != 2:
                raise make_syntax_error(f"BETWEEN needs AND in {self._get_text(tokens)!r}")
            lower_test = self._make_operation(tokens, ">=", [subject, bounds[0]])
            upper_test = self._make_operation(tokens, "<=", [subject, bounds[1]])
            test = Operation(lower_test.sql, "AND", [lower_test, upper_test])
        return _wrap_in_not(test) if is_negated else test

    def _make_operation(self, tokens: Tokens, operator: str, parts: Sequence[Tokens]) -> Operation:
        operands = [self.parse_expression(part) for part in parts]
        return Operation(self._get_text(tokens), operator, operands)

    def _make_null_safe_equality(self, tokens: Tokens, sides: Sequence[Tokens]) -> Operation:
        equality = self._make_operation(tokens, "=", sides)
        sql = equality.sql
        null_tests = [Operation(sql, "IS NULL", [operand]) for operand in equality.operands]
        cases = [Operation(sql, "IS TRUE", [equality]), Operation(sql, "AND", null_tests)]
        return Operation(sql, "OR", cases)

    def _parse_operand(self, tokens: Tokens) -> Node:
        sql = self._get_text(tokens)
        if literal := _parse_literal(sql, tokens):
            return literal
        match tokens:
            case [Token(keyword="(", children=children)] if len(split_tokens(children, [","])) == 1:
                return self.parse_expression(children)
            case [Token(token_type="quoted_name") as token]:
                return Column(sql, unquote_token(token))
            case [Token(token_type="word") as token] if token.keyword not in _NILADIC_FUNCTIONS:
                return Column(sql, token.text)
        return self._parse_computed(tokens)

    def _parse_computed(self, tokens: Tokens) -> Computed:
        from streamscale.columnar.predicate.polars_expressions import PolarsExpression

        conditions: dict[str, Node] = {}
        polars_sql = ""
        start = tokens[0].start
        for segment, condition in self._find_nested_conditions(tokens):
            name = f"the condition at index {segment[0].start}"
            conditions[name] = condition
            polars_sql += f'{self._sql[start : segment[0].start]} "{name}" '
            start = segment[-1].stop
        polars_sql += self._sql[start : tokens[-1].stop]
        return Computed(self._get_text(tokens), PolarsExpression.from_sql(polars_sql), conditions)

    def _find_nested_conditions(self, tokens: Tokens) -> Iterator[tuple[Tokens, Operation]]:
        """Yield the conditions in function arguments and CASE branches, to type-check them too."""
        for token in tokens:
            for segment in filter(None, split_tokens(token.children, _ARGUMENT_SEPARATORS)):
                if operation := self._parse_operation(segment):
                    yield segment, operation
                else:
                    yield from self._find_nested_conditions(segment)

    def _get_text(self, tokens: Tokens) -> str:
        return self._sql[tokens[0].start : tokens[-1].stop]


def _wrap_in_not(operation: Operation) -> Operation:
    return Operation(operation.sql, "NOT", [operation])


def _parse_literal(sql: str, tokens: Tokens) -> Literal | None:
    match tokens:
        case [Token(keyword="NULL")]:
            return Literal(sql, Category.NULL)
        case [Token(keyword="TRUE" | "FALSE" as keyword)]:
            return Literal(sql, Category.BOOLEAN, keyword == "TRUE")
        case [Token(token_type="number")] | [Token(keyword="-" | "+"), Token(token_type="number")]:
            return Literal(sql, Category.NUMBER, Fraction("".join(token.text for token in tokens)))
        case [Token(token_type="string") as string]:
            return Literal(sql, Category.TEXT, unquote_token(string))
        case [Token(token_type="string") as string, Token(keyword="COLLATE"), Token(text='"C"')]:
            return Literal(sql, Category.TEXT, unquote_token(string), is_collated=True)
        case [Token(token_type="string") as string, Token(keyword="::"), *type_tokens]:
            return _parse_temporal_literal(sql, string, type_tokens)
        case [*type_tokens, Token(token_type="string") as string]:
            return _parse_temporal_literal(sql, string, type_tokens)
        case [Token(keyword="CAST"), Token(children=children)]:
            match children:
                case [Token(token_type="string") as string, Token(keyword="AS"), *type_tokens]:
                    return _parse_temporal_literal(sql, string, type_tokens)
    return None


def _parse_temporal_literal(sql: str, string: Token, type_tokens: Tokens) -> Literal | None:
    type_name = " ".join(token.keyword for token in type_tokens)
    if type_name not in _TEMPORAL_TYPES:
        return None
    text = unquote_token(string)
    if type_name == "DATE":
        text = text[: len("2020-03-01")]
    return Literal(sql, Category.TIMESTAMP, text)
