"""A family of independent columns, taken apart so that each column is solved alone.

This moves the arrays of a whole block of fits. `families._product` has the other half of the
subject: it builds one member's A, T and names from its columns', and never sees a batch.
"""

import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from expfam_jax.core.centring import Params


def numbered(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The named parameters of a product: each name gains the number of its column."""
    return OrderedDict(
        (f"{name}_{k}", v) for k, part in enumerate(parts) for name, v in part.items()
    )


def of_column(params: Any, column: int) -> Params:
    pairs = ((name.rpartition("_"), value) for name, value in params.items())
    return OrderedDict((name, value) for (name, _, k), value in pairs if k == str(column))


class Columns(NamedTuple):
    """Splits and joins the values of a block of fits, whose leaves lead with the axis of fits.

    A product has one part per column. Columns of one family make a single part, with more fits.
    """

    count: int  # type: ignore[assignment]
    alike: bool

    @classmethod
    def of(cls, factors: Any, eta: PyTree) -> "Columns":
        alike = not isinstance(factors, tuple)
        return cls(jax.tree.leaves(eta)[0].shape[1] if alike else len(factors), alike)

    def _fold(self, tree: PyTree) -> list[PyTree]:
        return [jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), tree)]

    def _unfold(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: a.reshape(-1, self.count, *a.shape[1:]), tree)

    def shared(self, tree: PyTree) -> list[PyTree]:
        """What is the same for all the columns of a fit."""
        if self.alike:
            return [jax.tree.map(lambda a: a.repeat(self.count, axis=0), tree)]
        return [tree] * self.count

    def families(self, factors: Any) -> list[Any]:
        return self.shared(factors) if self.alike else list(factors)

    def events(self, tree: PyTree) -> list[PyTree]:
        """What is shaped like an observation, or broadcasts to one."""
        tree = jax.tree.map(lambda a: jnp.broadcast_to(a.T, (self.count, len(a))).T, tree)
        if self.alike:
            return self._fold(tree)
        return [jax.tree.map(lambda a, k=k: a[:, k], tree) for k in range(self.count)]

    def naturals(self, tree: PyTree) -> list[PyTree]:
        return self._fold(tree) if self.alike else list(tree)

    def named(self, params: Params) -> list[Params]:
        return (
            self._fold(params) if self.alike else [of_column(params, k) for k in range(self.count)]
        )

    def join_naturals(self, parts: Sequence[PyTree]) -> PyTree:
        return self._unfold(parts[0]) if self.alike else tuple(parts)

    def join_named(self, parts: Sequence[Params]) -> Params:
        return self._unfold(parts[0]) if self.alike else numbered(parts)

    def reduce(self, combine: Any, parts: Sequence[Array]) -> Array:
        """One number per fit, from one per column."""
        if self.alike:
            return combine.reduce(self._unfold(parts[0]), axis=1).astype(parts[0].dtype)
        return functools.reduce(combine, parts)
