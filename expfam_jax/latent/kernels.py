"""The steps of `em` on a block of fits: begin, advance and finish."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core.blocks import each, spread
from expfam_jax.core.centring import Params
from expfam_jax.core.gradients import differentiable, nan_unless, select
from expfam_jax.core.status import Status
from expfam_jax.latent import driver, information, starts, survey
from expfam_jax.latent.driver import RUNNING, Run
from expfam_jax.latent.maximisation import bounded, floors
from expfam_jax.latent.records import At, Model, Rows, Setting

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

    return jax.vmap(one)(jnp.arange(plan.restarts))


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
            usable = (index > 0) & jnp.isfinite(point).all() & (old.status == Status.CONVERGED)
            return select(usable, new, old._replace(n_iter=old.n_iter * (index == 0)))

        return jax.vmap(one)(jnp.arange(plan.restarts))

    model, setting, *rest = per_fit
    return each(of_one, model, setting, rows, present, *rest), None


def advance(
    plan: Plan, rows: Rows, present: Any, per_fit: Any
) -> tuple[tuple[Run, Bool[Array, " fits"]], None]:
    """Also whether each fit has more to do."""
    model, setting, limits, runs = per_fit
    rows = each(functools.partial(survey.tidy, plan.omit), model, setting, rows, present)
    rows = each(type(model).arranged, model, rows)
    runs = driver.advance(plan.accelerate, model, setting, rows, limits, runs)
    return (runs, driver.contending(runs).any(1)), None


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def narrow(plan: Plan, width: int, afresh: bool, runs: Run) -> tuple[Run, Int[Array, " fits"]]:
    """The best runs of each fit, and the E-steps of those that are left behind.

    For other rows they begin `afresh`, and only their points are kept.
    """
    kept = driver.best(runs, width)
    if afresh:
        valid = kept.status != Status.BAD_DATA
        again = jax.vmap(jax.vmap(functools.partial(Run.at, accelerate=plan.accelerate)))
        kept = again(kept.here.point, kept.shifts, valid)
    return kept, runs.n_iter.sum(1, dtype=jnp.int32) - kept.n_iter.sum(1, dtype=jnp.int32)


def _on_the_edge(model: Model, params: Params) -> Params:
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
            value, least = params[name], near * (100 * of_probabilities if own else of_means)
            params[name] = jnp.where(
                value < least,
                0,
                jnp.where((kind == "probability") & (value >= 1 - least), 1, value),
            )
    return params


def _are_twins(model: Model, params: Params) -> Bool[Array, ""]:
    """Whether all the members are one distribution, which EM can never part."""
    named = jax.tree.leaves(model.split(params)[0])
    return jnp.stack([jnp.allclose(a, a[0], rtol=1e-4, atol=0) for a in named]).all()


def conclude(
    sort: bool, model: Model, setting: Setting, unidentified: dict[str, Array], runs: Run
) -> Solution:
    """Of one fit, from its restarts."""
    run = jax.tree.map(lambda a: a[0, 0], driver.best(jax.tree.map(lambda a: a[None], runs), 1))
    at = setting.at(run.here.point, run.shifts)
    at = model.tidied(at, model.order(at) if sort else jnp.arange(model.k))
    params = _on_the_edge(model, model.params(at))
    # If no run is alive, the mildest failure speaks for them.
    status = jnp.where(jnp.isinf(run.score), runs.status.max(), run.status)
    status = jnp.where(status == RUNNING, Status.MAX_ITER, status)
    # A spike on a few close rows does not win merely because the other runs collapsed, and nor
    # does a run that escaped only because its members never parted.
    spurious = (run.discount > _SPIKE) | (model.k > 1 and _are_twins(model, params))
    collapsed = spurious & ((runs.status == Status.DEGENERATE).mean() > 0.5)
    status = jnp.where(collapsed, Status.DEGENERATE, status)
    df = run.free + setting.allowed.sum(dtype=jnp.int32) - model.simplices
    for name, mask in unidentified.items():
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
    return silence(found, jnp.isfinite(run.score) & ~collapsed)


def silence(s: Solution, speaks: Array) -> Solution:
    members, logs, params, value = nan_unless(speaks, (*s.at[:2], s.params, s.log_likelihood))
    return s._replace(at=At(members, logs, s.at.frames), params=params, log_likelihood=value)


def finish(plan: Plan, sort: bool, rows: Rows, present: Any, per_fit: Any) -> tuple[Solution, None]:
    def one(model: Model, setting: Setting, rows: Rows, present: Any, runs: Run) -> Solution:
        masks = model.unidentified(survey.tidy(plan.omit, model, setting, rows, present))
        return conclude(sort, model, setting, masks, runs)

    model, setting, runs = per_fit
    return each(one, model, setting, rows, present, runs), None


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
