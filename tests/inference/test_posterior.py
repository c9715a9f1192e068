"""Exact posteriors against the textbook's formulas, and what all posteriors share."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import expfam_jax as ef
from expfam_jax import families
from expfam_jax.inference import posterior
from tests.slow import needs_every_family

ENDS = np.array([0.025, 0.975])
POISSON, NORMAL = families.poisson(), families.normal()
COUNTS = np.array([[1.0, 4, 2], [0, 0, 0], [310, 290, 305]])


def poisson_evidence(statistic, count, x):
    a, total = statistic * count, x.sum(-1)
    ratio = special.gammaln(a + total) - special.gammaln(a) - special.gammaln(x + 1).sum(-1)
    return ratio + a * np.log(count) - (a + total) * np.log(count + x.shape[-1])


def normal_truth(mean, covariance, count, x):
    """The evidence, and the posterior's mean, scale matrix, count and degrees of freedom."""
    (n, k), total = x.shape, count + len(x)
    centre = (count * mean + x.sum(0)) / total
    scale = count * (covariance + np.outer(mean - centre, mean - centre))
    scale += (x - centre).T @ (x - centre)

    def log_total(scale, count):
        df = count + k + 2
        volume = df * np.linalg.slogdet(scale)[1] + k * np.log(count)
        return special.multigammaln(df / 2, k) - volume / 2

    evidence = log_total(scale, total) - log_total(count * covariance, count)
    return evidence - n * k / 2 * np.log(np.pi), centre, scale, total, total + k + 2


def test_beta_bernoulli(precision):
    result = posterior(families.bernoulli(), ef.Prior(0.25, 2), precision([1, 1, 1]))
    a, b, rtol = 3.5, 1.5, precision.rtol
    assert result.method == "exact"
    assert_allclose([result.statistic, result.count], [0.7, 5], rtol)
    assert_allclose(result.evidence, special.beta(a, b) / special.beta(0.5, 1.5), rtol)
    assert_allclose(result.mean["p"], 0.7, rtol)
    if precision.double:
        assert_allclose(result.credible_interval()["p"], stats.beta(a, b).ppf(ENDS), rtol)
        assert_allclose(np.exp(result.log_predictive([0, 1, 2, np.nan])), [0.3, 0.7, 0, np.nan])


def test_gamma_poisson(precision):
    prior, rtol = ef.Prior(2.0, 0.5), precision.rtol
    result = posterior(POISSON, prior, precision(COUNTS))
    shape = 1 + COUNTS.sum(1, keepdims=True)
    assert result.log_evidence.dtype == precision(COUNTS).dtype
    assert_allclose(result.log_evidence, poisson_evidence(2.0, 0.5, COUNTS), rtol)
    assert_allclose(result.mode["rate"], ef.fit(POISSON, COUNTS, prior=prior).params["rate"], rtol)
    truth = stats.gamma(shape, scale=1 / 3.5).ppf([0.05, 0.95])
    assert_allclose(result.credible_interval(0.9)["rate"], truth, rtol)
    truth = stats.nbinom(shape, 3.5 / 4.5).logpmf(900)[:, 0]
    assert_allclose(result.log_predictive(900), truth, rtol)


def test_a_long_record_costs_no_digits(precision):
    x, weights = precision(COUNTS), np.full(3, 1e7)
    result = posterior(POISSON, ef.Prior(2.0, 0.5), x, weights=weights)
    shape, rate = 1 + 1e7 * COUNTS[2].sum(), 3e7 + 0.5
    assert_allclose(result.log_predictive(300)[2], stats.poisson(shape / rate).logpmf(300), 1e-5)
    truth = stats.gamma(shape, scale=1 / rate).ppf(ENDS)
    assert_allclose(result.credible_interval()["rate"][2], truth, 1e-6)


def test_normal_inverse_gamma(precision):
    x, rtol = np.array([0.5, 3.0, 2.0]), precision.rtol
    result = posterior(NORMAL, ef.Prior((1.0, 5.0), 0.5), precision(x))
    evidence, [centre], [[scale]], count, df = normal_truth(
        np.ones(1), 4 * np.eye(1), 0.5, x[:, None]
    )
    variance = stats.invgamma(df / 2, scale=scale / 2)
    assert_allclose(result.log_evidence, evidence, rtol)
    assert_allclose(list(result.mean.values()), [centre, variance.mean()], rtol)
    predictive = stats.t(df, centre, np.sqrt(scale * (1 + 1 / count) / df))
    assert_allclose(result.log_predictive(1e6), predictive.logpdf(1e6), rtol)
    if precision.double:
        ends, mean = result.credible_interval(), stats.t(df, centre, np.sqrt(scale / count / df))
        assert_allclose(ends["mean"], mean.ppf(ENDS), rtol)
        assert_allclose(ends["variance"], variance.ppf(ENDS), rtol)


@pytest.mark.parametrize(("offset", "unit"), [(1e9, 1), (0, 1e-8), (0, 1e8)])
def test_updates_add_up_in_any_units(offset, unit):
    first, second, third = np.array([[-1.0, 1, 0], [0.5, 2, 0], [3, -2, 1]])
    start = posterior(NORMAL, ef.Prior((0.0, 0.0), 0), offset + unit * first)
    middle = posterior(NORMAL, start, offset + unit * second)
    end = posterior(NORMAL, middle, offset + unit * third)
    rows = np.concatenate([second, third])[:, None]
    evidence, _, scale, count, _ = normal_truth(np.zeros(1), np.eye(1) * 2 / 3, 3, rows)
    assert_allclose(middle.log_evidence + end.log_evidence + 6 * np.log(unit), evidence, 1e-6)
    assert_allclose(end.mode["variance"] / unit**2, scale[0, 0] / count, 1e-6)


def test_normal_inverse_wishart(request, rng):
    family, x = families.multivariate_normal(), rng.normal(size=(4, 2))
    mean, covariance = np.array([1.0, -1]), np.array([[2, 0.9], [0.9, 1]])
    square = (covariance + np.outer(mean, mean))[np.triu_indices(2)]
    result = posterior(family, ef.Prior((mean, square), 1.5), x)
    evidence, centre, scale, count, df = normal_truth(mean, covariance, 1.5, x)
    assert_allclose(result.log_evidence, evidence, 1e-9)
    assert_allclose(result.mean["covariance"], stats.invwishart(df, scale).mean(), 1e-9)
    if request.config.getoption("--every-family"):
        predictive = stats.multivariate_t(centre, scale * (1 + 1 / count) / (df - 1), df - 1)
        assert_allclose(result.log_predictive(x), predictive.logpdf(x), 1e-9)
        ends, truth = result.credible_interval(), stats.invwishart(df, scale).rvs(200_000, rng)
        for draws in (truth, result.sample(0, 200_000)["covariance"]):
            assert_allclose((draws[..., None] < ends["covariance"]).mean(0) - ENDS, 0, atol=0.002)


# A family, a prior's statistic, rows, the density of a row and the named parameter given η, and
# the range of η that holds the mass.
SCALAR = {
    "negative_binomial": (
        families.negative_binomial(2.5), 2.0, [0, 5, 1],
        lambda x, e: stats.nbinom.logpmf(x, 2.5, -np.expm1(e)),
        lambda e: 2.5 / np.expm1(-e), (-20, 0),
    ),
    "maxwell": (
        families.maxwell(), 2.0, [0.5, 2, 1],
        lambda x, e: stats.maxwell.logpdf(x, 0, (-2 * e) ** -0.5),
        lambda e: (-2 * e) ** -0.5, (-20, 0),
    ),
    "known_variance": (
        families.normal(4.0), 2.0, [0.5, 2, 1],
        lambda x, e: stats.norm.logpdf(x, 4 * e, 2),
        lambda e: 4 * e, (-5, 5),
    ),
    "geometric": (
        families.geometric(), 3.0, [1, 5, 1],
        lambda x, e: stats.geom.logpmf(x, -np.expm1(e)),
        lambda e: -np.expm1(e), (-20, 0),
    ),
    "pareto": (
        families.pareto(2.0), 0.5, [2.5, 9, 3],
        lambda x, e: stats.pareto.logpdf(x, -1 - e, 0, 2),
        lambda e: -1 - e, (-50, -1),
    ),
    "binomial": (
        families.binomial(7), 2.0, [0, 5, 1],
        lambda x, e: stats.binom.logpmf(x, 7, special.expit(e)), special.expit, (-15, 15),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", SCALAR)
def test_other_shapes_against_a_sum_over_eta(request, name):
    needs_every_family(request, name not in list(SCALAR)[:3])
    family, statistic, x, log_density, named, (low, high) = SCALAR[name]
    eta = low + (high - low) * (np.arange(100_000) + 0.5) / 100_000
    with jax.enable_x64(True):
        prior = special.softmax(2 * (eta * statistic - np.asarray(family.log_partition(eta))))
    joint = prior * np.exp(log_density(np.array(x)[:, None], eta).sum(0))
    result = posterior(family, ef.Prior(statistic, 2), x)
    assert result.method == "exact"
    assert_allclose(result.evidence, joint.sum(), 1e-6)
    assert_allclose(*result.mean.values(), joint @ named(eta) / joint.sum(), 1e-6)
    if request.config.getoption("--every-family"):
        [ends], [draws] = result.credible_interval().values(), result.sample(0, 50_000).values()
        assert_allclose(joint @ (named(eta)[:, None] < ends) / joint.sum(), ENDS, atol=1e-4)
        assert_allclose((draws[:, None] < ends).mean(0), ENDS, atol=0.003)


def test_dirichlet_multinomial_counts_trials():
    x, alpha = np.array([[1, 0, 4], [2, 2, 0]]), np.array([0.5, 1, 0.5])
    result = posterior(families.multinomial(3), ef.Prior(np.array([0.25, 0.5]), 2), x)
    truth = stats.dirichlet_multinomial.logpmf(x, [alpha, alpha + x[0]], [5, 4]).sum()
    assert_allclose([result.log_evidence, result.count], [truth, 11])


def test_independent_columns(request):
    needs_every_family(request)
    truth = poisson_evidence(2.0, 0.5, COUNTS).sum()
    for family, statistic in [
        (ef.independent(POISSON), np.full(3, 2.0)),
        (ef.product(*[POISSON] * 3), (2.0,) * 3),
    ]:
        result = posterior(family, ef.Prior(statistic, 0.5), COUNTS.T)
        assert result.method == "exact"
        assert_allclose(result.log_evidence, truth)


def test_a_posterior_is_a_prior():
    prior = ef.Prior(2.0, 0.5)
    first = posterior(POISSON, prior, ef.summarize(POISSON, COUNTS))
    assert isinstance(first, ef.Prior)
    truth = (1 + 2 * COUNTS.sum(1)) / 6.5
    assert_allclose(ef.fit(POISSON, COUNTS, prior=first).params["rate"], truth)
    second = posterior(POISSON, pickle.loads(pickle.dumps(first)), COUNTS)
    assert_allclose(second.statistic, truth)
    both = poisson_evidence(2.0, 0.5, np.hstack([COUNTS, COUNTS]))
    assert_allclose(first.log_evidence + second.log_evidence, both)
    same = posterior(POISSON, first, COUNTS, weights=np.zeros(3))
    assert_allclose([same.count, same.statistic], [first.count, first.statistic])
    assert (same.log_evidence == 0).all()


def test_priors_broadcast_against_the_batch():
    statistics = np.array([1.0, 2.0, 50.0])
    result = posterior(POISSON, ef.Prior(statistics, 0.5), COUNTS[0])
    truth, statistics[:] = poisson_evidence(statistics, 0.5, COUNTS[0]), 7
    assert_allclose(result.log_evidence, truth)
    assert_allclose(result[1:].log_evidence, truth[1:])


def test_groups_are_matched_by_label():
    table = pd.DataFrame({"site": ["c", "b", "c"], "visits": [1, 4, 2]})
    first = posterior(POISSON, ef.Prior(2.0, 0.5), "visits", groups="site", data=table)
    second = posterior(POISSON, first, [9, 3, 3], groups=["a", "c", "c"])
    assert second.groups.tolist() == ["a", "b", "c"]
    assert_allclose(second.mean["rate"], [10 / 1.5, 5 / 1.5, 10 / 4.5])
    assert_allclose(second[["a", "b"]].log_evidence, [poisson_evidence(2, 0.5, np.array([9])), 0])
    truth = stats.nbinom([10, 10, 5], [4.5 / 5.5, 0.6, 0.6]).logpmf([0, 1, 2])
    assert_allclose(second.log_predictive([0, 1, 2], groups=["c", "a", "b"]), truth)
    frame = second.to_frame()
    assert frame["site"].tolist() == ["a", "b", "c"]
    assert_allclose(frame[["rate_low", "rate_high"]], second.credible_interval()["rate"])
    assert "exact, batch=(3,)" in second.summary()
    by_group = posterior(POISSON, ef.Prior([1.0, 2.0], 1), "visits", groups="site", data=table)
    with pytest.raises(ValueError, match="new groups"):
        posterior(POISSON, by_group, [9, 3, 3], groups=["a", "c", "c"])


def test_an_improper_prior_has_no_evidence():
    with pytest.warns(ef.FitWarning, match="1 of 3, at 1. NO_MLE: The posterior is improper"):
        result = posterior(POISSON, ef.Prior(1.0, 0), COUNTS)
    assert_allclose(result.mean["rate"], [7 / 3, np.nan, 905 / 3])
    with pytest.warns(ef.FitWarning, match="the prior is improper"):
        assert np.isnan(result.evidence).all()
    assert "no evidence" in result.summary()


def test_bad_data_and_arguments():
    prior, bad = ef.Prior(2.0, 0.5), COUNTS - np.array([[0], [1], [0]])
    with pytest.warns(ef.FitWarning, match="BAD_DATA"):
        result = posterior(POISSON, prior, bad)
    assert np.isnan(result.log_evidence).tolist() == [False, True, False]
    assert np.isnan(result.count).tolist() == [False, True, False]
    with pytest.raises(ValueError, match="In row 0"):
        posterior(POISSON, prior, bad[1])
    with pytest.raises(TypeError, match="prior must be"):
        posterior(POISSON, (2.0, 0.5), COUNTS)
    with pytest.raises(ValueError, match="needs a closed form"):
        posterior(POISSON, jnp.negative, COUNTS, method="exact")
    with pytest.raises(ValueError, match="limited to 2 parameters"):
        posterior(families.categorical(4), jnp.sum, [0], method="quadrature")
    with pytest.raises(ValueError, match="another family"):
        posterior(NORMAL, result, COUNTS)


def test_the_evidence_is_differentiable_in_the_prior():
    def evidence(statistic):
        return posterior(POISSON, ef.Prior(statistic, 0.5), jnp.asarray(COUNTS[0])).log_evidence

    truth = 0.5 * (special.digamma(8) - special.digamma(1) + np.log(0.5 / 3.5))
    assert_allclose(jax.jit(jax.grad(evidence))(2.0), truth, 1e-4)
