"""Connor and Mosimann's distribution: each part is a beta share of what the earlier ones left."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.centring import Params
from expfam_jax.core.definition import Boundary, ravel
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.families._beta import beta
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.gamma import betaln
from expfam_jax.numerics.special.series import is_double

_Shares = Float[Array, " k_less_1"]
_Pair = tuple[_Shares, _Shares]


def _later_parts(like: _Shares) -> _Shares:
    """The Jacobian of the shares is a product of powers of 1 − z, so it moves η by these."""
    return jnp.arange(len(like), 0, -1, dtype=like.dtype)


def _params(eta: _Pair) -> Params:
    return {"a": eta[0] + 1, "b": eta[1] + _later_parts(eta[1])}


def _natural(a: _Shares, b: _Shares) -> _Pair:
    return a - 1, b - _later_parts(b)


def _statistic(x: Float[Array, " k"]) -> _Pair:
    if len(x) < 2:
        raise ValueError(f"Each row must have at least 2 parts, not {len(x)}.")
    # Summed from the end, since 1 − (the earlier parts) would cancel.
    rest = lax.associative_scan(jnp.add, x[1:], reverse=True)
    return -jnp.log1p(rest / x[:-1]), -jnp.log1p(x[:-1] / rest)


def _start(t: _Pair) -> _Pair:
    share = beta().definition
    assert share.start is not None
    a_less_1, b_less_1 = jax.vmap(ravel, out_axes=1)(jax.vmap(share.start)(t))
    return _natural(a_less_1 + 1, b_less_1 + 1)


def _constant_shares(t: _Pair, low: Array, high: Array) -> Bool[Array, " k_less_1"]:
    """The range of x shows it for some; for the rest, the geometric means of z and 1 − z do."""
    fixed = jnp.broadcast_to(low == high, len(t[0]) + 1)
    shown = (jnp.cumsum(~fixed)[:-1] == 0) | (jnp.cumsum(~fixed[::-1])[:0:-1] == 0)
    lesser, greater = jnp.minimum(*t), jnp.maximum(*t)
    gap = -jnp.expm1(greater) / jnp.exp(lesser) - 1
    # In float32, shares that merely agree to three digits look constant too.
    rounded = jnp.abs(gap) < 4 * jnp.finfo(gap.dtype).eps * (1 - lesser)
    return shown | rounded & (low <= high).all() & is_double(gap)


def _limit(t: _Pair, low: Array, high: Array) -> Params:
    return dict.fromkeys("ab", jnp.where(_constant_shares(t, low, high), jnp.inf, jnp.nan))


def _draw(key: PRNGKeyArray, eta: _Pair, shape: tuple[int, ...]) -> Array:
    both = jnp.stack(list(_params(eta).values()))
    logs = jax.nn.log_softmax(draws.log_gamma(key, both, (*shape, *both.shape)), -2)
    zero = jnp.zeros((*shape, 1), both.dtype)
    taken = jnp.concatenate([logs[..., 0, :], zero], -1)
    return jnp.exp(taken + jnp.concatenate([zero, logs[..., 1, :].cumsum(-1)], -1))


@family_factory()
def generalized_dirichlet() -> Family:
    """Parameters `a` and `b` of length k − 1, for rows of k positive parts that sum to 1.
    T = (log z, log(1 − z)), where zᵢ = xᵢ / (xᵢ + … + xₖ).

    The shares zᵢ are independent, and beta(aᵢ, bᵢ). If one is constant there is no estimate: its
    parameters are then infinite, and those of the others NaN.
    """
    return Family(
        log_partition=lambda eta: betaln(*_params(eta).values()).sum(),
        statistic=_statistic,
        event_ndim=1,
        log_base_measure=lambda x: 0.0,
        support=support.simplex(),
        sampler=_draw,
        to_params=_params,
        to_natural=_natural,
        ranges={"a": "positive", "b": "positive"},
        start=_start,
        minimal=True,
        boundary=Boundary(lambda *data: _constant_shares(*data).any(), _limit),
    )
