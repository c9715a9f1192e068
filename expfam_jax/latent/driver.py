"""The one EM driver: a safeguarded step for one run.

Lengths are in standard errors, so no test depends on units.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core.blocks import add
from expfam_jax.core.centring import Frame, frame_of
from expfam_jax.core.definition import ravel
from expfam_jax.core.gradients import select
from expfam_jax.core.sharding import pooled
from expfam_jax.core.status import Status
from expfam_jax.latent import members, stopping
from expfam_jax.latent.acceleration import Memory, Slope, dot, extrapolate
from expfam_jax.latent.maximisation import (
    Maximum,
    bounded,
    complete,
    edge_units,
    imagined,
    maximise,
    near_an_edge,
    off_the_edge,
)
from expfam_jax.latent.records import At, Model, Rows, Setting, Totals
from expfam_jax.numerics.loops import anywhere

RUNNING = -1  # in the place of a status

_Number = Float[Array, ""]

_NARROWER = np.log(5).item()  # than the typical member: a small one gets no credit for more


class Limits(NamedTuple):
    tol: Float[Any, ""]  # the distance to the maximum at which to stop; 0 never stops
    max_iter: Int[Any, ""]
    budget: Int[Any, ""]  # passes in this call


class Run(NamedTuple):
    status: Int[Array, ""]
    n_iter: Int[Array, ""]
    here: Slope  # the best point so far
    shifts: Float[Array, "k *event"]
    value: _Number  # its log-likelihood with the prior's; −inf before the first step
    log_likelihood: _Number
    discount: _Number  # for members that are empty, or small and spuriously narrow
    mass: Float[Array, " k"]  # the rows that each member has there
    free: Int[Array, ""]  # the members' parameters that are not redundant
    trial: Float[Array, " size"]
    length: _Number  # of its extrapolation; 0 for a plain EM step
    memory: Memory
    least: _Number  # of the residuals
    idle: Int[Array, ""]
    moves: Int[Array, ""]  # of the frames, in a row
    tolerated: _Number  # the size of cancelling terms that a move of the frames did not cure

    @classmethod
    def at(cls, point: Array, shifts: Array, valid: Array, accelerate: bool) -> "Run":
        zero, count, nothing = jnp.zeros((), point.dtype), jnp.int32(0), jnp.zeros_like(point)
        return cls(
            status=jnp.where(valid, RUNNING, Status.BAD_DATA).astype(jnp.int32),
            n_iter=count,
            here=Slope(point, nothing, nothing),
            shifts=shifts,
            value=zero - jnp.inf,
            log_likelihood=zero + jnp.nan,
            discount=zero,
            mass=jnp.zeros(len(shifts), point.dtype),
            free=count,
            trial=point,
            length=zero,
            memory=Memory.blank(point) if accelerate else Memory.blank(point, 1),
            least=zero + jnp.inf,
            idle=count,
            moves=count,
            tolerated=zero,
        )

    @property
    def score(self) -> Array:
        """By which restarts are ranked. A finished run wins a tie.

        One that rounding has moved can win, so that a lower maximum does not take its place.
        """
        alive = (self.status != Status.DEGENERATE) & (self.status != Status.BAD_DATA)
        slack = 1e-3 + 64 * jnp.finfo(self.value.dtype).eps * jnp.abs(self.value)
        score = self.value - self.discount + jnp.where(self.status == Status.CONVERGED, slack, 0)
        return jnp.where(alive & jnp.isfinite(score), score, -jnp.inf)


def expect(model: Model, setting: Setting, rows: Rows, at: At) -> tuple[_Number, _Number, Totals]:
    """The E-step: the log-likelihood without and with the prior, and the totals with it."""
    return with_prior(model, setting, at, *pooled(rows.across, model.expect(at, rows)))


def with_prior(
    model: Model, setting: Setting, at: At, value: _Number, totals: Totals
) -> tuple[_Number, _Number, Totals]:
    if setting.prior is None:
        return value, value, totals
    extra = imagined(model, setting, at.frames)
    return value, value + complete(model, at, extra), add(totals, extra)


def gradient(model: Model, setting: Setting, point: Array, shifts: Array, totals: Totals) -> Array:
    """That of Q at the point which gave the totals, and so that of the log-likelihood."""
    return jax.grad(lambda flat: complete(model, setting.at(flat, shifts), totals))(point)


def _discount(model: Model, top: Maximum, mass: Float[Array, " k"]) -> _Number:
    """The likelihood is unbounded, so a few close rows always make a high, spurious maximum.

    And of two runs that are as likely, one that uses all its members is the better.
    """
    unused = 0.01 * stopping.is_empty(mass).any().astype(mass.dtype)
    if model.k == 1 or (~bounded(model)).sum() < 2:
        return unused
    width = int(np.prod(model.event)) + 1
    peaks = jnp.where(mass > 0, top.peaks, 0)
    excess = (
        peaks - mass @ peaks / mass.sum() - _NARROWER * (mass > width + 0.5) * (width - 1) ** 0.5
    )
    return unused + jnp.where(mass < 5 * width, mass * jnp.maximum(excess, 0), 0).sum()


def _reframed(model: Model, at: At, top: Maximum) -> tuple[Array, Array]:
    """The same members with each frame's origin at the new mean, and those origins."""
    definition = model.family.definition

    def one(point: Array, mean: Array, old: Frame) -> tuple[Array, Array]:
        local = definition.centring.location(definition.closed_form(model.statistic.unravel(mean)))
        place = old.shift + old.scale * jnp.nan_to_num(local)
        new = Frame(frame_of(definition.centring, place, place, place).shift, old.scale)
        return ravel(definition.move(model.layout.unravel(point), new.within(old))), new.shift

    return jax.vmap(one)(at.members, top.means, at.frames)


def _accepts(run: Run, new: Slope, value: _Number, slack: _Number) -> Bool[Array, ""]:
    """Where rounding hides the change in the likelihood, the slopes at both ends still show it."""
    rises = dot(new.gradient + run.here.gradient, new.point - run.here.point) >= 0
    return (run.length == 0) | (value > run.value + slack) | (value >= run.value - slack) & rises


def step(
    accelerate: bool,
    model: Model,
    setting: Setting,
    limits: Limits,
    run: Run,
    expected: tuple[_Number, Totals],
) -> Run:
    """Given the rows' E-step at the trial point, keep that unless the likelihood fell, and choose
    the next.
    """
    at, info = setting.at(run.trial, run.shifts), jnp.finfo(run.trial.dtype)
    double, plain, first = info.bits == 64, run.length == 0, jnp.isinf(run.value)
    log_likelihood, value, totals = with_prior(model, setting, at, *expected)
    eased = off_the_edge(model, setting, totals)
    top, point = maximise(model, setting, at, eased), setting.flat(at.members, at.logs)
    slope, bare = (gradient(model, setting, point, run.shifts, t) for t in (eased, totals))
    new = Slope(point, slope, setting.flat(top.members, top.logs) - point)

    size = jnp.nan_to_num(top.sizes, nan=jnp.inf).max()
    slack = 16 * info.eps * (jnp.abs(value) + totals.mass @ (1 + top.sizes))
    sound = jnp.isfinite(value) & (top.status == Status.CONVERGED)
    accept = sound & _accepts(run, new, value, slack)
    here = select(accept, new, run.here)
    memory = select(sound & ~first, run.memory.after(run.here, new), run.memory)
    longer, shorter = jnp.maximum(memory.reach, 4 * run.length), jnp.maximum(run.length / 4, 1)
    memory = memory._replace(reach=jnp.where(accept, longer, shorter))

    residual = jnp.sqrt(jnp.abs(dot(here.gradient, here.step)))
    idle = jnp.where(accept & (residual < 0.9 * run.least), 0, run.idle + 1)
    least = jnp.minimum(run.least, residual)
    noise = info.eps * (1 + size) * jnp.sqrt(totals.mass.sum())
    wanted = jnp.where(limits.tol > 0, limits.tol, stopping.default_distance(info.dtype))
    turns = 2 * dot(here.gradient, run.here.step) <= residual**2
    arrived = stopping.has_arrived(residual, noise, len(point), memory.gap, idle, turns, wanted)
    ending = stopping.ending(model, setting, top, totals.mass, residual, wanted)
    edge, drifting, moving = stopping.unsettled(model, setting, here, bare, totals.mass)
    n_iter = jnp.minimum(run.n_iter + 1, limits.max_iter)
    closing = run.n_iter >= limits.max_iter  # this pass only scored the last M-step
    status = jnp.select(
        [plain & ~sound, accept & arrived & ~moving & (closing | (limits.tol > 0)), closing],
        [jnp.where(jnp.isfinite(value), top.status, Status.MAX_ITER), ending, Status.MAX_ITER],
        RUNNING,
    )

    extra, length = jnp.zeros_like(point), jnp.zeros_like(value)
    if accelerate:
        bold = accept & ~first & (n_iter < limits.max_iter)
        extra, length = extrapolate(memory, here)
        # The likelihood would not notice a member with no rows being thrown far off.
        light = (totals.mass < 1).repeat(model.layout.size) & (model.k > 1)
        extra = jnp.where(jnp.pad(light, (0, at.logs.size)), 0, extra)
        stride = 2 * edge_units(model, here.point + here.step)
        extra = jnp.where(edge, stride * drifting * jnp.sign(here.step), extra)
        extra = jnp.where(near_an_edge(model, setting), jnp.clip(extra, -stride, stride), extra)
        extra, length = jnp.where(bold, extra, 0), jnp.where(bold, jnp.maximum(length, 1e-3), 0)
    reached = run._replace(
        value=value,
        log_likelihood=log_likelihood,
        discount=_discount(model, top, totals.mass),
        mass=totals.mass,
        free=top.free.sum(dtype=jnp.int32),
    )
    has_failed = (status == Status.IMPRECISE) & ~sound  # perhaps on its way to a collapse
    before = run._replace(value=jnp.where(has_failed, -jnp.inf, run.value))
    following = select(accept, reached, before)._replace(
        status=status.astype(jnp.int32),
        n_iter=n_iter,
        here=here,
        trial=here.point + here.step + extra,
        length=length,
        memory=memory,
        least=least,
        idle=idle,
        moves=jnp.int32(0),
        tolerated=jnp.where(run.moves > 0, 4 * size, run.tolerated),
    )
    if not members.can_move(model):
        return following

    cancels = noise > (1e-8 if double else 0.02)
    blurred = (top.status != 0) | cancels & (size > jnp.maximum(run.tolerated, stopping.CANCELLING))
    move = blurred & (run.moves < 2) & jnp.isfinite(value) & (plain | accept)

    def moved() -> Run:
        points, shifts = _reframed(model, at, top)
        fresh = Run.at(setting.flat(points, at.logs), shifts, move, accelerate)
        return select(move, fresh._replace(n_iter=run.n_iter, moves=run.moves + 1), following)

    return lax.cond(anywhere(move), moved, lambda: following)
