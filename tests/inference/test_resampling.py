"""The bootstrap and goodness of fit, against exact distributions and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import expfam_jax as ef
from expfam_jax.inference import bootstrap, goodness_of_fit
from tests.slow import needs_every_family

F = ef.families


def assert_follows(draws, distribution):
    assert stats.kstest(np.asarray(draws, float), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize(("offset", "unit"), [(1e3, 1), (0, 1e-12)])
def test_a_normals_refits_have_their_exact_distribution(rng, precision, offset, unit):
    result = ef.fit(F.normal(), precision(offset + unit * rng.normal(size=8)))
    mean, variance = map(float, result.params.values())
    found = bootstrap(result, 9999, seed=1)
    assert found.params["mean"].dtype == result.n.dtype
    assert_follows(found.params["mean"], stats.norm(mean, np.sqrt(variance / 8)))
    assert_follows(found.params["variance"], stats.chi2(7, scale=variance / 8))
    np.testing.assert_allclose(found.bias["variance"], -variance / 8, 0.15)
    np.testing.assert_allclose(found.stderr["variance"], variance * np.sqrt(14) / 8, 0.05)


def test_bca_nearly_gives_the_exact_interval_that_percentiles_miss(rng):
    x = rng.exponential(size=10)
    found = bootstrap(ef.fit(F.exponential(), x), 99_999)
    exact = stats.gamma(10).ppf([0.025, 0.975]) / x.sum()
    np.testing.assert_allclose(found.confint()["rate"], exact, 0.03)
    assert (found.confint(method="percentile")["rate"] > 1.15 * exact).all()
    mean = found.estimate(lambda eta: -1 / eta)
    np.testing.assert_allclose([mean.value, mean.high, mean.low], [x.mean(), *1 / exact], 0.03)


def test_ragged_groups_match_a_loop_over_scipy(rng, precision):
    sizes = [7, 40, 3]
    x, labels = np.r_[rng.gamma(2.0, size=47), 5, 5, 5], np.repeat(list("abc"), sizes)
    with pytest.warns(ef.FitWarning):
        result = ef.fit(F.gamma(), precision(x), groups=labels)
    found = bootstrap(result, 2000)
    for k, size in enumerate(sizes[:2]):
        draws = rng.gamma(float(result.params["shape"][k]), size=(2000, size))
        shapes = [stats.gamma.fit(row, floc=0)[0] for row in draws]
        assert stats.ks_2samp(found.params["shape"][k], shapes).pvalue > 1e-3
    table = found.to_frame()
    assert table[["group", "parameter"]].values.tolist()[1:3] == [["a", "rate"], ["b", "shape"]]
    assert table["low"].isna().tolist() == [False] * 4 + [True] * 2
    np.testing.assert_array_equal(bootstrap(result, 2000).params["rate"], found.params["rate"])


DIRECT = [
    (F.poisson(), [0, 2, 7]),
    (F.binomial(5), [5, 4, 5]),
    (F.inverse_gaussian(), [1, 2, 7]),
    (F.multinomial(3), [[1, 2, 3], [0, 4, 1], [2, 0, 0]]),
    (F.geometric(), [1, 2, 7]),
    (F.negative_binomial(2.5), [0, 2, 7]),
    (F.categorical(3), [0, 1, 2, 2]),
    (F.log_normal(), [1, 2, 7]),
    (F.normal(variance=3), [1, 2, 7]),
    (F.pareto(0.5), [1, 2, 7]),
    (F.laplace(), [1, -2, 7]),
    (F.maxwell(), [1, 2, 7]),
]


@pytest.mark.parametrize(("family", "x"), DIRECT, ids=[family.name for family, _ in DIRECT])
def test_a_mean_that_is_drawn_directly_has_the_moments_of_t(family, x, request):
    needs_every_family(request, (family, x) not in DIRECT[:4])
    eta = ef.fit(family, x).eta
    with jax.enable_x64():
        draw = jax.jit(lambda key, eta, n: family.definition.mean_sampler(key, eta, n, (100_000,)))
        means = np.column_stack(jax.tree.leaves(draw(jax.random.key(0), eta, 6.0)))
    spread = np.sqrt(np.diagonal(family.fisher(eta)) / 6)
    expected = np.hstack(jax.tree.leaves(family.mean(eta)))
    assert (abs(means.mean(0) - expected) < 0.015 * spread).all()
    np.testing.assert_allclose(means.std(0), spread, 0.02)


def test_refits_that_share_a_statistic_stay_in_their_places(rng):
    die = ef.Family.from_support(lambda x: x, ef.support.integers(0, 5))
    x = rng.binomial(5, [[0.3], [0.8], [0.5]], (3, 60))
    result = ef.fit(die, x, weights=np.array([[4], [1], [2]]) * np.ones(60))
    resampled = bootstrap(result, 999)
    np.testing.assert_allclose(resampled.stderr["eta"], result.stderr["eta"], 0.1)
    assert (np.abs(resampled.bias["eta"]) < 0.2 * result.stderr["eta"]).all()


def test_limits_count_as_estimates_and_a_prior_is_kept():
    found = bootstrap(ef.fit(F.poisson(), [0, 0, 1]), 4000)
    assert np.mean(found.status == ef.Status.NO_MLE) == pytest.approx(np.exp(-1), abs=0.03)
    assert found.confint()["rate"][0] == 0
    shrunk = bootstrap(ef.fit(F.poisson(), [0, 0, 1], prior=ef.Prior(2.0, 1)), 4000)
    assert shrunk.params["rate"].min() == pytest.approx(2 / 4)
    assert shrunk.stderr["rate"] == pytest.approx(np.sqrt(3 * 0.75) / 4, 0.05)
    with pytest.raises(ValueError, match="at least 199 resamples"):
        bootstrap(ef.fit(F.poisson(), [0, 0, 1]), 100).confint(0.99)
    with pytest.raises(ValueError, match="keeps at most"):
        bootstrap(ef.fit(F.poisson(), [0, 0, 1]), 10**9)


def test_a_regression_keeps_its_design_and_repeats_its_weighted_rows(rng):
    X, weights = np.column_stack([np.ones(12), rng.normal(size=12)]), np.arange(12) % 4
    result = ef.glm(F.normal(), X, rng.normal(size=12), weights=weights)
    found = bootstrap(result, 4000)
    assert_follows(found.params["coef"][:, 1], stats.norm(result.coef[1], result.stderr[1]))
    assert_follows(found.params["dispersion"], stats.chi2(16, scale=result.dispersion / 16))
    assert found.to_frame()["parameter"].tolist() == [*result.names, "dispersion"]


def test_regressions_of_counts_have_the_errors_of_their_information(rng, request):
    needs_every_family(request)
    X, trials = np.column_stack([np.ones(120), rng.normal(size=120)]), rng.integers(1, 9, 120)
    for result in (
        ef.glm(F.bernoulli(), X, rng.binomial(trials, 0.4), trials=trials),
        ef.glm(F.multinomial(3), X, rng.multinomial(trials, [0.3, 0.3, 0.4])),
        ef.glm(F.poisson(), X, rng.poisson(trials), offset=np.log(trials), groups=trials % 2),
    ):
        np.testing.assert_allclose(bootstrap(result).stderr["coef"], result.stderr, 0.1)


def test_angles_are_resampled_across_the_cut_at_half_a_turn(rng, request):
    needs_every_family(request)
    x = rng.vonmises(np.pi, 3, 50)
    result = ef.fit(F.von_mises(), x)
    assert bootstrap(result).stderr["loc"] == pytest.approx(result.stderr["loc"], 0.1)
    plain, turned = (goodness_of_fit(result, a, n=19).statistic for a in (x, x % (2 * np.pi)))
    assert turned == pytest.approx(plain)


def test_a_mixtures_errors_match_its_information(rng):
    x = np.r_[rng.poisson(2, 150), rng.poisson(12, 100)]
    start = {"weights": [0.5, 0.5], "rate": [1.0, 9.0]}
    result = ef.em(ef.latent.mixture(F.poisson(), 2), x, init=start)
    found = bootstrap(result, 500)
    for name in start:
        np.testing.assert_allclose(found.stderr[name], result.stderr[name], 0.12)


@pytest.mark.parametrize("statistic", ["ad", "cvm", "ks"])
def test_goodness_of_fit_matches_scipy(statistic, rng, request):
    needs_every_family(request, statistic == "cvm")
    x, labels = rng.gamma(9.0, size=60), np.arange(60) % 3 > 0
    table = pd.DataFrame({"x": x, "label": labels})
    result = ef.fit(F.log_normal(), "x", groups="label", data=table)
    found = goodness_of_fit(result, "x", data=table, statistic=statistic, n=4999)
    for k in (0, 1):
        rows = np.log(x[labels == k])
        expected = stats.monte_carlo_test(
            rows, rng.standard_normal, DISTANCES[statistic], n_resamples=4999, alternative="greater"
        )
        assert found.statistic[k] == pytest.approx(expected.statistic, 1e-8)
        assert found.pvalue[k] == pytest.approx(expected.pvalue, abs=0.035)


def _anderson(z, axis):
    z, n = np.sort(stats.zscore(z, axis), axis), z.shape[axis]
    logs = stats.norm.logcdf(z) + stats.norm.logsf(z[..., ::-1])
    return -n - ((2 * np.arange(n) + 1) * logs).mean(axis)


DISTANCES = {
    "ad": _anderson,
    "cvm": lambda z, axis: stats.cramervonmises(stats.zscore(z, axis), "norm", axis=axis).statistic,
    "ks": lambda z, axis: (
        stats.ks_1samp(stats.zscore(z, axis), stats.norm.cdf, axis=axis).statistic
    ),
}


def test_counts_are_rejected_as_often_as_promised_and_when_they_should_be(rng):
    x = np.vstack([rng.poisson(3, (2000, 40)), rng.negative_binomial(1, 0.1, (1, 40))])
    found = goodness_of_fit(ef.fit(F.poisson(), x), x, n=39)
    assert 0.035 < np.mean(found.pvalue[:-1] <= 0.05) < 0.065
    assert found.pvalue[-1] == 1 / 40


def test_vectors_are_tested_by_the_spread_of_their_log_density(rng):
    x = jnp.asarray(np.stack([rng.standard_t(df, (200, 2)) for df in (1e9, 3)]))
    found = goodness_of_fit(ef.fit(F.multivariate_normal(), x), x, n=199)
    white = np.linalg.solve(np.linalg.cholesky(np.cov(x[0].T, ddof=0)), (x[0] - x[0].mean(0)).T)
    assert found.statistic[0] == pytest.approx(((white**2).sum(0) / 2).var(), 1e-3)
    assert found.pvalue[0] > 0.05 > found.pvalue[1]


def test_weights_are_repeated_rows_and_other_data_are_refused():
    x, weights = np.array([0, 1, 2, 5]), np.array([3, 6, 0, 2])
    result = ef.fit(F.poisson(), x, weights=weights)
    found = goodness_of_fit(result, x, weights=weights, n=39)
    assert found.statistic == goodness_of_fit(result, x.repeat(weights), n=39).statistic
    for other, message in [(x, "4 rows for a fit to 11"), (np.arange(11), "likelihood is another")]:
        with pytest.raises(ValueError, match=message):
            goodness_of_fit(result, other, n=39)
    with pytest.raises(ValueError, match="whole number"):
        goodness_of_fit(result, x, weights=weights + 0.5, n=39)


def _anderson_from_tails(x, lower, upper, own=lambda x: 0 * x):
    """Equal rows take even parts of their own probability."""
    x, shares = np.sort(x), (np.arange(len(x)) + 0.5) / len(x)
    ties = (x[:, None] == x).sum(1)
    above = (stats.rankdata(x, "max") - 0.5 - np.arange(len(x))) / ties * own(x)
    logs = shares @ np.log(lower(x) - above) + (1 - shares) @ np.log(upper(x) + above)
    return -2 * logs - len(x)


def test_tails_without_a_formula_come_from_one_integral(rng, precision, request):
    needs_every_family(request, not precision.double)
    x = np.asarray(precision(rng.vonmises(3, 4, 300)), float)
    result = ef.fit(F.von_mises(), precision(x))
    law = stats.vonmises(float(result.params["concentration"]), float(result.params["loc"]))
    start = law.cdf(-np.pi)
    expected = _anderson_from_tails(x, lambda x: law.cdf(x) - start, lambda x: law.sf(x) + start)
    found = goodness_of_fit(result, precision(x), n=19)
    assert found.statistic == pytest.approx(expected, 1e-8 if precision.double else 1e-2)


def test_counts_without_a_formula_and_a_row_far_beyond_the_rest(rng, precision, request):
    needs_every_family(request)
    x = np.r_[1 + rng.poisson(2, 200), 45.0]
    result = ef.fit(ef.truncated(F.poisson(), low=1), precision(x))
    law = stats.poisson(float(result.params["rate"]))
    parts = (lambda x: law.cdf(x) - law.pmf(0), law.sf, law.pmf)
    expected = _anderson_from_tails(x, *(lambda x, f=f: f(x) / law.sf(0) for f in parts))
    found = goodness_of_fit(result, precision(x), n=19)
    assert found.statistic == pytest.approx(expected, 1e-8 if precision.double else 1e-3)


def test_the_zeros_of_a_tweedie_share_their_probability(rng, request):
    needs_every_family(request)
    x = rng.gamma(rng.poisson(1.5, 80), 0.4)
    result = ef.fit(F.tweedie(1.5), x)
    root, terms = np.sqrt(result.params["mean"]), np.arange(1, 60)[:, None]
    count = stats.poisson(2 * root)

    def upper(x):
        return (count.pmf(terms) * stats.gamma(terms, scale=root / 2).sf(x)).sum(0)

    expected = _anderson_from_tails(
        x, lambda x: 1 - upper(x), upper, lambda x: count.pmf(x > 0) * (x == 0)
    )
    assert goodness_of_fit(result, x, n=19).statistic == pytest.approx(expected, 1e-8)


def test_samples_that_are_too_many_or_too_long_are_refused_at_once():
    x = np.array([1.0, 3.0])
    for weight, message in [(1e12, "limited to 67,108,864"), (1e7, "past the limit")]:
        with pytest.raises(ValueError, match=message):
            goodness_of_fit(ef.fit(F.gamma(), x, weights=weight), x, weights=weight, n=9999)
    with pytest.raises(ValueError, match="past the limit"):
        bootstrap(ef.fit(F.gamma(), x, weights=1e12))
    with pytest.raises(ValueError, match=r"past the limit of 1\.07e\+09"):
        goodness_of_fit(ef.fit(F.tweedie(1.5), x, weights=1e6), x, weights=1e6)
    with pytest.raises(TypeError, match="integer or a JAX key"):
        bootstrap(ef.fit(F.gamma(), x), seed=np.random.default_rng(0))


def test_samples_of_new_lengths_compile_nothing(rng, caplog):
    def resample(length):
        result = ef.fit(F.gamma(), x := rng.gamma(2, size=length))
        return bootstrap(result, 39).confint(), goodness_of_fit(result, x, n=39)

    resample(20)
    with jax.log_compiles():
        for length in (21, 37, 60):
            resample(length)
    assert "Compiling" not in caplog.text


def test_turns_that_cut_through_a_fits_resamples_keep_its_statistic(rng, monkeypatch):
    x, labels = rng.poisson(3, 90), np.arange(90) ** 2 % 7
    result = ef.fit(F.poisson(), x, groups=labels)
    whole = goodness_of_fit(result, x, groups=labels, n=39)
    monkeypatch.setattr("expfam_jax.inference.resampling.by_rows._AT_ONCE", 500)
    cut = goodness_of_fit(result, x, groups=labels, n=39)
    np.testing.assert_allclose(cut.statistic, whole.statistic, 1e-12)


def test_a_batch_with_no_estimate_has_no_refits():
    with pytest.warns(ef.FitWarning):
        result = ef.fit(F.gamma(), np.ones((2, 3)))
    assert np.isnan(bootstrap(result, 39).confint()["shape"]).all()
