"""Exact draws from an integrand, by rejection under a step function over its panels."""

from collections.abc import Callable
from typing import NamedTuple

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
_WORTH_A_TABLE = 256  # draws


class _Cells(NamedTuple):
    """Each panel, cut into `NODES` equal cells."""

    start: Float[Array, " panels"]
    width: Float[Array, " panels"]  # of a cell, with the sign of the panel's side
    log_mass: Float[Array, " panels"]
    log_density: Callable[[Array], Array]  # normalised
    discrete: bool

    def roofs(self, panel: Array) -> Float[Array, " cells"]:
        """The mass under the step function in each cell."""
        width = self.width[panel]
        edges = self.log_density(
            self.start[panel] + width * jnp.arange(NODES + 1, dtype=width.dtype)
        )
        roof = jnp.maximum(edges[:-1], edges[1:]) + _HEADROOM
        roof = jnp.where(self.discrete & (jnp.abs(width) == 1), edges[:-1], roof)
        return jnp.where(self.log_mass[panel] > -jnp.inf, jnp.exp(roof + self.log_width(panel)), 0)

    def log_width(self, panel: Array) -> Array:
        return jnp.log(jnp.abs(self.width))[panel]

    def draw(
        self, key: PRNGKeyArray, shape: tuple[int, ...], sums: Array, total: Array, first: Array
    ) -> Float[Array, "*shape"]:
        """From the cells of the panels from `first` on, given the running `sums` of their roofs."""
        used = jnp.isfinite(sums[::NODES]).sum(dtype=jnp.int32) * NODES

        def propose(key: PRNGKeyArray, size: tuple[int, ...]) -> tuple[Array, Array]:
            u, v, w = lax.optimization_barrier(draws.open_uniform(key, (3, *size), total))
            k = _place(sums, used, u * total)
            panel, roof = first + k // NODES, sums[k] - jnp.where(k > 0, sums[k - 1], 0)
            width = self.width[panel]
            within = jnp.trunc(width * v) if self.discrete else width * v
            y = self.start[panel] + width * (k % NODES).astype(v.dtype) + within
            return y, w * roof <= jnp.exp(self.log_density(y) + self.log_width(panel))

        return draws.by_rejection(key, shape, total, propose)


def _place(sums: Array, used: Array, targets: Array) -> Array:
    """`searchsorted`, in only as many steps as the `used` part of the table needs."""

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        stride, k = state
        below = sums.at[k + stride - 1].get(mode="clip", wrap_negative_indices=False) < targets
        return stride // 2, k + stride * below

    start = 1 << (31 - lax.clz(used - 1)), jnp.zeros(targets.shape, jnp.int32)
    return lax.while_loop(lambda state: anywhere(state[0] > 0), halve, start)[1]


def _from_table(key: PRNGKeyArray, cells: _Cells, count: int, known: Array) -> Array:
    """All the draws share one step function."""
    index = jnp.arange(len(cells.start), dtype=jnp.int32)
    last = jnp.where(known & (cells.log_mass > -jnp.inf), index, -1).max()

    def tabulate(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        panel, total, table = state
        sums = total + cells.roofs(panel).cumsum()
        return panel + 1, sums[-1], lax.dynamic_update_index_in_dim(table, sums, panel, 0)

    blank = jnp.full((len(index), NODES), jnp.inf, cells.start.dtype)
    start = jnp.int32(0), jnp.where(known, 0, jnp.nan).astype(blank.dtype), blank
    _, total, table = lax.while_loop(lambda state: anywhere(state[0] <= last), tabulate, start)
    return cells.draw(key, (count,), table.ravel(), total, index[0])


def _panel_by_panel(key: PRNGKeyArray, cells: _Cells, count: int, known: Array) -> Array:
    """Each draw picks a panel by its mass, and needs the step function only there."""

    def one(key: PRNGKeyArray, panel: Array) -> Array:
        sums = cells.roofs(panel).cumsum()
        return cells.draw(key, (), sums, jnp.where(known, sums[-1], jnp.nan), panel)

    first, second = random.split(key)
    masses = jnp.exp(cells.log_mass - cells.log_mass.max()).cumsum()
    chosen = jnp.searchsorted(masses, draws.open_uniform(first, (count,), masses) * masses[-1])
    return jax.vmap(one)(random.split(second, count), chosen)


def draw(key: PRNGKeyArray, integrand: Integrand, count: int) -> Float[Array, " count"]:
    integrand = integrand.held()
    integral, evaluate = march(integrand, record=True), integrand.evaluator()
    assert integral.panels is not None
    start, length, log_mass = integral.panels
    low, high = integrand.limits

    def log_density(y: Array) -> Array:
        value = integrand.exponent(evaluate(y)) - integral.log
        inside = (y >= low) & (y <= high) if integrand.discrete else True
        return jnp.where(inside & ~jnp.isnan(value), value, -jnp.inf)

    width = length * SIDES / NODES
    cells = _Cells(start.ravel(), width.ravel(), log_mass.ravel(), log_density, integrand.discrete)
    known = jnp.isfinite(integral.log)
    y = (_from_table if count >= _WORTH_A_TABLE else _panel_by_panel)(key, cells, count, known)
    x = jnp.clip(integrand.chart.x(y)[0], integrand.low, integrand.high)
    return jnp.where(known, x, jnp.nan)
