"""The parser of model formulas such as `diagnosis * sex + age^2`, and of contrasts. No text is ever evaluated."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import combinations

from megamorph.exceptions import MegamorphError

# The sorted names of the columns that are multiplied. A power repeats a name, and () is the intercept.
type Term = tuple[str, ...]
# Maps a name as the user typed it to the name of a column.
type ColumnResolver = Callable[[str], str]

INTERCEPT_NAME = "mean"
_MAX_TEXT_LENGTH = 2000
_MAX_TERM_ORDER = 4
_MAX_WEIGHT = 1e12
_NAME_PATTERN = r"`[^`]+`|[^\W\d][\w.]*"
_FACTOR_PATTERN = re.compile(
    rf"\s*(?:C\((?P<categorical>{_NAME_PATTERN})\)|(?P<name>{_NAME_PATTERN}))"
    r"(?:\[(?P<level>[^\]]*)\])?(?:\^(?P<power>[1-4]))?\s*"
)
_WEIGHT_PATTERN = re.compile(r"\s*(?P<sign>[+-])?\s*(?:(?P<magnitude>\d+\.?\d*|\.\d+)\s*\*?)?")


@dataclass(frozen=True)
class WeightedTerm:
    """One summand of a contrast, such as `-0.5 * group[AD]:age`. `levels` has the bracketed level of each column."""

    weight: float
    term: Term
    levels: dict[str, str]


@dataclass(frozen=True)
class _Factor:
    column: str
    level: str | None
    is_categorical: bool  # written as C(column)


def parse_formula(text: str, resolve_column: ColumnResolver = str) -> tuple[list[Term], set[str]]:
    """Return the terms, including all lower-order terms of each product, and the columns marked with C(...)."""
    if "~" in re.sub("`[^`]*`", "", text):
        raise MegamorphError(
            f"The formula {text!r} has a '~'. Give only the right-hand side: the maps are the dependent variable."
        )
    terms: list[Term] = []
    categorical_columns = set()
    position = 0
    while True:
        factors, position = _parse_product(text, position, resolve_column, operators=":*")
        if any(factor.level is not None for factor in factors):
            raise MegamorphError(f"The formula {text!r} has a level in square brackets, which belongs in `contrast`.")
        categorical_columns |= {factor.column for factor in factors if factor.is_categorical}
        columns = sorted(factor.column for factor in factors)
        terms += [term for order in range(1, len(columns) + 1) for term in combinations(columns, order)]
        if position == len(text):
            return list(dict.fromkeys(terms)), categorical_columns
        if text[position] != "+":
            raise _make_syntax_error(text, position)
        position += 1


def parse_contrast_row(
    text: str, position: int, design_terms: Collection[Term], resolve_column: ColumnResolver
) -> tuple[list[WeightedTerm], int]:
    """Parse the weighted sum from `position` to the next semicolon, and return it with the next row's position."""

    def resolve_name(name: str) -> str:
        return name if name == INTERCEPT_NAME else resolve_column(name)

    summands: list[WeightedTerm] = []
    while True:
        weight_match = _WEIGHT_PATTERN.match(text, position)
        assert weight_match is not None  # the pattern matches the empty string
        if summands and not weight_match["sign"]:
            raise _make_syntax_error(text, position)
        factors, position = _parse_product(text, weight_match.end(), resolve_name, operators=":")
        term = tuple(sorted(factor.column for factor in factors))
        if term == (INTERCEPT_NAME,) and term not in design_terms:
            term = ()
        if term not in design_terms:
            term_names = ", ".join(map(format_term, design_terms))
            raise make_contrast_error(text, f"{format_term(term)} is not a term of the design, which has {term_names}")
        weight = float(f"{weight_match['sign'] or ''}{weight_match['magnitude'] or 1}")
        if abs(weight) > _MAX_WEIGHT or 0 < abs(weight) < 1 / _MAX_WEIGHT:
            raise make_contrast_error(text, f"a weight must be between {1 / _MAX_WEIGHT:g} and {_MAX_WEIGHT:g}")
        levels = {factor.column: factor.level.strip() for factor in factors if factor.level is not None}
        summands.append(WeightedTerm(weight, term, levels))
        if position == len(text) or text[position] == ";":
            return summands, position + 1


def format_term(term: Term) -> str:
    """Return a term in formula syntax, such as "age^2:sex"."""
    powers = {column: term.count(column) for column in term}
    return ":".join(column if power == 1 else f"{column}^{power}" for column, power in powers.items()) or INTERCEPT_NAME


def make_contrast_error(text: str, cause: str) -> MegamorphError:
    return MegamorphError(f"The contrast {text!r} cannot be estimated: {cause}.")


def _parse_product(
    text: str, position: int, resolve_column: ColumnResolver, *, operators: str
) -> tuple[list[_Factor], int]:
    """Parse factors joined by any of `operators`, repeating each by its power, and return them and the end position."""
    if len(text) > _MAX_TEXT_LENGTH:
        raise MegamorphError(
            f"A formula or contrast may have at most {_MAX_TEXT_LENGTH:,} characters, not {len(text):,}."
        )
    factors = []
    while match := _FACTOR_PATTERN.match(text, position):
        column = resolve_column((match["categorical"] or match["name"]).strip("`"))
        factors += [_Factor(column, match["level"], bool(match["categorical"]))] * int(match["power"] or 1)
        position = match.end()
        if len(factors) > _MAX_TERM_ORDER:
            raise MegamorphError(f"A term of {text!r} multiplies more than {_MAX_TERM_ORDER} columns.")
        if position == len(text) or text[position] not in operators:
            return factors, position
        position += 1
    raise _make_syntax_error(text, position)


def _make_syntax_error(text: str, position: int) -> MegamorphError:
    location = repr(text[position:]) if text[position:].strip() else "its end"
    return MegamorphError(
        f"Cannot parse {text!r} at {location}. Enclose column names that have spaces or symbols in backticks."
    )
