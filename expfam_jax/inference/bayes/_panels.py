"""The integral of exp(g) over a line, by splitting whichever panel is least resolved.

`numerics.quadrature` marches over a support whose ends are known, and keeps no values. Here the
ends lie wherever A or a prior puts them, g may itself be such an integral, and quantiles are read
from the panels. The line's variable is z = sinh u, so that a few panels in u span every scale.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp
from jaxtyping import Array, Float, Int

from expfam_jax.numerics.loops import anywhere
from expfam_jax.numerics.quadrature.partial import antiderivative, series_at
from expfam_jax.numerics.quadrature.rules import NODES, Rule, lobatto

_STEEP = 4  # a fall in g from one node to the next, within which a peak could hide
_SHEER = 700  # one that is as good as the density's end


class Doubts(NamedTuple):
    """Each is a share of the mass."""

    noise: Array  # what rounding may have changed
    error: Array  # what the panels have not resolved
    rim: Array  # what lies so far out that there may be any amount beyond


class Mass(NamedTuple):
    """Of a point, a panel or a line."""

    log: Array
    doubts: Doubts
    top: Array  # the greatest log-density that was met
    at: Float[Array, "... d"]  # and where


class Grid(NamedTuple):
    edges: tuple[float, ...]  # of the first panels, in u, outward on both sides
    splits: int  # with none the line ends at the last edge, and else where the floats give out
    tolerance: float
    wary: bool  # of a narrow peak whose nodes are all negligible
    one_by_one: bool  # for a g that loops, where every node would wait for the slowest


class Panels(NamedTuple):
    start: Float[Array, " panels"]
    length: Float[Array, " panels"]
    cut: Float[Array, " panels"]  # the share of its length at which to split it
    log_error: Float[Array, " panels"]
    logs: Float[Array, "panels nodes"]  # of the density in u
    mass: Mass

    @property
    def z(self) -> Float[Array, "panels nodes"]:
        return jnp.sinh(self.start[:, None] + self.length[:, None] * _rule(self.start).nodes)

    @property
    def log_weights(self) -> Float[Array, "panels nodes"]:
        return self.logs + jnp.log(self.length[:, None] * _rule(self.start).weights)

    def total(self) -> Mass:
        whole = _added(self.mass)
        excess = jnp.nan_to_num(logsumexp(self.log_error) - whole.log, nan=-jnp.inf)
        error = whole.doubts.error + jnp.exp(jnp.minimum(excess, 30))
        return whole._replace(doubts=whole.doubts._replace(error=error))

    def quantile(self, q: Float[Array, " q"]) -> Float[Array, " q"]:
        """In z, by bisection on the integral of the polynomial through one panel's nodes."""
        order, total = jnp.argsort(self.start), logsumexp(self.mass.log)
        shares = jnp.exp(self.mass.log[order] - total)
        ends = shares.cumsum()
        place = jnp.searchsorted(ends, q * ends[-1], method="compare_all")
        panel, wanted = order[place], q * ends[-1] - (ends - shares)[place]
        density = self.length[panel, None] * jnp.exp(self.logs[panel] - total)
        series = density @ jnp.asarray(antiderivative(), q.dtype)

        def halve(step: Array, share: Array) -> Array:
            short = series_at(series, share) < wanted
            return share + jnp.ldexp(jnp.where(short, 1, -1).astype(q.dtype), -2 - step)

        share = lax.fori_loop(0, jnp.finfo(q.dtype).nmant, halve, jnp.full_like(q, 0.5))
        return jnp.sinh(self.start[panel] + self.length[panel] * share)


def _rule(like: Array) -> Rule:
    return Rule(*(jnp.asarray(part, like.dtype) for part in lobatto()))


def _reach(dtype: Any) -> float:
    return -2 * math.log(jnp.finfo(dtype).eps)


def _added(parts: Mass) -> Mass:
    level = parts.log.max()
    sizes = jnp.exp(parts.log - jnp.where(level > -jnp.inf, level, 0))
    total, best = sizes.sum(), parts.top.argmax()
    doubts = (
        jnp.where(sizes > 0, sizes * d, 0).sum() / jnp.maximum(total, 1) for d in parts.doubts
    )
    return Mass(level + jnp.log(total), Doubts(*doubts), parts.top[best], parts.at[best])


def _where_to_cut(g: Float[Array, " nodes"]) -> Float[Array, ""]:
    """Close beside a spike or the density's end, which closes in faster than halving does."""
    best, outside = g.argmax(), g < g.max() - _SHEER
    ledges = jnp.where(outside[1:] != outside[:-1], jnp.maximum(g[1:], g[:-1]), -jnp.inf)
    has_spike, has_end = (g > g.max() - _STEEP).sum() <= 2, ledges.max() > g.max() - 15
    beside_spike = best + jnp.where(best < NODES // 2, 2, -2)
    beside_end = ledges.argmax() + (ledges.argmax() < NODES // 2)
    node = _rule(g).nodes[jnp.where(has_end, beside_end, beside_spike)]
    return jnp.where(has_spike | has_end, node, 0.5)


def _hidden_peak(g: Float[Array, " nodes"]) -> Float[Array, ""]:
    """How high g could rise between two nodes, where that is far above both."""
    widths, higher = jnp.diff(_rule(g).nodes), jnp.maximum(g[:-1], g[1:])
    slopes = jnp.pad(jnp.diff(g) / widths, 1, constant_values=jnp.nan)
    # A concave g lies below the lines through the cells on either side, where those are known.
    lines = jnp.stack([g[:-1] + slopes[:-2] * widths, g[1:] - slopes[2:] * widths])
    known = jnp.isfinite(lines)
    roofs = jnp.where(known.any(0), jnp.where(known, lines, jnp.inf).min(0), higher + _SHEER)
    # A narrow hump on a broad one is not concave, but one node stands above its neighbours.
    falls = jnp.stack([g[1:-1] - g[:-2], g[1:-1] - g[2:]])
    fall = jnp.where((falls >= 0).all(0) & (falls < jnp.inf), falls, 0).max(0)
    humps = jnp.where(fall > _STEEP, g[1:-1] + fall / 2, -jnp.inf)
    return jnp.maximum(jnp.where(roofs > higher + _STEEP, roofs, -jnp.inf).max(), humps.max())


def _over(grid: Grid, function: Callable[..., Any], *arguments: Array) -> Any:
    if grid.one_by_one:
        return lax.map(lambda one: function(*one), arguments)
    return jax.vmap(function)(*arguments)


def _panel(
    integrand: Callable[[Array, Array], Mass], grid: Grid, floor: Array, start: Array, length: Array
) -> Panels:
    rule, eps = _rule(start), jnp.finfo(start.dtype).eps
    u = start + length * rule.nodes
    z = jnp.sinh(u)
    log_slope = jnp.log1p(z * z) / 2
    points = _over(grid, integrand, z, floor - log_slope)
    rim = 0.9 * _reach(u.dtype) if grid.splits else grid.edges[-1] - 0.1
    g, on_rim = points.log + log_slope, jnp.abs(u) > rim
    doubts = points.doubts._replace(rim=jnp.maximum(points.doubts.rim, on_rim))
    mass = _added(points._replace(log=g + jnp.log(length * rule.weights), doubts=doubts))

    f = jnp.where(g > -jnp.inf, length * jnp.exp(g - mass.log), 0)
    unresolved = jnp.maximum(jnp.abs((rule.even * f).sum()), jnp.abs((rule.odd * f).sum()))
    unresolved = jnp.maximum(unresolved - 4 * (mass.doubts.noise + eps), 0)
    log_error = mass.log + jnp.log(unresolved)
    if grid.wary:  # a fall that outlasts many splits is a jump
        hidden = _hidden_peak(g) + jnp.log(length / NODES)
        log_error = jnp.where(
            (hidden > log_error) & (length**2 > eps * start**2), hidden, log_error
        )
    return Panels(start, length, _where_to_cut(g), log_error, g, mass)


def integrate(
    integrand: Callable[[Array, Array], Mass], grid: Grid, floor: Float[Array, ""]
) -> Panels:
    """The panels of `integrand(z, floor)`. A log mass far below `floor` is not resolved."""
    dtype, reach = floor.dtype, _reach(floor.dtype)
    if not grid.splits:
        edges = np.unique([*grid.edges, *np.negative(grid.edges)])
        spans = jnp.asarray([edges[:-1], np.diff(edges)], dtype)
        return _over(grid, functools.partial(_panel, integrand, grid, floor), *spans)
    edges = np.array([*(edge for edge in grid.edges if edge < reach), reach])
    first = jnp.asarray(np.stack([-edges[1:], edges[:-1], *[np.diff(edges)] * 2], 1), dtype)
    eps = float(jnp.finfo(dtype).eps)
    log_tolerance = math.log(max(grid.tolerance, 8 * eps))

    @jax.jit
    def pair(floor: Array, start: Array, length: Array) -> Panels:
        return _over(grid, functools.partial(_panel, integrand, grid, floor), start, length)

    def worth_splitting(panels: Panels) -> Float[Array, " panels"]:
        divisible = panels.length > 16 * eps * jnp.abs(panels.start)
        return jnp.where(divisible, panels.log_error, -jnp.inf)

    def advance(state: tuple[Int[Array, ""], Array, Panels]) -> tuple[Array, Array, Panels]:
        """Lay two of the first panels, or after those the two parts of the worst one."""
        step, level, panels = state
        worst, early = worth_splitting(panels).argmax(), step < len(first)
        start, length = panels.start[worst], panels.length[worst]
        cut = start + length * panels.cut[worst]
        parts = jnp.stack([start, cut, cut - start, start + length - cut])
        found = pair(level - math.log(reach), *jnp.where(early, first[step], parts).reshape(2, 2))
        slots = jnp.where(early, step, worst), len(first) + step
        panels = jax.tree.map(lambda a, b: a.at[slots[0]].set(b[0]), panels, found)
        panels = jax.tree.map(lambda a, b: a.at[slots[1]].set(b[1]), panels, found)
        return step + 1, jnp.maximum(logsumexp(panels.mass.log), floor), panels

    def goes_on(state: tuple[Int[Array, ""], Array, Panels]) -> Array:
        step, level, panels = state
        rough = anywhere(worth_splitting(panels).max() > level + log_tolerance)
        return (step < len(first)) | rough & (step < len(first) + grid.splits)

    shapes = pair.eval_shape(floor, *first[0].reshape(2, 2))
    count = 2 * len(first) + grid.splits
    blank = jax.tree.map(lambda a: jnp.zeros((count, *a.shape[1:]), a.dtype), shapes)
    none = blank.log_error - jnp.inf
    blank = blank._replace(log_error=none, mass=blank.mass._replace(log=none, top=none))
    return lax.while_loop(goes_on, advance, (jnp.int32(0), floor, blank))[2]
