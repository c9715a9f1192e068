"""What a solver returns for a block of fits, in the design's own coordinates."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core.blocks import each
from expfam_jax.core.gradients import nan_unless
from expfam_jax.core.sharding import pooled
from expfam_jax.core.status import Status
from expfam_jax.numerics.linalg import add_along
from expfam_jax.regression import scoring
from expfam_jax.regression.basis import Basis
from expfam_jax.regression.block import Fit, Given, Plan
from expfam_jax.regression.scoring import Free, Matrices, PerFit, Points, Run
from expfam_jax.regression.separation import UNDETERMINED
from expfam_jax.regression.size import finite_alpha, with_found_size


class Solution(NamedTuple):
    """d counts the coefficients of each predictor in turn."""

    status: Int[Array, " fits"]
    n_iter: Int[Array, " fits"]
    coef: Points  # with limits, and NaN
    stderr: Points
    point: Points  # finite: it fits the rows that have not gone to infinity
    # The covariance is root · rootᵀ over the free columns. Each other holds a β that changes the
    # fit of no finite row, scaled so that its product with such a row is under 1.
    root: Matrices
    kept: Bool[Array, "fits d"]  # not aliased
    free: Bool[Array, "fits d"]  # nor held for want of finite rows
    n: PerFit  # the sum of the frequencies
    df: PerFit
    dispersion: PerFit
    penalty: PerFit  # what ridge and Firth add to the negative log-likelihood
    error: PerFit  # in standard errors, were the dispersion 1
    size: PerFit
    size_stderr: PerFit
    fixed_size: PerFit  # finite, also at the Poisson limit

    @property
    def spread(self) -> Matrices:
        return self.root * self.free[..., None, :]


def row_lengths(matrices: Float[Array, "... d"]) -> Float[Array, "..."]:
    """Without squaring entries that are near the ends of the floats."""
    unit = add_along(jnp.abs(matrices), -1)
    squares = add_along((matrices / jnp.where(unit > 0, unit, 1)[..., None]) ** 2, -1)
    return jnp.sqrt(jnp.where(squares == 0, 1, squares)) * unit


def widening(root: Matrices) -> PerFit:
    """The most times by which the later columns widen a standard error, from a triangular root."""
    alone = jnp.abs(jnp.diagonal(root, 0, 1, 2))
    return jnp.where(alone > 0, row_lengths(root) / alone, 1).max(1)


def in_design(basis: Basis, coordinates: Float[Array, "fits d *more"]) -> Array:
    if basis.matrix is None:
        return coordinates

    def one(matrix: Array, given: Array) -> Array:
        return (matrix @ given.reshape(len(given) // len(matrix), len(matrix), -1)).reshape(
            given.shape
        )

    return each(one, basis.matrix, coordinates)


class Measured(NamedTuple):
    """What the information at a run's end gives."""

    root: Matrices  # of its inverse, in the basis
    inflation: PerFit
    df: PerFit
    penalty: PerFit
    blur: PerFit  # what the rounding of the predictors does, in standard errors at unit dispersion


def _blur(fit: Fit, basis: Basis, point: Points, information: Matrices) -> PerFit:
    """The terms of a predictor may cancel, and the copies of a weighted row round alike."""
    deviations = jnp.sqrt(jnp.abs(jnp.diagonal(information, 0, 1, 2)))
    terms = add_along(jnp.abs(point) * deviations, 1)
    if basis.sizes is not None:
        sizes = jnp.tile(basis.sizes, fit.model.predictors)
        in_rows = add_along(jnp.abs(in_design(basis, point)) * sizes, 1) * deviations.max(1)
        terms = jnp.maximum(terms, in_rows)
    share, (weight, across) = 1 / fit.n, (fit.rows.weight, fit.rows.across)
    if weight is not None:
        total = pooled(across, weight.sum(1, keepdims=True))
        share = pooled(across, ((weight / jnp.where(total > 0, total, 1)) ** 2).sum(1))
    return jnp.finfo(point.dtype).eps * terms * jnp.sqrt(share)


def measure(plan: Plan, fit: Fit, basis: Basis, run: Run, free: Free) -> Measured:
    fit = with_found_size(plan, fit, run)
    exact = fit.model.canonical and not plan.firth and run.hessian is not None
    information = run.hessian if exact else each(scoring.information, fit, run.point)
    root, _, inflation = scoring.factor(information, free)
    kept = jnp.tile(basis.kept, fit.model.predictors)
    df, penalty = kept.sum(1).astype(root.dtype), each(scoring.ridge_penalty, fit, run.point)
    if fit.ridge is not None:  # the trace of the hat matrix
        shrunk = in_design(basis._replace(matrix=fit.ridge), root)
        df -= fit.dispersion * (shrunk**2).sum((1, 2))
    penalty /= fit.dispersion
    if plan.firth:
        log_det = scoring.factor(information, jnp.broadcast_to(kept, free.shape))[1]
        if basis.matrix is not None:
            scales = jnp.where(basis.kept, jnp.diagonal(basis.matrix, 0, 1, 2), 1)
            log_det -= 2 * fit.model.predictors * jnp.log(jnp.abs(scales)).sum(1)
        penalty -= log_det / 2
    blur = _blur(*lax.stop_gradient((fit, basis, run.point, information)))
    return Measured(root, inflation, df, penalty, blur)


def publish(
    plan: Plan,
    fit: Fit,
    given: Given,
    basis: Basis,
    run: Run,
    measured: Measured,
    status: Int[Array, " fits"],
) -> Solution:
    """The solution of fits that have a maximum, or would but for their `status`."""
    eps, k = jnp.finfo(run.point.dtype).eps, fit.model.predictors
    point = in_design(basis, run.point)
    root = in_design(basis, measured.root) * jnp.sqrt(fit.dispersion)[:, None, None]
    kept = jnp.broadcast_to(jnp.tile(basis.kept, k), point.shape)
    error = run.error * jnp.sqrt(fit.n * fit.unit) + measured.blur
    stderr = row_lengths(root)
    # Weights that span many decades can magnify the design's rounding more than its basis does.
    growth = jnp.maximum(basis.growth, 4 * widening(lax.stop_gradient(root)))
    if basis.aliases is not None:
        root = root.at[:, : len(basis.kept[0]), : len(basis.kept[0])].add(basis.aliases)
    rough = ~(eps * jnp.maximum(growth, measured.inflation) <= given.tol)
    rough |= ~jnp.isfinite(point + stderr).all(1)
    if not plan.estimated:
        rough |= error > 2 * given.tol * jnp.sqrt(fit.dispersion)
    aliased = (given.columns & ~basis.kept).any(1)
    ending = jnp.where(aliased, Status.NOT_IDENTIFIED, Status.CONVERGED)
    ending = jnp.where(
        rough, Status.IMPRECISE, jnp.where(jnp.isinf(run.size), Status.NO_MLE, ending)
    )
    ending = jnp.where(run.size == 0, Status.NO_MLE, ending)
    coef, stderr = (jnp.where(kept, a, jnp.nan) for a in (point, stderr))
    fixed_size = 1 / finite_alpha(fit, run.size) if plan.size else run.size
    sizes = run.size, run.size_stderr, fixed_size
    numbers = fit.n, measured.df, fit.dispersion, measured.penalty, error, *sizes
    return Solution(
        jnp.where(status == Status.CONVERGED, ending, status).astype(jnp.int32),
        run.n_iter,
        coef,
        stderr,
        point,
        root,
        kept,
        kept,
        *(jnp.broadcast_to(number, status.shape) for number in numbers),
    )


def with_limits(solution: Solution, signs: Int[Array, "fits d"]) -> Solution:
    infinite = jnp.where(signs == UNDETERMINED, jnp.nan, signs * solution.coef.dtype.type(jnp.inf))
    signs *= (solution.status != Status.MAX_ITER)[:, None]
    return solution._replace(
        coef=jnp.where(signs == 0, solution.coef, infinite),
        stderr=jnp.where(signs == 0, solution.stderr, jnp.nan),
    )


def silence(solution: Solution) -> Solution:
    """Take the numbers from the fits that have none to give."""
    speaks = (solution.status != Status.BAD_DATA) & (solution.status != Status.IMPRECISE)
    solution = solution._replace(**_blanked(speaks, solution, "df", "size", "size_stderr"))
    # At a size of 0 the variance is infinite, and the rows say nothing of the coefficients.
    speaks &= solution.size != 0
    return solution._replace(**_blanked(speaks, solution, "coef", "stderr", "point", "root"))


def _blanked(speaks: Bool[Array, " fits"], solution: Solution, *names: str) -> dict[str, Any]:
    return nan_unless(speaks, {name: getattr(solution, name) for name in names})
