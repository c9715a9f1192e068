"""What must be found by trial about a monotone function: its domain, limits and inverse.

It serves a user's link, and the mean ∇A of a family that has only its A. That may be a quadrature,
which takes seconds to compile at each place that calls it, so those places are few.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from expfam_jax.numerics.slopes import with_slope

_Rows = Float[Array, "*rows"]
_Function = Callable[[_Rows], _Rows]

_FAR = 2.0**30


def _bisect(
    probe: Callable[[_Rows], tuple[Array, _Rows]], near: _Rows, far: _Rows, blank: _Rows
) -> tuple[_Rows, _Rows, _Rows]:
    """The neighbouring floats between which `probe` turns false, and what it noted at the nearer.

    The first step tries `near` itself, and each later one finds one bit.
    """
    whole = jnp.dtype(f"int{8 * near.dtype.itemsize}")

    def to_float(rank: Array) -> _Rows:
        size = lax.bitcast_convert_type(jnp.abs(rank), near.dtype)
        return jnp.where(rank < 0, -size, size)

    def halve(step: int, state: Any) -> Any:
        near, far, noted = state
        middle = jnp.where(step == 0, near, (near >> 1) + (far >> 1) + (near & far & 1))
        found, note = lax.stop_gradient(probe(to_float(middle)))
        found |= step == 0
        return (
            jnp.where(found, middle, near),
            jnp.where(found, far, middle),
            jnp.where(found, note, noted),
        )

    ranks = (
        lax.bitcast_convert_type(jnp.abs(end), whole) * jnp.where(end < 0, -1, 1).astype(whole)
        for end in lax.stop_gradient((near, far))
    )
    first, second, noted = lax.fori_loop(0, 8 * near.dtype.itemsize + 1, halve, (*ranks, blank))
    return to_float(first), to_float(second), noted


class Reach(NamedTuple):
    anchor: Float[Array, ""]  # a plain point of the domain; NaN if none was found
    height: Float[Array, ""]  # of the function there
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
        values, slopes = with_slope(function, rungs)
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

        def probe(z: _Rows) -> tuple[Array, _Rows]:
            value, slope = with_slope(function, jnp.stack([z, (z + anchor) / 2]))
            return is_inside(z, value[0], slope[0]), value

        ends, _, (reached, halfway) = _bisect(probe, within, beyond, jnp.zeros((2, 2), dtype))
        rounding = 16 * jnp.finfo(dtype).eps * jnp.abs(reached - values[first])
        level = (jnp.abs(reached - halfway) <= rounding) & (ends != anchor)
        endless = level | (jnp.abs(ends) > _FAR)
        return lax.stop_gradient(cls(anchor, values[first], sign, ends, reached, endless))

    def hold(self, z: _Rows) -> _Rows:
        """z, or the end if it lies past an endless one; NaN outside the domain."""
        low, high = jnp.where(self.endless, self.ends, jnp.nan)
        return jnp.where(z < self.ends[0], low, jnp.where(z > self.ends[1], high, z))

    def invert(self, function: _Function, target: _Rows) -> tuple[_Rows, _Rows]:
        """The point nearest the anchor that reaches `target`, or else the end; and the slope."""
        anchor, rising = jnp.full_like(target, self.anchor), target > self.height
        far = jnp.where(rising == (self.sign > 0), self.ends[1], self.ends[0])

        def probe(z: _Rows) -> tuple[Array, _Rows]:
            value, slope = with_slope(function, z)
            return jnp.where(rising, value < target, value > target), slope

        return _bisect(probe, anchor, far, anchor)[1:]
