"""A conjugate prior in `fit`: reading it, checking it, and joining its rows to the data's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from expfam_jax.core import intake
from expfam_jax.core.broadcasting import Batched, apply, parameters
from expfam_jax.core.centring import Frame
from expfam_jax.core.definition import Definition
from expfam_jax.core.family import Family, invert_mean
from expfam_jax.core.gradients import select
from expfam_jax.core.mode import Mode
from expfam_jax.core.prior import Prior
from expfam_jax.core.status import Status
from expfam_jax.mle.moments import Moments, restate


def _is_a_mean(definition: Definition, statistic: PyTree) -> Bool[Array, ""]:
    """Whether the closed form is in range, for a statistic within rounding of this one."""
    definition = definition.full
    closed_form, dtype = definition.closed_form, jax.tree.leaves(statistic)[0].dtype
    assert closed_form is not None

    def at(factor: Array) -> Array:
        return definition.in_range(closed_form(jax.tree.map(lambda t: t * factor, statistic)))

    return jax.vmap(at)(1 + 64 * jnp.finfo(dtype).eps * jnp.array([-1, 0, 1], dtype)).any()


def _not_a_mean(family: Family) -> str:
    return f"The prior's statistic cannot be the mean of T under {family.name}"


def read_prior(mode: Mode, family: Family, event: tuple[int, ...], prior: Any) -> Batched:
    if not isinstance(prior, Prior):
        raise TypeError(f"prior must be an ef.Prior, not {type(prior).__name__}.")
    mean = parameters(
        mode, family, prior.statistic, "The prior's statistic", event=event, kind="mean"
    )
    count = intake.floats(mode, prior.count, "The prior's count")
    checked = Prior(mean.tree, count)
    if not mode.traced:
        if (count < 0).any() or not all(np.isfinite(a).all() for a in jax.tree.leaves(checked)):
            raise ValueError("A prior needs a finite statistic, and a finite count of at least 0.")
        if family.definition.full.closed_form and not apply(mode, _is_a_mean, family, mean).all():
            raise ValueError(f"{_not_a_mean(family)}.")
    return Batched(checked, (*mean.ranks, 0))


def blame_prior(mode: Mode, family: Family, prior: Batched, status: np.ndarray) -> None:
    """Raise if a fit failed whose prior's statistic cannot be fitted alone either."""
    failures = (Status.IMPRECISE, Status.MAX_ITER)
    if (failed := np.isin(status, failures)).any():
        _, alone, _ = invert_mean(mode, family, Batched(prior.tree.statistic, prior.ranks[:-1]))
        if (failed & np.isin(alone, failures)).any():
            raise ValueError(
                f"{_not_a_mean(family)}, or is too near the edge of those means for {mode.dtype}."
            )


def pose(definition: Definition, moments: Moments, prior: Prior | None) -> tuple[Any, ...]:
    """One fit's part of an `inversion.Problem`."""
    mass = jnp.where(moments.count >= 0, moments.mass, jnp.nan)
    frame, ends = moments.frame(definition.full), (moments.low, moments.high)
    return pose_in_frame(definition, moments.statistic, frame, ends, mass, prior)


def pose_in_frame(
    definition: Definition,
    statistic: PyTree,
    frame: Frame,
    ends: tuple[Array, Array],
    mass: Array,
    prior: Prior | None,
) -> tuple[Any, ...]:
    """The same, from the mean of T in a frame and the range of the rows."""
    definition, size = definition.full, jax.tree.map(jnp.abs, statistic)
    if prior is None:
        return statistic, size, frame, *ends, mass
    count = jnp.asarray(prior.count)
    count = jnp.where(jnp.isfinite(count) & (count >= 0), count, jnp.nan)
    total = mass + count

    def joined(real: PyTree, imagined: PyTree) -> PyTree:
        return jax.tree.map(lambda t, s: mass / total * t + count / total * s, real, imagined)

    # The prior's moments are raw, so they bring their rounding into the frame with them.
    imagined, _ = restate(definition, prior.statistic, mass, frame.inverse())
    magnitudes = jax.tree.map(jnp.abs, (prior.statistic, frame.inverse()))
    imagined_size, _ = restate(definition, magnitudes[0], mass, magnitudes[1])
    size = joined(size, jax.tree.map(jnp.abs, imagined_size))
    far = jnp.full_like(ends[0], jnp.inf)
    improper = (
        definition.boundary.reached(prior.statistic, far, -far) if definition.boundary else False
    )
    far = jnp.where(improper, far, jnp.nan)
    low, high = select(count == 0, ends, (far, -far))
    return joined(statistic, imagined), size, frame, low, high, total
