"""Many small vectors and symmetric matrices at once, with the batch on the last axis.

With the batch last, each step is a vector operation across fits. That is several times faster
than batched LAPACK until the matrices have a few dozen rows.

Up to four entries, a vector is a list of arrays over the fits and a matrix a list of such rows:
XLA vectorises those well, and an axis of length 2 badly. Longer ones are single arrays. Code that
uses `entrywise` and the functions here serves both forms.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from expfam_jax.numerics import backend, definite, triangular

Vector = Any  # Float[Array, "d fits"], or a list of its rows
Matrix = Any  # Float[Array, "d d fits"], or a list of lists of its entries

_LISTED = 4
_UNROLLED = 8
_SWEPT = 24  # past this many rows, LAPACK wins

entrywise = jax.tree.map


def join(parts: list[Float[Array, "_ fits"]]) -> Vector:
    """The vector of all the rows of `parts`."""
    listed = sum(map(len, parts)) <= _LISTED
    return [row for part in parts for row in part] if listed else jnp.concatenate(parts)


def stack(parts: Vector | Matrix) -> Float[Array, "d *rest"]:
    """A vector or matrix as one array."""
    return jnp.stack([stack(part) for part in parts]) if isinstance(parts, list) else parts


def total(terms: Vector) -> Float[Array, " fits"]:
    return sum(terms[1:], terms[0]) if len(terms) <= _SWEPT else terms.sum(0)


def add_entries(x: Float[Array, "*event"]) -> Float[Array, ""]:
    """`x.sum()` for one member of a `vmap`, under which a short axis is reduced slowly."""
    return total(list(x.ravel())) if 0 < x.size <= _UNROLLED else x.sum()


def add_along(x: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """`x.sum(axis)`, for an axis that may be short."""
    return total(jnp.unstack(x, axis=axis)) if 0 < x.shape[axis] <= _SWEPT else x.sum(axis)


def long_product(a: Float[Array, "p n"], b: Float[Array, "n q"]) -> Float[Array, "p q"]:
    """`a @ b`, for an n that may be in the millions."""
    piece = backend.current().summed
    if piece is None or len(b) <= 2 * piece:
        return a @ b
    whole = len(b) - len(b) % piece
    pieces = a[:, :whole].reshape(len(a), -1, piece), b[:whole].reshape(-1, piece, b.shape[1])
    found = jnp.einsum("pcn,cnq->cpq", *pieces).sum(0)
    return found if whole == len(b) else found + a[:, whole:] @ b[whole:]


def every(truths: Vector) -> Bool[Array, " fits"]:
    return total(entrywise(lambda truth: (~truth).astype(jnp.int32), truths)) == 0


def dot(u: Vector, v: Vector) -> Float[Array, " fits"]:
    return total(entrywise(operator.mul, u, v))


def times(symmetric: Matrix, v: Vector) -> Vector:
    """The product. The entries of `v` may have further axes before that of the fits."""
    if isinstance(v, list):
        return [dot(row, v) for row in symmetric]
    if v.ndim > 2:
        return jnp.einsum("def,e...f->d...f", symmetric, v)
    return total(symmetric * v[:, None])


def diagonal(matrix: Matrix) -> Vector:
    if isinstance(matrix, list):
        return [row[k] for k, row in enumerate(matrix)]
    return triangular.diagonal(matrix)


def columns(linear: Callable[[Vector], Any], like: Vector) -> Any:
    """A linear map applied to each unit vector, gathered along a new first axis (or list)."""
    if isinstance(like, list):
        units = range(len(like))
        return [linear([jnp.full_like(like[0], j == k) for j in units]) for k in units]
    basis = jnp.eye(len(like), dtype=like.dtype)
    return jax.vmap(lambda unit: linear(jnp.broadcast_to(unit[:, None], like.shape)))(basis)


def _sweep(matrix: Matrix, floor: Vector) -> tuple[Matrix, Vector]:
    """Gauss-Jordan inversion that leaves out each row whose pivot is not above its floor."""
    rows = range(len(matrix))
    if isinstance(matrix, list):
        upper, kept = {(i, j): matrix[i][j] for i in rows for j in rows[i:]}, []
        for k in rows:
            kept.append(upper[k, k] > floor[k])
            reciprocal = jnp.where(kept[k], 1 / upper[k, k], 0)
            column = [-1 if i == k else upper[min(i, k), max(i, k)] for i in rows]
            upper = {
                (i, j): (0 if k in (i, j) else entry) - column[i] * (column[j] * reciprocal)
                for (i, j), entry in upper.items()
            }
        return [[-upper[min(i, j), max(i, j)] for j in rows] for i in rows], kept

    def eliminate(k: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        swept, kept = state
        here, pivot = jnp.arange(len(matrix))[:, None] == k, swept[k, k]
        keep, column = pivot > floor[k], jnp.where(here, -1, swept[k])
        column, scaled = backend.unfused((column, column * jnp.where(keep, 1 / pivot, 0)))
        rest = jnp.where(here[:, None] | here[None], 0, swept)
        return rest - column[:, None] * scaled[None], kept | (here & keep)

    swept, mask = lax.fori_loop(0, len(matrix), eliminate, (matrix, jnp.zeros(floor.shape, bool)))
    return -swept, mask


def independent_rows(matrix: Float[Array, "d d"], rounding: float = 0) -> Bool[Array, " d"]:
    """The rows of one covariance matrix that earlier rows do not determine, to rounding."""
    floor = (rounding or 16 * len(matrix) * jnp.finfo(matrix.dtype).eps) * jnp.abs(
        jnp.diagonal(matrix)
    )
    return _sweep(matrix[..., None], floor[:, None])[1][:, 0]


def inverse(matrix: Matrix, free: Vector) -> Matrix:
    """The inverse on the `free` rows and zero elsewhere; NaN unless that is positive definite."""
    if len(matrix) <= _SWEPT:
        floor = entrywise(
            lambda a, free: jnp.where(free, 4 * jnp.finfo(a.dtype).eps * jnp.abs(a), jnp.inf),
            diagonal(matrix),
            free,
        )
        result, kept = _sweep(matrix, floor)
        is_definite = every(entrywise(operator.eq, kept, free))
        return entrywise(lambda a: jnp.where(is_definite, a, jnp.nan), result)

    def invert(matrix: Array, free: Array) -> Array:
        both, eye = free[:, None] & free, jnp.eye(len(matrix), dtype=matrix.dtype)
        return definite.inverse(jnp.where(both, matrix, eye)) * both

    return jax.vmap(invert, in_axes=-1, out_axes=-1)(matrix, free)
