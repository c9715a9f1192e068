"""Whether a maximum exists, and the limits where it does not."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import expfam_jax as ef
from tests.checks import assert_close
from tests.regression import cones
from tests.regression.truth import assert_matches, design, peer

F, Status = ef.families, ef.Status
KINDS = {
    "poisson": (F.poisson(), {}),
    "binomial": (F.bernoulli(), {"trials": 2}),
    "multinomial": (F.categorical(3), {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_agrees_with_linear_programs(rng, kind):
    (family, options), (X, y) = KINDS[kind], cones.designs(rng, 250, 12, 4, kind)
    expected = np.array([cones.limits(*one, kind) for one in zip(X, y, strict=True)])
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.glm(family, X, y, **options)
    coef = result.coef.reshape(250, -1)
    np.testing.assert_array_equal(np.where(np.isfinite(coef), 0, coef), expected)
    np.testing.assert_array_equal(result.status, (expected != 0).any(1))
    assert result.converged.sum() > 5
    # At the supremum, as at a maximum, the residuals are orthogonal to the columns.
    residuals = result.residuals("response").reshape(250, 12, -1)
    assert_close(X.mT @ residuals, 0, atol=1e-7)
    assert_close(result.predict(X), result.fitted, 1e-9, 1e-12)


def test_a_separation_is_found_beside_rows_that_are_all_but_separated(rng):
    x, flag = rng.normal(size=(250, 12)), np.tile(np.arange(12) >= 9, (250, 1))
    x[:, :4] = x[:, :1] + np.arange(4) * 10 ** rng.uniform(-3, -1, (250, 1))
    y = np.where(np.arange(12) < 4, np.arange(12) % 2, (x > x[:, :1]) & ~flag)
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.glm(F.bernoulli(), np.stack([x**0, x, x * x, flag], -1), 2 * y, trials=2)
    np.testing.assert_array_equal(result.status, Status.NO_MLE)
    np.testing.assert_array_equal(result.coef[:, 3], -np.inf)


def test_a_coefficient_of_rows_that_are_all_but_certain_is_right_or_refused(rng):
    """Two flagged rows balance in their tails, where the standard error is up to e⁴⁰."""
    X, far = np.zeros((250, 12, 4)), np.linspace(5, 80, 250)
    X[:, :10, :3], X[:, 10:, 3] = design(rng, 5, 3).repeat(2, 0), [1, 3]
    X[:, 10:, 0], y = np.outer(far, [1, -1]), np.tile([1, 2] * 5 + [2, 0], (250, 1))
    with pytest.warns(ef.FitWarning, match="IMPRECISE"):
        result = ef.glm(F.bernoulli(), X, y, trials=2)
    assert result.converged[far < 20].all()
    # With an intercept of log 3 and c = 3^−far, the balance is c e^−β = 3 c e^3β.
    assert_close(result.coef[result.converged, 3], -np.log(3) / 4, atol=0.05)


def test_a_count_whose_mean_underflows_has_a_finite_likelihood(rng):
    X, y = rng.normal(size=(250, 12, 4)), rng.poisson(1e6, (250, 12))
    X[..., 0], X[:, 0, 0], y[:, 0] = 1, -100, 1
    result = ef.glm(F.poisson(), X, y)
    z = (X * result.coef[:, None]).sum(-1)
    assert_close(result.log_likelihood, (y * z - np.exp(z) - special.gammaln(y + 1)).sum(1), 1e-6)


def test_a_prediction_has_a_limit_only_outside_the_gap():
    X = np.column_stack([np.ones(4), [1, 2, 5, 6]])
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.glm(F.bernoulli(), X, [0, 0, 1, 1])
    new = np.column_stack([np.ones(5), [-9, 2, 3, 5, 9]])
    assert_close(result.predict(new), [0, 0, np.nan, 1, 1])
    assert result.log_likelihood == 0


@pytest.mark.parametrize("overlap", [1e-3, 1e-9])
def test_the_least_overlap_gives_a_maximum(overlap):
    x, y = np.array([-2, -1, overlap, -overlap, 1, 2]), np.array([0, 0, 0, 1, 1, 1])
    slope = optimize.brentq(lambda b: x[3:] @ special.expit(-b * x[3:]), 0, 100, xtol=1e-13)
    result = ef.glm(F.bernoulli(), np.column_stack([np.ones(6), x]), y)
    assert result.converged
    assert_close(result.coef, [0, slope], 1e-6, 1e-6)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("far", [1e3, 1e8, -1e30])
def test_a_far_out_point_that_is_fitted_well_changes_nothing(rng, link, far):
    X = design(rng, 40, 2)
    y = rng.binomial(1, special.expit(2 * X[:, 1]))
    alone = ef.glm(F.bernoulli(), X, y, link=link)
    result = ef.glm(F.bernoulli(), np.r_[X, [[1, far]]], np.r_[y, far > 0], link=link)
    assert result.converged
    for field in ("coef", "stderr", "deviance", "pearson_chi2"):
        assert_close(getattr(result, field), getattr(alone, field), 1e-6)


@pytest.mark.parametrize("far", [1e3, 1e9])
def test_a_far_out_point_that_contradicts_the_rest(rng, far):
    X = design(rng, 40, 2)
    X, y = np.r_[X, [[1, far]]], np.r_[X[:, 1] > 0, 0]
    result = ef.glm(F.bernoulli(), X, y)
    assert result.converged
    assert_close(X.T @ (y - special.expit(X @ result.coef)), 0, atol=1e-6)


def test_a_count_whose_mean_is_zero_at_a_finite_predictor():
    """Under the identity link the first dose's mean is 0, which leaves one free coefficient."""
    X, y = np.column_stack([np.ones(6), [0, 0, 1, 1, 2, 2]]), np.array([0, 0, 1, 0, 5, 6])
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.glm(F.poisson(), X, y, link="identity")
    assert_close(result.coef, [0, 2], atol=1e-8)
    assert_close(result.log_likelihood, stats.poisson.logpmf(y, 2 * X[:, 1]).sum(), 1e-6)
    assert np.isnan(result.stderr).all()


def test_a_start_is_found_without_an_intercept(rng):
    X = rng.lognormal(0, 2, (40, 3))
    y = rng.gamma(1, X @ [1, 0.01, 2] + 0.1)
    result = ef.glm(F.gamma(), X, y, link="identity", offset=0.1)
    offset = np.full(40, 0.1)
    assert_matches(result, peer("Gamma", "Identity", X, y, offset=offset, start=result.coef))


def test_a_normal_mean_that_the_log_link_cannot_reach():
    X, y = np.column_stack([np.ones(6), [0, 0, 0, 1, 1, 1]]), np.array([1, 2, 6, 1, -2, -1])
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.glm(F.normal(), X, y, link="log")
    assert_close(result.coef, [np.log(3), -np.inf], 1e-7)
    assert_close(result.deviance, 14 + 6)


def test_a_group_of_zeros_under_the_identity_link(rng):
    """Least squares puts its mean on the wall, to rounding on either side."""
    X = np.column_stack([np.ones(10), np.arange(10) >= 5])
    y = rng.poisson(3, (40, 10)) * X[:, 1]
    with pytest.warns(ef.FitWarning, match="NO_MLE: 40"):
        result = ef.glm(F.poisson(), X, y, link="identity")
    assert_close(result.coef, np.c_[np.zeros(40), y.sum(1) / 5], 1e-7, 1e-8)
    ends = result[0].confint(method="profile")[0]
    assert_close(ends, [0, stats.chi2.ppf(0.95, 1) / 10], 1e-6, 1e-8)
