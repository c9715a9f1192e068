"""The first pass: it checks and counts the rows, and keeps a weighted sample of them.

A uniform sample would miss rare outcomes and rare dummies, which long tables are full of. So a row
is of a kind, by the end of the range or the class that its response is at, and its chance of being
kept is high enough for each kind to have a quota of rows in which each column is not 0.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from expfam_jax.regression import bad_data
from expfam_jax.regression.block import Block, Data, Given
from expfam_jax.regression.streaming.fingerprint import draws, fingerprint
from expfam_jax.regression.streaming.passes import Job, Passes, add

SAMPLE_ROWS = 2**16
_SAMPLE_NUMBERS = 2**22


class Sample(NamedTuple):
    data: Data
    row: Int[np.ndarray, " m"]  # the number of each in the stream
    stands_for: Float[np.ndarray, " m"]  # so many of the stream's rows


def pick(rows: Any, index: Any) -> Any:
    return jax.tree.map(lambda a: a[index], rows)


def join(*parts: Any) -> Any:
    return jax.tree.map(lambda *a: np.concatenate(a), *parts)


class Census(NamedTuple):
    sample: Sample
    whole: Data | None  # all the rows, if they are no more than a sample
    n: float
    mean: Float[np.ndarray, "outcomes 1"]  # of the statistic
    has_constant: bool  # among the columns
    fingerprint: Any


def sample_size(passes: Passes) -> int:
    p = len(passes.given.columns)
    return max(min(SAMPLE_ROWS, _SAMPLE_NUMBERS // p), 8 * p)


class _Count(NamedTuple):
    n: Float[Array, ""]
    mass: Float[Array, ""]
    total: Float[Array, "outcomes 1"]
    cells: Float[Array, "kinds 1+p"]  # the rows of each kind, then those with each column not 0


def _count(block: Block, data: Data, given: Given) -> tuple[Any, ...]:
    fit, rows = block.fit, block.fit.rows
    kinds = len(rows.t) if len(rows.t) > 1 else 3
    kind = rows.t.argmax(0) if len(rows.t) > 1 else fit.model.sides(rows.t, fit.centre)[0] + 1
    kind = jnp.where(rows.kept, kind, -1)
    member = (kind == jnp.arange(kinds)[:, None]).astype(rows.x.dtype)
    cells = jnp.column_stack([member.sum(1), member @ (rows.x != 0).astype(member.dtype)])
    mass = rows.weigh(jnp.ones_like(rows.t[0])).sum()
    count = _Count(fit.n, mass, rows.weigh(rows.t).sum(1, keepdims=True), cells)
    # One row's values, which a constant column has in every row.
    first = rows.x[rows.kept.argmax()]
    varies = member.sum(0) @ (rows.x != first).astype(member.dtype) > 0
    return ~block.valid & (block.frequency != 0).any(), count, kind, jnp.where(varies, 0, first)


def _thinned(size: int, cells: np.ndarray, data: Data, *per_row: np.ndarray) -> tuple[Any, Any]:
    """The rows whose draw is below their chance, and those chances. Chances only ever fall."""
    (kind, draw, _), p = per_row, data.x.shape[1]
    quotas = size / np.count_nonzero(cells[:, 0]) * np.r_[0.75, np.full(p, 1 / p)]
    rates = np.where(cells > 0, np.minimum(np.maximum(quotas, 4) / np.maximum(cells, 1), 1), 0)
    chance, [rare] = rates[kind, 0], np.nonzero((rates[:, 1:] > rates[:, :1]).any(0))
    if len(rare):
        row, column = np.nonzero(data.x[:, rare])
        np.maximum.at(chance, row, rates[kind[row], 1 + rare[column]])
    [kept] = np.nonzero((kind >= 0) & (draw < chance))
    return pick((data, *per_row), kept), chance[kept]


def take_census(passes: Passes) -> Census:
    """It raises for bad data."""
    size, random, rows = sample_size(passes), draws(), 0
    totals, marks, constants, held = None, None, None, 0
    head: list[Data] = []
    parts: list[Any] = []
    for piece, in_fit, [(bad, count, kind, constant)] in passes.map(Job(_count)):
        if bad:
            raise ValueError(passes.explain(piece))
        draw, rows = random.random(len(kind)), piece.start + piece.rows
        marks = add(marks, fingerprint(piece.data, draw))
        head = [*head, pick(piece.data, slice(piece.rows))] if rows <= size else []
        if not in_fit:
            continue
        totals = add(totals, count)
        constants = constant if constants is None else constant * (constant == constants)
        numbers = piece.start + np.arange(len(kind))
        part, chance = _thinned(size, totals.cells, piece.data, kind, draw, numbers)
        parts, held = [*parts, part], held + len(chance)
        if held > 2 * size:
            part, chance = _thinned(size, totals.cells, *join(*parts))
            parts, held = [part], 0
    if totals is None or not totals.n <= np.finfo(passes.mode.dtype).max:
        raise ValueError(bad_data.no_bad_row(passes.mode, rows, totals is not None))
    (data, *_, numbers), chance = _thinned(size, totals.cells, *join(*parts))
    return Census(
        Sample(data, numbers, 1 / chance),
        join(*head) if head else None,
        float(totals.n),
        totals.total / totals.mass,
        bool(np.any(constants)),
        marks,
    )
