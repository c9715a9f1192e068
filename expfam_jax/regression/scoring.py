"""The objective of a block of regressions, its start, and Newton's method on it."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core import newton
from expfam_jax.core.blocks import each, spread
from expfam_jax.core.gradients import select
from expfam_jax.core.sharding import pooled
from expfam_jax.numerics import linalg, triangular
from expfam_jax.numerics.loops import anywhere
from expfam_jax.regression.block import Fit, Plan
from expfam_jax.regression.rows import Rows

Points = Float[Array, "fits d"]
Matrices = Float[Array, "fits d d"]
Free = Bool[Array, "fits d"]
PerFit = Float[Array, " fits"]

_MAX_STARTS = 32
_FIRTH_TRIALS = 10
POLISH = 1e-3  # of the tolerance: the information is taken before the last step


class Run(NamedTuple):
    """How a search ended. Its lengths are in standard deviations of one row."""

    point: Points
    hessian: Matrices  # of the loss, summed over the rows
    error: PerFit  # the most by which the point may miss the minimum
    n_iter: Int[Array, " fits"]
    converged: Bool[Array, " fits"]
    undecided: Bool[Array, " fits"]
    runaway: Bool[Array, " fits"]
    size: PerFit  # the negative binomial's, if it was sought
    size_stderr: PerFit

    @classmethod
    def blank(cls, point: Points) -> "Run":
        nan, no = jnp.full_like(point[:, 0], jnp.nan), jnp.zeros(len(point), bool)
        hessian = jnp.zeros((*point.shape, point.shape[1]), point.dtype)
        return cls(point, hessian, nan, no.astype(jnp.int32), no, ~no, no, nan, nan)


def factor(matrices: Matrices, free: Free) -> tuple[Matrices, PerFit, PerFit]:
    """The root of each inverse, the log-determinant, and the worst inflation of a variance."""
    last = jnp.moveaxis(matrices, 0, -1)
    found = triangular.reduce(last, free.T)
    inflation = (triangular.diagonal(last) * linalg.add_along(found.root**2, 1)).max(0)
    inflation = jnp.where((found.kept == free.T).all(0), inflation, jnp.inf)
    return jnp.moveaxis(found.root, -1, 0), found.log_det, inflation


def _curvature_of_penalty(fit: Fit) -> Float[Array, "d d"] | float:
    if fit.ridge is None:
        return 0.0
    eye = jnp.eye(fit.model.predictors, dtype=fit.ridge.dtype)
    return fit.dispersion * jnp.kron(eye, fit.ridge.T @ fit.ridge)


def ridge_penalty(fit: Fit, point: Float[Array, " d"]) -> Float[Array, ""]:
    if fit.ridge is None:
        return jnp.zeros((), point.dtype)
    return fit.dispersion * ((point.reshape(-1, len(fit.ridge)) @ fit.ridge.T) ** 2).sum() / 2


def information(fit: Fit, point: Float[Array, " d"]) -> Float[Array, "d d"]:
    """The expected information at unit dispersion, with the ridge."""
    found = fit.rows.total(lambda rows: rows.gram(fit.model.information(fit.state(rows, point))))
    return found + _curvature_of_penalty(fit)


def whiten(rows: Rows, root: Float[Array, "d d"]) -> Float[Array, "predictors n d"]:
    """The derivative of each predictor in the coordinates that `root` gives unit variance."""
    return rows.x @ root.reshape(-1, rows.x.shape[1], len(root))


def drift(
    fit: Fit,
    point: Float[Array, " d"],
    root: Float[Array, "d d"],
    error: Float[Array, ""],
    rounding: Float[Array, ""],
) -> Float[Array, ""]:
    """The most that the information changes, as a share of itself, over `error` standard errors.

    To those is added what a relative `rounding` of the design does to the faintest direction. The
    rows' `precision` damps those that are far out, whose size is not that of the rest.
    """

    def of(rows: Rows) -> tuple[Array, Array, Array]:
        state, white = fit.state(rows, point), whiten(rows, root)
        variance = linalg.add_along(white[:, None] * white, -1)
        own = linalg.add_along(white**2, -1)
        typical = rows.add_up(own if rows.precision is None else own * rows.precision)
        move = jnp.zeros_like(state).at[-fit.model.predictors :].set(jnp.sqrt(own))
        change = jnp.nan_to_num(jax.jvp(fit.model.information, (state,), (move,))[1])
        scores = jnp.nan_to_num(fit.model.expand(state, rows.t)[1])
        return rows.add_up(jnp.abs(change * variance)), typical, rows.add_up(scores**2)

    skew, variances, squares = fit.rows.total(of)
    return skew * (error + rounding * jnp.sqrt(variances / fit.n) * jnp.sqrt(squares))


def expand_one(
    fit: Fit, point: Float[Array, " d"], root: Array | None
) -> tuple[Array, Array, Array]:
    """The loss to second order. With the `root` of the covariance, Firth's term is added."""
    model = fit.model

    def of(rows: Rows) -> tuple[Array, Array, Array]:
        state = fit.state(rows, point)
        loss, slope, curvature = model.expand(state, rows.t)
        if root is not None:
            white = whiten(rows, root)
            variance = fit.dispersion * linalg.add_along(white[:, None] * white, -1)

            def leverage(shift: Array) -> Array:
                moved = state.at[-model.predictors :].add(shift[:, None])
                return (model.information(moved) * variance).sum((0, 1))

            zero = jnp.zeros(model.predictors, point.dtype)
            slope -= jnp.nan_to_num(jax.jacfwd(leverage)(zero).T) / 2
            # The term's own Hessian costs n p³. This bounds it, and is exact for groups of rows.
            curvature += leverage(zero) * model.firth_curvature(state)
        return rows.add_up(loss), *rows.system(slope, curvature)

    value, gradient, hessian = fit.rows.total(of)
    if fit.ridge is None:
        return value, gradient, hessian
    penalty, pull = jax.value_and_grad(ridge_penalty, 1)(fit, point)
    return value + penalty, gradient + pull, hessian + _curvature_of_penalty(fit)


def expand(firth: Free | None, fit: Fit, point: Points) -> tuple[PerFit, Points, Matrices]:
    """The objective at unit dispersion. `firth` marks the coordinates that his penalty is over."""
    if firth is None:
        return each(expand_one, fit, point, None)
    root, log_det, inflation = factor(each(information, fit, point), firth)
    value, gradient, hessian = each(expand_one, fit, point, root)
    value = jnp.where(inflation < jnp.inf, value - fit.dispersion * log_det / 2, jnp.nan)
    return value, gradient, hessian


def _vector(points: Array) -> linalg.Vector:
    return linalg.join([points.T])


def _matrix(matrices: Matrices) -> linalg.Matrix:
    rows = linalg.join([jnp.moveaxis(matrices, 0, -1)])
    return [list(row) for row in rows] if isinstance(rows, list) else rows


def minimize(
    plan: Plan,
    fit: Fit,
    start: Points,
    free: Free,
    active: Bool[Array, " fits"],
    tolerance: PerFit,
    *,
    firth: Free | None,
    max_iter: Int[Array, ""],
    hasty: bool,
    sensitivity: Any = 2,
) -> Run:
    """Newton's method, which takes Fisher's step wherever the loss is not convex.

    `sensitivity` is about how much a predictor changes when the point moves one standard error.
    """
    scale = jnp.broadcast_to(1 / (fit.n * fit.unit), active.shape)

    def objective(at: linalg.Vector) -> newton.Expansion:
        point = linalg.stack(at).T
        value, gradient, hessian = expand(firth, fit, point)
        if not fit.model.canonical:
            bent = active & jnp.isfinite(value) & jnp.isinf(factor(hessian, free)[2])
            hessian = lax.cond(
                anywhere(bent),
                lambda: select(bent, each(information, fit, point), hessian),
                lambda: hessian,
            )
        hessian = _matrix(hessian * scale[:, None, None])
        rounding = linalg.entrywise(
            lambda curvature: jnp.sqrt(jnp.abs(curvature)) * fit.rounding, linalg.diagonal(hessian)
        )
        size = jnp.abs(value * scale) + fit.n * fit.rounding**2
        return newton.Expansion(
            value * scale, _vector(gradient * scale[:, None]), hessian, size, rounding
        )

    # An estimated dispersion may put the standard error far below the unit.
    polish = 0 if plan.estimated else jnp.minimum(POLISH / sensitivity, 0.5)
    found = newton.minimize(
        objective,
        _vector(start),
        gradient_size=None,
        free=_vector(free),
        active=active,
        tolerance=tolerance,
        max_iter=max_iter,
        convex=False,
        probe=False,
        polish=polish,
        hasty=hasty,
        wary=fit.model.separable and not hasty and firth is None,
    )
    point = linalg.stack(found.point)
    if plan.estimated and not fit.model.walled:
        # Small residuals round far less than the bound on noise allows, so this step still gains.
        point += jnp.where(found.converged, linalg.stack(found.step), 0)
    return Run.blank(point.T)._replace(
        hessian=jnp.moveaxis(linalg.stack(found.hessian), -1, 0) / scale[:, None, None],
        error=found.decrement + found.noise,
        n_iter=found.n_iter,
        converged=found.converged,
        undecided=found.undecided | jnp.isinf(found.decrement) | found.stalled,
        runaway=found.runaway,
    )


def with_firth(
    plan: Plan,
    fit: Fit,
    start: Points,
    free: Free,
    kept: Free,
    active: Array,
    tolerance: PerFit,
    **options: Any,
) -> Run:
    """The penalty rewards a far-out row for staying uncertain, which can make a second minimum.

    So there is a second search, from near the unpenalised fit, where such a row is certain.
    """
    loose: Any = options | {"max_iter": _FIRTH_TRIALS, "hasty": False}
    bare = minimize(plan, fit, start, free, active, tolerance, firth=None, **loose)

    def search(start: Points) -> tuple[Run, PerFit]:
        run = minimize(plan, fit, start, free, active, tolerance, firth=kept, **options)
        return run, jnp.where(run.converged, expand(kept, fit, run.point)[0], jnp.inf)

    runs, values = lax.map(search, jnp.stack([start, bare.point]))
    first, second = (jax.tree.map(operator.itemgetter(k), runs) for k in (0, 1))
    lower = values[1] < values[0] - 64 * jnp.finfo(start.dtype).eps * jnp.abs(values[1])
    return select(lower, second, first)._replace(
        n_iter=runs.n_iter.sum(0, dtype=jnp.int32) + bare.n_iter
    )


def _first_step(plan: Plan, fit: Fit, free: Free) -> tuple[Points, PerFit]:
    """One step of scoring from a guess at each row's mean, and its inflation of a variance."""

    def system(fit: Fit) -> tuple[Array, Array]:
        def of(rows: Rows) -> tuple[Array, Array]:
            z, score, weights = fit.model.guess(
                rows.t, fit.centre, None if plan.estimated else fit.share
            )
            z = z if rows.offset is None else z - rows.offset
            return rows.system(linalg.add_along(weights * z, 1) + score, weights)

        moment, gram = fit.rows.total(of)
        return moment, gram + _curvature_of_penalty(fit)

    moment, gram = spread(each(system, fit), len(free))
    matrix = _matrix(gram)
    inverse = linalg.inverse(matrix, _vector(free))
    inflation = linalg.stack(linalg.diagonal(matrix)) * linalg.stack(linalg.diagonal(inverse))
    return linalg.stack(linalg.times(inverse, _vector(moment))).T, inflation.max(0)


def losses(fit: Fit, point: Float[Array, " d"]) -> Float[Array, " n"]:
    return fit.rows.weigh(fit.model.expand(fit.state(fit.rows, point), fit.rows.t)[0])


def _range_check(fit: Fit, point: Float[Array, " d"]) -> Float[Array, " n"]:
    return fit.rows.weigh(fit.model.range_check(fit.state(fit.rows, point), fit.rows.t)[0])


def start(
    plan: Plan, fit: Fit, free: Free, active: Array, damping: Float[Array, "#fits n"] | None
) -> tuple[Points, PerFit]:
    """A point at which every row's mean is in range, and how ill-conditioned the design is.

    Given the `damping` of far-out rows, a start that heeds it competes with the plain one. If a
    mean is then out of range, the target becomes the centre, with ever more weight on such rows.
    """
    if damping is None and not fit.model.walled:
        return _first_step(plan, fit, free)
    first_steps = 1 if damping is None else 2

    def attempt(state: Any) -> Any:
        count, boost, best, least, first_inflation = state
        t = jnp.where(count < first_steps, fit.rows.t, fit.centre.mean)
        weight = boost if damping is None else jnp.where(count == 1, damping, boost)
        rows = fit.rows.replace(t=t, weight=fit.rows.weigh(weight))
        point, inflation = _first_step(plan, fit._replace(rows=rows), free)
        by_row = each(_range_check if damping is None else losses, fit, point)
        loss = pooled(fit.rows.across, by_row.sum(1)) + each(ridge_penalty, fit, point)
        better = (loss < least) & ((count < first_steps) | jnp.isinf(least))
        boost = jnp.where(jnp.isfinite(by_row) | (count < first_steps), boost, 3 * boost)
        best, least = select(better, (point, loss), (best, least))
        return count + 1, boost, best, least, jnp.where(count == 0, inflation, first_inflation)

    def goes_on(state: Any) -> Array:
        count, _, _, least, _ = state
        return (count < first_steps) | anywhere(active & jnp.isinf(least)) & (count < _MAX_STARTS)

    full = functools.partial(jnp.full, dtype=fit.n.dtype)
    far, ones = full(active.shape, jnp.inf), full((len(free), fit.rows.t.shape[-1]), 1)
    found = lax.while_loop(
        goes_on, attempt, (jnp.int32(0), ones, full(free.shape, jnp.nan), far, far)
    )
    return found[2], found[4]
