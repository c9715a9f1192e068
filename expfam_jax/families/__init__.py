"""The catalogue. Every name in `__all__` is tested by the same suite."""

from expfam_jax.families._beta import beta, beta_prime
from expfam_jax.families._binomial import bernoulli, binomial
from expfam_jax.families._borel import borel
from expfam_jax.families._chi import chi, chi_squared
from expfam_jax.families._complex_normal import complex_normal
from expfam_jax.families._continuous_bernoulli import continuous_bernoulli
from expfam_jax.families._conway_maxwell_poisson import conway_maxwell_poisson
from expfam_jax.families._counts import geometric, log_series, negative_binomial, poisson
from expfam_jax.families._dirichlet import dirichlet
from expfam_jax.families._exponential import exponential, laplace, pareto
from expfam_jax.families._gamma import gamma, inverse_gamma, nakagami
from expfam_jax.families._generalized_dirichlet import generalized_dirichlet
from expfam_jax.families._inverse_gaussian import generalized_inverse_gaussian, inverse_gaussian
from expfam_jax.families._ising import ising
from expfam_jax.families._multinomial import categorical, multinomial, negative_multinomial
from expfam_jax.families._multivariate_normal import (
    diagonal_normal,
    isotropic_normal,
    multivariate_normal,
)
from expfam_jax.families._normal import log_normal, normal
from expfam_jax.families._scale import half_normal, levy, maxwell, rayleigh, weibull
from expfam_jax.families._tweedie import tweedie
from expfam_jax.families._von_mises import von_mises, von_mises_fisher
from expfam_jax.families._wishart import inverse_wishart, wishart
from expfam_jax.families._zeta import zeta

__all__ = [
    "bernoulli",
    "beta",
    "beta_prime",
    "binomial",
    "borel",
    "categorical",
    "chi",
    "chi_squared",
    "complex_normal",
    "continuous_bernoulli",
    "conway_maxwell_poisson",
    "diagonal_normal",
    "dirichlet",
    "exponential",
    "gamma",
    "generalized_dirichlet",
    "generalized_inverse_gaussian",
    "geometric",
    "half_normal",
    "inverse_gamma",
    "inverse_gaussian",
    "inverse_wishart",
    "ising",
    "isotropic_normal",
    "laplace",
    "levy",
    "log_normal",
    "log_series",
    "maxwell",
    "multinomial",
    "multivariate_normal",
    "nakagami",
    "negative_binomial",
    "negative_multinomial",
    "normal",
    "pareto",
    "poisson",
    "rayleigh",
    "tweedie",
    "von_mises",
    "von_mises_fisher",
    "weibull",
    "wishart",
    "zeta",
]
