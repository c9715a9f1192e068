"""The likeliest path of a hidden Markov chain."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.latent import chains


def viterbi(
    logs: Float[Array, "k_and_1 k"], emissions: Float[Array, "n k"], first: Bool[Array, " n"]
) -> Int[Array, " n"]:
    """`logs` are those of the initial distribution, then of each row of the transition matrix."""
    return (_in_lanes if chains.is_parallel(logs.shape[1]) else _in_turn)(logs, emissions, first)


def _in_turn(logs: Array, emissions: Array, first: Array) -> Array:
    def forward(best: Array, given: Any) -> tuple[Array, Array]:
        options = best[:, None] + jnp.where(given[1], logs[0], logs[1:])
        best = options.max(0) + (given[0] - given[0].max())
        return best - best.max(), options.argmax(0)

    best, origins = lax.scan(forward, jnp.zeros_like(logs[0]), (emissions, first))
    return lax.scan(
        lambda state, origin: (origin[state], state), best.argmax(), origins, reverse=True
    )[1]


def _in_lanes(logs: Array, emissions: Array, first: Array) -> Array:
    """Each lane is traced back from every state, and then the lanes' ends are matched up."""
    rows, k = emissions.shape
    lanes, emissions = chains.lanes_for(rows, k), emissions - emissions.max(1, keepdims=True)
    steps = chains.into_lanes(emissions, lanes, 0).mT, chains.into_lanes(first, lanes, True)

    def forward(best: Float[Array, "k starts lanes"], given: Any) -> tuple[Array, Array]:
        moves = jnp.where(given[1], logs[0, :, None], logs[1:, :, None])
        options = best[:, None] + moves[:, :, None]
        best = options.max(0) + given[0][:, None]
        return best - best.max((0, 1)), options.argmax(0)[:, 0]

    def back(states: Int[Array, "k lanes"], origins: Array) -> Array:
        return jnp.take_along_axis(origins, states, 0)

    identities = chains.identities(chains.LIKELIEST, k, lanes, logs.dtype)
    products = lax.scan(forward, identities, steps)[0]
    entering = chains.reached(chains.LIKELIEST, products.swapaxes(0, 1))
    best, origins = lax.scan(forward, entering[:, None], steps)
    every = jnp.broadcast_to(jnp.arange(k)[:, None], (k, lanes))
    before, paths = lax.scan(lambda s, origin: (back(s, origin), s), every, origins, reverse=True)
    last = jnp.full((k, 1), best[:, 0, -1].argmax())
    ends = lax.associative_scan(back, jnp.concatenate([before[:, 1:], last], 1), True, axis=1)
    return chains.out_of_lanes(jnp.take_along_axis(paths, ends[None, :1], 1)[:, 0], rows)
