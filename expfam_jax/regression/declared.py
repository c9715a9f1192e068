"""The model of a family that states its mean and variance in a `MeanForm`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from expfam_jax.core.form import MeanForm
from expfam_jax.regression.models import ByRow, Scalar, Weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Declared(Scalar):
    @property
    def form(self) -> MeanForm:
        form = self.family.definition.regression
        assert isinstance(form, MeanForm)
        return form

    @property
    def canonical(self) -> bool:
        return self.link == self.form.canonical

    @property
    def bounds(self) -> tuple[Any, Any]:
        return self.form.low, self.form.high

    @property
    def separable(self) -> bool:
        support = self.family.support
        open_at_zero = self.form.low == 0 and not getattr(support, "closed", True)
        return super().separable and not (
            open_at_zero and self.link in ("log", self.form.canonical)
        )

    def read(self, y: Array, trials: Array | None, whole: Array) -> tuple[ByRow, Any, Array]:
        """Each row's statistic, how many trials it is the mean of, and whether it can occur."""
        definition, counted = self.family.definition, y.round() == y
        if self.form.trials is not None:
            if trials is None and not isinstance(self.form.trials, int):
                trials = jnp.full_like(y, self.form.trials)
            if trials is not None:
                counted &= trials.round() == trials
                y = jnp.where(trials == y, y != 0, y / trials)
        if definition.support is not None and definition.support.discrete:
            possible = (y >= self.form.low) & (y <= self.form.high) & (counted | ~whole)
        else:
            possible = jax.vmap(definition.contains)(y)
        return y[None], trials, possible

    def loss(self, z: ByRow, t: ByRow) -> ByRow:
        return (self.form.loss or self.form.half_deviance)(t, self.forms(z))

    def half_deviance(self, z: ByRow, t: ByRow) -> Float[Array, " n"]:
        return self.form.half_deviance(t, self.forms(z))[0]

    def deviation(self, z: ByRow) -> ByRow:
        return self.form.deviation(self.forms(z))

    def saturated(self, y: Array, t: ByRow, dispersion: Array) -> Float[Array, " n"]:
        return self.form.saturated(t[0], jnp.broadcast_to(dispersion, t[0].shape))

    def draw(self, key: PRNGKeyArray, z: ByRow, y: Array, dispersion: Array) -> Array:
        """New responses, shaped like y."""
        if self.form.sampler is None:
            raise TypeError(f"To draw responses, the MeanForm of {self.family!r} needs a sampler.")
        return self.form.sampler(key, self.mean(z)[0], dispersion)

    def _scoring(self, z: ByRow, mean: ByRow, t: ByRow) -> tuple[ByRow, Weights]:
        if not self.canonical:
            return super()._scoring(z, mean, t)
        _, slope, curvature = self.expand(z, t)
        return -slope, curvature
