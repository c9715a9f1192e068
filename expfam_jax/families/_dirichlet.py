"""The Dirichlet distribution."""

import jax.numpy as jnp
import numpy as np
from jax import nn
from jaxtyping import Array, Float

from expfam_jax.core import support
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.numerics import draws
from expfam_jax.numerics.linalg import add_entries
from expfam_jax.numerics.special.gamma import gammaln
from expfam_jax.numerics.special.series import polynomial


def rough_inverse_digamma(y: Float[Array, "*b"]) -> Float[Array, "*b"]:
    """From ψ(a) ≈ log(a − ½), and ψ(a) ≈ −1/a − γ for a small a."""
    return jnp.where(y > -2.22, jnp.exp(y) + 0.5, -1 / (y + np.euler_gamma))


def _start(mean_log: Float[Array, " k"]) -> Float[Array, " k"]:
    major = mean_log > -0.5  # at most one part, which may be 1 to rounding
    shares = jnp.where(major, jnp.expm1(mean_log), jnp.exp(mean_log))
    gap = add_entries(-shares) + ~major.any()  # 1 less the sum of the geometric means
    digamma = mean_log + jnp.log((len(mean_log) - 1) / 2 * (1 / gap + 1) - 0.5 * (1 - gap))
    return rough_inverse_digamma(digamma) - 1


def _log_shares(x: Float[Array, " k"]) -> Float[Array, " k"]:
    """The support lets a sum be off by 1e-5, which would swamp the gap at a high concentration."""
    excess = add_entries(x) - 1
    excess = jnp.where(jnp.abs(excess) > 4 * jnp.finfo(x.dtype).eps, excess, 0)
    return jnp.log(x) - polynomial((0, 1, -1 / 2, 1 / 3), excess)


@family_factory()
def dirichlet() -> Family:
    """Parameter `alpha`, with T = log x. Each row is positive and sums to 1.

    A row whose sum is off by up to 1e-5, as after rounding, is divided by that sum.
    """
    return Family(
        log_partition=lambda eta: gammaln(eta + 1).sum() - gammaln((eta + 1).sum()),
        statistic=_log_shares,
        event_ndim=1,
        log_base_measure=lambda x: 0.0,
        support=support.simplex(),
        sampler=lambda key, eta, shape: nn.softmax(
            draws.log_gamma(key, eta + 1, (*shape, len(eta)))
        ),
        to_params=lambda eta: {"alpha": eta + 1},
        to_natural=lambda alpha: alpha - 1,
        ranges={"alpha": "positive"},
        start=_start,
        minimal=True,
        boundary=Boundary.constant_data(lambda t: {"alpha": jnp.full_like(t, jnp.inf)}),
    )
