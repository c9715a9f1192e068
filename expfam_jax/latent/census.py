"""The first of the passes: it checks and counts the rows, and keeps a sample to start from."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from expfam_jax.core.pieces import Reservoir
from expfam_jax.latent import reading, search, survey
from expfam_jax.latent.passes import Block, Passes, call, each_block, one_run
from expfam_jax.latent.records import Model, Setting
from expfam_jax.latent.solving import Problem
from expfam_jax.latent.survey import Extent


def _survey(omit: bool, model: Model, block: Block) -> tuple[Extent, Any]:
    kept = survey.weights_of(omit, model, block.rows, block.present).weight != 0
    return survey.extent(omit, model, block.rows, block.present), kept


class Census:
    """Rows that are all in memory come with `explain`, which says what is wrong with them."""

    def __init__(
        self, passes: Passes, problem: Problem, explain: Callable[[], str] | None = None
    ) -> None:
        self.passes, self.problem, self.explain, self.rows = passes, problem, explain, 0
        self.extent: Any = None
        rows, piece = search.pilot_size(passes.model)
        self.reservoir = Reservoir(search.PILOT_SHARE * rows, piece=piece)
        self.samples = explain is None or problem.init is None

    @property
    def n(self) -> float:
        return float(self.extent.n) if self.extent else 0.0

    def add(self, blocks: Iterable[Block]) -> float:
        """The weight of these rows. A bad one raises."""
        passes, model, before = self.passes, self.passes.model, self.n

        def of(block: Block) -> tuple[Block, Any]:
            return block, call(_survey, (passes.omit,), model, block)

        for block, (extent, kept) in each_block(of, blocks):
            if extent.bad or not np.isfinite(extent.n + extent.base):
                given = model, block.rows, passes.omit, passes.mode.dtype, block.first
                raise ValueError(self.explain() if self.explain else reading.explain(*given))
            self.rows += block.used
            if extent.n:
                wide = extent._replace(n=float(extent.n), base=float(extent.base))
                self.extent = self.extent.joined(wide) if self.extent else wide
            if self.samples:
                # A step that was not observed still holds its place in a sequence.
                chosen = (
                    slice(block.used) if model.has_sequences or kept.sum() == block.used else kept
                )
                self.reservoir.add(jax.tree.map(lambda a, chosen=chosen: a[chosen], block.rows))
        return self.n - before

    @property
    def holds_all(self) -> bool:
        return self.reservoir.seen <= self.reservoir.size

    def sample(self) -> Problem:
        """The same problem, on the rows that were kept."""
        if not self.n:
            raise ValueError("There are no rows to fit: all are missing or have zero weight.")
        if not self.samples:
            return self.problem
        rows, index = self.reservoir.rows, self.reservoir.index.astype(int)
        if rows.first is not None:
            rows = rows._replace(first=np.where(np.diff(index, prepend=-2) > 1, 1, rows.first))
        if self.problem.rows.weight is None:
            rows = rows._replace(weight=None, repeats=None)
        arrangement = one_run(len(index), self.problem.arrangement.labels)
        return self.problem._replace(rows=rows, arrangement=arrangement)

    def setting(self) -> Setting:
        """That of all the rows so far."""
        extent = self.passes.mode.floats(self.extent)._replace(unseen=self.extent.unseen)
        given = self.passes.model, self.problem.prior, self.problem.allowed
        return call(Extent.setting, (), extent, *given)
