"""Row selection by expressions such as `age >= 60 and site in (Guys, HH)`, which are parsed and never executed.

DataFrame.query is not used, because it selects rows with missing values under `!=`.
"""

import operator
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from megamorph._utils.formatting import format_list
from megamorph.exceptions import MegamorphError
from megamorph.io.tables.cells import parse_date_candidates, parse_number_candidates
from megamorph.io.tables.columns import check_column, find_column, normalize_column_name, parse_date_column

MAX_EXPRESSION_LENGTH = 100_000
MAX_NESTING_DEPTH = 50

_TOKEN_PATTERN = re.compile(
    r"""\s*(?:(?P<string>'[^']*'|"[^"]*")|(?P<column>`[^`]*`)|(?P<symbol>[<>=!]=|&&|\|\||[<>=!~&|()\[\],])"""
    r"""|(?P<word>[^\s<>=!~&|()\[\],'"`]+)|(?P<unclosed_quote>\S))"""
)
_SYNONYMS = {"=": "==", "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "~": "not", "[": "(", "]": ")"}
_KEYWORDS = ("and", "or", "not", "in", "is")
_COMPARISON_OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_REFLECTED_SYMBOLS = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


class _Token(NamedTuple):
    """`kind` is "string" (quoted), "column" (in backticks), "symbol" (also keywords), "word" or "end"."""

    kind: str
    text: str


def select_rows(frame: pd.DataFrame, expression: str) -> np.ndarray:
    """Return a mask of the rows for which `expression` is true.

    As in SQL, a comparison with a missing value is neither true nor false.
    """
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise MegamorphError(f"the expression exceeds the limit of {MAX_EXPRESSION_LENGTH:,} characters")
    try:
        return _Parser(frame, expression).parse_expression().to_numpy(dtype=bool, na_value=False)
    except MegamorphError as error:
        raise MegamorphError(f"in the expression {expression[:200]!r}: {error}") from None


def _tokenize_expression(expression: str) -> list[_Token]:
    tokens = []
    for match in _TOKEN_PATTERN.finditer(expression.strip()):
        kind = str(match.lastgroup)
        text = match[kind]
        if kind == "unclosed_quote":
            raise MegamorphError(f"the quotation mark {text} is not closed")
        if kind == "symbol" or (kind == "word" and text.lower() in _KEYWORDS):
            tokens.append(_Token("symbol", _SYNONYMS.get(text, text.lower())))
        else:
            tokens.append(_Token(kind, text if kind == "word" else text[1:-1]))
    return [*tokens, _Token("end", "the end")]


class _Parser:
    """A recursive-descent parser whose rules return nullable boolean Series, which have three-valued logic."""

    def __init__(self, frame: pd.DataFrame, expression: str) -> None:
        self._frame = frame
        self._column_keys = {normalize_column_name(str(column)) for column in frame.columns}
        self._token_stack = _tokenize_expression(expression)[::-1]

    @property
    def _next_token(self) -> _Token:
        return self._token_stack[-1]

    def parse_expression(self) -> pd.Series:
        result = self._parse_disjunction(depth=0)
        if self._next_token.kind != "end":
            raise self._make_syntax_error("'and' or 'or'")
        return result

    def _accept_symbol(self, *symbols: str) -> str | None:
        """Consume and return the next token if it is one of `symbols`."""
        is_match = self._next_token.kind == "symbol" and self._next_token.text in symbols
        return self._token_stack.pop().text if is_match else None

    def _expect_symbol(self, symbol: str) -> None:
        if not self._accept_symbol(symbol):
            raise self._make_syntax_error(repr(symbol))

    def _make_syntax_error(self, expected: str) -> MegamorphError:
        return MegamorphError(f"expected {expected} but found {self._next_token.text}")

    def _parse_disjunction(self, depth: int) -> pd.Series:
        result = self._parse_conjunction(depth)
        while self._accept_symbol("or"):
            result = result | self._parse_conjunction(depth)
        return result

    def _parse_conjunction(self, depth: int) -> pd.Series:
        result = self._parse_term(depth)
        while self._accept_symbol("and"):
            result = result & self._parse_term(depth)
        return result

    def _parse_term(self, depth: int) -> pd.Series:
        if depth > MAX_NESTING_DEPTH:
            raise MegamorphError(f"it is nested more than {MAX_NESTING_DEPTH} levels deep")
        if self._accept_symbol("not"):
            return ~self._parse_term(depth + 1)
        if self._accept_symbol("("):
            result = self._parse_disjunction(depth + 1)
            self._expect_symbol(")")
            return result
        left = self._parse_operand()
        if self._accept_symbol("is"):
            return self._parse_missing_test(left)
        if symbol := self._accept_symbol("in", "not"):
            if symbol == "not":
                self._expect_symbol("in")
            result = _test_membership(self._frame, find_column(self._frame, left.text), self._parse_list())
            return result if symbol == "in" else ~result
        return self._parse_comparison_chain(left)

    def _parse_operand(self) -> _Token:
        if self._next_token.kind in ("symbol", "end"):
            raise self._make_syntax_error("a column or a value")
        return self._token_stack.pop()

    def _parse_list(self) -> list[str]:
        self._expect_symbol("(")
        literals = [self._parse_operand().text]
        while self._accept_symbol(",") and self._next_token != _Token("symbol", ")"):
            literals.append(self._parse_operand().text)
        self._expect_symbol(")")
        return literals

    def _parse_missing_test(self, column: _Token) -> pd.Series:
        is_negated = self._accept_symbol("not")
        if self._next_token.text.lower() != "missing":
            raise self._make_syntax_error("'missing'")
        self._token_stack.pop()
        result = self._frame[find_column(self._frame, column.text)].isna().astype("boolean")
        return ~result if is_negated else result

    def _parse_comparison_chain(self, left: _Token) -> pd.Series:
        """Parse one comparison, or a chain such as `60 <= age < 85`."""
        result = None
        while symbol := self._accept_symbol(*_COMPARISON_OPERATORS):
            right = self._parse_operand()
            comparison = self._compare_operands(left, symbol, right)
            result = comparison if result is None else result & comparison
            left = right
        if result is None:
            raise self._make_syntax_error(f"a comparison after {left.text}")
        return result

    def _is_column(self, token: _Token) -> bool:
        if token.kind == "word":
            return not parse_number_candidates(token.text) and normalize_column_name(token.text) in self._column_keys
        return token.kind == "column"

    def _compare_operands(self, left: _Token, symbol: str, right: _Token) -> pd.Series:
        frame = self._frame
        if not self._is_column(left) and (self._is_column(right) or parse_number_candidates(left.text)):
            left, symbol, right = right, _REFLECTED_SYMBOLS.get(symbol, symbol), left
        column = find_column(frame, left.text)
        # In `group == control`, a level named control takes precedence over a column of that name.
        if self._is_column(right) and (right.kind == "column" or not frame[column].isin([right.text]).any()):
            return _compare_columns(frame, column, symbol, find_column(frame, right.text))
        if symbol in ("==", "!="):
            result = _test_membership(frame, column, [right.text])
            return result if symbol == "==" else ~result
        values = _get_orderable_values(frame, column)
        bound = _parse_date(right.text, column) if values.dtype.kind == "M" else _parse_number(right.text, column)
        return _mask_missing(_COMPARISON_OPERATORS[symbol](values, bound), values)


def _mask_missing(result: pd.Series, *operands: pd.Series) -> pd.Series:
    """Set `result` to NA wherever an operand is missing."""
    return result.astype("boolean").mask(np.any([operand.isna() for operand in operands], axis=0))


def _is_numeric(values: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)


def _parse_number(literal: str, column: str) -> float:
    if "," in literal or "." not in (candidates := parse_number_candidates(literal)):
        raise MegamorphError(f"the column {column!r} is numeric, and {literal!r} is neither a number nor a column")
    return candidates["."]


def _parse_date(literal: str, column: str) -> pd.Timestamp:
    if len(candidates := parse_date_candidates([literal])) != 1:
        raise MegamorphError(f"the column {column!r} contains dates; write {literal!r} as a date such as 2024-01-31")
    return pd.Timestamp(candidates[0][literal])


def _get_orderable_values(frame: pd.DataFrame, column: str) -> pd.Series:
    """Return a column as numbers or datetimes, or raise if it is neither."""
    values = frame[check_column(frame, column)]
    numbers = pd.to_numeric(values, errors="coerce")
    if numbers.count() == values.count():
        return numbers
    if parse_date_candidates(values.dropna().astype(str)[:1]):
        return parse_date_column(frame, column)
    raise MegamorphError(f"the column {column!r} contains text, which has no order; use ==, != or in")


def _compare_columns(frame: pd.DataFrame, left_column: str, symbol: str, right_column: str) -> pd.Series:
    left, right = frame[left_column], frame[right_column]
    if symbol not in ("==", "!=") or _is_numeric(left) or _is_numeric(right):
        left, right = _get_orderable_values(frame, left_column), _get_orderable_values(frame, right_column)
        if _is_numeric(left) != _is_numeric(right):
            raise MegamorphError(f"only one of the columns {left_column!r} and {right_column!r} contains dates")
    return _mask_missing(_COMPARISON_OPERATORS[symbol](left, right), left, right)


def _test_membership(frame: pd.DataFrame, column: str, literals: list[str]) -> pd.Series:
    """Test whether each value is one of `literals`. Text matches exactly, or else case-insensitively."""
    values = frame[column]
    if _is_numeric(values):
        return _mask_missing(values.isin([_parse_number(literal, column) for literal in literals]), values)
    values = values.astype("str")
    levels = set(values.dropna())
    level_by_key = {level.casefold(): level for level in sorted(levels)}
    selected_levels = [literal if literal in levels else level_by_key.get(literal.casefold()) for literal in literals]
    if None in selected_levels:  # A misspelled level would otherwise silently select no row, or every row.
        unknown_level = literals[selected_levels.index(None)]
        raise MegamorphError(
            f"the column {column!r} has no value {unknown_level!r}; it has {format_list(sorted(levels))}"
        )
    return _mask_missing(values.isin(selected_levels), values)
