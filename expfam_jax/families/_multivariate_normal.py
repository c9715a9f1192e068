"""Normal vectors, with a full, a diagonal or an isotropic covariance."""

from typing import Any

import jax.numpy as jnp
from jax import random
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.centring import Centring, Params
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.families._normal import normal
from expfam_jax.numerics import definite
from expfam_jax.numerics.definite import pack, unpack
from expfam_jax.numerics.linalg import add_entries
from expfam_jax.numerics.special.gamma import HALF_LOG_2PI
from expfam_jax.numerics.special.series import is_double

_Pair = tuple[Float[Array, " k"], Float[Array, " packed"]]


def to_precision(packed: Float[Array, " packed"]) -> Float[Array, "k k"]:
    """The P for which ⟨packed, the upper triangle of S⟩ = −tr(PS) / 2."""
    # An entry off the diagonal stands for two terms of the trace.
    return -unpack(packed) * (1 + jnp.eye(definite.side(packed), dtype=packed.dtype))


def from_precision(precision: Float[Array, "k k"]) -> Float[Array, " packed"]:
    return pack(-precision / (1 + jnp.eye(len(precision), dtype=precision.dtype)))


def has_a_square(x: Float[Array, "*b"]) -> Bool[Array, ""]:
    """Whether x² keeps its digits. Without a frame of scale, the information needs it to."""
    limits = jnp.finfo(x.dtype)
    return ((x * x > limits.tiny / limits.eps) & (x * x < limits.max * limits.eps)).all()


def _log_partition(eta: _Pair) -> Float[Array, ""]:
    precision = to_precision(eta[1])
    return (
        add_entries(eta[0] * definite.solve(precision, eta[0])) - definite.log_det(precision)
    ) / 2


def _params(eta: _Pair) -> Params:
    precision = to_precision(eta[1])
    return {"mean": definite.solve(precision, eta[0]), "covariance": definite.inverse(precision)}


def _natural(mean: Float[Array, " k"], covariance: Float[Array, "k k"]) -> _Pair:
    covariance = (covariance + covariance.T) / 2
    return definite.solve(covariance, mean), from_precision(definite.inverse(covariance))


def _moments(t: _Pair) -> Params:
    return {"mean": t[0], "covariance": unpack(t[1]) - jnp.outer(t[0], t[0])}


def _is_singular(t: _Pair) -> Bool[Array, ""]:
    """Whether the rows lie in a hyperplane, to rounding."""
    precision = definite.inverse(_moments(t)["covariance"])
    inflation = jnp.diagonal(precision) * jnp.diagonal(unpack(t[1]))
    return ~(inflation.sum() < 1 / (16 * jnp.finfo(inflation.dtype).eps))


def _has_no_estimate(t: _Pair, low: Array, high: Array) -> Bool[Array, ""]:
    # In float32, columns that merely agree to three digits look singular too.
    return (low == high).any() | (low <= high).all() & _is_singular(t) & is_double(low)


def _closed_form(t: _Pair) -> Params:
    params = _moments(t)
    return params | {"covariance": jnp.where(_is_singular(t), jnp.nan, params["covariance"])}


def _moved(t: _Pair, shift: Float[Array, " k"], scale: Float[Array, " k"]) -> _Pair:
    cross = jnp.outer(shift, scale * t[0] + shift / 2)
    return shift + scale * t[0], pack(cross + cross.T + jnp.outer(scale, scale) * unpack(t[1]))


def _draw(key: PRNGKeyArray, eta: _Pair, shape: tuple[int, ...]) -> Array:
    mean, covariance = _params(eta).values()
    return random.multivariate_normal(key, mean, covariance, shape, mean.dtype)


@family_factory()
def multivariate_normal() -> Family:
    """Parameters `mean` and `covariance`, for vectors. T = (x, xxᵀ's upper triangle by rows)."""
    return Family(
        log_partition=_log_partition,
        statistic=lambda x: (x, definite.packed_outer(x)),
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
        weighted_sum=lambda x, w: ((w[:, None] * x).sum(0), definite.sum_of_outers(x, w)),
    )


def _uncorrelated(**particular: Any) -> Family:
    """The scalar normal's functions act entry by entry, and broadcast a single variance."""
    entry = normal().definition

    def draw(key: PRNGKeyArray, eta: Any, shape: tuple[int, ...]) -> Array:
        mean, variance = entry.params(eta).values()
        return mean + jnp.sqrt(variance) * random.normal(key, (*shape, len(mean)), mean.dtype)

    return Family(
        event_ndim=1,
        log_base_measure=lambda x: -len(x) * HALF_LOG_2PI,
        support=support.interval(),
        sampler=draw,
        to_params=entry.to_params,
        to_natural=entry.to_natural,
        log_partition=lambda eta: entry.log_partition(eta).sum(),
        ranges={"variance": "positive"},
        **particular,
    )


@family_factory()
def diagonal_normal() -> Family:
    """Parameters `mean` and `variance`, both vectors, for vectors of independent normal entries.
    T = (x, x²), entry by entry.
    """
    entry = normal().definition
    return _uncorrelated(
        statistic=entry.statistic,
        closed_form=entry.closed_form,
        boundary=Boundary(lambda t, low, high: (low == high).any()),
        centring=entry.centring,
    )


def _isotropic_fit(t: tuple[Float[Array, " k"], Float[Array, ""]]) -> Params:
    variance = (t[1] - add_entries(t[0] ** 2)) / len(t[0])
    return {"mean": t[0], "variance": jnp.where(has_a_square(variance), variance, jnp.nan)}


@family_factory()
def isotropic_normal() -> Family:
    """Parameters `mean`, a vector, and one `variance`, for vectors of independent normal entries.
    T = (x, |x|²).
    """
    return _uncorrelated(
        statistic=lambda x: (x, add_entries(x * x)),
        closed_form=_isotropic_fit,
        boundary=Boundary.constant_data(lambda t: {"mean": t[0], "variance": 0.0}),
        # A frame's scale differs between coordinates, which would take x out of the family.
        centring=Centring(
            "shift",
            params=lambda p, shift, _: {"mean": p["mean"] + shift, "variance": p["variance"]},
            statistic=lambda t, shift, _: (t[0] + shift, t[1] + (shift * (shift + 2 * t[0])).sum()),
            location=lambda p: p["mean"],
        ),
    )
