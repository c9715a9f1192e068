"""What must be found by trial about a monotone function: its domain, limits and inverse.

It serves a user's link, and the mean ∇A of a family that has only its A.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

_Rows = Float[Array, "*rows"]
_Function = Callable[[_Rows], _Rows]

_FAR = 2.0**30


def _bisect(is_near: Callable[[_Rows], Array], near: _Rows, far: _Rows) -> tuple[_Rows, _Rows]:
    """The neighbouring floats between which `is_near` turns false. Each step finds one bit."""
    whole = jnp.dtype(f"int{8 * near.dtype.itemsize}")

    def to_float(rank: Array) -> _Rows:
        size = lax.bitcast_convert_type(jnp.abs(rank), near.dtype)
        return jnp.where(rank < 0, -size, size)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] >> 1) + (ends[1] >> 1) + (ends[0] & ends[1] & 1)
        found = is_near(to_float(middle))
        return jnp.where(found, middle, ends[0]), jnp.where(found, ends[1], middle)

    ranks = (
        lax.bitcast_convert_type(jnp.abs(end), whole) * jnp.where(end < 0, -1, 1).astype(whole)
        for end in lax.stop_gradient((near, far))
    )
    first, second = lax.fori_loop(0, 8 * near.dtype.itemsize, halve, tuple(ranks))
    return to_float(first), to_float(second)


class Reach(NamedTuple):
    anchor: Float[Array, ""]  # a plain point of the domain; NaN if none was found
    sign: Float[Array, ""]  # of the slope
    ends: Float[Array, "2"]  # of the domain, as far as floats show it
    values: Float[Array, "2"]  # there
    endless: Bool[Array, "2"]  # whether that end stands for infinity

    @classmethod
    def of(cls, function: _Function, dtype: np.dtype) -> "Reach":
        """`function` works entry by entry, and is not finite outside its domain."""
        # Whole numbers, since the stock gammaln is finite again between its poles.
        powers = [*range(13), 20, 40, jnp.finfo(dtype).maxexp - 8]
        rungs = jnp.asarray([0, *(s * 2.0**k for k in powers for s in (1, -1))], dtype)
        values, slopes = jax.jvp(function, (rungs,), (jnp.ones_like(rungs),))
        plain = jnp.isfinite(values + slopes) & (slopes != 0)
        first = plain.argmax()
        anchor, sign = jnp.where(plain.any(), rungs[first], jnp.nan), jnp.sign(slopes[first])

        def is_inside(z: _Rows, value: _Rows, slope: _Rows) -> Array:
            # Once the function has levelled out, rounding may give its slope either sign.
            turned = -sign * slope * jnp.abs(z - anchor) > 1e-3 * jnp.abs(value - values[first])
            return (
                jnp.isfinite(value) & ~turned & (sign * (value - values[first]) * (z - anchor) >= 0)
            )

        outward = jnp.asarray([[-1], [1]], dtype)
        failed = (outward * (rungs - anchor) > 0) & ~is_inside(rungs, values, slopes)
        beyond = jnp.where(failed, outward * rungs, rungs.max()).min(1, keepdims=True)
        within = jnp.where(outward * rungs < beyond, outward * rungs, -jnp.inf).max(1)
        within, beyond = outward[:, 0] * within, (outward * beyond)[:, 0]
        ends, _ = _bisect(
            lambda z: is_inside(z, *jax.jvp(function, (z,), (jnp.ones_like(z),))), within, beyond
        )
        reached, halfway = function(jnp.stack([ends, (ends + anchor) / 2]))
        rounding = 16 * jnp.finfo(dtype).eps * jnp.abs(reached - values[first])
        level = (jnp.abs(reached - halfway) <= rounding) & (ends != anchor)
        return lax.stop_gradient(cls(anchor, sign, ends, reached, level | (jnp.abs(ends) > _FAR)))

    def hold(self, z: _Rows) -> _Rows:
        """z, or the end if it lies past an endless one; NaN outside the domain."""
        low, high = jnp.where(self.endless, self.ends, jnp.nan)
        return jnp.where(z < self.ends[0], low, jnp.where(z > self.ends[1], high, z))

    def invert(self, function: _Function, target: _Rows) -> _Rows:
        """The point nearest the anchor at which `function` reaches `target`, or else the end."""
        anchor = jnp.full_like(target, self.anchor)
        rising = target > function(self.anchor)
        far = jnp.where(rising == (self.sign > 0), self.ends[1], self.ends[0])
        return _bisect(
            lambda z: jnp.where(rising, function(z) < target, function(z) > target), anchor, far
        )[1]
