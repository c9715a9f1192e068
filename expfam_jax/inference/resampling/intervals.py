"""Intervals from the estimates of resamples."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from expfam_jax.core.calculus import on_tangent
from expfam_jax.core.definition import Defined, Definition, Layout, each_fit, ravel
from expfam_jax.core.problem import publish
from expfam_jax.mle.uncertainty import Fitted
from expfam_jax.numerics import linalg


def _acceleration(function: Any, given: Definition, fit: Fitted) -> PyTree:
    definition, layout = given.within(fit.frame), Layout.of(fit.local)

    def quantity(flat: Array) -> PyTree:
        at = layout.unravel(flat)
        params, eta = publish(given, fit.frame, given.params(at), at)
        return params if function is None else jax.tree.map(jnp.asarray, function(eta))

    def partition(change: Array) -> Array:
        return on_tangent(definition, layout.unravel(change), fit.local)

    def skewness(slopes: Array) -> Array:
        direction = inverse @ (slopes / jnp.abs(slopes).max())
        second = jax.jacfwd(jax.jacfwd(lambda t: partition(t * direction)))
        variance, third = jax.jvp(second, (0 * fit.mass,), (1 + 0 * fit.mass,))
        return third / variance / jnp.sqrt(variance * fit.mass)

    information = jax.hessian(partition)(0 * ravel(fit.local))
    inverse = linalg.inverse(information[..., None], ravel(fit.free)[:, None])[..., 0]
    each_entry = jnp.vectorize(skewness, signature="(d)->()")
    return jax.tree.map(lambda a: each_entry(a) / 6, jax.jacfwd(quantity)(ravel(fit.local)))


def acceleration(function: Callable[..., Any] | None, family: Defined, fit: Fitted) -> PyTree:
    """Efron's, for a function of η or else the named parameters: a sixth of the skewness of the
    score, along the direction in which the quantity is hardest to estimate.
    """
    return each_fit(lambda definition, fit: _acceleration(function, definition, fit), family, fit)


def _at_shares(
    ordered: Float[np.ndarray, "... resamples"], known: np.ndarray, share: np.ndarray
) -> Float[np.ndarray, "... 2"]:
    position = np.clip(np.nan_to_num(share) * (known + 1) - 1, 0, np.maximum(known - 1, 0))
    below, above = (
        np.take_along_axis(ordered, side(position).astype(int), -1) for side in (np.floor, np.ceil)
    )
    between = below + (position % 1).astype(ordered.dtype) * (above - below)
    return np.where(np.isinf(below), below, np.where(np.isinf(above), above, between))


def interval(
    estimate: Float[np.ndarray, "..."],
    resampled: Float[np.ndarray, "... resamples"],
    acceleration: Float[np.ndarray, "..."] | None,
    tail: float,
) -> Float[np.ndarray, "... 2"]:
    """The percentile interval; with an `acceleration`, the bias-corrected and accelerated one.

    It is NaN where so many refits failed that they could have moved an end anywhere.
    """
    from scipy.special import ndtr, ndtri

    ordered, share = np.sort(resampled), np.array([tail, 1 - tail])
    known = np.count_nonzero(~np.isnan(ordered), -1)[..., None]
    with np.errstate(all="ignore"):
        if acceleration is not None:
            # On a lattice many resamples tie with the estimate, though only to rounding.
            near = np.abs(estimate[..., None]) * 16 * np.finfo(ordered.dtype).eps
            below, at_most = (
                np.count_nonzero(ordered < estimate[..., None] + side * near, -1, keepdims=True)
                for side in (-1, 1)
            )
            bias = ndtri((below + at_most + 1) / (2 * known + 2))
            z = bias + ndtri(share)
            stretch = np.maximum(1 - np.nan_to_num(acceleration)[..., None] * z, 0)
            share = ndtr(bias + z / stretch)
        ends = _at_shares(ordered, known, share)
    return np.where(known >= (1 - tail) * ordered.shape[-1], ends, np.nan)
