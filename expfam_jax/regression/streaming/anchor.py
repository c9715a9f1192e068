"""The fit of the sample, which gives the search of the stream its start and its coordinates."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from expfam_jax.core import inversion
from expfam_jax.core.arrangement import Arrangement, flatten
from expfam_jax.core.batching import next_power
from expfam_jax.core.labels import Labels
from expfam_jax.core.status import Status
from expfam_jax.core.tiles import Runs
from expfam_jax.regression import barrier, stages
from expfam_jax.regression.block import Block, Data, Given, model_of
from expfam_jax.regression.declared import Declared
from expfam_jax.regression.streaming.census import Sample, pick
from expfam_jax.regression.streaming.passes import Job, OnHost, Passes, Span

_EASING = 0.05


class Anchor(NamedTuple):
    """β is the solution's point plus `frame` times coordinates u, in which one row has variance 1.

    The kernels see only `basis`, a change of the design's columns, in which the step is `turn` u.
    """

    solution: OnHost
    data: Data  # the sample as it was fitted
    limit: Int[np.ndarray, "m outcomes"] | None
    basis: Float[np.ndarray, "p p"]
    turn: Float[np.ndarray, "d d"]
    unit: float  # as in a `Fit`
    rounding: float

    @property
    def is_sound(self) -> bool:
        return _is_sound(self.solution)

    @property
    def frame(self) -> Float[np.ndarray, "d d"]:
        d, p = len(self.turn), len(self.basis)
        return (self.basis @ self.turn.reshape(-1, p, d)).reshape(d, d)

    @property
    def span(self) -> Span | None:
        s = self.solution
        if self.limit is None or not self.is_sound:
            return None
        held = s.root.T[s.kept & ~s.free]
        return np.pad(held, [(0, next_power(2, len(held)) - len(held)), (0, 0)])


def _is_sound(solution: OnHost) -> bool:
    return bool(solution.status < Status.IMPRECISE and np.isfinite(solution.root).all())


def one_run(rows: int, labels: Labels) -> Arrangement:
    return Arrangement(Runs(np.array([rows])), rows, labels)


def _solve(passes: Passes, data: Data, given: Given) -> tuple[OnHost, Any]:
    table = one_run(len(data.x), Labels()).table(passes.mode, data, (), data.x.shape[1])
    with jax.enable_x64(passes.mode.dtype.itemsize == 8):
        found = stages.solve(passes.plan, table, flatten(passes.mode, given, ()))
    return pick(jax.device_get(found), 0)


def _scales(block: Block, data: Data, given: Given) -> tuple[Array, Array]:
    return block.fit.unit, block.fit.rounding


def _eased(block: Block, data: Data, given: Given) -> Float[Array, " n"]:
    t = barrier.eased(jax.tree.map(lambda a: a[None], block.fit), _EASING).rows.t[0, 0]
    return t if block.trials is None else t * block.trials


def drop_anchor(passes: Passes, sample: Sample) -> Anchor:
    """The rows are weighted up, so the sample's information and penalty are about the stream's."""
    dtype, rows = passes.mode.dtype, len(sample.row)
    data = sample.data._replace(weights=(sample.data.weights * sample.stands_for).astype(dtype))
    padding = 0, next_power(2, rows) - rows
    data = jax.tree.map(lambda a: np.pad(a, [padding] + [(0, 0)] * (a.ndim - 1)), data)
    given = passes.given._replace(max_iter=np.int32(inversion.DEFAULT_MAX_ITER))
    solution, limit = _solve(passes, data, given)
    model = model_of(given.family, passes.plan)
    if not _is_sound(solution) and isinstance(model, Declared) and model.walled:
        # The sample's maximum may be on a wall, from which the stream's other rows push it.
        y = np.asarray(passes.launch(Job(_eased), data)[1])
        solution, limit = _solve(passes, data._replace(y=y), given._replace(whole=np.False_))
    unit, rounding = map(float, passes.launch(Job(_scales), data)[1])

    # One basis serves all the predictors: a root of the sum of their covariances.
    k, (d, p) = passes.predictors, (len(solution.point), data.x.shape[1])
    scale = np.sqrt(float(solution.n) * unit / float(given.dispersion))
    roots = np.nan_to_num(solution.spread.astype(float) * scale).reshape(k, p, d)
    turn, basis = np.linalg.qr(roots.mT.reshape(k * d, p))
    turn = turn.reshape(k, d, p).mT.reshape(d, d) * solution.free
    return Anchor(solution, data, limit, basis.T.astype(dtype), turn, unit, rounding)
