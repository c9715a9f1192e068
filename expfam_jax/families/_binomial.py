"""Successes in a known number of trials."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import random
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.core.form import Mean, MeanForm, weigh
from expfam_jax.numerics.special.gamma import betaln
from expfam_jax.numerics.special.incomplete import Tails, log_beta_tails
from expfam_jax.numerics.special.logexp import softplus
from expfam_jax.numerics.special.poisson import half_deviance, log_binomial


def _half_deviance(y: Array, mean: Mean) -> Array:
    p, q = mean.value, jnp.exp(mean.log_complement)
    gap = jnp.where(y < 0.5, y - p, q - (1 - y))
    between = half_deviance(y, p, gap) + half_deviance(1 - y, q, -gap)
    # A probability that underflows still has a logarithm.
    return jnp.where(y == 0, -mean.log_complement, jnp.where(y == 1, -mean.log, between))


_SHARES = MeanForm(
    link="logit",
    deviation=lambda mean: jnp.exp((mean.log + mean.log_complement) / 2),
    half_deviance=_half_deviance,
    saturated=lambda y, dispersion: log_binomial(y / dispersion, (1 - y) / dispersion, y, 1 - y),
    loss=lambda y, mean: -weigh(y, mean.log) - weigh(1 - y, mean.log_complement),
    sampler=lambda key, p, phi: random.binomial(key, jnp.round(1 / phi), p, dtype=p.dtype),
    canonical="logit",
    dispersion=1.0,
    high=1.0,
)


def _successes(trials: Any, **particular: Any) -> Family:
    def draw_mean(key: PRNGKeyArray, eta: Array, n: Array, shape: tuple[int, ...]) -> Array:
        # The rarer outcome is drawn, so that the mean is exact where it never occurs.
        rare = random.binomial(key, n * trials, jax.nn.sigmoid(-abs(eta)), shape, eta.dtype) / n
        return jnp.where(eta > 0, trials - rare, rare)

    return Family(
        log_partition=lambda eta: trials * softplus(eta),
        statistic=lambda x: x,
        support=support.integers(0, trials),
        to_params=lambda eta: {"p": jax.nn.sigmoid(eta)},
        to_natural=lambda p: jnp.log(p) - jnp.log1p(-p),
        ranges={"p": "probability"},
        closed_form=lambda t: {"p": jnp.where(t == trials, 1, t / trials)},
        boundary=Boundary(
            lambda t, low, high: (t == 0) & (high <= 0) | (t == trials) & (low >= trials)
        ),
        mean_sampler=draw_mean,
        regression=_SHARES._replace(trials=trials),
        **particular,
    )


@family_factory()
def bernoulli() -> Family:
    """Parameter `p`, for x in {0, 1}. T = x and η = logit p."""
    return _successes(
        1,
        log_base_measure=lambda x: 0.0,
        sampler=lambda key, eta, shape: random.bernoulli(key, jax.nn.sigmoid(eta), shape),
        sure_tails=True,
        log_tails=lambda eta, x: (-softplus(eta), -softplus(-eta)),
    )


@family_factory(trials=support.integers(1))
def binomial(trials: ArrayLike) -> Family:
    """Parameter `p`, for x in {0, …, trials}. T = x and η = logit p."""
    n: Any = trials

    def log_tails(eta: Array, x: Array) -> Tails:
        q, p = jax.nn.sigmoid(-eta), jax.nn.sigmoid(eta)
        return log_beta_tails(n - x, x + 1, q, p, -softplus(eta), -softplus(-eta))

    return _successes(
        n,
        log_base_measure=lambda x: -betaln(x + 1, n - x + 1) - jnp.log1p(n),
        log_density=lambda eta, x: log_binomial(
            x, n - x, jax.nn.sigmoid(eta), jax.nn.sigmoid(-eta)
        ),
        sampler=lambda key, eta, shape: random.binomial(
            key, n, jax.nn.sigmoid(eta), shape, eta.dtype
        ),
        sure_tails=True,
        log_tails=log_tails,
    )
