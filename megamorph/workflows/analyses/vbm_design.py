"""The design matrix and the contrast that the options of `vbm` specify."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from megamorph.exceptions import MegamorphError
from megamorph.io.tables.columns import check_column, normalize_column_name
from megamorph.learn.data.targets import encode_target
from megamorph.learn.preprocessing.design_matrix import make_spline_terms
from megamorph.stats.covariates import ICV_COLUMN
from megamorph.stats.glm.design import Contrast, GlmDesign
from megamorph.stats.glm.formula import Term, parse_formula
from megamorph.stats.glm.linear_test import ContrastTest
from megamorph.stats.residualization import compute_orthonormal_basis
from megamorph.workflows.analyses.options import VbmOptions
from megamorph.workflows.cohort.controls import MAX_GROUPS, select_target_controls
from megamorph.workflows.cohort.record import Cohort

_MIN_GROUP_SIZE = 2
# A spline gains one knot at each of these residual degrees of freedom. Any effect of a confound that the spline misses
# is a false finding, so it has more knots than that of a predictive model.
_EXTRA_KNOT_DEGREES_OF_FREEDOM = (20, 50, 100, 400)


@dataclass(frozen=True)
class Hypothesis:
    """The terms that the user asked to model, the target first, with the columns spelled as in the study.

    `tested_columns` are those whose own effect is tested. `resolve_column` gives the study's spelling of a column name.
    """

    target: str | None
    terms: list[Term]
    categorical_columns: set[str]
    tested_columns: list[str]
    resolve_column: Callable[[str], str]

    @property
    def columns(self) -> list[str]:
        return [column for term in self.terms for column in term]


@dataclass(frozen=True)
class VbmDesign:
    """A general linear model of a cohort. `min_group_size` is that of the smallest group that can be tested.

    `matrix` has the columns of `model`, and then the nonlinear terms of `spline_columns`.
    """

    model: GlmDesign
    matrix: np.ndarray
    contrast: Contrast
    min_group_size: int
    spline_columns: list[str]

    def make_test(self, groups: np.ndarray, vector_size: int = 1) -> ContrastTest:
        weights = np.pad(self.contrast.weights, [(0, 0), (0, self.matrix.shape[1] - self.model.n_coefficients)])
        return ContrastTest.from_design(self.matrix, weights, groups, vector_size)


def parse_hypothesis(phenotypes: pd.DataFrame, options: VbmOptions) -> Hypothesis:
    def resolve_column(name: str) -> str:
        # "icv" is the measured intracranial volume, unless the table has a column of that name.
        key = normalize_column_name(name)
        if key in ("icv", normalize_column_name(ICV_COLUMN)) and key not in map(
            normalize_column_name, phenotypes.columns
        ):
            return ICV_COLUMN
        return check_column(phenotypes, name)

    if options.target is None and (options.contrast is None or options.positive is not None):
        raise MegamorphError("Specify the test with `target` or with `contrast`. `positive` requires `target`.")
    if options.contrast is not None and (options.positive is not None or options.controls is not None):
        raise MegamorphError("`contrast` defines the groups, so it cannot be combined with `positive` or `controls`.")
    terms, categorical_columns = parse_formula(options.formula, resolve_column) if options.formula else ([], set())
    target = resolve_column(options.target) if options.target else None
    terms = [(target,), *terms] if target else terms
    if options.contrast is None:
        tested_columns = [str(target)]
    else:
        words = re.findall(r"`[^`]+`|[\w.]+", re.sub(r"\[.*?\]", "", options.contrast))
        keys = {normalize_column_name(word.strip("`")) for word in words}
        tested_columns = [column for column in phenotypes.columns if normalize_column_name(column) in keys]
        # An interaction with age or sex is still adjusted for both.
        if len(tested_columns) > 1:
            tested_columns = [target] if target in tested_columns else []
    return Hypothesis(target, terms, categorical_columns, tested_columns, resolve_column)


def build_vbm_design(cohort: Cohort, hypothesis: Hypothesis, options: VbmOptions) -> VbmDesign:
    """Model the hypothesis's terms and the cohort's covariates, and choose the contrast."""
    table, target = cohort.table, hypothesis.target
    covariate_columns = _list_covariate_columns(cohort)
    terms = [*hypothesis.terms, *((column,) for column in covariate_columns)]
    categorical_columns = {*hypothesis.categorical_columns, *cohort.covariates.site_columns}
    tested_level = None
    if target:
        _check_target_can_be_tested(cohort, target)
        if options.controls is not None:
            groups, tested_level = _assign_groups(table, target, options.controls, options.positive)
            table = table.assign(**{target: groups})
        elif options.contrast is None and table[target].nunique() > 1:
            classes = encode_target(table[target], options.positive)[0].classes
            tested_level = classes[1] if len(classes) == 2 else None
        if tested_level:
            categorical_columns.add(target)

    model = GlmDesign.fit(table, terms, categorical_columns)
    group_sizes = {
        (column, level): round(fraction * len(table))
        for column, fractions in model.level_fractions.items()
        if column not in covariate_columns
        for level, fraction in fractions.items()
    }
    for (column, level), size in group_sizes.items():
        if size < _MIN_GROUP_SIZE:
            raise MegamorphError(
                f"Only one participant has {column} {level!r}, which is too few for a group. Exclude them with `where`."
            )
    if options.contrast is not None:
        contrast = model.parse_contrast(options.contrast, hypothesis.resolve_column)
    elif target and tested_level is not None:
        contrast = model.make_level_contrast(target, tested_level, ["controls"] if options.controls else None)
    else:
        contrast = model.make_term_contrast(terms[0])
    spline_columns = [
        column
        for column in cohort.covariates.confounds
        if column in model.means and not model.is_main_effect_tested(column, contrast)
    ]
    matrix, spline_columns = _append_spline_terms(model.build_matrix(table), table, spline_columns)
    return VbmDesign(model, matrix, contrast, min(group_sizes.values(), default=len(table)), spline_columns)


def _list_covariate_columns(cohort: Cohort) -> list[str]:
    """Return the confounds and the site, without any default confound that the other covariates determine."""
    covariates, encoder = cohort.covariates, cohort.fit_design()
    matrix = np.eye(cohort.site_indices.max() + 1)[cohort.site_indices]
    columns = []
    for confound in encoder.confounds:
        terms = confound.transform(cohort.table[confound.column], strict=True)
        linear_terms = terms[:, :1] if pd.api.types.is_numeric_dtype(cohort.table[confound.column]) else terms
        extended = np.c_[matrix, linear_terms]
        if confound.column not in covariates.default_confounds or _has_full_rank(extended):
            matrix = extended
            columns.append(confound.column)
    return [*columns, *covariates.site_columns]


def _append_spline_terms(
    matrix: np.ndarray, table: pd.DataFrame, columns: Sequence[str]
) -> tuple[np.ndarray, list[str]]:
    """Return `matrix` with the centered spline terms of `columns` that it does not span, and the columns with any."""
    n_knots = 2 + sum(len(matrix) - matrix.shape[1] >= threshold for threshold in _EXTRA_KNOT_DEGREES_OF_FREEDOM)
    spline_columns = {}
    for column in columns:
        values = table[column].to_numpy(float)
        for term in make_spline_terms((values - values.mean()) / values.std(), n_knots).T:
            if _has_full_rank(extended := np.c_[matrix, term - term.mean()]):
                matrix, spline_columns[column] = extended, True
    return matrix, list(spline_columns)


def _has_full_rank(matrix: np.ndarray) -> bool:
    normalized = matrix / np.maximum(np.linalg.norm(matrix, axis=0), 1e-9)
    return bool(compute_orthonormal_basis(normalized, tolerance=1e-5).shape[1] == matrix.shape[1])


def _check_target_can_be_tested(cohort: Cohort, target: str) -> None:
    if cohort.table[target].nunique() < 2 and cohort.excludes_later_visits:
        raise MegamorphError(
            f"The `target` {target!r} is constant over the participants' first scans, and one participant's scans are "
            "not independent. For differences between visits, use `Study.change`."
        )
    if target in cohort.covariates.columns:
        advice = " To map the sites, set `site='none'`." if target == cohort.covariates.site else ""
        raise MegamorphError(f"The design is rank-deficient: {target!r} is both the target and a covariate.{advice}")


def _assign_groups(table: pd.DataFrame, target: str, controls: str, positive: str | None) -> tuple[np.ndarray, str]:
    """Return the name of each row's group, and that of the group which is compared with the controls."""
    if (value_count := table[target].nunique()) > MAX_GROUPS:
        raise MegamorphError(
            f"`controls` compares groups, but {target!r} has {value_count} distinct values. To test it in a subset of "
            "the rows, use `where`."
        )
    is_control = select_target_controls(table, target, controls)
    groups, tested_level = np.full(len(table), "others", object), "others"
    if positive is not None:
        target_spec, encoded_labels = encode_target(table[target], positive)
        tested_level = target_spec.classes[1]
        groups[encoded_labels[:, 0] > 0] = tested_level
    groups[is_control] = "controls"
    if tested_level == "controls" or min(is_control.sum(), np.sum(groups == tested_level)) < _MIN_GROUP_SIZE:
        raise MegamorphError(
            f"There are too few controls or {tested_level}: `controls` {controls!r} matches {is_control.sum()} of "
            f"{len(table)} participants, and each group needs {_MIN_GROUP_SIZE}."
        )
    return groups, tested_level
