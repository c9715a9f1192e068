"""The negative binomial with its size estimated."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef
from tests.checks import assert_close, assert_same_fit

NB, Status = ef.families.negative_binomial(), ef.Status


def exact(x, near):
    """The root of the score, and its standard error from the observed information."""
    with mpmath.workdps(50):
        pairs = [(int(k), int(n)) for k, n in zip(*np.unique(x, return_counts=True), strict=True)]
        mean = mpmath.mpf(int(x.sum())) / len(x)

        def score(r):
            rise = sum(n * (mpmath.digamma(k + r) - mpmath.digamma(r)) for k, n in pairs)
            return rise - len(x) * mpmath.log1p(mean / r)

        size = mpmath.findroot(score, (near, near * 1.0001), tol=1e-60, verify=False)
        return float(size), float((-mpmath.diff(score, size)) ** -0.5)


def test_sizes_and_means_over_many_decades(rng, precision):
    mean, size = 10 ** rng.uniform(-0.5, 5, (60, 1)), 10 ** rng.uniform(-1.5, 4, (60, 1))
    x = rng.negative_binomial(size, size / (size + mean), (60, 30))
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        result = ef.fit(NB, precision(x))
    exists = x.var(1) > x.mean(1) * (1 + 1e-9)
    assert ((result.status == Status.NO_MLE) == ~exists).all()
    assert result.converged.sum() >= exists.sum() * (1 if precision.double else 0.9)
    for k in np.flatnonzero(result.converged):
        found = float(result.params["size"][k]), float(result.stderr["size"][k])
        size, error = exact(x[k], found[0])
        assert abs(found[0] - size) < (1e-6 if precision.double else 0.05) * error
        assert_close(found[1], error, 1e-6 if precision.double else 0.05)


def test_barely_more_dispersed_than_poisson():
    counts = [50_002, 1, 50_000]
    x, result = np.repeat([0, 1, 2], counts), ef.fit(NB, [0, 1, 2], weights=counts)
    assert x.mean() < x.var() < x.mean() * (1 + 1e-4)
    assert_close(result.params["size"], exact(x, result.params["size"])[0], 1e-6)


def test_the_poisson_limit():
    with pytest.warns(ef.FitWarning, match="NO_MLE: 3"):
        result = ef.fit(NB, [[1, 2, 2, 3], [0, 2, 0, 2], [0, 0, 0, 0]])
    assert_close(result.params, {"mean": [2, 1, 0], "size": [np.inf, np.inf, np.nan]})
    assert_close(result.stderr, {"mean": [0.5**0.5, 0.5, np.nan], "size": [np.nan] * 3})
    assert_close(result.log_likelihood[0], stats.poisson.logpmf([1, 2, 2, 3], 2).sum())
    assert_close(result.log_prob([0, 5]), stats.poisson.logpmf([0, 5], [[2], [1], [0]]))
    assert_close(result[0].family.sf(result[0].eta, 5), stats.poisson.sf(5, 2))


def test_groups_weights_and_gaps(rng):
    x = rng.negative_binomial(1.5, 0.1, 700).astype(float)
    labels, weights = rng.choice(3, 700, p=[0.3, 0.04, 0.66]), rng.integers(0, 3, 700)
    x[:5] = np.nan
    result = ef.fit(NB, x, groups=labels, weights=weights, nan_policy="omit")
    for label in range(3):
        rows = np.repeat(x, weights * (labels == label) * ~np.isnan(x))
        assert_same_fit(result[label], ef.fit(NB, rows))


def test_the_result_has_the_family_of_its_size(rng):
    x = rng.negative_binomial(1.5, 0.1, 200)
    result = ef.fit(NB, x)
    (mean, size), errors = result.params.values(), result.stderr
    frozen = stats.nbinom(size, size / (size + mean))
    assert_close(result.aic, 4 - 2 * frozen.logpmf(x).sum())
    assert_close(result.family.cdf(result.eta, 9), frozen.cdf(9))
    assert_close(result.estimate(result.family.mean).stderr, errors["mean"])
    assert result.confint()["size"][0] > 0


def test_a_gradient_passes_and_a_failed_fit_adds_none():
    x = np.array([[0, 1, 5, 9.0], [1, 1, 1, 1], [0, -1, 3, 9]])

    def total(weights):
        result = ef.fit(NB, x, weights=weights)
        return jnp.where(result.converged, result.params["size"], 0).sum()

    with jax.enable_x64(True):
        slope = jax.jit(jax.grad(total))(np.ones(4))
    sides = [ef.fit(NB, x[0], weights=1 + s * np.eye(4)).params["size"] for s in (1e-5, -1e-5)]
    assert_close(slope, np.subtract(*sides) / 2e-5, 1e-6)


def test_bad_rows_are_named():
    for x, cause in (([1, 2.5, 9], "In row 1"), ([1, 2, np.nan], "missing"), ([], "no rows")):
        with pytest.raises(ValueError, match=cause):
            ef.fit(NB, x)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ef.summarize(NB, [1, 2]),
        lambda: ef.fit(NB, [1, 9], prior=ef.Prior(1.0, 1)),
        lambda: NB.mean(-1.0),
        lambda: NB.log_prob(-1.0, 2),
        lambda: NB.cdf(-1.0, 2),
        lambda: NB.sample(0, -1.0),
        lambda: NB.natural(mean=1, size=2),
        lambda: ef.independent(NB),
        lambda: ef.inference.check_family(NB),
    ],
)
def test_what_needs_an_a_refuses_it(call):
    with pytest.raises(ValueError, match="size="):
        call()


def test_a_long_sample_is_tallied_with_no_change_to_its_fit(rng):
    x = rng.negative_binomial(2.5, 0.2, 60_000).astype(float)
    result = ef.fit(NB, np.append(x, [np.nan, -1]), weights=[1] * 60_001 + [0], nan_policy="omit")
    assert_close((result.params["size"], result.stderr["size"]), exact(x, 2.5), 1e-7)
    x[50_000] = 0.5
    with pytest.raises(ValueError, match="row 50,?000, x is 0.5"):
        ef.fit(NB, x)
