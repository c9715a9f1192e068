"""The distributions of which a power is gamma, with its shape and its rate both free."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.centring import Centring, Params
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.core.form import MeanForm
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.gamma import gammaln
from expfam_jax.numerics.special.incomplete import Tails, log_gamma_tails
from expfam_jax.numerics.special.poisson import deviance, log_poisson
from expfam_jax.numerics.special.series import polynomial

_Pair = tuple[Array, Array]

# A least-squares fit of (exact shape) / (rough shape), as a polynomial in 1 / (1 + rough shape).
_CORRECTION = (
    *(1.0, 0.0, 0.02812, 0.015225, 0.111026, -0.634697),
    *(1.991155, -4.001963, 4.656571, -2.937112, 0.741576),
)

# The dispersion is 1 / shape.
_BY_MEAN = MeanForm(
    link="inverse",
    deviation=lambda mean: mean.value,
    half_deviance=lambda y, mean: deviance(jnp.ones_like(y), y / mean.value, 1 - y / mean.value),
    saturated=lambda y, phi: log_poisson(1 / phi, 1 / phi) - jnp.log(phi) - jnp.log(y),
    loss=lambda y, mean: y * jnp.exp(-mean.log) + mean.log,
    canonical="inverse",
    sampler=lambda key, mean, phi: mean * phi * draws.gamma(key, 1 / phi, mean.shape, mean),
)


def rough_shape(gap: Array) -> Array:
    """Within 6e-7 for a shape above 0.2, where Newton's method then needs a single trial."""
    # From gap = log a − ψ(a) ≈ (3a + 1) / (a (6a + 1)).
    rough = (3 - gap + jnp.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)
    return rough * polynomial(_CORRECTION, 1 / (1 + rough))


def times_power(factor: Any, x: Array, power: int) -> Array:
    """factor · x^power for a power of −1, 1 or 2, where the power alone might overflow."""
    return factor / x if power == -1 else factor * x if power == 1 else factor * x * x


def root(y: Array, power: int) -> Array:
    """The inverse of that power."""
    return 1 / y if power == -1 else y if power == 1 else jnp.sqrt(y)


def power_tails(power: int, shape: Any, rate: Any, x: Array) -> Tails:
    """The tails at x, where x^power is gamma."""
    log_y = jnp.log(rate) + power * jnp.log(x)
    lower, upper = log_gamma_tails(shape, times_power(rate, x, power), log_y)
    return (lower, upper) if power > 0 else (upper, lower)


def _power_is_gamma(
    power: int,
    name: str,
    from_rate: Callable[[Array, Array], Array],
    rescale: Callable[[Array, Array], Array],
    limit: Callable[[_Pair], Any] = lambda t: jnp.inf,
) -> Family:
    """The family with T = (log x, x^power).

    Args:
        power: −1, 1 or 2.
        name: that of the second parameter.
        from_rate: `(shape, rate)` to the second parameter. It must be its own inverse.
        rescale: `(second parameter, scale)` to that of scale · X.
        limit: the mean of T to the second parameter's limit for constant data.
    """

    def shape_of(eta: _Pair) -> Array:
        return (eta[0] + 1) / power

    def rate_of(params: Params) -> Array:
        return from_rate(params["shape"], params[name])

    def start(t: _Pair) -> _Pair:
        shape = rough_shape(jnp.log(t[1]) - power * t[0])
        return power * shape - 1, -shape / t[1]

    def draw(key: PRNGKeyArray, eta: _Pair, shape: tuple[int, ...]) -> Array:
        return root(draws.gamma(key, shape_of(eta), shape, eta[0]) / -eta[1], power)

    return Family(
        log_partition=lambda eta: gammaln(shape_of(eta)) - shape_of(eta) * jnp.log(-eta[1]),
        statistic=lambda x: (jnp.log(x), x if power == 1 else x**power),
        log_base_measure=lambda x: math.log(abs(power)),
        support=support.interval(0),
        sampler=draw,
        to_params=lambda eta: {"shape": shape_of(eta), name: from_rate(shape_of(eta), -eta[1])},
        to_natural=lambda **params: (power * params["shape"] - 1, -rate_of(params)),
        ranges={"shape": "positive", name: "positive"},
        start=start,
        minimal=True,
        boundary=Boundary.constant_data(lambda t: {"shape": jnp.inf, name: limit(t)}),
        centring=Centring(
            "scale" if power > 0 else "scale by least",
            params=lambda p, _, scale: {"shape": p["shape"], name: rescale(p[name], scale)},
            statistic=lambda t, _, scale: (t[0] + jnp.log(scale), times_power(t[1], scale, power)),
            location=lambda p: root(p["shape"] / rate_of(p), power),
        ),
        sure_tails=True,
        log_tails=lambda eta, x: power_tails(power, shape_of(eta), -eta[1], x),
        regression=_BY_MEAN if power == 1 else None,
    )


@family_factory()
def gamma() -> Family:
    """Parameters `shape` and `rate`, for x > 0. T = (log x, x)."""
    return _power_is_gamma(1, "rate", lambda shape, rate: rate, jnp.divide)


@family_factory()
def inverse_gamma() -> Family:
    """Parameters `shape` and `scale`, for x > 0. T = (log x, 1/x)."""
    return _power_is_gamma(-1, "scale", lambda shape, rate: rate, jnp.multiply)


@family_factory()
def nakagami() -> Family:
    """Parameters `shape` and `spread`, the mean of x², for x > 0. T = (log x, x²)."""
    return _power_is_gamma(
        2, "spread", jnp.divide, lambda spread, scale: spread * scale * scale, lambda t: t[1]
    )
