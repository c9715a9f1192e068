"""The Borel distribution: the size of a branching process with Poisson offspring."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from expfam_jax.core import support
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.gamma import HALF_LOG_2PI, stirling_error
from expfam_jax.numerics.special.logexp import log1mexp
from expfam_jax.numerics.special.series import is_double, polynomial

_SERIES = (0.0, 0.0, *(-1 / math.factorial(k) for k in range(2, 16)))


def _natural(log_rate: Array) -> Array:
    """log rate − rate + 1, whose terms cancel near a rate of 1."""
    near = log_rate > -0.5
    series = polynomial(_SERIES, jnp.where(near, log_rate, 0))
    return jnp.where(near, series, log_rate - jnp.expm1(log_rate))


@jax.custom_jvp
@jax.jit
def _log_rate(eta: Array) -> Array:
    """The inverse of `_natural`, by Newton's method from within 6%. This is A."""
    log_rate = eta + jnp.expm1(-jnp.sqrt(-2 * eta))
    for _ in range(4 if is_double(eta) else 3):
        log_rate += (_natural(log_rate) - eta) / jnp.expm1(log_rate)
    return jnp.where((eta == 0) | (eta == -jnp.inf), eta, log_rate)


_log_rate.defjvps(lambda tangent, log_rate, _: jnp.exp(-log1mexp(log_rate)) * tangent)


@family_factory()
def borel() -> Family:
    """Parameter `rate`, below 1, for whole x ≥ 1. T = x and η = log rate − rate + 1.

    The 1 puts the critical rate at η = 0, where floats are dense.
    """
    return Family(
        log_partition=_log_rate,
        statistic=lambda x: x,
        log_base_measure=lambda x: -1.5 * jnp.log(x) - stirling_error(x) - HALF_LOG_2PI,
        support=support.integers(1),
        domain=lambda eta: eta < 0,
        sampler=lambda key, eta, shape: draws.borel(key, -eta, shape),
        to_params=lambda eta: {"rate": jnp.exp(_log_rate(eta))},
        # A rate above 1 would give the η of another rate below it.
        to_natural=lambda rate: jnp.where(rate > 1, jnp.nan, _natural(jnp.log(rate))),
        ranges={"rate": "probability"},
        closed_form=lambda t: {"rate": (t - 1) / t},
        boundary=Boundary.least(1),
    )
