"""A posterior of one or two parameters by quadrature. A `log_total` of NaN makes all else NaN."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from expfam_jax.core.centring import Params
from expfam_jax.core.definition import ravel
from expfam_jax.core.gradients import nan_unless
from expfam_jax.core.measure import listed
from expfam_jax.inference.bayes._charts import Chart, has_named_charts, named_chart, natural_chart
from expfam_jax.inference.bayes._lines import Lines, allowed_error, diverges
from expfam_jax.inference.bayes._panels import Mass
from expfam_jax.inference.bayes._target import Point, Target
from expfam_jax.numerics.draws import open_uniform

_LATTICE = 10946, 6765  # Fibonacci numbers, whose ratio spreads points evenly over a square


class Quadrature(NamedTuple):
    target: Target
    fixed: bool = False  # the panels are not split, and where that shows the answer is NaN

    @property
    def _lines(self) -> Lines:
        target, definition = self.target, self.target.definition
        loops = definition.summed and not (
            definition.support and listed(definition.support) is not None
        )
        return Lines(
            target.layout.size, target.mass.dtype, not target.is_concave, loops, self.fixed
        )

    def total(self) -> Mass:
        chart = natural_chart(self.target)
        mass = self._lines.marginal(chart.log_density).total()
        return mass._replace(log=mass.log + chart.log_volume)

    def log_total(self) -> tuple[Float[Array, ""], Bool[Array, ""]]:
        """NaN unless it is sound; and whether it diverges."""
        sound = self._lines.is_sound(mass := self.total())
        return jnp.where(sound, mass.log, jnp.nan), diverges(mass)

    def _by_entry(self, ask: Callable[[Chart], tuple[Array, Array]], log_total: Array) -> Params:
        """`ask(chart)` gives an answer for each of its values, and the log of the mass it saw."""
        if self.target.layout.size == 1:
            return self._unravel(ask(natural_chart(self.target))[0] + 0 * log_total)

        def one(first: Array) -> Array:
            found, log = ask(chart := named_chart(self.target, first))
            # The domain of η may outgrow the named parameters, as under truncation.
            noise = self.target.log_density(ravel(self.target.peak))[1]
            covered = jnp.abs(log + chart.log_volume - log_total) < 4 * (allowed_error(log) + noise)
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
            panels = self._lines.marginal(chart.log_density)
            further = jnp.array([1e-5, 1 - 1e-5], q.dtype)
            z, mass = panels.quantile(jnp.concatenate([q, further])), panels.total()
            path = jax.vmap(chart.values)(jnp.linspace(z[2], z[3], 33))
            monotone = (path[1:] >= path[:-1]).all(0) | (path[1:] <= path[:-1]).all(0)
            found = jnp.sort(jax.vmap(chart.values, out_axes=1)(z[:2]))
            return nan_unless(monotone & self._lines.is_sound(mass), found), mass.log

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

            panels = self._lines.marginal(emphasised)
            z, logs = panels.z.ravel(), panels.log_weights.ravel()
            logs -= jnp.nan_to_num(jax.vmap(emphasis)(z), nan=jnp.inf)
            shares = jax.nn.softmax(logs)[:, None]
            shift = jnp.where(shares > 0, shares * (jax.vmap(chart.values)(z) - centre), 0).sum(0)
            sound = self._lines.is_sound(panels.total())
            return nan_unless(sound, centre + shift), jax.nn.logsumexp(logs)

        return self._by_entry(ask, log_total)

    def _from_uniforms(self, u: Float[Array, "n d"]) -> Float[Array, "n d"]:
        z = self._lines.from_uniforms(natural_chart(self.target).log_density, u)
        return jax.vmap(self.target.point)(z)

    def _on_lattice(self) -> Float[Array, "points entries"]:
        """Evenly spread draws, for named parameters that cannot be coordinates."""
        count, stride = _LATTICE
        u = (np.arange(count)[:, None] * [1, stride] % count + 0.5) / count
        points = self._from_uniforms(jnp.asarray(u, self.target.mass.dtype))
        return jax.vmap(lambda point: ravel(self.target.params(point)))(points)

    def draws(self, key: PRNGKeyArray, n: int, log_total: Array) -> Params:
        u = open_uniform(key, (n, self.target.layout.size), self.target.mass)
        return jax.vmap(self.target.params)(self._from_uniforms(u) + 0 * log_total)
