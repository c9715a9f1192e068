"""The rows of one fit, and sums over them. A block of fits is the same with a leading axis."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from expfam_jax.core.batching import workers
from expfam_jax.core.blocks import add, fold
from expfam_jax.core.sharding import Across, pooled
from expfam_jax.numerics import backend
from expfam_jax.numerics.linalg import add_along, long_product
from expfam_jax.regression.models import ByRow, Limit, Weights

_CHUNK = 2048  # rows that one core sums at once: they stay in cache, and float32 keeps its digits
_PRODUCTS = 2**18  # the most entries of xxᵀ to hold at once


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    x: Float[Array, "n p"]
    t: Float[Array, "outcomes n"]
    weight: Float[Array, " n"] | None  # frequency × precision; 0 for a row that is out
    offset: ByRow | None
    limit: Limit = None
    stride: Int[Array, ""] | None = None  # sums are estimated from every so many chunks
    across: Across | None = None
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

    def system(self, values: ByRow, weights: Weights) -> tuple[Array, Float[Array, "d d"]]:
        """The sums of x · values and of xxᵀ · weights."""
        values, weights = self.weigh(values), self.weigh(weights)
        (n, p), k = self.x.shape, len(weights)
        if k == 1 and not self.packed:
            # One product gives both. XLA hands the parts of a batched one to different cores.
            left = jnp.concatenate([self.x * weights[0].T, values.T], axis=1)
            if not backend.current().is_host:
                both = long_product(left.T, self.x)
                return both[-1], both[:-1]
            parts = (a.reshape(-1, n if n % _CHUNK else _CHUNK, a.shape[1]) for a in (left, self.x))
            both = add_along(jnp.einsum("cnp,cnq->cpq", *parts), 0)
            return both[-1], both[:-1]
        # Without the barrier, XLA folds a later transpose into the product and slows it fivefold.
        moment = backend.unfused(long_product(values, self.x)).ravel()
        (first, second, pair), (row, column, entry) = _triangle(k), _triangle(p)
        sums = long_product(weights[first, second], self.x[:, row] * self.x[:, column])
        place = pair[:, None, :, None] * len(row) + entry[:, None]
        return moment, sums.ravel()[place.reshape(k * p, k * p)]

    def gram(self, weights: Weights) -> Float[Array, "d d"]:
        return self.system(jnp.zeros_like(weights[0]), weights)[1]

    @property
    def chunk(self) -> int:
        p, k, at_once = self.x.shape[-1], self.t.shape[-2], backend.current().rows_at_once
        if self.packed or k > 1:
            return at_once(min(_CHUNK, max(64, 2 * _PRODUCTS // p**2)), p**2 + k**2)
        return at_once(_CHUNK * min(workers(), 8), 2 * p)

    def total(self, function: Callable[["Rows"], PyTree], join: Any = None) -> PyTree:
        """The sum of `function` over chunks of rows. It must ignore those of weight 0."""
        chunk, stride = self.chunk, 1 if self.stride is None else self.stride
        if len(self.x) <= 2 * chunk:
            return pooled(self.across, function(self), join)

        def part(start: Array, fresh: Array) -> PyTree:
            rows = self.replace(x=None, stride=None)
            rows = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, chunk, -1), rows)
            x = backend.unfused(lax.dynamic_slice_in_dim(self.x, start, chunk))
            return function(rows.replace(x=x, weight=rows.weigh((stride * fresh).astype(x.dtype))))

        found = fold(part, len(self.x), chunk, stride=stride, join=join or add)
        return pooled(self.across, found, join)


def _triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row and column of each entry of an upper triangle, and the entry for each pair."""
    rows, columns = np.triu_indices(size)
    place = np.zeros((size, size), np.int32)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return rows, columns, place
