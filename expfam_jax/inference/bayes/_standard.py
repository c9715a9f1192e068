"""Gamma and Dirichlet densities whose terms do not grow with the count, and their quantiles."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from expfam_jax.core import tails
from expfam_jax.core.family import Family
from expfam_jax.families import beta_prime, gamma
from expfam_jax.numerics.special.poisson import log_poisson


def log_gamma(shape: Float[Array, "*#b"], z: Float[Array, "*#b"]) -> Float[Array, "*b"]:
    """The log-density of log z, for a rate of 1."""
    return jnp.log(shape) + log_poisson(shape, z)


def log_dirichlet(alpha: Float[Array, " k"], p: Float[Array, " k"]) -> Float[Array, ""]:
    """The log-density of the log odds."""
    total = alpha.sum()
    return log_gamma(alpha, total * p).sum() - log_gamma(total, total)


def _quantiles(family: Family, eta: tuple[Array, Array], q: Float[Array, " q"]) -> Array:
    return jax.vmap(lambda q: tails.quantile(family.definition, False, eta, q))(q)


def gamma_quantile(shape: Float[Array, ""], q: Float[Array, " q"]) -> Float[Array, " q"]:
    return _quantiles(gamma(), (shape - 1, -jnp.ones_like(shape)), q)


def odds_quantile(
    a: Float[Array, ""], b: Float[Array, ""], q: Float[Array, " q"]
) -> Float[Array, " q"]:
    """Of p / (1 − p) for a beta p, which keeps its digits at both ends."""
    return _quantiles(beta_prime(), (a - 1, b + 1), q)
