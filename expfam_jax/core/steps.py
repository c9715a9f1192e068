"""What one point, or one step, says of a function: the tests that `newton` is built from.

Lengths are measured in the Hessian's own norm, in which the Newton decrement λ is the distance to
the minimum in standard deviations of one observation. So no test depends on units. Vectors and
matrices are those of `linalg`, with the batch on the last axis.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from expfam_jax.numerics.linalg import (
    Matrix,
    Vector,
    diagonal,
    dot,
    entrywise,
    every,
    inverse,
    times,
)


class Expansion(NamedTuple):
    """A function to second order at a point."""

    value: Float[Array, " fits"]
    gradient: Vector
    hessian: Matrix
    value_size: Float[Array, " fits"]  # of the terms that were added to make the value
    gradient_size: Vector = None  # likewise, where that changes from point to point


class Iterate(NamedTuple):
    point: Vector
    at: Expansion
    step: Vector
    decrement: Float[Array, " fits"]  # infinite outside the domain
    noise: Float[Array, " fits"]  # the part of the decrement that rounding can explain
    variance: Vector  # the diagonal of the Hessian's inverse


def along(point: Vector, step: Vector, share: ArrayLike) -> Vector:
    return entrywise(lambda p, s: p + share * s, point, step)


def gradient_rounding(point: Vector, at: Expansion, gradient_size: Vector) -> Vector:
    """The rounding to expect in each entry of the gradient."""
    return entrywise(
        lambda size, felt, curvature: (
            jnp.finfo(size.dtype).eps * (size + felt + jnp.sqrt(jnp.abs(curvature)))
        ),
        at.gradient_size if gradient_size is None else gradient_size,
        times(*entrywise(jnp.abs, (at.hessian, point))),
        diagonal(at.hessian),
    )


def examine(point: Vector, at: Expansion, free: Vector, gradient_size: Vector) -> Iterate:
    inverted = inverse(at.hessian, free)
    step = entrywise(jnp.negative, times(inverted, at.gradient))
    decrement = jnp.sqrt(jnp.abs(dot(step, at.gradient)))
    rounding = gradient_rounding(point, at, gradient_size)
    variance = diagonal(inverted)
    noise = jnp.sqrt(dot(entrywise(jnp.multiply, rounding, variance), rounding))
    inside = jnp.isfinite(at.value + noise + decrement)
    return Iterate(point, at, step, jnp.where(inside, decrement, jnp.inf), noise, variance)


def is_steady(old: Iterate, new: Iterate) -> Bool[Array, " fits"]:
    """Whether a step left every variance about as it was."""
    return every(entrywise(lambda a, b: jnp.abs(b - a) <= 0.1 * a, old.variance, new.variance))


def judge(
    old: Iterate,
    new: Iterate,
    share: Float[Array, " fits"],
    free: Vector,
    convex: bool,
    poles: bool,
) -> tuple[Bool[Array, " fits"], Float[Array, " fits"]]:
    """Whether to accept a `share` of the old step, and the ratio of the curvatures at its ends.

    Outside its domain a function such as the stock `gammaln` is finite and convex again. A move
    across the pole shows itself in slopes that are too close for the curvature at its ends. Where
    other coordinates mask that, it shows in one coordinate's slope or curvature, which leaps.
    """
    # Slopes are per unit of the step, on which the old slope is −λ² and the old curvature λ².
    unit = old.decrement**2
    slope = dot(new.at.gradient, old.step)
    ratio = dot(times(new.at.hessian, old.step), old.step) / unit
    connected = slope + unit >= 0.6 * share * unit * jnp.sqrt(ratio)

    def is_gentle(free: Array, slope0: Array, slope1: Array, curve0: Array, curve1: Array) -> Array:
        reach = (8 * share * old.decrement + 0.03) ** 2 * curve0
        return ~free | (curve1 < 40 * curve0) & ((slope1 - slope0) ** 2 < reach)

    ends = old.at.gradient, new.at.gradient, diagonal(old.at.hessian), diagonal(new.at.hessian)
    gentle = every(entrywise(is_gentle, free, *ends))
    connected &= gentle
    eps, rise = jnp.finfo(unit.dtype).eps, new.at.value - old.at.value
    slack = 16 * eps * (1 + old.at.value_size + new.at.value_size)
    below_a_tangent = jnp.maximum(-share * unit - rise, rise - share * slope)
    if not convex:
        connected, below_a_tangent = gentle | (not poles), jnp.minimum(rise, below_a_tangent)
    descends = (
        (rise <= slack - 1e-4 * share * unit) & (slope < 8 * unit) & (below_a_tangent <= slack)
    )
    # Near the minimum, rounding inside the function can drown the change in its value. The slopes
    # still tell, so there the values need only be roughly right.
    nearby = entrywise(
        lambda a, b: 4 * jnp.abs(b - a) < jnp.maximum(jnp.abs(a), 1), old.point, new.point
    )
    quadratic = (ratio > 0.5) & (ratio < 2) & (slope < 0.5 * unit) & every(nearby)
    accept = connected & (descends | quadratic & (below_a_tangent <= slack + 64 * eps**0.5))
    return accept & jnp.isfinite(new.decrement), ratio
