"""The rows and parameters that are given to a latent model, checked and laid out."""

import dataclasses
import math
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from expfam_jax.core import intake
from expfam_jax.core.arrangement import Arrangement, unflatten
from expfam_jax.core.broadcasting import Batched, layout_of
from expfam_jax.core.labels import Labels
from expfam_jax.core.mode import Mode
from expfam_jax.core.status import also_bad
from expfam_jax.core.tiles import shared_out
from expfam_jax.latent.records import Model, Rows
from expfam_jax.mle.sample import per_row, read_rows

MOST_COPIED = 2**28  # bytes


class Interval(NamedTuple):
    """Rows that are known to satisfy low ≤ x ≤ high. The two are equal where x was observed.

    An end that is unknown is −inf or +inf. With `data=`, each may be a column's name.
    """

    low: Any
    high: Any


class Given(NamedTuple):
    model: Model  # which now knows the shape of its complete data
    rows: Batched  # of `Rows`
    length: int
    labels: Labels


def _first_rows(
    lengths: Any, rows: int
) -> tuple[Float[np.ndarray, " rows"], Int[np.ndarray, " s"]]:
    if isinstance(lengths, jax.core.Tracer):
        raise TypeError("lengths must be concrete: close over it, and do not pass it through jit.")
    lengths = np.asarray([rows] if lengths is None else lengths)
    if lengths.ndim != 1 or (lengths < 0).any() or (lengths % 1).any() or lengths.sum() != rows:
        raise ValueError(
            f"lengths must be whole numbers that add up to the {rows} rows, but it is {lengths}."
        )
    lengths, first = lengths.astype(int), np.zeros(rows)
    first[(lengths.cumsum() - lengths)[lengths > 0]] = 1
    return first, lengths


def read(
    mode: Mode,
    model: Model,
    x: Any,
    weights: Any,
    lengths: Any,
    data: Any,
    fitted: Labels | None = None,
) -> Given:
    """The columns of a frame are matched by name with those that were `fitted`."""
    labels, ndim = Labels(), model.event_ndim
    if isinstance(x, Interval) != model.takes_intervals:
        wanted = "an ef.Interval(low, high)" if model.takes_intervals else "no ef.Interval"
        raise TypeError(f"{model!r} takes {wanted} as its data.")
    if isinstance(x, Interval):
        ends = (intake.floats(mode, intake.column(data, end), "x") for end in x)
        x = mode.xp.stack(mode.xp.broadcast_arrays(*ends), axis=-1)
        if x.ndim < 2:
            raise ValueError("An Interval needs an array of rows for one of its ends at least.")
    else:
        x = intake.column(data, x)
        table = intake.as_table(
            x := intake.as_pairs(x) if model.family.definition.is_complex else x
        )
        if intake.is_frame(table) and fitted and (fitted.parts or fitted.columns):
            table = x = intake.in_order(table, fitted.parts or fitted.columns.labels.tolist(), "x")  # type: ignore[union-attr]
        x, labels = read_rows(mode, x, ndim)
    length = x.shape[x.ndim - ndim - 1]
    model, first = model.for_rows(x.shape[x.ndim - ndim :]), None
    if model.has_sequences:
        first, lengths = _first_rows(lengths, length)
        lanes = math.prod(x.shape[: x.ndim - ndim - 1])
        _, axes, own = shared_out(mode, lanes, np.array([length]), by_rows=True)
        whole = bool(axes) and bool(first[:: own[0]].all())
        model = dataclasses.replace(model, whole_sequences=whole)
        if np.shape(weights) == (len(lengths),) != (length,):
            weights = intake.numbers(mode, weights, "weights").repeat(lengths)
    elif lengths is not None:
        raise TypeError(f"lengths is for the sequences of an hmm, and {model!r} has none.")
    if (weights := intake.column(data, weights)) is not None:
        weights = per_row(mode, weights, "weights", length, labels.columns)
        weights = mode.xp.broadcast_to(weights, (*weights.shape[:-1], length))
    rows = Rows(x, weights, first)
    ranks = (1 + ndim, *[1] * (len(jax.tree.leaves(rows)) - 1))
    return Given(model, Batched(rows, ranks), length, labels)


def _with_sequences(mode: Mode, rows: Rows, given: Given, arrangement: Arrangement) -> Rows:
    """Each group's part of a sequence is a sequence of its own, with one weight."""
    (sizes, order), first = arrangement.runs, given.rows.tree.first != 0
    if order is not None:
        first = np.diff(first.cumsum()[order], prepend=-1) != 0
    first[(sizes.cumsum() - sizes)[sizes > 0]] = True
    rows = rows._replace(first=mode.floats(first[None]))
    if rows.weight is None or not len(first):
        return rows
    index, weight = first.cumsum() - 1, mode.xp.nan_to_num(rows.weight)
    repeats: np.ndarray | jax.Array
    if mode.on_host:
        repeats = np.maximum.reduceat(weight, np.flatnonzero(first), axis=1)[:, index]
    else:
        repeats = jax.ops.segment_max(weight.T, index, index[-1] + 1).T[:, index]
    uneven = (weight > 0) & (weight != repeats)
    if not mode.traced and uneven.any():
        raise ValueError(
            "A weight counts the repeats of a whole sequence, so the rows of one must share it. "
            "A weight of 0 marks a step that was not observed."
        )
    return rows._replace(weight=mode.xp.where(uneven, -1, rows.weight), repeats=repeats)


def is_lent(mode: Mode, x: Any, batch: tuple[int, ...]) -> bool:
    """Whether a sample is too large to copy. The result then holds the caller's own array."""
    return mode.numpy and not batch and x.dtype == mode.dtype and x.nbytes > MOST_COPIED


def checksum(x: np.ndarray) -> int:
    found, rows = 0, max(1, 2**17 // x[0].size)
    for begin in range(0, len(x), rows):
        found = zlib.crc32(np.ascontiguousarray(x[begin : begin + rows]).data, found)
    return found


def keep(mode: Mode, given: Given, arrangement: Arrangement, batch: tuple[int, ...]) -> Rows:
    rows, ranks = given.rows
    if is_lent(mode, rows.x, batch):
        others = arrangement.keep(mode, Batched(rows._replace(x=None), ranks[1:]), batch)
        rows = others._replace(x=rows.x[None])
    else:
        rows = arrangement.keep(mode, given.rows, batch)
    rows = _with_sequences(mode, rows, given, arrangement) if given.model.has_sequences else rows
    return unflatten(rows, arrangement.lanes(batch))


def explain(model: Model, rows: Rows, omit: bool, dtype: np.dtype, first: int = 0) -> str:
    """Why an unbatched sample cannot be fitted: the first bad row, its value and the cause."""
    x, weights = np.asarray(rows.x, dtype), rows.weight
    weights = np.ones(len(x)) if weights is None else np.asarray(weights)
    missing, possible = (
        np.asarray(jax.vmap(f)(jax.numpy.asarray(x))) for f in (model.is_missing, model.is_possible)
    )
    kept = (weights != 0) & ~(missing & (omit or model.has_gaps)) & ~(omit & np.isnan(weights))
    causes = {
        "a missing value (NaN). Pass nan_policy='omit' to leave such rows out": missing,
        "whose weight is {weight}, but a weight must be finite and not negative": ~(
            np.isfinite(weights) & (weights >= 0)
        ),
        "but for {model} it must be {requirement}": ~possible,
    }
    [bad] = np.nonzero(kept & np.any(list(causes.values()), axis=0))
    if not len(bad):
        return (
            f"The sums of the weights or of log h overflow {dtype}."
            if kept.any()
            else "There are no rows to fit."
        )
    cause = next(text for text, marks in causes.items() if marks[bad[0]])
    cause = cause.format(weight=weights[bad[0]], model=model, requirement=model.requirement)
    return f"In row {first + bad[0]}, x is {x[bad[0]]}, {cause}.{also_bad(first + bad)}"


def read_params(mode: Mode, model: Model, params: Any, role: str) -> Batched:
    """Parameters in the form that `.params` has, after any batch axes."""
    named = layout_of(model.family, model.event, "named")
    shapes = model.shapes(
        named.structure.unflatten(jax.ShapeDtypeStruct(s, mode.dtype) for s in named.shapes)
    )
    if not hasattr(params, "keys") or set(params.keys()) != set(shapes):
        keys = list(params.keys()) if hasattr(params, "keys") else type(params).__name__
        raise ValueError(f"{role} must be a dict with the keys {list(shapes)}, not {keys}.")

    def one(name: str, like: Any, value: Any) -> Any:
        value = intake.floats(mode, value, f"{role}[{name!r}]")
        if value.shape[value.ndim - like.ndim :] != like.shape:
            raise ValueError(
                f"{role}[{name!r}] must end in the shape {like.shape}, but has {value.shape}."
            )
        if not mode.traced and np.isnan(value).any() and model.family.definition.reframe is None:
            raise ValueError(f"{role}[{name!r}] holds NaN.")
        return value

    found = {
        name: jax.tree.map(lambda *pair, name=name: one(name, *pair), like, params[name])
        for name, like in shapes.items()
    }
    if not mode.traced:
        for name in model.probabilities:
            if (found[name] < 0).any() or (
                np.abs(np.asarray(found[name]).sum(-1) - 1) > 1e-4
            ).any():
                raise ValueError(f"{role}[{name!r}] must hold probabilities that add up to 1.")
        for name, kind in model.ranges.items():
            value = np.asarray(found.get(name, 0))
            outside = (value < 0) | (value > 1) & (kind == "probability")
            if kind in ("positive", "probability") and outside.any():
                raise ValueError(f"{role}[{name!r}] is out of range: it must be {kind}.")
    return Batched(found, tuple(like.ndim for like in jax.tree.leaves(dict(shapes))))


def allowed(mode: Mode, model: Model, params: Batched | None, ndim: int) -> Any:
    """The probabilities that are not held at 0, with `ndim` batch axes."""
    if params is None or not model.probabilities:
        return np.ones((1,) * ndim + (model.simplices, model.k), bool)
    given = params.with_axes(ndim)
    parts = [given[name] > 0 for name in model.probabilities]
    parts = [part.reshape(*part.shape[:ndim], -1, model.k) for part in parts]
    lead = np.broadcast_shapes(*(part.shape[:ndim] for part in parts))
    return mode.xp.concatenate([mode.xp.broadcast_to(p, lead + p.shape[ndim:]) for p in parts], -2)
