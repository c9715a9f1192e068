"""A family with a link: the loss of each row of one fit, as a function of its predictor ζ.

Arrays have the rows last, after an axis of predictors, of which there is one here.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from expfam_jax.core.family import Family
from expfam_jax.core.form import Mean
from expfam_jax.numerics.slopes import with_curvature, with_slope
from expfam_jax.regression.links import LINKS, Link
from expfam_jax.regression.reach import Reach

ByRow = Float[Array, "predictors n"]
Weights = Float[Array, "predictors predictors n"]
Limit = Int[Array, "outcomes n"] | None  # the sign of each logit that has gone to infinity
LinkChoice = str | Callable[[Array], Array] | None  # None is η itself


class Centre(NamedTuple):
    """A mean that is typical of a fit and inside the range, and the predictor that gives it."""

    mean: Float[Array, "predictors 1"]
    predictor: Float[Array, "predictors 1"]
    slope: Float[Array, "1 1"] | None = None  # of the mean, if it was found on the way


@dataclasses.dataclass(frozen=True)
class Scalar:
    """What is common to families with one predictor. `Multinomial` has the same methods."""

    family: Family
    link: LinkChoice = dataclasses.field(metadata={"static": True})
    reach: Reach | None = None  # of a link that has no name

    predictors = 1

    # `Declared` and `Derived` give these.
    @property
    def canonical(self) -> bool:
        raise NotImplementedError

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The ends of the family's own range of means."""
        raise NotImplementedError

    def loss(self, z: ByRow, t: ByRow) -> ByRow:
        raise NotImplementedError

    def deviation(self, z: ByRow) -> ByRow:
        raise NotImplementedError

    @property
    def named(self) -> Link | None:
        return LINKS[self.link] if isinstance(self.link, str) else None

    def _unnamed(self, z: ByRow) -> ByRow:
        assert callable(self.link)
        mean, (low, high) = jnp.vectorize(self.link)(z).astype(z.dtype), self.bounds
        return jnp.where((mean >= low) & (mean <= high), mean, jnp.nan)

    def explored(self, dtype: np.dtype) -> "Scalar":
        if self.named:
            return self
        return dataclasses.replace(self, reach=Reach.of(self._unnamed, dtype))

    @property
    def walled(self) -> bool:
        """Whether a finite predictor may give a mean outside the range."""
        link, (low, high) = self.named, self.bounds
        if link is None or not isinstance(low, float | int):
            return True
        return math.isnan(link.limits[0]) or link.low < low or link.high > high

    @property
    def separable(self) -> bool:
        """Whether a row can be fitted best by an infinite predictor."""
        return self.named is None or any(map(math.isfinite, self.named.limits))

    @property
    def overreaches(self) -> bool:
        """Whether a row can lie beyond a limit of the link, and not merely at it."""
        link, (low, high) = self.named, self.bounds
        if link is None or not isinstance(low, float | int):
            return self.separable and not self.canonical
        return any(low < limit < high for limit in link.limits)

    def _inside(self, z: ByRow) -> ByRow:
        """z, or NaN where its mean is outside the range."""
        if self.reach is not None:
            return self.reach.hold(z)
        assert self.named is not None
        if not self.walled:
            return z
        mean, (low, high) = self.named.mean(z).value, self.bounds
        # A mean may underflow to an end that the link itself approaches.
        above = (mean > low) | (mean == low) & ((z == jnp.inf) | (self.named.limits[0] == low))
        below = (mean < high) | (mean == high) & (self.named.limits[1] == high)
        return z + jnp.where(above & below, 0, jnp.nan)

    def forms(self, z: ByRow) -> Mean:
        z = self._inside(z)
        return self.named.mean(z) if self.named else Mean.of(self._unnamed(z))

    def at_limit(self, z: ByRow, limit: Limit) -> ByRow:
        return z if limit is None else jnp.where(limit == 0, z, limit * z.dtype.type(jnp.inf))

    def mean(self, z: ByRow) -> ByRow:
        return self.forms(z).value

    def information(self, z: ByRow) -> Weights:
        slope, deviation = with_slope(self.mean, z)[1], self.deviation(z)
        vanishes = (deviation == 0) | (slope == 0) | jnp.isinf(deviation)
        return (jnp.where(vanishes, 0, slope / jnp.where(vanishes, 1, deviation)) ** 2)[None]

    def expand(self, z: ByRow, t: ByRow) -> tuple[Float[Array, " n"], ByRow, Weights]:
        loss, slope, curvature = with_curvature(lambda z: self.loss(z, t), z)
        if not self.canonical:  # a mean that has all but vanished leaves derivatives of 0 · ∞
            slope, curvature = (jnp.where(jnp.isnan(a), 0, a) for a in (slope, curvature))
        return loss[0], slope, curvature[None]

    def between(self, z: ByRow, below: ByRow, above: ByRow) -> tuple[ByRow, ByRow]:
        """The range of the mean over an interval of predictors around z, cut off at any wall."""
        (low, high), mean = self._range(), self.mean(z)
        rising = with_slope(self.mean, z)[1] >= 0
        least, most = (
            self.mean(jnp.where(rising, *ends)) for ends in ((below, above), (above, below))
        )
        unknown = 0 * (mean + above)
        return jnp.where(least <= mean, least, low + unknown), jnp.where(
            most >= mean, most, high + unknown
        )

    def firth_curvature(self, z: ByRow) -> Weights:
        """That of −½ log information, where it is positive."""
        curvature = -with_curvature(lambda z: jnp.log(self.information(z)), z)[2] / 2
        return jnp.where((curvature > 0) & (curvature < jnp.inf), curvature, 0)

    def pearson(self, z: ByRow, t: ByRow) -> ByRow:
        gap, deviation = t - self.mean(z), self.deviation(z)
        return jnp.where(jnp.isinf(deviation), 0, gap / jnp.where(gap == 0, 1, deviation))

    def _range(self) -> tuple[Any, Any]:
        """The means that both the family and the link allow."""
        if self.reach is not None:
            return self.reach.values.min(), self.reach.values.max()
        assert self.named is not None
        return jnp.maximum(self.bounds[0], self.named.low), jnp.minimum(
            self.bounds[1], self.named.high
        )

    def centre(self, mean: Float[Array, "1 1"], size: Float[Array, "1 1"]) -> Centre:
        """`size` is how large the rows are, for a `mean` that is not inside the range."""
        low, high = self._range()
        step = jnp.where(size > 0, size, 1)
        inner = jnp.where(mean <= low, low + step, high - step)
        inner = jnp.where((inner > low) & (inner < high), inner, low / 2 + high / 2)
        mean = jnp.where((mean > low) & (mean < high), mean, inner)
        if self.reach is not None:
            return Centre(mean, *self.reach.invert(self._unnamed, mean))
        assert self.named is not None
        mean = jnp.where(jnp.isinf(self.named.predictor(mean)), step, mean)  # 1 / 0
        return Centre(mean, self.named.predictor(mean))

    def at_centre(self, centre: Centre) -> tuple[ByRow, Weights]:
        """The standard deviation and the information."""
        return self.deviation(centre.predictor), self.information(centre.predictor)

    def range_check(self, z: ByRow, t: ByRow) -> ByRow:
        """Finite where the loss is."""
        return self.loss(z, t)

    def guess(self, t: ByRow, centre: Centre, share: Any) -> tuple[ByRow, ByRow, Weights]:
        """A predictor for each row, the score there and the information, to begin scoring from.

        Each row is moved this `share` of the way to the centre; by None, only if it is at an end.
        """
        if self.named is None:
            z = jnp.broadcast_to(centre.predictor, t.shape)
            return z, jnp.zeros_like(z), jnp.broadcast_to(self.at_centre(centre)[1], (1, *t.shape))
        low, high = self._range()
        near = jnp.clip(t, low, high)
        if share is None:
            share = jnp.where((near > low) & (near < high) & (near != 0), 0, 0.5)
        mean = near + share * (centre.mean - near)
        z = self.named.predictor(mean)
        return z, *self._scoring(z, mean, t)

    def _scoring(self, z: ByRow, mean: ByRow, t: ByRow) -> tuple[ByRow, Weights]:
        information = self.information(z)
        return information[0] * (t - mean) / with_slope(self.mean, z)[1], information

    def sides(self, t: ByRow, centre: Centre) -> Int[Array, "1 n"]:
        """The sign of the infinite predictor that fits a row best, or 0 if a finite one does."""
        if self.reach is not None:
            limits = jnp.where(self.reach.endless, self.reach.values, jnp.nan)
            sign: Any = self.reach.sign
        else:
            assert self.named is not None
            limits = jnp.asarray(self.named.limits, t.dtype)
            sign = 1 if self.named.increasing else -1
        # A limit that was found by trial is known only to rounding.
        rounding = 0 if self.named else 16 * jnp.finfo(t.dtype).eps
        slack = rounding * jnp.nan_to_num(jnp.abs(limits) + jnp.abs(centre.mean[0] - limits))
        falls, rises = sign * (t - limits[0]) <= slack[0], sign * (t - limits[1]) >= -slack[1]
        return rises.astype(jnp.int8) - falls.astype(jnp.int8)

    def margins(self, z: ByRow, t: ByRow, sides: Int[Array, "1 n"]) -> ByRow:
        """Linear in z. No row's likelihood falls along a direction whose margins are ≥ 0."""
        return jnp.where(sides < 0, -z, z)
