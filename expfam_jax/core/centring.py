"""Fitting in the data's own frame, so that neither units nor an offset cost digits.

A family that is closed under x ↦ shift + scale · x is fitted to (x − shift) / scale, and the
answer is carried back.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

Params = dict[str, Array]


class Frame(NamedTuple):
    """The change of variable x = shift + scale · local."""

    shift: Float[Array, "*event"]
    scale: Float[Array, "*event"]

    def local(self, x: Float[Array, "*event"]) -> Float[Array, "*event"]:
        return (x - self.shift) * (1 / self.scale)  # one division for all the rows

    def within(self, outer: "Frame") -> "Frame":
        """The change from this frame's local variable to that of `outer`."""
        return Frame(outer.local(self.shift), self.scale / outer.scale)

    def inverse(self) -> "Frame":
        return Frame(-self.shift / self.scale, 1 / self.scale)


class Centring(NamedTuple):
    """What a family needs to say about the variable shift + scale · X, given the same about X.

    Attributes:
        kind: the changes under which the family is closed.
        params: `(params, shift, scale)` to its named parameters.
        statistic: `(mean T, shift, scale)` to its mean T.
        location: named parameters to a typical observation.
        log_base_measure: `(mean T, shift, scale)` to the rise in its mean log h.
    """

    kind: Literal["shift", "scale", "affine"]
    params: Callable[[Params, Array, Array], Params]
    statistic: Callable[[PyTree, Array, Array], PyTree]
    location: Callable[[Params], Array]
    log_base_measure: Callable[[PyTree, Array, Array], Any] = lambda t, shift, scale: 0.0


def frame_of(
    centring: Centring | None,
    centre: Float[Array, "*event"],
    low: Float[Array, "*event"],
    high: Float[Array, "*event"],
) -> Frame:
    """The frame of data with this mean and range. It is a function of these to the last bit."""
    centre, low, high = lax.stop_gradient((centre, low, high))  # the fit does not depend on it
    zero, one = jnp.zeros_like(centre), jnp.ones_like(centre)
    if centring is None:
        return Frame(zero, one)
    if centring.kind == "shift":
        return Frame(centre, one)
    if centring.kind == "affine":
        shift, scale = centre, jnp.where(high > low, high - low, jnp.abs(centre))
    else:
        # The least value must not underflow once it is divided.
        headroom = 2.0 ** (jnp.finfo(centre.dtype).maxexp - 8)
        shift, scale = zero, jnp.where(low > 0, jnp.minimum(centre, low * headroom), centre)
    return Frame(shift, jnp.where(scale > 0, scale, 1))
