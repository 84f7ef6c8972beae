"""ComBat, against neuroCombat and planted effects."""

import numpy as np
import pandas as pd
import pytest
from neuroCombat import neuroCombat

from megamorph.learn.data.sources import ArraySource
from megamorph.learn.model_selection.evaluation import evaluate_model
from megamorph.learn.model_selection.schemes import CrossValidationScheme
from megamorph.learn.preprocessing.combat import ComBat
from megamorph.learn.preprocessing.preprocessor import Preprocessor


def simulate_sites(n_samples=120, n_features=60):
    """Return features with site effects and a unit disease effect in the first 10 columns, and their phenotypes."""
    rng = np.random.default_rng(0)
    site = rng.choice(3, n_samples, p=[0.5, 0.3, 0.2])
    age, is_patient = rng.normal(size=n_samples) + site, (rng.random(n_samples) < 0.2 + 0.3 * site).astype(int)
    features = rng.normal(size=(n_samples, n_features)) * rng.uniform(0.5, 2, (3, n_features))[site]
    features += rng.normal(size=(3, n_features))[site]
    features += np.outer(age, rng.normal(size=n_features)) + np.outer(is_patient, np.arange(n_features) < 10)
    return features, pd.DataFrame({"site": site, "age": age, "is_patient": is_patient})


@pytest.mark.filterwarnings("ignore::DeprecationWarning:neuroCombat")
def test_blockwise_combat_matches_neurocombat():
    features, phenotypes = simulate_sites()
    reference = neuroCombat(features.T, phenotypes, "site", categorical_cols=["is_patient"], continuous_cols=["age"])
    site_codes = phenotypes["site"].to_numpy()
    covariates = np.column_stack([np.ones(len(phenotypes)), phenotypes[["age", "is_patient"]]])
    combat = ComBat.fit(np.array_split(features, 7, axis=1), site_codes, covariates)
    actual = combat.transform(features, slice(None), site_codes, covariates)
    np.testing.assert_allclose(actual, reference["data"].T, atol=1e-6, rtol=0)


@pytest.mark.parametrize("controls_only", [False, True])
def test_combat_removes_site_effects_and_preserves_disease_effect(controls_only):
    features, phenotypes = simulate_sites(1500)
    source, row_indices = ArraySource({"x": features}), np.flatnonzero(phenotypes["is_patient"] <= 1 - controls_only)
    targets = phenotypes[["is_patient"]].to_numpy(float)[row_indices]
    preprocessor = Preprocessor.fit(source, row_indices)
    preprocessor = preprocessor.fit_combat(source, row_indices, phenotypes, "site", ["age"], targets)
    harmonized = preprocessor.transform(source, phenotypes.drop(columns="is_patient")).read("x", np.arange(1500))
    site_indicators = [phenotypes["site"] == 1, phenotypes["site"] == 2]
    design_matrix = np.column_stack([np.ones(1500), phenotypes[["is_patient", "age"]], *site_indicators])
    effects = np.linalg.lstsq(design_matrix, harmonized)[0]
    assert effects[1, :10].mean() == pytest.approx(1, abs=0.15)
    assert np.abs(effects[3:]).mean() < 0.15


def test_harmonized_model_detects_disease_effect(make_experiment):
    features, phenotypes = simulate_sites(300)
    columns = phenotypes[["is_patient", "site", "age"]]
    experiment = make_experiment(features, confounds=["age"], protected_columns=[], **columns)
    assert evaluate_model(experiment, CrossValidationScheme(n_splits=3)).metric_samples["auc"][0] > 0.88
