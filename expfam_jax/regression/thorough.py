"""The thorough solver, for fits that may be separated, on a wall or ill-conditioned."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core.blocks import each, spread
from expfam_jax.core.gradients import nan_unless, select
from expfam_jax.core.status import Status
from expfam_jax.numerics import triangular
from expfam_jax.numerics.loops import anywhere
from expfam_jax.regression import barrier, scoring
from expfam_jax.regression.basis import Basis
from expfam_jax.regression.block import Block, Fit, Given, Plan
from expfam_jax.regression.refinement import refined
from expfam_jax.regression.rotation import Rotation, coordinates, in_basis, most_inflation, rotate
from expfam_jax.regression.scoring import Free, Points, Run
from expfam_jax.regression.separation import Separation, separate
from expfam_jax.regression.size import searcher, with_found_size
from expfam_jax.regression.solution import (
    Measured,
    Solution,
    in_design,
    measure,
    publish,
    silence,
    with_limits,
)

_MAX_BASES = 3
_COLLAPSED = 1e-4  # of the way from a limit to the centre


def _find_cone(plan: Plan, fit: Fit, basis: Basis, free: Free, active: Array) -> Separation:
    """With the signs of the coefficients, and the span in the design's own coordinates."""
    none = jnp.zeros((*free.shape, free.shape[1]), fit.n.dtype)
    if plan.firth or not fit.model.separable:
        limit = jnp.zeros((len(free), *fit.rows.t.shape[1:]), jnp.int8)
        return Separation(limit, free, jnp.zeros(free.shape, jnp.int8), active, none)
    coefficients = in_design(basis, jnp.eye(free.shape[1], dtype=none.dtype)[None])
    cone = each(separate, fit, free, basis.growth, coefficients, active)
    return cone._replace(span=in_design(basis, cone.span))


class _Attempt(NamedTuple):
    change: Float[Array, "#fits p p"]  # of the basis
    run: Run
    on_wall: Bool[Array, " fits"]
    maximum: Points
    measured: Measured


def _for_the_weights(information: Float[Array, "p p"], free: Bool[Array, " p"]) -> Array:
    """A change of basis that evens out the information."""
    found = triangular.reduce(information, free)
    least = jnp.finfo(information.dtype).eps * jnp.diagonal(information)
    scale = lax.rsqrt(jnp.where(free & (least > 0), jnp.maximum(found.pivots, least), 1))
    return found.unit * scale


def _is_adrift(
    plan: Plan, fit: Fit, basis: Basis, run: Run, measured: Measured
) -> Bool[Array, " fits"]:
    """Whether the information would be another elsewhere within the run's error.

    A coefficient of rows that are all but certain can then be far off, though by no standard error.
    """
    fit = with_found_size(plan, fit, run)
    error = run.error * jnp.sqrt(fit.n * fit.unit)
    rounding = jnp.finfo(error.dtype).eps * basis.growth
    return each(scoring.drift, fit, run.point, measured.root, error, rounding) > 0.25


def _climb(
    plan: Plan,
    fit: Fit,
    basis: Basis,
    damping: Array | None,
    search: barrier.Search,
    free: Free,
    active: Array,
    tolerance: Array,
    rebase: bool,
) -> tuple[Basis, _Attempt]:
    """The maximum over `free`. Weights that span many decades need a basis of their own."""
    assert basis.matrix is not None

    def changed(change: Array) -> Basis:
        # The sizes are those of the columns beside the heaviest coordinate, which is rescaled.
        shrunk = jnp.where(free, 1 / jnp.abs(jnp.diagonal(change, 0, 1, 2)), 0).max(
            1, keepdims=True
        )
        assert basis.sizes is not None
        matrix = each(jnp.matmul, basis.matrix, change)
        return basis._replace(matrix=matrix, sizes=basis.sizes * shrunk)

    def attempt(fit: Fit, basis: Basis, change: Array, active: Array) -> _Attempt:
        start, _ = scoring.start(plan, barrier.eased(fit), free, active, damping)
        run, on_wall, maximum = barrier.follow(search, fit, start, active, tolerance)
        measured = measure(plan, fit, basis, run, free)
        if fit.model.separable and not (plan.firth or fit.model.walled):
            damped = fit._replace(rows=fit.rows.replace(precision=damping))
            adrift = _is_adrift(plan, damped, basis, run, measured)
            run = run._replace(converged=run.converged & ~adrift)
        return _Attempt(change, run, on_wall, maximum, measured)

    if not rebase:
        return basis, attempt(fit, basis, basis.matrix, active)

    @jax.jit
    def again(change: Array, active: Array) -> tuple[_Attempt, Array, Array]:
        rotated = in_basis(fit, change)
        found = attempt(rotated, changed(change), change, active)
        uneven = active & ~found.on_wall & (found.measured.inflation > most_inflation(change))

        def next_change() -> Array:
            information = each(scoring.information, rotated, found.run.point)
            return change @ each(_for_the_weights, information, free)

        return (
            spread(found, len(free)),
            lax.cond(anywhere(uneven), next_change, lambda: change),
            uneven,
        )

    def improve(state: tuple) -> tuple:
        count, best, change, going = state
        found, change, uneven = again(change, going)
        better = (count == 0) | going & (
            found.run.converged | ~best.run.converged & ~best.run.runaway
        )
        return count + 1, select(better, found, best), change, uneven

    eye = jnp.broadcast_to(
        jnp.eye(free.shape[1], dtype=tolerance.dtype), (*free.shape, free.shape[1])
    )
    blank = jax.tree.map(jnp.zeros_like, again.eval_shape(eye, active)[0])
    _, best, *_ = lax.while_loop(
        lambda state: (state[0] == 0) | anywhere(state[3]) & (state[0] < _MAX_BASES),
        improve,
        (jnp.int32(0), blank, eye, active),
    )
    return changed(best.change), best


def _collapsed(fit: Fit, point: Float[Array, " d"]) -> Int[Array, "1 n"]:
    """The side of each row whose mean has all but reached a limit of the link."""
    mean = fit.model.mean(fit.state(fit.rows, point))
    return fit.model.sides(mean + _COLLAPSED * (mean - fit.centre.mean), fit.centre) * fit.rows.kept


def thorough(
    plan: Plan, rotation: Rotation, block: Block, given: Given, pinned: Free | None = None
) -> tuple[Solution, Int[Array, "fits outcomes n"]]:
    """Decide separation, then fit the rows that are left. Also gives the limits of the others.

    A `pinned` coefficient, which must be of the last column, is held at 0.
    """
    if not block.fit.model.overreaches:
        return _solve(plan, rotation, block, given, pinned)[:2]

    # A normal's rows can lie beyond the log link's reach. Whether those outweigh their neighbours
    # is no linear question, so here the rows that a runaway carries off are taken as one-sided.
    @jax.jit
    def given_suspects(suspects: Array) -> tuple[Solution, Array, Array]:
        suspected = block.with_rows(block.fit.rows.replace(limit=suspects))
        solution, limit, runaway = _solve(plan, rotation, suspected, given, pinned)
        return solution, limit, jnp.where(limit != 0, limit, runaway)

    none = jnp.zeros((len(block.valid), *block.fit.rows.t.shape[1:]), jnp.int8)
    blank = jax.tree.map(jnp.zeros_like, given_suspects.eval_shape(none))
    _, (solution, limit, _) = lax.while_loop(
        lambda state: (state[0] == 0) | anywhere(state[1][1] != state[1][2]) & (state[0] < 4),
        lambda state: (state[0] + 1, given_suspects(state[1][2])),
        (jnp.int32(0), blank),
    )
    return solution, limit


def _solve(
    plan: Plan, rotation: Rotation, block: Block, given: Given, pinned: Free | None
) -> tuple[Solution, Array, Array]:
    """Also the sides of the rows that a runaway search was carrying to a limit."""
    fit, basis, damping = rotate(rotation, block.fit, given)
    kept = coordinates(block, basis)
    free = kept if pinned is None else kept & ~pinned
    cone = _find_cone(plan, fit, basis, free, block.valid)
    fit = fit._replace(rows=fit.rows.replace(limit=cone.limit)).without_spent_rows()
    search = searcher(plan, cone.free, kept, max_iter=given.max_iter[0], hasty=False)
    rebase = rotation == "own" and fit.model.predictors == 1
    basis, (_, run, on_wall, maximum, measured) = _climb(
        plan, fit, basis, damping, search, cone.free, block.valid, block.tolerance(given), rebase
    )
    if plan.size:  # with no rows left, nothing speaks of the size
        run = run._replace(size=jnp.where(fit.rows.kept.any(1), run.size, jnp.nan))
    status = jnp.where(run.undecided, Status.MAX_ITER, Status.IMPRECISE)
    status = jnp.where(
        cone.decided, jnp.where(run.converged, Status.CONVERGED, status), Status.MAX_ITER
    )
    if given.tol.dtype.itemsize == 4:  # a small part of a coefficient may be going to infinity
        blurred = jnp.finfo(given.tol.dtype).eps * basis.growth**2 > 0.01
        finite = (kept & (cone.signs == 0)).any(1)
        status = jnp.where(
            blurred & finite & (cone.limit != 0).any((1, 2)), Status.IMPRECISE, status
        )
    status = jnp.where(block.valid, status, Status.BAD_DATA)
    # At a wall the information is infinite by rights, and no standard error is given.
    inflation, error = (jnp.where(on_wall, 0, a) for a in (measured.inflation, run.error))
    measured, run = measured._replace(inflation=inflation), run._replace(error=error)
    solution = publish(plan, fit, given, basis, run, measured, status)
    runaway = cone.limit
    if fit.model.overreaches:
        unrotated = fit._replace(rows=fit.rows.replace(x=block.fit.rows.x))
        runaway = each(_collapsed, unrotated, solution.point) * run.runaway[:, None, None]
    found = (solution.status == Status.CONVERGED) | (solution.status == Status.NOT_IDENTIFIED)
    no_mle = found & (on_wall | (cone.limit != 0).any((1, 2)))
    stderr, root = nan_unless(~on_wall, (solution.stderr, solution.root))
    solution = solution._replace(
        status=jnp.where(no_mle, Status.NO_MLE, solution.status).astype(jnp.int32),
        coef=jnp.where(kept, in_design(basis, maximum), jnp.nan),
        stderr=stderr,
        root=jnp.where(cone.free[:, None], root, solution.root + cone.span),
        free=cone.free,
    )
    if not plan.estimated and pinned is None:  # with a dispersion, `errors` does it
        solution = refined(plan, block.fit, solution)
    return silence(with_limits(solution, cone.signs)), cone.limit, runaway
