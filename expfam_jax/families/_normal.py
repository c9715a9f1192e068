"""The normal distribution, and the distribution whose logarithm is normal."""

import math
from typing import Any

import jax.numpy as jnp
from jax import random
from jax.scipy.special import ndtri
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.centring import Centring
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.core.form import MeanForm
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.erf import log_normal_tails
from expfam_jax.numerics.special.gamma import HALF_LOG_2PI
from expfam_jax.numerics.special.incomplete import Tails

_Pair = tuple[Array, Array]


def _params(eta: _Pair) -> dict[str, Array]:
    return {"mean": eta[0] / (-2 * eta[1]), "variance": 1 / (-2 * eta[1])}


def _draw(key: PRNGKeyArray, eta: _Pair, shape: tuple[int, ...]) -> Array:
    mean, variance = _params(eta).values()
    return mean + jnp.sqrt(variance) * random.normal(key, shape, mean.dtype)


def _draw_mean(key: PRNGKeyArray, eta: _Pair, n: Array, shape: tuple[int, ...]) -> _Pair:
    first, second = random.split(key)
    mean = _draw(first, (n * eta[0], n * eta[1]), shape)
    return mean, mean**2 + draws.chi_squared(second, n - 1, shape) * (_params(eta)["variance"] / n)


def _log_tails(eta: _Pair, x: Array) -> Tails:
    return log_normal_tails((x - _params(eta)["mean"]) * jnp.sqrt(-2 * eta[1]))


def _inverse_cdf(eta: _Pair, q: Array) -> Array:
    mean, variance = _params(eta).values()
    return mean + jnp.sqrt(variance) * ndtri(q)


def _moved(t: _Pair, shift: Array, scale: Any = 1) -> _Pair:
    return shift + scale * t[0], shift * (shift + 2 * scale * t[0]) + scale**2 * t[1]


# What the two families share: everything but the variable that is normal.
_SHARED: dict[str, Any] = {
    "log_partition": lambda eta: eta[0] * _params(eta)["mean"] / 2 - jnp.log(-2 * eta[1]) / 2,
    "mean_sampler": _draw_mean,
    "to_params": _params,
    "to_natural": lambda mean, variance: (mean / variance, -0.5 / variance),
    "ranges": {"variance": "positive"},
    "closed_form": lambda t: {"mean": t[0], "variance": t[1] - t[0] ** 2},
    "boundary": Boundary.constant_data(),
}

_BY_MEAN = MeanForm(
    link="identity",
    deviation=lambda mean: jnp.ones_like(mean.value),
    half_deviance=lambda y, mean: (y - mean.value) ** 2 / 2,
    saturated=lambda y, variance: -jnp.log(variance) / 2 - HALF_LOG_2PI,
    sampler=lambda key, mean, v: mean + jnp.sqrt(v) * random.normal(key, mean.shape, mean.dtype),
    canonical="identity",
    low=-math.inf,
)


def _of_known_variance(v: Any) -> Family:
    def draw_mean(key: PRNGKeyArray, eta: Array, n: Any, shape: tuple[int, ...]) -> Array:
        return v * eta + jnp.sqrt(v / n) * random.normal(key, shape, eta.dtype)

    return Family(
        log_partition=lambda eta: v * eta**2 / 2,
        statistic=lambda x: x,
        log_base_measure=lambda x: -((x / jnp.sqrt(v)) ** 2) / 2 - jnp.log(v) / 2 - HALF_LOG_2PI,
        support=support.interval(),
        sampler=lambda key, eta, shape: draw_mean(key, eta, 1, shape),
        mean_sampler=draw_mean,
        to_params=lambda eta: {"mean": v * eta},
        to_natural=lambda mean: mean / v,
        closed_form=lambda t: {"mean": t},
        centring=Centring(
            "shift",
            params=lambda p, shift, _: {"mean": p["mean"] + shift},
            statistic=lambda t, shift, _: t + shift,
            location=lambda p: p["mean"],
            log_base_measure=lambda t, shift, _: -shift * (t + shift / 2) / v,
        ),
        sure_tails=True,
        log_tails=lambda eta, x: log_normal_tails((x - v * eta) / jnp.sqrt(v)),
        inverse_cdf=lambda eta, q: v * eta + jnp.sqrt(v) * ndtri(q),
        regression=_BY_MEAN._replace(dispersion=v),
    )


@family_factory(variance=support.interval(0))
def normal(variance: ArrayLike | None = None) -> Family:
    """Parameters `mean` and `variance`, for any x. T = (x, x²), or x if the variance is given."""
    if variance is not None:
        return _of_known_variance(variance)
    return Family(
        statistic=lambda x: (x, x * x),
        log_base_measure=lambda x: -HALF_LOG_2PI,
        support=support.interval(),
        sampler=_draw,
        centring=Centring(
            "affine",
            params=lambda p, shift, scale: {
                "mean": shift + scale * p["mean"],
                "variance": scale * p["variance"] * scale,
            },
            statistic=_moved,
            location=lambda p: p["mean"],
        ),
        sure_tails=True,
        log_tails=_log_tails,
        inverse_cdf=_inverse_cdf,
        regression=_BY_MEAN,
        **_SHARED,
    )


@family_factory()
def log_normal() -> Family:
    """Parameters `mean` and `variance` of log x, for x > 0. T = (log x, log² x)."""
    return Family(
        statistic=lambda x: (jnp.log(x), jnp.log(x) ** 2),
        log_base_measure=lambda x: -jnp.log(x) - HALF_LOG_2PI,
        support=support.interval(0),
        sampler=lambda key, eta, shape: jnp.exp(_draw(key, eta, shape)),
        centring=Centring(
            "scale",
            params=lambda p, _, scale: {
                "mean": p["mean"] + jnp.log(scale),
                "variance": p["variance"],
            },
            statistic=lambda t, _, scale: _moved(t, jnp.log(scale)),
            location=lambda p: jnp.exp(p["mean"]),
            log_base_measure=lambda t, _, scale: -jnp.log(scale),
        ),
        sure_tails=True,
        log_tails=lambda eta, x: _log_tails(eta, jnp.log(x)),
        inverse_cdf=lambda eta, q: jnp.exp(_inverse_cdf(eta, q)),
        **_SHARED,
    )
