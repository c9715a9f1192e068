"""The catalogue. Every name in `__all__` is tested by the same suite."""

from expfam_jax.families._binomial import bernoulli, binomial
from expfam_jax.families._counts import geometric, log_series, negative_binomial, poisson
from expfam_jax.families._dirichlet import beta, dirichlet
from expfam_jax.families._gamma import exponential, gamma
from expfam_jax.families._generalized_dirichlet import generalized_dirichlet
from expfam_jax.families._inverse_gaussian import inverse_gaussian
from expfam_jax.families._ising import ising
from expfam_jax.families._multinomial import categorical, multinomial, negative_multinomial
from expfam_jax.families._multivariate_normal import (
    diagonal_normal,
    isotropic_normal,
    multivariate_normal,
)
from expfam_jax.families._normal import log_normal, normal
from expfam_jax.families._von_mises import von_mises, von_mises_fisher
from expfam_jax.families._wishart import inverse_wishart, wishart

__all__ = [
    "bernoulli",
    "beta",
    "binomial",
    "categorical",
    "diagonal_normal",
    "dirichlet",
    "exponential",
    "gamma",
    "generalized_dirichlet",
    "geometric",
    "inverse_gaussian",
    "inverse_wishart",
    "ising",
    "isotropic_normal",
    "log_normal",
    "log_series",
    "multinomial",
    "multivariate_normal",
    "negative_binomial",
    "negative_multinomial",
    "normal",
    "poisson",
    "von_mises",
    "von_mises_fisher",
    "wishart",
]
