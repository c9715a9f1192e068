"""A long sample in memory, which a CPU reads as it would a stream.

One call into XLA keeps one core at work, and is compiled for one length. Windows of a fixed length
are shared among all the cores, and compiled once for samples of any length.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from expfam_jax.core.batching import next_power, workers
from expfam_jax.core.mode import Mode
from expfam_jax.latent import chains, reading
from expfam_jax.latent.passes import Block, Passes, add_up, call, each_block, tidy
from expfam_jax.latent.records import Model, Rows, Setting
from expfam_jax.latent.stretches import Stretch
from expfam_jax.numerics import backend

LONG = 2**14  # rows
_LONGEST_WINDOW = 2**16
_LONGER = 4  # times, for a sample that fills such windows, since each call into XLA has a cost
_FEW_STATES = 8  # which a longer window of a chain may hold
_STEP = 2048  # states × lanes, in a longer window: the longer a lane, the more of it is skipped
_ALIGNED = 64  # rows, at whose multiples a window enters JAX without a copy


def suit(mode: Mode, model: Model, batch: tuple[int, ...], rows: int) -> bool:
    can_be_cut = not model.has_sequences or chains.lanes_for(_LONGEST_WINDOW, model.k) > 1
    return mode.on_host and backend.current().is_host and not batch and rows > LONG and can_be_cut


def _arranged(omit: bool, lanes: int, model: Model, setting: Setting, block: Block) -> Rows:
    return model.arranged(tidy(omit, model, setting, block), lanes)


def _of_stretch(name: str, model: Model, setting: Setting, start: Any, *given: Any) -> Any:
    return getattr(model, name)(setting.at(*start), *given)


class Windows(Passes):
    def __init__(
        self, mode: Mode, model: Model, omit: bool, rows: Rows, many_passes: bool = False
    ) -> None:
        super().__init__(mode, model, omit)
        # However dear its rows, a sample's first pass is quick, and wants few windows.
        shortest = min(LONG, next_power(2, _LONGEST_WINDOW / math.prod(model.event)))
        self.source, self.length = rows, min(max(self.length, shortest), _LONGEST_WINDOW)
        self._least, self._stretches = self.length // 8, list[Rows]()
        self._unit = chains.lanes_for(self.length, model.k) if model.has_sequences else _ALIGNED
        is_light = model.row_work == 1 and (model.k <= _FEW_STATES or not model.has_sequences)
        if many_passes and is_light and len(rows.x) > _LONGER * self.length:
            self.length *= _LONGER
            self._unit = min(self._unit, _STEP // model.k) if model.has_sequences else _ALIGNED

    def _window(self, rows: np.ndarray, begin: int) -> np.ndarray:
        """What follows a window's own rows is never counted, but some of it may be read."""
        if len(window := rows[begin : begin + self.length]) == self.length:
            return window
        return np.resize(window, (self.length, *rows.shape[1:]))

    def _cut(self, whole: Rows) -> list[Block]:
        """Of about one size, and as many for each core. A chain's fill all their lanes."""
        rows, unit, cores = len(whole.x), self._unit, workers()
        units = -(-rows // unit)
        count = -(-units // (self.length // unit))
        count = min(-(-count // cores) * cores, max(count, rows // self._least), units)
        edges = np.minimum(units * np.arange(count + 1) // count * unit, rows)
        return [
            Block(a, b - a, jax.tree.map(functools.partial(self._window, begin=a), whole))
            for a, b in itertools.pairwise(edges.tolist())
        ]

    def blocks(self) -> Iterable[Block]:
        return self._cut(self.source)

    @functools.cached_property
    def _condensed(self) -> list[Block]:
        may_copy = self.source.x.nbytes <= reading.MOST_COPIED
        return self._cut(self.model.condensed(self.source) if may_copy else self.source)

    def summed(self) -> Iterable[Block]:
        return self._condensed

    def expect(self, setting: Setting, starts: list[Any], blocks: Iterable[Block]) -> list[Any]:
        if not self.model.has_sequences:
            return super().expect(setting, starts, blocks)
        arrange = functools.partial(call, _arranged, (self.omit, self._unit), self.model, setting)
        self._stretches = self._stretches or list(each_block(arrange, blocks))
        return [self._expect_of_chain(setting, start) for start in starts]

    def _expect_of_chain(self, setting: Setting, start: Any) -> Any:
        """A first pass finds how each stretch carries a message from one end to the other."""
        cross, expect = (
            functools.partial(call, _of_stretch, (name,), self.model, setting, start)
            for name in ("crossing", "expect")
        )
        products, wholes = zip(*each_block(cross, self._stretches), strict=True)
        count = len(wholes)
        stacked = np.stack(wholes + wholes[:1] * (next_power(16, max(count, 2)) - count), -1)

        def of(index: int) -> Any:
            stretch = Stretch(products[index], stacked, index, count)  # type: ignore[arg-type]
            return expect(self._stretches[index], stretch)

        return add_up(each_block(of, range(count)))
