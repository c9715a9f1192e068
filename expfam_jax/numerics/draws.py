"""Random draws that `jax.random` lacks, or makes slowly or with too few digits."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, UInt32

from expfam_jax.numerics.loops import anywhere
from expfam_jax.numerics.special.gamma import HALF_LOG_2PI, stirling_error
from expfam_jax.numerics.special.poisson import log_poisson
from expfam_jax.numerics.special.series import polynomial

Shape = tuple[int, ...]

_MAX_ROUNDS = 400  # at least one in four is accepted, so only a bad parameter gets here
_LOG_SERIES = tuple((-1) ** (k + 1) / k for k in range(4, 14))
_TEAM = 16  # entries that share one proposal in each round after the first


def key_data(seed: PRNGKeyArray | int) -> UInt32[Array, " words"]:
    """An integer seed or a JAX key, as plain numbers that can be sliced and padded like others."""
    if not isinstance(seed, int | np.integer | np.ndarray | jax.Array):
        raise TypeError(f"A seed must be an integer or a JAX key, not {type(seed).__name__}.")
    key = random.key(seed) if isinstance(seed, int | np.integer) else seed
    return key if key.dtype == np.uint32 else random.key_data(key)


def open_uniform(key: PRNGKeyArray, shape: Shape, like: Array) -> Float[Array, "*shape"]:
    """Uniform draws that are never 0 or 1."""
    return random.uniform(key, shape, like.dtype, minval=jnp.finfo(like.dtype).eps / 4)


def by_rejection(
    key: PRNGKeyArray,
    shape: Shape,
    parameter: Float[Array, "*#shape"],
    propose: Callable[[PRNGKeyArray, Shape], tuple[Float[Array, "*size"], Bool[Array, "*size"]]],
) -> Float[Array, "*shape"]:
    """Repeat `propose(key, size)` until every entry has been accepted. `size` ends as `shape` does,
    in the axes of `parameter`.

    Few entries are left after the first round, so those of one distribution then go in teams: each
    round makes one proposal for a team, and gives it to the first entry that lacks a value.
    """
    lead = len(shape) - parameter.ndim
    alike, own = math.prod(shape[:lead]), shape[lead:]
    team = _TEAM if alike >= _TEAM else 1
    size = (-(-alike // team), *own)
    place = jnp.arange(team).reshape(team, *[1] * len(size))

    def attempt(turn: ArrayLike, size: Shape) -> Array:
        value, accepted = propose(random.fold_in(key, turn), size)
        return jnp.where(accepted, value, jnp.nan)

    def first_gap(found: Array) -> Array:
        return jnp.where(jnp.isnan(found) & jnp.isfinite(parameter), place, team).min(0)

    def again(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turn, found, gap = state
        found = jnp.where(place == gap, lax.optimization_barrier(attempt(turn, size)), found)
        return turn + 1, found, first_gap(found)

    found = jnp.full((1, *size), jnp.nan, parameter.dtype)
    found = attempt(0, (team, *size)) if team > 1 else found
    _, found, _ = lax.while_loop(
        lambda state: anywhere(state[2] < team) & (state[0] < _MAX_ROUNDS),
        again,
        (jnp.int32(1), found, first_gap(found)),
    )
    return found.reshape(team * size[0], *own)[:alike].reshape(shape)


def _from_one(key: PRNGKeyArray, a: Float[Array, "*#shape"], shape: Shape) -> Array:
    """Marsaglia and Tsang's gamma draws, for a shape of at least 1."""

    def propose(a: Array, key: PRNGKeyArray, size: Shape) -> tuple[Array, Array]:
        first, second = random.split(key)
        d = a - 1 / 3
        y = lax.optimization_barrier(random.normal(first, size, a.dtype)) * lax.rsqrt(9 * d)
        # What log(1 + y) has beyond its cubic. At a large shape only the series has digits.
        series = (y * y) ** 2 * polynomial(_LOG_SERIES, y)
        rest = jnp.where(jnp.abs(y) < 0.1, series, jnp.log(1 + y) - y * (1 - y * (1 / 2 - y / 3)))
        return d * (1 + y) ** 3, open_uniform(second, size, a) < jnp.exp(3 * d * rest)

    def slope(change: Array, x: Array, a: Array, _: Array) -> Array:
        return change * lax.random_gamma_grad(jnp.broadcast_to(a, shape), x)

    draw = jax.custom_jvp(lambda a, key: by_rejection(key, shape, a, partial(propose, a)))
    draw.defjvps(slope, None)
    return draw(a, key)


def _gamma_parts(key: PRNGKeyArray, a: Array, shape: Shape) -> tuple[Array, Array]:
    """A draw, and the logarithm of the factor that takes it to a shape below 1."""
    first, second = random.split(key)
    a = jnp.where(a > 0, a, jnp.nan)
    log_factor = lax.cond(
        anywhere(a < 1),
        lambda: jnp.where(a < 1, jnp.log(open_uniform(second, shape, a)) / a, 0),
        lambda: jnp.zeros(shape, a.dtype),
    )
    return _from_one(first, jnp.where(a < 1, a + 1, a), shape), log_factor


def gamma(key: PRNGKeyArray, a: Float[ArrayLike, "*#shape"], shape: Shape, like: Array) -> Array:
    """Draws of rate 1, differentiable in `a`. `jax.random.gamma` runs a loop for each one."""
    x, log_factor = _gamma_parts(key, jnp.asarray(a, like.dtype), shape)
    return x * jnp.exp(log_factor)


def log_gamma(key: PRNGKeyArray, a: Float[Array, "*#shape"], shape: Shape) -> Array:
    """Their logarithms, which do not underflow at a small shape."""
    x, log_factor = _gamma_parts(key, a, shape)
    return jnp.log(x) + log_factor


def chi_squared(key: PRNGKeyArray, df: Float[Array, "*#shape"], shape: Shape) -> Array:
    return 2 * gamma(key, df / 2, shape, df)


def von_mises(key: PRNGKeyArray, concentration: Float[Array, ""], shape: Shape) -> Array:
    """Angles about 0, by Best and Fisher's rejection from a wrapped Cauchy distribution.

    It is written in the tangent of half the angle, in which no concentration causes cancellation.
    """
    kappa = lax.stop_gradient(concentration)
    root = jnp.hypot(1, 2 * kappa)
    floor = (1 + 1 / (root + 2 * kappa)) / 2  # κ (r − 1), in Best and Fisher's r
    width = jnp.sqrt(floor / (floor + 2 * kappa))

    def propose(key: PRNGKeyArray, size: Shape) -> tuple[Array, Array]:
        u, v = open_uniform(key, (2, *size), kappa)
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

    def by_inversion() -> Array:
        u = open_uniform(first, shape, rate)
        term = cumulative = jnp.exp(-small)
        count = jnp.zeros_like(u)
        for k in range(1, 50):
            # Once the sum has stalled short of 1, a u above it must not count on for ever.
            count += (u > cumulative) & (term > jnp.finfo(u.dtype).eps / 8)
            term *= small / k
            cumulative += term
        return count

    b = 0.931 + 2.53 * jnp.sqrt(large)
    a = -0.059 + 0.02483 * b

    def propose(key: PRNGKeyArray, size: Shape) -> tuple[Array, Array]:
        u, v = open_uniform(key, (2, *size), rate)
        edge = 0.5 - jnp.abs(u - 0.5)
        k = jnp.floor((2 * a / edge + b) * (u - 0.5) + large + 0.43)
        height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b)
        return k, (k >= 0) & (jnp.log(height) <= log_poisson(k, large))

    def if_needed(where: Array, draw: Callable[[], Array]) -> Array:
        return lax.cond(anywhere(where), draw, lambda: jnp.full(shape, jnp.nan, rate.dtype))

    by_squeeze = if_needed(rate > 10, lambda: by_rejection(second, shape, large, propose))
    return jnp.where(rate > 10, by_squeeze, if_needed(rate <= 10, by_inversion))


def _discrete_pareto(u: Array, shape_parameter: Array | float) -> tuple[Array, Array]:
    """The whole part k of a Pareto draw, and k^(shape + 1) times its probability."""
    k = jnp.floor(jnp.exp(-jnp.log(u) / shape_parameter))
    settled = jnp.minimum(k, 1 / jnp.finfo(u.dtype).eps)  # k may have overflowed
    return k, -settled * jnp.expm1(-shape_parameter * jnp.log1p(1 / settled))


def zeta(key: PRNGKeyArray, exponent: Float[Array, ""], shape: Shape) -> Array:
    """Devroye's rejection from the whole part of a Pareto draw. It fits worst at 1."""
    excess = lax.stop_gradient(exponent) - 1

    def propose(key: PRNGKeyArray, size: Shape) -> tuple[Array, Array]:
        u, v = open_uniform(key, (2, *size), excess)
        k, weight = _discrete_pareto(u, excess)
        return k, v * weight <= -jnp.expm1(-excess * math.log(2))

    return by_rejection(key, shape, excess, propose)


def borel(key: PRNGKeyArray, decay: Float[Array, ""], shape: Shape) -> Array:
    """Probabilities in proportion to exp(−decay · k − k) kᵏ⁻¹ / k!, by rejection.

    Running the branching process instead would take without bound as its rate nears 1.
    """
    decay = lax.stop_gradient(decay)

    def propose(key: PRNGKeyArray, size: Shape) -> tuple[Array, Array]:
        u, v = open_uniform(key, (2, *size), decay)
        k, weight = _discrete_pareto(u, 0.5)
        # The ratio of the two probabilities, over its greatest value, which is at 1.
        log_ratio = decay * (1 - k) - stirling_error(k) + (1 - HALF_LOG_2PI)
        return k, v * weight <= (1 - math.sqrt(0.5)) * jnp.exp(log_ratio)

    return by_rejection(key, shape, decay, propose)
