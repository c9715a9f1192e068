"""The greatest value of a function g over the likelihood region.

A ray from the fit, in the direction in which g rises most cheaply, meets the region's edge near
the answer. From there a spring pulls g towards a mark. Wherever the pull and the likelihood balance
is a point of the profile, however weak the spring, and the mark is moved until that is on the edge.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from expfam_jax.core import newton, walls
from expfam_jax.core.definition import each_fit, to_vectors
from expfam_jax.core.status import Status
from expfam_jax.mle.quantity import Quantity, with_curvature
from expfam_jax.mle.region import Mask, PerFit, Region, along
from expfam_jax.numerics import linalg
from expfam_jax.numerics.crossings import crossings
from expfam_jax.numerics.linalg import Matrix, Vector, entrywise

_STIFFNESS = 4.0  # of the spring, against the likelihood's: enough where a profile is concave
_FAR = 5  # e-folds from the start, beyond which a profile may be said to level off
_FLAT = 300  # it does if the edge is this many more away, at the present slope
_MISS = 0.02  # standard errors: the most by which rounding may keep a search from the edge
_MAX_ITER = 100


class _Spring(NamedTuple):
    stretch: Callable[[Vector], tuple[PerFit, Vector]]  # g in standard errors, and its gradient
    stiffness: PerFit
    coarseness: PerFit  # the size in those of the terms that are rounded to make it
    information: Matrix  # where it is at rest


class _Balance(NamedTuple):
    distance: PerFit  # of the mark
    point: Vector
    value: PerFit
    root: PerFit
    noise: PerFit
    solved: Mask
    arrived: Mask
    levels_off: Mask


def _steepest(region: Region, information: Matrix, slope: Vector) -> tuple[Vector, PerFit]:
    """The move of one standard error that raises g most, and by how much."""
    size = linalg.total(entrywise(jnp.abs, slope))  # a variance may overflow, and its root not
    slope = entrywise(lambda entry: entry / jnp.where(size > 0, size, 1), slope)
    move = linalg.times(linalg.inverse(information, region.free), slope)
    length = jnp.sqrt(linalg.dot(move, slope) * region.fit.mass)
    return entrywise(lambda entry: entry / length, move), size * length / region.fit.mass


def _ray(region: Region, slope: Vector, root: PerFit) -> tuple[Vector, PerFit]:
    """Wald's step and g's standard error. From a limit, the step is back the way the fit came."""
    information = region.information(region.centre, region.top)
    moves = linalg.total(entrywise(lambda s, free: jnp.abs(s) * free, slope, region.free)) > 0
    any_slope = entrywise(jnp.sqrt, linalg.diagonal(information))
    slope = entrywise(lambda s, other: jnp.where(moves, s, other), slope, any_slope)
    move, error = _steepest(region, information, slope)
    ray = entrywise(lambda entry: root * entry, move)
    if region.fit.drift is not None:
        drift = to_vectors(region.fit.drift)
        escaped = (region.fit.status == Status.NO_MLE) & (linalg.dot(drift, drift) > 0)
        ray, moves = entrywise(lambda r, d: jnp.where(escaped, -d, r), ray, drift), moves & ~escaped
    return ray, jnp.where(moves, error, jnp.nan)


def _balance(
    region: Region, spring: _Spring, mark: PerFit, last: _Balance, going: Mask
) -> tuple[newton.Outcome, Mask]:
    """Minimise the rise plus the spring's energy, and say whether that succeeded."""
    stiffness, eps, start = spring.stiffness / region.fit.mass, region.eps, last.point
    curvatures = linalg.diagonal(spring.information)
    steps = entrywise(lambda h: eps ** (1 / 3) * jax.lax.rsqrt(jnp.where(h > 0, h, 1)), curvatures)
    # Entries that return to their limits take the curvature with them, all but this trace of it.
    trace = jnp.where(region.fit.status == Status.NO_MLE, 4e3 * eps, 0)

    def objective(point: Vector) -> newton.Expansion:
        rise, (u, slope, bend) = region.rise(point), with_curvature(spring.stretch, point, steps)
        pull, size = stiffness * (u - mark), jnp.abs(u) + spring.coarseness
        outer = linalg.columns(
            lambda e: entrywise(lambda s: linalg.dot(e, slope) * s, slope), slope
        )
        firm = entrywise(lambda a, b: stiffness * a + trace * b, outer, spring.information)
        exact = entrywise(lambda h, f, b: h + f + pull * b, rise.hessian, firm, bend)
        convex = entrywise(jnp.add, region.information(point, rise), firm)
        definite = jnp.isfinite(linalg.diagonal(linalg.inverse(exact, region.free))[0])
        return newton.Expansion(
            rise.value + stiffness * u * (u / 2 - mark),
            along(rise.gradient, slope, pull),
            entrywise(lambda a, b: jnp.where(definite, a, b), exact, convex),
            rise.value_size + (jnp.abs(pull) + stiffness) * size,
        )

    def partition(point: Vector) -> PerFit:
        return each_fit(
            lambda d, at: d.A(d.eta(at)), region.family, region.layout.from_vectors(point)
        )

    # The last step is taken unseen, and an error along the edge counts only by its square.
    unit = jax.lax.rsqrt(region.fit.mass)
    tolerance = unit * (region.tolerance**0.75 + 2 * eps * spring.coarseness)
    tolerance += jnp.fmin(3 * last.noise, 0.05 * unit)  # a search that drowns takes no last step
    minimize = functools.partial(
        newton.minimize,
        objective,
        gradient_size=entrywise(jnp.zeros_like, start),
        tolerance=tolerance,
        max_iter=_MAX_ITER,
        convex=False,
        poles=region.may_have_poles,
        probe=False,
        polish=1,
    )
    if region.definition.steep:
        run, on_wall = minimize(start, free=region.free, active=going), jnp.zeros_like(going)
    else:
        run, on_wall = walls.minimize(minimize, partition, start, region.free, going, tolerance)
    allowed = tolerance + unit * region.tolerance**0.5 + jnp.minimum(30 * run.noise, 0.1 * unit)
    return run, (run.decrement <= allowed) | on_wall


def _climb(
    region: Region,
    g: Quantity,
    start: Vector,
    wald: tuple[PerFit, PerFit],
    root: PerFit,
    going: Mask,
) -> tuple[PerFit, PerFit, Mask]:
    """`extreme`, from a start near it. `wald` is g at the fit, and its standard error."""
    side, z, top = jnp.sign(root), jnp.abs(root), wald[0]
    origin, slope = g.gradient(region, start)
    information = region.information(start, region.rise(start))
    error = _steepest(region, information, slope)[1]
    # A g that grows or fades by orders of magnitude is measured from where it is calmer.
    centre, least = entrywise(lambda a, b: jnp.where(wald[1] < error, a, b), wald, (origin, error))
    scale = functools.partial(g.unbounded, centre, least)
    zero, unit = jax.jvp(scale, (origin,), (error,))

    def stretch(point: Vector) -> tuple[PerFit, Vector]:
        value, slope = g.gradient(region, point)
        scaled, factor = jax.jvp(scale, (value,), (error,))
        factor *= side / unit
        return side * (scaled - zero) / unit, entrywise(lambda s: s / error * factor, slope)

    # A profile that levels off within one standard error is concave by about its slope.
    stiffness = _STIFFNESS + 3 * z * unit
    coarseness = jnp.abs(origin) / error + jnp.abs(zero) / unit
    spring = _Spring(stretch, stiffness, coarseness, information)
    attained = region.fit.status == Status.CONVERGED
    slack = jnp.where(attained, jnp.minimum(side * (scale(top) - zero) / unit, 0), 0)

    def excess(distance: PerFit, going: Mask, last: _Balance) -> tuple[PerFit, _Balance]:
        mark = slack + distance * jnp.where(attained, z / stiffness - slack, 1)
        run, solved = _balance(region, spring, mark, last, going)
        value, root = g.at(region, run.point), region.root(region.rise(run.point).value)
        root = jnp.where(attained | (side * (value - top) >= 0), root, -root)
        noise = jnp.minimum(run.noise * jnp.sqrt(region.fit.mass), _MISS)
        noise += region.tolerance + 4 * region.eps * coarseness
        gone = side * (scale(value) - zero)
        pull = stiffness * jnp.abs(mark - gone / unit)
        levels_off = (gone > _FAR) & (_FLAT * pull / unit < (z * z - root * root) / 2)
        on_edge = jnp.abs(root - z) <= noise + _MISS
        # An extreme inside the region stays where it is, however hard the pull.
        felt = region.tolerance * jnp.minimum(error, jnp.abs(value)) + region.eps * jnp.abs(value)
        stays = (jnp.abs(value - last.value) <= felt) & (jnp.abs(root - last.root) < _MISS)
        inside = stays & (root < z) & ~on_edge & (distance > 2 * jnp.maximum(last.distance, 2))
        fields = value, root, run.noise, solved, on_edge | inside, levels_off
        found = _Balance(distance, run.point, *fields)
        found = entrywise(lambda a, b: jnp.where(going, a, b), found, last)
        value = jnp.where(jnp.abs(root - z) <= noise, 0, root / z - 1)
        return jnp.where(levels_off | inside, jnp.nan, value), found

    flat, no = ~(error > 0) & jnp.isfinite(linalg.total(slope)), jnp.zeros_like(going)
    first = _Balance(0 * z, start, origin, z, 0 * z, no, no, no)
    tolerance = jnp.full_like(z, region.tolerance / 16)
    distance, last = crossings(excess, going & ~flat, attained, tolerance, first)
    value = jnp.where(last.solved & (last.arrived | (distance == jnp.inf)), last.value, jnp.nan)
    value = jnp.where(last.levels_off, g.end(side), jnp.where(flat, origin, value))
    return value, jnp.abs(last.root), flat


def extreme(
    region: Region, g: Quantity, root: PerFit, going: Mask, one_to_one: bool
) -> tuple[PerFit, PerFit, Mask]:
    """The value of g at which the profile has this signed root; NaN if it was not found.

    Where the profile never falls so far, that is the bound of g. The root that was reached comes
    second, and third whether g has no slope to follow. If g is `one_to_one`, the ray is all.
    """
    top, slope = g.gradient(region, region.centre)
    ray, error = _ray(region, slope, root)
    distance, reached = region.edge(ray, jnp.abs(root), going)
    if one_to_one:
        return g.at(region, along(region.centre, ray, distance)), reached, jnp.zeros_like(going)
    # The edge of the domain is no place to start.
    distance *= jnp.where(reached < jnp.abs(root) - _MISS, 0.9, 1)
    start = along(region.centre, ray, jnp.where(jnp.isinf(distance), 1, distance))
    return _climb(region, g, start, (top, error), root, going)
