"""Solving ∇A(η) = t for a block of fits, and deciding each one's status."""

import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from expfam_jax.core import search
from expfam_jax.core.centring import SCALINGS, Frame, Params
from expfam_jax.core.curves import objective
from expfam_jax.core.definition import (
    Defined,
    Definition,
    Framed,
    Layout,
    all_finite,
    each_fit,
    inner,
    ravel,
)
from expfam_jax.core.factors import Columns
from expfam_jax.core.gradients import gate, nan_unless, select
from expfam_jax.core.newton import MARGIN
from expfam_jax.core.problem import Problem, Solution, publish
from expfam_jax.core.status import Status
from expfam_jax.numerics import linalg
from expfam_jax.numerics.slopes import with_slope

DEFAULT_MAX_ITER = 500
_AIM = 1e-5  # standard errors: how near a search in float64 goes, whatever rounding it accepts
_LEAST_COUNT = 25  # smaller samples are held to this one's tolerance, so that probes stay short


def default_tol(dtype: np.dtype) -> float:
    """The most rounding, in standard errors, for an inner fit or under a loose bound on it."""
    return 1e-3 if dtype.itemsize == 8 else 0.05


def promised_tol(dtype: np.dtype) -> float:
    """The same for `fit`, whose bound on the rounding is nearly attained."""
    return _AIM if dtype.itemsize == 8 else default_tol(dtype)


def settings(dtype: np.dtype, tol: float | None, max_iter: int) -> tuple[Any, Any]:
    """A user's `tol` and `max_iter`, checked and ready for a kernel."""
    tol = default_tol(dtype) if tol is None else float(tol)
    if not 0 < tol <= 1 or operator.index(max_iter) < 1:
        raise ValueError(
            f"tol must be in (0, 1] and max_iter at least 1, not {tol} and {max_iter}."
        )
    return dtype.type(tol), np.int32(max_iter)


def tolerance(tol: ArrayLike, count: Float[Array, " fits"]) -> Float[Array, " fits"]:
    """`tol` standard errors, as a Newton decrement."""
    return lax.rsqrt(jnp.maximum(count, _LEAST_COUNT)) * tol


def polish(tol: ArrayLike) -> Array:
    """The share of that tolerance to which a search goes on."""
    return jnp.minimum(_AIM / tol, 1)


def expansion_work(definition: Definition, layout: Layout) -> int:
    """About how many numbers a Hessian holds, if A is a long sum."""
    return definition.work_at(layout.size) * max(1, layout.size // 2)


def cost(definition: Definition, layout: Layout) -> int:
    """About how many numbers `solve` holds per fit, for the batching driver."""
    if (factors := definition.factors) is None:
        dense = 4 * layout.size**2 + 8 + expansion_work(definition, layout)
        return 8 * layout.size if definition.closed_form else dense
    if isinstance(factors, tuple):
        parts = layout.structure.unflatten(map(np.empty, layout.shapes))
        return max(cost(f.definition, Layout.of(p)) for f, p in zip(factors, parts, strict=True))
    one = layout._replace(shapes=tuple(shape[1:] for shape in layout.shapes))
    return layout.shapes[0][0] * cost(factors.definition, one)


def closed_fit(definition: Definition, target: PyTree) -> tuple[Params, PyTree]:
    """The named and natural parameters in the frame, by the closed form."""
    assert definition.closed_form is not None
    params = OrderedDict(definition.closed_form(target))
    return params, definition.natural(params)


def _by_closed_form(
    definition: Definition, target: PyTree, size: PyTree, frame: Frame, tolerance: Float[Array, ""]
) -> Solution:
    layout, t = Layout.of(target), ravel(target)
    (params, eta), push = jax.linearize(lambda t: closed_fit(definition, t), target)
    value = objective(definition, eta, target)

    def squared_noise(signs: Array) -> Array:
        # The closed form's Jacobian is the inverse of the information.
        rounding = layout.unravel(jnp.finfo(t.dtype).eps * signs * ravel(size))
        return jnp.abs(inner(rounding, push(rounding)[1]))

    # Mixed signs cancel in a length such as |t|, so one pattern has none.
    index = np.arange(layout.size)
    patterns = 1 - 2 * np.stack([0 * index, index % 2, index // 2 % 2])[: layout.size]
    resolved = jnp.isfinite(value)
    for signs in patterns:
        resolved &= squared_noise(jnp.asarray(signs, t.dtype)) <= (MARGIN * tolerance) ** 2
    status = jnp.where(resolved, Status.CONVERGED, Status.IMPRECISE)
    still = jax.tree.map(jnp.zeros_like, eta)
    published = publish(definition, frame, params, eta)
    free = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, bool), eta)
    return Solution(status, jnp.int32(0), eta, still, free, value, *published)


def _at_boundary(definition: Definition, problem: Problem, found: Solution) -> Solution:
    """The limits at a boundary that the family has declared."""
    assert definition.boundary is not None
    _, target, _, frame, low, high, _ = problem
    limit = definition.boundary.limit
    limits = limit(target, low, high) if limit else closed_fit(definition, target)[0]
    dtype = found.value.dtype
    eps = float(jnp.finfo(dtype).eps)
    local = OrderedDict((name, jnp.asarray(v, dtype)) for name, v in limits.items())
    params, eta = publish(definition, frame, local, definition.natural(local))
    found = found._replace(status=jnp.asarray(Status.NO_MLE), params=params)
    if definition.limits_are_spikes:
        eta = jax.tree.map(lambda leaf: jnp.where(jnp.isinf(leaf), leaf, jnp.nan), eta)
        local = jax.tree.map(lambda leaf: leaf * jnp.nan, eta)
        return found._replace(local=local, value=found.value.at[...].set(-jnp.inf), eta=eta)

    def approach(power: int) -> PyTree:
        inside = definition.natural(jax.tree.map(lambda p: jnp.where(p == 0, eps**power, p), local))
        far = -power * np.log(eps).item()
        return jax.tree.map(lambda a: jnp.nan_to_num(a, posinf=far, neginf=-far), inside)

    near = approach(2)
    value = objective(definition, near, target)
    drift = jax.tree.map(jnp.subtract, approach(3), near)
    return found._replace(
        local=near, drift=drift, value=jnp.where(jnp.abs(value) < eps, 0, value), eta=eta
    )


def _is_in_range(definition: Definition, found: Solution) -> Array:
    """Whether the floats hold the answer. In extreme units η may overflow, as scale^−50 does."""
    inside = all_finite(found.eta)
    if definition.centring is None or definition.curve:
        return inside
    logs = [jnp.log(found.params[name]) for name, kind in definition.ranges if kind == "positive"]
    return inside | all_finite((found.params, logs)) & bool(logs)


def _by_column(problem: Problem) -> tuple[Columns, list[Problem]]:
    family, target, size, frame, low, high, count = problem
    columns = Columns.of(family.definition.factors, target)
    fields = (
        columns.families(family.definition.factors),
        *map(columns.naturals, (target, size)),
        *map(columns.events, (frame, low, high)),
        columns.shared(count),
    )
    return columns, list(map(Problem, *fields))


def _joined(columns: Columns, parts: list[Solution]) -> Solution:
    status, n_iter, local, drift, free, value, params, eta = zip(*parts, strict=True)
    return Solution(
        columns.reduce(jnp.maximum, status),  # the graver status has the higher number
        columns.reduce(jnp.maximum, n_iter),
        columns.join_naturals(local),
        columns.join_naturals(drift),
        columns.join_naturals(free),
        columns.reduce(jnp.add, value),
        columns.join_named(params),
        columns.join_naturals(eta),
    )


def _with_rounded_rows(
    definition: Definition, target: PyTree, size: PyTree, frame: Frame
) -> PyTree:
    """Division by a frame's scale rounds each row, which log x feels however small it is."""
    if (centring := definition.full.centring) is None or centring.kind not in SCALINGS:
        return size
    one = jnp.ones_like(frame.scale)
    felt = with_slope(lambda scale: centring.statistic(target, 0 * one, scale), one)[1]
    return jax.tree.map(lambda s, f: jnp.maximum(s, jnp.abs(f) * (frame.scale != 1)), size, felt)


def _solve_whole(problem: Problem, tol: ArrayLike, max_iter: ArrayLike) -> Solution:
    size = each_fit(_with_rounded_rows, problem.family, problem.target, problem.size, problem.frame)
    problem = problem._replace(family=Framed(problem.family, problem.frame), size=size)
    family, target, size, frame, low, high, count = problem
    definition, usable = family.definition, count > 0
    allowed = tolerance(tol, count)
    on_edge = jnp.zeros_like(usable)
    if definition.boundary:
        on_edge = each_fit(lambda d, *data: d.boundary.reached(*data), family, target, low, high)
    if definition.closed_form:
        found = each_fit(_by_closed_form, family, target, size, frame, allowed)
    else:
        found = (search.on_curve if definition.curve else search.in_full)(
            problem, usable & ~on_edge, allowed, polish(tol), max_iter
        )
    overflowed = (found.status == Status.CONVERGED) & ~each_fit(_is_in_range, family, found)
    found = found._replace(status=jnp.where(overflowed, Status.IMPRECISE, found.status))
    if definition.boundary:
        found = select(on_edge, each_fit(_at_boundary, family, problem, found), found)
    return found


def solve(problem: Problem, tol: Float[ArrayLike, ""], max_iter: Int[ArrayLike, ""]) -> Solution:
    """Solve a block. No gradient flows through the answer until it is `attach`ed."""
    problem, usable = lax.stop_gradient(problem), problem.mass > 0
    if problem.family.definition.factors is None:
        found = _solve_whole(problem, tol, max_iter)
    else:
        columns, parts = _by_column(problem)
        found = _joined(columns, [solve(part, tol, max_iter) for part in parts])
    status = jnp.where(usable, found.status, Status.BAD_DATA).astype(jnp.int32)
    speaks = usable & (status != Status.IMPRECISE)
    local, value, params, eta = nan_unless(
        speaks, (found.local, found.value, found.params, found.eta)
    )
    return lax.stop_gradient(
        found._replace(status=status, local=local, value=value, params=params, eta=eta)
    )


def attach(problem: Problem, solution: Solution) -> Solution:
    """Give the converged fits their derivatives, by the implicit function theorem."""
    if problem.family.definition.factors is not None:
        columns, parts = _by_column(problem)
        status, n_iter, *naturals, value, params, eta = solution
        fields = (
            *map(columns.shared, (status, n_iter)),
            *map(columns.naturals, naturals),
            columns.shared(value),
            columns.named(params),
            columns.naturals(eta),
        )
        attached = _joined(columns, list(map(attach, parts, map(Solution, *fields))))
        return select(status == Status.CONVERGED, attached, solution)

    def differentiable(
        definition: Definition, target: PyTree, frame: Frame, s: Solution
    ) -> Solution:
        if definition.closed_form:
            params, eta = closed_fit(definition, target)
        else:
            layout, free = Layout.of(s.local), ravel(s.free)

            def score(flat: Array) -> Array:
                gradient = ravel(jax.grad(objective, 1)(definition, layout.unravel(flat), target))
                return jnp.where(free, gradient, flat - ravel(s.local))

            def divide(linear: Callable[[Array], Array], y: Array) -> Array:
                matrix = jax.jacfwd(linear)(jnp.zeros_like(y))
                return linalg.inverse(matrix[..., None], free[:, None])[..., 0] @ y

            eta = layout.unravel(lax.custom_root(score, ravel(s.local), lambda _, at: at, divide))
            params = definition.params(eta)
        params, published = publish(definition, frame, params, eta)
        value = objective(definition, eta, target)
        return s._replace(local=eta, value=value, params=params, eta=published)

    family = Framed(problem.family, problem.frame)
    attached = each_fit(differentiable, family, problem.target, problem.frame, solution)
    return select(solution.status == Status.CONVERGED, attached, solution)


def from_mean(traced: bool, family: Defined, mean: PyTree) -> tuple[PyTree, Array, Array]:
    """η, the status and the trials for a block of mean parameters, with no data behind them."""
    usable = jax.vmap(all_finite)(mean)
    zeros = jnp.zeros(usable.shape, jax.tree.leaves(mean)[0].dtype)
    problem = Problem(
        family,
        mean,
        jax.tree.map(jnp.abs, mean),
        Frame(zeros, zeros + 1),
        zeros + jnp.inf,
        zeros - jnp.inf,
        zeros + usable,
    )
    solution = solve(problem, default_tol(zeros.dtype), DEFAULT_MAX_ITER)
    if traced:
        solution = attach(gate(solution.status == Status.CONVERGED, problem), solution)
    answered = solution.status != Status.MAX_ITER
    return nan_unless(answered, solution.eta), solution.status, solution.n_iter
