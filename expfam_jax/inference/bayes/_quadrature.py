"""A posterior of one or two parameters by quadrature: a line, or a line of lines."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from expfam_jax.core.centring import Params
from expfam_jax.core.definition import ravel
from expfam_jax.core.gradients import nan_unless
from expfam_jax.inference.bayes._charts import (
    Chart,
    LogDensity,
    has_named_charts,
    named_chart,
    natural_chart,
)
from expfam_jax.inference.bayes._panels import Doubts, Grid, Mass, Panels, integrate
from expfam_jax.inference.bayes._target import Point, Target
from expfam_jax.numerics.draws import open_uniform

MAX_PARAMETERS = 2
MOST_NOISE = 0.01  # in the log-density, where the mass is

# The first panels. A density that may have several humps is searched more closely.
_EDGES = {
    (1, False): (0, 3),
    (2, False): (0, 3),
    (1, True): (*np.linspace(0, 10, 61).tolist(), *range(12, 40, 2)),
    (2, True): (0, 1, 2, 3, 4.5, 7, 12),
}
_LATTICE = 10946, 6765  # Fibonacci numbers, whose ratio spreads points evenly over a square
_LINES_AT_ONCE = 64


def _last_line(log_density: LogDensity, humped: bool, before: Array, floor: Array) -> Panels:
    """Along the last coordinate, with those `before` it held."""

    def at(z: Array, _: Array) -> Mass:
        point = jnp.append(before, z)
        log, noise = log_density(point)
        log, zero = jnp.where(noise <= 1, log, -jnp.inf), jnp.zeros_like(z)
        return Mass(log, Doubts(noise, zero, zero), log, point)

    splits, tolerance = (40, 1e-8) if len(before) else (160, 1e-11)
    return integrate(at, Grid(_EDGES[len(before) + 1, humped], splits, tolerance), floor)


def integrate_all(log_density: LogDensity, size: int, humped: bool, dtype: Any) -> Panels:
    """The panels of the first coordinate's marginal, for a density that is about standardised."""
    lowest = jnp.asarray(-jnp.inf, dtype)
    if size == 1:
        return _last_line(log_density, humped, jnp.zeros(0, dtype), lowest)

    def marginal(z: Array, floor: Array) -> Mass:
        return _last_line(log_density, humped, z[None], floor).total()

    return integrate(marginal, Grid(_EDGES[2, humped], 64, 3e-8), lowest)


def _allowed(like: Array) -> float:
    """The most unresolved mass. The true error is far less, unless the density has jumps."""
    return 3e-6 if like.dtype.itemsize == 8 else 2e-3


def is_sound(mass: Mass) -> Bool[Array, ""]:
    noise, error, rim = mass.doubts
    resolved = error + rim < _allowed(error) + 4 * noise
    return jnp.isfinite(mass.log) & (noise < MOST_NOISE) & resolved


def diverges(mass: Mass) -> Bool[Array, ""]:
    """Whether much of the mass lies at the end of the line, or of the floats."""
    return (mass.doubts.rim > 0.01) | (mass.doubts.noise > 0.25)


class Quadrature(NamedTuple):
    target: Target

    def _panels(self, log_density: LogDensity) -> Panels:
        target = self.target
        return integrate_all(
            log_density, target.layout.size, not target.is_concave, target.mass.dtype
        )

    def total(self) -> Mass:
        chart = natural_chart(self.target)
        mass = self._panels(chart.log_density).total()
        return mass._replace(log=mass.log + chart.log_volume)

    def _by_entry(self, ask: Callable[[Chart], tuple[Array, Array]], log_total: Array) -> Params:
        """`ask(chart)` gives an answer for each of its values, and the log of the mass it saw."""
        if self.target.layout.size == 1:
            return self._unravel(ask(natural_chart(self.target))[0] + 0 * log_total)

        def one(first: Array) -> Array:
            found, log = ask(chart := named_chart(self.target, first))
            # The domain of η may outgrow the named parameters, as under truncation.
            noise = self.target.log_density(ravel(self.target.peak))[1]
            covered = jnp.abs(log + chart.log_volume - log_total) < 4 * (_allowed(log) + noise)
            return nan_unless(covered, found[0])

        return self._unravel(lax.map(one, jnp.arange(self.target.named_layout.size)))

    def _unravel(self, flat: Float[Array, "entries *ends"]) -> Params:
        unravel = self.target.named_layout.unravel
        return unravel(flat) if flat.ndim == 1 else jax.vmap(unravel, -1, -1)(flat)

    @property
    def _has_chart(self) -> bool:
        return self.target.layout.size == 1 or has_named_charts(self.target)

    def ends(self, q: Float[Array, "2"], log_total: Array) -> Params:
        if not self._has_chart:
            return self._unravel(jnp.quantile(self._on_lattice(), q, axis=0).T + 0 * log_total)

        def ask(chart: Chart) -> tuple[Array, Array]:
            panels = self._panels(chart.log_density)
            further = jnp.array([1e-5, 1 - 1e-5], q.dtype)
            z, mass = panels.quantile(jnp.concatenate([q, further])), panels.total()
            path = jax.vmap(chart.values)(jnp.linspace(z[2], z[3], 33))
            monotone = (path[1:] >= path[:-1]).all(0) | (path[1:] <= path[:-1]).all(0)
            found = jnp.sort(jax.vmap(chart.values, out_axes=1)(z[:2]))
            return nan_unless(monotone & is_sound(mass), found), mass.log

        return self._by_entry(ask, log_total)

    def mean(self, log_total: Array) -> Params:
        if not self._has_chart:
            return self._unravel(self._on_lattice().mean(0) + 0 * log_total)

        def ask(chart: Chart) -> tuple[Array, Array]:
            centre, slope = jax.jvp(chart.values, (0 * log_total,), (jnp.ones_like(log_total),))
            unit = jnp.abs(centre) + jnp.abs(slope) + jnp.finfo(centre.dtype).tiny

            def emphasis(z: Array) -> Array:
                return jnp.log1p((((chart.values(z) - centre) / unit) ** 2).sum()) / 2

            def emphasised(z: Point) -> tuple[Array, Array]:
                """So that the panels resolve the mean's tails too, and show if it diverges."""
                (log, noise), more = chart.log_density(z), emphasis(z[0])
                tame = more < math.log(jnp.finfo(z.dtype).max) / 3
                return log + jnp.where(more < jnp.inf, more, 0), jnp.maximum(noise, ~tame)

            panels = self._panels(emphasised)
            z, logs = panels.z.ravel(), panels.log_weights.ravel()
            logs -= jnp.nan_to_num(jax.vmap(emphasis)(z), nan=jnp.inf)
            shares = jax.nn.softmax(logs)[:, None]
            shift = jnp.where(shares > 0, shares * (jax.vmap(chart.values)(z) - centre), 0).sum(0)
            return nan_unless(is_sound(panels.total()), centre + shift), jax.nn.logsumexp(logs)

        return self._by_entry(ask, log_total)

    def _from_uniforms(self, u: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """By the first coordinate's quantile, and then that of the second given the first."""
        log_density, lowest = natural_chart(self.target).log_density, jnp.asarray(-jnp.inf, u.dtype)
        panels = self._panels(log_density)

        def one(u: Point) -> Point:
            z = panels.quantile(u[:1])
            if len(u) == 2:
                line = _last_line(log_density, not self.target.is_concave, z, lowest)
                z = jnp.append(z, line.quantile(u[1:]))
            return self.target.point(z)

        return lax.map(one, u, batch_size=_LINES_AT_ONCE)

    def _on_lattice(self) -> Float[Array, "points entries"]:
        """Evenly spread draws, for named parameters that cannot be coordinates."""
        count, stride = _LATTICE
        u = (np.arange(count)[:, None] * [1, stride] % count + 0.5) / count
        points = self._from_uniforms(jnp.asarray(u, self.target.mass.dtype))
        return jax.vmap(lambda point: ravel(self.target.params(point)))(points)

    def draws(self, key: PRNGKeyArray, n: int, log_total: Array) -> Params:
        u = open_uniform(key, (n, self.target.layout.size), self.target.mass)
        return jax.vmap(self.target.params)(self._from_uniforms(u) + 0 * log_total)
