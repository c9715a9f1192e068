"""Keeping one fit's NaN out of the gradient of the others."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree


def select(condition: Bool[Array, "*batch"], chosen: PyTree, other: PyTree) -> PyTree:
    """`where` over pytrees whose leaves lead with the axes of `condition`."""

    def pick(a: Array, b: Any) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, a.ndim)), a, b)

    return jax.tree.map(pick, chosen, other)


def nan_unless(condition: Bool[Array, "*batch"], tree: PyTree) -> PyTree:
    return select(condition, tree, jax.tree.map(lambda _: jnp.nan, tree))


def gate(condition: Bool[Array, "*batch"], tree: PyTree) -> PyTree:
    """The same values, whose gradient is zero where `condition` fails, even if NaN flows back."""
    return select(condition, tree, lax.stop_gradient(tree))
