"""One symmetric matrix: its packed triangle and, if it is positive definite, its factors.

Under `vmap`, LAPACK is called once per matrix, which for a tiny one costs many times the
arithmetic. So a small matrix is taken apart, and each step on an entry becomes a vector operation
across the batch. Only the upper triangle is read, and all is NaN unless the matrix is definite.
"""

import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from expfam_jax.numerics import backend

_UNROLLED = 5  # rows: the code grows as their cube, and the time to compile it faster still
_LARGEST = 4096  # rows: past this, one fit's copies of the matrix fill gigabytes

_Entries = dict[tuple[int, int], Float[Array, ""]]


def _upper(rows: int) -> list[tuple[int, int]]:
    return [(i, j) for i in range(rows) for j in range(i, rows)]


def _triangle(rows: int) -> tuple[np.ndarray, ...]:
    if rows > _LARGEST:
        raise ValueError(
            f"A covariance matrix is limited to {_LARGEST:,} rows, and this one would have "
            f"{rows:,}. Are the observations on the last axis, and not their entries?"
        )
    return np.triu_indices(rows)


def side(packed: Float[Array, " packed"]) -> int:
    """The number of rows of the matrix that has this triangle."""
    return math.isqrt(2 * len(packed))


def pack(matrix: Float[Array, "k k"]) -> Float[Array, " packed"]:
    """The upper triangle, by rows."""
    if len(matrix) > _UNROLLED:
        return matrix[_triangle(len(matrix))]
    return jnp.stack([matrix[place] for place in _upper(len(matrix))])


def packed_outer(x: Float[Array, " k"]) -> Float[Array, " packed"]:
    """The upper triangle of xxᵀ."""
    if len(x) > _UNROLLED:
        return operator.mul(*(x[index] for index in _triangle(len(x))))
    return jnp.stack([x[i] * x[j] for i, j in _upper(len(x))])


def unpack(packed: Float[Array, " packed"]) -> Float[Array, "k k"]:
    upper = _triangle(side(packed))
    place = np.zeros((side(packed),) * 2, np.int32)
    place[upper] = np.arange(len(packed))
    place = np.maximum(place, place.T)
    if len(place) > _UNROLLED:
        return packed[place]
    entries = list(packed)
    return jnp.stack([jnp.stack([entries[n] for n in row]) for row in place])


def _eliminate(matrix: Float[Array, "k k"]) -> tuple[_Entries, list[Float[Array, ""]]]:
    """U above its unit diagonal, and the diagonal D, such that the matrix is UᵀDU."""
    rows = len(matrix)
    rest = {place: matrix[place] for place in _upper(rows)}
    unit, diagonal = {}, []
    for k in range(rows):
        diagonal.append(jnp.where(rest[k, k] > 0, rest[k, k], jnp.nan))
        reciprocal = 1 / diagonal[k]
        for i in range(k + 1, rows):
            unit[k, i] = rest[k, i] * reciprocal
            for j in range(i, rows):
                rest[i, j] -= unit[k, i] * rest[k, j]
    return unit, diagonal


def _mirrored(matrix: Float[Array, "k k"]) -> Float[Array, "k k"]:
    return jnp.triu(matrix) + jnp.triu(matrix, 1).T


# The derivatives of these two are matrix products.
@jax.custom_jvp
@backend.calls_lapack
def _large_log_det(matrix: Float[Array, "k k"]) -> Float[Array, ""]:
    return 2 * jnp.log(jnp.diagonal(jnp.linalg.cholesky(matrix))).sum()


@jax.custom_jvp
@backend.calls_lapack
def _large_solve(matrix: Float[Array, "k k"], right: Float[Array, "k m"]) -> Float[Array, "k m"]:
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), right)


@backend.full_precision()
def _inverse_times(matrix: Array, first: Array, second: Array | None = None) -> Array:
    return inverse(matrix) @ (first if second is None else first @ second)


_large_log_det.defjvps(lambda tangent, _, matrix: (inverse(matrix) * tangent).sum())
_large_solve.defjvps(
    lambda tangent, found, matrix, _: -_inverse_times(matrix, tangent, found),
    lambda tangent, _, matrix, __: _inverse_times(matrix, tangent),
)


def cholesky(matrix: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """The lower triangular L for which the matrix is LLᵀ."""
    rows = range(len(matrix))
    if len(rows) > _UNROLLED:
        return jnp.linalg.cholesky(_mirrored(matrix))
    unit, diagonal = _eliminate(matrix)
    roots = [jnp.sqrt(pivot) for pivot in diagonal]
    return jnp.array([[roots[j] * unit.get((j, i), int(i == j)) for j in rows] for i in rows])


def is_definite(matrix: Float[Array, "k k"], asymmetry: float) -> Bool[Array, ""]:
    """Whether it is finite, definite, and symmetric to `asymmetry` on the scale of correlations."""

    def agree(upper: Array, lower: Array, first: Array, second: Array) -> Array:
        return (upper - lower) / first * ((upper - lower) / second) < asymmetry**2

    if len(matrix) > _UNROLLED:
        diagonal = jnp.diagonal(matrix)
        symmetric = agree(matrix, matrix.T, diagonal[:, None], diagonal).all()
        return symmetric & jnp.isfinite(log_det(matrix))
    found = _eliminate(matrix)[1][-1] > 0
    for i, j in _upper(len(matrix)):
        entries = matrix[i, j], matrix[j, i], matrix[i, i], matrix[j, j]
        found &= matrix[i, i] < jnp.inf if i == j else agree(*entries)
    return found


def log_det(matrix: Float[Array, "k k"]) -> Float[Array, ""]:
    if len(matrix) > _UNROLLED:
        return _large_log_det(_mirrored(matrix))
    first, *rest = map(jnp.log, _eliminate(matrix)[1])  # their product could overflow
    return sum(rest, first)


def solve(matrix: Float[Array, "k k"], vector: Float[Array, " k"]) -> Float[Array, " k"]:
    if len(matrix) > _UNROLLED:
        return _large_solve(_mirrored(matrix), vector[:, None])[:, 0]
    (unit, diagonal), x = _eliminate(matrix), list(vector)
    for (i, j), entry in unit.items():
        x[j] -= entry * x[i]
    x = [entry * (1 / pivot) for entry, pivot in zip(x, diagonal, strict=True)]
    for (i, j), entry in reversed(unit.items()):
        x[i] -= entry * x[j]
    return jnp.stack(x)


def _inverse_entries(matrix: Float[Array, "k k"]) -> list[Float[Array, ""]]:
    """The inverse's upper triangle by rows, not yet stacked, for at most `_UNROLLED` rows."""
    (unit, diagonal), rows = _eliminate(matrix), len(matrix)
    found: _Entries = {}
    # From the last row up, by U M⁻¹ = D⁻¹U⁻ᵀ, whose right side is zero above the diagonal.
    for i, j in reversed(_upper(rows)):
        known = sum(unit[i, n] * found[min(n, j), max(n, j)] for n in range(i + 1, rows))
        found[i, j] = (1 / diagonal[i] if i == j else 0) - jnp.asarray(known)
    return [found[place] for place in _upper(rows)]


def inverse(matrix: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """The inverse, symmetric to the last bit."""
    if len(matrix) <= _UNROLLED:
        return unpack(jnp.stack(_inverse_entries(matrix)))
    eye = jnp.eye(len(matrix), dtype=matrix.dtype)
    found = _large_solve(_mirrored(matrix), eye)
    return (found + found.T) / 2


def _sums(
    entries: list[Float[Array, " n"]], weights: Float[Array, " n"]
) -> Float[Array, " packed"]:
    """Stacking the entries before the sum, or a tiny matrix product, takes twice as long."""
    return jnp.stack([(weights * entry).sum() for entry in entries])


def sum_of_outers(x: Float[Array, "n k"], weights: Float[Array, " n"]) -> Float[Array, " packed"]:
    """The upper triangle of Σ w xxᵀ."""
    if x.shape[1] > _UNROLLED:
        return pack((weights[:, None] * x).T @ x)
    return _sums([x[:, i] * x[:, j] for i, j in _upper(x.shape[1])], weights)


def sum_of_matrices(
    x: Float[Array, "n k k"], weights: Float[Array, " n"], *, inverted: bool
) -> Float[Array, " packed"]:
    """The upper triangle of Σ w x or, if `inverted`, of Σ w x⁻¹."""
    if x.shape[1] > _UNROLLED:
        return pack((weights[:, None, None] * (jax.vmap(inverse)(x) if inverted else x)).sum(0))
    if inverted:
        return _sums(jax.vmap(_inverse_entries)(x), weights)
    return _sums([x[:, i, j] for i, j in _upper(x.shape[1])], weights)
