"""Split SQL text into tokens, and nest them by parentheses, brackets and CASE ... END."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from streamscale.errors import OptionError

_TOKEN = re.compile(
    r"""
      (?P<space> \s+ | --[^\n]* | /\*.*?\*/ )
    | (?P<string> '(?:[^']|'')*' )
    | (?P<escaped_string> [eE]'(?:[^'\\]|\\.|'')*' )
    | (?P<quoted_name> "(?:[^"]|"")*" | `(?:[^`]|``)*` )
    | (?P<unquoted_date>
        (?: \d{4}[-/.]\d\d?[-/.]\d\d? | \d\d?[-/.]\d\d?[-/.]\d{4} | \d\d/\d\d/\d\d
          | (?:19|20)\d\d-(?:0[1-9]|1[0-2]) ) (?![\d.]) )
    | (?P<number> (?:\d+(?:_\d+)*(?:\.\d*)? | \.\d+) (?:[eE][-+]?\d{1,3})? )
    | (?P<struct_field> \w+(?:\.\w+)+ )
    | (?P<word> \w+ )
    | (?P<symbol> <=> | <-> | [-\#]>>? | @> | <@ | << | >> | [<>!=]= | <> | :: | . )
    """,
    re.VERBOSE | re.DOTALL,
)
_CLOSING_KEYWORDS = {"(": ")", "[": "]", "CASE": "END"}


class Token(NamedTuple):
    token_type: str
    """The name of a group of `_TOKEN`, or "group" for a token with `children`."""
    text: str
    start: int
    """The index of its first character in the SQL text."""
    keyword: str = ""
    """A word or symbol in upper case. For a group, the one that opens it."""
    children: Sequence[Token] = ()

    @property
    def stop(self) -> int:
        return self.start + len(self.text)


def tokenize_sql(sql: str) -> list[Token]:
    return _read_group(sql, _scan_tokens(sql), None)[0]


def split_tokens(tokens: Sequence[Token], separators: Collection[str]) -> list[list[Token]]:
    """Split `tokens` at each keyword in `separators`, except at the AND of a BETWEEN."""
    segments: list[list[Token]] = [[]]
    is_in_between = False
    for token in tokens:
        if token.keyword in separators and not (is_in_between and token.keyword == "AND"):
            segments.append([])
        else:
            segments[-1].append(token)
        if token.keyword in ("BETWEEN", "AND"):
            is_in_between = token.keyword == "BETWEEN"
    return segments


def unquote_token(token: Token) -> str:
    quote = token.text[0]
    return token.text[1:-1].replace(quote + quote, quote)


def make_syntax_error(reason: str) -> OptionError:
    return OptionError(f"where is not an SQL condition: {reason}")


def _scan_tokens(sql: str) -> Iterator[Token]:
    for match in _TOKEN.finditer(sql):
        token_type = str(match.lastgroup)
        if token_type == "unquoted_date":
            raise OptionError(
                f"where has the unquoted date {match[0]}, which SQL reads as arithmetic; quote it "
                f"in ISO format, as in {_format_example_date(match[0])}, or put spaces around the "
                "operators if it is arithmetic"
            )
        if token_type in ("word", "symbol"):
            yield Token(token_type, match[0], match.start(), match[0].upper())
        elif token_type != "space":
            yield Token(token_type, match[0], match.start())


def _format_example_date(text: str) -> str:
    if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        return repr(text)
    return "'2020-03-01'"


def _read_group(sql: str, stream: Iterator[Token], closing: str | None) -> tuple[list[Token], int]:
    """Return the tokens before the keyword `closing`, and the index in `sql` after it."""
    tokens: list[Token] = []
    for token in stream:
        if token.keyword == closing:
            return tokens, token.stop
        if token.keyword in _CLOSING_KEYWORDS:
            children, stop = _read_group(sql, stream, _CLOSING_KEYWORDS[token.keyword])
            text = sql[token.start : stop]
            tokens.append(Token("group", text, token.start, token.keyword, children))
        else:
            tokens.append(token)
    if closing:
        raise make_syntax_error(f"{closing!r} is missing in {sql!r}")
    return tokens, len(sql)
