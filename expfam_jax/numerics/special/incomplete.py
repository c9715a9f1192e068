"""The regularised incomplete gamma and beta functions, as the logarithms of both tails.

A continued fraction gives the tail on the argument's side of the centre, and the other is its
complement. Each function takes numbers, not arrays: batch it with `vmap`. An argument comes with
its logarithm, so that it does no harm if the argument itself has underflowed.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from expfam_jax.numerics.loops import anywhere, through_loops
from expfam_jax.numerics.special.logexp import log1mexp
from expfam_jax.numerics.special.poisson import log_binomial, log_poisson
from expfam_jax.numerics.special.series import is_double

Number = Float[Array, ""]
Tails = tuple[Number, Number]  # log P(X ≤ x) and log P(X > x)

# One level of a continued fraction: its numerator as two factors, and its denominator. The
# second factor is the one that vanishes at a whole shape; the fourth entry is its unit.
_Level = tuple[Array, Array, Array, Array]

_MAX_LEVELS = 400
_LEVELS_PER_PASS = 4
_SMALL_SHAPE = 0.5  # below it the near tail can be so close to 1 that its complement is lost
# Stirling's remainder is the sum of these over z, z³, z⁵, …
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def with_complement(known: Number, is_lower: Bool[ArrayLike, ""]) -> Tails:
    """Both tails from the logarithm of one, which must have relative accuracy."""
    other = log1mexp(known)
    return jnp.where(is_lower, known, other), jnp.where(is_lower, other, known)


def _fraction(first: Number, level: Callable[[Array], _Level], wanted: Bool[Array, ""]) -> Number:
    """first + a₁ / (b₁ + a₂ / (b₂ + …)), as the sum of its convergents' differences, or NaN."""
    tolerance = jnp.finfo(first.dtype).eps / 4

    def advance(n: Array, ratio: Array, factor: Array, bound: Array, total: Array) -> tuple:
        rest, vanishing, denominator, unit = level(n)
        ratio = 1 / (denominator + rest * vanishing * ratio)
        step = factor * (rest * ratio) * vanishing
        # At a whole shape the fraction ends early but its derivative does not, so convergence
        # is judged by a bound that never vanishes.
        bound *= jnp.abs(rest * ratio) * jnp.maximum(jnp.abs(vanishing), unit)
        return n + 1, ratio, -step * ratio, bound * ratio, total + step

    def unfinished(state: tuple) -> Array:
        _, ratio, _, bound, total = state
        return wanted & (jnp.abs(bound) > tolerance * jnp.abs(total * ratio))

    def one_pass(state: tuple) -> tuple:
        for _ in range(_LEVELS_PER_PASS):
            state = advance(*state)
        return state

    one = jnp.ones((), first.dtype)
    state = lax.while_loop(
        lambda state: (state[0] < _MAX_LEVELS) & anywhere(unfinished(state)),
        one_pass,
        (one, 0 * one, one, one, first),
    )
    return jnp.where(wanted & ~unfinished(state), state[-1], jnp.nan)


def _beta_level(n: Array, a: Number, x: Number, y: Number, bx: Number, gap: Number) -> _Level:
    """The even part of the fraction for Iₓ(a, b), as DiDonato and Morris arrange it.

    y is 1 − x, and `gap` is ay − bx. With x = 0 and bx fixed it is the fraction for P(a, bx).
    """
    inverse, shifted, vanishing = 1 / (a + (2 * n - 1)), a + (n - 1), bx - n * x
    rest = n * (shifted * inverse) * ((shifted * x + bx) * inverse)
    last = (a + n) / (a + (2 * n + 1)) * (gap + 1 + n * (1 + y))
    return rest, vanishing, n + n * vanishing * inverse + last, x


def _within_reach(variance: Number, gap: Number) -> Bool[Array, ""]:
    """The levels needed are 9 ∛variance at the centre, and (18 / z)² at z deviations from it."""
    return (variance < 5e4) | (jnp.abs(gap) > jnp.sqrt(variance))


def _log_gamma_rise(x: Number, step: Number) -> Number:
    """log Γ(x + step) − log Γ(x), with no error that fails to shrink with the step."""
    shift = 12 if is_double(x) else 4
    z = x + shift
    u, v = 1 / (z + step), 1 / z
    # Horner's rule for the remainder at v, and for its divided difference between u and v.
    value = slope = jnp.zeros_like(z)
    for coefficient in reversed(_STIRLING):
        slope, value = slope * u * u + value * (u + v), value * v * v + coefficient
    remainder = -step * u * v * (slope * u + value)
    skipped = jnp.log1p(step / (x + jnp.arange(shift, dtype=x.dtype))).sum()
    return (z - 0.5) * jnp.log1p(step * v) + step * (jnp.log(z + step) - 1) + remainder - skipped


def _mend_small_shape(
    tail: Number, near: Array, a: Number, x: Number, bx: Number, leading: Callable[[], Number]
) -> Number:
    """Replace a lower tail by its power series in x, each part of whose logarithm is O(a)."""
    small = near & (a < _SMALL_SHAPE)

    def add_term(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        n = jnp.asarray(index, a.dtype)
        term = state[0] * (x - bx / n)
        return term, state[1] + term / (a + n)

    def by_series() -> Number:
        # On the near side of the centre, x < 0.6 and bx < 1.5.
        one = jnp.ones_like(a)
        _, total = lax.fori_loop(1, 65 if is_double(a) else 29, add_term, (one, 0 * one), unroll=4)
        return jnp.where(small, leading() - _log_gamma_rise(one, a) + jnp.log1p(a * total), tail)

    return lax.cond(anywhere(small), by_series, lambda: tail)


def _log_poisson(k: Number, rate: Number, log_rate: Number) -> Number:
    """`log_poisson`, where the rate or its ratio to k may be out of the dtype's range."""
    size, reach = lax.stop_gradient(jnp.maximum(k, 1)), jnp.finfo(k.dtype).eps ** 2
    low, high = rate < size * reach, rate * reach > size
    held = jnp.where(low, size * reach, jnp.where(high, size / reach, rate))
    beyond = jnp.where(low | high, k * (log_rate - jnp.log(held)) - (rate - held), 0)
    return log_poisson(k, held) + beyond


def _gamma_tails(a: Number, x: Number, log_x: Number) -> Tails:
    lower, gap = x < a + 1, x - a

    def level(n: Array) -> _Level:
        zero, one = jnp.zeros_like(x), jnp.ones_like(x)
        legendre = n, a - n, gap + (2 * n + 1), one  # for the upper tail
        return jax.tree.map(
            partial(jnp.where, lower), _beta_level(n, a, zero, one, x, -gap), legendre
        )

    first = jnp.where(lower, a / (a + 1) * (1 - gap), gap + 1)
    fraction = _fraction(first, level, _within_reach(a, gap))
    tail = _log_poisson(a, x, log_x) + (jnp.log(a) - jnp.log(fraction))
    tail = _mend_small_shape(tail, lower, a, jnp.zeros_like(x), x, lambda: a * log_x)
    return with_complement(jnp.where(x == jnp.inf, -jnp.inf, tail), lower)


def _beta_tails(a: Number, b: Number, x: Number, y: Number, log_x: Number, log_y: Number) -> Tails:
    total = a + b
    # This is symmetric, so it comes before the swap, where shared shapes are still one number.
    binomial = (
        _log_poisson(a, total * x, jnp.log(total) + log_x)
        + _log_poisson(b, total * y, jnp.log(total) + log_y)
        - log_poisson(total, total)
    )
    reduced, lower = a * (b / total), (b + 1) * x < (a + 1) * y
    a, b, x, y, log_x = (
        jnp.where(lower, *pair) for pair in ((a, b), (b, a), (x, y), (y, x), (log_x, log_y))
    )
    gap = a * y - b * x
    fraction = _fraction(
        a / (a + 1) * (gap + 1),
        lambda n: _beta_level(n, a, x, y, b * x, gap),
        _within_reach(reduced, gap),
    )
    tail = binomial + (jnp.log(reduced) - jnp.log(fraction))
    tail = _mend_small_shape(
        tail, jnp.asarray(True), a, x, b * x, lambda: a * log_x + _log_gamma_rise(b, a)
    )
    return with_complement(tail, lower)


def _across_centre(
    tails: Callable[[Number], Tails],
    log_density: Callable[[Array], Array],
    offset: Number,
    sd: Number,
    reached: Bool[Array, ""],
) -> Tails:
    """Where the fraction is too long, go on from a point that it reaches by a short integral.

    The two functions take a shift of the argument, which lies `offset` above the mean.
    """
    shift = lax.stop_gradient(jnp.where(reached, 0, -offset - 1.5 * sd))
    lower, upper = tails(shift)

    def bridged() -> Tails:
        nodes, weights = (jnp.asarray(a, sd.dtype) for a in np.polynomial.legendre.leggauss(12))
        between = -shift / 2 * (weights * jnp.exp(log_density(shift * (1 + nodes) / 2))).sum()
        p = jnp.exp(lower) + between
        return jnp.where(reached, lower, jnp.log(p)), jnp.where(reached, upper, jnp.log1p(-p))

    return lax.cond(anywhere(~reached), bridged, lambda: (lower, upper))


def _any_gamma_tails(a: Number, x: Number, log_x: Number) -> Tails:
    return _across_centre(
        lambda shift: _gamma_tails(a, x + shift, log_x),
        lambda shift: log_poisson(a - 1, x + shift),
        x - a,
        jnp.sqrt(a),
        _within_reach(a, x - a),
    )


def _any_beta_tails(a: Number, b: Number, x: Number, y: Number, *logs: Number) -> Tails:
    total, gap = a + b, b * x - a * y
    reduced = a * (b / total)
    return _across_centre(
        lambda shift: _beta_tails(a, b, x + shift, y - shift, *logs),
        lambda shift: log_binomial(a - 1, b - 1, x + shift, y - shift) + jnp.log(total - 1),
        gap / total,
        jnp.sqrt(reduced) / total,
        _within_reach(reduced, gap),
    )


def _alike(*numbers: ArrayLike) -> list[Array]:
    dtype = jnp.result_type(*numbers, float)
    return [jnp.asarray(number, dtype) for number in numbers]


@jax.jit
def log_gamma_tails(a: ArrayLike, x: ArrayLike, log_x: ArrayLike) -> Tails:
    """log P(a, x) and log Q(a, x)."""
    numbers = _alike(a, x, log_x)
    return through_loops(lambda: _any_gamma_tails(*numbers))


@jax.jit
def log_beta_tails(
    a: ArrayLike, b: ArrayLike, x: ArrayLike, y: ArrayLike, log_x: ArrayLike, log_y: ArrayLike
) -> Tails:
    """log Iₓ(a, b) and log(1 − Iₓ(a, b)), where y is 1 − x."""
    numbers = _alike(a, b, x, y, log_x, log_y)
    return through_loops(lambda: _any_beta_tails(*numbers))
