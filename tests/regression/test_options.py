"""Weights, penalties and sandwiches."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats

import expfam_jax as ef
from tests.checks import assert_close
from tests.regression.truth import assert_matches, design, minimum, peer

F = ef.families


@pytest.fixture
def counts(rng):
    X = design(rng, 20)
    return X, rng.poisson(np.exp(X @ [1.0, 0.5, -0.4]))


@pytest.mark.parametrize("options", [{}, {"cov": "hc1"}, {"cov": "hc3"}, {"dispersion": "pearson"}])
def test_weights_are_repeated_rows(rng, counts, options):
    weights = rng.integers(0, 4, 20)
    repeated = ef.glm(F.poisson(), *(a.repeat(weights, axis=0) for a in counts), **options)
    X, y = (a.astype(float) for a in counts)
    X[weights == 0], y[weights == 0] = np.nan, -1
    result = ef.glm(F.poisson(), X, y, weights=weights, **options)
    for field in ("coef", "stderr", "n", "deviance", "null_deviance", "bic", "pvalues"):
        assert_close(getattr(result, field), getattr(repeated, field), 1e-7)


def test_var_weights_have_no_unit(rng):
    X, precision = design(rng), rng.uniform(0.5, 3, 60)
    y = rng.gamma(precision, np.exp(X @ [1.0, 0.5, -0.4]) / precision)
    other = peer("Gamma", "Log", X, y, var_weights=precision)
    result, rescaled = (
        ef.glm(F.gamma(), X, y, link="log", var_weights=unit * precision) for unit in (1, 1e-12)
    )
    assert_matches(result, other)
    assert_close(result.residuals("pearson"), other.resid_pearson, 1e-6)
    assert_close(result.residuals(), other.resid_deviance, 1e-6)
    for field in ("coef", "stderr", "log_likelihood"):
        assert_close(getattr(rescaled, field), getattr(result, field), 1e-8)


def test_three_ways_to_give_trials(rng):
    X = design(rng, 20)
    y = rng.binomial(7, special.expit(X @ [0.3, 1, -1]))
    other = peer("Binomial", "Logit", X, np.column_stack([y, 7 - y]))
    for result in (
        ef.glm(F.bernoulli(), X, y, trials=7),
        ef.glm(F.bernoulli(), X, y / 7, var_weights=np.full(20, 7)),
        ef.glm(F.binomial(7), X, y),
    ):
        assert_matches(result, other)
        assert_close(result.log_likelihood, other.llf)


def test_missing_values_are_left_out_on_request(rng, counts):
    X, y = (a.astype(float) for a in counts)
    offset = rng.normal(size=20)
    X[0, 1] = y[1] = offset[2] = np.nan
    result = ef.glm(F.poisson(), X, y, offset=offset, nan_policy="omit")
    assert_matches(result, peer("Poisson", "Log", X[3:], y[3:], offset=offset[3:]))
    np.testing.assert_array_equal(np.isnan(result.residuals()), np.arange(20) < 3)


def test_the_ridge(counts):
    (X, y), l2 = counts, np.array([0, 3, 20])

    def loss(beta):
        return l2 @ beta**2 / 2 - stats.poisson.logpmf(y, np.exp(X @ beta)).sum()

    result = ef.glm(F.poisson(), X, y, l2=l2)
    information = X.T * np.exp(X @ result.coef) @ X
    assert_close(result.coef, minimum(loss, np.zeros(3)), 1e-6)
    assert_close(result.cov, np.linalg.inv(information + np.diag(l2)), 1e-6)
    assert_close(result.df, np.trace(result.cov @ information), 1e-6)


def test_a_ridge_identifies_and_bounds_only_the_columns_that_it_covers():
    X = np.column_stack([np.ones(4), [0, 0, 1, 1], [0, 0, 1, 1]])
    result = ef.glm(F.poisson(), X, [1, 5, 0, 0], l2=[0, 1, 1])
    assert result.converged
    assert_close(result.coef[1], result.coef[2])
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.glm(F.poisson(), X, [1, 5, 0, 0], l2=[0, 1, 0])
    assert_close(result.coef, [np.log(3), 0, -np.inf], atol=1e-9)


def test_firth_adds_a_half_to_each_cell():
    X, counts = np.array([[1, 0], [1, 1]]), np.array([[4, 0, 2], [0, 3, 0]])
    odds = np.log((counts[:, 1:] + 0.5) / (counts[:, :1] + 0.5))
    result = ef.glm(F.multinomial(3), X, counts, firth=True)
    assert_close(result.coef, np.linalg.solve(X, odds).T, 1e-7)


def test_firths_penalty_under_another_link(rng):
    X = design(rng, 20)
    y = X[:, 1] > 0

    def loss(beta):
        z = X @ beta
        weights = np.exp(2 * stats.norm.logpdf(z) - special.log_ndtr(z) - special.log_ndtr(-z))
        penalty = np.linalg.slogdet(X.T * weights @ X)[1] / 2
        return -special.log_ndtr(np.where(y, z, -z)).sum() - penalty

    result = ef.glm(F.bernoulli(), X, y, link="probit", firth=True)
    assert_close(result.coef, minimum(loss, np.zeros(3)), 1e-5)


@pytest.mark.parametrize("cov", ["hc1", "hc3", "cluster"])
def test_sandwiches_of_least_squares(rng, cov):
    X, y, cluster = design(rng), rng.normal(size=60), rng.integers(0, 7, 60)
    if cov == "cluster":
        result = ef.glm(F.normal(), X, y, cov="hc1", cluster=pd.Series(cluster).astype(str))
        other = sm.OLS(y, X).fit(cov_type="cluster", cov_kwds={"groups": cluster})
    else:
        result, other = ef.glm(F.normal(), X, y, cov=cov), sm.OLS(y, X).fit(cov_type=cov)
    assert_close(result.cov, other.cov_params(), 1e-8)


def test_firths_penalty_with_a_far_out_row_has_two_minima():
    X = np.column_stack([np.ones(12), [*np.linspace(-1.5, 1.5, 11), 35]])
    y = np.array([0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 1, 1])

    def loss(beta):
        p = special.expit(X @ beta)
        return -stats.bernoulli.logpmf(y, p).sum() - np.linalg.slogdet(X.T * p * (1 - p) @ X)[1] / 2

    flat, steep = (minimum(loss, [0, slope]) for slope in (0.05, 2))
    assert loss(steep) < loss(flat) - 1
    assert_close(ef.glm(F.bernoulli(), X, y, firth=True).coef, steep, 1e-5)
