"""Many small symmetric matrices at once, with the batch on the last axis.

With the batch last, each step is a vector operation across fits. That is several times faster
than batched LAPACK until the matrices have a few dozen rows.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

_UNROLLED = 4  # up to this many rows, loops are written out so that XLA fuses them
_SWEPT = 24  # past this many rows, LAPACK wins


def total(terms: Float[Array, "d *rest"]) -> Float[Array, "*rest"]:
    """The sum over the first axis."""
    return sum(terms[1:], terms[0]) if len(terms) <= _SWEPT else terms.sum(0)


def dot(u: Float[Array, "d fits"], v: Float[Array, "d fits"]) -> Float[Array, " fits"]:
    return total(u * v)


def times(symmetric: Float[Array, "d d fits"], v: Float[Array, "d fits"]) -> Float[Array, "d fits"]:
    return total(symmetric * v[:, None])


def diagonal(matrix: Float[Array, "d d fits"]) -> Float[Array, "d fits"]:
    return matrix.reshape(-1, matrix.shape[-1])[:: len(matrix) + 1]


def _sweep(
    matrix: Float[Array, "d d fits"], floor: Float[Array, "d fits"]
) -> tuple[Float[Array, "d d fits"], Bool[Array, "d fits"]]:
    """Gauss-Jordan inversion that leaves out each row whose pivot is not above its floor."""
    rows = jnp.arange(len(matrix))[:, None]

    def eliminate(k: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        swept, kept = state
        here, pivot = rows == k, swept[k, k]
        keep = pivot > floor[k]
        column = jnp.where(here, -1, swept[k])
        rest = jnp.where(here[:, None] | here[None], 0, swept)
        update = column[:, None] * (column * jnp.where(keep, 1 / pivot, 0))[None]
        return rest - update, kept | (here & keep)

    state = matrix, jnp.zeros(floor.shape, bool)
    if len(matrix) <= _UNROLLED:
        for k in range(len(matrix)):
            state = eliminate(k, state)
    else:
        state = lax.fori_loop(0, len(matrix), eliminate, state)
    return -state[0], state[1]


def independent_rows(matrix: Float[Array, "d d fits"]) -> Bool[Array, "d fits"]:
    """The rows of a covariance matrix that earlier rows do not determine, to rounding."""
    slack = 16 * len(matrix) * jnp.finfo(matrix.dtype).eps
    return _sweep(matrix, slack * jnp.abs(diagonal(matrix)))[1]


def inverse(
    matrix: Float[Array, "d d fits"], free: Bool[Array, "d fits"]
) -> Float[Array, "d d fits"]:
    """The inverse on the `free` rows and zero elsewhere; NaN unless that is positive definite."""
    if len(matrix) <= _SWEPT:
        floor = 4 * jnp.finfo(matrix.dtype).eps * jnp.abs(diagonal(matrix))
        result, kept = _sweep(matrix, jnp.where(free, floor, jnp.inf))
        return jnp.where(total((kept != free).astype(matrix.dtype)) > 0, jnp.nan, result)

    def invert(matrix: Array, free: Array) -> Array:
        both, eye = free[:, None] & free, jnp.eye(len(matrix), dtype=matrix.dtype)
        factor = jax.scipy.linalg.cho_factor(jnp.where(both, matrix, eye))
        return jax.scipy.linalg.cho_solve(factor, eye) * both

    return jax.vmap(invert, in_axes=-1, out_axes=-1)(matrix, free)
