"""What the ways of resampling have in common."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree, UInt32

from expfam_jax.core.arrangement import Arrangement
from expfam_jax.core.batching import next_power
from expfam_jax.core.broadcasting import reshape_batch
from expfam_jax.core.centring import Params
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode
from expfam_jax.core.tiles import Runs
from expfam_jax.mle.result import FitResult

_AT_ONCE = 2**22  # numbers in the samples that are held together
_MOST_ROWS = 2**28  # that frequency weights may stand for

Key = UInt32[Array, " words"]


class Refits(NamedTuple):
    """What is kept of each refit."""

    status: Int[Any, "*batch resamples"]
    params: Params
    point: PyTree  # what a user's function takes: η, the coefficients or the named parameters


def checked_count(mode: Mode, n: int, purpose: str) -> int:
    if mode.traced:
        raise TypeError(f"{purpose} cannot run inside jit, vmap or grad.")
    if operator.index(n) < 2:
        raise ValueError(f"n is the number of resamples, and must be at least 2, not {n}.")
    return int(n)


@jax.jit(static_argnums=2)
def _keys(key: Key, turn: int, count: int) -> UInt32[Array, "count words"]:
    return jax.random.split(jax.random.fold_in(key, turn), count)


def in_turns(
    count: int, size: int, key: Key, streams: Callable[[int], int], run: Callable[..., PyTree]
) -> PyTree:
    """`run(turn, lanes, keys)` for `count` resamples of `size` numbers, a few lanes at a time.

    It gets `streams(lanes)` keys. Its results lead with the lanes, and are joined along them.
    """
    lanes = min(next_power(2, _AT_ONCE / max(size, 1) / 1.5), next_power(2, count))
    parts = [
        jax.tree.map(np.asarray, run(turn, lanes, np.asarray(_keys(key, turn, streams(lanes)))))
        for turn in range(-(-count // lanes))
    ]
    return jax.tree.map(lambda *a: np.concatenate(a)[:count], *parts)


def whole_counts(weights: Float[np.ndarray, "... n"]) -> Int[np.ndarray, "... n"]:
    """How many rows each one stands for. A bad weight has already failed its fit."""
    counts = np.where(np.isfinite(weights) & (weights > 0), weights, 0)
    if (fractions := counts[counts % 1 != 0]).size:
        raise ValueError(
            f"A weight counts the rows to draw, so it must be a whole number, not {fractions[0]}."
        )
    if counts.sum() > _MOST_ROWS:
        raise ValueError(f"The weights stand for more than {_MOST_ROWS:,} rows, too many to draw.")
    return counts.astype(int)


def one_row_each(
    arrangement: Arrangement, rows: PyTree, weights: Float[Any, "*lanes n"] | None
) -> tuple[Arrangement, PyTree, Float[np.ndarray, "*lanes more"] | None]:
    """The same table with each row repeated by its weight, and weights of 0 or 1 for that."""
    if weights is None:
        return arrangement, rows, None
    weights, axis = np.asarray(weights), np.ndim(weights) - 1
    counts = whole_counts(weights)
    repeats = counts.reshape(math.prod(counts.shape[:-1]), -1).max(0, initial=1)
    source, ends = np.arange(len(repeats)).repeat(repeats), np.r_[0, repeats.cumsum()]
    present = np.arange(len(source)) - ends[source] < counts[..., source]
    sizes = np.diff(ends[np.r_[0, arrangement.runs.sizes.cumsum()]])
    return (
        Arrangement(Runs(sizes), len(source), arrangement.labels),
        jax.tree.map(lambda a: np.asarray(a).take(source, axis), rows),
        present.astype(weights.dtype),
    )


def with_lanes(tree: PyTree) -> PyTree:
    """With a leading axis for the resamples, which share it."""
    return jax.tree.map(lambda a: np.asarray(a)[None], tree)


def last(refits: Refits, batch_ndim: int) -> Refits:
    """With the axis of resamples moved from before the batch to after it."""
    return jax.tree.map(lambda a: np.moveaxis(a, 0, batch_ndim), refits)


def flat_fits(result: FitResult, usable: Any) -> tuple[FitResult, Int[np.ndarray, " chosen"]]:
    """The result on the host with one axis of fits, and the usable ones in order of size."""
    parts = jax.tree.map(np.asarray, (result.family, result._fit))
    fits = FitResult(*reshape_batch(parts, result.status.ndim, (result.status.size,)), Labels())  # type: ignore[call-arg]
    chosen = np.flatnonzero(np.asarray(usable))
    return fits, chosen[np.argsort(fits.n[chosen], kind="stable")]
