"""A verb's per-row arguments as users hold them: counting, cutting and sampling their rows."""

import math
import mmap
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from expfam_jax.core import intake


def has_rows(value: Any) -> bool:
    """Whether it is more than None, a name, or one number for all the rows."""
    if isinstance(value, list | tuple | Mapping) or intake.as_table(value) is not None:
        return True
    return np.ndim(value) > 0


def leaves(value: Any) -> Iterator[Any]:
    """The arrays and tables in a tuple or a dict of them."""
    if isinstance(value, tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(part)
    elif has_rows(value):
        yield value if (table := intake.as_table(value)) is None else table


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "ndim")


def length(leaf: Any, axis: int) -> int | None:
    """None if the array has no such axis. The rows of a table are always its first."""
    if not _is_array(leaf):
        return len(leaf)
    return leaf.shape[axis] if -leaf.ndim <= axis < leaf.ndim else None


def numbers_in(value: Any) -> int:
    return sum(math.prod(np.shape(leaf)) for leaf in leaves(value))


def cut(value: Any, axis: int, rows: slice) -> Any:
    if isinstance(value, Mapping):
        return {name: cut(part, axis, rows) for name, part in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(cut(part, axis, rows) for part in value)
    if not has_rows(value):
        return value
    [leaf] = leaves(value)
    return leaf[(slice(None),) * (axis % leaf.ndim) + (rows,)] if _is_array(leaf) else leaf[rows]


def checksum(value: Any) -> int:
    """The sum of the entries' bits, which does not depend on the rows' order or their chunks."""

    def of(array: np.ndarray) -> int:
        if array.dtype.kind not in "biufmM" or array.itemsize > 8:
            import pandas as pd

            array = pd.util.hash_array(array.ravel().astype(object))
        return int(array.view(f"u{array.itemsize}").sum(dtype=np.uint64))

    def arrays(leaf: Any) -> list[np.ndarray]:
        if intake.is_frame(leaf):
            return [column.to_numpy() for column in leaf.iter_columns()]
        return [np.asarray(leaf)]

    return sum(of(array) for leaf in leaves(value) for array in arrays(leaf))


def mapping_of(array: Any) -> mmap.mmap | None:
    """The file's mapping, if this is a view of an `np.memmap` whose pages are all in the file."""
    mode = "c"
    while isinstance(array, np.ndarray):
        mode, array = getattr(array, "mode", mode), array.base
    return array if isinstance(array, mmap.mmap) and mode != "c" else None


def release(value: Any) -> None:
    """Hand back the mapped pages that were read, which count as the process's memory."""
    for leaf in leaves(value):
        if (mapping := mapping_of(leaf)) is not None and hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)


def _scrambled(index: np.ndarray) -> np.ndarray:
    """A bijection of 64-bit numbers that looks random: the output function of SplitMix64."""
    bits = index * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits ^ bits >> np.uint64(31)


class Reservoir:
    """A uniform sample of `size` rows of a pass, in their order, the same whatever the chunks.

    Rows are taken in runs of `piece`. All are kept if there are no more than `size`.
    """

    def __init__(self, size: int, seed: int = 0, piece: int = 1) -> None:
        self.size, self.piece, self.offset = size, piece, np.uint64((1 + seed % 2**20) << 43)
        self.seen = 0
        self.rows: PyTree = None
        self.index, self._keys = np.zeros(0, np.uint64), np.zeros(0, np.uint64)

    def add(self, rows: PyTree) -> None:
        """The leaves are NumPy arrays with the rows first. They are copied."""
        count = len(jax.tree.leaves(rows)[0])
        index = np.arange(self.seen, self.seen + count, dtype=np.uint64)
        keys = _scrambled(index // np.uint64(self.piece) + self.offset)
        self.seen += count
        full = len(self._keys) == self.size
        new = np.flatnonzero(keys <= self._keys.max()) if full else np.arange(count)
        joined = jax.tree.map(lambda a: a[new], (keys, index, rows))
        if self.rows is not None:
            old = self._keys, self.index, self.rows
            joined = jax.tree.map(lambda *pair: np.concatenate(pair), old, joined)
        if len(keys := joined[0]) > self.size:
            last = np.partition(keys, self.size - 1)[self.size - 1]
            kept = keys < last
            kept[np.flatnonzero(keys == last)[: self.size - kept.sum()]] = True
            joined = jax.tree.map(lambda a: a[kept], joined)
        self._keys, self.index, self.rows = joined
