"""Mixtures of several kinds of family."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import expfam_jax as ef
from tests.checks import assert_close
from tests.latent.truth import assert_is_the_maximum

F, L = ef.families, ef.latent
NORMALS = L.mixture(F.normal(), 2)


def two_normals(rng, shape=200, apart=3.0):
    second = rng.random(shape) < 0.6
    return rng.normal(apart * second, 1 - 0.4 * second)


def joint(x, weight, mean, variance):
    return np.log([weight, 1 - weight]) + stats.norm.logpdf(x[:, None], mean, np.sqrt(variance))


def flat(named):
    return np.r_[named["weights"][0], named["mean"], named["variance"]]


def test_two_normals(rng):
    x = two_normals(rng)
    result = ef.em(NORMALS, x)

    def log_likelihood(p):
        return special.logsumexp(joint(x, p[0], p[1:3], p[3:]), axis=1).sum()

    assert_is_the_maximum(result, log_likelihood, flat(result.params), flat(result.stderr))
    assert result.df == 5
    logs = joint(
        x,
        *np.split(flat(result.params), [1, 3])[0],
        result.params["mean"],
        result.params["variance"],
    )
    assert_close(result.posterior(x), special.softmax(logs, axis=1), 1e-8)
    assert_close(result.log_prob(x), special.logsumexp(logs, axis=1))
    assert_close(NORMALS.log_likelihood(result.params, x), result.log_likelihood)
    low, high = result.confint()["weights"].T
    assert_close(low + high[::-1], 1)
    draws, members = result.sample(0, 20_000, latent=True)
    assert abs(members.mean() - result.params["weights"][1]) < 0.015
    second = stats.norm(result.params["mean"][1], result.params["variance"][1] ** 0.5)
    assert stats.kstest(draws[members == 1], second.cdf).pvalue > 0.001


def test_the_information_is_in_the_natural_parameters(rng):
    x = 5 + two_normals(rng)
    result = ef.em(NORMALS, x)
    weights, mean, variance = result.params.values()
    fisher = F.normal().fisher(F.normal().natural(mean=mean, variance=variance))
    expected = np.zeros((5, 5))
    expected[:2, :2], expected[2:4, 2:4] = 200 * weights[:, None, None] * fisher
    expected[4, 4] = 200 * weights.prod()
    assert_close(result.complete_information, expected, 1e-6, 1e-6)
    shares = np.linalg.solve(result.complete_information, result.missing_information)
    assert_close(result.rate, np.linalg.eigvals(shares).real.max(), 1e-6)


@pytest.mark.parametrize(("shift", "unit"), [(0, 1e-6), (1e9, 1), (0, 1e100)])
def test_units_change_no_assignment(rng, shift, unit):
    x = two_normals(rng)
    plain, moved = ef.em(NORMALS, x), ef.em(NORMALS, shift + unit * x)
    np.testing.assert_array_equal(moved.predict(shift + unit * x), plain.predict(x))
    assert_close(moved.params["variance"], unit**2 * plain.params["variance"], 1e-5)
    assert_close(moved.stderr["mean"], unit * plain.stderr["mean"], 1e-5)


def test_narrow_members_far_apart_keep_their_digits(rng, precision):
    apart = 1e11 if precision.double else 1e4
    x = np.asarray(precision(np.r_[rng.normal(0, 1, 100), rng.normal(apart, 2, 100)]), float)
    result = ef.em(NORMALS, precision(x))
    assert result.converged
    assert_close(result.params["variance"], x.reshape(2, -1).var(1), max(precision.rtol, 1e-7))


def test_so_do_vectors(rng):
    x = rng.normal(size=(2, 100, 2)) + [[[0, 0]], [[1e9, -1e9]]]
    result = ef.em(L.mixture(F.multivariate_normal(), 2), x.reshape(-1, 2))
    assert_close(
        result.params["covariance"], np.array([np.cov(part.T, ddof=0) for part in x]), 1e-6
    )


def test_a_few_close_rows_do_not_win(rng):
    x = np.r_[two_normals(rng, 100, 2.0), 0.5 + 1e-7 * np.arange(3)]
    spike = {"weights": [0.03, 0.97], "mean": [0.5, 1], "variance": [1e-12, 2]}
    result = ef.em(NORMALS, x)
    assert NORMALS.log_likelihood(spike, x) > result.log_likelihood
    assert result.converged
    assert result.params["variance"].min() > 0.05


def test_a_collapse_is_named_and_a_prior_prevents_it():
    x = np.repeat([1.0, 4.0], 50)
    with pytest.warns(ef.FitWarning, match="DEGENERATE.*prior="):
        result = ef.em(NORMALS, x)
    assert np.isnan([*flat(result.params), result.log_likelihood]).all()
    result = ef.em(NORMALS, x, prior=ef.Prior((2.5, 2.5**2 + 1), 1))
    mean = (50 * np.array([1, 4]) + 2.5) / 51
    assert_close(result.params["mean"], mean)
    assert_close(result.params["variance"], (50 * np.array([1, 16]) + 7.25) / 51 - mean**2)
    assert_close(
        result.log_likelihood,
        special.logsumexp(joint(x, 0.5, mean, result.params["variance"]), axis=1).sum(),
    )


@pytest.mark.parametrize("centre", [0, 7])
def test_members_that_never_parted_do_not_win_because_the_rest_collapsed(centre):
    with pytest.warns(ef.FitWarning, match="DEGENERATE"):
        result = ef.em(NORMALS, centre + np.tile([-1.0, 1.0], 15))
    assert np.isnan(result.params["mean"]).all()


@pytest.mark.parametrize(("weights", "mean"), [([1, 0], [0, 3]), ([0.5, 0.5], [0, 1e4])])
def test_a_member_with_no_rows_has_no_estimate(rng, weights, mean):
    x, init = two_normals(rng), {"weights": weights, "mean": mean, "variance": [1, 1]}
    with pytest.warns(ef.FitWarning, match="NOT_IDENTIFIED"):
        found = ef.em(NORMALS, x, init=init).params
    assert_close(flat(found), [1, x.mean(), np.nan, x.var(), np.nan], 1e-7)


def test_a_family_of_two_functions(rng):
    gamma = ef.Family(
        lambda eta: ef.special.gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1]),
        lambda x: (jnp.log(x), x),
    )
    x = np.r_[rng.gamma(2, 1, 120), rng.gamma(20, 0.5, 80)]
    result = ef.em(L.mixture(gamma, 2), x)

    def log_likelihood(p):
        return np.log(
            stats.gamma.pdf(x[:, None], p[1:3] + 1, scale=-1 / p[3:]) @ [p[0], 1 - p[0]]
        ).sum()

    point, stderr = (np.r_[a["weights"][0], *a["eta"]] for a in (result.params, result.stderr))
    assert_is_the_maximum(result, log_likelihood, point, stderr)
    # At these shapes the rounding of log x moves the maximum by more than the tolerance.
    narrow = np.r_[rng.gamma(1e9, 1e-9, 120), rng.gamma(1e9, 2e-9, 80)]
    with pytest.warns(ef.FitWarning, match="IMPRECISE"):
        ef.em(L.mixture(gamma, 2), narrow)


def test_a_rare_event_among_many_rows_keeps_its_rate_in_float32():
    x, weights = jnp.array([0.0, 1, 60], "float32"), jnp.array([1e7, 100, 1e6], "float32")
    result = ef.em(L.mixture(F.poisson(), 2), x, weights=weights, restarts=1)
    assert_close(result.params["rate"], [1e-5, 60], 1e-3)


def test_a_product_with_a_probability_of_zero(rng):
    second = np.arange(200) >= 80
    x = np.column_stack([rng.normal(20 * second), second * (rng.random(200) < 0.5)])
    result = ef.em(L.mixture(ef.product(F.normal(), F.bernoulli()), 2), x)
    p = x[second, 1].mean()
    assert result.converged
    assert_close(result.params["p_1"], [0, p])
    assert_close(result.stderr["p_1"], [np.nan, np.sqrt(p * (1 - p) / 120)], 1e-6)


def test_a_weight_that_starts_near_zero_comes_back(rng):
    x = two_normals(rng)
    best = ef.em(NORMALS, x)
    found = ef.em(NORMALS, x, init=best.params | {"weights": [1 - 1e-14, 1e-14]})
    assert_close(found.log_likelihood, best.log_likelihood)


def test_intervals_cover(rng):
    result = ef.em(NORMALS, two_normals(rng, (2000, 400)), restarts=2)
    truth = {"weights": [0.4, 0.6], "mean": [0, 3], "variance": [1, 0.36]}
    for name, ends in result.confint().items():
        covered = ((ends[..., 0] < truth[name]) & (truth[name] < ends[..., 1])).mean(0)
        assert ((covered > 0.93) & (covered < 0.97)).all(), name


def test_bic_chooses_k(rng):
    choice = L.choose_k(F.normal(), two_normals(rng), ks=[1, 2])
    assert choice.k == 2
    assert choice.bic[1] == choice.best.bic < choice.bic[0]


def test_many_members_find_their_clusters(rng):
    """Narrow and wide members alternate, which k-means cannot see."""
    mean, deviation = np.cumsum(np.tile([2.5, 2.5, 9], 3)), np.tile([0.2, 0.2, 2], 3)
    x = rng.normal(mean, deviation, (100, 9)).ravel()
    model = L.mixture(F.normal(), 9)
    truth = {"weights": np.full(9, 1 / 9), "mean": mean, "variance": deviation**2}
    assert ef.em(model, x).log_likelihood > model.log_likelihood(truth, x)


@pytest.mark.parametrize(
    ("mean", "deviation"),
    [([0, 1, 0], [0.1, 0.1, 10]), ([0, 10, 1000], [1, 1, 100]), ([0, 0, 0], [1, 10, 100])],
)
def test_members_that_differ_in_scale(rng, mean, deviation):
    x, model = rng.normal(mean, deviation, (10, 50, 3)).reshape(10, -1), L.mixture(F.normal(), 3)
    truth = {"weights": np.full(3, 1 / 3), "mean": mean, "variance": np.square(deviation)}
    assert (ef.em(model, x).log_likelihood > model.log_likelihood(truth, x)).all()


def test_counts_that_differ_in_scale(rng, precision):
    x = rng.poisson([2, 20, 1e5], (50, 3)).ravel()
    result = ef.em(L.mixture(F.poisson(), 3), precision(x))
    assert_close(result.params["rate"], [2, 20, 1e5], 0.3)
    shares = stats.poisson.pmf(x[:, None], np.float64(result.params["rate"]))
    assert_close(result.log_likelihood, np.log(shares @ result.params["weights"]).sum(), 1e-5)
