"""The arrays of one call to `glm`: from formulas, frames and arrays to a `Problem`."""

import math
import reprlib
from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax.core import intake
from expfam_jax.core.arrangement import Arrangement, is_small, unflatten
from expfam_jax.core.broadcasting import Batched, batch_shape
from expfam_jax.core.family import Family
from expfam_jax.core.form import Categories, MeanForm
from expfam_jax.core.labels import Axis, Labels, factorize, label_columns
from expfam_jax.core.mode import FLOAT64, Mode
from expfam_jax.mle.sample import per_row
from expfam_jax.regression.block import Data
from expfam_jax.regression.columns import require_few_coefficients
from expfam_jax.regression.formula import Coding, Sides, read_formula

_PADDED_COLUMNS = 8  # a tiny job has a multiple of this many, so that a new column seldom compiles


class Inputs(NamedTuple):
    """The per-row arguments as they were given, each with its own batch axes."""

    data: Data
    event: tuple[int, ...]
    labels: Labels
    names: tuple[str, ...]
    by_name: tuple[Any, ...] | None
    coding: Coding | None = None
    levels: tuple[Any, ...] | None = None  # of the response, or the names of its columns
    gaps: dict[Any, np.ndarray] | None = None

    @property
    def rows(self) -> int:
        return self.data.x.shape[-2]

    @property
    def batched(self) -> Batched:
        ranks = 2, 1 + len(self.event), 2, 1, 1, 1, 1, 2, 0
        return Batched(
            self.data, tuple(r for r, a in zip(ranks, self.data, strict=True) if a is not None)
        )


def _predictors(family: Family) -> int:
    form = family.definition.regression
    return form.k - 1 if isinstance(form, Categories) else 1


def design(mode: Mode, X: Any) -> Any:
    x = intake.numbers(mode, X, "X")
    if x.ndim < 2:
        raise ValueError(
            f"X must be shaped (rows, columns), or (*batch, rows, columns), but has shape "
            f"{x.shape}. For one column pass X[:, None]; no intercept is added."
        )
    return x


def _offset(mode: Mode, offset: Any, rows: int, k: int, columns: Axis | None) -> Any:
    """With an axis of predictors last, which the caller gives only if there are several."""
    if k == 1:
        offset = per_row(mode, offset, "offset", rows, columns)
        return mode.xp.broadcast_to(offset, (*offset.shape[:-1], rows))[..., None]
    offset = intake.numbers(mode, offset, "offset")
    offset = offset if offset.ndim else mode.xp.full((rows, k), offset)
    if offset.shape[-2:] != (rows, k):
        raise ValueError(
            f"offset must end in the shape {(rows, k)}, with a column for each class but the "
            f"first, but has shape {offset.shape}."
        )
    return offset


def offsets(mode: Mode, parts: list[Any], rows: int, k: int, columns: Axis | None) -> Any:
    """The sum of an argument's offset and a formula's; None if there is neither."""
    found = [_offset(mode, part, rows, k, columns) for part in parts if part is not None]
    return sum(found[1:], found[0]) if found else None


def fitted_rows(given: dict[str, Any], rows: int, omit: bool) -> np.ndarray:
    """The rows that the arguments beside a formula leave in some fit."""
    used = np.ones(rows, bool)
    for role, value in given.items():
        if value is None or isinstance(value, jax.core.Tracer):
            continue
        if role in ("groups", "cluster"):
            used &= _label_codes(value, rows, role) >= 0 if omit else True
        elif (value := intake.numbers(FLOAT64, value, role)).shape[-1:] == (rows,):
            out = omit & np.isnan(value) | (value == 0) & role.endswith("weights")
            used &= ~out.reshape(-1, rows).all(0)
    return used


def _from_formula(
    family: Family, formula: str, data: Any, given: dict[str, Any], omit: bool, sides: Sides | None
) -> tuple[Any, ...]:
    frame = intake.as_table(data)
    used = fitted_rows(given, len(frame), omit) if intake.is_frame(frame) else None
    coded = read_formula(formula, data, used=used, known=sides, predictors=_predictors(family))
    form = family.definition.regression
    if coded.levels is not None:
        classes = form.k if isinstance(form, Categories) else 2 if getattr(form, "trials", 0) else 0
        if len(coded.levels) == 1:
            raise ValueError(f"{coded.responses[0]} has the one level {coded.levels[0]!r}.")
        if len(coded.levels) != classes:
            raise ValueError(
                f"{coded.responses[0]} has the {len(coded.levels)} levels "
                f"{reprlib.repr(coded.levels)}, which needs categorical({len(coded.levels)}) or, "
                f"for two, bernoulli(); not {family!r}."
            )
    y, trials, columns = coded.y, coded.trials, None
    if trials is not None and family.event_ndim:
        y, trials = np.stack([y, trials - y], axis=1), None
    elif y.ndim > 1 and not family.event_ndim:
        y, columns = y.T, Axis(("column",), (np.array(coded.responses, object),))
    if trials is not None and given["trials"] is not None:
        raise ValueError("cbind(...) already gives the trials, so trials= must not.")
    return coded, y, given["trials"] if trials is None else trials, columns


def _label_codes(labels: Any, rows: int, role: str) -> np.ndarray:
    if isinstance(labels, jax.core.Tracer):
        raise TypeError(f"{role} must be concrete: close over it, and do not pass it through jit.")
    try:
        columns = label_columns(labels, rows)
        codes = factorize(columns)[0]
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("groups", role)) from None
    if role == "cluster" and len(columns) > 1:
        raise ValueError(
            "cluster takes one column. There is no two-way clustering; to cluster by the "
            "combinations, join the columns into one."
        )
    return codes


def read_inputs(
    mode: Mode,
    family: Family,
    X: Any,
    y: Any,
    data: Any,
    given: dict[str, Any],
    omit: bool,
    sides: Sides | None = None,
) -> Inputs:
    """`given` holds the other per-row arguments by name. A formula may come with its `sides`."""
    given = {role: intake.column(data, value) for role, value in given.items()}
    form, k = family.definition.regression, _predictors(family)
    coded, columns, by_name, levels = None, None, None, None
    if isinstance(X, str):
        if y is not None:
            raise TypeError("A formula names its own response, so pass the frame as data=.")
        coded, y, given["trials"], columns = _from_formula(family, X, data, given, omit, sides)
        source, X, names = intake.as_table(data), coded.X, coded.coding.names
        levels = coded.responses if coded.y.ndim > 1 and family.event_ndim else coded.levels
    else:
        if y is None:
            raise TypeError("glm needs y, unless X is a formula such as 'y ~ x'.")
        X, y = intake.column(data, X), intake.column(data, y)
        source, response = intake.as_table(X), intake.as_table(y)
        by_name = tuple(source.columns) if intake.is_frame(source) else None
        source = response if source is None else source
        if intake.is_frame(response) and not family.event_ndim:
            columns = Axis(("column",), (np.fromiter(response.columns, object),))
            y = intake.numbers(mode, response, "y").T
        elif intake.is_frame(response):
            levels = tuple(response.columns)
    x, y, ndim = design(mode, X), intake.numbers(mode, y, "y"), family.event_ndim
    rows, p = x.shape[-2:]
    if y.ndim <= ndim or y.shape[y.ndim - ndim - 1] != rows:
        wanted = f"(*batch, {rows}{', ...' * bool(ndim)})"
        raise ValueError(f"X has {rows} rows, so y must be shaped {wanted}, but it is {y.shape}.")
    require_few_coefficients(p, k)
    if coded is None:
        names = tuple(map(str, by_name)) if by_name else tuple(f"x{j}" for j in range(p))
    found: dict[str, Any] = {}
    for role in ("weights", "var_weights", "trials"):
        if given[role] is not None:
            value = per_row(mode, given[role], role, rows, columns)
            found[role] = mode.xp.broadcast_to(value, (*value.shape[:-1], rows))
    found["offset"] = offsets(mode, [given["offset"], coded and coded.offset], rows, k, columns)
    if given["cluster"] is not None:
        found["cluster"] = _label_codes(given["cluster"], rows, "cluster")
    if "trials" in found and not (isinstance(form, MeanForm) and isinstance(form.trials, int)):
        raise ValueError(
            f"trials, or cbind(...) in a formula, goes with bernoulli(), not {family!r}."
        )
    labels = Labels(columns, library="pandas" if source is None else source.implementation.value)
    inputs = Inputs(
        Data(x, y, **found), y.shape[y.ndim - ndim :], labels, names, by_name, levels=levels
    )
    return inputs._replace(coding=coded.coding, gaps=coded.gaps) if coded else inputs


def batch_of(inputs: Inputs, per_fit: dict[str, list[tuple[int, ...]]]) -> tuple[int, ...]:
    """The batch that the rows' axes and those of the per-fit arguments, by name, broadcast to."""
    lanes, groups = batch_shape(*inputs.batched.shapes()), inputs.labels.groups
    batch = lanes if groups is None else (*lanes, len(groups))
    for role, shapes in per_fit.items():
        if inputs.rows > 1 and (inputs.rows,) in shapes and inputs.rows not in batch[-1:]:
            raise ValueError(
                f"{role} has one number per row, but takes one per fit. Per row there are "
                "trials= with bernoulli(), and var_weights=."
            )
        if groups and any(shape[-1:] not in ((), (1,), batch[-1:]) for shape in shapes):
            raise ValueError(f"{role} needs one number, or one for each of {len(groups)} groups.")
    return batch_shape(batch, *(shape for shapes in per_fit.values() for shape in shapes))


def _local_clusters(codes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Codes that start from 0 in each run."""
    run = np.repeat(np.arange(len(sizes)), sizes)
    _, codes = np.unique(run * (codes.max(initial=0) + 1) + codes, return_inverse=True)
    first = np.minimum.reduceat(codes, sizes.cumsum() - sizes) if len(codes) else codes
    return (codes - first[run]).astype(np.int32)


def _is_surely_finite(mode: Mode, x: Any) -> bool:
    """One sum spares most calls a copy of the design, and an offset for every row."""
    if mode.traced or mode.split:
        return False
    return bool(np.isfinite(np.einsum(x, range(x.ndim), ()) if mode.on_host else x.sum()))


def _marked(mode: Mode, data: Data, mark: Any) -> Data:
    offset = mode.floats(mark)[..., None] + (0 if data.offset is None else data.offset)
    return data._replace(offset=offset)


def cleaned(mode: Mode, family: Family, data: Data) -> Data:
    """With finite x. As in R, the weights of a share become its trials."""
    xp, form = mode.xp, family.definition.regression
    with np.errstate(all="ignore"):
        if not _is_surely_finite(mode, data.x):
            finite, missing = xp.isfinite(data.x), xp.isnan(data.x).any(-1)
            mark = xp.where(missing, np.nan, xp.where(finite.all(-1), 0, np.inf))
            data = _marked(mode, data._replace(x=xp.where(finite, data.x, 0)), mark)
        if (
            isinstance(getattr(form, "trials", None), int)
            and data.trials is None
            and data.var_weights is not None
        ):
            data = data._replace(
                y=data.y * data.var_weights, trials=data.var_weights, var_weights=None
            )
    return data


def lay_out(
    mode: Mode, family: Family, inputs: Inputs, arrangement: Arrangement, batch: tuple[int, ...]
) -> Data:
    """The rows as the kernels take them."""
    runs, lanes, cluster = arrangement.runs, arrangement.lanes(batch), inputs.data.cluster
    floats = inputs._replace(data=inputs.data._replace(cluster=None))
    padded = arrangement.padded_length(mode, batch, len(inputs.names))
    data = cleaned(mode, family, arrangement.keep(mode, floats.batched, batch, padded))
    if cluster is not None:
        cluster = cluster if runs.order is None else cluster[runs.order]
        codes = mode.xp.asarray(_local_clusters(cluster + 1, runs.sizes)[None])
        data = _marked(mode, data._replace(cluster=codes), np.where(cluster < 0, np.nan, 0)[None])
    return unflatten(_padded(mode, data, math.prod(lanes)), lanes)


def _padded(mode: Mode, data: Data, lanes: int) -> Data:
    """A small job always has the same arguments, and a tiny one the same few widths."""
    rows, p = data.x.shape[1:]
    if not is_small(mode, lanes * rows * p):
        return data
    if data.offset is None:
        data = data._replace(offset=np.zeros((1, rows, 1), mode.dtype))
    if data.weights is None:
        data = data._replace(weights=np.ones((1, rows), mode.dtype))
    missing = -p % _PADDED_COLUMNS if is_small(mode, 16 * lanes * rows * _PADDED_COLUMNS) else 0
    zeros = np.zeros((len(data.x), rows, missing), mode.dtype)
    return data._replace(x=np.concatenate([data.x, zeros], axis=2))
