"""Running a kernel on whole runs of rows, for fits that have no summary.

A table has lanes of rows, and each lane is cut into the same runs. Fits are numbered lane by lane.
An array that all the fits share leads with an axis of length 1, and reaches the kernel so.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, PyTree

from expfam_jax.core.batching import map_fits, next_power
from expfam_jax.core.broadcasting import reshape_batch
from expfam_jax.core.mode import Mode
from expfam_jax.core.padding import pad, padded_length
from expfam_jax.core.sharding import Across, Axes, on_devices
from expfam_jax.core.tiles import SMALL_JOB, cut_windows, in_window, lengthen, shared_out
from expfam_jax.numerics import backend

_NARROWEST = 16
_TILE = 2**13  # rows
_LARGE = 2**21  # rows in all


class Kernel(NamedTuple):
    """`function(*static, rows, present, per_fit)` gives a block's results per fit and per row.

    `present` masks the rows, or is None. `cost` takes the rows in a fit to the numbers it holds.
    A kernel that `pools` can take one device's share of the rows, which then have an `across`.
    One that works `by_row` gives each row a result that no other row affects.
    """

    function: Callable[..., tuple[PyTree, PyTree]]
    static: tuple[Hashable, ...]
    cost: Callable[[int], int]
    pools: bool = False
    by_row: bool = False


def _split(tree: PyTree) -> tuple[tuple[Any, ...], list[Any], list[Any]]:
    """How to join them again, the leaves that differ by fit, and the shared ones."""
    leaves, structure = jax.tree.flatten(tree)
    varies = tuple(len(leaf) != 1 for leaf in leaves)
    own, common = ([a for a in leaves if (len(a) != 1) == wanted] for wanted in (True, False))
    return (structure, varies), own, common


def _joined(
    function: Callable[..., PyTree], static: Any, layout: Any, own: Any, index: Any, common: Any
) -> PyTree:
    (structure, varies), parts = layout, (iter(common), iter(own))
    found = function(*static, *structure.unflatten(next(parts[v]) for v in varies))
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (len(index), *a.shape[1:])), found)


def _pick(source: Any, lane: Any, position: Any) -> tuple[Any, ...]:
    rows, per_fit = source
    return [*(a[lane] for a in rows), *(a[position] for a in per_fit)], position


@dataclasses.dataclass(frozen=True)
class _Windows:
    mode: Mode
    width: int

    def __call__(self, source: Any, tiles: Int[np.ndarray, "fits 5"]) -> tuple[Any, ...]:
        (rows, per_fit), (lane, position, start, first, last) = source, tiles.T
        cut = [cut_windows(self.mode, a, lane * (len(a) > 1), start, self.width) for a in rows]
        present = in_window(self.width, first, last)
        return [*cut, present, *(a[position] for a in per_fit)], position


def take(tree: PyTree, chosen: Int[np.ndarray, " fits"]) -> PyTree:
    """An array that is shared out stays where it lies, if every fit is chosen in order."""
    in_order = np.array_equal(chosen, np.arange(len(chosen)))
    return jax.tree.map(
        lambda a: a if len(a) == 1 or in_order and len(a) == len(chosen) else a[chosen], tree
    )


def merge(mode: Mode, whole: PyTree, chosen: Int[np.ndarray, " fits"], part: PyTree) -> PyTree:
    """`whole`, with the results of the chosen fits replaced."""
    return jax.tree.map(
        lambda a, b: put(np.require(a, requirements="W") if mode.on_host else a, chosen, b),
        whole,
        part,
    )


def put(array: Any, index: Any, values: Any) -> Any:
    """The array with these entries replaced; a NumPy array is changed in place."""
    if isinstance(array, jax.Array):
        return array.at[index].set(values)
    array[index] = values
    return array


def _widths(sizes: Int[np.ndarray, " fits"]) -> Int[np.ndarray, " fits"]:
    """Few widths, since each is compiled: powers of 4, and none so narrow as to save nothing.

    A large job has powers of 2 as well, and a width with many rows is cut down to its longest run.
    """
    least = min(next_power(4, SMALL_JOB / len(sizes) / 4), sizes.max())
    bits = np.ceil(np.log2(np.maximum(sizes, max(least, _NARROWEST)))).astype(int)
    widths = 2 ** np.where((2**bits > SMALL_JOB) | (sizes.sum() > _LARGE), bits, bits + bits % 2)
    for width in np.unique(widths[widths > _NARROWEST]):
        if (rows := width * (among := widths == width).sum()) > 4 * SMALL_JOB:
            widths[among] = padded_length(int(sizes[among].max(initial=_NARROWEST)), 4 * rows)
    return widths


class Table(NamedTuple):
    mode: Mode
    rows: PyTree  # leaves shaped (lanes or 1, rows, ...), with the runs in order
    lanes: int
    sizes: Int[np.ndarray, " runs"]
    small: bool  # padding then costs less than compiling for each length
    padded: int | None = None  # the length to pad one run to, if it is not small

    def map(
        self, kernel: Kernel, per_fit: PyTree, chosen: Int[np.ndarray, " fits"] | None = None
    ) -> tuple[PyTree, PyTree]:
        """The results of the `chosen` fits, and those of all rows, which are 0 for other fits.

        The leaves of `per_fit` have an entry for each chosen fit, or one for all.
        """
        everyone = np.arange(self.lanes * len(self.sizes))
        every = chosen is None or np.array_equal(chosen, everyone)
        if every and self.mode.split and (found := self._by_devices(kernel, per_fit)) is not None:
            return found
        chosen = everyone if chosen is None else chosen
        if not len(chosen):
            return self._of_no_fits(kernel, per_fit)
        if len(self.sizes) != 1:
            return self._by_width(kernel, per_fit, chosen)
        length = width = jax.tree.leaves(self.rows)[0].shape[1]
        if kernel.by_row and self.mode.on_host and self.lanes == 1 and length > _TILE:
            return self._by_tiles(kernel, per_fit, length)
        rows, present = self.rows, None
        if self.small or not length:
            width = next_power(4, max(length, 4 * _NARROWEST if self.lanes == 1 else _NARROWEST))
            rows = jax.tree.map(lambda a: lengthen(self.mode.xp, a, width), rows)
        elif self.padded:
            width = self.padded
            rows = jax.tree.map(lambda a: pad(a, width), rows)
        if self.small or self.padded or not length:
            present = np.zeros((1, width), bool)
            present[:, :length] = True
        layout, own, common = _split((rows, present, per_fit))
        position = np.arange(len(chosen))
        fits, gathering = (own, position), {}
        if not every:
            source = _split(rows)[1], _split(per_fit)[1]
            fits, gathering = (chosen, position), {"gather": _pick, "source": source}  # type: ignore[assignment]
        found, per_row = self._run(kernel, layout, common, width, fits, **gathering)
        per_row = jax.tree.map(lambda a: a[:, :length], per_row)
        if every:
            return found, per_row
        return found, jax.tree.map(lambda a: put(self._blank(a), chosen, a), per_row)

    def _by_tiles(self, kernel: Kernel, per_fit: PyTree, length: int) -> tuple[PyTree, PyTree]:
        """One long run as a batch of short ones, which needs no padding and uses every core."""
        # XLA would transpose a block of several tiles to multiply it by what they share.
        alone = kernel._replace(cost=lambda rows: max(kernel.cost(rows), backend.current().block))

        def run(begin: int, tiles: int) -> tuple[PyTree, PyTree]:
            part = jax.tree.map(lambda a: a[0, begin : begin + tiles * _TILE], self.rows)
            part = reshape_batch(part, 1, (tiles, _TILE))
            return Table(self.mode, part, tiles, np.array([_TILE]), False).map(alone, per_fit)

        tiles, rest = divmod(length, _TILE)
        body = reshape_batch(run(0, tiles)[1], 2, (1, tiles * _TILE))
        found, last = run(length - _TILE, 1)  # it steps back over its neighbour
        return found, jax.tree.map(lambda a, b: np.hstack([a, b[:, _TILE - rest :]]), body, last)

    def _by_devices(self, kernel: Kernel, per_fit: PyTree) -> tuple[PyTree, PyTree] | None:
        """Each device maps its own part of the table, if the table is shared out."""
        lane_axes, row_axes, sizes = shared_out(self.mode, self.lanes, self.sizes, kernel.pools)
        if (split := self.mode.split) is None or not (sizes and (lane_axes or row_axes)):
            return None
        lanes = self.lanes // split.devices(lane_axes)
        widths = sizes if len(sizes) == 1 else np.unique(_widths(np.tile(sizes, lanes))).tolist()
        costs = tuple((width, kernel.cost(width)) for width in widths)  # a closure would recompile
        return on_devices(
            split,
            _on_one_device,
            (self.mode.local, kernel[:2], costs, lanes, sizes, row_axes),
            [(self.rows, (lane_axes, row_axes)), (per_fit, (lane_axes,))],
            [(lane_axes,), (lane_axes, row_axes)],
        )

    def _of_no_fits(self, kernel: Kernel, per_fit: PyTree) -> tuple[PyTree, PyTree]:
        """Empty results, whose types come from one fit of no rows."""
        xp = self.mode.xp
        rows = jax.tree.map(lambda a: xp.zeros((1, 0, *a.shape[2:]), a.dtype), self.rows)
        one = jax.tree.map(lambda a: xp.ones((1, *a.shape[1:]), a.dtype), per_fit)
        found, per_row = Table(self.mode, rows, 1, np.zeros(1, int), True).map(kernel, one)
        return jax.tree.map(lambda a: a[:0], found), jax.tree.map(self._blank, per_row)

    def rows_at(self, fit: int) -> tuple[int, slice]:
        """One fit's lane, and its rows there."""
        lane, run = divmod(int(fit), len(self.sizes))
        begin = self.sizes[:run].sum()
        return lane, slice(begin, begin + self.sizes[run])

    def rows_of(self, chosen: Int[np.ndarray, " fits"]) -> Bool[np.ndarray, "lanes rows"]:
        marked = np.zeros(self.lanes * len(self.sizes), bool)
        marked[chosen] = True
        return marked.reshape(self.lanes, -1).repeat(self.sizes, axis=1)

    def _run(
        self, kernel: Kernel, layout: Any, common: Any, width: int, fits: Any, **gathering: Any
    ) -> tuple[PyTree, PyTree]:
        static, cost = (kernel.function, kernel.static, layout), kernel.cost(width)
        return map_fits(
            self.mode, _joined, fits, cost=cost, static=static, shared=(common,), **gathering
        )

    def _blank(self, like: Any) -> Any:
        return self.mode.xp.zeros((self.lanes, self.sizes.sum(), *like.shape[2:]), like.dtype)

    def _by_width(self, kernel: Kernel, per_fit: PyTree, chosen: np.ndarray) -> tuple[Any, Any]:
        lane, run = np.divmod(chosen, len(self.sizes))
        widths, end = _widths(self.sizes[run]), self.sizes.cumsum()[run]
        begin, length = end - self.sizes[run], max(self.sizes.sum(), widths.max())
        rows = [lengthen(self.mode.xp, a, length) for a in jax.tree.leaves(self.rows)]
        (_, varies), own, common = _split(per_fit)
        layout = jax.tree.structure((self.rows, 0, per_fit)), (True,) * (len(rows) + 1) + varies
        parts, per_row = [], None
        by_size = np.argsort(self.sizes[run], kind="stable")  # a block goes at its longest's pace
        for width in np.unique(widths).tolist():
            at = by_size[widths[by_size] == width]
            start = np.minimum(begin[at], length - width)  # the last window steps back
            tiles = np.stack([lane[at], at, start, begin[at] - start, end[at] - start], 1)
            gathering = {"gather": _Windows(self.mode, width), "source": (rows, own)}
            found, windows = self._run(kernel, layout, common, width, (tiles,), **gathering)
            parts.append(found)
            if windows is not None:
                fit, place = np.nonzero(in_window(width, *tiles.T[3:]))
                source, target = (fit, place), (lane[at][fit], start[fit] + place)
                per_row = jax.tree.map(
                    lambda whole, part, s=source, t=target: put(whole, t, part[s]),
                    jax.tree.map(self._blank, windows) if per_row is None else per_row,
                    windows,
                )
        back = np.argsort(by_size)
        return jax.tree.map(lambda *a: self.mode.xp.concatenate(a)[back], *parts), per_row


def _on_one_device(
    mode: Mode,
    kernel: tuple[Any, Any],
    costs: tuple[tuple[int, int], ...],
    lanes: int,
    sizes: tuple[int, ...],
    row_axes: Axes,
    rows: Any,
    per_fit: PyTree,
) -> tuple[PyTree, PyTree]:
    rows = rows._replace(across=Across(row_axes)) if row_axes else rows
    table = Table(mode, rows, lanes, np.array(sizes), small=False)
    return table.map(Kernel(*kernel, dict(costs).__getitem__), per_fit)
