"""Sums over the rows of one fit, in blocks of one length, into which a stream is packed again.

Each block is summed in the working precision, and the blocks in float64.
"""

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from expfam_jax.core.arrangement import Arrangement
from expfam_jax.core.batching import next_power, threads
from expfam_jax.core.chunks import Stream
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode
from expfam_jax.core.prior import Prior
from expfam_jax.core.tiles import Runs
from expfam_jax.latent import information, reading, survey
from expfam_jax.latent.information import Information
from expfam_jax.latent.records import At, Model, Rows, Setting, Start
from expfam_jax.numerics import backend

LONGEST_BLOCK = 2**20  # rows, unless one sequence has more
SHORTEST_BLOCK = 256


class Block(NamedTuple):
    first: int  # the number of its first row in the stream
    used: int  # the rest are padding
    rows: Rows

    @property
    def present(self) -> Any:
        return jnp.arange(len(self.rows.x)) < self.used


def one_run(rows: int, labels: Labels) -> Arrangement:
    return Arrangement(Runs(np.array([rows])), rows, labels)


def _blank(like: Rows, length: int, dtype: np.dtype) -> Rows:
    x, weight = np.zeros((length, *like.x.shape[1:]), dtype), np.zeros(length, dtype)
    return Rows(x, weight) if like.first is None else Rows(x, weight, weight + 1, weight.copy())


def pack(parts: Iterable[Rows], length: int, dtype: np.dtype, first: int = 0) -> Iterator[Block]:
    """Copies of the rows, in blocks of this `length`. No sequence is cut."""
    block, used = None, 0
    for rows in parts:
        begin, count = 0, len(rows.x)
        ends = None if rows.first is None else np.append(np.flatnonzero(rows.first), count)
        while begin < count:
            end = min(count, begin + max(length - used, 0))
            if ends is not None:
                end = ends[ends.searchsorted(end, "right") - 1]
                if end == begin and not used:
                    end = ends[ends.searchsorted(begin, "right")]
            if block is None:
                block = _blank(rows, max(length, next_power(2, end - begin)), dtype)
            for target, source in zip(list[Any](block), list[Any](rows), strict=True):
                if target is not None:
                    target[used : used + end - begin] = 1 if source is None else source[begin:end]
            used, begin = used + end - begin, end
            if begin < count:
                yield Block(first, used, block)
                first, block, used = first + used, None, 0
    if block is not None:
        yield Block(first, used, block)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(function: Callable[..., PyTree], static: Any, *arguments: PyTree) -> PyTree:
    with backend.full_precision():
        return function(*static, *arguments)


def call(function: Callable[..., PyTree], static: tuple[Any, ...], *arguments: PyTree) -> Any:
    """`function(*static, *arguments)`, compiled, with its result in NumPy."""
    return jax.tree.map(np.asarray, _compiled(function, static, *arguments))


def each_block(function: Callable[[Any], Any], blocks: Iterable[Any]) -> Iterator[Any]:
    """The results in order. Other threads compute them while this one reads on."""
    task, (pool, size) = backend.inherited(function), threads()
    waiting: collections.deque[Any] = collections.deque()
    for block in blocks:
        waiting.append(pool.submit(task, block))
        if len(waiting) > size:
            yield waiting.popleft().result()
    yield from (future.result() for future in waiting)


def add_up(parts: Iterable[PyTree]) -> Any:
    with np.errstate(invalid="ignore", over="ignore"):
        wide = (jax.tree.map(np.float64, part) for part in parts)
        return functools.reduce(functools.partial(jax.tree.map, operator.add), wide)


def tidy(omit: bool, model: Model, setting: Setting, block: Block) -> Rows:
    """A CPU skips the padding. An accelerator is given only blocks in which it has no weight."""
    rows = survey.tidy(omit, model, setting, block.rows, None)
    return rows._replace(used=block.used) if backend.current().is_host else rows


def _expect(omit: bool, model: Model, setting: Setting, block: Block, start: Start) -> Any:
    return model.expect(setting.at(*start), tidy(omit, model, setting, block))


def _matrices(omit: bool, model: Model, setting: Setting, block: Block, at: At) -> Any:
    if prior := setting.prior:  # which counts once
        setting = setting._replace(prior=Prior(prior.statistic, prior.count * (block.first == 0)))
    return information.matrices(model, setting, tidy(omit, model, setting, block), at)


class Passes:
    source: Any  # what a result holds of the rows

    def __init__(self, mode: Mode, model: Model, omit: bool) -> None:
        self.mode, self.model, self.omit = mode, model, omit
        wanted = next_power(2, backend.current().task / 8 / math.prod(model.event) / model.row_work)
        self.length = max(SHORTEST_BLOCK, min(wanted, LONGEST_BLOCK))

    def blocks(self) -> Iterable[Block]:
        raise NotImplementedError

    def summed(self) -> Iterable[Block]:
        """Blocks with the same E-step."""
        return self.blocks()

    def expect(self, setting: Setting, starts: list[Any], blocks: Iterable[Block]) -> list[Any]:
        """The E-step at each pair of a flat point and shifts, in float64."""

        def of(block: Block) -> list[Any]:
            return [call(_expect, (self.omit,), self.model, setting, block, at) for at in starts]

        return add_up(each_block(of, blocks))

    def _matrices(self, setting: Setting, at: At) -> tuple[np.ndarray, np.ndarray]:
        def of(block: Block) -> Any:
            return call(_matrices, (self.omit,), self.model, setting, block, at)

        return add_up(each_block(of, self.summed()))

    def information(self, setting: Setting, at: At, params: Any) -> Information:
        sums = self.mode.floats(self._matrices(setting, at))
        return call(information.from_matrices, (), self.model, setting, at, params, *sums)


@jax.tree_util.register_static
class StreamPasses(Passes):
    """A stream as one model reads it. A result holds it in the place of the rows."""

    def __init__(
        self, mode: Mode, stream: Stream, model: Model, labels: Labels, omit: bool
    ) -> None:
        super().__init__(mode, model, omit)
        self._stream: Stream | None = stream
        self.labels, self.once, self.is_file = labels, stream.once, stream.is_file

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None, "mode": self.mode._replace(device=None)}

    @property
    def source(self) -> "StreamPasses":
        return self

    def parts(self) -> Iterator[Rows]:
        """One pass. The arrays may be the source's own."""
        if self._stream is None:
            raise ValueError(
                "This needs another pass over the stream, which is not pickled with the result. "
                "Read stderr before pickling, and it is kept."
            )
        event = None
        for first, chunk in self._stream:
            given = reading.read(self.mode, self.model, data=None, fitted=self.labels, **chunk)
            rows = given.rows.tree
            event = rows.x.shape[1:] if event is None else event
            if any(given.rows.shapes()) or rows.x.shape[1:] != event:
                raise ValueError(
                    f"The chunk at row {first} has x of shape {rows.x.shape}, unlike the first."
                )
            if self.model.has_sequences:
                arrangement = one_run(given.length, self.labels)
                rows = reading.keep(self.mode, given, arrangement, ())
            yield rows

    def blocks(self) -> Iterator[Block]:
        return pack(self.parts(), self.length, self.mode.dtype)

    def _matrices(self, setting: Setting, at: At) -> tuple[np.ndarray, np.ndarray]:
        if self.once:
            return (np.full((at.members.size + at.logs.size,) * 2, np.nan),) * 2
        try:
            return super()._matrices(setting, at)
        finally:
            if self._stream is not None:
                self._stream.progress.close()

    def whole(self) -> Rows:
        """All the rows, which only a memory-mapped file is asked for."""
        if not self.is_file:
            raise ValueError(
                "This needs the rows that were fitted, and a fit to ef.Chunks does not keep them."
            )
        return jax.tree.map(lambda *a: np.concatenate(a, dtype=self.mode.dtype), *self.parts())
