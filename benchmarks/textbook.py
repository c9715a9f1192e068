"""Newton's method and EM as a textbook has them, batched by a plain `vmap`.

They have no safeguards, statuses or standard errors. Their products have full precision, like ours.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special, stats


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    @jax.jit
    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return run


def _newton(step: Callable[[Array], Array], start: Array) -> Array:
    """After a step of √eps, the error that is left is rounding."""
    tol = jnp.finfo(start.dtype).eps ** 0.5

    def once(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, point, _ = state
        move = step(point)
        return count + 1, point + move, (jnp.abs(move) > tol * (1 + jnp.abs(point))).any()

    return lax.while_loop(lambda s: s[2] & (s[0] < 50), once, (0, start, True))[1]


@_compiled
@jax.vmap
def gamma_shape(x: Array) -> Array:
    gap = jnp.log(x.mean()) - jnp.log(x).mean()

    def step(a: Array) -> Array:
        return (jnp.log(a) - special.digamma(a) - gap) / (special.polygamma(1, a) - 1 / a)

    return _newton(step, 0.5 / gap)


@_compiled
@functools.partial(jax.vmap, in_axes=(None, 0))
def poisson_coefficients(X: Array, y: Array) -> Array:
    """The first column is the intercept."""

    def step(coef: Array) -> Array:
        mean = jnp.exp(X @ coef)
        return jnp.linalg.solve((X.T * mean) @ X, X.T @ (y - mean))

    return _newton(step, jnp.zeros_like(X[0]).at[0].set(jnp.log(y.mean())))


@_compiled
def mixture(steps: int, x: Array, *start: Array) -> tuple[Array, ...]:
    """Weights, means and covariances."""

    def log_density(mean: Array, covariance: Array) -> Array:
        root = jnp.linalg.cholesky(covariance)
        whitened = (x - mean) @ jnp.linalg.inv(root).T
        return -(whitened**2).sum(1) / 2 - jnp.log(jnp.diagonal(root)).sum()

    def refit(share: Array) -> tuple[Array, ...]:
        mean = share @ x / share.sum()
        return share.mean(), mean, ((x - mean).T * share) @ (x - mean) / share.sum()

    def step(_: int, params: tuple[Array, ...]) -> tuple[Array, ...]:
        joint = jnp.log(params[0])[:, None] + jax.vmap(log_density)(*params[1:])
        return jax.vmap(refit)(jax.nn.softmax(joint, 0))

    return lax.fori_loop(0, steps, step, start)


@_compiled
def hmm(steps: int, x: Array, *start: Array) -> tuple[Array, ...]:
    """Baum-Welch for the initial distribution, the transitions, the means and the variances."""

    def step(_: int, params: tuple[Array, ...]) -> tuple[Array, ...]:
        initial, transition, mean, variance = params
        emitted = jax.nn.softmax(stats.norm.logpdf(x[:, None], mean, jnp.sqrt(variance)))

        def forward(prior: Array, likelihood: Array) -> tuple[Array, Any]:
            scale = prior @ likelihood
            filtered = prior * likelihood / scale
            return filtered @ transition, (filtered, likelihood / scale)

        filtered, scaled = lax.scan(forward, initial, emitted)[1]
        later = lax.scan(
            lambda b, e: (transition @ (e * b), b), jnp.ones_like(initial), scaled, reverse=True
        )[1]
        shares = filtered * later
        moves = transition * (filtered[:-1].T @ (scaled * later)[1:])
        mean = x @ shares / shares.sum(0)
        variance = (shares * (x[:, None] - mean) ** 2).sum(0) / shares.sum(0)
        return shares[0] / shares[0].sum(), moves / moves.sum(1, keepdims=True), mean, variance

    return lax.fori_loop(0, steps, step, start)
