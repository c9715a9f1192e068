"""The likelihood region of a block of fits: where the log-likelihood is within z² / 2 of its top.

All is in each fit's own frame. For a full family the region is convex.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from expfam_jax.core import curves
from expfam_jax.core.definition import (
    Defined,
    Definition,
    Framed,
    Layout,
    each,
    expand,
    inner,
    to_vectors,
)
from expfam_jax.core.newton import Expansion
from expfam_jax.core.status import Status
from expfam_jax.mle.uncertainty import Fitted
from expfam_jax.numerics import linalg
from expfam_jax.numerics.crossings import crossings
from expfam_jax.numerics.linalg import Matrix, Vector, entrywise

PerFit = Float[Array, " fits"]
Mask = Bool[Array, " fits"]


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
        self.exists = (fit.status <= Status.NO_MLE) & jnp.isfinite(fit.log_likelihood)
        self.target = fit.target
        if self.target is None:
            self.target = each(lambda d, eta: jax.grad(d.A)(eta), self.family, fit.local)
        self._loss = jax.jit(self._expand)  # to be traced once
        self.top = self._loss(self.centre)

    def _expand(self, point: Vector) -> Expansion:
        value, *slopes = expand(self.family, self.layout, point, curves.objective, self.target)
        size = each(_size, self.family, self.layout.from_vectors(point), self.target)
        return Expansion(value, *slopes, jnp.abs(value) + 2 * size)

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
        if not self.definition.curve:
            # Beyond a pole a formula for A can be finite again, but it is not convex on the way.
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

        def excess(distance: PerFit, going: Mask, inside: PyTree) -> tuple[PerFit, PyTree]:
            root = self.root(self.rise(along(self.centre, direction, distance)).value)
            met = jnp.abs(root - z) <= self.tolerance
            taken = going & (met | (root < z))
            inside = entrywise(lambda a, b: jnp.where(taken, a, b), (distance, root), inside)
            return jnp.where(met, 0, jnp.where(jnp.isnan(root), jnp.inf, root / z - 1)), inside

        zero = jnp.zeros_like(z)
        found, (distance, root) = crossings(
            excess, going, jnp.ones_like(going), zero + 4 * self.eps, (zero, zero)
        )
        return jnp.where(jnp.isfinite(found), distance, found), root
