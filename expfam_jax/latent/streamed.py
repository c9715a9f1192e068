"""EM by passes over blocks of rows: the restarts race on a sample, and the winner sees them all."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from expfam_jax.core.blocks import each
from expfam_jax.core.gradients import select
from expfam_jax.core.status import Status
from expfam_jax.latent import driver, racing, solving
from expfam_jax.latent.census import Census
from expfam_jax.latent.driver import RUNNING, Limits, Run
from expfam_jax.latent.history import Glimpse, glimpse
from expfam_jax.latent.kernels import Solution
from expfam_jax.latent.passes import Passes, StreamPasses, call, one_run
from expfam_jax.latent.records import Model, Setting
from expfam_jax.latent.result import EMResult
from expfam_jax.latent.search import PILOT_TOL, Search
from expfam_jax.latent.solving import Options, Problem

_LONG = 256  # samples: beside the passes over so many rows, a race on a whole sample is cheap


def only(tree: PyTree) -> Any:
    """Without the axis of fits, or of restarts."""
    return jax.tree.map(lambda a: a[0], tree)


def winner(task: Search, long: bool) -> tuple[Run, Any]:
    """The best run on the sample, begun afresh, and the E-steps that were spent on finding it."""
    if task.init is not None:
        return task.begin(), 0
    heat = task._replace(tol=PILOT_TOL)
    runs, earlier = (heat if long else task.pilot() or heat).race()
    runs, spent = task.narrow(1, True, runs)
    return runs, spent + earlier


def _step(
    accelerate: bool, model: Model, setting: Setting, limits: Limits, runs: Run, *given: Any
) -> tuple[Run, Any]:
    (active, expected), step = given, functools.partial(driver.step, accelerate, model, setting)
    stepped = each(functools.partial(step, limits), only(runs), expected)
    runs = select(active[None], jax.tree.map(lambda a: a[None], stepped), runs)
    return runs, racing.contending(runs)[0]


def advance(passes: Passes, task: Search, setting: Setting, runs: Run) -> Run:
    """Step the runs, shaped (1, restarts), until none contends. They share each pass."""
    dtype, active = passes.mode.dtype, runs.status[0] == RUNNING
    limits = Limits(dtype.type(task.tol), np.int32(task.max_iter), np.int32(1))
    while active.any():
        starts = list(zip(runs.trial[0, active], runs.shifts[0, active], strict=True))
        found = passes.expect(setting, starts, passes.summed())
        found = [found[index] for index in active.cumsum() - 1]  # any will do for one that waits
        expected = jax.tree.map(lambda *parts: np.array(parts, dtype), *found)
        given = passes.model, setting, limits, runs, active, expected
        runs, active = call(_step, (task.plan.accelerate,), *given)
        task.progress.update(1)
        if task.watch:
            task.watch(runs)
    return runs


def publish(census: Census, task: Search, found: Solution, path: list[Glimpse] | None) -> EMResult:
    passes, problem, setting = census.passes, census.problem, only(task.setting)
    if passes.model.flat is not None and found.status[0] == Status.CONVERGED:
        rate = passes.information(setting, *only((found.at, found.params))).rate[None]
        found = solving.judge_flatness(found, rate, setting.n, passes.model.flat, np)
    problem = problem._replace(arrangement=one_run(census.rows, problem.arrangement.labels))
    return solving.publish(problem, task, found, passes.source, path)


def solve(
    passes: Passes, problem: Problem, options: Options, explain: Callable[[], str] | None = None
) -> EMResult:
    census, is_stream = Census(passes, problem, explain), isinstance(passes, StreamPasses)
    census.add(passes.blocks())
    options = options._replace(progress=False) if is_stream else options  # it has its own bar
    if isinstance(passes, StreamPasses) and census.holds_all and not passes.is_file:
        return solving.solve(passes.mode, census.sample(), options)
    sample, setting, path = census.sample(), census.setting(), []
    task = solving.search_of(passes.mode, sample, options, setting)
    # A single run goes to the sample first only if a pass is dear, since that compiles more.
    races = task.tol > 0 and not options.history and (task.plan.restarts > 1 or is_stream)
    try:
        long = census.rows > _LONG * census.reservoir.size
        runs, spent = winner(task, long) if races else (task.begin(), 0)
        if options.history:
            task = task._replace(watch=lambda runs: path.append(glimpse(runs)))
        runs = advance(passes, task, setting, runs)
        found = task.finish(runs, spent)
        if races and math.isnan(found.log_likelihood[0]) and task.plan.restarts > 1:
            runs = advance(passes, task, setting, task.begin())  # the sample misled
            found = task.finish(runs, found.n_iter)
    finally:
        task.progress.close()
    return publish(census, task, found, (path or [glimpse(runs)]) if options.history else None)
