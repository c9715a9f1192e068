"""From rows that have been read and laid out to the result of EM."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from expfam_jax.core.arrangement import Arrangement, flatten
from expfam_jax.core.broadcasting import reshape_batch
from expfam_jax.core.centring import Params
from expfam_jax.core.mode import Mode
from expfam_jax.core.prior import Prior
from expfam_jax.core.progress import Progress
from expfam_jax.core.runs import Table
from expfam_jax.core.status import Status
from expfam_jax.latent import evaluation, history, information, kernels, search, stopping, survey
from expfam_jax.latent.kernels import Plan, Solution
from expfam_jax.latent.model import Model
from expfam_jax.latent.passes import StreamPasses
from expfam_jax.latent.records import Rows, Setting
from expfam_jax.latent.result import EMResult
from expfam_jax.numerics.draws import key_data

DEFAULT_MAX_ITER = 10_000


class Problem(NamedTuple):
    """Each leaf leads with axes that broadcast against the batch; in `rows`, less its groups."""

    plan: Plan
    batch: tuple[int, ...]
    arrangement: Arrangement
    rows: Rows
    model: Model
    init: Params | None
    prior: Prior | None  # with its statistic flattened
    allowed: Any  # the probabilities that are not held at 0


class Options(NamedTuple):
    seed: Any = 0
    tol: float | None = None
    max_iter: int = DEFAULT_MAX_ITER
    history: bool = False
    progress: bool = False


def judge_flatness(found: Solution, rate: Any, n: Any, status: Status, xp: Any) -> Solution:
    """EM also comes to rest where the likelihood is flat, at a saddle, and on a slope too gentle
    for the floats. n (1 − rate) is how many complete rows the least information is worth.
    """
    least, rounding = (1e-4, 1e-12) if rate.dtype.itemsize == 8 else (0.02, 2e-4)
    converged, gap = found.status == Status.CONVERGED, 1 - rate
    flat = converged & (abs(gap) * n <= least)
    blurred = converged & ~flat & (abs(gap) <= rounding)
    saddle = converged & ~flat & (gap < -rounding)
    silent = kernels.silence(found, ~(flat | blurred))
    ending = xp.select(
        [flat, blurred, saddle],
        [int(s) for s in (status, Status.IMPRECISE, Status.MAX_ITER)],
        found.status,
    )
    value = xp.where(blurred, np.nan, found.log_likelihood)
    return jax.tree.map(
        xp.asarray, silent._replace(status=ending.astype(np.int32), log_likelihood=value)
    )


def _table(mode: Mode, problem: Problem) -> Table:
    return problem.arrangement.table(
        mode, problem.rows, problem.batch, math.prod(problem.model.event)
    )


def search_of(
    mode: Mode, problem: Problem, options: Options, setting: Setting | None = None
) -> search.Search:
    """With the rows surveyed, unless one fit's `setting` is given. No derivative passes through."""
    plain = lax.stop_gradient if mode.traced else lambda tree: tree
    table = _table(mode, problem._replace(rows=plain(problem.rows)))
    model, init, prior, allowed, setting = plain(
        flatten(mode, (*problem[4:], setting), problem.batch)
    )
    if setting is None:
        kernel = evaluation.kernel(survey.survey, (problem.plan.omit,), model)
        setting = evaluation.padded(table).map(kernel, (model, prior, allowed))[0]
    return search.Search(
        problem.plan,
        table,
        model,
        setting,
        init,
        mode.xp.asarray(key_data(options.seed))[None],
        stopping.default_distance(mode.dtype) if options.tol is None else options.tol,
        options.max_iter,
        Progress(options.progress, "EM", "passes"),
    )


def publish(
    problem: Problem,
    task: search.Search,
    found: Solution,
    rows: Rows | StreamPasses,
    path: list[history.Glimpse] | None,
) -> EMResult:
    recorded = path and history.assemble(path, task.model, task.setting, task.init is None)
    found, setting, recorded = reshape_batch((found, task.setting, recorded), 1, problem.batch)
    static = problem.arrangement, problem.plan.omit, problem.plan.accelerate
    return EMResult(problem.model, found, setting, rows, recorded, *static)


def solve(
    mode: Mode, problem: Problem, options: Options, explain: Callable[[], str] | None = None
) -> EMResult:
    """Given `explain`, bad data in the first fit raises with its text."""
    task, path = search_of(mode, problem, options), []
    plan, model, setting = task.plan, task.model, task.setting
    if explain and not setting.valid[0]:
        raise ValueError(explain())
    if options.history:
        task = task._replace(watch=lambda runs: path.append(history.glimpse(runs)))
    try:
        found = search.run(task)
    finally:
        task.progress.close()
    if model.flat is not None:
        kernel = evaluation.kernel(information.information, (plan.omit, mode.on_host), model)
        given = model, setting, found.at, found.params
        rate = evaluation.padded(task.table).map(kernel, given)[0].rate
        found = judge_flatness(found, rate, setting.n, model.flat, mode.xp)
    if mode.traced:
        model, prior = flatten(mode, (problem.model, problem.prior), problem.batch)
        kernel = evaluation.kernel(kernels.attach, (plan,), model)
        found = _table(mode, problem).map(kernel, (model, prior, setting, found))[0]
    return publish(problem, task, found, problem.rows, path if options.history else None)
