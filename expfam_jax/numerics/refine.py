"""The root of one equation, for a closed form that symmetry has reduced to that.

This is no second `core.newton`. It has no objective, safeguard, tolerance or status: the caller
proves that plain steps converge from its start. So it is a function like `log` or `digamma`, exact
to rounding, a few operations to compile, and usable on one number inside `vmap` and `grad`.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from expfam_jax.numerics.slopes import with_slope

_MAX_STEPS = 30  # reached only where rounding makes the steps wander

_Number = Float[Array, ""]


def as_root(
    function: Callable[[Float[Array, "*shape"]], Float[Array, "*shape"]],
    root: Float[Array, "*shape"],
) -> Float[Array, "*shape"]:
    """`root`, with the derivatives of the exact root of an elementwise function."""
    return lax.custom_root(
        function, root, lambda _, at: at, lambda line, y: y / line(jnp.ones_like(y))
    )


def refine(function: Callable[[_Number], _Number], start: _Number) -> _Number:
    """The positive root of a function on which Newton's method converges from `start`.

    Its derivatives in whatever `function` closes over are those of the exact root.
    """
    # A step leaves an error of about its square.
    small = jnp.finfo(start.dtype).eps ** 0.5 / 4

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, x, _ = state
        value, slope = lax.stop_gradient(with_slope(function, x))
        return count + 1, x - value / slope, x

    def moving(state: tuple[Array, Array, Array]) -> Array:
        count, x, previous = state
        return (jnp.abs(x - previous) > small * x) & (count < _MAX_STEPS)

    start = lax.stop_gradient(start)
    return as_root(function, lax.while_loop(moving, step, (jnp.int32(0), start, -start))[1])
