"""The complete data's log-likelihood Q for one fit, and the M-step, which maximises it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from expfam_jax.core import inversion
from expfam_jax.core.broadcasting import layout_of
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Layout, all_finite, ravel
from expfam_jax.core.measure import has_atom
from expfam_jax.core.problem import Problem
from expfam_jax.core.start import find_anchor
from expfam_jax.core.status import Status
from expfam_jax.latent import members
from expfam_jax.latent.records import At, Model, Setting, Totals
from expfam_jax.mle.moments import restate
from expfam_jax.numerics.linalg import add_along

_FEW = 10  # rows
_FLOORED = 100  # rows, up to which a mean has the whole of its floor


def _by_factor(family: Any, layout: Layout, function: Any) -> Any:
    """A flat array shaped like T, from `function(family, layout)` for each independent column."""
    factors = family.definition.factors
    if factors is None:
        return function(family, layout)
    if isinstance(factors, tuple):
        return [part for f in factors for part in function(f, layout_of(f, ()))]
    parts = function(factors, layout_of(factors, ()))
    return [part[None].repeat(layout.shapes[0][0], 0) for part in parts]


def _has_mass(family: Any) -> bool:
    support = family.support
    return bool(support and (support.discrete or has_atom(support)))


def bounded(model: Model) -> Bool[np.ndarray, " statistics"]:
    """The entries of T that are of counts. Their likelihood is bounded at the edge of the means."""

    def of(family: Any, layout: Layout) -> list[np.ndarray]:
        return [np.full(shape, _has_mass(family)) for shape in layout.shapes]

    found = np.concatenate(_by_factor(model.family, model.statistic, of), axis=None)
    return found & (model.family.definition.curve is None)


def amounts(model: Model) -> Bool[np.ndarray, " statistics"]:
    """Those of them that have a unit, as a Tweedie's has. Their η is no logarithm."""

    def of(family: Any, layout: Layout) -> list[np.ndarray]:
        amount = _has_mass(family) and not family.support.discrete and layout.size == 1
        return [np.full(shape, amount) for shape in layout.shapes]

    return np.concatenate(_by_factor(model.family, model.statistic, of), axis=None)


def near_an_edge(model: Model, setting: Setting) -> Bool[np.ndarray, " size"]:
    """The coordinates that may run to infinity while the likelihood stays bounded."""
    of_one = (
        bounded(model)
        if model.family.definition.curve is None
        else np.zeros(model.layout.size, bool)
    )
    return np.concatenate([np.tile(of_one, model.k), np.ones(setting.allowed.size, bool)])


def edge_units(model: Model, point: Float[Array, " size"]) -> Float[Array, " size"] | int:
    """The change in each coordinate near an edge that changes its mean by a factor of order 1."""
    if model.family.definition.curve or not (mask := np.tile(amounts(model), model.k)).any():
        return 1
    return jnp.where(np.pad(mask, (0, len(point) - len(mask))), jnp.abs(point), 1)


def interior(model: Model, centre: Float[Array, "*event"]) -> Float[Array, " statistics"]:
    """A mean of T inside its range. That of an amount comes from the rows' `centre`."""
    dtype = centre.dtype

    def of(family: Any, layout: Layout) -> list[Array]:
        if not _has_mass(family):
            return [jnp.zeros(shape, dtype) for shape in layout.shapes]
        return jax.tree.leaves(
            layout.unravel(find_anchor(family.definition.full, layout, dtype).mean)
        )

    fixed = ravel(_by_factor(model.family, model.statistic, of))
    if not (mask := amounts(model)).any():
        return fixed
    typical = ravel(model.family.definition.T(centre))
    return jnp.where(mask & (typical != 0) & jnp.isfinite(typical), typical, fixed)


def floors(dtype: Any) -> tuple[float, float]:
    """How near the edge a count's mean, and a probability that is kept as a log, may come."""
    return (1e-12, 1e-15) if np.dtype(dtype).itemsize == 8 else (1e-6, 1e-10)


def dilution(mass: Float[Array, "..."]) -> Float[Array, "..."]:
    """Over many rows the floor under a mean of 0 is lowered, so that it holds no more events."""
    return _FLOORED / jnp.maximum(mass, _FLOORED)


def off_the_edge(model: Model, setting: Setting, totals: Totals) -> Totals:
    """With a trace of an interior point, so that η stays finite and can come back."""
    mass, sums, counts = totals
    of_means, of_probabilities = floors(mass.dtype)
    if (mask := bounded(model)).any():
        inside = mass[:, None] * setting.interior
        # Near any edge but 0, a smaller trace would be rounded away.
        share = jnp.where(jnp.abs(sums) < jnp.abs(inside), jnp.abs(sums / inside), 1)
        share = jnp.maximum(lax.stop_gradient(share), dilution(mass)[:, None])
        sums = jnp.where(mask, sums + of_means * share * (inside - sums), sums)
    return Totals(
        mass, sums, counts + of_probabilities * counts.sum(1, keepdims=True) * setting.allowed
    )


def imagined(model: Model, setting: Setting, frames: Frame) -> Totals:
    """The prior's rows, which each member gets."""
    assert setting.prior is not None
    statistic = model.statistic.unravel(setting.prior.statistic)
    count = jnp.asarray(setting.prior.count)

    def in_frame(frame: Frame) -> Array:
        return ravel(restate(model.family.definition.full, statistic, count, frame.inverse())[0])

    means = jax.vmap(in_frame)(frames)
    return Totals(
        jnp.full(len(means), count), count * means, jnp.zeros(setting.allowed.shape, means.dtype)
    )


def complete(model: Model, at: At, totals: Totals) -> Float[Array, ""]:
    """Q, less what does not depend on the parameters."""
    eta, partition = members.naturals(model, at)
    return (totals.sums * eta).sum() - totals.mass @ partition + (totals.counts * at.logs).sum()


class Maximum(NamedTuple):
    members: Float[Array, "k d"]
    logs: Float[Array, "simplices k"]
    free: Bool[Array, "k d"]
    status: Int[Array, ""]  # CONVERGED, DEGENERATE or IMPRECISE
    sizes: Float[Array, " k"]  # of the terms that cancel in a log-density
    peaks: Float[Array, " k"]  # the mean log-density of a member's own rows, less log h
    eta: Float[Array, "k statistics"]
    means: Float[Array, "k statistics"]


def _solve(model: Model, means: PyTree, frames: Frame, mass: Array) -> tuple[Array, Array, Array]:
    definition, k = model.family.definition, len(mass)
    if definition.closed_form:
        point = jax.vmap(lambda t: ravel(inversion.closed_fit(definition, t)[1]))(means)
        return point, jnp.ones(point.shape, bool), jnp.ones(k, bool)
    family = jax.tree.map(lambda a: jnp.full(k, a), model.family)
    far = jnp.full_like(frames.shift, jnp.inf)
    if model.statistic.size == 1 and bounded(model).all():
        # At the edge one standard error spans many decades, so solve as if one event were expected.
        least = floors(mass.dtype)[0] * dilution(mass)
        mass = jnp.maximum(mass, 1 / jnp.maximum(jnp.abs(jax.vmap(ravel)(means)[:, 0]), least))
    problem = Problem(family, means, jax.tree.map(jnp.abs, means), frames, far, -far, mass)
    found = inversion.solve(problem, inversion.default_tol(mass.dtype), inversion.DEFAULT_MAX_ITER)
    # A maximum at infinity whose likelihood is bounded is as good as a point far along the way.
    usable = (found.status == Status.CONVERGED) | (found.status == Status.NO_MLE) & jnp.isfinite(
        found.value
    )
    return jax.vmap(ravel)(found.local), jax.vmap(ravel)(found.free), usable


def maximise(model: Model, setting: Setting, at: At, totals: Totals) -> Maximum:
    """A member or a row of probabilities that has no data stays as it is."""
    info, (mass, sums, counts) = jnp.finfo(totals.mass.dtype), totals
    present = mass > info.tiny**0.5
    means = sums / jnp.where(present, mass, 1)[:, None]
    point, free, usable = _solve(model, jax.vmap(model.statistic.unravel)(means), at.frames, mass)
    if info.bits == 32 and model.family.definition.closed_form and bounded(model).any():
        # The rounding of a sum can carry a mean past its floor and over the edge.
        inner = means + 1e-4 * bounded(model) * (setting.interior - means)
        again = _solve(model, jax.vmap(model.statistic.unravel)(inner), at.frames, mass)[0]
        point = jnp.where(jnp.isfinite(point), point, again)
    point = jnp.where(present[:, None], point, at.members)
    eta, partition = members.naturals(model, at._replace(members=point))
    sizes = add_along(jnp.abs(eta * means), 1)
    spread = add_along(jnp.abs(eta * means) * ~bounded(model), 1) * info.eps < 0.01
    sound = ~present | usable & spread & jax.vmap(all_finite)((eta, partition))
    # In float32 a search also fails on many rows that are merely close together.
    collapsed = ~sound & (
        (mass < _FEW) | (info.bits == 64 or model.family.definition.closed_form is not None)
    )
    status = jnp.where(
        collapsed.any() & ~bounded(model).all(),
        Status.DEGENERATE,
        jnp.where(sound.all(), 0, Status.IMPRECISE),
    )
    total = counts.sum(1, keepdims=True)
    logs = jnp.where(total > info.tiny**0.5, jnp.log(counts / total), at.logs)
    peaks = add_along(eta * means, 1) - partition
    return Maximum(point, logs, free, status.astype(jnp.int32), sizes, peaks, eta, means)
