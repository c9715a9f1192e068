"""The named links, each as the mean at a predictor ζ."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from expfam_jax.core.form import Mean
from expfam_jax.numerics.special.erf import log_normal_tails
from expfam_jax.numerics.special.logexp import log1mexp, log_logistic, logistic

_Rows = Float[Array, "*rows"]


class Link(NamedTuple):
    mean: Callable[[_Rows], Mean]
    predictor: Callable[[_Rows], _Rows]
    limits: tuple[float, float]  # of the mean, as ζ goes to −∞ and +∞; NaN where it cannot
    low: float = 0.0  # the ends of the mean's range
    high: float = math.inf
    increasing: bool = True


def _probit(z: _Rows) -> Mean:
    log, log_complement = log_normal_tails(z)
    return Mean(jnp.exp(log), log, log_complement)


def _cloglog(z: _Rows) -> Mean:
    hazard = jnp.exp(z)
    # Beyond either cut, the derivatives of the plain formula are 0 · ∞.
    log = log1mexp(-jnp.exp(jnp.clip(z, -15, 7)))
    log = jnp.where(z <= -15, z - jnp.exp(jnp.minimum(z, 0)) / 2, log)
    return Mean(jnp.exp(log), log, -hazard)


def _power(value: _Rows, log: _Rows) -> Mean:
    return Mean(value, log, jnp.log1p(-value))


LINKS = {
    "identity": Link(Mean.of, lambda mean: mean, (-math.inf, math.inf), low=-math.inf),
    "log": Link(lambda z: Mean(jnp.exp(z), z, log1mexp(z)), jnp.log, (0, math.inf)),
    "logit": Link(
        lambda z: Mean(logistic(z)[0], *log_logistic(z)),
        lambda mean: jnp.log(mean / (1 - mean)),
        (0, 1),
        high=1,
    ),
    "probit": Link(_probit, ndtri, (0, 1), high=1),
    "cloglog": Link(_cloglog, lambda mean: jnp.log(-jnp.log1p(-mean)), (0, 1), high=1),
    "inverse": Link(
        lambda z: _power(1 / z, -jnp.log(z)),
        lambda mean: 1 / mean,
        (math.nan, 0),
        low=-math.inf,
        increasing=False,
    ),
    "inverse_squared": Link(
        lambda z: _power(1 / jnp.sqrt(z), -jnp.log(z) / 2),
        lambda mean: 1 / mean / mean,
        (math.nan, 0),
        increasing=False,
    ),
    "sqrt": Link(
        lambda z: _power(jnp.where(z > 0, z * z, jnp.nan), 2 * jnp.log(z)),
        jnp.sqrt,
        (math.nan, math.inf),
    ),
}
