"""Each kind of family and link, against statsmodels or a likelihood written out with SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import expfam_jax as ef
from tests.checks import assert_close
from tests.regression.truth import assert_matches, design, minimum, peer
from tests.slow import needs_every_family

F = ef.families
BETA = np.array([1.0, 0.5, -0.4])
OWN_POISSON = ef.Family(jnp.exp, lambda x: x)


@pytest.mark.parametrize("link", ["Sqrt", "Identity"])
def test_counts_under_links_with_a_wall(rng, link):
    X = design(rng)
    y = rng.poisson(3 * X @ BETA + 1)
    result, other = ef.glm(F.poisson(), X, y, link=link.lower()), peer("Poisson", link, X, y)
    assert_matches(result, other)
    assert_close(result.log_likelihood, other.llf)


def test_tweedie(rng):
    X = design(rng)
    y = rng.gamma(rng.poisson(np.exp(X @ BETA - 1)) * 1.0)
    result = ef.glm(F.tweedie(1.5), X, y)
    assert_matches(result, peer("Tweedie", "Log", X, y, 1.5))

    def loss(log_dispersion):
        family = F.tweedie(1.5, np.exp(log_dispersion))
        return -family.log_prob(family.natural(mean=result.fitted), y).sum()

    best = optimize.minimize_scalar(loss, (-1, 1), tol=1e-10)
    by_likelihood = ef.glm(F.tweedie(1.5), X, y, dispersion="ml")
    assert_close(by_likelihood.dispersion, np.exp(best.x), 1e-6)
    assert_close(by_likelihood.log_likelihood, -best.fun)


def test_a_channel_with_known_noise_is_least_squares(rng):
    signal = rng.choice([-1.0, 1.0], 41)
    S = np.column_stack([signal[1:], signal[:-1]])
    y = S @ [0.8, -0.3] + rng.normal(0, 0.5, 40)
    for result in ef.glm(F.normal(0.25), S, y), ef.glm(F.normal(), S, y, dispersion=0.25):
        assert_close(result.coef, np.linalg.solve(S.T @ S, S.T @ y))
        assert_close(result.cov, 0.25 * np.linalg.inv(S.T @ S))
        assert_close(result.log_likelihood, stats.norm.logpdf(y, S @ result.coef, 0.5).sum())
        assert_close(result.pvalues, 2 * stats.norm.sf(abs(result.statistic)))
        assert result.df == 2


@pytest.mark.parametrize(("method", "lost"), [("ml", 0), ("cox_reid", 3)])
def test_the_normals_variance_by_likelihood(rng, method, lost):
    X, y, precision = design(rng), rng.normal(size=60), rng.uniform(0.5, 2, 60)
    result = ef.glm(F.normal(), X, y, var_weights=precision, dispersion=method)
    residuals = sm.WLS(y, X, precision).fit().resid
    assert_close(result.dispersion, precision @ residuals**2 / (60 - lost))
    deviations = np.sqrt(result.dispersion / precision)
    assert_close(result.log_likelihood, stats.norm.logpdf(residuals, 0, deviations).sum())


def test_a_size_for_each_fit(rng):
    X, sizes = design(rng), np.array([0.5, 2, 40])
    y = rng.negative_binomial(sizes[:, None], 1 / (1 + np.exp(X @ BETA) / sizes[:, None]))
    result = ef.glm(F.negative_binomial(sizes), X, y)
    for k, size in enumerate(sizes):
        other = peer("NegativeBinomial", "Log", X, y[k], 1 / size)
        assert_close(result.coef[k], other.params, 1e-6)
        assert_close(result.stderr[k], other.bse, 1e-6)
        assert_close(result.log_likelihood[k], other.llf)


def test_cox_and_reids_size(rng):
    X = design(rng, 14)
    y = rng.negative_binomial(3, 3 / (3 + 5 * np.exp(X @ BETA)))

    def adjusted(log_size):
        other = peer("NegativeBinomial", "Log", X, y, np.exp(-log_size))
        return -other.llf - np.linalg.slogdet(other.cov_params())[1] / 2

    size = np.exp(optimize.minimize_scalar(adjusted, (0, 1), tol=1e-10).x)
    result = ef.glm(F.negative_binomial(), X, y, dispersion="cox_reid")
    assert_close(result.size, size, 1e-6)
    assert_close(result.family.fixed["size"], result.size)
    assert_matches(result, peer("NegativeBinomial", "Log", X, y, 1 / size))


def test_the_poisson_limit_can_be_a_lesser_maximum():
    """The large counts are too even for any overdispersion, but the small ones need much."""
    y = np.array([1000, 1001, 0, 0, 0, 0, 0, 0, 25, 0, 0, 30])
    X = np.column_stack([np.ones(12), y > 100])
    mean, sizes = np.where(y > 100, 1000.5, 5.5), np.geomspace(0.01, 1e6, 20_000)[:, None]
    profile = stats.nbinom.logpmf(y, sizes, sizes / (sizes + mean)).sum(1)
    assert profile[-1] > profile[-2000]
    result = ef.glm(F.negative_binomial(), X, y)
    assert_close(result.size, sizes[profile.argmax(), 0], 1e-3)


def test_multinomial_rows_of_counts(rng):
    X = design(rng, 20)
    counts = rng.multinomial(5, special.softmax(X @ rng.normal(size=(3, 3)), axis=1))
    row, outcome = (
        index.repeat(counts.ravel()) for index in np.indices(counts.shape).reshape(2, -1)
    )
    other = sm.MNLogit(outcome, X[row]).fit(disp=0, tol=1e-13)
    result = ef.glm(F.multinomial(3), X, counts)
    assert_close(result.coef, other.params.T, 1e-6)
    assert_close(result.cov, other.cov_params(), 1e-6)
    assert_close(result.log_likelihood, stats.multinomial.logpmf(counts, 5, other.predict(X)).sum())
    found = result.predict(X, interval=True)
    assert_close(found.value, other.predict(X), 1e-6)

    def shares(flat):
        return special.softmax([0, *flat.reshape(2, 3) @ X[0]])

    slopes = optimize.approx_fprime(result.coef.ravel(), shares)
    assert_close(found.stderr[0], np.sqrt(np.diag(slopes @ result.cov @ slopes.T)), 1e-5)
    assert (found.low < found.value).all()
    assert (found.high < 1).all()


def test_a_family_of_two_functions(rng, precision):
    X = design(rng)
    y = rng.poisson(np.exp(X @ BETA))
    result = ef.glm(OWN_POISSON, *precision((X, y)))
    assert_matches(result, peer("Poisson", "Log", X, y), max(precision.rtol, 1e-6))


def test_its_separation_and_bad_data_are_found_from_a_alone():
    X = np.column_stack([np.ones(4), [0, 0, 1, 1]])
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.glm(OWN_POISSON, X, [1, 5, 0, 0])
    assert_close(result.coef, [np.log(3), -np.inf])
    assert_close(result.deviance, 2 * (np.log(1 / 3) + 5 * np.log(5 / 3)))
    with pytest.raises(ValueError, match="row 2, y is -1"):
        ef.glm(OWN_POISSON, X, [1, 5, -1, 0])


def test_a_named_link_for_a_family_of_two_functions(rng):
    """Its η must be negative, and is found for each row by inverting ∇A."""
    family = ef.Family(lambda eta: -2 * jnp.log(-eta), lambda x: x)
    X = design(rng)
    y = rng.gamma(2, np.exp(X @ BETA) / 2)
    result, other = ef.glm(family, X, y, link="log"), peer("Gamma", "Log", X, y, fit={"scale": 0.5})
    assert_close(result.coef, other.params, 1e-6)
    assert_close(result.stderr, other.bse, 1e-6)
    assert_close(result.deviance, 2 * other.deviance, 1e-6)


def test_a_built_in_without_a_default_link_regresses_its_natural_parameter(rng):
    X = design(rng)
    y = rng.geometric(-np.expm1(-0.4 * X @ BETA))

    def loss(beta):
        return -stats.geom.logpmf(y, -np.expm1(X @ beta)).sum() if (X @ beta < 0).all() else 1e9

    result = ef.glm(F.geometric(), X, y)
    assert_close(result.coef, minimum(loss, -0.4 * BETA), 1e-5)
    assert_close(result.log_likelihood, -loss(result.coef))


def test_a_link_of_ones_own(rng):
    X = design(rng)
    y = rng.binomial(1, stats.cauchy.cdf(X @ BETA))
    result = ef.glm(F.bernoulli(), X, y, link=jax.scipy.stats.cauchy.cdf)
    assert_matches(result, peer("Binomial", "Cauchy", X, y))


def test_one_large_count_does_not_hide_the_overdispersion():
    y, x = np.array([[0, 0, 0, 254, 0, 7, 1, 0], [0.6, -0.9, -0.4, 1.2, -0.2, 0.9, -0.9, 0.5]])

    def loss(p):
        return -stats.nbinom.logpmf(y, np.exp(p[2]), special.expit(p[2] - p[0] - p[1] * x)).sum()

    result = ef.glm(F.negative_binomial(), np.column_stack([np.ones(8), x]), y)
    assert_close([*result.coef, np.log(result.size)], minimum(loss, np.zeros(3)), 1e-5)


def test_a_cox_reid_size_with_no_maximum(request, rng, precision):
    """Its term gains ½ log α for each coefficient, and a count above 0 costs log α."""
    needs_every_family(request, precision.double)
    needs_every_family(request, precision.double)
    X, y = design(rng, 30, 4), np.zeros((3, 30))
    X[:3, 1:] /= 10
    y[0, 0], y[1, :2], y[2, :3] = 5, (5, 40), (1, 9, 3)
    with pytest.warns(ef.FitWarning, match="NO_MLE: 2, at 0, 1"):
        result = ef.glm(F.negative_binomial(), *precision((X, y)), dispersion="cox_reid")
    assert (result.size[:2] == 0).all()
    assert np.isnan(result.coef[:2]).all()
    assert result.converged[2]


def test_the_deviance_at_a_wall(rng, precision):
    """The intercept is 0, which leaves the slope Σy / Σx."""
    x = np.r_[np.zeros(20), rng.uniform(0, 1, 44)]
    y = rng.poisson(6 * x, (4, 64))
    X = np.column_stack([np.ones(64), x])
    with pytest.warns(ef.FitWarning, match="NO_MLE: 4"):
        result = ef.glm(F.poisson(), *precision((X, y)), link="identity")
    mean = np.outer(y.sum(1) / x.sum(), x)
    assert_close(result.deviance, 2 * special.kl_div(y, mean).sum(1), 2e-6)


def test_the_null_deviance_of_a_separated_fit_with_no_intercept():
    X, y = np.array([[1, 0], [1, 0], [0, 1], [0, 1]]), np.array([1, 5, 0, 0])
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.glm(F.poisson(), X, y)
    assert_close(result.null_deviance, 2 * special.kl_div(y, 1).sum())
