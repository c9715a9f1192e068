"""Inside a kernel: mapping over the fits of a block, and summing over chunks of their rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

_RUN = 256  # chunks


def each(function: Callable[..., PyTree], *trees: PyTree) -> Any:
    """`function` for each fit of a block. What leads with an axis of length 1 stays shared."""
    structure: Any
    leaves, structure = jax.tree.flatten(trees)
    axes = [None if len(leaf) == 1 else 0 for leaf in leaves]
    leaves = [leaf[0] if axis is None else leaf for leaf, axis in zip(leaves, axes, strict=True)]
    if 0 not in axes:
        return jax.tree.map(lambda a: a[None], function(*structure.unflatten(leaves)))
    return jax.vmap(lambda *flat: function(*structure.unflatten(flat)), axes)(*leaves)


def spread(tree: PyTree, fits: int) -> PyTree:
    """With what is shared copied for each fit."""
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (fits, *a.shape[1:])), tree)


def add(first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, first, second)


def fold(
    function: Callable[[Int[Array, ""], Bool[Array, " chunk"]], PyTree],
    rows: int,
    chunk: int,
    *,
    stride: Any = 1,
    join: Callable[[PyTree, PyTree], PyTree] = add,
    used: Any = None,
) -> PyTree:
    """Join `function(start, fresh)` over every `stride`th chunk, beginning from zeros.

    The last chunk steps back over its neighbour, so `fresh` marks the rows not yet seen.
    Chunks that begin after the first `used` rows are left out.
    """

    @jax.jit
    def part(index: Array) -> PyTree:
        begin = index * stride * chunk
        start = jnp.minimum(begin, rows - chunk)
        return function(start, start + jnp.arange(chunk) >= begin)

    zeros = jax.tree.map(jnp.zeros_like, part.eval_shape(0))
    count = -(-(rows if used is None else used) // (chunk * stride))

    def over(function: Callable[[Array], PyTree], count: Any) -> PyTree:
        return lax.fori_loop(0, count, lambda index, so_far: join(so_far, function(index)), zeros)

    if rows <= 4 * _RUN * chunk or all(a.dtype != jnp.float32 for a in jax.tree.leaves(zeros)):
        return over(part, count)
    # One running sum of so many would lose its last digits, so runs of them are summed first.
    runs, rest = divmod(count, _RUN)
    whole = over(lambda run: over(lambda index: part(run * _RUN + index), _RUN), runs)
    return join(whole, over(lambda index: part(runs * _RUN + index), rest))
