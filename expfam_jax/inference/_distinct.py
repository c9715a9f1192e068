"""Counts repeat their statistic again and again, and each value need be worked on only once."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree


def once_each(run: Callable[[PyTree], PyTree], fits: PyTree, keys: PyTree) -> PyTree:
    """`run(fits)` on the host, for results that are alike wherever all the `keys` are."""
    table = np.column_stack([np.reshape(a, (len(a), -1)) for a in jax.tree.leaves(keys)])
    rows = np.ascontiguousarray(table).view(f"V{table[0].nbytes}").ravel()
    _, first, place = np.unique(rows, return_index=True, return_inverse=True)
    # The order is kept, since neighbours take a like time.
    kept = np.sort(first)
    found = run(jax.tree.map(lambda a: np.asarray(a)[kept], fits))
    place = kept.searchsorted(first)[place]
    return jax.tree.map(lambda a: a[place], found)
