"""Counts with no upper bound."""

from typing import Any

import jax.numpy as jnp
from jax import random
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.core.form import Mean, MeanForm, weigh
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.gamma import betaln, gammaln
from expfam_jax.numerics.special.incomplete import log_beta_tails, log_gamma_tails, with_complement
from expfam_jax.numerics.special.logexp import log1mexp, log_logistic
from expfam_jax.numerics.special.poisson import half_deviance, log_binomial, log_poisson

_NEEDS_A_SIZE = (
    "With its size free, the negative binomial is not an exponential family, so it has no A, "
    "summary or conjugate prior. Give size=, or use the family of a fit's result."
)


def _by_logs(k: Array, rate: Array, log_rate: Array, gap: Array) -> Array:
    """`half_deviance`, which stays finite where the rate underflows."""
    faint = (k > 0) & (log_rate < -60)
    log_ratio = jnp.log(jnp.where(faint, k, 1)) - jnp.where(faint, log_rate, 0)
    return jnp.where(faint, k * log_ratio - gap, half_deviance(k, jnp.where(faint, 1, rate), gap))


def _failures(key: PRNGKeyArray, size: Any, odds: Array, shape: tuple[int, ...]) -> Array:
    """Negative binomial draws with the mean size · odds."""
    first, second = random.split(key)
    return draws.poisson(second, draws.gamma(first, size, shape, odds) * odds, shape)


@family_factory()
def poisson() -> Family:
    """Parameter `rate`, for whole x ≥ 0. T = x and η = log rate."""
    return Family(
        log_partition=jnp.exp,
        statistic=lambda x: x,
        log_base_measure=lambda x: -gammaln(x + 1),
        log_density=lambda eta, x: log_poisson(x, jnp.exp(eta)),
        support=support.integers(0),
        sampler=lambda key, eta, shape: draws.poisson(key, jnp.exp(eta), shape),
        mean_sampler=lambda key, eta, n, shape: draws.poisson(key, n * jnp.exp(eta), shape) / n,
        to_params=lambda eta: {"rate": jnp.exp(eta)},
        to_natural=lambda rate: jnp.log(rate),
        ranges={"rate": "positive"},
        closed_form=lambda t: {"rate": t},
        boundary=Boundary.least(0),
        sure_tails=True,
        log_tails=lambda eta, x: log_gamma_tails(x + 1, jnp.exp(eta), eta)[::-1],
        regression=MeanForm(
            link="log",
            deviation=lambda mean: jnp.sqrt(mean.value),
            half_deviance=lambda y, mean: _by_logs(y, mean.value, mean.log, y - mean.value),
            saturated=lambda y, _: log_poisson(y, y),
            loss=lambda y, mean: mean.value - weigh(y, mean.log),
            sampler=lambda key, mean, _: draws.poisson(key, mean, mean.shape),
            canonical="log",
            dispersion=1.0,
        ),
    )


@family_factory()
def geometric() -> Family:
    """Parameter `p`, for whole x ≥ 1. T = x and η = log(1 − p).

    As in SciPy, x counts the trials up to and including the first success. For the failures before
    it, fit `negative_binomial(size=1)`.
    """
    return Family(
        log_partition=lambda eta: eta - log1mexp(eta),
        statistic=lambda x: x,
        log_base_measure=lambda x: 0.0,
        support=support.integers(1),
        sampler=draws.geometric,
        mean_sampler=lambda key, eta, n, shape: (
            1 + _failures(key, n, 1 / jnp.expm1(-eta), shape) / n
        ),
        to_params=lambda eta: {"p": -jnp.expm1(eta)},
        to_natural=lambda p: jnp.log1p(-p),
        ranges={"p": "probability"},
        closed_form=lambda t: {"p": 1 / t},
        boundary=Boundary.least(1),
        sure_tails=True,
        log_tails=lambda eta, x: with_complement(eta * x, False),
    )


def _of_known_size(r: Any) -> MeanForm:
    """A row is y successes and r failures, with the log odds log(μ / r)."""

    def loss(y: Array, mean: Mean) -> Array:
        log_p, log_q = log_logistic(mean.log - jnp.log(r))
        return -weigh(y, log_p) - r * log_q

    def half(y: Array, mean: Mean) -> Array:
        ratio, gap = (y + r) / (mean.value + r), (y - mean.value) * (r / (mean.value + r))
        own = _by_logs(y, mean.value * ratio, mean.log + jnp.log(ratio), gap)
        return own + half_deviance(r, r * ratio, -gap)

    return MeanForm(
        link="log",
        deviation=lambda mean: jnp.sqrt(mean.value) * jnp.sqrt(1 + mean.value / r),
        half_deviance=half,
        saturated=lambda y, _: log_binomial(y, r, y / (y + r), r / (y + r)) - jnp.log1p(y / r),
        loss=loss,
        sampler=lambda key, mean, _: _failures(key, r, mean / r, mean.shape),
        dispersion=1.0,
    )


@family_factory(size=support.interval(0))
def negative_binomial(size: ArrayLike | None = None) -> Family:
    """Parameter `mean`, and `size` if it is not given, for whole x ≥ 0. T = x, and the variance is
    mean + mean² / size.

    η = log(mean / (mean + size)). With the size free there is no A and no summary, so only `fit`
    and `glm` take the family. The result's own `family` has the fitted size, and its methods work.
    """
    if size is None:
        return Family(jnp.exp, lambda x: x, support=support.integers(0), profile=_NEEDS_A_SIZE)
    r: Any = size

    return Family(
        log_partition=lambda eta: -r * log1mexp(eta),
        statistic=lambda x: x,
        log_base_measure=lambda x: -betaln(r, x + 1) - jnp.log(x + r),
        log_density=lambda eta, x: (
            log_binomial(x, r, jnp.exp(eta), -jnp.expm1(eta)) - jnp.log1p(x / r)
        ),
        support=support.integers(0),
        sampler=lambda key, eta, shape: _failures(key, r, 1 / jnp.expm1(-eta), shape),
        mean_sampler=lambda key, eta, n, shape: (
            _failures(key, n * r, 1 / jnp.expm1(-eta), shape) / n
        ),
        to_params=lambda eta: {"mean": r / jnp.expm1(-eta)},
        to_natural=lambda mean: -jnp.log1p(r / mean),
        ranges={"mean": "positive", "size": "positive"},
        closed_form=lambda t: {"mean": t},
        boundary=Boundary.least(0),
        sure_tails=True,
        log_tails=lambda eta, x: log_beta_tails(
            r, x + 1, -jnp.expm1(eta), jnp.exp(eta), log1mexp(eta), eta
        ),
        regression=_of_known_size(r),
    )


def _log_series_start(mean: Array) -> Array:
    """The mean is (eᴸ − 1) / L for L = −log(1 − p). Two Newton steps on that leave one trial."""
    level = jnp.log1p(2 * mean * jnp.log(mean))
    for _ in range(2):
        grown = mean * level
        level -= (level - jnp.log1p(grown)) / (1 - mean / (1 + grown))
    return log1mexp(-level)


def _draw_log_series(key: PRNGKeyArray, eta: Array, shape: tuple[int, ...]) -> Array:
    """A geometric count whose chance of success is (1 − p)ᵁ, for a uniform U."""
    first, second = random.split(key)
    log_failure = log1mexp(draws.open_uniform(first, shape, eta) * log1mexp(eta))
    return draws.geometric(second, log_failure, shape)


@family_factory()
def log_series() -> Family:
    """Parameter `p`, for whole x ≥ 1. T = x and η = log p.

    The probabilities are proportional to pˣ / x.
    """
    return Family(
        log_partition=lambda eta: jnp.log(-log1mexp(eta)),
        statistic=lambda x: x,
        log_base_measure=lambda x: -jnp.log(x),
        support=support.integers(1),
        sampler=_draw_log_series,
        to_params=lambda eta: {"p": jnp.exp(eta)},
        to_natural=lambda p: jnp.log(p),
        ranges={"p": "probability"},
        start=_log_series_start,
        minimal=True,
        boundary=Boundary.least(1, lambda t: {"p": 0.0}),
    )
