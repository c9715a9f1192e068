"""One parameter of every fit in a batch."""

import operator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from expfam_jax.core import tables
from expfam_jax.core.status import Status
from expfam_jax.core.tables import listing
from expfam_jax.latent.result import EMResult
from expfam_jax.mle.result import FitResult
from expfam_jax.plot import _canvas, _reading
from expfam_jax.plot._canvas import LITERAL, Axes, Numbers
from expfam_jax.regression.result import GLMResult

_WIDEST = 40  # characters of a label


def _estimates(
    result: Any, parameter: Any, level: float
) -> tuple[str, Numbers, Float[np.ndarray, "fits 2"]]:
    """The one entry that is meant, and its values and intervals over the flattened batch."""
    batch, ends = result.status.shape, result.confint(level)
    if isinstance(result, GLMResult):
        names = result._terms
        values, low, high = (
            dict(zip(names, np.asarray(a).reshape(-1, len(names)).T, strict=True))
            for a in (result.coef, ends[..., 0], ends[..., 1])
        )
    else:
        values = tables.entries(result.params, batch)
        low, high = (
            tables.entries(jax.tree.map(operator.itemgetter((..., end)), ends), batch)
            for end in (0, 1)
        )
    name, *others = _reading.chosen(values, parameter)
    if others:
        raise ValueError(f"Choose one parameter of {listing([name, *others])}.")
    return name, values[name], np.stack([low[name], high[name]], 1)


def _text(part: Any) -> str:
    if isinstance(part, np.datetime64):
        return np.datetime_as_string(part, "auto")
    text = " ".join(str(part).splitlines())
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST // 2]}…{text[1 - _WIDEST // 2 :]}"


def _mark(status: int, value: float, ends: Numbers) -> str:
    """What a row's label says besides the name."""
    limit = [f"{value:+}"] * bool(np.isinf(value))
    failed = [Status(status).name] * bool(status)
    marks = failed + limit or ["no interval"] * (not np.isfinite(ends).all())
    return f" ({', '.join(marks)})" * bool(marks)


def forest(
    result: FitResult | GLMResult | EMResult,
    parameter: str | None = None,
    *,
    level: float = 0.95,
    sort: bool = False,
    max_rows: int = 50,
    ax: Axes | None = None,
) -> Axes:
    """Each fit's estimate and `confint(level)`. One that failed is hollow, and shows its status.

    Args:
        parameter: a name, an entry such as "mean[0]", or a term of a regression. A multinomial's is
            followed by its class, as in "age[high]". It may be left out if there is only one.
        sort: whether to order the fits by their estimates, from the largest.
        max_rows: the most fits to draw. The picture says how many were left out.
    """
    result = _reading.on_host(result, FitResult, GLMResult, EMResult)
    if not (result.status.ndim and result.status.size):
        raise ValueError("A forest plot compares the fits of a batch, such as one by groups=.")
    if operator.index(max_rows) < 1:
        raise ValueError(f"max_rows must be at least 1, not {max_rows}.")
    name, values, ends = _estimates(result, parameter, level)
    order = np.argsort(-values, kind="stable") if sort else np.arange(len(values))
    (shown, hidden), status = np.split(order, [max_rows]), result.status.ravel()
    columns = result._labels.table(result.status.shape)
    labels = [
        ", ".join(_text(column[k]) for column in columns.values())
        + _mark(status[k], values[k], ends[k])
        for k in shown
    ]
    values, ends, failed, rows = values[shown], ends[shown], status[shown] != 0, np.r_[: len(shown)]
    ax = _canvas.axes(ax, len(shown))
    style: dict[str, Any] = {"marker": "o", "markersize": 4, "linestyle": ""}
    colour = ax.plot(values[~failed], rows[~failed], **style)[0].get_color()
    ax.plot(values[failed], rows[failed], color=colour, fillstyle="none", **style)
    bounded = np.isfinite(ends).all(1)
    ax.hlines(rows[bounded], *ends[bounded].T, color=colour, linewidth=1.2)
    if isinstance(result, GLMResult) and ax.get_xlim()[0] < 0 < ax.get_xlim()[1]:
        ax.axvline(0, **_canvas.guide(ax))
    ax.set_yticks(rows, labels, **LITERAL)
    ax.set_ylim(len(shown) - 0.5, -0.5)
    _canvas.name_axes(ax, f"{name}, with its {100 * level:g}% interval", ", ".join(columns))
    if len(hidden):
        lost = np.count_nonzero(status[hidden])
        cut = f"the {'largest' if sort else 'first'} {len(shown):,} of {len(order):,} fits"
        _canvas.remark(ax, [cut, f"of the rest, {lost:,} did not converge" * bool(lost)])
    return ax
