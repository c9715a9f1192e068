"""Means at new rows, with their errors; and their limits, where a fit is separated."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array

from expfam_jax.core import intake
from expfam_jax.core.arrangement import flatten, unflatten
from expfam_jax.core.blocks import each
from expfam_jax.core.broadcasting import Batched
from expfam_jax.core.family import Family
from expfam_jax.core.gradients import differentiable
from expfam_jax.core.mode import Mode
from expfam_jax.core.runs import take
from expfam_jax.mle.result import Estimate
from expfam_jax.numerics.loops import anywhere
from expfam_jax.numerics.slopes import with_slope
from expfam_jax.regression import limits, reading, stages
from expfam_jax.regression.arguments import one_of
from expfam_jax.regression.block import Data, Given, Model, Plan, explore
from expfam_jax.regression.problem import Problem
from expfam_jax.regression.separation import UNDETERMINED
from expfam_jax.regression.solution import Solution, row_lengths

Scale = Literal["response", "link"]
Interval = Literal["confidence", "prediction"]

_HELD = 2**20  # numbers, for the errors of a chunk of rows


def choose(
    family: Family, scale: Scale, interval: Any, level: float
) -> tuple[Interval | None, float]:
    """The kind of interval and its level, from any of the ways to ask for one."""
    one_of("scale", scale, get_args(Scale))
    if not isinstance(interval, str | bool | None):
        interval, level = True, float(interval)
    kind: Any = interval if isinstance(interval, str) else "confidence" if interval else None
    one_of("interval", kind or "confidence", get_args(Interval), " or a level")
    if kind == "prediction" and (family.name != "normal" or scale == "link"):
        raise ValueError("An interval for a new observation needs normal(), on its own scale.")
    return kind, level


def read_rows(
    mode: Mode, problem: Problem, X: Any, offset: Any, groups: Any
) -> tuple[Batched, Any]:
    """The new rows as `Data`, and their groups."""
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
    if about.coding and frame is None and (table is not None or hasattr(X, "keys")):
        raise TypeError(f"X must be a data frame or a design, not {type(X).__name__}.")
    if offset is None and (about.offset or about.coding and about.coding.has_offset and not parts):
        raise ValueError(
            "The fit had an offset, so a prediction needs one. Pass offset=0 to leave it out."
        )
    parts += [] if offset is None else [intake.column(frame, offset)]
    x, width = mode.floats(reading.design(mode, X)), problem.data.x.shape[-1]
    rows, p = x.shape[-2:]
    if p != len(about.names):
        raise ValueError(f"X must have the fit's {len(about.names)} columns, but has {p}.")
    if width > p:
        x = mode.xp.concatenate([x, mode.xp.zeros((*x.shape[:-1], width - p), x.dtype)], -1)
    total = reading.offsets(mode, parts, rows, problem.predictors, about.labels.columns)
    new = Batched(Data(x, None, mode.floats(total)), (2, 2) if parts else (2,))
    return new, intake.column(frame, groups)


def _predict(
    scale: Scale,
    interval: Interval | None,
    separated: bool,
    model: Model,
    data: Data,
    s: Solution,
    quantile: Array,
) -> Any:
    k, x = model.predictors, data.x
    linear = s.point.reshape(k, -1) @ x.T
    z = linear if data.offset is None else linear + data.offset.T
    # The fit says nothing of a row that feels a direction which it left unidentified.
    limit, p = None if data.limit is None else data.limit.T, x.shape[1]
    known = jax.lax.cond(
        anywhere(~s.kept),
        lambda: (jnp.abs(x @ jnp.where(s.kept[:p], 0, s.root[:p, :p])) < 1).all(1),
        lambda: jnp.isfinite(linear[0]),
    )
    if limit is not None:
        known &= (limit != UNDETERMINED).all(0)
    elif separated:
        known &= (jnp.abs(x @ jnp.where(s.free, 0, s.root).reshape(k, p, -1)) < 1).all((0, 2))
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


def _for_block(plan: Plan, choices: Any, data: Data, _: Any, per_fit: Any) -> Any:
    def of_one(model: Model, data: Data, s: Solution, quantile: Array) -> Any:
        def at(data: Data) -> Any:
            return _predict(*choices, model, data, s, quantile)  # type: ignore[call-arg]

        chunk = max(1, _HELD // (model.predictors * len(s.point)))
        if len(data.x) <= chunk:
            return at(data)
        found = jax.lax.map(at, jax.tree.map(lambda a: a[:, None], data), batch_size=chunk)
        return jax.tree.map(lambda a: a[:, 0], found)

    def on_block(data: Data, given: Given, s: Solution, quantile: Array) -> Any:
        return each(of_one, explore(plan, given.family, data.x), data, s, quantile)

    status = per_fit[1].status
    return status, differentiable(on_block, on_block, status == 0, (data, *per_fit))


def predict(
    mode: Mode,
    problem: Problem,
    solution: Solution,
    new: Batched,
    groups: Any,
    quantile: Any,
    scale: Scale,
    interval: Interval | None,
) -> Any:
    """Each fit's predictions at its own rows, or at all of them if they have no groups."""
    batch, plan, rows = solution.status.shape, problem.about.plan, new.tree.x.shape[-2]
    fitted, given = problem.table(mode, batch)
    s, quantile = flatten(mode, (solution, quantile), batch)
    arrangement, wide, owner = problem.about.arrangement.route(batch, new, rows, groups)
    lanes, width = arrangement.lanes(wide), len(problem.about.names)
    data = new.with_axes(len(lanes))
    if arrangement.runs.order is not None:
        data = unflatten(arrangement.keep(mode, new, wide), lanes)
    table = arrangement.table(mode, data, wide, width)
    table = table._replace(padded=arrangement.padded_length(mode, wide, width))
    separated = fitted.rows.limit is not None
    if separated and not mode.traced:
        table = stages.with_limit(table, limits.at_new_rows(fitted, s, table, owner))
    shared = stages.shares_design(table) and interval is None
    static = plan, (scale, interval, separated)
    kernel = stages.kernel(_for_block, static, table, given, shared, pools=True)
    _, found = table.map(kernel._replace(by_row=True), take((given, s, quantile), owner))

    def arrange(part: Any) -> Any:
        part = arrangement.in_users_order(part, wide)
        return part if problem.about.classes else part[..., 0]

    return mode.output(jax.tree.map(arrange, found))
