"""The one Newton iteration: minimise a batch of convex functions and say how each run ended.

Lengths are measured in the Hessian's own norm, in which the Newton decrement λ is the distance to
the minimum in standard deviations of one observation. So no test depends on units. Vectors and
matrices are those of `linalg`, with the batch on the last axis.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from expfam_jax.numerics.linalg import (
    Matrix,
    Vector,
    columns,
    diagonal,
    dot,
    entrywise,
    every,
    inverse,
    times,
)

_PATIENCE = 30  # trials in a row without progress, enough to shrink a step by 4³⁰
_STREAK = 4  # moves with fading curvature that show a runaway, once it has ended in rounding
_HASTY_STREAK = 12  # such moves, after which a hasty search gives up
_STRAGGLERS = 1 / 6  # the share of a block that it gives up on sooner
_LONG_RUN = 200  # a run that was cut off sooner may only have had far to go
_CRAMPED = 0.1  # a step this short that leaves the domain has met a wall
_PROBE = 4.0  # the length of the closing probe, in tolerances
_LONGEST_PROBE = 0.05  # over a longer one, a skewed family's gradient is not linear


class Expansion(NamedTuple):
    """A function to second order at a point."""

    value: Float[Array, " fits"]
    gradient: Vector
    hessian: Matrix
    value_size: Float[Array, " fits"]  # of the terms that were added to make the value
    gradient_size: Vector = None  # likewise, where that changes from point to point


class Outcome(NamedTuple):
    point: Vector
    value: Float[Array, " fits"]
    gradient: Vector
    step: Vector  # the last Newton step: where a runaway is heading
    hessian: Matrix
    variance: Vector  # the diagonal of its inverse
    decrement: Float[Array, " fits"]  # infinite if the start was outside the domain
    noise: Float[Array, " fits"]  # the part of the decrement that rounding can explain
    n_iter: Int[Array, " fits"]
    converged: Bool[Array, " fits"]
    undecided: Bool[Array, " fits"]  # it ended short of the minimum, and rounding is not to blame
    stalled: Bool[Array, " fits"]  # its decrement is far above the rounding that a formula can know
    runaway: Bool[Array, " fits"]  # the function flattens out, step after step
    bounded: Bool[Array, " fits"]  # and its value has a limit
    blocked: Vector  # the suspects that a very short step took across 0 and out of the domain

    @classmethod
    def blank(cls, point: Vector, like: Float[Array, " fits"]) -> "Outcome":
        no, zero = jnp.zeros(like.shape, bool), jnp.zeros_like(like)
        none = entrywise(lambda entry: jnp.zeros(entry.shape, bool), point)
        vectors = point, point, columns(lambda unit: unit, point), point
        count = zero.astype(jnp.int32)
        return cls(point, zero, *vectors, zero, zero, count, no, no, no, no, no, none)


class _Iterate(NamedTuple):
    point: Vector
    at: Expansion
    step: Vector
    decrement: Float[Array, " fits"]  # infinite outside the domain
    noise: Float[Array, " fits"]  # the part of the decrement that rounding can explain


class _State(NamedTuple):
    current: _Iterate
    active: Bool[Array, " fits"]
    radius: Float[Array, " fits"]
    tolerance: Float[Array, " fits"]
    least_decrement: Float[Array, " fits"]
    n_iter: Int[Array, " fits"]
    idle: Int[Array, " fits"]  # trials in a row without progress
    fading: Int[Array, " fits"]  # moves in a row over which the curvature faded
    longest_fading: Int[Array, " fits"]
    vanishing: Int[Array, " fits"]  # moves in a row over which a small decrement faded with it
    blocked: Vector


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Rules:
    """What stays the same throughout a search. `minimize` explains each."""

    gradient_size: Vector | None
    free: Vector
    tolerance: Float[Array, " fits"]
    max_iter: Int[ArrayLike, ""]
    polish: ArrayLike
    spent: Int[ArrayLike, " #fits"] = 0
    suspects: Vector | None = None
    ceiling: Float[Array, " fits"] | None = None
    convex: bool = dataclasses.field(default=False, metadata={"static": True})
    poles: bool = dataclasses.field(default=False, metadata={"static": True})
    hasty: bool = dataclasses.field(default=False, metadata={"static": True})


def _along(point: Vector, step: Vector, share: ArrayLike) -> Vector:
    return entrywise(lambda p, s: p + share * s, point, step)


def _rounding(point: Vector, at: Expansion, gradient_size: Vector) -> Vector:
    """The rounding to expect in each entry of the gradient."""
    return entrywise(
        lambda size, felt, curvature: (
            jnp.finfo(size.dtype).eps * (size + felt + jnp.sqrt(jnp.abs(curvature)))
        ),
        at.gradient_size if gradient_size is None else gradient_size,
        times(*entrywise(jnp.abs, (at.hessian, point))),
        diagonal(at.hessian),
    )


def _iterate(point: Vector, at: Expansion, free: Vector, gradient_size: Vector) -> _Iterate:
    inverted = inverse(at.hessian, free)
    step = entrywise(jnp.negative, times(inverted, at.gradient))
    decrement = jnp.sqrt(jnp.abs(dot(step, at.gradient)))
    rounding = _rounding(point, at, gradient_size)
    noise = jnp.sqrt(dot(entrywise(jnp.multiply, rounding, diagonal(inverted)), rounding))
    inside = jnp.isfinite(at.value + noise + decrement)
    return _Iterate(point, at, step, jnp.where(inside, decrement, jnp.inf), noise)


def _judge(
    old: _Iterate,
    new: _Iterate,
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


def _probe(
    objective: Callable[[Vector], Expansion],
    last: _Iterate,
    inverted: Matrix,
    free: Vector,
    rounding: Vector,
    length: Float[Array, " fits"],
) -> Bool[Array, " fits"]:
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
    there = objective(_along(last.point, move, 1))
    expected = entrywise(lambda here, far: (here + far) / 2, wanted, times(there.hessian, move))
    missed = _along(_along(there.gradient, last.at.gradient, -1), expected, -1)
    # In float32 a Hessian that changes much over the move is more likely noisy than skewed.
    bend = 0.5 if length.dtype.itemsize == 8 else 0.15
    follows = entrywise(
        lambda m, w, e: (jnp.abs(m) <= 0.25 * jnp.abs(w)) & (jnp.abs(e - w) <= bend * jnp.abs(w)),
        missed,
        wanted,
        expected,
    )

    def is_solved(residual: Array, rounding: Array, curvature: Array) -> Array:
        scale = jnp.sqrt(jnp.abs(curvature))
        allowed = 16 * (rounding + last.noise * scale)
        sharp = (allowed <= 4 * jnp.finfo(scale.dtype).eps ** 0.5 * scale) | (curvature == 0)
        return sharp & (jnp.abs(residual) <= allowed)

    residual = _along(last.at.gradient, times(last.at.hessian, last.step), 1)
    solved = entrywise(is_solved, residual, rounding, diagonal(last.at.hessian))
    return every(entrywise(jnp.where, free, follows, solved))


def _begin(rules: _Rules, start: Vector, active: Bool[Array, " fits"]) -> _State:
    zero, count = jnp.zeros_like(rules.tolerance), jnp.zeros(rules.tolerance.shape, jnp.int32)
    spent, none = count + rules.spent, entrywise(jnp.zeros_like, rules.suspects)
    zeros, far = entrywise(jnp.zeros_like, start), zero + jnp.inf
    blank = Expansion(zero, zeros, columns(lambda unit: unit, start), zero)
    blank = blank._replace(gradient_size=zeros if rules.gradient_size is None else None)
    origin = _Iterate(start, blank, zeros, far, zero)
    counts = count, count, count, count
    return _State(origin, active, zero + 0.5, rules.tolerance, far, spent, *counts, none)


def _propose(state: _State) -> tuple[Float[Array, " fits"], Vector]:
    """The share of the step to try next, and where that leads."""
    share = jnp.minimum(state.radius / state.current.decrement, 1)
    return share, _along(state.current.point, state.current.step, share)


def _trial(rules: _Rules, objective: Callable[[Vector], Expansion], state: _State) -> _State:
    old, first, (share, point) = state.current, state.n_iter == rules.spent, _propose(state)
    new = _iterate(point, objective(point), rules.free, rules.gradient_size)
    if rules.ceiling is not None:
        new = new._replace(
            decrement=jnp.where(new.at.value > rules.ceiling, jnp.inf, new.decrement)
        )
    accept, ratio = _judge(old, new, share, rules.free, rules.convex, rules.poles)
    moved = accept & ~first & state.active
    length = share * old.decrement
    fades = moved & (ratio < 0.7) & (new.decrement < len(point) ** 0.5 + 1)
    moved, fades = lax.optimization_barrier((moved, fades))
    # The tolerance stays well inside the last move over which the curvature changed. On the
    # way to infinity the decrement vanishes too, and so it never catches up.
    bends = fades | moved & (ratio > 1.5)
    target = jnp.where(bends, jnp.minimum(rules.tolerance, 0.02 * length), state.tolerance)
    current = entrywise(lambda a, b: jnp.where(moved | first, a, b), new, old)
    decrement, noise = current.decrement, current.noise

    shrink = decrement / old.decrement
    vanishes = fades & (old.decrement < 0.15) & (shrink > 0.4) & (shrink < 0.85)
    fading = (state.fading + fades) * (fades | ~moved)
    # A curvature that rose says what share of the way to a pole was covered: aim for 0.8.
    growth = jnp.where(moved, 0.8 / jnp.maximum(1 - lax.rsqrt(ratio), 0.2), 0.25)
    progress = (decrement < 0.9 * state.least_decrement) | moved & (length * decrement > 1e-4)
    idle, n_iter = jnp.where(progress, 0, state.idle + 1), state.n_iter + state.active
    polished = (decrement <= jnp.maximum(rules.polish * target, noise)) | ~progress
    drowned = (noise > target) & (decrement <= 30 * noise)
    stop = ((decrement <= target) & polished) | drowned | jnp.isinf(decrement)
    stop |= rules.hasty & (fading >= _HASTY_STREAK)
    blocked = None
    if rules.suspects is not None:
        cramped = state.active & ~first & ~jnp.isfinite(new.at.value) & (length < _CRAMPED)
        ends = rules.suspects, old.point, point, state.blocked
        blocked = entrywise(lambda s, a, b, was: was | s & cramped & (a != 0) & (b / a <= 0), *ends)
        stop |= ~every(entrywise(jnp.logical_not, blocked))
    return _State(
        current=current,
        active=state.active & ~stop & (idle <= _PATIENCE) & (n_iter < rules.max_iter),
        radius=jnp.where(first, state.radius, length * growth),
        tolerance=target,
        least_decrement=jnp.minimum(state.least_decrement, decrement),
        n_iter=n_iter,
        idle=idle,
        fading=fading,
        longest_fading=jnp.maximum(state.longest_fading, fading),
        vanishing=(state.vanishing + vanishes) * (vanishes | ~moved),
        blocked=blocked,
    )


def _conclude(
    rules: _Rules, probed: Callable[[Vector], Expansion] | None, state: _State
) -> Outcome:
    last, cut_off = state.current, state.n_iter >= rules.max_iter
    inverted = inverse(last.at.hessian, rules.free)
    rounding = _rounding(last.point, last.at, rules.gradient_size)
    length = jnp.minimum(_PROBE * state.tolerance, _LONGEST_PROBE)
    # Skew would pass for rounding, so where rounding leaves room the probe is shorter.
    length = jnp.clip(1e3 * last.noise, length / 16, length)
    resolved = _probe(probed, last, inverted, rules.free, rounding, length) if probed else True
    resolved = lax.optimization_barrier(resolved & (last.noise <= state.tolerance))
    converged = resolved & (last.decrement <= state.tolerance)
    # The probe has vouched for the quadratic model, so its last step needs no evaluation.
    finish = converged & (last.decrement <= rules.polish * state.tolerance)
    return Outcome(
        point=entrywise(lambda p, s: jnp.where(finish, p + s, p), last.point, last.step),
        value=last.at.value - jnp.where(finish, last.decrement**2 / 2, 0),
        gradient=last.at.gradient,
        step=last.step,
        hessian=last.at.hessian,
        variance=diagonal(inverted),
        decrement=last.decrement,
        noise=last.noise,
        n_iter=state.n_iter,
        converged=converged,
        undecided=~converged & resolved & (cut_off | (last.decrement > 1)),
        stalled=last.decrement > jnp.maximum(state.tolerance, 1e6 * last.noise),
        runaway=~converged
        & (state.longest_fading >= _STREAK)
        & (~cut_off | (state.n_iter >= _LONG_RUN)),
        bounded=state.vanishing > _STREAK,
        blocked=state.blocked,
    )


def minimize(
    objective: Callable[[Vector], Expansion],
    start: Vector,
    *,
    gradient_size: Vector | None,
    free: Vector,
    active: Bool[Array, " fits"],
    tolerance: Float[Array, " fits"],
    max_iter: Int[ArrayLike, ""],
    convex: bool = True,
    poles: bool = False,
    probe: bool = True,
    polish: ArrayLike = 0.01,
    hasty: bool = False,
    suspects: Vector | None = None,
    n_iter: Int[ArrayLike, " #fits"] = 0,
    ceiling: Float[Array, " fits"] | None = None,
) -> Outcome:
    """Minimise over the `free` coordinates of each `active` fit, to a decrement of `tolerance`.

    `gradient_size` is the size of the terms that cancel in the gradient at the minimum. One flat
    loop evaluates the objective once per trial point, the start included, so that it is compiled
    once and no fit waits for another's line search.

    A function that is not `convex` must give a positive definite matrix in the Hessian's place.
    If it may have `poles`, no coordinate's slope or curvature may leap, as for a convex one.
    Without the closing `probe`, the caller must vouch for the answer. Where rounding allows, a run
    goes on to the share `polish` of its tolerance; in float32, to the rounding. A `hasty` search
    leaves runaways unfinished, so that they do not hold up the block.

    The rest serves `walls.minimize`: `n_iter` trials are spent already, and a start whose value is
    above `ceiling` counts as outside the domain.
    """
    objective = jax.jit(objective)  # so that the probe does not trace it again
    polish = polish if tolerance.dtype.itemsize == 8 else 0.0
    numbers = gradient_size, free, tolerance, max_iter, polish, n_iter, suspects, ceiling
    rules = _Rules(*numbers, convex, poles, hasty)

    def goes_on(state: _State) -> Bool[Array, ""]:
        if not hasty:
            return state.active.any()
        promising = state.active & (state.fading < _STREAK - 1)
        return promising.any() | (state.active.sum() > _STRAGGLERS * len(active))

    state = _begin(rules, start, active)
    state = lax.while_loop(goes_on, lambda state: _trial(rules, objective, state), state)
    return _conclude(rules, objective if probe else None, state)


@jax.jit
def _told(rules: _Rules, state: _State, at: Expansion) -> tuple[_State, Vector, Outcome]:
    """Given the expansion at the last proposal: the next one, and the outcome of stopping here."""
    state = _trial(rules, lambda _: at, state)
    return state, _propose(state)[1], _conclude(rules, None, state)


def minimize_from_host(
    objective: Callable[[np.ndarray], tuple[Expansion, Any]],
    start: Float[np.ndarray, "d 1"],
    *,
    free: Bool[np.ndarray, "d 1"],
    tolerance: float,
    max_iter: int,
    polish: float,
) -> tuple[Outcome, Any]:
    """`minimize` for one function that cannot be traced, and need not be convex. It has no probe.

    The work is in float64. Whatever else `objective` gave at the last accepted point is returned.
    """
    numbers: Any = free, np.full(1, tolerance, float), np.int32(max_iter), float(polish)
    rules = _Rules(None, *numbers)
    with jax.enable_x64(True):
        state = jax.device_get(jax.jit(_begin)(rules, start, np.ones(1, bool)))
    point, kept = start, None
    while state.active.all():
        at, extra = objective(point)
        with jax.enable_x64(True):
            state, point, outcome = jax.device_get(_told(rules, state, at))
        if np.array_equal(state.current.at.gradient, at.gradient, equal_nan=True):
            kept = extra
    return outcome, kept
