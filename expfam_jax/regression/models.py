"""A family with a link: the loss of each row of one fit, as a function of its predictor ζ.

Arrays have the rows last, after an axis of predictors, of which there is one here.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from expfam_jax.core.broadcasting import layout_of
from expfam_jax.core.calculus import sample
from expfam_jax.core.definition import ravel
from expfam_jax.core.family import Family
from expfam_jax.core.form import Mean, MeanForm
from expfam_jax.core.inversion import closed_fit
from expfam_jax.numerics.slopes import with_curvature, with_slope
from expfam_jax.regression.links import LINKS, Link
from expfam_jax.regression.reach import Reach

ByRow = Float[Array, "predictors n"]
Weights = Float[Array, "predictors predictors n"]
Limit = Int[Array, "outcomes n"] | None  # the sign of each logit that has gone to infinity
LinkChoice = str | Callable[[Array], Array] | None  # None is η itself

_STATIC = {"static": True}


class Centre(NamedTuple):
    """A mean that is typical of a fit and inside the range, and the predictor that gives it."""

    mean: Float[Array, "predictors 1"]
    predictor: Float[Array, "predictors 1"]


@dataclasses.dataclass(frozen=True)
class Scalar:
    """What is common to families with one predictor. `Multinomial` has the same methods."""

    family: Family
    link: LinkChoice = dataclasses.field(metadata=_STATIC)
    reach: Reach | None = None  # of a link that has no name

    predictors = 1

    # The subclasses give these.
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
            return Centre(mean, self.reach.invert(self._unnamed, mean))
        assert self.named is not None
        mean = jnp.where(jnp.isinf(self.named.predictor(mean)), step, mean)  # 1 / 0
        return Centre(mean, self.named.predictor(mean))

    def guess(self, t: ByRow, centre: Centre, share: Any) -> tuple[ByRow, ByRow, Weights]:
        """A predictor for each row, the score there and the information, to begin scoring from.

        Each row is moved this `share` of the way to the centre; by None, only if it is at an end.
        """
        if self.named is None:
            z = jnp.broadcast_to(centre.predictor, t.shape)
            return z, jnp.zeros_like(z), self.information(z)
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Declared(Scalar):
    """A family that has a `MeanForm`."""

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Derived(Scalar):
    """A family that is known by A alone. The link acts on the mean of T."""

    natural: Reach | None = None  # of ∇A
    event: tuple[int, ...] = dataclasses.field(default=(), metadata=_STATIC)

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
        return self.natural.invert(self._gradient, inner)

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
            scale = jnp.abs(limits) + jnp.abs(self._gradient(self.natural.anchor))
            low, high = limits + 16 * jnp.finfo(t.dtype).eps * scale * jnp.array([-1, 1])
            possible &= ~((t < low) | (t > high))
        return t[None], None, possible

    def loss(self, z: ByRow, t: ByRow) -> ByRow:
        eta = self._eta(z)
        return self._partition(eta) - t * eta

    def deviation(self, z: ByRow) -> ByRow:
        return jnp.sqrt(jnp.maximum(self._variance(self._eta(z)), 0))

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
