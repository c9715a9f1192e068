"""A block of fits in an orthonormal basis of their columns."""

from typing import Literal

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from expfam_jax.core.blocks import each
from expfam_jax.regression.basis import Basis, orthogonalise
from expfam_jax.regression.block import Block, Fit, Given
from expfam_jax.regression.scoring import Free

# The design as it is, in one basis for the whole block, or in each fit's own.
Rotation = Literal["none", "shared", "own"]


def most_inflation(like: Array) -> float:
    """Beyond this, the rounding of the information would show in the standard errors."""
    return 1e7 if like.dtype.itemsize == 8 else 1e3


def in_basis(fit: Fit, matrix: Float[Array, "#fits p p"]) -> Fit:
    x = each(jnp.matmul, fit.rows.x, matrix)
    ridge = None if fit.ridge is None else each(jnp.matmul, fit.ridge, matrix)
    rows = fit.rows.replace(x=x, packed=fit.rows.packed and len(x) == 1)
    return fit._replace(rows=rows, ridge=ridge)


def rotate(rotation: Rotation, fit: Fit, given: Given) -> tuple[Fit, Basis, Array | None]:
    """The fit in its basis, the basis, and the damping of far-out rows."""
    if rotation == "none":
        return fit, Basis(None, given.columns, None, None, jnp.ones_like(given.tol)), None
    x, kept = fit.rows.x, fit.rows.kept
    penalised = None if given.l2 is None else given.l2 > 0
    if rotation == "shared":
        kept = kept.any(0, keepdims=True)
        penalised = None if penalised is None else penalised.any(0, keepdims=True)
    basis, damping = each(orthogonalise, lax.stop_gradient(x), kept, penalised, fit.rows.across)
    rows = fit.rows.replace(x=jnp.where(kept[..., None], x, 0))
    return in_basis(fit._replace(rows=rows), basis.matrix), basis, damping


def coordinates(block: Block, basis: Basis) -> Free:
    kept = jnp.tile(basis.kept, block.fit.model.predictors)
    return jnp.broadcast_to(kept, (len(block.valid), kept.shape[1]))
