"""Exact draws from an integrand: a panel by its mass, then rejection under a step function."""

import jax.numpy as jnp
from jax import lax, random
from jaxtyping import Array, Float, PRNGKeyArray

from expfam_jax.numerics import draws
from expfam_jax.numerics.quadrature.integrand import Integrand
from expfam_jax.numerics.quadrature.march import march
from expfam_jax.numerics.quadrature.rules import NODES
from expfam_jax.numerics.quadrature.survey import SIDES

_HEADROOM = 0.125  # in a panel that was resolved, g rises less than this above a cell's two ends
_AT_ONCE = 2048


def _pick(weights: Float[Array, " k"], uniform: Array, method: str = "scan") -> Array:
    cumulative = weights.cumsum()
    return jnp.searchsorted(cumulative, uniform * cumulative[-1], method=method)


def draw(key: PRNGKeyArray, integrand: Integrand, count: int) -> Float[Array, " count"]:
    integrand = integrand.held()
    integral, evaluate = march(integrand, record=True), integrand.evaluator()
    assert integral.panels is not None
    start, length, log_mass = integral.panels
    low, high = integrand.limits

    def g(y: Array) -> Array:
        value = integrand.exponent(evaluate(y))
        inside = (y >= low) & (y <= high) if integrand.discrete else True
        return jnp.where(inside & ~jnp.isnan(value), value, -jnp.inf)

    def in_panel(arguments: tuple[PRNGKeyArray, Array, Array]) -> Array:
        key, start, cell = arguments
        edges = g(start + cell * jnp.arange(NODES + 1, dtype=cell.dtype))
        roof = jnp.maximum(edges[:-1], edges[1:]) + _HEADROOM
        roof = jnp.where(integrand.discrete & (jnp.abs(cell) == 1), edges[:-1], roof)
        weights = jnp.exp(roof - roof.max())

        def propose(key: PRNGKeyArray, size: tuple[int, ...]) -> tuple[Array, Array]:
            u, v, w = draws.open_uniform(key, (3,), start)
            k = _pick(weights, u, "compare_all")
            y = start + cell * k + (jnp.trunc(cell * v) if integrand.discrete else cell * v)
            return y, ~(jnp.log(w) > g(y) - roof[k])

        return draws.by_rejection(key, (), start, propose)

    first, second = random.split(key)
    masses = jnp.exp(log_mass - log_mass.max()).ravel()
    chosen = _pick(masses, draws.open_uniform(first, (count,), start))
    panels = start.ravel()[chosen], (SIDES * length / NODES).ravel()[chosen]
    y = lax.map(in_panel, (random.split(second, count), *panels), batch_size=_AT_ONCE)
    x = jnp.clip(integrand.chart.x(y)[0], integrand.low, integrand.high)
    return jnp.where(jnp.isfinite(integral.log), x, jnp.nan)
