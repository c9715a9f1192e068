"""Values and derivatives against mpmath, from the smallest arguments to the largest."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.scipy import special as stock

from expfam_jax import special
from tests.slow import needs_every_family


def derivative(function, order):
    for _ in range(order):
        function = jax.grad(function)
    return jax.vmap(function)


def grid(precision, *near):
    """Positive arguments whose fourth powers fit the dtype, and those around each switch."""
    reach = 70 if precision.double else 8
    return np.concatenate([np.logspace(-reach, reach, 41), np.linspace(0.05, 25, 60), near])


def check(function, exact, x, order, precision, ulps, floor=0.0):
    """The error is relative to the exact value, or to `floor` where that is larger."""
    dtype = np.float64 if precision.double else np.float32
    x = x.astype(dtype)
    with jax.enable_x64(precision.double):
        found = np.asarray(derivative(function, order)(jnp.asarray(x)))
    with mp.workdps(400):
        expected = np.array([float(exact(mp.mpf(float(value)))) for value in x])
    assert found.dtype == dtype
    scale = np.maximum(
        np.abs(expected), np.maximum(floor, np.finfo(dtype).tiny / np.finfo(dtype).eps)
    )
    worst = np.abs(found - expected) / scale / np.finfo(dtype).eps
    assert worst.max() < ulps, (x[worst.argmax()], worst.max())


@pytest.mark.parametrize("order", range(5))
def test_gammaln(order, precision):
    exact = mp.loggamma if order == 0 else lambda x: mp.psi(order - 1, x)
    x = grid(precision, 1, 2, 3.999, 4, 9.999, 10)
    check(special.gammaln, exact, x, order, precision, ulps=50, floor=float(order < 2))


def test_digamma_and_polygamma_are_those_derivatives(precision):
    check(special.digamma, mp.digamma, grid(precision), 0, precision, ulps=30, floor=1)
    check(
        lambda x: special.polygamma(2, x), lambda x: mp.psi(2, x), grid(precision), 0, precision, 30
    )


@pytest.mark.parametrize("order", range(3))
@pytest.mark.parametrize("b", [0.015625, 1.0, 10.0, 4096.0])
def test_betaln(b, order, precision, request):
    needs_every_family(request, b in (1, 10) and order < 2)

    def exact(a):
        if order:
            return mp.psi(order - 1, a) - mp.psi(order - 1, a + b)
        return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)

    x, ulps = grid(precision, 9, b), 100 / min(b, 1)
    check(lambda a: special.betaln(a, b), exact, x, order, precision, ulps, floor=float(order == 0))
    check(lambda a: special.betaln(b, a), exact, x, order, precision, ulps, floor=float(order == 0))


def test_mixed_derivative_of_betaln():
    a, b = np.array([0.1, 3, 10, 10, 1e9]), np.array([2, 3, 10, 1e5, 0.5])
    with jax.enable_x64(True):
        found = jax.vmap(jax.grad(jax.grad(special.betaln, 0), 1))(a, b)
    np.testing.assert_allclose(found, [-float(mp.psi(1, s)) for s in a + b], rtol=1e-13)


@pytest.mark.parametrize("order", range(4))
def test_softplus(order, precision):
    exact = [
        lambda x: mp.log1p(mp.exp(x)),
        lambda x: 1 / (1 + mp.exp(-x)),
        lambda x: mp.sech(x / 2) ** 2 / 4,
        lambda x: -(mp.sech(x / 2) ** 2) * mp.tanh(x / 2) / 4,
    ][order]
    x = grid(precision, 0, 40, 800)
    x = np.concatenate([x, -x])
    check(special.softplus, exact, x, order, precision, 30, floor=0.1 * (order == 3) * (abs(x) < 1))


@pytest.mark.parametrize("order", range(4))
def test_log1mexp(order, precision):
    exact = [
        lambda x: mp.log1p(-mp.exp(x)),
        lambda x: -1 / mp.expm1(-x),
        lambda x: -(mp.csch(x / 2) ** 2) / 4,
        lambda x: mp.csch(x / 2) ** 2 * mp.coth(x / 2) / 4,
    ][order]
    check(special.log1mexp, exact, -grid(precision, 0.693, 0.694, 800), order, precision, ulps=200)


def bessel_ratio(x):
    return mp.besseli(1, x) / mp.besseli(0, x)


@pytest.mark.parametrize(("order", "ulps"), [(0, 20), (1, 20), (2, 5000)])
def test_log_i0(order, ulps, precision):
    exact = [
        lambda x: mp.log(mp.besseli(0, x)),
        bessel_ratio,
        lambda x: 1 - bessel_ratio(x) / x - bessel_ratio(x) ** 2,
    ][order]
    x = grid(precision, 10.99, 11, 21.99, 22, -3, -30)
    check(special.log_i0, exact, x, order, precision, ulps)


@pytest.mark.parametrize(("order", "ulps"), [(0, 20), (1, 20), (2, 200)])
def test_log_i0_sqrt(order, ulps, precision):
    exact = [
        lambda q: mp.log(mp.besseli(0, mp.sqrt(q))),
        lambda q: bessel_ratio(mp.sqrt(q)) / (2 * mp.sqrt(q)),
        lambda q: (
            (1 - 2 * bessel_ratio(mp.sqrt(q)) / mp.sqrt(q) - bessel_ratio(mp.sqrt(q)) ** 2)
            / (4 * q)
        ),
    ][order]
    check(special.log_i0_sqrt, exact, grid(precision, 11, 22) ** 2, order, precision, ulps)
    assert derivative(special.log_i0_sqrt, order)(jnp.zeros(1))[0] == pytest.approx(
        [0, 1 / 4, -1 / 32][order]
    )


def test_outside_the_domain_is_nan_where_the_stock_function_is_finite():
    assert np.isfinite(stock.gammaln(-0.5))
    outside = [
        special.gammaln(-0.5),
        special.digamma(-0.5),
        special.betaln(-0.5, 3),
        special.betaln(30, -0.5),
        special.log1mexp(0.5),
        special.log_i0_sqrt(-1),
    ]
    assert np.isnan(outside).all()
    assert special.gammaln(0) == np.inf


def test_numpy_in_gives_float64_numpy_out():
    found = special.gammaln(np.array([0.5, 7]))
    assert isinstance(found, np.ndarray)
    np.testing.assert_allclose(found, np.log([np.sqrt(np.pi), 720]), rtol=1e-14)
