"""The first pass over a stream: it checks and counts the rows, and keeps a sample to start from."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from expfam_jax.core.pieces import Reservoir
from expfam_jax.latent import reading, search, survey
from expfam_jax.latent.passes import Block, Passes, call, each_block
from expfam_jax.latent.records import Model, Rows, Setting
from expfam_jax.latent.solving import Problem


def _survey(omit: bool, model: Model, rows: Rows, allowed: Any) -> tuple[Any, ...]:
    setting = survey.of_one(omit, model, rows, None, None, allowed)
    rows = survey.tidy(omit, model, setting, rows, None)
    return setting.valid, setting.n, setting.base, rows.weight != 0, model.unidentified(rows)


class Census:
    def __init__(self, passes: Passes, problem: Problem) -> None:
        self.passes, self.problem, self.n, self.base = passes, problem, 0.0, 0.0
        self.rows = 0
        rows, piece = search.pilot_size(passes.model)
        self.reservoir = Reservoir(search.PILOT_SHARE * rows, piece=piece)

    def add(self, blocks: Iterable[Block]) -> float:
        """The weight of these rows. A bad one raises."""
        passes, model, before = self.passes, self.passes.model, self.n

        def of(block: Block) -> tuple[Block, Any]:
            return block, call(_survey, (passes.omit,), model, block.rows, self.problem.allowed)

        for block, (valid, n, base, kept, masks) in each_block(of, blocks):
            if not valid and kept.any():
                given = block.rows, passes.omit, passes.mode.dtype
                raise ValueError(reading.explain(model, *given, block.first))
            self.rows += block.used
            if valid:
                self.n, self.base = self.n + float(n), self.base + float(base)
            passes.unidentified = {
                k: a & passes.unidentified.get(k, True) for k, a in masks.items()
            }
            # A step that was not observed still holds its place in a sequence.
            chosen = slice(block.used) if model.has_sequences or kept.all() else kept
            self.reservoir.add(jax.tree.map(lambda a, chosen=chosen: a[chosen], block.rows))
        return self.n - before

    @property
    def holds_all(self) -> bool:
        return self.reservoir.seen <= self.reservoir.size

    def sample(self) -> Problem:
        """The same problem, on the rows that were kept."""
        if not self.n:
            raise ValueError("There are no rows to fit: all are missing or have zero weight.")
        rows, index = self.reservoir.rows, self.reservoir.index.astype(int)
        if rows.first is not None:
            rows = rows._replace(first=np.where(np.diff(index, prepend=-2) > 1, 1, rows.first))
        if self.problem.rows.weight is None:
            rows = rows._replace(weight=None, repeats=None)
        return self.problem._replace(rows=rows, arrangement=self.passes.arrangement(len(index)))

    def setting(self, of_sample: Setting) -> Setting:
        """That of the stream. The sample's frame serves it too."""
        n, base = self.passes.mode.floats((self.n, self.base))
        return of_sample._replace(n=n, base=base)
