"""The integral of a standardised density of one or two variables: a line, or a line of lines."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from expfam_jax.inference.bayes._charts import LogDensity
from expfam_jax.inference.bayes._panels import Doubts, Grid, Mass, Panels, integrate

MAX_PARAMETERS = 2
MOST_NOISE = 0.01  # in the log-density, where the mass is

# The first panels where there may be several humps, for one variable and for two.
_CLOSE_EDGES = (*np.linspace(0, 10, 61).tolist(), *range(12, 40, 2)), (0, 1, 2, 3, 4.5, 7, 12)
_FIXED_EDGES = (1.6, 3.5)  # of three panels, which reach out to 16 standard deviations
_LINES_AT_ONCE = 64


class Lines(NamedTuple):
    size: int
    dtype: Any
    humped: bool = False
    one_by_one: bool = False
    fixed: bool = False  # a few panels about the mode, and no more whatever they show

    def _grid(self, splits: int, tolerance: float, under_floor: bool = False) -> Grid:
        if self.fixed:
            return Grid(_FIXED_EDGES, 0, tolerance, False, self.one_by_one)
        edges = _CLOSE_EDGES[self.size - 1] if self.humped else (0, 3)
        return Grid(edges, splits, tolerance, self.humped or under_floor, self.one_by_one)

    @property
    def _no_floor(self) -> Float[Array, ""]:
        return jnp.asarray(-jnp.inf, self.dtype)

    def _last(self, log_density: LogDensity, before: Array, floor: Array) -> Panels:
        """Along the last variable, with any `before` it held."""

        def at(z: Array, _: Array) -> Mass:
            point = jnp.append(before, z)
            log, noise = log_density(point)
            log, zero = jnp.where(noise <= 1, log, -jnp.inf), jnp.zeros_like(z)
            return Mass(log, Doubts(noise, zero, zero), log, point)

        grid = self._grid(40, 1e-8, under_floor=True) if len(before) else self._grid(160, 1e-11)
        return integrate(at, grid, floor)

    def marginal(self, log_density: LogDensity) -> Panels:
        """The panels of the first variable."""
        if self.size == 1:
            return self._last(log_density, jnp.zeros(0, self.dtype), self._no_floor)

        def across(z: Array, floor: Array) -> Mass:
            return self._last(log_density, z[None], floor).total()

        return integrate(across, self._grid(64, 3e-8), self._no_floor)

    def from_uniforms(self, log_density: LogDensity, u: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """By the first variable's quantile, and then that of the second given the first."""
        panels = self.marginal(log_density)

        def one(u: Float[Array, " d"]) -> Float[Array, " d"]:
            z = panels.quantile(u[:1])
            if self.size == 1:
                return z
            return jnp.append(z, self._last(log_density, z, self._no_floor).quantile(u[1:]))

        found = lax.map(one, u, batch_size=None if self.one_by_one else _LINES_AT_ONCE)
        return jnp.where(self.is_sound(panels.total()), found, jnp.nan)

    def is_sound(self, mass: Mass) -> Bool[Array, ""]:
        noise, error, rim = mass.doubts
        allowed = allowed_error(error)
        if self.fixed:  # splitting usually gets far below that, and can still be tried
            allowed /= 30 if self.size == 1 else 3
            rim *= 300  # as much again is cut off, which moves an interval's end by far more
        return jnp.isfinite(mass.log) & (noise < MOST_NOISE) & (error + rim < allowed + 4 * noise)


def allowed_error(like: Array) -> float:
    """The most unresolved mass. The true error is far less, unless the density has jumps."""
    return 3e-6 if like.dtype.itemsize == 8 else 2e-3


def diverges(mass: Mass) -> Bool[Array, ""]:
    """Whether much of the mass lies at the end of the line, or of the floats."""
    return (mass.doubts.rim > 0.01) | (mass.doubts.noise > 0.25)
