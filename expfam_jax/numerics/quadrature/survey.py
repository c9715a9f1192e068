"""Finding the mass. A peak of exp(g) may be narrow, but g slopes towards it from far away."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from expfam_jax.numerics.loops import anywhere
from expfam_jax.numerics.quadrature.integrand import Integrand, Parts, add_up, against

SIDES = np.array([-1, 1], np.int8)

_CELLS = 32
_MAX_ZOOMS = 40
_CLOSE_RUNGS, _FAR_RUNGS = 48, 16
_RUNG = math.log(2) / 2  # a second peak of a polynomial cannot hide between rungs so close
_SHORT = 40  # widths
_FIRST_DROP = 16  # one panel resolves about this fall in g


class Bulk(NamedTuple):
    """A point in y amid the mass, and a length over which g changes little there."""

    centre: Float[Array, ""]
    width: Float[Array, ""]


class Extent(NamedTuple):
    """For each side of the centre."""

    reach: Float[Array, "2"]  # beyond it there is no mass
    stride: Float[Array, "2"]  # the length for a first panel
    bounded: Bool[Array, "2"]  # if not, the sum or integral diverges, or cannot be shown not to


def negligible(dtype: np.dtype) -> float:
    """A fall in g past which nothing counts."""
    return 4 - math.log(jnp.finfo(dtype).eps)


def find_bulk(integrand: Integrand) -> Bulk:
    """Zoom in on the greatest mass: first by orders of magnitude, then on an even grid."""
    info, evaluate = jnp.finfo(integrand.dtype), integrand.evaluator()
    low, high = integrand.limits
    anchor = jnp.clip(0, low, high)
    has_units = integrand.chart.is_identity and not integrand.discrete
    unit = jnp.maximum(4 * info.eps * jnp.abs(anchor), info.tiny / info.eps if has_units else 1)
    unit = jnp.where(jnp.isfinite(high - low) & has_units, high - low, unit)
    far = info.max / 4 if has_units else unit * 2.0**52
    grid, index = jnp.linspace(0, 1, _CELLS + 1, dtype=info.dtype), jnp.arange(_CELLS + 1)

    def magnitude(y: Array) -> Array:
        return jnp.sign(y - anchor) * (jnp.log(jnp.abs(y - anchor) + unit) - jnp.log(unit))

    def zoom(state: Any) -> Any:
        turn, active, left, right, *bulk = state
        even = right - left <= 4 * (jnp.abs(jnp.clip(anchor, left, right) - anchor) + unit)
        z = magnitude(left) * (1 - grid) + magnitude(right) * grid
        spread = anchor + jnp.sign(z) * (jnp.exp(jnp.abs(z) + jnp.log(unit)) - unit)
        y = jnp.clip(jnp.where(even, left * (1 - grid) + right * grid, spread), left, right)
        y = y.round() if integrand.discrete else y
        parts = evaluate(y)
        mass = integrand.exponent(parts) + jnp.where(even, 0, jnp.abs(z))
        overflows, mass = jnp.isnan(mass), jnp.where(jnp.isnan(mass), -jnp.inf, mass)
        best = jnp.where(mass == mass.max(), index.astype(y.dtype), 0).max().astype(int)
        around = jnp.clip(best + jnp.arange(-1, 2), 0, _CELLS)
        y, mass, rounding = y[around], mass[around], integrand.rounding(parts)[best]
        width = jnp.maximum(y[1] - y[0], y[2] - y[1])
        level = mass[1] - jnp.minimum(mass[0], mass[2]) <= 2 + 8 * rounding
        found = level & (even | (z[1] - z[0] < 0.5))
        found |= width <= jnp.maximum(4 * info.eps * jnp.abs(y[1]), integrand.discrete)
        hopeless = ~(mass[1] < 1 / info.eps) | (mass[1] == -jnp.inf) | (jnp.abs(y[1]) > far / 2)
        # Mass that piles up against an overflow goes on beyond it.
        centre = jnp.where((mass[1] < 1 / info.eps) & ~overflows[around].any(), y[1], jnp.nan)
        bulk = [jnp.where(active, new, old) for new, old in zip((centre, width), bulk, strict=True)]
        return turn + 1, active & ~found & ~hopeless, y[0], y[2], *bulk

    window = jnp.maximum(low, anchor - far), jnp.minimum(high, anchor + far)
    *_, centre, width = lax.while_loop(
        lambda state: anywhere(state[1]) & (state[0] < _MAX_ZOOMS),
        zoom,
        (0, jnp.asarray(True), *window, anchor, unit),
    )
    return Bulk(centre, jnp.maximum(width, 1 if integrand.discrete else info.tiny))


def _will_turn(integrand: Integrand, parts: Parts, g: Float[Array, "2 rungs"]) -> Bool[Array, "2"]:
    """Whether the terms that raise g still gain on the others where the floats end.

    The sum of exp(−x + x log x / 1000) diverges, though its terms fall as far as floats go.
    """
    index = jnp.arange(g.shape[1], dtype=g.dtype)
    last = jnp.where(jnp.isfinite(g), index, 1).max(1).astype(int)[:, None]
    rungs = jnp.arange(2)[:, None], last + jnp.arange(-1, 1)
    pairs = zip(integrand.factors, parts, strict=True)
    terms = [against(c, p) * (p[:, *rungs] - p[..., :1]) for c, p in pairs]
    up, down = (add_up([jnp.maximum(sign * term, 0) for term in terms]) for sign in (1, -1))
    ratio = up / down
    return (ratio[:, 1] > 1.15 * ratio[:, 0]) & (ratio[:, 0] > 0)


def _climb_ladder(integrand: Integrand, bulk: Bulk) -> Extent:
    """Look outward along a ladder for mass, or for a rise in g that could lead to some."""
    info, limits = jnp.finfo(integrand.dtype), integrand.limits[:, None]
    far = info.max / 4 if integrand.chart.is_identity else 1 / info.eps
    close = _RUNG * (_CLOSE_RUNGS - 1)
    last = jnp.maximum(math.log(far) - jnp.log(bulk.width), close + 1)
    leaps = (last / close) ** (jnp.arange(1, _FAR_RUNGS + 1, dtype=info.dtype) / _FAR_RUNGS)
    near = _RUNG * np.arange(_CLOSE_RUNGS)
    logs = jnp.concatenate([jnp.asarray(near, info.dtype), close * leaps])
    beyond_near = jnp.exp(close * leaps + jnp.log(bulk.width))
    steps = jnp.asarray([0, *np.exp(near)], info.dtype)
    distance = jnp.minimum(jnp.concatenate([bulk.width * steps, beyond_near]), far)
    y = jnp.clip(bulk.centre + SIDES[:, None] * distance, *limits)
    y = y.round() if integrand.discrete else y
    parts = integrand.evaluator()(y)
    g, rounding = integrand.exponent(parts), integrand.rounding(parts)
    g = g - g[:, :1]
    overtaken = _will_turn(integrand, parts, g) & jnp.isinf(limits[:, 0])

    before, g, y, distance = g[:, :-1], g[:, 1:], y[:, 1:], distance[1:]
    rises = g > before + 16 * (rounding[:, 1:] + rounding[:, :-1])
    counts = rises | (g + logs > -negligible(info.dtype)) & (y != limits)
    index = jnp.arange(len(distance), dtype=info.dtype)
    beyond = jnp.where(counts, index + 1, 0).max(1).astype(int)
    pick = jnp.arange(2), jnp.minimum(beyond, len(distance) - 1)
    bounded = (beyond < len(distance)) | (y[pick] == limits[:, 0])
    # Short of an overflow the mass may yet end, unless it is still climbing.
    bounded &= ~(jnp.isnan(g[pick]) & (before[pick] > negligible(info.dtype)))
    stride = jnp.where(g > -_FIRST_DROP, distance, bulk.width).max(1)
    return Extent(y[pick], jnp.minimum(stride, 256 * bulk.width), bounded & ~overtaken)


def find_extent(integrand: Integrand, bulk: Bulk) -> Extent:
    """A range of few widths is simply covered, which costs less than looking."""
    low, high = limits = integrand.limits
    short = high - low <= _SHORT * bulk.width
    whole = Extent(limits, jnp.full(2, _SHORT * bulk.width), jnp.full(2, True))

    def look() -> Extent:
        return jax.tree.map(partial(jnp.where, short), whole, _climb_ladder(integrand, bulk))

    return lax.cond(anywhere(~short), look, lambda: whole)
