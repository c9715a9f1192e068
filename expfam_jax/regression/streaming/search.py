"""Newton's method on a stream, from the sample's fit, with one pass for each trial point."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from expfam_jax.core import inversion, newton
from expfam_jax.core.status import Status
from expfam_jax.regression import barrier, scoring
from expfam_jax.regression.block import Block, Data, Given
from expfam_jax.regression.solution import Solution, row_lengths
from expfam_jax.regression.streaming.anchor import Anchor, drop_anchor
from expfam_jax.regression.streaming.census import Census
from expfam_jax.regression.streaming.passes import Job, OnHost, Passes
from expfam_jax.regression.streaming.survey import survey

_MAX_SURVEYS = 16


class _Sums(NamedTuple):
    value: Float[Any, ""]
    gradient: Float[Any, " d"]
    hessian: Float[Any, "d d"]
    information: Float[Any, "d d"] | None  # the expected one, where that differs
    cramped: Float[Any, ""]  # how many rows pull on a wall that is within the tolerance


def _expand(
    block: Block, data: Data, given: Given, origin: Array, basis: Array, near: Array, step: Array
) -> _Sums:
    fit = block.fit.without_spent_rows()
    rows: Any = fit.rows.replace(x=jnp.where(fit.rows.kept[:, None], fit.rows.x, 0))
    fit = fit._replace(
        rows=rows.replace(x=rows.x @ basis, offset=rows.offset + rows.predict(origin))
    )
    cramped = jnp.zeros((), int)
    if fit.model.walled:
        z, reach = fit.state(fit.rows, step), near * row_lengths(fit.rows.x)
        outside = jnp.isnan(fit.model.mean(z - reach) + fit.model.mean(z + reach))
        cramped = (barrier.pulls(fit) & outside).sum()
    information = None if fit.model.canonical else scoring.information(fit, step)
    return _Sums(*scoring.expand_one(fit, step, None), information, cramped)


@jax.jit
def _errors(frame: Array, information: Array, free: Array) -> tuple[Array, Array, Array]:
    root, _, inflation = scoring.factor(information[None], free[None])
    return frame @ root[0], row_lengths(frame @ root[0]), inflation[0]


class _Objective:
    """The loss per row, in the anchor's coordinates."""

    def __init__(self, passes: Passes, anchor: Anchor, n: float) -> None:
        self.passes, self.anchor, self.n, self.frame = passes, anchor, n, anchor.frame
        self.tolerance = float(inversion.tolerance(passes.given.tol, passes.mode.dtype.type(n)))
        l2 = np.zeros(len(anchor.basis)) if passes.given.l2 is None else passes.given.l2
        self.l2 = np.tile(l2, passes.predictors).astype(float)
        self.first: _Sums | None = None  # those at the start, which the survey's pass gives

    def job(self, u: Float[np.ndarray, " d"]) -> Job:
        anchor = self.anchor
        numbers = anchor.solution.point, anchor.basis, self.tolerance, anchor.turn @ u
        return Job(_expand, (), self.passes.mode.floats(numbers))

    def point(self, u: Float[np.ndarray, " d"]) -> Float[np.ndarray, " d"]:
        return self.anchor.solution.point + self.frame @ u

    def __call__(self, u: Float[np.ndarray, "d 1"]) -> tuple[newton.Expansion, _Sums]:
        """Also the sums in these coordinates, with the ridge."""
        sums, self.first = self.first or self.passes.total(self.job(u[:, 0])), None
        anchor, point, free = self.anchor, self.point(u[:, 0]), self.anchor.solution.free
        scale, ridge = 1 / (self.n * anchor.unit), self.l2 * float(self.passes.given.dispersion)
        with np.errstate(all="ignore"):
            value = scale * (sums.value + ridge @ point**2 / 2)
            gradient = scale * (sums.gradient @ anchor.turn + (ridge * point) @ self.frame)
            hessian, information = (
                scale * (anchor.turn.T @ a @ anchor.turn + self.frame.T * ridge @ self.frame)
                for a in (
                    sums.hessian,
                    sums.hessian if sums.information is None else sums.information,
                )
            )
            if sums.information is not None and not _is_definite(hessian[free][:, free]):
                hessian = information
            # The iteration expects the rounding of float64, and the kernels may have more.
            coarse = np.finfo(self.passes.mode.dtype).eps / np.finfo(float).eps
            size = coarse * (1 + abs(value) + self.n * anchor.rounding**2)
            rounding = coarse * (1 + anchor.rounding) * np.sqrt(np.abs(np.diag(hessian)))
        at: Any = (
            np.asarray(a, float)[..., None] for a in (value, gradient, hessian, size, rounding)
        )
        return newton.Expansion(*at), sums._replace(information=information)


def _is_definite(matrix: Float[np.ndarray, "d d"]) -> bool:
    return bool(np.isfinite(matrix).all() and (np.linalg.eigvalsh(matrix) > 0).all())


def _without_numbers(solution: Solution, status: Any, n: float) -> Solution:
    """Those of the sample must not pass for the stream's."""
    blank = jax.tree.map(lambda a: a * np.nan if a.dtype.kind == "f" else a, solution)
    return blank._replace(status=np.int32(status), n=solution.n.dtype.type(n))


def _climb(objective: _Objective) -> Solution:
    passes, n, s = objective.passes, objective.n, objective.anchor.solution
    given, eps, estimated = passes.given, np.finfo(passes.mode.dtype).eps, passes.plan.estimated
    found, sums = newton.minimize_from_host(
        objective,
        np.zeros((len(s.point), 1)),
        free=s.free[:, None],
        tolerance=objective.tolerance,
        max_iter=int(given.max_iter),
        polish=0 if estimated else scoring.POLISH / 2,
    )
    if found.decrement == np.inf:
        return _without_numbers(s, Status.MAX_ITER, n)
    point, rows = objective.point(np.asarray(found.point)[:, 0]), n * objective.anchor.unit
    with jax.enable_x64(True):
        frame = objective.frame * np.sqrt(float(given.dispersion) / rows)
        root, stderr, inflation = jax.device_get(_errors(frame, sums.information, s.free))
    error = max((found.decrement + found.noise).item() * np.sqrt(rows), s.error)
    rough = not eps * inflation <= given.tol
    rough |= not estimated and error > 2 * given.tol * np.sqrt(given.dispersion)
    if sums.cramped or not found.converged and (found.undecided or found.stalled or found.runaway):
        status = Status.MAX_ITER
    elif rough or not found.converged:
        return _without_numbers(s, Status.IMPRECISE, n)
    else:
        status = Status(int(s.status))
    changed = s._replace(
        status=status,
        n_iter=found.n_iter[0],
        coef=np.where(np.isfinite(s.coef), point, s.coef),
        stderr=np.where(np.isnan(s.stderr), np.nan, stderr),
        point=point,
        root=np.where(s.free, root, s.root),
        n=n,
        df=s.kept.sum() - objective.l2 @ stderr**2,
        penalty=objective.l2 @ point**2 / 2,
        error=error,
    )
    return s._make(np.asarray(a, like.dtype) for a, like in zip(changed, s, strict=True))


def search(passes: Passes, census: Census) -> tuple[OnHost, Anchor, Passes]:
    """The solution, the sample's that it rests on, and passes that know the rows at infinity."""
    sample: Any = census.sample
    for _ in range(_MAX_SURVEYS):
        anchor = drop_anchor(passes, sample)
        if not anchor.is_sound:
            break
        limited = dataclasses.replace(passes, span=anchor.span)
        objective = _Objective(limited, anchor, census.n)
        start = objective.job(np.zeros(len(anchor.turn)))
        objective.first, sample = survey(limited, anchor, sample, start)
        if objective.first is not None:
            return _climb(objective), anchor, limited
        if sample is None:
            break
    imprecise = anchor.solution.status == Status.IMPRECISE
    status = Status.IMPRECISE if imprecise else Status.MAX_ITER
    return _without_numbers(anchor.solution, status, census.n), anchor._replace(limit=None), passes
