"""Whether the stream's rows agree with the sample's verdict on rank and separation.

More rows can only add to the rank and take from the cone of separating directions. If no row of the
stream does either, the sample has the stream's aliased columns, infinite coefficients and signs.
Rows that do are strays, and join the sample; so do those that its fit serves too badly to start.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from expfam_jax.core.pieces import Reservoir
from expfam_jax.regression import limits
from expfam_jax.regression.block import Block, Data, Given
from expfam_jax.regression.streaming.anchor import Anchor
from expfam_jax.regression.streaming.census import Sample, join, pick, sample_size
from expfam_jax.regression.streaming.passes import Job, Passes, Span, add, margins

_Flags = Bool[np.ndarray, " n"]

_PULL = 0.1  # in standard deviations of one row: the most that a single row should move the fit
_MOST_WORK = 4e9  # for the linear programs of one pass


def _inspect(
    block: Block, data: Data, given: Given, point: Array, basis: Array, most: Array, span: Any
) -> tuple[Any, ...]:
    fit = block.fit.without_spent_rows()
    loss, slope, _ = fit.model.expand(fit.state(fit.rows, point), fit.rows.t)
    pull = fit.rows.weigh(jnp.abs(slope).sum(0)) * jnp.abs(fit.rows.x @ basis).max(1)
    far = fit.rows.kept & ~(jnp.isfinite(loss) & (pull <= most))
    return block.fit.rows.kept, far, None if span is None else margins(block.fit, span)


def _margins(block: Block, data: Data, given: Given, span: Span) -> Float[Array, "held _ n"]:
    return margins(block.fit, span)[0]


def _escaped(passes: Passes, anchor: Anchor, sample: Sample) -> Float[np.ndarray, "m held"]:
    """The faces of the sample's cone."""
    along = np.asarray(passes.launch(Job(_margins, (), (anchor.span,)), anchor.data)[1]).T
    row, outcome = np.nonzero(anchor.limit)  # type: ignore[arg-type]
    faces, which = limits.distinct(along[row, outcome])
    # A direction that one row of the sample has stands for others that it has not seen.
    unseen = (sample.stands_for[row] - 1)[np.bincount(which)[which] == 1].sum()
    if unseen * len(faces) * np.count_nonzero(faces.any(0)) ** 2 > _MOST_WORK:
        rows = sample.stands_for[np.unique(row)].sum()
        raise ValueError(
            f"The columns separate the outcomes of about {rows:,.0f} rows, or all but do so, in "
            "too many ways to follow over a stream. Drop the column that gives the outcome away, "
            "or pass l2=."
        )
    return along[row, outcome][np.unique(which, return_index=True)[1]]


def _off_the_span(anchor: Anchor, x: Float[np.ndarray, "n p"]) -> _Flags:
    """The rows that tell an aliased column from the others."""
    s, p, eps = anchor.solution, x.shape[1], np.finfo(x.dtype).eps
    if s.kept.all():
        return np.zeros(len(x), bool)
    aliases = s.root[:p, :p][:, ~s.kept[:p]]
    with np.errstate(all="ignore"):
        rounding = eps**0.5 + eps * np.abs(x) @ np.abs(aliases)
        return ~(np.abs(x @ aliases) <= (4096 if x.itemsize == 8 else 16) * rounding).all(1)


def _against_the_cone(faces: np.ndarray, along: np.ndarray, sides: np.ndarray) -> tuple[Any, Any]:
    """The rows that some direction of the cone harms, and those that it moves at all."""
    moves = (np.abs(along) >= 1).any(0)
    harmed, one_sided = moves & (sides == 0), moves & (sides != 0)
    if one_sided.any():
        harmed[one_sided] = limits.signs_along(faces, along[:, one_sided].T) != 1
    return harmed.any(0), moves.any(0)


def survey(
    passes: Passes, anchor: Anchor, sample: Sample, job: Job
) -> tuple[PyTree, Sample | None]:
    """One pass. It gives the total of `job` if there are no strays, or else a larger sample.

    It gives neither if the sample's own rows contradict its verdict.
    """
    s, faces = anchor.solution, None if passes.span is None else _escaped(passes, anchor, sample)
    most = s.n * s.n.dtype.type(_PULL * anchor.unit)
    inspect = Job(_inspect, (), (s.point, anchor.basis, most, passes.span))
    strays, companions = (Reservoir(sample_size(passes) // 4) for _ in range(2))
    total, contradicted, stands_for = None, False, sample.stands_for.copy()
    for piece, in_fit, (part, (kept, far, along)) in passes.map(job, inspect):
        if not in_fit:
            continue
        total, numbers = add(total, part), piece.start + np.arange(len(kept))
        harmed, moves = (kept & False,) * 2 if faces is None else _against_the_cone(faces, *along)
        stray = harmed | far | kept & _off_the_span(anchor, piece.data.x)
        # The rows that fare like the strays are drawn anew, so that the weights stay fair.
        known = slice(*np.searchsorted(sample.row, [numbers[0], numbers[-1] + 1]))
        own = sample.row[known] - piece.start
        stands_for[known][(stray | moves)[own]] = 1
        contradicted |= harmed[own].any()
        stray[own] = moves[own] = False
        for reservoir, chosen in ((strays, stray), (companions, moves & ~stray)):
            if chosen.any():
                reservoir.add(pick((piece.data, numbers), chosen))
    if not strays.seen:
        return None if contradicted else total, None
    added = (
        Sample(*r.rows, np.full(len(r.index), r.seen / len(r.index)))  # type: ignore[call-arg]
        for r in (strays, companions)
        if r.seen
    )
    larger = join(sample._replace(stands_for=stands_for), *added)
    return None, pick(larger, larger.row.argsort())
