"""What is summed or integrated: exp(⟨coefficients, terms(x)⟩ + base(x)), seen in a chart."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from expfam_jax.numerics.quadrature.chart import Chart

Parts = list[Float[Array, "_ *nodes"]]  # the leaves of the terms, flattened; the base comes last


def add_up(parts: Parts) -> Float[Array, "*nodes"]:
    return functools.reduce(jnp.add, (part.sum(0) for part in parts))


def against(factors: Float[Array, " k"], part: Float[Array, "k *nodes"]) -> Float[Array, "k ..."]:
    """`factors`, shaped to broadcast against `part`."""
    return jnp.expand_dims(factors, range(1, part.ndim))


class Integrand(NamedTuple):
    """The terms are kept apart, so that their sum can be centred and its rounding known."""

    coefficients: PyTree
    terms: Callable[[Float[Array, ""]], PyTree]
    base: Callable[[Float[Array, ""]], Float[Array, ""]]
    chart: Chart
    low: Float[Array, ""]  # of the range, in x; both ends belong to a sum
    high: Float[Array, ""]
    discrete: bool

    @property
    def dtype(self) -> Any:
        return self.low.dtype

    @property
    def factors(self) -> list[Float[Array, " _"]]:
        return [*map(jnp.ravel, jax.tree.leaves(self.coefficients)), jnp.ones(1, self.dtype)]

    @property
    def limits(self) -> Float[Array, "2"]:
        """The range in y."""
        return jnp.stack([self.chart.y(self.low), self.chart.y(self.high)])

    def held(self) -> "Integrand":
        """The same with no derivatives, so that a search does not carry them along."""
        hold = jax.lax.stop_gradient
        return Integrand(
            hold(self.coefficients),
            lambda x: hold(self.terms(x)),
            lambda x: hold(self.base(x)),
            *hold((self.chart, self.low, self.high)),
            self.discrete,
        )

    def _parts_at(self, x: Float[Array, "*nodes"]) -> Parts:
        def on_one(x: Array) -> list[Array]:
            return [jnp.ravel(leaf) for leaf in jax.tree.leaves((self.terms(x), self.base(x)))]

        mapped: Callable[[Array], list[Array]] = on_one
        for _ in range(x.ndim):
            mapped = jax.vmap(mapped, out_axes=1)
        return mapped(x)

    def _slopes_at_ends(self) -> list[Float[Array, "_ 2"]]:
        """Each part's slope in y at the two ends: 0 if it levels off, NaN if it steepens."""
        x = jnp.stack([jnp.stack(self.chart.inner_ends(self.dtype, k)) for k in (1, 4, 16)])
        run = jnp.diff(self.chart.y(x), axis=0)

        def slope(part: Array) -> Array:
            outer, inner = jnp.unstack(jnp.diff(part, axis=1) / run, axis=1)
            rounding = 4 * jnp.finfo(self.dtype).eps * jnp.abs(part[:, 0])
            steady = jnp.abs(outer - inner) < 1e-4 * jnp.abs(outer) + rounding
            levels_off = jnp.abs(outer) <= jnp.abs(inner) + rounding
            steady &= jnp.abs(outer) > 4 * rounding
            return jnp.where(steady, (outer + inner) / 2, jnp.where(levels_off, 0, jnp.nan))

        return [slope(part) for part in self._parts_at(x)]

    def evaluator(self) -> Callable[[Float[Array, "*nodes"]], Parts]:
        """y to the parts there, with the chart's Jacobian in the base.

        Much of the mass of (1 − x)^−0.9 lies nearer to 1 than any float does. A part that is
        linear in y at such an end, as a logarithm is, is continued from the nearest float.
        """
        if self.chart.is_identity:
            return self._parts_at
        slopes = self._slopes_at_ends()
        first, last = self.chart.inner_ends(self.dtype)

        def evaluate(y: Array) -> Parts:
            x, log_slope = self.chart.x(y)
            missed, beyond = y - self.chart.y(x), (x == first) | (x == last)

            def continued(part: Array, slopes: Array) -> Array:
                slope = jnp.where(y < 0, against(slopes[:, 0], part), against(slopes[:, 1], part))
                known = ~jnp.isnan(slope) | beyond & jnp.isfinite(part)
                return part + jnp.where(known, slope * missed, 0)

            *terms, base = map(continued, self._parts_at(x), slopes)
            return [*terms, base + log_slope]

        return evaluate

    def exponent(self, parts: Parts) -> Float[Array, "*nodes"]:
        """g; NaN where a term has overflowed, since its true size is then unknown."""
        total = add_up([against(c, p) * p for c, p in zip(self.factors, parts, strict=True)])
        return total + add_up([0 * part for part in parts[:-1]]) if parts[:-1] else total

    def rounding(self, parts: Parts) -> Float[Array, "*nodes"]:
        """The error to expect in g."""
        pairs = zip(self.factors, parts, strict=True)
        return jnp.finfo(self.dtype).eps * add_up([jnp.abs(against(c, p) * p) for c, p in pairs])
