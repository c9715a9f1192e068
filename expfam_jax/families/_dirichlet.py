"""The Dirichlet distribution, and the beta."""

import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float

from expfam_jax.core import support
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.numerics.special.gamma import betaln, gammaln


def _start(mean_log: Float[Array, " k"]) -> Float[Array, " k"]:
    """From ψ(a) ≈ log(a − ½), and ψ(a) ≈ −1/a − γ for a small a."""
    gap = 1 - jnp.exp(mean_log).sum()
    digamma = mean_log + jnp.log((len(mean_log) - 1) / 2 * (1 / gap + 1) - 0.5 * (1 - gap))
    return jnp.where(digamma > -2.22, jnp.exp(digamma) + 0.5, -1 / (digamma + np.euler_gamma)) - 1


@family_factory()
def beta() -> Family:
    """Parameters `a` and `b`, with T = (log x, log(1 − x))."""
    return Family(
        log_partition=lambda eta: betaln(eta[0] + 1, eta[1] + 1),
        statistic=lambda x: (jnp.log(x), jnp.log1p(-x)),
        log_base_measure=lambda x: 0.0,
        support=support.interval(0, 1),
        sampler=lambda key, eta, shape: random.beta(
            key, eta[0] + 1, eta[1] + 1, shape, eta[0].dtype
        ),
        to_params=lambda eta: {"a": eta[0] + 1, "b": eta[1] + 1},
        to_natural=lambda a, b: (a - 1, b - 1),
        ranges={"a": "positive", "b": "positive"},
        start=lambda t: _start(jnp.stack(t)),
        minimal=True,
        boundary=Boundary.constant_data(lambda t: {"a": jnp.inf, "b": jnp.inf}),
    )


@family_factory()
def dirichlet() -> Family:
    """Parameter `alpha`, with T = log x. Each row is positive and sums to 1."""
    return Family(
        log_partition=lambda eta: gammaln(eta + 1).sum() - gammaln((eta + 1).sum()),
        statistic=jnp.log,
        event_ndim=1,
        log_base_measure=lambda x: 0.0,
        support=support.simplex(),
        sampler=lambda key, eta, shape: random.dirichlet(key, eta + 1, shape, eta.dtype),
        to_params=lambda eta: {"alpha": eta + 1},
        to_natural=lambda alpha: alpha - 1,
        ranges={"alpha": "positive"},
        start=_start,
        minimal=True,
        boundary=Boundary.constant_data(lambda t: {"alpha": jnp.full_like(t, jnp.inf)}),
    )
