"""The variable y in which an interval is the whole line, so that its ends may be singular."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def _is_finite(end: Any) -> bool:
    """An end that is traced counts as finite: the choice of chart has to be static."""
    return isinstance(end, jax.core.Tracer) or math.isfinite(end)


class Chart(NamedTuple):
    """y = log(x − low) − log(high − x), without the term of an end that is None; or else y = x."""

    low: Any = None
    high: Any = None

    @classmethod
    def between(cls, low: Any, high: Any, dtype: Any) -> "Chart":
        return cls(*(jnp.asarray(end, dtype) if _is_finite(end) else None for end in (low, high)))

    @property
    def is_identity(self) -> bool:
        return self.low is None and self.high is None

    def y(self, x: Float[Array, "*b"]) -> Float[Array, "*b"]:
        """Infinite at the ends, where its derivative is then 0."""
        if self.is_identity:
            return x

        def log(gap: Array) -> Array:
            regular = (gap > 0) & (gap < jnp.inf)
            inside = jnp.log(jnp.where(regular, gap, 1))
            return jnp.where(regular, inside, jnp.where(gap > 0, jnp.inf, -jnp.inf))

        above = jnp.zeros_like(x) if self.low is None else log(x - self.low)
        return above - (0 if self.high is None else log(self.high - x))

    def inner_ends(self, dtype: Any, steps: float = 1) -> tuple[Array, Array]:
        """The outermost numbers of the open interval, or ones `steps` times as far inside."""
        info = jnp.finfo(dtype)

        def inside(end: Any, inward: int) -> Array:
            if end is None:
                return jnp.asarray(-inward * (info.max / 4 / steps), dtype)
            gap = jnp.maximum(info.eps * jax.lax.stop_gradient(jnp.abs(end)), 4 * info.tiny)
            return end + inward * steps * gap

        return inside(self.low, 1), inside(self.high, -1)

    def x(self, y: Float[Array, "*b"]) -> tuple[Float[Array, "*b"], Float[Array, "*b"]]:
        """The number of the open interval that is nearest to y's, and log dx/dy."""
        if self.is_identity:
            return y, jnp.zeros_like(y)
        if self.high is None:
            x, log_slope = self.low + jnp.exp(y), y
        elif self.low is None:
            x, log_slope = self.high - jnp.exp(-y), -y
        else:
            outward, width = jnp.where(y < 0, y, -y), self.high - self.low
            odds = jnp.exp(outward)
            gap = width * odds / (1 + odds)
            x = jnp.where(y < 0, self.low + gap, self.high - gap)
            log_slope = jnp.log(width) + outward - 2 * jnp.log(1 + odds)
        first, last = self.inner_ends(y.dtype)
        return jnp.where(x < first, first, jnp.where(x > last, last, x)), log_slope
