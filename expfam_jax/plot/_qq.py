"""A sample's quantiles against the fitted ones."""

from typing import Any

import numpy as np

from expfam_jax.latent.result import EMResult
from expfam_jax.mle.result import FitResult
from expfam_jax.plot import _canvas, _histogram, _reading
from expfam_jax.plot._canvas import Axes, Numbers
from expfam_jax.plot._members import POINTS, distribution

_EXTREMES = 100  # rows at each end of a long sample that are all drawn


def positions(weights: Numbers) -> Numbers:
    """The probabilities (i − ½) / n, for all n ranks or for some that crowd towards the ends."""
    n = _reading.count(weights)
    if n <= POINTS:
        return (np.arange(n) + 0.5) / n
    steps = (POINTS // 2 - _EXTREMES) // 2
    lower = [
        np.arange(_EXTREMES),
        np.geomspace(_EXTREMES, n / 2, steps),
        np.linspace(0, n / 2, steps),
    ]
    ranks = np.concatenate(lower).round()
    return (np.unique([ranks, n - 1 - ranks]) + 0.5) / n


def against_diagonal(ax: Axes, expected: Numbers, seen: Numbers, **style: Any) -> None:
    _canvas.dots(ax, expected, seen, **style)
    ends = [expected.min(), expected.max()]
    ax.plot(ends, ends, **_canvas.guide(ax))


def qq(
    result: FitResult | EMResult,
    x: Any,
    *,
    weights: Any = None,
    data: Any = None,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The sorted rows against the fitted quantiles at (i − ½) / n. A good fit is on the diagonal.

    Of more than 1,024 rows, the 100 at each end and a spread of the rest are drawn. The other
    arguments are as in `density`.
    """
    result = _reading.one_fit(result, FitResult, EMResult)
    fitted, rows = distribution(result), _reading.sample(result, x, weights, data).present()
    if rows.x.ndim > 1:
        raise TypeError(f"Quantiles are of numbers, and {result._title} is of vectors.")
    rows, q = _histogram.on_support(rows, fitted.support), positions(rows.weights)
    expected, seen = fitted.quantile(q), _reading.quantiles(rows.x, rows.weights, q)
    positive = min(expected.min(), seen.min()) > 0
    if log and not positive:
        raise ValueError("log=True needs rows and fitted quantiles above 0.")
    ax = _canvas.axes(ax)
    against_diagonal(ax, expected, seen)
    if log or log is None and positive and _histogram.is_skewed(rows.x, rows.weights):
        ax.set(xscale="log", yscale="log")
    _canvas.name_axes(ax, f"quantile of {result._title}", rows.names[0])
    lost = np.count_nonzero(~np.isfinite(expected + seen))
    infinite = f"points that are not finite: {lost:,}" * bool(lost)
    _canvas.remark(ax, [_reading.caveat(result), rows.remark, infinite])
    return ax
