"""Probabilities of counts in Loader's saddle-point form, whose terms do not grow with the count."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from expfam_jax.numerics.special.gamma import stirling_error
from expfam_jax.numerics.special.series import is_double, polynomial


def deviance(k: Float[Array, "*#b"], rate: Float[Array, "*#b"], gap: Array) -> Float[Array, "*b"]:
    """k log(k / rate) − gap, where `gap` is k − rate. It does not cancel for a small gap."""
    v = gap / (k + rate)
    odd = tuple(1 / n for n in range(3, 23 if is_double(v) else 13, 2))
    series = gap * v + 2 * k * v**3 * polynomial(odd, v * v)
    return jnp.where(jnp.abs(v) < 0.2, series, k * jnp.log(k / rate) - gap)


def half_deviance(k: Array, rate: Array, gap: Array) -> Array:
    """`deviance`, for a k that may be 0."""
    some = k > 0
    return jnp.where(some, deviance(jnp.where(some, k, 1), jnp.where(some, rate, 1), gap), rate)


def overdispersion_gain(k: Array, mean: Array, alpha: Array) -> Array:
    """The negative binomial's log-probability less the Poisson's, in terms that vanish with α.

    α is 1 / size.
    """
    size = 1 / alpha
    gain = deviance(k + size, mean + size, k - mean) - jnp.log1p(k * alpha) / 2
    return gain + (stirling_error(k + size) - stirling_error(size))


def log_poisson(k: Float[Array, "*#b"], rate: Float[Array, "*#b"]) -> Float[Array, "*b"]:
    """log(rateᵏ e^−rate / Γ(k + 1)), for any real k ≥ 0."""
    # Both are replaced at k = 0, so that no NaN reaches a gradient.
    some, mean = jnp.where(k > 0, k, 1), jnp.where(k > 0, rate, 1)
    value = -deviance(some, mean, some - mean) - stirling_error(some)
    return jnp.where(k > 0, value - jnp.log(2 * math.pi * some) / 2, -rate)


def log_binomial(successes: Array, failures: Array, p: Array, q: Array) -> Array:
    """The binomial log-probability, as that of two Poisson counts given their sum. q is 1 − p."""
    trials = successes + failures
    both = log_poisson(successes, trials * p) + log_poisson(failures, trials * q)
    return both - log_poisson(trials, trials)
