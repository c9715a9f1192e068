"""The tails of the normal distribution and its kin, from the scaled complementary error function.

`jax.scipy.special.log_ndtr` cuts its asymptotic series short, which costs five digits in float64.
"""

import math

import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from expfam_jax.numerics.special.incomplete import Number, Tails
from expfam_jax.numerics.special.series import is_double, polynomial


def erfcx(t: Float[Array, "*b"]) -> Float[Array, "*b"]:
    """exp(t²) erfc(t), for t ≥ 0. The second derivative of JAX's own has two digits fewer."""
    switch, terms = (8, 18) if is_double(t) else (4, 11)
    far = t > switch
    near, inverse = jnp.where(far, 0, t), 1 / jnp.where(far, t, switch)
    coefficients = tuple(
        math.prod(range(1, 2 * k, 2)) / (-2) ** k / math.sqrt(math.pi) for k in range(terms)
    )
    asymptotic = inverse * polynomial(coefficients, inverse * inverse)
    return jnp.where(far, asymptotic, jnp.exp(near * near) * lax.erfc(near))


def log_normal_tails(z: Number) -> Tails:
    """log Φ(z) and log Φ(−z)."""
    negative = z < 0
    scaled = erfcx(jnp.where(negative, -z, z) * math.sqrt(0.5)) / 2
    exponent = -(z / 2) * z
    small, large = jnp.log(scaled) + exponent, jnp.log1p(-scaled * jnp.exp(exponent))
    return jnp.where(negative, small, large), jnp.where(negative, large, small)


def log_erf_tails(t: Number) -> Tails:
    """log erf(t) and log erfc(t), for t ≥ 0."""
    near = t < 0.5
    erf, scaled = lax.erf(jnp.where(near, t, 0.5)), erfcx(jnp.where(near, 0.5, t))
    return (
        jnp.where(near, jnp.log(erf), jnp.log1p(-scaled * jnp.exp(-t * t))),
        jnp.where(near, jnp.log1p(-erf), jnp.log(scaled) - t * t),
    )


def inverse_erf(lower: Number, upper: Number) -> Number:
    """The t with erf(t) = `lower` and erfc(t) = `upper`, from whichever is the smaller."""
    near = lower < upper
    return jnp.where(
        near,
        lax.erf_inv(jnp.where(near, lower, 0.5)),
        -ndtri(jnp.where(near, 0.5, upper) / 2) * math.sqrt(0.5),
    )
