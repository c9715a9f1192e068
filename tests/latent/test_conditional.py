"""Deconvolution, censoring, gaps in normal vectors, and a model of one's own."""

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef
from expfam_jax.latent.records import Rows
from tests.checks import assert_close
from tests.latent.truth import assert_is_the_maximum
from tests.slow import needs_every_family

F, L = ef.families, ef.latent


def of_sum(x, first, second):
    return np.log(
        first * second * (np.exp(-second * x) - np.exp(-first * x)) / (first - second)
    ).sum()


@pytest.fixture
def sums(rng):
    return rng.exponential(1 / 0.2, 500) + rng.exponential(1 / 0.05, 500)


def test_both_rates(sums):
    result = ef.em(L.exponential_sum(), sums)
    point, stderr = (list(a.values()) for a in (result.params, result.stderr))
    assert_is_the_maximum(result, lambda p: of_sum(sums, *p), point, stderr)
    assert point[0] > point[1]
    assert_close(result.predict(sums).mean(0), 1 / np.array(point), 1e-6)


@pytest.mark.parametrize(("rows", "rate2"), [(500, 0.05), (100, 0.05), (500, None)])
def test_the_ratio_of_errors_tends_to_the_rate(sums, rows, rate2):
    model, x = L.exponential_sum(rate2), sums[:rows]
    init = {"rate1": 1.0} | ({} if rate2 else {"rate2": 0.1})
    result = ef.em(model, x, init=init, accelerate=False, history=True, tol=1e-8)
    assert (np.diff(result.history.log_likelihood) > -1e-10).all()
    errors = result.history.params["rate1"] - result.params["rate1"]
    assert errors[0] == pytest.approx(1 - result.params["rate1"])
    step = np.flatnonzero(np.abs(errors) < 1e-5)[0]
    assert_close(errors[step + 1] / errors[step], result.rate, atol=1e-4)
    if rate2:
        assert_close(result.complete_information, rows / result.params["rate1"] ** 2, 1e-7)
        assert_close(result.missing_information / result.complete_information, result.rate)


def test_rates_that_meet(rng):
    x = rng.gamma(5, size=500)
    result = ef.em(L.exponential_sum(), x)
    assert result.converged
    assert result.params["rate1"] == result.params["rate2"] == pytest.approx(2 / x.mean())
    assert_close(result.log_likelihood, stats.gamma.logpdf(x, 2, scale=x.mean() / 2).sum())
    assert np.isnan(list(result.stderr.values())).all()


@pytest.mark.parametrize("gap", [1e-12, 1e-3, 1, 1e6])
def test_the_density_of_a_sum_keeps_its_digits(gap):
    with mpmath.workdps(60):
        a, x = mpmath.mpf(1 + gap), mpmath.mpf(1.7)
        expected = float(mpmath.log(a * (mpmath.exp(-x) - mpmath.exp(-a * x)) / (a - 1)))
    assert_close(
        L.exponential_sum().log_likelihood({"rate1": 1 + gap, "rate2": 1}, [1.7]), expected, 1e-13
    )


def test_every_kind_of_censoring(rng):
    x, kind = rng.gamma(3, 2, 200), np.arange(200) % 4
    low = np.choose(kind, [x, np.minimum(x, 5), np.where(x < 3, -np.inf, x), np.floor(x)])
    high = np.choose(kind, [x, np.where(x > 5, np.inf, x), np.maximum(x, 3), np.ceil(x)])
    result = ef.em(L.censored(F.gamma()), ef.Interval(low, high))

    def log_likelihood(p):
        gamma = stats.gamma(p[0], scale=1 / p[1])
        return np.log(np.where(low == high, gamma.pdf(x), gamma.cdf(high) - gamma.cdf(low))).sum()

    assert_is_the_maximum(
        result, log_likelihood, *(list(a.values()) for a in (result.params, result.stderr))
    )


def test_binned_counts_include_both_ends(request):
    needs_every_family(request)
    low, high, weights = np.array([[0, 1, 3, 6], [0, 2, 5, np.inf], [4, 20, 14, 2]])
    result = ef.em(L.censored(F.poisson()), ef.Interval(low, high), weights=weights)

    def log_likelihood(p):
        return weights @ np.log(stats.poisson.sf(low - 1, p) - stats.poisson.sf(high, p))

    assert_is_the_maximum(result, log_likelihood, result.params["rate"], result.stderr["rate"])


def test_narrow_intervals_far_from_zero_are_as_good_as_observed(rng):
    x = 1e6 + rng.normal(size=20)
    result = ef.em(L.censored(F.normal()), ef.Interval(x - 1e-9, x + 1e-9))
    assert_close(result.params, {"mean": x.mean(), "variance": x.var()}, 1e-7)


@pytest.mark.parametrize(
    ("family", "low", "high", "status"),
    [
        (F.exponential(), [1, 2, 3], np.inf, "NO_MLE"),
        (F.normal(), [0, 0, 1], [1, 1, 2], "NO_MLE"),
        (F.normal(), [2, 0, 1], [2, np.inf, np.inf], "DEGENERATE"),
    ],
)
def test_censored_rows_that_fix_nothing(family, low, high, status):
    with pytest.warns(ef.FitWarning, match=status):
        result = ef.em(L.censored(family), ef.Interval(low, high))
    assert np.isnan(list(result.params.values())).all()


def test_an_inverse_gaussian_whose_mean_runs_to_infinity():
    """The survivors outlast even Lévy's distribution, which is the family's limit."""
    low = np.r_[0.05, 0.06, 0.08, 0.1, 0.15, np.full(8, 3)]
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.em(
            L.censored(F.inverse_gaussian()), ef.Interval(low, np.where(low < 3, low, np.inf))
        )
    scale = np.geomspace(0.1, 1, 5001)[:, None]
    limit = stats.levy.logpdf(low[:5], 0, scale).sum(1) + 8 * stats.levy.logsf(3, 0, scale[:, 0])
    assert_close(result.log_likelihood, limit.max(), 1e-5)
    assert np.isnan(result.params["mean"])


def test_quadrature_steps_in_where_the_tails_cancel(request):
    needs_every_family(request)
    edges, counts = np.array([0, 1e-4, 1e-3, 0.01, 0.1, 10, 300]), np.array([1, 150, 120, 40, 9, 1])
    seen = ef.Interval(edges[:-1], edges[1:])
    result = ef.em(L.censored(F.inverse_gaussian()), seen, weights=counts)
    assert result.converged
    assert result.model.mends
    mean, shape = result.params["mean"], result.params["shape"]
    masses = -np.diff(stats.invgauss.sf(edges, mean / shape, scale=shape))
    assert_close(result.log_likelihood, counts @ np.log(masses), 1e-7)


def test_a_long_censored_sample(rng):
    life, limit = rng.exponential(10, 20_000), rng.integers(5, 30, 20_000)
    low, weights = np.minimum(life, limit), rng.integers(0, 3, 20_000)
    seen = ef.Interval(np.where(weights > 0, low, np.nan), np.where(life > limit, np.inf, life))
    result, deaths = ef.em(L.censored(F.exponential()), seen, weights=weights), life <= limit
    rate = weights @ deaths / (weights @ low)
    assert_close(result.params["rate"], rate, 1e-7)
    assert_close(result.stderr["rate"], rate / np.sqrt(weights @ deaths), 1e-6)
    assert_close(result.log_likelihood, weights @ deaths * (np.log(rate) - 1))


@pytest.mark.parametrize(("offset", "is_shorter"), [(100, True), (1e12, False)])
def test_rows_with_the_same_gaps_keep_their_moments(rng, offset, is_shorter):
    x = offset + rng.normal(size=(3000, 3)) @ rng.normal(size=(3, 3))
    x[rng.random(x.shape) < 0.3] = np.nan
    rows = Rows(x, rng.integers(0, 3, len(x)).astype(float))

    def moments(rows):
        gaps = np.isnan(rows.x)
        z = np.column_stack([np.ones(len(gaps)), np.where(gaps, 0, rows.x - offset)])
        return np.einsum("np,ni,nj->pij", np.eye(8)[gaps @ [1, 2, 4]], z, z * rows.weight[:, None])

    found = L.missing_normal().condensed(rows)
    assert_close(moments(found), moments(rows), 1e-9, 1e-9)
    assert (len(found.x) < 400) == is_shorter


def test_a_monotone_gap_has_andersons_closed_form(rng):
    x = rng.multivariate_normal([1e8, 2], [[1, 0.7], [0.7, 2]], 60)
    x[40:, 1], x[59] = np.nan, np.nan
    first, (slope, intercept) = x[:59, 0] - 1e8, np.polyfit(x[:40, 0] - 1e8, x[:40, 1], 1)
    rest = np.var(x[:40, 1] - slope * first[:40])
    result = ef.em(L.missing_normal(), x)
    assert result.n == 59
    assert_close(
        result.params["mean"], [1e8 + first.mean(), intercept + slope * first.mean()], 1e-7
    )
    assert_close(
        result.params["covariance"],
        first.var() * np.outer([1, slope], [1, slope]) + np.diag([0, rest]),
        1e-6,
    )
    assert_close(result.stderr["mean"][0], np.sqrt(first.var() / 59), 1e-6)
    assert_close(result.predict(x)[40:59, 1], intercept + slope * first[40:], 1e-5)


def test_columns_that_are_never_seen_together(rng):
    x = np.where(np.arange(60)[:, None] % 2 == [0, 1], rng.normal(size=(60, 2)), np.nan)
    with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
        result = ef.em(L.missing_normal(), x)
    assert_close(result.params["covariance"], np.where(np.eye(2), np.nanvar(x, 0), np.nan), 1e-6)


def test_a_model_whose_rows_say_nothing():
    with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
        result = ef.em(ef.LatentModel(F.poisson(), lambda eta, x: jnp.exp(eta)), [1, 2])
    assert np.isnan(result.params["rate"])


def test_a_huge_end_is_as_good_as_an_infinite_one(rng):
    x = rng.normal(10, 2, 20)
    low = np.r_[np.minimum(x, 12), -1e12]
    expected, result = (
        ef.em(
            L.censored(F.normal()),
            ef.Interval(low[:rows], np.r_[np.where(x > 12, cap, x), cap][:rows]),
        )
        for rows, cap in ((20, np.inf), (21, 1e9))
    )
    assert_close(result.params, expected.params, 1e-6)


def test_two_failures_in_a_million():
    result = ef.em(
        L.censored(F.normal()), ef.Interval([1, 2, 3], [1, 2, np.inf]), weights=[1, 1, 1e6]
    )
    mean, deviation = result.params["mean"], result.params["variance"] ** 0.5
    assert_close([mean, deviation], [36.48, 7.261], 1e-3)  # by Nelder and Mead's method
