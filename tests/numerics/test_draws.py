"""The samplers at the ends of their ranges, where cancellation would show."""

import jax
import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef

F = ef.families


@pytest.mark.parametrize(
    ("family", "params", "exact"),
    [
        *((F.poisson(), {"rate": r}, stats.poisson(r)) for r in (0.01, 9.9, 10.1, 300, 1e10)),
        *(
            (F.von_mises(), {"loc": 0, "concentration": k}, stats.vonmises(k))
            for k in (1e-12, 0.5, 30)
        ),
        (F.von_mises(), {"loc": 0, "concentration": 1e18}, stats.norm(0, 1e-9)),
        (F.inverse_gaussian(), {"mean": 1, "shape": 1e-9}, stats.invgauss(1e9, scale=1e-9)),
        (F.geometric(), {"p": 1e-12}, stats.geom(1e-12)),
        (F.log_series(), {"p": 0.01}, stats.logser(0.01)),
        (F.continuous_bernoulli(), {"p": 0.5}, stats.uniform()),
        (F.continuous_bernoulli(), {"p": 1e-300}, stats.expon(scale=1 / np.log(1e300))),
        (F.binomial(1e9), {"p": 0.3}, stats.binom(10**9, 0.3)),
    ],
    ids=lambda value: "" if hasattr(value, "cdf") else str(value),
)
def test_draws_follow_the_distribution_function(family, params, exact, rng):
    x = family.sample(3, family.natural(**params), 50_000)
    uniform = exact.cdf(x)
    if family.support.discrete:
        uniform -= rng.uniform(size=len(x)) * (uniform - exact.cdf(x - 1))
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3


@pytest.mark.parametrize(
    ("family", "name", "values"),
    [(F.zeta(), "exponent", [1.001, 1.2, 9]), (F.borel(), "rate", [0.01, 0.9, 1 - 1e-6])],
    ids=["zeta", "borel"],
)
def test_counts_with_heavy_tails_have_their_probabilities(family, name, values, precision):
    eta = family.natural(**{name: precision(values)})
    x = np.asarray(family.sample(3 if precision.double else jax.random.key(3), eta, 100_000))
    assert (x >= 1).all()
    counts = np.arange(1, 2001.0)
    expected = np.exp(np.asarray(family.log_prob(eta[:, None], precision(counts)), float)).cumsum(1)
    for draws, cdf in zip(np.sort(x), expected, strict=True):
        assert np.abs(np.searchsorted(draws, counts, "right") / len(draws) - cdf).max() < 0.006


def test_a_batch_leads_and_a_bad_parameter_gives_nan():
    x = F.gamma().sample(0, (np.array([0.0, 99, -2]), -1), (4, 50))
    assert x.shape == (3, 4, 50)
    assert x[0].max() < 30 < x[1].min()
    assert np.isnan(x[2]).all()
