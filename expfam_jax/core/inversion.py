"""Solving ∇A(η) = t for a block of fits, and deciding each one's status."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from expfam_jax.core import newton
from expfam_jax.core.centring import Frame, Params
from expfam_jax.core.definition import (
    Defined,
    Definition,
    Layout,
    all_finite,
    expand,
    inner,
    ravel,
    to_vectors,
)
from expfam_jax.core.gradients import gate, nan_unless, select
from expfam_jax.core.start import choose_start, declared_start, find_anchor
from expfam_jax.core.status import Status
from expfam_jax.numerics import linalg
from expfam_jax.numerics.linalg import Vector, entrywise

DEFAULT_MAX_ITER = 500
_LEAST_COUNT = 25  # smaller samples are held to this one's tolerance, so that probes stay short


class Problem(NamedTuple):
    """A block of fits. Every leaf leads with the axis of fits."""

    family: Defined
    target: PyTree  # the mean statistic, in the frame
    size: PyTree  # of the terms that were rounded to make the target
    frame: Frame
    low: Float[Array, "fits *event"]
    high: Float[Array, "fits *event"]
    mass: Float[Array, " fits"]  # the number of rows; not positive where the data are bad


class Solution(NamedTuple):
    status: Int[Array, " fits"]
    n_iter: Int[Array, " fits"]
    local: PyTree  # η in the frame; under NO_MLE, a point far along the way to the limit
    drift: PyTree  # under NO_MLE, one more stride along that way
    free: PyTree  # shaped like η: whether an entry is not redundant
    value: Float[Array, " fits"]  # A(η) − ⟨η, t⟩ in the frame
    params: Params
    eta: PyTree


def default_tol(dtype: np.dtype) -> float:
    """The most rounding error that a converged fit may hold, in standard errors."""
    return 1e-3 if dtype.itemsize == 8 else 0.05


def cost(definition: Definition, layout: Layout) -> int:
    """About how many numbers `solve` holds per fit, for the batching driver."""
    return 8 * layout.size if definition.closed_form else 4 * layout.size**2 + 8


def each(function: Callable[..., Any], family: Defined, *per_fit: PyTree) -> Any:
    """`function(definition, ...)` for each fit of a block."""
    return jax.vmap(lambda family, *rest: function(family.definition, *rest))(family, *per_fit)


def _objective(definition: Definition, eta: PyTree, target: PyTree) -> Float[Array, ""]:
    return definition.A(eta) - inner(eta, target)


def publish(definition: Definition, frame: Frame, params: Params, eta: PyTree) -> tuple[Any, Any]:
    """The named and natural parameters of the data as given, from those in the frame."""
    params = definition.carry(params, frame)
    return params, definition.natural(params) if definition.centring else definition.symmetrise(eta)


def closed_fit(definition: Definition, target: PyTree) -> tuple[Params, PyTree]:
    """The named and natural parameters in the frame, by the closed form."""
    assert definition.closed_form is not None
    params = OrderedDict(definition.closed_form(target))
    return params, definition.natural(params)


def _by_closed_form(
    definition: Definition, target: PyTree, size: PyTree, frame: Frame, tolerance: Float[Array, ""]
) -> Solution:
    layout, t = Layout.of(target), ravel(target)
    params, eta = closed_fit(definition, target)
    value = _objective(definition, eta, target)

    def squared_noise(signs: Array) -> Array:
        # The closed form's Jacobian is the inverse of the information.
        rounding = layout.unravel(jnp.finfo(t.dtype).eps * signs * ravel(size))
        _, moved = jax.jvp(lambda t: closed_fit(definition, t)[1], (target,), (rounding,))
        return jnp.abs(inner(rounding, moved))

    index = jnp.arange(layout.size)
    # Mixed signs cancel in a length such as |t|, so one pattern has none.
    signs = (1 - 2 * jnp.stack([index % 2, index // 2 % 2, 0 * index])).astype(t.dtype)
    resolved = jnp.isfinite(value) & (jax.vmap(squared_noise)(signs).max() <= tolerance**2)
    status = jnp.where(resolved, Status.CONVERGED, Status.IMPRECISE)
    still = jax.tree.map(jnp.zeros_like, eta)
    published = publish(definition, frame, params, eta)
    free = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, bool), eta)
    return Solution(status, jnp.int32(0), eta, still, free, value, *published)


def _runaway_limit(run: newton.Outcome, unit: Vector, count: Array) -> tuple[Vector, Vector]:
    """Each entry's limit, and the stride of those that go to infinity.

    `unit` is each statistic's standard deviation at a plain point of the domain.
    """

    def running(point: Array, step: Array, curvature: Array, unit: Array) -> Array:
        felt = jnp.abs(step) * jnp.maximum(unit, jnp.sqrt(curvature)) > 1e-3
        return jnp.where(felt & (jnp.abs(step) > 1e-4 * jnp.abs(point)), step, 0)

    def limit(point: Array, stride: Array, variance: Array, unit: Array) -> Array:
        settled = run.bounded & (variance * unit**2 < 10 * count)
        # An unbounded run ends in rounding, where the last step may point anywhere.
        heading = jnp.where(run.bounded, stride, point)
        return jnp.where(stride != 0, heading * jnp.inf, jnp.where(settled, point, jnp.nan))

    stride = entrywise(running, run.point, run.step, run.curvature, unit)
    return entrywise(limit, run.point, stride, run.variance, unit), stride


def _by_newton(problem: Problem, active: Array, tolerance: Array, max_iter: ArrayLike) -> Solution:
    family, definition = problem.family, problem.family.definition
    layout, t = Layout.of(problem.target, batch_ndim=1), to_vectors(problem.target)
    if definition.minimal and definition.start:
        start, trusted = each(declared_start, family, problem.target), True
        free, unit = entrywise(lambda a: jnp.ones(a.shape, bool), t), entrywise(jnp.ones_like, t)
    else:

        def search(definition: Definition, target: PyTree) -> tuple[PyTree, ...]:
            anchor = find_anchor(definition, layout, tolerance.dtype)
            start = choose_start(definition, anchor, target)
            # If the Hessian fails at such a start, rounding is to blame and not the start.
            trusted = anchor.found | (definition.start is not None)
            return start, trusted, layout.unravel(anchor.free), layout.unravel(anchor.scale)

        start, trusted, *described = each(search, family, problem.target)
        free, unit = map(to_vectors, described)
    size = to_vectors(problem.size)

    def objective(eta: Vector) -> newton.Expansion:
        value, gradient, hessian = expand(family, layout, eta)
        terms = jnp.abs(value) + linalg.dot(entrywise(jnp.abs, eta), size)
        gradient = entrywise(jnp.subtract, gradient, t)
        return newton.Expansion(value - linalg.dot(eta, t), gradient, hessian, terms)

    run = newton.minimize(
        objective,
        to_vectors(start),
        gradient_size=size,
        free=free,
        active=active,
        tolerance=tolerance,
        max_iter=max_iter,
    )
    status = jnp.where(run.undecided, Status.MAX_ITER, Status.IMPRECISE)
    status = jnp.where(run.converged, Status.CONVERGED, status)
    local = eta = layout.from_vectors(run.point)
    value, n_iter, drift = run.value, run.n_iter, jax.tree.map(jnp.zeros_like, local)
    if definition.boundary is None:
        # A runaway looks the same as data that are all but constant, unless it got so near its
        # bound that a single other row would have shown. Otherwise only the data's range can tell.
        constant = jax.vmap(jnp.any)(problem.low == problem.high)
        no_mle = run.runaway & (constant | run.bounded & (problem.mass * run.decrement**2 < 0.1))
        limits = map(layout.from_vectors, _runaway_limit(run, unit, problem.mass))
        eta, drift = select(no_mle, tuple(limits), (eta, drift))
        value = jnp.where(no_mle & ~run.bounded, -jnp.inf, value)
        started = jnp.isfinite(run.decrement) | trusted & jnp.isfinite(run.value)
        status = jnp.where(no_mle, Status.NO_MLE, jnp.where(started, status, Status.MAX_ITER))
        (value, eta), n_iter = nan_unless(started, (value, eta)), n_iter * started
    published = each(publish, family, problem.frame, each(Definition.params, family, eta), eta)
    return Solution(status, n_iter, local, drift, layout.from_vectors(free), value, *published)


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
    value = _objective(definition, near, target)
    drift = jax.tree.map(jnp.subtract, approach(3), near)
    return found._replace(
        local=near, drift=drift, value=jnp.where(jnp.abs(value) < eps, 0, value), eta=eta
    )


def solve(problem: Problem, tol: Float[ArrayLike, ""], max_iter: Int[ArrayLike, ""]) -> Solution:
    """Solve a block. No gradient flows through the answer until it is `attach`ed."""
    problem = lax.stop_gradient(problem)
    family, target, size, frame, low, high, count = problem
    definition, usable = family.definition, count > 0
    tolerance = lax.rsqrt(jnp.maximum(count, _LEAST_COUNT)) * tol
    on_edge = jnp.zeros_like(usable)
    if definition.boundary:
        on_edge = each(lambda d, *data: d.boundary.reached(*data), family, target, low, high)
    if definition.closed_form:
        found = each(_by_closed_form, family, target, size, frame, tolerance)
    else:
        found = _by_newton(problem, usable & ~on_edge, tolerance, max_iter)
    overflowed = (found.status == Status.CONVERGED) & ~jax.vmap(all_finite)(found.eta)
    found = found._replace(status=jnp.where(overflowed, Status.IMPRECISE, found.status))
    if definition.boundary:
        found = select(on_edge, each(_at_boundary, family, problem, found), found)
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

    def differentiable(
        definition: Definition, target: PyTree, frame: Frame, s: Solution
    ) -> Solution:
        if definition.closed_form:
            params, eta = closed_fit(definition, target)
        else:
            layout, free = Layout.of(target), ravel(s.free)

            def score(flat: Array) -> Array:
                gradient = ravel(jax.grad(definition.A)(layout.unravel(flat))) - ravel(target)
                return jnp.where(free, gradient, flat - ravel(s.local))

            def divide(linear: Callable[[Array], Array], y: Array) -> Array:
                matrix = jax.jacfwd(linear)(jnp.zeros_like(y))
                return linalg.inverse(matrix[..., None], free[:, None])[..., 0] @ y

            eta = layout.unravel(lax.custom_root(score, ravel(s.local), lambda _, at: at, divide))
            params = definition.params(eta)
        params, published = publish(definition, frame, params, eta)
        value = _objective(definition, eta, target)
        return s._replace(local=eta, value=value, params=params, eta=published)

    attached = each(differentiable, problem.family, problem.target, problem.frame, solution)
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
