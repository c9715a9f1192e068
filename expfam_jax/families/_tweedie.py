"""Tweedie's compound Poisson distributions: a Poisson number of gamma amounts, added up."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import random
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.core.form import Mean, MeanForm, weigh
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.poisson import log_poisson
from expfam_jax.numerics.special.series import is_double


def _log_saturated(x: Float[Array, ""], power: Any, dispersion: Any) -> Float[Array, ""]:
    """The log-density at x > 0 when the mean is x: a sum over the number of amounts.

    Its terms form a smooth peak. Where that is wide, every so many of them give the same sum.
    """
    shape, rate = (2 - power) / (power - 1), x ** (2 - power) / ((2 - power) * dispersion)
    terms, per_sd = (64, 2.0) if is_double(x) else (32, 1.25)
    peak, sd = jax.lax.stop_gradient((rate, jnp.sqrt(rate * (power - 1))))
    stride = jnp.maximum(jnp.floor(sd / per_sd), 1)
    first = jnp.maximum(peak.round() - stride * (terms // 2 - 2), 1)
    count = first + stride * jnp.arange(terms, dtype=x.dtype)
    logs = log_poisson(count, rate) + log_poisson(count * shape, rate * shape) + jnp.log(count)
    return jax.nn.logsumexp(logs) + jnp.log(stride * shape) - jnp.log(x)


def _by_mean(p: Any, dispersion: Any) -> MeanForm:
    def loss(y: Array, mean: Mean) -> Array:
        falling = weigh(y, jnp.exp((1 - p) * mean.log))
        return jnp.exp((2 - p) * mean.log) / (2 - p) - falling / (1 - p)

    def half_deviance(y: Array, mean: Mean) -> Array:
        some = jnp.where(y > 0, y, 1)
        u = jnp.log(mean.value / some)  # in which the terms do not cancel near the mean
        gap = jnp.expm1((2 - p) * u) / (2 - p) - jnp.expm1((1 - p) * u) / (1 - p)
        return jnp.where(y > 0, some ** (2 - p) * gap, jnp.exp((2 - p) * mean.log) / (2 - p))

    def saturated(y: Array, phi: Array) -> Array:
        return jnp.where(y > 0, _log_saturated(jnp.where(y > 0, y, 1), p, phi), 0)

    def draw(key: PRNGKeyArray, mean: Array, phi: Array) -> Array:
        """A Poisson number of gamma terms."""
        first, second = random.split(key)
        count = draws.poisson(first, mean ** (2 - p) / ((2 - p) * phi), mean.shape)
        total = draws.gamma(second, jnp.maximum(count, 1) * (2 - p) / (p - 1), mean.shape, mean)
        return jnp.where(count > 0, total * (p - 1) * phi * mean ** (p - 1), 0)

    return MeanForm(
        link="log",
        deviation=lambda mean: jnp.exp(p / 2 * mean.log),
        half_deviance=half_deviance,
        saturated=jnp.vectorize(saturated),
        loss=loss,
        sampler=draw,
        dispersion=dispersion,
    )


@family_factory(power=support.interval(1, 2), dispersion=support.interval(0))
def tweedie(power: ArrayLike, dispersion: ArrayLike | None = None) -> Family:
    """Parameter `mean`, for x ≥ 0 with a mass at 0. T = x, and the variance is dispersion ·
    mean^power for 1 < power < 2.

    A dispersion that is not given is 1, except that `glm` estimates it. The powers 1, 2 and 3 are
    `poisson`, `gamma` and `inverse_gaussian`.
    """
    p: Any = power
    phi: Any = 1.0 if dispersion is None else dispersion
    form = _by_mean(p, dispersion)

    def mean(eta: Array) -> Array:
        return jnp.exp(jnp.log((1 - p) * phi * eta) / (1 - p))

    def natural(mean: Array) -> Array:
        return mean ** (1 - p) / ((1 - p) * phi)

    def log_partition(eta: Array) -> Array:
        return jnp.exp(jnp.log((1 - p) * phi * eta) * ((2 - p) / (1 - p))) / ((2 - p) * phi)

    def log_density(eta: Array, x: Array) -> Array:
        return form.saturated(x, phi) - form.half_deviance(x, Mean.of(mean(eta))) / phi

    def log_base_measure(x: Array) -> Array:
        some = jnp.where(x > 0, x, 1)
        value = _log_saturated(some, p, phi) - some ** (2 - p) / ((1 - p) * (2 - p) * phi)
        return jnp.where(x > 0, value, 0)

    def draw(key: PRNGKeyArray, eta: Array, shape: tuple[int, ...]) -> Array:
        return form.sampler(key, jnp.broadcast_to(mean(eta), shape), phi)

    return Family(
        log_partition=log_partition,
        statistic=lambda x: x,
        log_base_measure=log_base_measure,
        log_density=log_density,
        support=support.interval(0, closed=True, atom=True),
        sampler=draw,
        to_params=lambda eta: {"mean": mean(eta)},
        to_natural=natural,
        ranges={"mean": "positive"},
        closed_form=lambda t: {"mean": t},
        boundary=Boundary.least(0),
        regression=form,
        row_work=64,
    )
