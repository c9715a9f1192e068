"""Gamma and Dirichlet densities whose terms do not grow with the count, and their quantiles."""

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from expfam_jax.core import tails
from expfam_jax.core.family import Family
from expfam_jax.families import beta_prime, gamma
from expfam_jax.numerics.quadrature.survey import Bulk
from expfam_jax.numerics.special.poisson import log_poisson

_Levels = Float[Array, " q"]


def log_gamma(shape: Float[Array, "*#b"], z: Float[Array, "*#b"]) -> Float[Array, "*b"]:
    """The log-density of log z, for a rate of 1."""
    return jnp.log(shape) + log_poisson(shape, z)


def log_dirichlet(alpha: Float[Array, " k"], p: Float[Array, " k"]) -> Float[Array, ""]:
    """The log-density of the log odds."""
    total = alpha.sum()
    return log_gamma(alpha, total * p).sum() - log_gamma(total, total)


def _quantiles(
    family: Family, eta: tuple[Array, Array], q: _Levels, cumulants: list[Array], mode: Array
) -> _Levels:
    """By the family's tails. Where the shapes are too large for those, the logarithm is so nearly
    normal that its first three `cumulants` serve, the first of them measured from the log `mode`.
    """
    z, (shift, variance, third) = ndtri(q), cumulants
    offset = shift + jnp.sqrt(variance) * z + third / variance * (z * z - 1) / 6
    # They also start the search, unless a shape is small.
    start = jnp.log(mode) + jnp.where(variance < 1, offset, 0)

    def search(q: Array, start: Array) -> Array:
        return tails.quantile(family.definition, False, eta, q, Bulk(start, jnp.sqrt(variance)))

    is_normal = variance < jnp.finfo(q.dtype).eps ** 0.5
    return jnp.where(is_normal, mode * jnp.exp(offset), jax.vmap(search)(q, start))


def gamma_quantile(shape: Float[Array, ""], q: _Levels) -> _Levels:
    cumulants = [-0.5 / shape, 1 / shape, -1 / shape**2]
    return _quantiles(gamma(), (shape - 1, -jnp.ones_like(shape)), q, cumulants, shape)


def odds_quantile(a: Float[Array, ""], b: Float[Array, ""], q: _Levels) -> _Levels:
    """Of p / (1 − p) for a beta p, which keeps its digits at both ends."""
    cumulants = [0.5 / b - 0.5 / a, 1 / a + 1 / b, 1 / b**2 - 1 / a**2]
    return _quantiles(beta_prime(), (a - 1, b + 1), q, cumulants, a / b)
