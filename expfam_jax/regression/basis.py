"""An orthonormal basis for the columns of one design, and which columns are aliased."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from expfam_jax.core.sharding import Across, pooled
from expfam_jax.numerics import triangular
from expfam_jax.numerics.loops import anywhere
from expfam_jax.regression.rows import Rows

_FAR_OUT = 100  # times a column's typical size
_MAX_PASSES = 10


class Basis(NamedTuple):
    """β is `matrix` times the coordinates. It is upper triangular, so order is kept."""

    matrix: Float[Array, "p p"] | None  # None leaves the design as it is
    kept: Bool[Array, " p"]
    aliases: (
        Float[Array, "p p"] | None
    )  # for a column that is not kept, a β that gives |Xβ| < 1 by rounding
    sizes: Float[Array, " p"] | None  # of the columns
    growth: Float[Array, ""]  # how much the basis magnifies the rounding of the design


def orthogonalise(
    x: Float[Array, "n p"],
    kept_rows: Bool[Array, " n"],
    penalised: Bool[Array, " p"] | None,
    across: Across | None = None,
) -> tuple[Basis, Float[Array, " n"]]:
    """The basis, and the weights of the rows under which it is orthonormal.

    Far-out rows are weighted down, or they would make all the others look alike. A Gram matrix
    loses half the digits, so a column that one pass cannot resolve waits for the next, which sees
    only what is left of it. `penalised` columns are identified by their penalty.
    """
    p, info = x.shape[1], jnp.finfo(x.dtype)
    resolved, aliased = (3e-5, 256 * info.eps) if info.bits == 64 else (1e-2, 2 * info.eps)
    x = jnp.where(kept_rows[:, None], x, 0)
    sums = jnp.log2(jnp.where(x != 0, jnp.abs(x), 1)).sum(0), (x != 0).sum(0), kept_rows.sum()
    logs, entries, count = pooled(across, sums)
    typical, count = logs / jnp.maximum(entries, 1), jnp.maximum(count, 1).astype(x.dtype)
    unit = jnp.ldexp(jnp.ones(p, x.dtype), -typical.round().astype(jnp.int32))
    damping = 1 / jnp.maximum(jnp.abs(x * unit).max(1) / _FAR_OUT, 1)
    scaled = x * unit * damping[:, None]
    sizes = jnp.sqrt(pooled(across, (scaled**2).sum(0)) / count)
    if penalised is not None:
        sizes = jnp.where(penalised & (sizes == 0), 1, sizes)

    def gram(matrix: Array) -> Array:
        def of(rows: Rows) -> Array:
            return rows.replace(x=rows.x @ matrix).gram(jnp.ones_like(rows.t)[None])

        found = Rows(scaled, damping[None], None, None, across=across).total(of) / count
        extra = 0 * matrix if penalised is None else (penalised * sizes)[:, None] * matrix
        return found if penalised is None else found + extra.T @ extra

    def refine(state: Any) -> Any:
        passes, matrix, alive, _ = state
        products = gram(matrix)
        lengths, rounding = jnp.sqrt(jnp.diagonal(products)), aliased * (sizes @ jnp.abs(matrix))
        alive &= lengths > rounding
        found = triangular.reduce(products, alive, jnp.maximum(resolved * lengths, rounding))
        change = jnp.where(found.kept, found.root, jnp.where(alive, found.unit, jnp.eye(p)))
        return passes + 1, matrix @ change.astype(x.dtype), alive, alive & ~found.kept

    everything = jnp.ones(p, bool)
    _, matrix, kept, waiting = lax.while_loop(
        lambda state: anywhere(state[3]) & (state[0] < _MAX_PASSES),
        refine,
        (jnp.int32(0), jnp.eye(p, dtype=x.dtype), everything, everything),
    )
    growths = sizes @ jnp.abs(matrix)
    growth = jnp.where(waiting, jnp.inf, growths * kept).max()
    matrix = unit[:, None] * matrix
    aliases = jnp.where(kept, 0, matrix / jnp.where(growths > 0, growths * info.eps**0.5, 1e-18))
    return Basis(matrix * kept, kept, aliases, sizes / unit, growth), damping**2
