"""The profile likelihood of one quantity."""

from typing import Any

import numpy as np

from expfam_jax import inference
from expfam_jax.mle.result import FitResult
from expfam_jax.plot import _canvas, _reading
from expfam_jax.plot._canvas import Axes
from expfam_jax.regression.result import GLMResult


def _name(result: Any, parameter: Any) -> str:
    if callable(parameter):
        name = getattr(parameter, "__name__", "")
        return name if name.isidentifier() else "function of η"
    if isinstance(parameter, str):
        return parameter
    return result._terms[parameter]


def _ends(low: Any, high: Any) -> list[str]:
    """With enough digits to show how far apart they are."""
    with np.errstate(all="ignore"):
        shared = np.log10(max(abs(low), abs(high)) / (high - low))
    digits = 3 + int(np.clip(np.nan_to_num(shared), 0, 14))
    return [f"{end:.{digits}g}" for end in (low, high)]


def profile(
    result: FitResult | GLMResult,
    parameter: Any,
    *,
    level: float = 0.95,
    points: int = 41,
    ax: Axes | None = None,
) -> Axes:
    """`ef.inference.profile`, with its estimate and the cut that gives its interval."""
    _reading.one_fit(result, FitResult, GLMResult)
    found = inference.profile(result, parameter, level=level, points=points)
    values, heights, estimate, low, high, cutoff = (np.asarray(a, float) for a in found)
    drawn = np.isfinite(values) & np.isfinite(heights)
    if not drawn.any():
        if result.converged:
            raise ValueError(f"The profile of {_name(result, parameter)} was not found.")
        raise _reading.failure(result)
    ax = _canvas.axes(ax)
    [curve] = ax.plot(np.where(drawn, values, np.nan), heights)
    first, last = values[drawn][[0, -1]]
    ends = _ends(low, high)
    label = f"{100 * level:g}% interval, {ends[0]} to {ends[1]}"
    ax.plot(np.clip([low, high], first, last), [cutoff] * 2, label=label, **_canvas.guide(ax))
    if np.isfinite(estimate):
        top = np.interp(estimate, values[drawn], heights[drawn])
        ax.plot(estimate, top, marker="o", markersize=5, color=curve.get_color())
    depth = heights[drawn].max() - cutoff
    if ax.get_ylim()[0] < cutoff - 2 * depth:  # beside an open end, the other side is a cliff
        ax.set_ylim(cutoff - 2 * depth, cutoff + 1.15 * depth)
    _canvas.name_axes(ax, _name(result, parameter), "profile log-likelihood")
    _canvas.legend(ax)
    _canvas.remark(ax, [_reading.caveat(result)])
    return ax
