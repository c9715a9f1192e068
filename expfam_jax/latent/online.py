"""Online EM (Cappé and Moulines, 2009): one pass, with an M-step on running totals at each chunk.

The totals and their weight are averaged alike, so a short chunk counts for less.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax.core.batching import next_power
from expfam_jax.core.status import Status
from expfam_jax.latent import driver, solving, streamed
from expfam_jax.latent.census import Census
from expfam_jax.latent.driver import RUNNING, Run
from expfam_jax.latent.history import Glimpse
from expfam_jax.latent.maximisation import maximise, off_the_edge
from expfam_jax.latent.passes import SHORTEST_BLOCK, Block, StreamPasses, call, pack
from expfam_jax.latent.records import Model, Setting, Totals
from expfam_jax.latent.result import EMResult
from expfam_jax.latent.solving import Options, Problem

Schedule = Callable[[int], Any]

_BURN_IN = 10  # rows for each member and dimension, before the first M-step

UNVERIFIED = (
    "The fit ended with MAX_ITER: online EM comes near the maximum, but was not shown to be at it. "
    "To reach it, pass these params as init= to em without step_size=."
)


def _maximised(model: Model, setting: Setting, run: Run, totals: Totals) -> Run:
    """The run at the M-step of these totals. If that fails it stays, and its status says why."""
    at = setting.at(run.trial, run.shifts)
    totals = driver.with_prior(model, setting, at, run.value, totals)[2]
    top = maximise(model, setting, at, off_the_edge(model, setting, totals))
    sound = top.status == Status.CONVERGED
    point = jnp.where(sound, setting.flat(top.members, top.logs), run.trial)
    return run._replace(
        status=jnp.where(sound, Status.MAX_ITER, top.status).astype(jnp.int32),
        here=run.here._replace(point=point),
        trial=point,
        value=jnp.zeros_like(run.value),  # unknown, but the run is alive
        mass=totals.mass,
        free=top.free.sum(dtype=jnp.int32),
    )


def _chunks(passes: StreamPasses, census: Census) -> Iterator[tuple[float, list[Block]]]:
    """Each chunk that has any weight, with that weight."""
    for rows in passes.parts():
        length = min(passes.length, max(SHORTEST_BLOCK, next_power(4, len(rows.x))))
        blocks = list(pack([rows], length, passes.mode.dtype, census.rows))
        if weight := census.add(blocks):
            yield weight, blocks


def _share(schedule: Schedule | float, step: int) -> float:
    if not 0 <= (share := float(schedule(step) if callable(schedule) else schedule)) <= 1:
        raise ValueError(f"step_size must lie between 0 and 1, but at step {step} it is {share}.")
    return share


def solve(
    passes: StreamPasses, problem: Problem, options: Options, schedule: Schedule | float
) -> EMResult:
    mode, model, census = passes.mode, passes.model, Census(passes, problem)
    chunks, early = _chunks(passes, census), []
    while census.holds_all and (chunk := next(chunks, None)):
        early.append(chunk)
    sample, setting = census.sample(), census.setting()
    task = solving.search_of(mode, sample, options._replace(progress=False), setting)
    runs, spent = streamed.winner(task, long=False)
    run = streamed.only(streamed.only(runs))
    if not np.isfinite(run.trial).all():
        raise ValueError(
            f"No start was found on the first {census.rows:,} rows, as when they are all equal. "
            "Give an init= inside the model's domain, or a prior=."
        )
    burn_in = min(_BURN_IN * model.k * (math.prod(model.event) + 1), census.n / 2)
    running, seen, points = None, 0.0, [run.trial]

    for step, (weight, blocks) in enumerate(itertools.chain(early, chunks)):
        [(value, totals)] = passes.expect(setting, [(run.trial, run.shifts)], blocks)
        if not np.isfinite(value):
            raise ValueError(
                f"The log-likelihood of the chunk at row {blocks[0].first} is not finite. Give an "
                "init= under which every row can occur, or take smaller steps."
            )
        share, seen, new = _share(schedule, step), seen + weight, (weight, totals)
        running = jax.tree.map(lambda a, b, s=share: a + s * (b - a), running or new, new)
        if seen >= burn_in:  # scaled to all the rows so far, against which a prior is weighed
            totals = jax.tree.map(lambda a, scale=seen / running[0]: a * scale, running[1])
            run = call(_maximised, (), model, setting, run, mode.floats(totals))
        if options.history:
            points.append(run.trial)

    setting = census.setting()._replace(frame=setting.frame)  # in which the run is
    task = task._replace(setting=jax.tree.map(lambda a: a[None], setting))
    runs = jax.tree.map(lambda a: a[None, None], run)
    if not passes.once and run.status == Status.MAX_ITER:  # one more pass scores the estimate
        runs = runs._replace(status=np.full_like(runs.status, RUNNING), value=runs.value - np.inf)
        runs = streamed.advance(passes, task._replace(max_iter=0), setting, runs)
    found = task.finish(runs, np.int32(spent + step + 1))
    zero = np.zeros((1, 1), mode.dtype)
    path = [
        Glimpse(point[None, None], run.shifts[None, None], zero * np.nan, zero + count, zero)
        for count, point in enumerate(points, 1)
    ]
    return streamed.publish(census, task, found, path if options.history else None)
