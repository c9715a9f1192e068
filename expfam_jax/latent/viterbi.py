"""The likeliest path of a hidden Markov chain."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.latent import chains, members


def viterbi(
    logs: Float[Array, "k_and_1 k"],
    emissions: Float[Array, "n k"],
    first: Bool[Array, " n"],
    used: Int[Array, ""] | None = None,
) -> Int[Array, " n"]:
    """`logs` are those of the initial distribution, then of each row of the transition matrix."""
    emissions -= members.largest(emissions.T)[:, None]
    if chains.is_parallel(logs.shape[1]):
        return _in_lanes(logs, emissions, first)
    return _in_turn(logs, emissions, first, len(first) if used is None else used)


def _in_turn(logs: Array, emissions: Array, first: Array, rows: Any) -> Array:
    def row_of(a: Array, row: Array) -> Array:
        return lax.dynamic_index_in_dim(a, row, keepdims=False, allow_negative_indices=False)

    def put(a: Array, row: Array, value: Array) -> Array:
        value = value.astype(a.dtype)
        return lax.dynamic_update_index_in_dim(a, value, row, 0, allow_negative_indices=False)

    def forward(row: Array, state: Any) -> tuple[Array, Array]:
        best, origins = state
        options = best[:, None] + jnp.where(row_of(first, row), logs[0], logs[1:])
        following = options.max(0) + (row_of(emissions, row) - best.max())
        return following, put(origins, row, options.argmax(0))

    def back(count: Array, state: Any) -> tuple[Array, Array]:
        (here, path), row = state, rows - 1 - count
        # XLA may give both indices the type of the second, so that one must be as wide.
        return row_of(row_of(origins, row), here).astype(int), put(path, row, here)

    blank = jnp.zeros(emissions.shape, jnp.int16)
    best, origins = lax.fori_loop(0, rows, forward, (jnp.zeros_like(logs[0]), blank))
    return lax.fori_loop(0, rows, back, (best.argmax(), jnp.zeros(len(first), int)))[1]


def _in_lanes(logs: Array, emissions: Array, first: Array) -> Array:
    """Each lane is traced back from every state, and then the lanes' ends are matched up."""
    rows, k = emissions.shape
    lanes = chains.lanes_for(rows, k)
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
