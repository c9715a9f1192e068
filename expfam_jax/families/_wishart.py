"""The Wishart distribution, and the distribution whose inverse is Wishart.

Both are written in the matrix W that is Wishart, which is x or x⁻¹. The Jacobian of the inverse is
a power of det W, so it only moves η, and h is 1.
"""

import math

import jax
import jax.numpy as jnp
from jax import random
from jaxtyping import Array, Float, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.centring import Params
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.families._multivariate_normal import from_precision, has_a_square, to_precision
from expfam_jax.numerics import definite, draws
from expfam_jax.numerics.refine import refine
from expfam_jax.numerics.special.gamma import gammaln, stirling_error

_Pair = tuple[Float[Array, ""], Float[Array, " packed"]]
_Matrix = Float[Array, "k k"]


def _degrees_of_freedom(gap: Float[Array, ""], k: int) -> Float[Array, ""]:
    """Solve Σᵢ log(df/2) − ψ((df − i)/2) = gap, which is log det E[W] − E[log det W]."""
    halves = jnp.arange(k, dtype=gap.dtype) / 2

    def excess(least: Array) -> Array:
        z = least + halves
        # This is log z − ψ(z), in a form that does not cancel at a large z.
        own = 0.5 / z - jax.grad(lambda z: stirling_error(z).sum())(z)
        return 1 - gap / (jnp.log1p(halves[::-1] / z) + own).sum()

    # The sum's reciprocal is concave and all but straight, so steps from below do not overshoot.
    gap = jnp.where(gap > 0, gap, jnp.nan)
    start = jnp.maximum(0.5 / gap, k * (k + 1) / (4 * gap) - (k - 1) / 2)
    return 2 * refine(excess, start) + (k - 1)


def _bartlett(key: PRNGKeyArray, df: Array, k: int, shape: tuple[int, ...]) -> Array:
    """Lower triangular matrices B for which BBᵀ is Wishart with the identity for its scale."""
    first, second = random.split(key)
    halves = (df - jnp.arange(k, dtype=df.dtype)) / 2
    diagonal = jnp.sqrt(2 * draws.gamma(first, halves, (*shape, k), df))
    below = jnp.tril(random.normal(second, (*shape, k, k), df.dtype), -1)
    return below + diagonal[..., None] * jnp.eye(k, dtype=df.dtype)


def _wisharts(inverted: bool) -> Family:
    sign = -1 if inverted else 1

    def flip(matrix: _Matrix) -> _Matrix:
        """From x to W, and from W's scale to that of x; or back."""
        return definite.inverse(matrix) if inverted else matrix

    def flop(matrix: _Matrix) -> _Matrix:
        """From the inverse of W's scale to the scale of x, or back."""
        return matrix if inverted else definite.inverse(matrix)

    def degrees(eta: _Pair) -> Float[Array, ""]:
        return 2 * eta[0] + sign * (definite.side(eta[1]) + 1)

    def log_partition(eta: _Pair) -> Float[Array, ""]:
        half, k = degrees(eta) / 2, definite.side(eta[1])
        gammas = gammaln(half - jnp.arange(k, dtype=half.dtype) / 2).sum()
        log_det = definite.log_det(to_precision(eta[1]) / 2)
        return gammas + k * (k - 1) / 4 * math.log(math.pi) - half * log_det

    def statistic(x: _Matrix) -> _Pair:
        if x.shape[0] != x.shape[1]:
            raise ValueError(f"Each row must be a square matrix, but has shape {x.shape}.")
        return sign * definite.log_det(x), definite.pack(flip(x))

    def weighted_sum(x: Float[Array, "n k k"], weights: Float[Array, " n"]) -> _Pair:
        log_dets = (weights * jax.vmap(definite.log_det)(x)).sum()
        return sign * log_dets, definite.sum_of_matrices(x, weights, inverted=inverted)

    def natural(df: Float[Array, ""], scale: _Matrix) -> _Pair:
        return (df - sign * (len(scale) + 1)) / 2, from_precision(flop((scale + scale.T) / 2))

    def closed_form(t: _Pair) -> Params:
        mean = definite.unpack(t[1])
        df = _degrees_of_freedom(definite.log_det(mean) - t[0], len(mean))
        # The terms of df's variance cancel by this factor, which is felt before the estimate is.
        cancelled = df * (jnp.diagonal(mean) * jnp.diagonal(definite.inverse(mean))).max() ** 2
        holds = has_a_square(jnp.diagonal(mean)) & has_a_square(jnp.diagonal(mean) / df)
        df = jnp.where(holds & (cancelled * jnp.finfo(df.dtype).eps < 0.1), df, jnp.nan)
        return {"df": df, "scale": flip(mean / df)}

    def limit(t: _Pair, x: _Matrix, _: _Matrix) -> Params:
        scale = jnp.where(x == 0, 0, x * jnp.inf) if inverted else jnp.zeros_like(x)
        k = definite.side(t[1])
        return {"df": jnp.asarray(jnp.inf), "scale": jnp.broadcast_to(scale, (k, k))}

    def draw(key: PRNGKeyArray, eta: _Pair, shape: tuple[int, ...]) -> Array:
        root = definite.cholesky(flop(to_precision(eta[1])))
        factor = _bartlett(key, degrees(eta), len(root), shape)
        if inverted:
            # Inverting the factor loses half the digits that inverting W would.
            eye = jnp.broadcast_to(jnp.eye(len(root), dtype=root.dtype), factor.shape)
            factor = jax.scipy.linalg.solve_triangular(factor, eye, lower=True).mT
        factor = root @ factor
        x = factor @ factor.mT
        return (x + x.mT) / 2

    return Family(
        log_partition=log_partition,
        statistic=statistic,
        event_ndim=2,
        log_base_measure=lambda x: 0.0,
        support=support.positive_definite(),
        sampler=draw,
        to_params=lambda eta: {"df": degrees(eta), "scale": flop(to_precision(eta[1]))},
        to_natural=natural,
        ranges={"df": "positive", "scale": "covariance"},
        closed_form=closed_form,
        boundary=Boundary(Boundary.constant_data().reached, limit),
        weighted_sum=weighted_sum,
    )


@family_factory()
def wishart() -> Family:
    """Parameters `df` and `scale`, for positive definite matrices.
    T = (log det x, x's upper triangle by rows).

    For k × k matrices, df > k − 1. The mean is df · scale.
    """
    return _wisharts(inverted=False)


@family_factory()
def inverse_wishart() -> Family:
    """Parameters `df` and `scale`, for positive definite matrices.
    T = (log det x⁻¹, x⁻¹'s upper triangle by rows).

    For k × k matrices, df > k − 1. The mean, where there is one, is scale / (df − k − 1).
    """
    return _wisharts(inverted=True)
