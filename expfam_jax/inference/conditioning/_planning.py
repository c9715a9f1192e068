"""Finding the lattice of a discrete family's T, and how much of it some samples need."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from expfam_jax.core.batching import next_power
from expfam_jax.core.definition import ravel
from expfam_jax.core.family import Family
from expfam_jax.core.support import Points, Range, untruncated
from expfam_jax.inference.conditioning._lattice import Lattice

_WINDOW = 4096  # whole numbers at which T is examined
_TRACED_TOTAL = 511  # the most digits that samples can total, if they are unbounded and unseen
_MOST_HELD = 2**24  # numbers in a table
_MOST_WORK = 2**30  # terms in all the convolutions of one sample
_FINEST = 64  # parts into which the least gap between values of T may be cut


def _statistics(family: Family, points: np.ndarray) -> Float[np.ndarray, "points d"]:
    """T in float64, also under a trace. It must be the same for every sample of the batch."""

    def at(family: Family) -> Array:
        return jax.vmap(lambda x: ravel(family.definition.T(x)))(jnp.asarray(points))

    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        if not any(isinstance(a, jax.core.Tracer) or np.ndim(a) for a in jax.tree.leaves(family)):
            return np.asarray(at(family))
        try:
            return np.asarray(
                jax.vmap(at, out_axes=None)(jax.tree.map(lambda _: np.ones(1), family))
            )
        except ValueError:  # the result has the mapped axis
            raise ValueError(
                f"The statistic of {family!r} reads a fixed number that is traced or varies in the "
                "batch. Call rao_blackwell for one plain value of it at a time."
            ) from None


def _window(support: Any) -> tuple[np.ndarray, list[int]]:
    """Points of the support, and the places of the ends beyond which it goes on."""
    if isinstance(support, Points):
        return np.array(support.values), []
    low, high = np.ceil(np.min(support.low)), np.floor(np.max(support.high))
    first = low if np.isfinite(low) else high - _WINDOW if np.isfinite(high) else -_WINDOW // 2
    last = min(high, first + _WINDOW)
    return np.arange(first, last + 1.0), [0] * bool(first > low) + [-1] * bool(last < high)


def _digits(t: Float[np.ndarray, " points"]) -> Int[np.ndarray, " points"] | None:
    """The values as whole multiples of one step, from the least."""
    rounding = 64 * np.finfo(float).eps * np.abs(t).max()
    gaps = np.diff(np.unique(t))
    if not (gaps > rounding).any():
        return np.zeros(len(t), int)
    for parts in range(1, _FINEST + 1):
        digits = np.round((t - t.min()) / gaps[gaps > rounding].min() * parts)
        step = np.ptp(t) / digits.max()
        if step > 1000 * rounding and np.abs(t - t.min() - step * digits).max() <= rounding:
            return digits.astype(int)
    return None


def _too_large(family: Family, why: str) -> ValueError:
    return ValueError(
        f"Conditioning {family!r} needs a table over the totals of T, and {why}. Use fewer rows or "
        "smaller counts, or an estimator that is affine in x."
    )


def plan(family: Family, x: Any, shape: tuple[int, ...]) -> Lattice | None:
    """The lattice for the samples `x` of this shape, which are None under a trace; if T has one."""
    support, (n, *event) = family.support and untruncated(family.support), shape
    if not (isinstance(support, Range | Points) and support.discrete) or family.definition.exposure:
        return None
    if any(isinstance(end, jax.core.Tracer) for end in vars(support).values()):
        raise TypeError(f"The support of {family!r} must be known, so its ends cannot be traced.")
    points, open_ends = _window(support)
    if points.ndim == 1 and event:  # the support is that of each entry
        if len(points) ** math.prod(event) > _WINDOW:
            raise _too_large(family, f"a row has more than {_WINDOW:,} values")
        points = np.array(list(itertools.product(points, repeat=math.prod(event))))
        points = points.reshape(-1, *event)
    t = _statistics(family, points)
    points, t = points[np.isfinite(t).all(1)], t[np.isfinite(t).all(1)]
    columns = [_digits(column) for column in t.T]
    if any(column is None for column in columns):
        return None
    digits = np.column_stack(columns)  # type: ignore[arg-type]
    if open_ends:  # a part of T that falls without end is counted downward
        digits = np.where((digits[open_ends] == 0).any(0), digits.max(0) - digits, digits)

    def totals() -> Int[np.ndarray, " d"]:
        if x is None:
            return np.minimum(n * digits.max(0), _TRACED_TOTAL if open_ends else _MOST_HELD)
        rows, place = np.unique(np.reshape(x, (-1, *points.shape[1:])), axis=0, return_inverse=True)
        matches = (rows[:, None] == points).reshape(len(rows), len(points), -1).all(2)
        if not matches.any(1).all():
            raise _too_large(
                family, f"a row lies beyond the first {_WINDOW:,} points of its support"
            )
        found = digits[matches.argmax(1)][place.reshape(-1, n)].sum(1).max(0, initial=0)
        # Rounded up, so that other data seldom compile again.
        return np.array([next_power(2, found[0] + 1) - 1]) if len(found) == 1 else found

    if open_ends:
        # A part that grows toward every open end bounds the rows, since none can pass its total.
        possible = np.ravel((digits <= totals())[:, (digits[open_ends] > 0).all(0)].all(1))
        if possible[open_ends].any():
            raise _too_large(family, f"they leave a row more than {_WINDOW:,} values")
        points, digits = points[possible], digits[possible] - digits[possible].min(0)
    most = np.minimum(totals(), n * digits.max(0))
    kept = (digits <= most).all(1)
    states = math.prod((most + 1).tolist())
    if states * max(n, int(kept.sum())) > _MOST_HELD or states * n * int(kept.sum()) > _MOST_WORK:
        raise _too_large(family, f"{states:,} totals of {n:,} rows are too many")
    return Lattice(
        tuple(points[kept].ravel().tolist()),
        tuple(map(tuple, digits[kept].tolist())),
        tuple((most + 1).tolist()),
    )
