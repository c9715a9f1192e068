"""The distributions in which T is exponential."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import random
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.centring import Centring
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.incomplete import Tails, with_complement
from expfam_jax.numerics.special.logexp import log1mexp


def exponential_tails(y: Array, log_y: Array) -> Tails:
    """The tails at y for a rate of 1. The logarithm serves where y may have underflowed."""
    small = y < jnp.finfo(y.dtype).eps
    return jnp.where(small, log_y, log1mexp(-jnp.where(small, 1, y))), -y


def _draw_mean(key: PRNGKeyArray, eta: Array, n: Array, shape: tuple[int, ...]) -> Array:
    """Of a statistic that is exponential, with the rate −η."""
    return draws.gamma(key, n, shape, eta) / (n * -eta)


def _all_at(point: Any) -> Callable[[Array, Array, Array], Array]:
    return lambda t, low, high: (t == 0) & (low >= point) & (high <= point)


@family_factory()
def exponential() -> Family:
    """Parameter `rate`, for x ≥ 0. T = x."""
    return Family(
        log_partition=lambda eta: -jnp.log(-eta),
        statistic=lambda x: x,
        log_base_measure=lambda x: 0.0,
        support=support.interval(0, closed=True),
        sampler=lambda key, eta, shape: random.exponential(key, shape, eta.dtype) / -eta,
        mean_sampler=_draw_mean,
        to_params=lambda eta: {"rate": -eta},
        to_natural=lambda rate: -rate,
        ranges={"rate": "positive"},
        closed_form=lambda t: {"rate": 1 / t},
        boundary=Boundary.least(0),
        centring=Centring(
            "scale",
            params=lambda p, _, scale: {"rate": p["rate"] / scale},
            statistic=lambda t, _, scale: t * scale,
            location=lambda p: 1 / p["rate"],
        ),
        sure_tails=True,
        log_tails=lambda eta, x: exponential_tails(-eta * x, jnp.log(-eta) + jnp.log(x)),
        inverse_cdf=lambda eta, q: jnp.log1p(-q) / eta,
    )


@family_factory(scale=support.interval(0))
def pareto(scale: ArrayLike = 1.0) -> Family:
    """Parameter `shape`, for x ≥ scale. T = log(x / scale)."""
    least: Any = scale

    def statistic(x: Array) -> Array:
        # The difference is exact near the minimum, where a rounded ratio would be all error.
        return jnp.log1p((x - least) / least)

    def log_tails(eta: Array, x: Array) -> Tails:
        overflows = jnp.isinf(x / least)
        near = statistic(jnp.where(overflows, least, x))
        t = jnp.where(overflows, jnp.log(x) - jnp.log(least), near)
        return with_complement((eta + 1) * t, False)

    def from_statistic(t: Array) -> Array:
        half = jnp.exp(t / 2)  # exp(t) can overflow where x does not
        return least * half * half

    return Family(
        log_partition=lambda eta: -jnp.log(-1 - eta),
        statistic=statistic,
        log_base_measure=lambda x: -jnp.log(least),
        support=support.interval(least, closed=True),
        sampler=lambda key, eta, shape: from_statistic(
            random.exponential(key, shape, eta.dtype) / (-1 - eta)
        ),
        mean_sampler=lambda key, eta, n, shape: _draw_mean(key, eta + 1, n, shape),
        to_params=lambda eta: {"shape": -1 - eta},
        to_natural=lambda shape: -1 - shape,
        ranges={"shape": "positive"},
        closed_form=lambda t: {"shape": 1 / t},
        boundary=Boundary(_all_at(least)),
        sure_tails=True,
        log_tails=log_tails,
        inverse_cdf=lambda eta, q: from_statistic(jnp.log1p(-q) / (eta + 1)),
    )


@family_factory(loc=support.interval())
def laplace(loc: ArrayLike = 0.0) -> Family:
    """Parameter `scale`, for any x. T = |x − loc|."""
    centre: Any = loc

    def draw(key: PRNGKeyArray, eta: Array, shape: tuple[int, ...]) -> Array:
        return centre - random.laplace(key, shape, eta.dtype) / eta

    def log_tails(eta: Array, x: Array) -> Tails:
        below = x < centre
        return with_complement(eta * jnp.where(below, centre - x, x - centre) - math.log(2), below)

    def inverse_cdf(eta: Array, q: Array) -> Array:
        below = q < 0.5
        distance = jnp.log(2 * jnp.where(below, q, 1 - q)) / eta
        return centre + jnp.where(below, -distance, distance)

    return Family(
        log_partition=lambda eta: -jnp.log(-eta),
        statistic=lambda x: jnp.abs(x - centre),
        log_base_measure=lambda x: -math.log(2),
        support=support.interval(),
        sampler=draw,
        mean_sampler=_draw_mean,
        to_params=lambda eta: {"scale": -1 / eta},
        to_natural=lambda scale: -1 / scale,
        ranges={"scale": "positive"},
        closed_form=lambda t: {"scale": t},
        boundary=Boundary(_all_at(centre)),
        sure_tails=True,
        log_tails=log_tails,
        inverse_cdf=inverse_cdf,
    )
