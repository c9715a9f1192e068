"""Bernoulli and categorical rows given how often each value occurs: any order is as likely."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, random
from jaxtyping import Array, Int, PRNGKeyArray

from expfam_jax.core.family import Family
from expfam_jax.inference.conditioning._law import (
    MOST_LISTED_ROWS,
    MOST_OUTCOMES,
    Given,
    Law,
    Weighted,
)


def _orders(given: Given) -> Int[Array, ""]:
    """The multinomial coefficient, or some number above MOST_OUTCOMES."""
    ranked = jnp.sort(given.masked(given.x, jnp.inf))
    place = jnp.arange(1, len(ranked) + 1, dtype=jnp.int32)
    repeat = given.masked(place - jnp.searchsorted(ranked, ranked).astype(jnp.int32), 1)

    def grow(count: Array, ratio: tuple[Array, Array]) -> tuple[Array, None]:
        return jnp.minimum(count * ratio[0] // ratio[1], MOST_OUTCOMES + 1), None

    return lax.scan(grow, jnp.int32(1), (given.masked(place, 1), repeat))[0]


def _taken(left: Int[Array, "size k"], label: Int[Array, " size"]) -> Int[Array, "size k"]:
    return left - jax.nn.one_hot(label, left.shape[1], dtype=left.dtype)


def _at(table: Array, label: Int[Array, " size"]) -> Array:
    return jnp.take_along_axis(table, label[:, None], 1)[:, 0]


def labels(family: Family, given: Given) -> Law:
    (x, n, rows), k = given, int(family.support.high) + 1  # type: ignore[union-attr]
    counts = jnp.bincount(x.astype(jnp.int32), given.real.astype(jnp.int32), length=k)
    read = len(rows)
    remaining = n - jnp.arange(read, dtype=jnp.int32)

    def draw(key: PRNGKeyArray, size: int) -> Weighted:
        def step(left: Array, place: Array) -> tuple[Array, Array]:
            label = (left.cumsum(1) <= place[:, None]).sum(1)
            return _taken(left, label), label

        places = random.randint(key, (read, size), 0, remaining[:, None], jnp.int32)
        return lax.scan(step, jnp.tile(counts, (size, 1)), places)[1].T.astype(x.dtype), 0.0

    def every_value(number: Array) -> Weighted:
        """The rows are the digits of the number, weighted as draws without replacement."""

        def step(state: tuple[Array, Array], _: None) -> tuple[Any, Any]:
            left, number = state
            label = number % k
            return (_taken(left, label), number // k), (label, _at(left, label).clip(0))

        start = jnp.tile(counts, (len(number), 1)), number
        found, ways = lax.scan(step, start, length=read)[1]
        return found.T.astype(x.dtype), jnp.log(ways.astype(x.dtype) / given.size).sum(0)

    def every_order(number: Array) -> Weighted:
        def step(state: tuple[Array, Array, Array], remaining: Array) -> tuple[Any, Array]:
            left, number, orders = state
            each = orders[:, None] * left // remaining  # of those that go on with each label
            ends = each.cumsum(1, jnp.int32)
            label = (ends <= number[:, None]).sum(1)
            return (_taken(left, label), number - _at(ends - each, label), _at(each, label)), label

        start = jnp.tile(counts, (len(number), 1)), number, jnp.full_like(number, _orders(given))
        return lax.scan(step, start, remaining)[1].T.astype(x.dtype), 0.0

    if read <= MOST_LISTED_ROWS and k**read <= MOST_OUTCOMES and not given.is_whole:
        return Law(draw, jnp.int32(k**read), every_value)
    return Law(draw, _orders(given), every_order) if len(x) <= MOST_LISTED_ROWS else Law(draw)
