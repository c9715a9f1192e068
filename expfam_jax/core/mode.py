"""What comes in goes out: NumPy in float64, or JAX arrays as the caller has them."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

from expfam_jax.core.crowding import release_if_crowded
from expfam_jax.core.sharding import Split
from expfam_jax.numerics import backend

with jax.ensure_compile_time_eval():
    _NO_TRACE = get_opaque_trace_state()

_MIXED_PRECISION = re.compile(r"^Cannot lower jaxpr|same dtypes, got float\d+, float\d+")
_SHARED_CONSTANT = (
    "The family's functions mix float32 and float64. This happens when one closes over a NumPy "
    "array and is used in both precisions: write jnp.asarray(constant, eta.dtype) inside it."
)


class _OnMesh:
    """`jax.numpy`, whose `asarray` also brings an array onto the mesh that the work is done on."""

    def __init__(self, split: Split) -> None:
        self.split = split

    def asarray(self, value: Any, dtype: Any = None) -> jax.Array:
        return jnp.asarray(self.split.admit(value), dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)


class Mode(NamedTuple):
    """How one public call computes and what it returns."""

    dtype: np.dtype
    numpy: bool  # no JAX array came in, so NumPy goes out
    traced: bool  # inside jit, vmap or grad, where only the status can speak
    on_host: bool  # the values are concrete, and NumPy can read them without a transfer
    device: Any = None
    split: Split | None = None  # how the arguments lie on several devices
    platform: str | None = None  # where they lie, if the default device is of another kind

    @property
    def xp(self) -> Any:
        """The array module for reshaping and slicing between kernels."""
        return np if self.on_host else jnp if self.split is None else _OnMesh(self.split)

    @property
    def local(self) -> "Mode":
        """For the work on one device's part."""
        return self._replace(split=None)

    def floats(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: self.xp.asarray(leaf, self.dtype), tree)

    def output(self, tree: PyTree) -> PyTree:
        if self.numpy:
            return jax.tree.map(_read_only, tree)
        if self.split is not None:
            return jax.tree.map(self.split.publish, tree)
        if not self.on_host:
            return tree
        return jax.device_put(tree, self.device) if self.device else _to_jax(tree)


FLOAT64 = Mode(np.dtype(np.float64), numpy=True, traced=False, on_host=True)


def _read_only(leaf: Any) -> Any:
    array = np.asarray(leaf)
    if not array.ndim:
        return array[()]
    array = array.view()
    array.setflags(write=False)
    return array


_through_jit = jax.jit(lambda scalars: scalars)


def _to_jax(tree: PyTree) -> PyTree:
    """`jax.device_put`. For the many scalars of one fit, a jitted call takes a quarter as long."""
    leaves, structure = jax.tree.flatten(tree)
    if len(scalars := [leaf for leaf in leaves if not np.ndim(leaf)]) < 4:
        return jax.device_put(tree)
    moved = iter(_through_jit(scalars)), iter(jax.device_put([a for a in leaves if np.ndim(a)]))
    return jax.tree.unflatten(structure, (next(moved[np.ndim(a) > 0]) for a in leaves))


def is_traced() -> bool:
    return get_opaque_trace_state() != _NO_TRACE


def _choose(arguments: PyTree) -> Mode:
    # A long list of numbers is data, and too slow to walk.
    leaves = jax.tree.leaves(
        arguments,
        is_leaf=lambda node: (
            isinstance(node, list) and len(node) > 64 and not isinstance(node[0], jax.Array)
        ),
    )
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    traced = is_traced() or any(isinstance(array, jax.core.Tracer) for array in arrays)
    if not arrays and not traced:
        return FLOAT64
    kinds = {(array.dtype, getattr(array, "weak_type", 0)): array for array in arrays}.values()
    floats = [array for array in kinds if jnp.issubdtype(array.dtype, jnp.inexact)]
    dtype = jnp.promote_types(jnp.finfo(jnp.result_type(float, *floats)).dtype, np.float32)
    if traced:
        return Mode(dtype, numpy=False, traced=True, on_host=False, split=Split.of(arrays))
    devices = set().union(*(array.devices() for array in arrays))
    platforms = {device.platform for device in devices}
    platform = min(platforms - {"cpu"}, default="cpu")
    on_host = len(devices) == 1 and backend.of(platform).is_host
    device = devices.pop() if on_host and any(array.committed for array in arrays) else None
    split = None if on_host else Split.of(arrays)
    elsewhere = None if platform == backend.platform() else platform
    return Mode(dtype, False, False, on_host, device=device, split=split, platform=elsewhere)


def _scopes(mode: Mode) -> Iterator[AbstractContextManager[Any]]:
    """Each is entered before the next is chosen."""
    if mode.numpy:
        yield jax.enable_x64(True)
    if mode.platform:
        yield jax.default_device(mode.platform)
    if not backend.current().is_host:
        yield backend.full_precision()
    if mode.split is not None and mode.split.is_explicit:
        mesh = mode.split.mesh
        yield (
            jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
            if mode.traced
            else jax.set_mesh(mesh)
        )


@contextmanager
def enter(*arguments: PyTree) -> Iterator[Mode]:
    """Choose the mode of a public call from its arguments, and compute in it."""
    mode = _choose(arguments)
    if not mode.traced:
        release_if_crowded()
    try:
        with ExitStack() as stack:
            for scope in _scopes(mode):
                stack.enter_context(scope)
            yield mode
    except (TypeError, ValueError) as error:
        if _MIXED_PRECISION.search(str(error)):
            raise ValueError(_SHARED_CONSTANT) from error
        raise
