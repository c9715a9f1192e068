"""Newton's method for a family whose mean stays finite at the edge of its domain.

On [0, ∞), a normal's η₂ cannot pass 0, where it becomes an exponential. A plain iteration jams
against such a wall, even if the minimum lies inside. So a coordinate that meets a wall at 0 is
held while the others are solved. Its own slope then says whether to let it go or to move it
closer, and a minimum that stays on the wall is no estimate.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core.newton import Outcome
from expfam_jax.numerics import linalg
from expfam_jax.numerics.linalg import Vector, entrywise

_MAX_ROUNDS = 48
_RISE = 1e-3  # in the objective: what a move towards a wall may overshoot by
_CLOSER = 2.0**-6


class _Round(NamedTuple):
    number: Int[Array, ""]
    active: Bool[Array, " fits"]
    move: Vector  # from the outcome's point to the next start
    share: Float[Array, " fits"]
    held: Vector
    suspects: Vector  # the coordinates that may still have a wall
    on_wall: Bool[Array, " fits"]
    outcome: Outcome


def _some(truths: Vector) -> Bool[Array, " fits"]:
    return ~linalg.every(entrywise(jnp.logical_not, truths))


def _ends_at_zero(value: Callable[[Vector], Array], point: Vector) -> Vector:
    """For each coordinate, whether the function is undefined just across its zero."""
    listed, stacked = isinstance(point, list), linalg.stack(point)

    def across(k: Array) -> Array:
        moved = stacked.at[k].multiply(-(_CLOSER**3))
        return ~jnp.isfinite(value(list(moved) if listed else moved))

    found = lax.map(across, jnp.arange(len(point)))
    return list(found) if listed else found


def minimize(
    run: Callable[..., Outcome],
    value: Callable[[Vector], Float[Array, " fits"]],
    start: Vector,
    free: Vector,
    active: Bool[Array, " fits"],
    tolerance: Float[Array, " fits"],
) -> tuple[Outcome, Bool[Array, " fits"]]:
    """The outcome, and whether its minimum is on a wall. `run` is `newton.minimize`.

    Those coordinates of such a minimum that `Outcome.blocked` marks have the limit 0.
    """
    none = entrywise(jnp.zeros_like, free)

    def but(mask: Vector, without: Vector) -> Vector:
        return entrywise(lambda a, b: a & ~b, mask, without)

    def again(state: _Round) -> _Round:
        held, before = state.held, state.outcome
        found = run(
            entrywise(lambda p, move: p + state.share * move, before.point, state.move),
            free=but(free, held),
            suspects=but(state.suspects, held),
            active=state.active,
            n_iter=before.n_iter,
            ceiling=jnp.where(state.number == 0, jnp.inf, before.value + _RISE),
        )
        point, hit = found.point, found.blocked
        blocked, holding = _some(hit), _some(held)
        walls = lax.cond(blocked.any(), lambda: _ends_at_zero(value, point), lambda: none)
        solved = holding & ~blocked & (found.decrement <= tolerance)
        inward = entrywise(
            lambda h, p, slope: solved & h & (p * slope < 0), held, point, found.gradient
        )
        pressed = solved & ~_some(inward)

        def towards_wall(held: Array, point: Array, slope: Array, curvature: Array) -> Array:
            effect = jnp.abs(point) * jnp.maximum(jnp.abs(slope), jnp.sqrt(curvature))
            felt = effect > jnp.maximum(1e-5 * tolerance, jnp.finfo(point.dtype).eps)
            return jnp.where(pressed & held & felt, (_CLOSER - 1) * point, 0)

        move = entrywise(towards_wall, held, point, found.gradient, linalg.diagonal(found.hessian))
        on_wall = pressed & ~_some(entrywise(lambda entry: entry != 0, move))
        # The free coordinates move too, so that they stay solved.
        follow = linalg.times(
            linalg.inverse(found.hessian, but(free, held)), linalg.times(found.hessian, move)
        )
        found = found._replace(
            converged=found.converged & ~holding,
            undecided=found.undecided | blocked | holding,
            blocked=held,
        )
        after = _Round(
            number=state.number,
            active=blocked | solved & ~on_wall,
            move=entrywise(lambda own, other: jnp.where(pressed, own - other, 0), move, follow),
            share=jnp.ones_like(state.share),
            held=entrywise(lambda h, b, w: h | b & w, but(held, inward), hit, walls),
            suspects=but(state.suspects, but(hit, walls)),
            on_wall=on_wall,
            outcome=found,
        )
        # A move towards a wall can climb, or leave the domain elsewhere. Then it is shortened.
        keep = state.active & (jnp.isfinite(found.decrement) | (state.number == 0))
        # In the end the wall is taken to be none, and the plain iteration goes on.
        futile = state.share < 0.1
        retry = state._replace(
            share=jnp.where(futile, 0, state.share / 2),
            active=state.active & (state.share > 0),
            held=entrywise(lambda h: h & ~futile, held),
            suspects=entrywise(lambda s, h: s & ~(h & futile), state.suspects, held),
        )
        chosen = entrywise(lambda a, b: jnp.where(keep, a, b), after[1:], retry[1:])
        return _Round(state.number + 1, *chosen)

    still, whole = entrywise(jnp.zeros_like, start), jnp.ones_like(tolerance)
    blank = Outcome.blank(start, tolerance)
    state = _Round(jnp.int32(0), active, still, whole, none, free, active & False, blank)
    state = lax.while_loop(lambda s: s.active.any() & (s.number < _MAX_ROUNDS), again, state)
    return state.outcome, state.on_wall
