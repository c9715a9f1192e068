"""The likelihood region of a block of fits: where the log-likelihood is within z² / 2 of its top.

All is in each fit's own frame. For a full family the region is convex.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from expfam_jax.core import curves
from expfam_jax.core.definition import (
    Defined,
    Definition,
    Framed,
    Layout,
    each_fit,
    expand,
    inner,
    to_vectors,
)
from expfam_jax.core.newton import Expansion
from expfam_jax.core.status import has_supremum
from expfam_jax.mle.uncertainty import Fitted
from expfam_jax.numerics import linalg
from expfam_jax.numerics.crossings import crossings
from expfam_jax.numerics.linalg import Matrix, Vector, entrywise

PerFit = Float[Array, " fits"]
Mask = Bool[Array, " fits"]

_LEAP = 4  # a curvature that grows by more in one stride may have crossed a pole
_STRIDE = 0.7  # standard deviations of one row: near a pole, that is less than the way to it
_LEAST_STRIDE = 2**-10


class _Place(NamedTuple):
    """A point on a ray, inside the region."""

    distance: PerFit
    root: PerFit
    curvatures: Vector


def _size(definition: Definition, point: PyTree, target: PyTree) -> Float[Array, ""]:
    return inner(*jax.tree.map(jnp.abs, (definition.eta(point), target)))


def along(point: Vector, direction: Vector, distance: PerFit) -> Vector:
    return entrywise(lambda p, d: p + distance * d, point, direction)


class Region:
    """The negative log-likelihood of a block of fits, as a rise from its least value."""

    def __init__(self, family: Defined, fit: Fitted) -> None:
        self.fit, self.family = fit, Framed(family, fit.frame)
        self.definition, self.layout = family.definition, Layout.of(fit.local, batch_ndim=1)
        self.centre, self.free = to_vectors(fit.local), to_vectors(fit.free)
        self.eps = jnp.finfo(fit.mass.dtype).eps
        self.tolerance = max(1e-8, 2e3 * float(self.eps))  # in standard errors
        self.exists = has_supremum(fit)
        # Beyond a pole a user's formula for A can be finite again, though not convex on the way.
        vouched = self.definition.minimal or self.definition.closed_form or self.definition.summed
        self.may_have_poles = not (vouched or self.definition.curve)
        self.target = fit.target
        if self.target is None:
            self.target = each_fit(lambda d, eta: jax.grad(d.A)(eta), self.family, fit.local)
        self._loss = jax.jit(self._expand)  # to be traced once
        self.top = self._loss(self.centre)

    def _expand(self, point: Vector) -> Expansion:
        value, slope, bend = expand(self.family, self.layout, point, curves.objective, self.target)
        size = each_fit(_size, self.family, self.layout.from_vectors(point), self.target)
        return Expansion(value, slope, bend, jnp.abs(value) + 2 * size)

    def rise(self, point: Vector) -> Expansion:
        """For one row. It is NaN outside the domain."""
        top, here = self.top, self._loss(point)
        move = entrywise(jnp.subtract, point, self.centre)
        slopes = [linalg.dot(at.gradient, move) for at in (top, here)]
        bends = [linalg.dot(linalg.times(at.hessian, move), move) for at in (top, here)]
        direct, size = here.value - top.value, here.value_size + top.value_size
        # Over the short moves of a long sample, values cancel and derivatives do not.
        hermite = (slopes[0] + slopes[1]) / 2 + (bends[0] - bends[1]) / 12
        value = jnp.clip(hermite, direct - 2 * self.eps * size, direct + 2 * self.eps * size)
        if self.may_have_poles:
            slack = self.eps**0.5 * size
            value = jnp.where((value >= -slack) & (value <= slopes[1] + slack), value, jnp.nan)
        return here._replace(value=value, value_size=size)

    def information(self, point: Vector, rise: Expansion) -> Matrix:
        if self.definition.curve:
            return curves.information(self.family.family, self.layout, point)
        return rise.hessian

    def root(self, rise: PerFit) -> PerFit:
        """The square root of the likelihood-ratio statistic."""
        return jnp.sqrt(2 * self.fit.mass * jnp.maximum(rise, 0))

    def edge(self, direction: Vector, z: PerFit, going: Mask) -> tuple[PerFit, PerFit]:
        """How far a ray from the fit goes until the region or the domain ends, and the root there.

        The distance is +inf if neither does.
        """

        def is_gentle(free: Mask, before: PerFit, after: PerFit) -> Mask:
            return ~free | (after > 0) & (after < _LEAP * before)

        def excess(distance: PerFit, going: Mask, inside: _Place) -> tuple[PerFit, _Place]:
            whole = distance - inside.distance
            least = _LEAST_STRIDE * whole

            def safe(place: _Place, stride: PerFit) -> PerFit:
                if not self.may_have_poles:
                    return stride
                square = linalg.dot(entrywise(jnp.square, direction), place.curvatures)
                return jnp.fmax(jnp.fmin(stride, _STRIDE * jax.lax.rsqrt(square)), least)

            def walk(state: tuple[Mask, PerFit, PerFit, _Place]) -> tuple[Any, ...]:
                walking, stride, root, inside = state
                there = inside.distance + stride
                there = jnp.where((there > inside.distance) & (there < distance), there, distance)
                rise = self.rise(along(self.centre, direction, there))
                root = jnp.where(walking, self.root(rise.value), root)
                place = _Place(there, root, linalg.diagonal(rise.hessian))
                taken, again = walking & (root <= z + self.tolerance), jnp.zeros_like(walking)
                if self.may_have_poles:  # then a stride is halved until no curvature leaps
                    ends = self.free, inside.curvatures, place.curvatures
                    again = taken & ~linalg.every(entrywise(is_gentle, *ends)) & (stride > least)
                    taken &= ~again
                inside = entrywise(lambda a, b: jnp.where(taken, a, b), place, inside)
                stride = jnp.where(again, stride / 2, safe(inside, 2 * stride))
                return again | taken & (there < distance), stride, root, inside

            *_, root, inside = jax.lax.while_loop(
                lambda state: state[0].any(), walk, (going, safe(inside, whole), z, inside)
            )
            value = jnp.where(jnp.isnan(root), jnp.inf, root / z - 1)
            return jnp.where(jnp.abs(root - z) <= self.tolerance, 0, value), inside

        zero = jnp.zeros_like(z)
        first = _Place(zero, zero, linalg.diagonal(self.top.hessian))
        found, last = crossings(excess, going, jnp.ones_like(going), zero + 4 * self.eps, first)
        return jnp.where(jnp.isfinite(found), last.distance, found), last.root
