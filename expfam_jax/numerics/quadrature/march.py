"""Adding up the mass, in panels that go outward from its centre on both sides at once."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.numerics.loops import anywhere, through_loops
from expfam_jax.numerics.quadrature import rules
from expfam_jax.numerics.quadrature.integrand import Integrand, Parts, against
from expfam_jax.numerics.quadrature.rules import NODES, Rule
from expfam_jax.numerics.quadrature.survey import (
    SIDES,
    Bulk,
    Extent,
    find_bulk,
    find_extent,
    negligible,
)
from expfam_jax.numerics.special.series import is_double

_MAX_STEPS = 512
_TERMWISE = 1024  # a statistic may single out a small count, so none of these is skipped
_STEEP = 4  # a rise in g from one node to the next, after which a peak could hide

_Sides = Float[Array, "2"]
_AtNodes = Float[Array, "2 nodes"]


class Panels(NamedTuple):
    start: Float[Array, "steps 2"]
    length: Float[Array, "steps 2"]
    log_mass: Float[Array, "steps 2"]  # up to a constant; −inf if the panel was refused


class Integral(NamedTuple):
    log: Float[Array, ""]  # NaN if it diverges, or if the steps ran out
    error: Float[Array, ""]  # what rounding may have done to `log`
    panels: Panels | None = None


class _Totals(NamedTuple):
    """Integrals, in units of the greatest density so far."""

    mass: Array
    spreads: list[Array]  # of each term's distance from its value at the centre
    error: Array


class _State(NamedTuple):
    step: Int[Array, ""]
    active: Bool[Array, "2"]
    position: _Sides
    stride: _Sides
    level: Float[Array, ""]  # the greatest g so far
    totals: _Totals
    panels: Panels | None


class _Panel(NamedTuple):
    rule: Rule
    length: _Sides
    y: _AtNodes
    parts: Parts  # less their values at the centre
    g: _AtNodes  # less the level
    density: _AtNodes

    def over(self, weights: _AtNodes, values: Float[Array, "*k 2 nodes"]) -> Array:
        return self.length * (weights * values).sum(-1)


def _for_integral(position: _Sides, stride: _Sides, limits: _Sides) -> tuple[Rule, _Sides]:
    rule = Rule(*(jnp.asarray(part, stride.dtype) for part in rules.lobatto()))
    # The length is rounded as the next panel's start will be, so that no gap opens.
    stride = jnp.abs(position + SIDES * stride - position)
    room = SIDES * (limits - position)
    return rule, jnp.where(room <= stride, room, stride)


def _for_sum(position: _Sides, stride: _Sides, limits: _Sides) -> tuple[Rule, _Sides]:
    room = lax.stop_gradient(SIDES * (limits - position) + 1)
    level = jnp.frexp(jnp.minimum(stride, room))[1] - 1
    row = jnp.clip(level, rules.FIRST_LEVEL - 1, rules.LAST_LEVEL) - (rules.FIRST_LEVEL - 1)
    rule = Rule(*(jnp.asarray(part, stride.dtype)[row] for part in rules.sums()))
    length = jnp.where(row == 0, NODES, jnp.ldexp(jnp.ones_like(stride), level))
    inside = rule.nodes * length[:, None] < room[:, None]
    return rule._replace(nodes=rule.nodes * inside, weights=rule.weights * inside), length


def _grain(integrand: Integrand, centre: Float[Array, ""]) -> Float[Array, ""]:
    """The rounding of x as a length in y, in units of the machine's precision."""
    chart = integrand.chart
    if chart.low is not None and chart.high is not None:
        return 4 * jnp.maximum(jnp.abs(chart.low), jnp.abs(chart.high)) / (chart.high - chart.low)
    x, log_slope = chart.x(centre)
    # Next to a singular end the rounding is made good, so the ratio overstates it.
    most = 0 if chart.is_identity else jnp.finfo(x.dtype).eps ** -0.4
    return jnp.minimum(jnp.abs(x) * jnp.exp(-log_slope), most)


def _judge(
    integrand: Integrand,
    bulk: Bulk,
    at_centre: Parts,
    panel: _Panel,
    before: _Totals,
    active: Array,
) -> tuple[_Totals, Bool[Array, "2"], Bool[Array, "2"], _Sides]:
    """The panels' own totals, whether each is resolved, whether it is no use, and its growth."""
    (rule, length, y, parts, g, f), info = panel, jnp.finfo(integrand.dtype)
    # The true error is about the square of this where g is smooth, and this at a kink or a jump.
    tolerance, cutoff = 1e-10 if is_double(g) else 1e-5, negligible(info.dtype)
    parts = [jnp.where(f > 0, part, 0) for part in parts[:-1]]
    mass = panel.over(rule.weights, f)
    spreads = [panel.over(rule.weights, f * jnp.abs(part)) for part in parts]
    sizes = [
        jnp.abs(c)[:, None] * mass + s for c, s in zip(at_centre, [*spreads, 0 * mass], strict=True)
    ]
    noise = integrand.rounding(sizes)
    blur = 0 * noise
    if not integrand.discrete:
        # A node's place is rounded too, which matters as much as the density varies.
        place = jnp.abs(y[:, 0]) + _grain(integrand, bulk.centre)
        noise += info.eps * place * jnp.abs(jnp.diff(f)).sum(1)
        # Next to an end that is not 0, a smooth term is a staircase of a few floats.
        x, log_slope = integrand.chart.x(bulk.centre)
        stairs = 0 if integrand.chart.is_identity else 4 * jnp.abs(x) * jnp.exp(-log_slope)
        blur = jnp.minimum(info.eps * (place / jnp.maximum(length, info.tiny) + stairs), 1)

    def with_both(before: Array, sides: Array) -> Array:
        return (before + jnp.where(active, sides, 0).sum(-1))[..., None]

    # On the way up to a second peak the level has risen, but its mass is yet to be counted.
    whole = jnp.maximum(with_both(before.mass, mass), 1e-9 * bulk.width)
    error = jnp.maximum(jnp.abs(panel.over(rule.even, f)), jnp.abs(panel.over(rule.odd, f)))
    resolved, empty = error <= tolerance * whole + 4 * noise, mass <= info.eps * whole
    # The means must be right too, even that of a term whose coefficient is 0.
    for part, so_far, spread, size in zip(parts, before.spreads, spreads, sizes, strict=False):
        rounding = info.eps * size + spread * (noise / jnp.maximum(mass, info.tiny) + blur)
        allowed = 10 * tolerance * with_both(so_far, spread) + 4 * rounding + info.tiny
        fits = jnp.abs(panel.over(rule.odd, f * part)) <= allowed
        resolved &= fits.all(0) | (mass < info.eps**2 * whole)
    rise = jnp.diff(g)
    peak = jnp.where((rise > _STEEP) & (rise < jnp.inf), g[:, 1:] + 4 * rise, -jnp.inf).max(1)
    # Past an overflow nothing is known, so the mass must have ended before it.
    edge = jnp.where(jnp.isnan(rise) & (g[:, :-1] > -jnp.inf), g[:, :-1], -jnp.inf).max(1)
    cliff = edge + jnp.log((jnp.abs(y[:, 0] - bulk.centre) + length) / whole) > -cutoff
    resolved &= (peak < -cutoff) & ~cliff
    growth = jnp.where(empty, 8, jnp.where(error < 1e-3 * tolerance * whole, 4, 2))
    if integrand.discrete:
        near_zero = jnp.abs(y[:, 0] + y[:, -1]) < length + 2 * _TERMWISE
        resolved = jnp.where(length == NODES, ~cliff, resolved & (empty | ~near_zero))
        growth = jnp.where((length == NODES) & ~empty, 1.25, growth)
    # A panel that cannot be cut further is taken as it is, unless that would show.
    lost = cliff | ~resolved & (error > 100 * tolerance * whole + 4 * noise)
    return _Totals(mass, spreads, noise), resolved, lost, growth


def march(integrand: Integrand, record: bool = False) -> Integral:
    """The integral, with forward derivatives only. The panels are placed without any."""
    info, held = jnp.finfo(integrand.dtype), integrand.held()
    evaluate, limits = integrand.evaluator(), integrand.limits

    # Each derivative traces this function anew, but passes over the parts that are jitted.
    @jax.jit
    def survey() -> tuple[Bulk, Extent, Parts]:
        bulk = find_bulk(held)
        return bulk, find_extent(held, bulk), held.evaluator()(bulk.centre)

    bulk, extent, at_centre = survey()
    judge = jax.jit(functools.partial(_judge, held, bulk, at_centre))
    lay_out = _for_sum if integrand.discrete else _for_integral
    ends = limits if integrand.discrete else jnp.where(extent.reach == limits, limits, extent.reach)

    def advance(state: _State) -> _State:
        position, active = state.position, state.active
        least = 8 * info.eps * jnp.maximum(jnp.abs(position), bulk.width)
        rule, length = lay_out(position, jnp.maximum(state.stride, least), ends)
        y = position[:, None] + (SIDES * length)[:, None] * rule.nodes
        parts = [p - against(c, p) for p, c in zip(evaluate(y), at_centre, strict=True)]
        g = integrand.exponent(parts)
        top = jnp.where(active[:, None] & (g < jnp.inf), lax.stop_gradient(g), -jnp.inf).max()
        level = jnp.maximum(state.level, top)
        # The mask keeps 0 × ∞ out of the derivatives.
        density = jnp.where(g - level > jnp.log(info.tiny), jnp.exp(g - level), 0)
        panel = _Panel(rule, length, y, parts, g - level, density)
        before = jax.tree.map(lambda total: total * jnp.exp(state.level - level), state.totals)
        found, resolved, lost, growth = judge(*lax.stop_gradient((panel, before)), active)
        span = lax.stop_gradient(length)
        accept = active & (resolved | (span <= jnp.maximum(2 * least, NODES * integrand.discrete)))
        stride = jnp.where(accept, jnp.maximum(span, state.stride) * growth, span / 3)
        if integrand.chart.is_identity and not integrand.discrete:
            to_zero = -SIDES * position  # where |x| has its kink
            stride = jnp.where(~accept & (to_zero > 0) & (to_zero < span), to_zero, stride)
        panels = state.panels
        if panels is not None:
            row = position, span, jnp.where(accept, jnp.log(found.mass) + level, -jnp.inf)
            panels = Panels(*(a.at[state.step].set(b) for a, b in zip(panels, row, strict=True)))
        found = found._replace(mass=panel.over(rule.weights, density) + jnp.where(lost, jnp.nan, 0))
        totals = jax.tree.map(lambda a, b: a + jnp.where(accept, b, 0).sum(-1), before, found)
        arrived = span >= SIDES * (extent.reach - position) + integrand.discrete
        active &= ~(accept & arrived) & jnp.isfinite(totals.mass)
        position = jnp.where(accept, position + SIDES * span, position)
        return _State(state.step + 1, active, position, stride, level, totals, panels)

    zero, blank = jnp.zeros((), info.dtype), jnp.zeros((_MAX_STEPS, 2), info.dtype)
    log_unit = integrand.exponent(at_centre)
    feasible = extent.bounded.all() & jnp.isfinite(log_unit) & (limits[0] <= limits[1])
    position = bulk.centre - (SIDES < 0) * integrand.discrete
    state = _State(
        step=jnp.int32(0),
        active=feasible & (SIDES * (limits - position) >= 0),
        position=position,
        stride=extent.stride,
        level=zero,
        totals=_Totals(zero, [jnp.zeros_like(part) for part in at_centre[:-1]], zero),
        panels=Panels(blank, blank, blank - jnp.inf) if record else None,
    )
    state = lax.while_loop(lambda s: anywhere(s.active) & (s.step < _MAX_STEPS), advance, state)
    log = log_unit + (state.level + jnp.log(state.totals.mass))
    log += jnp.where(feasible & ~state.active.any(), 0, jnp.nan)
    return Integral(log, lax.stop_gradient(state.totals.error / state.totals.mass), state.panels)


def integrate(integrand: Integrand) -> Integral:
    """The integral, with derivatives of any order in all that the integrand is made from."""
    return through_loops(lambda: march(integrand))
