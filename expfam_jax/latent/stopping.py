"""When a run has arrived, and whether rounding lets it say so. Lengths are in standard errors."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core import inversion
from expfam_jax.core.status import Status
from expfam_jax.latent.acceleration import Slope
from expfam_jax.latent.maximisation import Maximum, bounded, edge_units, floors, near_an_edge
from expfam_jax.latent.records import Model, Setting

_Number = Float[Array, ""]

CANCELLING = 100  # the size of a log-density's terms, from which its digits are watched

_PATIENCE = 8  # steps without a smaller gradient, once that is near its rounding
_NEGLIGIBLE = 1e-4  # an expected count that the likelihood all but ignores
_HIDDEN = 1e-4  # 1 − rate, for a slow rate that the steps may not have shown
_SLOW = 1e-2  # 1 − rate, as is usual for members that overlap
_OVERLAPPING = 25  # Jeffreys's divergence: five standard deviations apart


def default_distance(dtype: Any) -> float:
    return 1e-5 if np.dtype(dtype).itemsize == 8 else 0.01


def is_empty(mass: Float[Array, " k"]) -> Bool[Array, " k"]:
    """The members with no rows, of whose parameters the likelihood says nothing."""
    return mass < jnp.minimum(_NEGLIGIBLE, 1e-6 * mass.sum())


def unsettled(
    model: Model, setting: Setting, here: Slope, bare: Array, mass: Array
) -> tuple[Array, Array, Bool[Array, ""]]:
    """What has too few rows to show in any length, and so is looked at by itself.

    These are the coordinates near an edge; those of them that the rows still move, by the `bare`
    gradient; and whether anything such is moving, as a member may that has yet to find rows.
    """
    unit = edge_units(model, here.point)
    small = jnp.abs(here.gradient * unit) < _NEGLIGIBLE * jnp.abs(here.step / unit)
    edge = small & near_an_edge(model, setting)
    noticeable = 1e-3 if mass.dtype.itemsize == 8 else 0.2
    drifting = edge & (bare * here.step > 0) & (jnp.abs(here.step) > noticeable * unit)
    gains = (here.gradient * here.step)[: model.k * model.layout.size].reshape(model.k, -1).sum(1)
    wandering = ((mass < 1) & (gains > _NEGLIGIBLE * mass)).any() & (model.k > 1)
    return edge, drifting, drifting.any() | wandering


def has_arrived(
    residual: _Number,
    noise: _Number,
    size: int,
    gap: _Number,
    idle: Int[Array, ""],
    turns: Bool[Array, ""],
    wanted: _Number,
) -> Bool[Array, ""]:
    """Whether a run is as near the maximum as is `wanted`, or can get no nearer.

    The `residual` is the length of EM's step, which is √(1 − rate) of the distance that is left.
    Each of the `size` coordinates has about that `noise`. The least 1 − rate seen is the `gap`.
    """
    hidden = jnp.where(residual <= noise, _SLOW, _HIDDEN)
    near = residual <= wanted * jnp.sqrt(jnp.clip(gap, 1e-8, hidden))
    # A residual also stops falling on the way out of a saddle, but then the run keeps its heading.
    # Otherwise the bound on the rounding is so loose that only a long wait can show it to be such.
    patience = jnp.where((residual <= wanted) & turns, 1, 25) * _PATIENCE
    return near | (residual <= 16 * size**0.5 * noise) & (idle >= patience)


def _lost(model: Model, top: Maximum, mass: Float[Array, " k"]) -> _Number:
    """How far the maximum is moved by terms that cancel, as a narrow gamma's do in any frame.

    The steps cannot show this, since they come to rest where the rounded gradient is zero.
    """
    sizes = jnp.abs(top.eta * top.means * ~bounded(model)).sum(1)
    # The terms inside A, such as log Γ, are larger by a logarithm.
    sizes = jnp.where(sizes > CANCELLING, sizes * jnp.log(sizes), 0)
    apart = ((top.eta[:, None] - top.eta) * (top.means[:, None] - top.means)).sum(-1)
    overlaps = ((apart < _OVERLAPPING) & ~np.eye(model.k, dtype=bool)).any(1)
    variances = (jnp.finfo(mass.dtype).eps * sizes) ** 2 / jnp.where(overlaps, _SLOW, 1)
    return jnp.sqrt(mass @ variances)


def ending(
    model: Model, setting: Setting, top: Maximum, mass: Array, residual: _Number, wanted: _Number
) -> Int[Array, ""]:
    """The status of a run that has arrived."""
    dtype = residual.dtype
    rough = residual > jnp.maximum(wanted, inversion.default_tol(dtype))
    if bounded(model).any():  # over enough rows, the trace that keeps means off the edge shows
        rough |= 2 * floors(dtype)[0] * jnp.sqrt(setting.n) > inversion.default_tol(dtype)
    if not (model.family.definition.closed_form or bounded(model).all()):
        rough |= _lost(model, top, mass) > jnp.maximum(wanted, inversion.promised_tol(dtype))
    return jnp.where(rough, Status.IMPRECISE, Status.CONVERGED)
