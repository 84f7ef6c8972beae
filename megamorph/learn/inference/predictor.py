"""The fitted pipeline from features to predictions: preprocessing, scoring, calibration and outlier detection."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from megamorph._utils.serialization import serializable
from megamorph.exceptions import MegamorphError
from megamorph.learn.data.categorical import encode_levels
from megamorph.learn.data.sources import FeatureSource
from megamorph.learn.data.subsets import FeatureSubsets, SubsetSource, expand_subset_weights, select_all_columns
from megamorph.learn.data.targets import TargetSpec
from megamorph.learn.experiment import Experiment
from megamorph.learn.inference.calibration import Predictions, ProbabilityCalibrator, RowUncertainty
from megamorph.learn.inference.intervals import TargetRange
from megamorph.learn.inference.missing_values import OptionalConfounds, compute_imputation_variance
from megamorph.learn.inference.outlier_detection import OutlierDetector
from megamorph.learn.inference.regression import RegressionCalibrator
from megamorph.learn.inference.site_calibration import MIN_CALIBRATION_CONTROLS, SiteCalibration, estimate_site_errors
from megamorph.learn.model_selection.splitters import subsample_rows
from megamorph.learn.models.base import Scorer, Scores
from megamorph.learn.models.linear import ProjectionScorer
from megamorph.learn.preprocessing.design_matrix import DesignEncoder
from megamorph.learn.preprocessing.feature_selection import SubsetScorer
from megamorph.learn.preprocessing.preprocessor import Preprocessor

_MAX_MISSING_FRACTION = 0.5  # A row that lacks more of a tabular set is an outlier.
_MAX_ROWS_FOR_CONFOUND_EFFECTS = 200


@serializable(
    "predictor",
    target="target",
    subsets="subsets",
    preprocessor="preparation",
    design="design",
    scorer="scorer",
    calibrator="link",
    pooled_predictor="pooled",
    outlier_detector="novelty",
    calibrated_site="home",
    target_range="target_range",
    optional_confounds="optional_confounds",
)
@dataclass(frozen=True)
class Predictor:
    """All steps from features to predictions, fitted on training rows only.

    As `fit_predictor` returns it, it can predict only rows of its training source, with `predict_preprocessed`.
    `to_serializable` returns a self-contained predictor, which also supports `predict` and `calibrate`.

    `pooled_predictor` is the same model without site terms. It predicts for unseen sites, whose mean is unknown,
    and for the calibrated site if it has that site's calibration.
    """

    target: TargetSpec
    subsets: FeatureSubsets
    preprocessor: Preprocessor
    design: DesignEncoder
    scorer: Scorer
    calibrator: RegressionCalibrator | ProbabilityCalibrator
    pooled_predictor: Predictor | None = None
    outlier_detector: OutlierDetector | None = None
    calibrated_site: SiteCalibration | None = None
    target_range: TargetRange | None = None
    optional_confounds: OptionalConfounds | None = None

    @property
    def feature_set_names(self) -> list[str]:
        return list(dict.fromkeys(parent_name for parent_name, _ in self.subsets.values()))

    @property
    def phenotype_columns(self) -> list[str]:
        combat_columns = self.preprocessor.design.columns if self.preprocessor.design else []
        return list(dict.fromkeys([*self.design.columns, *combat_columns, self.target.name]))

    def to_serializable(self, experiment: Experiment, train_indices: np.ndarray) -> Self:
        """Return a self-contained predictor with an outlier detector, given what this one was trained on."""
        source = self.preprocessor.transform(experiment.source, experiment.task.phenotypes)
        pooled = self.pooled_predictor
        predictor = replace(
            self,
            scorer=self.scorer.to_serializable(source),
            pooled_predictor=pooled and replace(pooled, scorer=pooled.scorer.to_serializable(source)),
            outlier_detector=OutlierDetector.fit(source, train_indices),
        )
        return replace(predictor, optional_confounds=predictor._fit_optional_confounds(experiment, train_indices))

    def predict(self, source: FeatureSource, phenotypes: pd.DataFrame) -> pd.DataFrame:
        """Return predictions, outlier scores and notes for all rows of a source that has `feature_set_names`."""
        assert self.outlier_detector is not None
        phenotypes, is_unknown = self._fill_optional_confounds(self._fill_missing_sites(phenotypes))
        output_variance = self.optional_confounds.compute_variance(is_unknown) if self.optional_confounds else 0.0
        subset_source = SubsetSource(source, self.subsets)
        preprocessed, row_indices = self.preprocessor.transform(subset_source, phenotypes), np.arange(len(source))
        predictions = self.predict_preprocessed(preprocessed, row_indices, phenotypes, output_variance)
        profiles = self.outlier_detector.compute_profiles(preprocessed)
        if self.calibrated_site:
            profiles -= np.outer(self._find_calibrated_rows(phenotypes), self.calibrated_site.profile_offset)
        outlier_columns = self.outlier_detector.score_outliers(profiles)

        notes = pd.Series(np.where(predictions["unseen_site"], "unseen site: wider uncertainty; ", ""), dtype=str)
        notes[outlier_columns["outlier"] > 0] += "unlike the training scans; "
        for column in is_unknown:
            notes[is_unknown[column].to_numpy()] += f"{column} is unknown: wider uncertainty; "
        if self.target_range:
            notes[predictions["out_of_range"]] += (
                f"the prediction is far outside the training range of {self.target.name}; "
            )
            outlier_columns["outlier"] |= predictions["out_of_range"]
        for name in subset_source.tabular_names:
            missing_fractions = np.isnan(subset_source.read(name, row_indices)).mean(axis=1)
            notes += [f"{fraction:.1%} of {name} was missing; " if fraction else "" for fraction in missing_fractions]
            outlier_columns["outlier"] |= missing_fractions > _MAX_MISSING_FRACTION
        for column, is_out_of_range in self.design.find_out_of_range(phenotypes).items():
            notes[is_out_of_range] += f"{column} is far from its range in training; "
            outlier_columns["outlier"] |= is_out_of_range

        # The outlier columns follow the prediction, its score or SD, and any class probabilities.
        table, leading_count = make_prediction_table(predictions, self.target), 2 + len(self.target.classes)
        column_groups = [
            table.iloc[:, :leading_count],
            pd.DataFrame(outlier_columns),
            table.iloc[:, leading_count:],
            notes.str.removesuffix("; ").rename("note"),
        ]
        return pd.concat(column_groups, axis=1).set_axis(phenotypes.index)

    def predict_preprocessed(
        self,
        source: FeatureSource,
        row_indices: np.ndarray,
        phenotypes: pd.DataFrame,
        output_variance: np.ndarray | float = 0.0,
    ) -> Predictions:
        """Predict some rows of a preprocessed source. `phenotypes` has only those rows.

        `output_variance` is as in `RowUncertainty`. An unseen level of a confound is treated as the average level.
        """
        is_new_site, is_calibrated = self.design.encode_sites(phenotypes) < 0, self._find_calibrated_rows(phenotypes)
        is_unseen, output_variance = is_new_site & ~is_calibrated, np.broadcast_to(output_variance, len(row_indices))

        def predict_rows(predictor: Predictor, mask: np.ndarray) -> Predictions:
            covariates = predictor.design.transform(phenotypes[mask], strict=False)
            scores = predictor.scorer.compute_scores(source, row_indices[mask], covariates)
            score_variance = compute_imputation_variance(predictor.scorer, source, row_indices[mask], covariates)
            uncertainty = RowUncertainty(is_unseen[mask].astype(float), score_variance, output_variance[mask])
            return predictor._calibrate_scores(scores, covariates, phenotypes[mask], uncertainty, is_calibrated[mask])

        predictions, pooled = predict_rows(self, np.ones(len(row_indices), bool)), self.pooled_predictor
        if pooled and (is_pooled := is_new_site if pooled.calibrated_site else is_unseen).any():
            replacements = predict_rows(pooled, is_pooled)
            if pooled.target_range is None:  # In format 1, the interval is that of the main predictor, recentered.
                shift = replacements["prediction"] - predictions["prediction"][is_pooled]
                replacements |= {key: predictions[key][is_pooled] + shift for key in ("lower", "upper")}
                del replacements["sd"]
            for key, values in replacements.items():
                predictions[key][is_pooled] = values
        return self._apply_target_range(predictions) | {"unseen_site": is_unseen}

    def predict_from_scores(self, scores: Scores, phenotypes: pd.DataFrame) -> Predictions:
        """Return what `predict_preprocessed` does, given the scores, for a predictor that is not calibrated."""
        is_unseen, covariates = (
            self.design.encode_sites(phenotypes) < 0,
            self.design.transform(phenotypes, strict=False),
        )
        uncertainty = RowUncertainty(is_unseen.astype(float))
        predictions = self._calibrate_scores(scores, covariates, phenotypes, uncertainty, np.zeros_like(is_unseen))
        return self._apply_target_range(predictions) | {"unseen_site": is_unseen}

    def calibrate(self, source: FeatureSource, phenotypes: pd.DataFrame, site: str) -> Self:
        """Return a copy adapted to `site`, so that its controls in `source` are predicted as the training controls."""
        assert self.outlier_detector is not None
        control_count, pooled = len(source), self.pooled_predictor
        if control_count < MIN_CALIBRATION_CONTROLS:
            raise MegamorphError(
                f"Calibration needs at least {MIN_CALIBRATION_CONTROLS} usable controls, not {control_count}."
            )
        phenotypes = self._fill_optional_confounds(phenotypes)[0]
        if self.design.site_column:
            phenotypes = phenotypes.assign(**{self.design.site_column: site})
        subset_source, targets = SubsetSource(source, self.subsets), self._encode_control_targets(phenotypes)
        preprocessor = self.preprocessor.with_site(subset_source, phenotypes, site, targets)
        preprocessed = preprocessor.transform(subset_source, phenotypes)
        # The slope within sites is too flat for a site whose mean is estimated from a few controls.
        base = pooled if pooled and pooled.target_range and self.design.encode_sites(phenotypes)[0] < 0 else self
        covariates, calibrator = base.design.transform(phenotypes, strict=False), base.calibrator
        scores = base.scorer.compute_scores(preprocessed, np.arange(control_count), covariates)
        profile_offset = np.median(self.outlier_detector.compute_profiles(preprocessed), axis=0)
        if isinstance(calibrator, ProbabilityCalibrator):
            score_offset = calibrator.estimate_score_offset(scores, covariates)
            calibration = SiteCalibration(site, score_offset, profile_offset, 1 / control_count)
        else:
            score_offset, errors = estimate_site_errors(calibrator, scores, covariates, targets[:, 0])
            calibration = SiteCalibration(site, score_offset, profile_offset, 0.0, errors)
        return replace(
            self,
            preprocessor=preprocessor,
            calibrated_site=calibration,
            pooled_predictor=pooled and replace(pooled, calibrated_site=calibration if base is pooled else None),
            target_range=self.target_range and self.target_range.include(targets[:, 0]),
        )

    def compute_feature_weights(self, source: FeatureSource) -> dict[str, np.ndarray]:
        """Return, for each set of a linear model, the change in log odds or prediction for one unit of each feature.

        `source` is the preprocessed training source, so the unit of a tabular feature is its standard deviation.
        """
        scorer, subsets = self.scorer.to_serializable(source), select_all_columns(source)
        if isinstance(scorer, SubsetScorer):
            subsets, scorer = scorer.subsets, scorer.scorer
        if not isinstance(scorer, ProjectionScorer) or scorer.nonlinear_model:
            raise MegamorphError("Only a linear model has weights. Choose another `model`.")
        weights = expand_subset_weights(scorer.projection.to_primal(source).coefficients, subsets, source)
        return {name: self.calibrator.slope * set_weights for name, set_weights in weights.items()}

    def validate_phenotypes(self, phenotypes: pd.DataFrame) -> dict[str, str]:
        """Raise an error for a missing column or an unseen level. Return each incomplete row's exclusion reason.

        Optional confounds are exempt.
        """
        designs = [design for design in (self.design, self.preprocessor.design) if design]
        phenotypes, is_unknown = self._fill_optional_confounds(phenotypes)
        confounds = [item for design in designs for item in design.confounds if item.column not in is_unknown]
        exclusion_reasons: dict[str, str] = {}
        for column in (confound.column for confound in confounds):
            if column in phenotypes and phenotypes[column].notna().any():
                exclusion_reasons |= dict.fromkeys(phenotypes.index[phenotypes[column].isna()], f"no {column}")
        complete_rows = phenotypes.drop(index=list(exclusion_reasons))
        for design in designs:
            design.transform(complete_rows, strict=False)
        for confound in confounds:
            confound.transform(complete_rows[confound.column], strict=True)
        return exclusion_reasons

    def _calibrate_scores(
        self,
        scores: Scores,
        covariates: np.ndarray,
        phenotypes: pd.DataFrame,
        uncertainty: RowUncertainty,
        is_calibrated: np.ndarray,
    ) -> Predictions:
        """Return the calibrator's predictions, with "gap" if a continuous target is known."""
        if site := self.calibrated_site:
            scores = replace(scores, values=scores.values - np.outer(is_calibrated, site.score_offset))
            site_fraction = np.where(is_calibrated, site.site_uncertainty, uncertainty.site_fraction)
            uncertainty = uncertainty._replace(site_fraction=site_fraction)
        predictions = self.calibrator.predict(scores, covariates, uncertainty)
        if isinstance(self.calibrator, RegressionCalibrator) and (targets := self._get_targets(phenotypes)) is not None:
            predictions["gap"] = self.calibrator.compute_gap(predictions["prediction"], targets, covariates)
        if site and site.errors:
            for key, values in site.errors.adjust_predictions(predictions).items():
                predictions[key] = np.where(is_calibrated, values, predictions[key])
        return predictions

    def _apply_target_range(self, predictions: Predictions) -> Predictions:
        """Add the mask "out_of_range", and keep the predictions and their bounds within the target's limits."""
        if self.target_range is None:
            return predictions
        clipped = {key: self.target_range.clip(predictions[key]) for key in ("prediction", "lower", "upper")}
        return predictions | clipped | {"out_of_range": self.target_range.find_outside(predictions["prediction"])}

    def _fit_optional_confounds(self, experiment: Experiment, train_indices: np.ndarray) -> OptionalConfounds | None:
        task, row_indices = experiment.task, subsample_rows(train_indices, _MAX_ROWS_FOR_CONFOUND_EFFECTS)
        confounds = [confound for confound in self.design.confounds if confound.column in task.default_confounds]

        def compute_outputs(phenotypes: pd.DataFrame) -> np.ndarray:
            source = self.preprocessor.transform(experiment.source, phenotypes)
            covariates = self.design.transform(phenotypes.iloc[row_indices], strict=False)
            scores = self.scorer.compute_scores(source, row_indices, covariates)
            return self.calibrator.compute_outputs(scores, covariates)

        return OptionalConfounds.fit(confounds, task.phenotypes, compute_outputs) if confounds else None

    def _fill_optional_confounds(self, phenotypes: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        if self.optional_confounds is None:
            return phenotypes, phenotypes[[]]
        return self.optional_confounds.fill_unknown(phenotypes)

    def _get_targets(self, phenotypes: pd.DataFrame) -> np.ndarray | None:
        """Return the target column if it is present and numeric."""
        column = phenotypes.get(self.target.name)
        return column.to_numpy(float) if column is not None and pd.api.types.is_numeric_dtype(column) else None

    def _encode_control_targets(self, phenotypes: pd.DataFrame) -> np.ndarray:
        if isinstance(self.calibrator, ProbabilityCalibrator):
            return np.tile(self.calibrator.control_targets, (len(phenotypes), 1))
        targets = self._get_targets(phenotypes)
        if targets is None or np.isnan(targets).any():
            raise MegamorphError(f"Calibration needs a number in the column {self.target.name!r} for every control.")
        return targets[:, None]

    def _fill_missing_sites(self, phenotypes: pd.DataFrame) -> pd.DataFrame:
        """Assign the rows that have no site to the calibrated site, if there is one."""
        column = self.design.site_column
        if not self.calibrated_site or not column:
            return phenotypes
        name = self.calibrated_site.name
        return phenotypes.assign(
            **{column: phenotypes[column].astype(object).fillna(name) if column in phenotypes else name}
        )

    def _find_calibrated_rows(self, phenotypes: pd.DataFrame) -> np.ndarray:
        if not self.calibrated_site or not self.design.site_column:
            return np.full(len(phenotypes), self.calibrated_site is not None)
        return encode_levels(phenotypes[self.design.site_column], [self.calibrated_site.name]) >= 0


def make_prediction_table(predictions: Predictions, target: TargetSpec) -> pd.DataFrame:
    """Return the columns that users see.

    With two classes, "score" is the positive class's log likelihood ratio. With more, it is that of the predicted class
    against the second best.
    """
    if not target.classes:
        keys = ("prediction", "sd", "lower", "upper", "gap")
        return pd.DataFrame({key: predictions[key] for key in keys if key in predictions})
    classes, log_ratios = np.array(target.classes), predictions["log_ratios"]
    probabilities = zip(classes, predictions["probabilities"].T, strict=True)
    return pd.DataFrame(
        {
            "prediction": classes[predictions["prediction"]],
            "score": log_ratios[:, 1] if len(classes) == 2 else np.diff(np.sort(log_ratios)[:, -2:])[:, 0],
            **{f"probability_{name}": values for name, values in probabilities},
            "set": ["|".join(classes[class_mask]) for class_mask in predictions["sets"]],
        }
    )
