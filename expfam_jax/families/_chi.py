"""The distributions of which a power is gamma with a rate of ½."""

import math

import jax.numpy as jnp
from jaxtyping import Array

from expfam_jax.core import support
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.families._dirichlet import rough_inverse_digamma
from expfam_jax.families._gamma import power_tails, root
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.gamma import gammaln


def _power_is_chi_squared(power: int) -> Family:
    def half_df(eta: Array) -> Array:
        return (eta + 1) / power

    return Family(
        log_partition=lambda eta: gammaln(half_df(eta)) + half_df(eta) * math.log(2),
        statistic=jnp.log,
        log_base_measure=lambda x: math.log(power) - x**power / 2,
        support=support.interval(0),
        sampler=lambda key, eta, shape: root(
            draws.chi_squared(key, 2 * half_df(eta), shape), power
        ),
        to_params=lambda eta: {"df": 2 * half_df(eta)},
        to_natural=lambda df: df * (power / 2) - 1,
        ranges={"df": "positive"},
        start=lambda t: power * rough_inverse_digamma(power * t - math.log(2)) - 1,
        minimal=True,
        sure_tails=True,
        log_tails=lambda eta, x: power_tails(power, half_df(eta), 0.5, x),
    )


@family_factory()
def chi_squared() -> Family:
    """Parameter `df`, which need not be whole, for x > 0. T = log x."""
    return _power_is_chi_squared(1)


@family_factory()
def chi() -> Family:
    """Parameter `df`, which need not be whole, for x > 0. T = log x."""
    return _power_is_chi_squared(2)
