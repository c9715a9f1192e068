"""EM over a stream: the restarts race on a sample, and then each E-step is a pass."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from expfam_jax.core.status import Status
from expfam_jax.latent import driver, kernels, solving
from expfam_jax.latent.census import Census
from expfam_jax.latent.driver import Limits, Run
from expfam_jax.latent.history import Glimpse, glimpse
from expfam_jax.latent.kernels import Solution
from expfam_jax.latent.passes import Passes, call
from expfam_jax.latent.records import Model, Setting
from expfam_jax.latent.result import EMResult
from expfam_jax.latent.search import PILOT_TOL, Search
from expfam_jax.latent.solving import Options, Problem

_LONG = 256  # samples: beside the passes over such a stream, a race on a whole sample is cheap


def only(tree: PyTree) -> Any:
    """Without the axis of fits, or of restarts."""
    return jax.tree.map(lambda a: a[0], tree)


def start(task: Search, long: bool) -> tuple[Run, Any]:
    """The best run on the sample, begun afresh, and the E-steps that were spent on finding it."""
    if task.init is not None:
        return task.begin(), 0
    racing = task._replace(tol=PILOT_TOL) if long else task.pilot() or task._replace(tol=PILOT_TOL)
    runs, earlier = racing.race()
    runs, spent = task.narrow(1, True, runs)
    return runs, spent + earlier


def advance(passes: Passes, task: Search, setting: Setting, runs: Run) -> tuple[Run, list[Glimpse]]:
    """Step the runs, shaped (1, restarts), until none contends. They share each pass."""
    mode, runs, path = passes.mode, jax.tree.map(np.array, runs), []
    limits = Limits(mode.dtype.type(task.tol), np.int32(task.max_iter), np.int32(1))
    while len(active := np.flatnonzero(call(driver.contending, (), runs))):
        chosen = [jax.tree.map(lambda a, index=index: a[0, index], runs) for index in active]
        found = passes.expect(setting, [(r.trial, r.shifts) for r in chosen], passes.blocks())
        runs = jax.tree.map(np.array, runs)  # the path holds the old ones
        for index, run, expected in zip(active, chosen, mode.floats(found), strict=True):
            given = passes.model, setting, limits, run, expected
            run = call(driver.step, (task.plan.accelerate,), *given)
            for whole, part in zip(jax.tree.leaves(runs), jax.tree.leaves(run), strict=True):
                whole[0, index] = part
        path.append(glimpse(runs))
    return runs, path or [glimpse(runs)]


def _finish(sort: bool, model: Model, setting: Setting, masks: Any, runs: Run) -> Solution:
    found = kernels.conclude(sort, model, setting, masks, only(runs))
    return jax.tree.map(lambda a: a[None], found)


def finish(passes: Passes, task: Search, setting: Setting, runs: Run, spent: Any) -> Solution:
    found = call(_finish, (task.init is None,), passes.model, setting, passes.unidentified, runs)
    return found._replace(n_iter=found.n_iter + np.int32(spent))


def publish(
    census: Census, task: Search, setting: Setting, found: Solution, path: list[Glimpse] | None
) -> EMResult:
    passes, problem = census.passes, census.problem
    if passes.model.flat is not None and found.status[0] == Status.CONVERGED:
        rate = passes.information(setting, *only((found.at, found.params))).rate[None]
        found = solving.judge_flatness(found, rate, setting.n, passes.model.flat, np)
    task = task._replace(setting=jax.tree.map(lambda a: np.asarray(a)[None], setting))
    problem = problem._replace(arrangement=passes.arrangement(census.rows))
    return solving.publish(problem, task, found, passes, path)


def solve(passes: Passes, problem: Problem, options: Options) -> EMResult:
    census = Census(passes, problem)
    census.add(passes.blocks())
    if census.holds_all and not passes.is_file:
        return solving.solve(passes.mode, census.sample(), options._replace(progress=False))
    task = solving.search_of(passes.mode, census.sample(), options._replace(progress=False))
    setting = census.setting(only(task.setting))
    runs, spent = start(task, census.rows > _LONG * census.reservoir.size)
    runs, path = advance(passes, task, setting, runs)
    found = finish(passes, task, setting, runs, spent)
    if math.isnan(found.log_likelihood[0]) and task.plan.restarts > 1:  # the sample misled
        runs, path = advance(passes, task, setting, task.begin())
        found = finish(passes, task, setting, runs, found.n_iter)
    return publish(census, task, setting, found, path if options.history else None)
