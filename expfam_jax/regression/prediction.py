"""Means at new rows, with their errors; and their limits, where a fit is separated."""

import itertools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from expfam_jax.core import intake
from expfam_jax.core.batching import next_power
from expfam_jax.core.broadcasting import Batched, batch_shape
from expfam_jax.core.labels import label_columns
from expfam_jax.core.mode import Mode
from expfam_jax.core.runs import Table
from expfam_jax.core.status import Status
from expfam_jax.core.tiles import Runs
from expfam_jax.mle.result import Estimate
from expfam_jax.regression import reading, stages
from expfam_jax.regression.block import Data, Given, Model, Plan, explore, prepare
from expfam_jax.regression.implicit import differentiable
from expfam_jax.regression.models import with_slope
from expfam_jax.regression.problem import Problem, flatten, is_small
from expfam_jax.regression.rotation import coordinates, rotate
from expfam_jax.regression.rows import each
from expfam_jax.regression.separation import UNDETERMINED
from expfam_jax.regression.solution import Solution, row_lengths
from expfam_jax.regression.thorough import find_cone

Scale = Literal["response", "link"]
Interval = Literal["confidence", "prediction"]

_ROWS_AT_ONCE = 1024  # whose limits are sought


def read_rows(
    mode: Mode, problem: Problem, X: Any, offset: Any, groups: Any
) -> tuple[Batched, Any]:
    """The new rows as `Data`, and the position of each one's group, if they have groups."""
    about, table, parts = problem.about, intake.as_table(X), []
    frame, axis = X if intake.is_frame(table) else None, about.labels.groups
    if frame is not None:
        if offset is None and about.offset in table.columns and isinstance(about.offset, str):
            offset = about.offset
        if groups is None and axis is not None and set(axis.names) <= set(table.columns):
            groups = list(axis.names)
        if about.coding:
            X, part = about.coding.design(frame)
            parts += [] if part is None else [part]
        elif about.by_name:
            X = intake.in_order(table, about.by_name, "X")
    if offset is None and (about.offset or about.coding and about.coding.has_offset and not parts):
        raise ValueError(
            "The fit had an offset, so a prediction needs one. Pass offset=0 to leave it out."
        )
    parts += [] if offset is None else [intake.column(frame, offset)]
    x, width = mode.floats(reading.design(mode, X)), problem.data.x.shape[-1]
    rows, p = x.shape[-2:]
    if p != len(about.names):
        raise ValueError(f"X must have the fit's {len(about.names)} columns, but has {p}.")
    x = mode.xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - p)])
    total = sum(
        (
            reading.offsets(mode, part, rows, problem.predictors, about.labels.columns)
            for part in parts
        ),
        np.zeros((rows, 1), mode.dtype),
    )
    new = Batched(Data(x, None, mode.floats(total)), (2, 2))
    if groups is None:
        return new, None
    if axis is None:
        raise ValueError("groups= needs a result that was fitted by groups.")
    return new, axis.locate(label_columns(intake.column(frame, groups), rows))


def _pairs(k: int) -> Float[np.ndarray, "pairs k"]:
    """Each later logit less each earlier one, the first of which is 0."""
    logits = np.eye(k + 1)[:, 1:]
    return np.array([b - a for a, b in itertools.combinations(logits, 2)])


def _limits(plan: Plan, data: Data, present: Any, per_fit: Any) -> tuple[Array, None]:
    given, x = per_fit
    block = prepare(plan, data, present, given)
    fit, basis, _ = rotate("own", block.fit, given)
    k, (fits, rows, p) = fit.model.predictors, x.shape
    pairs = jnp.asarray(_pairs(k), x.dtype)
    functions = (pairs[:, None, :, None] * x[:, None, :, None]).reshape(fits, -1, k * p)
    cone = find_cone(plan, fit, basis, coordinates(block, basis), functions, block.valid)
    signs = jnp.where(cone.decided[:, None], cone.signs, UNDETERMINED).reshape(-1, len(pairs), rows)
    if fit.rows.t.shape[1] == 1:
        return signs.mT, None
    # A class is lost if any other leaves it behind, and the rest must keep their distances.
    first, second = np.array(list(itertools.combinations(range(k + 1), 2))).T
    lost = jnp.zeros((len(signs), k + 1, rows), bool)
    lost = lost.at[:, first].max(signs == 1).at[:, second].max(signs == -1)
    unsure = ((signs == UNDETERMINED) & ~lost[:, first] & ~lost[:, second]).any(1, keepdims=True)
    return jnp.where(unsure, UNDETERMINED, -lost.astype(jnp.int8)).mT, None


def _find_limits(
    plan: Plan,
    fitted: Table,
    given: Given,
    s: Solution,
    new: Table,
    owner: Int[np.ndarray, " fits"],
) -> Int[np.ndarray, "lanes rows outcomes"]:
    """The limit of each new row of a separated fit. `owner` is the fit that each new one is of."""
    outcomes = fitted.rows.limit.shape[-1]
    found = np.zeros((new.lanes, new.sizes.sum(), outcomes), np.int8)
    separated = (np.asarray(s.kept) & ~np.isfinite(np.asarray(s.coef))).any(1) & (
        np.asarray(s.status) < Status.IMPRECISE
    )
    [wanted] = np.nonzero(separated[owner])
    lane, run = np.divmod(wanted, len(new.sizes))
    sizes, begin = new.sizes[run], (new.sizes.cumsum() - new.sizes)[run]
    width = min(next_power(4, max(sizes.max(initial=1), 16)), _ROWS_AT_ONCE)
    x = np.nan_to_num(np.asarray(new.rows.x), posinf=0, neginf=0)
    kernel = stages.kernel(_limits, (plan,), fitted, given, False)
    for start in range(0, sizes.max(initial=0), width):
        [at] = np.nonzero(sizes > start)
        rows = begin[at, None] + np.minimum(start + np.arange(width), sizes[at, None] - 1)
        part, chosen = x[lane[at, None] * (len(x) > 1), rows], owner[wanted[at]]
        found[lane[at, None], rows] = fitted.map(
            kernel, (stages.take(given, chosen), part), chosen
        )[0]
    return found


def _predict(
    scale: Scale, interval: Interval | None, model: Model, data: Data, s: Solution, quantile: Array
) -> Any:
    k, x, eps = model.predictors, data.x, jnp.finfo(data.x.dtype).eps
    z = s.point.reshape(k, -1) @ x.T + data.offset.T  # type: ignore[union-attr]
    # A row has a prediction only if it respects what made the aliased columns aliased.
    aliases = jnp.where(s.kept, 0, s.root)[: x.shape[1], : x.shape[1]]
    known = (jnp.abs(x @ aliases) <= jnp.sqrt(eps)).all(1)
    limit = None if data.limit is None else data.limit.T
    known &= True if limit is None else (limit != UNDETERMINED).all(0)
    state, white = model.at_limit(z, limit), x @ s.spread.reshape(k, x.shape[1], -1)
    if scale == "response":
        value = model.mean(state)
    else:
        value = state if len(state) == 1 else state[1:] - state[0]
    if interval is None:
        return jnp.where(known, value, jnp.nan).T
    if len(state) > 1 and scale == "response":  # each class against the rest, as log odds
        white = jnp.concatenate([jnp.zeros_like(white[:1]), white])
        stderr = value * row_lengths(white - (value[..., None] * white).sum(0))
        half, odds = quantile * stderr / (value * (1 - value)), jnp.log(value / (1 - value))
        ends = jax.nn.sigmoid(odds - half), jax.nn.sigmoid(odds + half)
    else:
        stderr = jnp.where(
            jnp.isfinite(value if scale == "link" else state), row_lengths(white), jnp.nan
        )
        centre = value if scale == "link" else state
        ends = centre - quantile * stderr, centre + quantile * stderr
        if scale == "response":
            slope = with_slope(model.mean, state)[1]
            ends, stderr = model.between(state, *ends), stderr * jnp.abs(slope)
    if interval == "prediction":
        stderr = jnp.sqrt(stderr**2 + s.dispersion)
        ends = value - quantile * stderr, value + quantile * stderr
    return Estimate(*(jnp.where(known, part, jnp.nan).T for part in (value, stderr, *ends)))


def _for_block(plan: Plan, scale: Scale, interval: Any, data: Data, _: Any, per_fit: Any) -> Any:
    def on_block(data: Data, given: Given, s: Solution, quantile: Array) -> Any:
        model = explore(plan, given.family, data.x)
        return each(lambda *one: _predict(scale, interval, *one), model, data, s, quantile)

    status = per_fit[1].status
    return status, differentiable(on_block, on_block, status == 0, (data, *per_fit))


def predict(
    mode: Mode,
    problem: Problem,
    solution: Solution,
    new: Batched,
    places: Int[np.ndarray, " rows"] | None,
    quantile: Any,
    scale: Scale,
    interval: Interval | None,
) -> Any:
    """Each fit's predictions at its own rows, or at all of them if they have no groups."""
    batch, plan, rows = solution.status.shape, problem.about.plan, new.tree.x.shape[-2]
    fitted, given = problem.table(mode, batch)
    s, quantile = flatten(mode, (solution, quantile), batch)
    runs = Runs(np.array([rows])) if places is None else Runs.from_codes(places, batch[-1])
    lanes = batch_shape(batch if places is None else batch[:-1], *new.shapes())
    every = np.arange(math.prod(batch)).reshape(batch)
    owner = np.broadcast_to(every, lanes if places is None else (*lanes, batch[-1])).ravel()
    data = flatten(mode, reading.with_batch_axes(new, len(lanes)), lanes)
    data = data if runs.order is None else jax.tree.map(lambda a: a.take(runs.order, axis=1), data)
    small = is_small(mode, math.prod(lanes), rows, len(problem.about.names))
    table = Table(mode, data, math.prod(lanes), runs.sizes, small)
    if fitted.rows.limit is not None:
        if mode.traced:
            unknown = (s.kept & ~jnp.isfinite(s.coef)).any(1, keepdims=True)
            s = s._replace(point=jnp.where(unknown, jnp.nan, s.point))
        else:
            limit = _find_limits(plan, fitted, given, s, table, owner)
            table = table._replace(rows=data._replace(limit=limit))
    shared = stages.shares_design(table) and interval is None
    kernel = stages.kernel(_for_block, (plan, scale, interval), table, given, shared)
    _, found = table.map(kernel, stages.take((given, s, quantile), owner))

    def arrange(part: Any) -> Any:
        part = part if runs.order is None else part[:, np.argsort(runs.order)]
        part = part.reshape(lanes + part.shape[1:])
        return part if problem.about.classes else part[..., 0]

    return mode.output(jax.tree.map(arrange, found))
