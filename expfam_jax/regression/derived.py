"""The model of a family that is known by A alone."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from expfam_jax.core.broadcasting import layout_of
from expfam_jax.core.calculus import sample
from expfam_jax.core.definition import ravel
from expfam_jax.core.inversion import closed_fit
from expfam_jax.numerics.slopes import with_slope
from expfam_jax.regression.models import ByRow, Centre, Scalar, Weights
from expfam_jax.regression.reach import Reach


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Derived(Scalar):
    """The link acts on the mean of T."""

    natural: Reach | None = None  # of ∇A
    event: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def canonical(self) -> bool:
        return self.link is None

    @property
    def bounds(self) -> tuple[Any, Any]:
        assert self.natural is not None
        return self.natural.values.min(), self.natural.values.max()

    def _partition(self, eta: Array) -> Array:
        layout, definition = layout_of(self.family, self.event), self.family.definition
        return jnp.vectorize(lambda one: definition.A(layout.unravel(one[None])))(eta)

    def _gradient(self, eta: Array) -> Array:
        value, mean = with_slope(self._partition, eta)
        return jnp.where(jnp.isfinite(value), mean, jnp.nan)

    def _variance(self, eta: Array) -> Array:
        return with_slope(self._gradient, eta)[1]

    def _unnamed(self, z: ByRow) -> ByRow:
        return self._gradient(z) if self.canonical else super()._unnamed(z)

    def explored(self, dtype: np.dtype) -> Scalar:
        natural = Reach.of(self._gradient, dtype)
        if self.canonical:
            return dataclasses.replace(self, reach=natural, natural=natural)
        return Scalar.explored(dataclasses.replace(self, natural=natural), dtype)

    def _invert(self, mean: Array) -> Array:
        assert self.natural is not None
        (low, high), near = self.bounds, 16 * jnp.finfo(mean.dtype).eps
        inner = jnp.clip(mean, low + near * jnp.abs(low), high - near * jnp.abs(high))
        return self.natural.invert(self._gradient, inner)[0]

    def _eta(self, z: ByRow) -> ByRow:
        if self.canonical:
            return self._inside(z)
        mean, definition = self.mean(z), self.family.definition
        if definition.closed_form and not definition.centring:
            layout = layout_of(self.family, self.event)
            return jnp.vectorize(
                lambda t: ravel(closed_fit(definition, layout.unravel(t[None]))[1])[0]
            )(mean)
        eta = self._invert(mean)
        for _ in range(2):  # steps of no length, which bring the derivatives of the inverse
            gap = mean - self._gradient(eta)
            eta += (gap - jax.lax.stop_gradient(gap)) / self._variance(eta)
        return eta

    def read(self, y: Array, trials: None, whole: Array) -> tuple[ByRow, None, Array]:
        definition = self.family.definition
        t = jax.vmap(lambda y: ravel(definition.T(y))[0])(y)
        possible = jax.vmap(definition.contains)(y) & jnp.isfinite(jax.vmap(definition.log_h)(y))
        if definition.support is None:  # the range of the mean is then all that can be known
            assert self.natural is not None
            limits = jnp.where(self.natural.endless, self.natural.values, jnp.nan)
            scale = jnp.abs(limits) + jnp.abs(self.natural.height)
            low, high = limits + 16 * jnp.finfo(t.dtype).eps * scale * jnp.array([-1, 1])
            possible &= ~((t < low) | (t > high))
        return t[None], None, possible

    def loss(self, z: ByRow, t: ByRow) -> ByRow:
        eta = self._eta(z)
        return self._partition(eta) - t * eta

    def deviation(self, z: ByRow) -> ByRow:
        return jnp.sqrt(jnp.maximum(self._variance(self._eta(z)), 0))

    # These two spare the compiler a copy of A each.
    def at_centre(self, centre: Centre) -> tuple[ByRow, Weights]:
        if centre.slope is None or not self.canonical:
            return super().at_centre(centre)
        return jnp.sqrt(jnp.maximum(centre.slope, 0)), jnp.maximum(centre.slope, 0)[None]

    def range_check(self, z: ByRow, t: ByRow) -> ByRow:
        return 0 * (self._inside(z) if self.canonical else self.mean(z))

    def half_deviance(self, z: ByRow, t: ByRow) -> Float[Array, " n"]:
        eta, best = self._eta(z), self._invert(t)
        direct = self._partition(eta) - self._partition(best) - t * (eta - best)
        # Where ∇²A hardly changes on the way, Simpson's rule avoids the cancellation.
        first, middle = self._variance(best), self._variance((eta + best) / 2)
        short = jnp.abs(middle / first - 1) < jnp.finfo(t.dtype).eps ** 0.25
        simpson = (eta - best) ** 2 * (first / 6 + middle / 3)
        return jnp.where(jnp.isinf(z), 0, jnp.where(short, simpson, jnp.maximum(direct, 0)))[0]

    def draw(self, key: PRNGKeyArray, z: ByRow, y: Array, dispersion: Array) -> Array:
        layout, definition = layout_of(self.family, self.event), self.family.definition
        return jax.vmap(lambda key, eta: sample(definition, (), key, layout.unravel(eta)))(
            jax.random.split(key, len(y)), self._eta(z).T
        )

    def saturated(self, y: Array, t: ByRow, dispersion: Array) -> Float[Array, " n"]:
        best = self._invert(t[0])
        return t[0] * best - self._partition(best) + jax.vmap(self.family.definition.log_h)(y)
