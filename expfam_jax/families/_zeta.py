"""The zeta distribution: Zipf's law with no largest rank."""

import math

import jax.numpy as jnp
from jaxtyping import Array

from expfam_jax.core import support
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.zeta import log_zeta, log_zeta_tails


def _start(mean_log: Array) -> Array:
    """With r = log 2 / mean log x, 2ˢ⁻¹ − 1 goes from r near the pole to r / 2 far from it."""
    r = math.log(2) / mean_log
    return -1 - jnp.log1p(r * ((6 + r) / (6 + 2 * r))) / math.log(2)


@family_factory()
def zeta() -> Family:
    """Parameter `exponent`, above 1, for whole x ≥ 1. T = log x and η = −exponent."""
    return Family(
        log_partition=lambda eta: log_zeta(-eta),
        statistic=jnp.log,
        log_base_measure=lambda x: 0.0,
        support=support.integers(1),
        sampler=lambda key, eta, shape: draws.zeta(key, -eta, shape),
        to_params=lambda eta: {"exponent": -eta},
        to_natural=lambda exponent: -exponent,
        ranges={"exponent": "positive"},
        start=_start,
        minimal=True,
        boundary=Boundary(
            lambda t, low, high: (t == 0) & (high <= 1), lambda t, low, high: {"exponent": jnp.inf}
        ),
        log_tails=lambda eta, x: log_zeta_tails(-eta, x),
    )
