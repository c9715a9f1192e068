"""Profile-likelihood intervals: where holding a coefficient costs a given drop in likelihood."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core.blocks import each
from expfam_jax.core.runs import Table, take
from expfam_jax.core.status import Status
from expfam_jax.numerics.crossings import crossings
from expfam_jax.regression import errors, stages
from expfam_jax.regression.block import Data, Given, Plan, model_of, prepare
from expfam_jax.regression.solution import Solution
from expfam_jax.regression.thorough import thorough

_Ends = Float[np.ndarray, " ends"]
_Places = Int[np.ndarray, " ends"]


def _hold(
    k: int,
    data: Data,
    l2: Array | None,
    kept: Bool[Array, " d"],
    index: Int[Array, ""],
    value: Array,
) -> tuple[Data, Array | None, Array, Array]:
    """Move one coefficient's part of the predictor into the offset, and its column to the end."""
    p = data.x.shape[1]
    predictor, column = jnp.divmod(index, p)
    order, x = jnp.argsort(jnp.arange(p) == column), data.x * kept[:p]
    offset = value * x[:, column, None] * (jnp.arange(k) == predictor)
    offset += 0 if data.offset is None else data.offset
    pinned = jnp.arange(k * p) == predictor * p + p - 1
    penalty = 0 * value if l2 is None else l2[column] * value**2 / 2
    held = data._replace(x=x[:, order], offset=offset)
    return held, None if l2 is None else l2[order], pinned, penalty


def _least_loss(plan: Plan, data: Data, present: Any, per_fit: Any) -> tuple[Array, None]:
    """The penalised half-deviance with coefficient `index` held at `value`; for −1, with none."""
    given, *holding = per_fit
    model = model_of(given.family, plan)
    data, l2, pinned, penalty = each(
        lambda *a: _hold(model.predictors, *a), data, given.l2, *holding
    )
    given = given._replace(l2=l2)
    block = prepare(plan, data, present, given)
    found, limit = thorough(plan, "own", block, given, pinned)
    block = block.with_rows(block.fit.rows.replace(limit=limit))
    loss = (
        each(errors.half_deviance, block, found.point) / given.dispersion + found.penalty + penalty
    )
    # Where no start is in range, neither is the value that is held.
    impossible = (
        block.fit.model.walled & jnp.isnan(found.point).any(1) & (found.status == Status.MAX_ITER)
    )
    return jnp.where(
        impossible, jnp.inf, jnp.where(found.status < Status.IMPRECISE, loss, jnp.nan)
    ), None


class Profiles:
    """The profiles of the coefficients of a flat batch of fits."""

    def __init__(self, plan: Plan, table: Table, given: Given, solution: Solution) -> None:
        self._solution, self._given = jax.tree.map(np.asarray, solution), given
        self._table = stages.with_limit(table, None)
        static = (plan._replace(size=None),)
        self._kernel = stages.kernel(_least_loss, static, self._table, given, False)
        self._unit = self._solution.dispersion if plan.estimated else np.ones_like(solution.n)

    def _loss(self, fit: _Places, index: _Places, value: _Ends) -> _Ends:
        s = self._solution
        holding = s.kept[fit], index.astype(np.int32), value.astype(s.coef.dtype)
        found = self._table.map(self._kernel, (take(self._given, fit), *holding), fit)[0]
        return np.asarray(found, float) / self._unit[fit]

    def _least(self, fit: _Places) -> _Ends:
        return self._loss(fit, np.full_like(fit, -1), np.zeros(len(fit)))

    def fall(self, index: int, values: Float[np.ndarray, "fits points"]) -> np.ndarray:
        """How far the log-likelihood falls with one coefficient held at each of these values."""
        known = np.isfinite(values)
        if not known.any():
            return np.full(values.shape, np.nan)
        fit = np.arange(len(values)).repeat(values.shape[1])
        held = self._loss(fit, np.full_like(fit, index), np.where(known, values, 0).ravel())
        fall = np.maximum(held - self._least(fit), 0).reshape(values.shape)
        return np.where(known, fall, np.nan)

    def _strides(self, fit: _Places, index: _Places, quantile: _Ends) -> _Ends:
        """Wald's half-widths; without a standard error, a part of a typical predictor."""
        s, x = self._solution, np.abs(np.asarray(self._table.rows.x))
        typical = np.resize(x.sum((0, 1)) / np.maximum((x != 0).sum((0, 1)), 1), s.coef.shape[1])
        predictor = np.abs(np.nan_to_num(s.coef, posinf=0, neginf=0)) @ typical
        stride = (
            quantile * s.stderr[fit, index],
            predictor[fit] / 4 / typical[index] * np.isfinite(s.coef[fit, index]),
            1 / typical[index],
        )
        return np.select([part > 0 for part in stride], stride)

    def intervals(
        self, quantile: Float[np.ndarray, " fits"], wanted: Bool[np.ndarray, " d"] | bool = True
    ) -> Float[np.ndarray, "fits d 2"]:
        s = self._solution
        fitted = (s.status < Status.IMPRECISE) & (s.dispersion * quantile >= 0)
        fitted = (fitted[:, None] & s.kept & wanted)[..., None]
        ends = np.where(fitted, np.array([-np.inf, np.inf], s.coef.dtype), np.nan)
        ends = np.where(fitted & (s.stderr == 0)[..., None], s.coef[..., None], ends)
        # An infinite estimate is one end of its own interval, and one without a sign has no ends.
        inward = ~np.isnan(s.coef)[..., None] & (ends != s.coef[..., None])
        fit, index, end = np.nonzero(fitted & inward)
        if not len(fit):
            return ends
        bounded = np.isfinite(s.coef[fit, index])
        step = self._strides(fit, index, quantile[fit]) * (2 * end - 1)
        origin, least = np.where(bounded, s.coef[fit, index], 0), self._least(fit)

        def excess(distance: _Ends, *_: Any) -> tuple[_Ends, None]:
            # For all the ends, since a call of another size would compile.
            rise = np.maximum(self._loss(fit, index, origin + distance * step) - least, 0)
            return np.sqrt(2 * rise) / quantile[fit] - 1, None

        with np.errstate(all="ignore"):
            tolerance = np.maximum(64 * np.finfo(s.coef.dtype).eps * (1 + np.abs(least)), 1e-7)
            distance, _ = crossings(excess, np.ones_like(bounded), bounded, tolerance)
            ends[fit, index, end] = origin + step * distance
        return ends
