"""Small arrays cross into and out of XLA in one buffer for each dtype.

Each array that crosses costs a few microseconds, which adds up to most of a small call.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

_SMALL = 256  # numbers

_Place = tuple[int, slice | None, tuple[int, ...]]  # a leaf's buffer, its part of it, its shape


@dataclasses.dataclass(frozen=True, eq=False)
class _Plan:
    members: tuple[tuple[int, ...], ...]  # the leaves in each buffer
    places: tuple[_Place, ...]


# Plans are compared by identity, which is quick, so one that is evicted would compile again.
@functools.cache
def _plan(kinds: tuple[tuple[Any, tuple[int, ...]] | None, ...]) -> _Plan:
    """From the dtype and shape of each leaf, or None for one that travels alone."""
    members: dict[Any, list[int]] = {}
    for position, kind in enumerate(kinds):
        members.setdefault(position if kind is None else str(kind[0]), []).append(position)
    places: dict[int, _Place] = {}
    for buffer, positions in enumerate(members.values()):
        end = 0
        for position in positions:
            shape = kind[1] if (kind := kinds[position]) else ()
            begin, end = end, end + math.prod(shape)
            places[position] = buffer, kind and slice(begin, end), shape
    return _Plan(tuple(map(tuple, members.values())), tuple(places[k] for k in sorted(places)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    buffers: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    plan: _Plan = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, xp: Any, tree: PyTree) -> "Packed":
        """Pack the leaves that are small arrays of the module `xp`."""
        leaves, structure = jax.tree.flatten(tree)
        own: Any = np.ndarray | np.generic if xp is np else jax.Array
        kinds = tuple(
            [
                (a.dtype, a.shape) if isinstance(a, own) and a.size <= _SMALL else None
                for a in leaves
            ]
        )
        plan = _plan(kinds)
        buffers = [
            xp.concatenate([leaves[k].ravel() for k in ks]) if kinds[ks[0]] else leaves[ks[0]]
            for ks in plan.members
        ]
        return cls(buffers, structure, plan)

    def on_host(self) -> "Packed":
        for buffer in self.buffers[:1]:
            buffer.block_until_ready()  # unlike NumPy's wait, this one hears Ctrl-C
        return Packed(list(map(np.asarray, self.buffers)), self.structure, self.plan)

    def unpack(self) -> PyTree:
        buffers = self.buffers
        return self.structure.unflatten(
            [
                buffers[k] if part is None else buffers[k][part].reshape(shape)
                for k, part, shape in self.plan.places
            ]
        )
