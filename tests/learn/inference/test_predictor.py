"""Prediction intervals, calibration to a site and missing values, against planted truth."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from megamorph.learn.data.sources import ArraySource
from megamorph.learn.inference.intervals import TargetRange
from megamorph.learn.inference.training import fit_predictor
from megamorph.learn.models.multiple_kernel import fit_linear_process
from megamorph.learn.models.registry import load_learner

MEASURE_COUNT = 12


def make_source(features):
    return ArraySource({"x": features}, tabular_names=["x"])


def simulate_measures(rng, age, noise_std=15):
    return age[:, None] + noise_std * rng.normal(size=(len(age), MEASURE_COUNT))


def find_covered(predictions, values):
    return ((predictions["lower"] <= values) & (values <= predictions["upper"])).to_numpy()


@pytest.fixture(scope="module")
def train_predictor(make_experiment):
    """Return a function that fits a self-contained predictor on measures. Its keywords are as in `make_experiment`."""

    def train(features, model=None, default_confounds=(), **options):
        learner = load_learner(model) if model else fit_linear_process
        experiment = make_experiment(features, learner, confounds=default_confounds, **options)
        task, row_indices = replace(experiment.task, default_confounds=default_confounds), np.arange(len(features))
        experiment = replace(experiment, task=task, source=make_source(features))
        predictor = fit_predictor(experiment, row_indices, for_unseen_sites=True).predictor
        return predictor.to_serializable(experiment, row_indices)

    return train


@pytest.fixture(scope="module")
def age_predictor(train_predictor):
    """A predictor trained at six sites, each of which has a narrow range of ages."""
    rng, site = np.random.default_rng(0), np.arange(420) % 6
    age = 25 + 8 * site + rng.uniform(-4, 4, 420)
    return train_predictor(simulate_measures(rng, age), age=age, site=site)


def test_interval_width_follows_site_and_prediction(train_predictor):
    rng, site = np.random.default_rng(0), np.arange(4000) % 8
    features = rng.normal(size=(4000, 3))
    is_high = features[:, 0] > 0
    values = 10 * features[:, 0] + rng.normal(size=4000) * np.where(site == 0, 3, 1) * np.exp(
        features[:, 0].clip(-1, 1)
    )
    predictor = train_predictor(features[:800], value=values[:800], site=site[:800])
    predictions = predictor.predict(make_source(features[800:]), pd.DataFrame({"site": site[800:]}))
    is_covered = find_covered(predictions, values[800:])
    for mask in (site == 0, site > 0, is_high, ~is_high):
        assert 0.91 < is_covered[mask[800:]].mean() < 0.985


def test_fit_for_unseen_sites_has_no_rbf_terms(train_predictor):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(150, 2))
    predictor = train_predictor(features, "gp", value=np.square(features).sum(axis=1), site=np.arange(150) % 5)
    assert (list(predictor.scorer.rbf_terms), predictor.pooled_predictor.scorer.rbf_terms) == (["x"], {})


def test_bounds_respect_zero_and_a_ceiling(train_predictor):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 3))
    score = (22 + 9 * features[:, 0] + 5 * rng.normal(size=200)).round().clip(0, 30)
    predictions = train_predictor(features, score=score).predict(make_source(features), pd.DataFrame(index=range(200)))
    assert (predictions["lower"].min(), predictions["prediction"].max(), predictions["upper"].max()) == (0, 30, 30)
    assert find_covered(predictions, score).mean() > 0.92


def test_target_range_discloses_no_extreme_value():
    ages = np.random.default_rng(0).uniform(20, 80, 100)
    target_range = TargetRange.fit(ages, np.arange(100))
    assert (target_range.minimum, target_range.maximum) == (0, None)
    assert 10 < target_range.low < ages.min() < ages.max() < target_range.high < 90


def test_prediction_far_outside_training_range_is_marked(age_predictor):
    features = np.repeat([[8], [22], [68], [85]], MEASURE_COUNT, axis=1) + np.resize([15.0, -15], MEASURE_COUNT)
    predictions = age_predictor.predict(make_source(features * [[0.5], [1], [1], [1.1]]), pd.DataFrame(index=range(4)))
    assert predictions["note"].str.contains("outside the training range").tolist() == [True, False, False, True]
    assert predictions["outlier"].tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("model", ["gp", "ridge"])
def test_missing_measures_widen_intervals_without_bias(train_predictor, model):
    rng = np.random.default_rng(0)
    age = rng.uniform(20, 80, 1300)
    features = simulate_measures(rng, age, noise_std=8)
    predictor, phenotypes = train_predictor(features[:300], model, age=age[:300]), pd.DataFrame(index=range(1000))
    incomplete = np.where(rng.random((1000, MEASURE_COUNT)) < 0.5, np.nan, features[300:])
    complete, predictions = (predictor.predict(make_source(item), phenotypes) for item in (features[300:], incomplete))
    is_old = age[300:] > 65
    assert abs((predictions["prediction"] - age[300:])[is_old].mean()) < 2  # Mean imputation gives 11 years.
    assert 0.91 < find_covered(predictions, age[300:])[is_old].mean() < 0.99
    assert predictions["sd"].mean() / complete["sd"].mean() == pytest.approx(2**0.5, abs=0.2)
    first_row = predictor.predict(make_source(incomplete[7:8]), phenotypes[:1])
    assert first_row["sd"].item() == pytest.approx(predictions["sd"][7])


@pytest.mark.parametrize(("offset", "noise_std"), [(0, 15), (12, 15), (0, 35), (-12, 6)])
def test_calibration_estimates_offset_and_interval_of_an_unlike_site(age_predictor, offset, noise_std):
    """The new site is older than most training sites, and has its own scanner offset and noise."""
    rng = np.random.default_rng(1)
    age = rng.uniform(55, 65, 560)
    features = simulate_measures(rng, age, noise_std) + offset
    phenotypes = pd.DataFrame({"age": age, "site": "new"})
    calibrated = age_predictor.calibrate(make_source(features[:60]), phenotypes[:60], "new")
    before, after = (item.predict(make_source(features[60:]), phenotypes[60:]) for item in (age_predictor, calibrated))
    error_before, error_after = ((item["prediction"] - age[60:]).abs().mean() for item in (before, after))
    assert error_after < (0.7 if offset else 1.05) * error_before
    assert 0.9 < find_covered(after, age[60:]).mean() < 0.995
    assert abs(after["gap"].mean()) < noise_std / 10


@pytest.mark.parametrize("model", ["gp", "pls"])
def test_unknown_default_confound_widens_the_interval(train_predictor, model):
    rng = np.random.default_rng(0)
    age, sex, ability = rng.uniform(20, 80, 1300), rng.choice(["F", "M"], 1300), rng.normal(size=1300)
    features, score = simulate_measures(rng, age + 20 * ability), ability + 0.5 * (sex == "M")
    predictor = train_predictor(features[:300], model, ["age", "sex"], score=score[:300], age=age[:300], sex=sex[:300])
    phenotypes, source = pd.DataFrame({"age": age[300:], "sex": sex[300:]}), make_source(features[300:])
    variants = (phenotypes, phenotypes.assign(sex=1), phenotypes[[]])
    assert not any(map(predictor.validate_phenotypes, variants))
    known, recoded, bare = (predictor.predict(source, variant) for variant in variants)
    assert (known["sd"] < recoded["sd"]).all()
    assert (recoded["sd"] < bare["sd"]).all()
    assert recoded["note"].str.contains("sex is unknown").all()
    for predictions in (known, recoded, bare):
        assert find_covered(predictions, score[300:]).mean() > 0.93
        assert predictions["sd"].mean() == pytest.approx((predictions["prediction"] - score[300:]).std(), rel=0.15)


def test_unknown_default_confound_leaves_probabilities_calibrated(train_predictor):
    rng = np.random.default_rng(0)
    age, is_patient = rng.uniform(20, 80, 2400), np.arange(2400) % 2
    features = simulate_measures(rng, age + 12 * is_patient)
    predictor = train_predictor(features[:400], "gp", ["age"], is_patient=is_patient[:400], age=age[:400])
    scores = predictor.predict(make_source(features[400:]), pd.DataFrame(index=range(2000)))["score"].to_numpy()
    # A normal log likelihood ratio has a variance that equals the difference between the classes' means.
    assert scores[::2].var() == pytest.approx(scores[1::2].mean() - scores[::2].mean(), rel=0.35)
