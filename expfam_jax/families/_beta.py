"""The beta distribution, and the distribution of its odds."""

from typing import Any

import jax.numpy as jnp
from jax import nn, random
from jaxtyping import Array, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.families._dirichlet import _start as _dirichlet_start
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.gamma import betaln
from expfam_jax.numerics.special.incomplete import Tails, log_beta_tails

_Pair = tuple[Array, Array]


def _of_two_shapes(offset: int, **particular: Any) -> Family:
    """T = (log u, log(1 − u)) for a beta variable u, and η = (a − 1, b − offset)."""
    return Family(
        log_partition=lambda eta: betaln(eta[0] + 1, eta[1] + offset),
        log_base_measure=lambda x: 0.0,
        to_params=lambda eta: {"a": eta[0] + 1, "b": eta[1] + offset},
        to_natural=lambda a, b: (a - 1, b - offset),
        ranges={"a": "positive", "b": "positive"},
        start=lambda t: _dirichlet_start(jnp.stack(t)) + jnp.array([0, 1 - offset], t[0].dtype),
        minimal=True,
        boundary=Boundary.constant_data(lambda t: {"a": jnp.inf, "b": jnp.inf}),
        **particular,
    )


def _log_odds(key: PRNGKeyArray, a: Array, b: Array, shape: tuple[int, ...]) -> Array:
    first, second = random.split(key)
    return draws.log_gamma(first, a, shape) - draws.log_gamma(second, b, shape)


@family_factory()
def beta() -> Family:
    """Parameters `a` and `b`, for 0 < x < 1. T = (log x, log(1 − x))."""
    return _of_two_shapes(
        1,
        statistic=lambda x: (jnp.log(x), jnp.log1p(-x)),
        support=support.interval(0, 1),
        sampler=lambda key, eta, shape: nn.sigmoid(_log_odds(key, eta[0] + 1, eta[1] + 1, shape)),
        sure_tails=True,
        log_tails=lambda eta, x: log_beta_tails(
            eta[0] + 1, eta[1] + 1, x, 1 - x, jnp.log(x), jnp.log1p(-x)
        ),
    )


def _log_shares(odds: Array) -> _Pair:
    return -jnp.log1p(1 / odds), -jnp.log1p(odds)


def _tails_of_odds(eta: _Pair, x: Array) -> Tails:
    return log_beta_tails(eta[0] + 1, eta[1] - 1, x / (1 + x), 1 / (1 + x), *_log_shares(x))


@family_factory()
def beta_prime() -> Family:
    """Parameters `a` and `b`, for x > 0. T = (log(x / (1 + x)), −log(1 + x)).

    That T is the beta's at x / (1 + x). The parts of (log x, log(1 + x)) agree for a large x.
    """
    return _of_two_shapes(
        -1,
        statistic=_log_shares,
        support=support.interval(0),
        sampler=lambda key, eta, shape: jnp.exp(_log_odds(key, eta[0] + 1, eta[1] - 1, shape)),
        sure_tails=True,
        log_tails=_tails_of_odds,
    )
