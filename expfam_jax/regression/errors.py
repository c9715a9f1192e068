"""What a second pass over the rows adds to a solution: the dispersion, and sandwich errors."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from expfam_jax.core.blocks import each
from expfam_jax.core.gradients import differentiable
from expfam_jax.core.sharding import pooled
from expfam_jax.core.status import Status
from expfam_jax.numerics import triangular
from expfam_jax.numerics.linalg import add_along
from expfam_jax.numerics.refine import refine
from expfam_jax.numerics.slopes import with_slope
from expfam_jax.regression import scoring
from expfam_jax.regression.block import Block, Data, Given, Method, Plan, prepare
from expfam_jax.regression.refinement import refined
from expfam_jax.regression.solution import Solution, row_lengths, silence

Covariance = Literal["model", "hc0", "hc1", "hc3"]


class Options(NamedTuple):
    dispersion: Method | None
    cov: Covariance


def saturated(block: Block, y: Array, dispersion: Array | None) -> Float[Array, ""]:
    """The log-likelihood of one fit if each mean were its row's value.

    Where the family has no dispersion, `var_weights` count as frequencies, as they do in R.
    """
    fit, frequency = block.fit, block.frequency
    precision = jnp.ones_like(frequency) if block.precision is None else block.precision
    if dispersion is None:
        trials = jnp.where(frequency > 0, 1 if block.trials is None else block.trials, 1)
        frequency, precision, dispersion = (
            frequency * precision / trials,
            trials,
            jnp.ones((), y.dtype),
        )
    logs = fit.model.saturated(y, fit.rows.t, dispersion / precision)
    return pooled(fit.rows.across, jnp.where(frequency > 0, frequency * logs, 0).sum())


def half_deviance(block: Block, point: Float[Array, " d"]) -> Float[Array, ""]:
    fit = block.fit
    return fit.rows.total(
        lambda rows: rows.add_up(fit.model.half_deviance(fit.state(rows, point), rows.t))
    )


def pearson_chi2(block: Block, point: Float[Array, " d"]) -> Float[Array, ""]:
    fit = block.fit
    return fit.rows.total(
        lambda rows: rows.add_up(fit.model.pearson(fit.state(rows, point), rows.t) ** 2)
    )


def _dispersion(method: Method, block: Block, y: Array, s: Solution) -> Float[Array, ""]:
    left = jnp.where(s.n > s.df, s.n - s.df, jnp.nan)
    if method == "pearson":
        return pearson_chi2(block, s.point) / left
    half, lost = half_deviance(block, s.point), s.df if method == "cox_reid" else 0

    def score(phi: Array) -> Array:
        """Times φ², which makes it all but linear."""
        return half + phi * (lost / 2 + phi * with_slope(lambda a: saturated(block, y, a), phi)[1])

    phi = refine(score, jnp.where(half > 0, 2 * half / (s.n - lost), 1))
    solved = jnp.abs(score(phi)) <= jnp.finfo(half.dtype).eps ** 0.4 * half
    return jnp.where(half > 0, jnp.where(solved, phi, jnp.nan), half) + 0 * left


def _meat(cov: Covariance, block: Block, cluster: Array | None, s: Solution) -> Array:
    """The middle of a sandwich, in coordinates that make the bread the identity."""
    fit, frequency = block.fit.without_spent_rows(), block.frequency
    precision = jnp.ones_like(frequency) if block.precision is None else block.precision
    rows: Any = fit.rows.replace(precision=precision, packed=False)

    def scores_of(rows: Any) -> Float[Array, "n d"]:
        state, white = fit.state(rows, s.point), scoring.whiten(rows, s.spread)
        white, precision = jnp.where(rows.kept[:, None], white, 0), rows.precision / fit.dispersion
        scores = add_along((precision * fit.model.expand(state, rows.t)[1])[..., None] * white, 0)
        if cov != "hc3":
            return scores
        rest = 1 - precision * fit.model.information(state)[0, 0] * (white[0] ** 2).sum(1)
        return scores / jnp.where(rest > jnp.finfo(rest.dtype).eps ** 0.6, rest, jnp.nan)[:, None]

    if cluster is None:
        meat = rows.total(lambda r: r.replace(x=scores_of(r)).gram(1 / r.precision[None, None]))
        meat *= s.n / (s.n - s.df) if cov == "hc1" else 1
    else:
        scores = scores_of(rows)
        sums, sizes = (
            jax.ops.segment_sum(a, cluster, len(cluster))
            for a in (frequency[:, None] * scores, frequency)
        )
        clusters = (sizes > 0).sum().astype(scores.dtype)
        meat = jnp.where(clusters > 1, sums.T @ sums, jnp.nan)
        meat *= 1 if cov == "hc0" else clusters / (clusters - 1)
        meat *= (s.n - 1) / (s.n - s.df) if cov == "hc1" else 1
    return meat


def estimates(options: Options, block: Block, data: Data, s: Solution) -> tuple[Any, Any]:
    """The dispersion and the meat, or None. Pearson's, and one with no clusters, add over rows."""
    dispersion = options.dispersion and _dispersion(options.dispersion, block, data.y, s)
    sandwich = options.cov != "model" or data.cluster is not None
    return dispersion, _meat(options.cov, block, data.cluster, s) if sandwich else None


def with_estimates(dispersion: Any, meat: Any, tol: Array, s: Solution) -> Solution:
    root, status = s.spread, s.status
    if dispersion is None:
        dispersion = s.dispersion
    else:
        # An exact fit's errors are its rounding, or else a slope of 1e-18 would be significant.
        least = jax.lax.stop_gradient(s.error) ** 2
        least = jnp.where(dispersion * s.n <= 30**2 * least, least, 0)
        root *= jnp.sqrt(jnp.maximum(dispersion, least))
        meat = None if meat is None else meat + least * jnp.eye(len(meat), dtype=meat.dtype)
        allowed = 1e4 if root.dtype.itemsize == 8 else 2
        exact = dispersion * s.n <= (allowed * s.error) ** 2
        rough = (s.error > 2 * tol * jnp.sqrt(dispersion)) & ~exact
        rough |= jnp.isnan(dispersion) & (s.n > s.df)  # rounding has put a mean out of range
        status = jnp.where(rough & (status < Status.IMPRECISE), Status.IMPRECISE, status)
    if meat is not None:
        root = s.spread @ (meat @ triangular.reduce(meat, s.free).root)
    return s._replace(
        status=status.astype(jnp.int32),
        stderr=jnp.where(jnp.isnan(s.stderr), jnp.nan, row_lengths(root)),
        root=jnp.where(s.free, root, s.root),
        dispersion=jnp.where(
            (status == Status.IMPRECISE) | (status == Status.BAD_DATA), jnp.nan, dispersion
        ),
    )


def _for_block(
    plan: Plan, options: Options, data: Data, present: Any, given: Given, solution: Solution
) -> Solution:
    block = prepare(plan, data, present, given)
    if plan.estimated:
        solution = refined(plan, block.fit, solution)
    found = each(functools.partial(estimates, options), block, data, solution)
    return silence(each(with_estimates, *found, given.tol, solution))


def conclude(
    plan: Plan, options: Options, data: Data, present: Any, per_fit: tuple[Given, Solution]
) -> tuple[Solution, None]:
    function, alive = functools.partial(_for_block, plan, options), per_fit[1].status == 0
    return differentiable(function, function, alive, (data, present, *per_fit)), None
