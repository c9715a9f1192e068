"""The mode of a posterior that need not be log-concave: under a user's prior, or on a curve."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core import inversion, newton
from expfam_jax.core.curves import objective
from expfam_jax.core.definition import ravel
from expfam_jax.core.gradients import select
from expfam_jax.core.search import status_of
from expfam_jax.core.start import ladder
from expfam_jax.core.status import Status
from expfam_jax.inference.bayes._lines import MOST_NOISE, diverges
from expfam_jax.inference.bayes._quadrature import Quadrature
from expfam_jax.inference.bayes._target import Point, Target
from expfam_jax.numerics import definite

_ZOOMS = 48


def _moved(target: Target, point: Point) -> Target:
    """With its peak at this point, and as wide as the likelihood is there."""
    target = dataclasses.replace(target, peak=target.layout.unravel(point))
    root = target.with_curvature(jnp.maximum(target.mass, 1) * target.information(target.peak)).root
    plain = jnp.eye(len(point), dtype=point.dtype)
    return dataclasses.replace(target, root=jnp.where(jnp.isfinite(root).all(), root, plain))  # type: ignore[arg-type]


def _start(target: Target) -> Target:
    """The best of the rows' own fit, which may not exist, and some plain points."""
    curve, layout = target.family.definition.curve, target.layout
    plain = ladder(layout) if curve is None else np.array([curve.init])
    candidates = jnp.concatenate([ravel(target.peak)[None], jnp.asarray(plain, target.mass.dtype)])

    def heights(point: Point) -> Float[Array, "2"]:
        at = layout.unravel(point)
        likelihood = -target.mass * objective(target.definition, at, target.statistic)
        both = jnp.stack([likelihood + target.prior_at(at), likelihood])
        return jnp.where(jnp.isfinite(both), both, -jnp.inf)

    posterior, likelihood = jax.vmap(heights)(candidates).T
    best = jnp.where(posterior.max() > -jnp.inf, posterior, likelihood).argmax()
    return _moved(target, candidates[best])


def _survey(target: Target) -> tuple[Int[Array, ""], Target]:
    """The highest node of the quadrature, sharpened without derivatives: it may be on an edge."""
    mass = Quadrature(target).total()
    pattern = itertools.product((0, -1, 1, -2, 2, -3, 3), repeat=target.layout.size)
    offsets = jnp.asarray(list(pattern), mass.at.dtype)

    def zoom(turn: int, state: tuple[Point, Array]) -> tuple[Point, Array]:
        z, step = state
        logs, _ = jax.vmap(lambda z: target.log_density(target.point(z)))(z + step * offsets)
        best = offsets[logs.argmax()]
        return z + step * best, jnp.where(jnp.abs(best).max() == 3, step, step / 2)

    z, _ = lax.fori_loop(0, _ZOOMS, zoom, (mass.at, (1 + jnp.abs(mass.at).max()) / 32))
    # Rounding at the peak is no sign of divergence, though it is where the density has gone flat.
    rough = target.tilt(target.peak)[1] > MOST_NOISE
    status = jnp.where(mass.doubts.noise < MOST_NOISE, Status.CONVERGED, Status.IMPRECISE)
    status = jnp.where(jnp.isfinite(mass.log), status, Status.MAX_ITER)
    status = jnp.where(rough, Status.IMPRECISE, jnp.where(diverges(mass), Status.NO_MLE, status))
    return status, _moved(target, target.point(z))


def _expansion(target: Target, point: Point) -> newton.Expansion:
    """Of one row's share of the negative log-density."""
    rows = jnp.maximum(target.mass, 1)
    both = jax.value_and_grad(target.log_density, has_aux=True)
    ((log, noise), slope), push = jax.linearize(both, point)
    observed = -jax.vmap(push)(jnp.eye(len(point), dtype=point.dtype))[1] / rows
    is_definite = (jnp.diagonal(definite.cholesky(observed)) > 0).all()
    hessian = jnp.where(is_definite, observed, target.information(target.layout.unravel(point)))
    size = noise / jnp.finfo(point.dtype).eps / rows
    return newton.Expansion(-log / rows, -slope / rows, hessian, size, jnp.abs(slope) / rows)


def _climb(targets: Target, active: Bool[Array, " fits"]) -> tuple[Int[Array, " fits"], Target]:
    start, free = jax.vmap(lambda t: (ravel(t.peak), ravel(t.free)), out_axes=-1)(targets)
    run = newton.minimize(
        lambda point: jax.vmap(_expansion, (0, -1), -1)(targets, point),
        start,
        gradient_size=None,
        free=free,
        active=active,
        tolerance=inversion.tolerance(inversion.default_tol(start.dtype), targets.mass),
        max_iter=inversion.DEFAULT_MAX_ITER,
        convex=False,
    )

    def settle(target: Target, point: Point, hessian: Float[Array, "d d"]) -> Target:
        target = dataclasses.replace(target, peak=target.layout.unravel(point))
        return target.with_curvature(jnp.maximum(target.mass, 1) * hessian)

    status = jnp.where(jnp.isfinite(run.decrement), status_of(run), Status.MAX_ITER)
    status = jnp.where(run.runaway, Status.NO_MLE, status)
    return status, jax.vmap(settle, (0, -1, -1))(targets, run.point, run.hessian)


def find_peaks(method: str, targets: Target) -> tuple[Int[Array, " fits"], Target]:
    """Quadrature finds the highest hump. Newton's method alone finds the one that it starts on."""
    targets = jax.vmap(_start)(targets)
    if method == "laplace":
        return _climb(targets, targets.mass >= 0)
    status, targets = jax.vmap(_survey)(targets)
    smooth, polished = _climb(targets, status == Status.CONVERGED)
    return status, select(smooth == Status.CONVERGED, polished, targets)
