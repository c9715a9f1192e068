"""The logarithm of the modified Bessel function I₀: a power series, then an asymptotic one."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from expfam_jax.numerics.special.series import as_float, is_double, polynomial


def _plan(x: Array) -> tuple[int, int, int]:
    """Where the two series meet, and how many terms each needs there."""
    return (22, 40, 24) if is_double(x) else (11, 21, 12)


def _near(square: Float[Array, "*b"]) -> Float[Array, "*b"]:
    switch, terms, _ = _plan(square)
    # In units of the switch the coefficients stay within float32's range.
    unit = switch**2
    coefficients = tuple((unit / 4) ** k / math.factorial(k) ** 2 for k in range(1, terms))
    return jnp.log1p(polynomial((0.0, *coefficients), square / unit))


def _far(x: Float[Array, "*b"]) -> Float[Array, "*b"]:
    coefficients = tuple(
        math.factorial(2 * k) ** 2 / (math.factorial(k) ** 3 * 32**k) for k in range(1, _plan(x)[2])
    )
    correction = jnp.log1p(polynomial((0.0, *coefficients), 1 / x))
    return x - (jnp.log(x) + math.log(2 * math.pi)) / 2 + correction


@jax.jit
def log_i0(x: Float[ArrayLike, "*b"]) -> Float[Array, "*b"]:
    """log I₀(x)."""
    x = as_float(x)
    switch = _plan(x)[0]
    near = jnp.abs(x) < switch
    return jnp.where(
        near, _near(jnp.where(near, x, 0) ** 2), _far(jnp.where(near, switch, jnp.abs(x)))
    )


@jax.jit
def log_i0_sqrt(square: Float[ArrayLike, "*b"]) -> Float[Array, "*b"]:
    """log I₀(√square). Unlike `log_i0` of a norm, it has derivatives at the origin."""
    square = as_float(square)
    switch = _plan(square)[0] ** 2
    near = square < switch
    value = jnp.where(
        near, _near(jnp.where(near, square, 0)), _far(jnp.sqrt(jnp.where(near, switch, square)))
    )
    return jnp.where(square < 0, jnp.nan, value)
