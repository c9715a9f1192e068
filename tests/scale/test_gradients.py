"""Gradients through all three verbs, in each kind of argument, against finite differences.

The first fit of each batch converges. The second has bad data, and the third no estimate.
"""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import expfam_jax as ef
from tests.slow import needs_every_family

F, L = ef.families, ef.latent
pytestmark = pytest.mark.filterwarnings("ignore::expfam_jax.FitWarning")


def plain(x, weights, number, count):
    family = ef.product(F.weibull(number), F.gamma())
    statistic = jax.tree.map(lambda t: t * number, (1.0, (0.1, 1.5)))
    rows = x[..., None] * np.array([1, 0.5])
    return ef.fit(family, rows, weights=weights, prior=ef.Prior(statistic, count * COUNTS))


def regression(x, weights, number, count):
    design = count * DESIGN
    y = jax.lax.stop_gradient((x - 1).round())
    return ef.glm(F.negative_binomial(number), design, y, offset=x / 9, weights=weights)


def mixture(x, weights, number, count):
    init = {"weights": [0.5, 0.5], "mean": [2.0, 7.0]}
    prior = ef.Prior(2 * count, count)
    return ef.em(
        L.mixture(F.normal(variance=number), 2),
        x,
        weights=weights,
        prior=prior,
        init=init,
        tol=1e-9,
    )


def hmm(x, weights, number, count):
    init = {"initial": [1.0, 0], "transition": np.full((2, 2), 0.5), "scale": [2.0, 7.0]}
    return ef.em(L.hmm(F.weibull(2 * number), 2), x, init=init, tol=1e-9)


def censored(x, weights, number, count):
    rows = ef.Interval(x, x + count * (np.arange(30) % 2))
    return ef.em(L.censored(F.weibull(number)), rows, weights=weights, tol=1e-9)


def exponential_sum(x, weights, number, count):
    return ef.em(L.exponential_sum(rate2=number), x, weights=weights, tol=1e-9)


COUNTS = np.array([1, 1, 0])
DESIGN = np.column_stack([np.ones(30), np.linspace(-1, 1, 30)])


@pytest.mark.parametrize("verb", [plain, regression, mixture, hmm, censored, exponential_sum])
def test_gradients_match_differences_and_failed_fits_add_nothing(verb, rng, request):
    needs_every_family(request, verb in (hmm, censored, exponential_sum))
    x = np.tile(1 + rng.gamma(8, 0.12, 30) + 5 * (np.arange(30) // 5 % 2), (3, 1))
    x[1, 4], x[2] = np.nan, 1 if verb in (plain, regression) else np.inf
    given = x, rng.uniform(1, 2, 30), np.array(1.7), np.array(0.8)

    def total(fits, *given):
        result = verb(*given)
        estimates = getattr(result, "coef", None) if verb is regression else result.params
        parts = jax.tree.leaves((estimates, result.log_likelihood))
        return sum(part[fits].sum() for part in parts), result.status

    with jax.enable_x64(True):
        slopes, status = jax.jit(jax.grad(lambda given: total(slice(None), *given), has_aux=True))(
            given
        )
    assert (np.asarray(status) != 0).tolist() == [False, True, True]
    assert (np.asarray(slopes[0])[1:] == 0).all()
    for k, slope in enumerate(slopes):
        move = 1e-5 * rng.normal(size=given[k].shape)
        with jax.enable_x64(True):
            up, down = (
                total(0, *given[:k], given[k] + s * move, *given[k + 1 :])[0] for s in (1, -1)
            )
        assert np.vdot(slope, move) == pytest.approx((float(up) - float(down)) / 2, 1e-4, 1e-12)


def test_a_network_is_trained_through_a_fit(request):
    needs_every_family(request)
    example = runpy.run_path(Path(__file__).parents[2] / "examples/learned_features.py")
    before, after, best = example["train"]()
    assert after - best < (before - best) / 4
