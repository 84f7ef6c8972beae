"""The design matrix of a formula, and contrasts of its coefficients."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
import pandas as pd
from scipy import linalg

from megamorph.exceptions import MegamorphError
from megamorph.learn.data.categorical import format_levels
from megamorph.stats.glm.formula import (
    ColumnResolver,
    Term,
    WeightedTerm,
    format_term,
    make_contrast_error,
    parse_contrast_row,
)
from megamorph.stats.residualization import compute_orthonormal_basis

_WEIGHT_SUM_TOLERANCE = 2e-3  # accepts thirds that are typed as 0.333


@dataclass(frozen=True)
class Contrast:
    """Linear combinations of the coefficients of a design."""

    name: str
    weights: np.ndarray  # one row for a t test, several for an F test
    is_group_difference: bool  # a difference between levels, for which Cohen's d is defined


@dataclass(frozen=True)
class GlmDesign:
    """The terms of a linear model, and the coding of the table columns that they use.

    Every column is centered, so the intercept and each main effect are evaluated at the cohort mean of the others.
    """

    terms: list[Term]
    means: dict[str, float]  # of the numeric columns
    level_fractions: dict[str, dict[str, float]]  # of the categorical columns, with levels in sorted order

    @classmethod
    def fit(cls, table: pd.DataFrame, terms: Iterable[Term], categorical: Collection[str] = ()) -> Self:
        """Code the columns of `terms` and add an intercept. The error for a rank-deficient design names its terms."""
        unique_terms = list(dict.fromkeys([(), *terms]))
        means, level_fractions = {}, {}
        for column in dict.fromkeys(column for term in unique_terms for column in term):
            values = table[column]
            if values.nunique() < 2:
                raise MegamorphError(
                    f"The design is rank-deficient: {column} is constant across all {len(table)} participants."
                )
            if pd.api.types.is_datetime64_any_dtype(values):
                raise MegamorphError(f"The column {column!r} holds dates. Use a numeric column, such as age in years.")
            if column in categorical or values.dtype.kind not in "iuf":
                levels, counts = np.unique(format_levels(values), return_counts=True)
                level_fractions[column] = dict(zip(levels, (counts / len(values)).tolist(), strict=True))
            else:
                means[column] = float(values.mean())
        design = cls(unique_terms, means, level_fractions)
        design._check_powers()
        design._check_sample_size(len(table))
        design._check_rank(table)
        return design

    @property
    def columns(self) -> list[str]:
        """The names of the table columns that the design uses."""
        return [*self.means, *self.level_fractions]

    @property
    def n_coefficients(self) -> int:
        return self._get_coefficient_slice(self.terms[-1]).stop

    def build_matrix(self, table: pd.DataFrame) -> np.ndarray:
        encoded = {column: self._encode_column(table, column).T for column in self.columns}
        ones = np.ones((1, len(table)))
        blocks = [reduce(linalg.khatri_rao, (encoded[column] for column in term), ones) for term in self.terms]
        return np.vstack(blocks).T

    def is_main_effect_tested(self, column: str, contrast: Contrast) -> bool:
        """Return whether `contrast` involves a term that consists of `column` or of a power of it."""
        terms = [term for term in self.terms if set(term) == {column}]
        return any(np.abs(contrast.weights[:, self._get_coefficient_slice(term)]).max() > 1e-9 for term in terms)

    def make_term_contrast(self, term: Term) -> Contrast:
        """Return the contrast for any effect of `term`. For two levels it is the second minus the first."""
        weights = np.eye(self.n_coefficients)[self._get_coefficient_slice(term)]
        levels = {column: list(self.level_fractions[column]) for column in term if column in self.level_fractions}
        if len(term) == 1 and len(levels.get(term[0], ())) == 2:
            return self.make_level_contrast(term[0], levels[term[0]][1])
        if len(weights) == 1 and levels:
            factors = [f"({column}[{second}] - {column}[{first}])" for column, (first, second) in levels.items()]
            if numeric_columns := tuple(column for column in term if column not in levels):
                factors.append(format_term(numeric_columns))
            return Contrast(":".join(factors), weights, is_group_difference=not numeric_columns)
        return Contrast(format_term(term), weights, is_group_difference=False)

    def make_level_contrast(self, column: str, level: str, reference_levels: list[str] | None = None) -> Contrast:
        """Return the contrast of `level` minus the mean of `reference_levels`, by default all the other levels."""
        levels = list(self.level_fractions[column])
        reference_levels = reference_levels or [other for other in levels if other != level]
        level_weights = np.array(
            [(other == level) - (other in reference_levels) / len(reference_levels) for other in levels]
        )
        weights = np.zeros((1, self.n_coefficients))
        weights[0, self._get_coefficient_slice((column,))] = level_weights @ self._get_coding_matrix(column)
        name = f"{column}[{level}] - {column}[{', '.join(reference_levels)}]"
        return Contrast(name, weights, is_group_difference=True)

    def parse_contrast(self, text: str, resolve_column: ColumnResolver = str) -> Contrast:
        """Parse a term or weighted levels, such as `group[AD] - group[control]`. Semicolons separate F-test rows."""
        rows: list[np.ndarray] = []
        terms: set[Term] = set()
        position = 0
        while position < len(text) or not rows:
            summands, position = parse_contrast_row(text, position, self.terms, resolve_column)
            rows.append(self._compute_row_weights(text, summands))
            terms |= {summand.term for summand in summands}
        weights = np.vstack(rows)
        if len(weights) > 1:
            weights = compute_orthonormal_basis(weights.T).T
        if not np.abs(weights).sum() > 1e-9:
            raise make_contrast_error(text, "its weights cancel")
        is_group_difference = len(weights) == 1 and all(
            term and set(term) <= self.level_fractions.keys() for term in terms
        )
        contrast = Contrast(text.strip(), weights, is_group_difference)
        if len(weights) == len(terms) == 1:
            return self._canonicalize_name(contrast, *terms, has_levels=any(summand.levels for summand in summands))
        return contrast

    def _canonicalize_name(self, contrast: Contrast, term: Term, *, has_levels: bool) -> Contrast:
        """Rename a t contrast of one term so that its name states the order of the levels, if that is possible."""
        if contrast.is_group_difference and len(term) == 1 and len(self.level_fractions[term[0]]) == 2:
            for level in self.level_fractions[term[0]]:
                level_contrast = self.make_level_contrast(term[0], level)
                if np.allclose(contrast.weights, level_contrast.weights):
                    return level_contrast
        if not has_levels:
            term_contrast = self.make_term_contrast(term)
            for sign, prefix in ((1, ""), (-1, "-")):
                if len(term_contrast.weights) == 1 and np.allclose(contrast.weights, sign * term_contrast.weights):
                    return Contrast(prefix + term_contrast.name, contrast.weights, contrast.is_group_difference)
        return contrast

    def _compute_row_weights(self, text: str, summands: list[WeightedTerm]) -> np.ndarray:
        """Convert weights on terms and their levels into weights on the coefficients."""
        if len(summands) == 1 and not summands[0].levels:
            return np.asarray(summands[0].weight * self.make_term_contrast(summands[0].term).weights)
        # For each term, an array with one axis for each of its columns and one cell for each combination of levels.
        cell_weights = {
            summand.term: np.zeros([len(self._get_coding_matrix(column)) for column in summand.term])
            for summand in summands
        }
        for summand in summands:
            cell = tuple(self._get_level_index(text, column, summand.levels.get(column)) for column in summand.term)
            cell_weights[summand.term][cell] += summand.weight
        weights = np.zeros((1, self.n_coefficients))
        for term, cells in cell_weights.items():
            tolerance = _WEIGHT_SUM_TOLERANCE * np.abs(cells).max()
            for axis, column in enumerate(term):
                if column in self.level_fractions and np.abs(cells.sum(axis=axis)).max() > tolerance:
                    raise make_contrast_error(text, f"the weights of the levels of {column} must sum to 0")
            coding = reduce(np.kron, [np.ones((1, 1)), *map(self._get_coding_matrix, term)])
            weights[0, self._get_coefficient_slice(term)] = cells.ravel() @ coding
        return weights

    def _get_level_index(self, text: str, column: str, level: str | None) -> int:
        if column not in self.level_fractions:
            if level is not None:
                raise make_contrast_error(text, f"{column} is numeric and has no levels")
            return 0
        levels = list(self.level_fractions[column])
        if level is None or level not in levels:
            raise make_contrast_error(text, f"{column} needs one of the levels {', '.join(levels)}")
        return levels.index(level)

    def _check_powers(self) -> None:
        for term in self.terms:
            if any(term.count(column) > 1 for column in term if column in self.level_fractions):
                raise MegamorphError(f"The term {format_term(term)} raises a categorical column to a power.")

    def _check_sample_size(self, n_rows: int) -> None:
        if self.n_coefficients + 2 > n_rows:
            largest_term = max(self.terms, key=self._count_coefficients)
            largest_size = self._count_coefficients(largest_term)
            detail = f"; {format_term(largest_term)} alone has {largest_size}" if largest_size > 1 else ""
            raise MegamorphError(
                f"{n_rows} participants are too few for a design of {self.n_coefficients} columns{detail}."
            )

    def _check_rank(self, table: pd.DataFrame) -> None:
        matrix = self.build_matrix(table)
        normalized = matrix / np.maximum(np.linalg.norm(matrix, axis=0), 1e-300)
        _, singular_values, right_vectors = np.linalg.svd(normalized, full_matrices=False)
        is_collinear = np.abs(right_vectors[singular_values < 1e-6]).max(axis=0, initial=0) > 1e-4
        names = [
            format_term(term) for term in self.terms if term and is_collinear[self._get_coefficient_slice(term)].any()
        ]
        if len(names) == 1:
            raise MegamorphError(f"The design is rank-deficient: too few level combinations of {names[0]} occur.")
        if names:
            raise MegamorphError(
                f"The design is rank-deficient: {' and '.join(names)} are collinear, because the others determine "
                "one of them or a combination of levels never occurs."
            )

    def _get_coding_matrix(self, column: str) -> np.ndarray:
        """Return the centered dummy codes, with shape (n_levels, n_levels - 1), or [[1]] for a numeric column."""
        if column not in self.level_fractions:
            return np.ones((1, 1))
        fractions = np.array(list(self.level_fractions[column].values()))
        return np.asarray(np.eye(len(fractions)) - fractions)[:, 1:]

    def _encode_column(self, table: pd.DataFrame, column: str) -> np.ndarray:
        if column in self.means:
            return np.asarray(table[[column]].to_numpy(float) - self.means[column])
        levels = pd.Index(list(self.level_fractions[column]))
        return self._get_coding_matrix(column)[levels.get_indexer(pd.Index(format_levels(table[column])))]

    def _count_coefficients(self, term: Term) -> int:
        return int(
            np.prod([len(self.level_fractions[column]) - 1 for column in term if column in self.level_fractions])
        )

    def _get_coefficient_slice(self, term: Term) -> slice[int, int, None]:
        start = sum(map(self._count_coefficients, self.terms[: self.terms.index(term)]))
        return slice(start, start + self._count_coefficients(term))
