"""Derivatives of a block of regressions in their data, by the implicit function theorem."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from expfam_jax.core.gradients import differentiable
from expfam_jax.core.status import Status
from expfam_jax.numerics import backend, triangular
from expfam_jax.numerics.refine import as_root
from expfam_jax.numerics.slopes import with_curvature, with_slope
from expfam_jax.regression import scoring, size
from expfam_jax.regression.block import Data, Fit, Given, Plan, prepare
from expfam_jax.regression.rotation import coordinates, rotate
from expfam_jax.regression.scoring import Free, Points, Run
from expfam_jax.regression.solution import Solution, measure, publish


def _as_minimum(plan: Plan, fit: Fit, free: Free, point: Points) -> Points:
    def score(at: Points) -> Points:
        return scoring.expand(free if plan.firth else None, fit, at)[1] * free

    def divide(linear: Callable[[Points], Points], pull: Points) -> Points:
        units = jnp.eye(point.shape[1], dtype=point.dtype)
        hessian = lax.map(lambda unit: linear(jnp.broadcast_to(unit, point.shape)).T, units)
        root = triangular.reduce(hessian, free.T).root
        return (root * (root * pull.T[:, None]).sum(0)).sum(1).T

    return lax.custom_root(score, point, lambda _, at: at, divide)


def _unchanged(data: Data, present: Any, given: Given, solution: Solution) -> Solution:
    return solution


def _again(plan: Plan, data: Data, present: Any, given: Given, solution: Solution) -> Solution:
    solution, block = lax.stop_gradient(solution), prepare(plan, data, present, given)
    fit, basis, _ = rotate("own", block.fit, given)
    free, p = coordinates(block, basis), data.x.shape[-1]
    assert basis.matrix is not None
    point = backend.map_lapack(
        lambda pair: jax.scipy.linalg.solve_triangular(pair[0], pair[1].reshape(-1, p).T).T.ravel(),
        (basis.matrix + jnp.eye(p, dtype=bool) * ~basis.kept[:, None], solution.point),
    )
    run = Run.blank(point)._replace(hessian=None, error=0 * solution.error)  # type: ignore[arg-type]
    if method := plan.size:

        def profile(alpha: Array) -> Array:
            best = _as_minimum(plan, size.of_size(fit, alpha), free, point)
            return size.criterion(method, fit, free, best, alpha)

        alpha = as_root(lambda alpha: with_slope(profile, alpha)[1], 1 / solution.size)
        fit = size.of_size(fit, alpha)
        best = _as_minimum(plan, fit, free, point)
        held = with_curvature(lambda a: size.criterion(method, fit, free, best, a), alpha)[2]
        run = run._replace(size=1 / alpha, size_stderr=lax.rsqrt(held) / alpha / alpha)
    run = run._replace(point=_as_minimum(plan, fit, free, point))
    return publish(
        plan, fit, given, basis, run, measure(plan, fit, basis, run, free), solution.status
    )


def attach(plan: Plan, data: Data, present: Any, given: Given, solution: Solution) -> Solution:
    alive, smooth = solution.status == Status.CONVERGED, functools.partial(_again, plan)
    return differentiable(_unchanged, smooth, alive, (data, present, given, solution))
