"""The scalar families at the ends of their supports and of their parameters' ranges."""

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef
from tests.checks import assert_close
from tests.slow import needs_every_family
from tests.tails import evaluate

F = ef.families

PARTITIONS = {
    "zeta": (
        [-1 - 1e-6, -1.001, -1.3, -2, -3.5, -6, -11, -25, -60, -95],
        lambda eta: mp.log(mp.zeta(-eta)),
    ),
    "continuous_bernoulli": (
        [0, *(s * e for s in (-1, 1) for e in (1e-12, 1e-3, 0.7, 3.99, 4, 9, 100, 1e3, 1e9))],
        lambda eta: mp.log(mp.expm1(eta) / eta) if eta else eta,
    ),
    "borel": (
        [-1e-12, -1e-5, -0.02, -0.1, -0.11, -0.5, -1, -2, -8, -60],
        lambda eta: eta - 1 - mp.lambertw(-mp.exp(eta - 1)).real,
    ),
}


@pytest.mark.parametrize("name", PARTITIONS)
def test_log_partition_and_two_derivatives(name, precision):
    (etas, exact), partition = PARTITIONS[name], getattr(F, name)().log_partition
    mean = jax.grad(partition)
    [etas], found = evaluate(
        lambda eta: (partition(eta), mean(eta), jax.grad(mean)(eta)), [etas], precision
    )
    with mp.workdps(120):
        expected = [
            [
                float(mp.diff(exact, eta, order, h=mp.mpf(1e-30)))
                for eta in map(mp.mpf, etas.tolist())
            ]
            for order in range(3)
        ]
    assert_close(found, expected, 100 * np.finfo(found.dtype).eps)


@pytest.mark.parametrize(
    ("family", "means"),
    [
        (F.continuous_bernoulli(), [1e-15, 1e-4, 0.3, 0.5, 0.500001, 0.99]),
        (F.borel(), [1.001, 1.1, 2, 30, 1e3, 1e4]),
        (F.chi_squared(), [-80, -5, -1.5, 0.1, 3, 9]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_mean_is_inverted_over_its_whole_range(family, means, precision, request):
    needs_every_family(request, precision.double)
    assert_close(family.mean(family.natural_from_mean(precision(means))), means, precision.rtol)


def test_zeta_from_nearly_all_ones_to_nearly_the_pole(precision, request):
    needs_every_family(request, precision.double)
    x = np.array([[1, 2], [1, 2], [1, 2], [1, 1e30]])
    weights = np.array([[1e6, 1], [100, 1], [1, 1], [1, 9]])
    result = ef.fit(F.zeta(), precision(x), weights=precision(weights))
    means = [-mp.zeta(s, derivative=1) / mp.zeta(s) for s in result.params["exponent"].tolist()]
    assert_close(np.array(means, float), np.average(np.log(x), 1, weights), precision.rtol / 10)


def test_a_weibull_takes_a_zero_at_a_shape_of_one_alone():
    shapes, x = np.array([0.5, 1, 2]), [0.0, 1.0, 2.0, 9.0]
    with pytest.warns(ef.FitWarning, match="BAD_DATA: 2"):
        result = ef.fit(F.weibull(shapes), x)
    assert_close(result.params["scale"], [np.nan, 3, np.nan])
    assert_close(result.log_likelihood[1], stats.expon(scale=3).logpdf(x).sum())
    assert_close(F.weibull(shapes).log_prob(-1.0, 0.0), [np.inf, 0, -np.inf], atol=1e-15)


def test_a_pareto_keeps_its_digits_just_above_its_minimum():
    x = 3 + np.array([0, 1, 2, 9]) * 2.0**-40
    assert_close(ef.fit(F.pareto(3), x).params["shape"], 2.0**40)


@pytest.mark.parametrize(
    ("family", "x", "limit"),
    [
        (F.pareto(0.1), 0.1, {"shape": np.inf}),
        (F.nakagami(), 3, {"shape": np.inf, "spread": 9}),
        (F.continuous_bernoulli(), 0, {"p": 0}),
        (F.zeta(), 1, {"exponent": np.inf}),
        (F.borel(), 1, {"rate": 0}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_limits_where_there_is_no_estimate(family, x, limit, request):
    needs_every_family(request, not family.definition.closed_form)
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.fit(family, np.full(4, x))
    assert_close(result.params, limit)
    assert_close(result.log_likelihood, 0 if family.support.discrete else np.inf, atol=1e-13)


def test_no_borel_has_a_mean_below_one():
    with pytest.warns(ef.FitWarning):
        assert np.isnan(F.borel().natural_from_mean(np.array([-3, 0.5]))).all()


def test_a_beta_of_tiny_shares_is_a_gamma(rng):
    x, unit = rng.gamma(2.0, size=50), np.array([1e-12, 1e-20, 1e-100])
    shape, _, scale = stats.gamma.fit(x, floc=0)
    found = ef.fit(F.beta(), x * unit[:, None]).params
    assert_close([found["a"] / shape, found["b"] * unit * scale], np.ones((2, 3)), 1e-6)
