"""Exact draws from an integrand: a panel by its mass, then rejection under a step function."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, random
from jaxtyping import Array, Float, PRNGKeyArray

from expfam_jax.numerics import draws
from expfam_jax.numerics.loops import anywhere
from expfam_jax.numerics.quadrature.integrand import Integrand
from expfam_jax.numerics.quadrature.march import march
from expfam_jax.numerics.quadrature.rules import NODES
from expfam_jax.numerics.quadrature.survey import SIDES

_HEADROOM = 0.125  # in a panel that was resolved, g rises less than this above a cell's two ends
_AT_ONCE = 2048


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

    def roofs(step: Array) -> tuple[Float[Array, "2 cells"], Float[Array, "2 cells"]]:
        """Over the cells of one step's panels, and the running sums of the masses under them."""
        cell = cells[step, :, None]
        edges = g(start[step, :, None] + cell * jnp.arange(NODES + 1, dtype=cell.dtype))
        roof = jnp.maximum(edges[:, :-1], edges[:, 1:]) + _HEADROOM
        roof = jnp.where(integrand.discrete & (jnp.abs(cell) == 1), edges[:, :-1], roof)
        return roof, jnp.exp(roof - roof.max(1, keepdims=True)).cumsum(1)

    def tabulate(state: Any) -> Any:
        step, table = state
        return step + 1, jax.tree.map(lambda a, row: a.at[step].set(row), table, roofs(step))

    def in_panel(arguments: tuple[PRNGKeyArray, Array, Array]) -> Array:
        key, step, side = arguments
        begin, cell = start[step, side], cells[step, side]
        roof, sums = (a[step, side] for a in table) if table else (a[side] for a in roofs(step))

        def propose(key: PRNGKeyArray, size: tuple[int, ...]) -> tuple[Array, Array]:
            u, v, w = draws.open_uniform(key, (3,), begin)
            k = jnp.searchsorted(sums, u * sums[-1], method="compare_all")
            y = begin + cell * k + (jnp.trunc(cell * v) if integrand.discrete else cell * v)
            return y, ~(jnp.log(w) > g(y) - roof[k])

        return draws.by_rejection(key, (), begin, propose)

    (first, second), cells, table = random.split(key), SIDES * length / NODES, None
    masses = jnp.exp(log_mass - log_mass.max()).cumsum()
    chosen = jnp.searchsorted(masses, draws.open_uniform(first, (count,), start) * masses[-1])
    steps, sides = jnp.divmod(chosen, 2)
    if count > log_mass.size:  # the draws then share their panels' roofs
        blank = (jnp.zeros((*start.shape, NODES), start.dtype),) * 2
        last = jnp.where(jnp.isfinite(integral.log), steps.max(), -1)
        _, table = lax.while_loop(lambda state: anywhere(state[0] <= last), tabulate, (0, blank))
    y = lax.map(in_panel, (random.split(second, count), steps, sides), batch_size=_AT_ONCE)
    x = jnp.clip(integrand.chart.x(y)[0], integrand.low, integrand.high)
    return jnp.where(jnp.isfinite(integral.log), x, jnp.nan)
