"""A few sums of a table, by which two fits can be seen to share responses and columns."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from expfam_jax.regression.block import Data


def draws() -> np.random.Generator:
    """Of a number for each row, in order."""
    return np.random.default_rng(0)


def responses(data: Data, event: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Shaped (*lanes, rows, entries), and how often each counts: 0 where its row was left out."""
    y = data.y.reshape(*data.y.shape[: data.y.ndim - len(event)], math.prod(event))
    counts = np.isfinite(y).all(-1) * (1.0 if data.weights is None else data.weights)
    if data.offset is not None:  # which also marks the rows in which x is missing
        counts = counts * np.isfinite(data.offset).all(-1)
    for factor in jax.tree.leaves((data.var_weights, data.trials)):
        counts = counts * (factor > 0)
    return y, np.where(np.isfinite(counts), counts, 0)


def fingerprint(data: Data, draw: Float[np.ndarray, " n"]) -> tuple[Data, np.ndarray]:
    """A random sum of the rows, which shows their order, and a sum of |y|, which does not."""

    def finite(values: Any) -> Any:
        return np.where(np.isfinite(values), values, 0)

    with np.errstate(all="ignore"):
        y, counts = responses(data, data.y.shape[1:])
        columns = jax.tree.map(finite, data._replace(x=None, weights=None, limit=None))
        sums = jax.tree.map(
            lambda a: np.einsum("n,n...", draw - 0.5, a), columns._replace(x=data.x)
        )
        return sums, np.einsum("n,ne", counts, np.abs(finite(y))).reshape(data.y.shape[1:])


def as_table(sums: Data, size: np.ndarray) -> Data:
    """Two rows, of which only the second counts. float32 hides the order of the additions."""
    second = jax.tree.map(np.ones_like, sums)._replace(y=size)
    if sums.offset is not None:
        second = second._replace(offset=0 * sums.offset)
    with np.errstate(over="ignore"):
        rows = jax.tree.map(lambda *pair: np.array(pair, np.float32), sums, second)
    return rows._replace(weights=np.arange(2.0))
