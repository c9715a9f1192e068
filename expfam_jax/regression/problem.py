"""The regressions of one call, laid out for the kernels."""

import dataclasses
import math
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import PyTree

from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode
from expfam_jax.core.runs import Table
from expfam_jax.core.tiles import Runs
from expfam_jax.regression.block import Data, Given, Plan, model_of
from expfam_jax.regression.errors import Options
from expfam_jax.regression.formula import Coding

_SMALL = 2**17  # entries of the designs: below this, padding costs less than compiling


@dataclasses.dataclass(frozen=True, eq=False)
class Order:
    """`Runs`, as a static part of a pytree."""

    runs: Runs

    def __hash__(self) -> int:
        return len(self.runs.sizes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Order) and all(
            map(np.array_equal, cast(Any, self.runs), cast(Any, other.runs))
        )


class Description(NamedTuple):
    """What is known of a call besides its numbers."""

    plan: Plan
    options: Options
    title: str
    labels: Labels
    order: Order
    rows: int
    names: tuple[str, ...]
    by_name: tuple[Any, ...] | None  # the columns of X, if it was a frame
    coding: Coding | None
    classes: tuple[Any, ...] | None  # of a multinomial response
    offset: str | bool  # whether one was passed, or the column that it was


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


def is_small(mode: Mode, fits: int, rows: int, columns: int) -> bool:
    return mode.on_host and fits * rows * columns <= _SMALL


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """Each leaf leads with axes that broadcast against the batch; in `data`, less its groups."""

    data: Data
    given: Given
    about: Description = dataclasses.field(metadata={"static": True})

    @property
    def predictors(self) -> int:
        return model_of(self.given.family, self.about.plan).predictors

    def lanes(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        return batch if self.about.labels.groups is None else batch[:-1]

    def table(self, mode: Mode, batch: tuple[int, ...]) -> tuple[Table, Given]:
        lanes, sizes = self.lanes(batch), self.about.order.runs.sizes
        small = is_small(mode, math.prod(lanes), sizes.sum(), len(self.about.names))
        table = Table(mode, flatten(mode, self.data, lanes), math.prod(lanes), sizes, small)
        return table, flatten(mode, self.given, batch)

    def in_users_order(self, rows: Any, lanes: tuple[int, ...]) -> Any:
        """A result for each row of a `Table`, with NaN for a row that was in no group."""
        order, length = self.about.order.runs.order, self.about.rows
        if order is not None:
            place = np.full(length, len(order))
            place[order] = np.arange(len(order))
            xp = rows.__array_namespace__()
            rows = xp.concatenate([rows, xp.full_like(rows[:, :1], np.nan)], axis=1)[:, place]
        return rows.reshape(lanes + rows.shape[1:])

    def part(self, batch: tuple[int, ...], place: tuple[Any, ...], labels: Labels) -> "Problem":
        """The fits at `place`, which indexes each axis of the batch or takes all of it."""

        def choose(tree: PyTree, shape: tuple[int, ...], place: tuple[Any, ...]) -> PyTree:
            ndim = np.broadcast_to(0, shape)[place].ndim

            def one(leaf: Any) -> Any:
                rest = leaf.shape[len(shape) :]
                if math.prod(leaf.shape[: len(shape)]) == 1:
                    return leaf.reshape((1,) * ndim + rest)
                return leaf.__array_namespace__().broadcast_to(leaf, shape + rest)[place]

            return jax.tree.map(one, tree)

        runs, lanes, length = self.about.order.runs, self.lanes(batch), self.about.rows
        if self.about.labels.groups is None:
            data = choose(self.data, lanes, place)
        else:
            chosen = np.atleast_1d(place[-1])
            rows = np.flatnonzero(np.isin(np.arange(len(runs.sizes)), chosen).repeat(runs.sizes))
            data = jax.tree.map(lambda a: a.take(rows, axis=len(lanes)), self.data)
            order = None if runs.order is None else runs.order[rows].argsort().argsort()
            runs, length = Runs(runs.sizes[chosen], order), len(rows)
        about = self.about._replace(labels=labels, order=Order(runs), rows=length)
        return Problem(data, choose(self.given, batch, place), about)
