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
Kind = Literal["shift", "scale", "scale by least", "scale by greatest", "affine"]
SCALINGS = ("scale", "scale by least", "scale by greatest")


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
        kind: the changes under which the family is closed; or a tuple, with one for each column.
            The scale is the data's mean, or the end of their range that rules the mean of T.
        params: `(params, shift, scale)` to its named parameters.
        statistic: `(mean T, shift, scale)` to its mean T.
        location: named parameters to a typical observation.
        log_base_measure: `(mean T, shift, scale)` to the rise in its mean log h.
    """

    kind: Kind | tuple[Kind | None, ...]
    params: Callable[[Params, Array, Array], Params]
    statistic: Callable[[PyTree, Array, Array], PyTree]
    location: Callable[[Params], Array]
    log_base_measure: Callable[[PyTree, Array, Array], Any] = lambda t, shift, scale: 0.0

    def without_stretch(self) -> "Centring":
        """For a frame that is chosen from a location alone."""
        kinds = self.kind if isinstance(self.kind, tuple) else (self.kind,)
        kinds = tuple("shift" if kind == "affine" else kind for kind in kinds)
        return self._replace(kind=kinds if isinstance(self.kind, tuple) else kinds[0])  # type: ignore[arg-type]


def frame_of(
    centring: Centring | None,
    centre: Float[Array, "*event"],
    low: Float[Array, "*event"],
    high: Float[Array, "*event"],
) -> Frame:
    """The frame of data with this mean and range. It is a function of these to the last bit."""
    data = lax.stop_gradient((centre, low, high))  # the fit does not depend on it
    if centring is None or not isinstance(centring.kind, tuple):
        return _frame(centring and centring.kind, *data)  # type: ignore[arg-type]
    columns = map(_frame, centring.kind, *data)
    return Frame(*map(jnp.stack, zip(*columns, strict=True)))


def _frame(kind: Kind | None, centre: Array, low: Array, high: Array) -> Frame:
    zero, one = jnp.zeros_like(centre), jnp.ones_like(centre)
    if kind is None:
        return Frame(zero, one)
    if kind == "shift":
        return Frame(centre, one)
    if kind == "affine":
        shift, scale = centre, jnp.where(high > low, high - low, jnp.abs(centre))
    else:
        # No value may underflow or overflow once it is divided.
        headroom = 2.0 ** (jnp.finfo(centre.dtype).maxexp - 8)
        if kind == "scale by least":
            centre = jnp.where((low > 0) & (low < high), jnp.maximum(low, high / headroom), centre)
        elif kind == "scale by greatest":
            centre = jnp.where(low < high, high, centre)
        shift, scale = zero, jnp.where(low > 0, jnp.minimum(centre, low * headroom), centre)
    return Frame(shift, jnp.where(scale > 0, scale, 1))
