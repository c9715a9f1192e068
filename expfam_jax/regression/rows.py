"""The rows of one fit, and sums over them. A block of fits is the same with a leading axis."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from expfam_jax.regression.models import ByRow, Limit, Weights

_CHUNK = 2048  # rows that are summed at once: they stay in cache, and float32 keeps its digits
_PRODUCTS = 2**18  # the most entries of xxᵀ to hold at once


def each(function: Callable[..., PyTree], *trees: PyTree) -> Any:
    """`function` for each fit of a block. What leads with an axis of length 1 stays shared."""
    leaves, structure = jax.tree.flatten(trees)
    axes = [None if len(leaf) == 1 else 0 for leaf in leaves]
    leaves = [leaf[0] if axis is None else leaf for leaf, axis in zip(leaves, axes, strict=True)]
    if 0 not in axes:
        return jax.tree.map(lambda a: a[None], function(*structure.unflatten(leaves)))
    return jax.vmap(lambda *flat: function(*structure.unflatten(flat)), axes)(*leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    x: Float[Array, "n p"]
    t: Float[Array, "outcomes n"]
    weight: Float[Array, " n"] | None  # frequency × precision; 0 for a row that is out
    offset: ByRow | None
    limit: Limit = None
    # Many fits share x, so all their Hessians are one product with the entries of xxᵀ.
    packed: bool = dataclasses.field(default=False, metadata={"static": True})

    def replace(self, **fields: Any) -> "Rows":
        return dataclasses.replace(self, **fields)

    @property
    def kept(self) -> Array:
        return jnp.ones(self.x.shape[:-1], bool) if self.weight is None else self.weight > 0

    def weigh(self, terms: Float[Array, "... n"]) -> Float[Array, "... n"]:
        return terms if self.weight is None else terms * self.weight

    def predict(self, point: Float[Array, " d"]) -> ByRow:
        """Without the offset. `point` holds the coefficients of each predictor in turn."""
        return point.reshape(-1, self.x.shape[1]) @ self.x.T

    def moment(self, values: ByRow) -> Float[Array, " d"]:
        return (self.weigh(values) @ self.x).ravel()

    def gram(self, weights: Weights) -> Float[Array, "d d"]:
        weights, (k, p) = self.weigh(weights), (len(weights), self.x.shape[1])
        if k == 1 and not self.packed:
            return (self.x * weights[0, 0, :, None]).T @ self.x
        (first, second, pair), (left, right, entry) = _triangle(k), _triangle(p)
        sums = weights[first, second] @ (self.x[:, left] * self.x[:, right])
        place = pair[:, None, :, None] * len(left) + entry[:, None]
        return sums.ravel()[place.reshape(k * p, k * p)]

    def total(self, function: Callable[["Rows"], PyTree]) -> PyTree:
        """The sum of `function` over chunks of rows. It must ignore those of weight 0."""
        n, p = self.x.shape
        packs = self.packed or len(self.t) > 1
        chunk = min(_CHUNK, max(64, 2 * _PRODUCTS // p**2)) if packs else _CHUNK
        if n <= 2 * chunk:
            return function(self)

        @jax.jit
        def part(begin: Array) -> PyTree:
            start = jnp.minimum(begin, n - chunk)  # the last chunk steps back over its neighbour
            rows = jax.tree.map(
                lambda a: lax.dynamic_slice_in_dim(a, start, chunk, -1), self.replace(x=None)
            )
            weight = rows.weigh((start + jnp.arange(chunk) >= begin).astype(self.x.dtype))
            x = lax.dynamic_slice_in_dim(self.x, start, chunk)
            return function(rows.replace(x=x, weight=weight))

        def add(sums: PyTree, begin: Array) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, sums, part(begin)), None

        begins = jnp.arange(0, n, chunk)
        zeros = jax.tree.map(jnp.zeros_like, part.eval_shape(begins[0]))
        return lax.scan(add, zeros, begins)[0]


@functools.cache
def _triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row and column of each entry of an upper triangle, and the entry for each pair."""
    rows, columns = np.triu_indices(size)
    place = np.zeros((size, size), np.int32)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return rows, columns, place
