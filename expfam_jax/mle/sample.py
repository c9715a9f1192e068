"""The data of one call to `fit` or `summarize`, checked and laid out for the kernels."""

from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np

from expfam_jax.core import intake
from expfam_jax.core.broadcasting import Batched, apply, batch_shape
from expfam_jax.core.definition import Definition, all_finite
from expfam_jax.core.family import Family
from expfam_jax.core.labels import Axis, Labels, factorize, label_columns
from expfam_jax.core.mode import Mode
from expfam_jax.core.sharding import on_host
from expfam_jax.core.status import also_bad
from expfam_jax.core.tiles import Runs

NanPolicy = Literal["raise", "omit"]

_ROWS_EXAMINED_AT_ONCE = 2**16


class Sample(NamedTuple):
    x: Any  # (*lanes, n, *event)
    weights: Any  # (*lanes, n), or None
    omit: bool
    runs: Runs
    labels: Labels
    lanes: tuple[int, ...]  # the batch, without the axis of groups
    event: tuple[int, ...]

    @property
    def batch(self) -> tuple[int, ...]:
        return self.lanes if self.labels.groups is None else (*self.lanes, len(self.runs.sizes))


def per_row(mode: Mode, value: Any, role: str, rows: int, columns: Axis | None) -> Any:
    """A number for each row, or one for all. A frame holds those of each of the `columns`."""
    table = intake.as_table(value)
    if not intake.is_frame(table):
        value = intake.numbers(mode, value, role)
    elif len(table.columns) == 1:
        value = intake.numbers(mode, table, role)[:, 0]
    elif columns is None:
        raise ValueError(f"{role} is a frame of several columns, but the data are not one of fits.")
    else:
        value = intake.numbers(mode, intake.in_order(table, columns.labels.tolist(), role), role).T
    if value.ndim and value.shape[-1] != rows:
        raise ValueError(
            f"{role} must end in an axis of {rows}, one per row, but has shape {value.shape}."
        )
    return value


def omits(nan_policy: NanPolicy) -> bool:
    if nan_policy not in get_args(NanPolicy):
        raise ValueError(f"nan_policy must be 'raise' or 'omit', not {nan_policy!r}.")
    return nan_policy == "omit"


def read_groups(groups: Any, rows: int, omit: bool, first: int = 0) -> tuple[Runs, Axis]:
    if any(
        isinstance(part, jax.core.Tracer)
        for part in (groups if isinstance(groups, tuple) else [groups])
    ):
        raise TypeError("groups must be concrete: close over it, and do not pass it through jit.")
    codes, axis = factorize(label_columns(groups, rows))
    if not omit and codes.min(initial=0) < 0:
        raise ValueError(
            f"The group label in row {first + codes.argmin()} is missing. "
            "Pass nan_policy='omit' to leave such rows out."
        )
    return Runs.from_codes(codes, len(axis)), axis


def read_rows(mode: Mode, x: Any, ndim: int) -> tuple[Any, Labels]:
    """x as (*batch, rows, *event). Under a scalar family, each column of a frame is a fit."""
    table = intake.as_table(x)
    labels = Labels() if table is None else Labels(library=table.implementation.value)
    x, wide = intake.numbers(mode, x, "x"), intake.is_frame(table) and ndim == 0
    if wide:
        x = x.T
        labels = labels._replace(columns=Axis(("column",), (np.fromiter(table.columns, object),)))
    elif intake.is_frame(table):
        labels = labels._replace(parts=tuple(table.columns))
    if x.ndim <= ndim:
        raise ValueError(
            f"x must be shaped (*batch, rows{', entries' * ndim}), but has shape {x.shape}."
        )
    return x, labels


def read_sample(
    mode: Mode,
    family: Family,
    x: Any,
    weights: Any,
    groups: Any,
    nan_policy: NanPolicy,
    data: Any,
    first: int = 0,
) -> Sample:
    """In errors the rows are counted from `first`."""
    omit, ndim = omits(nan_policy), family.event_ndim
    x, weights, groups = (intake.column(data, value) for value in (x, weights, groups))
    x = intake.as_pairs(x) if family.definition.is_complex else x
    x, labels = read_rows(mode, x, ndim)
    *lanes, rows = x.shape[: x.ndim - ndim]
    event, shapes = x.shape[x.ndim - ndim :], [tuple(lanes)]
    if weights is not None:
        weights = per_row(mode, weights, "weights", rows, labels.columns)
        shapes.append(weights.shape[:-1])
    fixed = Batched.scalars(family).shapes()
    if rows > 1 and groups is None and (rows,) in fixed and rows not in lanes[-1:]:
        raise ValueError(
            f"{family!r} has one fixed number per row, but fixed numbers are one per fit. For "
            f"{rows} fits to the same rows, broadcast x to ({rows}, {rows})."
        )
    runs = Runs(np.array([rows]))
    if groups is not None:
        runs, axis = read_groups(groups, rows, omit, first)
        labels = labels._replace(groups=axis)
        if any(shape[-1:] not in ((), (1,), (len(axis),)) for shape in fixed):
            raise ValueError(
                f"{family!r} needs one fixed number, or one for each of {len(axis)} groups."
            )
        fixed = [shape[:-1] for shape in fixed]
    shape = batch_shape(*shapes, *fixed)
    if x.shape[: len(shape) + 1] != (*shape, rows) or len(shape) != len(lanes):
        x = mode.xp.broadcast_to(x, (*shape, rows, *event))
    if weights is not None:
        weights = mode.xp.broadcast_to(weights, (*shape, rows))
    return Sample(x, weights, omit, runs, labels, shape, event)


def _examine(definition: Definition, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return definition.contains(x), all_finite((definition.T(x), definition.log_h(x)))


def explain_bad_data(mode: Mode, family: Family, sample: Sample, first: int = 0) -> str:
    """Why an unbatched sample cannot be fitted: the first bad row, its value and the cause."""
    x, mode = on_host(sample.x).astype(mode.dtype, copy=False), mode.local
    weights = np.ones(len(x)) if sample.weights is None else on_host(sample.weights)
    flat = x.reshape(len(x), int(np.prod(sample.event)))
    missing = np.isnan(flat).any(1)
    kept = (weights != 0) & ~((missing | np.isnan(weights)) & sample.omit)
    if not kept.any():
        return "There are no rows to fit" + (
            ": all are missing or have zero weight." if len(x) else "."
        )
    checks = [
        apply(mode, _examine, family, Batched(x[i : i + _ROWS_EXAMINED_AT_ONCE], (x.ndim - 1,)))
        for i in range(0, len(x), _ROWS_EXAMINED_AT_ONCE)
    ]
    inside, finite = (np.concatenate(parts) for parts in zip(*checks, strict=True))
    subnormal = ((flat != 0) & (np.abs(flat) < np.finfo(mode.dtype).tiny)).any(1)
    causes = {
        "a missing value (NaN). Pass nan_policy='omit' to leave such rows out": missing,
        "whose weight is {weight}, but a weight must be finite and not negative": ~(
            np.isfinite(weights) & (weights >= 0)
        ),
        "which is infinite": np.isinf(flat).any(1),
        f"which is too small for {mode.dtype} and counts as 0": subnormal & ~(inside & finite),
        "outside the support of {family}: it must be {support}": ~inside,
        "where the statistic or base measure is not finite: is it outside the support?": ~finite,
    }
    bad = np.flatnonzero(kept & np.any(list(causes.values()), axis=0))
    if not len(bad) and family.definition.exposure and not flat[kept].any():
        return "There is nothing to fit: no row holds a trial."
    if not len(bad):
        return f"The sums of x, its statistic or the weights overflow {mode.dtype}. Rescale them."
    row = bad[0]
    cause = next(text for text, rows in causes.items() if rows[row])
    cause = cause.format(weight=weights[row], family=family, support=family.support)
    ending = "." * (cause[-1] != "?") + also_bad(first + bad)
    return f"In row {first + row}, x is {x[row]}, {cause}{ending}"
