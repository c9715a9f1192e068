"""Riemann's zeta function and its partial sums: a few terms, then the Euler-Maclaurin formula."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from expfam_jax.numerics.special.incomplete import Number, Tails, with_complement
from expfam_jax.numerics.special.series import is_double

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


def _direct_terms(s: Array) -> int:
    return 10 if is_double(s) else 5


def _end_correction(s: Float[Array, "*b"], m: Any) -> Float[Array, "*b"]:
    """The sum of k⁻ˢ from m on, less its integral, in units of m⁻ˢ."""
    # Beyond this the series would overflow, and its factor m⁻ˢ is negligible.
    s = jnp.where(s < 8 * m, s, 8 * m)
    numbers, inverse = _BERNOULLI if is_double(s) else _BERNOULLI[:5], 1 / m
    total = jnp.zeros_like(s)
    for j, number in reversed(list(enumerate(numbers, start=1))):
        rising = ((s + (2 * j - 1)) * inverse) * ((s + 2 * j) * inverse)
        total = number / math.factorial(2 * j) + rising * total
    return 0.5 + s * inverse * total


def _scaled_hurwitz(s: Float[Array, "*b"], q: Any) -> Float[Array, "*b"]:
    """The sum of k⁻ˢ from q ≥ 2 on, in units of q^(1 − s)."""
    count = _direct_terms(s)
    *terms, last = (jnp.exp(-s * jnp.log1p(k / q)) for k in range(1, count + 1))
    rest = last * _end_correction(s, q + count) + sum(terms) + 1
    return rest / q + last * (1 + count / q) / (s - 1)


@jax.jit
def log_zeta(s: Float[Array, "*b"]) -> Float[Array, "*b"]:
    """log ζ(s) for s > 1: +inf at 1 and NaN below."""
    beyond_one = jnp.exp((1 - s) * math.log(2)) * _scaled_hurwitz(s, jnp.asarray(2, s.dtype))
    return jnp.where(s < 1, jnp.nan, jnp.log1p(beyond_one))


def _partial_sum(s: Number, x: Number) -> Number:
    """The sum of k⁻ˢ up to x, for an s too small for the first term to dominate."""
    m = _direct_terms(s) + 2
    head = sum(jnp.where(x >= k, jnp.exp(-s * math.log(k)), 0) for k in range(1, m))
    end = jnp.maximum(x + 1, m)
    span = jnp.log(end / m)
    integral = m * jnp.expm1((1 - s) * span) / (1 - s)
    ends = _end_correction(s, m) - jnp.exp(-s * span) * _end_correction(s, end)
    return head + jnp.exp(-s * math.log(m)) * (integral + ends)


@jax.jit
def log_zeta_tails(s: Number, x: Number) -> Tails:
    """The logarithms of the shares of ζ(s) in its first x terms, and in the rest."""
    whole = log_zeta(s)
    upper = (1 - s) * jnp.log1p(x) + jnp.log(_scaled_hurwitz(s, x + 1)) - whole
    mostly_above = upper > -math.log(2)
    lower = jnp.log(_partial_sum(s, x)) - whole
    return with_complement(jnp.where(mostly_above, lower, upper), mostly_above)
