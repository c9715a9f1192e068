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

_MAX_ROUNDS = 32
_CLOSER = 2.0**-6


class _Round(NamedTuple):
    number: Int[Array, ""]
    active: Bool[Array, " fits"]
    start: Vector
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
            state.start,
            free=but(free, held),
            suspects=but(state.suspects, held),
            active=state.active,
            n_iter=before.n_iter,
        )
        blocked, holding = _some(found.blocked), _some(held)
        walls = lax.cond(blocked.any(), lambda: _ends_at_zero(value, found.point), lambda: none)
        solved = holding & ~blocked & (found.decrement <= tolerance)
        inward = entrywise(
            lambda h, p, g: solved & h & (p * g < 0), held, found.point, found.gradient
        )
        releasing = _some(inward)

        def is_felt(held: Array, point: Array, slope: Array, curvature: Array) -> Array:
            effect = jnp.abs(point) * jnp.maximum(jnp.abs(slope), jnp.sqrt(curvature))
            return held & (effect > jnp.maximum(1e-5 * tolerance, jnp.finfo(point.dtype).eps))

        closer = entrywise(is_felt, held, found.point, found.gradient, found.curvature)
        closer = entrywise(lambda felt: felt & solved & ~releasing, closer)
        on_wall = solved & ~releasing & ~_some(closer)
        found = found._replace(
            converged=found.converged & ~holding,
            undecided=found.undecided | blocked | holding & jnp.isfinite(found.decrement),
        )
        # A move towards the wall can leave the domain elsewhere; the round before then stands.
        keep = state.active & (jnp.isfinite(found.decrement) | (state.number == 0))
        return _Round(
            state.number + 1,
            state.active & (blocked | solved & ~on_wall),
            entrywise(lambda p, c: jnp.where(c, _CLOSER * p, p), found.point, closer),
            entrywise(lambda h, b, w: h | b & w, but(held, inward), found.blocked, walls),
            but(but(state.suspects, inward), but(found.blocked, walls)),
            jnp.where(state.active, on_wall, state.on_wall),
            entrywise(lambda a, b: jnp.where(keep, a, b), found._replace(blocked=held), before),
        )

    blank = Outcome.blank(start, tolerance)
    state = _Round(jnp.int32(0), active, start, none, free, active & False, blank)
    state = lax.while_loop(lambda s: s.active.any() & (s.number < _MAX_ROUNDS), again, state)
    return state.outcome, state.on_wall
