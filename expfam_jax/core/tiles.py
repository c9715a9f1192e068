"""Reducing runs of rows of any lengths with kernels of a few fixed shapes.

Each run is cut into tiles of one width, and each tile is reduced like a fit of a dense batch. The
tiles' results are then the rows of a shorter table, until one is left per run. So ragged groups
need no padding to the largest, a long sample needs little memory, and every sum is a tree.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Bool, Int, PyTree

from expfam_jax.core.batching import map_fits, next_power
from expfam_jax.core.broadcasting import reshape_batch
from expfam_jax.core.mode import Mode, is_traced
from expfam_jax.core.sharding import Across, Axes, from_all, on_devices

_TILE = 2**16  # the most numbers in a tile
_LONGEST_WHOLE = 64  # tiles: a lane of a dense batch is not cut until it is longer
SMALL_JOB = 2**16  # rows: below this, padding costs less than compiling for each length
_EXACT_LENGTHS = 3  # of large dense batches, that get a kernel of their own


class Runs(NamedTuple):
    """Consecutive runs of rows, once the rows are put in `order`."""

    sizes: Int[np.ndarray, " runs"]
    order: Int[np.ndarray, " rows"] | None = None

    @classmethod
    def from_codes(cls, codes: Int[np.ndarray, " rows"], count: int) -> "Runs":
        """One run per code. Rows with the code −1 are left out."""
        sizes = np.bincount(codes := codes + 1, minlength=count + 1)
        if sizes[0] == 0 and (codes[1:] >= codes[:-1]).all():
            return cls(sizes[1:])
        # NumPy sorts keys of 16 bits by counting, several times faster than any others.
        digits = (codes >> shift for shift in range(0, max(int(count).bit_length(), 1), 16))
        order = np.lexsort([digit.astype(np.uint16) for digit in digits])
        return cls(sizes[1:], order[sizes[0] :])


class Reduction(NamedTuple):
    """`kernel(*static, per_run, rows, present)` reduces a block, where `present` masks its rows."""

    kernel: Callable[..., PyTree]
    static: tuple[Hashable, ...]
    row_cost: int

    @property
    def widest(self) -> int:
        """The most rows in a tile."""
        return max(4, next_power(4, _TILE / self.row_cost / 4))


@dataclasses.dataclass(frozen=True)
class _Whole:
    mode: Mode
    width: int | None  # that the rows are padded to

    def __call__(self, _: None, per_run: PyTree, rows: PyTree) -> tuple[PyTree, PyTree, Any]:
        if (width := self.width) is None:
            return per_run, self.mode.floats(rows), None
        leaves, structure = jax.tree.flatten(rows)
        fits, length = leaves[0].shape[:2]
        padded = [np.zeros((fits, width, *a.shape[2:]), self.mode.dtype) for a in leaves]
        present = np.zeros((fits, width), bool)
        for whole, part in zip([*padded, present], [*leaves, True], strict=True):
            whole[:, :length] = part
        return per_run, jax.tree.unflatten(structure, padded), present


def as_a_block(mode: Mode, per_run: PyTree, rows: PyTree) -> tuple[PyTree, PyTree, Any]:
    """A reduction's arguments for one short run, which has no axis of lanes."""
    per_run, rows = jax.tree.map(lambda a: a[None], (per_run, rows))
    width = max(4, next_power(4, jax.tree.leaves(rows)[0].shape[1]))
    return _Whole(mode, width)(None, per_run, rows)


def cut_windows(mode: Mode, rows: Any, lane: Any, start: Any, width: int) -> Any:
    """`rows[lane, start : start + width]` for each pair."""
    if not mode.on_host:
        corner, shape = (0 * start[0],) * (rows.ndim - 2), (1, width, *rows.shape[2:])
        return jax.vmap(lambda i, j: lax.dynamic_slice(rows, (i, j, *corner), shape)[0])(
            lane, start
        )
    shape = (len(rows), rows.shape[1] - width + 1, width, *rows.shape[2:])
    strides = rows.strides[:2] + rows.strides[1:]
    return np.lib.stride_tricks.as_strided(rows, shape, strides, writeable=False)[lane, start]


def in_window(width: int, first: Any, last: Any) -> Bool[Any, "windows width"]:
    """Which rows of each window are those of its own run."""
    place = np.arange(width)
    return (place >= first[:, None]) & (place < last[:, None])


@dataclasses.dataclass(frozen=True)
class _Windows:
    mode: Mode
    width: int

    def __call__(self, source: PyTree, tiles: Int[np.ndarray, "tiles 5"]) -> tuple[PyTree, ...]:
        (per_run, rows), (lane, run, start, first, last) = source, tiles.T
        cut = jax.tree.map(lambda a: cut_windows(self.mode, a, lane, start, self.width), rows)
        present = in_window(self.width, first, last)
        return jax.tree.map(lambda a: a[lane, run], per_run), self.mode.floats(cut), present


def _tiles(
    lanes: int, run: np.ndarray, begin: np.ndarray, end: np.ndarray, last_start: int
) -> Int[np.ndarray, "tiles 5"]:
    start = np.minimum(begin, last_start)  # the last window steps back to stay inside
    tiles = np.empty((lanes, len(run), 5), np.int64)
    tiles[..., 0] = np.arange(lanes)[:, None]
    tiles[..., 1:] = np.array([run, start, begin - start, end - start]).T
    return tiles.reshape(-1, 5)


def _width(longest: int, total: int, runs: int, lanes: int, widest: int) -> int:
    """One tile per run where that wastes little, else tiles of about half the mean run."""
    for base in (4, 2):
        width = max(4, next_power(base, longest))
        if width <= widest and lanes * runs * width <= max(2 * lanes * total, 4 * SMALL_JOB):
            return width
    return min(widest, max(4, next_power(2, total / max(runs, 1) / 4)))


@functools.lru_cache(maxsize=1024)
def _exact_lengths(*kernel: Hashable) -> set[int]:
    return set()


def _gets_own_kernel(mode: Mode, reduction: Reduction, per_run: PyTree, rows: PyTree) -> bool:
    """Padding slows a pass by half, and compiling takes as long as many, so few lengths do."""
    lanes, length = jax.tree.leaves(rows)[0].shape[:2]
    if not mode.on_host or lanes * length <= SMALL_JOB:
        return not mode.on_host
    structure = jax.tree.structure((per_run, rows))
    lengths = _exact_lengths(reduction, structure, mode.dtype, next_power(4, lanes))
    if len(lengths) < _EXACT_LENGTHS:
        lengths.add(length)
    return length in lengths


def lengthen(xp: Any, rows: Any, length: int) -> Any:
    if rows.shape[1] == length:
        return rows
    missing = xp.zeros((len(rows), length - rows.shape[1], *rows.shape[2:]), rows.dtype)
    return xp.concatenate([rows, missing], axis=1)


def _by_tiles(
    mode: Mode, reduction: Reduction, per_run: PyTree, rows: PyTree, sizes: np.ndarray
) -> tuple[PyTree, np.ndarray]:
    """The result of each tile, shaped (lanes, tiles), and how many tiles each run has."""
    lanes, length = jax.tree.leaves(rows)[0].shape[:2]
    width = _width(int(sizes.max(initial=1)), int(sizes.sum()), len(sizes), lanes, reduction.widest)
    if length < width:
        rows, length = jax.tree.map(lambda a: lengthen(mode.xp, a, width), rows), width
    counts = np.maximum(1, -(-sizes // width))
    run, ends = np.repeat(np.arange(len(sizes)), counts), sizes.cumsum()
    begin = (ends - sizes)[run] + width * (np.arange(len(run)) - (counts.cumsum() - counts)[run])
    reduced = map_fits(
        mode,
        reduction.kernel,
        (_tiles(lanes, run, begin, ends[run], length - width),),
        cost=width * reduction.row_cost,
        static=reduction.static,
        gather=_Windows(mode, width),
        source=(per_run, rows),
    )
    return reshape_batch(reduced, 1, (lanes, len(run))), counts


def _whole(
    mode: Mode,
    reduction: Reduction,
    per_run: PyTree,
    rows: PyTree,
    parts: int = 1,
    width: int | None = None,
) -> PyTree:
    """The results, shaped (lanes, parts), of each lane cut into equal parts, padded to `width`."""
    lanes, length = jax.tree.leaves(rows)[0].shape[:2]
    fits = (
        jax.tree.map(lambda a: a[:, 0].repeat(parts), per_run),
        rows if parts == 1 else reshape_batch(rows, 2, (lanes * parts, length // parts)),
    )
    cost, gather = (width or length // parts) * reduction.row_cost, _Whole(mode, width)
    found = map_fits(
        mode, reduction.kernel, fits, cost=cost, static=reduction.static, gather=gather
    )
    return reshape_batch(found, 1, (lanes, parts))


def _on_one_device(
    mode: Mode,
    first: Reduction,
    then: Reduction,
    sizes: tuple[int, ...],
    row_axes: Axes,
    per_run: PyTree,
    rows: PyTree,
) -> PyTree:
    found = reduce_runs(mode, first, then, per_run, rows, Runs(np.array(sizes, int)))
    if not row_axes:
        return found
    parts = jax.tree.map(lambda a: a[:, :, 0].swapaxes(0, 1), from_all(Across(row_axes), found))
    return reduce_runs(mode, then, then, per_run, parts, Runs(np.array([lax.axis_size(row_axes)])))


# Run eagerly on a device, each slice and reshape of the rows would be a copy of them.
_as_one_program = jax.jit(_on_one_device, static_argnums=range(5))


def shared_out(
    mode: Mode, lanes: int, sizes: Int[np.ndarray, " runs"], by_rows: bool
) -> tuple[Axes, Axes, tuple[int, ...]]:
    """The mesh's axes that share out a table's lanes and its rows, and the runs on one device."""
    if (split := mode.split) is None:
        return (), (), ()
    row_axes = split.of_rows(lanes, int(sizes[0])) if by_rows and len(sizes) == 1 else ()
    return split.of_fits(lanes), row_axes, tuple((sizes // split.devices(row_axes)).tolist())


def reduce_runs(
    mode: Mode, first: Reduction, then: Reduction, per_run: PyTree, rows: PyTree, runs: Runs
) -> PyTree:
    """Reduce `rows`, shaped (lanes, rows, ...), to results shaped (lanes, runs), like `per_run`.

    `first` reduces the rows, and `then` reduces results like its own.
    """
    if runs.order is not None:
        rows = jax.tree.map(lambda a: a.take(runs.order, axis=1), rows)
    lanes, length = jax.tree.leaves(rows)[0].shape[:2]
    lane_axes, row_axes, own = shared_out(mode, lanes, runs.sizes, by_rows=True)
    if mode.split and (lane_axes or row_axes):
        static = mode.local, first, then, own, row_axes
        arguments = (per_run, (lane_axes,)), (rows, (lane_axes, row_axes))
        return on_devices(mode.split, _on_one_device, static, arguments, (lane_axes,))
    dense, widest = len(runs.sizes) == 1 and length > 0, first.widest
    is_short = length <= widest * (1 if lanes == 1 else _LONGEST_WHOLE)
    if dense and is_short and _gets_own_kernel(mode, first, per_run, rows):
        return _whole(mode, first, per_run, rows)
    if dense and length <= widest:
        return _whole(mode, first, per_run, rows, width=_width(length, length, 1, lanes, widest))
    if dense and lanes == 1 and not (mode.on_host or mode.split or is_traced()):
        return _as_one_program(mode, first, then, (length,), (), per_run, rows)
    if dense and lanes == 1:
        parts, rest = divmod(length, widest)
        body, tail = (
            jax.tree.map(lambda a, cut=cut: a[:, cut], rows)
            for cut in (slice(length - rest), slice(length - rest, None))
        )
        halves = [_whole(mode, first, per_run, body, parts)]
        if rest:
            halves.append(
                _whole(mode, first, per_run, tail, width=widest if mode.on_host else None)
            )
        reduced = jax.tree.map(lambda *pair: mode.xp.concatenate(pair, axis=1), *halves)
        counts = np.array([jax.tree.leaves(reduced)[0].shape[1]])
    else:
        reduced, counts = _by_tiles(mode, first, per_run, rows, runs.sizes)
    return (
        reduced
        if (counts == 1).all()
        else reduce_runs(mode, then, then, per_run, reduced, Runs(counts))
    )
