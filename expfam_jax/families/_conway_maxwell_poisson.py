"""Counts that may be more or less dispersed than Poisson ones."""

import jax.numpy as jnp
from jaxtyping import Array

from expfam_jax.core import support
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.numerics.special.gamma import gammaln, log_factorial, polygamma


def _start(t: tuple[Array, Array]) -> tuple[Array, Array]:
    """The variance is about mean / dispersion, and it shows in the mean of log x!."""
    mean = jnp.maximum(t[0], jnp.finfo(t[0].dtype).eps ** 0.5)
    variance = 2 * (t[1] - gammaln(mean + 1)) / polygamma(1, mean + 1)
    dispersion = jnp.clip(mean / jnp.maximum(variance, 0.2), 0.5 / (1 + mean), 3 + 5 * mean)
    # This is exact for the geometric and for the Poisson, and right for large means.
    return jnp.log(mean) + (dispersion - 1) * jnp.log1p(mean), -dispersion


@family_factory()
def conway_maxwell_poisson() -> Family:
    """Parameters `rate` and `dispersion`, for whole x ≥ 0. T = (x, log x!).

    The probabilities are proportional to rateˣ / x!^dispersion. The rate is about
    mean^dispersion; where that overflows, `eta` still holds its logarithm. Counts that are more
    dispersed than geometric ones have no estimate, nor do those with only two adjacent values.
    """
    return Family.from_support(
        lambda x: (x, log_factorial(x)),
        support.integers(0),
        to_params=lambda eta: {"rate": jnp.exp(eta[0]), "dispersion": 0 - eta[1]},
        to_natural=lambda rate, dispersion: (jnp.log(rate), -dispersion),
        ranges={"rate": "positive", "dispersion": "positive"},
        domain=lambda eta: eta[1] <= 0,
        start=_start,
        minimal=True,
        boundary=Boundary(
            lambda t, low, high: (t[0] == 0) & (high <= 0),
            lambda *_: {"rate": 0.0, "dispersion": jnp.nan},
        ),
    )
