import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import expfam_jax as ef
from tests.checks import assert_close, assert_same_fit

F = ef.families
BY_SD = ef.curved(F.normal(), lambda t: (t[0] / t[1] ** 2, -0.5 / t[1] ** 2), [0, 1])
PARABOLA = ef.curved(F.normal(), lambda t: jnp.array([1 / t, -0.5 / t**2]), 1.0)  # N(θ, θ²)


def test_the_methods_take_theta(precision):
    theta, x = precision(np.array([3.0, 2.0])), precision(1.0)
    assert_close(BY_SD.fisher(theta), np.diag([1 / 4, 2 / 4]), precision.rtol, atol=1e-6)
    assert_close(BY_SD.mean(theta), (3, 13), precision.rtol)
    assert_close(BY_SD.covariance(theta), [[4, 24], [24, 176]], precision.rtol)
    assert_close(BY_SD.score(theta, x), [-0.5, 0], precision.rtol, atol=1e-6)
    assert_close(BY_SD.log_prob(theta, x), stats.norm.logpdf(1, 3, 2), precision.rtol)
    assert_close(BY_SD.cdf(theta, x), stats.norm.cdf(-1), precision.rtol)
    assert_close(BY_SD.entropy(theta), stats.norm.entropy(3, 2), precision.rtol)
    assert_close(BY_SD.kl(theta, theta * precision([0, 1])), 9 / 8, precision.rtol)
    assert_close(BY_SD.params(theta), {"theta": [3, 2]})
    assert np.std(BY_SD.sample(jax.random.key(0), theta, 5000)) == pytest.approx(2, rel=0.05)


def test_a_reparametrised_fit_is_the_same_wherever_the_data_lie(rng):
    means, sds = np.meshgrid([0, 3, -1000, 1e7], [1e-6, 1, 1e6])
    x = sds[..., None] * (means[..., None] + rng.normal(size=100))
    result, full = ef.fit(BY_SD, x), ef.fit(F.normal(), x)
    assert_close(result.params["theta"], np.stack([x.mean(-1), x.std(-1)], -1), 1e-7)
    assert_close(result.stderr["theta"], x.std(-1)[..., None] / np.sqrt([100, 200]), 1e-7)
    assert_close((result.aic, result.log_prob(x)), (full.aic, full.log_prob(x)), 1e-7)


def test_a_true_curve_reaches_the_root_of_its_score(rng, precision):
    x = rng.normal(2, rng.uniform(0.01, 9, (50, 1)), (50, 80))  # most are far from the model
    result = ef.fit(PARABOLA, precision(x))
    first, second = x.mean(1), (x * x).mean(1)
    theta = (np.sqrt(first**2 + 4 * second) - first) / 2
    assert_close((result.eta, result.stderr["theta"]), (theta, theta / 240**0.5), precision.rtol)
    assert (result.df == 1).all()


def test_raos_linkage_counts():
    """Rao (1973), Linear Statistical Inference and Its Applications, as used to introduce EM."""
    linkage = ef.curved(
        F.multinomial(4), lambda t: jnp.log(jnp.array([2 + t, 1 - t, 1 - t]) / t), 0.5
    )
    counts = [125, 18, 20, 34]
    result, theta = ef.fit(linkage, [counts]), (15 + np.sqrt(53809)) / 394
    p = np.array([2 + theta, 1 - theta, 1 - theta, theta]) / 4
    assert_close(result.params["theta"], theta)
    assert_close(result.log_likelihood, stats.multinomial.logpmf(counts, 197, p))
    assert_close(result.stderr["theta"], (197 / 16 / p).sum() ** -0.5)


def test_summaries_dicts_and_gradients(rng):
    family = ef.curved(F.gamma(), lambda t: (t["shape"] - 1, -t["shape"] / 2), {"shape": 1.0})
    x = rng.gamma(3, 0.7, 100)

    def exact(scale):
        return optimize.minimize_scalar(
            lambda a: -stats.gamma.logpdf(scale * x, a, scale=2 / a).sum(), (1, 3), tol=1e-12
        ).x

    result = ef.fit(family, ef.summarize(family, x[:40]) + ef.summarize(family, x[40:]))
    assert_same_fit(result, ef.fit(family, x))
    assert_close(result.eta, {"shape": exact(1)}, 1e-6)
    with jax.enable_x64(True):
        slope = jax.jit(jax.grad(lambda s: ef.fit(family, s * x).eta["shape"]))(1.0)
    assert_close(slope, (exact(1.001) - exact(0.999)) / 0.002, 1e-3)


def test_failures_are_named():
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        assert np.isnan(ef.fit(BY_SD, [0.7] * 5).eta).all()
    with pytest.warns(ef.FitWarning, match="NO_MLE"):
        never = ef.fit(ef.curved(F.bernoulli(), jax.scipy.special.logit, 0.5), [0, 0, 0])
    assert_close(never.log_likelihood, 0, atol=1e-9)
    assert ef.fit(PARABOLA, [0.7] * 5).converged  # the curve keeps away from the spike
    with pytest.raises(ValueError, match="θ must be identified"):
        ef.fit(ef.curved(F.poisson(), jnp.sum, [0, 0]), [1, 2])
    with pytest.raises(ValueError, match=r"natural must return \(a number, a number\)"):
        ef.curved(F.normal(), lambda t: t, 1.0).mean(1.0)
    with pytest.raises(ValueError, match="init must hold"):
        ef.curved(F.normal(), lambda t: t, [np.nan, 1])
