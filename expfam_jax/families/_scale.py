"""The scale families of which a power is gamma with a known shape."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.centring import Centring, Kind
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.families._exponential import exponential_tails
from expfam_jax.families._gamma import power_tails
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.erf import inverse_erf, log_erf_tails
from expfam_jax.numerics.special.incomplete import Tails


def _power_is_gamma(
    power: Any,
    shape: float,
    rate: float,
    statistic: Callable[[Array], Array],
    root: Callable[[Array], Array],
    kind: Kind = "scale",
    **particular: Any,
) -> Family:
    """The family in which (x / scale)^power is gamma. `statistic` is that power, `root` undoes it.

    `power` may be a fixed number.
    """

    def log_base_measure(x: Array) -> Array:
        constant, exponent = jnp.log(abs(power)) - math.lgamma(shape), shape * power - 1
        return constant + jnp.where(exponent == 0, 0, exponent * jnp.log(x))  # finite at x = 0

    def draw(key: PRNGKeyArray, eta: Array, size: tuple[int, ...]) -> Array:
        return root(draws.half_integer_gamma(key, shape, size, eta)) / root(-eta)

    defaults: dict[str, Any] = {
        "log_base_measure": log_base_measure,
        "support": support.interval(0),
    }
    return Family(
        log_partition=lambda eta: -shape * jnp.log(-eta),
        statistic=statistic,
        sampler=draw,
        mean_sampler=lambda key, eta, n, size: draws.gamma(key, n * shape, size, eta) / (n * -eta),
        to_params=lambda eta: {"scale": root(-rate / eta)},
        to_natural=lambda scale: -rate / statistic(scale),
        ranges={"scale": "positive"},
        closed_form=lambda t: {"scale": root(t * (rate / shape))},
        centring=Centring(
            kind,
            params=lambda p, _, scale: {"scale": p["scale"] * scale},
            statistic=lambda t, _, scale: t * statistic(scale),
            location=lambda p: p["scale"],
            log_base_measure=lambda t, _, scale: (shape * power - 1) * jnp.log(scale),
        ),
        **defaults | particular,
    )


def _length_of_normal_vector(dimension: int, **particular: Any) -> Family:
    return _power_is_gamma(2, dimension / 2, 0.5, jnp.square, jnp.sqrt, **particular)


@family_factory()
def half_normal() -> Family:
    """Parameter `scale`, for x ≥ 0. T = x²."""
    return _length_of_normal_vector(
        1,
        log_base_measure=lambda x: math.log(2 / math.sqrt(math.pi)),
        support=support.interval(0, closed=True),
        boundary=Boundary.least(0),
        sure_tails=True,
        log_tails=lambda eta, x: log_erf_tails(jnp.sqrt(-eta) * x),
        inverse_cdf=lambda eta, q: inverse_erf(q, 1 - q) / jnp.sqrt(-eta),
    )


@family_factory()
def rayleigh() -> Family:
    """Parameter `scale`, for x > 0. T = x²."""
    return _length_of_normal_vector(
        2,
        sure_tails=True,
        log_tails=lambda eta, x: exponential_tails(-eta * x * x, jnp.log(-eta) + 2 * jnp.log(x)),
        inverse_cdf=lambda eta, q: jnp.sqrt(-jnp.log1p(-q)) / jnp.sqrt(-eta),
    )


@family_factory()
def maxwell() -> Family:
    """Parameter `scale`, for x > 0. T = x²."""
    return _length_of_normal_vector(3, log_tails=lambda eta, x: power_tails(2, 1.5, -eta, x))


@family_factory()
def levy() -> Family:
    """Parameter `scale`, for x > 0: the location is 0. T = 1/x."""
    return _power_is_gamma(
        power=-1,
        shape=0.5,
        rate=0.5,
        statistic=jnp.reciprocal,
        root=jnp.reciprocal,
        kind="scale by least",
        sure_tails=True,
        log_tails=lambda eta, x: log_erf_tails(jnp.sqrt(-eta) / jnp.sqrt(x))[::-1],
        inverse_cdf=lambda eta, q: -eta / inverse_erf(1 - q, q) ** 2,
    )


@family_factory(shape=support.interval(0))
def weibull(shape: ArrayLike) -> Family:
    """Parameter `scale`, for x > 0, and for x = 0 if the shape is 1. T = x^shape.

    η is −scale^−shape, which leaves the dtype's range long before the scale does.
    """
    k: Any = shape

    def log_tails(eta: Array, x: Array) -> Tails:
        half = x ** (k / 2)  # the whole power can overflow where its product with η does not
        return exponential_tails(-eta * half * half, jnp.log(-eta) + k * jnp.log(x))

    return _power_is_gamma(
        power=k,
        shape=1,
        rate=1,
        statistic=lambda x: jnp.exp(k * jnp.log(x)),  # `pow` is slower, and h needs log x too
        root=lambda y: jnp.where(y < 0, jnp.nan, y ** (1 / k)),
        kind="scale by greatest",
        # At any other shape log h(0) is infinite, which makes a zero bad data.
        support=support.interval(0, closed=True),
        boundary=Boundary.least(0),
        sure_tails=True,
        log_tails=log_tails,
        inverse_cdf=lambda eta, q: (-jnp.log1p(-q)) ** (1 / k) / (-eta) ** (1 / k),
    )
