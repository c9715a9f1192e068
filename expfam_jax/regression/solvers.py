"""The two kernels that solve a block: a quick one that can certify its answer, and a thorough one."""

import enum
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core import inversion
from expfam_jax.core.gradients import nan_unless, select
from expfam_jax.core.status import Status
from expfam_jax.numerics import triangular
from expfam_jax.numerics.loops import anywhere
from expfam_jax.regression import barrier, scoring
from expfam_jax.regression.basis import Basis, orthogonalise
from expfam_jax.regression.block import Block, Fit, Given, Plan
from expfam_jax.regression.rows import each
from expfam_jax.regression.scoring import Free, Points, Run
from expfam_jax.regression.separation import Separation, separate
from expfam_jax.regression.size import with_size
from expfam_jax.regression.solution import (
    Measured,
    Solution,
    in_design,
    measure,
    publish,
    silence,
    with_limits,
)

# The design as it is, in one basis for the whole block, or in each fit's own.
Rotation = Literal["none", "shared", "own"]

_QUICK_TRIALS = 40
_MAX_BASES = 3


class Verdict(enum.IntEnum):
    SETTLED = 0
    EXAMINE = 1  # it may have no maximum
    ROTATE = 2  # the basis does not suit it


def _most_inflation(like: Array) -> float:
    """Beyond this, the rounding of the information would show in the standard errors."""
    return 1e7 if like.dtype.itemsize == 8 else 1e3


def in_basis(fit: Fit, matrix: Float[Array, "#fits p p"]) -> Fit:
    x = each(jnp.matmul, fit.rows.x, matrix)
    ridge = None if fit.ridge is None else each(jnp.matmul, fit.ridge, matrix)
    rows = fit.rows.replace(x=x, packed=fit.rows.packed and len(x) == 1)
    return fit._replace(rows=rows, ridge=ridge)


def rotate(rotation: Rotation, fit: Fit, given: Given) -> tuple[Fit, Basis, Array | None]:
    """The fit in its basis, the basis, and the damping of far-out rows."""
    if rotation == "none":
        return fit, Basis(None, given.columns, None, None, jnp.ones_like(given.tol)), None
    x, kept = fit.rows.x, fit.rows.kept
    penalised = None if given.l2 is None else given.l2 > 0
    if rotation == "shared":
        kept = kept.any(0, keepdims=True)
        penalised = None if penalised is None else penalised.any(0, keepdims=True)
    basis, damping = each(orthogonalise, lax.stop_gradient(x), kept, penalised)
    rows = fit.rows.replace(x=jnp.where(kept[..., None], x, 0))
    return in_basis(fit._replace(rows=rows), basis.matrix), basis, damping


def coordinates(block: Block, basis: Basis) -> Free:
    kept = jnp.tile(basis.kept, block.fit.model.predictors)
    return jnp.broadcast_to(kept, (len(block.valid), kept.shape[1]))


def _search(plan: Plan, free: Free, kept: Free, max_iter: Array, hasty: bool) -> barrier.Search:
    def at_one_size(fit: Fit, start: Points, active: Array, tolerance: Array) -> Run:
        options = {"firth": kept if plan.firth else None, "max_iter": max_iter, "hasty": hasty}
        return scoring.minimize(plan, fit, start, free, active, tolerance, **options)  # type: ignore[arg-type]

    return functools.partial(with_size, plan.size, at_one_size, free) if plan.size else at_one_size


def _tolerance(block: Block, given: Given) -> Array:
    return jnp.broadcast_to(inversion.tolerance(given.tol, block.fit.count), block.valid.shape)


def quick(
    plan: Plan, rotation: Rotation, block: Block, given: Given
) -> tuple[Solution, Int[Array, " fits"]]:
    """Newton's method alone, with a `Verdict` on each fit."""
    fit, basis, _ = rotate(rotation, block.fit, given)
    free, most = coordinates(block, basis), _most_inflation(given.tol)
    start, inflation = scoring.start(plan, fit, free, block.valid, None)
    suits = inflation <= most
    search = _search(plan, free, free, jnp.minimum(given.max_iter[0], _QUICK_TRIALS), hasty=True)
    run = search(fit, start, block.valid & suits, _tolerance(block, given))
    measured = measure(plan, fit, basis, run, free)
    settled = run.converged & (measured.inflation <= most)
    if fit.model.separable and not plan.firth:
        # Scores less their share of one more step sum to zero. If that step is too short to
        # change the sign of any, they prove that no direction improves every row.
        extent = jnp.tile(jnp.abs(fit.rows.x).max(1), fit.model.predictors)
        reach = (extent * jnp.sqrt((measured.root**2).sum(2))).sum(1)
        settled &= run.error * jnp.sqrt(fit.count * fit.unit) * reach < 0.01
    status = jnp.where(block.valid, Status.CONVERGED, Status.BAD_DATA)
    solution = publish(plan, fit, given, basis, run, measured, status)
    settled = ~block.valid | settled & (solution.status != Status.IMPRECISE)
    verdict = jnp.where(settled, Verdict.SETTLED, jnp.where(suits, Verdict.EXAMINE, Verdict.ROTATE))
    return silence(solution), verdict.astype(jnp.int32)


def find_cone(
    plan: Plan,
    fit: Fit,
    basis: Basis,
    free: Free,
    functions: Float[Array, "#fits r d"],
    active: Array,
) -> Separation:
    """`functions` are of the coefficients, and get their signs."""
    if plan.firth or not fit.model.separable:
        limit = jnp.zeros((len(free), *fit.rows.t.shape[1:]), jnp.int8)
        return Separation(limit, free, jnp.zeros((len(free), functions.shape[1]), jnp.int8), active)
    assert basis.matrix is not None
    functions = in_design(basis._replace(matrix=basis.matrix.mT), functions.mT).mT
    return each(separate, fit, free, basis.growth, functions, active)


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
        return basis._replace(matrix=each(jnp.matmul, basis.matrix, change))

    def attempt(fit: Fit, basis: Basis, change: Array, active: Array) -> _Attempt:
        start, _ = scoring.start(plan, fit, free, active, damping)
        run, on_wall, maximum = barrier.follow(search, fit, start, active, tolerance)
        return _Attempt(change, run, on_wall, maximum, measure(plan, fit, basis, run, free))

    if not rebase:
        return basis, attempt(fit, basis, basis.matrix, active)

    @jax.jit
    def again(change: Array, active: Array) -> tuple[_Attempt, Array, Array]:
        rotated = in_basis(fit, change)
        found = attempt(rotated, changed(change), change, active)
        uneven = active & ~found.on_wall & (found.measured.inflation > _most_inflation(change))

        def next_change() -> Array:
            information = each(scoring.information, rotated, found.run.point)
            return change @ each(_for_the_weights, information, free)

        spread = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(free), *a.shape[1:])), found)
        return spread, lax.cond(anywhere(uneven), next_change, lambda: change), uneven

    def improve(state: tuple) -> tuple:
        count, best, change, going = state
        found, change, uneven = again(change, going)
        better = (count == 0) | going & (found.run.converged | ~best.run.converged)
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


def thorough(
    plan: Plan, rotation: Rotation, block: Block, given: Given, pinned: Free | None = None
) -> tuple[Solution, Int[Array, "fits outcomes n"]]:
    """Decide separation, then fit the rows that are left. Also gives the limits of the others.

    A `pinned` coefficient, which must be of the last column, is held at 0.
    """
    fit, basis, damping = rotate(rotation, block.fit, given)
    kept = coordinates(block, basis)
    unit = jnp.eye(kept.shape[1], dtype=given.tol.dtype)[None]
    cone = find_cone(
        plan, fit, basis, kept if pinned is None else kept & ~pinned, unit, block.valid
    )
    fit = fit._replace(rows=fit.rows.replace(limit=cone.limit)).without_spent_rows()
    search = _search(plan, cone.free, kept, given.max_iter[0], hasty=False)
    rebase = rotation == "own" and fit.model.predictors == 1
    basis, (_, run, on_wall, maximum, measured) = _climb(
        plan, fit, basis, damping, search, cone.free, block.valid, _tolerance(block, given), rebase
    )
    if plan.size:  # with no rows left, nothing speaks of the size
        run = run._replace(size=jnp.where(fit.rows.kept.any(1), run.size, jnp.nan))
    status = jnp.where(run.undecided, Status.MAX_ITER, Status.IMPRECISE)
    status = jnp.where(
        cone.decided, jnp.where(run.converged, Status.CONVERGED, status), Status.MAX_ITER
    )
    status = jnp.where(block.valid, status, Status.BAD_DATA)
    # At a wall the information is infinite by rights, and no standard error is given.
    measured = measured._replace(inflation=measured.inflation * ~on_wall)
    solution = publish(
        plan, fit, given, basis, run._replace(error=run.error * ~on_wall), measured, status
    )
    found = (solution.status == Status.CONVERGED) | (solution.status == Status.NOT_IDENTIFIED)
    no_mle = found & (on_wall | (cone.limit != 0).any((1, 2)))
    stderr, root = nan_unless(~on_wall, (solution.stderr, solution.root))
    solution = solution._replace(
        status=jnp.where(no_mle, Status.NO_MLE, solution.status).astype(jnp.int32),
        coef=jnp.where(kept, in_design(basis, maximum), jnp.nan),
        stderr=stderr,
        root=jnp.where(kept[:, None], root, solution.root),
    )
    return silence(with_limits(solution, cone.signs)), cone.limit
