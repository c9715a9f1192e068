"""The quick solver: Newton's method alone, with a proof that it ended at a maximum."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core.blocks import each, spread
from expfam_jax.core.gradients import select
from expfam_jax.core.status import Status
from expfam_jax.numerics.linalg import add_along
from expfam_jax.numerics.loops import anywhere
from expfam_jax.regression import barrier, scoring
from expfam_jax.regression.basis import Basis
from expfam_jax.regression.block import Block, Fit, Given, Plan
from expfam_jax.regression.rotation import Rotation, coordinates, most_inflation, rotate
from expfam_jax.regression.rows import Rows
from expfam_jax.regression.scoring import Points, Run
from expfam_jax.regression.size import searcher
from expfam_jax.regression.solution import Measured, Solution, measure, publish, silence, widening

_QUICK_TRIALS = 40
_PILOT_ROWS = 500  # for each coefficient
_LEAST_PILOT = 8192


class Verdict(enum.IntEnum):
    SETTLED = 0
    EXAMINE = 1  # it may have no maximum
    ROTATE = 2  # the basis does not suit it


def _extent(rows: Rows) -> Float[Array, " p"]:
    return rows.total(lambda chunk: jnp.abs(chunk.x).max(0), jnp.maximum)


class _Quick(NamedTuple):
    run: Run
    measured: Measured
    suits: Bool[Array, " fits"]  # the basis
    settled: Bool[Array, " fits"]
    reach: Points  # the most that a standard error of each coordinate changes a predictor


def _pilot_stride(plan: Plan, fit: Fit, d: int) -> Int[Array, ""] | None:
    """A long fit starts from that of every so many chunks of its rows."""
    rows, n = fit.rows, fit.rows.x.shape[1]
    enough = max(_PILOT_ROWS * d, 4 * rows.chunk, _LEAST_PILOT)
    if n < 3 * enough or plan.size or plan.firth or fit.model.walled:
        return None
    return jnp.clip((n if rows.used is None else rows.used[0]) // enough, 2, 8)


def _attempt(
    plan: Plan, block: Block, given: Given, fit: Fit, basis: Basis, pilot: _Quick | None
) -> _Quick:
    free, most = coordinates(block, basis), most_inflation(given.tol)

    def unless_piloted(compute: Callable[[], Any], known: Callable[[_Quick], Any]) -> Any:
        if pilot is None:
            return compute()
        return lax.cond(
            anywhere(block.valid & ~pilot.settled),
            lambda: select(pilot.settled, known(pilot), compute()),
            lambda: known(pilot),
        )

    def reach() -> Points:
        extent = jnp.tile(each(_extent, fit.rows), fit.model.predictors)
        return extent * jnp.sqrt(add_along(measured.root**2, 2))

    start, inflation = unless_piloted(
        lambda: scoring.start(plan, fit, free, block.valid, None),
        lambda pilot: (pilot.run.point, pilot.measured.inflation),
    )
    options = {"max_iter": jnp.minimum(given.max_iter[0], _QUICK_TRIALS), "hasty": True}
    if pilot is not None:
        options["sensitivity"] = jnp.where(pilot.settled, pilot.reach.max(1) / 2, 2)
    search, suits = searcher(plan, free, free, **options), inflation <= most
    run = search(fit, start, block.valid & suits, block.tolerance(given))
    measured = measure(plan, fit, basis, run, free)
    settled = run.converged & (measured.inflation <= most)
    found = unless_piloted(reach, lambda pilot: pilot.reach)
    if fit.model.separable and not plan.firth:
        # The scores, less their share of one more step, sum to zero. If that step is too short to
        # change the sign of any, they prove that no direction improves every row.
        proved = run.error * jnp.sqrt(fit.n * fit.unit) * add_along(found, 1) < 0.01
        settled &= proved if pilot is None else proved | pilot.settled
    return _Quick(run, measured, suits, settled, found)


def quick(
    plan: Plan, rotation: Rotation, block: Block, given: Given
) -> tuple[Solution, Int[Array, " fits"]]:
    """Newton's method alone, with a `Verdict` on each fit."""
    fit, basis, _ = rotate(rotation, block.fit, given)
    free, rows = coordinates(block, basis), fit.rows
    if rotation != "none" and rows.weight is not None and len(rows.x) >= len(rows.weight):
        fit = fit._replace(rows=rows.replace(zeroed=True))
    if (stride := _pilot_stride(plan, fit, free.shape[1])) is None:
        found = _attempt(plan, block, given, fit, basis, None)
    else:

        def at_stride(pilot: _Quick, stride: Array) -> tuple[_Quick, None]:
            thinned = fit._replace(rows=fit.rows.replace(stride=stride[None]))
            found = _attempt(plan, block, given, thinned, basis, pilot)
            return spread(found, len(free)), None

        zeros, no = jnp.zeros(free.shape, given.tol.dtype), jnp.zeros_like(block.valid)
        run = Run.blank(zeros)
        blank = _Quick(run, Measured(run.hessian, *[run.error] * 4), no, no, zeros)
        found, _ = lax.scan(at_stride, blank, jnp.array([stride, 1], jnp.int32))
    run, measured, suits, settled, _ = found
    settled &= run.size != 0  # the proof needs an information that has not vanished
    if fit.model.walled and not fit.model.canonical:
        settled &= ~each(barrier.touches, fit, run.point)
    status = jnp.where(block.valid, Status.CONVERGED, Status.BAD_DATA)
    solution = publish(plan, fit, given, basis, run, measured, status)
    if rotation != "none" and not plan.estimated:  # the basis's rounding may need `refinement`
        allowed = given.tol * jnp.sqrt(fit.dispersion)
        settled &= ~(measured.blur * widening(solution.spread) > allowed)
    settled = ~block.valid | settled & (solution.status != Status.IMPRECISE)
    verdict = jnp.where(settled, Verdict.SETTLED, jnp.where(suits, Verdict.EXAMINE, Verdict.ROTATE))
    return silence(solution), verdict.astype(jnp.int32)
