"""Counts given their total, by closed forms that hold for any total."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from expfam_jax.core.family import Family
from expfam_jax.inference.conditioning._law import (
    MOST_LISTED_ROWS,
    MOST_OUTCOMES,
    Given,
    Law,
    Weighted,
)
from expfam_jax.numerics import draws
from expfam_jax.numerics.special.poisson import log_binomial, log_poisson

_TOTALS = 730  # two counts with a larger total have more than MOST_OUTCOMES values


@functools.cache
def _fewer(parts: int) -> Int[np.ndarray, "parts totals"]:
    """Entry [j, s] is the number of ways for j + 1 counts to have a total below s."""
    rows = [np.arange(_TOTALS)]
    for _ in range(parts - 1):
        rows.append(np.minimum(np.cumsum(rows[-1]), MOST_OUTCOMES + 1))
    return np.array(rows, np.int32)


def _compositions(parts: int, most: Array) -> tuple[Array, Callable[[Array], Array]]:
    """How many vectors of `parts` counts have a total up to `most`, and those by their number."""
    total = jnp.minimum(most, MOST_OUTCOMES).astype(jnp.int32)
    if parts < 2:
        return total * parts + 1, lambda number: jnp.tile(number[:, None], parts)
    table = jnp.asarray(_fewer(parts))

    def by_number(number: Int[Array, " size"]) -> Int[Array, "size parts"]:
        def peel(number: Array, fewer: Array) -> tuple[Array, Array]:
            total = jnp.searchsorted(fewer, number, side="right") - 1
            return number - fewer[total], total

        totals = lax.scan(peel, number, table, reverse=True)[1]
        return jnp.diff(totals, axis=0, prepend=0).T

    return table[-1, jnp.minimum(total + 1, _TOTALS - 1)], by_number


def _row_by_row(
    take: Callable[[PRNGKeyArray, Array, Any], Array], total: Array, by_row: Any
) -> Callable[[PRNGKeyArray, int], Weighted]:
    """Draws in which each row takes its part of what the earlier ones have left."""

    def draw(key: PRNGKeyArray, size: int) -> Weighted:
        def step(left: Array, given: tuple[PRNGKeyArray, Any]) -> tuple[Array, Array]:
            row = take(given[0], left, given[1])
            return left - row, row

        keys = random.split(key, len(by_row))
        rows = lax.scan(step, jnp.broadcast_to(total, (size, *total.shape)), (keys, by_row))[1]
        return rows.swapaxes(0, 1), 0.0

    return draw


def _unbounded(given: Given, size: Array | None) -> Law:
    """Poisson counts, or negative binomial ones of this size."""
    x, _, rows = given
    n, total, free = given.size, given.total(x), min(len(rows), len(x) - 1)
    mean = total / n

    def log_mass(count: Array, pooled: Array | int) -> Array:
        if size is None:
            return log_poisson(count, pooled * mean)
        p, q = mean / (mean + size), size / (mean + size)
        return log_binomial(count, pooled * size, p, q) - jnp.log1p(count / (pooled * size))

    def take(key: PRNGKeyArray, left: Array, others: Array) -> Array:
        first, second = random.split(key)
        share = 1 / (1 + others)
        if size is not None:
            shapes = size * jnp.stack([jnp.ones_like(others), jnp.maximum(others, 1)])
            logs = draws.log_gamma(first, shapes, (len(left), 2))
            share = jnp.where(others > 0, jax.nn.sigmoid(logs[:, 0] - logs[:, 1]), 1)
        return random.binomial(second, left, share, dtype=x.dtype)

    draw = _row_by_row(take, total, n - 1 - jnp.arange(len(rows), dtype=x.dtype))
    if free > MOST_LISTED_ROWS:
        return Law(draw)
    count, by_number = _compositions(free, total)

    def outcomes(number: Array) -> Weighted:
        counts = by_number(number).astype(x.dtype)
        rest = total - counts.sum(1)
        log_weights = log_mass(counts, 1).sum(1) + log_mass(rest, n - free)
        return jnp.column_stack([counts, rest])[:, : len(rows)], log_weights

    return Law(draw, count, outcomes)


def _changed(law: Law, change: Callable[[Array], Array]) -> Law:
    def after(source: Callable[..., Weighted]) -> Callable[..., Weighted]:
        def changed(*arguments: Any) -> Weighted:
            rows, log_weights = source(*arguments)
            return change(rows), log_weights

        return changed

    return Law(after(law.draw), law.count, law.outcomes and after(law.outcomes))


def poisson(family: Family, given: Given) -> Law:
    return _unbounded(given, None)


def negative_binomial(family: Family, given: Given) -> Law:
    return _unbounded(given, family.fixed["size"])


def geometric(family: Family, given: Given) -> Law:
    failures = _unbounded(given._replace(x=given.x - 1), jnp.ones((), given.x.dtype))
    return _changed(failures, lambda rows: rows + 1)


def _hypergeometric(key: PRNGKeyArray, good: Array, bad: Array, taken: Array) -> Array:
    """By inversion, stepping outward from the mode on both sides."""
    both = jnp.maximum(good + bad, 1)
    mode = jnp.floor((taken + 1) * ((good + 1) / (good + bad + 2)))
    mode = jnp.clip(mode, jnp.maximum(0, taken - bad), jnp.minimum(good, taken))
    successes = jnp.stack([mode, taken - mode, taken])
    trials = jnp.stack([good, bad, good + bad])
    logs = log_binomial(successes, trials - successes, taken / both, (both - taken) / both)
    peak = jnp.exp(logs[0] + logs[1] - logs[2])

    def ratio(k: Array) -> tuple[Array, Array]:
        """The two sides of P(k + 1) / P(k)."""
        return (good - k) * (taken - k), (k + 1) * (bad - taken + k + 1)

    def step(state: Any) -> Any:
        distance, found, u, up, down = state
        above, below = mode + distance, mode - distance
        up = jnp.where(up > 0, up * jnp.divide(*ratio(above - 1)), 0)
        down = jnp.where(down > 0, down * jnp.divide(*ratio(below)[::-1]), 0)
        found = jnp.where((u >= 0) & (u < up + down), jnp.where(u < up, above, below), found)
        return distance + 1, found, u - up - down, up, down

    def unsettled(state: tuple[Array, ...]) -> Array:
        _, _, u, up, down = state
        return ((u >= 0) & (up + down > jnp.finfo(u.dtype).eps * peak)).any()

    u = random.uniform(key, mode.shape, mode.dtype) - peak
    return lax.while_loop(unsettled, step, (jnp.ones((), mode.dtype), mode, u, peak, peak))[1]


def multinomial(family: Family, given: Given) -> Law:
    """A table with both its margins fixed."""
    x, _, rows = given
    k, totals, free = x.shape[1], given.total(x), min(len(rows), len(x) - 1)
    trials = x.sum(1)[np.array(rows)]

    def take(key: PRNGKeyArray, left: Float[Array, "size k"], trials: Array) -> Array:
        def cell(wanted: Array, given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            count = _hypergeometric(*given, wanted)
            return wanted - count, count

        later = jnp.cumsum(left.T[:0:-1], 0)[::-1]
        by_cell = random.split(key, k - 1), left.T[:-1], later
        last, others = lax.scan(cell, jnp.full(len(left), trials), by_cell)
        return jnp.column_stack([others.T, last])

    draw = _row_by_row(take, totals, trials)
    if free * (k - 1) > MOST_LISTED_ROWS:
        return Law(draw)
    # The largest column is the one to leave implicit.
    turn = k - 1 - totals.argmax()
    most = jnp.minimum(totals.sum() - totals.max(), trials[:free].sum())
    count, by_number = _compositions(free * (k - 1), most)

    def outcomes(number: Array) -> Weighted:
        cells = by_number(number).astype(x.dtype).reshape(len(number), free, k - 1)
        cells = jnp.concatenate([cells, (trials[:free] - cells.sum(2))[..., None]], 2)
        cells = jnp.roll(cells, -turn, 2)
        table = jnp.concatenate([cells, (totals - cells.sum(1))[:, None]], 1)
        means = table.sum(2, keepdims=True) * (totals / jnp.maximum(totals.sum(), 1))
        logs = jnp.where(table < 0, -jnp.inf, log_poisson(table, means))
        return table[:, : len(rows)], logs.sum((1, 2))

    return Law(draw, count, outcomes)


def binomial(family: Family, given: Given) -> Law:
    table = jnp.column_stack([given.x, family.fixed["trials"] - given.x])
    return _changed(multinomial(family, given._replace(x=table)), lambda cells: cells[..., 0])
