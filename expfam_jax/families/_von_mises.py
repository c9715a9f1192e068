"""The von Mises distribution of angles."""

import math

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.centring import Params
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.bessel import log_i0_sqrt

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
    """Parameters `loc` in [−π, π] and `concentration`, with T = (cos x, sin x) of x in radians."""
    return Family(
        log_partition=lambda eta: log_i0_sqrt(eta[0] ** 2 + eta[1] ** 2),
        statistic=lambda x: (jnp.cos(x), jnp.sin(x)),
        log_base_measure=lambda x: -math.log(2 * math.pi),
        support=support.interval(),
        sampler=_draw,
        to_params=_params,
        to_natural=lambda loc, concentration: (
            concentration * jnp.cos(loc),
            concentration * jnp.sin(loc),
        ),
        ranges={"concentration": "positive"},
        start=_start,
        minimal=True,
        boundary=Boundary.constant_data(lambda t: _params(t) | {"concentration": jnp.inf}),
    )
