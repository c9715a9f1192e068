"""From a `Problem` to its solution, and further passes over the rows of a solved one."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree

from expfam_jax.core.arrangement import flatten
from expfam_jax.core.broadcasting import reshape_batch
from expfam_jax.core.mode import Mode
from expfam_jax.core.status import Status
from expfam_jax.regression import errors, measures, stages
from expfam_jax.regression.errors import Options
from expfam_jax.regression.problem import Problem
from expfam_jax.regression.solution import Solution


def solve(mode: Mode, problem: Problem, batch: tuple[int, ...]) -> tuple[Solution, Problem]:
    """The problem gains its rows' limits and any fitted size. Bad data gets only its status."""
    (table, given), (plan, options, *_) = problem.table(mode, batch), problem.about
    solution, limit = stages.solve(plan, table, given)
    if limit is not None:
        table, lanes = stages.with_limit(table, limit), problem.about.arrangement.lanes(batch)
        data = problem.data._replace(limit=reshape_batch(limit, 1, lanes))
        problem = dataclasses.replace(problem, data=data)
    if plan.size:
        given = given._replace(family=jax.tree.map(lambda _: solution.fixed_size, given.family))
        sized = problem.given._replace(family=reshape_batch(given.family, 1, batch))
        problem = dataclasses.replace(problem, given=sized)
    clustered = table.rows.cluster is not None
    if options != (None, "model") or clustered:
        shared = stages.shares_design(table) and options.cov == "model" and not clustered
        kernel = stages.kernel(
            errors.conclude, (plan, options), table, given, shared, not clustered
        )
        solution, _ = table.map(kernel, (given, solution))
    return reshape_batch(solution, 1, batch), problem


def measure(
    mode: Mode, problem: Problem, solution: Solution, function: Any, *static: Any
) -> tuple[PyTree, PyTree]:
    """A kernel of `measures`: its results for each fit, and for each row of the table."""
    batch, static = solution.status.shape, (problem.about.plan, *static)
    table, given = problem.table(mode, batch)
    kernel = stages.kernel(function, static, table, given, stages.shares_design(table), pools=True)
    kernel = kernel._replace(by_row=function is measures.by_row)
    per_fit, per_row = table.map(kernel, (given, flatten(mode, solution, batch)))
    return reshape_batch(per_fit, 1, batch), per_row


def _deviance_of_intercept(mode: Mode, problem: Problem, batch: tuple[int, ...]) -> Any:
    about = problem.about
    table, given = problem.table(mode, batch)
    columns = np.arange(table.rows.x.shape[-1] if table.small else 1) == 0
    x = np.tile(columns.astype(mode.dtype), (1, table.rows.x.shape[1], 1))
    table = table._replace(rows=table.rows._replace(x=x, limit=None))
    given = given._replace(l2=None, columns=columns[None])
    plan = about.plan._replace(size=None, firth=False)
    null, limit = stages.solve(plan, table, given)
    options = about.options if plan.estimated else Options(None, "model")
    kernel = stages.kernel(measures.totals, (plan, options), table, given, True, pools=True)
    found = stages.with_limit(table, limit).map(kernel, (given, null))[0].deviance
    return mode.xp.where(null.status == Status.MAX_ITER, np.nan, found).reshape(batch)


def null_deviance(mode: Mode, problem: Problem, solution: Solution) -> Float[Any, "*batch"]:
    """Most intercepts give the rows' own mean, and need no fit."""
    about, (bare, _) = problem.about, measure(mode, problem, solution, measures.without_columns)
    constant = "Intercept" in about.names if about.coding else bare.has_constant
    found, wanted = bare.of_intercept, constant & ~mode.xp.isnan(solution.df)
    if mode.traced or (wanted & (about.has_offset | mode.xp.isnan(found))).any():
        found = _deviance_of_intercept(mode, problem, solution.status.shape)
    return mode.xp.where(constant, found + 0 * solution.df, bare.of_offset)
