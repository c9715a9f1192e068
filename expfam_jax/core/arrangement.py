"""How the rows of a call are shared out among its fits, for a result that keeps them.

Kept arrays lead with axes that broadcast against the lanes, which are the batch less its groups.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree

from expfam_jax.core.batching import owned
from expfam_jax.core.broadcasting import Batched, batch_shape
from expfam_jax.core.labels import Labels, label_columns
from expfam_jax.core.mode import Mode
from expfam_jax.core.padding import owner_of, padded_length, with_room
from expfam_jax.core.runs import Table
from expfam_jax.core.tiles import Runs

_SMALL = 2**17  # numbers in all the rows: below this, padding costs less than compiling


def flatten(mode: Mode, tree: PyTree, shape: tuple[int, ...]) -> PyTree:
    """Leaves whose first axes broadcast to `shape`, with one axis for those: of 1 if they can."""

    def one(leaf: Any) -> Any:
        lead, rest = leaf.shape[: len(shape)], leaf.shape[len(shape) :]
        if math.prod(lead) == 1 and math.prod(shape):
            return leaf.reshape(1, *rest)
        if lead != shape:
            leaf = mode.xp.broadcast_to(leaf, shape + rest)
        return leaf.reshape(math.prod(shape), *rest)

    return jax.tree.map(lambda leaf: one(mode.xp.asarray(leaf)), tree)


def unflatten(tree: PyTree, shape: tuple[int, ...]) -> PyTree:
    return jax.tree.map(
        lambda a: a.reshape(((1,) * len(shape) if len(a) == 1 else shape) + a.shape[1:]), tree
    )


def is_small(mode: Mode, numbers: int) -> bool:
    return mode.on_host and numbers <= _SMALL


def _is_immutable(array: Any) -> bool:
    """Whether a NumPy array is a view of a JAX one."""
    owner = owner_of(array)
    return type(getattr(owner, "obj", owner)).__module__.startswith("jax")


def _part(tree: PyTree, shape: tuple[int, ...], place: tuple[Any, ...]) -> PyTree:
    ndim = np.broadcast_to(0, shape)[place].ndim

    def one(leaf: Any) -> Any:
        rest = leaf.shape[len(shape) :]
        if leaf.shape[: len(shape)] != shape and math.prod(leaf.shape[: len(shape)]) == 1:
            return leaf.reshape((1,) * ndim + rest)
        return leaf.__array_namespace__().broadcast_to(leaf, shape + rest)[place]

    return jax.tree.map(one, tree)


@dataclasses.dataclass(frozen=True, eq=False)
class Arrangement:
    runs: Runs
    length: int  # of the rows as they were given
    labels: Labels

    def __hash__(self) -> int:
        return hash((self.length, self.labels))

    def __eq__(self, other: Any) -> bool:
        return (
            isinstance(other, Arrangement)
            and (self.length, self.labels) == (other.length, other.labels)
            and all(map(np.array_equal, list[Any](self.runs), list[Any](other.runs)))
        )

    def lanes(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        return batch if self.labels.groups is None else batch[:-1]

    def padded_length(self, mode: Mode, batch: tuple[int, ...], width: int) -> int | None:
        """For one run of NumPy rows of `width` numbers that is not small. JAX's stay uncopied."""
        if not mode.numpy or len(self.runs.sizes) != 1:
            return None
        length = int(self.runs.sizes[0])
        numbers = math.prod(self.lanes(batch)) * length * width
        return None if is_small(mode, numbers) else padded_length(length, numbers)

    def keep(
        self, mode: Mode, rows: Batched, batch: tuple[int, ...], padded: int | None = None
    ) -> PyTree:
        """The library's own copy, as floats in the order of the groups, with one axis of lanes.

        It has room behind it for a table that is `padded` to this length.
        """
        lanes, order = self.lanes(batch), self.runs.order

        def own(array: Any) -> Any:
            if padded:
                return with_room(array, mode.dtype, order, padded)
            if mode.on_host and (order is not None or not _is_immutable(array)):
                return owned(array, mode.dtype, order)
            return mode.floats(array if order is None else array.take(order, axis=1))

        return jax.tree.map(own, flatten(mode, rows.with_axes(len(lanes)), lanes))

    def table(self, mode: Mode, rows: PyTree, batch: tuple[int, ...], width: int) -> Table:
        """Of kept rows, each of which holds about `width` numbers."""
        lanes, sizes = self.lanes(batch), self.runs.sizes
        small = is_small(mode, math.prod(lanes) * sizes.sum() * width)
        return Table(mode, flatten(mode, rows, lanes), math.prod(lanes), sizes, small)

    def in_users_order(self, rows: Any, batch: tuple[int, ...]) -> Any:
        """A result for each row of the table, with NaN for a row that was in no group."""
        if (order := self.runs.order) is not None:
            place = np.full(self.length, len(order))
            place[order] = np.arange(len(order))
            if len(order) < self.length:
                xp = rows.__array_namespace__()
                blank = xp.full((len(rows), 1, *rows.shape[2:]), np.nan, rows.dtype)
                rows = xp.concatenate([rows, blank], axis=1)
            rows = rows[:, place]
        return rows.reshape(self.lanes(batch) + rows.shape[1:])

    def part(
        self, key: Any, batch: tuple[int, ...], rows: PyTree, per_fit: PyTree
    ) -> tuple["Arrangement", PyTree, PyTree]:
        """All three for the fits that `key` picks."""
        place, labels = self.labels.choose(key, batch)
        per_fit, (sizes, order) = _part(per_fit, batch, place), self.runs
        if self.labels.groups is None:
            return dataclasses.replace(self, labels=labels), _part(rows, batch, place), per_fit
        chosen = np.atleast_1d(place[-1])
        index = np.flatnonzero(np.isin(np.arange(len(sizes)), chosen).repeat(sizes))
        runs = Runs(sizes[chosen], None if order is None else order[index].argsort().argsort())
        rows = jax.tree.map(lambda a: a.take(index, axis=len(batch) - 1), rows)
        return Arrangement(runs, len(index), labels), rows, per_fit

    def route(
        self, batch: tuple[int, ...], rows: Batched, length: int, groups: Any
    ) -> tuple["Arrangement", tuple[int, ...], Int[np.ndarray, " fits"]]:
        """New rows among the fits: their arrangement and batch, and the fit that each entry is of.

        With `groups`, each row goes to the fit of its label. Without, every fit gets every row.
        """
        if groups is None:
            runs, labels = Runs(np.array([length])), Labels()
            new = batch_shape(batch, *rows.shapes())
        elif self.labels.groups is None:
            raise ValueError("groups= needs a result that was fitted by groups.")
        else:
            codes = self.labels.groups.locate(label_columns(groups, length))
            runs, labels = Runs.from_codes(codes, batch[-1]), Labels(groups=self.labels.groups)
            new = (*batch_shape(batch[:-1], *rows.shapes()), batch[-1])
        owner = np.broadcast_to(np.arange(math.prod(batch)).reshape(batch), new).ravel()
        return Arrangement(runs, length, labels), new, owner
