"""The recursions of a hidden Markov chain.

All the sequences of a fit are one chain, which begins again at each first row. It is cut into lanes
of equal length, whatever the sequences' own, and each step is taken in all lanes at once. A first
pass multiplies each lane's transition matrices, which gives the messages at the lanes' ends.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.latent.members import largest, normalise
from expfam_jax.numerics.linalg import add_along

_Message = Float[Array, "k lanes"]

_SHORT = 1024  # rows that are not worth cutting
_MOST_STATES = 24  # beyond which the k³ of the first pass outweighs its gain


class _Algebra(NamedTuple):
    """Probabilities as they are, or as logarithms."""

    from_log: Callable[[Array], Array]
    to_log: Callable[[Array], Array]
    plain: Callable[[Array], Array]
    times: Callable[[Array, Array], Array]
    over: Callable[[Array, Array], Array]
    total: Callable[[Array], Array]  # over the first axis


def _same(x: Array) -> Array:
    return x


_SCALED = _Algebra(
    jnp.exp, jnp.log, _same, jnp.multiply, lambda a, b: a * (1 / b), lambda a: add_along(a, 0)
)
_LOGS = _Algebra(_same, _same, jnp.exp, jnp.add, jnp.subtract, lambda a: normalise(a)[1])


def lanes_for(rows: int, k: int) -> int:
    return (
        1 if rows <= _SHORT or k > _MOST_STATES else min(2 ** round(math.log2(rows) / 2), 4096 // k)
    )


def into_lanes(a: Array, lanes: int, fill: Any) -> Float[Array, "steps lanes *rest"]:
    padding = jnp.broadcast_to(fill, (-len(a) % lanes, *a.shape[1:])).astype(a.dtype)
    return jnp.concatenate([a, padding]).reshape(lanes, -1, *a.shape[1:]).swapaxes(0, 1)


def out_of_lanes(a: Float[Array, "steps ... lanes"], rows: int) -> Float[Array, "rows ..."]:
    return jnp.moveaxis(a, -1, 0).reshape(-1, *a.shape[1:-1])[:rows]


class Smoothed(NamedTuple):
    logs: Float[Array, "steps lanes"]  # of each row's density given those before it
    states: Float[Array, "steps k lanes"]
    moves: Float[Array, "k k"]  # the expected count of each transition


def smooth(
    logs: Float[Array, "k_and_1 k"],
    emissions: Float[Array, "steps k lanes"],
    first: Bool[Array, "steps lanes"],
    repeats: Float[Array, "steps lanes"],
    in_logs: bool,
) -> Smoothed:
    """`logs` are those of the initial distribution, then of each row of the transition matrix.

    Scaled probabilities are exact while no transition is 0: no state is then ever far less likely
    than another. Otherwise the recursions must run `in_logs`.
    """
    algebra, (_, k, lanes) = _LOGS if in_logs else _SCALED, emissions.shape
    times, over, total = algebra.times, algebra.over, algebra.total
    top = lax.stop_gradient(largest(emissions.swapaxes(0, 1)))
    likelihoods = algebra.from_log(emissions - top[:, None])
    initial, transition = algebra.from_log(logs[0]), algebra.from_log(logs[1:])
    ones = algebra.from_log(jnp.zeros((k, lanes), logs.dtype))

    def ahead(message: Array, first: Array) -> Array:
        """Its first axis is the state, and its last the lane."""
        more = tuple(range(1, message.ndim))
        moved = total(
            times(message[:, None], jnp.expand_dims(transition, range(2, message.ndim + 1)))
        )
        return jnp.where(first, times(jnp.expand_dims(initial, more), total(message)), moved)

    entering, leaving = over(ones, total(ones)), ones
    if lanes > 1:

        def multiply(product: Array, given: Any) -> tuple[Array, None]:
            product = times(ahead(product, given[1]), given[0][:, None])
            return over(product, total(total(product))), None

        identity = algebra.from_log(jnp.where(jnp.eye(k, dtype=bool), 0, -1e30).astype(logs.dtype))
        products = jnp.broadcast_to(identity[..., None], (k, k, lanes))
        products = jnp.moveaxis(lax.scan(multiply, products, (likelihoods, first))[0], -1, 0)

        def across(message: Array, product: Array) -> tuple[Array, Array]:
            following = total(times(product, message[:, None]))
            return over(following, total(following)), message

        entering = lax.scan(across, entering[:, 0], products.mT)[1].T
        leaving = lax.scan(across, ones[:, 0], products, reverse=True)[1].T

    def forward(before: _Message, given: Any) -> tuple[_Message, Any]:
        joint = times(ahead(before, given[1]), given[0])
        density = total(joint)
        return over(joint, density), (before, density)

    last, (befores, densities) = lax.scan(forward, entering, (likelihoods, first))

    def backward(state: Any, given: Any) -> tuple[Any, _Message]:
        (after, filtered, moves), (likelihood, first, repeats, before, density) = state, given
        ratio = over(times(likelihood, after), density)
        pairs = times(transition[..., None], ratio[None])
        moves += jnp.where(first, 0, repeats * algebra.plain(times(before[:, None], pairs)))
        earlier = jnp.where(first, ones, total(pairs.swapaxes(0, 1)))
        return (earlier, before, moves), algebra.plain(times(filtered, after))

    end = over(leaving, total(times(last, leaving))), last, jnp.zeros((k, k, lanes), logs.dtype)
    given = likelihoods, first, repeats, befores, densities
    (_, _, moves), states = lax.scan(backward, end, given, reverse=True)
    return Smoothed(algebra.to_log(densities) + top, states, moves.sum(-1))


def viterbi(
    logs: Float[Array, "k_and_1 k"], emissions: Float[Array, "n k"], first: Bool[Array, " n"]
) -> Int[Array, " n"]:
    """The likeliest path."""

    def forward(best: Array, given: Any) -> tuple[Array, Array]:
        options = best[:, None] + jnp.where(given[1], logs[0], logs[1:])
        best = options.max(0) + (given[0] - given[0].max())
        return best - best.max(), options.argmax(0)

    best, origins = lax.scan(forward, jnp.zeros_like(logs[0]), (emissions, first))
    return lax.scan(
        lambda state, origin: (origin[state], state), best.argmax(), origins, reverse=True
    )[1]
