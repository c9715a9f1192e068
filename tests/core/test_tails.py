"""Tails and quantiles where SciPy's lose their digits, at the edges, and under transformations."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef
from tests.checks import assert_close

F = ef.families


def bare(family):
    """The same family with no closed form but A."""
    return ef.Family(
        family.log_partition,
        family.statistic,
        log_base_measure=family.log_base_measure,
        support=family.support,
    )


GAMMA, POISSON = bare(F.gamma()), bare(F.poisson())


def test_far_tails_by_quadrature(precision):
    x = [1e-12, 0.01, 2.0, 60.0, 3e4]
    with mpmath.workdps(60):
        lower = [mpmath.gammainc(2.5, 0, at, regularized=True) for at in x]
        upper = [mpmath.gammainc(2.5, at, regularized=True) for at in x]
        expected = [[float(mpmath.log(p)) for p in side] for side in (lower, upper)]
    eta = precision((1.5, -1.0))
    found = GAMMA.log_cdf(eta, precision(x)), GAMMA.log_sf(eta, precision(x))
    assert_close(found, tuple(expected), precision.rtol / 10)


def test_far_tails_by_summation():
    x = [0, 3, 40, 5000, 2.5]
    with mpmath.workdps(60):
        expected = [
            float(mpmath.log(mpmath.gammainc(int(k) + 1, 0, 7, regularized=True))) for k in x
        ]
    assert_close(POISSON.log_sf(np.log(7), x), expected, 1e-12)


@pytest.mark.parametrize("family", [GAMMA, F.gamma()], ids=["quadrature", "closed"])
def test_quantiles_invert_the_tails(family):
    shape = np.array([[0.02], [1], [40], [1e7]])
    q = np.array([1e-200, 1e-6, 0.3, 0.5, 0.9, 1 - 1e-12])
    found = family.quantile((shape - 1, -2.0), q)
    exact = stats.gamma.ppf(q, shape, scale=0.5)
    assert_close(found[:3], exact[:3], 1e-9)
    assert_close(found[3, 2:5], exact[3, 2:5], 1e-9)


@pytest.mark.parametrize("family", [POISSON, F.poisson()], ids=["summation", "closed"])
@pytest.mark.usefixtures("optimised")
def test_a_counts_own_probability_gives_it_back(family):
    rate = np.array([[0.3], [12], [4e4]])
    x = stats.poisson.ppf([1e-30, 0.01, 0.5, 0.8, 0.999999], rate)
    q = family.cdf(np.log(rate), x)
    assert_close(family.quantile(np.log(rate), q), x)
    assert_close(family.quantile(np.log(rate), q * (1 + 1e-8)), x + 1)


def test_edges():
    beta, eta = bare(F.beta()), (-0.7, -0.5)
    assert_close(beta.cdf(eta, [-np.inf, -1, 0, 1, 2, np.inf, np.nan]), [0, 0, 0, 1, 1, 1, np.nan])
    q = [0, 1e-300, 1 - 1e-12, 1, -0.1, 1.1, np.nan]
    assert_close(beta.quantile(eta, q), [0, 0, 1, 1, np.nan, np.nan, np.nan])
    assert_close(F.von_mises().cdf((0.0, 0.0), 1e-8 - np.pi), 1e-8 / (2 * np.pi), 1e-6)
    near = 1 - 100.0 ** np.arange(7) * 2.0**-53
    assert_close(beta.sf(eta, near), stats.beta.cdf(1 - near, 0.5, 0.3))
    assert np.isnan(beta.cdf((-2.0, 0.0), np.linspace(0.5, 2, 7))).all()


def test_a_quantile_has_a_standard_error(rng):
    gamma = F.gamma()
    result = ef.fit(gamma, rng.gamma(3, size=200))
    found = result.estimate(lambda eta: gamma.quantile(eta, 0.95))

    def exact(eta):
        return stats.gamma.ppf(0.95, eta[0] + 1, scale=-1 / eta[1])

    eta = np.array(result.eta)
    slope = np.array([exact(eta + step) - exact(eta - step) for step in 1e-5 * np.eye(2)]) / 2e-5
    assert_close(
        (found.value, found.stderr), (exact(eta), np.sqrt(slope @ result.cov @ slope)), 1e-7
    )


def test_the_slope_of_the_cdf_is_the_density_and_no_nan_leaks():
    x = jnp.array([-1.0, 0.5, 9.0, jnp.inf])
    slope, by_eta = jax.jit(jax.grad(lambda x, a: GAMMA.cdf((a, -1.0), x).sum(), (0, 1)))(x, 1.5)
    assert_close(slope, [0, *stats.gamma.pdf([0.5, 9], 2.5), 0], 1e-4)
    change = stats.gamma.cdf([0.5, 9], 2.501) - stats.gamma.cdf([0.5, 9], 2.499)
    assert_close(by_eta, change.sum() / 0.002, 1e-3)


def test_entropy_keeps_its_digits_at_a_large_rate():
    expected = np.log(2 * np.pi * np.e * 1e10) / 2 - 1 / 12e10
    assert_close(F.poisson().entropy(np.log(1e10)), expected, 1e-10)


def test_large_parameters_in_float32_are_right_or_nan():
    large = jnp.array([1e5, 1e6])
    assert_close(F.beta().cdf((large, large), 0.5), 0.5, 1e-4)
    assert_close(F.gamma().cdf((large - 1, -1.0), large), stats.gamma.cdf(large, large), 1e-4)
    assert_close(F.poisson().entropy(jnp.log(1e8)), np.log(2 * np.pi * np.e * 1e8) / 2, 1e-3)
    assert np.isnan(F.gamma().entropy((large, -1.0))).all()


def test_quadrature_mends_a_closed_form_that_cancels():
    family, x = F.inverse_gaussian(), np.array([0.5, 3e3, 1e6])
    found = family.log_sf(family.natural(mean=1.0, shape=1e-3), x)
    with mpmath.workdps(400):
        roots = [(mpmath.sqrt(mpmath.mpf(1e-3) / at), at) for at in x]
        tails = [
            mpmath.ncdf(r * (1 - at)) - mpmath.exp(2e-3) * mpmath.ncdf(-r * (1 + at))
            for r, at in roots
        ]
        assert_close(found, [float(mpmath.log(tail)) for tail in tails])


def test_what_needs_a_support_says_so():
    family = ef.Family(jnp.exp, lambda x: x, log_base_measure=lambda x: -ef.special.gammaln(x + 1))
    for call in (family.cdf, family.quantile, lambda eta, _: family.entropy(eta)):
        with pytest.raises(TypeError, match="needs a support="):
            call(0.0, 0.5)
