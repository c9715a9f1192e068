"""The catalogue. Every name in `__all__` is tested by the same suite."""

from expfam_jax.families._binomial import bernoulli, binomial
from expfam_jax.families._counts import geometric, log_series, negative_binomial, poisson
from expfam_jax.families._dirichlet import beta, dirichlet
from expfam_jax.families._gamma import exponential, gamma
from expfam_jax.families._inverse_gaussian import inverse_gaussian
from expfam_jax.families._multinomial import categorical, multinomial
from expfam_jax.families._multivariate_normal import multivariate_normal
from expfam_jax.families._normal import log_normal, normal
from expfam_jax.families._von_mises import von_mises

__all__ = [
    "bernoulli",
    "beta",
    "binomial",
    "categorical",
    "dirichlet",
    "exponential",
    "gamma",
    "geometric",
    "inverse_gaussian",
    "log_normal",
    "log_series",
    "multinomial",
    "multivariate_normal",
    "negative_binomial",
    "normal",
    "poisson",
    "von_mises",
]
