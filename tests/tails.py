"""Exact logarithms of both tails, and how far computed ones are from them."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np

DIGITS = 60


def evaluate(function, columns, precision):
    """The columns as the precision rounds them, and the function's values on them."""
    columns = np.asarray(columns, np.float64 if precision.double else np.float32)
    with jax.enable_x64(precision.double):
        found = np.asarray(jax.jit(jax.vmap(function))(*map(jnp.asarray, columns)))
    assert found.dtype == columns.dtype
    return columns, found


def from_lower(p):
    return mp.log(p), mp.log1p(-p)


def from_upper(p):
    return mp.log1p(-p), mp.log(p)


@functools.cache
@mp.workdps(DIGITS)
def gamma_tails(a, x):
    a, x = mp.mpf(a), mp.mpf(x)
    if x > a + 1:
        return from_upper(mp.gammainc(a, x, regularized=True))
    series = mp.hyp1f1(1, a + 1, x, maxterms=10**6)
    return from_lower(mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * series)


@mp.workdps(DIGITS)
def beta_tails(a, b, x, y=None):
    """By the hypergeometric series with positive terms. y is 1 − x."""
    a, b, x = mp.mpf(a), mp.mpf(b), mp.mpf(x)
    y = 1 - x if y is None else y
    if x * (b + 1) > y * (a + 1) and (y < 0.99 or b * x > 60):
        if y > 0.99:  # the series in y is slow, so spend digits on the complement instead
            with mp.workdps(DIGITS + int(b * x)):
                return from_lower(_beta_series(a, b, x, 1 - x))
        return from_upper(_beta_series(b, a, y, x))
    return from_lower(_beta_series(a, b, x, y))


def _beta_series(a, b, x, y):
    series = mp.mp.hypsum(2, 1, "RRR", [a + b, mp.mpf(1), a + 1], x, maxterms=10**6)
    return x**a * y**b / (a * mp.beta(a, b)) * series


def tail_error(found, exact):
    """The relative error of the worse of two logarithms, in roundings; infinite for NaN.

    A logarithm of −1e-200 is the exponential of −460, whose own rounding it inherits. That factor
    is not counted.
    """
    info = np.finfo(found.dtype)
    exact = np.array(exact, float).T
    size = np.maximum(np.abs(exact), info.tiny / info.eps)
    with np.errstate(invalid="ignore", over="ignore"):
        same = found == exact.astype(found.dtype)
        error = np.abs(found - exact) / size / np.maximum(1, -np.log(size)) / info.eps
    return np.where(same, 0, np.nan_to_num(error, nan=np.inf)).max(0)
