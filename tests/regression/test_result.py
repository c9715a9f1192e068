"""Intervals, residuals, predictions and reports."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, stats

import expfam_jax as ef
from tests.checks import assert_close
from tests.regression.truth import design, peer

F = ef.families
CUT = stats.chi2.ppf(0.95, 1)


@pytest.fixture
def counts(rng):
    X = design(rng)
    return X, rng.poisson(np.exp(X @ [1.0, 0.5, -0.4]))


def test_against_statsmodels(counts):
    result, other = ef.glm(F.poisson(), *counts), peer("Poisson", "Log", *counts)
    for kind in ("deviance", "pearson", "response", "working"):
        assert_close(result.residuals(kind), getattr(other, f"resid_{kind}"), 1e-7)
    assert_close(result.pvalues, other.pvalues, 1e-4)
    assert_close(result.confint(0.9), other.conf_int(0.1), 1e-6)
    assert_close(result.bic, other.bic_llf)
    expected = other.get_prediction(counts[0]).summary_frame(0.2).to_numpy().T
    assert_close(np.array(result.predict(counts[0], interval=0.8)), expected, 1e-6)
    assert_close(result.predict(counts[0], scale="link"), counts[0] @ other.params, 1e-7)


def test_least_squares_intervals_are_exact(rng):
    X, y = design(rng, 12), rng.normal(size=12)
    result, other = ef.glm(F.normal(), X, y), sm.OLS(y, X).fit()
    assert_close(result.pvalues, other.pvalues, 1e-8)
    assert_close(result.confint(), other.conf_int(), 1e-8)
    found = result.predict(X, interval="prediction")
    assert_close(np.c_[found.low, found.high], other.get_prediction(X).conf_int(obs=True), 1e-8)
    assert_close(result.confint(method="profile"), other.conf_int(), 1e-6)


@pytest.mark.parametrize("cov", ["model", "hc1"])
def test_a_constant_response_has_no_significant_slope(rng, cov):
    for level in rng.uniform(1, 9, 10):
        result = ef.glm(F.normal(), design(rng, 12), np.full(12, level), cov=cov)
        assert (result.pvalues[1:] > 0.05).all()


def test_a_profile_ends_where_the_deviance_has_risen_enough(counts):
    X, y = counts
    result = ef.glm(F.poisson(), X, y)
    for (j, _), end in np.ndenumerate(result.confint(method="profile")):
        held = peer("Poisson", "Log", np.delete(X, j, axis=1), y, offset=end * X[:, j])
        assert_close(held.deviance - result.deviance, CUT, 1e-6)


def test_a_profile_bounds_an_infinite_coefficient_on_one_side():
    X = np.column_stack([np.ones(4), [0, 0, 1, 1], np.zeros(4)])
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        ends = ef.glm(F.poisson(), X, [1, 5, 0, 0]).confint(method="profile")
    upper = optimize.brentq(lambda b: 12 * np.log1p(np.exp(b)) - CUT, -9, 9)
    assert_close(ends[1:], [[-np.inf, upper], [np.nan, np.nan]], 1e-6)


def test_an_interval_stops_at_the_end_of_the_range():
    X = np.column_stack([np.ones(6), np.arange(6)])
    found = ef.glm(F.poisson(), X, [1, 1, 4, 3, 6, 5], link="identity").predict(X, interval=True)
    assert found.low[0] == 0
    assert_close(found.high - found.value, stats.norm.ppf(0.975) * found.stderr)


def test_the_null_model_has_an_intercept_only_if_the_design_does(counts):
    X, y = counts
    bare = 2 * (stats.poisson.logpmf(y, y) - stats.poisson.logpmf(y, 1)).sum()
    assert_close(ef.glm(F.poisson(), X[:, 1:], y).null_deviance, bare)
    expected = peer("Poisson", "Log", X[:, :1], y).deviance
    assert_close(ef.glm(F.poisson(), 3 * X[:, ::-1], y).null_deviance, expected)


def test_predictions_match_columns_by_name_and_keep_the_offset(counts):
    frame = pd.DataFrame(counts[0], columns=[*"abc"])
    result = ef.glm(F.poisson(), frame, counts[1], offset=np.ones(60))
    assert_close(result.predict(frame[[*"cab"]], offset=1), result.fitted)
    with pytest.raises(ValueError, match="had an offset"):
        result.predict(frame)
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        result.predict(frame[["a", "c"]], offset=1)


def test_the_summary_reads_like_rs():
    frame = pd.DataFrame({"y": [1, 3, 8, 4], "g": [*"aabb"]})
    result = ef.glm(F.poisson(), "y ~ g", data=frame)
    lines = [" ".join(line.split()) for line in result.summary().splitlines()]
    assert lines[:2] == ["y ~ g", "poisson(), log link: CONVERGED, n = 4"]
    assert "term Estimate Std. Error z value Pr(>|z|)" in lines
    assert "Intercept 0.693147 0.5 1.38629 0.165657" in lines
    assert f"Residual deviance: {result.deviance:.6g} on 2 degrees of freedom" in lines
    assert "g[T.b]=1.09861" in repr(result)
    with pytest.raises(ValueError, match="level 'c'"):
        result.predict(pd.DataFrame({"g": ["c"]}))
