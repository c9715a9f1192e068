"""Arrays that lie on several devices: which of their axes are cut, and work on each part.

Fits that are shared out need nothing of each other. Rows that are shared out make partial sums,
which a kernel adds up with `pooled`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

Axes = tuple[str, ...]  # of a mesh


class _Cut(NamedTuple):
    """An axis of an argument that is shared out."""

    length: int
    leading: bool
    axes: Axes


def _sharding(array: Any) -> NamedSharding | None:
    """Unless the array is on one device, or within a caller's own `shard_map`."""
    traced = isinstance(array, jax.core.Tracer)
    found = jax.typeof(array).sharding if traced else getattr(array, "sharding", None)
    several = isinstance(found, NamedSharding) and found.mesh.size > 1
    return found if several and AxisType.Manual not in found.mesh.axis_types else None  # type: ignore[union-attr]


def _with_auto_axes(mesh: Any) -> Any:
    if isinstance(mesh, Mesh):
        return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    return mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))


def _on_mesh(array: Any, mesh: Any, spec: PartitionSpec) -> Any:
    if isinstance(array, jax.core.Tracer):
        return jax.reshard(array, NamedSharding(mesh.abstract_mesh, spec))
    return jax.device_put(array, NamedSharding(mesh, spec)) if isinstance(mesh, Mesh) else array


class Split(NamedTuple):
    """How the arguments of one call lie on a mesh.

    The work is done with Auto axes, on which any operation is allowed.
    """

    given: Any  # the caller's mesh, which inside a trace is abstract
    cuts: tuple[_Cut, ...] | None  # None where a trace hides them

    @classmethod
    def of(cls, arrays: Sequence[Any]) -> "Split | None":
        found = [(a, s) for a in sorted(arrays, key=lambda a: -a.size) if (s := _sharding(a))]
        if not found:
            return None
        mesh = found[0][1].mesh
        if isinstance(found[0][0], jax.core.Tracer) and AxisType.Explicit not in mesh.axis_types:
            return cls(mesh, None)
        cuts = [
            _Cut(array.shape[position], position == 0, (axes,) if isinstance(axes, str) else axes)
            for array, sharding in found
            for position, axes in enumerate(sharding.spec)
            if axes
        ]
        return cls(mesh, tuple(dict.fromkeys(cuts)))

    @property
    def mesh(self) -> Any:
        return _with_auto_axes(self.given)

    @property
    def is_explicit(self) -> bool:
        return AxisType.Explicit in self.given.axis_types

    def devices(self, axes: Axes) -> int:
        return math.prod(self.given.shape[name] for name in axes)

    def of_fits(self, fits: int) -> Axes:
        """The axes that share out so many fits or lanes."""
        if self.cuts is None:
            return self.given.axis_names if fits and fits % self.given.size == 0 else ()
        return next((c.axes for c in self.cuts if c.leading and fits and fits % c.length == 0), ())

    def of_rows(self, lanes: int, rows: int) -> Axes:
        """The other axes, if they share out the rows."""
        taken = set(self.of_fits(lanes))
        if self.cuts is None:
            return () if taken else self.of_fits(rows)
        return next((c.axes for c in self.cuts if c.length == rows and not taken & {*c.axes}), ())

    def _spec(self, shape: tuple[int, ...]) -> PartitionSpec:
        """Each cut goes to the first axis of its length."""
        spec: list[Axes | None] = [None] * len(shape)
        for cut in self.cuts or ():
            free = [k for k, n in enumerate(shape) if n == cut.length and spec[k] is None]
            if free and not any({*cut.axes} & {*axes} for axes in spec if axes):
                spec[free[0] if cut.leading else free[-1]] = cut.axes
        return PartitionSpec(*spec)

    def admit(self, array: Any) -> Any:
        """The same array, with Auto axes."""
        sharding = _sharding(array)
        if sharding is None or AxisType.Explicit not in sharding.mesh.axis_types:
            return array
        spec = PartitionSpec() if isinstance(array, jax.core.Tracer) else sharding.spec
        return _on_mesh(array, _with_auto_axes(sharding.mesh), spec)

    def publish(self, array: Any) -> Any:
        """A result on the caller's mesh, shared out as the arguments were."""
        if self.cuts is None or not isinstance(array, jax.Array):
            return array
        with jax.sharding.use_abstract_mesh(self.given.abstract_mesh):
            return _on_mesh(array, self.given, self._spec(array.shape))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Across:
    """Marks rows as one device's share of them."""

    axes: Axes


def from_all(across: Across, tree: PyTree) -> PyTree:
    """Each device's values, on a new first axis."""
    own = jnp.arange(lax.axis_size(across.axes)) == lax.axis_index(across.axes)

    def one(leaf: Any) -> Any:
        spread = jnp.where(jnp.expand_dims(own, range(1, 1 + leaf.ndim)), leaf, 0)
        return lax.psum(spread, across.axes).astype(leaf.dtype)

    return jax.tree.map(one, tree)


def pooled(across: Across | None, tree: PyTree, join: Callable[..., PyTree] | None = None) -> Any:
    """Sums over this device's rows, as sums over all; or the results that `join` combines."""
    if across is None:
        return tree
    if join is None:
        return lax.psum(tree, across.axes)
    parts = from_all(across, tree)
    each = (jax.tree.map(lambda a, k=k: a[k], parts) for k in range(lax.axis_size(across.axes)))
    return functools.reduce(join, each)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _on_devices(
    function: Any, static: Any, mesh: Any, specs: Any, out_specs: Any, trees: Any
) -> Any:
    in_specs = jax.tree.unflatten(jax.tree.structure(trees), specs)
    local = functools.partial(function, *static)
    return jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(
        *trees
    )


def on_devices(
    split: Split,
    function: Callable[..., PyTree],
    static: tuple[Hashable, ...],
    arguments: Sequence[tuple[PyTree, tuple[Axes, ...]]],
    results: Any,
) -> PyTree:
    """`function(*static, *arguments)` on each device's part of them.

    With each argument come the mesh's axes that share out its first axes; one of length 1 is not
    cut. `results` says the same of the result, or of each in a list of them.
    """

    def spec(axes: tuple[Axes, ...], shape: tuple[int, ...] = (0, 0)) -> PartitionSpec:
        return PartitionSpec(
            *(a if a and n != 1 else None for a, n in zip(axes, shape, strict=False))
        )

    specs = tuple(
        spec(axes, np.shape(a)) for tree, axes in arguments for a in jax.tree.leaves(tree)
    )
    out_specs = tuple(map(spec, results)) if isinstance(results, list) else spec(results)
    trees = jax.tree.map(split.admit, tuple(tree for tree, _ in arguments))
    return _on_devices(function, static, split.mesh, specs, out_specs, trees)


def on_host(array: Any) -> np.ndarray:
    """A small array in NumPy. If other processes hold parts of it, they must all ask for it too."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
