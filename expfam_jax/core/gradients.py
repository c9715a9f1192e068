"""Keeping one fit's NaN out of the gradient of the others."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from expfam_jax.core.blocks import spread
from expfam_jax.numerics.backend import full_precision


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def differentiable(
    value: Callable[..., PyTree],
    smooth: Callable[..., PyTree],
    alive: Bool[Array, " fits"],
    given: Any,
) -> PyTree:
    """`value(*given)`, with the derivatives of `smooth` for the fits that are `alive`.

    A shared array is copied for each fit, to keep out the NaN of a failed one. That costs nothing
    until a derivative is taken.
    """
    return value(*given)


@differentiable.defjvp
@full_precision()
def _differentiable_jvp(value: Any, smooth: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    alive, given = primals

    def gated(given: Any) -> PyTree:
        return gate(alive, smooth(*gate(alive, spread(given, len(alive)))))

    return differentiable(value, smooth, alive, given), jax.jvp(gated, (given,), (tangents[1],))[1]
