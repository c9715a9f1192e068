"""The multivariate normal distribution."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.centring import Centring, Params
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.families._normal import HALF_LOG_2PI
from expfam_jax.numerics.special.series import is_double

_Pair = tuple[Float[Array, " k"], Float[Array, " packed"]]


def _pack(matrix: Float[Array, "k k"]) -> Float[Array, " packed"]:
    return matrix[np.triu_indices(len(matrix))]


def _unpack(pair: _Pair) -> Float[Array, "k k"]:
    """The symmetric matrix whose upper triangle is the second part."""
    place = np.zeros((len(pair[0]),) * 2, np.int32)
    place[np.triu_indices(len(place))] = np.arange(len(pair[1]))
    return pair[1][np.maximum(place, place.T)]


def _precision(eta: _Pair) -> Float[Array, "k k"]:
    # An entry off the diagonal stands for two terms of the quadratic form.
    return -_unpack(eta) * (1 + jnp.eye(len(eta[0]), dtype=eta[0].dtype))


def _solve(matrix: Float[Array, "k k"], vector: Float[Array, " k"]) -> tuple[Array, Array]:
    """M⁻¹v and M⁻¹."""
    factor = jnp.linalg.cholesky(matrix), True
    inverse = jax.scipy.linalg.cho_solve(factor, jnp.eye(len(matrix), dtype=matrix.dtype))
    return jax.scipy.linalg.cho_solve(factor, vector), (inverse + inverse.T) / 2


def _log_partition(eta: _Pair) -> Float[Array, ""]:
    factor = jnp.linalg.cholesky(_precision(eta))
    whitened = jax.scipy.linalg.solve_triangular(factor, eta[0], lower=True)
    return whitened @ whitened / 2 - jnp.log(jnp.diagonal(factor)).sum()


def _params(eta: _Pair) -> Params:
    mean, covariance = _solve(_precision(eta), eta[0])
    return {"mean": mean, "covariance": covariance}


def _natural(mean: Float[Array, " k"], covariance: Float[Array, "k k"]) -> _Pair:
    first, precision = _solve(covariance, mean)
    return first, _pack(-precision / (1 + jnp.eye(len(mean), dtype=mean.dtype)))


def _moments(t: _Pair) -> Params:
    return {"mean": t[0], "covariance": _unpack(t) - jnp.outer(t[0], t[0])}


def _is_singular(t: _Pair) -> Bool[Array, ""]:
    """Whether the rows lie in a hyperplane, to rounding."""
    _, precision = _solve(_moments(t)["covariance"], t[0])
    inflation = jnp.diagonal(precision) * jnp.diagonal(_unpack(t))
    return ~(inflation.sum() < 1 / (16 * jnp.finfo(inflation.dtype).eps))


def _has_no_estimate(t: _Pair, low: Array, high: Array) -> Bool[Array, ""]:
    # In float32, columns that merely agree to three digits look singular too.
    return (low == high).any() | (low <= high).all() & _is_singular(t) & is_double(low)


def _closed_form(t: _Pair) -> Params:
    params = _moments(t)
    return params | {"covariance": jnp.where(_is_singular(t), jnp.nan, params["covariance"])}


def _moved(t: _Pair, shift: Float[Array, " k"], scale: Float[Array, " k"]) -> _Pair:
    cross = jnp.outer(shift, scale * t[0] + shift / 2)
    return shift + scale * t[0], _pack(cross + cross.T + jnp.outer(scale, scale) * _unpack(t))


def _draw(key: PRNGKeyArray, eta: _Pair, shape: tuple[int, ...]) -> Array:
    mean, covariance = _params(eta).values()
    return random.multivariate_normal(key, mean, covariance, shape, mean.dtype)


@family_factory()
def multivariate_normal() -> Family:
    """Parameters `mean` and `covariance`, with T = (x, the upper triangle of xxᵀ by rows)."""
    return Family(
        log_partition=_log_partition,
        statistic=lambda x: (x, _pack(jnp.outer(x, x))),
        event_ndim=1,
        log_base_measure=lambda x: -len(x) * HALF_LOG_2PI,
        support=support.interval(),
        sampler=_draw,
        to_params=_params,
        to_natural=_natural,
        ranges={"covariance": "covariance"},
        closed_form=_closed_form,
        boundary=Boundary(_has_no_estimate, lambda t, low, high: _moments(t)),
        centring=Centring(
            "affine",
            params=lambda p, shift, scale: {
                "mean": shift + scale * p["mean"],
                "covariance": jnp.outer(scale, scale) * p["covariance"],
            },
            statistic=_moved,
            location=lambda p: p["mean"],
        ),
        weighted_sum=lambda x, w: ((w[:, None] * x).sum(0), _pack((w[:, None] * x).T @ x)),
    )
