"""Gram-Schmidt on a Gram matrix: the triangular basis in which that matrix is the identity.

Any axes after the first two are a batch, as in `linalg`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from expfam_jax.numerics import backend
from expfam_jax.numerics.loops import anywhere

_LOOPED = 24  # past this many rows, LAPACK goes first


class Reduced(NamedTuple):
    """Column k of `unit` is column k less its projection on the earlier ones that were kept."""

    unit: Float[Array, "d d *fits"]
    pivots: Float[Array, "d *fits"]  # its squared length
    kept: Bool[Array, "d *fits"]

    @property
    def root(self) -> Float[Array, "d d *fits"]:
        """The R for which RRᵀ is the inverse on the kept columns, and zero elsewhere."""
        return jnp.where(self.kept, self.unit * lax.rsqrt(jnp.where(self.kept, self.pivots, 1)), 0)

    @property
    def log_det(self) -> Float[Array, "*fits"]:
        return jnp.log(jnp.where(self.kept, self.pivots, 1)).sum(0)


def diagonal(matrix: Float[Array, "d d *fits"]) -> Float[Array, "d *fits"]:
    return matrix.reshape(len(matrix) ** 2, *matrix.shape[2:])[:: len(matrix) + 1]


def _by_loop(gram: Array, free: Array, noise: Array) -> Reduced:
    index = jnp.expand_dims(jnp.arange(len(gram)), range(1, gram.ndim - 1))

    def project(k: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Rows above k hold the basis so far, and the rest hold what is left of the matrix.
        table, kept = state
        column, pivot = jnp.where(index == k, 1, table[:, k]), table[k, k]
        rounding = jnp.where(index <= k, jnp.abs(column) * noise, 0).sum(0)
        keep = free[k] & (pivot > rounding**2)
        row = jnp.where(keep & (index > k), table[k] / jnp.where(keep, pivot, 1), 0)
        column, row = backend.unfused((column, row))
        rest = jnp.where((index == k)[:, None] & (index > k), 0, table)
        return rest - column[:, None] * row, kept | (index == k) & keep

    table, kept = lax.fori_loop(0, len(gram), project, (gram, jnp.zeros_like(free)))
    unit = jnp.where(index[:, None] < index, table, index[:, None] == index)
    return Reduced(unit, diagonal(table), kept)


def _by_lapack(gram: Array, free: Array, noise: Array) -> Reduced:
    if gram.ndim > 2:
        given = (jnp.moveaxis(a, -1, 0) for a in (gram, free, noise))
        found = backend.map_lapack(lambda one: _by_lapack(*one), tuple(given))
        return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), found)
    eye = jnp.eye(len(gram), dtype=gram.dtype)
    lower = jnp.linalg.cholesky(jnp.where(free[:, None] & free, gram, eye))
    lengths = jnp.diagonal(lower)
    unit = jax.scipy.linalg.solve_triangular(lower, eye, lower=True).T * lengths
    return Reduced(unit, lengths**2, free & (lengths > noise @ jnp.abs(unit)))


def reduce(
    gram: Float[Array, "d d *fits"],
    free: Bool[Array, "d *fits"],
    noise: Float[Array, "d *fits"] | None = None,
) -> Reduced:
    """Keep each `free` column whose length, once projected, is more than `noise` can explain.

    `noise` is the uncertainty in each column, by default that of the Gram matrix's own rounding.
    """
    if noise is None:
        noise = jnp.sqrt(jnp.finfo(gram.dtype).eps * jnp.abs(diagonal(gram)))
    free = jnp.broadcast_to(free, noise.shape)
    noise = lax.stop_gradient(jnp.where(free, noise, 0))
    if len(gram) <= _LOOPED:
        return _by_loop(gram, free, noise)
    found = _by_lapack(gram, free, noise)
    return lax.cond(
        anywhere(found.kept != free), lambda: _by_loop(gram, free, noise), lambda: found
    )
