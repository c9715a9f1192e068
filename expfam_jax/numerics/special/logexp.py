"""log(1 + eˣ) and log(1 − eˣ), with derivatives written as products so that none cancels."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from expfam_jax.numerics.special.series import as_float


@jax.custom_jvp
def _sigmoid(x: Float[Array, "*b"]) -> Float[Array, "*b"]:
    return 1 / (1 + jnp.exp(-x))


@jax.custom_jvp
def _softplus(x: Float[Array, "*b"]) -> Float[Array, "*b"]:
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


@jax.custom_jvp
def _odds(x: Float[Array, "*b"]) -> Float[Array, "*b"]:
    """eˣ / (1 − eˣ)."""
    return jnp.where(x > 0, jnp.nan, 1 / jnp.expm1(jnp.abs(x)))


@jax.custom_jvp
def _log1mexp(x: Float[Array, "*b"]) -> Float[Array, "*b"]:
    near_zero = x > -math.log(2)
    return jnp.where(near_zero, jnp.log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(x)))


_sigmoid.defjvps(lambda tangent, _, x: _sigmoid(x) * _sigmoid(-x) * tangent)
_softplus.defjvps(lambda tangent, _, x: _sigmoid(x) * tangent)
_odds.defjvps(lambda tangent, odds, _: odds * (1 + odds) * tangent)
_log1mexp.defjvps(lambda tangent, _, x: -_odds(x) * tangent)


@jax.custom_jvp
def logistic(x: Float[Array, "*b"]) -> tuple[Float[Array, "*b"], Float[Array, "*b"]]:
    """The probability whose log odds are x, and its complement, from one exponential."""
    odds = jnp.exp(-jnp.abs(x))
    larger = 1 / (1 + odds)
    return jnp.where(x > 0, larger, odds * larger), jnp.where(x > 0, odds * larger, larger)


@jax.custom_jvp
def log_logistic(x: Float[Array, "*b"]) -> tuple[Float[Array, "*b"], Float[Array, "*b"]]:
    """The logarithms of both."""
    excess = jnp.log1p(jnp.exp(-jnp.abs(x)))
    return jnp.minimum(x, 0) - excess, -jnp.maximum(x, 0) - excess


@logistic.defjvp
def _logistic_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    p, q = logistic(*primals)
    return (p, q), (p * q * tangents[0], -p * q * tangents[0])


@log_logistic.defjvp
def _log_logistic_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    p, q = logistic(*primals)
    return log_logistic(*primals), (q * tangents[0], -p * tangents[0])


def softplus(x: Float[ArrayLike, "*b"]) -> Float[Array, "*b"]:
    """log(1 + eˣ)."""
    return _softplus(as_float(x))


def log1mexp(x: Float[ArrayLike, "*b"]) -> Float[Array, "*b"]:
    """log(1 − eˣ) for x < 0: −inf at 0 and NaN above."""
    return _log1mexp(as_float(x))
