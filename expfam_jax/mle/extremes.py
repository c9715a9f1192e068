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
from jaxtyping import Array, Bool, Float, PyTree

from expfam_jax.core import newton, walls
from expfam_jax.core.definition import Defined, Definition, each, expand, to_vectors
from expfam_jax.core.status import Status
from expfam_jax.mle.region import Mask, PerFit, Region, along
from expfam_jax.numerics import linalg
from expfam_jax.numerics.crossings import crossings
from expfam_jax.numerics.linalg import Matrix, Vector, entrywise

_STIFFNESS = 4.0  # of the spring, against the likelihood's: enough where a profile is concave
_LINEAR = 4.0  # standard errors, beyond which a quantity without a range is taken by its logarithm
_FLAT = 300  # a profile levels off if the edge is this many e-folds away at its present slope
_MISS = 0.02  # standard errors: the most by which rounding may keep a search from the edge
_MAX_ITER = 100


class Quantity(NamedTuple):
    """A number that depends on the point in the frame."""

    function: Callable[[Definition, PyTree, PyTree], Float[Array, ""]]  # of the point and `given`
    given: PyTree  # for each fit
    positive: Bool[Array, ""]
    probability: Bool[Array, ""]

    def at(self, region: Region, point: Vector) -> PerFit:
        return each(self.function, region.family, region.layout.from_vectors(point), self.given)

    def gradient(self, region: Region, point: Vector) -> tuple[PerFit, Vector]:
        def on_one(family: Defined, point: PyTree, given: PyTree) -> PyTree:
            return jax.value_and_grad(self.function, 1)(family.definition, point, given)

        value, slope = jax.vmap(on_one)(
            region.family, region.layout.from_vectors(point), self.given
        )
        return value, to_vectors(slope)

    def unbounded(self, value: Array, origin: Array, unit: Array) -> Array:
        """The value on a scale that has no ends, and on which poles are mild."""
        ranged = self.positive | self.probability
        inside = jnp.where(ranged, value, 0.5)
        log = jnp.log(inside) - jnp.log1p(-jnp.where(self.probability, inside, 0))
        return jnp.where(ranged, log, jnp.arcsinh((value - origin) / unit))

    def end(self, side: PerFit) -> PerFit:
        low = jnp.where(self.positive | self.probability, 0, -jnp.inf)
        return jnp.where(side > 0, jnp.where(self.probability, 1, jnp.inf), low)


class _Balance(NamedTuple):
    point: Vector
    value: PerFit
    root: PerFit
    solved: Mask
    on_edge: Mask
    levels_off: Mask


def _steepest(region: Region, information: Matrix, slope: Vector) -> tuple[Vector, PerFit]:
    """The move of one standard error that raises g most, and by how much."""
    size = linalg.total(entrywise(jnp.abs, slope))  # a variance may overflow, and its root not
    slope = entrywise(lambda entry: entry / jnp.where(size > 0, size, 1), slope)
    move = linalg.times(linalg.inverse(information, region.free), slope)
    length = jnp.sqrt(linalg.dot(move, slope) * region.fit.mass)
    return entrywise(lambda entry: entry / length, move), size * length / region.fit.mass


def _ray(region: Region, slope: Vector, side: PerFit, z: PerFit) -> Vector:
    """Wald's step; where g is stationary, any step; from a limit, back the way the fit came."""
    information = region.information(region.centre, region.top)
    moves = linalg.total(entrywise(lambda s, free: jnp.abs(s) * free, slope, region.free)) > 0
    slope = entrywise(
        lambda s, h: jnp.where(moves, s, jnp.sqrt(h)), slope, linalg.diagonal(information)
    )
    ray = entrywise(lambda entry: side * z * entry, _steepest(region, information, slope)[0])
    if region.fit.drift is None:
        return ray
    drift = to_vectors(region.fit.drift)
    escaped = (region.fit.status == Status.NO_MLE) & (linalg.dot(drift, drift) > 0)
    return entrywise(lambda r, d: jnp.where(escaped, -d, r), ray, drift)


def _balance(
    region: Region, stretch: Callable[[Vector], tuple], mark: PerFit, start: Vector, going: Mask
) -> tuple[newton.Outcome, Mask]:
    """Minimise the rise plus the spring's energy. `stretch` expands g in standard errors."""
    stiffness = _STIFFNESS / region.fit.mass

    def objective(point: Vector) -> newton.Expansion:
        rise, (u, slope, bend, size) = region.rise(point), stretch(point)
        pull = stiffness * (u - mark)
        spring = linalg.columns(
            lambda unit: entrywise(lambda s: stiffness * linalg.dot(unit, slope) * s, slope), slope
        )
        exact = entrywise(lambda h, s, b: h + s + pull * b, rise.hessian, spring, bend)
        convex = entrywise(jnp.add, region.information(point, rise), spring)
        definite = jnp.isfinite(linalg.diagonal(linalg.inverse(exact, region.free))[0])
        return newton.Expansion(
            rise.value + stiffness * u * (u / 2 - mark),
            along(rise.gradient, slope, pull),
            entrywise(lambda a, b: jnp.where(definite, a, b), exact, convex),
            rise.value_size + (jnp.abs(pull) + stiffness) * size,
            entrywise(lambda s: stiffness * size * jnp.abs(s), slope),
        )

    def partition(point: Vector) -> PerFit:
        return each(lambda d, at: d.A(d.eta(at)), region.family, region.layout.from_vectors(point))

    unit = jax.lax.rsqrt(region.fit.mass)
    tolerance = unit * region.tolerance**0.75  # the last step is then taken unseen
    settings = {"tolerance": tolerance, "max_iter": _MAX_ITER, "convex": False, "probe": False}
    minimize = functools.partial(
        newton.minimize, objective, gradient_size=None, polish=1, **settings
    )
    if region.definition.steep:
        run, on_wall = minimize(start, free=region.free, active=going), False
    else:
        run, on_wall = walls.minimize(minimize, partition, start, region.free, going, tolerance)
    solved = run.decrement <= jnp.maximum(30 * run.noise, unit * region.tolerance**0.5)
    return run, solved | on_wall


def _climb(
    region: Region, g: Quantity, start: Vector, top: PerFit, side: PerFit, z: PerFit, going: Mask
) -> tuple[PerFit, PerFit, Mask]:
    """The extreme and the root there, from a start near it; and whether g is flat at the start."""
    origin, slope = g.gradient(region, start)
    error = _steepest(region, region.information(start, region.rise(start)), slope)[1]
    scale = functools.partial(g.unbounded, origin=origin, unit=_LINEAR * error)
    zero, unit = jax.jvp(scale, (origin,), (error,))

    def stretch(point: Vector) -> tuple[PerFit, Vector, Matrix, PerFit]:
        def on_one(definition: Definition, point: PyTree, rest: PyTree) -> Array:
            given, origin, error, zero, unit = rest
            value = g.function(definition, point, given)
            return (g.unbounded(value, origin, _LINEAR * error) - zero) / unit

        rest = g.given, origin, error, zero, side * unit
        u, slope, bend = expand(region.family, region.layout, point, on_one, rest)
        return u, slope, bend, jnp.abs(u) + coarseness

    coarseness = jnp.abs(origin) / error + jnp.abs(zero) / unit
    attained = region.fit.status == Status.CONVERGED
    slack = jnp.where(attained, jnp.minimum(side * (scale(top) - zero) / unit, 0), 0)

    def excess(distance: PerFit, going: Mask, last: _Balance) -> tuple[PerFit, _Balance]:
        mark = slack + distance * jnp.where(attained, z / _STIFFNESS - slack, 1)
        run, solved = _balance(region, stretch, mark, last.point, going)
        value, root = g.at(region, run.point), region.root(region.rise(run.point).value)
        root = jnp.where(attained | (side * (value - top) >= 0), root, -root)
        noise = region.tolerance + 4 * run.noise * jnp.sqrt(region.fit.mass)
        noise = jnp.minimum(noise, _MISS) + 4 * region.eps * coarseness
        gone = side * (scale(value) - zero)
        pull = _STIFFNESS * jnp.abs(mark - gone / unit)
        levels_off = (gone > 5) & (_FLAT * pull / unit < (z * z - root * root) / 2)
        on_edge = solved & (jnp.abs(root - z) <= noise + _MISS)
        found = _Balance(run.point, value, root, solved, on_edge, levels_off)
        found = entrywise(lambda a, b: jnp.where(going, a, b), found, last)
        value = jnp.where(jnp.abs(root - z) <= noise, 0, root / z - 1)
        return jnp.where(levels_off, jnp.nan, value), found

    flat, no = ~(error > 0) & jnp.isfinite(linalg.total(slope)), jnp.zeros_like(going)
    first = _Balance(start, origin, z, no, no, no)
    tolerance = jnp.full_like(z, region.tolerance / 16)
    distance, last = crossings(excess, going & ~flat, attained, tolerance, first)
    # A mark that runs off leaves g at an extreme inside the region.
    value = jnp.where(last.on_edge | last.solved & (distance == jnp.inf), last.value, jnp.nan)
    value = jnp.where(last.levels_off, g.end(side), jnp.where(flat, origin, value))
    return value, jnp.abs(last.root), flat


def extreme(
    region: Region, g: Quantity, root: PerFit, going: Mask, one_to_one: bool
) -> tuple[PerFit, PerFit, Mask]:
    """The value of g at which the profile has this signed root; NaN if it was not found.

    Where the profile never falls so far, that is the bound of g. The root that was reached comes
    second, and third whether g has no slope to follow. If g is `one_to_one`, the ray is all.
    """
    side, z = jnp.sign(root), jnp.abs(root)
    top, slope = g.gradient(region, region.centre)
    ray = _ray(region, slope, side, z)
    distance, reached = region.edge(ray, z, going)
    if one_to_one:
        return g.at(region, along(region.centre, ray, distance)), reached, jnp.zeros_like(going)
    # The edge of the domain is no place to start.
    distance = jnp.where(jnp.isinf(distance), 1, distance * jnp.where(reached < z - _MISS, 0.9, 1))
    return _climb(region, g, along(region.centre, ray, distance), top, side, z, going)
