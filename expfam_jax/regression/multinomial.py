"""The multinomial logit: a predictor for each class but the first, which is the baseline.

It has the methods of `models.Scalar`. The statistic t holds the shares of all k classes.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from expfam_jax.core.family import Family
from expfam_jax.core.form import Categories, weigh
from expfam_jax.numerics.special.poisson import half_deviance, log_poisson
from expfam_jax.regression.models import ByRow, Centre, Limit, Weights

_ByClass = Float[Array, "k n"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Multinomial:
    family: Family

    canonical = separable = True
    walled = overreaches = False

    @property
    def predictors(self) -> int:
        form = self.family.definition.regression
        assert isinstance(form, Categories)
        return form.k - 1

    def explored(self, dtype: np.dtype) -> "Multinomial":
        return self

    def read(self, y: Array, trials: None, whole: Array) -> tuple[_ByClass, Any, Array]:
        possible = jax.vmap(self.family.definition.contains)(y)
        if y.ndim == 1:
            classes = jnp.arange(self.predictors + 1)[:, None]
            return (y == classes).astype(y.dtype), None, possible
        total = y.sum(1)
        return y.T / jnp.where(total > 0, total, 1), total, possible | ~whole & (y >= 0).all(1)

    def at_limit(self, z: ByRow, limit: Limit) -> _ByClass:
        """The logits of all k classes, which the other methods take."""
        logits = jnp.concatenate([jnp.zeros_like(z[:1]), z])
        return logits if limit is None else jnp.where(limit == 0, logits, -jnp.inf)

    def mean(self, logits: _ByClass) -> _ByClass:
        return jax.nn.softmax(logits, axis=0)

    def _complement(self, p: _ByClass) -> _ByClass:
        """1 − p, which for the likeliest class is a sum that does not cancel."""
        return jnp.where(p > 0.75, jnp.where(p > 0.75, 0, p).sum(0), 1 - p)

    def information(self, logits: _ByClass) -> Weights:
        p = self.mean(logits)
        same = np.eye(self.predictors, dtype=bool)[..., None]
        return p[1:, None] * jnp.where(same, self._complement(p)[1:], -p[1:])

    def expand(self, logits: _ByClass, t: _ByClass) -> tuple[Float[Array, " n"], ByRow, Weights]:
        p = self.mean(logits)
        slope = jnp.where(p > 0.75, (1 - t) - self._complement(p), p - t)
        loss = -weigh(t, jax.nn.log_softmax(logits, axis=0)).sum(0)
        return loss, slope[1:], self.information(logits)

    def firth_curvature(self, logits: _ByClass) -> Weights:
        return self.information(logits) * (1 + 1 / self.predictors) / 2

    def pearson(self, logits: _ByClass, t: _ByClass) -> _ByClass:
        p = self.mean(logits)
        return (t - p) / jnp.sqrt(jnp.where(t == p, 1, p))

    def half_deviance(self, logits: _ByClass, t: _ByClass) -> Float[Array, " n"]:
        p = self.mean(logits)
        shared = half_deviance(t, p, t - p).sum(0)
        return jnp.where((t == 1).any(0), self.expand(logits, t)[0], shared)

    def saturated(self, y: Array, t: _ByClass, dispersion: Array) -> Float[Array, " n"]:
        counts, total = t / dispersion, 1 / dispersion
        return log_poisson(counts, counts).sum(0) - log_poisson(total, total)

    def draw(self, key: PRNGKeyArray, logits: _ByClass, y: Array, dispersion: Array) -> Array:
        if y.ndim == 1:
            return jax.random.categorical(key, logits, axis=0).astype(y.dtype)
        trials = jnp.round(1 / dispersion)
        return jax.random.multinomial(key, trials, self.mean(logits).T, dtype=y.dtype)

    def centre(self, mean: Float[Array, "k 1"], size: Array) -> Centre:
        mean = jnp.where(mean > 0, mean, 0.01)
        return Centre(mean / mean.sum(), jnp.log(mean[1:] / mean[0]))

    def guess(self, t: _ByClass, centre: Centre, share: Any) -> tuple[ByRow, ByRow, Weights]:
        mean = (t + centre.mean) / 2
        logits = jnp.log(mean / mean[0])
        return logits[1:], (t - mean)[1:], self.information(logits)

    def sides(self, t: _ByClass, centre: Centre) -> Int[Array, "k n"]:
        return -(t == 0).astype(jnp.int8)

    def margins(self, z: ByRow, t: _ByClass, sides: Array) -> _ByClass:
        """How far each class falls behind the one that the row holds most of."""
        logits = self.at_limit(z, None)
        return jnp.take_along_axis(logits, t.argmax(0)[None], axis=0) - logits
