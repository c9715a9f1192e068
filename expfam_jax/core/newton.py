"""The one Newton iteration: minimise a batch of convex functions and say how each run ended.

This is the loop and its memory. `steps` judges each point and each move, and says how lengths
are measured.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from expfam_jax.core import steps
from expfam_jax.core.probes import passes_probes
from expfam_jax.core.steps import Expansion, Iterate
from expfam_jax.numerics.linalg import Matrix, Vector, columns, diagonal, entrywise, every, inverse

_PATIENCE = 30  # trials in a row without progress, enough to shrink a step by 4³⁰
_STREAK = 4  # moves with fading curvature that show a runaway, once it has ended in rounding
_HASTY_STREAK = 12  # such moves, after which a hasty search gives up
_STRAGGLERS = 1 / 6  # the share of a block that it gives up on sooner
_LONG_RUN = 200  # a run that was cut off sooner may only have had far to go
_CRAMPED = 0.1  # a step this short that leaves the domain has met a wall
MARGIN = 0.5  # of the tolerance, for a rounding that is only estimated
_POLISH = 0.01  # the share of a tolerance to go on to, by default and where a bend has cut it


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


class _State(NamedTuple):
    current: Iterate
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
    shifting: Bool[Array, " fits"]  # no whole step has left the variances alone since they changed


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
    wary: bool = dataclasses.field(default=False, metadata={"static": True})


def _begin(rules: _Rules, start: Vector, active: Bool[Array, " fits"]) -> _State:
    zero, count = jnp.zeros_like(rules.tolerance), jnp.zeros(rules.tolerance.shape, jnp.int32)
    spent, none = count + rules.spent, entrywise(jnp.zeros_like, rules.suspects)
    zeros, far = entrywise(jnp.zeros_like, start), zero + jnp.inf
    blank = Expansion(zero, zeros, columns(lambda unit: unit, start), zero)
    blank = blank._replace(gradient_size=zeros if rules.gradient_size is None else None)
    origin = Iterate(start, blank, zeros, far, zero, zeros)
    counts = count, count, count, count
    return _State(origin, active, zero + 0.5, rules.tolerance, far, spent, *counts, none, zero > 0)


def _propose(state: _State) -> tuple[Float[Array, " fits"], Vector]:
    """The share of the step to try next, and where that leads."""
    share = jnp.minimum(state.radius / state.current.decrement, 1)
    return share, steps.along(state.current.point, state.current.step, share)


def _trial(rules: _Rules, objective: Callable[[Vector], Expansion], state: _State) -> _State:
    old, first, (share, point) = state.current, state.n_iter == rules.spent, _propose(state)
    new = steps.examine(point, objective(point), rules.free, rules.gradient_size)
    if rules.ceiling is not None:
        new = new._replace(
            decrement=jnp.where(new.at.value > rules.ceiling, jnp.inf, new.decrement)
        )
    accept, ratio = steps.judge(old, new, share, rules.free, rules.convex, rules.poles)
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
    polish = jnp.where(target < rules.tolerance, jnp.minimum(rules.polish, _POLISH), rules.polish)
    polished = (decrement <= jnp.maximum(polish * target, noise)) | ~progress
    drowned = (noise > target) & (decrement <= 30 * noise)
    vanishing = (state.vanishing + vanishes) * (vanishes | ~moved)
    if rules.convex:  # leave a runaway while its Hessian still has digits to say where it goes
        clear = 1e4 if noise.dtype.itemsize == 8 else 200
        # Outcomes that die out at different rates can make it singular short of the tolerance.
        singular = jnp.isinf(new.decrement) & jnp.isfinite(new.at.value)
        near_bound = (decrement <= clear * noise) & ((decrement <= 4 * rules.tolerance) | singular)
        drowned |= (vanishing > _STREAK) & near_bound
    shifting = state.shifting
    if rules.wary:
        telling = state.active & ~first
        steady = steps.is_steady(old, new)
        shifting = jnp.where(telling & (share == 1), ~steady, shifting | moved & ~steady)
    stop = ((decrement <= target) & polished & ~shifting) | drowned | jnp.isinf(decrement)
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
        vanishing=vanishing,
        blocked=blocked,
        shifting=shifting,
    )


def _conclude(
    rules: _Rules, probed: Callable[[Vector], Expansion] | None, state: _State
) -> Outcome:
    last, cut_off = state.current, state.n_iter >= rules.max_iter
    inverted = inverse(last.at.hessian, rules.free)
    known = last, inverted, rules.free, rules.gradient_size, state.tolerance
    resolved = last.noise <= state.tolerance
    if probed:
        resolved = (last.noise <= MARGIN * state.tolerance) & passes_probes(probed, *known)
    resolved = lax.optimization_barrier(resolved)
    converged = resolved & (last.decrement <= state.tolerance) & ~state.shifting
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
    polish: ArrayLike = _POLISH,
    hasty: bool = False,
    wary: bool = False,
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
    leaves runaways unfinished, so that they do not hold up the block. A `wary` one goes on until
    the variances settle, for a faint coordinate can be far from its end under a tiny decrement.

    The rest serves `walls.minimize`: `n_iter` trials are spent already, and a start whose value is
    above `ceiling` counts as outside the domain.
    """
    objective = jax.jit(objective)  # so that the probe does not trace it again
    polish = polish if tolerance.dtype.itemsize == 8 else 0.0
    numbers = gradient_size, free, tolerance, max_iter, polish, n_iter, suspects, ceiling
    rules = _Rules(*numbers, convex, poles, hasty, wary)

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
