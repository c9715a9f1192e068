"""Applying a function of one parameter and one observation to batches of them, as NumPy would."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from expfam_jax.core import intake
from expfam_jax.core.batching import map_fits
from expfam_jax.core.crowding import note_new_kernel
from expfam_jax.core.definition import Defined, Definition, Layout
from expfam_jax.core.mode import Mode
from expfam_jax.numerics import backend

_TEMPORARIES = 16  # arrays that a long sum keeps at once
_SPILL = 16  # blocks of the batching driver, that those arrays may fill
_LARGEST_STATISTIC = 2**25  # entries, unless an observation is of a like size
_WIDEST_EVENT = 512  # the search for an observation's size, where η alone is given, ends here

_Kind = Literal["point", "named", "mean"]  # the methods' parameter, its named form, or a mean of T


class Batched(NamedTuple):
    """A pytree, and how many trailing axes of each leaf belong to one member of the batch."""

    tree: PyTree
    ranks: tuple[int, ...]

    @classmethod
    def leading(cls, tree: PyTree, batch_ndim: int) -> "Batched":
        return cls(tree, tuple(np.ndim(leaf) - batch_ndim for leaf in jax.tree.leaves(tree)))

    @classmethod
    def scalars(cls, tree: PyTree) -> "Batched":
        return cls(tree, (0,) * len(jax.tree.leaves(tree)))

    def shapes(self) -> list[tuple[int, ...]]:
        leaves = jax.tree.leaves(self.tree)
        return [np.shape(a)[: np.ndim(a) - r] for a, r in zip(leaves, self.ranks, strict=True)]

    def with_axes(self, ndim: int) -> PyTree:
        """The tree with axes of length 1 in front of each leaf, to make `ndim` batch axes."""
        leaves, structure = jax.tree.flatten(self.tree)
        pairs = zip(leaves, self.ranks, strict=True)
        shaped = (a.reshape((1,) * (ndim + rank - a.ndim) + a.shape) for a, rank in pairs)
        return jax.tree.unflatten(structure, shaped)

    def spread(self, mode: Mode, batch: tuple[int, ...]) -> PyTree:
        """The tree with every leaf broadcast to lead with `batch`."""
        leaves, structure = jax.tree.flatten(self.tree)
        return jax.tree.unflatten(
            structure,
            (
                mode.xp.broadcast_to(leaf, batch + leaf.shape[leaf.ndim - rank :])
                for leaf, rank in zip(leaves, self.ranks, strict=True)
            ),
        )


@functools.lru_cache(maxsize=256)
def batch_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        found = " and ".join(map(str, dict.fromkeys(shape for shape in shapes if shape)))
        raise ValueError(
            f"The batch shapes {found} do not broadcast. They come from the parameters, the "
            "data and the family's fixed numbers."
        ) from None


def reshape_batch(tree: PyTree, batch_ndim: int, batch: tuple[int, ...]) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [a.reshape(batch + a.shape[batch_ndim:]) for a in leaves])


@functools.lru_cache(maxsize=1024)
def _layout(structure: Any, event: tuple[int, ...], kind: _Kind) -> Layout:
    def shaped(fixed: list[jax.Array], x: jax.Array) -> PyTree:
        definition = structure.unflatten(fixed).definition
        point, curve = definition.T(x), definition.curve
        if curve and kind != "mean":
            point = curve.layout.unravel(jnp.asarray(curve.init, x.dtype))
        return dict(definition.params(point)) if kind == "named" else point

    number, x = (jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for shape in ((), event))
    layout = Layout.of(jax.eval_shape(shaped, [number] * structure.num_leaves, x))
    if layout.size > max(_LARGEST_STATISTIC, 16 * math.prod(event)):
        raise ValueError(
            f"The statistic is limited to {_LARGEST_STATISTIC:,} entries, and has {layout.size:,} "
            f"for observations of shape {event}."
        )
    return layout


def layout_of(family: Defined, event: tuple[int, ...], kind: _Kind = "mean") -> Layout:
    """The layout of T, or of another kind of parameter, for observations of shape `event`."""
    return _layout(jax.tree.structure(family), event, kind)


def events(family: Defined, sizes: Any = ()) -> Iterator[tuple[int, ...]]:
    """The shapes of observation that the statistic accepts, these sizes first."""
    ndim = family.definition.event_ndim
    if ndim == 0:
        yield ()
        return
    for size in dict.fromkeys((*sizes, *range(2, _WIDEST_EVENT))):
        try:
            layout_of(family, (size,) * ndim)
        except (TypeError, ValueError, IndexError):
            continue
        yield (size,) * ndim


def parameters(
    mode: Mode,
    family: Defined,
    value: PyTree,
    role: str,
    *,
    event: tuple[int, ...] | None = None,
    kind: _Kind = "point",
) -> Batched:
    """`value` as a batch of parameters of this kind."""
    return parameters_and_event(mode, family, value, role, event=event, kind=kind)[0]


def parameters_and_event(
    mode: Mode,
    family: Defined,
    value: PyTree,
    role: str,
    *,
    event: tuple[int, ...] | None = None,
    kind: _Kind = "point",
) -> tuple[Batched, tuple[int, ...]]:
    """The same, and the shape of an observation, which follows from that of a parameter."""
    known = [] if event is None else [event]
    first = next(iter(known or events(family)), None)
    if first is None:
        raise ValueError("The statistic accepts no observation of the sizes that were tried.")
    example = layout_of(family, first, kind)
    wanted = f"{role} must be {example.describe()}, after any batch axes."
    if isinstance(value, list) and example.structure.children():
        value = value if example.structure.node_data()[0] is list else tuple(value)
    try:
        leaves = example.structure.flatten_up_to(value)
    except ValueError:
        raise ValueError(wanted) from None
    leaves = [intake.floats(mode, leaf, role) for leaf in leaves]
    sizes = [leaf.shape[-1] + more for leaf in leaves if leaf.ndim for more in (0, 1)]
    for shape in known or events(family, sizes):
        layout = layout_of(family, shape, kind)
        pairs = zip(leaves, layout.shapes, strict=True)
        if all(not core or leaf.shape[-len(core) :] == core for leaf, core in pairs):
            ranks = tuple(map(len, layout.shapes))
            return Batched(layout.structure.unflatten(leaves), ranks), shape
    raise ValueError(f"{wanted} It has shapes {[leaf.shape for leaf in leaves]}.")


def observations(mode: Mode, definition: Definition, x: Any) -> tuple[Batched, tuple[int, ...]]:
    """`x` as a batch of observations, and the shape of one."""
    x = intake.as_pairs(x) if definition.is_complex else x
    x, ndim = intake.floats(mode, x, "x"), definition.event_ndim
    if x.ndim < ndim:
        raise ValueError(f"One observation has {ndim} axes, but x has shape {x.shape}.")
    return Batched(x, (ndim,)), x.shape[x.ndim - ndim :]


def _in_blocks(function: Callable[..., PyTree], in_axes: Any, block: int) -> Callable[..., PyTree]:
    """`vmap`, a block at a time."""

    def mapped(*leaves: jax.Array) -> PyTree:
        def on_one(parts: list[jax.Array | None]) -> PyTree:
            return function(*(a if b is None else b for a, b in zip(leaves, parts, strict=True)))

        varying = [None if axis is None else a for a, axis in zip(leaves, in_axes, strict=True)]
        return jax.lax.map(on_one, varying, batch_size=block)

    return mapped


def _cost(definition: Definition, cores: list[int], work: int) -> int:
    """About how many numbers one call holds, given the size of each of its arguments."""
    sums = _TEMPORARIES * max(work, definition.work_at(sum(cores)))
    return max(*cores, max(sums, 1) * max(definition.row_work, 1))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _vectorised(
    function: Callable[..., PyTree],
    static: tuple[Hashable, ...],
    ranks: tuple[int, ...],
    work: int,
    *trees: PyTree,
) -> PyTree:
    note_new_kernel()
    leaves, structure = jax.tree.flatten(trees)

    def on_one(*leaves: jax.Array) -> PyTree:
        family, *rest = jax.tree.unflatten(structure, leaves)
        return function(family.definition, *static, *rest)

    # What does not vary along an axis is not mapped over it: A is computed once per η, not per x.
    shapes = [leaf.shape[: leaf.ndim - rank] for leaf, rank in zip(leaves, ranks, strict=True)]
    batch = np.broadcast_shapes(*shapes)
    shapes = [(1,) * (len(batch) - len(shape)) + shape for shape in shapes]
    cores = [math.prod(a.shape[a.ndim - r :]) for a, r in zip(leaves, ranks, strict=True)]
    cost = math.prod(batch) * _cost(trees[0].definition, cores, work)
    held = backend.current().held  # a larger job is cut along its longest axis
    mapped: Callable[..., PyTree] = on_one
    for axis in reversed(range(len(batch))):
        in_axes = [None if shape[axis] == 1 else 0 for shape in shapes]
        if axis == np.argmax(batch) and batch[axis] > 1 and cost > held:
            mapped = _in_blocks(mapped, in_axes, max(1, batch[axis] * held // cost))
        else:
            mapped = jax.vmap(mapped, in_axes, axis_size=batch[axis])
    squeezed = (
        leaf.reshape(tuple(n for n in shape if n != 1) + leaf.shape[leaf.ndim - rank :])
        for leaf, shape, rank in zip(leaves, shapes, ranks, strict=True)
    )
    with backend.full_precision():
        return mapped(*squeezed)


def _on_block(
    task: tuple[Any, ...], structure: Any, axis: int, cut: tuple[bool, ...], own: Any, common: Any
) -> PyTree:
    parts = iter(common), (jnp.moveaxis(leaf, 0, axis) for leaf in own)
    found = _vectorised(*task, *structure.unflatten(next(parts[is_cut]) for is_cut in cut))
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, 0), found)


def _along_longest_axis(
    mode: Mode, task: tuple[Any, ...], trees: list[PyTree], batch: tuple[int, ...]
) -> PyTree:
    """The batching driver takes that axis, so that every core works and no length compiles."""
    (*_, ranks, work), axis = task, batch.index(max(batch))
    leaves, structure = jax.tree.flatten(trees)
    cut, cores, own, common = [], [], [], []
    for leaf, rank in zip(map(np.asarray, leaves), ranks, strict=True):
        full = leaf.reshape((1,) * (len(batch) + rank - leaf.ndim) + leaf.shape)
        cut.append(full.shape[axis] > 1)
        cores.append(math.prod(full.shape[len(batch) :]))
        own += [np.moveaxis(full, axis, 0) if axis else full] if cut[-1] else []
        common += [] if cut[-1] else [full]
    # Temporaries may spill from the cache: a smaller block would compute a shared A more often.
    each = max(4 * sum(cores), _cost(trees[0].definition, cores, work) // _SPILL)
    found = map_fits(
        mode,
        _on_block,
        (own,),
        cost=each * math.prod(batch) // batch[axis],
        static=(task, structure, axis, tuple(cut)),
        shared=(common,),
    )
    return jax.tree.map(lambda leaf: np.moveaxis(leaf, 0, axis), found) if axis else found


def apply(
    mode: Mode,
    function: Callable[..., PyTree],
    family: Defined,
    *arguments: Batched,
    static: tuple[Hashable, ...] = (),
    work: int = 0,
) -> PyTree:
    """`function(definition, *static, *arguments)` over the broadcast batch.

    `work` is how many numbers one call holds, where that is more than A does.
    """
    everything = (Batched.scalars(mode.floats(family)), *arguments)
    batch = batch_shape(*(shape for argument in everything for shape in argument.shapes()))
    ranks = tuple(rank for argument in everything for rank in argument.ranks)
    trees = [argument.tree for argument in everything]
    task = function, static, ranks, work
    if mode.on_host and math.prod(batch) > 1:
        return mode.output(_along_longest_axis(mode, task, trees, batch))
    trees = trees if mode.split is None else jax.tree.map(mode.split.admit, trees)
    return mode.output(_vectorised(*task, *trees))
