"""The steps of `em` on a block of fits: begin, advance and finish."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core.blocks import each, spread
from expfam_jax.core.centring import Frame, Params
from expfam_jax.core.definition import ravel
from expfam_jax.core.gradients import differentiable, nan_unless, select
from expfam_jax.core.status import Status
from expfam_jax.latent import driver, information, members, racing, starts, stopping, survey
from expfam_jax.latent.driver import RUNNING, Run
from expfam_jax.latent.maximisation import amounts, bounded, dilution, floors
from expfam_jax.latent.records import At, Model, Rows, Setting
from expfam_jax.numerics import backend

_SPIKE = 4  # a discount on the log-likelihood


class Plan(NamedTuple):
    """The choices that the kernels are compiled for."""

    omit: bool
    accelerate: bool
    restarts: int


class Solution(NamedTuple):
    status: Int[Array, ""]
    n_iter: Int[Array, ""]
    at: At
    params: Params
    log_likelihood: Float[Array, ""]
    df: Int[Array, ""]


def _each_start(function: Any, model: Model, rows: Rows, indices: Array) -> Run:
    """Side by side, unless their shares of the rows would take too much memory."""
    held = model.k * min(len(rows.x), 2 * starts.MOST_ROWS) + 128 * model.statistic.size
    fit = len(indices) * held <= backend.current().held
    return jax.vmap(function)(indices) if fit else lax.map(function, indices)


def _begin(
    plan: Plan, model: Model, setting: Setting, rows: Rows, present: Any, init: Any, seed: Array
) -> Run:
    if init is not None:
        point, shifts = starts.from_params(model, setting, init)
        return jax.tree.map(
            lambda a: a[None], Run.at(point, shifts, setting.valid, plan.accelerate)
        )
    rows = survey.tidy(plan.omit, model, setting, rows, present)

    def one(index: Array) -> Run:
        point, shifts = model.start(
            setting, rows, jax.random.fold_in(jax.random.wrap_key_data(seed), index), index
        )
        run = Run.at(point, shifts, setting.valid, plan.accelerate)
        # Clusters with a share of every row fail only if the rows themselves have no spread.
        collapsed = setting.valid & jnp.isnan(point).any() & (model.simplices > 0)
        return run._replace(
            status=jnp.where(collapsed, Status.DEGENERATE, run.status).astype(jnp.int32)
        )

    return _each_start(one, model, rows, jnp.arange(plan.restarts))


def begin(plan: Plan, rows: Rows, present: Any, per_fit: Any) -> tuple[Run, None]:
    model, setting, *rest = per_fit
    return each(functools.partial(_begin, plan), model, setting, rows, present, *rest), None


def regroup(plan: Plan, rows: Rows, present: Any, per_fit: Any) -> tuple[Run, None]:
    """The leader of each fit as it is, and new runs that begin from changes to it."""

    def of_one(
        model: Model, setting: Setting, rows: Rows, present: Any, leader: Run, seed: Array
    ) -> Run:
        rows, old = (
            survey.tidy(plan.omit, model, setting, rows, present),
            jax.tree.map(lambda a: a[0], leader),
        )
        at, key = setting.at(old.here.point, old.shifts), jax.random.wrap_key_data(seed)

        def one(index: Array) -> Run:
            point, shifts = model.regroup(setting, rows, at, jax.random.fold_in(key, index), index)
            new = Run.at(point, shifts, setting.valid, plan.accelerate)
            return select(jnp.isfinite(point).all() & (old.status == Status.CONVERGED), new, idle)

        # Few members can be regrouped in few ways. Copies of the leader fill the other places.
        count = min(plan.restarts - 1, model.k**2)
        idle = old._replace(n_iter=0 * old.n_iter)
        rest = spread(jax.tree.map(lambda a: a[None], idle), plan.restarts - 1 - count)
        new = _each_start(one, model, rows, 1 + jnp.arange(count))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), leader, new, rest)

    model, setting, *rest = per_fit
    return each(of_one, model, setting, rows, present, *rest), None


def advance(
    plan: Plan, rows: Rows, present: Any, per_fit: Any
) -> tuple[tuple[Run, Bool[Array, " fits"]], None]:
    """Also whether each fit has more to do."""
    model, setting, limits, runs = per_fit
    rows = each(functools.partial(survey.tidy, plan.omit), model, setting, rows, present)
    rows = each(Rows.trimmed, rows) if len(runs.status) == 1 else rows
    rows = each(type(model).arranged, model, rows)
    return racing.advance(plan.accelerate, model, setting, rows, limits, runs), None


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def narrow(plan: Plan, width: int, afresh: bool, runs: Run) -> tuple[Run, Int[Array, " fits"]]:
    """The best runs of each fit, and the E-steps of those that are left behind.

    For other rows they begin `afresh`, and only their points are kept.
    """
    kept = racing.best(runs, width)
    if afresh:
        valid = kept.status != Status.BAD_DATA
        again = jax.vmap(jax.vmap(functools.partial(Run.at, accelerate=plan.accelerate)))
        kept = again(kept.here.point, kept.shifts, valid)
    return kept, runs.n_iter.sum(1, dtype=jnp.int32) - kept.n_iter.sum(1, dtype=jnp.int32)


def _on_the_edge(model: Model, setting: Setting, params: Params, mass: Array) -> Params:
    """Probabilities and counts' means that have come to rest at their floor are 0 or 1."""
    of_means, of_probabilities = floors(jax.tree.leaves(params)[0].dtype)
    near = 1000 if of_means < 1e-9 else 30
    for name, kind in model.ranges.items():
        own = name in model.probabilities
        if (
            name in params
            and kind in ("positive", "probability")
            and (own or kind == "probability" or bounded(model).all())
        ):
            value = params[name]
            least: Any = near * (100 * of_probabilities if own else of_means)
            if kind == "positive":
                unit = jnp.where(amounts(model), jnp.abs(setting.interior), 1).min()
                least *= unit * dilution(mass.min())
            params[name] = jnp.where(
                value < least,
                0,
                jnp.where((kind == "probability") & (value >= 1 - least), 1, value),
            )
    return params


def _are_twins(model: Model, setting: Setting, at: At) -> Bool[Array, ""]:
    """Whether all the members are one distribution, which EM can never part."""
    definition = model.family.definition

    def both_forms(point: Array, frame: Frame) -> tuple[Array, Array]:
        if members.can_move(model):
            point = ravel(definition.move(model.layout.unravel(point), setting.frame.within(frame)))
        eta = members.natural(model, point, setting.frame)[0]
        return eta, members.mean(model, eta, setting.frame)

    eta, mean = jax.vmap(both_forms)(at.members, at.frames)
    # Jeffreys's divergence is the squared distance in standard errors of one row.
    return (setting.n * jnp.abs(((eta - eta[0]) * (mean - mean[0])).sum(1)) < 0.01).all()


def conclude(sort: bool, model: Model, setting: Setting, runs: Run) -> Solution:
    """Of one fit, from its restarts."""
    run = jax.tree.map(lambda a: a[runs.score.argmax()], runs)
    at = setting.at(run.here.point, run.shifts)
    order = model.order(at) if sort else jnp.arange(model.k)
    at = model.tidied(at, order)
    params = _on_the_edge(model, setting, model.params(at), run.mass)
    # If no run is alive, the mildest failure speaks for them.
    status = jnp.where(jnp.isinf(run.score), runs.status.max(), run.status)
    status = jnp.where(status == RUNNING, Status.MAX_ITER, status)
    # A spike on a few close rows does not win merely because the other runs collapsed, and nor
    # does a run that escaped only because its members never parted.
    spurious = run.discount > _SPIKE
    spurious |= model.k > 1 and len(runs.status) > 1 and _are_twins(model, setting, at)
    collapsed = spurious & ((runs.status == Status.DEGENERATE).mean() > 0.5)
    status = jnp.where(collapsed, Status.DEGENERATE, status)
    df = run.free + setting.allowed.sum(dtype=jnp.int32) - model.simplices
    if model.k > 1:
        empty = stopping.is_empty(run.mass)[order] & (status == Status.CONVERGED)
        status = jnp.where(empty.any(), Status.NOT_IDENTIFIED, status)
        params.update(nan_unless(~empty, model.split(params)[0]))
    for name, mask in setting.unseen.items():
        status = jnp.where((status == 0) & mask.any(), Status.NOT_IDENTIFIED, status)
        params[name] = jnp.where(mask, jnp.nan, params[name])
        df -= (jnp.triu(mask) if mask.ndim == 2 else mask).sum(dtype=jnp.int32)
    found = Solution(
        status.astype(jnp.int32),
        runs.n_iter.sum(dtype=jnp.int32),
        at,
        params,
        run.log_likelihood + setting.base,
        df,
    )
    return silence(found, jnp.isfinite(run.score) & ~collapsed & (status != Status.IMPRECISE))


def silence(s: Solution, speaks: Array) -> Solution:
    points, logs, params, value = nan_unless(speaks, (*s.at[:2], s.params, s.log_likelihood))
    return s._replace(at=At(points, logs, s.at.frames), params=params, log_likelihood=value)


def finish(plan: Plan, sort: bool, rows: Rows, present: Any, per_fit: Any) -> tuple[Solution, None]:
    return each(functools.partial(conclude, sort), *per_fit), None


def _unchanged(
    rows: Rows, present: Any, model: Model, prior: Any, setting: Setting, s: Solution
) -> Solution:
    return s


def _again(
    plan: Plan, rows: Rows, present: Any, model: Model, prior: Any, setting: Setting, s: Solution
) -> Solution:
    def one(
        rows: Rows, present: Any, model: Model, prior: Any, old: Setting, s: Solution
    ) -> Solution:
        base = survey.of_one(plan.omit, model, rows, present, prior, old.allowed).base
        setting = old._replace(prior=prior)
        rows = survey.tidy(plan.omit, model, setting, rows, present)
        at = information.as_maximum(model, setting, rows, s.at)
        value = driver.expect(model, setting, rows, at)[0] + base
        return s._replace(at=at, params=model.params(at), log_likelihood=value)

    return spread(
        each(one, rows, present, model, prior, *lax.stop_gradient((setting, s))), len(s.status)
    )


def attach(plan: Plan, rows: Rows, present: Any, per_fit: Any) -> tuple[Solution, None]:
    """Give the converged fits their derivatives, by the implicit function theorem."""
    alive, smooth = per_fit[-1].status == Status.CONVERGED, functools.partial(_again, plan)
    return differentiable(_unchanged, smooth, alive, (rows, present, *per_fit)), None
