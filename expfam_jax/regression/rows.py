"""The rows of one fit, and sums over them. A block of fits is the same with a leading axis."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from expfam_jax.core.batching import next_power, workers
from expfam_jax.core.blocks import add, fold
from expfam_jax.core.sharding import Across, pooled
from expfam_jax.numerics import backend
from expfam_jax.numerics.linalg import add_along, long_product
from expfam_jax.regression.models import ByRow, Limit, Weights

_CHUNK = 2048  # rows that one core sums at once: they stay in cache, and float32 keeps its digits
_NARROW = 24  # columns, up to which they are weighted faster with the rows last
_WIDE = 64  # columns, from which it pays to leave a corner of the symmetric product out
_PRODUCTS = 2**18  # the most entries of xxᵀ to hold at once


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    x: Float[Array, "n p"]
    t: Float[Array, "outcomes n"]
    weight: Float[Array, " n"] | None  # frequency × precision; 0 for a row that is out
    offset: ByRow | None
    limit: Limit = None
    precision: Float[Array, " n"] | None = None  # for a sum that needs it apart from the weight
    stride: Int[Array, ""] | None = None  # sums are estimated from every so many chunks
    used: Int[Array, ""] | None = None  # all later rows are out, and sums skip them
    across: Across | None = None
    # Many fits share x, so all their Hessians are one product with the entries of xxᵀ.
    packed: bool = dataclasses.field(default=False, metadata={"static": True})
    fits: int = dataclasses.field(default=1, metadata={"static": True})  # in the block
    # The rows that are out hold zeros in x. If it is packed, the fits also share their weights.
    zeroed: bool = dataclasses.field(default=False, metadata={"static": True})

    def replace(self, **fields: Any) -> "Rows":
        return dataclasses.replace(self, **fields)

    @property
    def kept(self) -> Array:
        return jnp.ones(self.x.shape[:-1], bool) if self.weight is None else self.weight > 0

    def up_to_the_last_kept(self) -> "Rows":
        """Of a block, so that padding costs no pass over x."""
        if (n := self.x.shape[1]) <= 2 * self.chunk:
            return self
        places = jnp.where(self.kept.any(0), jnp.arange(1, n + 1, dtype=jnp.int32), 0)
        return self.replace(used=places.max(keepdims=True))

    def weigh(self, terms: Float[Array, "... n"]) -> Float[Array, "... n"]:
        return terms if self.weight is None else terms * self.weight

    def add_up(self, terms: Float[Array, "... n"]) -> Float[Array, ""]:
        """The weighted sum. XLA's fused reductions are slower than a pass and a plain one."""
        return backend.unfused(self.weigh(terms)).sum()

    def predict(self, point: Float[Array, " d"]) -> ByRow:
        """Without the offset. `point` holds the coefficients of each predictor in turn."""
        return point.reshape(-1, self.x.shape[1]) @ self.x.T

    def system(self, values: ByRow, weights: Weights) -> tuple[Array, Float[Array, "d d"]]:
        """The sums of x · values and of xxᵀ · weights."""
        x, p, k = self.x, self.x.shape[1], len(weights)
        if self.packed and self.zeroed:  # weighting x once serves every fit
            x = self.weigh(x.T).T
        else:
            values, weights = self.weigh(values), self.weigh(weights)
        if k == 1 and not self.packed:
            return _weighted_products(x, values, weights[0])
        # Without the barrier, XLA folds a later transpose into the product and slows it fivefold.
        moment = backend.unfused(long_product(values, x)).ravel()
        (first, second, pair), (row, column, entry) = _triangle(k), _triangle(p)
        sums = long_product(weights[first, second], x[:, row] * self.x[:, column])
        place = pair[:, None, :, None] * len(row) + entry[:, None]
        return moment, sums.ravel()[place.reshape(k * p, k * p)]

    def gram(self, weights: Weights) -> Float[Array, "d d"]:
        return self.system(jnp.zeros_like(weights[0]), weights)[1]

    @property
    def chunk(self) -> int:
        p, k, at_once = self.x.shape[-1], self.t.shape[-2], backend.current().rows_at_once
        if self.packed or k > 1:
            return at_once(min(_CHUNK, max(64, 2 * _PRODUCTS // p**2)), p**2 + k**2)
        rows = _CHUNK * min(workers(), 8) // next_power(2, max(self.fits, p / 64))
        return at_once(max(rows, _CHUNK // 4, next_power(2, p)), 2 * p)

    def total(self, function: Callable[["Rows"], PyTree], join: Any = None) -> PyTree:
        """The sum of `function` over chunks of rows. It must ignore those of weight 0."""
        chunk, stride = self.chunk, 1 if self.stride is None else self.stride
        if len(self.x) <= 2 * chunk:
            return pooled(self.across, function(self), join)

        def part(start: Array, fresh: Array) -> PyTree:
            rows = self.replace(x=None, stride=None, used=None)
            rows = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, chunk, -1), rows)
            x = backend.unfused(lax.dynamic_slice_in_dim(self.x, start, chunk))
            return function(rows.replace(x=x, weight=rows.weigh((stride * fresh).astype(x.dtype))))

        found = fold(part, len(self.x), chunk, stride=stride, used=self.used, join=join or add)
        return pooled(self.across, found, join)


def _weighted_products(
    x: Float[Array, "n p"], values: Float[Array, "1 n"], weights: Float[Array, "1 n"]
) -> tuple[Float[Array, " p"], Float[Array, "p p"]]:
    """`Rows.system` for one predictor, in the layout that is fastest for this many columns."""
    n, p = x.shape
    if p <= _NARROW or not backend.current().is_host:
        # Without the barrier, both would be computed again for each column.
        values, weights = backend.unfused((values, weights))
        both = long_product(backend.unfused(jnp.concatenate([x.T * weights, values])), x)
        return both[-1], both[:-1]

    def products(left: Array, right: Array) -> Array:
        # XLA hands the parts of a batched product to different cores.
        parts = (a.reshape(-1, n if n % _CHUNK else _CHUNK, a.shape[1]) for a in (left, right))
        return add_along(jnp.einsum("cnp,cnq->cpq", *parts), 0)

    corner = 0 if p < _WIDE else p // 2
    both = products(jnp.concatenate([x[:, corner:] * weights.T, values.T], axis=1), x)
    if not corner:
        return both[-1], both[:-1]
    first = products(x[:, :corner] * weights.T, x[:, :corner])
    return both[-1], jnp.block([[first, both[:-1, :corner].T], [both[:-1]]])


def _triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row and column of each entry of an upper triangle, and the entry for each pair."""
    rows, columns = np.triu_indices(size)
    place = np.zeros((size, size), np.int32)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return rows, columns, place
