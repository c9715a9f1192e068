"""The inverse Gaussian (Wald) distribution."""

import jax.numpy as jnp
from jax import random
from jaxtyping import Array, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.centring import Centring, Params
from expfam_jax.core.definition import Boundary
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.core.form import MeanForm
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.erf import erfcx
from expfam_jax.numerics.special.gamma import HALF_LOG_2PI
from expfam_jax.numerics.special.incomplete import Tails, with_complement

_MAX_CANCELLATION = 100

_Pair = tuple[Array, Array]


def _params(eta: _Pair) -> Params:
    return {"mean": jnp.sqrt(-eta[1]) / jnp.sqrt(-eta[0]), "shape": -2 * eta[1]}


def _draw(key: PRNGKeyArray, eta: _Pair, shape: tuple[int, ...]) -> Array:
    params = _params(eta)
    return draws.inverse_gaussian(key, params["mean"], params["shape"], shape)


def _draw_mean(key: PRNGKeyArray, eta: _Pair, n: Array, shape: tuple[int, ...]) -> _Pair:
    first, second = random.split(key)
    mean = _draw(first, (n * eta[0], n * eta[1]), shape)
    return mean, 1 / mean + draws.chi_squared(second, n - 1, shape) / (n * _params(eta)["shape"])


def _log_tails(eta: _Pair, x: Array) -> Tails:
    """Φ(u) + exp(2 shape / mean) Φ(−v), with the exponential that its terms share taken out."""
    p, q = jnp.sqrt(-eta[0]) * jnp.sqrt(x), jnp.sqrt(-eta[1]) / jnp.sqrt(x)
    below, square = p < q, (p - q) ** 2
    first, second = erfcx(jnp.where(below, q - p, p - q)), erfcx(p + q)
    scaled = jnp.where(below, first + second, first - second) / 2
    # Far out only the logarithm of the difference counts, so erfcx(t) ∝ 1/t is close enough.
    remote = ~below & (square * jnp.sqrt(jnp.finfo(x.dtype).eps) > 1)
    share = jnp.where(remote, jnp.log(q) - jnp.log(p + q), 0)
    tail = jnp.log(jnp.where(remote, first, scaled)) + share - square
    # What survives the subtraction in the upper tail. Rounding x alone costs a factor of `square`.
    kept = jnp.where(below, -jnp.expm1(tail), 2 * scaled / first)
    trusted = remote | (kept * (1 + square) * _MAX_CANCELLATION > 1)
    return with_complement(jnp.where(trusted, tail, jnp.nan), below)


@family_factory()
def inverse_gaussian() -> Family:
    """Parameters `mean` and `shape`, for x > 0. T = (x, 1/x).

    The variance is mean³ / shape.
    """
    return Family(
        log_partition=lambda eta: -2 * jnp.sqrt(eta[0] * eta[1]) - jnp.log(-2 * eta[1]) / 2,
        statistic=lambda x: (x, 1 / x),
        log_base_measure=lambda x: -1.5 * jnp.log(x) - HALF_LOG_2PI,
        support=support.interval(0),
        sampler=_draw,
        mean_sampler=_draw_mean,
        to_params=_params,
        to_natural=lambda mean, shape: (-shape / mean / mean / 2, -shape / 2),
        ranges={"mean": "positive", "shape": "positive"},
        closed_form=lambda t: {"mean": t[0], "shape": 1 / (t[1] - 1 / t[0])},
        boundary=Boundary.constant_data(lambda t: {"mean": t[0], "shape": jnp.inf}),
        centring=Centring(
            "scale",
            params=lambda p, _, scale: {"mean": p["mean"] * scale, "shape": p["shape"] * scale},
            statistic=lambda t, _, scale: (t[0] * scale, t[1] / scale),
            location=lambda p: p["mean"],
            log_base_measure=lambda t, _, scale: -1.5 * jnp.log(scale),
        ),
        log_tails=_log_tails,
        regression=MeanForm(  # the dispersion is 1 / shape
            link="inverse_squared",
            deviation=lambda mean: mean.value * jnp.sqrt(mean.value),
            half_deviance=lambda y, mean: (y * jnp.exp(-mean.log) - 1) ** 2 / (2 * y),
            saturated=lambda y, phi: -jnp.log(phi) / 2 - 1.5 * jnp.log(y) - HALF_LOG_2PI,
            sampler=lambda key, mean, phi: draws.inverse_gaussian(key, mean, 1 / phi, mean.shape),
            canonical="inverse_squared",
        ),
    )


def _generalized_start(t: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
    """The inverse Gaussian's fit, which is the member with p = −½."""
    shape = 1 / (t[2] - 1 / t[1])
    return jnp.full_like(shape, -1.5), -shape / t[1] / t[1] / 2, -shape / 2


@family_factory()
def generalized_inverse_gaussian() -> Family:
    """Parameters `p`, `a` and `b`, for x > 0. T = (log x, x, 1/x).

    The density is proportional to xᵖ⁻¹ exp(−(a x + b / x) / 2). Small samples often have no
    estimate, but a gamma (b = 0) or an inverse gamma (a = 0) as their limit.
    """
    return Family.from_support(
        lambda x: (jnp.log(x), x, 1 / x),
        support.interval(0),
        to_params=lambda eta: {"p": eta[0] + 1, "a": 0 - 2 * eta[1], "b": 0 - 2 * eta[2]},
        to_natural=lambda p, a, b: (p - 1, -a / 2, -b / 2),
        ranges={"a": "positive", "b": "positive"},
        start=_generalized_start,
        minimal=True,
        boundary=Boundary.constant_data(lambda t: dict.fromkeys("pab", jnp.nan)),
        centring=Centring(
            "scale",
            params=lambda p, _, scale: {"p": p["p"], "a": p["a"] / scale, "b": p["b"] * scale},
            statistic=lambda t, _, scale: (t[0] + jnp.log(scale), t[1] * scale, t[2] / scale),
            location=lambda p: jnp.sqrt(p["b"] / p["a"]),
        ),
    )
