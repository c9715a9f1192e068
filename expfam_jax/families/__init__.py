"""The catalogue. Every name in `__all__` is tested by the same suite."""

from expfam_jax.families._beta import beta, beta_prime
from expfam_jax.families._binomial import bernoulli, binomial
from expfam_jax.families._borel import borel
from expfam_jax.families._chi import chi, chi_squared
from expfam_jax.families._continuous_bernoulli import continuous_bernoulli
from expfam_jax.families._counts import geometric, log_series, negative_binomial, poisson
from expfam_jax.families._dirichlet import dirichlet
from expfam_jax.families._exponential import exponential, laplace, pareto
from expfam_jax.families._gamma import gamma, inverse_gamma, nakagami
from expfam_jax.families._inverse_gaussian import inverse_gaussian
from expfam_jax.families._multinomial import categorical, multinomial
from expfam_jax.families._multivariate_normal import multivariate_normal
from expfam_jax.families._normal import log_normal, normal
from expfam_jax.families._scale import half_normal, levy, maxwell, rayleigh, weibull
from expfam_jax.families._von_mises import von_mises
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
    "continuous_bernoulli",
    "dirichlet",
    "exponential",
    "gamma",
    "geometric",
    "half_normal",
    "inverse_gamma",
    "inverse_gaussian",
    "laplace",
    "levy",
    "log_normal",
    "log_series",
    "maxwell",
    "multinomial",
    "multivariate_normal",
    "nakagami",
    "negative_binomial",
    "normal",
    "pareto",
    "poisson",
    "rayleigh",
    "von_mises",
    "weibull",
    "zeta",
]
