"""The normal-inverse-Wishart law, which for one variable is the normal-inverse-gamma."""

from collections import OrderedDict
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from expfam_jax.core.centring import Params
from expfam_jax.core.definition import Definition
from expfam_jax.inference.bayes._lines import Lines
from expfam_jax.inference.bayes._standard import gamma_quantile, log_gamma, odds_quantile
from expfam_jax.numerics import definite

_Square = Float[Array, "k k"]


def _as_vector(params: Params) -> tuple[Float[Array, " k"], _Square]:
    spread = params["covariance"] if "covariance" in params else params["variance"]
    return jnp.atleast_1d(params["mean"]), jnp.atleast_2d(spread)


def _cross_quantile(count: Array, correlation: Array, q: Float[Array, " q"]) -> Float[Array, " q"]:
    """Of an entry off the diagonal, in units of the two deviations at the mode.

    It is the product of an inverse gamma variance and an independent slope, which follows t.
    """
    shape, df = (count + 3) / 2, count + 4
    spread, slope_spread = lax.rsqrt(shape), jnp.sqrt((1 - correlation**2) / df)
    width = jnp.hypot(correlation * spread, slope_spread)

    def log_density(z: Float[Array, "2"]) -> tuple[Array, Array]:
        log_variance = spread * (correlation * spread * z[0] + slope_spread * z[1]) / width
        shrink = jnp.expm1(-log_variance)
        t = (correlation * shrink + width * z[0] * jnp.exp(-log_variance)) / slope_spread
        log = -shape * (log_variance + shrink) - log_variance - (df + 1) / 2 * jnp.log1p(t * t / df)
        return jnp.where(jnp.isnan(log), -jnp.inf, log), jnp.finfo(z.dtype).eps / spread

    z = Lines(2, q.dtype).marginal(log_density).quantile(q)
    return (correlation + width * z) * count / (count + 3)


class NormalWishart(NamedTuple):
    """Σ is inverse Wishart with count + k + 2 degrees of freedom and the scale count · Σ at the
    mode. Given Σ, the mean is normal with the covariance Σ / count.
    """

    definition: Definition
    mode: Params
    count: Array  # type: ignore[assignment]

    def _named(self, mean: Array, covariance: Array) -> Params:
        if "covariance" in self.mode:
            return OrderedDict(mean=mean, covariance=covariance)
        return OrderedDict(mean=mean[0], variance=covariance[0, 0])

    def _bartlett(self) -> tuple[Float[Array, " k"], _Square]:
        """The gamma shapes of the squared diagonal of C, and R, where RᵀΣ⁻¹R = CCᵀ."""
        centre, covariance = _as_vector(self.mode)
        shapes = (self.count + 2 + jnp.arange(len(centre), 0, -1, dtype=centre.dtype)) / 2
        return shapes, definite.cholesky(covariance) * jnp.sqrt(self.count / 2)

    def log_density(self, eta: PyTree) -> Array:
        (mean, covariance), (shapes, scale) = (
            _as_vector(self.definition.params(eta)),
            self._bartlett(),
        )
        gap = (mean - _as_vector(self.mode)[0])[:, None]
        whitened = solve_triangular(
            definite.cholesky(covariance), jnp.hstack([gap, scale]), lower=True
        )
        squares = definite.cholesky(whitened[:, 1:].T @ whitened[:, 1:]) ** 2
        z, index = jnp.diagonal(squares), jnp.arange(len(mean), dtype=mean.dtype)
        wishart = (log_gamma(shapes, z) + index / 2 * jnp.log(z)).sum() - jnp.tril(
            squares, -1
        ).sum()
        return (
            wishart
            + (len(mean) * jnp.log(self.count) - self.count * (whitened[:, 0] ** 2).sum()) / 2
        )

    def ends(self, q: Float[Array, "2"]) -> Params:
        (centre, covariance), shape = _as_vector(self.mode), (self.count + 3) / 2
        deviation, k = jnp.sqrt(jnp.diagonal(covariance)), len(centre)
        reach = jnp.sqrt(odds_quantile(jnp.full_like(shape, 0.5), shape, q[1:] - q[:1]))
        means = centre[:, None] + deviation[:, None] * reach * jnp.array([-1, 1], q.dtype)
        units = jnp.outer(deviation, deviation)
        ratios = jnp.broadcast_to(self.count / 2 / gamma_quantile(shape, q[::-1]), (k, k, 2))
        if k > 1:
            i, j = np.triu_indices(k, 1)
            cross = lax.map(lambda r: _cross_quantile(self.count, r, q), (covariance / units)[i, j])
            ratios = ratios.at[i, j].set(cross).at[j, i].set(cross)
        return self._named(means, units[..., None] * ratios)

    def mean(self) -> Params:
        centre, covariance = _as_vector(self.mode)
        return self._named(centre, covariance * (self.count / (self.count + 1)))

    def draw(self, key: PRNGKeyArray) -> Params:
        (shapes, scale), (first, second) = self._bartlett(), random.split(key)
        normals = random.normal(first, scale.shape, scale.dtype)
        diagonal = jnp.sqrt(random.gamma(second, shapes, dtype=scale.dtype))
        factor = jnp.tril(normals, -1) * 0.5**0.5 + jnp.diag(diagonal)
        root = solve_triangular(factor, scale.T, lower=True).T
        shift = root @ jnp.diagonal(normals) * lax.rsqrt(self.count)
        return self._named(_as_vector(self.mode)[0] + shift, root @ root.T)
