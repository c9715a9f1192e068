"""A fitted density over its sample, whole or by component."""

import math
from typing import Any

import numpy as np

from expfam_jax.core import measure
from expfam_jax.latent._mixture import Mixture
from expfam_jax.latent.result import EMResult
from expfam_jax.mle.result import FitResult
from expfam_jax.plot import _canvas, _histogram, _plane, _reading
from expfam_jax.plot._canvas import Axes
from expfam_jax.plot._histogram import Bars
from expfam_jax.plot._members import Members, Observed, distribution, member_names
from expfam_jax.plot._reading import Sample

_HEADROOM = 2.5  # a pole or a spike is cut off at this multiple of the highest bar


def _draw_bars(ax: Axes, bars: Bars) -> None:
    label = None if "data" in ax.get_legend_handles_labels()[1] else "data"  # once for many fits
    style = {"color": _canvas.ink(ax), "alpha": 0.25, "linewidth": 0, "label": label}
    if bars.edges is None:
        width = np.diff(bars.points).min() if len(bars.points) > 1 else 1
        ax.bar(bars.points, bars.heights, 0.85 * width, **style)
    else:
        ax.stairs(bars.heights, bars.edges, fill=True, **style)
    if bars.log:
        ax.set_xscale("log")
    elif bars.discrete and (bars.points == bars.points.round()).all():
        _canvas.whole_ticks(ax)


def _curves(fitted: Members | Observed, bars: Bars) -> np.ndarray:
    parts = np.exp(fitted.log_parts(bars.points))
    if not fitted.is_normalised:
        total = np.nan_to_num(parts.sum(0))
        mass = total.sum() if bars.discrete else np.trapezoid(total, bars.points)
        if mass > 1.2:
            raise ValueError(
                f"The fitted density has a total of {mass:.3g} over these rows, so it cannot be "
                "compared with a histogram. Give the family its log_base_measure and support."
            )
    return parts * bars.points * math.log(10) if bars.log else parts


def _atom(fitted: Members | Observed, rows: Sample) -> str:
    """A probability has no place on an axis of density, so it is given in words."""
    if fitted.support is None or not measure.has_atom(fitted.support):
        return ""
    at = _histogram.ends(fitted.support)[0]
    seen = np.average(rows.x == at, weights=rows.weights)
    expected = np.exp(fitted.log_parts(np.array([at]))).sum()
    return f"at exactly {at:g}: {seen:.1%} of the data, {expected:.1%} fitted"


def _draw(
    result: Any,
    rows: Sample,
    apart: bool,
    bins: Any,
    log: bool | None,
    columns: Any,
    ax: Axes | None,
) -> Axes:
    if math.prod(rows.x.shape[1:]) > 1:
        return _plane.draw(result, rows, apart, columns, ax)
    fitted = distribution(result)
    rows = _histogram.on_support(rows._replace(x=rows.x.ravel()).present(), fitted.support)
    bars = _histogram.bars(rows, fitted.support, bins, log)
    parts, atom = _curves(fitted, bars), _atom(fitted, rows)
    ax = _canvas.axes(ax)
    _draw_bars(ax, bars)
    style: dict[str, Any] = {}
    if bars.edges is None:
        style = {"marker": "o", "markersize": np.interp(len(bars.points), [20, 100], [5, 2])}
        style["linewidth"] = 0.7 if apart or len(bars.points) > 10 else 0
    if apart:
        for name, part in zip(member_names(result, fitted), parts, strict=True):
            ax.plot(bars.points, part, label=name, **style)
        style |= {"color": _canvas.ink(ax), "linestyle": "--", "linewidth": 1, "fillstyle": "none"}
    ax.plot(bars.points, total := parts.sum(0), label=_canvas.entry(result._title), **style)
    top = _HEADROOM * bars.heights.max()
    if cut := bool(top and not bars.discrete and (total > top).any()):
        ax.set_ylim(0, top)
    unit = f"density of log10 {rows.names[0]}" if bars.log else "density"
    _canvas.name_axes(ax, rows.names[0], "probability" if bars.discrete else unit)
    _canvas.legend(ax)
    beyond = f"rows beyond the bars: {bars.beyond:,}" * bool(bars.beyond)
    peak = "the curve rises beyond the axes" * cut
    _canvas.remark(ax, [_reading.caveat(result), atom, rows.remark, beyond, peak])
    return ax


def density(
    result: FitResult | EMResult,
    x: Any,
    *,
    weights: Any = None,
    data: Any = None,
    bins: Any = None,
    log: bool | None = None,
    columns: Any = (0, 1),
    ax: Axes | None = None,
) -> Axes:
    """The fitted density over a histogram of x. Counts get one bar for each value.

    Args:
        x: one sample. With `data`, it and `weights` may be names of columns.
        bins: their number or their edges.
        log: whether to draw the density of log x; by default, if x is positive and very skewed.
        columns: for vectors, the two to draw, as points under the fit's 50% and 95% regions.
    """
    result = _reading.one_fit(result, FitResult, EMResult)
    return _draw(result, _reading.sample(result, x, weights, data), False, bins, log, columns, ax)


def components(
    result: EMResult,
    x: Any,
    *,
    weights: Any = None,
    data: Any = None,
    bins: Any = None,
    log: bool | None = None,
    columns: Any = (0, 1),
    ax: Axes | None = None,
) -> Axes:
    """Each member of a mixture or state of an HMM, times its share. Arguments are as in `density`.

    Vectors take the colour of their likeliest member, which gets its 50% and 95% regions.
    """
    result = _reading.one_fit(result, EMResult)
    if not isinstance(result.model, Mixture):
        raise TypeError(f"{result.model!r} has no components. Use ef.plot.density.")
    return _draw(result, _reading.sample(result, x, weights, data), True, bins, log, columns, ax)
