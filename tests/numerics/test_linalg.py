import jax.numpy as jnp
import numpy as np
import pytest

from expfam_jax.numerics import linalg


@pytest.mark.parametrize("size", [2, 4, 9, 30])
def test_inverse_in_each_of_its_forms(size, rng):
    root = rng.normal(size=(3, size, 3 * size))
    matrices = root @ root.mT
    matrices[1, -1, -1] *= -1
    free = np.ones((3, size), bool)
    free[2, 0] = False
    given = [linalg.join([row]) for row in jnp.asarray(matrices.T)]
    given = given if isinstance(given[0], list) else jnp.stack(given)
    found = np.asarray(linalg.stack(linalg.inverse(given, linalg.join([jnp.asarray(free.T)])))).T
    np.testing.assert_allclose(found[0], np.linalg.inv(matrices[0]), atol=1e-6)
    assert np.isnan(found[1]).any()
    np.testing.assert_allclose(
        found[2], np.pad(np.linalg.inv(matrices[2, 1:, 1:]), (1, 0)), atol=1e-6
    )


def test_independent_rows_ignores_units(rng):
    a, b, c = rng.normal(size=(3, 50))
    covariance = np.cov([a * 1e8, b * 1e-8, a - b, c])
    assert linalg.independent_rows(jnp.asarray(covariance)).tolist() == [True, True, False, True]
