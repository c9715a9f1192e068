"""Rows that are known only to lie in an interval."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from expfam_jax.core import measure, tails
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import all_finite
from expfam_jax.core.family import Family, require_family
from expfam_jax.core.status import Status
from expfam_jax.latent import members, starts
from expfam_jax.latent.conditional import Conditional
from expfam_jax.latent.model import STATIC
from expfam_jax.latent.records import Rows, Setting, Start, Totals
from expfam_jax.numerics.loops import anywhere
from expfam_jax.numerics.special.logexp import log1mexp

_Pair = Float[Array, "2"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Censored(Conditional):
    # Whether quadrature steps in where the closed form of the tails fails. It is slow to compile.
    mends: bool = dataclasses.field(default=False, metadata=STATIC)

    takes_intervals = own_frames = True
    flat = Status.NO_MLE

    def __repr__(self) -> str:
        return f"censored({self.family!r})"

    @property
    def event_ndim(self) -> int:
        return 1

    def for_rows(self, event: tuple[int, ...]) -> "Censored":
        return self

    def surer(self) -> "Censored | None":
        has_closed_form = self.family.definition.full.log_tails is not None
        return dataclasses.replace(self, mends=True) if has_closed_form else None

    @property
    def row_work(self) -> int:
        return tails.WORK if self.family.definition.full.log_tails else measure.WORK

    @property
    def requirement(self) -> str:
        return f"an interval, with low ≤ high, that holds {self.family.support}"

    def _within_support(self, x: _Pair) -> _Pair:
        support = self.family.support
        assert support is not None
        least, most = measure.ends(support, x.dtype)
        x = jnp.stack([jnp.ceil(x[0]), jnp.floor(x[1])]) if support.discrete else x
        return jnp.stack([jnp.maximum(x[0], least), jnp.minimum(x[1], most)])

    def is_possible(self, x: _Pair) -> Bool[Array, ""]:
        (low, high), definition = self._within_support(x), self.family.definition
        exact = definition.contains(low) & all_finite((low, definition.log_h(low)))
        return (low < high) | (low == high) & exact

    def places(self, x: _Pair) -> _Pair:
        """An end far beyond the other stands for infinity, and says nothing of the scale."""
        x = self._within_support(x)
        known = jax.vmap(self.family.definition.contains)(x)
        sizes = jnp.where(known, jnp.abs(x), jnp.inf)
        return jnp.where(known & ~((sizes > 30 * sizes[::-1]) & (sizes[::-1] > 0)), x, jnp.nan)

    def log_prob(self, eta: PyTree, frame: Frame, x: _Pair) -> Float[Array, ""]:
        definition, support = self.family.definition.full, self.family.support
        assert support is not None
        (low, high), local = self._within_support(x), definition.within(frame)
        # A branch that is not taken gets a plain argument, so that no NaN reaches a gradient.
        exact, middle = low == high, low / 2 + high / 2
        below = low - 1 if support.discrete else low
        below = jnp.where(
            measure.has_atom(support) & (low <= measure.ends(support, x.dtype)[0]), -jnp.inf, below
        )
        ends = jnp.where(
            exact, jnp.array([-jnp.inf, jnp.inf], x.dtype), frame.local(jnp.stack([below, high]))
        )
        if local.reframe is not None and local.support is not None:
            ends = jnp.clip(ends, *measure.ends(local.support, x.dtype))
        lower, upper = jax.vmap(lambda end: tails.log_tails(local, self.mends, eta, end))(ends)
        # The difference is taken in the smaller tails.
        larger, smaller = jnp.where(lower[1] < upper[0], lower[::-1], upper)
        gap = jnp.where(jnp.isinf(smaller), -jnp.inf, smaller - larger)
        narrow = ~exact & (not support.discrete) & (-gap < jnp.finfo(x.dtype).eps ** (1 / 3))
        mass = larger + jnp.where(
            jnp.isinf(gap), 0, log1mexp(jnp.where(jnp.isinf(gap) | narrow, -1, gap))
        )
        point = jnp.where(exact | narrow, middle, self._plain(frame))
        density = definition.log_prob(eta, frame, point) + jnp.log(jnp.where(narrow, high - low, 1))
        return jnp.where(exact | narrow, density, mass)

    def _score(self, log_prob: Any, eta: Array, frame: Frame, rows: Rows) -> tuple[Array, Array]:
        """The tails are most of the work, and rows that were all observed need none."""
        score, definition = super()._score, self.family.definition.full

        def density(eta: PyTree, frame: Frame, x: _Pair) -> Array:
            return definition.log_prob(eta, frame, x[0])

        return lax.cond(
            anywhere(rows.x[:, 0] != rows.x[:, 1]),
            lambda: score(log_prob, eta, frame, rows),
            lambda: score(density, eta, frame, rows),
        )

    def condensed(self, rows: Rows) -> Rows:
        """The observed rows, and then each interval once."""
        x, weight = rows.weighted()
        exact, wide = x[:, 0] == x[:, 1], x[:, 0] < x[:, 1]
        pairs = np.ascontiguousarray(x[wide]).view(np.result_type(x, np.complex64))[:, 0]
        pairs, index = np.unique(pairs, return_inverse=True)
        counts = np.bincount(index, weight[wide]).astype(x.dtype)
        intervals = pairs.view(x.dtype).reshape(-1, 2)
        return Rows(np.concatenate([x[exact], intervals]), np.append(weight[exact], counts))

    def _plain(self, frame: Frame) -> Array:
        """A point of the support."""
        assert self.family.support is not None
        low, high = measure.ends(self.family.support, frame.shift.dtype)
        point = jnp.where(frame.shift == 0, frame.scale, frame.shift)
        other = jnp.where(
            jnp.isfinite(high - low),
            low / 2 + high / 2,
            jnp.where(jnp.isfinite(low), low + 1 + jnp.abs(low), high - 1 - jnp.abs(high)),
        )
        point = jnp.where((point > low) & (point < high), point, other)
        return low if self.family.support.discrete else point

    def start(self, setting: Setting, rows: Rows, key: PRNGKeyArray, index: Array) -> Start:
        """The fit of the intervals' finite ends, as though each had been observed."""
        rows = starts.thinned(rows)
        ends = jax.vmap(self.places)(rows.x).ravel()
        weights = jnp.where(jnp.isnan(ends), 0, rows.weight.repeat(2))[None]
        ends = jnp.where(jnp.isnan(ends), self._plain(setting.frame), ends)
        totals = Totals(
            *members.sums_in_frame(self, setting.frame, ends, weights),
            jnp.zeros((0, 1), ends.dtype),
        )
        point, shifts = starts.from_totals(self, setting, totals)
        return jnp.where(jnp.isfinite(point).all(), point, self._plain_point(setting)), shifts


def censored(family: Family) -> Censored:
    """Rows of a scalar family that are given as `ef.Interval(low, high)`, with low ≤ x ≤ high.

    That covers left, right and interval censoring and, with `weights`, binned data. The parameters
    are the family's own.

    >>> import expfam_jax as ef, numpy as np
    >>> times = ef.Interval([1, 2, 5], [1, 2, np.inf])  # the third had not failed by 5
    >>> ef.em(ef.latent.censored(ef.families.exponential()), times).params["rate"].round(6).item()
    0.25
    """
    require_family(family)
    if family.event_ndim:
        raise TypeError(f"Only a family of numbers can be censored, and {family!r} is of vectors.")
    measure.require_measurable(family.support, "censored")
    return Censored(family)
