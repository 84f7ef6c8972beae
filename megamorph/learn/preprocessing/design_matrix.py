"""The design matrix of site and confounds, encoded identically for training rows and new rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.linalg import helmert

from megamorph._utils.disclosure import MIN_GROUP_SIZE
from megamorph._utils.serialization import serializable
from megamorph.exceptions import MegamorphError
from megamorph.learn.data.categorical import encode_levels, format_levels

# A site with fewer participants gets no terms: they would be noise, and would disclose those participants' values.
MIN_SITE_SIZE = 3

_OUT_OF_RANGE_STDS = 7
_EXTRA_KNOT_SAMPLE_SIZES = (40, 200, 1000)  # A spline gains one knot at each of these numbers of participants.
_MAX_LISTED_VALUES = 5


@serializable("category", column="column", levels="levels", pooled_levels="pooled")
@dataclass(frozen=True)
class CategoricalCovariate:
    """A column that is encoded as contrasts between its training levels.

    `pooled_levels` have no term of their own, and are encoded as the average of `levels`.
    """

    column: str
    levels: list[str]
    pooled_levels: list[str] = field(default_factory=list)

    def transform(self, values: pd.Series, *, strict: bool) -> np.ndarray:
        known_levels = [*self.levels, *self.pooled_levels]
        codes = encode_levels(values, known_levels)
        if strict and (codes < 0).any():
            unknown_levels = sorted(set(format_levels(values)[codes < 0]))[:_MAX_LISTED_VALUES]
            raise MegamorphError(
                f"The column {self.column!r} contains {', '.join(unknown_levels)}, but the model was trained only on "
                f"the levels {', '.join(known_levels)}."
            )
        return _make_contrasts(np.where(codes < len(self.levels), codes, -1), len(self.levels))


@serializable("quantity", column="column", mean="mean", std="sd", n_knots="knots")
@dataclass(frozen=True)
class ContinuousCovariate:
    """A column that is encoded as a natural cubic spline, because brains do not change linearly with age."""

    column: str
    mean: float
    std: float
    n_knots: int

    def transform(self, values: pd.Series, *, strict: bool) -> np.ndarray:
        if not pd.api.types.is_numeric_dtype(values):
            raise MegamorphError(f"The column {self.column!r} contains text, but the model was trained on numbers.")
        z_scores = (values.to_numpy(float) - self.mean) / self.std
        return np.column_stack([z_scores, make_spline_terms(z_scores, self.n_knots)])


@serializable(
    "design",
    site_column="site",
    sites="sites",
    confounds="confounds",
    term_indices="kept",
    term_means="centre",
    term_stds="scale",
)
@dataclass(frozen=True)
class DesignEncoder:
    """A transformation from phenotypes to a design matrix that has full rank on the training rows.

    The matrix consists of the intercept, the standardized confound terms, and contrasts between `sites`.
    `term_indices` selects the confound terms that are linearly independent of site and of the preceding terms.
    """

    site_column: str | None
    sites: list[str]
    confounds: list[CategoricalCovariate | ContinuousCovariate]
    term_indices: np.ndarray
    term_means: np.ndarray
    term_stds: np.ndarray

    @classmethod
    def fit(
        cls,
        phenotypes: pd.DataFrame,
        site_column: str | None,
        confounds: Sequence[str],
        *,
        participant_ids: np.ndarray | None = None,
        use_splines: bool = True,
        pool_small_groups: bool = False,
    ) -> Self:
        """Fit the encoding. Without `use_splines`, continuous confounds have linear effects.

        With `pool_small_groups`, no term is specific to a small group, so that no coefficient discloses its values.
        """
        participant_ids = np.arange(len(phenotypes)) if participant_ids is None else participant_ids
        sites: list[str] = []
        if site_column is not None:
            site_names = format_levels(_get_complete_column(phenotypes, site_column))
            site_sizes = pd.Series(participant_ids).groupby(site_names).nunique()
            sites = sorted(site_sizes.index[site_sizes >= (MIN_GROUP_SIZE if pool_small_groups else MIN_SITE_SIZE)])
        participant_count = len(set(participant_ids))
        max_knots = 2 + sum(participant_count >= size for size in _EXTRA_KNOT_SAMPLE_SIZES) if use_splines else 2
        covariates = [_fit_covariate(_get_complete_column(phenotypes, column), max_knots) for column in confounds]
        if pool_small_groups:
            covariates = [_pool_small_groups(item, phenotypes[item.column], participant_ids) for item in covariates]
        encoder = cls(site_column, sites, covariates, np.zeros(0, int), np.zeros(0), np.zeros(0))
        if not covariates:
            return encoder
        terms = encoder._make_confound_terms(phenotypes, strict=False)
        factors = [item.column for item in covariates if isinstance(item, CategoricalCovariate)]
        factors = [*factors, *filter(None, [site_column])] if pool_small_groups else []
        small_groups = _encode_small_groups(phenotypes, factors, participant_ids)
        term_indices = _find_independent_terms(terms, encoder.transform(phenotypes), small_groups)
        terms = terms[:, term_indices]
        return replace(encoder, term_indices=term_indices, term_means=terms.mean(axis=0), term_stds=terms.std(axis=0))

    @property
    def columns(self) -> list[str]:
        """The phenotype columns that the encoder reads."""
        return [*([self.site_column] if self.site_column else []), *(confound.column for confound in self.confounds)]

    @property
    def site_slice(self) -> slice:
        """The columns of the design matrix that are site contrasts."""
        return slice(1 + len(self.term_indices), None)

    def encode_sites(self, phenotypes: pd.DataFrame) -> np.ndarray:
        """Return each row's index in `sites`, or -1 if its site is unseen or missing; 0 without a `site_column`."""
        if self.site_column is None:
            return np.zeros(len(phenotypes), np.int64)
        if self.site_column not in phenotypes:
            return np.full(len(phenotypes), -1)
        return encode_levels(phenotypes[self.site_column], self.sites)

    def transform(self, phenotypes: pd.DataFrame, *, strict: bool = True) -> np.ndarray:
        """Return the design matrix.

        An unseen site is encoded as the average site. An unseen level of a confound is an error if `strict`, and is
        otherwise encoded as the average level.
        """
        terms = self._make_confound_terms(phenotypes, strict=strict)[:, self.term_indices]
        site_contrasts = _make_contrasts(self.encode_sites(phenotypes), len(self.sites))
        return np.hstack([np.ones((len(phenotypes), 1)), (terms - self.term_means) / self.term_stds, site_contrasts])

    def find_out_of_range(self, phenotypes: pd.DataFrame) -> dict[str, np.ndarray]:
        """Return, for each continuous confound, a mask of the values so extreme that they may be in another unit."""
        return {
            confound.column: np.abs(phenotypes[confound.column].to_numpy(float) - confound.mean)
            > _OUT_OF_RANGE_STDS * confound.std
            for confound in self.confounds
            if isinstance(confound, ContinuousCovariate)
        }

    def _make_confound_terms(self, phenotypes: pd.DataFrame, *, strict: bool) -> np.ndarray:
        terms = [
            confound.transform(_get_complete_column(phenotypes, confound.column), strict=strict)
            for confound in self.confounds
        ]
        return np.hstack([np.zeros((len(phenotypes), 0)), *terms])


def make_spline_terms(z_scores: np.ndarray, n_knots: int) -> np.ndarray:
    """Return the `n_knots - 2` nonlinear terms of a natural cubic spline, which is linear beyond the outer knots.

    The slope of each term rises from 0 to 1.
    """
    knots = np.linspace(-1.4, 1.4, n_knots)
    truncated_cubes = np.maximum(z_scores[:, None] - knots, 0) ** 3
    differences = (truncated_cubes[:, :-1] - truncated_cubes[:, -1:]) / (knots[-1] - knots[:-1])
    terms: np.ndarray = (differences[:, :-1] - differences[:, -1:]) / (3 * (knots[-2] - knots[:-2]))
    return terms


def _make_contrasts(codes: np.ndarray, level_count: int) -> np.ndarray:
    """Return orthonormal contrasts, which have no reference level. The code -1 gives zeros, the average level."""
    if level_count < 2:
        return np.zeros((len(codes), 0))
    contrasts: np.ndarray = np.vstack([helmert(level_count).T, np.zeros(level_count - 1)])[codes]
    return contrasts


def _encode_small_groups(phenotypes: pd.DataFrame, columns: Sequence[str], participant_ids: np.ndarray) -> np.ndarray:
    """Return a code for each combination of levels of `columns` that few participants have, and -1 for other rows."""
    if not columns:
        return np.full(len(phenotypes), -1)
    groups = pd.Series(participant_ids).groupby([format_levels(phenotypes[column]) for column in columns])
    return np.where(groups.transform("nunique") < MIN_GROUP_SIZE, groups.ngroup(), -1)


def _isolates_group(basis: np.ndarray, group_codes: np.ndarray) -> bool:
    """Return whether the orthonormal columns of `basis` span the indicator of a group, whose mean they then fit."""
    if (group_codes < 0).all():
        return False
    groups = pd.DataFrame(basis[group_codes >= 0]).groupby(group_codes[group_codes >= 0])
    return bool(((groups.sum() ** 2).sum(axis=1) > 0.999 * groups.size()).any())


def _find_independent_terms(terms: np.ndarray, base_matrix: np.ndarray, small_groups: np.ndarray) -> np.ndarray:
    """Return the indices of the columns of `terms` that `base_matrix` and the preceding columns do not span.

    A term is also skipped if it isolates one of `small_groups`, as when it differs from site for one participant.
    """
    basis = np.linalg.qr(base_matrix)[0]
    indices = []
    for index, term in enumerate(terms.T):
        residual = term - basis @ (term @ basis)
        if residual.std() <= 1e-3 * term.std() + 1e-9:
            continue
        extended_basis = np.column_stack([basis, residual / np.linalg.norm(residual)])
        if not _isolates_group(extended_basis, small_groups):
            indices.append(index)
            basis = extended_basis
    return np.array(indices, int)


def _get_complete_column(phenotypes: pd.DataFrame, column: str) -> pd.Series:
    if column not in phenotypes:
        raise MegamorphError(f"The model needs the column {column!r}, which the input does not have.")
    values = phenotypes[column]
    if values.isna().any():
        scan_ids = values.index[values.isna()][:_MAX_LISTED_VALUES]
        raise MegamorphError(f"The column {column!r} has missing values for {', '.join(map(str, scan_ids))}.")
    return values


def _fit_covariate(values: pd.Series, max_knots: int) -> CategoricalCovariate | ContinuousCovariate:
    distinct_count = values.nunique()
    if not pd.api.types.is_numeric_dtype(values) or distinct_count <= 2:
        return CategoricalCovariate(str(values.name), sorted(set(format_levels(values))))
    n_knots = min(max_knots, distinct_count)
    return ContinuousCovariate(str(values.name), float(values.mean()), float(values.std()), n_knots)


def _pool_small_groups(
    covariate: CategoricalCovariate | ContinuousCovariate, values: pd.Series, participant_ids: np.ndarray
) -> CategoricalCovariate | ContinuousCovariate:
    """Return `covariate` without the terms that would fit a level or value of few participants exactly."""
    sizes = pd.Series(participant_ids).groupby(format_levels(values)).nunique()
    small_levels = sorted(sizes.index[sizes < MIN_GROUP_SIZE])
    if isinstance(covariate, CategoricalCovariate):
        levels = [level for level in covariate.levels if level not in small_levels]
        return replace(covariate, levels=levels, pooled_levels=small_levels)
    # A spline with one knot for each distinct value is equivalent to a categorical encoding.
    return replace(covariate, n_knots=min(covariate.n_knots, len(sizes) - 1)) if small_levels else covariate
