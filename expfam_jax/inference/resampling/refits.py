"""What the ways of resampling have in common."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from expfam_jax.core.arrangement import Arrangement
from expfam_jax.core.batching import next_power
from expfam_jax.core.broadcasting import reshape_batch
from expfam_jax.core.centring import Params
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode
from expfam_jax.core.progress import Progress
from expfam_jax.core.tiles import Runs
from expfam_jax.mle.result import FitResult
from expfam_jax.numerics.draws import key_data

_AT_ONCE = 2**22  # numbers in the samples that are held together
_MOST_ROWS = 2**28  # that frequency weights may stand for
_MOST_DRAWN = 2**36  # numbers in one call, which take a core about an hour

Key = UInt32[Array, " words"]


class Refits(NamedTuple):
    """What is kept of each refit."""

    status: Int[Any, "*batch resamples"]
    params: Params
    point: PyTree  # what a user's function takes: η, the coefficients or the named parameters


class Job(NamedTuple):
    """One call's resampling. The host drives it, a turn at a time, and so hears Ctrl-C."""

    mode: Mode
    count: int  # type: ignore[assignment]
    rng: np.random.Generator
    words: int  # in a key
    progress: Progress

    def keys(self, count: int) -> UInt32[np.ndarray, "count words"]:
        """Made on the host, since JAX would compile for each count."""
        return self.rng.integers(2**32, size=(count, self.words), dtype=np.uint32)

    def in_turns(self, edges: Sequence[int] | np.ndarray, run: Callable[..., PyTree]) -> PyTree:
        """`run(begin, end)` between each two edges. The results are joined on their first axis."""
        parts = []
        for begin, end in itertools.pairwise(edges):
            parts.append(jax.tree.map(np.asarray, run(begin, end)))
            self.progress.update(1, total=len(edges) - 1)
        return jax.tree.map(lambda *a: np.concatenate(a), *parts) if parts[1:] else parts[0]

    def in_lanes(self, size: int, run: Callable[[int], PyTree]) -> PyTree:
        """`run(lanes)`, for as many resamples of `size` numbers at a time as can be held."""
        require_few_draws(self.count * size)
        lanes = min(next_power(2, _AT_ONCE / max(size, 1) / 1.5), next_power(2, self.count))
        found = self.in_turns(range(0, self.count + lanes, lanes), lambda *_: run(lanes))
        return jax.tree.map(lambda a: a[: self.count], found)


@contextmanager
def begin(
    mode: Mode, title: str, n: int, seed: PRNGKeyArray | int, progress: bool
) -> Iterator[Job]:
    if mode.traced:
        raise TypeError(f"{title} cannot run inside jit, vmap or grad.")
    if operator.index(n) < 2:
        raise ValueError(f"n is the number of resamples, and must be at least 2, not {n}.")
    key = np.asarray(key_data(seed))
    with closing(Progress(progress, title, "parts")) as bar:
        yield Job(mode, int(n), np.random.default_rng(key.tolist()), len(key), bar)


def require_few_draws(numbers: float, work: int = 1) -> None:
    """Each number takes `work` times as long as a plain one."""
    if numbers > (limit := _MOST_DRAWN / work):
        raise ValueError(
            f"The resamples would hold {numbers:.3g} numbers, past the limit of {limit:.3g}. "
            "Lower n, or take a part of the batch at a time."
        )


def pick(source: PyTree, fit: Int[np.ndarray, " pieces"], *others: Any) -> tuple[PyTree, ...]:
    return *jax.tree.map(lambda a: a[fit], source), *others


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


def on_the_host(job: Job) -> Job:
    """For a plain fit, whose result holds no rows that would be worth leaving on a device."""
    return job._replace(mode=job.mode._replace(on_host=True, split=None))


def flat_fits(result: FitResult, usable: Any) -> tuple[FitResult, Int[np.ndarray, " chosen"]]:
    """The usable fits in order of size, on the host and on one axis; and their places there."""
    parts = jax.tree.map(np.asarray, (result.family, result._fit))
    fits = FitResult(*reshape_batch(parts, result.status.ndim, (result.status.size,)), Labels())  # type: ignore[call-arg]
    chosen = np.flatnonzero(np.asarray(usable))
    chosen = chosen[np.argsort(fits.n[chosen], kind="stable")]
    return jax.tree.map(lambda a: a[chosen], fits), chosen
