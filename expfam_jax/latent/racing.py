"""The loop over a block of runs, shaped (fits, restarts): which are stepped, and in what groups."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from expfam_jax.core.blocks import each
from expfam_jax.core.gradients import select
from expfam_jax.core.sharding import pooled
from expfam_jax.core.status import Status
from expfam_jax.latent import driver
from expfam_jax.latent.acceleration import dot
from expfam_jax.latent.driver import RUNNING, Limits, Run
from expfam_jax.latent.records import Model, Rows, Setting
from expfam_jax.numerics import backend
from expfam_jax.numerics.loops import anywhere

_Active = Bool[Array, "fits restarts"]

_TRIAL = 12  # E-steps before a run can be set aside for being low
_LEVEL = 3e-3  # log-likelihoods so close may be of one maximum
_GROUP = 2**13  # runs × members × rows, which outweigh the fixed cost of a step


def _shadows(runs: Run, gain: Array) -> _Active:
    """The runs that have all but come to rest where the leader is, with members in any order."""
    first = runs.score.argmax(1)[:, None]
    value = jnp.take_along_axis(runs.value, first, 1)
    sizes = jnp.sqrt(runs.mass)  # whose standard error is at least a half
    leading = jnp.take_along_axis(sizes, first[..., None], 1)
    alike = jnp.abs(sizes[..., None] - leading[..., None, :]).min(-1).max(-1) < 0.1
    level = (jnp.abs(value - runs.value) < _LEVEL) & (gain < _LEVEL)
    return alike & level & (first != jnp.arange(runs.value.shape[1])) & (sizes.shape[-1] > 1)


def contending(runs: Run) -> _Active:
    """The unfinished runs that might yet win. One set aside comes back if the leader collapses."""
    if runs.status.shape[1] == 1:
        return runs.status == RUNNING
    scores, gain = runs.score, jnp.abs(dot(runs.here.gradient, runs.here.step))
    settled = (runs.status == Status.CONVERGED).any(-1, keepdims=True)
    hope = 300 * gain + jnp.where(settled & (runs.n_iter > 8 * _TRIAL), 0, 2)
    near = scores + hope >= scores.max(-1, keepdims=True)
    wanted = (runs.n_iter < _TRIAL) | near | jnp.isinf(runs.value)
    return (runs.status == RUNNING) & wanted & ~_shadows(runs, gain)


def _step(
    accelerate: bool, model: Model, setting: Setting, rows: Rows, limits: Limits, run: Run
) -> Run:
    expected = pooled(rows.across, model.expect(setting.at(run.trial, run.shifts), rows))
    return driver.step(accelerate, model, setting, limits, run, expected)


def advance(
    accelerate: bool, model: Model, setting: Setting, rows: Rows, limits: Limits, runs: Run
) -> tuple[Run, Bool[Array, " fits"]]:
    """Step the runs until none contends or the budget ends, and say which fits have more to do.

    Most restarts soon drop out. So a CPU steps only those that contend, a few at a time.
    """
    step, given = functools.partial(_step, accelerate), (model, setting, rows, limits)
    fits, restarts = runs.status.shape
    size = model.k * model.row_work * math.prod(rows.x.shape[1:])
    group = 1 if fits == 1 else min(max(_GROUP // size, 1), fits * restarts)

    def all_at_once(runs: Run, active: _Active) -> Run:
        def of_one_fit(runs: Run, *given: object) -> Run:
            return each(functools.partial(step, *given), runs)

        return select(active, each(of_one_fit, runs, *given), runs)

    def one_group(state: tuple[Run, _Active]) -> tuple[Run, _Active]:
        runs, waiting = state
        chosen = waiting.argmax()[None]
        if group > 1:  # a short group is filled up with its first run
            real, others = lax.top_k(waiting.ravel().astype(jnp.float32), group)
            chosen = jnp.where(real > 0, others, chosen)
        place = jnp.divmod(chosen, restarts)
        own = jax.tree.map(lambda a: a if len(a) == 1 else a[place[0]], given)
        stepped = each(step, *own, jax.tree.map(lambda a: a[place], runs))
        runs = jax.tree.map(lambda whole, part: whole.at[place].set(part), runs, stepped)
        return runs, waiting.at[place].set(False)

    def once(state: tuple[Array, Run, _Active]) -> tuple[Array, Run, _Active]:
        passes, runs, active = state
        if in_groups:
            runs = lax.while_loop(lambda state: state[1].any(), one_group, (runs, active))[0]
        else:
            runs = all_at_once(runs, active)
        return passes + 1, runs, contending(runs)

    # Groups begin with a pass that steps no run, so that `contending` is compiled only once.
    in_groups = restarts > 1 and backend.current().is_host
    active = jnp.zeros(runs.status.shape, bool) if in_groups else contending(runs)
    _, runs, active = lax.while_loop(
        lambda state: (state[0] < 0) | anywhere(state[2]) & (state[0] < limits.budget[0]),
        once,
        (jnp.int32(-in_groups), runs, active),
    )
    return runs, active.any(1)


def best(runs: Run, width: int) -> Run:
    """The `width` highest runs of each fit."""
    order = runs.score.argmax(1)[:, None] if width == 1 else jnp.argsort(-runs.score)[:, :width]
    return jax.tree.map(lambda a: jax.vmap(lambda runs, at: runs[at])(a, order), runs)
