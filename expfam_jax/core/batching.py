"""The one batching driver: run a kernel over many fits, in blocks, on every core.

Blocks keep the work in cache, bound the memory, and stop a slow fit from holding up more than
its own block. Their sizes come from a short list, so a new batch size seldom compiles.
"""

import dataclasses
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from expfam_jax.core.crowding import note_new_kernel
from expfam_jax.core.mode import Mode, is_traced
from expfam_jax.core.packing import Packed
from expfam_jax.core.sharding import on_devices
from expfam_jax.numerics import backend

_LARGE = 2**18  # numbers, whose copy is worth sharing among the cores, or avoiding
_ONE_SHAPE = 8  # blocks, in the window of a kernel that has no other
_ALIGNMENT = 64  # bytes: a NumPy array aligned so enters JAX without a copy


def next_power(base: int, at_least: float) -> int:
    """The base must be a power of 2."""
    bits = max(math.ceil(at_least) - 1, 0).bit_length()
    return 1 << bits + -bits % (base.bit_length() - 1)


@functools.cache
def workers() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """One pool per process, since threads do not survive a fork."""
    return ThreadPoolExecutor(threads, thread_name_prefix="expfam_jax")


def threads() -> tuple[ThreadPoolExecutor, int]:
    """The pool that hands work to the current back end, and its size."""
    count = backend.current().threads or workers()
    return _pool(os.getpid(), count), count


def _block_size(mode: Mode, cost: int) -> int:
    sizes = backend.current()
    budget = min(sizes.block, sizes.task) if mode.on_host else sizes.block
    return next_power(2, budget / cost / 1.5)


def _allocate(total: int, like: list[np.ndarray]) -> list[np.ndarray]:
    """Aligned arrays of `total` fits, cut from one allocation so that it gets huge pages."""
    sizes = [total * a[0].nbytes for a in like]
    arena = np.empty(sum(sizes) + _ALIGNMENT * len(like), np.uint8)
    arrays, end = [], 0
    for a, size in zip(like, sizes, strict=True):
        begin = end + -(arena.ctypes.data + end) % _ALIGNMENT
        end = begin + size
        arrays.append(arena[begin:end].view(a.dtype).reshape(total, *a.shape[1:]))
    return arrays


def owned(
    array: np.ndarray, dtype: Any, order: Int[np.ndarray, " rows"] | None, copy: Any = None
) -> np.ndarray:
    """An aligned `copy` of an array shaped (lanes, rows, ...), with its rows in `order`."""
    shape = (len(array), array.shape[1] if order is None else len(order), *array.shape[2:])
    if copy is None:
        [copy] = _allocate(shape[0], [np.broadcast_to(np.zeros((), dtype), (1, *shape[1:]))])

    def fill(lanes: slice, rows: slice) -> None:
        part = array[lanes]
        copy[lanes, rows] = part[:, rows] if order is None else part.take(order[rows], axis=1)

    if copy.size < 4 * _LARGE:
        fill(slice(None), slice(None))
        return copy
    # Most of the time goes into page faults, which the cores can share.
    axis, parts = int(shape[0] < workers()), copy.size // (2 * _LARGE)
    edges = np.linspace(0, shape[axis], parts + 1).astype(int)
    cuts = [slice(*pair) for pair in itertools.pairwise(edges)]
    whole = [slice(None)] * len(cuts)
    list(_pool(os.getpid(), workers()).map(fill, *((whole, cuts) if axis else (cuts, whole))))
    return copy


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Shifted:
    """An array that lies `offset` entries into a flat one, which is aligned where it can be.

    NumPy aligns a large array to 16 bytes only, and JAX would copy all of it.
    """

    flat: Any
    offset: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def around(cls, part: np.ndarray) -> Any:
        """`part` within the array that it is a view of; `part` itself if it is small or no view."""
        whole, room = part.base, _ALIGNMENT // part.itemsize
        if not (
            isinstance(whole, np.ndarray)
            and (whole.dtype, whole.flags.forc, part.flags.c_contiguous) == (part.dtype, True, True)
            and _LARGE <= part.size <= whole.size - room
        ):
            return part
        position = (part.ctypes.data - whole.ctypes.data) // part.itemsize
        begin = position - part.ctypes.data % _ALIGNMENT // part.itemsize
        begin = min(max(begin, 0), whole.size - part.size - room)
        flat = whole.ravel("K")[begin : begin + part.size + room]
        return cls(flat, np.int32(position - begin), part.shape)

    def cut(self, start: Any, block: int) -> Array:
        row = math.prod(self.shape[1:])
        begin = self.offset + row * jnp.minimum(start, self.shape[0] - block)
        return lax.dynamic_slice_in_dim(self.flat, begin, block * row).reshape(
            block, *self.shape[1:]
        )


def _is_shifted(node: Any) -> bool:
    return isinstance(node, _Shifted)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run(
    kernel: Callable[..., PyTree],
    static: tuple[Hashable, ...],
    block: int,
    gather: Callable[..., PyTree] | None,
    fits: PyTree,
    source: PyTree,
    shared: PyTree,
    span: Int[Array, "2"] | None,
) -> PyTree:
    """Run the kernel on the fits from `span[0]` up to `span[1]`, or on all."""
    note_new_kernel()
    total = jax.tree.leaves(fits, _is_shifted)[0].shape[0]
    if isinstance(shared, Packed):
        shared = backend.unfused(shared.unpack())

    def run_block(fits: PyTree) -> PyTree:
        with backend.full_precision():
            return kernel(*static, *(gather(source, *fits) if gather else fits), *shared)

    if total <= block:
        return run_block(fits)
    first, last = (0, total) if span is None else span
    traced_once = jax.jit(run_block)

    def cut(start: Any) -> PyTree:
        def one(a: Any) -> Array:
            return (
                a.cut(start, block) if _is_shifted(a) else lax.dynamic_slice_in_dim(a, start, block)
            )

        return jax.tree.map(one, fits, is_leaf=_is_shifted)

    def store(index: Array, outputs: PyTree) -> PyTree:
        # Slices clamp, so the last block steps back over its neighbour: nothing is padded.
        start = first + index * block
        # The barrier keeps the kernel's last steps out of the loop that stores them, which is slow.
        found = backend.unfused(traced_once(cut(start)))
        return jax.tree.map(
            lambda a, part: lax.dynamic_update_slice_in_dim(a, part, start, 0), outputs, found
        )

    shapes = traced_once.eval_shape(cut(0))
    blank = jax.tree.map(lambda a: jnp.zeros((total, *a.shape[1:]), a.dtype), shapes)
    return lax.fori_loop(0, -((first - last) // block), store, blank)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_packed(kernel: Callable[..., PyTree], static: tuple[Hashable, ...], given: Packed) -> Any:
    note_new_kernel()
    with backend.full_precision():
        return Packed.of(jnp, backend.unfused(kernel(*static, *backend.unfused(given.unpack()))))


def run_in_turn(steps: Sequence[tuple[Any, tuple[Hashable, ...]]], arguments: PyTree) -> list[Any]:
    """The results of (kernel, static) steps on one block, each being the next one's arguments.

    Waking XLA's thread and waiting for it is a third of a small call, and here it is done once.
    """
    packed = [Packed.of(np, arguments)]
    for kernel, static in steps:
        packed.append(_run_packed(kernel, static, packed[-1]))
    return [found.on_host().unpack() for found in packed[1:]]


def map_fits(
    mode: Mode,
    kernel: Callable[..., PyTree],
    fits: tuple[PyTree, ...],
    *,
    cost: int,
    static: tuple[Hashable, ...] = (),
    shared: tuple[PyTree, ...] = (),
    gather: Callable[..., tuple[PyTree, ...]] | None = None,
    source: PyTree = None,
    one_shape: bool = False,
) -> PyTree:
    """`kernel(*static, *fits, *shared)`, where `fits` and the result lead with one axis of fits.

    `cost` is about how many numbers the kernel holds per fit. Given `gather`, a block's arguments
    are `gather(source, *fits)`, so they never exist for the whole batch at once. With
    `one_shape`, a kernel that is slow to compile is compiled once on a CPU, for any number of fits.
    """
    total, block = len(jax.tree.leaves(fits)[0]), _block_size(mode, cost)
    if mode.split and (axes := mode.split.of_fits(total)):
        cuts = (fits, (axes,)), (source, ()), (shared, ()), (None, ())
        return on_devices(mode.split, _run, (kernel, static, block, gather), cuts, (axes,))
    if not mode.on_host:
        # How many fits are picked out depends on the data, and each new number would compile.
        picked = gather and all(isinstance(a, np.ndarray) for a in jax.tree.leaves(fits))
        pads = picked and total <= block and not (mode.split or is_traced())
        if not pads or (select := _padding(total, block)) is None:
            return _run(kernel, static, block, gather, fits, source, shared, None)
        fits = jax.tree.map(lambda a: a[select], fits)
        found = _run(kernel, static, block, gather, fits, source, shared, None)
        return jax.tree.map(lambda a: a[:total], found)

    def arguments(select: Any) -> PyTree:
        part = fits if select is None else jax.tree.map(lambda a: a[select], fits)
        return gather(source, *part) if gather else part

    def run(select: slice, span: np.ndarray) -> PyTree:
        part = arguments(select)
        if select.stop - select.start > block:
            part = jax.tree.map(_Shifted.around, part)
        return _run(kernel, static, block, None, part, None, common, span)

    is_host = backend.current().is_host
    one_shape &= is_host and total > 0
    if total <= block and not one_shape:
        select = _padding(total, block)
        [found] = run_in_turn([(kernel, static)], (*arguments(select), *shared))
        return found if select is None else jax.tree.map(lambda a: a[:total], found)
    common = Packed.of(np, shared) if is_host else jax.device_put(shared)  # not with each task
    most = max(1, backend.current().task // (block * cost))
    most = min(most, _ONE_SHAPE if one_shape else next_power(4, total // block + 1) // 4)
    if total < most * block:
        fits = jax.tree.map(lambda a: a[np.minimum(np.arange(most * block), total - 1)], fits)
    return _run_tasks(run, total, block, most)


def _padding(total: int, block: int) -> Int[np.ndarray, " padded"] | None:
    """The fits, with the last repeated to make one of a few sizes; None if they are one."""
    padded = min(next_power(4, total), block) if total else 0
    return None if padded == total else np.minimum(np.arange(padded), total - 1)


def _run_tasks(
    run: Callable[[slice, np.ndarray], PyTree], total: int, block: int, per_window: int
) -> PyTree:
    """Share the blocks evenly among the threads, and put their results together.

    A call into XLA costs as much as a few blocks, so the tasks are few. Each gets a window of one
    size, to compile once, and works on a span within it. On an accelerator each thread waits only
    for its own task, so the transfers of the others go on beside that work.
    """
    blocks, threads = -(-total // block), backend.current().threads or workers()
    tasks = min(blocks, threads * -(-blocks // (per_window * threads)))
    edges = [min(total, blocks * k // tasks * block) for k in range(tasks + 1)]
    window = per_window * block
    outputs: list[np.ndarray] = []
    lock = threading.Lock()

    def task(start: int, end: int) -> Any:
        corner = max(min(start, total - window), 0)
        span = np.array([start - corner, end - corner], np.int32)
        leaves, structure = jax.tree.flatten(run(slice(corner, corner + window), span))
        leaves = [np.asarray(leaf)[start - corner : end - corner] for leaf in leaves]
        with lock:
            outputs[:] = outputs or _allocate(total, leaves)
        for output, leaf in zip(outputs, leaves, strict=True):
            output[start:end] = leaf
        return structure

    *_, structure = _pool(os.getpid(), threads).map(backend.inherited(task), edges, edges[1:])
    return structure.unflatten(outputs)
