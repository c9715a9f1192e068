"""Measuring the rounding inside a function, where the Newton iteration has stopped."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from expfam_jax.core.steps import Expansion, Iterate, along, gradient_rounding
from expfam_jax.numerics.linalg import Matrix, Vector, diagonal, dot, entrywise, every, times

_LENGTH = 4.0  # of a probe, in tolerances
_LONGEST = 0.05  # over a longer one, a skewed family's gradient is not linear
_STRAIGHT = 5e-5  # over one this short, any family's is
_HIDDEN = 32  # how many times the rounding that a formula can know may hide inside a function
_CLOSE = 0.01  # a probe that is off by more than this share has met rounding, or skew
# Of the length, for each probe in turn. They differ so that not all move by one unit of rounding.
_SHARES = (1, -0.75, 1.38, -0.87)


class _Probed(NamedTuple):
    follows: Bool[Array, " fits"]
    closely: Bool[Array, " fits"]
    bend: Float[Array, " fits"]  # half the relative change of the curvature along the move


def _probe(
    objective: Callable[[Vector], Expansion],
    last: Iterate,
    inverted: Matrix,
    free: Vector,
    rounding: Vector,
    length: Float[Array, " fits"],
) -> _Probed:
    """Whether the gradient follows the Hessian over a short move in every coordinate.

    This measures what no formula can know of a user's function: rounding inside it that drowns
    the move, or a Hessian that is wrong. A coordinate that is not free must already be solved,
    and sharply enough to show that it is redundant and not merely ill-conditioned.
    """

    def change(free: Array, variance: Array, covariance: Array) -> Array:
        # With these signs the move runs along the flattest direction, where rounding harms most.
        size = jnp.where(free, length * lax.rsqrt(len(inverted) * variance), 0)
        return jnp.where(covariance < 0, -size, size)

    wanted = entrywise(change, free, diagonal(inverted), inverted[0])
    move = times(inverted, wanted)
    there = objective(along(last.point, move, 1))
    expected = entrywise(lambda here, far: (here + far) / 2, wanted, times(there.hessian, move))
    missed = along(along(there.gradient, last.at.gradient, -1), expected, -1)
    # In float32 a Hessian that changes much over the move is more likely noisy than skewed.
    miss, bend = (0.1, 0.5) if length.dtype.itemsize == 8 else (0.25, 0.15)
    follows = entrywise(
        lambda m, w, e: (jnp.abs(m) <= miss * jnp.abs(w)) & (jnp.abs(e - w) <= bend * jnp.abs(w)),
        missed,
        wanted,
        expected,
    )

    def is_solved(residual: Array, rounding: Array, curvature: Array) -> Array:
        scale = jnp.sqrt(jnp.abs(curvature))
        allowed = 16 * (rounding + last.noise * scale)
        sharp = (allowed <= 4 * jnp.finfo(scale.dtype).eps ** 0.5 * scale) | (curvature == 0)
        return sharp & (jnp.abs(residual) <= allowed)

    residual = along(last.at.gradient, times(last.at.hessian, last.step), 1)
    solved = entrywise(is_solved, residual, rounding, diagonal(last.at.hessian))
    close = entrywise(
        lambda f, m, w: ~f | (jnp.abs(m) <= _CLOSE * jnp.abs(w)), free, missed, wanted
    )
    return _Probed(
        every(entrywise(jnp.where, free, follows, solved)),
        every(close),
        dot(move, expected) / dot(move, wanted) - 1,
    )


def passes_probes(
    objective: Callable[[Vector], Expansion],
    last: Iterate,
    inverted: Matrix,
    free: Vector,
    gradient_size: Vector | None,
    tolerance: Float[Array, " fits"],
) -> Bool[Array, " fits"]:
    """One probe can pass by luck, so a fit whose rounding may be near its tolerance gets more."""
    rounding = gradient_rounding(last.point, last.at, gradient_size)
    length = jnp.minimum(_LENGTH * tolerance, _LONGEST)
    # Skew would pass for rounding, so where rounding leaves room the probe is shorter.
    length = jnp.clip(jnp.maximum(1e3 * last.noise, _STRAIGHT), length / 16, length)
    shares = jnp.asarray(_SHARES, length.dtype)
    doubtful = (_HIDDEN * last.noise > tolerance) & (last.noise <= tolerance)
    slight = _CLOSE if length.dtype.itemsize == 8 else 3 * _CLOSE

    def again(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, passed, doubtful, first_bend = state
        share, first = shares[count], count == 0
        follows, closely, bend = _probe(objective, last, inverted, free, rounding, share * length)
        # Skew bends in proportion to the move. Any other bend would show in the errors.
        first_bend = jnp.where(first, bend, first_bend)
        follows &= ~(jnp.abs(bend - share * first_bend) > slight + 6 * first_bend**2)
        doubtful |= first & (~closely | (jnp.abs(bend) > slight))
        return count + 1, passed & (follows | ~first & ~doubtful), doubtful, first_bend

    def goes_on(state: tuple[Array, ...]) -> Bool[Array, ""]:
        count, passed, doubtful, _ = state
        return (count == 0) | (count < len(shares)) & (passed & doubtful).any()

    state: Any = jnp.int32(0), jnp.ones_like(doubtful), doubtful, jnp.zeros_like(length)
    return lax.while_loop(goes_on, again, state)[1]
