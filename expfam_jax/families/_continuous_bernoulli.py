"""The continuous Bernoulli distribution: a density proportional to exp(ηx) on [0, 1]."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from expfam_jax.core import support
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.incomplete import Tails, with_complement
from expfam_jax.numerics.special.logexp import log1mexp, softplus
from expfam_jax.numerics.special.series import is_double, polynomial

_SWITCH = 4
# sinh(η / 2) / (η / 2) − 1, in powers of η².
_SERIES = (0.0, *(1 / (4**k * math.factorial(2 * k + 1)) for k in range(1, 14)))


def _log_partition(eta: Array) -> Array:
    """log((e^η − 1) / η)."""
    near = jnp.abs(eta) < _SWITCH
    small, size = jnp.where(near, eta, 0), jnp.where(near, _SWITCH, jnp.abs(eta))
    series = polynomial(_SERIES if is_double(eta) else _SERIES[:9], small * small)
    far = jnp.maximum(eta, 0) + (log1mexp(-size) - jnp.log(size))
    return jnp.where(near, small / 2 + jnp.log1p(series), far)


def _start(t: Array) -> Array:
    """From the Padé approximation y (3 − y²) / (1 − y²) to the inverse of Langevin's function."""
    y = 2 * t - 1
    return y * (3 - y * y) / (2 * t * (1 - t))


def _log_tails(eta: Array, x: Array) -> Tails:
    rising = eta > 0
    falling = jnp.where(rising, -eta, eta)  # A(η) = η + A(−η), and the large terms then cancel
    whole = _log_partition(falling)
    lower = jnp.log(x) + _log_partition(falling * x) - whole + jnp.where(rising, eta * (x - 1), 0)
    upper = (
        jnp.log1p(-x) + _log_partition(falling * (1 - x)) - whole + jnp.where(rising, 0, eta * x)
    )
    return with_complement(jnp.where(lower < upper, lower, upper), lower < upper)


def _inverse_cdf(eta: Array, q: Array) -> Array:
    """log(1 + q (e^η − 1)) / η."""
    info = jnp.finfo(eta.dtype)
    flat, steep = eta * eta < info.eps, eta > math.log(info.max) / 2
    moderate = jnp.where(flat | steep, 1, eta)
    rise = q * jnp.expm1(moderate)
    log = jnp.where(rise > -0.5, jnp.log1p(rise), jnp.log(1 - q + q * jnp.exp(moderate)))
    log = jnp.where(steep, softplus(jnp.log(q) + eta), log)
    x = jnp.where(flat, q + q * (1 - q) * eta / 2, log / jnp.where(flat, 1, eta))
    return jnp.minimum(x, 1)


@family_factory()
def continuous_bernoulli() -> Family:
    """Parameter `p`, for 0 ≤ x ≤ 1. T = x and η = logit p."""
    return Family(
        log_partition=_log_partition,
        statistic=lambda x: x,
        log_base_measure=lambda x: 0.0,
        support=support.interval(0, 1, closed=True),
        sampler=lambda key, eta, shape: _inverse_cdf(eta, draws.open_uniform(key, shape, eta)),
        to_params=lambda eta: {"p": jax.nn.sigmoid(eta)},
        to_natural=lambda p: jnp.log(p) - jnp.log1p(-p),
        ranges={"p": "probability"},
        start=_start,
        minimal=True,
        boundary=Boundary(
            lambda t, low, high: (t == 0) & (high <= 0) | (t == 1) & (low >= 1),
            lambda t, low, high: {"p": t},
        ),
        log_tails=_log_tails,
        inverse_cdf=_inverse_cdf,
    )
