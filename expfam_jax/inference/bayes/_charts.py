"""Coordinates z in which a posterior is about standardised, and z[0] decides the named entry."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid
from jax.scipy.special import logit
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core.definition import ravel
from expfam_jax.inference.bayes._target import Point, Target

LogDensity = Callable[[Point], tuple[Array, Array]]  # with its rounding
_Entries = Float[Array, " entries"]  # the named parameters, flattened


class Chart(NamedTuple):
    log_density: LogDensity
    values: Callable[[Array], _Entries]  # of z[0]
    log_volume: Float[Array, ""]  # of a unit of z


def natural_chart(target: Target) -> Chart:
    """Linear in η. It has `values` where there is one parameter."""
    return Chart(
        lambda z: target.log_density(target.point(z)),
        lambda z: ravel(target.params(target.point(z[None]))),
        target.log_volume,
    )


def _kinds(target: Target) -> np.ndarray:
    """The declared range of each named entry."""
    ranges, params = dict(target.definition.ranges), target.definition.params(target.peak)
    return np.array(
        [ranges.get(name, "") for name in params for _ in range(ravel(params[name]).size)]
    )


def has_named_charts(target: Target) -> bool:
    """Whether the named parameters can serve as two coordinates: a pair, or three shares."""
    definition, kinds = target.definition, _kinds(target)
    are_shares = target.named_layout.shapes == ((3,),) and (kinds == "probability").all()
    return (len(kinds) == 2 or are_shares) and bool(
        definition.to_natural or not definition.to_params
    )


def _unbounded(
    kinds: np.ndarray, first: Int[Array, ""]
) -> tuple[Callable[[_Entries], Point], Callable[[Point], _Entries]]:
    """From the named entries, with this one `first`, to two unbounded numbers; and back."""
    if len(kinds) == 3:

        def from_odds(y: Point) -> _Entries:
            return jnp.append(sigmoid(y[0]), sigmoid(-y[0]) * sigmoid(jnp.stack([y[1], -y[1]])))

        return lambda p: jnp.log(p[:2] / jnp.stack([p[1] + p[2], p[2]])), from_odds
    ranges = [jnp.roll(kinds == kind, -first) for kind in ("positive", "probability")]
    return (
        lambda named: jnp.select(ranges, [jnp.log(named), logit(named)], named),
        lambda y: jnp.select(ranges, [jnp.exp(y), sigmoid(y)], y),
    )


def _are_angles(natural: Callable[[Point], Point], y: Point) -> Bool[Array, "2"]:
    def change(turn: float) -> Array:
        return jnp.abs(jax.vmap(natural)(y + turn * jnp.eye(2, dtype=y.dtype)) - natural(y)).sum(1)

    return change(2 * math.pi) < 1e-4 * change(math.pi)


def named_chart(target: Target, first: Int[Array, ""]) -> Chart:
    """Of two parameters, with one named entry along z[0]. An angle spans the mode ± π."""
    definition, dtype = target.definition, target.mass.dtype
    to_line, to_named = _unbounded(_kinds(target), first)

    def named(point: Point) -> _Entries:
        return jnp.roll(ravel(definition.params(target.layout.unravel(point))), -first)

    def natural(y: Point) -> Point:
        return ravel(definition.natural(target.named_layout.unravel(jnp.roll(to_named(y), first))))

    def coordinates(z: Point) -> Point:
        return to_line(named(target.point(z)))

    beside = jnp.full(2, 0.1, dtype)  # polar coordinates are singular at a mode of 0
    middle, centre = coordinates(0 * beside), coordinates(beside)
    u, v = jax.jacfwd(coordinates)(beside)
    width, is_angle = jnp.hypot(*u), _are_angles(natural, centre)
    lean, rest = (u / width * v).sum(), jnp.abs(u[0] / width * v[1] - u[1] / width * v[0])

    def place(z: Point) -> Point:
        return centre + jnp.stack([width * z[0], lean * z[0] + rest * z[1]])

    def log_density(z: Point) -> tuple[Array, Array]:
        y = place(z)
        eta, ((a, b), (c, d)) = natural(y), jax.jacfwd(natural)(y)
        log, noise = target.log_density(eta)
        log += jnp.log(jnp.abs(a * d - b * c))
        # Each η must count once, though an angle comes round and a sign may be lost.
        mirrored = (named(eta) * to_named(y) < 0)[:2]
        again = jnp.where(is_angle, jnp.abs(y - middle) > math.pi, mirrored).any()
        return jnp.where(jnp.isfinite(log) & ~again, log, -jnp.inf), noise

    def values(z: Array) -> _Entries:
        found, free = to_named(place(jnp.stack([z, 0 * z])))[:1], ravel(target.free)
        if definition.to_params:
            return jnp.where(free.all(), found, jnp.nan)
        return jnp.where(free[first], found, middle[0])  # a redundant entry is held, as in `fit`

    return Chart(log_density, values, jnp.log(width) + jnp.log(rest))
