"""Random draws that `jax.random` lacks, or makes with too few digits."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax, random
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from expfam_jax.numerics.special.gamma import stirling_error
from expfam_jax.numerics.special.poisson import log_poisson

Shape = tuple[int, ...]

_MAX_PROPOSALS = 200  # at least one in four is accepted, so only a bad parameter gets here


def open_uniform(key: PRNGKeyArray, shape: Shape, like: Array) -> Float[Array, "*shape"]:
    """Uniform draws that are never 0 or 1."""
    return random.uniform(key, shape, like.dtype, minval=jnp.finfo(like.dtype).eps / 4)


def by_rejection(
    key: PRNGKeyArray,
    shape: Shape,
    like: Array,
    propose: Callable[[PRNGKeyArray], tuple[Float[Array, "*shape"], Bool[Array, "*shape"]]],
) -> Float[Array, "*shape"]:
    """Repeat `propose` on fresh keys until every entry has been accepted."""

    def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
        turn, found = state
        value, accepted = propose(random.fold_in(key, turn))
        return turn + 1, jnp.where(jnp.isnan(found) & accepted, value, found)

    return lax.while_loop(
        lambda state: jnp.isnan(state[1]).any() & (state[0] < _MAX_PROPOSALS),
        again,
        (jnp.int32(0), jnp.full(shape, jnp.nan, like.dtype)),
    )[1]


def von_mises(key: PRNGKeyArray, concentration: Float[Array, ""], shape: Shape) -> Array:
    """Angles about 0, by Best and Fisher's rejection from a wrapped Cauchy distribution.

    It is written in the tangent of half the angle, in which no concentration causes cancellation.
    """
    kappa = lax.stop_gradient(concentration)
    root = jnp.hypot(1, 2 * kappa)
    floor = (1 + 1 / (root + 2 * kappa)) / 2  # κ (r − 1), in Best and Fisher's r
    width = jnp.sqrt(floor / (floor + 2 * kappa))

    def propose(key: PRNGKeyArray) -> tuple[Array, Array]:
        u, v = open_uniform(key, (2, *shape), kappa)
        tangent = width * jnp.tan(jnp.pi * (u - 0.5))
        c = floor + 2 * kappa * tangent**2 / (1 + tangent**2)
        return 2 * jnp.arctan(tangent), jnp.log(c / v) + 1 >= c

    return by_rejection(key, shape, kappa, propose)


def inverse_gaussian(key: PRNGKeyArray, mean: Array, shape_parameter: Array, shape: Shape) -> Array:
    """Michael, Schucany and Haas's method, from the larger root, which does not cancel."""
    first, second = random.split(key)
    w = random.normal(first, shape, mean.dtype) ** 2 * mean / (2 * shape_parameter)
    larger = 1 + w + jnp.sqrt(w) * jnp.sqrt(w + 2)
    take_larger = open_uniform(second, shape, mean) * (1 + larger) < 1
    return mean * jnp.where(take_larger, larger, 1 / larger)


def half_integer_gamma(key: PRNGKeyArray, a: float, shape: Shape, like: Array) -> Array:
    """Gamma draws of a small shape `a`, a multiple of ½, as a sum that needs no rejection."""
    first, second = random.split(key)
    whole = -jnp.log(open_uniform(first, (int(a), *shape), like)).sum(0)
    return whole + random.normal(second, shape, like.dtype) ** 2 / 2 if a % 1 else whole


def geometric(key: PRNGKeyArray, log_failure: Array, shape: Shape) -> Array:
    """The number of trials up to and including the first success."""
    return jnp.floor(jnp.log(open_uniform(key, shape, log_failure)) / log_failure) + 1


def poisson(key: PRNGKeyArray, rate: Float[Array, "*#shape"], shape: Shape) -> Array:
    """Inversion for a small rate, else Hörmann's transformed rejection.

    `jax.random.poisson` works in float32, which distorts the distribution at large rates.
    """
    rate = lax.stop_gradient(rate)
    first, second = random.split(key)
    small, large = jnp.minimum(rate, 10), jnp.where(rate > 10, rate, 10)
    u = open_uniform(first, shape, rate)
    term = cumulative = jnp.exp(-small)
    count = jnp.zeros_like(u)
    for k in range(1, 50):
        # Once the sum has stalled short of 1, a u above it must not count on for ever.
        count += (u > cumulative) & (term > jnp.finfo(u.dtype).eps / 8)
        term *= small / k
        cumulative += term

    b = 0.931 + 2.53 * jnp.sqrt(large)
    a = -0.059 + 0.02483 * b

    def propose(key: PRNGKeyArray) -> tuple[Array, Array]:
        u, v = open_uniform(key, (2, *shape), rate)
        edge = 0.5 - jnp.abs(u - 0.5)
        k = jnp.floor((2 * a / edge + b) * (u - 0.5) + large + 0.43)
        height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b)
        return k, (k >= 0) & (jnp.log(height) <= log_poisson(k, large))

    return jnp.where(rate > 10, by_rejection(second, shape, rate, propose), count)


def _discrete_pareto(u: Array, shape_parameter: Array | float) -> tuple[Array, Array]:
    """The whole part k of a Pareto draw, and k^(shape + 1) times its probability."""
    k = jnp.floor(jnp.exp(-jnp.log(u) / shape_parameter))
    settled = jnp.minimum(k, 1 / jnp.finfo(u.dtype).eps)  # k may have overflowed
    return k, -settled * jnp.expm1(-shape_parameter * jnp.log1p(1 / settled))


def zeta(key: PRNGKeyArray, exponent: Float[Array, ""], shape: Shape) -> Array:
    """Devroye's rejection from the whole part of a Pareto draw. It fits worst at 1."""
    excess = lax.stop_gradient(exponent) - 1

    def propose(key: PRNGKeyArray) -> tuple[Array, Array]:
        u, v = open_uniform(key, (2, *shape), excess)
        k, weight = _discrete_pareto(u, excess)
        return k, v * weight <= -jnp.expm1(-excess * math.log(2))

    return by_rejection(key, shape, excess, propose)


def borel(key: PRNGKeyArray, decay: Float[Array, ""], shape: Shape) -> Array:
    """Probabilities in proportion to exp(−decay · k − k) kᵏ⁻¹ / k!, by rejection.

    Running the branching process instead would take without bound as its rate nears 1.
    """
    decay = lax.stop_gradient(decay)

    def propose(key: PRNGKeyArray) -> tuple[Array, Array]:
        u, v = open_uniform(key, (2, *shape), decay)
        k, weight = _discrete_pareto(u, 0.5)
        # The ratio of the two probabilities, over its greatest value, which is at 1.
        log_ratio = decay * (1 - k) - stirling_error(k) + (1 - math.log(2 * math.pi) / 2)
        return k, v * weight <= (1 - math.sqrt(0.5)) * jnp.exp(log_ratio)

    return by_rejection(key, shape, decay, propose)
