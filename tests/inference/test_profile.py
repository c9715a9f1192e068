import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import expfam_jax as ef
from expfam_jax.inference import profile
from tests.checks import assert_close
from tests.slow import needs_every_family
from tests.user_families import CASES

F = ef.families
NORMAL = F.normal()
Q = stats.chi2.ppf(0.95, 1)


def greatest(function, low, high):
    options = {"xatol": 1e-11}
    return -optimize.minimize_scalar(
        lambda v: -function(v), bounds=(low, high), options=options
    ).fun


def test_a_normal_has_its_closed_forms_at_any_length_and_scale(precision, rng):
    x = rng.normal(size=(4, 2)) * [[1], [1e-8], [1e8], [1]]
    x[3] += 1e9 if precision.double else 100
    x, n = precision(x), np.array([[2], [10], [2e6], [30]])
    ends = ef.fit(NORMAL, x, weights=n / 2 * np.ones(2)).confint(method="profile")
    mean, variance = (f(np.asarray(x, float), 1, keepdims=True) for f in (np.mean, np.var))
    rtol = 1e-5 if precision.double else 5e-3
    assert_close(ends["mean"] - mean, np.sqrt(variance * np.expm1(Q / n)) * [-1, 1], rtol)
    ratio = np.asarray(ends["variance"], float) / variance
    assert_close(n * (np.log(ratio) + 1 / ratio - 1), Q, rtol)
    assert ((ratio > 1) == [False, True]).all()


def test_a_users_gamma_against_brute_force(rng):
    x = rng.gamma(0.4, size=4)
    result = ef.fit(CASES["gamma"].family, x)
    shapes, rates = np.array(result.confint(method="profile")["eta"]) * [[1], [-1]] + [[1], [0]]
    found = [stats.gamma.logpdf(x, a, scale=x.mean() / a).sum() for a in shapes] + [
        greatest(lambda a, b=b: stats.gamma.logpdf(x, a, scale=1 / b).sum(), 1e-3, 50)
        for b in rates
    ]
    assert_close(np.array(found), result.log_likelihood - Q / 2, 1e-7)


def test_a_curve_has_the_intervals_of_the_family_that_it_renames(rng):
    by_sd = ef.curved(NORMAL, lambda t: (t[0] / t[1] ** 2, -0.5 / t[1] ** 2), [0, 1])
    x = rng.normal(size=5)
    mean, sd = ef.fit(by_sd, x).confint(method="profile")["theta"]
    assert_close(mean, x.mean() + x.std() * np.sqrt(np.expm1(Q / 5)) * np.array([-1, 1]), 1e-7)
    assert_close(5 * (np.log(sd**2 / x.var()) + x.var() / sd**2 - 1), Q, 1e-6)


def test_an_estimate_at_the_edge_is_bounded_on_one_side(precision):
    with pytest.warns(ef.FitWarning):
        result = ef.fit(F.bernoulli(), precision([[0] * 5, [1] * 5, [2] * 5]))
    p = np.exp(-Q / 10)
    expected = [[0, 1 - p], [p, 1], [np.nan] * 2]
    assert_close(result.confint(method="profile")["p"], expected, max(precision.rtol, 1e-7))


def test_absent_categories_leave_the_others_their_binomial_intervals(precision, request):
    needs_every_family(request, not precision.double)
    with pytest.warns(ef.FitWarning):
        result = ef.fit(F.categorical(4), precision([0, 0, 2, 2, 2]))
    ends, counts = result.confint(method="profile")["p"], np.array([[2], [0], [3], [0]])
    fall = stats.binom.logpmf(counts, 5, counts / 5) - stats.binom.logpmf(counts, 5, ends)
    assert_close(
        fall, np.where(counts + np.array([0, 1]), Q / 2, 0), max(10 * precision.rtol, 1e-4)
    )


def test_a_profile_that_levels_off_has_no_end():
    x = np.array([0.1, 5, 1])
    result = ef.fit(F.inverse_gaussian(), x)
    assert stats.levy.logpdf(x, scale=stats.hmean(x)).sum() > result.log_likelihood - Q / 2
    assert result.confint(method="profile")["mean"][1] == np.inf


def test_an_angle_runs_past_pi_and_may_fill_the_circle(request):
    needs_every_family(request)
    result = ef.fit(F.von_mises(), [[3, -3, 3.1, 2.5], [0, 2, 4, 1]])
    ends = result.confint(method="profile")
    assert ends["loc"][0, 1] > np.pi
    assert_close(ends["loc"].mean(1), result.params["loc"], 1e-7)
    assert_close([np.ptp(ends["loc"][1]), ends["concentration"][1, 0]], [2 * np.pi, 0])


def test_the_curve_of_a_far_tail_against_brute_force(rng):
    x = rng.normal(size=(2, 8))
    found = profile(ef.fit(NORMAL, x), lambda eta: NORMAL.sf(eta, 4.0), points=5)
    assert found.values.shape == found.log_likelihood.shape == (2, 5)
    assert (
        np.diff([found.values[:, 0], found.low, found.high, found.values[:, -1]], axis=0) > 0
    ).all()
    values, heights = np.c_[found.values, found.low], np.c_[found.log_likelihood, found.cutoff]
    for (k, point), z in np.ndenumerate(stats.norm.isf(values)):
        best = greatest(lambda sd, k=k, z=z: stats.norm.logpdf(x[k], 4 - z * sd, sd).sum(), 0.05, 9)
        assert_close(heights[k, point], best, 1e-6)


def test_an_extreme_inside_the_region_is_the_end():
    found = profile(ef.fit(F.poisson(), [1, 0, 3]), lambda eta: eta - jnp.exp(eta))
    assert_close(found.high, -1)


def test_an_entry_is_spelled_as_in_a_table(rng):
    result = ef.fit(F.categorical(3), [0, 0, 1, 2, 2, 2])
    found = profile(result, "p[2]")
    fall = 6 * special.rel_entr(0.5, [found.values, 1 - found.values]).sum(0)
    assert_close(found.log_likelihood, result.log_likelihood - fall, 1e-7)
    with pytest.raises(ValueError, match=r"'p\[0\]', 'p\[1\]'"):
        profile(result, "p")


def test_the_curve_of_an_infinite_coefficient():
    y, group = np.array([1, 5, 0, 0]), np.array([0, 0, 1, 1])
    with pytest.warns(ef.FitWarning):
        found = profile(ef.glm(F.poisson(), np.c_[np.ones(4), group], y), 1, points=7)
    assert found.estimate == found.low == -np.inf
    assert found.values[0] < found.high < found.values[-1]
    means = np.exp(np.r_[found.values, found.high][:, None] * group)
    expected = stats.poisson.logpmf(y, 6 * means / means.sum(1, keepdims=True)).sum(1)
    assert_close(np.r_[found.log_likelihood, found.cutoff], expected, 1e-7)


def test_what_has_no_profile_says_why():
    with pytest.raises(ValueError, match="needs the rows"):
        ef.fit(F.negative_binomial(), [0, 1, 9, 30]).confint(method="profile")
    with pytest.raises(TypeError, match="fit or glm"):
        profile(NORMAL, "mean")
