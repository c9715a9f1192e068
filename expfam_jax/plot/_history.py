"""The path of EM, step by step."""

from typing import Any

import numpy as np

from expfam_jax.core import tables
from expfam_jax.core.tables import Table
from expfam_jax.latent.result import EMResult
from expfam_jax.plot import _canvas, _reading
from expfam_jax.plot._canvas import MOST_ENTRIES, Axes, Numbers

_LONG = 500  # steps: past this the axis is logarithmic, or the first few could not be seen
# An error is drawn while it is so many times the last point's own, and its rounding.
_ABOVE_STOP, _ABOVE_ROUNDING = 30, 1000


def _path(result: EMResult) -> tuple[Numbers, Table]:
    """Without the repeats that pad a fit from a batch."""
    if result._history is None:
        raise ValueError("No history was recorded. Pass history=True to em.")
    values = np.asarray(result.history.log_likelihood)
    if not np.isfinite(values).any():
        raise _reading.failure(result)
    params = tables.entries(result.history.params, values.shape)
    moved = (np.diff([values, *params.values()]) != 0).any(0)
    steps = 2 + np.flatnonzero(moved).max(initial=-1)
    return values[:steps], {name: a[:steps] for name, a in params.items()}


def _by_step(ax: Axes, values: Numbers, first: int = 0, **style: Any) -> None:
    marker = "." if len(values) <= 60 else ""
    ax.plot(first + np.arange(len(values)), values, marker=marker, **style)
    if len(values) > _LONG:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.set_xlim(left=first - 0.2)
    else:
        _canvas.whole_ticks(ax)


def em_likelihood(result: EMResult, *, ax: Axes | None = None) -> Axes:
    """The log-likelihood at each iteration of a run that had `history=True`."""
    result = _reading.one_fit(result, EMResult)
    values = _path(result)[0]
    ax = _canvas.axes(ax)
    _by_step(ax, values)
    _canvas.name_axes(ax, "iteration", "log-likelihood")
    _canvas.remark(ax, [_reading.caveat(result)])
    return ax


def em_parameters(result: EMResult, parameters: Any = None, *, ax: Axes | None = None) -> Axes:
    """The parameters at each iteration of a run that had `history=True`.

    `parameters` is a name such as "mean", an entry such as "mean[0]", or a list of either. At most
    ten entries are drawn.
    """
    result = _reading.one_fit(result, EMResult)
    path = _path(result)[1]
    names = _reading.chosen(path, parameters)
    ax = _canvas.axes(ax)
    for name in names[:MOST_ENTRIES]:
        _by_step(ax, path[name], label=_canvas.entry(name))
    _canvas.name_axes(ax, "iteration", names[0] if len(names) == 1 else "value")
    if len(names) > 3:  # the lines then leave no room inside
        _canvas.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    elif len(names) > 1:
        _canvas.legend(ax)
    cut = f"{MOST_ENTRIES} of {len(names):,} entries; choose with parameters="
    _canvas.remark(ax, [_reading.caveat(result), cut * (len(names) > MOST_ENTRIES)])
    return ax


def _trusted_errors(result: EMResult, eps: float) -> Numbers:
    """Distances to the maximum in standard errors, for as long as they dwarf the doubt in it."""
    path, errors = np.stack(list(_path(result)[1].values()), 1), _reading.flat(result.stderr)
    usable, rate = errors > 0, result.rate
    if not (usable.any() and rate < 1):
        raise ValueError("The fit has no standard errors, so no rate is predicted for it.")
    path = path[:, usable] / errors[usable]
    left = (path[-1] - path[-2:][0]) * rate / (1 - rate)  # the sum of the steps that were not taken
    distances = np.linalg.norm(path - path[-1] - left, axis=1)
    floor = max(_ABOVE_STOP * distances[-1], _ABOVE_ROUNDING * eps * np.linalg.norm(path[-1]))
    return distances[: np.argmax(distances <= floor)]


def error_ratio(result: EMResult, *, ax: Axes | None = None) -> Axes:
    """The factor by which each plain step shrank the error, against the predicted `rate`.

    It needs `history=True` and `accelerate=False`. The error is the distance to the maximum, in
    standard errors. The curve ends where stopping or rounding would start to show in it.
    """
    given, result = result, _reading.one_fit(result, EMResult)
    if result._accelerated:
        raise ValueError(
            "The rate is that of plain steps. Pass accelerate=False and history=True to em."
        )
    errors = _trusted_errors(result, np.finfo(given.n.dtype).eps)
    if len(errors) < 2:
        raise ValueError(
            "No step was far enough from the last point to measure its ratio. Start further away "
            "with init=, or run longer with a lower tol= and a higher max_iter=."
        )
    ax = _canvas.axes(ax)
    _by_step(ax, errors[1:] / errors[:-1], first=1, label="observed")
    line = _canvas.guide(ax, color=ax.lines[-1].get_color(), alpha=1)
    ax.axhline(float(result.rate), label=f"predicted rate, {result.rate:.4g}", **line)
    _canvas.name_axes(ax, "iteration", "error / previous error")
    _canvas.legend(ax)
    return ax
