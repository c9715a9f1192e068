"""The von Mises distribution of angles, and the von Mises-Fisher of unit vectors."""

import math

import jax
import jax.numpy as jnp
from jax import lax, random
from jaxtyping import Array, Float, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.centring import Params
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.numerics import draws
from expfam_jax.numerics.linalg import add_entries
from expfam_jax.numerics.refine import refine
from expfam_jax.numerics.special.bessel import log_i0_sqrt, log_iv_sqrt
from expfam_jax.numerics.special.series import polynomial

_Pair = tuple[Array, Array]


def _params(eta: _Pair) -> Params:
    return {"loc": jnp.arctan2(eta[1], eta[0]), "concentration": jnp.hypot(*eta)}


def _start(t: _Pair) -> _Pair:
    """From κ ≈ R (2 − R²) / (1 − R²), for the mean resultant length R."""
    factor = 1 + 1 / (1 - t[0] ** 2 - t[1] ** 2)
    return factor * t[0], factor * t[1]


def _draw(key: PRNGKeyArray, eta: _Pair, shape: tuple[int, ...]) -> Array:
    loc, concentration = _params(eta).values()
    angle = loc + draws.von_mises(key, concentration, shape)
    return angle - 2 * math.pi * jnp.round(angle / (2 * math.pi))


@family_factory()
def von_mises() -> Family:
    """Parameters `loc` in [−π, π] and `concentration`, for x in radians. T = (cos x, sin x)."""
    return Family(
        log_partition=lambda eta: log_i0_sqrt(eta[0] ** 2 + eta[1] ** 2),
        statistic=lambda x: (jnp.cos(x), jnp.sin(x)),
        log_base_measure=lambda x: -math.log(2 * math.pi),
        support=support.circle(),
        sampler=_draw,
        to_params=_params,
        to_natural=lambda loc, concentration: (
            concentration * jnp.cos(loc),
            concentration * jnp.sin(loc),
        ),
        ranges={"loc": "angle", "concentration": "positive"},
        start=_start,
        minimal=True,
        boundary=Boundary.constant_data(lambda t: _params(t) | {"concentration": jnp.inf}),
    )


def _unit(x: Float[Array, " d"]) -> Float[Array, " d"]:
    return x * (1 / jnp.sqrt(add_entries(x * x)))


def _direction(x: Float[Array, " d"]) -> Float[Array, " d"]:
    """`_unit` for a row of the support, where a short series is exact and much faster.

    A length that is off by float32's rounding would swamp 1 − R at a high concentration.
    """
    if len(x) < 2:
        raise ValueError(f"A direction needs at least 2 coordinates, not {len(x)}.")
    return x * polynomial((1, -1 / 2, 3 / 8, -5 / 16), add_entries(x * x) - 1)


def _polar(eta: Float[Array, " d"]) -> Params:
    """The uniform distribution gets the first axis for its direction."""
    square, axis = add_entries(eta * eta), (jnp.arange(len(eta)) == 0).astype(eta.dtype)
    length = jnp.sqrt(square)
    return {"direction": jnp.where(square == 0, axis, eta / length), "concentration": length}


def _closed_form(t: Float[Array, " d"]) -> Params:
    """η is a multiple of t, so one equation is left in any dimension."""
    d = len(t)
    # Polar coordinates have no derivative at the origin, but do a rounding's rounding away.
    nudge = jnp.finfo(t.dtype).eps ** 2
    t += jnp.where((add_entries(t * t) < nudge**2 / 4) & (jnp.arange(d) == 0), nudge, 0)
    square = add_entries(t * t)
    slope = jax.grad(lambda square: log_iv_sqrt(d / 2 - 1, square))
    start = (d - square) / jnp.where(square < 1, 1 - square, jnp.nan)  # within 7%
    return _polar(t * refine(lambda factor: 2 * factor * slope(factor**2 * square) - 1, start))


def _draw_half_angle(key: PRNGKeyArray, kappa: Array, d: int, shape: tuple[int, ...]) -> Array:
    """tan²(θ/2) for the angle θ to the mean direction, in which Wood's method does not cancel."""
    b = (d - 1) / (2 * kappa + jnp.hypot(2 * kappa, d - 1))

    def propose(key: PRNGKeyArray, size: tuple[int, ...]) -> tuple[Array, Array]:
        first, second = random.split(key)
        up, down = draws.gamma(first, (d - 1) / 2, (2, *size), b)
        y = (1 - b) * (up - down) / (2 * (down + b * up))
        accepted = (d - 1) * (jnp.log1p(y) - y) >= jnp.log(draws.open_uniform(second, size, b))
        return b * up / down, accepted

    return draws.by_rejection(key, shape, b, propose)


def _draw_vector(key: PRNGKeyArray, eta: Float[Array, " d"], shape: tuple[int, ...]) -> Array:
    (direction, kappa), (first, second) = _polar(eta).values(), random.split(key)
    half = _draw_half_angle(first, lax.stop_gradient(kappa), len(eta), shape)[..., None]
    angle = 2 * jnp.arctan(jnp.sqrt(half))
    across = random.normal(second, (*shape, len(eta) - 1), eta.dtype)
    across /= jnp.linalg.norm(across, axis=-1, keepdims=True)
    # Draw about the farther end of the first axis, and reflect that onto the direction.
    sign = jnp.where(direction[0] < 0, -1, 1)
    x = jnp.concatenate([-sign * jnp.cos(angle), jnp.sin(angle) * across], axis=-1)
    mirror = _unit(direction.at[0].add(sign))
    return x - 2 * mirror * (x * mirror).sum(-1, keepdims=True)


@family_factory()
def von_mises_fisher() -> Family:
    """Parameters `direction` and `concentration`, for unit vectors of 2 or more entries. T = x.

    The density is with respect to area on the sphere, and η = concentration · direction.
    """
    return Family(
        log_partition=lambda eta: log_iv_sqrt(len(eta) / 2 - 1, add_entries(eta * eta)),
        statistic=_direction,
        event_ndim=1,
        log_base_measure=lambda x: (
            math.lgamma(len(x) / 2) - math.log(2) - len(x) / 2 * math.log(math.pi)
        ),
        support=support.sphere(),
        sampler=_draw_vector,
        to_params=_polar,
        to_natural=lambda direction, concentration: concentration * _unit(direction),
        ranges={"concentration": "positive"},
        closed_form=_closed_form,
        boundary=Boundary.constant_data(lambda t: {"direction": t, "concentration": jnp.inf}),
    )
