"""The one Newton iteration: minimise a batch of convex functions and say how each run ended.

Lengths are measured in the Hessian's own norm, in which the Newton decrement λ is the distance to
the minimum in standard deviations of one observation. So no test depends on units. Every array
has the batch on its last axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from expfam_jax.numerics.linalg import diagonal, dot, inverse, times, total

_PATIENCE = 30  # trials in a row without progress, enough to shrink a step by 4³⁰
_STREAK = 4  # moves with fading curvature that show a runaway, once it has ended in rounding
_LONG_STREAK = 40  # the same, for a run that was cut off
_PROBE = 4.0  # the length of the closing probe, in tolerances


class Expansion(NamedTuple):
    """A function to second order at a point, with the sizes of the terms that were rounded."""

    value: Float[Array, " fits"]
    gradient: Float[Array, "d fits"]
    hessian: Float[Array, "d d fits"]
    value_size: Float[Array, " fits"]
    gradient_size: Float[Array, "d fits"]


class Outcome(NamedTuple):
    point: Float[Array, "d fits"]
    value: Float[Array, " fits"]
    step: Float[Array, "d fits"]  # the last Newton step: where a runaway is heading
    scale: Float[Array, "d fits"]  # the square root of the Hessian's diagonal
    spread: Float[Array, "d fits"]  # the same of its inverse
    decrement: Float[Array, " fits"]  # infinite if the start was outside the domain
    n_iter: Int[Array, " fits"]
    converged: Bool[Array, " fits"]
    undecided: Bool[Array, " fits"]  # it ended short of the minimum, and rounding is not to blame
    runaway: Bool[Array, " fits"]  # the function flattens out, step after step
    bounded: Bool[Array, " fits"]  # and its value has a limit


class _Iterate(NamedTuple):
    point: Float[Array, "d fits"]
    at: Expansion
    inverse: Float[Array, "d d fits"]
    step: Float[Array, "d fits"]
    decrement: Float[Array, " fits"]
    noise: Float[Array, " fits"]  # the part of the decrement that rounding can explain


class _State(NamedTuple):
    current: _Iterate
    radius: Float[Array, " fits"]
    tolerance: Float[Array, " fits"]
    least_decrement: Float[Array, " fits"]
    idle: Int[Array, " fits"]
    fading: Int[Array, " fits"]  # moves in a row over which the curvature faded
    longest_fading: Int[Array, " fits"]
    vanishing: Int[Array, " fits"]  # moves in a row over which a small decrement faded with it
    n_iter: Int[Array, " fits"]
    active: Bool[Array, " fits"]


def _rounding(point: Float[Array, "d fits"], at: Expansion) -> Float[Array, "d fits"]:
    """The rounding to expect in each entry of the gradient."""
    size = at.gradient_size + times(jnp.abs(at.hessian), jnp.abs(point))
    return jnp.finfo(point.dtype).eps * (size + jnp.sqrt(jnp.abs(diagonal(at.hessian))))


def _iterate(point: Array, at: Expansion, free: Bool[Array, "d fits"]) -> _Iterate:
    """The Newton step from a point. The decrement is not finite outside the domain."""
    inverted = inverse(at.hessian, free)
    step = -times(inverted, at.gradient)
    decrement = jnp.sqrt(jnp.abs(dot(step, at.gradient)))
    rounding = _rounding(point, at)
    noise = jnp.sqrt(dot(rounding * diagonal(inverted), rounding))
    inside = jnp.isfinite(at.value + noise)
    return _Iterate(point, at, inverted, step, jnp.where(inside, decrement, jnp.inf), noise)


def _judge(old: _Iterate, new: _Iterate) -> tuple[Bool[Array, " fits"], Float[Array, " fits"]]:
    """Whether to accept a move, and the ratio of the curvatures at its two ends.

    Outside its domain a function such as the stock `gammaln` is finite and convex again. A move
    across the pole shows itself in slopes that are too close for the curvature at its ends.
    """
    move = new.point - old.point
    slope0, slope1 = dot(old.at.gradient, move), dot(new.at.gradient, move)
    curve0, curve1 = (dot(times(end.at.hessian, move), move) for end in (old, new))
    ratio = curve1 / curve0
    connected = slope1 - slope0 >= 0.6 * curve0 * jnp.sqrt(ratio)
    # Near the minimum the values differ by less than their rounding, but the slopes still tell.
    quadratic = (ratio > 0.5) & (ratio < 2) & (slope1 < -0.5 * slope0)
    rise = new.at.value - old.at.value
    slack = 16 * jnp.finfo(move.dtype).eps * (old.at.value_size + new.at.value_size)
    descends = (rise <= 1e-4 * slope0 + slack) & (slope1 < -8 * slope0)
    above_tangents = (rise >= slope0 - slack) & (rise <= slope1 + slack)
    accept = connected & (quadratic | (descends & above_tangents))
    return accept & jnp.isfinite(new.decrement), ratio


def _probe(
    objective: Callable[[Array], Expansion], last: _Iterate, free: Array, length: Array
) -> Bool[Array, " fits"]:
    """Whether the gradient follows the Hessian over a short move in every coordinate.

    This measures what no formula can know of a user's function: rounding inside it that drowns
    the move, or a Hessian that is wrong. A coordinate that is not free must already be solved.
    """
    wanted = jnp.where(free, length * lax.rsqrt(len(free) * diagonal(last.inverse)), 0)
    # With these signs the move runs along the flattest direction, where rounding does most harm.
    wanted = jnp.where(last.inverse[0] < 0, -wanted, wanted)
    moved = objective(last.point + times(last.inverse, wanted)).gradient
    missed = jnp.abs(moved - last.at.gradient - wanted) / (0.25 * jnp.abs(wanted))
    residual = last.at.gradient + times(last.at.hessian, last.step)
    allowed = 16 * _rounding(last.point, last.at) + length * jnp.sqrt(diagonal(last.at.hessian))
    passed = jnp.where(free, missed <= 1, jnp.abs(residual) <= allowed)
    return total((~passed).astype(length.dtype)) == 0


def minimize(
    objective: Callable[[Float[Array, "d fits"]], Expansion],
    start: Float[Array, "d fits"],
    *,
    free: Bool[Array, "d fits"],
    active: Bool[Array, " fits"],
    tolerance: Float[Array, " fits"],
    max_iter: Int[ArrayLike, ""],
) -> Outcome:
    """Minimise over the `free` coordinates of each `active` fit, to a decrement of `tolerance`.

    One flat loop evaluates the objective once per trial point, the start included, so that it is
    compiled once and no fit waits for another's line search.
    """
    # Where rounding allows, go on to this share of the tolerance; in float32, to the rounding.
    polish = 0.01 if start.dtype.itemsize == 8 else 0.0

    def trial(state: _State) -> _State:
        old, first = state.current, state.n_iter == 0
        length = jnp.minimum(state.radius, old.decrement)
        point = old.point + old.step * (length / old.decrement)
        new = _iterate(point, objective(point), free)
        accept, ratio = _judge(old, new)
        moved = accept & ~first & state.active
        take = moved | first
        current = jax.tree.map(lambda a, b: jnp.where(take, a, b), new, old)
        decrement, noise = current.decrement, current.noise

        # A curvature that rose says what share of the way to a pole was covered: aim for 0.8.
        growth = 0.8 / jnp.maximum(1 - lax.rsqrt(ratio), 0.2)
        radius = jnp.where(first, state.radius, length * jnp.where(moved, growth, 0.25))
        # On the way to infinity the decrement vanishes too, so while the curvature fades the
        # tolerance stays ahead of it.
        fades = moved & (ratio < 0.7) & (decrement < len(start) ** 0.5 + 1)
        target = jnp.where(fades, jnp.minimum(tolerance, 0.02 * old.decrement), state.tolerance)
        fading = (state.fading + fades) * (fades | ~moved)
        longest = jnp.maximum(state.longest_fading, fading)
        shrink = decrement / old.decrement
        vanishes = fades & (old.decrement < 0.15) & (shrink > 0.4) & (shrink < 0.95)
        vanishing = (state.vanishing + vanishes) * (vanishes | ~moved)
        progress = (decrement < 0.9 * state.least_decrement) | (moved & (decrement > 0.25))
        idle = jnp.where(progress, 0, state.idle + 1)
        n_iter = state.n_iter + state.active
        polished = (decrement <= jnp.maximum(polish * target, noise)) | ~progress
        done = (decrement <= target) & polished
        drowned = (noise > target) & (decrement <= 30 * noise)
        stop = done | drowned | (idle > _PATIENCE) | (n_iter >= max_iter)
        still_active = state.active & ~stop & jnp.isfinite(decrement)
        least = jnp.minimum(state.least_decrement, decrement)
        return _State(
            current, radius, target, least, idle, fading, longest, vanishing, n_iter, still_active
        )

    zeros, counts = jnp.zeros_like(tolerance), jnp.zeros(tolerance.shape, jnp.int32)
    vector, matrix = jnp.zeros_like(start), jnp.zeros((len(start), *start.shape), start.dtype)
    blank = Expansion(zeros, vector, matrix, zeros, vector)
    origin = _Iterate(start, blank, matrix, vector, zeros + jnp.inf, zeros)
    state = _State(origin, zeros + 0.5, tolerance, zeros + jnp.inf, *[counts] * 5, active)  # type: ignore[call-arg, arg-type]
    state = lax.while_loop(lambda state: state.active.any(), trial, state)

    last = state.current
    resolved = (last.noise <= state.tolerance) & _probe(
        objective, last, free, _PROBE * state.tolerance
    )
    converged = resolved & (last.decrement <= state.tolerance)
    cut_off = state.n_iter >= max_iter
    # The probe has vouched for the quadratic model, so its last step needs no evaluation.
    finish = converged & (last.decrement <= polish * state.tolerance)
    streak = jnp.where(cut_off, state.longest_fading >= _LONG_STREAK, state.longest_fading >= _STREAK)
    return Outcome(
        point=jnp.where(finish, last.point + last.step, last.point),
        value=last.at.value - jnp.where(finish, last.decrement**2 / 2, 0),
        step=last.step,
        scale=jnp.sqrt(diagonal(last.at.hessian)),
        spread=jnp.sqrt(diagonal(last.inverse)),
        decrement=last.decrement,
        n_iter=state.n_iter,
        converged=converged,
        undecided=~converged & resolved & (cut_off | (last.decrement > 1)),
        runaway=~converged & streak,
        bounded=state.vanishing >= _STREAK,
    )
