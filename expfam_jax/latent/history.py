"""The path of the winning run."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from expfam_jax.core.blocks import each
from expfam_jax.core.centring import Params
from expfam_jax.latent.driver import Run
from expfam_jax.latent.records import Model, Setting


class History(NamedTuple):
    """The best point so far at each E-step, from the start. A fit that ends early repeats its last.

    Each leaf has an axis of steps after the batch's.
    """

    params: Params
    log_likelihood: Float[Array, "*batch steps"]


class Glimpse(NamedTuple):
    """The runs after one pass, shaped (fits, restarts)."""

    point: np.ndarray
    shifts: np.ndarray
    log_likelihood: np.ndarray
    steps: np.ndarray
    score: np.ndarray


def glimpse(runs: Run) -> Glimpse:
    closed = (runs.status >= 0) & (runs.value > -np.inf)
    parts = (
        runs.here.point,
        runs.shifts,
        runs.log_likelihood,
        runs.n_iter + 0.5 * closed,
        runs.score,
    )
    return Glimpse(*map(np.asarray, parts))


@functools.partial(jax.jit, static_argnums=0)
def _named(sort: bool, model: Model, setting: Setting, points: Array, shifts: Array) -> Params:
    def of(model: Model, setting: Setting, points: Array, shifts: Array) -> Params:
        path = jax.vmap(setting.at)(points, shifts)
        # Every step is put in the order of the last.
        order = model.order(jax.tree.map(lambda a: a[-1], path)) if sort else jnp.arange(model.k)
        return jax.vmap(lambda at: model.params(model.tidied(at, order)))(path)

    return each(of, model, setting, points, shifts)


def assemble(path: list[Glimpse], model: Model, setting: Setting, sort: bool) -> History:
    fits, winner = np.arange(len(path[-1].score)), path[-1].score.argmax(1)
    seen = Glimpse(
        *(np.stack([a[fits, winner] for a in part], 1) for part in zip(*path, strict=True))
    )
    # A pass in which the run waited, or moved its frames, is no step of its own.
    stepped = np.diff(seen.steps, axis=1, prepend=0) > 0
    counts = np.maximum(stepped.sum(1, keepdims=True), 1)
    rank = np.minimum(np.arange(counts.max(initial=1)), counts - 1)
    index = fits[:, None], np.take_along_axis(np.argsort(~stepped, axis=1, kind="stable"), rank, 1)
    params = _named(sort, model, setting, seen.point[index], seen.shifts[index])
    return History(
        jax.tree.map(np.asarray, params),
        seen.log_likelihood[index] + np.asarray(setting.base)[:, None],
    )
