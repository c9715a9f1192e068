import jax
import mpmath
import numpy as np
import pytest
from scipy import stats

import expfam_jax as ef
from expfam_jax.inference import likelihood_ratio
from tests.checks import assert_close

F = ef.families
MEANS, VARIANCES = np.array([0.0, 1.0, -0.5]), np.array([1.0, 4.0, 0.5])


def by_scipy(log_densities):
    totals = np.stack([table.sum(-1) for table in log_densities], -1)
    return totals - totals[..., :1]


def test_binary_signalling(precision, rng):
    y, signal = rng.normal(size=(5, 8)), F.normal(0.25)
    found = likelihood_ratio(signal, signal.natural(mean=precision([-1, 1])), precision(y))
    assert not found[:, 0].any()
    assert_close(found[:, 1], 2 * y.sum(1) / 0.25, precision.rtol / 100)


def test_every_form_of_hypotheses_and_data_keeps_its_digits(rng):
    x, normal = 1e9 + rng.normal(size=8), F.normal()
    truth = by_scipy(map(lambda m, v: stats.norm(m, v**0.5).logpdf(x - 1e9), MEANS, VARIANCES))
    etas = normal.natural(mean=1e9 + MEANS, variance=VARIANCES)
    assert_close(likelihood_ratio(normal, etas, x), truth)
    assert_close(likelihood_ratio(normal, list(zip(*etas, strict=True)), x), truth)
    assert_close(likelihood_ratio(normal, etas, ef.summarize(normal, x)), truth)
    grouped = likelihood_ratio(normal, etas, x, groups=np.arange(8) % 2, weights=np.full(8, 3))
    assert_close(grouped.sum(0), 3 * truth)


def test_close_hypotheses_do_not_cancel():
    etas, x = np.log([1e9, 1e9 + 1]), [1e9 + 4, 1e9 + 1]
    with mpmath.workdps(50):
        a, b = map(mpmath.mpf, etas)
        truth = float((b - a) * sum(x) - 2 * (mpmath.exp(b) - mpmath.exp(a)))
    assert_close(likelihood_ratio(F.poisson(), etas, x), [0, truth], 1e-6)


def test_a_curve_under_jit(rng):
    x, thetas = rng.normal(2, 2, 8).astype(np.float32), np.array([2.0, 1.0, 3.0])
    curve = ef.curved(F.normal(), lambda t: (1 / t, -0.5 / t**2), 1.0)
    found = jax.jit(lambda x: likelihood_ratio(curve, thetas, x))(x)
    assert_close(found, by_scipy(stats.norm(t, t).logpdf(x) for t in thetas), 1e-4)


def test_refusals():
    x, normal = np.arange(8.0), F.normal()
    with pytest.raises(ValueError, match="two ways"):
        likelihood_ratio(normal, ((0, -1), (1, -2)), x)
    with pytest.raises(ValueError, match="two or more"):
        likelihood_ratio(normal, (0, -1), x)
    with pytest.raises(ValueError, match="Hypothesis 1 is not in the domain"):
        likelihood_ratio(normal, [(0, -1), (0, 1), (0, -2)], x)
    with pytest.raises(ValueError, match="In row 7, x is nan"):
        likelihood_ratio(normal, [(0, -1), (1, -1), (0, -2)], [*x[:7], np.nan])
