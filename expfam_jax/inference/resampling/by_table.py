"""Resamples of a regression or a latent model: new values for the rows that its result keeps."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from expfam_jax.core.arrangement import flatten
from expfam_jax.core.blocks import each
from expfam_jax.core.broadcasting import reshape_batch
from expfam_jax.core.gradients import select
from expfam_jax.inference.resampling.refits import Job, Key, Refits, one_row_each, with_lanes
from expfam_jax.latent import evaluation, solving
from expfam_jax.latent.kernels import Plan
from expfam_jax.latent.records import At, Model, Rows
from expfam_jax.latent.result import EMResult
from expfam_jax.regression import measures, stages
from expfam_jax.regression.problem import Problem
from expfam_jax.regression.result import GLMResult
from expfam_jax.regression.solving import solve


def of_regression(result: GLMResult) -> Refits:
    params = {"coef": result.coef}
    if result._problem.about.plan.size:
        params["size"] = result.size
    if result._problem.about.plan.estimated:
        params["dispersion"] = result.dispersion
    return Refits(result.status, params, result.coef)


def _require_a_distribution(result: GLMResult) -> None:
    if result.has_sandwich:
        raise ValueError("A parametric bootstrap trusts the model, and a sandwich does not.")
    given = result._problem.given
    if not (measures.scales(given) or given.whole.all()):
        raise ValueError(
            f"With dispersion= or var_weights=, {result.family.name} gives a quasi-likelihood, "
            "from which nothing can be drawn."
        )


def refit_regression(job: Job, result: GLMResult) -> Refits:
    result._require_rows("The bootstrap")
    _require_a_distribution(result)
    mode, batch, kept = job.mode, result.status.shape, result._problem
    about = kept.about
    arrangement, data, weights = one_row_each(about.arrangement, kept.data, kept.data.weights)
    data, given, solution = with_lanes(
        (data._replace(weights=weights), kept.given, result._solution)
    )
    about = about._replace(arrangement=arrangement)

    def run(lanes: int) -> Refits:
        wide, keys = (lanes, *batch), job.keys(lanes * math.prod(batch))
        table, flat = Problem(data, given, about).table(mode, wide)
        kernel = stages.kernel(measures.draw, (about.plan,), table, flat, False)
        y = table.map(kernel, (flat, flatten(mode, solution, wide), keys))[1]
        new = data._replace(y=reshape_batch(y, 1, arrangement.lanes(wide)), limit=None)
        return of_regression(GLMResult(*solve(mode, Problem(new, given, about), wide)))

    # Designs that differ by fit are copied for each lane.
    size = max(data.x.size * (data.x[0, ..., 0, 0].size > 1), arrangement.length)
    size = max(size, math.prod(arrangement.lanes(batch)) * arrangement.length)
    return job.in_lanes(size, run)


def of_latent(result: EMResult) -> Refits:
    return Refits(result.status, result._solution.params, result._solution.params)


def _draw(rows: Rows, present: Any, per_fit: Any) -> tuple[Array, Array]:
    def one(rows: Rows, model: Model, at: At, key: Key) -> Array:
        missing = jnp.isnan(rows.x).reshape(len(rows.x), -1).any(1)
        return select(missing, rows.x, model.redraw(at, key, rows))

    return per_fit[2][:, 0], each(one, rows, *per_fit)


def refit_latent(job: Job, result: EMResult) -> Refits:
    """Each refit starts from the fit itself, which keeps the members in their order."""
    mode, batch, kept, model = job.mode, result.status.shape, result._rows, result.model
    if not model.draws_observed:
        raise TypeError(f"{model!r} does not say how its rows came to be incomplete.")
    if model.has_sequences and kept.weight is not None and (np.asarray(kept.weight) > 1).any():
        raise ValueError("To bootstrap weighted sequences, repeat them and fit without weights.")
    arrangement, rows, weight = one_row_each(result._arrangement, kept, kept.weight)
    setting, solution = result._setting, result._solution
    rows, model, at, init, prior, allowed = with_lanes(
        (
            rows._replace(weight=weight),
            model,
            solution.at,
            solution.params,
            setting.prior,
            setting.allowed,
        )
    )

    def run(lanes: int) -> Refits:
        wide, keys = (lanes, *batch), job.keys(lanes * math.prod(batch))
        table = arrangement.table(mode, rows, wide, math.prod(model.event))
        kernel = evaluation.kernel(_draw, (), model)
        x = table.map(kernel, (*flatten(mode, (model, at), wide), keys))[1]
        new = rows._replace(x=reshape_batch(x, 1, arrangement.lanes(wide)))
        plan = Plan(result._omit, accelerate=True, restarts=1)
        problem = solving.Problem(plan, wide, arrangement, new, model, init, prior, allowed)
        return of_latent(solving.solve(mode, problem, solving.Options()))

    size = math.prod((*arrangement.lanes(batch), arrangement.length, *model.event))
    return job.in_lanes(size, run)
