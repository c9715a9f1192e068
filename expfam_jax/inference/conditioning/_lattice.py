"""Any discrete family whose T lies on a lattice, by convolution.

T becomes whole-number digits, counted from its least values. A state is a total of digits, and a
table holds the mass of m rows at each state. Rows are then chosen one by one.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Int, PRNGKeyArray

from expfam_jax.core.family import Family
from expfam_jax.inference.conditioning._law import MOST_OUTCOMES, Given, Law, Weighted


def _choose(
    share_of: Callable[[Array], Array], points: int, target: Array
) -> tuple[Int[Array, " size"], Array]:
    """The first point at which the running sum of shares passes `target`, and what is left of that.

    If rounding keeps the sum short, it is the point with the largest share.
    """

    def step(state: Any) -> Any:
        point, found, target, largest = state
        share, open_ = share_of(point), largest < jnp.inf
        hit = open_ & (target < share)
        found = jnp.where(hit | (share > largest), point, found)
        largest = jnp.where(hit, jnp.inf, jnp.maximum(largest, share))
        return point + 1, found, jnp.where(open_ & ~hit, target - share, target), largest

    start = jnp.int32(0), jnp.zeros(target.shape, jnp.int32), target, jnp.zeros_like(target)
    return lax.while_loop(lambda s: (s[0] < points) & (s[3] < jnp.inf).any(), step, start)[1:3]


@dataclasses.dataclass(frozen=True)
class Lattice:
    """The points that a row may take, and the digits of T at each."""

    points: tuple[float, ...]  # flattened
    digits: tuple[tuple[int, ...], ...]
    radices: tuple[int, ...]  # each total of digits must lie below its own

    @property
    def states(self) -> int:
        return math.prod(self.radices)

    def _moves(self) -> Int[Array, "points states"]:
        """The state that is left when a row takes each point; `states` where it cannot."""
        state = jnp.arange(self.states, dtype=jnp.int32)
        digits, after, possible = np.array(self.digits, np.int32), state, jnp.asarray(True)
        for j, radix in enumerate(self.radices):
            stride = math.prod(self.radices[j + 1 :])
            possible &= state // stride % radix >= digits[:, [j]]
            after = after - stride * digits[:, [j]]
        return jnp.where(possible, after, self.states)

    def __call__(self, family: Family, given: Given) -> Law:
        definition, x, n, read = family.definition.full, given.x, given.n, len(given.rows)
        points, moves = jnp.asarray(self.points, x.dtype).reshape(-1, *x.shape[1:]), self._moves()
        log_h = jnp.where(
            jax.vmap(definition.contains)(points), jax.vmap(definition.log_h)(points), -jnp.inf
        )
        matches = (x[:, None] == points).reshape(len(x), len(points), -1).all(2)
        total = given.total(jnp.asarray(self.digits, jnp.int32)[matches.argmax(1)])
        fits = matches.any(1).all() & (total < jnp.asarray(self.radices)).all()
        start = jnp.ravel_multi_index(tuple(total), self.radices, "clip").astype(jnp.int32)

        def after(table: Array, move: Array, fill: float) -> Array:
            return table.at[move].get(mode="fill", fill_value=fill)

        def convolve(log_mass: Array, _: None) -> tuple[Array, Array]:
            more = jax.nn.logsumexp(log_h[:, None] + after(log_mass, moves, -np.inf), 0)
            return more, more

        empty = jnp.full(self.states, -jnp.inf, x.dtype).at[0].set(0)
        log_mass = jnp.concatenate([empty[None], lax.scan(convolve, empty, length=len(x))[1]])
        log_rest = log_mass[n - read]

        def finish(chosen: Int[Array, "rows size"], log_weights: Any) -> Weighted:
            return jnp.where(fits, points[chosen.T], jnp.nan), jnp.where(fits, log_weights, jnp.nan)

        def draw(key: PRNGKeyArray, size: int) -> Weighted:
            def step(state: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
                left, u = given
                log_total = log_mass[left, state]

                def chance(point: Array) -> Array:
                    rest = after(log_mass[left - 1], moves[point, state], -np.inf)
                    return jnp.exp(log_h[point] + rest - log_total)

                point = _choose(chance, len(points), u)[0]
                return moves[point, state], point

            by_row = n - jnp.arange(read), random.uniform(key, (read, size), x.dtype)
            return finish(lax.scan(step, jnp.full(size, start), by_row)[1], jnp.zeros((), x.dtype))

        def tally(ways: Array, _: None) -> tuple[Array, Array]:
            more = jnp.where(log_h[:, None] > -jnp.inf, after(ways, moves, 0), 0).sum(0)
            return jnp.minimum(more, MOST_OUTCOMES + 1), ways

        # How many values the rows that are read can still take, with 0, 1, … of them to go.
        all_ways, ways = lax.scan(tally, (log_rest > -jnp.inf).astype(x.dtype), length=read)

        def outcomes(number: Array) -> Weighted:
            def step(carry: tuple[Array, Array], ways: Array) -> tuple[Any, Array]:
                state, number = carry

                def completions(point: Array) -> Array:
                    return after(ways, moves[point, state], 0) * (log_h[point] > -jnp.inf)

                point, number = _choose(completions, len(points), number)
                return (moves[point, state], number), point

            first = jnp.full(len(number), start), number.astype(x.dtype)
            (state, _), chosen = lax.scan(step, first, ways[::-1])
            return finish(chosen, log_h[chosen].sum(0) + log_rest[state])

        return Law(draw, all_ways[start].astype(jnp.int32), outcomes)
