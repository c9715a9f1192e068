"""Fits that have no closed form: running Newton's method, and reading how it ended."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from expfam_jax.core import curves, newton, walls
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Definition, Framed, Layout, each_fit, expand, to_vectors
from expfam_jax.core.gradients import nan_unless, select
from expfam_jax.core.problem import Problem, Solution, publish
from expfam_jax.core.start import FixedStart, choose_start, declared_start, find_anchor
from expfam_jax.core.status import Status
from expfam_jax.numerics import linalg
from expfam_jax.numerics.linalg import Vector, entrywise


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

    stride = entrywise(running, run.point, run.step, linalg.diagonal(run.hessian), unit)
    return entrywise(limit, run.point, stride, run.variance, unit), stride


def _without_free_signs(
    value: Callable[[Vector], Array], run: newton.Outcome, free: Vector, limit: Vector
) -> Vector:
    """NaN for an infinite limit, unless every way to the supremum is shown to have its sign.

    Those ways are the d with ⟨a, d⟩ ≥ 0 for each outcome that dies out, where a = t − T. For the
    column u of the inverse Hessian, the entry of d is Σ p ⟨a, u⟩ ⟨a, d⟩. So its sign is fixed if
    u is itself such a way, which a long stride along it shows.
    """
    listed, point, limits = isinstance(limit, list), linalg.stack(run.point), linalg.stack(limit)
    inverted = linalg.stack(linalg.inverse(run.hessian, free))
    length = run.decrement * (3000 if point.dtype.itemsize == 8 else 400)

    def rises(k: Array) -> Array:
        far = point + inverted[k] * (jnp.sign(limits[k]) * length * lax.rsqrt(inverted[k, k]))
        return value(list(far) if listed else far) > run.value + 0.05

    unsure = lax.map(rises, jnp.arange(len(point))) & jnp.isinf(limits) & run.bounded
    limits = jnp.where(unsure, jnp.nan, limits)
    return list(limits) if listed else limits


def status_of(run: newton.Outcome) -> Array:
    status = jnp.where(run.undecided, Status.MAX_ITER, Status.IMPRECISE)
    return jnp.where(run.converged, Status.CONVERGED, status)


def _begin(problem: Problem, layout: Layout) -> tuple[Vector, Any, Vector, Vector]:
    """The start, whether it is known to be in the domain, and the free entries and their units."""
    family, definition = problem.family, problem.family.definition
    if definition.minimal and definition.start:
        start = to_vectors(each_fit(declared_start, family, problem.target))
        free = entrywise(lambda entry: jnp.ones(entry.shape, bool), start)
        return start, True, free, entrywise(jnp.ones_like, start)

    def search(
        definition: Definition, target: PyTree, frame: Frame, *ends: Array
    ) -> tuple[PyTree, ...]:
        anchor = find_anchor(definition, layout, problem.mass.dtype)
        start = choose_start(definition, anchor, target, *map(frame.local, ends))
        # If the Hessian fails at such a start, rounding is to blame and not the start.
        trusted = anchor.found | (definition.start is not None)
        return trusted, start, layout.unravel(anchor.free), layout.unravel(anchor.scale)

    trusted, *vectors = each_fit(
        search, family, problem.target, problem.frame, problem.low, problem.high
    )
    start, free, unit = map(to_vectors, vectors)
    return start, trusted, free, unit


def _finish(problem: Problem, found: Solution, tolerance: Array) -> Solution:
    """Publish the answer, unless an A that is itself computed was too rough for it."""
    family, status = problem.family, found.status
    if family.definition.summed:
        # Rounding in h is the same at every η, so no probe sees it. Where there is mass, log h
        # is about as large as the value. Over a few dozen nodes the rounding partly cancels.
        error = jnp.finfo(tolerance.dtype).eps * jnp.abs(found.value)
        rough = (error > 4 * tolerance) & (status != Status.NO_MLE)
        status = jnp.where(rough, Status.IMPRECISE, status)
    params, eta = each_fit(
        publish, family, problem.frame, each_fit(Definition.params, family, found.eta), found.eta
    )
    return found._replace(status=status, params=params, eta=eta)


def in_full(
    problem: Problem, active: Array, tolerance: Array, polish: Array, max_iter: ArrayLike
) -> Solution:
    family, definition = problem.family, problem.family.definition
    layout, t = Layout.of(problem.target, batch_ndim=1), to_vectors(problem.target)
    (start, trusted, free, unit), size = _begin(problem, layout), to_vectors(problem.size)

    def objective(eta: Vector) -> newton.Expansion:
        value, gradient, hessian = expand(family, layout, eta)
        terms = jnp.abs(value) + linalg.dot(entrywise(jnp.abs, eta), size)
        gradient = entrywise(jnp.subtract, gradient, t)
        return newton.Expansion(value - linalg.dot(eta, t), gradient, hessian, terms)

    def partition(eta: Vector) -> Array:
        return each_fit(Definition.A, family, layout.from_vectors(eta))

    minimize = functools.partial(
        newton.minimize,
        objective,
        gradient_size=size,
        tolerance=tolerance,
        polish=polish,
        max_iter=max_iter,
    )
    if definition.steep and (definition.minimal or definition.summed):
        run, on_wall = minimize(start, free=free, active=active), jnp.zeros_like(active)
        point = run.point
    else:
        run, on_wall = walls.minimize(minimize, partition, start, free, active, tolerance)
        limit = entrywise(
            lambda p, s, held: jnp.where(held, 0, p + s), run.point, run.step, run.blocked
        )
        point = entrywise(lambda a, b: jnp.where(on_wall, a, b), limit, run.point)
    if definition.summed:  # it may crawl along a narrow valley, with no fault of rounding
        run = run._replace(undecided=run.undecided | run.stalled)
    status = jnp.where(on_wall, Status.NO_MLE, status_of(run))
    local, eta = layout.from_vectors(run.point), layout.from_vectors(point)
    value, n_iter, drift = run.value, run.n_iter, jax.tree.map(jnp.zeros_like, local)
    if definition.boundary is None or not definition.steep:
        # A runaway looks the same as data that are all but constant, unless it got so near its
        # bound that a single other row would have shown. Otherwise only the data's range can tell.
        constant = jax.vmap(jnp.any)(problem.low == problem.high)
        left = problem.mass * run.decrement**2
        is_discrete = bool(definition.support and definition.support.discrete)
        if is_discrete:  # no probability exceeds 1
            run = run._replace(bounded=run.bounded | constant & (left < 1e-3))
        no_mle = run.runaway & (constant | run.bounded & (left < 0.1))
        limit, stride = _runaway_limit(run, unit, problem.mass)
        if layout.size > 1 and definition.steep and (is_discrete or definition.support is None):
            limit = lax.cond(
                (no_mle & run.bounded).any(),
                lambda: _without_free_signs(
                    lambda eta: partition(eta) - linalg.dot(eta, t), run, free, limit
                ),
                lambda: limit,
            )
        limits = map(layout.from_vectors, (limit, stride))
        eta, drift = select(no_mle, tuple(limits), (eta, drift))
        value = jnp.where(no_mle & ~run.bounded, jnp.nan if is_discrete else -jnp.inf, value)
        # A sum is NaN where its rounding is hopeless, and a start's formula is not to blame.
        by_formula = definition.summed and not isinstance(definition.start, FixedStart | None)
        started = jnp.isfinite(run.decrement) | trusted & (jnp.isfinite(run.value) | by_formula)
        status = jnp.where(no_mle, Status.NO_MLE, jnp.where(started, status, Status.MAX_ITER))
        (value, eta), n_iter = nan_unless(started, (value, eta)), n_iter * started
    found = Solution(status, n_iter, local, drift, layout.from_vectors(free), value, {}, eta)
    return _finish(problem, found, tolerance)


def on_curve(
    problem: Problem, active: Array, tolerance: Array, polish: Array, max_iter: ArrayLike
) -> Solution:
    """The maximum that is reached by climbing from the curve's `init`."""
    family, target, size, _, low, high, count = problem
    curve = family.definition.curve
    assert curve is not None
    assert isinstance(family, Framed)
    start = linalg.join([jnp.asarray(curve.init, count.dtype)[:, None] + jnp.zeros_like(count)])
    free = entrywise(lambda entry: jnp.ones(entry.shape, bool), start)
    run = newton.minimize(
        functools.partial(curves.expansion, family, curve.layout, target, size),
        start,
        gradient_size=None,
        free=free,
        active=active,
        tolerance=tolerance,
        max_iter=max_iter,
        convex=False,
        polish=polish,
    )
    started, settled = jnp.isfinite(run.decrement), count * run.decrement**2 < 1e-6
    no_mle = run.runaway & run.bounded & settled
    if curve.full.boundary:
        # Where the full family has an estimate, the likelihood is bounded on the curve too.
        on_edge = each_fit(
            lambda d, *data: d.full.boundary.reached(*data), family, target, low, high
        )
        no_mle |= on_edge & started & ~run.converged & (run.n_iter < max_iter)
    status = jnp.where(no_mle, Status.NO_MLE, jnp.where(started, status_of(run), Status.MAX_ITER))
    local, free = curve.layout.from_vectors(run.point), curve.layout.from_vectors(free)
    local, value = nan_unless(started & (settled | ~no_mle), (local, run.value))
    theta = nan_unless(~no_mle, local)
    found = Solution(status, run.n_iter * started, local, local, free, value, {}, theta)
    return _finish(problem, found._replace(drift=jax.tree.map(jnp.zeros_like, local)), tolerance)
