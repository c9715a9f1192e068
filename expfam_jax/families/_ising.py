"""The Ising model on a complete graph, normalised by listing every state."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from expfam_jax.core import support
from expfam_jax.core.factory import family_factory
from expfam_jax.core.family import Family
from expfam_jax.numerics import definite

MAX_SPINS = 16  # a Hessian then holds 9 million numbers, and each further spin doubles that

_Pair = tuple[Float[Array, " k"], Float[Array, " pairs"]]


def _require_few(spins: int) -> None:
    if spins > MAX_SPINS:
        raise ValueError(
            f"ising() sums over all 2^k states of k spins, so it is limited to {MAX_SPINS} spins; "
            f"this has {spins}."
        )


def _pairs(matrix: Float[Array, "k k"]) -> Float[Array, " pairs"]:
    if len(matrix) < 2:
        raise ValueError("ising() needs at least 2 spins.")
    return definite.pack(matrix[:-1, 1:])


def _coupling(eta: _Pair) -> Float[Array, "k k"]:
    upper = jnp.pad(jnp.triu(definite.unpack(eta[1])), ((0, 1), (1, 0)))
    return upper + upper.T


def _spins(state: Int[Array, "*b"], k: int, dtype: np.dtype) -> Float[Array, "*b k"]:
    """The binary digits of a state's number, the highest first."""
    return (2 * (state[..., None] >> jnp.arange(k - 1, -1, -1) & 1) - 1).astype(dtype)


def _exponents(eta: _Pair) -> Float[Array, " states"]:
    """⟨η, T⟩ for every state, as a table of two halves' states: T itself is never listed."""
    field, coupling, k = eta[0], _coupling(eta), len(eta[0])
    _require_few(k)

    def within(half: slice) -> tuple[Array, Array]:
        size = len(field[half])
        x = _spins(jnp.arange(2**size), size, field.dtype)
        return x, ((field[half] + x @ coupling[half, half] / 2) * x).sum(1)

    first, second = slice(k // 2), slice(k // 2, None)
    (x, rows), (y, columns) = within(first), within(second)
    return (rows[:, None] + columns + x @ coupling[first, second] @ y.T).ravel()


def _weighted_sum(x: Float[Array, "n k"], weights: Float[Array, " n"]) -> _Pair:
    _require_few(x.shape[1])
    return (weights[:, None] * x).sum(0), _pairs(
        definite.unpack(definite.sum_of_outers(x, weights))
    )


def _draw(key: PRNGKeyArray, eta: _Pair, shape: tuple[int, ...]) -> Array:
    p = jax.nn.softmax(_exponents(eta))
    return _spins(random.choice(key, len(p), shape, p=p), len(eta[0]), p.dtype)


@family_factory()
def ising() -> Family:
    """Parameters `field` and `coupling`, for rows of 2 to 16 spins in {−1, 1}.
    T = (x, xᵢxⱼ for i < j by rows).

    The probability is proportional to exp(⟨field, x⟩ + xᵀ coupling x / 2), where `coupling` is
    symmetric with a zero diagonal. There is no estimate if, for example, two spins always agree.
    """
    return Family(
        log_partition=lambda eta: jax.nn.logsumexp(_exponents(eta)),
        statistic=lambda x: (x, _pairs(jnp.outer(x, x))),
        event_ndim=1,
        log_base_measure=lambda x: 0.0,
        support=support.points([-1, 1]),
        sampler=_draw,
        to_params=lambda eta: {"field": eta[0], "coupling": _coupling(eta)},
        to_natural=lambda field, coupling: (field, _pairs(coupling + coupling.T) / 2),
        start=lambda t: jax.tree.map(jnp.zeros_like, t),
        minimal=True,
        work=lambda parameters: 2 ** min(math.isqrt(2 * parameters), MAX_SPINS) // 4,
        weighted_sum=_weighted_sum,
    )
