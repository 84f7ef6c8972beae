"""Models learn nothing from test rows, and the features get no credit for site or for a confound."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from megamorph.geometry import Grid, Volume
from megamorph.learn.data.sources import ArraySource
from megamorph.learn.model_selection.cross_validation import predict_split
from megamorph.learn.model_selection.evaluation import evaluate_model
from megamorph.learn.model_selection.permutation import run_permutation_test
from megamorph.learn.model_selection.schemes import CV_SCHEMES, CrossValidationScheme
from megamorph.learn.model_selection.splitters import permute_participants
from megamorph.learn.models.registry import MODELS, load_learner
from megamorph.learn.preprocessing.decomposition import Reduction
from megamorph.learn.preprocessing.feature_selection import fit_with_feature_selection
from megamorph.stats.learners import REGIONAL_LEARNERS

CLASSIFIERS = {
    name: load_learner(name, REGIONAL_LEARNERS) for name, spec in MODELS.items() if spec.supports_classification
}
LEARNERS_WITH_FITTED_STEPS = {
    "univariate": partial(fit_with_feature_selection, learner=CLASSIFIERS["gp"], method="univariate", keep=0.2),
    "margin": partial(fit_with_feature_selection, learner=CLASSIFIERS["gp"], method="margin", keep=0.2),
    "pca": load_learner("svm", reduction=Reduction("pca", 5)),
    "ica": load_learner("lda", reduction=Reduction("ica", 5)),
} | {name: CLASSIFIERS[name] for name in ("gp", "gp-rbf", "svm", "knn", "tree", "semi-supervised")}


def make_image_source(features):
    layout = Volume(np.arange(64).reshape(4, 4, 4, 1), Grid.from_center(4, 4))
    return ArraySource({"x": features.astype(np.float32)}, {"x": layout})


def get_estimates(evaluation):
    return {name: samples[0] for name, samples in evaluation.metric_samples.items()}


def cross_validate(experiment, n_splits=3):
    return get_estimates(evaluate_model(experiment, CrossValidationScheme(n_splits=n_splits)))


@pytest.mark.parametrize("model", CLASSIFIERS)
def test_site_confounded_labels_score_at_chance(make_experiment, model):
    """The features are noise with a large offset between two sites, whose labels are 90/10 and 10/90."""
    rng, row_indices = np.random.default_rng(0), np.arange(900)
    site = row_indices % 2
    features = rng.normal(size=(900, 64)) + 2 * rng.normal(size=(2, 64))[site]
    labels = site ^ (row_indices % 20 < 2)
    experiment = make_experiment(features, CLASSIFIERS[model], test_mask=row_indices >= 100, label=labels, site=site)
    evaluation = evaluate_model(replace(experiment, source=make_image_source(features)), CrossValidationScheme())
    metrics = get_estimates(evaluation)
    assert metrics["auc"] == pytest.approx(0.5, abs=0.09)
    assert metrics["balanced_accuracy"] == pytest.approx(0.5, abs=0.08)
    assert metrics["baseline_auc"] == pytest.approx(0.9)
    assert not evaluation.has_signal


@pytest.mark.parametrize("scheme_name", CV_SCHEMES)
@pytest.mark.parametrize("is_classification", [True, False])
def test_noise_scores_at_chance_in_every_scheme(make_experiment, scheme_name, is_classification):
    scheme = CrossValidationScheme(scheme_name, n_repeats=4 if scheme_name in ("split-half", "bootstrap") else None)
    estimates = []
    for seed in range(2 if scheme_name == "loo" and is_classification else 6):
        rng, site = np.random.default_rng(seed), np.arange(120) % 3
        features = rng.normal(size=(120, 150)) + rng.normal(size=(3, 150))[site]
        target = site + rng.normal(size=120)
        experiment = make_experiment(features, target=target > 1 if is_classification else target, site=site)
        evaluation = evaluate_model(experiment, scheme, closed_form=scheme_name == "loo")
        assert not evaluation.has_signal
        estimates.append(get_estimates(evaluation)[evaluation.primary_metric])
    assert np.mean(estimates) == (pytest.approx(0.5, abs=0.12) if is_classification else pytest.approx(0, abs=0.18))


def test_nonlinear_confound_gives_features_no_credit(make_experiment):
    rng = np.random.default_rng(0)
    age = rng.uniform(-2, 2, 1000)
    features = rng.normal(size=(1000, 20)) + np.exp(age)[:, None]
    is_patient = rng.random(1000) < expit(np.exp(age) - 2)
    unadjusted = cross_validate(make_experiment(features, is_patient=is_patient, age=age))
    adjusted = cross_validate(make_experiment(features, confounds=["age"], is_patient=is_patient, age=age))
    assert unadjusted["auc"] > 0.8
    assert adjusted["baseline_auc"] > 0.8
    assert adjusted["auc"] == pytest.approx(0.5, abs=0.05)
    assert adjusted["balanced_accuracy"] == pytest.approx(0.5, abs=0.05)


def test_site_confounded_multiclass_labels_score_at_chance(make_experiment):
    rng, site = np.random.default_rng(0), np.arange(900) % 3
    labels = np.array(list("abc"))[np.where(rng.random(900) < 0.7, site, rng.integers(3, size=900))]
    features = rng.normal(size=(900, 20)) + 2 * rng.normal(size=(3, 20))[site]
    metrics = cross_validate(make_experiment(features, group=labels, site=site))
    assert (metrics["auc"], metrics["balanced_accuracy"]) == pytest.approx((1 / 2, 1 / 3), abs=0.06)


def test_baseline_of_many_small_sites_is_not_inflated(make_experiment):
    rng, site = np.random.default_rng(0), np.arange(600) % 60
    features, site_log_odds = rng.normal(size=(600, 5)), 2 * rng.normal(size=60)[site]

    def evaluate_target(target):
        return cross_validate(make_experiment(features, target=target, site=site), n_splits=2)

    null_metrics = evaluate_target(rng.random(600) < 0.5)
    assert (null_metrics["baseline_auc"], null_metrics["pooled_auc"]) == pytest.approx((0.5, 0.5), abs=0.06)
    is_patient = rng.random(600) < expit(site_log_odds)
    assert -0.06 < evaluate_target(is_patient)["baseline_auc"] - roc_auc_score(is_patient, site_log_odds) < 0.01
    assert evaluate_target(rng.normal(size=600))["baseline_r"] < 0.15


def test_splits_keep_a_participants_scans_together(make_experiment):
    rng, participant_ids = np.random.default_rng(0), np.repeat(np.arange(100), 3)
    features = rng.normal(size=(100, 200))[participant_ids] + 0.1 * rng.normal(size=(300, 200))
    target, site = rng.normal(size=100)[participant_ids], np.arange(300) // 20 % 3
    experiment = make_experiment(features, participant_ids=participant_ids, target=target, site=site)
    splits = [split for name in CV_SCHEMES for split in CrossValidationScheme(name).make_splits(experiment.task)]
    splits += CrossValidationScheme().make_splits(replace(experiment.task, test_mask=np.arange(300) % 7 == 0))
    for train_rows, test_rows in splits:
        assert not {*participant_ids[train_rows]} & {*participant_ids[test_rows]}
    assert abs(cross_validate(experiment)["r"]) < 0.3


@pytest.mark.parametrize("learner", LEARNERS_WITH_FITTED_STEPS.values(), ids=LEARNERS_WITH_FITTED_STEPS)
def test_fit_ignores_test_fold_labels_and_other_test_rows(make_experiment, learner):
    """Each fold also fits imputation, scaling, a confound, and ComBat on the controls."""
    rng, row_indices = np.random.default_rng(0), np.arange(80)
    site, age, is_patient = row_indices % 2, rng.normal(size=80), row_indices // 2 % 2 == 0
    features = rng.normal(size=(80, 30)) + is_patient[:, None] * 0.5 + site[:, None]
    features[rng.random(features.shape) < 0.05] = np.nan

    def predict_test_rows(features, is_patient, age):
        experiment = make_experiment(
            features,
            learner,
            confounds=["age"],
            protected_columns=[],
            control_mask=~is_patient,
            is_patient=is_patient,
            site=site,
            age=age,
        )
        experiment = replace(experiment, source=ArraySource({"x": features}, tabular_names=["x"]))
        return predict_split(experiment, (row_indices[:60], row_indices[60:]))["log_ratios"]

    expected, is_shifted = predict_test_rows(features, is_patient, age), row_indices >= 70
    np.testing.assert_array_equal(predict_test_rows(features, is_patient ^ (row_indices >= 60), age), expected)
    shifted = predict_test_rows(features + 9 * is_shifted[:, None], is_patient, age + 3 * is_shifted)
    np.testing.assert_allclose(shifted[:10], expected[:10], atol=1e-6)


def test_semi_supervised_fit_ignores_unlabeled_rows_of_test_set_and_held_out_site(make_experiment):
    rng, site = np.random.default_rng(0), np.arange(90) % 3
    features, target = rng.normal(size=(90, 30)), np.where(np.arange(90) < 60, rng.normal(size=90), np.nan)
    experiment = make_experiment(features, CLASSIFIERS["semi-supervised"], target=target, site=site)
    with_test_set = replace(experiment, task=replace(experiment.task, test_mask=np.arange(90) % 10 < 3))
    assert evaluate_model(with_test_set, CrossValidationScheme()).details["unlabelled"] == 21
    train_rows, test_rows = CrossValidationScheme("site").make_splits(experiment.task)[0]
    assert set(site[experiment.task.get_unlabeled_indices(train_rows, test_rows)]) == set(site[train_rows])


@pytest.mark.slow
def test_permutation_p_values_are_uniform_under_the_null(make_experiment):
    p_values = []
    for seed in range(60):
        rng, site = np.random.default_rng(seed), np.arange(30) % 2
        features, target = rng.normal(size=(30, 3)) + site[:, None], rng.normal(size=30) + 3 * site
        experiment = make_experiment(features, test_mask=np.arange(30) >= 16, target=target, site=site)
        p_values.append(run_permutation_test(experiment, CrossValidationScheme(seed=seed), 4)["p"])
    rank_counts = np.bincount(np.rint(np.array(p_values) * 5).astype(int), minlength=6)[1:]
    assert stats.chisquare(rank_counts).pvalue > 0.01


def test_permutation_exchanges_whole_participants_within_sites():
    participant_ids = np.repeat(np.arange(40), np.arange(40) % 3 + 1)
    sites = participant_ids % 2
    source_rows = permute_participants(participant_ids, sites, seed=0)
    assert sorted(source_rows) == list(range(len(participant_ids)))
    assert (sites[source_rows] == sites).all()
    assert len(set(zip(participant_ids, participant_ids[source_rows], strict=True))) == 40
    assert (source_rows != np.arange(len(participant_ids))).mean() > 0.5


@pytest.mark.parametrize("protected_columns", [None, []], ids=["plain", "combat"])
def test_constant_columns_and_single_scan_site_give_no_nan(make_experiment, protected_columns):
    rng = np.random.default_rng(0)
    site, target = np.r_[2, np.arange(39) % 2], rng.normal(size=40)
    features = rng.normal(size=(40, 30)) + target[:, None]
    features[:, 0], features[site == 0, 1], features[:, 2] = 7, 3, site
    experiment = make_experiment(
        {"x": features, "constant": np.ones((40, 3))}, protected_columns=protected_columns, target=target, site=site
    )
    evaluation = evaluate_model(experiment, CrossValidationScheme(n_splits=3))
    assert all(np.isfinite(values).all() for values in evaluation.predictions.values())
    assert get_estimates(evaluation)["r"] > 0.9


def test_levels_that_differ_only_in_case_are_distinct(make_experiment):
    genotypes = np.tile(["AA", "Aa", "aa"], 6)
    task = make_experiment(np.eye(18), confounds=["confound"], genotype=genotypes, confound=genotypes).task
    assert task.count_class_participants(task.labeled_indices) == {"AA": 6, "Aa": 6, "aa": 6}
    assert np.linalg.matrix_rank(task.fit_design(task.labeled_indices).transform(task.phenotypes)) == 3
