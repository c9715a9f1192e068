"""Extrapolating EM from its last few steps.

The gradient of Q is that of the log-likelihood, and an EM step is about that gradient over the
complete information. So past steps show the observed information along them. The proposal is
Newton's step within their span, and EM's own outside it. Only directions of positive curvature are
kept, so it is never drawn to a saddle; where there is none, EM's step is lengthened instead.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from expfam_jax.numerics import triangular
from expfam_jax.numerics.linalg import add_along

_Vector = Float[Array, " size"]

_DEPTH = 6
_NEW_PART = 0.01  # of an older move, that must lie outside the span of the later ones


class Slope(NamedTuple):
    """The log-likelihood at a point, to first order."""

    point: _Vector
    gradient: _Vector
    step: _Vector  # EM's


class Memory(NamedTuple):
    changes: Slope  # between points, the latest first
    reach: Float[Array, ""]  # the longest extrapolation that is trusted, in EM steps
    gap: Float[Array, ""]  # the least 1 − rate that has been seen of late

    @classmethod
    def blank(cls, like: _Vector, depth: int = _DEPTH) -> "Memory":
        zeros, one = (
            jnp.zeros((min(depth, len(like)), len(like)), like.dtype),
            jnp.ones((), like.dtype),
        )
        return cls(Slope(zeros, zeros, zeros), 4 * one, one)

    def after(self, old: Slope, new: Slope) -> "Memory":
        move, fall, slowing = (
            new.point - old.point,
            old.gradient - new.gradient,
            old.step - new.step,
        )
        changes = (
            jnp.concatenate([latest[None], past[:-1]])
            for latest, past in zip((move, fall, slowing), self.changes, strict=True)
        )
        gap = dot(slowing, fall) / dot(move, fall)
        gap = jnp.minimum(2 * self.gap, jnp.where(gap > 0, jnp.minimum(gap, 1), 1))
        return self._replace(changes=Slope(*changes), gap=gap)


def dot(u: Float[Array, "... size"], v: Float[Array, "... size"]) -> Float[Array, "..."]:
    return add_along(u * v, -1)


def extrapolate(memory: Memory, here: Slope) -> tuple[_Vector, Float[Array, ""]]:
    """What to add to EM's step, and its length in such steps."""
    moves, falls, slowings = memory.changes
    products = dot(moves[:, None], falls)
    curvature = (products + products.T) / 2
    noise = _NEW_PART * jnp.sqrt(jnp.abs(jnp.diagonal(curvature)))
    found = triangular.reduce(curvature, jnp.ones(len(moves), bool), noise)
    shares = dot(found.root, dot(found.root.T, dot(moves, here.gradient)))
    extra = add_along(shares[:, None] * (moves - slowings), 0)
    # With the complete information unknown, lengths come from the gain that the step promises.
    length = dot(extra, here.gradient) / dot(here.step, here.gradient)
    usable = found.kept[0] & jnp.isfinite(length)
    extra = jnp.where(usable, extra, (moves[0] != 0).any() * memory.reach * here.step)
    length = jnp.where(usable, jnp.abs(length), memory.reach)
    return extra * jnp.minimum(1, memory.reach / length), jnp.minimum(length, memory.reach)
