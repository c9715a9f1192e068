"""Profile-likelihood intervals: where holding a coefficient costs a given drop in likelihood."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from expfam_jax.core.blocks import each
from expfam_jax.core.runs import Table, take
from expfam_jax.core.status import Status
from expfam_jax.regression import errors, stages
from expfam_jax.regression.block import Data, Given, Plan, model_of, prepare
from expfam_jax.regression.solution import Solution
from expfam_jax.regression.thorough import thorough

_Ends = Float[np.ndarray, " ends"]

_MAX_TRIALS = 100
_FARTHEST = 1e9  # Wald half-widths: a profile that is still low there has no end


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
    block = block._replace(fit=block.fit._replace(rows=block.fit.rows.replace(limit=limit)))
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


def _crossings(excess: Callable[[_Ends], _Ends], bounded: np.ndarray, tolerance: _Ends) -> _Ends:
    """The zeros of rising functions, which are −1 at 0 if `bounded` and should be near 0 at 1."""
    low, high = np.where(bounded, 0.0, -np.inf), np.full(len(bounded), np.inf)
    last, last_value = np.where(bounded, 0.0, np.nan), np.full(len(bounded), -1.0)
    trial, found = np.where(bounded, 1.0, 0.0), np.full(len(bounded), np.nan)
    going = np.ones(len(bounded), bool)
    for count in range(_MAX_TRIALS):
        value = excess(trial)  # for all, since a call of another size would compile
        low, high = np.where(value < 0, trial, low), np.where(value < 0, high, trial)
        secant = trial - value * (trial - last) / (value - last_value)
        reach = 1 + 2 * np.abs(trial)
        halfway = np.where(
            np.isinf(high), low + reach, np.where(np.isinf(low), high - reach, low / 2 + high / 2)
        )
        trusted = (secant > low) & (secant < high) & (np.abs(secant - trial) < reach)
        closed = high - low <= tolerance * np.maximum(np.abs(trial), 0.01)
        done = going & ((np.abs(value) <= tolerance) | closed | (np.abs(trial) > _FARTHEST))
        answer = np.where(
            np.abs(trial) > _FARTHEST, trial * np.inf, np.where(trusted, secant, trial)
        )
        found = np.where(done & ~np.isnan(value), answer, found)
        going &= ~done & ~np.isnan(value)
        if not going.any():
            break
        following = np.where(trusted & (count < 8 or count % 2 == 0), secant, halfway)
        last, last_value, trial = trial, value, np.where(going, following, bounded)
    return found


def intervals(
    plan: Plan, table: Table, given: Given, solution: Solution, quantile: Float[np.ndarray, " fits"]
) -> Float[np.ndarray, "fits d 2"]:
    s, table = (
        jax.tree.map(np.asarray, solution),
        table._replace(rows=table.rows._replace(limit=None)),
    )
    fitted = (
        (s.status < Status.IMPRECISE)[:, None] & s.kept & (s.dispersion * quantile >= 0)[:, None]
    )
    ends = np.where(fitted[..., None], np.array([-np.inf, np.inf], s.coef.dtype), np.nan)
    ends = np.where(fitted[..., None] & (s.stderr == 0)[..., None], s.coef[..., None], ends)
    # An infinite estimate is one end of its own interval, and one without a sign has no ends.
    inward = ~np.isnan(s.coef)[..., None] & (ends != s.coef[..., None])
    fit, index, end = np.nonzero(fitted[..., None] & inward)
    if not len(fit):
        return ends
    kernel = stages.kernel(_least_loss, (plan._replace(size=None),), table, given, False)

    def loss(index: np.ndarray, value: _Ends) -> _Ends:
        holding = s.kept[fit], index.astype(np.int32), value.astype(s.coef.dtype)
        return np.asarray(table.map(kernel, (take(given, fit), *holding), fit)[0], float)

    coef, unit = (
        s.coef[fit, index],
        (s.dispersion if plan.estimated else np.ones_like(s.n))[fit],
    )
    x, bounded = np.abs(np.asarray(table.rows.x)), np.isfinite(coef)
    typical = np.resize(x.sum((0, 1)) / np.maximum((x != 0).sum((0, 1)), 1), s.coef.shape[1])
    # Without a standard error, a stride is a part of a typical predictor.
    predictor = np.abs(np.nan_to_num(s.coef, posinf=0, neginf=0)) @ typical
    stride = (
        quantile[fit] * s.stderr[fit, index],
        predictor[fit] / 4 / typical[index] * bounded,
        1 / typical[index],
    )
    step = np.select([part > 0 for part in stride], stride) * (2 * end - 1)
    origin, least = np.where(bounded, coef, 0), loss(np.full_like(index, -1), 0 * step)

    def excess(distance: _Ends) -> _Ends:
        rise = np.maximum(loss(index, origin + distance * step) - least, 0)
        return np.sqrt(2 * rise / unit) / quantile[fit] - 1

    with np.errstate(all="ignore"):
        tolerance = 64 * np.finfo(s.coef.dtype).eps * (1 + np.abs(least) / unit)
        ends[fit, index, end] = origin + step * _crossings(
            excess, bounded, np.maximum(tolerance, 1e-7)
        )
    return ends
