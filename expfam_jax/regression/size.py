"""The negative binomial's size, as the minimum of a profile over fits of fixed size.

It is sought as α = 1 / size, in which the likelihood stays regular up to the Poisson limit at 0.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core.blocks import each
from expfam_jax.core.gradients import select
from expfam_jax.core.sharding import pooled
from expfam_jax.families import negative_binomial
from expfam_jax.numerics.loops import anywhere
from expfam_jax.numerics.slopes import with_curvature, with_slope
from expfam_jax.numerics.special.poisson import overdispersion_gain
from expfam_jax.regression import scoring
from expfam_jax.regression.barrier import Search
from expfam_jax.regression.block import Fit, Method, Plan
from expfam_jax.regression.rows import Rows
from expfam_jax.regression.scoring import Free, PerFit, Points, Run

_FAR = 8
_GRID = 10
_MAX_ROUNDS = 60
_PROBES = (4.0, 0.5, 0.06)
_VANISHED = 1e3  # times the number of rows: an α that has no maximum beyond it
_REFINING, _LIMIT = len(_PROBES) + 1, len(_PROBES) + 2


def of_size(fit: Fit, alpha: PerFit) -> Fit:
    return fit._replace(model=dataclasses.replace(fit.model, family=negative_binomial(1 / alpha)))


def _largest(fit: Fit) -> PerFit:
    """Of the counts, or 1."""
    return jnp.maximum(pooled(fit.rows.across, fit.rows.t.max((1, 2)), jnp.maximum), 1)


def _loss(fit: Fit, point: Float[Array, " d"], alpha: Float[Array, ""]) -> Float[Array, ""]:
    def of(rows: Rows) -> Array:
        mean, t = fit.model.forms(fit.state(rows, point)), rows.t
        # Far above its count a mean would cancel between the two terms, so that part comes last.
        most = lax.stop_gradient(_FAR * jnp.maximum(t, 1 / alpha))
        far = mean.value > most
        near, a = jnp.where(far, most, mean.value), jnp.where(far, alpha, 1)
        poisson = near - t * (mean.log - jnp.log(jnp.maximum(t, 1))) - t
        beyond = (t + 1 / a) * jnp.log1p(a * (mean.value - near) / (1 + a * near))
        return rows.add_up(poisson - overdispersion_gain(t, near, alpha) + beyond)

    return fit.rows.total(of) + scoring.ridge_penalty(fit, point)


def criterion(method: Method, fit: Fit, free: Free, point: Points, alpha: PerFit) -> PerFit:
    """The negative log-likelihood; for Cox and Reid, plus half the log of the information."""
    value = each(_loss, fit, point, alpha)
    if method != "cox_reid":
        return value
    return (
        value + scoring.factor(each(scoring.information, of_size(fit, alpha), point), free)[1] / 2
    )


def _endless_gain(method: Method, fit: Fit, free: Free) -> PerFit:
    """How fast the criterion falls with log α in the end, were there no ridge.

    Each count above 0 costs log α, and Cox and Reid's term gains half that for each coefficient.
    """
    positive = each(lambda rows: rows.total(lambda r: r.add_up(jnp.sign(r.t))), fit.rows)
    return (method == "cox_reid") * free.sum(1).astype(positive.dtype) / 2 - positive


class _State(NamedTuple):
    stage: Int[Array, " fits"]  # 0 at the Poisson, then at each probe, then `_REFINING` or `_LIMIT`
    active: Bool[Array, " fits"]
    alpha: PerFit
    low: PerFit  # the minimum is bracketed between these
    high: PerFit
    best: tuple[PerFit, PerFit]  # the lowest value so far, and its α; 0 for the Poisson
    run: Run


def _with_size(
    method: Method,
    search: Search,
    free: Free,
    fit: Fit,
    start: Points,
    active: Bool[Array, " fits"],
    tolerance: PerFit,
) -> Run:
    """Fit the Poisson, scan α from there, and refine the best by Newton's method in a bracket.

    The Poisson can be a local minimum with a lower one beyond. In a short fit one large count can
    hold all its coefficients, so there a few values of α get a fit of their own.
    """
    double = start.dtype.itemsize == 8
    largest = jnp.broadcast_to(_largest(fit), active.shape)
    least = (1e-10 if double else 1e-3) / largest
    grid = jnp.geomspace(0.1 / largest, 16, _GRID, dtype=start.dtype)
    enough = tolerance * jnp.sqrt(jnp.maximum(fit.n, 25)) * (1e-4 if double else 0.02)

    short, gain = fit.n < 50 + 20 * free.sum(1), _endless_gain(method, fit, free)
    unbounded = (gain > 0) & (True if fit.ridge is None else ~fit.ridge.any((1, 2)))

    def scan(point: Points, value: PerFit, slope: PerFit) -> tuple[PerFit, PerFit]:
        values = lax.map(lambda alpha: criterion(method, fit, free, point, alpha), grid)
        best = jnp.take_along_axis(grid, values.argmin(0)[None], 0)[0]
        lower = values.min(0) < value
        return select(lower, (values.min(0), best), (value, jnp.where(slope < 0, grid[0] / 4, 0)))

    def advance(state: _State) -> _State:
        alpha, stage = state.alpha, state.stage
        run = search(of_size(fit, alpha), state.run.point, state.active, tolerance)
        _, pull = with_slope(lambda a: scoring.expand(None, of_size(fit, a), run.point)[1], alpha)
        root = scoring.factor(run.hessian, free)[0]
        white = (root * pull[..., None]).sum(1)
        drift = -(root * white[:, None]).sum(2)  # of the coefficients with α
        value, slope, curvature = with_curvature(
            lambda s: criterion(method, fit, free, run.point + s[:, None] * drift, alpha + s),
            jnp.zeros_like(alpha),
        )
        low, high = jnp.where(slope < 0, alpha, state.low), jnp.where(slope < 0, state.high, alpha)
        # Downwards the step is in log α, so that it cannot cross 0.
        bend = curvature + jnp.maximum(slope, 0) / alpha
        step = jnp.clip(-slope / (bend * alpha), -2, 4)
        trial = alpha * jnp.where(step < 0, jnp.exp(step), 1 + step)
        halfway = jnp.clip(jnp.sqrt(low) * jnp.sqrt(high), alpha / 8, 8 * alpha)
        trial = jnp.where((bend > 0) & (trial > low) & (trial < high), trial, halfway)
        best = lax.cond(
            anywhere(state.active & (stage == 0)),
            lambda: scan(run.point, value, slope),
            lambda: select(value < state.best[0], (value, alpha), state.best),
        )
        probing, refining = short & (stage < len(_PROBES)), stage == _REFINING
        following = jnp.where(
            probing, stage + 1, jnp.where(refining | (best[1] > 0), _REFINING, _LIMIT)
        )
        trial = jnp.where(refining, trial, jnp.maximum(best[1], least))
        trial = jnp.where(probing, jnp.asarray(_PROBES, alpha.dtype)[stage % len(_PROBES)], trial)
        closed = high <= low * (1 + 64 * jnp.finfo(alpha.dtype).eps)
        found = refining & ((slope**2 <= enough**2 * curvature) | closed)
        at_limit = (
            (stage == _LIMIT) | (stage == 0) & (following == _LIMIT) | found & (alpha < 2 * least)
        )
        vanished = unbounded | (gain >= 0) & (slope < 0) & (alpha > _VANISHED * fit.n)
        done, sound = found | at_limit | vanished, run.converged & jnp.isfinite(slope)
        # As in R, the error is that with the means held fixed.
        error = lax.rsqrt(curvature + (white**2).sum(1)) / alpha / alpha
        run = run._replace(
            n_iter=state.run.n_iter + run.n_iter,
            converged=sound & done,
            undecided=run.undecided | sound,
            size=jnp.where(vanished, 0, jnp.where(at_limit, jnp.inf, 1 / alpha)),
            size_stderr=jnp.where(at_limit | vanished, jnp.nan, error),
        )
        going = state.active & sound & ~done
        low, high = jnp.where(refining, low, least), jnp.where(refining, high, jnp.inf)
        run = select(state.active, run, state.run)
        return _State(following, going, jnp.where(going, trial, alpha), low, high, best, run)

    stage, far = jnp.zeros(active.shape, jnp.int32), least + jnp.inf
    state = _State(stage, active, least, least, far, (far, far), Run.blank(start))
    return lax.while_loop(
        lambda both: anywhere(both[1].active) & (both[0] < _MAX_ROUNDS),
        lambda both: (both[0] + 1, advance(both[1])),
        (0, state),
    )[1].run


def finite_alpha(fit: Fit, size: PerFit) -> PerFit:
    """1 / size; at either limit, an α so small that it gives the Poisson to rounding."""
    tiny = jnp.finfo(size.dtype).eps / _largest(fit)
    return jnp.where(jnp.isfinite(size) & (size > 0), 1 / size, tiny)


def with_found_size(plan: Plan, fit: Fit, run: Run) -> Fit:
    return of_size(fit, finite_alpha(fit, run.size)) if plan.size else fit


def searcher(plan: Plan, free: Free, kept: Free, **options: Any) -> Search:
    """The search over the `free` coordinates and any size. Firth's penalty is over the `kept`."""

    def at_one_size(fit: Fit, start: Points, active: Array, tolerance: Array) -> Run:
        if plan.firth:
            return scoring.with_firth(plan, fit, start, free, kept, active, tolerance, **options)
        return scoring.minimize(plan, fit, start, free, active, tolerance, firth=None, **options)

    return functools.partial(_with_size, plan.size, at_one_size, free) if plan.size else at_one_size
