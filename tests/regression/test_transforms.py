"""`glm` inside jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import expfam_jax as ef
from tests.checks import assert_close
from tests.regression.truth import design

F = ef.families


def test_a_vmap_decides_separation_and_returns_a_whole_result(rng):
    X, y = design(rng, 20), rng.poisson(2, (3, 20))
    X[:, 2] = np.arange(20) < 4
    y[1, :4], y[2, 0] = 0, -1
    with pytest.warns(ef.FitWarning):
        expected = ef.glm(F.poisson(), X, y)
    result = jax.jit(jax.vmap(lambda y: ef.glm(F.poisson(), X, y)))(jnp.asarray(y))
    np.testing.assert_array_equal(result.status, expected.status)
    for field in ("coef", "stderr", "deviance", "pvalues"):
        assert_close(getattr(result, field), getattr(expected, field), 1e-3, 1e-5)


def test_gradients_match_differences_and_a_failed_fit_adds_none(rng):
    X, y = design(rng, 20), rng.gamma(3, size=(2, 20))
    y[1, 0] = np.nan
    given = X, y, rng.uniform(1, 2, 20), np.array(0.5)

    def loss(X, y, weights, l2):
        result = ef.glm(F.gamma(), X, y, link="log", weights=weights, l2=l2)
        return (result.coef[:, 1] + result.stderr[:, 2] + result.deviance).sum(
            where=result.converged
        )

    with jax.enable_x64(True):
        gradients = jax.jit(jax.grad(loss, range(4)))(*given)
    assert (np.asarray(gradients[1])[1] == 0).all()
    for k, gradient in enumerate(gradients):
        move = 1e-5 * rng.normal(size=given[k].shape)
        with pytest.warns(ef.FitWarning, match="BAD_DATA"):
            up, down = (loss(*given[:k], given[k] + s * move, *given[k + 1 :]) for s in (1, -1))
        assert_close(np.vdot(gradient, move), (up - down) / 2, 1e-5)


def test_a_numpy_fit_predicts_inside_a_transformation():
    result = ef.glm(F.poisson(), [[1, 0], [1, 0], [1, 1]], [1, 3, 8])
    assert_close(
        jax.grad(lambda x: result.predict(x).sum())(jnp.ones((1, 2)))[0], 8 * result.coef, 1e-5
    )


def test_students_t_inside_a_transformation(rng):
    result = ef.glm(F.normal(), design(rng, 6), rng.normal(size=6))
    with jax.enable_x64(True):
        found = jax.jit(lambda result: (result.pvalues, result.confint(0.999)))(result)
    assert_close(found, (result.pvalues, result.confint(0.999)), 1e-9)
