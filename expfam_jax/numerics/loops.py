"""Loops and branches that stay cheap under `vmap`, and differentiable in reverse mode."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, PyTree


@jax.custom_batching.custom_vmap
def anywhere(truths: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Whether any entry is true, in any member of any enclosing `vmap`.

    As the predicate of a `cond` it keeps the branch a branch, where `vmap` would run both sides.
    """
    return truths.any()


@anywhere.def_vmap
def _anywhere_in_batch(_: int, __: list[bool], truths: Array) -> tuple[Array, bool]:
    return anywhere(truths), False


def _by_jacobian(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The same function of arrays, whose tangent is its Jacobian times theirs."""
    wrapped = jax.custom_jvp(function)

    def jvp(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[PyTree, PyTree]:
        moved = tuple(k for k, t in enumerate(tangents) if not isinstance(t, SymbolicZero))
        with_jacobian = jax.jacfwd(lambda *a: (function(*a),) * 2, moved, has_aux=True)
        jacobian, value = _by_jacobian(with_jacobian)(*primals)

        def tangent(_: Array, blocks: tuple[Array, ...]) -> Array:
            terms = (
                (block * tangents[k]).sum(tuple(range(-jnp.ndim(primals[k]), 0)))
                for block, k in zip(blocks, moved, strict=True)
            )
            return functools.reduce(jnp.add, terms)

        return value, jax.tree.map(tangent, value, jacobian)

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped


def through_loops(compute: Callable[[], PyTree]) -> PyTree:
    """`compute()`, with derivatives of any order and mode in all that it closes over.

    A `while_loop` has forward derivatives only. This takes whole Jacobians by them, in one run of
    the loop, so it suits a few numbers in and a few out: call it inside `vmap`, not around it.
    """
    traced, shapes = jax.make_jaxpr(compute, return_shape=True)()
    flat = _by_jacobian(lambda *given: jax.core.eval_jaxpr(traced.jaxpr, given))(*traced.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), flat)
