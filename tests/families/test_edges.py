"""What is particular to the families with a numerical A or h, and to complex data."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import expfam_jax as ef
from tests.checks import assert_close

F, Status = ef.families, ef.Status


def test_tweedies_density_for_few_and_for_many_amounts(precision):
    power, dispersion = np.array([[1.05], [1.5], [1.95]]), np.array([3, 0.1, 0.002])
    shape, count = (2 - power) / (power - 1), 2 ** (2 - power) / ((2 - power) * dispersion)
    j = np.arange(1, 20_000)[:, None, None]
    terms = stats.poisson.logpmf(j, count) + stats.gamma.logpdf(
        2.1, j * shape, 0, 2 / count / shape
    )
    family = F.tweedie(power, dispersion)
    found = family.log_prob(family.natural(mean=precision(2.0)), precision(2.1))
    assert_close(found, special.logsumexp(terms, 0), precision.rtol, atol=precision.rtol)


def test_tweedie_with_only_zeros_is_certain_of_them():
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.fit(F.tweedie(1.9), [0, 0, 0])
    assert (result.params["mean"], result.log_likelihood) == (0, 0)


def test_the_limits_of_conway_maxwell_poisson():
    x = np.array([[0, 0, 0, 0], [0, 1, 1, 0], [3, 4, 4, 3], [0, 0, 0, 9]])
    with pytest.warns(ef.FitWarning, match="NO_MLE: 4"):
        result = ef.fit(F.conway_maxwell_poisson(), x)
    assert_close(result.params["dispersion"], [np.nan, np.inf, np.inf, 0])
    geometric = stats.geom.logpmf(x[3] + 1, 1 / 3.25).sum()
    assert_close(result.log_likelihood, [0, -np.log(16), -np.log(16), geometric], atol=1e-7)


def test_complex_numbers_go_in_and_come_out(rng):
    family, z = (
        F.complex_normal(),
        1 + 2j + rng.normal(size=(2, 50)) + 1j * rng.normal(size=(2, 50)),
    )
    expected = {"mean_real": z.mean(1).real, "mean_imag": z.mean(1).imag, "variance": z.var(1)}
    result = ef.fit(family, z)
    assert_close(result.params, expected)
    assert_close(ef.fit(family, jnp.asarray(z)).params, expected, 1e-5)
    assert_close(result.log_prob(z).sum(1), -50 * (1 + np.log(np.pi * z.var(1))))
    assert family.sample(0, result.eta, 3).dtype == complex
    with pytest.raises(ValueError, match="needs complex numbers"):
        ef.fit(family, z.real)
