"""Running a table's restarts to the end: which rows they see, and how many stay in the race."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from expfam_jax.core.batching import workers
from expfam_jax.core.progress import Progress
from expfam_jax.core.runs import Table, merge, take
from expfam_jax.core.sharding import on_host
from expfam_jax.core.status import Status
from expfam_jax.core.tiles import shared_out
from expfam_jax.latent import evaluation, kernels
from expfam_jax.latent.driver import Limits, Run
from expfam_jax.latent.kernels import Plan, Solution
from expfam_jax.latent.records import Model, Rows, Setting
from expfam_jax.numerics import backend

_HELD = 2**24  # numbers in the runs of the fits that take a turn together
_HEATS = 20  # passes, after which a large batch on an accelerator keeps only its finalists
_IN_A_RUN = 24  # numbers for each parameter
_FINALISTS = 4
_PILOT_ROWS = 4096
_PIECES = 16  # of a chain, in its pilot
PILOT_SHARE = 4  # a pilot is run on no more than one part in so many of the rows
PILOT_TOL = 0.1


def pilot_size(model: Model) -> tuple[int, int]:
    """The rows that restarts need, and how many of them are taken together."""
    rows = max(_PILOT_ROWS, 2 ** math.ceil(math.log2(32 * model.k * (math.prod(model.event) + 1))))
    return rows, rows // _PIECES if model.has_sequences else 1


class Search(NamedTuple):
    plan: Plan
    table: Table
    model: Model
    setting: Setting
    init: Any
    seed: Any
    tol: float
    max_iter: int
    progress: Progress
    watch: Callable[[Run], None] | None = None  # sees the runs after every pass
    chosen: Int[np.ndarray, " fits"] | None = None

    @property
    def fits(self) -> int:
        return self.table.lanes * len(self.table.sizes) if self.chosen is None else len(self.chosen)

    def _map(
        self, function: Any, width: int, *per_fit: Any, static: Any = (), reads: str = "all"
    ) -> Any:
        """A kernel `reads` "all" the rows, "none" of them, or "some" that it picks from all."""
        kernel = evaluation.kernel(
            function, (self.plan, *static), self.model, width, reads != "some"
        )
        table, chosen = self.table, self.chosen
        if reads == "none" and table.mode.on_host:  # so it is not compiled for their number
            nothing = Rows(np.zeros((1, 1)))
            table, chosen = Table(table.mode, nothing, self.fits, np.ones(1, int), False), None
        else:
            table = evaluation.padded(table)
        return table.map(kernel, (self.model, self.setting, *per_fit), chosen)[0]

    def begin(self) -> Run:
        given, table = (self.plan.restarts, self.init, self.seed), self.table
        if self.init is not None:
            return self._map(kernels.begin, *given, reads="none")
        if shared_out(table.mode, table.lanes, table.sizes, by_rows=True)[1]:
            table = (self.pilot() or self).table  # so that only a sample of the rows is gathered
        return self._replace(table=table)._map(kernels.begin, *given, reads="some")

    def of(self, fits: Int[np.ndarray, " some"]) -> "Search":
        model, setting, init = take((self.model, self.setting, self.init), fits)
        chosen = fits if self.chosen is None else self.chosen[fits]
        return self._replace(model=model, setting=setting, init=init, chosen=chosen)

    def advance(self, runs: Run, most: int | None = None) -> Run:
        mode, (fits, width) = self.table.mode, runs.status.shape
        size = self.model.k * (4 + self.model.statistic.size // 8) * self.model.row_work
        work = fits * width * max(self.table.sizes.mean() if fits else 0, 1) * size
        device = backend.current()
        budget = (
            1
            if self.watch
            else max(int(device.work_in_a_call / max(work, 1)), 4 if fits == 1 else _HEATS)
        )
        budget = most or (2**30 if mode.traced else min(budget, device.passes_in_a_call))
        limits = Limits(
            *(
                np.array([a], t)
                for a, t in ((self.tol, mode.dtype), (self.max_iter, np.int32), (budget, np.int32))
            )
        )
        while True:
            runs, unfinished = self._map(kernels.advance, width, limits, runs)
            if mode.traced or most:
                return runs
            if self.watch:
                self.watch(runs)
            if not (left := int(unfinished.sum())):
                return runs
            self.progress.update(budget, f"{left:,} fits left")

    def race(self) -> tuple[Run, Any]:
        """All the restarts to their end, and the E-steps of any runs that were left behind."""
        runs, spent = self.advance(self.begin()), 0
        plain = self.table.mode.traced or self.watch or self.tol == 0 or self.plan.restarts == 1
        for round_ in range(0 if plain else self.model.regroupings):
            leader, lost = self.narrow(1, False, runs)
            seed = self.seed + np.uint32(1 + round_)
            runs = self._map(kernels.regroup, self.plan.restarts, leader, seed, reads="some")
            runs, spent = self.advance(runs), spent + lost
            with np.errstate(invalid="ignore"):
                gained = (
                    on_host(runs.value - runs.discount).max(1)
                    > on_host(leader.value - leader.discount)[:, 0] + 1
                )
            if not gained.any():
                break
        return runs, spent

    def narrow(self, width: int, afresh: bool, runs: Run) -> tuple[Run, Any]:
        return jax.tree.map(
            self.table.mode.xp.asarray, kernels.narrow(self.plan, width, afresh, runs)
        )

    def finish(self, runs: Run, spent: Any = 0) -> Solution:
        found = self._map(kernels.finish, 1, runs, static=(self.init is None,), reads="none")
        return found._replace(n_iter=found.n_iter + spent)

    def pilot(self) -> "Search | None":
        """The same search on a sample of the rows, if there are many more than restarts need."""
        table, model = self.table, self.model
        wanted, piece = pilot_size(model)
        if len(table.sizes) != 1 or (length := table.sizes[0]) < PILOT_SHARE * wanted:
            return None
        rng = np.random.default_rng(0)
        begins = piece * np.sort(rng.choice(length // piece, wanted // piece, replace=False))
        index = (begins[:, None] + np.arange(piece)).ravel()
        rows = jax.tree.map(lambda a: a[:, index], table.rows)
        if model.has_sequences:
            rows = rows._replace(first=table.mode.xp.where(index % piece == 0, 1, rows.first))
        return self._replace(
            table=table._replace(rows=rows, sizes=np.array([wanted]), small=False), tol=PILOT_TOL
        )


@functools.lru_cache(256)
def _searches(*kind: Hashable) -> Iterator[int]:
    return itertools.count()


@contextlib.contextmanager
def _compiling_ahead(search: Search) -> Iterator[None]:
    """While a model's first fit compiles its starts, other threads compile the later kernels.

    They run those on blank runs, which take no step. An error is left for the fit to meet.
    """
    plan, model, mode = search.plan, search.model, search.table.mode
    suits = mode.on_host and search.fits == 1 and workers() > 1
    if not suits or next(_searches(plan, jax.tree.structure(model), mode.dtype)):
        yield
        return
    shapes = (model.size,), (model.k, *search.setting.frame.shift.shape[1:])
    begin = functools.partial(Run.at, accelerate=plan.accelerate)
    like = jax.eval_shape(begin, *(np.zeros(shape, mode.dtype) for shape in shapes), True)
    runs = jax.tree.map(lambda a: np.zeros((1, plan.restarts, *a.shape), a.dtype), like)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(backend.inherited(search.advance), runs, 1)
        pool.submit(backend.inherited(search.finish), runs)
        yield


def _run(search: Search) -> Solution:
    """Many restarts on many rows are thinned out first. If that loses them all, it is undone."""
    plan, table = search.plan, search.table
    pilot = search.pilot()
    crowded = table.lanes * table.sizes.sum() > 2**16 and plan.restarts > _FINALISTS
    crowded &= not backend.current().is_host  # a CPU steps only the runs that contend
    if plan.restarts == 1 or search.watch or search.tol == 0 or not (pilot or crowded):
        with _compiling_ahead(search):
            return search.finish(*search.race())
    runs, earlier = pilot.race() if pilot else (search.advance(search.begin(), _HEATS), 0)
    runs, spent = search.narrow(1 if pilot else _FINALISTS, pilot is not None, runs)
    spent = spent + earlier
    found = search.finish(search.advance(runs), spent)
    if table.mode.traced:
        return found
    [lost] = np.nonzero(
        np.isnan(on_host(found.log_likelihood)) & (on_host(found.status) != Status.BAD_DATA)
    )
    if not len(lost):
        return found
    search = search.of(lost)
    again = search.finish(search.advance(search.begin()), found.n_iter[lost])
    return merge(table.mode, found, lost, again)


def run(search: Search) -> Solution:
    """The runs of a fit may hold more than its rows do, so a large batch takes turns."""
    held = search.fits * search.plan.restarts * _IN_A_RUN * search.model.size
    turns = min(-(-held // _HELD), search.fits)
    if turns < 2 or search.watch or not search.table.mode.on_host:
        return _run(search)
    parts = [_run(search.of(fits)) for fits in np.array_split(np.arange(search.fits), turns)]
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)
