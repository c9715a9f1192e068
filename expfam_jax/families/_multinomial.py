"""Draws from categories. For k of them, η holds the k − 1 log odds against the last."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import random
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.core.form import Categories
from expfam_jax.core.measure import Density
from expfam_jax.numerics import draws
from expfam_jax.numerics.linalg import add_entries
from expfam_jax.numerics.special.gamma import betaln, log_factorial
from expfam_jax.numerics.special.logexp import log1mexp
from expfam_jax.numerics.special.poisson import log_binomial, log_poisson

_MOST_CATEGORIES = 2**22


def _logits(eta: Float[Array, " k_less_1"]) -> Float[Array, " k"]:
    return jnp.append(eta, 0)


def _log_arrangements(x: Float[Array, " k"]) -> Float[Array, ""]:
    return log_factorial(add_entries(x)) - add_entries(log_factorial(x))


def _mean(
    log_mass: Callable[[Array], Array], of: Callable[[Array], Array], most: Any, like: Array
) -> Array:
    """A mean over one count. Written as Poisson terms, each entropy here is a sum of such."""
    return Density(support.integers(0, most), (), lambda x: (), log_mass, like.dtype).mean(of)


def _counts(key: PRNGKeyArray, eta: Array, trials: Any, shape: tuple[int, ...]) -> Array:
    p = jax.nn.softmax(_logits(eta))
    return random.multinomial(key, trials, jnp.broadcast_to(p, (*shape, len(p))), dtype=p.dtype)


def _categories(k: int, trials: Any, last_is_absent: Any, **particular: Any) -> Family:
    if not 2 <= operator.index(k) <= _MOST_CATEGORIES:
        raise ValueError(
            f"k is the number of categories, and must be at least 2 and at most "
            f"{_MOST_CATEGORIES:,}, not {k}."
        )

    def shares(t: Float[Array, " k_less_1"]) -> Float[Array, " k"]:
        return jnp.append(t / trials, 1 - t.sum() / trials)

    def lacks_last(t: Float[Array, " k_less_1"], low: Array, high: Array) -> Array:
        # The last share is known only to rounding, so the range decides wherever there is one.
        no_share = jnp.abs(shares(t)[-1]) < 8 * jnp.finfo(t.dtype).eps
        return jnp.where((low > high).all(), no_share, last_is_absent(high))

    def limit(t: Float[Array, " k_less_1"], low: Array, high: Array) -> dict[str, Array]:
        p = shares(t)
        return {"p": p.at[-1].set(jnp.where(lacks_last(t, low, high), 0, jnp.maximum(p[-1], 0)))}

    return Family(
        log_partition=lambda eta: trials * jax.nn.logsumexp(_logits(eta)),
        to_params=lambda eta: {"p": jax.nn.softmax(_logits(eta))},
        to_natural=lambda p: jnp.log(p[:-1]) - jnp.log(p[-1]),
        ranges={"p": "probability"},
        closed_form=lambda t: {"p": shares(t)},
        boundary=Boundary(lambda t, *ends: (t == 0).any() | lacks_last(t, *ends), limit),
        regression=Categories(k),
        mean_sampler=lambda key, eta, n, shape: _counts(key, eta, n * trials, shape)[..., :-1] / n,
        **particular,
    )


@family_factory()
def categorical(k: int) -> Family:
    """Parameter `p`, for x in {0, …, k − 1}. T holds the indicators of all but the last."""

    def weighted_sum(x: Float[Array, " n"], weights: Float[Array, " n"]) -> Array:
        return jnp.bincount(x.astype(int), weights, length=k)[:-1]

    return _categories(
        k,
        1,
        lambda high: high < k - 1,
        statistic=lambda x: (x == jnp.arange(k - 1)).astype(float),
        log_base_measure=lambda x: 0.0,
        support=support.integers(0, k - 1),
        sampler=lambda key, eta, shape: random.choice(
            key, k, shape, p=jax.nn.softmax(_logits(eta))
        ),
        weighted_sum=weighted_sum if k > 8 else None,
    )


@family_factory(trials=support.integers(1))
def multinomial(k: int, trials: ArrayLike | None = None) -> Family:
    """Parameter `p`, for rows of k counts. T is the first k − 1 counts or, without `trials`, the
    first k − 1 proportions.

    Given `trials`, every row sums to it. Without, each row has its own total, and the methods
    describe one trial.
    """
    n: Any = 1 if trials is None else trials

    def statistic(x: Float[Array, " k"]) -> Float[Array, " k_less_1"]:
        return x[:-1] / jnp.maximum(add_entries(x), 1) if trials is None else x[:-1]

    def log_density(eta: Array, x: Float[Array, " k"]) -> Array:
        expected = add_entries(x) * jax.nn.softmax(_logits(eta))
        return log_poisson(x, expected).sum() - log_poisson(add_entries(x), add_entries(x))

    def entropy(eta: Array) -> Array:
        def of_count(p: Array, q: Array) -> Array:
            return _mean(
                lambda x: log_binomial(x, n - x, p, q), lambda x: log_poisson(x, n * p), n, p
            )

        p = jax.nn.softmax(_logits(eta))
        others = ((1 - jnp.eye(k, dtype=p.dtype)) * p).sum(1)
        return log_poisson(*[jnp.asarray(n, p.dtype)] * 2) - jax.vmap(of_count)(p, others).sum()

    return _categories(
        k,
        n,
        lambda high: high.ravel()[-1] <= 0,
        statistic=statistic,
        event_ndim=1,
        exposure=add_entries if trials is None else None,
        log_base_measure=_log_arrangements,
        log_density=log_density,
        entropy=entropy,
        support=support.counts(k, trials),
        sampler=lambda key, eta, shape: _counts(key, eta, n, shape),
    )


@family_factory(size=support.interval(0))
def negative_multinomial(size: ArrayLike) -> Family:
    """Parameter `mean`, a vector, for rows of counts. T = x.

    The counts are Poisson with a shared gamma factor, so their covariance is
    diag(mean) + mean meanᵀ / size. η = log(mean / (size + Σ mean)).
    """
    r: Any = size

    def mean(eta: Float[Array, " k"]) -> Float[Array, " k"]:
        return r * jnp.exp(eta) / -jnp.expm1(jax.nn.logsumexp(eta))

    def log_base_measure(x: Float[Array, " k"]) -> Array:
        total = add_entries(x)
        return _log_arrangements(x) - betaln(r, total + 1) - jnp.log(total + r)

    def log_density(eta: Float[Array, " k"], x: Float[Array, " k"]) -> Array:
        # A fit outside the domain must come out imprecise, and not as bad data.
        stop = jnp.maximum(-jnp.expm1(jax.nn.logsumexp(eta)), jnp.finfo(eta.dtype).eps)
        trials = add_entries(x) + r
        counts = log_poisson(x, trials * jnp.exp(eta)).sum() + log_poisson(r, trials * stop)
        return counts - log_poisson(trials, trials) - jnp.log1p(add_entries(x) / r)

    def entropy(eta: Float[Array, " k"]) -> Array:
        def log_mass(m: Array, x: Array) -> Array:
            return log_binomial(x, r, m / (m + r), r / (m + r)) - jnp.log1p(x / r)

        def cross(m: Array) -> Array:
            return _mean(partial(log_mass, m), lambda x: log_poisson(x, m), None, m)

        total = mean(eta).sum()
        crosses = jax.vmap(cross)(jnp.append(mean(eta), total))
        own = _mean(partial(log_mass, total), partial(log_mass, total), None, total)
        return crosses[-1] - own - crosses[:-1].sum()

    def draw(key: PRNGKeyArray, eta: Float[Array, " k"], shape: tuple[int, ...]) -> Array:
        first, second = random.split(key)
        factor = draws.gamma(first, r, (*shape, 1), eta) / r
        return draws.poisson(second, factor * mean(eta), (*shape, len(eta)))

    return Family(
        log_partition=lambda eta: -r * log1mexp(jax.nn.logsumexp(eta)),
        statistic=lambda x: x,
        event_ndim=1,
        log_base_measure=log_base_measure,
        log_density=log_density,
        entropy=entropy,
        support=support.integers(0),
        # Nearer the edge, the rounding of η leaves 1 − Σ exp η without two digits.
        domain=lambda eta: jax.nn.logsumexp(eta) < -128 * jnp.finfo(eta.dtype).eps,
        sampler=draw,
        to_params=lambda eta: {"mean": mean(eta)},
        to_natural=lambda mean: jnp.log(mean / (r + mean.sum())),
        ranges={"mean": "positive"},
        closed_form=lambda t: {"mean": t},
        boundary=Boundary(lambda t, low, high: ((t == 0) & (high <= 0)).any()),
    )
