"""log I_ν and three derivatives against mpmath, on both sides of the switch."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from expfam_jax import special
from tests.numerics.test_special import derivative

X = np.concatenate([[0, 11.99, 12, 23.99, 24], np.logspace(-6, 8, 29), np.arange(2, 40, 3)])
SQUARES = (X**2).astype(np.float32)


@functools.cache
def exact(order):
    """From the series ₀F₁, each derivative of which is another."""
    b, rows = order + 1, []
    with mp.workdps(80):
        for q in map(mp.mpf, SQUARES.tolist()):
            f = [mp.hyp0f1(b + n, q / 4, maxterms=10**5) / (4**n * mp.rf(b, n)) for n in range(4)]
            one, two, three = (value / f[0] for value in f[1:])
            rows.append([mp.log(f[0]), one, two - one**2, three - 3 * one * two + 2 * one**3])
    return np.array(rows, float).T


@pytest.mark.parametrize("order", [0, 0.5, 4, 19.5, 499])
def test_log_iv_sqrt(order, precision):
    dtype = np.finfo(np.float64 if precision.double else np.float32)
    # The higher derivatives of a logarithm cancel, by about ν + x each, below the switch.
    loss = max(order, 20)
    for times, ulps in enumerate([10, 10, 10 * loss, 10 * loss**2]):
        with jax.enable_x64(precision.double):
            function = derivative(functools.partial(special.log_iv_sqrt, order), times)
            found = np.asarray(function(jnp.asarray(SQUARES, dtype.dtype)))
        assert found.dtype == dtype.dtype
        np.testing.assert_allclose(
            found, exact(order)[times], rtol=ulps * dtype.eps, atol=dtype.tiny / dtype.eps
        )


def test_the_domain():
    assert np.isnan(special.log_iv_sqrt(1.5, -1.0))
    assert special.log_iv_sqrt(0.5, np.array([4.0])) == pytest.approx(np.log(np.sinh(2) / 2))
    with pytest.raises(ValueError, match="at least 0"):
        special.log_iv_sqrt(-1, 1.0)
