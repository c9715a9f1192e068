"""Newton's method in one unknown, for a likelihood equation that symmetry reduces to that."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_MAX_STEPS = 30  # reached only where rounding makes the steps wander

_Number = Float[Array, ""]


def refine(function: Callable[[_Number], _Number], start: _Number) -> _Number:
    """The positive root of a function on which Newton's method converges from `start`.

    Its derivatives in whatever `function` closes over are those of the exact root.
    """
    # A step leaves an error of about its square.
    small = jnp.finfo(start.dtype).eps ** 0.5 / 4

    def iterate(function: Callable[[_Number], _Number], start: _Number) -> _Number:
        def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, x, _ = state
            value, slope = jax.jvp(function, (x,), (jnp.ones_like(x),))
            return count + 1, x - value / slope, x

        def moving(state: tuple[Array, Array, Array]) -> Array:
            count, x, previous = state
            return (jnp.abs(x - previous) > small * x) & (count < _MAX_STEPS)

        return lax.while_loop(moving, step, (jnp.int32(0), start, -start))[1]

    return lax.custom_root(
        function, lax.stop_gradient(start), iterate, lambda line, y: y / line(jnp.ones_like(y))
    )
